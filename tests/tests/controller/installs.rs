//! Each way of installing Calico, and what the gateway takes from it.

use serde_json::{Value, json};
use serval_tests::installed::{
    calico::{self, V3, config_map},
    keys::Pair,
    world::{LEGACY, RESOURCE, World, items, text, variables},
};

/// Waits until the gateway has this variable, or lacks it.
#[track_caller]
fn with_variable(world: &World, name: &str, value: Option<&str>) -> Value {
    let path = world.path("deployments", "serval");
    world.until(&path, &format!("{name} is {value:?}"), |d| d.is_object() && variables(d).get(name).copied() == value)
}

#[track_caller]
fn with_egress(world: &World, policy: &str, destination: Value) {
    let has = |policy: &Value| items(&policy["spec"]["egress"]).iter().any(|rule| rule["destination"] == destination);
    world.until(&world.path("networkpolicies", policy), &format!("it allows {destination}"), has);
}

#[needs::test(install)]
fn manifest_then_kubespray_in_kube_system() {
    let world = World::start("kube-system", &[calico::CALICO_3_30], &[]);
    let host_only = json!({"KUBERNETES_SERVICE_HOST": "localhost", "KUBERNETES_SERVICE_PORT": "6443"});
    world.apply(
        [
            calico::typha("kube-system", &[], &[]),
            vec![config_map("kube-system", "kubernetes-services-endpoint", host_only)],
        ]
        .concat(),
    );
    let _controller = world.controller();
    world.declare(json!({}));
    world.has_exactly(&[
        "configmaps/serval-ca-bundle",
        "deployments/serval",
        "networkpolicies/default.serval",
        "poddisruptionbudgets/serval",
        "secrets/serval-key-pair",
        "secrets/serval-ticket-secret",
        "services/serval",
        "services/serval-peers",
    ]);
    world.healthy();
    let plain = with_variable(&world, "SERVAL_TYPHA_PLAINTEXT", Some("true"));
    let towards_typha: Vec<_> =
        variables(&plain).into_keys().filter(|name| name.contains("TYPHA") || name.contains("KUBE")).collect();
    assert_eq!(towards_typha, ["SERVAL_TYPHA_ENDPOINT", "SERVAL_TYPHA_PLAINTEXT"]);

    let for_pods =
        json!({"KUBERNETES_SERVICE_HOST_POD_NETWORK": "192.0.2.9", "KUBERNETES_SERVICE_PORT_POD_NETWORK": "7443"});
    world.send("PATCH", &world.path("configmaps", "kubernetes-services-endpoint"), json!({"data": for_pods}));
    assert_eq!(
        variables(&with_variable(&world, "KUBERNETES_SERVICE_HOST", Some("192.0.2.9")))["KUBERNETES_SERVICE_PORT"],
        "7443"
    );
    with_egress(&world, "default.serval", json!({"nets": ["192.0.2.9/32"], "ports": [7443]}));

    // Half of TLS is never taken for none.
    world.apply(calico::typha("kube-system", &[("TYPHA_CLIENTCN", "typha-client")], &[]));
    world.degraded("ResourceValidationError", "Typha's TLS settings are incomplete");

    let client = world.ca.issue("typha-client", &[], 365);
    world.apply([calico::kubespray_typha(&world.ca), vec![client.secret("kube-system", "typha-client")]].concat());
    let secure = with_variable(&world, "SERVAL_TYPHA_SERVER_NAME", Some("typha-server-1"));
    assert!(!variables(&secure).contains_key("SERVAL_TYPHA_PLAINTEXT"));
    assert_eq!(world.child("secrets", "serval-typha-client-certs")["data"], client.data());
    assert!(text(&world.child("configmaps", "serval-ca-bundle")["data"]["typha-ca.crt"]).contains(&world.ca.cert));
    let rotated = world.ca.issue("typha-client", &[], 365);
    world.apply(vec![rotated.secret("kube-system", "typha-client")]);
    world.until(&world.path("secrets", "serval-typha-client-certs"), "the copy follows", |copy| {
        copy["data"] == rotated.data()
    });
    world.healthy();

    world.declare(json!({"typhaEndpoint": "192.0.2.1:5473"}));
    let legacy = world.child("deployments", LEGACY);
    assert_eq!(variables(&legacy)["KUBERNETES_SERVICE_HOST"], "192.0.2.9");
    assert!(!legacy["spec"].to_string().contains("hostPath"), "that folder holds the cluster's keys");
}

#[needs::test(install)]
fn the_operator_with_v3_crds_and_certificates_of_the_users_own() {
    let mut world = World::start("calico-system", &[calico::CALICO_V3], &[]);
    world.calico = V3;
    let (own, uri) = (Pair::ca("own"), "spiffe://example.com/felix");
    let node = own.issue("felix", &[uri], 365);
    world.apply(calico::operator_typha(&own, ("TYPHA_CLIENTURISAN", uri)));
    world.apply(vec![
        world.ca.secret("tigera-operator", "tigera-ca-private"),
        node.secret("calico-system", "node-certs"),
    ]);
    world.apply((0..3).map(|host| calico::host_endpoint(V3, &format!("host-{host}"), true)).collect());
    let _controller = world.controller();
    world.declare(json!({}));
    world.healthy();
    world.until(RESOURCE, "it is scaled", |resource| resource["status"]["replicas"] == 2);
    assert_eq!(
        world.child("secrets", "serval-typha-client-certs")["data"],
        node.data(),
        "Typha does not trust the operator's CA"
    );

    world.apply(calico::operator_typha(&world.ca, ("TYPHA_CLIENTURISAN", uri)));
    let path = world.path("secrets", "serval-typha-client-certs");
    let issued = Pair::of(&world.until(&path, "it is issued", |secret| secret["data"] != node.data()));
    assert!(
        issued.verifies(&world.ca.cert, &["-purpose", "sslclient"]) && issued.names().contains(&format!("URI:{uri}"))
    );

    assert_eq!(world.child("networkpolicies", "default.serval")["spec"]["tier"], "default");
    world.apply(vec![calico::tier(V3)]);
    assert_eq!(world.child("networkpolicies", "calico-system.serval")["spec"]["tier"], "calico-system");
    world.until(&world.path("networkpolicies", "default.serval"), "it is gone", Value::is_null);

    let for_pods = json!({"KUBERNETES_SERVICE_HOST_POD_NETWORK": "api.example.com", "KUBERNETES_SERVICE_PORT_POD_NETWORK": "7443"});
    world.apply(vec![config_map("tigera-operator", "kubernetes-services-endpoint", for_pods)]);
    with_variable(&world, "KUBERNETES_SERVICE_HOST", Some("api.example.com"));
    with_egress(&world, "calico-system.serval", json!({"ports": [7443]}));

    with_variable(&world, "SERVAL_TIGERA_ISSUER_CA_BUNDLE_PATH", None);
    world.declare(json!({"acceptTigeraTokens": true}));
    with_variable(&world, "SERVAL_TIGERA_ISSUER_CA_BUNDLE_PATH", Some("/etc/serval/ca-bundle/typha-ca.crt"));
    logs(&world);
}

fn logs(world: &World) {
    let (fluent_bit, admission) = ("calico-fluent-bit-http-input", "calico-system.serval-fluent-bit");
    world.apply(vec![calico::service("calico-system", fluent_bit, 9880)]);
    let url = "https://calico-fluent-bit-http-input.calico-system.svc.cluster.local:9880";
    let deployment = with_variable(world, "SERVAL_INGESTION_ENDPOINT", Some(url));
    let env = variables(&deployment);
    assert_eq!(env["SERVAL_INGESTION_CLIENT_CERT_PATH"], env["SERVAL_TYPHA_CLIENT_CERT_PATH"]);
    with_egress(world, "calico-system.serval", json!({"services": {"namespace": "calico-system", "name": fluent_bit}}));
    let rule = world.child("networkpolicies", admission)["spec"]["ingress"][0].clone();
    assert_eq!(
        (&rule["source"]["selector"], &rule["destination"]["ports"]),
        (&json!("k8s-app == 'serval'"), &json!([9880]))
    );
    world.condition("LogsEnabled", "True", url);
    world.delete(&world.path("services", fluent_bit));
    world.until(&world.path("networkpolicies", admission), "it is gone", Value::is_null);

    let receiver =
        json!({"url": "https://in.logging.svc:9880", "caConfigMapName": "log-ca", "clientSecretName": "log-client"});
    let beacon = "/api/v1/namespaces/serval-system/serviceaccounts/serval-beacon";
    let tells = |value: &str| world.until(beacon, value, |it| it["metadata"]["labels"]["serval/flow-logs"] == value);
    tells("Disabled-30");
    let denied = |value: &str| {
        world.until(beacon, value, |it| it["metadata"]["labels"]["serval/denied-connections"] == value);
    };
    denied("End");
    world.declare(json!({"flowLogs": "Denied", "deniedConnections": "Keep"}));
    denied("Keep");
    world.degraded("FlowLogsUndeliverable", "set spec.logReceiver");
    tells("Denied-30");
    world.declare(json!({"logReceiver": receiver}));
    world.degraded("ResourceNotFound", "ConfigMap calico-system/log-ca does not exist");
    world.apply(vec![config_map("calico-system", "log-ca", json!({"ca.crt": world.ca.cert}))]);
    world.degraded("ResourceNotFound", "Secret calico-system/log-client does not exist");
    world.apply(vec![world.ca.issue("logs", &[], 90).secret("calico-system", "log-client")]);
    with_variable(world, "SERVAL_INGESTION_CLIENT_KEY_PATH", Some("/etc/serval/log-client/tls.key"));
    with_egress(world, "calico-system.serval", json!({"services": {"namespace": "logging", "name": "in"}}));
    world.healthy();
}
