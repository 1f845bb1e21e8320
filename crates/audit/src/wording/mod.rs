//! A set of connections as rows that a person can read. Their text is folded and may be cut, and their JSON is exact.

mod addresses;
mod catalog;
mod groups;
mod spans;
mod table;
mod traffic;

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap, HashSet},
    net::SocketAddr,
    rc::Rc,
};

pub use catalog::{AddressCatalog, AddressMention};
pub(crate) use groups::noun;
use serde::{Serialize, Serializer};
use serval_calico::Direction;
use serval_explain::exact::{
    AddressSet, ConnectionSet, FleetAnalysis, FleetPeerId, OwnAddress, SingleConnection, TooComplex,
};
use serval_flows::{Decider, RulePlace};
use serval_objects::{Origin, Overlay, Place};
use serval_report::Translation;
pub use table::wrapped_table;
pub(crate) use traffic::range_text;
pub use traffic::{TrafficPart, WordedTraffic};

use self::{addresses::AddressWording, catalog::AddressWords};

/// Groups that stand for some hosts or pods.
const MAX_GROUPS: usize = 3;

/// All connections that have this traffic, one of these sources and one of these destinations.
#[derive(Debug, Clone, Serialize)]
pub struct ConnectionRow {
    pub traffic: WordedTraffic,
    pub from: AddressMention,
    pub to: AddressMention,
}

impl ConnectionRow {
    pub fn contains(&self, connection: &SingleConnection) -> bool {
        self.traffic.set.contains(connection)
            && self.from.set.contains(connection.from)
            && self.to.set.contains(connection.to)
    }
}

/// It names addresses by the peers of one analysis, and words each set once.
pub struct ConnectionWording<'a, 'c> {
    analysis: &'a FleetAnalysis<'c>,
    addresses: Rc<RefCell<AddressWording>>,
    traffic: RefCell<HashMap<Vec<TrafficPart>, WordedTraffic>>,
    rows: RefCell<HashMap<ConnectionSet, Vec<ConnectionRow>>>,
}

impl<'a, 'c> ConnectionWording<'a, 'c> {
    pub fn new(analysis: &'a FleetAnalysis<'c>, catalog: &AddressCatalog) -> Self {
        let addresses = Rc::new(AddressWording::new(analysis, catalog.clone()).into());
        Self { analysis, addresses, traffic: RefCell::default(), rows: RefCell::default() }
    }

    /// For an analysis that has the same peers, and other policies.
    pub fn of_same_peers(&self, analysis: &'a FleetAnalysis<'c>) -> Self {
        Self { analysis, addresses: self.addresses.clone(), traffic: RefCell::default(), rows: RefCell::default() }
    }

    pub fn addresses(&self, set: &AddressSet) -> AddressMention {
        self.addresses.borrow_mut().mention(set)
    }

    /// Such as `3 hosts with role=db: db-1, db-2, db-3`.
    pub fn peers(&self, peers: impl IntoIterator<Item = FleetPeerId>) -> String {
        let groups = &self.addresses.borrow().groups;
        let mut chosen = Vec::from_iter(peers.into_iter().filter_map(|id| groups.places.get(&id).copied()));
        chosen.sort_unstable();
        chosen.dedup();
        let mut words = AddressWords::default();
        groups.fold(&chosen).iter().for_each(|folded| words.terms.push(|| groups.text(folded, |_| true)));
        words.lines(MAX_GROUPS).join("; ")
    }

    /// They are disjoint, and in the order of their protocols and ports. IPv4 and IPv6 share a row where they agree.
    pub fn rows(&self, connections: &ConnectionSet) -> Result<Vec<ConnectionRow>, TooComplex> {
        if let Some(known) = self.rows.borrow().get(connections) {
            return Ok(known.clone());
        }
        let mut joined = Vec::<(WordedTraffic, [AddressSet; 2])>::new();
        // The rows of IPv4 that IPv6 may yet join, by their text.
        let mut unpaired = HashMap::new();
        for (parts, ends) in Self::pieces(connections)? {
            let (is_ipv6, traffic) = (parts[0].ip_version == 6, self.traffic(parts)?);
            if let Some(at) = is_ipv6.then(|| unpaired.remove(&traffic.text)).flatten() {
                let (both, both_ends): &mut (WordedTraffic, [AddressSet; 2]) = &mut joined[at];
                both.set = both.set.union(&traffic.set);
                both.parts.extend(traffic.parts);
                *both_ends = [0, 1].map(|end| both_ends[end].union(&ends[end]));
            } else {
                unpaired.extend((!is_ipv6).then(|| (traffic.text.clone(), joined.len())));
                joined.push((traffic, ends));
            }
        }
        if joined.iter().any(|(it, ends)| it.set.is_too_complex() || ends.iter().any(AddressSet::is_too_complex)) {
            return Err(TooComplex);
        }
        joined.sort_by(|(one, _), (other, _)| one.cmp(other));
        let row = |(traffic, [from, to]): (_, [AddressSet; 2])| ConnectionRow {
            traffic,
            from: self.addresses(&from),
            to: self.addresses(&to),
        };
        let rows = Vec::from_iter(joined.into_iter().map(row));
        self.rows.borrow_mut().insert(connections.clone(), rows.clone());
        Ok(rows)
    }

    /// The set's blocks, with IPv4 first. One that has most protocols takes in the others that have the same ends.
    #[expect(clippy::mutable_key_type, reason = "a set never changes, and only its space does")]
    fn pieces(connections: &ConnectionSet) -> Result<Vec<RowPiece>, TooComplex> {
        let blocks = connections.blocks()?.into_iter();
        let mut blocks = Vec::from_iter(blocks.map(|block| (TrafficPart::of(&block), [block.from, block.to])));
        blocks.sort_by(|(one, _), (other, _)| one.cmp(other));
        let wide = HashSet::<_>::from_iter(blocks.iter().filter(|it| it.0.is_wide()).map(|(_, ends)| ends.clone()));
        let (mut pieces, mut places) = (Vec::<RowPiece>::new(), HashMap::new());
        for (part, ends) in blocks {
            let place =
                if wide.contains(&ends) { *places.entry(ends.clone()).or_insert(pieces.len()) } else { pieces.len() };
            match pieces.get_mut(place) {
                Some((parts, _)) => parts.push(part),
                None => pieces.push((vec![part], ends)),
            }
        }
        Ok(pieces)
    }

    fn traffic(&self, parts: Vec<TrafficPart>) -> Result<WordedTraffic, TooComplex> {
        let mut known = self.traffic.borrow_mut();
        if !known.contains_key(&parts) {
            known.insert(parts.clone(), WordedTraffic::new(self.analysis.space(), parts.clone())?);
        }
        Ok(known[&parts].clone())
    }

    /// The senders that an inbound row names, and whose own egress rules stop all of it on its way to every one of `to`.
    /// It is `None` also once the budget is spent, so it should come after all that must be known.
    pub fn stopped_senders(&self, row: &ConnectionRow, to: &AddressSet) -> Option<AddressMention> {
        if !row.from.words.names_peers {
            return None;
        }
        let space = self.analysis.space();
        let versions = space.to(to).with_any_destination();
        let admitted = row.traffic.set.intersection(&space.from(&row.from.set));
        let stopped = self.analysis.stopped_by_egress(to, &admitted.intersection(&versions));
        let senders = stopped.sources().difference(&admitted.difference(&stopped).sources());
        (!senders.is_empty() && !senders.is_too_complex()).then(|| self.addresses(&senders))
    }
}

/// The traffic of one IP version, with its sources and its destinations.
type RowPiece = (Vec<TrafficPart>, [AddressSet; 2]);

/// Such as `policy db, rule 1`.
pub fn decider_text(decider: &Decider) -> String {
    match decider {
        Decider::Rule(place) => format!("policy {place}"),
        Decider::Unfiltered => "not filtered".to_owned(),
        other => other.to_string(),
    }
}

/// The policy in the files that has a rule, and the rule's own line.
pub fn place_in_files<'f>(files: &'f Overlay<'_>, rule: &RulePlace) -> Option<(&'f Origin, &'f Place)> {
    let direction = if rule.is_egress { Direction::Egress } else { Direction::Ingress };
    files.titled(&rule.policy).map(|policy| (policy, policy.rule(direction, rule.rule as usize)))
}

/// Where a NAT rule sends connections, such as `172.17.0.2:80`.
pub fn target_text(Translation { to_address, to_ports, .. }: &Translation) -> String {
    match (to_address, to_ports) {
        (Some(address), Some((first, last))) if first == last => SocketAddr::new(*address, *first).to_string(),
        (address, ports) => {
            let ports =
                ports.map(
                    |(first, last)| {
                        if first == last { format!(" port {first}") } else { format!(" ports {first}-{last}") }
                    },
                );
            address.map_or("another address".to_owned(), |it| it.to_string()) + &ports.unwrap_or_default()
        }
    }
}

pub(crate) fn address_text(own: &OwnAddress) -> String {
    own.address
        .map_or_else(|| format!("any unlisted IPv{} address", if own.is_ipv6 { 6 } else { 4 }), |it| it.to_string())
}

/// The addresses of each host, in JSON.
pub(crate) fn spell_addresses<S: Serializer>(
    all: &BTreeMap<String, Vec<OwnAddress>>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(all.iter().map(|(host, own)| (host, Vec::from_iter(own.iter().map(address_text)))))
}
