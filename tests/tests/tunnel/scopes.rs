//! With `SERVAL_SCOPE=host`, each host gets only what can change its firewall.

use std::path::Path;

use rustix::process::Signal;
use serval_protocol::message::{ClientHello, SyncerType};
use serval_tests::{
    agent::Agent,
    gateway::{Gateway, Setup, TOKEN},
    host::{Host, felix},
    process::eventually,
    typha::Link,
};

crate::on_each_driver!(
    keys_enter_before_what_needs_them_and_leave_after_it,
    a_stalled_host_holds_up_no_other_and_then_gets_a_merged_backlog,
    what_is_not_understood_widens_the_scope_and_stops_nothing,
);

pub type Pair = (&'static str, &'static str);

pub const READY: Pair = ("/calico/v1/Ready", "true");
pub const WEB: Pair = ("/calico/v1/host/web/endpoint/e", r#"{"name":"*","labels":{"role":"web"}}"#);
const DB: Pair = ("/calico/v1/host/db/endpoint/e", r#"{"name":"*","labels":{"role":"db"}}"#);
const TEAM: Pair =
    ("/calico/resources/v3/projectcalico.org/profiles/kns.a", r#"{"spec":{"labelsToApply":{"pcns.team":"a"}}}"#);
const POD: Pair = ("/calico/v1/host/node/workload/k8s/a%2fp/endpoint/eth0", r#"{"profile_ids":["kns.a"]}"#);
pub const DENY: Pair = (
    "/calico/v1/policy/GlobalNetworkPolicy//deny",
    r#"{"selector":"role == 'web'","inbound_rules":[{"action":"deny","src_selector":"has(pcns.team)"}]}"#,
);
pub const CLUSTER: [Pair; 5] = [READY, WEB, DB, TEAM, POD];
pub const SCOPE_UNDER_DENY: [Pair; 5] = [READY, WEB, TEAM, POD, DENY];

fn hello(name: &str) -> ClientHello {
    ClientHello { hostname: name.into(), ..felix() }
}

fn host(gateway: &Gateway, name: &str) -> Host {
    Host::through_tunnel(gateway.connect(), TOKEN, hello(name))
}

fn agent(gateway: &Gateway, state: &Path) -> Agent {
    Agent::start(Agent::command(&gateway.kubeconfig("host", TOKEN), state).args(["--hostname", "web"]), state)
}

fn keys_enter_before_what_needs_them_and_leave_after_it(setup: Setup) {
    let gateway = setup.set("SCOPE", "host").start();
    let link = gateway.typha().serve(&CLUSTER);
    let [mut web, mut db] = ["web", "db"].map(|name| host(&gateway, name));
    web.converge(&[READY, WEB]);
    db.converge(&[READY, DB]);

    link.send(&[DENY]);
    web.converge(&SCOPE_UNDER_DENY);
    let mut late = host(&gateway, "web");
    late.converge(&SCOPE_UNDER_DENY);
    assert_eq!(late.view.updates[2..], [POD.0, DENY.0, WEB.0]);
    gateway.wait_for_metric("scope_classes", 2);

    link.send(&[(DENY.0, "")]);
    web.converge(&[READY, WEB]);
    assert_eq!(web.view.updates[2..], [TEAM.0, POD.0, DENY.0, DENY.0, POD.0, TEAM.0]);
    let setting = ("/calico/v1/config/A", "1");
    link.send(&[setting]);
    db.converge(&[READY, DB, setting]);
    assert_eq!(db.view.updates.len(), 3);

    // The list of quarantines is in every scope, and an account of its name in another namespace in none.
    let quarantines = ("/calico/resources/v3/projectcalico.org/profiles/ksa.serval-system.serval-quarantine", "{}");
    link.send(&[(&quarantines.0.replace("serval-system", "tenant"), "{}"), quarantines]);
    db.converge(&[READY, DB, setting, quarantines]);

    drop((web, late, db));
    gateway.wait_for_metric("scope_hosts", 0);
}

fn a_stalled_host_holds_up_no_other_and_then_gets_a_merged_backlog(setup: Setup) {
    let gateway = setup.set("SCOPE", "host").start();
    let link = gateway.typha().serve(&[READY]);
    let [mut stalled, mut reading] = ["web", "db"].map(|name| host(&gateway, name));
    [&mut stalled, &mut reading].into_iter().for_each(|host| host.converge(&[READY]));
    // Far more than the log and the sockets hold.
    let mut value = String::new();
    for _ in 0..150 {
        value = std::iter::repeat_with(fastrand::alphanumeric).take(256 << 10).collect();
        link.send(&[("/calico/v1/config/Large", &value)]);
        reading.converge(&[READY, ("/calico/v1/config/Large", &value)]);
    }
    stalled.converge(&[READY, ("/calico/v1/config/Large", &value)]);
    assert!(stalled.view.updates.len() < 100, "it got {} updates", stalled.view.updates.len());

    // This one is too large for the thread that sorts changes to encode.
    let value = value.repeat(17);
    link.send(&[("/calico/v1/config/Large", &value)]);
    link.send(&[("/calico/v1/config/Later", "1")]);
    for host in [&mut stalled, &mut reading] {
        host.converge(&[READY, ("/calico/v1/config/Large", &value), ("/calico/v1/config/Later", "1")]);
    }
}

fn what_is_not_understood_widens_the_scope_and_stops_nothing(setup: Setup) {
    let gateway = setup.set("SCOPE", "host").start();
    let link = gateway.typha().serve(&CLUSTER);
    let mut web = host(&gateway, "web");
    let with_rule = |field: &str, value: String| {
        serde_json::json!({"selector": "role == 'web'", "inbound_rules": [{field: value}]}).to_string()
    };
    let nested = "(".repeat(20_000) + "has(a)" + &")".repeat(20_000);
    for (reason, value) in [
        ("unreadable_selector", with_rule("src_selector", "has(".into())),
        ("unknown_field", with_rule("src_planet", "Mars".into())),
        ("unreadable_selector", with_rule("src_selector", nested)),
        ("unreadable_value", "[".repeat(500_000)),
        ("unreadable_selector", with_rule("src_selector", "has(a) || ".repeat(100_000) + "has(a)")),
    ] {
        link.send(&[(DENY.0, &value)]);
        web.converge(&[&CLUSTER[..], &[(DENY.0, &value)]].concat());
        gateway.wait_for_metric(&format!("scope_fallbacks{{reason=\"{reason}\""), 1);
    }
    assert!(gateway.process.log().contains(DENY.0));

    let unknown = ("/calico/v9/planets/mars", "red");
    link.send(&[DENY, unknown]);
    web.converge(&[&SCOPE_UNDER_DENY[..], &[unknown]].concat());
    gateway.wait_for_metric("scope_fallbacks{reason=\"unknown_key\"", 1);
    gateway.wait_for_metric("scope_fallbacks", 1);
}

#[test]
fn selectors_that_find_no_room_in_the_memory_budget_widen_the_scope() {
    let gateway = Setup::new().set("SCOPE", "host").set("MEMORY_BUDGET_BYTES", (32 << 20).to_string()).start();
    // They are within the limits on work.
    let rules = Vec::from_iter((0..25_000).map(|n| serde_json::json!({"src_selector": format!("a == '{n}'")})));
    let wide = serde_json::json!({"selector": "role == 'web'", "inbound_rules": rules}).to_string();
    let whole = [&CLUSTER[..], &[(DENY.0, &wide)]].concat();
    let _link = gateway.typha().serve(&whole);
    let mut web = host(&gateway, "web");
    web.converge(&whole);
    gateway.wait_for_metric("scope_fallbacks{reason=\"too_much_work\"", 1);
    assert_eq!(gateway.metric("memory_share_bytes{share=\"selectors\""), 4 << 20);
    let reserved = gateway.metric("memory_reserved_bytes{share=\"selectors\"");
    assert!(0 < reserved && reserved < gateway.metric("scope_index_bytes"));
}

#[test]
fn felix_keeps_its_connection_and_all_that_it_needs_while_the_scope_is_switched_either_way() {
    let (mut gateway, whole) = (Setup::new().start(), [&CLUSTER[..], &[DENY]].concat());
    let serve = |gateway: &Gateway| {
        let link = gateway.typha().accept();
        // The newest revision is that of a key outside the scope.
        link.send_at("10", &SCOPE_UNDER_DENY);
        link.send_at("20", &[DB]);
        link.in_sync();
        link
    };
    let _link = serve(&gateway);
    let agent = agent(&gateway, &gateway.setup.dir.path().join("state"));
    let mut client = agent.felix(felix());
    client.converge(&whole);
    for (scope, content) in [("host", &SCOPE_UNDER_DENY[..]), ("cluster", &whole), ("host", &SCOPE_UNDER_DENY)] {
        gateway.setup = gateway.setup.set("SCOPE", scope);
        gateway.restart();
        let _link = serve(&gateway);
        client.converge(content);
    }
    assert_eq!(client.view.updates[whole.len()..], [DB.0; 3]);
    assert!(!agent.process.log().contains(" behind"), "{}", agent.process.log());
}

#[test]
fn an_agent_resumes_its_scope_and_gives_felix_the_difference_in_a_safe_order() {
    let mut gateway = Setup::new().set("SCOPE", "host").start();
    let _link = gateway.typha().serve(&CLUSTER);
    let agent = agent(&gateway, &gateway.setup.dir.path().join("state"));
    let mut client = agent.felix(felix());
    client.converge(&[READY, WEB]);

    // A change outside the scope leaves nothing to send.
    gateway.restart();
    let _link = gateway.typha().serve(&[READY, WEB, TEAM, POD]);
    gateway.wait_for_metric("joins_total{by=\"resume\"", 1);

    gateway.restart();
    let _link = gateway.typha().serve(&[&[DENY][..], &CLUSTER].concat());
    client.converge(&SCOPE_UNDER_DENY);
    gateway.restart();
    let _link = gateway.typha().serve(&CLUSTER);
    client.converge(&[READY, WEB]);
    assert_eq!(client.view.updates[2..], [TEAM.0, POD.0, DENY.0, DENY.0, POD.0, TEAM.0]);
}

#[test]
fn a_scope_goes_neither_to_a_felix_of_another_name_nor_to_one_that_redials() {
    let gateway = Setup::new().set("SCOPE", "host").start();
    let _link = gateway.typha().serve(&CLUSTER);
    let mut agent = agent(&gateway, &gateway.setup.dir.path().join("state"));
    agent.felix(felix()).converge(&[READY, WEB]);

    let mut redialled = agent.felix(ClientHello { connection_id: 2, ..felix() });
    // It did not hold the key on this connection, which its view would take for a fault.
    redialled.view.content.insert(READY.0.into(), READY.1.into());
    redialled.end();
    assert_eq!(Vec::from_iter(redialled.view.content), [(READY.0.to_owned(), "false".to_owned())]);

    agent.felix_env.insert("FELIX_FELIXHOSTNAME".into(), "db".into());
    let mut other = agent.felix(felix());
    other.read_until(|host| host.session.server_hello().is_some());
    eventually("the agent says so", || agent.process.log().contains("NoHostEndpoint"));
    // The next thing to come is a ping.
    other.step().unwrap();
    assert!(other.view.updates.is_empty() && !other.view.in_sync);
}

#[test]
fn a_static_token_still_gets_the_other_syncers_whole() {
    let gateway = Setup::new().set("SCOPE", "host").start();
    let _felix = gateway.typha().serve(&CLUSTER);
    let mut bgp = Host::through_tunnel(gateway.connect(), TOKEN, ClientHello { syncer: SyncerType::Bgp, ..felix() });
    let link = gateway.typha().serve(&[DB]);
    bgp.converge(&[DB]);
    link.send(&[POD]);
    bgp.converge(&[DB, POD]);
}

#[test]
fn a_change_of_key_format_outside_the_scope_still_restarts_felix() {
    let gateway = Setup::new().set("SCOPE", "host").start();
    let link = gateway.typha().serve(&[READY, DB, ("/calico/v1/policy/tier/default/policy/deny", DENY.1)]);
    let mut db = host(&gateway, "db");
    db.converge(&[READY, DB]);
    drop(link);
    let _link = gateway.typha().serve(&[READY, DB, DENY]);
    db.converge(&[(READY.0, "false"), DB]);
    host(&gateway, "db").converge(&[READY, DB]);
}

/// An agent on a gateway whose Typha has sent `content` at revision 10.
fn scoped_agent(content: &[Pair]) -> (Gateway, Link, Agent) {
    let gateway = Setup::new().set("SCOPE", "host").start();
    let link = gateway.typha().accept();
    link.send_at("10", content);
    link.in_sync();
    let agent = agent(&gateway, &gateway.setup.dir.path().join("state"));
    (gateway, link, agent)
}

#[test]
fn a_key_that_left_the_scope_is_not_taken_back_from_a_replica_that_has_seen_only_other_writes() {
    let (mut gateway, link, mut agent) = scoped_agent(&SCOPE_UNDER_DENY);
    let (mut client, relabelled) = (agent.felix(felix()), (POD.0, "{}"));
    client.converge(&SCOPE_UNDER_DENY);
    link.send_at("30", &[relabelled]);
    client.converge(&[READY, WEB, DENY]);

    // The next process knows only what is on disk.
    agent.process.signal(Signal::TERM).unwrap();
    agent.process.wait().unwrap();
    gateway.restart();
    let lagging = gateway.typha().accept();
    lagging.send_at("10", &SCOPE_UNDER_DENY);
    lagging.send_at("20", &[DB]);
    lagging.in_sync();
    let agent = self::agent(&gateway, &gateway.setup.dir.path().join("state"));
    eventually("the agent refuses the view", || agent.process.log().contains(" behind"));
    agent.felix(felix()).converge(&[READY, WEB, DENY]);
}

#[test]
fn a_policy_that_comes_back_with_the_profile_through_which_it_selects_the_host_is_no_proof_of_age() {
    let heir = (WEB.0, r#"{"name":"*","profile_ids":["kns.a"]}"#);
    let policy = (DENY.0, r#"{"selector":"has(pcns.team)"}"#);
    let (mut gateway, link, agent) = scoped_agent(&[READY, TEAM, heir, policy]);
    let mut client = agent.felix(felix());
    client.converge(&[READY, TEAM, heir, policy]);
    link.send(&[(TEAM.0, "")]);
    client.converge(&[READY, heir]);

    gateway.restart();
    let link = gateway.typha().accept();
    link.send_at("10", &[READY, heir, policy]);
    link.send_at("20", &[TEAM]);
    link.in_sync();
    eventually("the agent has judged the view", || agent.process.log().contains(" behind"));
    assert!(agent.process.log().contains("may be behind"), "{}", agent.process.log());
}
