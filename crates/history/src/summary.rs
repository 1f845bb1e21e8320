//! The ways in which many flows become one.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serval_flows::{
    FlowBreadth, FlowKey, FlowPorts,
    address::{hull, is_one_address, is_public, widened},
};

use crate::row::{Row, Rows, is_one_way};

/// Linux takes the ports of its own connections from here on.
const FIRST_EPHEMERAL: u16 = 32768;
/// The prefixes by which private peers are merged, the finest first, for IPv4 and for IPv6.
const SUBNET_BITS: [[u8; 5]; 2] = [[28, 24, 20, 16, 12], [120, 112, 64, 56, 48]];
/// The finest prefix is taken that makes this many flows into one, on average.
const SUBNET_GAIN: usize = 8;

/// What the flows of a group differ in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grouping {
    PublicClients,
    PrivateClients,
    PublicServers,
    PrivateServers,
    /// Between two addresses.
    EphemeralPorts,
    /// All ports and addresses that one source tried.
    Targets,
    /// Any, between two addresses.
    Ports,
    /// All but the direction, the protocol, the IP version and the outcome.
    Everything,
}

impl Grouping {
    /// What `key` has in common with the rest of its group. `None` if it belongs to none.
    pub fn group_of(self, key: &FlowKey) -> Option<FlowKey> {
        let key = FlowKey { breadth: FlowBreadth::Single, ..*key };
        let (from, to) = (widened(key.from, 0), widened(key.to, 0));
        let portless = FlowKey { ports: FlowPorts::None, translated: None, ..key };
        let is_ephemeral = key.ports.range().is_some_and(|(first, _)| first >= FIRST_EPHEMERAL);
        match self {
            Self::PublicClients => is_public(key.from, key.to).then_some(FlowKey { from, ..key }),
            Self::PrivateClients => (!is_public(key.from, key.to)).then_some(FlowKey { from, ..key }),
            Self::PublicServers => is_public(key.to, key.from).then_some(FlowKey { to, ..key }),
            Self::PrivateServers => (!is_public(key.to, key.from)).then_some(FlowKey { to, ..key }),
            Self::EphemeralPorts => is_ephemeral.then_some(portless),
            Self::Ports => key.ports.range().map(|_| portless),
            Self::Targets => is_one_address(key.from).then_some(FlowKey { to, ..portless }),
            Self::Everything => Some(FlowKey { from, to, ..portless }),
        }
    }

    /// The parts of a group that each become one flow. Private peers keep their subnet, which a rule can name.
    pub fn parts(self, group: Vec<FlowKey>) -> Vec<Vec<FlowKey>> {
        let peer: fn(&FlowKey) -> IpNet = match self {
            Self::PrivateClients => |key| key.from,
            Self::PrivateServers => |key| key.to,
            _ => return vec![group],
        };
        let mut subnets = BTreeMap::<IpNet, Vec<FlowKey>>::new();
        for bits in SUBNET_BITS[usize::from(group.iter().any(|key| key.from.addr().is_ipv6()))] {
            subnets.clear();
            group.iter().for_each(|key| subnets.entry(widened(peer(key), bits)).or_default().push(*key));
            if subnets.len() <= group.len().div_ceil(SUBNET_GAIN) {
                break;
            }
        }
        subnets.into_values().collect()
    }
}

/// Replaces the rows of `keys` with one that holds them all, and has the sum of their counts.
pub fn summarize(rows: &mut Rows, keys: &[FlowKey]) {
    let taken = keys.iter().filter(|_| keys.len() > 1).filter_map(|key| rows.remove_entry(key));
    let merged = taken.reduce(|(key, mut row), (other_key, other)| {
        let owner = row.owner.clone().filter(|_| row.owner == other.owner);
        row.absorb(other);
        (spanning(key, other_key), Row { owner, ..row })
    });
    if let Some((key, row)) = merged {
        let was_in_use = keys.iter().all(|key| matches!(key.breadth, FlowBreadth::Single | FlowBreadth::Merged));
        let breadth = match is_one_address(key.from) {
            _ if was_in_use && (row.is_answered(&key) || is_one_way(&key)) => FlowBreadth::Merged,
            true => FlowBreadth::Scan,
            false => FlowBreadth::Flood,
        };
        row.add_to(rows, FlowKey { breadth, ..key });
    }
}

fn spanning(one: FlowKey, other: FlowKey) -> FlowKey {
    let ports = match one.ports.range().zip(other.ports.range()) {
        _ if one.ports == other.ports => one.ports,
        Some((one, other)) => FlowPorts::Range(one.0.min(other.0), one.1.max(other.1)),
        None => FlowPorts::None,
    };
    let translated = one.translated.filter(|_| one.translated == other.translated);
    FlowKey { from: hull(one.from, other.from), to: hull(one.to, other.to), ports, translated, ..one }
}
