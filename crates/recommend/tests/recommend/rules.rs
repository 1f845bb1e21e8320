//! The rules that traffic earns.

use std::sync::Arc;

use serval_calico::Protocol;
use serval_flows::*;

use crate::fleet::*;

const WEB: &str = "10.0.0.1";
const DB: &str = "10.0.0.2";
const MONITOR: &str = "10.0.0.3";

fn three() -> Fleet {
    Fleet::of(&[("web-1", "role=web"), ("db-1", "role=db"), ("mon-1", "role=mon")])
}

fn decided(flow: Flow, decider: Decider) -> Flow {
    with(flow, |flow| flow.decision = Some(Arc::new(Decision { outcome: PolicyOutcome::Allowed, decider })))
}

fn ordinary() -> Fleet {
    let mut fleet = three();
    fleet.see(with(unanswered(tcp(WEB, DB, 5432, 0)), |pool| pool.tally.was_open = true));
    for host in [WEB, DB] {
        fleet.see(tcp(MONITOR, host, 9100, 1234));
        fleet.see(with(tcp(MONITOR, host, 0, 5), |ping| {
            (ping.key.protocol, ping.key.ports) = (Protocol::ICMP, FlowPorts::Icmp { kind: 8, code: 0 });
        }));
        fleet.see(udp(tcp(host, "10.9.0.123", 123, 2)));
        fleet.see(decided(udp(tcp(host, "10.9.0.53", 53, 9)), Decider::Failsafe));
        fleet.see(udp(tcp(host, "255.255.255.255", 67, 1)));
    }
    fleet.see(unanswered(udp(tcp(DB, "10.9.0.14", 514, 1))));
    fleet.claim("db-1", tcp("2001:db8::7", "2001:db8::2", 5432, 3));
    fleet.see(tcp("10.9.0.7", DB, 5432, 3));
    fleet
}

#[test]
fn what_only_a_break_glass_allowed_earns_no_rule() {
    let mut fleet = three();
    fleet.see(tcp("10.9.0.7", DB, 5432, 3));
    fleet.see(decided(tcp("10.9.0.8", DB, 9000, 3), Decider::BreakGlass));
    assert_eq!(fleet.rules("db"), ["in TCP 10.9.0.7/32 > 5432"]);
    assert!(fleet.yaml().contains("allowed only by a break-glass"));
}

#[test]
fn a_dhcp_relay_may_reach_its_server() {
    let mut fleet = three();
    fleet.see(udp(tcp(DB, "10.9.0.67", 67, 9)));
    assert!(!fleet.yaml().contains("10.9.0.67"), "a client renews its lease");
    fleet.see(udp(tcp("10.9.1.5", DB, 67, 9)));
    assert_eq!(fleet.rules("db"), ["in UDP 10.9.1.5/32 > 67", "out UDP > 10.9.0.67/32 67"]);
}

#[test]
fn ordinary_traffic_gives_a_few_rules_with_their_evidence() {
    let fleet = ordinary();
    let db = [
        "in ICMP 8 role == 'mon' >",
        "in TCP role == 'web' > 5432",
        "in TCP 10.9.0.7/32 > 5432",
        "in TCP 2001:db8::7/128 > 5432",
        "in TCP role == 'mon' > 9100",
        "out UDP > 10.9.0.123/32 123",
        "out UDP > 10.9.0.14/32 514",
    ];
    assert_eq!(fleet.rules("db"), db);
    assert_eq!(fleet.rules("mon"), ["out ICMP 8 > role in {'db', 'web'}", "out TCP > role in {'db', 'web'} 9100"]);
    let selector = format!("role == 'db'{IS_HOST} && !has(projectcalico.org/namespace)");
    assert_eq!(fleet.specs()["db"]["selector"], selector);
    assert_has(&fleet.comments(), "TCP 9100 from mon-1: 1,000+ connections on db-1 since 2027-01-15.");
    assert_has(&fleet.comments(), "UDP 514: 1 connection on db-1 since 2027-01-15, with no reply.");
}

#[test]
fn the_text_is_the_same_in_any_order_at_any_time_and_once_it_is_enforced() {
    let mut fleet = ordinary();
    for client in 0..600 {
        fleet.see(tcp(&format!("10.{}.{}.9", 1 + client % 3, client / 3), WEB, 443, 1));
    }
    let early = fleet.try_recommend().unwrap();
    let place =
        RulePlace { tier: "default".into(), policy: "default.recommended-db".into(), is_egress: false, rule: 1 };
    fleet.hosts.reverse();
    fleet.watched = 40 * DAY;
    for flows in fleet.flows.values_mut() {
        flows.reverse();
        for flow in flows.iter_mut().filter(|flow| flow.decision.is_none()) {
            *flow = decided(flow.clone(), Decider::Rule(place.clone()));
            flow.tally.last += u64::from(flow.tally.was_open) * 40 * DAY;
        }
    }
    let late = fleet.try_recommend().unwrap();
    assert_eq!(early.yaml, late.yaml);
    assert_has(&early.remarks.join(" "), "have counted for 60s. New kinds of flow are still appearing");
    assert_has(&early.remarks.join(" "), "a daily job may have no rule");
    assert_has(&late.remarks.join(" "), "have stopped appearing");
    assert_eq!(late.remarks.len(), 2);
}

#[test]
fn addresses_are_joined_only_as_far_as_the_evidence_goes() {
    let mut fleet = three();
    for number in 0..300 {
        fleet.see(tcp(&format!("{}.1.{}.1", 20 + number % 50, number / 50), WEB, 443, 1));
        fleet.see(tcp(&format!("10.8.{}.{}", number / 200, number % 200), DB, 5432, 1));
    }
    fleet.see(tcp(MONITOR, WEB, 443, 1));
    fleet.see(tcp("10.77.0.7", DB, 5432, 1));
    (16..26).for_each(|last| fleet.see(tcp(&format!("10.5.0.{last}"), WEB, 8443, 1)));
    (1..3).for_each(|last| fleet.see(tcp(&format!("20.0.0.{last}"), WEB, 9443, 1)));
    (1..5).for_each(|first| fleet.see(udp(tcp(WEB, &format!("2{first}.0.0.1"), 123, 1))));
    fleet.see(tcp("10.6.0.1", WEB, 9443, 1));
    let web = [
        "in TCP role == 'mon' > 443",
        "in TCP 10.5.0.16/28 > 8443",
        "in TCP 10.6.0.1/32 > 9443",
        "in TCP > 443",
        "in TCP 20.0.0.1/32,20.0.0.2/32 > 9443",
        "out UDP > 123",
    ];
    assert_eq!(fleet.rules("web"), web);
    assert_eq!(fleet.rules("db"), ["in TCP 10.8.0.0/24,10.8.1.0/25,10.77.0.7/32 > 5432"]);
    for remark in ["so this allows any address", "more addresses than were seen", "Delete any scanner's"] {
        assert_has(&fleet.comments(), remark);
    }
}

#[test]
fn ephemeral_ports_become_one_range_and_a_listeners_port_stays() {
    let mut fleet = three();
    (0..20).for_each(|step| fleet.see(tcp(WEB, DB, 33_000 + 997 * step, 1)));
    (0..20).for_each(|step| fleet.see(tcp(WEB, MONITOR, 20_000 + 37 * step, 1)));
    (50_051..50_057).for_each(|port| fleet.see(tcp(MONITOR, WEB, port, 1)));
    fleet.see(tcp(MONITOR, DB, 44_321, 1));
    assert_eq!(fleet.rules("db"), ["in TCP role == 'web' > 32768:65535", "in TCP role == 'mon' > 44321"]);
    assert_eq!(fleet.rules("mon")[0], "in TCP role == 'web' > 20000:20703");
    assert_eq!(fleet.rules("web")[0], "in TCP role == 'mon' > 50051:50056");
}

#[test]
fn a_summary_opens_neither_all_ports_nor_a_private_port_to_the_internet() {
    let mut fleet = three();
    let merged = |flow| with(flow, |flow| flow.key.breadth = FlowBreadth::Merged);
    (0..64).for_each(|last| fleet.see(tcp(&format!("10.8.0.{last}"), DB, 5432, 9)));
    (0..64).for_each(|step| fleet.see(tcp(WEB, DB, 33_000 + 97 * step, 9)));
    fleet.see(with(merged(tcp(WEB, DB, 0, 9000)), |pair| pair.key.ports = FlowPorts::Range(1024, u16::MAX)));
    for (host, port) in [(DB, 5432), (WEB, 443)] {
        fleet.see(merged(tcp("0.0.0.0/0", host, port, 9000)));
        fleet.see(with(merged(tcp("0.0.0.0/0", host, 0, 9000)), |all| all.key.ports = FlowPorts::Range(1, u16::MAX)));
    }
    assert_eq!(fleet.rules("db"), ["in TCP 10.8.0.0/26 > 5432", "in TCP role == 'web' > 32768:65535"]);
    assert_eq!(fleet.rules("web"), ["in TCP > 443", "out TCP > role == 'db' 32768:65535"]);
}

#[test]
fn what_is_forwarded_gets_a_policy_for_the_containers_network() {
    let mut fleet = three();
    let forwarded = |flow, to: Option<&str>| {
        with(flow, |flow| {
            (flow.key.direction, flow.key.translated) = (FlowDirection::Forward, to.map(|to| to.parse().unwrap()))
        })
    };
    fleet.claim("db-1", forwarded(tcp(WEB, DB, 8080, 4), Some("172.17.0.2:80")));
    fleet.claim("db-1", forwarded(tcp(WEB, DB, 8081, 4), Some("10.0.0.77:81")));
    fleet.claim("db-1", forwarded(tcp("172.18.0.3", MONITOR, 9091, 4), None));
    fleet.claim("db-1", tcp("172.17.0.2", "172.17.0.1", 25, 4));
    fleet.claim("db-1", with(tcp("172.19.0.1", "172.19.0.5", 3000, 4), |it| it.key.direction = FlowDirection::Out));
    assert_eq!(fleet.rules("db"), ["in TCP 172.17.0.0/16 > 25", "out TCP > 172.19.0.0/24 3000"]);
    let rules = [
        "TCP role == 'web' > 10.0.0.77/32 81",
        "TCP role == 'web' > 172.17.0.0/16 80",
        "TCP 172.18.0.0/24 > role == 'mon' 9091",
    ];
    assert_eq!(
        fleet.rules("db-forwarded"),
        ["in", "out"].map(|way| rules.map(|rule| format!("{way} {rule}"))).concat()
    );
    assert_eq!(fleet.specs()["db-forwarded"]["applyOnForward"], true);

    fleet.hosts[1].0.labels.insert("serval/forwarding".into(), "open".into());
    assert!(!fleet.specs().contains_key("db-forwarded"));
}

#[test]
fn the_hosts_own_network_is_neither_a_bridge_nor_a_pool() {
    let mut fleet = three();
    fleet.hosts.iter_mut().for_each(|(host, _)| host.addresses.clear());
    let pool = FlowPeer { kind: PeerKind::Pool, name: "10.0.0.0/16".into(), labels: labels("") };
    fleet.peers = ["10.0.0.9", "10.0.7.9"].map(|address| (net(address), pool.clone())).into();
    fleet.claim("db-1", tcp("10.0.0.9", DB, 5432, 1));
    fleet.claim("db-1", tcp("10.0.7.9", DB, 5432, 1));
    fleet.claim(
        "db-1",
        with(tcp("10.9.0.1", DB, 81, 1), |flow| {
            (flow.key.direction, flow.key.translated) = (FlowDirection::Forward, "10.0.0.77:81".parse().ok());
        }),
    );
    assert_eq!(fleet.rules("db"), ["in TCP 10.0.0.9/32 > 5432"]);
    assert_eq!(fleet.rules("db-forwarded")[0], "in TCP 10.9.0.1/32 > 10.0.0.77/32 81");
}

#[test]
fn a_pod_is_admitted_by_labels_that_last_and_only_for_its_own_flows() {
    let mut fleet = three();
    let peers = [
        (PeerKind::Pod, "shop/api-1", "app=api pod-template-hash=5d9 version=2"),
        (PeerKind::Pod, "shop/job-1", "job-name=job-1 projectcalico.org/serviceaccount=reports"),
        (PeerKind::Pod, "other/heir", "app=heir"),
        (PeerKind::Pool, "10.1.0.0/16", ""),
        (PeerKind::Node, "node-1", "role=web"),
        (PeerKind::NetworkSet, "team/all", "role=web"),
        (PeerKind::Host, "web-1", "role=web"),
    ];
    for ((kind, name, text), last) in peers.into_iter().zip(1..) {
        let address = format!("10.1.0.{last}");
        fleet.peers.push((net(&address), FlowPeer { kind, name: name.into(), labels: labels(text) }));
        fleet.pod_ages.insert(name.into(), if name == "other/heir" { 30 } else { 90 });
        fleet.see(tcp(&address, DB, 5432, 1));
    }
    let pods = |test| {
        format!("in TCP projectcalico.org/name == 'shop' {test} && projectcalico.org/orchestrator == 'k8s' > 5432")
    };
    let rest = "in TCP 10.1.0.5/32,10.1.0.6/32,10.1.0.7/32 > 5432".to_owned();
    assert_eq!(fleet.rules("db"), [pods("app == 'api'"), pods("projectcalico.org/serviceaccount == 'reports'"), rest]);
    assert_has(&fleet.comments(), "TCP 5432 from 10.1.0.4, TCP 5432 from a pod before other/heir.");
}

#[test]
fn a_hosts_claims_open_no_other_role_and_stay_text() {
    let mut fleet = three();
    let unit = Some("x\n---\nkind: Secret\r\u{2028}a: b\u{85}\x1b[2J".to_owned());
    let claim = with(tcp(WEB, DB, 5432, 9), |flow| flow.owner = Some(Arc::new(FlowOwner { unit, user: None })));
    fleet.claim("web-1", with(claim, |flow| flow.key.direction = FlowDirection::Out));
    fleet.claim(
        "web-1",
        with(tcp(MONITOR, DB, 1, u64::MAX), |flow| (flow.tally.first, flow.tally.last) = (u64::MAX, 0)),
    );
    for ports in [FlowPorts::One(0), FlowPorts::Range(9, 2), FlowPorts::None] {
        fleet.claim("web-1", with(tcp(MONITOR, WEB, 0, 9), |flow| flow.key.ports = ports));
    }
    fleet.claim("web-1", tcp("2001:db8::1", WEB, 80, 9));
    assert_eq!(fleet.rules("web"), ["in TCP role == 'mon' > 1", "out TCP > role == 'db' 5432"]);
    assert!(fleet.rules("db").is_empty() && fleet.specs().len() == 3);
    assert!(fleet.yaml().chars().all(|c| c == '\n' || c == ' ' || c.is_ascii_graphic()));
}

#[test]
fn what_calico_or_memory_cannot_hold_is_refused() {
    let mut fleet = three();
    (1..=60).for_each(|port| fleet.see(tcp(WEB, DB, 2 * port, 9)));
    assert_eq!(fleet.rules("db").len(), 2);
    (1..1100).for_each(|it| fleet.see(tcp(&format!("10.3.{}.{}", it / 200, it % 200), MONITOR, it, 9)));
    assert_has(&fleet.comments(), "No policy for role=mon (mon-1): it would need over 1024 rules");

    let mut recommender = fleet.recommender();
    let to_every_port = |from: String| (1..=u16::MAX).map(move |port| tcp(&from, WEB, port, 9));
    let flows = (1..=4).flat_map(|last| to_every_port(format!("10.3.0.{last}"))).take(200_001).collect();
    let page = HostFlows { coverage: fleet.coverage(), flows, ..HostFlows::default() };
    recommender.take(SurveyEvent::Page { host: "web-1".into(), page, is_last: true });
    assert_has(&recommender.finish(&fleet.pod_ages).unwrap_err().to_string(), "select fewer hosts");
}

/// Prints the time and the peak of memory.
#[test]
#[ignore = "a measurement"]
fn ten_thousand_hosts_with_500_flows_each() {
    let hosts = Vec::from_iter((0..10_000).map(|host| (format!("host-{host}"), format!("role=r{}", host % 20))));
    let fleet = Fleet::of(&Vec::from_iter(hosts.iter().map(|(name, labels)| (&**name, &**labels))));
    let (began, template) = (std::time::Instant::now(), tcp(WEB, DB, 0, 2));
    let mut recommender = fleet.recommender();
    for (number, (host, _)) in fleet.hosts.iter().enumerate() {
        let flow = |step: usize| {
            with(template.clone(), |flow| {
                let public = std::net::IpAddr::from((0x1400_0000 + (number * 500 + step) as u32 * 97).to_be_bytes());
                let peer = fleet.hosts[(number * 31 + step * 7) % 10_000].0.addresses[0];
                flow.key.from = if step < 200 { public } else { peer }.into();
                (flow.key.to, flow.key.ports) =
                    (host.addresses[0].into(), FlowPorts::One(8000 + 2 * (step % 11) as u16));
            })
        };
        let page =
            HostFlows { coverage: fleet.coverage(), flows: (0..500).map(flow).collect(), ..HostFlows::default() };
        recommender.take(SurveyEvent::Page { host: host.name.clone(), page, is_last: true });
    }
    assert_eq!(recommender.finish(&fleet.pod_ages).unwrap().yaml.matches("\nkind: ").count(), 20);
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    println!("{:?}, {}", began.elapsed(), status.lines().find(|line| line.starts_with("VmHWM")).unwrap());
}
