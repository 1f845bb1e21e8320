//! The dashboard and the alerts, against real Prometheus.

use std::{
    collections::BTreeSet,
    fs,
    path::PathBuf,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use serval_protocol::message::ClientHello;
use serval_tests::{
    host::{Host, felix},
    http as https,
    installed::{
        http,
        stage::{Stage, assert_has},
        world::{items, loopback, repository, text},
    },
    process::{PATIENCE, Process, run},
    tools,
};
use serval_tls::Bundle;

const HOSTS: usize = 20;

fn shipped(name: &str) -> (PathBuf, String) {
    let path = repository().join("manifests/monitoring").join(name);
    (path.clone(), fs::read_to_string(path).unwrap())
}

#[needs::test("promtool")]
fn promtool_tests_each_alert() {
    let promtool = tools::program("promtool");
    let (path, tests) = shipped("alerts-test.yaml");
    for name in shipped("alerts.yaml").1.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert_has(&tests, &format!("alertname=\"{name}\", alertstate=\"firing\""));
    }
    assert_has(&run(Command::new(promtool).args(["test", "rules"]).arg(path)).unwrap(), "SUCCESS");
}

/// Every query of the dashboard, and every series that an alert names.
fn queries() -> BTreeSet<String> {
    let dashboard: Value = serde_json::from_str(&shipped("dashboard.json").1).unwrap();
    let targets = items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"]));
    let panels =
        targets.map(|target| text(&target["expr"]).replace("$instance", ".*").replace("$__rate_interval", "1m"));
    let alerts = shipped("alerts.yaml").1;
    let series = alerts.split(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|word| word.starts_with("serval_"));
    panels.chain(series.map(str::to_owned)).collect()
}

#[needs::test(install, "prometheus")]
fn every_query_has_data_from_a_gateway_under_load() {
    let prometheus = tools::program("prometheus");
    let (stage, gateway) = Stage::with_gateway();
    let link = gateway.typha().serve(&[("/a", "0")]);
    let (host, agent_health, address) = (stage.joined(&["db-1", "--interface=*"]), loopback(), loopback());
    let _agent = host.agent(&["--health-listen", &agent_health.to_string()]);
    let token = host.read("etc/kubeconfig.token");
    let ca = Bundle::from_pem(text(&stage.world.child("configmaps", "serval-ca-bundle")["data"]["ca.crt"])).unwrap();
    let dial = || https::connect(gateway.https, ca.clone(), None);
    let connect = || Host::through_tunnel(dial(), &token, ClientHello { hostname: "db-1".into(), ..felix() });
    let mut hosts: Vec<_> = (0..HOSTS).map(|_| connect()).collect();

    // Some series come only from a replica that sends the whole stream.
    let whole = stage.replica(loopback()).set("SCOPE", "cluster").start();
    let _link = whole.typha().serve(&[("/a", "0")]);
    Host::through_tunnel(https::connect(whole.https, ca.clone(), None), &token, felix()).converge(&[("/a", "0")]);

    let targets = json!([{"targets": [gateway.health, whole.health, agent_health, stage.controller.health]}]);
    let config = json!({
        "global": {"scrape_interval": "1s"},
        "rule_files": [shipped("alerts.yaml").0],
        "scrape_configs": [{"job_name": "serval", "static_configs": targets}],
    });
    let mut command = Command::new(prometheus);
    command
        .current_dir(&gateway.setup.dir)
        .arg("--config.file")
        .arg(gateway.setup.file("prometheus.json", &config.to_string()));
    let _prometheus = Process::spawn(
        "prometheus",
        command.args(["--storage.tsdb.path=tsdb", &format!("--web.listen-address={address}")]),
    )
    .unwrap();
    let has_data = |query: &String| {
        let form: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let answer = http::get(address, &format!("/api/v1/query?query={form}")).unwrap_or_default().1;
        let answer: Value = serde_json::from_str(&answer).unwrap_or_default();
        items(&answer["data"]["result"])
            .iter()
            .any(|sample| text(&sample["value"][1]).parse().is_ok_and(f64::is_finite))
    };

    let (mut empty, deadline) = (queries(), Instant::now() + PATIENCE);
    assert!(empty.len() > 30);
    for round in 1.. {
        let value = round.to_string();
        link.send(&[("/a", &value)]);
        hosts[round % HOSTS] = connect();
        hosts.iter_mut().for_each(|host| host.converge(&[("/a", &value)]));
        https::exchange(&mut dial(), https::head("GET /version", &token, "").as_bytes()).expect(200, "gitVersion");
        empty.retain(|query| !has_data(query));
        if empty.is_empty() {
            break;
        }
        assert!(Instant::now() < deadline, "these return nothing: {empty:#?}");
        thread::sleep(Duration::from_millis(250));
    }
    assert!(!has_data(&"serval_no_such_series".to_owned()));
}
