//! `flows`, from real packets through an agent, a gateway and the API server to what an operator reads.

use std::{
    fs,
    net::{TcpListener, TcpStream},
};

use serde_json::{Value, json};
use serval_tests::{
    installed::{
        calico::{V1, object},
        stage::assert_has,
        world::{items, text},
    },
    network::{GATEWAY, Machine},
    process::{Process, eventually},
};

use crate::answers::{PolicySite, printed};

/// It is the last part of another test, since starting a cluster takes longer than all of this.
pub fn an_operator_sees_who_talks_to_whom(site: &PolicySite) {
    let (stage, world, web) = (&site.stage, &site.stage.world, Machine::bare(1, &[]));
    let [db, _] = [("db-1", "db", GATEWAY), ("web-1", "web", web.address)].map(|(name, role, address)| {
        let labels = json!({"role": role, "hostendpoint.projectcalico.org/type": "nonclusterhost"});
        let value = json!({"name": "*", "expected_ipv4_addrs": [address], "labels": labels});
        site.link.send(&[(&format!("/calico/v1/host/{name}/endpoint/{name}"), &value.to_string())]);
        stage.joined(&[name, "--address", &address.to_string()])
    });
    let allow = |port: u16| json!({"action": "allow", "protocol": "tcp", "dst_ports": [port]});
    let policy = json!({"selector": "role == 'db'", "types": ["ingress"], "inbound_rules": [allow(5432), allow(9)]});
    site.link.send(&[("/calico/v1/policy/GlobalNetworkPolicy//db", &policy.to_string())]);
    let _counter = Process::spawn("serval-agent", &mut db.command(&["netfilter"])).unwrap();
    let _agent = db.agent(&[]);
    let _listener = TcpListener::bind((GATEWAY, 5432)).unwrap();
    let connect = || drop(web.inside(|| TcpStream::connect((GATEWAY, 5432)).unwrap()));
    let command = |args: &str| stage.servalctl(&Vec::from_iter(["flows"].into_iter().chain(args.split(' '))));
    let flows = |args: &str, code| {
        let output = printed(command(args).output().unwrap(), code);
        Vec::from_iter(output.split_whitespace()).join(" ")
    };
    eventually("the host counts", || {
        let answer = command("db-1 --json").output().unwrap().stdout;
        serde_json::from_slice::<Value>(&answer).is_ok_and(|answer| answer["complete"] == true)
    });

    connect();
    let follower = Process::start(&mut command("db-1 --follow --json --port=5432")).unwrap();
    follower.wait_for_output(r#""count":1"#).unwrap();
    connect();

    let map = db.path("map.svg");
    let table = flows(&format!("--port=5432 --map={}", map.display()), 0);
    assert_has(&table, "web-1 db-1 TCP 5432 answered 2 ");
    assert_has(&table, "No answer from web-1: it is not connected.");
    assert_has(&fs::read_to_string(map).unwrap(), ">role=web<");
    let answer: Value = flows("-l role=db --peer=web-1 --json", 0).parse().unwrap();
    let fixed = |flow: &Value| ["from", "to", "protocol", "port", "count", "allowed"].map(|name| flow[name].clone());
    let listed = json!(Vec::from_iter(items(&answer["flows"]).iter().map(fixed)));
    assert_eq!(listed, json!([[web.address, GATEWAY, "TCP", 5432, 2, true]]));
    assert_has(&flows("web-1", 1), "no host answered");
    assert_has(&flows("db-1 --unused-rules", 0), "db ingress 2 allow");

    let exposure = |args: &str| printed(stage.servalctl(&["exposure"]).args(args.split(' ')).output().unwrap(), 0);
    eventually("the listener is marked", || {
        let answer: Value = exposure("db-1 --port=5432 --json").parse().unwrap();
        answer["groups"][0]["sections"][0]["rows"][0]["listening"][0]["port"] == 5432
    });

    let set = |kind, namespace, net: &str| object(V1, kind, namespace, "lab", json!({"spec": {"nets": [net]}}));
    world.apply(vec![set("GlobalNetworkSet", None, "192.0.2.0/24"), set("NetworkSet", Some("default"), "10.0.0.0/8")]);
    assert_has(&flows("db-1 --peer=lab", 0), "TCP 5432");
    let pod = text(&world.pods("serval")[0]["metadata"]["name"]).to_owned();
    assert_has(&flows(&format!("db-1 --port=5432 --peer=default/lab,calico-system/{pod}"), 0), "No flow matches.");
    assert_has(&flows("--peer=wbe-1", 1), "no host, node or global network set is named wbe-1");

    assert_has(&flows("db-1 --staged", 0), "No policy is staged");
    let deletion = json!({"spec": {"stagedAction": "Delete"}});
    world.apply(vec![object(V1, "StagedGlobalNetworkPolicy", None, "db", deletion)]);
    assert_has(&flows("db-1 --staged", 0), "web-1 db-1 TCP 5432 would cut 2 ");
    eventually("the second connection is printed", || follower.log().lines().count() > 1);
    assert_eq!(follower.log().matches(r#""count":1"#).count(), 2, "{}", follower.log());
}
