//! The connections that are open now, which the table does not see again after their first packet.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    hash::{BuildHasher, RandomState},
    net::SocketAddr,
    time::{Duration, Instant},
};

use serval_calico::Protocol;
use serval_flows::FlowDirection;

use super::{
    listeners::HostListeners,
    owners::SocketOwner,
    routing::HostRouting,
    sockets::{self, SocketState},
    tracked::{self, TrackedConnection},
};
use crate::counting::key::{CountedKey, SummaryKind};

const CENSUS_EVERY: Duration = Duration::from_secs(60);
/// To list a socket or a connection takes about 2 µs. With this pause for each, listing takes 0.1% of a core.
const PAUSE_FOR_EACH: Duration = Duration::from_millis(2);
/// This many can be listed at every reading.
const FEW_SOCKETS: u32 = 1000;
/// With more keys, the busiest ports' are merged.
const MAX_KEYS: usize = 12_000;
const MAX_MERGED_KEYS: usize = 1024;
/// Of each of the lists that a census keeps on the side.
const MAX_REMEMBERED: usize = 16_384;
/// Above the default size of the kernel's table on a large machine. Further ones are not seen.
const MAX_TRACKED: usize = 1 << 20;
/// Every host sends it now and then, and gets no reply.
const IGMP: Protocol = Protocol(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct OpenKey {
    pub key: CountedKey,
    /// `key` is that of a summary.
    pub is_merged: bool,
    pub direction: FlowDirection,
    pub translated: Option<SocketAddr>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct OpenCount {
    pub count: u32,
    pub answered: u32,
    pub owner: SocketOwner,
}

#[derive(Debug, Default)]
pub struct OpenCensus(pub BTreeMap<OpenKey, OpenCount>);

impl OpenKey {
    fn merged(self) -> Self {
        let is_out = self.direction == FlowDirection::Out;
        let key = self.key.summary(if is_out { SummaryKind::Sweep } else { SummaryKind::Service });
        Self { key, is_merged: true, translated: self.translated.filter(|_| !is_out), ..self }
    }
}

impl OpenCensus {
    fn add(&mut self, key: OpenKey, OpenCount { count, answered, owner }: OpenCount) {
        let fits = |key, most| self.0.len() < most || self.0.contains_key(key);
        let merged = key.merged();
        let key = match () {
            () if fits(&key, MAX_KEYS) && !self.0.contains_key(&merged) => key,
            () if fits(&merged, MAX_KEYS + MAX_MERGED_KEYS) => merged,
            () => return,
        };
        let sum = self.0.entry(key).or_insert(OpenCount { owner, ..OpenCount::default() });
        sum.count += count;
        sum.answered += answered;
    }

    /// Moves the keys of each port that has a merged key into that.
    fn merge(&mut self) {
        let merged: Vec<_> = self.0.keys().filter(|key| key.is_merged).copied().collect();
        let is_crowded = |key: &OpenKey| !key.is_merged && merged.binary_search(&key.merged()).is_ok();
        for (key, count) in Vec::from_iter(self.0.extract_if(.., |key, _| is_crowded(key))) {
            self.add(key, count);
        }
    }
}

#[derive(Debug)]
pub struct OpenConnections {
    next_census: Instant,
    next_owners: Instant,
    /// Hashes of the one-way connections of the last census. `None` before the first.
    one_way: Option<HashSet<u64>>,
    hasher: RandomState,
    /// Whether a connection has been in use for two censuses without a reply, as syslog's or VRRP's is.
    pub has_met_stream: bool,
}

impl Default for OpenConnections {
    fn default() -> Self {
        Self {
            next_census: Instant::now(),
            next_owners: Instant::now(),
            one_way: None,
            hasher: RandomState::new(),
            has_met_stream: false,
        }
    }
}

fn key_between(from: SocketAddr, to: SocketAddr, protocol: Protocol) -> CountedKey {
    CountedKey { from: from.ip(), to: to.ip(), protocol, port: to.port() }
}

impl OpenConnections {
    pub fn is_census_due(&self) -> bool {
        Instant::now() >= self.next_census
    }

    /// The host's own TCP connections come from its sockets, which also has those that began before the kernel tracked any.
    pub fn census(&mut self, routing: &mut HostRouting, listeners: &HostListeners) -> OpenCensus {
        let mut census = OpenCensus::default();
        let ephemeral = sockets::ephemeral_ports();
        let is_backwards = |from: u16, to: u16| !ephemeral.contains(&from) && from != 0 && ephemeral.contains(&to);
        // The socket that accepted a connection may have been closed since.
        let seems_incoming = |local: SocketAddr, peer: SocketAddr| {
            listeners.owner(Protocol::TCP, local).is_some() || is_backwards(local.port(), peer.port())
        };
        // The host's own connections that began the other way than their ports suggest, as an NFS client's can.
        let mut misleading = HashSet::new();
        let mut one_way = HashSet::new();
        let mut translated_clients = HashSet::new();

        let mut listed = tracked::visit(MAX_TRACKED, |connection| {
            let TrackedConnection { mut key, source_port, translated, is_answered, is_assured, .. } = connection;
            let is_tcp = key.protocol == Protocol::TCP;
            if is_tcp && !(connection.is_established && is_answered) {
                return;
            }
            // The kernel keeps a one-way connection for a while after a single packet. A stream is there a second time.
            if !is_tcp && !is_assured {
                let hash = self.hasher.hash_one((key, source_port));
                one_way.extend((one_way.len() < MAX_REMEMBERED).then_some(hash));
                if self.one_way.as_ref().is_some_and(|former| !former.contains(&hash)) {
                    return;
                }
            }
            let Some(direction) = routing.direction(&key, translated.map(|to| to.ip())) else { return };
            match (is_tcp, direction, translated) {
                (true, FlowDirection::Forward, None)
                    if connection.is_picked_up && is_backwards(source_port, key.port) =>
                {
                    key = CountedKey { from: key.to, to: key.from, port: source_port, ..key };
                }
                (true, FlowDirection::Forward, _) | (false, ..) => {}
                (true, _, Some(_)) if translated_clients.len() < MAX_REMEMBERED => {
                    translated_clients.insert(SocketAddr::new(key.from, source_port));
                }
                (true, ..) => {
                    let (from, to) = (SocketAddr::new(key.from, source_port), SocketAddr::new(key.to, key.port));
                    let is_in = direction == FlowDirection::In;
                    let (local, peer) = if is_in { (to, from) } else { (from, to) };
                    let misleads = !connection.is_picked_up && seems_incoming(local, peer) != is_in;
                    misleading.extend((misleads && misleading.len() < MAX_REMEMBERED).then_some((local, peer)));
                    return;
                }
            }
            let to = translated.unwrap_or(SocketAddr::new(key.to, key.port));
            let is_in = direction == FlowDirection::In;
            let is_taken_up = is_in && listeners.takes_up(key.protocol, to);
            let is_stream = self.one_way.is_some() && !is_answered && !key.protocol.is_icmp() && key.protocol != IGMP;
            self.has_met_stream |= is_stream && (is_taken_up || !is_in);
            let answered = (is_answered || is_taken_up).into();
            let owner = listeners.owner(key.protocol, to).filter(|_| is_in).unwrap_or_default();
            census
                .add(OpenKey { key, is_merged: false, direction, translated }, OpenCount { count: 1, answered, owner });
        });

        sockets::visit(Protocol::TCP, &[SocketState::Connected], |socket| {
            listed += 1;
            let (local, peer) = (socket.local, socket.peer);
            if routing.is_own(peer.ip()) || [local, peer].iter().any(|end| translated_clients.contains(end)) {
                return;
            }
            let is_in = seems_incoming(local, peer) != misleading.contains(&(local, peer));
            let listener = listeners.owner(Protocol::TCP, local).filter(|_| is_in);
            let (direction, key) = if is_in {
                (FlowDirection::In, key_between(peer, local, Protocol::TCP))
            } else {
                (FlowDirection::Out, key_between(local, peer, Protocol::TCP))
            };
            let count = OpenCount { count: 1, answered: 1, owner: listener.unwrap_or(socket.owner) };
            census.add(OpenKey { key, is_merged: false, direction, translated: None }, count);
        });

        census.merge();
        self.one_way = Some(one_way);
        self.next_census = Instant::now() + CENSUS_EVERY.max(PAUSE_FOR_EACH * listed as u32);
        census
    }

    /// The owners of those outgoing keys that still have a socket. Empty if the sockets were listed too recently.
    pub fn owners(&mut self, wanted: &HashSet<CountedKey>) -> HashMap<CountedKey, SocketOwner> {
        let mut owners = HashMap::new();
        if wanted.is_empty() || Instant::now() < self.next_owners {
            return owners;
        }
        let mut listed: u32 = 0;
        for protocol in [Protocol::TCP, Protocol::UDP] {
            sockets::visit(protocol, &[SocketState::Connected, SocketState::Connecting], |socket| {
                listed += 1;
                let key = key_between(socket.local, socket.peer, protocol);
                owners.extend(wanted.contains(&key).then_some((key, socket.owner)));
            });
        }
        self.next_owners = Instant::now() + PAUSE_FOR_EACH * listed.saturating_sub(FEW_SOCKETS);
        owners
    }
}
