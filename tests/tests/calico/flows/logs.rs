//! Real connections reach real fluent-bit through the log routes, whatever is down meanwhile.

use std::{
    collections::BTreeSet,
    fs,
    net::{TcpListener, TcpStream},
    path::Path,
    process::Command,
};

use rustix::process::Signal;
use serde_json::{Value, json};
use serval_tests::{
    agent::Agent,
    network::GATEWAY,
    process::{Process, eventually, run},
    receiver::logging_to,
    tools,
};

use crate::world::{Host, PORTS, Way, World};

/// The port of `receiver.conf`.
const RECEIVER: ([u8; 4], u16) = ([127, 0, 0, 1], 9880);
/// No probe of the world goes to these, so their counts are exact.
const OPEN: u16 = 7101;
const CLOSED: u16 = 7102;

fn fluent_bit(dir: &Path) -> Process {
    let mut command = tools::fluent_bit();
    command.args(["--config", concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/fluent-bit/receiver.conf")]);
    command.env("LISTEN", "127.0.0.1").env("CERTS", dir).env("OUTPUT_DIR", dir).env("BUFFER_DIR", dir.join("buffer"));
    let process = Process::spawn("fluent-bit", &mut command).unwrap();
    process.wait_for(|_| TcpStream::connect(std::net::SocketAddr::from(RECEIVER)).ok()).unwrap();
    process
}

/// Those under a tag that have this value in a field. One that came twice counts once.
fn received(dir: &Path, tag: &str, field: &str, value: Value) -> Vec<Value> {
    let text = fs::read_to_string(dir.join(format!("non_cluster_{tag}"))).unwrap_or_default();
    let records = BTreeSet::from_iter(text.lines()).into_iter().filter_map(|line| serde_json::from_str(line).ok());
    records.filter(|record: &Value| record[field] == value).collect()
}

#[track_caller]
fn wait_for_rounds(dir: &Path, rounds: u64) {
    let sum =
        |tag, field, value| received(dir, tag, field, value).iter().filter_map(|it| it["num_flows"].as_u64()).sum();
    eventually(&format!("the connections of {rounds} rounds have arrived"), || {
        let [open, closed]: [u64; 2] = [OPEN, CLOSED].map(|port| sum("flows", "dest_port", json!(port)));
        let hits = sum("policy_activity", "policy", json!(format!("default.allow-{OPEN}")));
        [open, closed, hits] == [5 * rounds, 2 * rounds, 5 * rounds]
    });
}

fn connect_one_round(host: &Host) {
    assert!((0..5).all(|_| host.machine.is_open(OPEN)) && (0..2).all(|_| !host.machine.is_open(CLOSED)));
}

fn command(name: &str, state: &Path) -> Command {
    let mut command = tools::serval("serval-agent");
    command.arg(name).env("SERVAL_STATE_DIR", state).env("SERVAL_RUNTIME_DIR", Agent::runtime_dir(state));
    command
}

#[needs::test(calico)]
fn every_connection_arrives_across_outages_and_a_new_denial_names_its_policy() {
    let mut world = World::start("3.32", |setup| logging_to(setup.with_default_scope(), RECEIVER.into()));
    let dir = &world.gateway.setup.dir.path().to_owned();
    world.gateway.setup.pki.issue("tls", &["127.0.0.1"]).unwrap();
    let mut receiver = fluent_bit(dir);
    let label = ["-n", "serval-system", "label", "serviceaccount", "serval-beacon", "serval/flow-logs=All-1"];
    world.site.cluster.kubectl(&label).unwrap();
    world.allow(OPEN);
    world.allow(PORTS[0]);
    world.run_typha("3.32");

    // It has the shared identity.
    let mut host = world.host("3.32", Way::Tunnel);
    let [kubeconfig, state] = world.files_of(&host.machine);
    let machine = host.machine.clone();
    world.gateway.wait_for_metric("hosts_not_counting", 1);
    let _netfilter = machine.inside(|| Process::spawn("netfilter", &mut command("netfilter", &state)).unwrap());
    let _listeners = machine.inside(|| [OPEN, CLOSED].map(|port| TcpListener::bind((machine.address, port)).unwrap()));
    host.wait_for_open(&PORTS[..1]);
    eventually("a first record arrives", || {
        machine.is_open(PORTS[0]) && !received(dir, "flows", "dest_port", json!(PORTS[0])).is_empty()
    });
    connect_one_round(&host);
    wait_for_rounds(dir, 1);
    world.gateway.wait_for_metric("hosts_not_counting", 0);

    receiver.signal(Signal::TERM).unwrap();
    receiver.wait().unwrap();
    connect_one_round(&host);
    eventually("the agent says that it cannot deliver", || {
        let output = command("status", &state).output().unwrap().stdout;
        String::from_utf8_lossy(&output).contains("0 records were lost; the last batch failed")
    });
    host.agent = None;
    world.gateway.process.signal(Signal::KILL).unwrap();
    world.gateway.process.wait().unwrap();
    connect_one_round(&host);
    let mut agent = Agent::command(&kubeconfig, &state);
    agent.args(["--listen", "127.0.0.1:5473", "--hostname", "metal-0"]);
    host.agent = Some(machine.inside(|| Agent::start(&mut agent, &state)));
    connect_one_round(&host);
    // This makes a reading, which an agent with no gateway must log as well.
    run(&mut command("flows", &state)).unwrap();
    world.gateway.start_again();
    let _receiver = fluent_bit(dir);
    wait_for_rounds(dir, 4);

    let first = |port: u16| received(dir, "flows", "dest_port", json!(port)).remove(0);
    let (open, closed) = (first(OPEN), first(CLOSED));
    println!("{open}\n{closed}");
    let expected = json!({"host": "metal-0", "proto": "tcp", "reporter": "dst", "source_ip": GATEWAY, "source_type": "net",
        "dest_ip": machine.address, "dest_name": "metal-0", "dest_type": "hep", "dest_labels": {"labels": ["metal=x"]}});
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!([&open[field], &closed[field]], [value; 2], "{field}");
    }
    let verdict = |record: &Value| json!([record["action"], record["policies"]["enforced_policies"]]);
    assert_eq!(verdict(&open), json!(["allow", ["0|default|default.allow-7101|allow|0"]]));
    assert_eq!(verdict(&closed), json!(["deny", ["0|default|default.allow-7101|deny|-1"]]));

    world.disallow(OPEN);
    eventually("the gateway names the policy that now has the last word", || {
        host.supervise();
        !machine.is_open(OPEN) && world.gateway.metric(r#"hosts_newly_denying{policy="default.allow-7001""#) == 1
    });
}
