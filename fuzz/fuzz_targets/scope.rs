//! Selectors, keys and values: as raw input, and within sound JSON, which raw input would seldom reach.

#![no_main]

use std::collections::BTreeMap;

use serval_scope::{FelixNeeds, Index, ScopeChange};

use serval_calico::{
    Selector,
    namespace::{NAMESPACE_LABEL, may_select_outside},
};

const KEYS: [&str; 10] = [
    "/calico/v1/host/h/endpoint/e",
    "/calico/v1/host/n/workload/k8s/p/endpoint/e",
    "/calico/v1/policy/GlobalNetworkPolicy//p",
    "/calico/v1/policy/NetworkPolicy/a/p",
    "/calico/v1/ipam/v4/pool/p",
    "/calico/v1/host/n/bird_ip",
    "/calico/v1/policy/profile/p/rules",
    "/calico/resources/v3/projectcalico.org/profiles/p",
    "/calico/resources/v3/projectcalico.org/kubernetesendpointslices/a/a",
    "/calico/v1/@",
];

/// The input takes the place of each `@`.
const VALUES: [&str; 10] = [
    "@",
    r#"{"labels":{"a":"@"},"profile_ids":["p"],"ports":[{"name":"@"}]}"#,
    r#"{"selector":"@"}"#,
    r#"{"selector":"(@) && projectcalico.org/namespace == 'a'"}"#,
    r#"{"labels":{"projectcalico.org/namespace":"@"}}"#,
    r#"{"inbound_rules":[{"src_selector":"@","!src_selector":"has(b)"}]}"#,
    r#"{"inbound_rules":[{"dst_ports":["@"],"dst_service":"@","dst_service_ns":"a"}]}"#,
    r#"{"outbound_rules":[{@}]}"#,
    r#"{"spec":{"labelsToApply":{"b":"@"}}}"#,
    r#"{"metadata":{"namespace":"a","labels":{"kubernetes.io/service-name":"@"}}}"#,
];

fn fill(template: &str, input: &[u8]) -> Vec<u8> {
    template.split('@').map(str::as_bytes).collect::<Vec<_>>().join(input)
}

fn check_selector(text: &str) {
    let label = |name: &str| (name.len() < 2).then_some("a");
    // The parentheses may be over a limit, and do not take an empty selector.
    if let (Ok(plain), Ok(negated)) = (Selector::parse(text), Selector::parse(&format!("!({text})"))) {
        assert_ne!(plain.matches(label), negated.matches(label));
    }
    // No label of this endpoint has a long name, so it is in no namespace.
    let namespaced = format!("({text}) && {NAMESPACE_LABEL} == 'a'");
    if Selector::parse(&namespaced).is_ok_and(|selector| selector.matches(label)) {
        assert!(may_select_outside(&namespaced, "a"));
    }
}

libfuzzer_sys::fuzz_target!(|changes: Vec<(u8, u8, &[u8])>| {
    let mut index = Index::new([]);
    let (host, _) = index.attach("h", FelixNeeds::Unstated);
    let mut held = BTreeMap::new();
    let mut all = BTreeMap::new();
    let mut runs = Vec::new();
    for (key, value, input) in changes {
        check_selector(&String::from_utf8_lossy(input));
        let key = fill(KEYS[usize::from(key) % KEYS.len()], input);
        let value = fill(VALUES[usize::from(value) % VALUES.len()], input);
        all.insert(key.clone(), value.clone());
        runs.extend(index.apply([(key, value)]));
    }
    while index.is_lingering() {
        runs.extend(index.release());
    }
    for step in runs.into_iter().flat_map(|run| run.steps) {
        match step {
            ScopeChange::Add((key, value)) => assert_eq!(held.insert(key, value), None),
            ScopeChange::Update { old, new } => assert_eq!(held.insert(new.0, new.1), Some(old.1)),
            ScopeChange::Remove { old: (key, value), .. } => assert_eq!(held.remove(&key), Some(value)),
        }
    }

    // The host was told exactly the scope that an index works out from nothing. Work is the only limit that depends on
    // history, and these few keys can reach it only with megabytes of selectors.
    let mut fresh = Index::new([]);
    assert!(fresh.apply_difference(all).is_empty());
    let (fresh_host, _) = fresh.attach("h", FelixNeeds::Unstated);
    for scope in [index.scope(host), fresh.scope(fresh_host)] {
        assert_eq!(scope.unwrap().into_iter().cloned().collect::<BTreeMap<_, _>>(), held);
    }
});
