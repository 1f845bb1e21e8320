//! A benchmark of a deny on a host with 100,000 connections. `MEASURED_AGENT` names the agent to measure, such as a release build.

use std::{
    collections::BTreeSet,
    env, fs,
    net::TcpListener,
    ops::Range,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use rustix::net::{self, AddressFamily, SocketType};
use serde_json::json;
use serval_loadtest::usage::Usage;
use serval_tests::{
    network::sh,
    process::{PATIENCE, Process},
};

use super::{allow, at, metric};
use crate::{
    closed::lab::{FOUR, Lab},
    site,
};

const KEPT: Range<u16> = 9000..9025;
const DENIED: Range<u16> = 9025..9050;
/// So many fit into a listener's queue, and a quarter of them into one process.
const PER_PORT: usize = 2000;
const HALF: usize = 50_000;

/// Opens connections, which last as long as the process that inherits them.
fn hold(port: u16) -> Process {
    let open = |_| {
        let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        net::connect(&socket, &at(FOUR, port)).map(|()| socket).unwrap()
    };
    let _sockets = Vec::from_iter((0..PER_PORT / 4).map(open));
    Process::spawn("sleep", Command::new("sleep").arg("infinity")).unwrap()
}

fn measure(what: &str, is_published: bool) {
    let mut lab = Lab::new("3.32", "nft");
    let ports = |range: Range<u16>| format!("{}:{}", range.start, range.end - 1);
    let container = is_published.then(|| lab.metal.machine.publish("nft", 8080, 80));
    if is_published {
        let all = ports(KEPT.start..DENIED.end);
        lab.sh(&format!("iptables -t nat -A DOCKER -p tcp --dport {all} -j DNAT --to-destination 172.17.0.2"));
    }
    let listen =
        |port| TcpListener::bind(("0.0.0.0", port)).inspect(|it| net::listen(it, PER_PORT as i32 + 1).unwrap());
    let server = container.as_ref().unwrap_or(&lab.metal.machine);
    let _listeners = server.inside(|| Vec::from_iter(KEPT.chain(DENIED).map(|port| listen(port).unwrap())));
    let allowing = |allowed| json!({"types": ["Ingress"], "ingress": [allow("TCP", json!([ports(allowed)]))], "applyOnForward": true});
    site::policy(&lab.stage, allowing(KEPT.start..DENIED.end));
    if let Some(agent) = env::var_os("MEASURED_AGENT") {
        lab.metal.mounts = format!("mount --bind {agent:?} {:?}\n", lab.metal.host.command(&[]).get_program());
    }
    lab.join(&["--deny"]);
    lab.until_listed("InSync", "closed");
    lab.stage.ctl(&["wait"]);

    let _holders = Vec::from_iter(KEPT.chain(DENIED).flat_map(|port| [port; 4].map(hold)));
    let entries = |lab: &Lab, range: Range<u16>| {
        let listed = lab.metal.sh("conntrack -L -p tcp -o id 2>/dev/null");
        let field =
            |line: &str, name| line.split(' ').find_map(|it| it.strip_prefix(name)?.parse::<u32>().ok()).unwrap();
        let within = listed.lines().filter(|line| range.contains(&(field(line, "dport=") as u16)));
        BTreeSet::from_iter(within.map(|line| (field(line, "dport="), field(line, "sport="), field(line, "id="))))
    };
    let clients = |range: Range<u16>| {
        sh(&format!("ss -tnH state established dport ge {} and dport lt {}", range.start, range.end)).lines().count()
    };
    let kept = entries(&lab, KEPT);
    assert_eq!([kept.len(), entries(&lab, DENIED).len()], [HALF; 2]);

    let usages = [&lab.agent, &lab.metal.netfilter].map(|process| Usage::of(process.as_ref().unwrap().id()));
    let before = usages.each_ref().map(|usage| usage.cpu().unwrap());
    let started = Instant::now();
    site::patch(&lab.stage, "globalnetworkpolicies", "default.db", allowing(KEPT));
    let [first, last] = lab.metal.machine.inside(|| {
        let tracked = || {
            fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").unwrap().trim().parse::<usize>().unwrap()
        };
        // The host has a few connections of its own.
        [2 * HALF - 100, HALF + 100].map(|left| {
            while tracked() > left {
                assert!(started.elapsed() < PATIENCE);
                thread::sleep(Duration::from_millis(5));
            }
            started.elapsed()
        })
    });
    lab.stage.ctl(&["wait"]);
    println!(
        "{what}: of {} connections, the first ended {first:.2?} after the write, and the last of {HALF} after {last:.2?}",
        2 * HALF
    );
    for ((name, usage), before) in ["the agent", "the unit"].iter().zip(&usages).zip(before) {
        println!(
            "  {name}: {:.2?} of a core, at most {:.1} MiB",
            usage.cpu().unwrap() - before,
            usage.peak_rss_mib().unwrap()
        );
    }
    assert!(entries(&lab, KEPT) == kept && entries(&lab, DENIED).is_empty());
    assert_eq!([clients(KEPT), clients(DENIED)], [HALF, if is_published { HALF } else { 0 }]);
    assert_eq!(metric(&lab, "connections_ended_total"), HALF as u64);
    assert!(!lab.agent.as_ref().unwrap().log().contains("taken up again"));
}

#[needs::test(calico, "ss")]
#[ignore = "a benchmark"]
fn to_the_host() {
    measure("to the host", false);
}

#[needs::test(calico, "ss")]
#[ignore = "a benchmark"]
fn to_a_container() {
    measure("to a container", true);
}
