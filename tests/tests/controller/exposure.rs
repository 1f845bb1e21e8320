//! The TLSRoute, the Service's settings and a serving Secret of the user's own.

use serde_json::{Value, json};
use serval_tests::installed::{
    calico::{self, minimal_crd, object},
    keys::Pair,
    world::{RESOURCE, World, container, is_write, items},
};

fn gateway(mode: &str) -> Value {
    let tls = json!({"mode": mode, "options": {"example.com/any": "thing"}});
    let spec =
        json!({"gatewayClassName": "any", "listeners": [{"name": "tls", "port": 443, "protocol": "TLS", "tls": tls}]});
    object("gateway.networking.k8s.io/v1", "Gateway", Some("default"), "edge", json!({"spec": spec}))
}

/// Answers as a Gateway's controller would.
fn answer(world: &World, accepted: &str, reason: &str) {
    let route = world.child("tlsroutes", "serval");
    let condition = json!({
        "type": "Accepted", "status": accepted, "reason": reason, "message": "so says the Gateway",
        "observedGeneration": route["metadata"]["generation"], "lastTransitionTime": "2025-01-01T00:00:00Z",
    });
    let parent = json!({"parentRef": route["spec"]["parentRefs"][0], "controllerName": "example.com/edge", "conditions": [condition]});
    world.send("PATCH", &(world.path("tlsroutes", "serval") + "/status"), json!({"status": {"parents": [parent]}}));
}

#[needs::test(install)]
fn a_route_follows_late_crds_and_its_gateway() {
    let world = World::operator();
    let _controller = world.controller();
    let route = json!({"parentRefs": [{"name": "edge", "namespace": "default", "sectionName": "tls"}]});
    world.declare(json!({"route": route}));
    world.degraded("RouteNotAccepted", "the TLSRoute CRD is missing");
    world.child("deployments", "serval");

    // An older cluster's version first.
    world.install_crds(vec![minimal_crd("gateway.networking.k8s.io/v1alpha2", "TLSRoute", "tlsroutes", "Namespaced")]);
    world.until(
        "/apis/gateway.networking.k8s.io/v1alpha2/namespaces/calico-system/tlsroutes/serval",
        "it exists",
        Value::is_object,
    );
    world.cluster.kubectl(&["delete", "crd", "tlsroutes.gateway.networking.k8s.io"]).unwrap();
    calico::GATEWAY_API.install(&world);
    let spec = world.child("tlsroutes", "serval")["spec"].clone();
    assert_eq!(spec["hostnames"], json!(["hosts.example.com"]));
    let backend = &spec["rules"][0]["backendRefs"][0];
    assert_eq!((&backend["name"], &backend["port"]), (&json!("serval"), &json!(443)));

    world.condition("RouteAccepted", "False", "Gateway default/edge does not exist");
    world.apply(vec![gateway("Terminate")]);
    world.condition("RouteAccepted", "False", "no TLS listener named tls in Passthrough mode");
    world.apply(vec![gateway("Passthrough")]);
    world.condition("RouteAccepted", "Unknown", "waiting for Gateway default/edge");
    answer(&world, "False", "NotAllowedByListeners");
    assert_eq!(world.condition("RouteAccepted", "False", "so says the Gateway")["reason"], "NotAllowedByListeners");
    world.degraded("RouteNotAccepted", "refuses the route");
    answer(&world, "True", "Accepted");
    world.condition("RouteAccepted", "True", "");
    world.healthy();

    // An answer about an older route does not count.
    world.declare(json!({"route": route, "endpoint": "https://new.example.com"}));
    world.condition("RouteAccepted", "Unknown", "");
    world.declare(json!({}));
    world.until(&world.path("tlsroutes", "serval"), "it is gone", Value::is_null);
    world.until(RESOURCE, "the condition is gone", |r| {
        items(&r["status"]["conditions"]).iter().all(|c| c["type"] != "RouteAccepted")
    });

    own_settings(&world);
}

fn own_settings(world: &World) {
    let resources = json!({"requests": {"cpu": "1000m"}, "limits": {"memory": "1Gi"}});
    let seccomp = json!({"type": "Localhost", "localhostProfile": "serval/serval.json"});
    let service = json!({"type": "LoadBalancer", "annotations": {"example.com/internal": "true"}});
    world.declare(
        json!({"service": service, "resources": resources, "seccompProfile": seccomp, "servingSecretName": "mine"}),
    );
    world.degraded("ResourceNotFound", "Secret calico-system/mine does not exist");
    let public = Pair::ca("public");
    world.apply(vec![public.issue("other", &["other.example.net"], 90).secret("calico-system", "mine")]);
    world.degraded("CertificateError", "does not name hosts.example.com");
    world.apply(vec![public.issue("mine", &["*.example.com"], 90).secret("calico-system", "mine")]);
    world.healthy();

    let deployment = world.child("deployments", "serval");
    let container = container(&deployment);
    assert_eq!(container["resources"], json!({"requests": {"cpu": "1"}, "limits": {"memory": "1Gi"}}));
    assert_eq!(container["securityContext"]["seccompProfile"], seccomp);
    assert_eq!(deployment["spec"]["template"]["spec"]["volumes"][0]["secret"]["secretName"], "mine");
    assert!(world.get(&world.path("secrets", "serval-key-pair")).is_null());
    let service = world.child("services", "serval");
    assert_eq!(service["spec"]["type"], "LoadBalancer");
    assert_eq!(service["metadata"]["annotations"]["example.com/internal"], "true");
    // The server rewrote 1000m as 1, which must not look like an edit.
    assert_eq!(world.requests_at_rest(is_write), [] as [Value; 0]);

    world.declare(json!({}));
    world.until(&world.path("services", "serval"), "it is plain again", |service| {
        service["spec"]["type"] == "ClusterIP" && service["metadata"]["annotations"].is_null()
    });
}
