//! Makes flows of a reading's changes. The keys that a scan or a flood was given before its budget ran out join its summary.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use serval_calico::Protocol;
use serval_flows::{FlowBreadth, FlowDirection, FlowKey, FlowPorts};

use super::{
    host::tracked,
    key::{CountedKey, SummaryKind},
    ledger::KeyChange,
    table::KeyRoom,
};

/// A summary with fewer attempts in a reading takes in no other key. It may be there only for a failed allocation.
const BUSY_SUMMARY: u32 = 64;
/// A port with this many new sources in a reading is checked for a flood, although it is within its budget.
const MANY_NEW_SOURCES: u32 = 512;

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// The sums of one summary, for one outcome.
#[derive(Debug, Clone, Copy, Default)]
pub struct SummaryTally {
    pub count: u64,
    pub answered: u64,
}

/// A summary's key, whether its connections were allowed, and where NAT sent them.
pub type SummaryPlace = (CountedKey, bool, Option<SocketAddr>);

/// The summaries of one reading.
#[derive(Debug, Default)]
pub struct ReadingSummaries {
    /// Those that take in other keys, each with its outcome.
    busy: HashSet<(CountedKey, bool)>,
    /// Those whose TCP handshakes are mostly never completed, as with forged sources.
    half_open: HashSet<CountedKey>,
    /// The pairs that are known to have used only unprivileged ports, or else some other.
    has_only_high_ports: HashMap<CountedKey, bool>,
    pub tallies: BTreeMap<SummaryPlace, SummaryTally>,
}

fn half_open_among(summaries: HashSet<CountedKey>) -> HashSet<CountedKey> {
    let mut balances: HashMap<_, i32> = HashMap::new();
    if !summaries.is_empty() {
        tracked::visit(tracked::SAMPLE, |connection| {
            let keys = [SummaryKind::Service, SummaryKind::Destination].map(|kind| connection.key.summary(kind));
            for key in keys.into_iter().filter(|key| summaries.contains(key)) {
                *balances.entry(key).or_default() += if connection.is_assured { 1 } else { -1 };
            }
        });
    }
    balances.into_iter().filter_map(|(key, balance)| (balance < 0).then_some(key)).collect()
}

impl ReadingSummaries {
    pub fn of(changes: &[KeyChange]) -> Self {
        let mut busy = HashSet::new();
        let mut suspects = HashSet::new();
        let mut new_sources: HashMap<_, u32> = HashMap::new();
        for change in changes {
            let is_handshake = change.is_allowed && change.key.protocol == Protocol::TCP;
            if change.room == KeyRoom::Summary {
                busy.extend((change.count >= BUSY_SUMMARY).then_some((change.key, change.is_allowed)));
                suspects.extend((is_handshake && !change.key.kind().keeps_source()).then_some(change.key));
            } else if is_handshake && !change.was_single {
                *new_sources.entry(change.key.summary(SummaryKind::Service)).or_default() += 1;
            }
        }
        new_sources.retain(|_, count| *count >= MANY_NEW_SOURCES);
        suspects.extend(new_sources.keys());
        let half_open = half_open_among(suspects);
        busy.extend(new_sources.into_keys().filter(|key| half_open.contains(key)).map(|key| (key, true)));
        Self { busy, half_open, ..Self::default() }
    }

    /// Whether [`Self::take_in`] needs the known sources.
    pub fn has_denied_flood(&self) -> bool {
        self.busy.iter().any(|(key, is_allowed)| !is_allowed && !key.kind().keeps_source())
    }

    /// Adds the change to a summary if it belongs to one, and says whether it does. What has been a flow of its own stays
    /// one, and so do a known source's denial in a flood and what a scan has found open.
    pub fn take_in(&mut self, change: &KeyChange, is_taken_up: bool, known: &HashSet<IpAddr>) -> bool {
        let &KeyChange { key, room, is_allowed, .. } = change;
        let belongs = |kind: &SummaryKind| {
            let stands_out = match (is_allowed, kind) {
                (true, SummaryKind::Service) => false,
                (true, SummaryKind::Destination) if self.half_open.contains(&key.summary(*kind)) => false,
                (true, _) => is_taken_up,
                (false, _) => !kind.keeps_source() && (room == KeyRoom::Reserve || known.contains(&key.from)),
            };
            !stands_out && self.busy.contains(&(key.summary(*kind), is_allowed))
        };
        let kind = match room {
            // The kernel gives a few random ports of a flood summaries of their own.
            KeyRoom::Summary if key.kind() == SummaryKind::Service && change.count < BUSY_SUMMARY => {
                Some(Some(SummaryKind::Destination).filter(belongs).unwrap_or(SummaryKind::Service))
            }
            KeyRoom::Summary => Some(key.kind()),
            KeyRoom::Stream => None,
            _ if change.was_single || self.busy.is_empty() => None,
            _ => SummaryKind::in_order(key.protocol.has_ports()).iter().copied().find(belongs),
        };
        let pair = key.summary(SummaryKind::Pair);
        if room != KeyRoom::Summary && self.busy.contains(&(pair, true)) {
            *self.has_only_high_ports.entry(pair).or_insert(true) &= key.port >= FIRST_UNPRIVILEGED_PORT;
        }
        let Some(kind) = kind else { return false };
        let translated = change.translated.filter(|_| kind == SummaryKind::Service);
        let tally = self.tallies.entry((key.summary(kind), is_allowed, translated)).or_default();
        tally.count += u64::from(change.count);
        tally.answered += u64::from(change.answered);
        true
    }

    pub fn flow_key(&self, place: SummaryPlace, tally: SummaryTally, direction: FlowDirection) -> FlowKey {
        let (key, is_allowed, translated) = place;
        let is_in_use = is_allowed && 2 * tally.answered >= tally.count && !self.half_open.contains(&key);
        let breadth = match (is_in_use, key.kind().keeps_source()) {
            (true, _) => FlowBreadth::Merged,
            (false, true) => FlowBreadth::Scan,
            (false, false) => FlowBreadth::Flood,
        };
        let mut flow = flow_key(key, breadth, direction, translated, is_allowed);
        if is_in_use && self.has_only_high_ports.get(&key) == Some(&true) {
            flow.ports = FlowPorts::Range(FIRST_UNPRIVILEGED_PORT, u16::MAX);
        }
        flow
    }
}

/// Unless `breadth` is single, `key` is that of a summary.
pub fn flow_key(
    key: CountedKey,
    breadth: FlowBreadth,
    direction: FlowDirection,
    translated: Option<SocketAddr>,
    allowed: bool,
) -> FlowKey {
    let CountedKey { from, to, protocol, port } = key;
    let is_summary = breadth != FlowBreadth::Single;
    let network = |address: IpAddr| {
        if is_summary && address.is_unspecified() { IpNet::new_assert(address, 0) } else { address.into() }
    };
    let [kind, code] = port.to_be_bytes();
    let ports = match (is_summary && port == 0, protocol.has_ports()) {
        (true, true) => FlowPorts::Range(1, u16::MAX),
        (false, true) => FlowPorts::One(port),
        (false, false) if protocol.is_icmp() => FlowPorts::Icmp { kind, code },
        (_, false) => FlowPorts::None,
    };
    FlowKey { direction, protocol, from: network(from), to: network(to), ports, translated, allowed, breadth }
}
