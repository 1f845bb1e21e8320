//! The recorded flows that a change would cut.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    rc::Rc,
};

use ipnet::IpNet;
use serde::Serialize;
use serval_explain::exact::AddressSet;
use serval_flows::{
    FleetHost, Flow, FlowDirection, FlowFilter, FlowPorts, FlowQuery, FlowTopic, PeerKind, PolicyOutcome, SurveyEvent,
    address::is_one_address,
};
use serval_traffic::{MAX_NAMED_HOSTS, SurveyAccount};

use super::{
    changes::{ChangeDirection, ChangedGroup, Ruling},
    flow_match::{FlowPattern, FlowShare, KnownRanges},
};

/// Of the flows that would be cut, so many are kept. All are counted.
const MAX_LISTED_FLOWS: usize = 10_000;
/// Of the names in one request, which has room for 16 KiB.
const MAX_NAME_BYTES: usize = 12 * 1024;
/// With more ranges of ports, hosts are asked for the flows of all ports.
const MAX_FILTER_PORTS: usize = 64;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CutFlow {
    /// False if only some of its connections would be cut, or if that is unknown.
    pub certain: bool,
    /// The one that recorded it.
    pub host: String,
    pub direction: FlowDirection,
    pub from: String,
    pub to: String,
    /// This and the next are the host, Node, pod or network set that has the address.
    pub from_name: Option<String>,
    pub to_name: Option<String>,
    pub protocol: String,
    /// `None` unless the flow has exactly one.
    pub port: Option<u16>,
    /// Such as `TCP 5432`.
    pub traffic: String,
    pub count: u64,
    /// The connections that the receiver took up.
    pub answered: u64,
    /// By the host's own clock.
    pub seconds_since_last: u64,
    pub after: Rc<Ruling>,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CutFlows {
    /// Why some or all hosts could not be asked.
    pub problem: Option<String>,
    /// Whether every host answered, with a whole history.
    pub complete: bool,
    pub hosts_asked: usize,
    pub cut: u64,
    pub maybe_cut: u64,
    /// The certain ones first, and among them those in use and then the latest.
    pub list: Vec<CutFlow>,
    /// Why, by host.
    pub unanswered: BTreeMap<String, String>,
    /// Sentences on the hosts that answered, and on those that did not.
    #[serde(skip)]
    pub(super) account: Vec<String>,
}

/// Judges the flows of the hosts that may lose something, as they come.
pub struct FlowWatch {
    patterns: Vec<(FlowPattern, Rc<Ruling>)>,
    /// Each has places in `patterns`.
    hosts: BTreeMap<String, Vec<u32>>,
    fleet_size: usize,
    names: HashMap<IpNet, String>,
    account: SurveyAccount,
    found: CutFlows,
}

fn address_text(network: IpNet) -> String {
    if is_one_address(network) { network.addr().to_string() } else { network.to_string() }
}

impl FlowWatch {
    pub(super) fn new(groups: &[ChangedGroup], fleet_size: usize) -> Option<Self> {
        let (mut patterns, mut hosts) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        let mut ranges = KnownRanges::default();
        for (group, change) in groups.iter().flat_map(|group| group.changes.iter().map(move |it| (group, it))) {
            if change.witnesses.is_empty() {
                continue;
            }
            let (first, after) = (patterns.len() as u32, Rc::new(change.transition.after.clone()));
            let is_own = group.kind == PeerKind::Host;
            // A host's flow can also have a floating or a broadcast address.
            let own = if is_own && group.addresses.is_empty() { &AddressSet::all() } else { &group.own };
            for row in change.rows.iter().map(|row| &row.connections) {
                let (from, to) = (&row.from.set, &row.to.set);
                let (direction, from, to) = match (change.transition.direction, is_own) {
                    (ChangeDirection::Inbound, false) => (ChangeDirection::Outbound, from, own),
                    (ChangeDirection::Outbound, false) => (ChangeDirection::Inbound, own, to),
                    (ChangeDirection::EndToEnd, _) => (ChangeDirection::Inbound, from, to),
                    (same @ (ChangeDirection::Inbound | ChangeDirection::Forwarded), _) => (same, from, own),
                    (same @ ChangeDirection::Outbound, _) => (same, own, to),
                    (same @ ChangeDirection::Routed, _) => (same, from, to),
                };
                let traffic = row.traffic.parts.clone();
                patterns.push((
                    FlowPattern { direction, traffic, from: ranges.of(from), to: ranges.of(to) },
                    after.clone(),
                ));
            }
            for host in &change.witnesses {
                hosts.entry(host.clone()).or_default().extend(first..patterns.len() as u32);
            }
        }
        // One account spans all requests, each of which would start it anew.
        let mut account = SurveyAccount::default();
        let asked =
            |name: &String| (FleetHost { name: name.clone(), labels: BTreeMap::new(), addresses: Vec::new() }, true);
        account.note(&SurveyEvent::Fleet(hosts.keys().map(asked).collect()));
        let found = CutFlows { hosts_asked: hosts.len(), ..CutFlows::default() };
        (!hosts.is_empty()).then(|| Self { patterns, hosts, fleet_size, names: HashMap::new(), account, found })
    }

    /// The hosts to name in each request. Most of a large fleet is asked in one that names none, and so means all.
    pub fn requests(&self) -> Vec<Vec<String>> {
        let (mut requests, mut bytes) = (vec![Vec::new()], 0);
        for host in self.hosts.keys() {
            bytes += host.len() + 2;
            if bytes > MAX_NAME_BYTES {
                bytes = host.len() + 2;
                requests.push(Vec::new());
            }
            requests.last_mut().expect("it starts with one").push(host.clone());
        }
        if requests.len() > 1 && self.hosts.len() > self.fleet_size / 2 { vec![Vec::new()] } else { requests }
    }

    /// It spares the hosts sending flows that cannot match.
    pub fn query(&self) -> FlowQuery {
        let patterns = || self.patterns.iter().map(|(pattern, _)| pattern);
        let all_are = |direction| patterns().all(|pattern| pattern.direction == direction);
        let direction =
            [(ChangeDirection::Inbound, FlowDirection::In), (ChangeDirection::Outbound, FlowDirection::Out)];
        let direction = direction.into_iter().find(|(direction, _)| all_are(*direction)).map(|(_, of_flow)| of_flow);
        let ports: Option<Vec<_>> = patterns().flat_map(|it| &it.traffic).map(|part| part.ports.as_ref()).collect();
        let ports = BTreeSet::from_iter(ports.into_iter().flatten().flatten().copied());
        let ports = if ports.len() > MAX_FILTER_PORTS { Vec::new() } else { Vec::from_iter(ports) };
        let filter = FlowFilter { allowed: Some(true), direction, ports, ..FlowFilter::default() };
        FlowQuery { topic: FlowTopic::History, filter }
    }

    /// Takes every event of every request.
    pub fn take(&mut self, event: SurveyEvent) {
        match &event {
            SurveyEvent::Fleet(_) => {}
            SurveyEvent::Peers(peers) => self.names.extend(peers.iter().map(|(at, peer)| (*at, peer.name.clone()))),
            SurveyEvent::Page { host, .. } | SurveyEvent::Unanswered { host, .. } if !self.hosts.contains_key(host) => {
            }
            SurveyEvent::Unanswered { .. } => self.account.note(&event),
            SurveyEvent::Page { host, page, .. } => {
                self.account.note(&event);
                page.flows.iter().filter(|flow| flow.key.allowed).for_each(|flow| self.judge(host, flow));
            }
        }
    }

    fn judge(&mut self, host: &str, Flow { key, tally, .. }: &Flow) {
        let matching = self.hosts[host].iter().map(|at| &self.patterns[*at as usize]).filter_map(|(pattern, after)| {
            let share = Some(pattern.share_of(key)).filter(|share| *share != FlowShare::None)?;
            Some((share == FlowShare::All && after.verdict == PolicyOutcome::Denied, after))
        });
        let Some((certain, after)) = matching.max_by_key(|(certain, _)| *certain) else { return };
        *(if certain { &mut self.found.cut } else { &mut self.found.maybe_cut }) += 1;
        let ports = match key.ports {
            FlowPorts::None => String::new(),
            FlowPorts::One(port) => format!(" {port}"),
            FlowPorts::Range(first, last) => format!(" {first}-{last}"),
            FlowPorts::Icmp { kind, .. } => format!(" type {kind}"),
        };
        let now = self.account.coverage(host).map_or(0, |coverage| coverage.now);
        self.found.list.push(CutFlow {
            certain,
            host: host.to_owned(),
            direction: key.direction,
            from: address_text(key.from),
            to: address_text(key.to),
            from_name: self.names.get(&key.from).cloned(),
            to_name: self.names.get(&key.to).cloned(),
            protocol: key.protocol.to_string(),
            port: if let FlowPorts::One(port) = key.ports { Some(port) } else { None },
            traffic: format!("{}{ports}", key.protocol),
            count: tally.count,
            answered: tally.answered,
            seconds_since_last: now.saturating_sub(tally.last),
            after: after.clone(),
        });
        if self.found.list.len() >= 2 * MAX_LISTED_FLOWS {
            self.keep_the_first();
        }
    }

    fn keep_the_first(&mut self) {
        fn order(flow: &CutFlow) -> impl Ord {
            let minutes = flow.seconds_since_last / 60;
            let ends = (&flow.host, &flow.from, &flow.to, &flow.traffic);
            (!flow.certain, flow.answered == 0, minutes, Reverse(flow.count), ends)
        }
        self.found.list.sort_by(|one, other| order(one).cmp(&order(other)));
        self.found.list.truncate(MAX_LISTED_FLOWS);
    }

    /// `problem` says why a request failed.
    pub fn finish(mut self, problem: Option<String>) -> CutFlows {
        self.keep_the_first();
        let Self { account, found, .. } = self;
        let sentences = [vec![account.summary()], account.warnings(MAX_NAMED_HOSTS)].concat();
        CutFlows {
            complete: account.is_complete(),
            unanswered: account.unanswered().map(|(host, why)| (host.to_owned(), why.to_owned())).collect(),
            account: if problem.is_some() && account.answered().next().is_none() { Vec::new() } else { sentences },
            problem,
            ..found
        }
    }
}
