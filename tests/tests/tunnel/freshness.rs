//! No failover or restart takes a host back to older policy, even with no beacon.

use std::path::PathBuf;

use serval_protocol::message::ClientHello;
use serval_tests::{
    agent::Agent,
    cluster::write_kubeconfig,
    gateway::{Gateway, Setup, TOKEN},
    host::felix,
    process::eventually,
    switch::Switch,
    typha::Link,
};

type Pair = (&'static str, &'static str);

pub const READY: Pair = ("/calico/v1/Ready", "true");
pub const ALLOW: Pair = ("/calico/v1/policy/GlobalNetworkPolicy//allow", "allow");
pub const DENY: Pair = ("/calico/v1/policy/GlobalNetworkPolicy//deny", "deny");
pub const LATER: Pair = ("/calico/v1/policy/GlobalNetworkPolicy//later", "later");
/// In the order of writing, which gives each its revision.
const WRITES: [Pair; 4] = [READY, ALLOW, DENY, LATER];

pub fn write(link: &Link, pairs: &[Pair]) {
    for pair in pairs {
        link.send_at(&(10 + WRITES.iter().position(|write| write == pair).unwrap()).to_string(), &[*pair]);
    }
}

pub fn serve(gateway: &Gateway, pairs: &[Pair]) -> Link {
    let link = gateway.typha().accept();
    write(&link, pairs);
    link.in_sync();
    link
}

/// Offers `older` more often than any count of refusals might allow.
fn offer_in_vain(gateway: &Gateway, older: &[Pair]) {
    let digest = gateway.metric("store_digest");
    for refusals in 1..=5 {
        let _link = serve(gateway, older);
        eventually("it is judged", || {
            gateway.metric("upstream_behind_total") == refusals || gateway.metric("store_digest") != digest
        });
        assert_eq!(gateway.metric("store_digest"), digest, "the older view was taken");
    }
}

#[test]
fn a_typha_that_missed_a_creation_or_a_deletion_is_not_followed() {
    for (change, after) in [(DENY, &[READY, ALLOW, DENY][..]), ((ALLOW.0, ""), &[READY])] {
        let gateway = Setup::new().start();
        let link = serve(&gateway, &[READY, ALLOW]);
        let mut host = gateway.host();
        host.converge(&[READY, ALLOW]);
        link.send_at("12", &[change]);
        host.converge(after);
        drop(link);

        offer_in_vain(&gateway, &[READY, ALLOW]);
        let newer = [after, &[LATER]].concat();
        let _link = serve(&gateway, &newer);
        host.converge(&newer);
        assert_eq!(host.view.updates[2..], [change.0, LATER.0]);
    }
}

#[test]
fn a_typha_that_is_in_sync_and_empty_wipes_nothing_and_a_large_deletion_is_reported() {
    let gateway = Setup::new().start();
    let link = serve(&gateway, &WRITES[..3]);
    let mut host = gateway.host();
    host.converge(&WRITES[..3]);
    drop(link);
    offer_in_vain(&gateway, &[]);
    gateway.process.wait_for_output("lacks the datastore's Ready key").unwrap();

    let _link = serve(&gateway, &[READY, LATER]);
    host.converge(&[READY, LATER]);
    gateway.process.wait_for_output("a resync deleted a large share of keys").unwrap();
    assert_eq!(gateway.metric("large_deletions_total"), 1);
}

/// Two replicas that are in touch with their Typhas, of which one lags, and a host that reaches the current one.
struct Fleet {
    current: (Gateway, Link),
    lagging: (Gateway, Link),
    balancer: Switch,
    kubeconfig: PathBuf,
    state: PathBuf,
}

impl Fleet {
    fn start() -> Self {
        let first = Setup::new().set("PING_INTERVAL", "200ms");
        let [lagging, current] = [first.replica(), first].map(|setup| {
            let gateway = setup.start();
            let link = serve(&gateway, &[READY, ALLOW]);
            (gateway, link)
        });
        let balancer = Switch::to(current.0.https);
        let setup = &current.0.setup;
        let [kubeconfig, state] = ["kubeconfig", "state"].map(|name| setup.dir.path().join(name));
        write_kubeconfig(&kubeconfig, &format!("https://{}", balancer.address), &setup.pki.ca_path(), TOKEN).unwrap();
        Self { current, lagging, balancer, kubeconfig, state }
    }

    fn agent(&self) -> Agent {
        Agent::start(&mut Agent::command(&self.kubeconfig, &self.state), &self.state)
    }

    /// Lets the lagging replica catch up, once the agent has come to it `dials` times or has settled for it.
    fn catch_up_after(&self, agent: &Agent, dials: u64) {
        let (gateway, link) = &self.lagging;
        let settled = || agent.process.log().matches("in sync with upstream").count();
        let before = settled();
        self.balancer.fail_over(Some(gateway.https));
        eventually("the agent has judged the replica", || {
            gateway.metric("streams_opened_total") > dials || settled() > before
        });
        assert_eq!(settled(), before, "the older view was taken");
        write(link, &[DENY, LATER]);
    }
}

#[test]
fn an_agent_does_not_follow_a_replica_that_hears_from_typha_but_lags() {
    let fleet = Fleet::start();
    let agent = fleet.agent();
    let mut client = agent.felix(felix());
    client.converge(&[READY, ALLOW]);
    write(&fleet.current.1, &[DENY]);
    client.converge(&WRITES[..3]);
    agent.process.wait_for_output("in sync with upstream").unwrap();

    fleet.catch_up_after(&agent, 4);
    agent.process.wait_for_output("the upstream may be behind").unwrap();
    client.converge(&WRITES);
    assert_eq!(client.view.updates[2..], [DENY.0, LATER.0]);
}

#[test]
fn nor_does_one_that_crashed_under_a_felix_that_lives_on() {
    let fleet = Fleet::start();
    let agent = fleet.agent();
    write(&fleet.current.1, &[DENY]);
    agent.felix(felix()).converge(&WRITES[..3]);
    drop(agent);
    // Only the marker is left to show what Felix has.
    let _ = std::fs::remove_file(fleet.state.join("policy"));
    fleet.balancer.fail_over(None);

    let agent = fleet.agent();
    let mut client = agent.felix(ClientHello { connection_id: 2, ..felix() });
    fleet.catch_up_after(&agent, 2);
    client.read_until(|client| client.view.in_sync);
    assert!(client.view.content.contains_key(DENY.0));
}
