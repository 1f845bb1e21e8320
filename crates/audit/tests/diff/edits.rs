//! Each kind of edit, and exactly what it changes.

use serde_json::json;
use serval_audit::diff::{AccessChange, PolicyDiff};
use serval_explain::exact::{AnalysisBudget, ConnectionSpace};

use crate::shop::{Shop, WEB, allow, db, host, hosts, object, offices, policy, rule};

fn postgres() -> String {
    db(&[&allow(WEB, "5432")])
}

#[test]
fn a_rule_an_order_and_a_tier() {
    let shop = Shop::with(&postgres());
    assert_eq!(
        shop.lines(&db(&[&allow("nets: [10.0.1.2/31]", "5432")])),
        ["exit 3", "db-1,db-2 Lost Inbound TCP 5432 10.0.1.1", "db-1,db-2 Gained Inbound TCP 5432 10.0.1.3"]
    );

    let deny = |name: &str, place: &str| {
        policy(
            name,
            &format!("{place}, selector: role == 'db', ingress: [{}]", rule("Deny", "nets: [10.0.1.2/32]", "5432")),
        )
    };
    let lost = ["exit 3", "db-1,db-2 Lost Inbound TCP 5432 10.0.1.2"];
    let shop = Shop::with(&(postgres() + &deny("block", "order: 200")));
    assert_eq!(shop.lines(&deny("block", "order: 50")), lost);

    let tier = |order: u32| object("Tier", "name: security", &format!("order: {order}, defaultAction: Pass"));
    let shop = Shop::with(&[postgres(), tier(2_000_000), deny("security.block", "tier: security")].concat());
    assert_eq!(shop.lines(&tier(10)), lost);
}

#[test]
fn a_label_changes_what_a_host_gets_and_what_it_may_reach() {
    let shop = Shop::with(&postgres());
    assert_eq!(shop.lines(&host("web-2", "batch", "10.0.1.2")), ["exit 3", "db-1,db-2 Lost Inbound TCP 5432 10.0.1.2"]);
    let diff = shop.diff(&host("db-2", "spare", "10.0.2.2"));
    let [group] = &diff.groups[..] else { panic!("{}", diff.text()) };
    assert_eq!(
        (&group.names[..], group.changes[0].transition.change),
        (&["db-2".to_owned()][..], AccessChange::Gained)
    );
}

#[test]
fn a_network_set_and_an_outbound_rule() {
    let to_offices = "{action: Allow, protocol: UDP, destination: {selector: net == 'offices', ports: [514]}}";
    let shop = Shop::with(&policy("logs", &format!("{WEB}, egress: [{to_offices}]")));
    assert_eq!(
        shop.lines(&offices("192.0.2.0/25, '2001:db8::/127'")),
        [
            "exit 3",
            "web-1,web-2 Lost Outbound UDP 514 192.0.2.128-192.0.2.255",
            "web-1,web-2 Gained Outbound UDP 514 2001:db8::-2001:db8::1"
        ]
    );
}

#[test]
fn a_pod_whose_own_policy_changes() {
    let spec = |port| format!("selector: app == 'checkout', ingress: [{}]", allow("nets: [10.0.0.0/8]", port));
    let of_pod = |port| object("NetworkPolicy", "name: checkout, namespace: shop", &spec(port));
    assert_eq!(
        Shop::with(&of_pod("80")).lines(&of_pod("8080")),
        [
            "exit 3",
            "shop/checkout Lost Inbound TCP 80 10.0.0.0-10.255.255.255",
            "shop/checkout Gained Inbound TCP 8080 10.0.0.0-10.255.255.255"
        ]
    );
}

#[test]
fn a_host_that_comes_or_is_renumbered() {
    let shop = Shop::with(&postgres());
    assert_eq!(shop.lines(&host("web-3", "web", "10.0.1.3")), ["exit 3", "db-1,db-2 Gained Inbound TCP 5432 10.0.1.3"]);
    assert_eq!(
        shop.lines(&host("web-2", "web", "10.0.1.9")),
        ["exit 3", "db-1,db-2 Lost Inbound TCP 5432 10.0.1.2", "db-1,db-2 Gained Inbound TCP 5432 10.0.1.9"]
    );
    let diff = shop.diff(&host("db-3", "db", "10.0.2.3"));
    let changes = Vec::from_iter(diff.groups.iter().flat_map(|group| &group.changes).map(|it| &it.transition));
    let [change] = changes[..] else { panic!("{}", diff.text()) };
    assert_eq!((change.change, &*change.before.by), (AccessChange::Lost, "the host has no HostEndpoint"));
    // It is not there to be asked.
    assert!(diff.flow_watch().is_none());
}

#[test]
fn a_host_keeps_its_rules_when_its_last_endpoint_goes() {
    let shop = Shop::with(&postgres()).pruning();
    let without = |name, role, address| hosts().replace(&host(name, role, address), "") + &postgres();
    let without_db_2 = without("db-2", "db", "10.0.2.2");
    let diff = shop.diff(&without_db_2);
    assert_eq!((diff.exit_code(), &diff.warnings[0].hosts[..]), (0, &["db-2".to_owned()][..]));
    assert_eq!(
        shop.lines(&without("web-2", "web", "10.0.1.2")),
        ["exit 3", "db-1,db-2 Lost Inbound TCP 5432 10.0.1.2"]
    );

    // Which of the two is applied first is not known.
    assert_eq!(
        shop.lines(&without_db_2.replace("5432", "5432, 9")),
        ["exit 3", "db-1 Gained Inbound TCP 9 10.0.1.1-10.0.1.2", "db-2 Unknown Inbound TCP 9 10.0.1.1-10.0.1.2"]
    );

    // A Felix without an agent does open its host.
    let mut bare = shop;
    bare.facts.insert("db-2".to_owned(), Default::default());
    let diff = bare.diff(&without_db_2);
    assert!(
        !diff.text().contains("its last") && diff.text().contains("Access is gained on 1 host."),
        "{}",
        diff.text()
    );
}

#[test]
fn what_a_host_may_do_to_itself_is_no_change() {
    let shop =
        Shop::with(&(postgres() + &host("solo", "solo", "10.0.3.1") + &policy("solo", "selector: role == 'solo'")));
    let from_itself = format!("selector: role == 'solo', ingress: [{}]", allow("selector: role == 'solo'", "9"));
    assert_eq!(shop.lines(&policy("solo", &from_itself)), ["exit 0"]);
}

#[test]
fn a_forwarded_port_and_routed_traffic() {
    let network = json!({"addresses": {"10.0.2.1": null}, "routes": [["0.0.0.0/0", null]],
        "translations": [{"protocol": 6, "ports": [8080, 8080], "toAddress": "172.17.0.2", "toPorts": [80, 80]}]});
    let forward = |source| {
        let rules = format!("ingress: [{}], egress: [{{action: Allow}}]", allow(source, "80"));
        policy("containers", &format!("selector: role == 'db', applyOnForward: true, {rules}"))
    };
    let shop = Shop::with(&forward(WEB)).reporting("db-1", json!({"network": network}));
    let diff = shop.diff(&forward("nets: [10.0.1.1/32]"));
    assert_eq!(
        crate::shop::lines(&diff),
        [
            "exit 3",
            "db-1,db-2 Lost Inbound TCP 80 10.0.1.2",
            "db-1,db-2 Lost Routed TCP 80 10.0.1.2",
            "db-1 Lost Forwarded TCP 8080 10.0.1.2"
        ]
    );
    assert!(diff.text().contains("inbound TCP 8080, forwarded to 172.17.0.2:80, from host web-2"), "{}", diff.text());
}

#[test]
fn a_change_at_one_interface_names_its_address() {
    let endpoint = |name: &str, address: &str| {
        let spec = format!("node: gate, interfaceName: {name}, expectedIPs: [{address}]");
        object("HostEndpoint", &format!("name: gate-{name}, labels: {{side: {name}}}"), &spec)
    };
    let shop = Shop::with(&(endpoint("in", "10.0.4.1") + &endpoint("out", "198.51.100.1")));
    let diff = shop
        .diff(&policy("gate", &format!("selector: side == 'out', ingress: [{}]", allow("nets: [0.0.0.0/0]", "443"))));
    assert_eq!(json!(diff)["groups"][0]["addresses"], json!({"gate": ["198.51.100.1"]}));
    assert!(
        diff.text().contains(", at 198.51.100.1\n+ gained   inbound TCP 443 from any IPv4 address"),
        "{}",
        diff.text()
    );
}

#[test]
fn a_change_that_no_listed_address_shows_is_not_harmless() {
    let shop = Shop::with(&postgres());
    let spare = object("HostEndpoint", "name: spare, labels: {side: spare}", "node: db-2, interfaceName: eth1");
    let opening = policy("spare", &format!("selector: has(side), ingress: [{}]", allow("nets: [192.0.2.1/32]", "9")));
    assert_eq!(Shop::with(&(postgres() + &spare)).lines(&opening), ["exit 4", "db-2 Unknown Inbound TCP 9 192.0.2.1"]);

    let on = |interface: &str| host("db-2", "db", "10.0.2.2").replace("'*'", interface);
    let diff = shop.diff(&on("eth0"));
    assert_eq!((diff.exit_code(), &diff.warnings[0].hosts[..]), (4, &["db-2".to_owned()][..]));
    assert!(diff.text().ends_with("\nSome of the effect is unknown.\n"), "{}", diff.text());

    // Felix's own failsafes have this port, and those of an agent do not.
    let mut bare = Shop::with(&postgres());
    bare.keys.values_mut().for_each(|it| *it = String::from_utf8_lossy(it).replace("nonclusterhost", "other").into());
    let diff = bare.diff(&db(&[&allow(WEB, "5432, 6443")]));
    assert!(diff.exit_code() == 0 && diff.text().contains("lacks the label"), "{}", diff.text());
}

#[test]
fn a_staged_policy_counts_only_if_that_is_asked() {
    let staged = |spec: &str| object("StagedGlobalNetworkPolicy", "name: db", spec);
    let replacing = staged(&format!("selector: role == 'db', ingress: [{}]", allow("nets: [10.0.1.1/32]", "5432")));
    let shop = Shop::with(&postgres());
    let diff = shop.diff(&replacing);
    assert_eq!((diff.exit_code(), diff.objects[0].remark), (0, Some("it counts only with --staged")));

    let lost = ["exit 3", "db-1,db-2 Lost Inbound TCP 5432 10.0.1.2"];
    let shop = Shop { is_staged: true, ..shop };
    assert_eq!(shop.lines(&replacing), lost);
    assert!(shop.diff(&staged("stagedAction: Delete")).text().contains("Access is gained on 2 hosts."));
    assert_eq!(Shop { is_staged: true, ..Shop::with(&(postgres() + &replacing)) }.lines(""), lost);
}

#[test]
fn a_pool_that_starts_to_masquerade_changes_no_firewall_but_cuts_its_pods_off() {
    let pool = |spec: &str| object("IPPool", "name: pods", &format!("cidr: 10.128.0.0/16, {spec}"));
    let mut shop = Shop::with(&(pool("natOutgoing: false") + &db(&[&allow("selector: app == 'checkout'", "5432")])));
    let node = json!({"spec": {"bgp": {"ipv4Address": "172.16.0.1/24"}}});
    shop.keys.insert(b"/calico/resources/v3/projectcalico.org/nodes/node".into(), node.to_string().into());
    let tunnels = ["UDP 4789", "protocol 4"].map(|traffic| format!(" Unknown EndToEnd {traffic} 10.128.0.5"));
    assert_eq!(
        shop.lines(&pool("natOutgoing: true")),
        ["exit 3", " Lost EndToEnd TCP 5432 10.128.0.5", &tunnels[0], &tunnels[1]]
    );
    assert_eq!(shop.lines(&pool("natOutgoing: false, vxlanMode: Always")), ["exit 0"]);
}

#[test]
fn what_is_past_the_budget_is_unknown_and_never_unchanged() {
    let (shop, files) = (Shop::with(&postgres()), db(&[&allow(WEB, "5433")]));
    let within = |steps| {
        let space = ConnectionSpace::new(AnalysisBudget { steps, ..AnalysisBudget::default() });
        (shop.compare(&files, |before, after| PolicyDiff::within(&space, before, after)), space.steps_taken())
    };
    let needed = within(u64::MAX / 2).1;
    let codes = Vec::from_iter((0..=8).map(|eighths| within(needed * eighths / 8).0).map(|diff| {
        assert!(diff.unknown || diff.text().contains("Access is lost on 2 hosts. Access is gained on 2 hosts."));
        diff.exit_code()
    }));
    assert!(codes[0] == 4 && codes[8] == 3 && !codes.contains(&0), "{codes:?}");
}

#[test]
fn what_only_neighbours_gain_at_a_link_local_address() {
    let network = json!({"addresses": {"10.0.2.1": null}, "linkLocal": ["fe80::1"], "routes": [["0.0.0.0/0", null]]});
    let shop = Shop::with(&postgres()).reporting("db-1", json!({"network": network}));
    let lines = shop.lines(&db(&[&allow(WEB, "5432"), &allow("nets: ['fe80::/126']", "9")]));
    assert_eq!(lines, ["exit 3", "db-1,db-2 Gained Inbound TCP 9 fe80::-fe80::3"]);
}
