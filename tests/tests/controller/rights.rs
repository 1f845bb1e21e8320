//! What each shipped identity may and may not do, asked of the API server with that identity's own token.

use std::path::Path;

use serde_json::{Value, json};
use serval_tests::{
    cluster::write_kubeconfig,
    installed::{
        keys::decode,
        world::{World, items, list, text},
    },
    process::run,
};

use crate::printing::servalctl;

/// Each request is `verb resource[.group][/subresource] [name] [@namespace]`.
fn check(world: &World, kubeconfig: &Path, allowed: &[&str], denied: &[&str]) {
    let requests = || allowed.iter().chain(denied);
    let review = |request: &&str| {
        let (request, namespace) = request.split_once(" @").unwrap_or((request, ""));
        let words: Vec<_> = request.split(' ').collect();
        let (resource, subresource) = words[1].split_once('/').unwrap_or((words[1], ""));
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        let attributes = json!({
            "verb": words[0], "group": group, "resource": resource, "subresource": subresource,
            "name": words.get(2), "namespace": namespace,
        });
        json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": {"resourceAttributes": attributes}})
    };
    let file = world.cluster.dir().join("reviews.json");
    std::fs::write(&file, list(requests().map(review).collect())).unwrap();
    let mut kubectl = world.cluster.kubectl_command(kubeconfig).unwrap();
    let verdicts =
        run(kubectl.args(["create", "--validate=false", "-o", "jsonpath={.status.allowed} ", "-f"]).arg(file)).unwrap();
    let verdicts: Vec<_> = verdicts.split_whitespace().collect();
    assert_eq!(verdicts.len(), requests().count());
    for (request, verdict) in requests().zip(verdicts) {
        assert_eq!(verdict == "true", allowed.contains(request), "{request}");
    }
}

#[needs::test(install)]
fn each_identity_has_only_its_own_rights() {
    let world = World::start("calico-system", &[], &[]);
    host(&world);
    gateway(&world);
    controller(&world);
    groups(&world);
}

/// The rights of groups come only with their flag, and only to the controller and the groups' strings.
fn groups(world: &World) {
    let controller = world.kubeconfig("serval-system", "serval-controller");
    let controllers = [
        "create serviceaccounts @serval-hosts",
        "get secrets a @serval-hosts",
        "create hostendpoints.crd.projectcalico.org",
        "delete hostendpoints.projectcalico.org a",
        "list nodes",
        "patch hostclaims.serval.internal/status a",
    ];
    let claiming = ["create hostclaims.serval.internal"];
    let nobodys = [
        "update hostgroups.serval.internal a",
        "patch hostclaims.serval.internal a",
        "get secrets a @serval-groups",
        "impersonate serviceaccounts a @serval-groups",
        "create serviceaccounts/token a @serval-groups",
        "patch hostendpoints.crd.projectcalico.org a",
    ];
    check(world, &controller, &[], &controllers);
    world.cluster.apply(&servalctl(&["manifests", "--host-groups"]).unwrap()).unwrap();
    world.cluster.kubectl(&["create", "serviceaccount", "-n=serval-groups", "web"]).unwrap();
    check(world, &controller, &controllers, &[&nobodys[..], &claiming].concat());
    for (namespace, account) in [("calico-system", "serval"), ("serval-hosts", "tigera-noncluster-host")] {
        check(world, &world.kubeconfig(namespace, account), &[], &[&controllers[..], &nobodys, &claiming].concat());
    }
    let hosts = ["get nonclusterhosts.operator.tigera.io/tunnel", "get configmaps a @serval-hosts", "get nodes a"];
    check(world, &world.kubeconfig("serval-groups", "web"), &claiming, &[&controllers[..], &nobodys, &hosts].concat());
}

fn host(world: &World) {
    let path = "/api/v1/namespaces/serval-hosts/secrets/tigera-noncluster-host";
    let secret = world.until(path, "it holds a token", |secret| secret["data"]["token"].is_string());
    let kubeconfig = world.cluster.dir().join("host.kubeconfig");
    write_kubeconfig(&kubeconfig, &world.cluster.url, &world.cluster.ca(), &decode(&secret["data"]["token"])).unwrap();
    let allowed = [
        "get clusterinformations.crd.projectcalico.org default",
        "get felixconfigurations.crd.projectcalico.org node.a",
        "list felixconfigurations.projectcalico.org",
        "list ippools.crd.projectcalico.org",
        "get nodes a",
        "get nonclusterhosts.operator.tigera.io/tunnel",
        "create flowlogs.linseed.tigera.io",
        "create dnslogs.linseed.tigera.io",
        "create policyactivity.linseed.tigera.io",
        "create certificatesigningrequests.certificates.k8s.io",
        "watch certificatesigningrequests.certificates.k8s.io",
        "get configmaps an-envelope @serval-hosts",
        "get configmaps serval-directions @serval-system",
    ];
    let denied = [
        "create hostendpoints.crd.projectcalico.org",
        "update hostendpoints.crd.projectcalico.org a",
        "patch hostendpoints.crd.projectcalico.org a",
        "delete hostendpoints.crd.projectcalico.org a",
        "create hostendpoints.projectcalico.org",
        "update hostendpoints.projectcalico.org a",
        "patch hostendpoints.projectcalico.org a",
        "update felixconfigurations.crd.projectcalico.org default",
        "create globalnetworkpolicies.crd.projectcalico.org",
        "get secrets typha-certs-noncluster-host @calico-system",
        "get secrets node-certs-noncluster-host @calico-system",
        "get secrets serval-ca @serval-system",
        "get secrets serval-ca-rotation @serval-system",
        "patch configmaps serval-directions @serval-system",
        "delete configmaps serval-directions @serval-system",
        "get configmaps serval-inventory-0 @serval-system",
        "get nonclusterhosts.operator.tigera.io/policy tigera-secure",
        "list secrets @serval-hosts",
        "patch serviceaccounts serval-beacon @serval-system",
        "get configmaps tigera-ca-bundle @calico-system",
        "list pods",
        "list nodes",
        "list serviceaccounts",
        "get nodes/proxy a",
        "delete certificatesigningrequests.certificates.k8s.io a",
        "update certificatesigningrequests.certificates.k8s.io/approval a",
        "update nonclusterhosts.operator.tigera.io tigera-secure",
        "list configmaps @serval-hosts",
        "watch configmaps @serval-hosts",
        "deletecollection configmaps @serval-hosts",
        "create configmaps @serval-hosts",
        "get secrets a @serval-hosts",
        "get nonclusterhosts.operator.tigera.io/hosts tigera-secure",
        "create serviceaccounts/token another @serval-hosts",
        "create serviceaccounts/token tigera-noncluster-host @kube-system",
        "impersonate serviceaccounts another @serval-hosts",
        "create events @serval-hosts",
        "create events.events.k8s.io @serval-hosts",
        "patch configmaps serval-break-glass @serval-system",
    ];
    check(world, &kubeconfig, &allowed, &denied);
    let mint = |namespace, account| {
        run(world.cluster.kubectl_command(&kubeconfig).unwrap().args(["create", "token", "-n", namespace, account]))
    };
    mint("serval-hosts", "tigera-noncluster-host").unwrap();
    assert!(mint("serval-system", "serval-controller").unwrap_err().contains("forbidden"));
}

fn gateway(world: &World) {
    let kubeconfig = world.kubeconfig("calico-system", "serval");
    let allowed = [
        "create tokenreviews.authentication.k8s.io",
        "create subjectaccessreviews.authorization.k8s.io",
        "impersonate serviceaccounts a @serval-hosts",
        "watch serviceaccounts @serval-hosts",
        "impersonate uids.authentication.k8s.io a",
        "impersonate userextras.authentication.k8s.io/authentication.kubernetes.io/credential-id a",
    ];
    let wider = ["impersonate users admin", "impersonate groups staff", "impersonate serviceaccounts a @kube-system"];
    let denied = [
        "impersonate userextras.authentication.k8s.io/scopes a",
        "list hostendpoints.crd.projectcalico.org",
        "list networkpolicies.projectcalico.org",
        "get clusterinformations.crd.projectcalico.org default",
        "list pods",
        "list serviceaccounts @kube-system",
        "create events @serval-hosts",
        "create events.events.k8s.io @serval-hosts",
        "patch serviceaccounts serval-beacon @serval-system",
        "get secrets serval-key-pair @calico-system",
        "create serviceaccounts/token tigera-noncluster-host @serval-hosts",
    ];
    check(world, &kubeconfig, &allowed, &[&denied[..], &wider].concat());
    world.cluster.apply(&servalctl(&["manifests", "--impersonate-anyone"]).unwrap()).unwrap();
    let may = || {
        run(world.cluster.kubectl_command(&kubeconfig).unwrap().args(["--as=someone", "get", "--raw", "/version"]))
            .is_ok()
    };
    serval_tests::process::eventually("the wider role applies", may);
    check(world, &kubeconfig, &wider, &denied);
}

fn controller(world: &World) {
    let denied = [
        "escalate clusterroles.rbac.authorization.k8s.io",
        "bind clusterroles.rbac.authorization.k8s.io",
        "create rolebindings.rbac.authorization.k8s.io @calico-system",
        "impersonate serviceaccounts a @serval-hosts",
        "impersonate users admin",
        "list secrets",
        "get secrets a @kube-system",
        "list secrets @serval-hosts",
        "list secrets @tigera-operator",
        "patch secrets typha-certs-noncluster-host @calico-system",
        "create secrets another @calico-system",
        "delete secrets serval-ca @serval-system",
        "patch secrets serval-ca-rotation @serval-system",
        "patch clusterinformations.crd.projectcalico.org default",
        "create serviceaccounts/token serval-inspector @serval-system",
        "create serviceaccounts/token serval-flow-reader @serval-system",
        "patch deployments.apps calico-typha @calico-system",
        "patch deployments.apps/scale calico-typha @calico-system",
        "update hostendpoints.crd.projectcalico.org a",
        "create tiers.projectcalico.org",
        "create globalnetworkpolicies.crd.projectcalico.org",
        "patch globalnetworkpolicies.projectcalico.org a",
        "delete globalnetworksets.crd.projectcalico.org a",
        "update networkpolicies.crd.projectcalico.org a @team",
        "create networksets.projectcalico.org @team",
        "delete stagednetworkpolicies.crd.projectcalico.org a @team",
        "list networkpolicies.networking.k8s.io",
        "delete validatingadmissionpolicybindings.admissionregistration.k8s.io serval-valid-policies",
        "patch serviceaccounts serval-viewer @serval-system",
        "create serviceaccounts/token serval-beacon @serval-system",
        "patch configmaps another @serval-system",
        "patch events.events.k8s.io a @serval-hosts",
        "delete events.events.k8s.io a @serval-hosts",
        "create events.events.k8s.io @kube-system",
        "create pods/proxy a @calico-system",
        "get pods/proxy a @kube-system",
        "create serviceaccounts/token a @serval-hosts",
        "approve signers.certificates.k8s.io kubernetes.io/kube-apiserver-client",
    ];
    let allowed = [
        "patch deployments.apps serval @calico-system",
        "patch serviceaccounts serval-beacon @serval-system",
        "watch globalnetworkpolicies.crd.projectcalico.org",
        "list networksets.projectcalico.org",
        "create events.events.k8s.io @serval-hosts",
    ];
    check(world, &world.kubeconfig("serval-system", "serval-controller"), &allowed, &denied);
    let declared = world.get("/api/v1/namespaces?labelSelector=app.kubernetes.io/part-of%3Dserval");
    let name = |namespace: &Value| text(&namespace["metadata"]["name"]).to_owned();
    assert_eq!(items(&declared["items"]).iter().map(name).collect::<Vec<_>>(), ["serval-hosts", "serval-system"]);
}
