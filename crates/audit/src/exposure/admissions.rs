//! What gets in at each address of a host, reduced to numbers so that hosts with the same answer are found at once.

use std::{
    collections::{BTreeSet, HashMap},
    rc::Rc,
};

use serval_calico::Direction;
use serval_explain::{
    Verdict,
    exact::{ConnectionSet, FleetAnalysis, FleetPeerId, OwnAddress, SideVerdicts},
};
use serval_flows::Decider;

use crate::wording::target_text;

/// Why some connections get in, or may.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct AdmissionCause {
    pub is_unknown: bool,
    /// There are several only where they let everything in between them.
    pub deciders: Vec<Rc<Decider>>,
    /// Where a NAT rule sends the connections.
    pub forwarded_to: Option<String>,
}

/// All that is not denied at one address, which is of one IP version.
type Admissions = Vec<(AdmissionCause, ConnectionSet)>;

/// A side's own verdicts, and then those of each forwarded port with its target.
type AddressVerdicts = Vec<(Option<String>, SideVerdicts)>;

/// The addresses of a host that have one answer.
pub(super) struct HostPart {
    /// The number of the admissions of each IP version that has any.
    pub admissions: Vec<usize>,
    /// Empty for what the host routes.
    pub addresses: Vec<OwnAddress>,
}

pub(super) struct AdmissionTable<'a, 'c> {
    analysis: &'a FleetAnalysis<'c>,
    /// What is asked about.
    traffic: ConnectionSet,
    admissions: Vec<Admissions>,
    numbers: HashMap<Admissions, usize>,
    known: HashMap<(AddressVerdicts, bool), usize>,
    pub is_too_complex: bool,
}

impl<'a, 'c> AdmissionTable<'a, 'c> {
    pub fn new(analysis: &'a FleetAnalysis<'c>, traffic: ConnectionSet) -> Self {
        let (numbers, known) = (HashMap::new(), HashMap::new());
        Self { analysis, traffic, admissions: Vec::new(), numbers, known, is_too_complex: false }
    }

    pub fn get(&self, number: usize) -> &Admissions {
        &self.admissions[number]
    }

    /// There is one unless the host's addresses of one IP version differ. Hosts that are alike have them in one order.
    pub fn parts_of(&mut self, host: FleetPeerId) -> Vec<HostPart> {
        let analysis = self.analysis;
        let forwarded = analysis.forwarded_ports(host);
        let mut alike = Vec::<(usize, Vec<OwnAddress>)>::new();
        let addresses = analysis.reachable_addresses(host);
        // A NAT rule may be for an address that no interface has.
        for own in BTreeSet::from_iter(addresses.iter().copied().chain(forwarded.iter().map(|port| port.own))) {
            let ports = forwarded.iter().filter(|port| port.own == own);
            let ports = ports.map(|port| (Some(target_text(&port.translation)), port.verdicts.clone()));
            let direct = addresses.contains(&own).then(|| (None, analysis.side(host, Direction::Ingress, own)));
            let number = self.number(direct.into_iter().chain(ports).collect(), own.is_ipv6);
            match alike.iter_mut().find(|(other, all)| *other == number && all[0].is_ipv6 == own.is_ipv6) {
                Some((_, addresses)) => addresses.push(own),
                None => alike.push((number, vec![own])),
            }
        }
        let (of_ipv6, of_ipv4): (Vec<_>, Vec<_>) = alike.into_iter().partition(|(_, addresses)| addresses[0].is_ipv6);
        let is_uniform = of_ipv4.len() <= 1 && of_ipv6.len() <= 1;
        let part = |(number, addresses)| HostPart { admissions: vec![number], addresses };
        let mut parts = Vec::from_iter(of_ipv4.into_iter().map(part));
        for (number, addresses) in of_ipv6 {
            let endpoint = |addresses: &[OwnAddress]| analysis.endpoint_at(host, addresses[0]);
            let is_partner = |part: &&mut HostPart| {
                part.addresses.iter().all(|own| !own.is_ipv6)
                    && (is_uniform || endpoint(&part.addresses) == endpoint(&addresses))
            };
            match parts.iter_mut().find(is_partner) {
                Some(part) => {
                    part.admissions.push(number);
                    part.addresses.extend(addresses);
                }
                None => parts.push(part((number, addresses))),
            }
        }
        parts.iter_mut().for_each(|part| part.admissions.retain(|number| !self.admissions[*number].is_empty()));
        parts.sort_by(|one, other| one.admissions.cmp(&other.admissions));
        parts
    }

    /// What the host would pass on as a router.
    pub fn routed_by(&mut self, host: FleetPeerId) -> HostPart {
        let number = |is_ipv6| self.number(vec![(None, self.analysis.routed(host, is_ipv6))], is_ipv6);
        HostPart { admissions: [false, true].map(number).into(), addresses: Vec::new() }
    }

    fn number(&mut self, verdicts: AddressVerdicts, is_ipv6: bool) -> usize {
        let key = (verdicts, is_ipv6);
        if let Some(number) = self.known.get(&key) {
            return *number;
        }
        let admissions = Vec::from_iter(key.0.iter().flat_map(|(target, side)| self.admitted(side, target, is_ipv6)));
        self.is_too_complex |= key.0.iter().any(|(_, side)| side.is_too_complex());
        let number = *self.numbers.entry(admissions).or_insert_with_key(|admissions| {
            self.admissions.push(admissions.clone());
            self.admissions.len() - 1
        });
        self.known.insert(key, number);
        number
    }

    fn admitted(&self, side: &SideVerdicts, target: &Option<String>, is_ipv6: bool) -> Admissions {
        let space = self.analysis.space();
        // The other types of ICMP are unknown at every endpoint.
        let openers = self.traffic.intersection(&space.openers());
        let mut all = Admissions::new();
        for region in side.regions().iter().filter(|region| region.verdict != Verdict::Denied) {
            let is_unknown = region.verdict == Verdict::Unknown;
            let connections = region.connections.intersection(if is_unknown { &openers } else { &self.traffic });
            let cause =
                AdmissionCause { is_unknown, deciders: vec![region.decider.clone()], forwarded_to: target.clone() };
            all.extend((!connections.is_empty()).then_some((cause, connections)));
        }
        all.sort_by(|(one, _), (other, _)| one.cmp(other));
        // That everything gets in would be hard to tell from a row for each rule.
        if all.len() > 1 && openers.intersection(&space.version(is_ipv6)).difference(side.allowed()).is_empty() {
            let deciders = all.iter().flat_map(|(cause, _)| cause.deciders.clone()).collect();
            let cause = AdmissionCause { is_unknown: false, deciders, forwarded_to: target.clone() };
            return vec![(cause, side.allowed().intersection(&self.traffic))];
        }
        all
    }
}
