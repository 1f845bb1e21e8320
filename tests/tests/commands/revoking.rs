//! `servalctl revoke --delete-endpoint` never lets a host see its endpoint go.

use std::{collections::BTreeSet, thread};

use serde_json::{Value, json};
use serval_protocol::message::ClientHello;
use serval_tests::{
    events,
    gateway::Gateway,
    host::{Host, felix},
    http,
    installed::{
        calico::{self, V1, object},
        stage::{ENDPOINTS, Stage, assert_has, report},
        world::{items, text},
    },
    network::{self, GATEWAY},
    process::eventually,
};

const ACCOUNTS: &str = "/api/v1/namespaces/serval-hosts/serviceaccounts";
const READY: (&str, &str) = ("/calico/v1/Ready", "true");

fn key(host: &str) -> String {
    format!("/calico/v1/host/{host}/endpoint/{host}")
}

/// Makes an account and an endpoint, and returns a token. `enroll` would wait for kube-controller-manager.
fn make_host(stage: &Stage, name: &str) -> String {
    stage.world.send("POST", ACCOUNTS, json!({"metadata": {"name": name}}));
    stage.world.send("POST", ENDPOINTS, calico::host_endpoint(V1, name, true));
    let (_, answer) = stage.world.try_send("POST", &format!("{ACCOUNTS}/{name}/token"), &json!({"spec": {}}));
    text(&answer["status"]["token"]).to_owned()
}

/// A Felix with no agent, which holds nothing back.
fn connect(gateway: &Gateway, token: &str, name: &str) -> Host {
    let stream = http::connect_with(gateway.https, serval_tls::client_config(serval_tls::Verifier::insecure(), None));
    let mut host = Host::through_tunnel(stream, token, ClientHello { hostname: name.into(), ..felix() });
    host.read_until(|host| host.view.in_sync);
    host
}

fn endpoints(stage: &Stage) -> BTreeSet<String> {
    items(&stage.world.get(ENDPOINTS)["items"]).iter().map(|it| text(&it["metadata"]["name"]).to_owned()).collect()
}

/// The pod proxy refuses loopback, so this has a network of its own.
#[needs::test(install, root)]
fn a_hundred_revocations_open_no_host_and_in_doubt_the_endpoint_stays() {
    network::become_cluster();
    let stage = Stage::new(calico::CALICO_3_32, &[]);
    let address = (GATEWAY, 8449).into();
    stage.declare(address);
    let gateway = stage.replica(address).start();
    stage.world.run_pods("serval", GATEWAY);
    let names = Vec::from_iter((0..100).map(|number| format!("db-{number}")));
    let keys = Vec::from_iter(names.iter().map(|name| key(name)));
    let link = gateway.typha().serve(&Vec::from_iter(keys.iter().map(|key| (&**key, "{}")).chain([READY])));
    gateway.wait_for_metric("account_watch_up", 1);
    for batch in names.chunks(25) {
        thread::scope(|scope| {
            for name in batch {
                let mut host = connect(&gateway, &make_host(&stage, name), name);
                scope.spawn(move || {
                    assert_has(&host.end(), "revoked");
                    assert!(host.view.content.contains_key(&key(name)), "{name} saw its endpoint go");
                });
            }
            // As Typha passes each deletion on.
            scope.spawn(|| {
                let mut left = BTreeSet::from_iter(batch.iter().cloned());
                eventually("all endpoints are deleted", || {
                    let now = endpoints(&stage);
                    for gone in left.difference(&now) {
                        link.send(&[(&key(gone), "")]);
                    }
                    left = now;
                    left.is_empty()
                });
            });
            let (printed, _) = report(&stage, &format!("revoke --delete-endpoint {}", batch.join(" ")));
            assert!(items(&printed["hosts"]).iter().all(|host| host["endpointDeleted"] == true), "{printed}");
        });
    }
    assert_eq!(events::of_hosts(&stage.world).len(), names.len());
    many_hosts_share_their_events(&stage);
    doubts(&stage, gateway);
}

fn many_hosts_share_their_events(stage: &Stage) {
    let names = Vec::from_iter((0..101).map(|number| format!("web-{number:03}")));
    names.iter().for_each(|name| stage.world.send("POST", ACCOUNTS, json!({"metadata": {"name": name}})));
    report(stage, &format!("revoke {}", names.join(" ")));
    let shared = events::of_hosts(&stage.world).split_off(100);
    assert!(shared.len() <= 2 && names.iter().all(|name| shared.concat().contains(name)), "{shared:?}");
}

fn doubts(stage: &Stage, gateway: Gateway) {
    let keeps = |name: &str, flags: &str, doubt: &str| {
        let (printed, _) = report(stage, &format!("revoke {name} --delete-endpoint{flags}"));
        assert_has(text(&printed["error"]), &format!("{name} stays, so that the host keeps its rules"));
        assert_has(text(&printed["error"]), doubt);
        assert_eq!(printed["hosts"][0]["endpointsLeft"], json!([name]));
        assert!(endpoints(stage).contains(name) && stage.world.get(&format!("{ACCOUNTS}/{name}")).is_null());
    };
    let deletes = |name: &str, flags: &str| {
        let (printed, _) = report(stage, &format!("revoke {name} --delete-endpoint{flags}"));
        assert_eq!((&printed["error"], endpoints(stage).contains(name)), (&Value::Null, false));
    };

    // Its tunnel rests on another credential, so revoking does not close that.
    make_host(stage, "stubborn");
    let shared = stage.world.cluster.token("serval-hosts", "tigera-noncluster-host").unwrap();
    let tunnel = connect(&gateway, &shared, "stubborn");
    keeps("stubborn", " --timeout=1s", "still connected");
    drop(tunnel);
    deletes("stubborn", "");

    stage.world.send("POST", ENDPOINTS, calico::host_endpoint(V1, "shared", true));
    keeps("shared", "", "may use the shared one");
    keeps("shared", " --dry-run", "may use the shared one");
    deletes("shared", " --force");

    // Somebody who has every right but those to ask the replicas.
    let rbac = "rbac.authorization.k8s.io/v1";
    let resources = ["hostendpoints", "serviceaccounts", "configmaps", "nonclusterhosts", "clusterrolebindings"];
    let rules = json!({"rules": [{"apiGroups": ["*"], "resources": resources, "verbs": ["*"]}]});
    let subject = json!({"kind": "ServiceAccount", "namespace": "default", "name": "clerk"});
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "clerk"});
    stage.world.apply(vec![
        object(rbac, "ClusterRole", None, "clerk", rules),
        object(rbac, "ClusterRoleBinding", None, "clerk", json!({"subjects": [subject], "roleRef": role})),
        object("v1", "ServiceAccount", Some("default"), "clerk", json!({})),
    ]);
    let can_i = ["auth", "can-i", "delete", "serviceaccounts", "--as=system:serviceaccount:default:clerk"];
    eventually("the role holds", || stage.world.cluster.kubectl(&can_i).is_ok());
    make_host(stage, "unseen");
    let as_clerk = format!(" --kubeconfig={}", stage.world.kubeconfig("default", "clerk").display());
    keeps("unseen", &as_clerk, "forbidden");
    for name in ["one", "two"] {
        make_host(stage, name);
    }
    let (printed, complaint) = report(stage, &format!("revoke one two{as_clerk}"));
    assert_eq!((&printed["error"], complaint.matches("leaves no Event").count()), (&Value::Null, 1), "{complaint}");

    drop(gateway);
    keeps("unseen", " --timeout=1s", "cannot ask serval-");
    stage.world.declare(json!({"typhaEndpoint": "192.0.2.1:5473"}));
    keeps("unseen", "", "legacy mode");
    deletes("unseen", " --force");
}
