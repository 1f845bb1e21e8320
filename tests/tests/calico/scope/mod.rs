//! Real Felix programs the same firewall from its scope as from the whole stream.
//!
//! Four Felixes have one name. On each stream, one reports to an external dataplane driver and one writes a real firewall.
//! `SEED=n` picks other changes, and `CHANGES=n` sets their number.

mod changes;
mod dataplane;
mod kernel;
mod nodes;
mod packets;

use std::{
    collections::BTreeSet,
    fs,
    net::Ipv4Addr,
    thread::sleep,
    time::{Duration, Instant},
};

use changes::{Changes, HOST};
use dataplane::{Driver, State};
use serval_loadtest::cluster::ApiClient;
use serval_tests::{
    gateway::Gateway,
    network::sh,
    process::{PATIENCE, eventually},
};

use crate::world::{Host, Way, World};

/// The kernels are compared, and the scoping gateway is restarted, once in this many changes.
const INTERVAL: u32 = 100;
/// The steps, in every two intervals, that are not random. The guard comes once during a restart, and twice live.
const GUARD_STEPS: [u32; 6] = [1, 2, INTERVAL / 2, INTERVAL / 2 + 1, INTERVAL + 1, INTERVAL + 2];
/// A change that Typha has not passed on by then has changed no value.
const NO_UPDATE: Duration = Duration::from_secs(1);

/// The agent turns off what follows the cluster's tunnels, but an operator may turn it on again.
const SETTINGS: [(&str, &str); 7] = [
    ("FELIX_FAILSAFEOUTBOUNDHOSTPORTS", "tcp:6443,tcp:2379"),
    ("FELIX_IPINIPENABLED", ""),
    ("FELIX_VXLANENABLED", ""),
    ("FELIX_VXLANPORT", "4789"),
    ("FELIX_SERVICELOOPPREVENTION", "Drop"),
    ("FELIX_ROUTESYNCDISABLED", "false"),
    ("FELIX_IPTABLESBACKEND", "legacy"),
];

/// The two Felixes on one stream.
struct Pair {
    driver: Driver,
    reporting: Host,
    enforcing: Host,
}

impl Pair {
    fn start(world: &World, version: &str, name: &str) -> Self {
        let mut driver = Driver::new(world.site.cluster.dir(), name);
        let external = [
            ("FELIX_USEINTERNALDATAPLANEDRIVER", "false"),
            ("FELIX_DATAPLANEDRIVER", driver.program.to_str().unwrap()),
        ];
        let start = |more: &[(&str, &str)]| {
            let machine = world.machine();
            machine.inside(|| sh("ip link add eth1 up type veth peer name eth9"));
            world.start_felix(version, Way::Tunnel, machine, HOST.into(), &[&SETTINGS, more].concat())
        };
        let (reporting, enforcing) = (start(&external), start(&[]));
        assert!(within(PATIENCE, || driver.read_first_state()), "the {name} stream's Felix did not get in sync");
        Self { reporting, enforcing, driver }
    }
}

struct Trial {
    whole: Pair,
    scoped: Pair,
    scoping: Gateway,
    markers: u32,
    world: World,
}

/// Waits are short and many, so this polls often.
fn within(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !holds() {
        if Instant::now() > deadline {
            return false;
        }
        sleep(Duration::from_millis(3));
    }
    true
}

/// A replica that sends scopes, to the hosts that start from now on.
fn start_scoping(world: &mut World) -> Gateway {
    let scoping = world.gateway.setup.replica().set("SCOPE", "host").set("PORT", "2379").set("DIRECT_PORT", "").start();
    world.endpoint = scoping.url();
    scoping
}

impl Trial {
    fn start(version: &str, changes: &mut Changes) -> Self {
        let mut world = World::unscoped(version, "epoll");
        let crd = world.site.cluster.dir().join("migrations.yaml");
        fs::write(&crd, changes::MIGRATIONS_CRD).unwrap();
        world.site.cluster.install_crds(&crd).unwrap();
        changes.populate(&world.site.cluster.api);
        world.run_typha(version);
        let whole = Pair::start(&world, version, "whole");
        let scoping = start_scoping(&mut world);
        let scoped = Pair::start(&world, version, "scoped");
        let mut trial = Self { whole, scoped, scoping, markers: 0, world };
        trial.settle();
        trial
    }

    fn next_marker(&mut self) -> String {
        self.markers += 1;
        format!("{}/32", Ipv4Addr::from(u32::from(Ipv4Addr::new(198, 18, 0, 0)) + self.markers))
    }

    /// Waits until both drivers have all that Typha has sent so far.
    fn settle(&mut self) {
        let marker = self.next_marker();
        changes::marker(&marker).write(&self.world.site.cluster.api);
        for Pair { driver, reporting, .. } in [&mut self.whole, &mut self.scoped] {
            assert!(within(PATIENCE, || driver.read_up_to(&marker) || !reporting.felix.is_running()), "no marker came");
            assert!(reporting.felix.is_running(), "Felix exited");
        }
    }

    /// Typha watches each kind by itself, so a marker that followed at once could overtake the change.
    fn change(&mut self, make: impl FnOnce(&ApiClient) -> String) -> String {
        let received = || self.world.gateway.metric("updates_received_total");
        let (before, what) = (received(), make(&self.world.site.cluster.api));
        within(NO_UPDATE, || received() > before);
        what
    }

    /// The scoped hosts get the change as a difference, from a replica that has never seen them.
    fn change_during_restart(&mut self, make: impl FnOnce(&ApiClient) -> String) -> String {
        self.scoping.process.signal(rustix::process::Signal::KILL).unwrap();
        self.scoping.process.wait().unwrap();
        let what = self.change(make);
        self.scoping.start_again();
        eventually("both agents are in sync", || self.scoping.metric("streams_synced_total") >= 2);
        // The first marker may be a part of the difference, in which it comes before the rest.
        self.settle();
        what
    }

    fn check_passing_states(&self, before: &State, what: &str) {
        let [whole, scoped] = [&self.whole, &self.scoped].map(|pair| &pair.driver.passing);
        let own = Vec::from_iter(scoped.iter().filter(|state| !whole.contains(state)));
        if !own.is_empty() {
            let excused: BTreeSet<_> = whole.iter().chain([before]).flat_map(packets::allowed).collect();
            let opened = Vec::from_iter(own.into_iter().flat_map(packets::allowed).filter(|it| !excused.contains(it)));
            assert!(opened.is_empty(), "{what} let these through for a moment: {opened:?}");
        }
    }

    fn compare_kernels(&mut self) -> Vec<String> {
        let marker = self.next_marker();
        changes::kernel_marker(&marker).write(&self.world.site.cluster.api);
        let mut kernels = [vec![], vec![]];
        // Felix removes the sets that it no longer needs a few at a time.
        let are_equal = within(PATIENCE, || {
            sleep(Duration::from_millis(200));
            kernels = [&self.whole, &self.scoped].map(|pair| kernel::firewall(&pair.enforcing));
            kernels[0] == kernels[1] && kernels[0].iter().any(|line| line.ends_with(marker.trim_end_matches("/32")))
        });
        let differing = kernel::differences(&kernels);
        assert!(differing.is_empty(), "the kernels differ in {differing:#?}");
        assert_eq!(kernels[0], kernels[1], "the order differs");
        assert!(are_equal, "the marker {marker} did not reach the kernels");
        self.settle();
        kernels.concat()
    }
}

fn number(variable: &str, default: u32) -> u32 {
    std::env::var(variable).map_or(default, |text| text.parse().unwrap())
}

fn the_firewall_is_the_same(version: &str) {
    let (seed, count) = (number("SEED", 1), number("CHANGES", 2100));
    let mut changes = Changes::new(seed.into());
    let mut trial = Trial::start(version, &mut changes);
    let (mut states, mut narrow, mut verdicts, mut kernel_lines) = (0, 0, BTreeSet::new(), BTreeSet::new());
    let mut tenants = [false; 2];
    for step in 1..=count {
        let before = trial.whole.driver.state.in_effect();
        [&mut trial.whole, &mut trial.scoped].into_iter().for_each(|pair| pair.driver.passing.clear());
        let is_scripted = GUARD_STEPS.contains(&(step % (2 * INTERVAL)));
        let make = |api: &ApiClient| if is_scripted { changes::toggle_guard(api) } else { changes.make(api) };
        let what = match step % INTERVAL == INTERVAL / 2 {
            true => trial.change_during_restart(make),
            false => trial.change(make),
        };
        let what = format!("Change {step} of seed {seed}, {what},");
        trial.settle();

        let [whole, scoped] = [&trial.whole, &trial.scoped].map(|pair| pair.driver.state.in_effect());
        assert!(whole == scoped, "{what} left these differences: {:#?}", whole.differences(&scoped));
        states += u32::from(whole != before);
        let has = |pair: &Pair, name| pair.driver.state.has_policy(name);
        assert!(!has(&trial.scoped, changes::CONFINED), "{what} sent a tenant's policy to the host");
        tenants[0] |= has(&trial.whole, changes::CONFINED);
        tenants[1] |= has(&trial.scoped, changes::ESCAPED);
        trial.check_passing_states(&before, &what);
        if step % INTERVAL == 0 {
            verdicts.insert(packets::allowed(&whole));
            // A scope that had fallen back to everything would pass whatever its rules are.
            assert_eq!(trial.scoping.metric("scope_fallbacks"), 0);
            // A policy with a hint can bring the crowd into the base for a while.
            narrow += u32::from(trial.scoping.metric("scope_base_keys") * 4 < trial.scoping.metric("store_keys"));
            kernel_lines.extend(trial.compare_kernels());
        }
    }
    println!("Calico {version}: {states} of {count} changes changed what Felix programs");
    println!("{} different sets of packets were allowed", verdicts.len());
    assert!(states > count / 4 && verdicts.len() as u32 > count / INTERVAL / 2, "the changes do too little");
    assert!(narrow > count / INTERVAL / 2, "the base was large most of the time");
    assert_eq!(tenants, [true; 2], "Felix took no tenant's hint, or no policy that breaks out of its namespace");
    for set in ["all-hosts-net", "all-vxlan-net"] {
        assert!(kernel_lines.iter().any(|line| line.starts_with("add") && line.contains(set)), "{set} had no member");
    }
}

#[needs::test(calico)]
fn felix_3_30_programs_the_same_firewall_from_its_scope() {
    the_firewall_is_the_same("3.30");
}

#[needs::test(calico)]
fn felix_3_32_programs_the_same_firewall_from_its_scope() {
    the_firewall_is_the_same("3.32");
}

#[needs::test(calico)]
fn felix_3_33_programs_the_same_firewall_from_its_scope() {
    the_firewall_is_the_same("3.33");
}
