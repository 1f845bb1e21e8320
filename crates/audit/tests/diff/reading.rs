//! What the reviewer of a pull request reads. `UPDATE=1` writes the expected text anew.

use std::{collections::BTreeMap, env, fs};

use serde_json::json;
use serval_audit::diff::{ComparedState, PolicyDiff};
use serval_flows::{FlowDirection, FlowPeer, PeerKind, SurveyEvent};
use serval_objects::ObjectFiles;

use crate::{
    flows::{flow, page},
    shop::{POD, Shop, WEB, allow, db, host, hosts, offices, policy},
};

const BEFORE: &str = include_str!("before.yaml");
const AFTER: &str = include_str!("after.yaml");

#[test]
fn a_pull_request_against_a_cluster() {
    let batch = host("batch-1", "batch", "10.0.3.1");
    let mut diff = Shop::with(&(batch + BEFORE)).pruning().diff(AFTER);
    let mut watch = diff.flow_watch().unwrap();
    let named = |address: &str, kind, name: &str| {
        (address.parse().unwrap(), FlowPeer { kind, name: name.to_owned(), labels: BTreeMap::new() })
    };
    watch.take(SurveyEvent::Peers(vec![
        named("10.0.2.1/32", PeerKind::Host, "db-1"),
        named("10.128.0.5/32", PeerKind::Pod, "shop/checkout"),
    ]));
    let inbound = |from, port| flow(FlowDirection::In, from, "10.0.2.1", port);
    watch
        .take(page("db-1", vec![inbound("10.0.1.1", 5432), inbound("10.128.0.5", 5432), inbound("192.0.2.200", 9187)]));
    ["web-1", "web-2"].into_iter().for_each(|host| watch.take(page(host, Vec::new())));
    watch.take(SurveyEvent::Unanswered { host: "db-2".to_owned(), why: "it is not connected".to_owned() });
    diff.flows = Some(watch.finish(None));

    let path = "tests/diff/review.txt";
    if env::var_os("UPDATE").is_some() {
        fs::write(path, diff.text()).unwrap();
    }
    assert!(diff.text() == fs::read_to_string(path).unwrap(), "{}", diff.text());
}

#[test]
fn two_sets_of_files_give_the_place_of_each_rule_before_and_after() {
    let read = |name, text: String| ObjectFiles::parse(name, &(text + &hosts() + POD)).unwrap().alone().unwrap();
    let old = read("old.yaml", db(&[&allow(WEB, "5432")]) + &offices("192.0.2.0/24"));
    let block =
        policy("block", "order: 1, selector: role == 'db', ingress: [{action: Deny, source: {nets: [10.0.1.2/32]}}]");
    let new =
        read("new.yaml", block + &db(&[&allow(WEB, "5432"), "{action: Log}"]) + &policy("typo", "selector: has(rol)"));
    let facts = BTreeMap::new();
    let mut answer =
        json!(PolicyDiff::of(&ComparedState::of_files(&old, &facts), &ComparedState::of_files(&new, &facts)));

    let policy = "GlobalNetworkPolicy";
    let objects = json!([
        {"edit": "added", "kind": policy, "name": "block", "place": "new.yaml:2"},
        {"edit": "changed", "kind": policy, "name": "db", "place": "new.yaml:4"},
        {"edit": "added", "kind": policy, "name": "typo", "place": "new.yaml:6", "remark": "it selects no host and no pod"},
        {"edit": "removed", "kind": "GlobalNetworkSet", "name": "offices", "place": "old.yaml:4"},
    ]);
    assert_eq!(
        json!([answer["changed"], answer["unknown"], answer["flows"], answer["objects"]]),
        json!([true, false, null, objects])
    );
    let rows = answer["groups"][0]["changes"][0]["rows"].take();
    let change = json!({
        "change": "lost",
        "direction": "inbound",
        "before": {"verdict": "allowed", "by": "policy db, rule 1", "place": "old.yaml:2"},
        "after": {"verdict": "denied", "by": "policy block, rule 1", "place": "new.yaml:2"},
        "rows": null,
    });
    assert_eq!(
        json!([answer["groups"][0]["names"], answer["groups"][0]["changes"]]),
        json!([["db-1", "db-2"], [change]])
    );
    assert_eq!(rows[0]["traffic"]["parts"], json!([{"ipVersion": 4, "protocols": [[6, 6]], "ports": [[5432, 5432]]}]));
    assert_eq!(answer["addressSets"][rows[0]["from"]["set"].as_u64().unwrap() as usize]["ranges"], json!(["10.0.1.2"]));
}
