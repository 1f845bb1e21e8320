//! `servalctl hosts` and `status`, over two replicas. The pod proxy refuses loopback, so this has a network of its own.

use std::net::{Ipv4Addr, SocketAddr};

use serde_json::{Value, json};
use serval_tests::{
    events,
    host::felix,
    installed::{
        calico::{self, V1},
        stage::{Stage, assert_has},
        world::{is_write, items, text},
    },
    network::{self, GATEWAY},
    process::{eventually, run, wait_for},
};

const SECOND: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
/// The least with which the agent of db-1 finds no fault.
const STORE: [(&str, &str); 2] =
    [("/calico/v1/Ready", "true"), ("/calico/v1/host/db-1/endpoint/db-1", r#"{"name":"*"}"#)];

#[needs::test(install, root)]
fn hosts_are_listed_across_replicas() {
    network::become_cluster();
    network::sh(&format!("ip addr add {SECOND}/24 dev bridge0"));
    let stage = Stage::new(calico::CALICO_3_32, &[]);
    let (world, addresses) = (&stage.world, [GATEWAY, SECOND].map(|ip| SocketAddr::from((ip, 8449))));
    assert_has(&run(&mut stage.servalctl(&["status"])).unwrap_err(), "there is no NonClusterHost");
    world.declare(
        json!({"endpoint": format!("https://{}", addresses[0]), "scaling": {"minReplicas": 2, "maxReplicas": 2}}),
    );
    world.condition("Available", "False", "0 of 2");
    let unavailable = stage.servalctl(&["status"]).output().unwrap();
    assert!(!unavailable.status.success());
    assert_has(&String::from_utf8_lossy(&unavailable.stdout), "0 of 2 replicas are available");

    // A replica that sends scopes would refuse the host that gives another name.
    let [first, second] = addresses.map(|address| stage.replica(address).set("SCOPE", "cluster").start());
    let _links = [&first, &second].map(|replica| replica.typha().serve(&STORE));
    let pods = wait_for("there are two pods", || Some(world.pods("serval")).filter(|pods| pods.len() == 2));
    let pods = [0, 1].map(|pod| text(&pods[pod]["metadata"]["name"]).to_owned());
    let ready = json!({"phase": "Running", "podIP": SECOND, "conditions": [{"type": "Ready", "status": "True"}]});
    world.send("PATCH", &(world.path("pods", &pods[1]) + "/status"), json!({"status": ready}));
    world.run_pods("serval", GATEWAY);

    let hosts = [&["db-1", "--interface=*"][..], &["bare", "--no-endpoint"], &["liar", "--no-endpoint"]]
        .map(|args| stage.joined(args));
    world.apply(vec![calico::host_endpoint(V1, "off", true), calico::host_endpoint(V1, "a-node", false)]);
    // The certificate names only the first replica's address.
    let moved = hosts[1]
        .read("etc/kubeconfig")
        .replace(&format!("{GATEWAY}:8449\""), &format!("{SECOND}:8449\"\n    tls-server-name: {GATEWAY}"));
    std::fs::write(hosts[1].path("etc/kubeconfig"), moved).unwrap();
    let lie = "x\u{202e}\x1b[2J";
    let agents = [hosts[0].agent(&[]), hosts[1].agent(&[]), hosts[2].agent(&["--hostname", lie])];
    let list = || serde_json::from_str::<Value>(&stage.ctl(&["hosts", "--json"])).unwrap()["hosts"].take();
    let misses_felix = |row: &Value| items(&row["faults"]).contains(&json!("FelixDown"));
    eventually("every agent has its policy, and misses its Felix", || {
        items(&list()).iter().filter(|row| misses_felix(row)).count() == agents.len()
    });

    let mut client = agents[0].felix(felix());
    client.converge(&STORE);
    let listed = wait_for("db-1 is in sync, with its Felix known", || {
        Some(list()).filter(|listed| listed[1]["state"] == "InSync" && listed[1]["felixVersion"].is_string())
    });
    let enforcing: Vec<_> = items(&listed).iter().map(|row| text(&row["enforcing"])).collect();
    assert_eq!(enforcing, ["no", "unchecked", "unknown", "no"]);
    let brief: Vec<_> = items(&listed).iter().map(|row| [&row["state"], &row["replica"]].map(text)).collect();
    let (one, two) = (pods[0].as_str(), pods[1].as_str());
    assert_eq!(brief, [["NoHostEndpoint", two], ["InSync", one], ["NotConnected", ""], ["WrongIdentity", one]]);
    assert_eq!(listed[1]["identity"], "system:serviceaccount:serval-hosts:db-1");
    assert_has(text(&listed[1]["agentVersion"]), env!("CARGO_PKG_VERSION"));

    drop(client);
    let down = wait_for("the Felix of db-1 is down", || Some(list()[1].take()).filter(misses_felix));
    // On a machine that has no firewall programs, that fault comes first.
    assert_eq!(down["state"], down["faults"][0]);
    // With no Felix, it is taken back at once, and so begins and ends between two of the controller's surveys.
    assert_has(&hosts[0].run(&["break-glass", "--port=5432", "--timeout=50ms"]).unwrap_err(), "nothing was opened");
    let output = |args: &[&str], code: i32| {
        let output = stage.servalctl(args).output().unwrap();
        let printed = String::from_utf8(output.stdout).unwrap();
        println!("{printed}");
        assert_eq!(output.status.code(), Some(code), "{}", String::from_utf8_lossy(&output.stderr));
        assert!(!printed.contains(['\x1b', '\u{202e}']));
        printed
    };
    assert_has(&output(&["hosts"], 0), "ENFORCING");
    output(&["hosts", "--json"], 0);
    let summary = output(&["status"], 1);
    assert_has(&summary, "FelixDown: 3 hosts (bare, db-1, x");
    assert_has(&summary, "NotConnected: 1 host (off)");
    assert_has(&summary, r"WrongIdentity: 1 host (x\u{202e}");
    let status: Value = serde_json::from_str(&output(&["status", "--json"], 1)).unwrap();
    assert_eq!(
        status["hosts"],
        json!({text(&down["state"]): 1, "NoHostEndpoint": 1, "NotConnected": 1, "WrongIdentity": 1})
    );
    assert_eq!(status["identities"], json!({"enrolled": 3, "waitingToJoin": 0, "waitingToRotate": 0}));

    // The controller keeps asking the replicas about their hosts, and writes only what has changed.
    eventually("the controller has recorded the connected hosts", || {
        world.get("/api/v1/namespaces/serval-system/configmaps").to_string().matches(":null").count() == agents.len()
    });
    let told = ["Enrolled", "A break-glass began on", "A break-glass ended on"];
    eventually("the controller has told of the break-glass", || events::of_host(world, "db-1") == told);
    assert_eq!(world.requests_at_rest(is_write), [] as [Value; 0]);

    // A host has no right to the list, by either way.
    let kubeconfig = hosts[0].path("etc/kubeconfig");
    assert_has(&run(stage.servalctl(&["hosts"]).env("KUBECONFIG", &kubeconfig)).unwrap_err(), "forbidden");
    assert_has(
        &run(world.cluster.kubectl_command(&kubeconfig).unwrap().args(["get", "--raw", "/hosts"])).unwrap_err(),
        "Forbidden",
    );

    drop(second);
    let partial = stage.servalctl(&["hosts"]).output().unwrap();
    assert!(!partial.status.success());
    assert_has(&String::from_utf8_lossy(&partial.stderr), &format!("incomplete: cannot ask {two}"));
    assert_has(&String::from_utf8_lossy(&partial.stdout), "Unknown");
}
