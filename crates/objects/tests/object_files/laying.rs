//! Files over a store.

use serde_json::{Value, json};
use serval_calico::{
    CalicoVersion::{V3_30, V3_32, V3_33},
    Direction, PolicyName,
};
use serval_objects::{
    ObjectChange::{Added, Changed, Same},
    Overlay,
};

use crate::{files, object, of_crds, policy, value};

fn endpoint(name: &str, node: &str, labels: &str) -> String {
    object(
        "HostEndpoint",
        &format!("name: {name}, labels: {{{labels}}}"),
        &format!("node: {node}, interfaceName: eth0"),
    )
}

fn changed(overlay: &Overlay<'_>) -> Vec<String> {
    overlay.changed_keys().map(|key| String::from_utf8_lossy(key).replace("/calico/v1/", "")).collect()
}

#[test]
fn an_object_replaces_its_own_key_in_either_format() {
    let before = policy("db", "order: 1") + &policy("web", "") + &endpoint("e", "old", "");
    let after =
        policy("db", "order: 2") + &policy("web", "types: [Ingress], tier: default") + &endpoint("e", "new", "");
    for (version, key) in [(V3_30, "policy/tier/default/policy/default.db"), (V3_32, "policy/GlobalNetworkPolicy//db")]
    {
        let store = files(&before).alone_in(version).unwrap();
        let overlay = files(&(after.clone() + &endpoint("f", "new", ""))).over(store.entries(), false).unwrap();
        assert_eq!(changed(&overlay), ["host/new/endpoint/e", "host/new/endpoint/f", "host/old/endpoint/e", key]);
        assert_eq!(
            [value(&overlay, key)["order"].take(), value(&overlay, "host/old/endpoint/e")],
            [json!(2), Value::Null]
        );
        assert_eq!(Vec::from_iter(overlay.origins().iter().map(|it| it.change)), [Changed, Same, Changed, Added]);
    }
}

#[test]
fn the_default_tier_in_a_name_makes_another_policy_only_in_the_newer_format() {
    for (version, change, notes) in [(V3_30, Same, 0), (V3_32, Added, 1)] {
        let store = files(&policy("default.db", "")).alone_in(version).unwrap();
        let overlay = files(&policy("db", "")).over(store.entries(), false).unwrap();
        assert_eq!((overlay.origins()[0].change, overlay.notes().len()), (change, notes));
    }
}

#[test]
fn an_object_that_is_older_than_a_limit_passes_until_it_changes() {
    let set = |nets: &str| object("GlobalNetworkSet", "name: a", &format!("nets: [10.0.0.1, 10.0.0.1{nets}]"));
    let rule = |action: &str| of_crds(&policy("a", &format!("ingress: [{{action: {action}}}]")));
    let (old, new) = (files(&set("")).alone_in(V3_30).unwrap(), files(&rule("Allow")).alone_in(V3_33).unwrap());
    let over = |text: &str| files(text).over(old.entries().chain(new.entries()), false);
    let notes = over(&set("")).unwrap().notes().to_vec();
    assert!(notes.len() == 1 && notes[0].message.ends_with("Calico 3.33 may refuse a change to it"), "{notes:?}");
    assert!(over(&set(", 10.0.0.2")).unwrap_err().to_string().ends_with("is listed twice (in Calico 3.33)"));
    assert!(over(&rule("allow")).is_err());
}

#[test]
fn a_pod_is_an_endpoint_until_it_loses_its_address() {
    let labels = |metadata: &str, account: &str| {
        let text = format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: a, namespace: team, {metadata}}}, \
             spec: {{nodeName: node, serviceAccountName: {account}}}, status: {{podIP: 10.0.0.1}}}}"
        );
        value(&files(&text).alone().unwrap(), "host/node/workload/k8s/team%2fa/endpoint/eth0")["labels"].take()
    };
    let deleted = "deletionTimestamp: '2026-01-01T00:00:00Z'";
    assert_eq!(labels(deleted, "web")["projectcalico.org/serviceaccount"], "web");
    assert_eq!(labels(&format!("{deleted}, annotations: {{cni.projectcalico.org/podIP: ''}}"), "web"), Value::Null);
    // Calico leaves out the label of an account with so long a name.
    assert_eq!(labels("", &"a".repeat(63)).as_object().unwrap().len(), 2);
}

#[test]
fn only_the_public_group_fills_in_types_and_only_the_crds_hide_labels() {
    let types = |text: &str| value(&files(text).alone().unwrap(), "policy/GlobalNetworkPolicy//a")["types"].take();
    let text = policy("a", "egress: [{action: Allow}]");
    assert_eq!([types(&text), types(&of_crds(&text))], [json!(["egress"]), Value::Null]);
    let metadata =
        r#"name: a, labels: {a: b}, annotations: {projectcalico.org/metadata: '{"labels": {"role": "db"}}'}"#;
    let overlay = files(&of_crds(&object("GlobalNetworkSet", metadata, ""))).alone().unwrap();
    assert_eq!(value(&overlay, "netset/a")["labels"], json!({"a": "b", "role": "db"}));
}

#[test]
fn namespaces_and_accounts_are_folded_into_selectors() {
    let source =
        "{namespaceSelector: \"a in {'2','1'} || !(b=='x')\", serviceAccounts: {names: [web]}, selector: has(c)}";
    let spec = format!("serviceAccountSelector: has(d), ingress: [{{action: Pass, source: {source}}}]");
    let overlay = files(&object("NetworkPolicy", "name: a, namespace: team", &spec)).alone().unwrap();
    let policy = value(&overlay, "policy/NetworkPolicy/team/a");
    assert_eq!(policy["selector"], "(projectcalico.org/namespace == 'team') && has(pcsa.d)");
    let wanted =
        r#"((pcns.a in {"1", "2"} || !pcns.b == "x")) && ((projectcalico.org/serviceaccount in {"web"}) && (has(c)))"#;
    assert_eq!(policy["inbound_rules"][0]["src_selector"], wanted);
    assert_eq!(value(&overlay, "policy/profile/kns.team/labels")["pcns.kubernetes.io/metadata.name"], "team");
}

#[test]
fn a_rule_of_kubernetes_becomes_several_with_its_line() {
    let text =
        "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: a, namespace: team}\nspec:\n  ingress:
  - ports: [{port: 81}, {port: 53, protocol: UDP}, {port: 70, endPort: 80}, {port: http}]\n  - {}";
    let overlay = files(text).alone().unwrap();
    let tcp = json!({"action": "allow", "protocol": "tcp", "dst_ports": ["http", "70:81"]});
    let wanted = json!([tcp, {"action": "allow", "protocol": "udp", "dst_ports": [53]}, {"action": "allow"}]);
    assert_eq!(value(&overlay, "policy/KubernetesNetworkPolicy/team/a")["inbound_rules"], wanted);
    assert_eq!(
        [1, 2, 3].map(|number| overlay.titled("team/a").unwrap().rule(Direction::Ingress, number).line),
        [6, 6, 7]
    );
}

#[test]
fn pruning_takes_only_what_the_files_speak_for() {
    let tier = |name: &str| object("Tier", &format!("name: {name}"), "");
    let local = |namespace: &str, name: &str, spec| {
        object("NetworkPolicy", &format!("name: {name}, namespace: {namespace}"), spec)
    };
    let cluster = [
        ["gone", "used", "calico-system"].map(tier).concat(),
        policy("kept", "") + &policy("gone.p", "tier: gone") + &policy("calico-system.p", "tier: calico-system"),
        local("a", "old", "") + &local("a", "default.serval", "") + &local("b", "used.p", "tier: used"),
        endpoint("enrolled", "h", "") + &endpoint("member", "m", "serval/group: web"),
        endpoint("auto", "k", "projectcalico.org/created-by: calico-kube-controllers"),
        object("GlobalNetworkSet", "name: office", ""),
    ];
    for version in [V3_30, V3_32] {
        let store = files(&cluster.concat()).alone_in(version).unwrap();
        let prune = |text: &str| files(text).over(store.entries(), true).unwrap();
        let pruned =
            |text: &str| Vec::from_iter(prune(text).pruned().iter().map(|it| it.to_string().replace("default.", "")));
        let text = policy("kept", "") + &tier("new") + &local("a", "new", "");
        let gone = ["GlobalNetworkPolicy gone.p", "GlobalNetworkSet office", "NetworkPolicy a/old", "Tier gone"];
        assert_eq!(pruned(&text), gone);
        assert_eq!(json!(prune(&text).spared()), json!({"HostEndpoint": 1, "NetworkPolicy": 1}));
        assert_eq!(value(&prune(&text), "netset/office"), Value::Null);
        let with_endpoint = pruned(&(text + &endpoint("new", "h", "")));
        assert_eq!(with_endpoint, [&gone[..2], &["HostEndpoint enrolled"], &gone[2..]].concat());
    }
}

#[test]
fn a_staged_deletion_takes_the_place_of_the_staged_policy() {
    let staged = |name: &str, spec| object("StagedGlobalNetworkPolicy", &format!("name: {name}"), spec);
    let named =
        |name: &str| PolicyName { kind: "GlobalNetworkPolicy".into(), namespace: String::new(), name: name.into() };
    let store = files(&staged("a", "")).alone().unwrap();
    let text = staged("a", "stagedAction: Delete") + &staged("b", "");
    for (prunes, wanted) in [(false, &["c", "a"][..]), (true, &["a"])] {
        let overlay = files(&text).over(store.entries(), prunes).unwrap();
        assert_eq!(value(&overlay, "policy/StagedGlobalNetworkPolicy//a"), Value::Null);
        assert_eq!(
            overlay.staged_deletions(["b", "c"].map(named).into()),
            Vec::from_iter(wanted.iter().copied().map(named))
        );
    }
}
