//! Missing inputs, other owners and failing APIs: each is reported, stalls nothing else, and clears by itself.

use std::net::TcpListener;

use serde_json::{Value, json};
use serval_tests::{
    installed::{
        calico::{self, V1, object},
        http,
        keys::Pair,
        sandbox::Subnet,
        world::{LEGACY, RESOURCE, World, is_write, items, text},
    },
    process::eventually,
};

#[needs::test(install)]
fn whatever_is_missing_is_named_with_its_remedy_and_clears_by_itself() {
    let mut world = World::start("calico-system", &[], &[]);
    let _controller = world.controller();
    world.declare(json!({}));
    world.degraded("ResourceNotFound", "Deployment calico-system/calico-typha does not exist: enable Typha");
    world.condition("Degraded", "True", "NetworkPolicy CRD is missing; install Calico's CRDs");
    world.condition("Degraded", "True", "HostEndpoint CRD is missing");
    world.condition("Available", "False", "no Deployment");
    assert!(world.get(RESOURCE)["status"]["hosts"].is_null());
    world.event("ResourceNotFound", "calico-typha");
    let is_asking = |request: &Value| request["verb"] == "list" || is_write(request);
    assert_eq!(world.requests_at_rest(is_asking), [] as [Value; 0], "a missing CRD is waited for, not polled");

    world.apply(calico::operator_typha(&world.ca, ("TYPHA_CLIENTCN", "typha-client")));
    world.condition(
        "Degraded",
        "True",
        "create the TLS Secret calico-system/typha-client with a certificate for CN typha-client",
    );
    for (pair, cause) in [
        (world.ca.issue("someone-else", &[], 90), "node-certs: it is for CN someone-else"),
        (world.ca.issue("typha-client", &[], -1), "node-certs: its certificate expired on"),
        (Pair::ca("other").issue("typha-client", &[], 90), "node-certs: Typha does not trust its issuer"),
    ] {
        world.apply(vec![pair.secret("calico-system", "node-certs")]);
        world.condition("Degraded", "True", cause);
    }
    assert!(world.get(&world.path("deployments", "serval")).is_null());
    world.apply(vec![world.ca.issue("typha-client", &[], 90).secret("calico-system", "node-certs")]);
    let deployment = world.child("deployments", "serval");

    calico::CALICO_3_32.install(&world);
    calico::OPERATOR.install(&world);
    world.healthy();
    world.child("networkpolicies", "default.serval");
    world.until("/apis/operator.tigera.io/v1/tigerastatuses/non-cluster-hosts", "it has status", |s| {
        s["status"].is_object()
    });

    // Losing an input tears nothing down.
    world.delete(&world.path("deployments", "calico-typha"));
    world.degraded("ResourceNotFound", "calico-typha does not exist");
    let now = world.child("deployments", "serval");
    assert_eq!((&now["metadata"]["uid"], &now["spec"]), (&deployment["metadata"]["uid"], &deployment["spec"]));

    world.restart_api_server(|| {});
    world.apply(calico::operator_typha(&world.ca, ("TYPHA_CLIENTCN", "typha-client")));
    world.healthy();

    // A broken CA is never replaced unasked.
    let ca = "/api/v1/namespaces/serval-system/secrets/serval-ca";
    let data = world.get(ca)["data"].clone();
    world.send("PATCH", ca, json!({"data": {"tls.key": world.ca.data()["tls.key"]}}));
    world.degraded(
        "CertificateError",
        "serval-system/serval-ca: its key does not belong to its certificate; restore it",
    );
    world.send("PATCH", ca, json!({"data": data}));
    world.healthy();

    let waiting = json!({"waiting": {"reason": "CreateContainerError", "message": "cannot load seccomp profile"}});
    let status =
        json!({"name": "serval", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": waiting});
    eventually("there is a pod", || !world.pods("serval").is_empty());
    let pod = world.path("pods", text(&world.pods("serval")[0]["metadata"]["name"]));
    world.send("PATCH", &format!("{pod}/status"), json!({"status": {"containerStatuses": [status]}}));
    world.degraded("ResourceNotReady", "cannot load seccomp profile");
}

#[needs::test(install)]
fn other_owners_are_reported_and_left_alone() {
    let world = World::operator();
    let owned_by = |owner: &Value, mut object: Value| {
        let (api_version, kind, metadata) = (&owner["apiVersion"], &owner["kind"], &owner["metadata"]);
        let reference = json!({"apiVersion": api_version, "kind": kind, "name": metadata["name"], "uid": metadata["uid"], "controller": true});
        object["metadata"]["ownerReferences"] = json!([reference]);
        object
    };
    world.declare(json!({}));
    let operators =
        world.ca.issue("typha-server-noncluster-host", &[], 825).secret("calico-system", "typha-certs-noncluster-host");
    world.apply(vec![
        owned_by(&world.child("deployments", "calico-typha"), calico::service("calico-system", "serval", 80)),
        // As the Enterprise operator would own it.
        owned_by(&world.get(RESOURCE), calico::service("calico-system", LEGACY, 80)),
        operators,
    ]);
    let theirs = [("services", "serval"), ("services", LEGACY), ("secrets", "typha-certs-noncluster-host")];
    let snapshot = || theirs.map(|(plural, name)| world.child(plural, name));
    let before = snapshot();

    let _controller = world.controller();
    world.degraded("ResourceOwnedElsewhere", "Service calico-system/serval belongs to Deployment calico-typha");
    world.condition("Degraded", "True", &format!("Service calico-system/{LEGACY} is managed by something else"));
    world.child("deployments", "serval");

    world.declare(json!({"typhaEndpoint": "typha.example.com:5473"}));
    world.has_exactly(&[
        "configmaps/serval-ca-bundle",
        "deployments/calico-typha-noncluster-host",
        "networkpolicies/default.typha-noncluster-host-access",
    ]);
    let volumes = world.child("deployments", LEGACY)["spec"]["template"]["spec"]["volumes"].clone();
    assert!(items(&volumes).iter().any(|volume| volume["secret"]["secretName"] == "typha-certs-noncluster-host"));
    assert_eq!(snapshot(), before);

    world.delete(&world.path("services", "serval"));
    let handover = json!({"metadata": {"labels": {"app.kubernetes.io/managed-by": "serval-controller"}}});
    world.send("PATCH", &world.path("services", LEGACY), handover);
    world.healthy();

    // As an operator does that deletes the legacy objects on every reconcile.
    for _ in 0..3 {
        world.delete(&world.path("deployments", LEGACY));
        world.child("deployments", LEGACY);
    }
    world.degraded("ResourceKeepsChanging", &format!("something keeps deleting Deployment calico-system/{LEGACY}"));
}

#[needs::test(install)]
fn a_policy_that_cannot_be_written_or_deleted_stalls_nothing_else() {
    let world = World::operator();
    let controller = world.controller();
    // What a cluster has while Calico's API server is down.
    let spec = json!({
        "group": "projectcalico.org",
        "version": "v3",
        "service": {"namespace": "calico-system", "name": "calico-api"},
        "insecureSkipTLSVerify": true,
        "groupPriorityMinimum": 1500,
        "versionPriority": 200,
    });
    let registration =
        object("apiregistration.k8s.io/v1", "APIService", None, "v3.projectcalico.org", json!({"spec": spec}));
    let path = "/apis/apiregistration.k8s.io/v1/apiservices/v3.projectcalico.org";

    world.apply(vec![registration.clone()]);
    world.declare(json!({}));
    world.degraded("ResourceUpdateError", "cannot write NetworkPolicy calico-system/default.serval");
    world.run_pods("serval", Subnet::claim().address(1));
    world.condition("Available", "True", "");
    world.delete(path);
    world.healthy();
    world.child("networkpolicies", "default.serval");

    world.apply(vec![registration]);
    world.declare(json!({"typhaEndpoint": "192.0.2.1:5473"}));
    world.degraded("ResourceUpdateError", "cannot delete NetworkPolicy calico-system/default.serval");
    world.child("deployments", LEGACY);
    world.until(&world.path("deployments", "serval"), "it is gone", Value::is_null);
    world.delete(path);
    world.healthy();

    // A write that hangs: the API server waits on a webhook that never answers.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let webhook = json!({
        "name": "silent.example.com",
        "clientConfig": {"url": format!("https://{}/", silent.local_addr().unwrap())},
        "rules": [{"apiGroups": ["crd.projectcalico.org"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["networkpolicies"]}],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
        "failurePolicy": "Ignore",
    });
    // The API server gives up on a handshake as soon as the controller would, so it is made to wait twice.
    let (admission, webhooks) = ("admissionregistration.k8s.io/v1", json!({"webhooks": [webhook]}));
    world.apply(vec![
        object(admission, "MutatingWebhookConfiguration", None, "silent", webhooks.clone()),
        object(admission, "ValidatingWebhookConfiguration", None, "silent", webhooks),
        calico::host_endpoint(V1, "a", true),
    ]);
    world.until(RESOURCE, "the host is counted", |resource| resource["status"]["hosts"] == 1);
    world.declare(json!({}));
    world.child("deployments", "serval");
    world.degraded("ResourceUpdateError", "default.serval: no answer within 10s");
    assert!(http::metric(controller.health, "serval_controller_writes_total", r#"result="timeout""#) >= 1.0);
}
