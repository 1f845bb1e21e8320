//! How work and memory grow. These tests count, and read no clock.

use serde_json::json;

use super::cases::{Pair, attach, host, index_of, pod, policy, steps, v1};
use crate::{Fallback, Index};

const PODS: usize = 10;

fn pods(labels: &serde_json::Value) -> Vec<Pair> {
    let value = json!({"labels": labels, "profile_ids": ["kns.a"]});
    (0..PODS).map(|n| v1(&format!("host/n/workload/k8s/pod/endpoint/{n}"), value.clone())).collect()
}

/// Each of its selectors selects the pods that have the label `app`.
fn wide_policy(selectors: std::ops::Range<usize>) -> Pair {
    let rules = selectors.map(|n| json!({"src_selector": format!("has(app) && tier != '{n}'")}));
    v1("policy/GlobalNetworkPolicy//wide", json!({"inbound_rules": rules.collect::<Vec<_>>()}))
}

fn tries(index: &mut Index<Pair>, records: Vec<Pair>) -> u64 {
    let before = index.counts().tries;
    let _ = index.apply(records);
    index.counts().tries - before
}

#[test]
fn a_change_of_labels_is_tried_only_against_selectors_that_test_them() {
    let mut index = index_of(pods(&json!({"app": "a"})).into_iter().chain([host("h", "web"), wide_policy(0..100)]));
    attach(&mut index, "h");
    let namespace = |labels| {
        let value = json!({"spec": {"labelsToApply": labels}}).to_string();
        vec![("/calico/resources/v3/projectcalico.org/profiles/kns.a".to_owned(), value)]
    };
    assert_eq!(tries(&mut index, pods(&json!({"app": "a", "other": "b"}))), 0);
    assert_eq!(tries(&mut index, namespace(json!({"other": "b"}))), 0);
    assert_eq!(tries(&mut index, namespace(json!({"tier": "b"}))), 100 * PODS as u64);
}

#[test]
fn the_selectors_of_a_wide_policy_share_a_few_groups() {
    const SELECTORS: usize = 4000;
    let mut index = index_of(pods(&json!({})).into_iter().chain([host("h", "web"), wide_policy(0..SELECTORS)]));
    let h = attach(&mut index, "h");
    assert_eq!((index.counts().queries, index.size(h)), (SELECTORS, Some(2)));
    assert!(tries(&mut index, pods(&json!({"app": "a"}))) < (PODS * SELECTORS / 100) as u64);
    assert_eq!(index.size(h), Some(2 + PODS));
    assert!(index.footprint.matches < PODS * SELECTORS / 100 && index.footprint.holdings < SELECTORS / 100);
    // An edit makes one bundle anew.
    assert_eq!(steps(&index.apply([wide_policy(0..SELECTORS + 1)]), h), ["~wide"]);
    assert!(index.counts().queries < SELECTORS + SELECTORS / 10);
}

#[test]
fn a_key_in_many_groups_stays_in_the_right_ones_while_hosts_come_and_go() {
    let of_host = |n: usize| {
        let rules = (0..50).map(|rule| json!({"src_selector": format!("app == 'a' && tier != '{n}-{rule}'")}));
        let value = json!({"selector": format!("name == 'h{n}'"), "inbound_rules": rules.collect::<Vec<_>>()});
        [host(&format!("h{n}"), "web"), v1(&format!("policy/GlobalNetworkPolicy//p{n}"), value)]
    };
    let mut index = index_of((0..5).flat_map(of_host).chain([pod("n", "a1", "a")]));
    let [h0, h1, h2, h3] = ["h0", "h1", "h2", "h3"].map(|name| attach(&mut index, name));
    index.detach(h1, crate::FelixNeeds::Unstated);
    let h4 = attach(&mut index, "h4");
    let runs = index.apply([pod("n", "a1", "b")]);
    assert_eq!([h0, h2, h3, h4].map(|host| steps(&runs, host)), [["-a1"]; 4]);
    index.assert_counted();
}

#[test]
fn selectors_that_outgrow_their_memory_give_way_to_all_members_and_free_it() {
    let policies = (0..20).map(|n| policy(&format!("p{n}"), "", &format!("app == 'a' && tier != '{n}'")));
    let mut index = index_of(policies.chain([host("h", "web"), pod("n", "b1", "b")]));
    const LIMIT: usize = 100_000;
    index.limit_selector_bytes(LIMIT);
    let h = attach(&mut index, "h");
    assert_eq!(index.fallbacks(), []);
    for n in 0..2000 {
        assert!(steps(&index.apply([pod("n", &n.to_string(), "a")]), h).contains(&format!("+{n}")));
        assert!(index.selector_bytes() < LIMIT * 3 / 2);
    }
    let fallbacks = index.fallbacks();
    assert!(fallbacks.len() > 10 && fallbacks.iter().all(|(_, reason)| *reason == Fallback::TooMuchWork));
    assert_eq!(index.size(h), Some(2022));
}

#[test]
fn a_long_policy_that_passed_a_limit_is_read_again_only_now_and_then() {
    let rules = json!([{"src_selector": "has(a)", "metadata": "x".repeat(2 << 20)}]);
    let record = v1("policy/GlobalNetworkPolicy//long", json!({"inbound_rules": rules}));
    let mut index = index_of([host("h", "web"), record.clone()]);
    index.max_work = 0;
    attach(&mut index, "h");
    (0..10).for_each(|_| _ = index.release());
    assert_eq!(index.counts().rule_bytes_read, 3 * record.1.len() as u64);
}

#[test]
fn selectors_whose_candidates_come_to_match_stay_near_the_limit_on_memory() {
    const LIMIT: usize = 100_000;
    let pods = |labels: serde_json::Value| {
        (0..2000).map(move |n| v1(&format!("host/n/workload/k8s/pod/endpoint/{n}"), json!({"labels": labels})))
    };
    let policies = (0..20).map(|n| policy(&format!("p{n}"), "", &format!("app == 'a' && !has(off) && tier != '{n}'")));
    let mut index = index_of(pods(json!({"app": "a", "off": "1"})).chain(policies).chain([host("h", "web")]));
    index.limit_selector_bytes(LIMIT);
    let h = attach(&mut index, "h");
    assert_eq!(index.fallbacks(), []);
    let _ = index.apply(pods(json!({"app": "a"})));
    assert!(index.selector_bytes() < LIMIT * 2, "{}", index.selector_bytes());
    assert_eq!(index.size(h), Some(2021));
}
