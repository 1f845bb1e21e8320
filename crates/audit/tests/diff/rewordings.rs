//! What only reads otherwise changes nothing, and a slip in it does.

use serde_json::json;

use crate::shop::{Shop, WEB, allow, db, host, object, offices, policy, rule};

const OFFICES: &str = "selector: net == 'offices'";

fn shop() -> Shop {
    Shop::with(&db(&[&allow(WEB, "5432, 5433"), &allow(OFFICES, "443")])).pruning()
}

/// Each means what [`shop`] has.
fn rewordings() -> Vec<(&'static str, String)> {
    let (web, admin) = (allow(WEB, "5432, 5433"), allow(OFFICES, "443"));
    let with_web = |source: &str| db(&[&allow(source, "5432, 5433"), &admin]);
    let with_offices = |source: &str| db(&[&web, &allow(source, "443")]);
    let part = |name: &str, spec: &str, rule: &str| policy(name, &format!("{spec}, ingress: [{rule}]"));
    let (on_db, both) = ("selector: role == 'db'", format!("{web}, {admin}"));
    let tier = object("Tier", "name: first", "order: 1");
    vec![
        ("rules in another order", db(&[&admin, &web])),
        ("a range of ports", db(&[&allow(WEB, "'5432:5433'"), &admin])),
        ("a rule for each port", db(&[&allow(WEB, "5433"), &admin, &allow(WEB, "5432")])),
        (
            "negated ports",
            db(&[&allow(WEB, "'5432:5440'").replace("ports:", "notPorts: ['5434:5440'], ports:"), &admin]),
        ),
        ("a protocol's number", db(&[&web.replace("TCP", "6"), &admin])),
        ("another selector", with_web("selector: \"role in {'web'} && has(role)\"")),
        ("a negated selector", with_web("selector: has(role), notSelector: role == 'db'")),
        ("addresses for a selector", with_web("nets: [10.0.1.1/32, 10.0.1.2/32]")),
        ("halves of a network", with_offices("nets: [192.0.2.0/25, 192.0.2.128/25]")),
        ("a network with a hole", with_offices("nets: [192.0.2.0/23], notNets: [192.0.3.0/24]")),
        ("halves in a network set", db(&[&web, &admin]) + &offices("192.0.2.128/25, 192.0.2.0/25")),
        ("a last Deny", db(&[&web, &admin, "{action: Deny}"])),
        ("a Log", db(&["{action: Log}", &web, &admin])),
        ("a rule that is shadowed", db(&[&web, &admin, &rule("Deny", WEB, "5432")])),
        ("a Deny and a wider Allow", db(&[&rule("Deny", WEB, "5434"), &allow(WEB, "'5432:5434'"), &admin])),
        ("another name and order", part("postgres", &format!("order: 7, {on_db}"), &both)),
        ("two policies", part("one", on_db, &web) + &part("other", on_db, &admin)),
        ("another selector of hosts", part("db", "selector: has(role) && role != 'web'", &both)),
        ("another tier", tier.clone() + &part("first.db", &format!("tier: first, {on_db}"), &both)),
        (
            "a tier that passes",
            tier + &part("first.all", "tier: first, selector: has(role)", "{action: Pass}") + &db(&[&web, &admin]),
        ),
        ("a policy for nobody", db(&[&web, &admin]) + &part("none", "selector: role == 'none'", "{action: Deny}")),
    ]
}

#[test]
fn a_rewording_changes_nothing() {
    let shop = shop();
    for (what, files) in rewordings() {
        let diff = shop.diff(&files);
        assert!(!diff.objects.is_empty(), "{what} edits no object");
        assert!(diff.exit_code() == 0 && diff.flow_watch().is_none(), "{what}:\n{}", diff.text());
        assert!(diff.text().ends_with("\nNo verdict changes.\n"), "{what}:\n{}", diff.text());
    }
}

#[test]
fn a_slip_in_a_rewording_is_found() {
    let shop = shop();
    for (what, files) in rewordings().into_iter().step_by(5) {
        let expected = ["Lost Inbound TCP 443", "Gained Inbound TCP 444"]
            .map(|it| format!("db-1,db-2 {it} 192.0.2.0-192.0.2.255"));
        assert_eq!(shop.lines(&files.replace("443", "444"))[1..], expected, "{what}");
    }
}

#[test]
fn the_same_objects_and_a_label_that_nothing_selects_change_nothing() {
    let diff = shop().diff(&db(&[&allow(WEB, "5432, 5433"), &allow(OFFICES, "443")]));
    assert_eq!((diff.exit_code(), &*diff.text()), (0, "No object changes. No verdict changes.\n"));
    let diff = Shop { prunes: false, ..shop() }.diff(&host("web-1", "web, rack: a", "10.0.1.1"));
    assert_eq!((diff.exit_code(), diff.objects.len()), (0, 1));
}

#[test]
fn an_unknown_matters_only_where_the_change_touches_it() {
    let network = json!({"addresses": {"10.0.2.2": null}, "routes": [["0.0.0.0/0", null]],
        "translations": [{"protocol": 6, "ports": [80, 80], "toAddress": "172.17.0.2"}]});
    let shop =
        shop().reporting("db-1", json!({"diverges": "it has no rules"})).reporting("db-2", json!({"network": network}));
    for (what, files) in rewordings().into_iter().step_by(4) {
        assert_eq!(shop.lines(&files), ["exit 0"], "{what}");
    }
    let shop = Shop { prunes: false, ..shop };
    let only_db_1 = "order: 1, selector: has(rack), ingress: [".to_owned() + &allow(WEB, "9") + "]";
    let files = host("db-1", "db, rack: a", "10.0.2.1") + &policy("rack", &only_db_1);
    assert_eq!(shop.lines(&files), ["exit 4", "db-1 Unknown Inbound TCP 9 10.0.1.1-10.0.1.2"]);
    let on_both = shop.lines(&policy("rack", &only_db_1.replace("has(rack)", "role == 'db'")));
    assert_eq!(on_both[..2], ["exit 3", "db-2 Gained Inbound TCP 9 10.0.1.1-10.0.1.2"]);
}
