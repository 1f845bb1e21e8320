//! `servalctl diff`, judged by what a real firewall does once the files are applied.

use std::{collections::BTreeMap, fs};

use serde_json::{Value, json};
use serval_tests::{
    installed::{
        calico::{V1, object},
        stage::{Stage, assert_has},
        world::{items, list, text},
    },
    network::GATEWAY,
    process::eventually,
};

use crate::{
    metal::Metal,
    on_each_calico,
    site::{self, PORTS},
};

fn allowing(name: &str, ports: &[u16]) -> Value {
    let rule = json!({"action": "Allow", "protocol": "TCP", "destination": {"ports": ports}});
    let spec = json!({"tier": "default", "selector": "role == 'db'", "types": ["Ingress"], "ingress": [rule]});
    object(V1, "GlobalNetworkPolicy", None, name, json!({"spec": spec}))
}

fn resource_versions(stage: &Stage) -> BTreeMap<String, Value> {
    let plurals =
        ["globalnetworkpolicies", "stagedglobalnetworkpolicies", "hostendpoints", "globalnetworksets", "tiers"];
    let lists = plurals.map(|plural| stage.world.get(&format!("/apis/{V1}/{plural}")));
    let version =
        |it: &Value| (format!("{} {}", it["kind"], it["metadata"]["name"]), it["metadata"]["resourceVersion"].clone());
    lists.iter().flat_map(items).map(version).collect()
}

/// A user who may ask about policy, and not about flows.
fn reviewer(stage: &Stage) -> String {
    let (rbac, account) =
        ("rbac.authorization.k8s.io", json!({"kind": "ServiceAccount", "namespace": "default", "name": "reviewer"}));
    let rules = json!([
        {"apiGroups": [""], "resources": ["serviceaccounts/token"], "resourceNames": ["serval-inspector"], "verbs": ["create"]},
        {"apiGroups": ["", rbac], "resources": ["pods", "pods/proxy", "clusterrolebindings"], "verbs": ["get", "list"]},
    ]);
    let binding =
        json!({"roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "reviewer"}, "subjects": [account]});
    stage.world.apply(vec![
        object("v1", "ServiceAccount", Some("default"), "reviewer", json!({})),
        object(&format!("{rbac}/v1"), "ClusterRole", None, "reviewer", json!({"rules": rules})),
        object(&format!("{rbac}/v1"), "ClusterRoleBinding", None, "reviewer", binding),
    ]);
    format!("--kubeconfig={}", stage.world.kubeconfig("default", "reviewer").display())
}

on_each_calico!(the_firewall_then_does_what_diff_has_said);

fn the_firewall_then_does_what_diff_has_said(version: &'static str) {
    let (stage, _typha, _gateway) = site::running(version);
    stage.world.run_pods("serval", GATEWAY);
    stage.world.apply(vec![allowing("default.db", &PORTS[..1]), allowing("default.old", &PORTS[1..2])]);
    let mut metal = Metal::join(version, &stage.enroll(&["db-1", "--interface=eth0", "--label=role=db"]));
    let _agent = metal.agent();
    metal.wait_for_open(&PORTS[..2]);
    stage.enroll(&["db-2", "--label=role=db"]);
    let as_reviewer = reviewer(&stage);
    eventually("the host has recorded both ports", || {
        let output = stage.servalctl(&["flows", "db-1", "--json"]).output().unwrap().stdout;
        let answer = serde_json::from_slice::<Value>(&output).unwrap_or_default();
        let is_recorded =
            |port: &u16| items(&answer["flows"]).iter().any(|it| it["port"] == *port && it["allowed"] == true);
        PORTS[..2].iter().all(|port| metal.machine.is_open(*port) && is_recorded(port))
    });
    eventually("the host enforces", || {
        let asked = stage.servalctl(&["explain", "--from=192.0.2.1", "--to=db-1", "--port=7001"]).output().unwrap();
        asked.status.success()
    });

    let file = stage.world.cluster.dir().join("policies.json");
    let diff = |objects: Vec<Value>, flags: &[&str], code: i32| {
        fs::write(&file, list(objects)).unwrap();
        let output = stage.servalctl(&[&["diff", "-f", file.to_str().unwrap()], flags].concat()).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");
        String::from_utf8(if code == 1 { output.stderr } else { output.stdout }).unwrap()
    };
    let versions = resource_versions(&stage);
    let wanted = || vec![allowing("default.db", &[PORTS[0], PORTS[2]])];
    assert_has(&diff(vec![allowing("default.db", &PORTS[..1])], &[], 0), "No object changes.");
    assert_has(&diff(vec![allowing("default.both", &PORTS[..2])], &["--prune"], 0), "No verdict changes.");
    assert_has(&diff(vec![allowing("default.db", &[0])], &[], 1), "policies.json:");
    assert!(!diff(wanted(), &[], 3).contains("lost"));
    assert_has(&diff(wanted(), &["--prune", &as_reviewer], 3), "recorded flows were not checked");
    let printed = diff(wanted(), &["--prune"], 3);
    println!("{printed}");
    assert_has(&printed, "No answer from db-2: it is not connected.");

    let answer: Value = diff(wanted(), &["--prune", "--json"], 3).parse().unwrap();
    assert_eq!(resource_versions(&stage), versions);
    let cut =
        items(&answer["flows"]["list"]).iter().map(|it| json!([it["host"], it["from"], it["port"], it["certain"]]));
    assert_eq!(Vec::from_iter(cut), [json!(["db-1", GATEWAY, PORTS[1], true])]);
    let mut open = PORTS[..2].to_vec();
    let groups = items(&answer["groups"]).iter().filter(|group| items(&group["names"]).contains(&json!("db-1")));
    let is_of_ipv4 = |change: &&Value| change["rows"][0]["traffic"]["parts"][0]["ipVersion"] == 4;
    for change in groups.flat_map(|group| items(&group["changes"])).filter(is_of_ipv4) {
        let port = change["rows"][0]["traffic"]["parts"][0]["ports"][0][0].as_u64().unwrap() as u16;
        match (text(&change["change"]), text(&change["direction"])) {
            ("gained", "inbound") => open.push(port),
            ("lost", "inbound") => open.retain(|other| *other != port),
            _ => panic!("{change:#}"),
        }
    }
    assert_eq!(open, [PORTS[0], PORTS[2]]);

    stage.world.apply(wanted());
    for removed in items(&answer["objects"]).iter().filter(|object| object["edit"] == "removed") {
        stage.world.delete(&format!("/apis/{V1}/globalnetworkpolicies/{}", text(&removed["name"])));
    }
    metal.wait_for_open(&open);
    assert_has(&diff(wanted(), &["--prune"], 0), "No object changes.");
}
