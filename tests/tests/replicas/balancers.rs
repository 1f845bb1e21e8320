//! Real agents behind real HAProxy and real nginx, while replicas, the balancer and Typha come and go.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::Duration,
};

use serval_loadtest::{
    gateway::{get, metric},
    typha::SyntheticTypha,
};
use serval_protocol::{
    Entry,
    message::{Update, string_revision},
};
use serval_tests::{
    agent::Agent,
    cluster::write_kubeconfig,
    gateway::{Setup, TOKEN},
    host::felix,
    process::{eventually, free_port},
    replicas::{Balancer, Replicas},
    wire::Wire,
};

const HOSTS: u64 = 6;
/// Enough for a sketch to be worth it.
const KEYS: usize = 300;

/// What Typha holds at a version: each step changes one key, and says how far it has come.
fn state(version: usize) -> impl Iterator<Item = (String, String)> {
    let last_change = move |key: usize| version.checked_sub(key).map(|since| version - since % KEYS);
    let keys = (0..KEYS).map(move |key| (format!("/key/{key}"), format!("{:?}{:1000}", last_change(key), "")));
    keys.chain([("/version".to_owned(), version.to_string())])
}

/// No revisions, so that nothing but the age of a replica's view keeps a host from going back.
fn entries(pairs: impl Iterator<Item = (String, String)>) -> Vec<Entry> {
    let revision = &string_revision("");
    pairs
        .map(|(key, value)| {
            Entry::new(&Update { key: key.as_bytes(), value: value.as_bytes(), revision, ..Update::default() })
        })
        .collect()
}

struct Host {
    agent: Agent,
    health: SocketAddr,
    /// The version that its Felix has. That Felix fails if it loses its connection or goes back.
    version: Arc<Mutex<Option<usize>>>,
    felix: JoinHandle<()>,
}

struct World {
    hosts: Vec<Host>,
    replicas: Replicas,
    wires: Vec<Wire>,
    typha: Arc<Mutex<(SyntheticTypha, usize)>>,
}

impl World {
    fn start(kind: Balancer) -> Self {
        let first = Setup::new().with_typha_tls().set("THREADS", "1");
        let typha = SyntheticTypha::start(&first.pki, entries(state(0))).unwrap();
        let wires: Vec<_> = (0..3).map(|_| Wire::to(typha.address)).collect();
        let setups = [first.replica(), first.replica(), first].into_iter().rev().zip(&wires);
        let gateways = setups.map(|(setup, wire)| setup.set("TYPHA_ENDPOINT", wire.address.to_string()).start());
        let address = SocketAddr::from(([127, 0, 0, 1], free_port()));
        let replicas = Replicas::behind(kind, address, gateways.collect());

        let setup = &replicas.gateways[0].setup;
        let kubeconfig = setup.dir.path().join("kubeconfig");
        write_kubeconfig(&kubeconfig, &format!("https://{address}"), &setup.pki.ca_path(), TOKEN).unwrap();
        let host = |number: u64| {
            let (state_dir, health) =
                (setup.dir.path().join(number.to_string()), SocketAddr::from(([127, 0, 0, 1], free_port())));
            let agent = Agent::start(
                Agent::command(&kubeconfig, &state_dir).env("SERVAL_HEALTH_LISTEN", health.to_string()),
                &state_dir,
            );
            let (mut felix, version) = (agent.felix(felix()), Arc::new(Mutex::new(None)));
            let seen = version.clone();
            let felix = thread::spawn(move || {
                while felix.step().is_ok() {
                    let Some(version) = felix.view.content.get("/version").filter(|_| felix.view.in_sync) else {
                        continue;
                    };
                    let version = version.parse().unwrap();
                    assert!(Some(version) >= *seen.lock().unwrap(), "it was rolled back");
                    if felix.view.content == state(version).collect() {
                        *seen.lock().unwrap() = Some(version);
                    }
                }
            });
            Host { agent, health, version, felix }
        };
        let world =
            Self { hosts: (0..HOSTS).map(host).collect(), replicas, wires, typha: Arc::new(Mutex::new((typha, 0))) };
        world.converge();
        world
    }

    /// Five changes a second, for as long as the world lasts.
    fn keep_changing(&self) {
        let typha = Arc::downgrade(&self.typha);
        thread::spawn(move || {
            while let Some(typha) = typha.upgrade() {
                {
                    let (typha, version) = &mut *typha.lock().unwrap();
                    *version += 1;
                    typha.change(entries(
                        state(*version).zip(state(*version - 1)).filter(|(new, old)| new != old).map(|(new, _)| new),
                    ));
                }
                thread::sleep(Duration::from_millis(200));
            }
        });
    }

    /// Waits until every Felix holds exactly the present version or a later one.
    #[track_caller]
    fn converge(&self) {
        let version = self.typha.lock().unwrap().1;
        eventually("every Felix has caught up", || {
            assert!(self.hosts.iter().all(|host| !host.felix.is_finished()), "a Felix lost its connection");
            self.hosts.iter().all(|host| *host.version.lock().unwrap() >= Some(version))
        });
    }

    fn agents_count(&self, series: &str) -> u64 {
        self.hosts.iter().map(|host| metric(host.health, &format!("serval_agent_{series}")).unwrap() as u64).sum()
    }
}

fn no_felix_notices_anything(kind: Balancer) {
    let mut world = World::start(kind);
    world.keep_changing();
    world.replicas.kill_the_busiest(HOSTS);
    world.converge();
    world.replicas.roll(HOSTS);
    world.converge();
    world.replicas.reload(HOSTS);
    world.converge();
    {
        let (typha, version) = &mut *world.typha.lock().unwrap();
        *version += 10;
        *typha = SyntheticTypha::start(&world.replicas.gateways[0].setup.pki, entries(state(*version))).unwrap();
        world.wires.iter().for_each(|wire| wire.point_at(Some(typha.address)));
    }
    world.converge();
    assert!(world.agents_count(r#"tunnel_events_total{event="resumed""#) >= HOSTS);
    assert_eq!(world.agents_count("clients_closed_total"), 0);
}

#[needs::test("haproxy")]
fn no_felix_notices_anything_behind_haproxy() {
    no_felix_notices_anything(Balancer::HaProxy);
}

#[needs::test("nginx")]
fn no_felix_notices_anything_behind_nginx() {
    no_felix_notices_anything(Balancer::Nginx);
}

fn hosts_leave_a_replica_that_is_cut_off_and_none_goes_back(kind: Balancer) {
    let world = World::start(kind);
    world.keep_changing();
    let cut = world.replicas.busiest();
    world.wires[cut].point_at(None);
    let version = world.typha.lock().unwrap().1;
    eventually("some hosts are ahead of it", || {
        world.hosts.iter().any(|host| *host.version.lock().unwrap() > Some(version + 5))
    });
    // Now some of those land on it, before anybody knows that it is cut off.
    world.replicas.reload(HOSTS);
    let stale = &world.replicas.gateways[cut];
    assert!(stale.metric("streams") > 0);
    eventually("its hosts have left", || stale.metric("streams") == 0);
    world.converge();
    assert!(world.agents_count(r#"tunnel_events_total{event="left_stale""#) > 0);
    assert!(stale.is_ready(), "it must keep its API routes");
}

#[needs::test("haproxy")]
fn hosts_leave_a_replica_that_is_cut_off_behind_haproxy() {
    hosts_leave_a_replica_that_is_cut_off_and_none_goes_back(Balancer::HaProxy);
}

#[needs::test("nginx")]
fn hosts_leave_a_replica_that_is_cut_off_behind_nginx() {
    hosts_leave_a_replica_that_is_cut_off_and_none_goes_back(Balancer::Nginx);
}

#[needs::test("nginx")]
fn with_typha_gone_agents_say_so_and_keep_idle_tunnels_through_a_30_second_limit() {
    let world = World::start(Balancer::Nginx);
    assert_eq!(get(world.hosts[0].health, "/readiness").unwrap(), (200, "in sync\n".to_owned()));
    world.wires.iter().for_each(|wire| wire.point_at(None));
    for host in &world.hosts {
        eventually("it is stale", || metric(host.health, "serval_agent_staleness_seconds").unwrap() > 42.0);
        assert!(get(host.health, "/readiness").unwrap().1.starts_with("stale for "));
    }
    // The firewall came from this store, so a Felix that restarts has nothing fresher to wait for.
    let mut late = world.hosts[0].agent.felix(felix());
    late.read_until(|late| late.view.in_sync);
    assert_eq!((late.view.content.len(), &*late.view.content["/version"]), (KEYS + 1, "0"));
    {
        let (typha, version) = &mut *world.typha.lock().unwrap();
        *version += 1;
        typha.change(entries(state(*version)));
        world.wires.iter().for_each(|wire| wire.point_at(Some(typha.address)));
    }
    late.read_until(|late| late.view.content["/version"] == "1");
    world.converge();
    assert_eq!(world.agents_count("tunnel_failures_total"), 0);
}
