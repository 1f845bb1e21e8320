use serde_json::{Value, json};
use serval_flows::{ConnectionStart, FirstPacket, LiveConnection};

use super::tests::Store;
use crate::{ConnectionFate, FlowJudge, NewDenials};

/// The direction, the protocol, both ends, any translation, and after `via` any detour.
fn packet(text: &str) -> FirstPacket {
    let (text, detour) = text.split_once(" via ").unwrap_or((text, ""));
    let words = Vec::from_iter(text.split(' '));
    let end = |word: &str| word.replace("db", "192.0.2.1").replace("web", "192.0.2.9").parse().unwrap();
    FirstPacket {
        direction: words[0].parse().unwrap(),
        protocol: words[1].parse().unwrap(),
        from: end(words[2]),
        to: end(words[3]),
        translated: words.get(4).map(|word| end(word)),
        detour: detour.parse().ok(),
    }
}

fn fate(judge: &FlowJudge, earlier: Option<&FlowJudge>, text: &str, start: ConnectionStart) -> &'static str {
    let connection = LiveConnection { first: packet(text), start, masqueraded: None, tracked: None, is_open: true };
    match judge.fate(&connection, earlier) {
        ConnectionFate::Allowed => "allowed",
        ConnectionFate::Undecided(_) => "undecided",
        ConnectionFate::Denied { bars: true, .. } => "barred",
        ConnectionFate::Denied { bars: false, .. } => "forgotten",
    }
}

fn judge(policy: Value) -> FlowJudge {
    Store::new("*").policy("db", policy).judge(None)
}

fn to_port(protocol: &str, port: u16) -> Value {
    json!({"protocol": protocol, "dst_ports": [port]})
}

#[test]
fn a_connection_ends_only_if_it_is_denied_however_it_began() {
    use ConnectionStart::{ByReceiver, BySender, Related, Unknown};

    let from_low = json!({"protocol": "tcp", "src_ports": ["1:1023"], "dst_ports": [2049]});
    let not_mail = json!([{"action": "deny", "protocol": "tcp", "dst_ports": [25]}, {}]);
    let judge = judge(json!({"inbound_rules": [to_port("tcp", 21), from_low], "outbound_rules": not_mail}));
    let of = |master| Related(packet(master).into());
    for (text, start, wanted) in [
        ("in tcp web:800 db:2049", BySender, "allowed"),
        ("in tcp web:40000 db:2049", BySender, "barred"),
        ("in tcp web:40000 db:22", BySender, "allowed"),
        ("in tcp web:40000 db:8021 db:21", BySender, "allowed"),
        ("in icmp web:7 db:2048", BySender, "barred"),
        ("out tcp db:80 web:40000", ByReceiver, "barred"),
        ("in tcp web:443 db:40000", ByReceiver, "allowed"),
        ("in tcp web:50051 db:40000", Unknown, "undecided"),
        ("in tcp web:25 db:900", Unknown, "barred"),
        ("in tcp web:40001 db:50000", of("in tcp web:40000 db:21"), "allowed"),
        ("in tcp web:40001 db:50000", of("in tcp web:40000 db:2121"), "barred"),
        ("out tcp db:20 web:40001", of("in tcp web:40000 db:2121"), "allowed"),
    ] {
        assert_eq!(fate(&judge, None, text, start), wanted, "{text}");
    }
}

#[test]
fn without_a_handshake_nothing_is_barred_that_may_be_an_allowed_client() {
    let open_egress = judge(json!({"inbound_rules": [to_port("udp", 51821)]}));
    let closed = judge(json!({"inbound_rules": [to_port("udp", 51821)], "outbound_rules": [to_port("udp", 123)]}));
    let earlier = judge(json!({"inbound_rules": [to_port("udp", 51820)]}));
    for (judge, earlier, text, wanted) in [
        (&open_egress, None, "in udp web:40000 db:53", "barred"),
        (&open_egress, None, "in sctp web:12345 db:3868", "barred"),
        (&open_egress, None, "in udp web:443 db:40000", "undecided"),
        (&open_egress, None, "in udp web:7946 db:7946", "forgotten"),
        (&open_egress, None, "in udp web:40000 db:51820", "forgotten"),
        (&open_egress, Some(&earlier), "in udp web:40000 db:51820", "barred"),
        (&open_egress, Some(&earlier), "in udp web:12345 db:51820", "barred"),
        (&open_egress, None, "in 47 web:0 db:0", "forgotten"),
        (&closed, None, "in udp web:443 db:40000", "forgotten"),
        (&closed, None, "in udp web:123 db:123", "undecided"),
        (&closed, None, "out udp db:51821 web:40000", "undecided"),
        (&closed, None, "out udp db:51821 web:12345", "undecided"),
        (&open_egress, None, "in udp web:443 db:20000", "undecided"),
    ] {
        assert_eq!(fate(judge, earlier, text, ConnectionStart::BySender), wanted, "{text}");
    }
}

#[test]
fn a_connection_that_an_ip_rule_may_take_past_its_endpoint_is_kept() {
    let closed = json!({"apply_on_forward": true, "inbound_rules": [], "outbound_rules": []});
    let [card, all] = ["eth0", "*"].map(|interface| Store::new(interface).policy("db", closed.clone()).judge(None));
    for text in ["in tcp web:40000 db:80", "out tcp db:40000 web:80", "forward tcp web:40000 172.17.0.2:80"] {
        let cases = [(&card, ""), (&card, " via 172.17.0.1"), (&card, " via 192.0.2.2"), (&all, " via 172.17.0.1")];
        let fates = cases.map(|(judge, way)| fate(judge, None, &format!("{text}{way}"), ConnectionStart::BySender));
        assert_eq!(fates, ["barred", "undecided", "barred", "barred"], "{text}");
    }
}

#[test]
fn only_a_change_that_can_deny_something_calls_for_a_sweep() {
    const POD: &str = "/calico/v1/host/node/workload/k8s/team%2fpod/endpoint/eth0";
    const TEAM: &str = "/calico/resources/v3/projectcalico.org/profiles/kns.team";
    const POLICY: &str = "/calico/v1/policy/GlobalNetworkPolicy//other";
    let judge = judge(json!({
        "inbound_rules": [
            {"action": "deny", "src_selector": "has(banned)"},
            {"action": "next-tier", "src_selector": "has(passed)"},
            {"src_selector": "has(web) || has(trusted)"},
            {"!src_selector": "has(guest)", "protocol": "tcp", "dst_ports": [80]},
            {"src_service": "api", "src_service_ns": "team"},
        ],
        "outbound_rules": [{"protocol": "tcp", "dst_ports": ["http"]}],
    }));
    let pod = |label: &str| json!({"labels": {label: ""}, "ipv4_nets": ["10.0.0.1/32"]}).to_string();
    let in_team = json!({"profile_ids": ["kns.team"], "ipv4_nets": ["10.0.0.1/32"]}).to_string();
    let serving =
        json!({"ports": [{"name": "http", "protocol": "tcp", "port": 80}], "ipv4_nets": ["10.0.0.1/32"]}).to_string();
    let set = |nets: &[&str]| json!({"labels": {"web": ""}, "nets": nets}).to_string();
    let profile = |label: &str| json!({"spec": {"labelsToApply": {label: ""}}}).to_string();
    let policy = |selector: &str| json!({"selector": selector}).to_string();
    let slice = |service: &str| {
        json!({"metadata": {"namespace": "team", "labels": {"kubernetes.io/service-name": service}}}).to_string()
    };
    let team = profile("trusted");

    let (none, any, gone) = (&NewDenials::None, &NewDenials::Any, String::new);
    let its_own = &NewDenials::Within(["10.0.0.1/32".parse().unwrap()].into());
    for (key, before, after, wanted) in [
        (POD, pod("a"), gone(), none),
        (POD, gone(), pod("web"), none),
        (POD, pod("web"), pod("trusted"), none),
        (POD, pod("web"), pod("a"), its_own),
        (POD, in_team, gone(), its_own),
        (POD, gone(), pod("banned"), its_own),
        (POD, pod("banned"), gone(), none),
        (POD, gone(), pod("passed"), its_own),
        (POD, pod("passed"), gone(), its_own),
        (POD, gone(), pod("guest"), its_own),
        (POD, pod("guest"), gone(), none),
        (POD, gone(), serving.clone(), none),
        (POD, serving, gone(), its_own),
        (POD, pod("a"), "{".to_owned(), any),
        ("/calico/v1/netset/office", set(&["10.0.0.1/32", "11.0.0.0/8"]), set(&["11.0.0.0/8", "12.0.0.0/8"]), its_own),
        ("/calico/v1/host/db/endpoint/second", gone(), "{}".to_owned(), any),
        (TEAM, profile("a"), profile("b"), none),
        (TEAM, profile("trusted"), profile("b"), any),
        ("/calico/v1/policy/profile/open/rules", "{}".to_owned(), gone(), any),
        ("/calico/v1/policy/profile/other/rules", "{}".to_owned(), gone(), none),
        ("/calico/v1/policy/tier/default/metadata", "{}".to_owned(), gone(), any),
        (POLICY, gone(), policy("has(a)"), none),
        (POLICY, policy("all()"), policy("has(a)"), any),
        ("/calico/v1/policy/StagedGlobalNetworkPolicy//other", gone(), policy("all()"), none),
        ("/calico/resources/v3/projectcalico.org/kubernetesendpointslices/team/a", slice("api"), gone(), any),
        ("/calico/resources/v3/projectcalico.org/kubernetesendpointslices/team/a", slice("other"), gone(), none),
    ] {
        let store = |key: &[u8]| (key == TEAM.as_bytes()).then_some(team.as_bytes());
        let found = judge.new_denials(key.as_bytes(), [before.as_bytes(), after.as_bytes()], store);
        assert_eq!(found, *wanted, "{key}: {before} to {after}");
    }
}
