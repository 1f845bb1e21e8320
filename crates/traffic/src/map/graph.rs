//! What the map shows: its boxes, and their rows.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
};

use roaring::RoaringBitmap;
use serval_flows::{FlowBreadth, PeerKind};

use crate::{
    account::SurveyAccount,
    fate::FlowFate,
    fold::FlowService,
    lines::FlowLine,
    parties::{FlowEnd, PartyBook, noun},
    words::{amount, counted},
};

/// Beyond these, the least busy share one box.
const MAX_BOXES: usize = 30;
/// Beyond these, the least busy addresses share a box for the private ones and one for the public ones.
const MAX_ADDRESS_BOXES: usize = 6;
/// Beyond these, the least busy are left out.
const MAX_ARROWS: usize = 120;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ArrowStyle {
    Answered,
    Unanswered,
    Denied,
}

pub(super) struct TalkGraph {
    pub boxes: Vec<MapBox>,
    /// Sentences on what did not fit.
    pub omissions: Vec<String>,
}

pub(super) struct MapBox {
    pub title: String,
    /// Such as `12 hosts`.
    pub subtitle: String,
    /// Those of its hosts that did not answer.
    pub unanswered: usize,
    pub kind: Option<PeerKind>,
    pub rows: Vec<MapRow>,
}

/// The arrows into one box that have the same ports and outcome.
pub(super) struct MapRow {
    pub ports: ArrowPorts,
    /// Each box, with its connections.
    pub senders: Vec<(usize, u64)>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ArrowPorts {
    pub style: ArrowStyle,
    /// A scan or a flood, or else single.
    pub breadth: FlowBreadth,
    pub services: BTreeSet<FlowService>,
    pub disagrees: bool,
}

/// Which ends share a box. `None` is the box of those that do not fit.
fn places(lines: &[FlowLine], parties: &PartyBook) -> BTreeMap<FlowEnd, Option<FlowEnd>> {
    let mut traffic = BTreeMap::<FlowEnd, u64>::new();
    for (end, line) in lines.iter().flat_map(|line| line.ends.map(|end| (end, line))) {
        let total = traffic.entry(end).or_default();
        *total = total.saturating_add(line.sum.count);
    }
    let mut ends = Vec::from_iter(traffic.keys().copied());
    ends.sort_by_cached_key(|end| {
        (parties.kind(*end) != Some(PeerKind::Host), Reverse(traffic[end]), parties.order(*end))
    });
    let lesser_addresses = ends.iter().filter(|end| end.is_private().is_some()).skip(MAX_ADDRESS_BOXES);
    let lesser_addresses = BTreeSet::from_iter(lesser_addresses);
    let shared = |end: &FlowEnd| match end.is_private().filter(|_| lesser_addresses.contains(end)) {
        Some(is_private) => FlowEnd::Addresses { is_private, count: None },
        None => *end,
    };
    let fits = BTreeSet::from_iter(ends.iter().map(shared)).len() <= MAX_BOXES;
    let mut kept = BTreeSet::new();
    let mut place = |end: FlowEnd| {
        if fits || kept.len() < MAX_BOXES - 1 {
            kept.insert(end);
        }
        kept.get(&end).copied()
    };
    ends.iter().map(|end| (*end, place(shared(end)))).collect()
}

impl TalkGraph {
    pub fn of(lines: &[FlowLine], parties: &PartyBook, account: &SurveyAccount) -> Self {
        let places = places(lines, parties);
        let mut order = Vec::from_iter(BTreeSet::from_iter(places.values().copied()));
        order.sort_by_cached_key(|place| (place.is_none(), place.map(|end| parties.order(end))));
        let number =
            |end: FlowEnd| order.iter().position(|place| *place == places[&end]).expect("each end has a place");
        let mut members = vec![RoaringBitmap::new(); order.len()];
        let mut arrows = BTreeMap::<_, (ArrowPorts, u64)>::new();
        for line in lines {
            let ends = line.ends.map(number);
            let style = match line.fate {
                FlowFate::Answered => ArrowStyle::Answered,
                FlowFate::Denied => ArrowStyle::Denied,
                _ => ArrowStyle::Unanswered,
            };
            let breadth = if line.breadth == FlowBreadth::Merged { FlowBreadth::Single } else { line.breadth };
            let none = (ArrowPorts { style, breadth, services: BTreeSet::new(), disagrees: false }, 0);
            let (ports, count) = arrows.entry((ends, style, breadth)).or_insert(none);
            ports.services.extend(&line.services);
            ports.disagrees |= line.sum.ruling.disagrees;
            *count = count.saturating_add(line.sum.count);
            for (end, own) in ends.into_iter().zip(&line.sum.members) {
                members[end] |= own;
            }
        }
        let mut silent = HashMap::<FlowEnd, usize>::new();
        for host in account.unanswered().filter_map(|(host, _)| parties.find_host(host)) {
            *silent.entry(parties.group_of(host)).or_default() += 1;
        }
        let others = places.values().filter(|place| place.is_none()).count();
        let empty_box = |(place, members): (&Option<FlowEnd>, &RoaringBitmap)| MapBox {
            title: place.map_or("all others".to_owned(), |end| parties.name(end)),
            subtitle: place
                .map_or(format!("{} roles and peers", amount(others as u64)), |end| subtitle(parties, end, members)),
            unanswered: place.and_then(|end| silent.get(&end).copied()).unwrap_or(0),
            kind: place.and_then(|end| parties.kind(end)),
            rows: Vec::new(),
        };
        let mut graph = Self { boxes: order.iter().zip(&members).map(empty_box).collect(), omissions: Vec::new() };
        if others > 0 {
            graph.omissions.push(format!("The {others} least busy roles and peers share the box \"all others\"."));
        }
        graph.add_arrows(arrows.into_iter().map(|((ends, ..), (ports, count))| (ends, ports, count)).collect());
        graph
    }

    fn add_arrows(&mut self, mut arrows: Vec<([usize; 2], ArrowPorts, u64)>) {
        // The styles take turns, so that neither denials nor what works can crowd the other out.
        arrows.sort_by_key(|(.., count)| Reverse(*count));
        let mut turns = BTreeMap::<_, usize>::new();
        let mut arrows = Vec::from_iter(arrows.into_iter().map(|arrow| {
            let turn = turns.entry((arrow.1.style, arrow.1.breadth)).or_default();
            *turn += 1;
            (*turn, arrow)
        }));
        arrows.sort_by_key(|(turn, _)| *turn);
        if let Some(rest @ 1..) = arrows.len().checked_sub(MAX_ARROWS) {
            let rest = counted(rest, "arrow");
            self.omissions
                .push(format!("The map leaves out {rest}, the least busy. Ask fewer hosts, or add a filter."));
        }
        let mut rows = BTreeMap::<_, Vec<_>>::new();
        for (_, ([from, to], ports, count)) in arrows.into_iter().take(MAX_ARROWS) {
            rows.entry((to, ports)).or_default().push((from, count));
        }
        for ((to, ports), senders) in rows {
            self.boxes[to].rows.push(MapRow { ports, senders });
        }
    }
}

fn subtitle(parties: &PartyBook, end: FlowEnd, members: &RoaringBitmap) -> String {
    match (end, parties.kind(end)) {
        (FlowEnd::Group(id), Some(PeerKind::Host)) => counted(parties.group(id).size, "host"),
        (FlowEnd::Party(_), Some(kind)) => noun(kind).to_owned(),
        (_, Some(kind)) => counted(members.len() as usize, noun(kind)),
        (FlowEnd::Network(one), _) if one.prefix_len() == one.max_prefix_len() => "address".to_owned(),
        _ => "many addresses".to_owned(),
    }
}
