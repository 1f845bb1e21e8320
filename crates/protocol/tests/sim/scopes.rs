//! Each host holds its scope, through lagging Typhas, stalls, restarts, and gateways that turn scoping on and off.
//!
//! Each run prints its seed. `SEED=n` repeats one, and `SEEDS=n` runs the first `n`.

use std::time::{Duration, Instant, UNIX_EPOCH};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serval_beacon::{BEACON_INTERVAL, Beacon};
use serval_protocol::{
    Now, failover::ConnectionLoss, feed::Publisher, limits::LINGER_INTERVAL, message::ClientHello,
    websocket::Transport::Raw,
};
use serval_scope::{FelixNeeds, Index};

use crate::{
    datastore::{BEACON, Datastore, clock},
    relay::Relay,
    rig::{Content, Rig, felix, seeds},
    scoping::Scoping,
};

const DEFAULT_SEEDS: u64 = 12;
const SECOND: Duration = Duration::from_secs(1);
const DISTURBED: u32 = 150;
const PATIENCE: u32 = 270;
const HOSTS: [&str; 3] = ["h0", "h1", "h2"];
/// Each change also writes its number here.
const VERSION: &str = "/calico/v1/config/Version";
const POLICY: &str = "/calico/v1/policy/GlobalNetworkPolicy//";
const PROFILE: &str = "/calico/resources/v3/projectcalico.org/profiles/";
/// The values of every label. Each has a network set, a profile and a policy that never change.
const COLOURS: [&str; 4] = ["red", "green", "blue", "grey"];

#[derive(Debug, Default)]
struct Counts {
    resumes_by_sketch: usize,
    fell_off_the_log: usize,
    views_refused: usize,
    narrow_scopes: usize,
}

impl Counts {
    /// Counts what a gateway has seen, at its end.
    fn add(&mut self, rig: &Rig) {
        self.resumes_by_sketch += rig.scoping.as_ref().map_or(0, |scoping| scoping.sketches_compared);
        self.fell_off_the_log += rig.scoping.as_ref().map_or(0, |scoping| scoping.backlogs_merged);
    }
}

#[test]
fn every_host_holds_its_scope_and_nothing_comes_before_what_it_needs() {
    let (mut counts, seeds) = (Counts::default(), seeds(DEFAULT_SEEDS));
    for seed in seeds.clone() {
        println!("SEED={seed}");
        World::new(seed, &mut counts).run();
    }
    println!("{counts:?}");
    let least =
        counts.resumes_by_sketch.min(counts.fell_off_the_log).min(counts.views_refused).min(counts.narrow_scopes);
    assert!((seeds.count() as u64) < DEFAULT_SEEDS || least >= 3, "the test shows little");
}

fn policy(role: &str, peers: &str) -> String {
    let rule = format!(r#"{{"action":"deny","src_selector":"colour == '{peers}'"}}"#);
    format!(r#"{{"selector":"role == '{role}'","inbound_rules":[{rule}]}}"#)
}

/// What never changes must be there whenever something that Felix holds calls for it.
fn assert_closed<const HOST: usize>(content: &Content) {
    let own = format!("/calico/v1/host/{}/", HOSTS[HOST]);
    for colour in COLOURS {
        let needs = [
            ("", format!("colour == '{colour}'"), format!("/calico/v1/netset/{colour}")),
            ("", format!(r#"["{colour}"]"#), format!("{PROFILE}{colour}")),
            (&*own, format!(r#""role":"{colour}""#), format!("{POLICY}{colour}")),
        ];
        for (prefix, sign, missing) in needs.iter().filter(|(.., needed)| !content.contains_key(needed)) {
            let caller = content.iter().find(|(key, value)| key.starts_with(prefix) && value.contains(sign));
            assert_eq!(caller, None, "it is there without {missing}");
        }
    }
}

fn scope(host: &str, whole: &Content) -> Content {
    let mut index = Index::new([]);
    let _ = index.apply_difference(whole.clone());
    let (host, _) = index.attach(host, FelixNeeds::Unstated);
    index.scope(host).unwrap().into_iter().cloned().collect()
}

struct Typha {
    rig: Rig,
    version: usize,
    cut_off_until: Instant,
}

struct Host {
    agent: Relay,
    felix: usize,
    version: usize,
}

struct World<'c> {
    rng: StdRng,
    counts: &'c mut Counts,
    now: Now,
    history: Vec<Datastore>,
    beacon: (Beacon, Instant),
    /// Whether a gateway that starts may be one that does not scope.
    switches: bool,
    typhas: Vec<Typha>,
    gateways: Vec<Relay>,
    hosts: Vec<Host>,
}

impl<'c> World<'c> {
    fn new(seed: u64, counts: &'c mut Counts) -> Self {
        let now = Now { instant: Instant::now(), wall: UNIX_EPOCH + 1_800_000_000 * SECOND };
        let beacon = Beacon::first(None, clock(now));
        let mut first = Datastore::ready().with(VERSION, "0").dated(beacon);
        for (colour, next) in COLOURS.into_iter().zip(COLOURS.into_iter().cycle().skip(1)) {
            first = first
                .with(
                    &format!("{PROFILE}{colour}"),
                    &format!(r#"{{"spec":{{"labelsToApply":{{"colour":"{colour}"}}}}}}"#),
                )
                .with(&format!("/calico/v1/netset/{colour}"), &format!(r#"{{"profile_ids":["{colour}"]}}"#))
                .with(&format!("{POLICY}{colour}"), &policy(colour, next));
        }
        let first =
            HOSTS.iter().fold(first, |store, host| store.with(&format!("/calico/v1/host/{host}/config/Own"), "1"));
        let typha = |_| Typha { rig: first.typha(now), version: 0, cut_off_until: now.instant };
        let mut world = Self {
            rng: StdRng::seed_from_u64(seed),
            counts,
            now,
            beacon: (beacon, now.instant + SECOND),
            switches: seed % 3 == 1,
            typhas: (0..2).map(typha).collect(),
            history: vec![first],
            gateways: Vec::new(),
            hosts: Vec::new(),
        };
        world.gateways = (0..2).map(|_| world.start_gateway()).collect();
        for (name, invariant) in HOSTS.into_iter().zip([assert_closed::<0>, assert_closed::<1>, assert_closed::<2>]) {
            let mut agent = Relay::agent_of(name, now, world.rng.random());
            let felix = agent.rig.join(ClientHello { hostname: name.into(), ..felix() }, Raw);
            agent.rig.clients[felix].model.invariant = Some(invariant);
            world.hosts.push(Host { agent, felix, version: 0 });
        }
        world
    }

    fn start_gateway(&mut self) -> Relay {
        let mut gateway = Relay::gateway(self.now, self.rng.random());
        if !self.switches || self.rng.random() {
            gateway.rig.publisher = Publisher::default().listing_changes();
            gateway.rig.scoping = Some(Scoping::new([1, 1 << 20][self.rng.random_range(0..2)], self.now.instant));
        }
        gateway
    }

    fn run(&mut self) {
        // A policy lingers for two intervals, and its members for two more.
        let (mut settled, lingering) = (0, 5 * LINGER_INTERVAL.as_secs());
        for second in 0..DISTURBED + PATIENCE {
            if second < DISTURBED {
                self.change();
                self.disturb();
            }
            self.advance();
            self.move_bytes();
            let all_current = (0..HOSTS.len()).filter(|&host| self.check(host)).count() == HOSTS.len();
            settled = if all_current && second >= DISTURBED { settled + 1 } else { 0 };
            if settled > lingering {
                return self.finish();
            }
            self.now += SECOND;
            let relays = self.gateways.iter_mut().chain(self.hosts.iter_mut().map(|host| &mut host.agent));
            for rig in relays.map(|relay| &mut relay.rig).chain(self.typhas.iter_mut().map(|typha| &mut typha.rig)) {
                rig.now = self.now;
            }
        }
        panic!("a host did not converge");
    }

    fn change(&mut self) {
        let [first, second] = [(); 2].map(|()| COLOURS[self.rng.random_range(0..COLOURS.len())]);
        let number = self.rng.random_range(0..HOSTS.len());
        let (key, value) = match self.rng.random_range(0..6) {
            0 => (format!("{POLICY}p{number}"), policy(first, second)),
            1 => (
                format!("/calico/v1/host/h{number}/endpoint/e"),
                format!(r#"{{"labels":{{"role":"{first}"}},"profile_ids":["{second}"]}}"#),
            ),
            2 => (
                format!("/calico/v1/host/n/workload/k8s/{first}/endpoint/e"),
                format!(r#"{{"profile_ids":["{second}"]}}"#),
            ),
            _ => return,
        };
        let value = if self.rng.random_ratio(1, 4) { "" } else { &value };
        self.write(self.history.last().unwrap().with(&key, value));
    }

    fn write(&mut self, state: Datastore) {
        self.history.push(state.with(VERSION, &self.history.len().to_string()));
    }

    fn disturb(&mut self) {
        let (either, host) = (self.rng.random_range(0..2), self.rng.random_range(0..HOSTS.len()));
        let later = self.now.instant + SECOND * self.rng.random_range(1..60);
        let mut typhas = Vec::from_iter(self.typhas.iter_mut().map(|typha| &mut typha.rig));
        let agent = &mut self.hosts[host].agent;
        match self.rng.random_range(0..100) {
            0..2 => self.typhas[either].cut_off_until = later,
            2..5 => {
                self.gateways[either].hang_up(&mut typhas);
                self.counts.add(&self.gateways[either].rig);
                self.gateways[either] = self.start_gateway();
                self.hosts.iter_mut().for_each(|host| host.agent.server_ended(either, ConnectionLoss::Failed));
            }
            5..9 => self.gateways[either].hang_up(&mut typhas),
            9..11 => self.gateways[either].cut_until = later,
            11..13 => agent.cut_until = later,
            13..25 => agent.hang_up(&mut Vec::from_iter(self.gateways.iter_mut().map(|gateway| &mut gateway.rig))),
            25..45 => {
                if let Some(link) = agent.link.as_mut().filter(|link| link.stalled_until + SECOND < self.now.instant) {
                    link.stalled_until = self.now.instant + 8 * SECOND;
                }
            }
            _ => {}
        }
    }

    fn advance(&mut self) {
        if self.beacon.1 <= self.now.instant {
            self.beacon = (self.beacon.0.next(SECOND, clock(self.now)), self.now.instant + BEACON_INTERVAL);
            self.write(self.history.last().unwrap().dated(self.beacon.0));
        }
        let latest = self.history.len() - 1;
        for typha in self.typhas.iter_mut().filter(|it| it.cut_off_until <= self.now.instant && it.version < latest) {
            // Step by step, so that the whole stream is closed too.
            for state in &self.history[typha.version + 1..] {
                state.send(&mut typha.rig.publisher);
                typha.rig.flush();
            }
            typha.version = latest;
        }
    }

    fn move_bytes(&mut self) {
        let mut typhas = Vec::from_iter(self.typhas.iter_mut().map(|typha| &mut typha.rig));
        let mut moved = true;
        while std::mem::take(&mut moved) {
            let size = [100, 100_000][self.rng.random_range(0..2)];
            typhas.iter_mut().for_each(|rig| moved |= rig.settle_hub());
            for gateway in &mut self.gateways {
                gateway.dial(&mut typhas);
                moved |= gateway.pump(&mut typhas, size) | gateway.rig.settle_hub();
            }
            let mut gateways = Vec::from_iter(self.gateways.iter_mut().map(|gateway| &mut gateway.rig));
            for Host { agent, felix, .. } in &mut self.hosts {
                agent.dial(&mut gateways);
                moved |= agent.pump(&mut gateways, size) | agent.rig.settle_hub() | agent.rig.pump(*felix, size);
            }
        }
    }

    /// What a host's Felix holds, without the beacon.
    fn held(&self, host: usize) -> Content {
        let Host { agent, felix, .. } = &self.hosts[host];
        let mut content = agent.rig.clients[*felix].model.content.clone();
        content.remove(BEACON);
        content
    }

    /// Returns whether the host has the latest state.
    fn check(&mut self, number: usize) -> bool {
        let (held, host) = (self.held(number), &mut self.hosts[number]);
        let felix = &host.agent.rig.clients[host.felix];
        assert_eq!((&felix.closed, &felix.error), (&None, &None), "Felix lost its connection");
        let Some(version) = held.get(VERSION).map(|version| version.parse::<usize>().unwrap()) else { return false };
        assert!(version >= std::mem::replace(&mut host.version, version), "{} went back in time", HOSTS[number]);
        // A change is several runs, so a host that is cut off may have only the first of them until it is in sync again.
        let link = host.agent.link.as_ref().zip(host.agent.server());
        if !link.is_some_and(|(link, server)| link.is_following(&self.gateways[server].rig)) {
            return false;
        }
        let whole = self.history[version].content();
        let is_in = |content: &Content, (key, value): (&String, &String)| content.get(key) == Some(value);
        assert!(held.iter().all(|entry| is_in(&whole, entry)), "{held:?} is no part of {whole:?}");
        assert!(
            scope(HOSTS[number], &whole).iter().all(|entry| is_in(&held, entry)),
            "{held:?} lacks some of {whole:?}"
        );
        version == self.history.len() - 1
    }

    fn finish(&mut self) {
        let whole = self.history.last().unwrap().content();
        for (number, name) in HOSTS.into_iter().enumerate() {
            let (held, agent) = (self.held(number), &self.hosts[number].agent);
            let is_scoped = self.gateways[agent.server().unwrap()].rig.scoping.is_some();
            assert_eq!(held, if is_scoped { scope(name, &whole) } else { whole.clone() });
            self.counts.narrow_scopes += usize::from(held.len() * 2 < whole.len());
            self.counts.views_refused += agent.rig.views_refused as usize;
        }
        self.gateways.iter().for_each(|gateway| self.counts.add(&gateway.rig));
    }
}

#[test]
fn a_change_whose_runs_together_outgrow_the_log_reaches_every_host() {
    let endpoint = |host| (format!("/calico/v1/host/h{host}/endpoint/e"), "{}".to_owned());
    let mut whole = Content::from_iter((0..20).map(endpoint));
    let mut rig = Rig::new(1 << 20);
    rig.publisher = Publisher::default().listing_changes();
    rig.scoping = Some(Scoping::new(3000, rig.now.instant));
    rig.resync(&whole);
    let hosts =
        Vec::from_iter((0..20).map(|host| rig.join(ClientHello { hostname: format!("h{host}"), ..felix() }, Raw)));
    rig.settle();

    // Each host has its own endpoint already, and so gets other runs than the rest.
    let (key, value) = (format!("{POLICY}all"), r#"{"inbound_rules":[{"src_selector":"all()"}]}"#);
    rig.upstream(&[(&key, value)]);
    rig.settle();
    whole.insert(key, value.to_owned());
    for host in hosts {
        assert_eq!((&rig.clients[host].closed, &rig.clients[host].model.content), (&None, &whole));
    }
}

#[test]
fn a_host_that_reads_its_scope_for_minutes_while_it_changes_converges_on_one_connection() {
    let set = |number: usize| format!("/calico/v1/netset/{number}");
    let mut rng = StdRng::seed_from_u64(1);
    let mut value = || format!(r#"{{"labels":{{"a":"{:x}"}}}}"#, rng.random::<u128>());
    let mut whole = Content::from_iter((0..4000).map(|number| (set(number), value())));
    whole.insert(format!("{POLICY}all"), r#"{"inbound_rules":[{"src_selector":"all()"}]}"#.into());
    whole.insert("/calico/v1/host/h0/endpoint/e".into(), "{}".into());
    let mut rig = Rig::new(1 << 20);
    rig.publisher = Publisher::default().listing_changes();
    rig.scoping = Some(Scoping::new(1 << 20, rig.now.instant));
    rig.resync(&whole);
    let host = rig.join(ClientHello { hostname: "h0".into(), ..felix() }, Raw);

    let mut seconds = 0;
    while !rig.clients[host].server.is_in_sync() || rig.clients[host].model.content != whole {
        // One set is replaced each second, and the host reads 1,500 bytes.
        let (old, new, value) = (set(seconds), set(seconds + 4000), value());
        rig.upstream(&[(&old, ""), (&new, &value)]);
        whole.remove(&old);
        whole.insert(new, value);
        for _ in 0..3 {
            rig.settle_hub();
            rig.pump(host, 500);
        }
        rig.now += SECOND;
        seconds += 1;
        assert!(seconds < 600 && rig.clients[host].closed.is_none(), "{:?}", rig.clients[host].closed);
    }
    assert!(seconds > 100 && rig.scoping.unwrap().backlogs_merged > 0);
}
