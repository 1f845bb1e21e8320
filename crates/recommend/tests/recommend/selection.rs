//! Whom the policies select, what they are called, and where they go.

use serde_json::json;
use serval_recommend::ExistingPolicy;

use crate::fleet::*;

/// Each policy's selector, up to the tests that all have.
fn selectors(fleet: &Fleet) -> Vec<String> {
    let specs = fleet.specs();
    specs.values().map(|spec| spec["selector"].as_str().unwrap().split(IS_HOST).next().unwrap().to_owned()).collect()
}

#[test]
fn no_policy_selects_or_admits_a_host_outside_the_selection() {
    let mut fleet = Fleet::of(&[
        ("db-1", "role=db env=prod"),
        ("web-1", "role=web env=prod"),
        ("db-2", "role=db env=test"),
        ("web-2", "role=web env=test"),
        ("db-3", "role=db env=prod canary="),
    ]);
    fleet.see(tcp("10.0.0.2", "10.0.0.1", 5432, 1));
    fleet.hosts.iter_mut().for_each(|(host, is_asked)| *is_asked = host.name == "db-1");
    assert_eq!(selectors(&fleet), ["role == 'db' && env == 'prod' && !has(canary)"]);
    assert_eq!(fleet.rules("db"), ["in TCP role == 'web' && env == 'prod' > 5432"]);
    let first = fleet.specs();

    fleet.hosts.iter_mut().for_each(|(host, is_asked)| *is_asked = host.name == "db-2");
    assert!(!first.contains_key(fleet.specs().keys().next().unwrap()));

    fleet.hosts[0].0.labels.insert("env".into(), "test".into());
    assert_has(&fleet.try_recommend().unwrap_err().to_string(), "it would also select db-1, which no label sets apart");
}

#[test]
fn no_rule_admits_another_tenant_or_role_that_shares_a_label() {
    let mut fleet = Fleet::of(&[
        ("db-a", "role=db tenant=a app=shop"),
        ("web-a", "role=web tenant=a"),
        ("db-b", "role=db tenant=b"),
        ("web-b", "role=web tenant=b"),
        ("logs", "role=logs"),
        ("job", "app=shop"),
    ]);
    for (from, to, port) in [(2, 1, 5432), (4, 3, 5432), (2, 5, 514), (4, 5, 514), (2, 5, 9200), (6, 5, 80)] {
        fleet.see(tcp(&format!("10.0.0.{from}"), &format!("10.0.0.{to}"), port, 1));
    }
    assert_eq!(fleet.rules("db-a"), ["in TCP role == 'web' && tenant == 'a' > 5432"]);
    assert_eq!(fleet.rules("db-b"), ["in TCP role == 'web' && tenant == 'b' > 5432"]);
    assert_eq!(selectors(&fleet)[..2], ["role == 'db' && tenant == 'a'", "role == 'db' && tenant == 'b'"]);
    let logs = [
        "in TCP app == 'shop' && !has(role) && !has(tenant) > 80",
        "in TCP role == 'web' > 514",
        "in TCP role == 'web' && tenant == 'a' > 9200",
    ];
    assert_eq!(fleet.rules("logs"), logs);
}

#[test]
fn what_the_user_selects_by_stays_in_the_selector() {
    let mut fleet = Fleet::of(&[("db-1", "role=db env=prod rack=7"), ("other", "env=prod")]);
    fleet.selected_by = vec!["env".into()];
    assert_eq!(selectors(&fleet), ["role == 'db' && env == 'prod'", "env == 'prod' && !has(rack)"]);
}

#[test]
fn hosts_that_were_not_watched_or_cannot_be_selected_are_named() {
    let mut fleet = Fleet::of(&[
        ("db-1", "role=db"),
        ("db-2", "role=db"),
        ("web-1", "role=web"),
        ("bare", ""),
        ("quoted", "role=a'||all()"),
        ("unmarked", "role=db"),
        ("odd", "role=True_1.X"),
    ]);
    fleet.hosts[5].0.labels = labels("role=db");
    fleet.failing = vec!["db-2", "web-1"];
    fleet.see(tcp("10.9.0.1", "10.0.0.2", 23, 9));
    (4..7).for_each(|last| fleet.see(tcp(&format!("10.0.0.{last}"), "10.0.0.1", 5432, 9)));
    assert_eq!(selectors(&fleet), ["role == 'db'", "role == 'True_1.X'"]);
    assert!(fleet.specs().keys().last().unwrap().starts_with("true-1-x-"));
    assert_eq!(fleet.rules("db"), ["in TCP 10.0.0.4/32,10.0.0.5/32,10.0.0.6/32 > 5432"]);
    for said in [fleet.comments(), fleet.try_recommend().unwrap().remarks.join(" ")] {
        assert_has(&said, "No history came from db-2.");
        assert_has(&said, "No policy for role=web (web-1): none of them has answered");
        assert_has(&said, "No policy for bare, quoted: a policy selects by label.");
        assert_has(&said, "No policy for unmarked: only a HostEndpoint with the label");
    }
}

#[test]
fn a_policy_comes_last_unless_another_denies_everything() {
    let mut fleet = Fleet::of(&[("db-1", "role=db")]);
    let policy = |name: &str, order: f64, selector: &str, rule| {
        ExistingPolicy::read(name.into(), &json!({"order": order, "selector": selector, "ingress": [rule]}))
    };
    fleet.policies = vec![
        policy("open", 10.0, "all()", json!({"action": "Allow", "source": {}})),
        policy("block", 999.5, "all()", json!({"action": "Deny", "source": {"nets": ["20.0.0.0/8"]}})),
        policy("theirs", 20.0, "role == 'web'", json!({"action": "Deny"})),
    ];
    assert!(fleet.specs()["db"]["order"].is_null());
    assert_has(&fleet.comments(), "On the hosts of role=db, the policy open allows everything.");
    assert!(!fleet.comments().contains("block"));
    fleet.policies.push(policy("rest", 1000.0, "", json!({"action": "Deny"})));
    assert_eq!(fleet.specs()["db"]["order"], 999.75);

    fleet.policies = vec![policy("onward", 50.0, "", json!({"action": "Pass"}))];
    assert_eq!(fleet.specs()["db"]["order"], 49);
    let block = json!({"action": "Deny", "source": {"nets": ["20.0.0.0/8"]}});
    fleet.policies = vec![
        ExistingPolicy::read("edge".into(), &json!({"order": 5, "ingress": [block, {"action": "Deny"}]})),
        ExistingPolicy::read("quarantine".into(), &json!({"ingress": [block]})),
    ];
    assert!(fleet.specs()["db"]["order"].is_null());
    assert_has(&fleet.comments(), "the policy edge lets nothing reach the recommended one");
    assert_has(&fleet.comments(), "the policy quarantine has no order");
}
