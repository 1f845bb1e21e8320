//! The life of a NonClusterHost and of its children.

use rustix::process::Signal;
use serde_json::{Value, json};
use serval_tests::installed::{
    calico::{self, V1},
    http,
    keys::{Pair, decode},
    sandbox::Subnet,
    world::{LEGACY, RESOURCE, World, container, is_routine, is_write, items, text, variables},
};

const TIGERA_STATUS: &str = "/apis/operator.tigera.io/v1/tigerastatuses/non-cluster-hosts";
const CA: &str = "/api/v1/namespaces/serval-system/secrets/serval-ca";
const GATEWAY_OBJECTS: [&str; 9] = [
    "configmaps/serval-ca-bundle",
    "deployments/serval",
    "networkpolicies/calico-system.serval",
    "poddisruptionbudgets/serval",
    "secrets/serval-key-pair",
    "secrets/serval-ticket-secret",
    "secrets/serval-typha-client-certs",
    "services/serval",
    "services/serval-peers",
];
const LEGACY_OBJECTS: [&str; 5] = [
    "configmaps/serval-ca-bundle",
    "deployments/calico-typha-noncluster-host",
    "networkpolicies/calico-system.typha-noncluster-host-access",
    "secrets/serval-typha-server-certs",
    "services/calico-typha-noncluster-host",
];

#[needs::test(install)]
fn apply_flip_flip_back_and_delete_give_exactly_the_expected_objects() {
    let world = World::start("calico-system", &[calico::CALICO_3_32, calico::OPERATOR], &[]);
    let placement = json!({"controlPlaneNodeSelector": {"pool": "infra"}, "imagePullSecrets": [{"name": "pull"}]});
    let installation =
        calico::object("operator.tigera.io/v1", "Installation", None, "default", json!({"spec": placement}));
    world.apply([calico::operator_install(&world.ca), vec![calico::tier(V1), installation]].concat());
    let mut controller = world.controller();

    world.declare(json!({}));
    world.has_exactly(&GATEWAY_OBJECTS);
    check_gateway(&world);
    world.condition("Available", "False", "0 of 1");
    world.run_pods("serval", Subnet::claim().address(1));
    world.condition("Available", "True", "1 of 1");
    world.condition("Progressing", "False", "");
    world.condition("LogsEnabled", "False", "logs are off");
    world.healthy();
    let conditions =
        |object: &Value| items(&object["status"]["conditions"]).iter().take(3).cloned().collect::<Vec<_>>();
    world.until(TIGERA_STATUS, "it mirrors the resource", |status| {
        conditions(status) == conditions(&world.get(RESOURCE))
    });
    world.event("Created", "Deployment calico-system/serval");
    let table = world.cluster.kubectl(&["get", "nonclusterhosts", "--no-headers"]).unwrap();
    assert!(
        table
            .split_whitespace()
            .take(7)
            .eq("tigera-secure Gateway https://hosts.example.com 0 1 True False".split(' '))
    );
    assert!(http::metric(controller.health, "serval_controller_writes_total", r#"kind="Deployment""#) >= 1.0);
    assert!(http::metric(controller.health, "serval_controller_reconciles_total", "success") >= 1.0);

    // At rest it neither writes nor polls: only the Lease, the beacon and the open watches are left.
    let is_work = |request: &Value| !is_routine(request) && request["verb"] != "watch";
    assert_eq!(world.requests_at_rest(is_work), [] as [Value; 0]);

    // A new controller finds nothing to change.
    let versions = || {
        let children =
            GATEWAY_OBJECTS.iter().map(|name| name.split_once('/').unwrap()).map(|(p, name)| world.path(p, name));
        children
            .chain([RESOURCE, CA].map(String::from))
            .map(|path| world.get(&path)["metadata"].clone())
            .collect::<Vec<_>>()
    };
    let before = versions();
    controller.process.signal(Signal::TERM).unwrap();
    assert!(controller.process.wait().unwrap().success());
    controller = world.controller();
    serval_tests::process::eventually("it has reconciled", || {
        http::metric(controller.health, "serval_controller_reconciles_total", "success") >= 1.0
    });
    assert_eq!(versions(), before);

    world.declare(json!({"typhaEndpoint": "192.0.2.1:5473"}));
    world.has_exactly(&LEGACY_OBJECTS);
    check_legacy(&world);
    world.run_pods(LEGACY, Subnet::claim().address(1));
    world.condition("Available", "True", "");
    assert_eq!(world.get(RESOURCE)["status"]["mode"], "Legacy");

    world.declare(json!({}));
    world.has_exactly(&GATEWAY_OBJECTS);
    world.healthy();

    let ca = world.get(CA);
    world.delete(RESOURCE);
    world.has_exactly(&[]);
    world.until(TIGERA_STATUS, "it is gone", Value::is_null);

    // With no controller, the garbage collector does the same.
    world.declare(json!({"typhaEndpoint": "192.0.2.1:5473"}));
    world.has_exactly(&LEGACY_OBJECTS);
    drop(controller);
    world.delete(RESOURCE);
    world.has_exactly(&[]);
    assert_eq!(world.get(CA), ca, "hosts must still trust the next gateway");
    assert!(
        !world.requests().iter().any(|request| is_write(request) && request["objectRef"]["name"] == "calico-typha")
    );
}

fn own_ca(world: &World) -> String {
    text(&world.child("configmaps", "serval-ca-bundle")["data"]["ca.crt"]).to_owned()
}

fn check_gateway(world: &World) {
    let deployment = world.child("deployments", "serval");
    let (template, env) = (&deployment["spec"]["template"], variables(&deployment));
    assert_eq!(env["SERVAL_TYPHA_ENDPOINT"], "calico-typha.calico-system.svc.cluster.local:5473");
    assert_eq!(env["SERVAL_TYPHA_SERVER_NAME"], "typha-server");
    assert!(!env.contains_key("SERVAL_INGESTION_ENDPOINT") && !env.contains_key("KUBERNETES_SERVICE_HOST"));
    assert_eq!(template["spec"]["nodeSelector"], json!({"pool": "infra", "kubernetes.io/os": "linux"}));
    assert_eq!(template["spec"]["imagePullSecrets"], json!([{"name": "pull"}]));
    assert_eq!(template["spec"]["enableServiceLinks"], false);
    assert_eq!(template["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"], "true");
    assert_eq!(template["metadata"]["annotations"]["prometheus.io/port"], "8080");
    assert_eq!(container(&deployment)["securityContext"]["seccompProfile"]["type"], "RuntimeDefault");
    assert_eq!(env["SERVAL_PEERS"], "serval-peers.calico-system.svc.cluster.local:8080");
    let peers = &world.child("services", "serval-peers")["spec"];
    assert_eq!((&peers["clusterIP"], &peers["selector"]), (&json!("None"), &json!({"k8s-app": "serval"})));
    assert_eq!(env["SERVAL_TICKET_SECRET_PATH"], "/etc/serval/tickets/secret");
    let tickets = decode(&world.child("secrets", "serval-ticket-secret")["data"]["secret"]);
    assert!(tickets.len() == 64 && tickets.bytes().all(|byte| byte.is_ascii_hexdigit()));
    // The API server's own check of the restricted standard.
    let mut pod = calico::object("v1", "Pod", None, "probe", json!({"spec": template["spec"]}));
    pod["spec"]["serviceAccountName"] = json!("serval-controller");
    pod["spec"]["serviceAccount"] = Value::Null;
    world.send("POST", "/api/v1/namespaces/serval-system/pods?dryRun=All", pod);

    let (serving, ca) = (Pair::of(&world.child("secrets", "serval-key-pair")), own_ca(world));
    for name in ["hosts.example.com", "serval.calico-system.svc", "serval.calico-system.svc.cluster.local"] {
        assert!(serving.verifies(&ca, &["-x509_strict", "-purpose", "sslserver", "-verify_hostname", name]), "{name}");
    }
    assert!(!serving.verifies(&world.ca.cert, &[]), "a certificate from the operator's CA would open Goldmane");
    let client = Pair::of(&world.child("secrets", "serval-typha-client-certs"));
    assert!(client.verifies(&world.ca.cert, &["-purpose", "sslclient"]));
    assert!(client.names().contains("CN=typha-client\n"));
}

fn check_legacy(world: &World) {
    let deployment = world.child("deployments", LEGACY);
    let (pod, env) = (&deployment["spec"]["template"]["spec"], variables(&deployment));
    assert!(pod["hostNetwork"].is_null() && pod["affinity"].is_null());
    assert_eq!(pod["serviceAccountName"], "calico-typha");
    assert_eq!(pod["terminationGracePeriodSeconds"], 300);
    assert_eq!(deployment["spec"]["strategy"]["rollingUpdate"], json!({"maxUnavailable": 1, "maxSurge": "100%"}));
    assert_eq!(deployment["spec"]["template"]["metadata"]["labels"]["k8s-app"], LEGACY);
    assert_eq!((env["TYPHA_CLIENTCN"], env["TYPHA_HEALTHHOST"]), ("typha-client-noncluster-host", "0.0.0.0"));
    assert!(!env.contains_key("KUBERNETES_SERVICE_HOST") && container(&deployment)["envFrom"].is_null());
    for absent in ["hostPort", "localhost\"", "\"typha-certs\""] {
        assert!(!pod.to_string().contains(absent), "{absent}");
    }
    let serving = Pair::of(&world.child("secrets", "serval-typha-server-certs"));
    assert!(serving.verifies(&own_ca(world), &["-verify_ip", "192.0.2.1"]));
    assert!(serving.names().contains("CN=typha-server-noncluster-host\n"));
}

#[needs::test(install)]
fn children_are_restored_and_keys_are_renewed() {
    let world = World::operator();
    world.apply(vec![calico::tier(V1)]);
    let _controller = world.controller();
    world.declare(json!({}));
    world.has_exactly(&GATEWAY_OBJECTS);

    let open = json!({"spec": {"ingress": [{"action": "Allow"}]}});
    let other_port = json!({"spec": {"ports": [{"name": "https", "port": 444}]}});
    for (plural, name, edit, field) in [
        (
            "deployments",
            "serval",
            json!({"spec": {"template": {"spec": {"enableServiceLinks": true}}}}),
            "/spec/template",
        ),
        ("services", "serval", json!({"spec": {"selector": {"one": "more"}}}), "/spec/selector"),
        ("services", "serval", other_port, "/spec/ports"),
        ("poddisruptionbudgets", "serval", json!({"metadata": {"labels": null}}), "/metadata/labels"),
        ("configmaps", "serval-ca-bundle", json!({"data": {"typha-ca.crt": "junk"}}), "/data"),
        ("networkpolicies", "calico-system.serval", open, "/spec"),
    ] {
        let (path, before) = (world.path(plural, name), world.child(plural, name));
        world.send("PATCH", &path, edit);
        world.until(&path, &format!("{field} is restored"), |now| now.pointer(field) == before.pointer(field));
    }
    world.event("Restored", "Service calico-system/serval");
    world.healthy();

    for (plural, name) in GATEWAY_OBJECTS.iter().map(|name| name.split_once('/').unwrap()) {
        world.child(plural, name);
        world.delete(&world.path(plural, name));
    }
    world.has_exactly(&GATEWAY_OBJECTS);

    // Right in every way but the 20 days that are left.
    let (path, deployment) = (world.path("secrets", "serval-typha-client-certs"), world.path("deployments", "serval"));
    let (kept, due) = (world.ca.issue("typha-client", &[], 40), world.ca.issue("typha-client", &[], 20));
    world.send("PATCH", &path, json!({"data": kept.data()}));
    world.settle();
    assert_eq!(world.get(&path)["data"], kept.data());
    let template = world.get(&deployment)["spec"]["template"].clone();
    world.send("PATCH", &path, json!({"data": due.data()}));
    let renewed = world.until(&path, "it is renewed", |secret| secret["data"] != due.data());
    let in_300_days = (time::OffsetDateTime::now_utc() + time::Duration::days(300)).unix_timestamp().to_string();
    assert!(Pair::of(&renewed).verifies(&world.ca.cert, &["-attime", &in_300_days]));
    world.until(&deployment, "the pods roll", |deployment| deployment["spec"]["template"] != template);

    world.declare(json!({"endpoint": "https://[2001:db8::1]:8443"}));
    let ca = own_ca(&world);
    let serving = world.path("secrets", "serval-key-pair");
    world.until(&serving, "it names the new host", |secret| {
        Pair::of(secret).verifies(&ca, &["-verify_ip", "2001:db8::1"])
    });

    // Orphans are the user's to keep.
    world.delete(&format!("{RESOURCE}?propagationPolicy=Orphan"));
    world.until(RESOURCE, "it is gone", Value::is_null);
    world.settle();
    world.has_exactly(&GATEWAY_OBJECTS);
}
