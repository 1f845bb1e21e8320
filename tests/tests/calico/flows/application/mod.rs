//! The guide's way from allow-all to default-deny, under an application that is in use.

mod traffic;

use std::{
    collections::BTreeSet,
    env, fs,
    path::Path,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use serval_tests::{
    installed::{
        calico::object,
        stage::{Stage, assert_has},
        world::{items, text},
    },
    network::GATEWAY,
    process::eventually,
};
use traffic::{AUDIT, HOSTS, MONITOR, POD, STRANGER, Shop, addresses};

use crate::{
    guide::{blocks, follow},
    metal::Metal,
    on_each_calico, site,
};

on_each_calico!(recommended_policies_keep_the_application_and_stop_the_scanners);

/// Runs the commands under one heading of the guide, and returns what each has printed.
fn step(stage: &Stage, heading: &str) -> Vec<String> {
    let scripts = blocks("guide/flows.md", heading).into_iter().filter(|(language, _)| language == "sh");
    let printed = Vec::from_iter(scripts.flat_map(|(_, script)| follow(stage, &script)));
    println!("{heading}:\n{}", printed.concat());
    printed
}

fn flows(stage: &Stage, flags: &[&str]) -> Vec<Value> {
    let answer: Value = stage.ctl(&[&["flows", "--json"], flags].concat()).parse().unwrap();
    assert_eq!(answer["unanswered"], json!([]));
    items(&answer["flows"]).to_vec()
}

fn without_comments(yaml: &str) -> Vec<&str> {
    yaml.lines().filter(|line| !line.trim_start().starts_with('#')).collect()
}

fn recommended_policies_keep_the_application_and_stop_the_scanners(version: &'static str) {
    let stage = site::bare_cluster(version);
    let _typha = site::typha(&stage, version, 5473);
    stage.declare(site::ADDRESS);
    let gateway = site::gateway(&stage, site::ADDRESS);
    stage.world.run_pods("serval", GATEWAY);
    let labels = json!({"app": "checkout", "pod-template-hash": "5d9f"});
    let metadata = json!({"labels": labels, "annotations": {"cni.projectcalico.org/podIPs": format!("{POD}/32")}});
    let pod = json!({"metadata": metadata, "spec": {"nodeName": "node", "containers": [{"name": "c", "image": "c"}]}});
    stage.world.apply(vec![
        object("v1", "Namespace", None, "shop", json!({})),
        object("v1", "ServiceAccount", Some("shop"), "default", json!({})),
        object("v1", "Pod", Some("shop"), "checkout-5d9f-x", pod),
    ]);
    let shop = Shop::new();
    let mut hosts = Vec::from_iter(HOSTS.iter().enumerate().map(|(host, name)| {
        let [four, six] = addresses(host).map(|address| format!("--address={address}"));
        let role = format!("--label=role={}", name.trim_end_matches("-1"));
        let mut metal = Metal::on(version, shop.machines[host].clone());
        metal.run(&["join", &stage.enroll(&[name, &four, &six, &role, "--label=env=prod"])]).unwrap();
        let agent = metal.agent();
        metal.supervise();
        (metal, agent)
    }));
    for (metal, _) in &mut hosts {
        metal.until("the host enforces", |metal| metal.host.status()["exposure"] == "open");
    }
    eventually("every host counts", || stage.ctl(&["flows", "--json"]).parse::<Value>().unwrap()["complete"] == true);

    (0..4).for_each(|_| shop.work());
    let found = shop.scans();
    assert!(
        found.iter().all(|open| open.contains(&("db-1", 2375))) && found[0].contains(&("app-1", 8080)),
        "{found:?}"
    );
    assert_has(&step(&stage, "Watch")[1], "2375");
    let seen = flows(&stage, &["db-1"]);
    let of = |from: &str, port: u16| seen.iter().find(|flow| flow["from"] == from && flow["port"] == port).unwrap();
    assert_eq!((&of("192.0.2.13", 9100)["count"], &of("192.0.2.13", 9100)["allowed"]), (&json!(5), &json!(true)));
    assert_eq!((text(&of("192.0.2.11", 5432)["to"]), &of(STRANGER, 2375)["count"]), ("192.0.2.12", &json!(1)));

    shop.scan_widely();
    assert_has(&step(&stage, "Recommend")[0], "5 hosts answered");
    let file = |name: &str| stage.world.cluster.dir().join(name);
    let recommended = fs::read_to_string(file("policies.yaml")).unwrap();
    println!("{recommended}");
    if let Some(folder) = env::var_os("KEEP") {
        for name in ["policies.yaml", "flows.svg"] {
            fs::copy(file(name), Path::new(&folder).join(name)).unwrap();
        }
    }
    let map = fs::read_to_string(file("flows.svg")).unwrap();
    assert!(["web", "app", "db", "mon", "audit"].iter().all(|role| map.contains(role)));
    let [rules, by_hand] =
        [&*recommended, include_str!("by_hand.yaml")].map(|yaml| yaml.matches("action: Allow").count());
    println!("{rules} rules, against {by_hand} by hand");
    assert!(rules <= 2 * by_hand && !without_comments(&recommended).concat().contains("19999"));
    assert!(recommended.contains("app == 'checkout'") && !recommended.contains(POD));
    assert_eq!(stage.ctl(&["recommend", "-l", "env=prod"]), recommended);
    let as_json: Value = stage.ctl(&["recommend", "db-1", "--json"]).parse().unwrap();
    assert_eq!(as_json["items"][0]["metadata"]["name"], "default.recommended-db");

    step(&stage, "Preview");
    let is_probe = |flow: &Value| {
        let [audit, monitor] = [AUDIT, MONITOR].map(|host| addresses(host)[0].to_string());
        let is_once = flow["count"] == 1 || flow["breadth"] == "scan";
        [STRANGER, &audit, &monitor].contains(&text(&flow["from"])) && flow["protocol"] == "TCP" && is_once
    };
    let cut = flows(&stage, &["--staged"]);
    assert!(cut.iter().any(|flow| flow["port"] == 2375));
    assert_eq!(Vec::from_iter(cut.iter().filter(|flow| !is_probe(flow))), Vec::<&Value>::new());

    for heading in ["Enforce", "Close"] {
        step(&stage, heading);
        assert!(shop.has_its_pools() && shop.can_refill_its_pools(), "after {heading}");
        shop.work();
        let monitored = BTreeSet::from([("db-1", 9100), ("db-1", 9187)]);
        assert_eq!(shop.scans(), [BTreeSet::new(), BTreeSet::new(), monitored], "after {heading}");
    }
    let closed = || stage.ctl(&["hosts", "--json", "--state=Closed"]).parse::<Value>().unwrap();
    eventually("every host is listed as closed", || items(&closed()["hosts"]).len() == HOSTS.len());
    assert_eq!(without_comments(&stage.ctl(&["recommend", "-l", "env=prod"])), without_comments(&recommended));

    let unused = json!({"action": "Allow", "protocol": "TCP", "destination": {"ports": [21]}});
    site::create(
        &stage,
        "GlobalNetworkPolicy",
        "default.old",
        json!({"selector": "role == 'db'", "ingress": [unused]}),
    );
    stage.ctl(&["wait"]);
    let [denied, unused] = &step(&stage, "Keep the policies true")[..] else { panic!() };
    assert_has(denied, STRANGER);
    assert!(unused.contains("default.old") && !unused.contains("recommended"), "{unused}");

    // Stopping the scanners is no signal, and cutting the application is.
    assert_eq!(gateway.metric("newly_denied_flows"), 0);
    let deny = json!({"action": "Deny", "protocol": "TCP", "destination": {"ports": [8080]}});
    let spec = json!({"order": 1, "selector": "role == 'web'", "types": ["Egress"], "egress": [deny]});
    site::create(&stage, "GlobalNetworkPolicy", "default.mistake", spec);
    let changed = Instant::now();
    stage.ctl(&["wait"]);
    assert!(!shop.reaches_the_container());
    let series = "serval_hosts_newly_denying{policy=\"default.mistake\"}";
    while serval_loadtest::gateway::metric(gateway.health, series).unwrap_or_default() < 1.0 {
        assert!(changed.elapsed() < Duration::from_secs(60), "the metrics do not name the policy");
        std::thread::sleep(Duration::from_millis(200));
    }
    println!("the metrics named the mistake after {:?}", changed.elapsed());
}
