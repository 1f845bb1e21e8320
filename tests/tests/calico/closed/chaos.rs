//! Random things are done to a closed host, and a stranger scans it after each.
//!
//! `SEED=n` picks other things, `STEPS=n` sets their number, and `CALICO` and `BACKEND` choose the firewall.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use rustix::process::Signal;
use serde_json::json;
use serval_tests::{installed::calico::V1, network::sh, process::eventually};

use super::lab::{FOUR, HOST, Lab, PUBLISHED, SERVICES, SIX, all_ports, scan, scan_all};
use crate::site;

/// For `hosts` to name an exposure.
const LIMIT: Duration = Duration::from_secs(15);
/// The host's own firewall drops these, one of which Serval would otherwise keep open.
const OWN_FIREWALL: &str =
    "for tables in iptables ip6tables ; do $tables -A INPUT -p tcp -m multiport --dports 22,2379 -j DROP; done";
const ENROLL: [&str; 3] = ["--address", FOUR, "--deny"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Thing {
    Card,
    Address,
    Bridge,
    Container,
    Policy,
    Flush,
    FlushSets,
    ForeignRules,
    RestartFelix,
    RestartAgent,
    RestartNetfilter,
    RestartGateway,
    PowerCut,
    Revoke,
    DeleteEndpoint,
    InvalidEdit,
    OneInterface,
}

/// Each is done as often as it stands here, in each round.
const ROUND: [Thing; 23] = {
    use Thing::*;
    [
        Card,
        Card,
        Card,
        Address,
        Address,
        Bridge,
        Bridge,
        Container,
        Policy,
        Policy,
        Policy,
        Flush,
        FlushSets,
        ForeignRules,
        RestartFelix,
        RestartAgent,
        RestartNetfilter,
        RestartGateway,
        PowerCut,
        Revoke,
        DeleteEndpoint,
        InvalidEdit,
        OneInterface,
    ]
};

struct Trial {
    lab: Lab,
    random: Rng,
    /// What policy allows: a port, and whether that holds for what is forwarded.
    allowed: (u16, bool),
    cards: BTreeMap<u8, [String; 2]>,
    alias: Option<String>,
    is_bridged: bool,
    /// How often each verdict and each exposure was met.
    tally: BTreeMap<String, usize>,
}

impl Trial {
    fn addresses(&self) -> Vec<&str> {
        let others = self.cards.values().flatten().chain(&self.alias).map(String::as_str);
        [FOUR, SIX].into_iter().chain(others).collect()
    }

    /// What a scan must find, and nothing else.
    fn expected(&self) -> BTreeSet<SocketAddr> {
        let (port, applies_on_forward) = self.allowed;
        let all = self.addresses().into_iter().map(|address| SocketAddr::new(address.parse().unwrap(), port));
        all.filter(|target| port != PUBLISHED || applies_on_forward && self.lab.container.is_some() && target.is_ipv4())
            .collect()
    }

    fn found(&self) -> BTreeSet<SocketAddr> {
        scan_all(&self.addresses(), &all_ports())
    }

    #[track_caller]
    fn assert_shut(&self) {
        let (found, expected) = (self.found(), self.expected());
        assert!(found.is_subset(&expected), "open: {:?}", found.difference(&expected));
    }

    /// For a thing that may open the host. Until it is shut again, `hosts` must name what is open.
    fn assert_shut_or_named(&mut self) {
        let (started, expected) = (Instant::now(), self.expected());
        loop {
            self.lab.metal.supervise();
            let (open, row) = (Vec::from_iter(self.found().difference(&expected).copied()), self.lab.row());
            let uncovered = row["uncovered"].to_string();
            let is_named = |target: &SocketAddr| {
                row["exposure"] == "open" || uncovered.contains(&format!("address {}", target.ip()))
            };
            if open.iter().all(is_named) {
                return *self.tally.entry(if open.is_empty() { "shut" } else { "named" }.to_owned()).or_default() += 1;
            }
            assert!(started.elapsed() < LIMIT, "{open:?} are open, and hosts says {row:#}");
        }
    }

    /// Waits until the host is well, and all that is allowed gets through.
    fn settle(&mut self) {
        let deadline = Instant::now() + serval_tests::process::PATIENCE;
        while self.lab.metal.run(&["status"]).is_err() || self.found() != self.expected() {
            assert!(Instant::now() < deadline, "found {:?}, not {:?}", self.found(), self.expected());
            self.lab.metal.supervise();
            thread::sleep(Duration::from_millis(100));
        }
        self.lab.until_listed("InSync", "closed");
        assert_eq!(self.lab.metal.machine.inside(|| scan_all(&["127.0.0.1"], &SERVICES)).len(), SERVICES.len());
    }

    /// A report may be one look behind, so a verdict gets as long as an exposure does.
    fn compare_explain(&mut self) {
        let addresses = self.addresses().into_iter().map(str::to_owned).collect::<Vec<_>>();
        let address = self.random.choice(addresses).unwrap();
        let port = self.random.choice([self.allowed.0, self.allowed.0, PUBLISHED, SERVICES[0], 2380]).unwrap();
        // Where nothing listens, a scan cannot tell.
        if port == PUBLISHED && (self.lab.container.is_none() || address.contains(':')) {
            return;
        }
        let started = Instant::now();
        loop {
            let verdict = self.lab.verdict(&address, port);
            if verdict == "unknown" || (verdict == "allowed") == scan(&address).contains(&port) {
                return *self.tally.entry(verdict).or_default() += 1;
            }
            assert!(started.elapsed() < LIMIT, "port {port} of {address} is not {verdict}");
        }
    }

    fn own_firewall(&self) {
        let script = OWN_FIREWALL.replace("$tables ", &format!("$tables-{} -w ", self.lab.backend));
        self.lab.metal.sh(&script);
    }

    fn change_policy(&mut self) {
        let port = self.random.choice([SERVICES[0], SERVICES[1], SERVICES[2], PUBLISHED]).unwrap();
        self.allowed = (port, self.random.bool());
        self.lab.allow(&[port], self.allowed.1);
        self.lab.stage.ctl(&["wait"]);
    }

    fn device(&self) -> &'static str {
        if self.is_bridged { "br0" } else { "eth0" }
    }

    fn restart_felix(&mut self) {
        self.lab.metal.felix = None;
        self.lab.metal.supervise();
    }

    fn perform(&mut self, thing: Thing) {
        let lab = &mut self.lab;
        match thing {
            Thing::Card => {
                let number = self.random.u8(1..=3);
                match self.cards.remove(&number) {
                    Some(_) => _ = sh(&format!("ip link delete card{number}")),
                    None => _ = self.cards.insert(number, lab.add_card(number)),
                }
            }
            Thing::Address => {
                let (new, device) = (format!("192.0.2.{}", self.random.u8(100..200)), self.device());
                if let Some(old) = self.alias.replace(new.clone()) {
                    self.lab.sh(&format!("ip address delete {old}/24 dev {device}"));
                }
                self.lab.sh(&format!("ip address add {new}/24 dev {device}"));
                sh("ip neighbour flush dev bridge0");
            }
            Thing::Bridge => {
                (self.is_bridged, self.alias) = (!self.is_bridged, None);
                lab.bridge(self.is_bridged);
            }
            Thing::Container => match lab.container.take() {
                Some(_) => _ = lab.sh("ip link delete veth0; ip link delete docker0; iptables -D FORWARD -o docker0 -j ACCEPT
                    iptables -t nat -D PREROUTING -m addrtype --dst-type LOCAL -j DOCKER; iptables -t nat -F DOCKER; iptables -t nat -X DOCKER"),
                None => lab.publish(),
            },
            Thing::Policy => self.change_policy(),
            Thing::Flush => {
                // A Felix that is stopped cannot mend it before it has been seen.
                lab.metal.felix.as_ref().unwrap().signal(Signal::STOP).unwrap();
                lab.sh(self.random.choice(["iptables -F INPUT", "ip6tables -F INPUT", "iptables -F cali-INPUT", "iptables -F cali-from-host-endpoint"]).unwrap());
                self.own_firewall();
                self.assert_shut_or_named();
                self.compare_explain();
                return self.restart_felix();
            }
            Thing::FlushSets => _ = lab.sh("ipset flush"),
            Thing::ForeignRules => {
                let elsewhere = if lab.backend == "nft" { "legacy" } else { "nft" };
                let rules = "{ echo '*filter'; echo ':own - [0:0]'; seq -f '-A own -p udp --dport %g' 2000; echo COMMIT; }";
                lab.metal.sh(&format!("{rules} | iptables-{elsewhere}-restore --noflush"));
                self.restart_felix();
                self.settle();
                self.change_policy();
            }
            Thing::RestartFelix => self.restart_felix(),
            Thing::RestartAgent => lab.restart_agent(),
            Thing::RestartNetfilter => lab.metal.netfilter = None,
            Thing::RestartGateway => lab.gateway.restart(),
            Thing::PowerCut => {
                self.change_policy();
                self.lab.agent.as_ref().unwrap().signal(Signal::STOP).unwrap();
                self.lab.stop_gateway();
                self.lab.power_cycle();
                (self.cards, self.alias, self.is_bridged) = (BTreeMap::new(), None, false);
                self.own_firewall();
                // Its unit holds the network back until then.
                self.lab.metal.until("Felix has written its rules", |metal| metal.host.status()["faults"] == json!([]));
                self.assert_shut();
                self.lab.gateway.start_again();
            }
            Thing::Revoke => {
                lab.stage.ctl(&["revoke", HOST, "--delete-endpoint"]);
                lab.metal.until("the host is refused", |metal| metal.report(&["status"]).0.contains("refused"));
                self.assert_shut();
                self.lab.join(&ENROLL);
            }
            Thing::DeleteEndpoint => {
                lab.delete_endpoint();
                eventually("the host has heard", || lab.row()["faults"].to_string().contains("NoHostEndpoint"));
                self.restart_felix();
                self.lab.metal.until("Felix is back", |metal| !metal.report(&["status"]).0.contains("Felix"));
                self.assert_shut();
                self.compare_explain();
                self.lab.stage.ctl(&[&["enroll", HOST, "--label=role=db", "--skip-joined"][..], &ENROLL].concat());
            }
            Thing::InvalidEdit => {
                // With the profile, only the policy keeps the host shut.
                site::patch(&lab.stage, "hostendpoints", HOST, json!({"profiles": ["projectcalico-default-allow"]}));
                let path = format!("/apis/{V1}/globalnetworkpolicies/default.db");
                let is_taken = lab.stage.world.try_send("PATCH", &path, &json!({"spec": {"selector": "role = 'db'"}})).0 == 200;
                assert_ne!(lab.try_ctl(&["wait", "--timeout=4s"]).status.success(), is_taken);
                self.assert_shut();
                self.compare_explain();
                site::patch(&self.lab.stage, "globalnetworkpolicies", "default.db", json!({"selector": "role == 'db'"}));
                site::patch(&self.lab.stage, "hostendpoints", HOST, json!({"profiles": null}));
                // From here on such edits are written, as while the admission check is down.
                self.lab.stage.world.cluster.kubectl(&["delete", "validatingadmissionpolicybindings", "--all"]).unwrap();
                *self.tally.entry(if is_taken { "kept" } else { "refused" }.to_owned()).or_default() += 1;
            }
            Thing::OneInterface => {
                site::patch(&lab.stage, "hostendpoints", HOST, json!({"interfaceName": "eth0"}));
                lab.metal.until("the change is in force", |metal| !metal.rules().contains("cali-fh-any"));
                self.assert_shut_or_named();
                self.compare_explain();
                self.lab.stage.ctl(&["close", HOST]);
                self.lab.stage.ctl(&["wait"]);
            }
        }
        self.assert_shut();
    }
}

#[test]
#[ignore = "slow, and needs CALICO_BIN and root"]
fn whatever_happens_a_scan_finds_only_what_policy_allows() {
    let setting = |name: &str, default: &str| env::var(name).unwrap_or(default.to_owned()).leak();
    let mut lab = Lab::new(setting("CALICO", "3.32"), setting("BACKEND", "nft"));
    lab.metal.has_units = false;
    lab.allow(&SERVICES[..1], false);
    lab.join(&ENROLL);
    let random = Rng::with_seed(setting("SEED", "1").parse().unwrap());
    let (cards, tally) = Default::default();
    let mut trial = Trial { lab, random, allowed: (SERVICES[0], false), cards, alias: None, is_bridged: false, tally };
    trial.own_firewall();
    trial.settle();

    let (mut round, started) = (Vec::new(), Instant::now());
    for step in 0..setting("STEPS", "500").parse::<usize>().unwrap() {
        if round.is_empty() {
            round = ROUND.to_vec();
            trial.random.shuffle(&mut round);
        }
        let thing = round.pop().unwrap();
        println!("step {step} at {:.0?}: {thing:?}", started.elapsed());
        trial.perform(thing);
        trial.settle();
        trial.compare_explain();
    }
    println!("{:?}", trial.tally);
    let count = |kind: &str| trial.tally.get(kind).copied().unwrap_or(0);
    assert!(count("named") > 0 && count("unknown") < count("allowed").min(count("denied")));
}
