//! Writes one rule of nf_tables. It has no way to spell a change to a packet.
//!
//! Every expression is in Linux 4.18. To look a key up in a set that packets write takes a fix from Linux 5.4.

use serval_calico::Protocol;

use crate::{
    netlink::{NewAttributes, attributes},
    nft::message::{IPV4, IPV6},
};

const LIST_ELEMENT: u16 = 1;
const FIRST_REGISTER: u32 = 8;
const VERDICT_REGISTER: u32 = 0;

pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

#[derive(Debug, Clone, Copy)]
pub enum ConnectionState {
    /// It fits no tracked connection, and cannot start one.
    Invalid = 1,
    Established = 2,
    /// It has had no reply.
    New = 8,
    Untracked = 64,
}

#[derive(Debug, Clone, Copy)]
pub enum ConnectionStatus {
    /// A helper relates it to another.
    Expected = 1,
    SeenReply = 2,
    /// For TCP the handshake was completed, and for another protocol packets have gone both ways for a while.
    Assured = 4,
    /// Its first packet has passed.
    Confirmed = 8,
    SourceNat = 16,
    DestinationNat = 32,
}

/// Something that a rule can read. A rule ends where a packet lacks it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct PacketField {
    origin: FieldOrigin,
    length: usize,
    is_zeroed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum FieldOrigin {
    Meta(u32),
    Connection(u32),
    /// Of the connection's first packet, before any NAT.
    Original(u32),
    Header {
        base: u32,
        offset: u32,
    },
}

impl PacketField {
    pub const FAMILY: Self = Self::new(FieldOrigin::Meta(15), 1);
    pub const PROTOCOL: Self = Self::new(FieldOrigin::Meta(16), 1);
    pub const IN_INTERFACE: Self = Self::new(FieldOrigin::Meta(4), 4);
    pub const IN_NAME: Self = Self::new(FieldOrigin::Meta(6), libc::IFNAMSIZ);
    pub const OUT_NAME: Self = Self::new(FieldOrigin::Meta(7), libc::IFNAMSIZ);
    pub const USER: Self = Self::new(FieldOrigin::Meta(10), 4);
    const STATE: Self = Self::new(FieldOrigin::Connection(0), 4);
    pub const DIRECTION: Self = Self::new(FieldOrigin::Connection(1), 1);
    const STATUS: Self = Self::new(FieldOrigin::Connection(2), 4);
    /// For ICMP, the type and the code.
    pub const ORIGINAL_PORT: Self = Self::new(FieldOrigin::Original(12), 2);
    /// For ICMP, the type and the code.
    pub const SOURCE_PORT: Self = Self::transport(0, 2);
    pub const DESTINATION_PORT: Self = Self::transport(2, 2);
    const TCP_FLAGS: Self = Self::transport(13, 1);
    pub const SCTP_CHUNK: Self = Self::transport(12, 1);
    pub const IPV4_SOURCE_NETWORK: Self = Self::network(12, 1);

    const fn new(origin: FieldOrigin, length: usize) -> Self {
        Self { origin, length, is_zeroed: false }
    }

    const fn network(offset: u32, length: usize) -> Self {
        Self::new(FieldOrigin::Header { base: 1, offset }, length)
    }

    const fn transport(offset: u32, length: usize) -> Self {
        Self::new(FieldOrigin::Header { base: 2, offset }, length)
    }

    /// The source and the destination.
    pub fn addresses(ipv6: bool) -> [Self; 2] {
        if ipv6 { [8, 24].map(|at| Self::network(at, 16)) } else { [12, 16].map(|at| Self::network(at, 4)) }
    }

    pub fn original_addresses(ipv6: bool) -> [Self; 2] {
        let (keys, length) = if ipv6 { ([21, 22], 16) } else { ([19, 20], 4) };
        keys.map(|key| Self::new(FieldOrigin::Original(key), length))
    }

    /// As [`Self::PROTOCOL`]. The kernel reads IPv4's header faster, and that of IPv6 may name an extension instead.
    pub fn protocol(ipv6: bool) -> Self {
        if ipv6 { Self::PROTOCOL } else { Self::network(9, 1) }
    }

    pub fn hop_limit(ipv6: bool) -> Self {
        Self::network(if ipv6 { 7 } else { 8 }, 1)
    }

    /// It reads as zero unless `is_kept`. nft could not load a key again that had a plain constant in it.
    pub fn kept_if(self, is_kept: bool) -> Self {
        Self { is_zeroed: self.is_zeroed || !is_kept, ..self }
    }
}

/// A bucket of tokens.
#[derive(Debug, Clone, Copy)]
pub struct TokenRate {
    pub burst: u32,
    pub per_second: u64,
}

/// Its steps run in order, until one does not match or fails. The next rule then runs.
#[derive(Debug, Clone, Default)]
pub struct NewRule {
    pub expressions: NewAttributes,
    /// What the registers hold.
    loaded: Vec<PacketField>,
}

pub fn rule() -> NewRule {
    NewRule::default()
}

pub fn of_version(ipv6: bool) -> NewRule {
    rule().of_version(ipv6)
}

fn value(bytes: &[u8]) -> NewAttributes {
    attributes().bytes(1, bytes)
}

fn expression(name: &str, data: NewAttributes) -> NewAttributes {
    attributes().text(1, name).nested(2, data)
}

pub fn limit(TokenRate { burst, per_second }: TokenRate, matches_excess: bool) -> NewAttributes {
    expression("limit", attributes().long(1, per_second).long(2, 1).number(3, burst).number(5, matches_excess.into()))
}

pub fn counter() -> NewAttributes {
    expression("counter", attributes())
}

impl NewRule {
    fn then(self, expression: NewAttributes) -> Self {
        Self { expressions: self.expressions.nested(LIST_ELEMENT, expression), ..self }
    }

    fn load(mut self, fields: &[PacketField]) -> Self {
        if self.loaded == fields {
            return self;
        }
        let mut register = FIRST_REGISTER;
        for field in fields {
            let into = attributes().number(1, register);
            self = self.then(match field.origin {
                FieldOrigin::Meta(key) => expression("meta", into.number(2, key)),
                FieldOrigin::Connection(key) => expression("ct", into.number(2, key)),
                FieldOrigin::Original(key) => expression("ct", into.number(2, key).bytes(3, &[0])),
                FieldOrigin::Header { base, offset } => {
                    expression("payload", into.number(2, base).number(3, offset).number(4, field.length as u32))
                }
            });
            if field.is_zeroed {
                self = self.mask(register, &vec![0; field.length]);
            }
            register += field.length.div_ceil(4) as u32;
        }
        Self { loaded: fields.to_vec(), ..self }
    }

    fn mask(mut self, register: u32, mask: &[u8]) -> Self {
        self.loaded.clear();
        let data = attributes().number(1, register).number(2, register).number(3, mask.len() as u32);
        self.then(expression("bitwise", data.nested(4, value(mask)).nested(5, value(&vec![0; mask.len()]))))
    }

    fn compare(self, is_equal: bool, with: &[u8]) -> Self {
        let data = attributes().number(1, FIRST_REGISTER).number(2, (!is_equal).into()).nested(3, value(with));
        self.then(expression("cmp", data))
    }

    pub fn when(self, field: PacketField, wanted: &[u8]) -> Self {
        self.load(&[field]).compare(true, wanted)
    }

    pub fn of_version(self, ipv6: bool) -> Self {
        self.when(PacketField::FAMILY, &[if ipv6 { IPV6 } else { IPV4 }])
    }

    pub fn of_protocol(self, protocol: Protocol) -> Self {
        self.when(PacketField::PROTOCOL, &[protocol.0])
    }

    pub fn when_not(self, field: PacketField, unwanted: &[u8]) -> Self {
        self.load(&[field]).compare(false, unwanted)
    }

    /// In any of these.
    pub fn in_state(self, states: &[ConnectionState]) -> Self {
        self.has_any(PacketField::STATE, states.iter().map(|state| *state as u32).sum())
    }

    /// Any of these.
    pub fn has_status(self, statuses: &[ConnectionStatus]) -> Self {
        self.has_any(PacketField::STATUS, statuses.iter().map(|status| *status as u32).sum())
    }

    /// None of these. An untracked packet does not match.
    pub fn lacks_status(self, statuses: &[ConnectionStatus]) -> Self {
        let bits: u32 = statuses.iter().map(|status| *status as u32).sum();
        self.load(&[PacketField::STATUS]).mask(FIRST_REGISTER, &bits.to_ne_bytes()).compare(true, &[0; 4])
    }

    fn has_any(self, field: PacketField, bits: u32) -> Self {
        self.load(&[field]).mask(FIRST_REGISTER, &bits.to_ne_bytes()).compare(false, &[0; 4])
    }

    /// Of the TCP flags in `mask`, exactly `set` are set.
    pub fn has_flags(self, mask: u8, set: u8) -> Self {
        self.load(&[PacketField::TCP_FLAGS]).mask(FIRST_REGISTER, &[mask]).compare(true, &[set])
    }

    fn look_up(self, set: &str, key: &[PacketField], is_inverted: bool) -> Self {
        let data = attributes().text(1, set).number(2, FIRST_REGISTER).number(5, is_inverted.into());
        self.load(key).then(expression("lookup", data))
    }

    /// From Linux 5.7 on, this also counts the packet if the key has a counter. [`Self::when_not_in`] never does.
    pub fn when_in(self, set: &str, key: &[PacketField]) -> Self {
        self.look_up(set, key, false)
    }

    pub fn when_not_in(self, set: &str, key: &[PacketField]) -> Self {
        self.look_up(set, key, true)
    }

    fn update(self, set: &str, key: &[PacketField], state: Option<NewAttributes>) -> Self {
        let data = attributes().text(1, set).number(3, 1).number(4, FIRST_REGISTER);
        self.load(key).then(expression("dynset", state.into_iter().fold(data, |data, state| data.nested(7, state))))
    }

    /// Adds the key, or starts its lifetime anew. It fails if the set is full.
    pub fn note(self, set: &str, key: &[PacketField]) -> Self {
        self.update(set, key, None)
    }

    /// As [`Self::note`], and adds one to the key's counter.
    pub fn count(self, set: &str, key: &[PacketField]) -> Self {
        self.update(set, key, Some(counter()))
    }

    /// As [`Self::note`], and takes a token from the key's own bucket. It matches if there was none.
    pub fn exceeds(self, set: &str, key: &[PacketField], rate: TokenRate) -> Self {
        self.update(set, key, Some(limit(rate, true)))
    }

    /// Takes a token from the rule's bucket, and matches if there was one.
    pub fn when_within(self, rate: TokenRate) -> Self {
        self.then(limit(rate, false))
    }

    pub fn count_packets(self) -> Self {
        self.then(counter())
    }

    fn verdict(self, verdict: NewAttributes) -> Self {
        let data = attributes().number(1, VERDICT_REGISTER).nested(2, attributes().nested(2, verdict));
        self.then(expression("immediate", data))
    }

    /// The packet goes on to the other tables.
    pub fn done(self) -> Self {
        self.verdict(attributes().number(1, libc::NF_ACCEPT as u32))
    }

    pub fn drop_packet(self) -> Self {
        self.verdict(attributes().number(1, libc::NF_DROP as u32))
    }

    /// Drops a segment of TCP, and answers it with a reset. Not every kernel has this.
    pub fn reset(self) -> Self {
        self.then(expression("reject", attributes().number(1, libc::NFT_REJECT_TCP_RST as u32)))
    }

    /// The next rule runs afterwards, unless the packet is done.
    pub fn jump_to(self, chain: &str) -> Self {
        self.verdict(attributes().number(1, libc::NFT_JUMP as u32).text(2, chain))
    }

    pub fn go_to(self, chain: &str) -> Self {
        self.verdict(attributes().number(1, libc::NFT_GOTO as u32).text(2, chain))
    }
}
