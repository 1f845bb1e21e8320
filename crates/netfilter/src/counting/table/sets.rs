//! The table's sets. There is one of each for each IP version, and only packets write them.

use std::time::Duration;

use strum::{Display, VariantArray};

use crate::{
    netlink::NewAttributes,
    writing::{
        datatype,
        rule::{self, TokenRate},
    },
};

/// How long a key stays after its last packet. It outlasts three readings, and is no usual period of a job.
pub const LIFETIME: Duration = Duration::from_secs(37);
/// The most keys that are counted one by one.
const MAX_KEYS: u32 = 16_384;

/// A point that a connection's first packet, or the answer to it, has reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum CountingStage {
    /// Before the firewalls.
    Seen,
    /// After all of them.
    Passed,
    /// Only an answer that arrives counts, and so not one of the host itself.
    Answered,
}

/// A packet counts in one of these, and in the same one at each stage.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum KeyRoom {
    Single,
    /// For known sources, when others have used up the budget or the room.
    Reserve,
    Summary,
    /// For the later packets of connections that get no reply. The firewalls judge each of those anew.
    Stream,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Display)]
#[strum(serialize_all = "snake_case")]
pub enum CountingSet {
    /// Each key has a counter.
    #[strum(to_string = "{0}_{1}")]
    Counted(CountingStage, KeyRoom),
    /// The keys of the reserve or of the summaries, without counters. Looking a key up in a set with counters can count it.
    #[strum(to_string = "held_{0}")]
    Held(KeyRoom),
    /// The keys that came into being lately. A counter that has expired and begun again looks like any other.
    Born,
    /// The keys that passed when the kernel could not allocate a counter for that.
    Slipped,
    /// The keys whose first packet could make no further hop.
    LastHop,
    /// Each key with the user whose socket sent its first packet.
    User,
    /// Each key with the address that NAT gave it.
    NewAddress,
    /// Each key with the port that NAT gave it. nft cannot show a key of more than five fields.
    NewPort,
    /// Summaries' keys, each with the number of new keys that it may still bring.
    Budget,
    /// Summaries' keys that are over their budget now.
    Shut,
    /// The sources that the firewalls have let through.
    Known,
}

impl CountingSet {
    pub fn all() -> impl Iterator<Item = Self> {
        use CountingSet::*;
        let counted = CountingStage::VARIANTS
            .iter()
            .flat_map(|stage| KeyRoom::VARIANTS.iter().map(|room| Counted(*stage, *room)));
        counted.chain([
            Held(KeyRoom::Reserve),
            Held(KeyRoom::Summary),
            Born,
            Slipped,
            LastHop,
            User,
            NewAddress,
            NewPort,
            Budget,
            Shut,
            Known,
        ])
    }

    pub fn name(self, ipv6: bool) -> String {
        format!("{self}{}", if ipv6 { 6 } else { 4 })
    }

    pub fn capacity(self) -> u32 {
        match self {
            Self::Counted(CountingStage::Seen, KeyRoom::Single) => MAX_KEYS,
            Self::Counted(CountingStage::Seen, KeyRoom::Reserve) => 2048,
            Self::Counted(CountingStage::Seen, KeyRoom::Stream) => 4096,
            Self::Counted(CountingStage::Seen, KeyRoom::Summary) | Self::Shut => 1024,
            // An expired key holds its place until the kernel next sweeps that set.
            Self::Counted(_, room) | Self::Held(room) => Self::Counted(CountingStage::Seen, room).capacity() / 2 * 3,
            Self::Born | Self::User | Self::NewAddress | Self::NewPort => MAX_KEYS / 2 * 3,
            // A new key can bring two.
            Self::Budget => MAX_KEYS / 2 * 5,
            Self::Slipped | Self::LastHop | Self::Known => 8192,
        }
    }

    pub fn lifetime(self) -> Duration {
        match self {
            // It outlasts two readings, and is gone well before the key can expire.
            Self::Born => Duration::from_secs(29),
            Self::Shut => Duration::from_secs(3),
            Self::Known => Duration::from_hours(6),
            _ => LIFETIME,
        }
    }

    /// The kind of state that each element has. Rules give their own, but nft 0.9.8 crashes on a saved set that does not declare
    /// it. Kernels before 5.7 ignore the declaration.
    pub fn state(self) -> Option<NewAttributes> {
        match self {
            Self::Counted(..) => Some(rule::counter()),
            Self::Budget => Some(rule::limit(TokenRate { burst: 5, per_second: 1 }, true)),
            _ => None,
        }
    }

    /// The type and the length of its elements.
    pub fn shape(self, ipv6: bool) -> (u32, usize) {
        let address = datatype::address(ipv6);
        let mut fields = vec![address, address, datatype::PROTOCOL, datatype::PORT];
        match self {
            Self::Known => fields.truncate(1),
            Self::User => fields.push(datatype::USER),
            Self::NewAddress => fields.push(address),
            Self::NewPort => fields.push(datatype::PORT),
            _ => {}
        }
        datatype::joined(&fields)
    }
}
