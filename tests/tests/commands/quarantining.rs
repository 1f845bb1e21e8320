//! `servalctl quarantine`, as a part of a test that has a cluster with connected hosts.

use std::{path::Path, process::Output, thread};

use serde_json::{Map, Value, json};
use serval_tests::{
    installed::{
        stage::{Stage, assert_has},
        world::items,
    },
    process::{run, wait_for},
    typha::Link,
};

const ACCOUNT: &str = "/api/v1/namespaces/serval-system/serviceaccounts/serval-quarantine";
const KEY: &str = "/calico/resources/v3/projectcalico.org/profiles/ksa.serval-system.serval-quarantine";

/// Null if there is no account.
fn labels(stage: &Stage) -> Value {
    stage.world.try_send("GET", ACCOUNT, &Value::Null).1["metadata"]["labels"].take()
}

fn pass_on(link: &Link, labels: &Value) {
    let labels = labels.as_object().into_iter().flatten().map(|(name, value)| (format!("pcsa.{name}"), value.clone()));
    link.send(&[(KEY, &json!({"spec": {"labelsToApply": Map::from_iter(labels)}}).to_string())]);
}

fn said(output: &Output) -> (Option<i32>, String) {
    (output.status.code(), String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned())
}

/// `db-1` and `web-1` are connected, each with a Felix that reads, and `off` is not. `of_host` is a host's kubeconfig.
pub fn an_absent_host_is_quarantined_and_let_go(stage: &Stage, link: &Link, of_host: &Path) {
    let command = |args: &str| stage.servalctl(&Vec::from_iter(args.split(' ')));
    let fails = |args: &str, cause: &str| {
        let (code, printed) = said(&command(args).output().unwrap());
        assert_eq!(code, Some(1), "{printed}");
        assert_has(&printed, cause);
    };
    // It passes the write on, as Typha would.
    let changes = |args: &str| {
        let (before, mut command) = (labels(stage), command(args));
        let running = thread::spawn(move || command.arg("--json").output().unwrap());
        pass_on(link, &wait_for("the list is written", || Some(labels(stage)).filter(|now| *now != before)));
        let output = running.join().unwrap();
        assert!(output.status.success(), "{}", said(&output).1);
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };
    fails("quarantine of", "there is no host of; did you mean off?");
    stage.world.send("POST", "/api/v1/nodes", json!({"metadata": {"name": "worker"}}));
    fails("quarantine worker", "worker is a Node of the cluster");
    stage.world.delete("/api/v1/nodes/worker");
    fails("quarantine off --spare 198.51.100.3 --dry-run", "no address of off is known");
    fails("quarantine off --address 198.51.100.0/24", "would cut others off: a HostEndpoint of db-1 lists it");
    assert_has(&run(&mut command("quarantine off --dry-run")).unwrap(), "hosts: 198.51.100.3 (listed).");
    assert_eq!(labels(stage), Value::Null);

    // No host is counted before it has the list, and the change stays.
    fails("quarantine off --timeout=300ms", "the change is stored, but not confirmed");
    let report = changes("quarantine off --ssh-from 203.0.113.7");
    let brief = ["changed", "confirmed", "behind", "isolation", "sshFrom"].map(|field| &report[field]);
    assert_eq!(json!(brief), json!([true, 2, {}, "notConnected", ["203.0.113.7"]]));
    let events = stage.world.get("/apis/events.k8s.io/v1/namespaces/serval-hosts/events");
    assert_has(&events.to_string(), "SSH from: 203.0.113.7; refused: 198.51.100.3");
    let listed: Value = stage.ctl(&["hosts", "--state=Quarantined", "--json"]).parse().unwrap();
    assert_eq!(Vec::from_iter(items(&listed["hosts"]).iter().map(|row| &row["host"])), ["off"]);
    let (code, explained) = said(&command("explain --from db-1 --to off --port 22").output().unwrap());
    assert_eq!(code, Some(3));
    assert_has(&explained, "deny    tier Serval, policy Serval.quarantine, rule 3");

    for kubeconfig in [of_host, &stage.world.kubeconfig("calico-system", "serval")] {
        let mut kubectl = stage.world.cluster.kubectl_command(kubeconfig).unwrap();
        assert_has(&run(kubectl.args(["delete", "--raw", ACCOUNT])).unwrap_err(), "Forbidden");
    }
    assert_eq!(changes("quarantine off --lift")["gone"], json!(["off"]));
    assert_eq!(stage.world.try_send("GET", ACCOUNT, &Value::Null).0, 404);
    link.send(&[(KEY, "")]);
}
