//! Single cases, each of which states one promise of the index.

use serde_json::{Value, json};

use crate::{Fallback, FelixNeeds, HostId, Index, ScopeChange, ScopePart, SharedChanges, limits::MAX_WORK_PER_POLICY};

pub(super) type Pair = (String, String);

pub(super) fn v1(path: &str, value: Value) -> Pair {
    (format!("/calico/v1/{path}"), value.to_string())
}

pub(super) fn host(name: &str, role: &str) -> Pair {
    v1(&format!("host/{name}/endpoint/{name}"), json!({"labels": {"role": role, "name": name}}))
}

pub(super) fn pod(node: &str, name: &str, app: &str) -> Pair {
    let value = json!({"labels": {"app": app}, "profile_ids": [format!("kns.{app}")]});
    v1(&format!("host/{node}/workload/k8s/pod/endpoint/{name}"), value)
}

fn namespace(app: &str) -> Pair {
    (format!("/calico/resources/v3/projectcalico.org/profiles/kns.{app}"), "{}".into())
}

pub(super) fn policy(name: &str, selector: &str, source: &str) -> Pair {
    let value = json!({"selector": selector, "inbound_rules": [{"action": "deny", "src_selector": source}]});
    v1(&format!("policy/GlobalNetworkPolicy//{name}"), value)
}

pub(super) fn index_of(records: impl IntoIterator<Item = Pair>) -> Index<Pair> {
    let mut index = Index::new([]);
    assert_eq!(index.apply_difference(records), []);
    index
}

pub(super) fn attach(index: &mut Index<Pair>, name: &str) -> HostId {
    index.attach(name, FelixNeeds::Unstated).0
}

fn last_part(record: &Pair) -> &str {
    record.0.rsplit('/').next().unwrap()
}

pub(super) fn scope(index: &Index<Pair>, host: HostId) -> Vec<&str> {
    index.scope(host).unwrap().into_iter().map(last_part).collect()
}

pub(super) fn steps(runs: &[SharedChanges<Pair>], host: HostId) -> Vec<String> {
    let describe = |step: &ScopeChange<Pair>| match step {
        ScopeChange::Add(new) => format!("+{}", last_part(new)),
        ScopeChange::Update { new, .. } => format!("~{}", last_part(new)),
        ScopeChange::Remove { old, .. } => format!("-{}", last_part(old)),
    };
    runs.iter().filter(|run| run.hosts.contains(host)).flat_map(|run| &run.steps).map(describe).collect()
}

fn two_roles() -> Index<Pair> {
    index_of([
        host("h", "web"),
        policy("web", "role == 'web'", "app == 'a'"),
        policy("db", "role == 'db'", "app == 'b'"),
        pod("n", "a1", "a"),
        pod("n", "b1", "b"),
        namespace("a"),
        namespace("b"),
    ])
}

#[test]
fn keys_enter_before_their_cause_and_leave_well_after_it() {
    let mut index = two_roles();
    let h = attach(&mut index, "h");
    assert_eq!(scope(&index, h), ["kns.a", "a1", "web", "h"]);
    assert_eq!(steps(&index.apply([host("h", "db")]), h), ["+kns.b", "+b1", "+db", "~h"]);
    // What lingers stays up to date.
    assert_eq!(steps(&index.apply([pod("n", "a2", "a")]), h), ["+a2"]);
    let released = [(); 4].map(|()| steps(&index.release(), h));
    assert_eq!(released, [&[][..], &["-web"], &[], &["-a1", "-a2", "-kns.a"]]);
    assert!(!index.is_lingering());
}

#[test]
fn a_host_that_an_edited_policy_leaves_learns_nothing_of_the_edit() {
    let mut index = two_roles();
    let h = attach(&mut index, "h");
    assert_eq!(steps(&index.apply([policy("web", "role == 'other'", "all()")]), h), ["-web"]);
}

#[test]
fn a_pod_that_claims_a_host_as_its_node_is_like_any_other_pod() {
    let mut index = two_roles();
    let h = attach(&mut index, "h");
    assert_eq!(index.apply([policy("pods", "has(app)", "all()"), pod("h", "b2", "b")]), []);
    assert_eq!(steps(&index.apply([pod("h", "a2", "a")]), h), ["+a2"]);
    assert_eq!(index.fallbacks(), []);
}

#[test]
fn hosts_with_the_same_needs_share_a_class_and_their_runs() {
    let mut index = two_roles();
    assert_eq!(index.apply([host("i", "web"), host("j", "db")]), []);
    let [h, i, j] = ["h", "i", "j"].map(|name| attach(&mut index, name));
    assert_eq!(index.class(h), index.class(i));
    assert_ne!(index.class(h), index.class(j));
    assert_eq!(index.part(i, ScopePart::Own).unwrap(), [&host("i", "web")]);
    let runs = index.apply([pod("n", "a2", "a"), pod("n", "c1", "c"), pod("n", "a3", "a")]);
    let shapes: Vec<_> = runs.iter().map(|run| (run.hosts.iter().collect(), run.steps.len())).collect();
    assert_eq!(shapes, [(vec![h, i], 2)]);
    let counts = index.counts();
    assert_eq!((counts.hosts, counts.classes, counts.queries, counts.keys), (3, 2, 2, 12));
}

#[test]
fn a_host_keeps_its_own_endpoint_when_a_selector_lets_go_of_the_whole_fleet() {
    let names: Vec<_> = (0..200).map(|n| format!("h{n}")).collect();
    let mut index = index_of(names.iter().map(|name| host(name, "web")).chain([policy("p", "", "has(role)")]));
    let hosts: Vec<_> = names.iter().map(|name| attach(&mut index, name)).collect();
    assert_eq!(index.apply([policy("p", "", "has(other)")]).len(), 1);
    assert_eq!(index.release(), []);
    let runs = index.release();
    for (name, host) in names.iter().zip(hosts) {
        let expected: Vec<_> = names.iter().filter(|other| *other != name).map(|other| format!("-{other}")).collect();
        assert_eq!(steps(&runs, host), expected);
    }
    let made: usize = runs.iter().map(|run| run.steps.len()).sum();
    assert!(made <= 200 * 8, "the hosts share too little: {made} steps");
}

#[test]
fn hosts_that_admit_each_other_get_a_bulk_change_of_their_endpoints_as_one_run() {
    let names: Vec<_> = (0..200).map(|n| format!("h{n}")).collect();
    let mut index = index_of(names.iter().map(|name| host(name, "web")).chain([policy("p", "", "has(role)")]));
    names.iter().for_each(|name| _ = index.attach(name, crate::FelixNeeds::Unstated));
    let runs = index.apply(names[..120].iter().map(|name| host(name, "db")));
    assert_eq!(Vec::from_iter(runs.iter().map(|run| (run.hosts.len(), run.steps.len()))), [(200, 120)]);
}

#[test]
fn a_name_stays_attached_until_its_last_detachment() {
    let mut index = two_roles();
    let h = attach(&mut index, "h");
    assert_eq!(attach(&mut index, "h"), h);
    index.detach(h, FelixNeeds::Unstated);
    assert_eq!(index.size(h), Some(4));
    index.detach(h, FelixNeeds::Unstated);
    index.detach(h, FelixNeeds::Unstated);
    assert_eq!((index.size(h), index.counts().queries), (None, 0));
}

#[test]
fn a_fallback_names_its_key_and_reason_for_the_hosts_that_it_widens() {
    let node = ("/calico/resources/v3/projectcalico.org/nodes/h".to_owned(), "{}".to_owned());
    let deep = "(".repeat(100) + "all()" + &")".repeat(100);
    let odd_rule = v1("policy/Kind//p", json!({"selector": "name == 'h'", "inbound_rules": [{"novelty": 1}]}));
    for (record, reason, widens_others) in [
        (node, Fallback::HostIsNode, false),
        (v1("host/h/endpoint/h", json!({"novelty": 1})), Fallback::UnknownField, false),
        (odd_rule, Fallback::UnknownField, false),
        (policy("p", "name == 'h'", &deep), Fallback::UnreadableSelector, false),
        (policy("p", &deep, ""), Fallback::UnreadableSelector, true),
        (v1("policy/Kind//p", json!(7)), Fallback::UnreadableValue, true),
        (v1("novelty", json!({})), Fallback::UnknownKey, true),
    ] {
        let mut index = index_of([host("h", "web"), host("i", "web"), record.clone()]);
        let expected = [(record.0.as_bytes(), reason)];
        let for_others = &expected[..usize::from(widens_others)];
        let i = attach(&mut index, "i");
        assert_eq!(index.fallbacks(), for_others);
        let h = attach(&mut index, "h");
        assert_eq!(index.fallbacks(), expected);
        assert_eq!(index.fallbacks_of(h).unwrap(), expected);
        assert_eq!(index.fallbacks_of(i).unwrap(), for_others);
    }
}

#[test]
fn a_policy_that_would_take_too_much_work_gets_all_members_until_it_is_edited() {
    let pods = (0..1000).map(|n| pod("n", &n.to_string(), "a"));
    let mut index = index_of(pods.chain([host("h", "web"), v1("host/n/wireguard", json!({}))]));
    let h = attach(&mut index, "h");
    let tests = vec!["app starts with 'x'"; 496].join("||");
    let rules =
        (0..=MAX_WORK_PER_POLICY / (1000 * 500)).map(|n| json!({"src_selector": format!("{tests} || app == '{n}'")}));
    let costly = v1("policy/GlobalNetworkPolicy//p", json!({"inbound_rules": rules.collect::<Vec<_>>()}));
    assert_eq!(steps(&index.apply([costly.clone()]), h).len(), 1001);
    assert_eq!(index.fallbacks(), [(costly.0.as_bytes(), Fallback::TooMuchWork)]);
    assert_eq!(index.counts().work, 0);
    assert_eq!(steps(&index.apply([policy("p", "", "app == 'x'")]), h), ["~p"]);
    assert_eq!(index.fallbacks(), []);
}

#[test]
fn a_selector_that_outgrows_the_limit_on_work_loses_no_member() {
    let mut index = index_of([host("h", "web"), pod("n", "b1", "b"), policy("p", "", "app == 'a'")]);
    index.max_work = 1000;
    let h = attach(&mut index, "h");
    let pods = |range: std::ops::Range<u32>| range.map(|n| pod("n", &n.to_string(), "a"));
    assert_eq!(steps(&index.apply(pods(0..200)), h).len(), 200);
    assert_eq!(index.fallbacks(), []);
    let sent = steps(&index.apply_difference(pods(200..500)), h);
    assert_eq!((sent.len(), &*sent[0]), (301, "+b1"));
    assert_eq!(index.fallbacks()[0].1, Fallback::TooMuchWork);
    assert_eq!((index.size(h), index.counts().work), (Some(503), 0));
}

#[test]
fn policies_that_others_left_no_room_for_narrow_again_once_those_are_gone() {
    // More than one release tries, and each of them too costly for good.
    let hopeless = (0..9).map(|n| policy(&format!("hopeless-{n}"), "", &format!("has(a) || has(b) || has(n{n})")));
    let mut index = index_of(hopeless.chain([host("h", "web"), policy("first", "", "app == 'a'")]));
    index.max_work = 300;
    attach(&mut index, "h");
    let _ = index.apply([policy("second", "", "app == 'b'")]);
    let is_widened = |index: &Index<Pair>| index.fallbacks().iter().any(|(key, _)| key.ends_with(b"second"));
    assert!(is_widened(&index));
    let _ = index.apply([(policy("first", "", "").0, String::new())]);
    (0..6).for_each(|_| _ = index.release());
    assert!(!is_widened(&index));
    assert_eq!(index.fallbacks().len(), 9);
}
