//! Puts a set of addresses into words: as whole IP versions, network sets, groups of peers and ranges, with exceptions.

use std::{cmp::Reverse, collections::HashMap, net::IpAddr, rc::Rc};

use serval_explain::exact::{AddressSet, FleetAnalysis};
use serval_flows::PeerKind;
use serval_traffic::counted;

use super::{
    catalog::{AddressCatalog, AddressMention, AddressTerms, AddressWords, CatalogEntry},
    groups::{FoldedPeers, PeerGroups, noun},
    spans::{AddressSpan, merged, without},
};

/// A set with more ranges and names than this refers to its groups and network sets, and does not repeat them.
const MAX_INLINE: usize = 256;
/// A group or a network set that is smaller is repeated all the same.
const MIN_SHARED: usize = 8;
/// A gap that is this many times smaller than a range beside it is put as an exception.
const SMALL_GAP: u128 = 256;

pub(crate) struct AddressWording {
    pub groups: PeerGroups,
    /// Each address with each peer that has it, in order.
    owners: Vec<(IpAddr, usize)>,
    /// Each of those addresses once.
    owned: Vec<IpAddr>,
    /// Those with the most ranges come first.
    network_sets: Vec<(Rc<str>, Vec<AddressSpan>)>,
    pools: Vec<AddressSpan>,
    catalog: AddressCatalog,
    known: HashMap<AddressSet, AddressMention>,
    /// The place in the catalog of each part that large sets refer to, and its addresses.
    shared: HashMap<SharedPart, (usize, Vec<AddressSpan>)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum SharedPart {
    NetworkSet(usize),
    /// With the IP versions that are meant.
    Group(usize, [bool; 2]),
}

/// A list of ranges, by what has their addresses.
struct AddressBreakdown {
    network_sets: Vec<usize>,
    /// The IP versions of the peers' addresses.
    versions: [bool; 2],
    /// The peers that have no other address of those versions.
    peers: Vec<FoldedPeers>,
    partial_peers: Vec<FoldedPeers>,
    /// The largest first.
    ranges: Vec<AddressSpan>,
}

impl AddressWording {
    pub fn new(analysis: &FleetAnalysis<'_>, catalog: AddressCatalog) -> Self {
        let groups = PeerGroups::of(analysis);
        let peers = groups.peers.iter().enumerate();
        let mut owners = Vec::from_iter(peers.flat_map(|(at, peer)| peer.addresses.iter().map(move |it| (*it, at))));
        owners.sort_unstable();
        owners.dedup();
        let mut owned = Vec::from_iter(owners.iter().map(|(address, _)| *address));
        owned.dedup();
        let sets = analysis.peers().map(|(_, peer)| peer).filter(|peer| peer.kind == PeerKind::NetworkSet);
        let sets = sets.map(|set| (set.name.as_str().into(), merged(set.networks.iter().map(|it| (*it).into()))));
        let mut network_sets: Vec<(Rc<str>, Vec<AddressSpan>)> = sets.collect();
        network_sets.sort_by_key(|(_, spans)| Reverse(spans.len()));
        let pools = analysis.pools().into_iter().map(AddressSpan::from).collect();
        Self { groups, owners, owned, network_sets, pools, catalog, known: HashMap::new(), shared: HashMap::new() }
    }

    pub fn mention(&mut self, set: &AddressSet) -> AddressMention {
        if let Some(known) = self.known.get(set) {
            return known.clone();
        }
        let spans = Vec::from_iter(set.ranges().into_iter().map(|range| AddressSpan(*range.start(), *range.end())));
        let has_most_of = |version: &AddressSpan| {
            let own = spans.iter().filter(|span| span.0.is_ipv6() == version.0.is_ipv6());
            own.map(|span| span.size()).sum::<u128>() > version.size() / 2 + 1
        };
        let versions = Vec::from_iter(AddressSpan::VERSIONS.into_iter().filter(has_most_of));
        let outline = self.outline(without(&spans, &versions));
        let holes = without(&merged([&versions[..], &outline].concat()), &spans);
        let (inside, outside) = (self.break_down(outline), self.break_down(holes.clone()));

        let names_peers = !(inside.peers.is_empty() && inside.partial_peers.is_empty());
        let mut words = AddressWords { names_peers, ..AddressWords::default() };
        match versions[..] {
            [] => {}
            [version] => words.terms.push(|| format!("any IPv{} address", if version.0.is_ipv6() { 6 } else { 4 })),
            _ => words.terms.push(|| "any address".to_owned()),
        }
        self.add_terms(&mut words.terms, &inside, &spans, true);
        self.add_terms(&mut words.exceptions, &outside, &holes, false);

        let entry = CatalogEntry { text: words.to_string(), ..self.entry(spans, &inside, &outside) };
        let mention = AddressMention { set: set.clone(), words: Rc::new(words), place: self.catalog.add(entry) };
        self.known.insert(set.clone(), mention.clone());
        mention
    }

    fn owners_in(&self, span: AddressSpan) -> &[(IpAddr, usize)] {
        let later = &self.owners[self.owners.partition_point(|(address, _)| *address < span.0)..];
        &later[..later.partition_point(|(address, _)| *address <= span.1)]
    }

    /// Whether each of its addresses is a peer's.
    fn is_owned(&self, span: AddressSpan) -> bool {
        let later = &self.owned[self.owned.partition_point(|address| *address < span.0)..];
        usize::try_from(span.size() - 1).is_ok_and(|last| later.get(last) == Some(&span.1))
    }

    /// Joins the pieces of a network that has lost some peers, or a few other addresses.
    fn outline(&self, spans: Vec<AddressSpan>) -> Vec<AddressSpan> {
        let mut outline = Vec::<AddressSpan>::new();
        // The place of the piece that the next one would be joined to.
        let mut start = None::<usize>;
        for span in spans {
            let is_bridged = |last: &AddressSpan| {
                let is_small = |gap: AddressSpan| gap.size() <= last.size().max(span.size()) / SMALL_GAP;
                last.gap_to(span).is_some_and(|gap| is_small(gap) || self.is_owned(gap))
            };
            start = start.filter(|_| outline.last().is_some_and(is_bridged));
            match start {
                _ if self.is_owned(span) => outline.push(span),
                Some(at) => {
                    outline.truncate(at + 1);
                    outline[at].1 = span.1;
                }
                None => {
                    start = Some(outline.len());
                    outline.push(span);
                }
            }
        }
        outline
    }

    fn break_down(&self, spans: Vec<AddressSpan>) -> AddressBreakdown {
        let (mut rest, mut network_sets) = (spans.clone(), Vec::new());
        for (at, (_, own)) in self.network_sets.iter().enumerate() {
            // A set that merely lies within a wider network would cut that into pieces.
            let is_a_piece = |span: &&AddressSpan| rest.binary_search(span).is_ok() && !self.is_owned(**span);
            if own.iter().all(|span| span.is_within(&spans)) && own.iter().filter(is_a_piece).count() * 2 > own.len() {
                rest = without(&rest, own);
                network_sets.push(at);
            }
        }
        let (owned, mut ranges): (Vec<_>, Vec<_>) = rest.into_iter().partition(|span| self.is_owned(*span));
        ranges.sort_by_key(|span| Reverse(span.size()));
        let mut peers = Vec::from_iter(owned.iter().flat_map(|span| self.owners_in(*span)).map(|(_, peer)| *peer));
        peers.sort_unstable();
        peers.dedup();
        let versions = [false, true].map(|is_ipv6| owned.iter().any(|span| span.0.is_ipv6() == is_ipv6));
        let is_in = |it: &IpAddr| !versions[usize::from(it.is_ipv6())] || AddressSpan(*it, *it).is_within(&spans);
        let (peers, partial): (Vec<_>, Vec<_>) =
            peers.into_iter().partition(|peer| self.groups.peers[*peer].addresses.iter().all(is_in));
        let [peers, partial_peers] = [peers, partial].map(|peers| self.groups.fold(&peers));
        AddressBreakdown { network_sets, versions, peers, partial_peers, ranges }
    }

    /// The widest come first, since a long list is cut. An exception to an exception would be hard to read.
    fn add_terms(&self, terms: &mut AddressTerms, parts: &AddressBreakdown, spans: &[AddressSpan], may_except: bool) {
        let (wide, single): (Vec<_>, Vec<_>) = parts.ranges.iter().partition(|span| span.size() > 1);
        wide.into_iter().for_each(|span| terms.push(|| self.range_text(span)));
        parts.network_sets.iter().for_each(|at| terms.push(|| self.network_set_text(*at)));
        let is_meant = |address| AddressSpan(address, address).is_within(spans);
        for of_kind in parts.peers.chunk_by(|one, other| self.groups.kind(one) == self.groups.kind(other)) {
            match may_except.then(|| self.groups.by_exception(of_kind)).flatten() {
                Some(text) => terms.push(|| text + self.version_suffix(of_kind, parts.versions)),
                None => of_kind.iter().for_each(|folded| terms.push(|| self.group_text(folded, parts.versions))),
            }
        }
        for folded in &parts.partial_peers {
            let suffix = if folded.members.len() == 1 { "" } else { ", at some of their addresses" };
            terms.push(|| self.groups.text(folded, is_meant) + suffix);
        }
        single.into_iter().for_each(|span: AddressSpan| terms.push(|| span.to_string()));
    }

    fn group_text(&self, folded: &FoldedPeers, versions: [bool; 2]) -> String {
        let text = self.groups.text(folded, |address| versions[usize::from(address.is_ipv6())]);
        text + if folded.members.len() == 1 { "" } else { self.version_suffix(std::slice::from_ref(folded), versions) }
    }

    /// It is empty unless the peers also have addresses of a version that is not meant.
    fn version_suffix(&self, folded: &[FoldedPeers], versions: [bool; 2]) -> &'static str {
        let mut addresses = folded.iter().flat_map(|it| &it.members).flat_map(|it| &self.groups.peers[*it].addresses);
        let other = addresses.find(|address| !versions[usize::from(address.is_ipv6())]);
        other.map_or("", |other| if other.is_ipv6() { ", over IPv4" } else { ", over IPv6" })
    }

    fn network_set_text(&self, at: usize) -> String {
        let (name, spans) = &self.network_sets[at];
        match &spans[..] {
            [span] => format!("network set {name} ({span})"),
            [one, other] => format!("network set {name} ({one}, {other})"),
            _ => format!("network set {name} ({})", counted(spans.len(), "range")),
        }
    }

    /// With what is in it.
    fn range_text(&self, span: AddressSpan) -> String {
        let mut peers = Vec::from_iter(self.owners_in(span).iter().map(|(_, peer)| *peer));
        peers.sort_unstable();
        peers.dedup();
        let count = |kind| {
            let count = peers.iter().filter(|peer| self.groups.peers[**peer].kind == kind).count();
            (count > 0).then(|| counted(count, noun(kind)))
        };
        let counts = Vec::from_iter([PeerKind::Host, PeerKind::Node, PeerKind::Pod].into_iter().filter_map(count));
        let pool = if self.pools.contains(&span) { "pool " } else { "" };
        if counts.is_empty() { format!("{pool}{span}") } else { format!("{pool}{span} (has {})", counts.join(", ")) }
    }

    fn entry(
        &mut self,
        spans: Vec<AddressSpan>,
        inside: &AddressBreakdown,
        outside: &AddressBreakdown,
    ) -> CatalogEntry {
        let folded = || inside.peers.iter().chain(&inside.partial_peers);
        let mut entry = CatalogEntry::default();
        let mut ranges = spans;
        if ranges.len() + folded().map(|it| it.members.len()).sum::<usize>() > MAX_INLINE {
            let (included, excluded);
            (entry.includes, included) = self.share(inside, |part| part.iter().all(|span| span.is_within(&ranges)));
            (entry.excludes, excluded) = self.share(outside, |_| true);
            ranges = merged([without(&ranges, &included), excluded].concat());
        }
        let is_included = |folded: &&FoldedPeers| {
            let shared = self.shared.get(&SharedPart::Group(folded.group, inside.versions));
            shared.is_some_and(|(place, _)| entry.includes.contains(place))
        };
        let mut peers = Vec::from_iter(folded().filter(|it| !is_included(it)).flat_map(|it| it.members.clone()));
        peers.sort_unstable();
        peers.dedup();
        entry.network_sets = inside.network_sets.iter().map(|at| self.network_sets[*at].0.clone()).collect();
        self.with_peers(CatalogEntry { ranges, ..entry }, &peers)
    }

    fn with_peers(&self, mut entry: CatalogEntry, peers: &[usize]) -> CatalogEntry {
        for peer in peers.iter().map(|peer| &self.groups.peers[*peer]) {
            match peer.kind {
                PeerKind::Node => entry.nodes.push(peer.name.clone()),
                PeerKind::Pod => entry.pods.push(peer.name.clone()),
                _ => entry.hosts.push(peer.name.clone()),
            }
        }
        entry
    }

    /// Gives the large groups and network sets among `parts` entries of their own. Returns the places of those that
    /// `fit`, and all of their addresses.
    fn share(
        &mut self,
        parts: &AddressBreakdown,
        fits: impl Fn(&[AddressSpan]) -> bool,
    ) -> (Vec<usize>, Vec<AddressSpan>) {
        let mut keys = Vec::new();
        for &at in parts.network_sets.iter().filter(|at| self.network_sets[**at].1.len() >= MIN_SHARED) {
            let (key, (name, ranges)) = (SharedPart::NetworkSet(at), &self.network_sets[at]);
            if !self.shared.contains_key(&key) {
                let (text, network_sets) = (self.network_set_text(at), vec![name.clone()]);
                let entry = CatalogEntry { text, ranges: ranges.clone(), network_sets, ..CatalogEntry::default() };
                self.shared.insert(key, (self.catalog.add(entry), ranges.clone()));
            }
            keys.push(key);
        }
        for folded in parts.peers.iter().filter(|it| self.groups.is_whole(it) && it.members.len() >= MIN_SHARED) {
            let key = SharedPart::Group(folded.group, parts.versions);
            if !self.shared.contains_key(&key) {
                let addresses = folded.members.iter().flat_map(|peer| &self.groups.peers[*peer].addresses);
                let addresses = addresses.filter(|address| parts.versions[usize::from(address.is_ipv6())]);
                let ranges = merged(addresses.map(|address| AddressSpan(*address, *address)));
                let text = self.group_text(folded, parts.versions);
                let entry = CatalogEntry { text, ranges: ranges.clone(), ..CatalogEntry::default() };
                self.shared.insert(key, (self.catalog.add(self.with_peers(entry, &folded.members)), ranges));
            }
            keys.push(key);
        }
        let fitting = Vec::from_iter(keys.iter().map(|key| &self.shared[key]).filter(|(_, spans)| fits(spans)));
        (fitting.iter().map(|(place, _)| *place).collect(), merged(fitting.iter().flat_map(|it| &it.1).copied()))
    }
}
