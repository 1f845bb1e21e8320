//! The agent's history of flows, from real packets to its answers, across restarts and until `leave`.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    os::unix::fs::MetadataExt,
    process::Command,
    time::Duration,
};

use rustix::process::Signal;
use serde_json::{Value, json};
use serval_tests::{
    agent::Agent,
    flow_hosts::{reader, request, survey},
    gateway::{ADMIN, Setup, TOKEN},
    network::{GATEWAY, Machine, sh},
    process::{eventually, run},
    tools,
};

use crate::{Kernel, service::Service};

const PORT: u16 = 5432;
const POLICY: &str = r#"{"selector": "all()", "types": ["ingress"], "inbound_rules": [
    {"action": "allow", "protocol": "tcp", "dst_ports": [5432], "src_selector": "role == 'web'"},
    {"action": "allow", "protocol": "tcp", "dst_ports": [9]}]}"#;
const STORE: [(&str, &str); 5] = [
    ("/calico/v1/Ready", "true"),
    ("/calico/v1/host/db-1/endpoint/db-1", r#"{"name": "*", "expected_ipv4_addrs": ["192.0.2.1"]}"#),
    ("/calico/v1/host/web-1/endpoint/web-1", r#"{"expected_ipv4_addrs": ["192.0.2.11"], "labels": {"role": "web"}}"#),
    ("/calico/v1/policy/GlobalNetworkPolicy//db", POLICY),
    (
        "/calico/v1/policy/StagedGlobalNetworkPolicy//shut",
        r#"{"selector": "all()", "order": 1, "types": ["ingress"], "inbound_rules": [{"action": "deny"}]}"#,
    ),
];

/// The values at these pointers, for each item of a list.
fn columns(list: &Value, pointers: &[&str]) -> Value {
    let row = |item: &Value| Value::from_iter(pointers.iter().map(|at| item.pointer(at).cloned().unwrap_or_default()));
    list.as_array().unwrap().iter().map(row).collect()
}

#[needs::test(root, sandbox, "setpriv", "nft", "ipset", "iptables-legacy", "iptables-nft")]
fn the_agent_keeps_judges_and_stores_real_connections_until_the_host_leaves() {
    let _kernel = Kernel::new();
    let (service, web) = (Service::new(), Machine::bare(1, &[]));
    let gateway = Setup::new().with_admin().start();
    let _link = gateway.typha().serve(&STORE);
    let _listener = TcpListener::bind((GATEWAY, PORT)).unwrap();
    let connect =
        || web.inside(|| TcpStream::connect_timeout(&(GATEWAY, PORT).into(), Duration::from_millis(100)).is_ok());

    let (state, file) = (service.path("state"), service.path("state/flows"));
    let kubeconfig = gateway.kubeconfig("host", TOKEN);
    let on_host = |command: &mut Command| {
        command.env("SERVAL_STATE_DIR", &state).env("SERVAL_RUNTIME_DIR", service.path("run"));
        command.env("SERVAL_HOSTNAME", "db-1").env("SERVAL_KUBECONFIG", &kubeconfig);
    };
    let ask = |arguments: &str| {
        let mut command = tools::serval("serval-agent");
        on_host(command.args(arguments.split(' ')));
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    let flows = |flags: &str| serde_json::from_str::<Value>(&ask(&format!("flows --json {flags}"))).unwrap();
    let start = || {
        let mut command = Agent::command(&kubeconfig, &state);
        on_host(&mut command);
        let agent = Agent::start(&mut command, &state);
        eventually("the agent is in sync, and has its first reading", || {
            let status = ask("status");
            status.contains("State      in sync") && !status.contains("is starting")
        });
        agent
    };
    let stop = |mut agent: Agent| {
        agent.process.signal(Signal::TERM).unwrap();
        assert!(agent.process.wait().unwrap().success());
    };

    let mut unit = service.start();
    let agent = start();
    assert!(connect() && connect());
    // Only a reading between them shows that another firewall's denial came after the successes.
    flows("--port 5432");
    sh("nft add table inet own; nft add chain inet own input '{ type filter hook input priority 0; }'");
    sh(&format!("nft add rule inet own input tcp dport {PORT} drop"));
    assert!(!connect());
    let listed = flows("--peer web-1 --port 5432");
    let shown = ["/fromName", "/allowed", "/count"];
    assert_eq!(columns(&listed["flows"], &shown), json!([["web-1", false, 1], ["web-1", true, 2]]), "{listed}");
    assert_eq!(listed["flows"][1]["decision"]["policy"], "db");
    assert!(ask("status").contains("flows that used to succeed are denied: 1 by ("));

    // The last reading is made as the agent stops.
    sh("nft delete table inet own");
    assert!(connect());
    stop(agent);
    assert_eq!(fs::metadata(&file).unwrap().mode() & 0o777, 0o600);
    let staged = flows("--staged --outcome allowed --port 5432");
    let shown = ["/count", "/decision/policy", "/staged/policy"];
    assert_eq!(columns(&staged["flows"], &shown), json!([[3, "db", "shut (staged)"]]), "{staged}");
    assert!(staged["hosts"][0]["problem"].as_str().unwrap().contains("no agent runs"));
    assert_eq!(columns(&flows("--listening --port 5432")["listening"], &["/address"]), json!([["192.0.2.1"]]));
    assert_eq!(columns(&flows("--unused-rules")["unusedRules"], &["/policy", "/rule"]), json!([["db", 2]]));

    // What comes while no agent runs waits in the unit.
    assert!(connect());
    let agent = start();
    let answer = survey(&reader(&gateway, ADMIN), &request(&["db-1"])).unwrap().remove("db-1").unwrap().unwrap();
    let is_served = |flow: &&serval_flows::Flow| flow.key.allowed && flow.key.ports.range() == Some((PORT, PORT));
    assert_eq!(Vec::from_iter(answer.flows.iter().filter(is_served).map(|flow| flow.tally.count)), [4]);
    assert_eq!(answer.coverage.map(|it| (it.gaps, it.problem)), Some((Vec::new(), None)));
    stop(agent);

    fs::write(&file, "damaged").unwrap();
    unit.signal(Signal::TERM).unwrap();
    unit.wait().unwrap();
    let agent = start();
    let problem = flows("--all")["hosts"][0]["problem"].to_string();
    assert!(problem.contains("serval-netfilter is down") && problem.contains("it is damaged"), "{problem}");
    stop(agent);

    fs::write(&file, "").unwrap();
    let mut leave = service.command(",+net_admin,+net_raw", "leave");
    on_host(&mut leave);
    run(&mut leave).unwrap();
    assert!(!file.exists() && !service.path("state/flows.unread").exists());
}
