//! Each test gives a view its flags and a survey, and reads what a user would see.

mod json;
mod map;
mod table;
mod topics;

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use clap::Parser;
use ipnet::IpNet;
use serde_json::Value;
use serval_calico::Protocol;
use serval_flows::*;
use unicode_width::UnicodeWidthStr;

use crate::{FlowArgs, FlowLookups, FlowPrintout, FlowView};

const NOW: u64 = 1_800_000_000;
const DAY: u64 = 86_400;
const HOSTILE: &str = "<script>]]>&\"\\\x1b[2J\n\u{9b}\u{202e}\u{ffff}漢";

#[derive(Parser)]
struct TestFlags {
    #[command(flatten)]
    args: FlowArgs,
    #[arg(long)]
    json: bool,
}

fn view_with(flags: &str, lookups: FlowLookups) -> anyhow::Result<FlowView> {
    let flags = TestFlags::try_parse_from(["flows"].into_iter().chain(flags.split_whitespace()))?;
    FlowView::new(&flags.args, flags.json, lookups)
}

fn view(flags: &str) -> FlowView {
    view_with(flags, FlowLookups::default()).unwrap()
}

#[derive(Clone, Default)]
struct TestFleet {
    fleet: Vec<(FleetHost, bool)>,
    peers: BTreeMap<IpNet, FlowPeer>,
    addresses: BTreeMap<String, IpNet>,
    answers: BTreeMap<String, HostFlows>,
    silent: Vec<(String, String)>,
}

fn rule(outcome: PolicyOutcome, policy: &str, rule: u32) -> Option<Arc<Decision>> {
    let place = RulePlace { tier: "default".into(), policy: policy.into(), is_egress: false, rule };
    Some(Arc::new(Decision { outcome, decider: Decider::Rule(place) }))
}

fn unit(name: &str) -> Option<Arc<FlowOwner>> {
    Some(Arc::new(FlowOwner { unit: Some(name.into()), user: None }))
}

fn deny(flow: &mut Flow) {
    (flow.key.allowed, flow.tally.answered) = (false, 0);
    let decider = Decider::EndOfTier { tier: "default".into(), policy: "db".into() };
    flow.decision = Some(Arc::new(Decision { outcome: PolicyOutcome::Denied, decider }));
}

impl TestFleet {
    /// Each role with its hosts, which are named like `web-1`.
    fn new(roles: &[(&str, usize)]) -> Self {
        let mut site = Self::default();
        for (role, number) in roles.iter().flat_map(|(role, hosts)| (1..=*hosts).map(move |number| (role, number))) {
            let (name, labels) = (format!("{role}-{number}"), BTreeMap::from([("role".to_owned(), role.to_string())]));
            site.peer(PeerKind::Host, &name, ("role", role));
            site.fleet.push((FleetHost { name: name.clone(), labels, addresses: Vec::new() }, true));
            let coverage = HistoryCoverage { now: NOW, since: Some(NOW - 3 * DAY), ..HistoryCoverage::default() };
            site.answers.insert(name, HostFlows { coverage: Some(coverage), ..HostFlows::default() });
        }
        site
    }

    fn peer(&mut self, kind: PeerKind, name: &str, (key, value): (&str, &str)) {
        let address = IpNet::from(IpAddr::from((0x0a00_0001 + self.peers.len() as u32).to_be_bytes()));
        self.peers.insert(address, FlowPeer { kind, name: name.into(), labels: [(key.into(), value.into())].into() });
        self.addresses.insert(name.into(), address);
    }

    fn answer(&mut self, host: &str) -> &mut HostFlows {
        self.answers.get_mut(host).unwrap()
    }

    fn coverage(&mut self, host: &str) -> &mut HistoryCoverage {
        self.answer(host).coverage.as_mut().unwrap()
    }

    fn fail(&mut self, host: &str, why: &str) {
        self.answers.remove(host);
        self.silent.push((host.into(), why.into()));
    }

    /// Answered TCP connections, as `host` reports them. An end is a name or an address.
    fn report(&mut self, host: &str, [from, to]: [&str; 2], port: u16, count: u64) -> &mut Flow {
        let direction = match host {
            _ if host == from => FlowDirection::Out,
            _ if host == to => FlowDirection::In,
            _ => FlowDirection::Forward,
        };
        let address =
            |end: &str| self.addresses.get(end).copied().unwrap_or_else(|| end.parse::<IpAddr>().unwrap().into());
        let key = FlowKey {
            direction,
            protocol: Protocol::TCP,
            from: address(from),
            to: address(to),
            ports: FlowPorts::One(port),
            translated: None,
            allowed: true,
            breadth: FlowBreadth::Single,
        };
        let tally = FlowTally { count, answered: count, first: NOW - DAY, last: NOW - 5, was_open: false };
        let flows = &mut self.answer(host).flows;
        flows.push(Flow {
            decision: rule(PolicyOutcome::Allowed, host.split('-').next().unwrap(), 1),
            ..Flow::new(key, tally)
        });
        flows.last_mut().unwrap()
    }

    /// As each end that is a host reports them.
    fn connect(&mut self, ends: [&str; 2], port: u16, count: u64) {
        for host in ends {
            if self.answers.contains_key(host) {
                self.report(host, ends, port, count);
            }
        }
    }

    fn events(&self, is_reversed: bool) -> Vec<SurveyEvent> {
        let (mut peers, mut answers) = (Vec::from_iter(self.peers.clone()), Vec::from_iter(&self.answers));
        if is_reversed {
            peers.reverse();
            answers.reverse();
        }
        let mut events = vec![SurveyEvent::Fleet(self.fleet.clone()), SurveyEvent::Peers(peers)];
        for (host, answer) in answers {
            let count = answer.flows.len().div_ceil(1000).max(1);
            for number in 0..count {
                let flows = answer.flows.iter().skip(1000 * number).take(1000).cloned().collect();
                let rest = if number == 0 { answer.clone() } else { HostFlows::default() };
                let page = HostFlows { flows, ..rest };
                events.push(SurveyEvent::Page { host: host.clone(), page, is_last: number == count - 1 });
            }
        }
        events.extend(self.silent.iter().cloned().map(|(host, why)| SurveyEvent::Unanswered { host, why }));
        events
    }

    fn survey(&self, view: &mut FlowView, is_reversed: bool) -> FlowPrintout {
        let early = String::from_iter(self.events(is_reversed).into_iter().map(|event| view.take(event)));
        let printout = view.finish();
        let all = [&*early, &printout.output, &printout.remarks, printout.map.as_deref().unwrap_or_default()].concat();
        assert!(!all.contains(['\x1b', '\u{9b}', '\u{202e}', '\u{ffff}']), "{all}");
        FlowPrintout { output: early + &printout.output, ..printout }
    }

    /// It checks that the order in which hosts answer makes no difference.
    fn printout(&self, flags: &str) -> FlowPrintout {
        let [one, other] = [false, true].map(|is_reversed| self.survey(&mut view(flags), is_reversed));
        assert_eq!((&one.output, &one.map), (&other.output, &other.map));
        one
    }

    /// The lines, with single spaces. It checks that they fit.
    fn text(&self, flags: &str) -> Vec<String> {
        let output = self.printout(flags).output;
        assert!(flags.contains("--all") || output.lines().all(|line| line.width() <= 120), "{output}");
        squeezed(&output)
    }

    fn json(&self, flags: &str) -> Value {
        let output = self.printout(&format!("--json {flags}")).output;
        assert!(output.is_ascii());
        serde_json::from_str(&output).unwrap()
    }
}

fn squeezed(text: &str) -> Vec<String> {
    text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

/// The table's lines below its header.
fn rows(text: &[String]) -> Vec<&str> {
    text.iter().skip(1).map(String::as_str).take_while(|line| !line.is_empty()).collect()
}

#[track_caller]
fn assert_says(text: &[String], words: &str) {
    assert!(text.join(" ").contains(words), "{words:?} is not in {text:#?}");
}

#[test]
fn flags_become_the_filter_and_bad_ones_are_errors() {
    let flags = "--since 2d --until 90min --direction egress --port 22,80-90 --protocol udp --outcome deny \
                 --peer 192.0.2.9/24,::1,Db-1";
    let named = FlowLookups { peers: vec!["10.0.0.1/32".parse().unwrap()], ..FlowLookups::default() };
    let expected = FlowFilter {
        since: Some(2 * DAY),
        until: Some(5400),
        direction: Some(FlowDirection::Out),
        protocol: Some(17),
        ports: vec![(22, 22), (80, 90)],
        networks: ["10.0.0.1/32", "192.0.2.0/24", "::1/128"].map(|text| text.parse().unwrap()).into(),
        allowed: Some(false),
    };
    assert_eq!(view_with(flags, named).unwrap().query().filter, expected);
    for (flags, cause) in [
        ("--since yesterday", "such as 90s"),
        ("--since 1h --until 2h", "--since must be longer ago"),
        ("--port 90-80", "expected a port"),
        ("--port 65536", "expected a port"),
        ("--peer 10.0.0.0/33", "does not fit"),
        ("--peer ../secrets", "expected a host"),
        ("--peer db-1", "no address"),
        ("--unused-rules --port 22", "cannot be used with"),
        ("--follow --staged", "cannot be used with"),
    ] {
        let error = view_with(flags, FlowLookups::default()).err().unwrap().to_string();
        assert!(error.contains(cause), "{flags}: {error}");
    }
}

#[test]
fn a_large_network_set_is_widened_for_the_hosts_and_applied_exactly() {
    let peers = (0..2000_u32).map(|number| IpAddr::from((0xc612_0000 + 2 * number).to_be_bytes()).into());
    let lookups = FlowLookups { peers: peers.collect(), ..FlowLookups::default() };
    let mut view = view_with("--peer office", lookups.clone()).unwrap();
    let asked = &view.query().filter.networks;
    assert!(asked.len() <= 32 && lookups.peers.iter().all(|peer| asked.iter().any(|network| network.contains(peer))));
    let mut site = TestFleet::new(&[("db", 1)]);
    site.connect(["198.18.0.2", "db-1"], 22, 1);
    site.connect(["198.18.0.3", "db-1"], 22, 1);
    assert_eq!(
        rows(&squeezed(&site.survey(&mut view, false).output)),
        ["198.18.0.2 db-1 TCP 22 answered 1 5s db, rule 1"]
    );
}

#[test]
fn no_claim_of_a_host_is_more_than_text_or_makes_an_answer_fail() {
    let mut site = TestFleet::new(&[("db", 2), ("web", 2)]);
    let long = HOSTILE.repeat(40);
    site.peer(PeerKind::Pod, &format!("ns/{long}"), ("app", HOSTILE));
    for (host, number) in [("db-1", u64::MAX), ("db-2", u64::MAX - 1), ("web-1", 0)] {
        for (from, port) in (0..40).map(|port| ("web-1", port)).chain([(&*format!("ns/{long}"), 80)]) {
            let flow = site.report(host, [from, "db-1"], port, number);
            flow.tally = FlowTally {
                count: u64::MAX,
                answered: number * u64::from(port == 80),
                first: number,
                last: !number,
                was_open: false,
            };
            flow.key.ports = if port == 3 { FlowPorts::Range(9, 1) } else { flow.key.ports };
            flow.owner = Some(Arc::new(FlowOwner { unit: Some(long.clone()), user: Some(HOSTILE.into()) }));
            (flow.decision, flow.staged) =
                (rule(PolicyOutcome::Denied, &long, u32::MAX), rule(PolicyOutcome::Allowed, &long, 0));
        }
        let place = RulePlace { tier: long.clone(), policy: long.clone(), is_egress: true, rule: 0 };
        site.answer(host).rules.push(RuleHits { place, action: long.clone(), count: 0, is_uncertain: false });
        let port = ListeningPort { protocol: Protocol(0), address: [0; 4].into(), port: 0, owner: unit(&long) };
        site.answer(host).listening.push(port);
        *site.coverage(host) = HistoryCoverage {
            now: number,
            since: Some(!number),
            gaps: vec![(0, u64::MAX), (u64::MAX, 0), (1, u64::MAX)],
            lost: u64::MAX,
            last_loss: Some(u64::MAX),
            problem: Some(long.clone()),
        };
    }
    site.fail("web-2", &long);
    for flags in ["", "--all", "--group-by role", "--staged", "--listening", "--unused-rules", "--map m"] {
        assert_says(&site.text(flags), r"<script>]]>");
        assert!(site.json(flags)["unanswered"][0]["why"].as_str().unwrap().starts_with(HOSTILE));
    }
    assert_eq!(site.json("")["flows"][0]["user"], HOSTILE);
    assert!(site.text("--follow").len() > 1);
    let map = site.printout("--map m").map.unwrap();
    assert!(map.contains("&lt;script&gt;]]&gt;&amp;") && !map.contains("<script") && !map.contains("]]>"));
}

#[test]
fn a_long_text_that_many_flows_share_is_not_repeated_in_full() {
    let mut site = TestFleet::new(&[("db", 1)]);
    let long = "x".repeat(10_000);
    for port in 0..10 {
        let flow = site.report("db-1", ["192.0.2.7", "db-1"], port, 1);
        (flow.owner, flow.decision) = (unit(&long), rule(PolicyOutcome::Allowed, &long, 1));
    }
    for flags in ["--all", "--json", "--json --group-by role", "--follow --all"] {
        assert!(site.printout(flags).output.len() < 2 * long.len(), "{flags}");
    }
}
