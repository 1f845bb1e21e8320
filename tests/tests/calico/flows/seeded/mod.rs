//! `serval-agent flows` against what the sockets of 1,000 connections saw, and against Felix's own log of its rules.
//!
//! `SEED=n` picks other policies and connections, and `ROUNDS=n` sets the number of hundreds.

mod network;
mod nflog;

use std::{collections::BTreeMap, net::SocketAddr, slice, thread, time::Duration};

use fastrand::Rng;
use network::{Attempt, Connection, HOST, Network, PEER, SHUNNED};
use nflog::{LoggedPacket, last_word};
use serde_json::{Value, json};
use serval_enrollment::{FORWARDING_CLOSED, FORWARDING_LABEL};
use serval_tests::{
    installed::{
        calico::object,
        world::{items, text},
    },
    network::GATEWAY,
};

use crate::{
    explaining::{
        cases::{Cases, Object, calico},
        network::{PORTS, Place, STRANGERS},
        rounds::{MARK_TIER, Rounds, number},
    },
    on_each_calico,
};

const CONNECTIONS_PER_ROUND: usize = 100;
/// For so long after a change, the agent puts a disagreement down to that change.
const FELIX_LAG: Duration = Duration::from_millis(3100);

on_each_calico!(on_legacy);
on_each_calico!(on_nft);

fn on_legacy(version: &'static str) {
    every_connection_appears(version, "legacy");
}

fn on_nft(version: &'static str) {
    every_connection_appears(version, "nft");
}

struct Trial {
    network: Network,
    rounds: Rounds,
    /// Each flow's count at the last look.
    counts: BTreeMap<String, u64>,
    /// The names of the preDNAT policies.
    early: Vec<String>,
    /// All that is wrong, so that one run shows a pattern.
    faults: Vec<String>,
    /// How many connections met each kind of case.
    tally: BTreeMap<String, usize>,
    /// Some of the seeded rules name the first 400.
    source_ports: std::ops::RangeFrom<u16>,
}

/// The seeded objects, with policies for forwarded traffic in place of those whose traffic is not tracked.
fn objects(cases: &mut Cases, random: &mut Rng) -> Vec<Object> {
    let mut objects = cases.objects();
    let is_closed = random.usize(..3) == 0;
    for (_, body) in &mut objects {
        if body["kind"] == "HostEndpoint" && is_closed {
            body["metadata"]["labels"][FORWARDING_LABEL] = FORWARDING_CLOSED.into();
        } else if body["spec"]["types"].is_array() {
            body["spec"]["doNotTrack"] = false.into();
            body["spec"]["applyOnForward"] = (body["spec"]["preDNAT"] == true || random.bool()).into();
        }
    }
    // Few seeded rules match, so these make sure of each kind in every run.
    let mut rule = |action: &str| {
        let (protocol, port) = (random.choice(["TCP", "UDP"]), random.choice(&PORTS[..3]));
        json!({"action": action, "protocol": protocol, "source": {"nets": ["198.51.100.0/30"]}, "destination": {"ports": [port]}})
    };
    for (name, is_early) in [("early", true), ("ordinary", false)] {
        let ingress = [rule("Pass"), rule("Deny"), rule("Allow")];
        let spec = json!({"tier": MARK_TIER, "selector": "all()", "preDNAT": is_early, "applyOnForward": true, "types": ["Ingress"], "ingress": ingress});
        objects.push(calico("GlobalNetworkPolicy", &format!("{MARK_TIER}.{name}"), json!({}), spec));
    }
    objects
}

/// What a flow and its connections have in common.
fn key_of_flow(flow: &Value) -> String {
    let protocol = text(&flow["protocol"]).trim_end_matches("v6");
    let to = SocketAddr::new(text(&flow["to"]).parse().unwrap(), flow["port"].as_u64().unwrap() as u16);
    format!("{protocol} from {} to {to}, allowed: {}", text(&flow["from"]), flow["allowed"])
}

fn key_of(connection: &Connection, is_allowed: bool) -> String {
    format!("{} from {} to {}, allowed: {is_allowed}", connection.protocol, connection.from.ip(), connection.to)
}

/// In the words of [`last_word`].
fn decider(decision: &Value) -> String {
    let (rule, egress) = (&decision["rule"], if decision["egress"] == true { "egress " } else { "" });
    match text(&decision["by"]) {
        "rule" => format!("{}, {egress}rule {rule}", text(&decision["policy"])),
        "endOfTier" => format!("end of tier {}", text(&decision["tier"])),
        "profile" => format!("profile {}, rule {rule}", text(&decision["profile"])),
        "endOfProfiles" => "no policy or profile allows it".to_owned(),
        "other" => text(&decision["detail"]).to_owned(),
        word => word.to_owned(),
    }
}

fn prefixes_of<'l>(connection: &Connection, logged: &'l [LoggedPacket]) -> Vec<&'l str> {
    let Connection { protocol, from, to, .. } = *connection;
    let is_its = |packet: &&LoggedPacket| match packet.source_port {
        Some(port) => (packet.from, port) == (from.ip(), from.port()),
        None => protocol == "ICMP" && (packet.from, packet.to) == (from.ip(), to.ip()),
    };
    logged.iter().filter(is_its).map(|packet| &*packet.prefix).collect()
}

impl Trial {
    fn flows(&self, flags: &[&str]) -> Vec<Value> {
        let printed = self.network.metal.run(&[&["flows", "--json"], flags].concat()).unwrap();
        let answer: Value = printed.parse().unwrap_or_else(|_| panic!("{printed}"));
        // The agent's own connections go to the gateway.
        let is_the_agents = |flow: &&Value| flow["to"] == GATEWAY.to_string();
        items(&answer["flows"]).iter().filter(|flow| !is_the_agents(flow)).cloned().collect()
    }

    /// The flows that have more connections than at the last look, each with only those in its count.
    fn new_flows(&mut self) -> BTreeMap<String, Value> {
        let mut grown = BTreeMap::new();
        for mut flow in self.flows(&[]) {
            assert!(flow["breadth"].is_null(), "{flow}");
            let (key, count) = (key_of_flow(&flow), flow["count"].as_u64().unwrap());
            let whole = format!("{key} {} {}", flow["direction"], flow["translatedPort"]);
            flow["count"] = (count - self.counts.insert(whole, count).unwrap_or(0)).into();
            if flow["count"] != 0 {
                assert_eq!(grown.insert(key, flow.clone()), None, "{flow}");
            }
        }
        grown
    }

    /// Returns once the kernel has the objects, and all that it has counted so far has been read.
    fn enforce(&mut self, objects: Vec<Object>) {
        let early = objects.iter().filter(|(_, body)| body["spec"]["preDNAT"] == true);
        self.early = early.map(|(_, body)| text(&body["metadata"]["name"]).to_owned()).collect();
        self.rounds.write(objects);
        self.rounds.settle(slice::from_mut(&mut self.network.metal));
        assert_eq!(self.new_flows(), BTreeMap::new());
        self.network.log.take();
    }

    fn expect(&mut self, holds: bool, fault: String) {
        self.faults.extend((!holds).then_some(fault));
    }

    fn note(&mut self, kind: impl ToString) {
        *self.tally.entry(kind.to_string()).or_default() += 1;
    }

    fn check_open(&mut self, connections: &[Connection]) {
        let flows = self.new_flows();
        for pool in connections.chunk_by(|a, b| a.to == b.to) {
            let flow = flows.get(&key_of(&pool[0], true)).unwrap_or_else(|| panic!("{pool:?}: {flows:#?}"));
            let found = [&flow["wasOpen"], &flow["direction"], &flow["count"]];
            assert_eq!(found, [&json!(true), &json!(pool[0].direction), &json!(pool.len())], "{flow}");
        }
        assert_eq!(flows.len(), 4, "{flows:#?}");
    }

    fn check_round(&mut self, random: &mut Rng) {
        let ports = self.source_ports.by_ref().take(CONNECTIONS_PER_ROUND);
        let connections = Vec::from_iter(ports.map(|port| Connection::seeded(random, port)));
        let mut by_key = BTreeMap::<String, Vec<(&Connection, Attempt)>>::new();
        for (connection, attempt) in connections.iter().zip(self.network.try_out(&connections)) {
            by_key.entry(key_of(connection, attempt.has_echo)).or_default().push((connection, attempt));
        }
        let (mut flows, logged) = (self.new_flows(), self.network.log.take());
        for (key, made) in by_key {
            let Some(flow) = flows.remove(&key) else {
                self.faults.push(format!("no flow is {key}: {made:?}"));
                continue;
            };
            let retries: u64 = made.iter().map(|(_, attempt)| attempt.most_retries).sum();
            let least = made.len() as u64;
            let is_right = (least..=least + retries).contains(&flow["count"].as_u64().unwrap());
            self.expect(is_right, format!("the count is wrong: {flow} {made:?}"));
            for (connection, _) in made {
                self.check(connection, &flow, &prefixes_of(connection, &logged));
            }
        }
        self.faults.extend(flows.values().map(|flow| format!("no connection was made for {flow}")));
    }

    fn check(&mut self, connection: &Connection, flow: &Value, prefixes: &[&str]) {
        let context = format!("{connection:?} {prefixes:?} {flow}");
        let translated = text(&flow["translatedTo"]).parse().ok().zip(flow["translatedPort"].as_u64());
        let translated = translated.map(|(ip, port)| SocketAddr::new(ip, port as u16));
        // What a preDNAT policy denies is never translated.
        let is_stopped_early = flow["allowed"] == false && connection.translated.is_some() && translated.is_none();
        let way = if is_stopped_early { ("in", None) } else { (connection.direction, connection.translated) };
        self.expect((text(&flow["direction"]), translated) == way, format!("the way is wrong: {context}"));
        self.expect(flow["disagrees"] == false, format!("policy disagrees: {context}"));

        let (decision, felixs) = (&flow["decision"], last_word(prefixes, &self.early));
        let (outcome, ours) = (text(&decision["outcome"]), decider(decision));
        if outcome == "unknown" {
            let causes = ["a port that is not recorded", "Felix may hold it", "long lists", "the same order"];
            self.expect(causes.iter().any(|cause| ours.contains(cause)), format!("it could be known: {context}"));
        } else {
            self.expect(ours.split(", or ").any(|one| one == felixs), format!("Felix says {felixs}: {context}"));
        }
        let version = if connection.to.is_ipv6() { "IPv6" } else { "IPv4" };
        let translated = if translated.is_some() { "translated " } else { "" };
        self.note(outcome);
        self.note(format!("{outcome} {version} {}", connection.protocol));
        self.note(format!("{outcome} {translated}{}", way.0));
        self.note(format!("{outcome} by {}", text(&decision["by"])));
        if self.early.iter().any(|name| decision["policy"] == **name) {
            self.note(format!("{outcome} by preDNAT"));
        }
        if prefixes.iter().any(|prefix| prefix.starts_with("PP") && prefix.contains("mark.ordinary")) {
            self.note("passed by a rule");
        }
    }

    /// Policy allows everything, and the host's own firewall drops one sender. A staged policy admits the peer alone, by
    /// a label that no other rule tests.
    fn check_open_host(&mut self) {
        let endpoint = |place: Place, role: &str| {
            let profiles = ["projectcalico-default-allow"];
            let spec = json!({"node": place.name(), "interfaceName": "*", "expectedIPs": place.addresses(), "profiles": profiles});
            calico("HostEndpoint", &place.name(), json!({"role": role}), spec)
        };
        let rule = json!({"action": "Allow", "source": {"selector": "role == 'web'"}});
        let spec = json!({"tier": "default", "selector": "role == 'db'", "types": ["Ingress"], "ingress": [rule]});
        let staged = calico("StagedGlobalNetworkPolicy", "default.next", json!({}), spec);
        self.enforce(vec![endpoint(HOST, "db"), endpoint(PEER, "web"), staged]);
        thread::sleep(FELIX_LAG);
        self.new_flows();

        let senders = [SHUNNED.parse().unwrap(), PEER.addresses()[0], STRANGERS[0].addresses()[0]];
        let connections =
            senders.map(|ip| Connection::inbound(SocketAddr::new(ip, self.source_ports.next().unwrap()), PORTS[0]));
        let echoes = Vec::from_iter(self.network.try_out(&connections).iter().map(|attempt| attempt.has_echo));
        assert_eq!(echoes, [false, true, true]);
        let dropped = &self.new_flows()[&key_of(&connections[0], false)];
        assert_eq!(dropped["disagrees"], true, "{dropped}");
        assert_eq!(
            decider(&dropped["decision"]),
            last_word(&prefixes_of(&connections[0], &self.network.log.take()), &[])
        );

        let changed = self.flows(&["--staged"]);
        let staged = |connection| changed.iter().find(|flow| key_of_flow(flow) == key_of(connection, true));
        assert_eq!(staged(&connections[1]), None);
        let cut = &staged(&connections[2]).unwrap_or_else(|| panic!("{changed:#?}"))["staged"];
        assert_eq!((text(&cut["outcome"]), &*decider(cut)), ("denied", "end of tier default"));
    }
}

fn every_connection_appears(version: &'static str, backend: &str) {
    let rounds = Rounds::new(version);
    rounds.stage.world.apply(vec![object(
        "v1",
        "Namespace",
        None,
        "team",
        json!({"metadata": {"labels": {"a": "x"}}}),
    )]);
    let network = Network::new(version, backend);
    let (pools, _sockets) = network.open_pools();
    network.metal.run(&["join", &rounds.stage.enroll(&[&HOST.name(), "--no-endpoint"])]).unwrap();
    let _agent = network.metal.agent();
    let mut trial = Trial {
        network,
        rounds,
        counts: BTreeMap::new(),
        early: Vec::new(),
        faults: Vec::new(),
        tally: BTreeMap::new(),
        source_ports: 10_000..,
    };
    trial.network.metal.until("the host counts", |metal| metal.report(&["flows", "--json"]).0.contains("wasOpen"));
    trial.check_open(&pools);

    let seed = number("SEED", version[2..].parse::<u64>().unwrap() + if backend == "nft" { 100 } else { 0 });
    let (mut cases, mut random) = (Cases::new(seed), Rng::with_seed(seed));
    for round in 0..number("ROUNDS", 10) {
        println!("round {round} of the seed {seed}");
        trial.enforce(objects(&mut cases, &mut random));
        trial.check_round(&mut random);
    }
    println!("Calico {version} on {backend}: {:?}", trial.tally);
    assert!(trial.faults.is_empty(), "{}", trial.faults.join("\n"));
    trial.check_open_host();
    assert!(trial.network.metal.sh(&format!("iptables-{backend}-save")).contains("NFLOG"));

    let count = |kind: &str| trial.tally.get(kind).copied().unwrap_or(0);
    assert!(count("unknown") * 20 < count("allowed") + count("denied"));
    let traffic =
        ["IPv4", "IPv6"].map(|version| ["TCP", "UDP", "ICMP"].map(|protocol| format!("{version} {protocol}")));
    let ways =
        ["in", "out", "forward", "translated in", "translated forward", "by rule", "by preDNAT"].map(String::from);
    let both = [&traffic.concat()[..], &ways]
        .concat()
        .into_iter()
        .flat_map(|kind| [format!("allowed {kind}"), format!("denied {kind}")]);
    let others = ["allowed by failsafe", "allowed by profile", "denied by endOfTier", "passed by a rule"];
    for kind in both.chain(others.map(String::from)) {
        assert!(count(&kind) > 0, "no connection was {kind}");
    }
}
