//! Policy through Calico's real aggregated API server.

use rustix::process::Signal;
use serde_json::{Value, json};
use serval_tests::{
    installed::{
        calico::{self, Crds, V1, V3, object},
        world::{LEGACY, RESOURCE, World, is_write, items},
    },
    process::run,
    tools,
};

use crate::api_server::CalicoApiServer;

#[test]
#[ignore = "slow, and needs Calico's API server in CALICO_BIN"]
fn calico_3_30() {
    policy_goes_through_the_api_server("3.30", calico::CALICO_3_30);
}

#[test]
#[ignore = "slow, and needs Calico's API server in CALICO_BIN"]
fn calico_3_32() {
    policy_goes_through_the_api_server("3.32", calico::CALICO_3_32);
}

#[test]
#[ignore = "slow, and needs Calico's API server in CALICO_BIN"]
fn calico_3_33() {
    policy_goes_through_the_api_server("3.33", calico::CALICO_3_33);
}

fn policy_goes_through_the_api_server(version: &str, crds: Crds) {
    let mut api_server = CalicoApiServer::new(version);
    let mut world = World::start("calico-system", &[crds], &api_server.cluster_flags());
    world.calico = V3;
    let admin = world.cluster.kubeconfig.clone();
    world.apply(calico::operator_install(&world.ca));
    api_server.register(&world.cluster);
    let server = api_server.start(&world.cluster);
    let tiers = "/apis/projectcalico.org/v3/tiers";
    // Typha would have made this one.
    world.try_send(
        "POST",
        tiers,
        &object(V3, "Tier", None, "default", json!({"spec": {"order": 1_000_000, "defaultAction": "Deny"}})),
    );

    let _controller = world.controller();
    world.declare(json!({"logReceiver": {"url": "http://192.0.2.1:9880"}}));
    world.child("networkpolicies", "default.serval");
    world.apply(vec![calico::service("calico-system", "calico-fluent-bit-http-input", 9880)]);
    world.send("POST", tiers, calico::tier(V3));
    let policy = world.path("networkpolicies", "calico-system.serval");
    let written = world.child("networkpolicies", "calico-system.serval");
    world.child("networkpolicies", "calico-system.serval-fluent-bit");
    world.until(&world.path("networkpolicies", "default.serval"), "it is deleted", Value::is_null);
    world.healthy();
    world.send("PATCH", &policy, json!({"spec": {"egress": [{"action": "Deny"}]}}));
    world.until(&policy, "it is restored", |now| now["spec"] == written["spec"]);
    assert_eq!(world.requests_at_rest(is_write), [] as [Value; 0]);
    let groups: Vec<_> = world
        .requests()
        .into_iter()
        .filter(|r| is_write(r) && r["objectRef"]["resource"] == "networkpolicies")
        .collect();
    assert!(groups.len() >= 5 && groups.iter().all(|request| request["objectRef"]["apiGroup"] == "projectcalico.org"));

    // Enrolling goes through that server too, and what it stores still counts as a host.
    let servalctl = |args: &[&str]| run(tools::serval("servalctl").args(args).env("KUBECONFIG", &admin)).unwrap();
    servalctl(&["enroll", "db-1", "--interface=*", "--label=role=db"]);
    assert_eq!(world.get("/apis/projectcalico.org/v3/hostendpoints/db-1")["metadata"]["labels"]["role"], "db");
    world.until(RESOURCE, "it is counted", |resource| resource["status"]["hosts"] == 1);
    assert!(servalctl(&["hosts"]).contains("db-1  NotConnected"));
    for command in [&["close", "-l", "role=db"][..], &["label", "db-1", "role-", "zone=a"]] {
        assert!(servalctl(command).contains("changed the HostEndpoint db-1"));
    }
    assert!(servalctl(&["close", "-l", "zone=a,!role"]).contains("nothing to change"));
    let closed = world.get("/apis/projectcalico.org/v3/hostendpoints/db-1");
    assert_eq!(
        (&closed["metadata"]["labels"]["serval/forwarding"], &closed["spec"]["profiles"]),
        (&json!("closed"), &Value::Null)
    );
    assert!(servalctl(&["open", "db-1"]).contains("forwarding: closed -> none"));
    servalctl(&["revoke", "db-1"]);
    assert!(servalctl(&["revoke", "db-1", "--delete-endpoint"]).contains("Deleted HostEndpoint"));

    // Frozen, so that requests hang, and then gone.
    server.signal(Signal::STOP).unwrap();
    world.declare(json!({"typhaEndpoint": "192.0.2.1:5473"}));
    world.child("deployments", LEGACY);
    world.until(&world.path("deployments", "serval"), "it is deleted", Value::is_null);
    world.degraded("ResourceUpdateError", "cannot delete NetworkPolicy calico-system/calico-system.serval");
    drop(server);
    world.apply((0..3).map(|host| calico::host_endpoint(V1, &format!("host-{host}"), true)).collect());
    world.until(RESOURCE, "it scales", |resource| resource["status"]["replicas"] == 2);
    world.degraded("ResourceUpdateError", "cannot write NetworkPolicy");

    let _server = api_server.start(&world.cluster);
    world.healthy();
    let policies = world.path("networkpolicies", "");
    let names = |list: &Value| items(&list["items"]).iter().map(|p| p["metadata"]["name"].clone()).collect::<Vec<_>>();
    assert_eq!(names(&world.get(&policies)), ["calico-system.typha-noncluster-host-access"]);
    world.delete(RESOURCE);
    world.until(&policies, "all are deleted", |list| list.is_object() && names(list).is_empty());
}
