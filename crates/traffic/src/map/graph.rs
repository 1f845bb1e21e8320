//! What the map shows: its boxes, and their rows.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
};

use roaring::RoaringBitmap;
use serval_flows::{FlowBreadth, PeerKind, address::is_one_address};

use super::lettering::caption;
use crate::{
    account::SurveyAccount,
    fate::FlowFate,
    fold::{FlowLine, FlowService},
    lines::by_turns,
    parties::{FlowEnd, PartyBook, noun},
    words::{amount, counted},
};

/// Beyond these, the least busy share one box. Hosts keep theirs longest.
const MAX_BOXES: usize = 30;
/// Beyond these, the least busy addresses share a box for the private ones and one for the public ones.
const MAX_ADDRESS_BOXES: usize = 6;
/// Beyond these, the least busy are left out.
const MAX_ARROWS: usize = 120;
/// Arrows are routine if this many that are answered have the same ports, and the same sender or the same receiver.
const MANY_ALIKE: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum ArrowStyle {
    Answered,
    Unanswered,
    Denied,
}

impl ArrowStyle {
    /// What stands before the senders' names.
    pub fn lead(self) -> &'static str {
        match self {
            Self::Answered => "from",
            Self::Unanswered => "no answer:",
            Self::Denied => "denied:",
        }
    }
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
    /// Lines that name them.
    pub caption: Vec<String>,
}

/// One sender of one row of another box.
#[derive(Clone, Copy)]
pub(super) struct MapArrow {
    pub from: usize,
    pub to: usize,
    pub row: usize,
    pub style: ArrowStyle,
    /// It is one of many that are alike, as are those of monitoring.
    is_routine: bool,
}

impl MapArrow {
    /// How much it counts in the layout, and how strongly it is drawn.
    pub fn weight(&self) -> f64 {
        if self.is_routine { 0.35 } else { 1.0 }
    }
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
    let is_essential = |end| parties.kind(end) == Some(PeerKind::Host) || matches!(end, FlowEnd::Addresses { .. });
    let mut ends = Vec::from_iter(traffic.keys().copied());
    ends.sort_by_cached_key(|end| (!is_essential(*end), Reverse(traffic[end]), parties.order(*end)));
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
            title: place.map_or("all others".to_owned(), |end| title(parties, end)),
            subtitle: place
                .map_or(format!("{} roles and peers", amount(others as u64)), |end| subtitle(parties, end, members)),
            unanswered: place.and_then(|end| silent.get(&end).copied()).unwrap_or(0),
            kind: place.and_then(|end| parties.kind(end)),
            rows: Vec::new(),
        };
        let mut graph = Self { boxes: order.iter().zip(&members).map(empty_box).collect(), omissions: Vec::new() };
        if others > 0 {
            graph.omissions.push(format!("For lack of room, {others} roles and peers share the box \"all others\"."));
        }
        graph.add_arrows(arrows.into_iter().map(|((ends, ..), (ports, count))| (ends, ports, count)).collect());
        graph
    }

    fn add_arrows(&mut self, arrows: Vec<([usize; 2], ArrowPorts, u64)>) {
        let arrows = by_turns(arrows, |(.., count)| *count, |(_, ports, _)| (ports.style, ports.breadth));
        if let Some(rest @ 1..) = arrows.len().checked_sub(MAX_ARROWS) {
            let rest = counted(rest, "arrow");
            self.omissions
                .push(format!("The map leaves out {rest}, the least busy. Ask fewer hosts, or add a filter."));
        }
        let mut rows = BTreeMap::<_, Vec<_>>::new();
        for ([from, to], ports, count) in arrows.into_iter().take(MAX_ARROWS) {
            rows.entry((to, ports)).or_default().push((from, count));
        }
        for ((to, ports), senders) in rows {
            // A role's value is enough here.
            let name = |from: usize| {
                if from == to { "each other" } else { self.boxes[from].title.rsplit('=').next().unwrap_or_default() }
            };
            let caption = caption(ports.style.lead(), &Vec::from_iter(senders.iter().map(|(from, _)| name(*from))));
            self.boxes[to].rows.push(MapRow { ports, senders, caption });
        }
    }

    pub fn arrows(&self) -> Vec<MapArrow> {
        let rows = || self.boxes.iter().flat_map(|receiver| &receiver.rows);
        let mut arrows = Vec::new();
        for (to, receiver) in self.boxes.iter().enumerate() {
            for (row, MapRow { ports, senders, .. }) in receiver.rows.iter().enumerate() {
                for &(from, _) in senders.iter().filter(|(from, _)| *from != to) {
                    let alike = rows().filter(|it| it.ports == *ports && it.senders.iter().any(|it| it.0 == from));
                    let is_routine =
                        ports.style == ArrowStyle::Answered && alike.count().max(senders.len()) >= MANY_ALIKE;
                    arrows.push(MapArrow { from, to, row, style: ports.style, is_routine });
                }
            }
        }
        arrows
    }
}

/// A group of pods has its namespace in the subtitle.
fn title(parties: &PartyBook, end: FlowEnd) -> String {
    let name = parties.name(end);
    match name.split_once('/').filter(|_| parties.kind(end) == Some(PeerKind::Pod)) {
        Some((_, role)) if role != "*" => role.to_owned(),
        _ => name,
    }
}

fn subtitle(parties: &PartyBook, end: FlowEnd, members: &RoaringBitmap) -> String {
    match (end, parties.kind(end)) {
        (FlowEnd::Group(id), Some(PeerKind::Host)) => counted(parties.group(id).size, "host"),
        (FlowEnd::Group(id), Some(PeerKind::Pod)) => {
            let namespace = parties.group(id).name.split('/').next().unwrap_or_default();
            format!("{} in {namespace}", counted(members.len() as usize, "pod"))
        }
        (FlowEnd::Party(_), Some(kind)) => noun(kind).to_owned(),
        (_, Some(kind)) => counted(members.len() as usize, noun(kind)),
        (FlowEnd::Network(one), _) if is_one_address(one) => "address".to_owned(),
        _ => "many addresses".to_owned(),
    }
}
