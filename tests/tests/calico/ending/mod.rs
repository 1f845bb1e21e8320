//! Open connections end when policy comes to deny them, behind real Felix.

mod speed;

use std::{
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    net::{self, AddressFamily, SocketFlags, SocketType},
    process::Signal,
};
use serde_json::{Value, json};
use serval_loadtest::gateway::get;
use serval_tests::{
    installed::{
        calico::{V1, object},
        stage::assert_has,
    },
    network::sh,
    process::{Process, wait_for},
    talk::{TcpTalk, UdpTalk},
};

use crate::{
    closed::lab::{FOUR, Lab, SIX},
    metal::HEALTH,
    site,
};

const KEPT: u16 = 7100;
const BY_RULE: u16 = 7101;
const BY_PEER: u16 = 7102;
const OUTBOUND: u16 = 7103;

fn allow(protocol: &str, ports: Value) -> Value {
    json!({"action": "Allow", "protocol": protocol, "destination": {"ports": ports}})
}

/// Whatever the host sends is allowed, so a server's packet could pass for the first of a connection.
fn set_policy(lab: &Lab, is_wide: bool) {
    let mut from_web = allow("TCP", json!([BY_PEER]));
    from_web["source"] = json!({"selector": "role == 'web'"});
    let mut ingress = vec![allow("TCP", json!([KEPT])), allow("UDP", json!([KEPT])), from_web];
    let mut egress = vec![json!({"action": "Allow"})];
    match is_wide {
        true => ingress.extend(["TCP", "UDP"].map(|protocol| allow(protocol, json!([BY_RULE])))),
        false => egress.insert(0, json!({"action": "Deny", "protocol": "TCP", "destination": {"ports": [OUTBOUND]}})),
    }
    site::policy(
        &lab.stage,
        json!({"types": ["Ingress", "Egress"], "ingress": ingress, "egress": egress, "applyOnForward": true}),
    );
}

fn set_peer(lab: &Lab, kind: &str, name: &str, role: &str, spec: Value) {
    lab.stage.world.apply(vec![object(
        V1,
        kind,
        None,
        name,
        json!({"metadata": {"labels": {"role": role}}, "spec": spec}),
    )]);
}

fn peer_host(lab: &Lab, last: u8, role: &str) {
    let name = format!("web-{last}");
    set_peer(lab, "HostEndpoint", &name, role, json!({"node": name, "expectedIPs": [format!("192.0.2.{last}")]}));
}

/// A joined host that enforces [`set_policy`].
fn joined(mut lab: Lab) -> Lab {
    lab.join(&["--deny"]);
    set_policy(&lab, true);
    lab.until_listed("InSync", "closed");
    lab.stage.ctl(&["wait"]);
    lab
}

fn at(address: &str, port: u16) -> SocketAddr {
    SocketAddr::new(address.parse().unwrap(), port)
}

fn metric(lab: &Lab, name: &str) -> u64 {
    let page = lab.metal.machine.inside(|| get(HEALTH.parse().unwrap(), "/metrics").unwrap()).1;
    let value = page.lines().find_map(|line| line.strip_prefix("serval_agent_")?.strip_prefix(name)?.strip_prefix(' '));
    value.unwrap().parse().unwrap()
}

/// From the stranger's address with this last number.
fn inbound(lab: &Lab, from: u8, port: u16) -> TcpTalk {
    let listener = lab.metal.machine.inside(|| TcpListener::bind((FOUR, port)).unwrap());
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    net::bind(&socket, &SocketAddr::from(([192, 0, 2, from], 0))).unwrap();
    net::connect(&socket, &at(FOUR, port)).unwrap();
    TcpTalk::new(socket, &listener)
}

fn datagrams(lab: &Lab, address: &str, port: u16) -> UdpTalk {
    let server = lab.metal.machine.inside(|| UdpSocket::bind((address, port)).unwrap());
    UdpTalk::new(
        UdpSocket::bind(if address == SIX { "[::]:0" } else { "0.0.0.0:0" }).unwrap(),
        at(address, port),
        server,
    )
}

fn each_kind_of_change_ends_what_it_denies(version: &'static str, backend: &'static str) {
    let mut lab = Lab::new(version, backend);
    sh("for last in 101 102 103 104; do ip address add 192.0.2.$last/24 dev bridge0; done");
    [101, 102, 104].into_iter().for_each(|last| peer_host(&lab, last, "web"));
    set_peer(&lab, "GlobalNetworkSet", "office", "web", json!({"nets": ["192.0.2.103/32", "203.0.113.0/24"]}));
    let container = lab.metal.machine.publish(backend, 8080, BY_RULE);
    let inner = container.inside(|| TcpListener::bind(("0.0.0.0", BY_RULE)).unwrap());
    lab = joined(lab);

    let remote = TcpListener::bind(("::", OUTBOUND)).unwrap();
    let outbound = |to| TcpTalk::new(lab.metal.machine.inside(|| TcpStream::connect((to, OUTBOUND)).unwrap()), &remote);
    let published = TcpTalk::new(TcpStream::connect((FOUR, 8080)).unwrap(), &inner);
    let by_rule = [inbound(&lab, 1, BY_RULE), outbound("192.0.2.1"), outbound("2001:db8::1"), published];
    let pushed = [FOUR, SIX].map(|address| datagrams(&lab, address, BY_RULE));
    let [relabelled, removed, unlisted, selected] = [101, 102, 103, 104].map(|last| inbound(&lab, last, BY_PEER));
    let (kept, kept_datagrams) = ([inbound(&lab, 101, KEPT), selected], datagrams(&lab, FOUR, KEPT));
    let wait = || {
        lab.stage.ctl(&["wait"]);
        assert!(kept.iter().all(TcpTalk::goes_on) && kept_datagrams.goes_on());
    };

    // Neither can deny anything.
    let sweeps = metric(&lab, "sweeps_total");
    peer_host(&lab, 105, "web");
    peer_host(&lab, 106, "other");
    wait();
    assert_eq!(metric(&lab, "sweeps_total"), sweeps);

    peer_host(&lab, 101, "other");
    wait();
    assert!(relabelled.has_ended() && removed.goes_on());
    lab.stage.world.delete(&format!("/apis/{V1}/hostendpoints/web-102"));
    wait();
    assert!(removed.has_ended() && unlisted.goes_on());
    set_peer(&lab, "GlobalNetworkSet", "office", "web", json!({"nets": ["203.0.113.0/24"]}));
    wait();
    assert!(unlisted.has_ended() && by_rule.iter().all(TcpTalk::goes_on));

    // One connection is opened after the change, and before Felix writes it.
    let felix = lab.metal.felix.as_ref().unwrap();
    felix.signal(Signal::STOP).unwrap();
    set_policy(&lab, false);
    lab.agent.as_ref().unwrap().wait_for_output("go on for now: Felix has not written the latest policy").unwrap();
    let late = inbound(&lab, 1, BY_RULE);
    assert!(by_rule.iter().all(TcpTalk::goes_on));
    felix.signal(Signal::CONT).unwrap();
    wait();
    assert_eq!(by_rule.each_ref().map(TcpTalk::has_ended), [true; 4]);
    assert!(late.has_ended() && pushed.iter().all(UdpTalk::has_ended));
    assert_eq!(metric(&lab, "connections_ended_total"), 10);
    assert_has(&lab.agent.as_ref().unwrap().log(), "egress rule 1");
    assert_has(&lab.metal.report(&["status"]).0, "Ends       denied connections; 10 so far\n");

    set_policy(&lab, true);
    wait();
    assert!(pushed.iter().all(UdpTalk::goes_on) && inbound(&lab, 1, BY_RULE).goes_on());
}

#[needs::test(calico)]
fn each_kind_of_change_ends_what_it_denies_in_legacy_iptables() {
    each_kind_of_change_ends_what_it_denies("3.30", "legacy");
}

#[needs::test(calico)]
fn each_kind_of_change_ends_what_it_denies_in_iptables_nft() {
    each_kind_of_change_ends_what_it_denies("3.32", "nft");
}

#[needs::test(calico)]
fn a_setting_keeps_them_and_no_outage_or_brief_gap_decides() {
    let mut lab = joined(Lab::new("3.33", "nft"));
    let tell = |lab: &Lab, value: &str| {
        let labels = json!({"metadata": {"labels": {"serval/denied-connections": value}}});
        lab.stage.world.send("PATCH", "/api/v1/namespaces/serval-system/serviceaccounts/serval-beacon", labels);
        lab.stage.ctl(&["wait"]);
    };
    let change = |lab: &Lab, is_wide| {
        set_policy(lab, is_wide);
        lab.stage.ctl(&["wait"]);
    };

    // A policy is deleted and made anew. A try in which this machine is too slow for that shows nothing.
    let policies = format!("/apis/{V1}/globalnetworkpolicies");
    let spec = lab.stage.world.get(&format!("{policies}/default.db"))["spec"].take();
    let talk = wait_for("a policy is replaced within 700 ms", || {
        let (talk, started) = (inbound(&lab, 1, BY_RULE), Instant::now());
        lab.stage.world.delete(&format!("{policies}/default.db"));
        thread::sleep(Duration::from_millis(400));
        lab.stage.world.send(
            "POST",
            &policies,
            object(V1, "GlobalNetworkPolicy", None, "default.db", json!({"spec": spec})),
        );
        let was_brief = started.elapsed() < Duration::from_millis(700);
        lab.stage.ctl(&["wait"]);
        was_brief.then_some(talk)
    });
    assert!(talk.goes_on());

    // The agent is down for one change, and the unit for the next.
    lab.agent.take().unwrap().signal(Signal::TERM).unwrap();
    set_policy(&lab, false);
    lab.restart_agent();
    lab.until_listed("InSync", "closed");
    lab.stage.ctl(&["wait"]);
    assert!(talk.has_ended());
    change(&lab, true);
    let talk = inbound(&lab, 1, BY_RULE);
    lab.metal.netfilter = None;
    set_policy(&lab, false);
    lab.agent.as_ref().unwrap().wait_for_output("go on for now: serval-netfilter is down").unwrap();
    assert_eq!(metric(&lab, "sweep_held_up"), 1);
    lab.metal.supervise();
    lab.stage.ctl(&["wait"]);
    assert!(talk.has_ended());

    change(&lab, true);
    let talk = inbound(&lab, 1, BY_RULE);
    tell(&lab, "Keep");
    change(&lab, false);
    assert!(talk.goes_on());
    // A quarantine ends its own connections all the same, and no other.
    sh("ip address add 192.0.2.101/24 dev bridge0");
    let stolen = inbound(&lab, 101, KEPT);
    let list = json!({"metadata": {"labels": {"v1.quarantine.serval/0123456789abcdef.192.0.2.101_32": "given"}}});
    lab.stage.world.apply(vec![object("v1", "ServiceAccount", Some("serval-system"), "serval-quarantine", list)]);
    lab.stage.ctl(&["wait"]);
    assert!(stolen.has_ended() && talk.goes_on());

    // The host's own setting wins.
    let restart_with = |lab: &mut Lab, flags: &[&str]| {
        lab.agent = None;
        let mut command = lab.metal.host.command(&[&["run"], flags].concat());
        lab.agent = Some(lab.metal.machine.inside(|| Process::spawn("serval-agent", &mut command).unwrap()));
        lab.metal.until("the host is ready", |metal| metal.report(&["status"]).1);
        lab.stage.ctl(&["wait"]);
    };
    restart_with(&mut lab, &["--denied-connections=keep"]);
    tell(&lab, "End");
    assert!(talk.goes_on());
    restart_with(&mut lab, &[]);
    assert!(talk.has_ended());
}
