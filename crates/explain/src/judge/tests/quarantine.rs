//! The agent's rules for quarantines.

use serde_json::{Map, json};
use serval_quarantine::{NetworkRole, QUARANTINE_KEY, Quarantine, QuarantineList, host_tag};
use serval_report::{Opening, TunnelNeeds};

use super::Store;

const IN: &str = "denied: Serval.quarantine, rule 1";
const OUT: &str = "denied: Serval.quarantine, egress rule 1";
const OPEN: &str = "allowed: profile open, rule 1";
const KEPT: &str = "allowed: failsafe";

impl Store {
    /// Each is a host, the networks that are refused, and the sources for its SSH.
    fn quarantining(mut self, quarantines: &[(&str, &str, &str)]) -> Self {
        let networks = |list: &str, role| Vec::from_iter(list.split_whitespace().map(|it| (it.parse().unwrap(), role)));
        let quarantine = |&(host, refused, ssh): &(&str, &str, &str)| {
            let networks = [networks(refused, NetworkRole::Listed), networks(ssh, NetworkRole::Ssh(22))].concat();
            (host_tag(host), Quarantine { since: 1, networks: networks.into_iter().collect() })
        };
        let labels = QuarantineList(quarantines.iter().map(quarantine).collect()).labels();
        let labels = Map::from_iter(labels.into_iter().map(|(name, value)| (format!("pcsa.{name}"), value.into())));
        self.keys.insert(str::from_utf8(QUARANTINE_KEY).unwrap().into(), json!({"spec": {"labelsToApply": labels}}));
        self
    }

    fn needing(mut self, server: &str, resolvers: &[&str]) -> Self {
        let resolvers = resolvers.iter().map(|address| address.parse().unwrap()).collect();
        self.facts.needs = TunnelNeeds { servers: vec![server.parse().unwrap()], resolvers };
        self
    }

    /// With the operator's Allow for everything, in the earliest place of its kind.
    fn allowing_early(self, kind: &str) -> Self {
        let mut policy = json!({"tier": "first", "apply_on_forward": true, "inbound_rules": [{}], kind: true});
        if kind != "pre_dnat" {
            policy["outbound_rules"] = json!([{}]);
        }
        self.with("policy/tier/first/metadata", json!({"order": f64::MIN})).policy("early", policy)
    }
}

const WEB: (&str, &str, &str) = ("web", "192.0.2.9/32 2001:db8::9/128", "");

#[test]
fn no_policy_failsafe_or_missing_endpoint_lets_a_quarantined_host_through() {
    for interface in ["*", "eth0"] {
        for kind in ["untracked", "pre_dnat", "apply_on_forward"] {
            let mut store = Store::new(interface).allowing_early(kind).quarantining(&[WEB]);
            for _ in ["with its endpoint", "without"] {
                store.check(
                    None,
                    &[
                        ("in tcp 192.0.2.9 192.0.2.1 22", IN),
                        ("in udp 192.0.2.9 172.17.0.1 53", IN),
                        ("in tcp 2001:db8::9 2001:db8::1 80", "denied: Serval.quarantine, rule 2"),
                        ("out tcp 192.0.2.1 192.0.2.9 80", OUT),
                        ("forward tcp 192.0.2.9 192.0.2.1 80 172.17.0.2:80", IN),
                        ("forward tcp 172.17.0.2 192.0.2.9 80", OUT),
                    ],
                );
                store.keys.remove("/calico/v1/host/db/endpoint/db");
            }
        }
    }
}

#[test]
fn a_break_glass_opens_nothing_that_a_quarantine_forbids() {
    for (quarantine, from) in [(WEB, "192.0.2.9"), (("db", "", ""), "192.0.2.8")] {
        let mut store = Store::new("*").quarantining(&[quarantine]);
        store.facts.openings = vec![Opening::default()];
        let flows = ["in tcp FROM 192.0.2.1 80", "forward tcp FROM 172.17.0.2 80"].map(|it| it.replace("FROM", from));
        store.check(None, &[(&flows[0], IN), (&flows[1], IN)]);
    }
}

#[test]
fn what_others_may_do_stays_as_it_was() {
    let closed = json!({"selector": "all()", "inbound_rules": [], "outbound_rules": []});
    let early = json!({"selector": "!has(x)", "pre_dnat": true, "apply_on_forward": true, "inbound_rules": [
        {"action": "deny", "protocol": "tcp", "dst_ports": [81]},
    ]});
    for interface in ["*", "eth0"] {
        let store = Store::new(interface).policy("closed", closed.clone()).policy("early", early.clone());
        let before = store.judge(None);
        let after = store.quarantining(&[WEB]).judge(None);
        for flow in [
            "in tcp 192.0.2.8 192.0.2.1 22",
            "in tcp 192.0.2.8 192.0.2.1 80",
            "in tcp 192.0.2.8 192.0.2.1 81",
            "in tcp 172.17.0.2 172.17.0.1 81",
            "out tcp 172.17.0.1 172.17.0.2 80",
            "out tcp 192.0.2.1 192.0.2.8 80",
            "forward tcp 192.0.2.8 192.0.2.1 80 172.17.0.2:80",
            "forward tcp 172.17.0.2 192.0.2.8 80",
        ] {
            assert_eq!(after.decide(&super::key(flow)), before.decide(&super::key(flow)), "{interface}: {flow}");
        }
    }
}

#[test]
fn an_interface_gets_no_endpoint_where_an_allow_would_skip_the_hosts_own_firewall() {
    let mut store = Store::new("eth0").quarantining(&[("web", "192.0.2.9/32 172.17.0.9/32", "")]);
    let cases = |second| [("in tcp 192.0.2.9 192.0.2.1 80", IN), ("in tcp 172.17.0.9 172.17.0.1 80", second)];
    store.check(None, &cases(IN));
    store.facts.accepts_outright = true;
    store.check(None, &cases("allowed: unfiltered"));
}

#[test]
fn a_quarantined_host_keeps_only_its_tunnel_and_the_named_ssh() {
    let own = ("db", "192.0.2.1/32", "192.0.2.8/31");
    for kind in ["untracked", "pre_dnat"] {
        let store = Store::new("eth0").allowing_early(kind).quarantining(&[own, WEB]);
        store.needing("203.0.113.1:443", &["203.0.113.53"]).check(
            None,
            &[
                ("out tcp 192.0.2.1 203.0.113.1 443", KEPT),
                ("out udp 192.0.2.1 203.0.113.53 53", KEPT),
                ("in icmpv6 fe80::2 fe80::1 135/0", KEPT),
                ("in tcp 192.0.2.8 192.0.2.1 22", KEPT),
                ("in tcp 192.0.2.9 192.0.2.1 22", IN),
                ("in tcp 192.0.2.7 192.0.2.1 22", IN),
                ("in tcp 192.0.2.8 192.0.2.1 80", IN),
                ("in tcp 172.17.0.2 172.17.0.1 80", IN),
                ("out tcp 192.0.2.1 203.0.113.1 80", OUT),
                ("out udp 192.0.2.1 203.0.113.54 53", OUT),
                ("forward tcp 172.17.0.2 203.0.113.1 443", IN),
            ],
        );
    }
}

#[test]
fn named_ssh_is_left_to_the_policy_of_the_host_that_it_comes_from() {
    let store = Store::new("*").quarantining(&[("web", "192.0.2.9/32", "192.0.2.1/32")]);
    store.check(
        None,
        &[
            ("out tcp 192.0.2.1 192.0.2.9 22", OPEN),
            ("out udp 192.0.2.1 192.0.2.9 22", OUT),
            ("out tcp 192.0.2.1 192.0.2.9 80", "denied: Serval.quarantine, egress rule 2"),
            ("out tcp 192.0.2.2 192.0.2.9 22", "denied: Serval.quarantine, egress rule 3"),
            ("in tcp 192.0.2.9 192.0.2.1 22", IN),
        ],
    );
    let closed = store.policy("closed", json!({"outbound_rules": []}));
    closed.check(None, &[("out tcp 192.0.2.1 192.0.2.9 22", "denied: end of tier default")]);
}

#[test]
fn a_quarantined_proxy_or_last_dns_server_stays_reachable_so_that_the_lift_arrives() {
    let (proxy, dns) = ("out tcp 192.0.2.1 192.0.2.9 3128", "out udp 192.0.2.1 192.0.2.9 53");
    let store = |resolvers| Store::new("*").quarantining(&[WEB]).needing("192.0.2.9:3128", resolvers);
    store(&["192.0.2.9"]).check(None, &[(proxy, KEPT), (dns, KEPT), ("in udp 192.0.2.9 192.0.2.1 53", IN)]);
    store(&["192.0.2.9", "192.0.2.53"]).check(None, &[(proxy, KEPT), (dns, OUT)]);
}
