//! Sums flows up as they come, in bounded memory.
//!
//! When there are too many rows, the fold goes over to the next [`FoldGrain`]. It so ends at the finest grain that fits,
//! in whichever order the flows came.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap, hash_map::Entry},
    sync::Arc,
};

use foldhash::fast::RandomState;
use roaring::RoaringBitmap;
use serval_calico::Protocol;
use serval_flows::{Decision, Flow, FlowBreadth, FlowDirection, FlowOwner, FlowPorts};

use crate::{
    fate::FlowFate,
    parties::{FlowEnd, PartyBook},
};

/// A row takes some 500 bytes.
pub(crate) const MAX_ROWS: usize = 100_000;
/// No table of single peers is readable with more, so only `--all` keeps them.
const MAX_ROWS_OF_PEERS: usize = 10_000;
const FIRST_HIGH_PORT: u16 = 1024;
/// Linux's default.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// What rows tell apart. Each grain gives up one more thing than the one before.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FoldGrain {
    #[default]
    Peers,
    Roles,
    /// A flood goes before anything that was in use.
    NoVainAddresses,
    /// Of the same flows.
    NoVainPorts,
    NoPublicAddresses,
    NoAddresses,
    NoHighPorts,
    NoPorts,
    Kinds,
}

/// Which host has reported a connection, in the order in which its packets meet them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum FlowWitness {
    Sender,
    Router,
    Receiver,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FlowService {
    pub protocol: Protocol,
    pub ports: FlowPorts,
    /// The port after a NAT rule, if it is another.
    pub translated: Option<u16>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FoldKey {
    /// The sender and the receiver, as in each pair here.
    pub ends: [FlowEnd; 2],
    pub service: FlowService,
    pub breadth: FlowBreadth,
    /// Only rows that are alike in this can be about the same connections.
    pub is_asked: [bool; 2],
    pub witness: FlowWitness,
    pub fate: FlowFate,
}

/// What policy said of a flow. Of a row's flows, the greatest is shown.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FlowRuling {
    pub disagrees: bool,
    pub witness: FlowWitness,
    recency: Reverse<u64>,
    pub decision: Option<Arc<Decision>>,
    pub reporter: u32,
}

#[derive(Debug, Clone)]
pub(crate) struct FlowSum {
    pub count: u64,
    /// Those that have the row's fate. The others are of the same flows, but were not answered.
    pub matching: u64,
    /// Seconds since it was last seen.
    pub age: u64,
    /// By a host's clock.
    pub last: u64,
    pub ruling: FlowRuling,
    pub has_other_rules: bool,
    pub owners: [Option<Arc<FlowOwner>>; 2],
    pub has_other_owners: [bool; 2],
    /// The named parties at each end.
    pub members: [RoaringBitmap; 2],
}

pub(crate) type FoldRow = (FoldKey, FlowSum);

/// What a person reads: one or more rows, whoever reported them.
#[derive(Debug, Clone)]
pub(crate) struct FlowLine {
    pub ends: [FlowEnd; 2],
    pub services: BTreeSet<FlowService>,
    pub breadth: FlowBreadth,
    pub fate: FlowFate,
    pub sum: FlowSum,
}

#[derive(Debug, Default)]
pub(crate) struct FlowFold {
    pub grain: FoldGrain,
    keeps_peers: bool,
    rows: HashMap<FoldKey, FlowSum, RandomState>,
}

/// A flow, with what the view has worked out of it.
pub(crate) struct NamedFlow {
    pub flow: Flow,
    pub fate: FlowFate,
    pub reporter: u32,
    /// The named parties at its ends.
    pub parties: [Option<u32>; 2],
}

impl NamedFlow {
    /// A host is at its own end whichever address that has.
    pub fn new(book: &PartyBook, reporter: u32, flow: Flow, fate: FlowFate) -> Self {
        let end = |own, network| if flow.key.direction == own { Some(reporter) } else { book.at(network) };
        let parties = [end(FlowDirection::Out, flow.key.from), end(FlowDirection::In, flow.key.to)];
        Self { flow, fate, reporter, parties }
    }
}

impl FoldGrain {
    fn next(self) -> Option<Self> {
        use FoldGrain::*;
        [Roles, NoVainAddresses, NoVainPorts, NoPublicAddresses, NoAddresses, NoHighPorts, NoPorts, Kinds]
            .into_iter()
            .find(|grain| *grain > self)
    }

    /// What a reader must be told.
    pub fn remark(self) -> Option<String> {
        let lost = match self {
            Self::Peers | Self::Roles => return None,
            Self::NoVainAddresses => "the addresses of failed attempts",
            Self::NoVainPorts => "the addresses and ports of strangers' failed attempts",
            Self::NoPublicAddresses => "public addresses, or strangers' failed attempts,",
            Self::NoAddresses => "addresses",
            Self::NoHighPorts => "addresses and ports above 1023",
            Self::NoPorts => "addresses and ports",
            Self::Kinds => "addresses, ports and roles",
        };
        Some(format!("There are too many kinds of flow to tell {lost} apart. Ask fewer hosts, or add a filter."))
    }

    fn end(self, parties: &PartyBook, end: FlowEnd, fate: FlowFate) -> FlowEnd {
        let lost_at = |is_private| match is_private {
            _ if fate.led_nowhere() => Self::NoVainAddresses,
            true => Self::NoAddresses,
            false => Self::NoPublicAddresses,
        };
        match end {
            _ if self == Self::Kinds && parties.kind(end).is_some() => parties.kind(end).map_or(end, FlowEnd::Kind),
            FlowEnd::Party(party) if self >= Self::Roles => parties.group_of(party),
            _ if self < Self::NoVainAddresses => end,
            _ => match end.is_private() {
                Some(is_private) if self >= lost_at(is_private) => FlowEnd::Addresses { is_private, count: None },
                _ => end,
            },
        }
    }

    fn key(self, parties: &PartyBook, mut key: FoldKey) -> FoldKey {
        key.ends = key.ends.map(|end| self.end(parties, end, key.fate));
        let has_stranger = key.ends.iter().any(|end| matches!(end, FlowEnd::Addresses { .. }));
        let has_no_ports =
            self >= if has_stranger && key.fate.led_nowhere() { Self::NoVainPorts } else { Self::NoPorts };
        if has_no_ports || self >= Self::NoHighPorts {
            key.service.translated = None;
            key.service.ports = match key.service.ports.range() {
                None => FlowPorts::None,
                _ if has_no_ports => FlowPorts::Range(0, u16::MAX),
                Some((FIRST_EPHEMERAL_PORT.., _)) => FlowPorts::Range(FIRST_EPHEMERAL_PORT, u16::MAX),
                Some((FIRST_HIGH_PORT.., ..FIRST_EPHEMERAL_PORT)) => {
                    FlowPorts::Range(FIRST_HIGH_PORT, FIRST_EPHEMERAL_PORT - 1)
                }
                Some((first, last)) if first == last => FlowPorts::One(first),
                Some(_) => FlowPorts::Range(0, u16::MAX),
            };
        }
        key
    }
}

impl FlowSum {
    /// Adds other connections.
    pub fn add(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.matching = self.matching.saturating_add(other.matching);
        self.age = self.age.min(other.age);
        self.last = self.last.max(other.last);
        self.has_other_rules |= other.has_other_rules || self.ruling.decision != other.ruling.decision;
        self.add_parties(&other);
        if other.ruling > self.ruling {
            self.ruling = other.ruling;
        }
    }

    /// Adds what an earlier host on their way says of the same connections.
    pub fn overlap(&mut self, earlier: Self) {
        if earlier.count > self.count {
            (self.count, self.matching) = (earlier.count, earlier.matching.max(self.matching));
            (self.age, self.last) = (self.age.min(earlier.age), self.last.max(earlier.last));
        }
        self.add_parties(&earlier);
        if earlier.ruling.disagrees && !self.ruling.disagrees {
            (self.ruling, self.has_other_rules) = (earlier.ruling, earlier.has_other_rules);
        }
    }

    fn add_parties(&mut self, other: &Self) {
        for end in 0..2 {
            if !other.members[end].is_empty() {
                self.members[end] |= &other.members[end];
            }
            self.has_other_owners[end] |= other.has_other_owners[end];
            if other.owners[end].is_some() && other.owners[end] != self.owners[end] {
                self.has_other_owners[end] |= self.owners[end].is_some();
                if other.owners[end] > self.owners[end] {
                    self.owners[end].clone_from(&other.owners[end]);
                }
            }
        }
    }

    pub fn add_to<'a, K>(self, entry: Entry<'a, K, Self>) -> &'a mut Self {
        match entry {
            Entry::Vacant(entry) => entry.insert(self),
            Entry::Occupied(entry) => {
                let sum = entry.into_mut();
                sum.add(self);
                sum
            }
        }
    }
}

impl FlowFold {
    pub fn new(grain: FoldGrain, keeps_peers: bool) -> Self {
        Self { grain, keeps_peers, rows: HashMap::default() }
    }

    /// `now` is by the reporter's clock.
    pub fn add(&mut self, parties: &PartyBook, now: u64, flow: &NamedFlow) {
        let &NamedFlow { ref flow, fate, reporter, parties: named } = flow;
        let Flow { key, tally, .. } = flow;
        let witness = match key.direction {
            FlowDirection::Out => FlowWitness::Sender,
            // A published port is forwarded to its container.
            _ if named[1] == Some(reporter) => FlowWitness::Receiver,
            _ => FlowWitness::Router,
        };
        let end = |party: Option<u32>, network| party.map_or(FlowEnd::Network(network), FlowEnd::Party);
        let translated = key.translated.map(|to| to.port()).filter(|port| key.ports != FlowPorts::One(*port));
        let row = FoldKey {
            ends: [end(named[0], key.from), end(named[1], key.to)],
            service: FlowService { protocol: key.protocol, ports: key.ports, translated },
            breadth: key.breadth,
            is_asked: named.map(|party| party.is_some_and(|party| parties.party(party).is_asked)),
            witness,
            fate,
        };
        let decision = if fate.is_staged() { &flow.staged } else { &flow.decision };
        let disagrees = !fate.is_staged() && decision.as_ref().is_some_and(|it| it.disagrees_with(key.allowed));
        let age = now.saturating_sub(tally.last);
        let is_partial = fate == FlowFate::Answered && tally.answered > 0;
        let sum = FlowSum {
            count: tally.count,
            matching: if is_partial { tally.answered.min(tally.count) } else { tally.count },
            age,
            last: tally.last,
            ruling: FlowRuling { disagrees, witness, recency: Reverse(age), decision: decision.clone(), reporter },
            has_other_rules: false,
            owners: [FlowWitness::Sender, FlowWitness::Receiver]
                .map(|own| (witness == own).then(|| flow.owner.clone())?),
            has_other_owners: [false; 2],
            members: Default::default(),
        };
        let sum = sum.add_to(self.rows.entry(self.grain.key(parties, row)));
        for (members, party) in sum.members.iter_mut().zip(named) {
            if let Some(party) = party {
                members.insert(party);
            }
        }
        while let Some(grain) = self.is_full().then(|| self.grain.next()).flatten() {
            self.rows = regrained(std::mem::take(&mut self.rows), parties, grain);
            self.grain = grain;
        }
    }

    fn is_full(&self) -> bool {
        self.rows.len() > if self.grain == FoldGrain::Peers && !self.keeps_peers { MAX_ROWS_OF_PEERS } else { MAX_ROWS }
    }

    /// The rows at this grain or a coarser one, in the order of their keys.
    pub fn rows_at(&self, parties: &PartyBook, grain: FoldGrain) -> Vec<FoldRow> {
        let rows = self.rows.iter().map(|(key, sum)| (*key, sum.clone()));
        let mut rows = match grain > self.grain {
            true => Vec::from_iter(regrained(rows, parties, grain)),
            false => Vec::from_iter(rows),
        };
        rows.sort_unstable_by_key(|(key, _)| *key);
        rows
    }
}

fn regrained(
    rows: impl IntoIterator<Item = FoldRow>,
    parties: &PartyBook,
    grain: FoldGrain,
) -> HashMap<FoldKey, FlowSum, RandomState> {
    let mut coarse = HashMap::default();
    for (key, sum) in rows {
        sum.add_to(coarse.entry(grain.key(parties, key)));
    }
    coarse
}
