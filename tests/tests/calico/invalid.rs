//! Objects that Typha discards, judged by a real firewall.

use serde_json::{Value, json};
use serval_enrollment::discarded_label;
use serval_tests::{
    installed::{
        calico::{V1, object},
        http,
        stage::{Stage, assert_has},
    },
    network::GATEWAY,
    process::eventually,
};

use crate::{
    metal::{Metal, Watch},
    on_each_calico,
    site::{self, PORTS},
};

const BEACON: &str = "/api/v1/namespaces/serval-system/serviceaccounts/serval-beacon";
const GLOBAL: &str = "GlobalNetworkPolicy";
const TYPO: &str = "role = 'db'";

fn rules(action: &str, port: u16) -> Value {
    json!([{"action": action, "protocol": "TCP", "destination": {"ports": [port]}}])
}

fn write(stage: &Stage, name: &str, order: u32, selector: &str, ingress: Value) {
    let spec =
        json!({"tier": "default", "order": order, "selector": selector, "types": ["Ingress"], "ingress": ingress});
    site::create(stage, GLOBAL, name, spec);
}

/// Whether the command succeeded, and all that it printed.
fn ctl(stage: &Stage, args: &[&str]) -> (bool, String) {
    let output = stage.servalctl(args).output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

/// Waits until the metric, the beacon and `status` name these objects, and no other.
#[track_caller]
fn await_named(stage: &Stage, objects: &[(&str, &str)]) {
    let metric = |labels: &str| http::metric(stage.controller.health, "serval_controller_discarded_objects", labels);
    eventually(&format!("the metric names exactly {objects:?}"), || {
        let is_named = |(kind, name): &(&str, &str)| metric(&format!("{{kind=\"{kind}\",name=\"{name}\"}}")) == 1.0;
        objects.iter().all(is_named) && metric("") == objects.len() as f64
    });
    stage.world.until(BEACON, "the beacon has their labels", |account| {
        let labels = &account["metadata"]["labels"];
        labels.to_string().matches("serval/discarded-").count() == objects.len()
            && objects.iter().all(|(kind, name)| labels[discarded_label(kind, name)] == "true")
    });
    let (is_healthy, status) = ctl(stage, &["status"]);
    assert!(objects.is_empty() || !is_healthy, "{status}");
    assert_eq!(status.matches("Typha discards").count(), objects.len(), "{status}");
    for (kind, name) in objects {
        assert_has(&status, &format!("{kind} {name} is invalid"));
    }
}

/// A busy machine may use a short wait up before the command has seen the reason.
#[track_caller]
fn wait_fails_for(stage: &Stage, object: &str) {
    let names_it = |limit| {
        let (has_succeeded, printed) = ctl(stage, &["wait", limit]);
        assert!(!has_succeeded, "{printed}");
        printed.contains(object)
    };
    assert!(["--timeout=3s", "--timeout=20s"].into_iter().any(names_it), "wait never named {object}");
}

on_each_calico!(an_invalid_edit_opens_no_host_and_is_named_until_it_is_mended);

fn an_invalid_edit_opens_no_host_and_is_named_until_it_is_mended(version: &'static str) {
    let (stage, _typha, _gateway) = site::running(version);
    stage.world.run_pods("serval", GATEWAY);
    write(&stage, "default.db", 1, "role == 'db'", rules("Deny", PORTS[0]));
    write(&stage, "default.rest", 9, "all()", json!([{"action": "Allow"}]));
    let mut metal = Metal::join(version, &stage.enroll(&["db-1", "--interface=eth0", "--label=role=db"]));
    let _agent = metal.agent();
    metal.wait_for_open(&PORTS[1..]);
    let shut = Watch::start(&metal.machine, PORTS[0]);

    let (path, edit) = (format!("/apis/{V1}/globalnetworkpolicies/default.db"), json!({"spec": {"selector": TYPO}}));
    let (code, answer) = stage.world.try_send("PATCH", &path, &edit);
    assert_eq!(code, 422);
    assert_has(answer["message"].as_str().unwrap(), "spec.selector: \"role = 'db'\" is not a valid selector");

    stage.world.suspend_admission();
    stage.world.send("PATCH", &path, edit);
    await_named(&stage, &[(GLOBAL, "default.db")]);
    write(&stage, "default.other", 2, "role == 'db'", rules("Deny", PORTS[1]));
    metal.wait_for_open(&PORTS[2..]);
    wait_fails_for(&stage, "GlobalNetworkPolicy default.db");

    site::patch(&stage, "hostendpoints", "db-1", json!({"interfaceName": "eth*"}));
    await_named(&stage, &[(GLOBAL, "default.db"), ("HostEndpoint", "db-1")]);
    wait_fails_for(&stage, "HostEndpoint db-1");

    // Hosts are sent nothing for an edit that is taken back.
    site::patch(&stage, "hostendpoints", "db-1", json!({"interfaceName": "eth0"}));
    write(&stage, "default.db", 1, "role == 'db'", rules("Deny", PORTS[0]));
    assert_has(&stage.ctl(&["wait"]), "1 of 1 connected hosts have everything");
    await_named(&stage, &[]);
    shut.was_never_open();

    write(&stage, "default.db", 1, TYPO, rules("Deny", PORTS[0]));
    await_named(&stage, &[(GLOBAL, "default.db")]);
    stage.world.delete(&path);
    await_named(&stage, &[]);
    metal.wait_for_open(&[PORTS[0], PORTS[2]]);
}

on_each_calico!(what_was_invalid_before_typha_started_is_named_across_restarts);

fn what_was_invalid_before_typha_started_is_named_across_restarts(version: &'static str) {
    let mut stage = site::cluster(version);
    stage.world.suspend_admission();
    let tenants = |kind: &str, name: &str, spec: Value| object(V1, kind, Some("default"), name, json!({"spec": spec}));
    let hidden =
        |metadata: &str| json!({"metadata": {"annotations": {"projectcalico.org/metadata": metadata}}, "spec": {}});
    stage.world.apply(vec![
        tenants("NetworkPolicy", "default.valid", json!({"selector": "all()"})),
        tenants("NetworkSet", "valid", json!({"nets": ["192.0.2.0/24"]})),
        tenants("StagedNetworkPolicy", "default.valid", json!({"stagedAction": "Set"})),
        tenants("StagedNetworkPolicy", "default.deletion", json!({"stagedAction": "Delete"})),
        tenants("StagedKubernetesNetworkPolicy", "valid", json!({"stagedAction": "Set", "podSelector": {}})),
        tenants("NetworkPolicy", "default.typo", json!({"selector": TYPO})),
        object(V1, GLOBAL, None, "default.by-calicoctl", hidden("{}")),
        object(V1, "GlobalNetworkSet", None, "valid", json!({"spec": {}})),
        // It is the last write of its kind, so no later one shows that Typha has passed it.
        object(V1, GLOBAL, None, "default.typo", json!({"spec": {"selector": TYPO}})),
    ]);
    let _typha = site::typha(&stage, version, 5473);
    stage.declare(site::ADDRESS);
    // A gateway that connects while Typha is still listing would be told of them.
    drop(site::gateway(&stage, site::ADDRESS));
    let gateway = site::gateway(&stage, site::ADDRESS);
    stage.world.run_pods("serval", GATEWAY);
    let invalid = [(GLOBAL, "default.typo"), ("NetworkPolicy", "default/default.typo")];
    await_named(&stage, &invalid);
    write(&stage, "default.later", 1, "all()", json!([]));
    wait_fails_for(&stage, "GlobalNetworkPolicy default.typo, NetworkPolicy default/default.typo");

    // No replica can be asked, and the next controller has only what the last one wrote.
    drop(gateway);
    stage.controller.process.signal(rustix::process::Signal::TERM).unwrap();
    stage.controller.process.wait().unwrap();
    let beacon = |stage: &Stage| stage.world.get(BEACON)["metadata"]["labels"]["serval/beacon"].clone();
    let before = beacon(&stage);
    stage.controller = stage.world.controller();
    eventually("the new leader writes a beacon", || beacon(&stage) != before);
    assert_eq!(stage.world.get(BEACON)["metadata"]["labels"][discarded_label(GLOBAL, "default.typo")], "true");
    eventually("it has failed to ask", || stage.controller.process.log().contains("which objects Typha discards"));
    await_named(&stage, &invalid);

    let _gateway = site::gateway(&stage, site::ADDRESS);
    stage.world.apply(vec![tenants("NetworkPolicy", "default.typo", json!({"selector": "role == 'db'"}))]);
    await_named(&stage, &invalid[..1]);
    stage.world.delete(&format!("/apis/{V1}/globalnetworkpolicies/default.typo"));
    await_named(&stage, &[]);
    stage.ctl(&["wait"]);
}
