//! Commands as a playbook runs them: twice, with JSON, and on machines that are imaged again.

use std::fs;

use serde_json::{Value, json};
use serval_tests::{
    events,
    installed::{
        calico::{self, V1, object},
        stage::{ENDPOINTS, Host, Stage, assert_has, report},
    },
    process::{eventually, run},
    tools,
};

#[needs::test(install)]
fn a_second_run_says_what_differs_and_changes_only_what_it_is_told() {
    let (mut stage, gateway) = Stage::with_gateway();
    let _link = gateway.typha().serve(&[("/a", "1")]);
    endpoints(&stage);
    revoking(&stage);
    assert_eq!(events::of_host(&stage.world, "web-1"), ["Enrolled", "Closed", "Revoked"]);
    assert_eq!(events::of_host(&stage.world, "web-3"), ["Enrolled", "Revoked"]);
    choosing_a_cluster(&stage);
    let host = imaging_again(&stage);

    // Every token of the cluster is dead after this, the gateway's too, so the host joins at the API server.
    let dead = host.read("etc/kubeconfig.token");
    stage.world.change_signing_key();
    let ca = stage.world.cluster.ca();
    let enroll = format!("enroll db-1 --skip-joined --server={} --ca-file={}", stage.world.cluster.url, ca.display());
    let enrolled = report(&stage, &enroll).0["hosts"][0].take();
    assert_eq!(enrolled["credential"], "replaced");
    host.run(&["join", enrolled["joinString"].as_str().unwrap()]).unwrap();
    assert!(!stage.accepts(&dead) && stage.accepts(&host.read("etc/kubeconfig.token")));
}

fn endpoints(stage: &Stage) {
    let stored = |name: &str| stage.world.get(&format!("{ENDPOINTS}/{name}"));
    let first = "enroll web-1 --interface=eth0 --address=192.0.2.1 --label=role=web,zone=a --skip-joined";
    let string = |args| report(stage, args).0["hosts"][0]["joinString"].as_str().map(str::to_owned);
    string(first).unwrap();
    let (host, string_again) = (Host::new(), string(first).expect("it has not joined yet"));
    let join = || serde_json::from_str::<Value>(&host.run(&["join", &string_again, "--json"]).unwrap()).unwrap();
    assert_eq!([join()["changed"].take(), join()["changed"].take()], [true, false]);
    let before = (stored("web-1"), stage.objects_of("web-1"));
    assert_eq!(report(stage, first).0["hosts"][0]["changed"], false);

    let second = "enroll web-1 --address=192.0.2.2 --label=role=db --deny --skip-joined";
    let (printed, complaint) = report(stage, second);
    let differences = "addresses: 192.0.2.1 -> 192.0.2.2, labels: role=web, zone=a -> role=db, \
                       profiles: projectcalico-default-allow -> none, forwarding: none -> closed";
    assert_has(&complaint, differences);
    assert_eq!(printed["hosts"][0]["endpoint"]["differences"][0]["given"], "192.0.2.2");
    assert_eq!((stored("web-1"), stage.objects_of("web-1")), before);
    let update = format!("{second} --update");
    assert_eq!([0, 1].map(|_| report(stage, &update).0["hosts"][0]["changed"].take()), [true, false]);
    assert_eq!(
        stored("web-1")["spec"],
        json!({"node": "web-1", "interfaceName": "eth0", "expectedIPs": ["192.0.2.2"]})
    );
    assert_eq!(
        stored("web-1")["metadata"]["labels"],
        json!({"role": "db", "serval/forwarding": "closed", "hostendpoint.projectcalico.org/type": "nonclusterhost"})
    );

    // As calicoctl stores one: under another name, and with its labels in an annotation.
    let hidden = json!({"projectcalico.org/metadata": json!({"labels": {"role": "old", "zone": "a"}}).to_string()});
    let body = json!({"metadata": {"annotations": hidden}, "spec": {"node": "web-2", "interfaceName": "eth0"}});
    stage.world.apply(vec![object(V1, "HostEndpoint", None, "web-2-eth0", body)]);
    assert_eq!(report(stage, "enroll web-2 --interface=eth0").0["hosts"][0]["endpoint"]["name"], "web-2-eth0");
    assert_has(
        &report(stage, "enroll web-2 --interface=eth0 --label=role=db").1,
        "labels: role=old, zone=a -> role=db",
    );
    let (_, complaint) = report(stage, "enroll web-2 --label=role=db --address=192.0.2.2 --update");
    assert_has(&complaint, "the address 192.0.2.2 is also that of the HostEndpoint web-1");
    assert!(stored("web-2").is_null() && stored("web-2-eth0")["spec"]["profiles"].is_null());
    eventually("it is listed so", || report(stage, "hosts web-2").0["hosts"][0]["labels"] == json!({"role": "db"}));
}

fn revoking(stage: &Stage) {
    let file = stage.world.cluster.dir().join("hosts.csv");
    fs::write(&file, "Host,NIC,Team\nweb-3,*,blue\nweb-4,*,green\n").unwrap();
    report(stage, &format!("enroll --file={} --label-column=team", file.display()));
    let node = json!({"metadata": {"labels": {"role": "db"}}, "spec": {"node": "a-node", "interfaceName": "*"}});
    stage.world.apply(vec![object(V1, "HostEndpoint", None, "a-node", node), calico::host_endpoint(V1, "other", true)]);

    let selected = "revoke -l role=db --delete-endpoint";
    let outcomes = json!([
        {"host": "web-1", "revoked": true, "endpointDeleted": true, "endpointsLeft": []},
        {"host": "web-2", "revoked": true, "endpointDeleted": false, "endpointsLeft": ["web-2-eth0"]},
    ]);
    assert_eq!(report(stage, &format!("{selected} --dry-run")).0["hosts"], outcomes);
    let (printed, complaint) = report(stage, selected);
    assert_eq!(printed["hosts"], outcomes);
    assert_has(&complaint, "web-2-eth0");
    assert!(stage.world.get(&format!("{ENDPOINTS}/a-node")).is_object());

    assert_eq!(report(stage, "revoke -l team=blue").0["hosts"][0]["endpointsLeft"], json!(["web-3"]));
    let from_file = format!("revoke --file={}", file.display());
    assert_has(&report(stage, &from_file).1, "web-3 is not enrolled");
    eventually("the other is revoked all the same", || stage.objects_of("web-4").is_empty());
    assert!(report(stage, &format!("{from_file} --ignore-not-found")).0["error"].is_null());
    assert_has(&run(&mut stage.servalctl(&["revoke", "-l", "team=blue"])).unwrap_err(), "selects no enrolled host");
}

fn choosing_a_cluster(stage: &Stage) {
    let (cluster, mut servalctl) = (&stage.world.cluster, tools::serval("servalctl"));
    let file = cluster.dir().join("two.kubeconfig");
    fs::copy(&cluster.kubeconfig, &file).unwrap();
    let config = |args: &str| run(cluster.kubectl_command(&file).unwrap().arg("config").args(args.split(' '))).unwrap();
    config(&format!("rename-context {} real", config("current-context").trim()));
    config("set-context empty --cluster=none");
    config("use-context empty");
    servalctl.args(["hosts", "other", "--kubeconfig"]).arg(&file);
    assert_has(&run(&mut servalctl).unwrap_err(), "cannot use the kubeconfig");
    assert_has(&run(servalctl.arg("--context=real")).unwrap(), "NeverJoined");
}

/// Returns the machine that is db-1 in the end.
fn imaging_again(stage: &Stage) -> Host {
    let token = |host: &Host| host.read("etc/kubeconfig.token");
    let discarded = stage.joined(&["db-1", "--interface=*"]);
    stage.ctl(&["rotate", "db-1"]);

    // A string that is never used ends nothing.
    let unused = stage.enroll(&["db-1", "--new-credential", "--ttl=1s"]);
    eventually("it has expired", || !stage.objects_of("db-1").iter().any(|name| name.contains("/join-")));
    assert_has(&discarded.run(&["join", &unused]).unwrap_err(), "expired");
    assert_has(&run(&mut stage.servalctl(&["rotate", "db-1"])).unwrap_err(), "no machine has joined with");
    let string = stage.enroll(&["db-1", "--new-credential"]);
    assert!(stage.accepts(&token(&discarded)));

    let fresh = Host::new();
    fresh.run(&["join", &string]).unwrap();
    eventually("the discarded disk is worthless", || !stage.accepts(&token(&discarded)));
    eventually("only the account and one credential are left", || stage.objects_of("db-1").len() == 2);
    assert_has(&discarded.run(&["join", &string]).unwrap_err(), "already been used");
    assert!(stage.accepts(&token(&fresh)));

    let doctor = fresh.command(&["doctor", "--json"]).output().unwrap();
    let doctor: Value = serde_json::from_slice(&doctor.stdout).unwrap();
    assert_eq!((&doctor["checks"][0]["result"], doctor["remedy"].is_string()), (&json!("ok"), true), "{doctor}");
    fresh
}
