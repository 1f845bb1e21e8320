//! What the user of one namespace can write, and how little it does to hosts.

use serde_json::{Value, json};
use serval_calico::value::MAX_VALUE_BYTES;

use super::cases::{Pair, attach, host, index_of, policy, scope, steps, v1};
use crate::{Fallback, HostId, Index};

const POLICIES: [&str; 7] = [
    "NetworkPolicy/team/p",
    "KubernetesNetworkPolicy/team/p",
    "StagedNetworkPolicy/team/p",
    "StagedKubernetesNetworkPolicy/team/p",
    "tier/default/policy/team%2fdefault.p",
    "tier/default/policy/team%2fknp.default.p",
    "tier/default/policy/team%2fstaged:default.p",
];
const POD: &str = "host/n/workload/k8s/team%2fpod/endpoint/pod";
const ACCOUNT: &str = "/calico/resources/v3/projectcalico.org/profiles/ksa.team.a";
const SLICE: &str = "/calico/resources/v3/projectcalico.org/kubernetesendpointslices/team/slice";

fn within(selector: &str) -> String {
    format!("({selector}) && projectcalico.org/namespace == 'team'")
}

fn padding() -> String {
    "x".repeat(MAX_VALUE_BYTES)
}

/// Each with the fallback that it is for a host to which it applies.
fn odd_policies() -> Vec<(Value, Option<Fallback>)> {
    let all = within("all()");
    let peers = Vec::from_iter((0..200).map(|n| json!({"src_selector": within(&format!("a != '{n}'"))})));
    let unreadable = Some(Fallback::UnreadableSelector);
    vec![
        (json!({"selector": within(&["!has(a)"; 513].join(" && ")), "inbound_rules": peers}), unreadable),
        (json!({"selector": within(&format!("a != '{}'", "x".repeat(70_000)))}), unreadable),
        (json!({"selector": within(&("(".repeat(40) + "all()" + &")".repeat(40)))}), unreadable),
        (json!({"selector": all, "inbound_rules": [{"src_selector": "("}]}), unreadable),
        (
            json!({"selector": format!("({all}) && !has(pcsa.a)"), "performance_hints": ["AssumeNeededOnEveryNode"]}),
            None,
        ),
        (json!({"selector": all, "performance_hints": ["Later"]}), None),
        (json!({"selector": all, "novelty": 1}), Some(Fallback::UnknownField)),
        (json!({"selector": all, "inbound_rules": [{"novelty": 1}]}), Some(Fallback::UnknownField)),
        (json!({"selector": all, "inbound_rules": [{"metadata": padding()}]}), Some(Fallback::UnreadableValue)),
    ]
}

#[test]
fn a_namespaced_policy_goes_to_no_host_and_its_rules_are_not_read() {
    let mut index = index_of([host("h", "web"), v1(POD, json!({"labels": {"projectcalico.org/namespace": "team"}}))]);
    attach(&mut index, "h");
    let before = index.counts();
    for (value, _) in odd_policies() {
        let value = value.to_string();
        assert_eq!(index.apply(POLICIES.map(|path| (format!("/calico/v1/policy/{path}"), value.clone()))), []);
        let late = attach(&mut index, "late");
        assert_eq!((index.size(late), index.fallbacks()), (Some(0), vec![]));
        let after = index.counts();
        assert_eq!((after.tries, after.rule_bytes_read, after.work), (before.tries, 0, 0));
        assert!(after.bytes < before.bytes + 8_000, "{after:?}");
    }
}

#[test]
fn a_namespaced_policy_applies_to_a_host_that_has_or_inherits_the_namespaces_label() {
    let label = json!({"projectcalico.org/namespace": "team"});
    let profile = json!({"spec": {"labelsToApply": label}}).to_string();
    let mut index = index_of([
        v1("host/own/endpoint/e", json!({"labels": label})),
        v1("host/heir/endpoint/e", json!({"profile_ids": ["p"]})),
        ("/calico/resources/v3/projectcalico.org/profiles/p".into(), profile),
        host("other", "web"),
    ]);
    let hosts = ["own", "heir", "other"].map(|name| attach(&mut index, name));
    for (value, fallback) in odd_policies() {
        let record = v1("policy/NetworkPolicy/team/p", value);
        let _ = index.apply([record.clone()]);
        assert_eq!(hosts.map(|host| index.get(host, record.0.as_bytes()).is_some()), [true, true, false]);
        assert_eq!(index.fallbacks(), Vec::from_iter(fallback.map(|reason| (record.0.as_bytes(), reason))));
        assert_eq!(index.size(hosts[2]), Some(1));
    }
}

#[test]
fn a_selector_that_breaks_out_of_its_namespace_applies_as_it_does_in_felix() {
    let mut index = index_of([host("h", "web"), host("i", "db")]);
    let hosts = ["h", "i"].map(|name| attach(&mut index, name));
    let value =
        json!({"selector": within("role == 'web') || (all()"), "performance_hints": ["AssumeNeededOnEveryNode"]});
    let runs = index.apply([v1("policy/NetworkPolicy/team/p", value)]);
    assert_eq!(hosts.map(|host| steps(&runs, host)), [&["+p"][..], &[]]);
}

/// Calico's API server lets this through, in the value of a label of a StagedKubernetesNetworkPolicy.
#[test]
fn a_staged_policy_stays_in_its_namespace_whatever_its_selector_says() {
    let mut index = index_of([host("h", "web")]);
    attach(&mut index, "h");
    let value = json!({"selector": within("a == 'x') || all() || (a == 'y'")});
    let staged = POLICIES.iter().filter(|path| path.to_lowercase().contains("staged"));
    assert_eq!(index.apply(staged.map(|path| v1(&format!("policy/{path}"), value.clone()))), []);
}

/// The first host selects something of the tenant's, and the second only from another namespace.
fn two_hosts() -> (Index<Pair>, [HostId; 2]) {
    let of_host = |name: &str, namespace: &str| {
        let selector = format!("(projectcalico.org/namespace == '{namespace}') && (app == 'a' || pcsa.app == 'a')");
        let rules = json!([{"src_selector": selector}, {"dst_service": "a", "dst_service_ns": namespace}]);
        let value = json!({"selector": format!("name == '{name}'"), "inbound_rules": rules});
        [host(name, "web"), v1(&format!("policy/GlobalNetworkPolicy//for-{name}"), value)]
    };
    let mut index = index_of([of_host("h", "team"), of_host("i", "other")].concat());
    let hosts = ["h", "i"].map(|name| attach(&mut index, name));
    (index, hosts)
}

fn many_labels(count: usize, more: &[(&str, &str)]) -> Value {
    let more = more.iter().map(|(name, value)| (name.to_string(), *value));
    (0..count).map(|n| (format!("l{n}"), "v")).chain(more).collect()
}

#[test]
fn a_value_of_any_size_goes_only_to_the_hosts_that_select_it() {
    let (mut index, hosts) = two_hosts();
    let endpoint = |app| {
        let labels = many_labels(2000, &[("projectcalico.org/namespace", "team"), ("app", app)]);
        let ports = Vec::from_iter((0..2000).map(|n| json!({"name": format!("p{n}")})));
        json!({"labels": labels, "ports": ports, "profile_ids": ["ksa.team.a"], "annotations": padding()})
    };
    let account = |app| {
        let value = json!({"spec": {"labelsToApply": many_labels(2000, &[("pcsa.app", app)])}, "status": padding()});
        (ACCOUNT.to_owned(), value.to_string())
    };
    let slice = |service| {
        let labels = many_labels(2000, &[("kubernetes.io/service-name", service)]);
        (SLICE.to_owned(), json!({"metadata": {"namespace": "team", "labels": labels}, "ports": padding()}).to_string())
    };
    assert_eq!(
        index.apply([v1(POD, endpoint("b")), v1("netset/team%2fs", endpoint("b")), account("b"), slice("b")]),
        []
    );
    for (record, expected) in [
        (v1(POD, endpoint("a")), &["+ksa.team.a", "+pod"][..]),
        (account("a"), &["+team%2fs", "~ksa.team.a"]),
        (slice("a"), &["+slice"]),
    ] {
        let runs = index.apply([record]);
        assert_eq!(hosts.map(|host| steps(&runs, host)), [expected, &[]]);
    }
    assert_eq!(index.fallbacks(), []);
}

#[test]
fn an_unreadable_value_goes_only_to_the_hosts_that_could_select_it() {
    let (mut index, hosts) = two_hosts();
    let heir = json!({"labels": {"projectcalico.org/namespace": "team"}, "profile_ids": ["ksa.team.a"]});
    assert_eq!(index.apply([v1("netset/team%2fheir", heir), (format!("{ACCOUNT}2"), "{}".into())]), []);
    for (record, expected) in [
        ((SLICE.to_owned(), "7".to_owned()), &["+slice"][..]),
        ((ACCOUNT.to_owned(), "7".to_owned()), &["+team%2fheir", "+ksa.team.a"]),
        // It might name any profile.
        (v1(POD, json!(7)), &["+ksa.team.a2", "+pod"]),
    ] {
        let runs = index.apply([record.clone()]);
        assert_eq!(hosts.map(|host| steps(&runs, host)), [expected, &[]]);
        assert!(index.fallbacks_of(hosts[0]).unwrap().contains(&(record.0.as_bytes(), Fallback::UnreadableValue)));
        assert_eq!(index.fallbacks_of(hosts[1]).unwrap(), []);
    }
}

#[test]
fn a_key_with_thousands_of_labels_takes_about_its_length_and_is_found_by_any_of_them() {
    let mut index = index_of([host("h", "web")]);
    let h = attach(&mut index, "h");
    let before = index.counts().bytes;
    let record = v1(POD, json!({"labels": many_labels(10_000, &[]), "ports": [{"name": "web"}]}));
    assert_eq!(index.apply([record.clone()]), []);
    assert!(index.counts().bytes < before + 2 * record.1.len());
    let by_port = v1("policy/GlobalNetworkPolicy//p", json!({"inbound_rules": [{"dst_ports": ["web"]}]}));
    for rules in [policy("p", "", "l77 == 'v'"), policy("p", "", "has(l9999)"), by_port] {
        let _ = index.apply([rules]);
        (0..2).for_each(|_| _ = index.release());
        assert_eq!(scope(&index, h), ["pod", "p", "h"]);
    }
}
