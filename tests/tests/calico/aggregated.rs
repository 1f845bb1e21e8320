//! Policy through Calico's real aggregated API server.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};
use serval_tests::{
    installed::{
        calico::{self, Crds, V1, V3, object},
        keys::Pair,
        world::{LEGACY, RESOURCE, World, is_write, items},
    },
    process::{Process, eventually, free_port, run},
    tools,
};
use tempfile::TempDir;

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
    let mut command = tools::calico(version, "apiserver");
    // The aggregator vouches for the caller with a client certificate, and Calico then checks the tier for that caller.
    let (dir, front) = (TempDir::new().unwrap(), Pair::ca("front-proxy"));
    let proxy = front.issue("aggregator", &[], 1);
    let flags = [
        ("requestheader-client-ca-file", &front.cert),
        ("proxy-client-cert-file", &proxy.cert),
        ("proxy-client-key-file", &proxy.key),
    ];
    let files = flags.map(|(flag, content)| {
        fs::write(dir.path().join(flag), content).unwrap();
        format!("--{flag}={}", dir.path().join(flag).display())
    });
    let mut flags: Vec<_> = files.iter().map(String::as_str).collect();
    flags.extend(["--requestheader-username-headers=X-Remote-User", "--requestheader-group-headers=X-Remote-Group"]);
    let mut world = World::start("calico-system", &[crds], &flags);
    world.calico = V3;

    let (port, admin) = (free_port(), world.cluster.kubeconfig.clone());
    command.current_dir(&dir).env("DATASTORE_TYPE", "kubernetes").env("KUBECONFIG", &admin);
    command.args(["--bind-address=127.0.0.1", &format!("--secure-port={port}"), "--cert-dir=."]);
    command
        .args(["", "authentication-", "authorization-"].map(|role| format!("--{role}kubeconfig={}", admin.display())));
    let mut start = |world: &World| {
        let server = Process::spawn("calico-apiserver", &mut command).unwrap();
        eventually("v3 is served", || world.get("/apis/projectcalico.org/v3/tiers").is_object());
        server
    };
    let registration = json!({"spec": {
        "group": "projectcalico.org",
        "version": "v3",
        "service": {"namespace": "calico-system", "name": "calico-api", "port": port},
        "insecureSkipTLSVerify": true,
        "groupPriorityMinimum": 1500,
        "versionPriority": 200,
    }});
    world.apply(calico::operator_install(&world.ca));
    world.apply(vec![
        object(
            "v1",
            "Service",
            Some("calico-system"),
            "calico-api",
            json!({"spec": {"type": "ExternalName", "externalName": "localhost"}}),
        ),
        object("apiregistration.k8s.io/v1", "APIService", None, "v3.projectcalico.org", registration),
    ]);
    let server = start(&world);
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

    let _server = start(&world);
    world.healthy();
    let policies = world.path("networkpolicies", "");
    let names = |list: &Value| items(&list["items"]).iter().map(|p| p["metadata"]["name"].clone()).collect::<Vec<_>>();
    assert_eq!(names(&world.get(&policies)), ["calico-system.typha-noncluster-host-access"]);
    world.delete(RESOURCE);
    world.until(&policies, "all are deleted", |list| list.is_object() && names(list).is_empty());
}
