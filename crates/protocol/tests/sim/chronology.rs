//! Guarantee 7 under lagging and paused processes, Typhas that are cut off or empty, restores, a beacon that stops,
//! and agents that restart under a Felix that lives on. `SEED=n` traces one run, and `SEEDS=n` runs the first `n`.

use std::{
    collections::BTreeSet,
    panic::{AssertUnwindSafe, catch_unwind},
    time::{Duration, Instant, UNIX_EPOCH},
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serval_beacon::{BEACON_INTERVAL, Beacon, SECOND_BEACON_AFTER};
use serval_protocol::{
    Entry, Now,
    content::Digest,
    failover::ConnectionLoss,
    freshness::{Evidence, ResyncGrounds},
    limits::OLDER_VIEW_WAIT,
    message::ClientHello,
    websocket::Transport::Raw,
};

use crate::{
    datastore::{Datastore, clock},
    relay::Relay,
    resume::stored,
    rig::{Rig, felix, seeds},
};

const DEFAULT_SEEDS: u64 = 200;
/// The seeds among the first 100,000 that fail. In each, a process has missed both a change and its undoing, which no
/// rule can tell from a healthy case. `docs/internals/testing.md` says why.
const KNOWN_TO_FAIL: &[u64] = &[
    25116, 32712, 35305, 40116, 44316, 46672, 51568, 51650, 51950, 61426, 62846, 72390, 76376, 76652, 79076, 82360,
    83855, 84120, 84456, 95020,
];
const SECOND: Duration = Duration::from_secs(1);
/// Faults begin within this many seconds, and each is over before an older view can be waited out.
const DISTURBED: u32 = 120;
const LONGEST_FAULT: u32 = 90;

#[derive(Debug, Default)]
struct Counts {
    views_refused: u64,
    restores_followed: u64,
    typhas_left: u64,
    restarts_with_an_older_copy: u64,
}

#[test]
fn no_felix_ever_goes_back_in_time() {
    let mut counts = Counts::default();
    let seeds = seeds(DEFAULT_SEEDS);
    let fails = |seed: &u64| catch_unwind(AssertUnwindSafe(|| World::new(*seed, &mut counts).run())).is_err();
    let failed = BTreeSet::from_iter(seeds.clone().filter(fails));
    let known = BTreeSet::from_iter(KNOWN_TO_FAIL.iter().copied().filter(|seed| seeds.contains(seed)));
    let (new, mended) = (&failed - &known, &known - &failed);
    assert!(failed == known, "these seeds fail: {new:?}; these are listed as failing, but pass: {mended:?}");
    println!("{counts:?}");
    let Counts { views_refused, restores_followed, typhas_left, restarts_with_an_older_copy } = counts;
    let least = views_refused.min(restores_followed).min(typhas_left).min(restarts_with_an_older_copy);
    assert!((seeds.count() as u64) < DEFAULT_SEEDS || least >= 3, "the test shows little");
}

struct Typha {
    rig: Rig,
    /// The index of the state that it serves.
    state: usize,
    fault: Fault,
    fault_ends: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    CutOff,
    Lags(Duration),
    /// It gets no more updates, and is replaced when the fault ends.
    Stuck,
}

struct Host {
    agent: Relay,
    /// Felix's connection. There is none while the agent withholds its store.
    felix: Option<usize>,
    /// The earliest state that Felix's firewall can have come from.
    firewall: usize,
    /// What the agent notes before it serves Felix.
    marker: Option<(Digest, Evidence)>,
    copy: Vec<Entry>,
}

struct World<'c> {
    seed: u64,
    is_traced: bool,
    rng: StdRng,
    counts: &'c mut Counts,
    now: Now,
    /// Every state that the datastore has had, and since when. A restore is a later state with earlier revisions.
    history: Vec<(Instant, Datastore)>,
    /// The beacon of the writer's run, if it is in one, and when it writes next. `None` where there is no writer.
    writer: Option<(Option<Beacon>, Instant)>,
    last_beacon: u64,
    typhas: Vec<Typha>,
    gateways: Vec<Relay>,
    hosts: Vec<Host>,
}

impl<'c> World<'c> {
    fn new(seed: u64, counts: &'c mut Counts) -> Self {
        let now = Now { instant: Instant::now(), wall: UNIX_EPOCH + 1_800_000_000 * SECOND };
        let mut rng = StdRng::seed_from_u64(seed);
        let host =
            |seed| Host { agent: Relay::agent(now, seed), felix: None, firewall: 0, marker: None, copy: Vec::new() };
        let mut world = Self {
            seed,
            is_traced: std::env::var_os("SEED").is_some(),
            counts,
            now,
            history: vec![(now.instant, Datastore::default()), (now.instant, Datastore::ready())],
            writer: (!seed.is_multiple_of(4)).then_some((None, now.instant)),
            last_beacon: 0,
            typhas: Vec::new(),
            gateways: (0..2).map(|_| Relay::gateway(now, rng.random())).collect(),
            hosts: (0..2).map(|_| host(rng.random())).collect(),
            rng,
        };
        world.write_beacon();
        world.typhas = (0..2).map(|_| world.start_typha(world.history.len() - 1)).collect();
        world
    }

    fn latest(&self) -> &Datastore {
        &self.history.last().unwrap().1
    }

    fn run(&mut self) {
        // Without a beacon, a deletion can make first a gateway and then an agent wait.
        let patience = if self.writer.is_some() { 180 } else { 2 * OLDER_VIEW_WAIT.as_secs() as u32 + 120 };
        for second in 0..DISTURBED + LONGEST_FAULT + patience {
            if second < DISTURBED {
                self.change();
                self.disturb();
            }
            self.write_beacon();
            self.advance_typhas();
            self.move_bytes();
            if self.is_traced {
                self.trace(second);
            }
            if second >= DISTURBED && self.hosts.iter().all(|host| self.has_converged(host)) {
                return;
            }
            self.now += SECOND;
            let relays = self.gateways.iter_mut().chain(self.hosts.iter_mut().map(|host| &mut host.agent));
            for rig in relays.map(|relay| &mut relay.rig).chain(self.typhas.iter_mut().map(|typha| &mut typha.rig)) {
                rig.now = self.now;
            }
        }
        panic!("SEED={}: a host did not converge", self.seed);
    }

    /// One line: each process's state in `history`, and for a relay its server, refusals and highest revision.
    fn trace(&self, second: u32) {
        let describe = |relay: &Relay| {
            let publisher = &relay.rig.publisher;
            let content = publisher.store().map(|_| stored(publisher)).unwrap_or_default();
            let state = self.history.iter().rposition(|(_, state)| state.is(&content));
            let Evidence { beacon, revisions, .. } = publisher.evidence();
            let beacon = beacon.map(|beacon| beacon.time % 10_000);
            format!("{state:?} on {:?} x{} r{} b{beacon:?}", relay.server(), relay.rig.views_refused, revisions.any)
        };
        let typhas = Vec::from_iter(self.typhas.iter().map(|typha| typha.state));
        let gateways = Vec::from_iter(self.gateways.iter().map(describe));
        let agents = Vec::from_iter(self.hosts.iter().map(|host| describe(&host.agent)));
        println!("{second} s: {} {typhas:?} {gateways:?} {agents:?}", self.history.len() - 1);
    }

    fn has_converged(&self, host: &Host) -> bool {
        host.felix.is_some_and(|felix| self.latest().is(&host.agent.rig.clients[felix].model.content))
    }

    fn change(&mut self) {
        if self.rng.random_ratio(1, 5) {
            let kind = ["/calico/v1/policy/GlobalNetworkPolicy//", "/calico/v1/host/"][self.rng.random_range(0..2)];
            let key = format!("{kind}{}", self.rng.random_range(0..3));
            // Values recur, as when a rule is turned on and off, so equal content need not be equally new.
            let unique = self.history.len().to_string();
            let value = ["", "", "allow", "deny", &unique][self.rng.random_range(0..5)];
            self.history.push((self.now.instant, self.latest().with(&key, value)));
        }
    }

    fn write_beacon(&mut self) {
        let Some((run, _)) = self.writer.filter(|(_, due)| *due <= self.now.instant) else { return };
        let (beacon, pause) = match run {
            Some(last) => (last.next(SECOND, clock(self.now)), BEACON_INTERVAL),
            None => (Beacon::first(Some(self.last_beacon), clock(self.now)), SECOND_BEACON_AFTER),
        };
        self.writer = Some((Some(beacon), self.now.instant + pause));
        self.last_beacon = beacon.time;
        self.history.push((self.now.instant, self.latest().dated(beacon)));
    }

    fn disturb(&mut self) {
        let [typha, gateway, host] = [(); 3].map(|()| self.rng.random_range(0..2));
        let time = SECOND * self.rng.random_range(1..LONGEST_FAULT);
        let ends = self.now.instant + time;
        match self.rng.random_range(0..100) {
            0..3 if self.typhas[typha].fault != Fault::Stuck => {
                self.typhas[typha].fault = if self.rng.random() { Fault::CutOff } else { Fault::Lags(time / 2) };
                self.typhas[typha].fault_ends = ends;
            }
            3 => {
                let is_empty = self.rng.random();
                self.restart_typha(typha, if is_empty { 0 } else { self.history.len() - 1 });
                if is_empty {
                    self.typhas[typha].fault = Fault::Stuck;
                    self.typhas[typha].fault_ends = ends;
                }
            }
            4 if self.writer.is_some() => self.restore(ends),
            5 if self.writer.is_some() => self.writer = Some((None, ends)),
            6 => self.gateways[gateway].rig.paused_until = Some(ends),
            7 => self.hosts[host].agent.rig.paused_until = Some(self.now.instant + time / 3),
            8..10 => {
                self.gateways[gateway].hang_up(&mut Vec::from_iter(self.typhas.iter_mut().map(|typha| &mut typha.rig)));
                self.gateways[gateway] = Relay::gateway(self.now, self.rng.random());
                self.hosts.iter_mut().for_each(|host| host.agent.server_ended(gateway, ConnectionLoss::Failed));
            }
            10..14 => {
                self.gateways[gateway].hang_up(&mut Vec::from_iter(self.typhas.iter_mut().map(|typha| &mut typha.rig)));
            }
            14..22 => self.hang_up(host),
            22..25 => self.restart_agent(host),
            25..30 => self.hosts[host].copy = self.hosts[host].agent.rig.copy(),
            _ => {}
        }
    }

    fn hang_up(&mut self, host: usize) {
        self.hosts[host].agent.hang_up(&mut Vec::from_iter(self.gateways.iter_mut().map(|gateway| &mut gateway.rig)));
    }

    /// Revisions go on from far above the latest, or from the backup's. In that case Typha's watches wait for
    /// revisions that do not come, until it is `restarted`. The writer starts a new run.
    fn restore(&mut self, restarted: Instant) {
        let mut restored = self.history[self.rng.random_range(1..self.history.len())].1.clone();
        if self.rng.random() {
            restored.revision = self.history.iter().map(|(_, state)| state.revision).max().unwrap() + 1000;
        } else {
            for typha in &mut self.typhas {
                typha.fault = Fault::Stuck;
                typha.fault_ends = restarted;
            }
        }
        let beacon = Beacon::first(Some(self.last_beacon), clock(self.now));
        self.last_beacon = beacon.time;
        self.writer = Some((Some(beacon), self.now.instant + SECOND_BEACON_AFTER));
        self.history.push((self.now.instant, restored.dated(beacon)));
    }

    /// As the agent does it: from the marker, and from a copy that is older after a crash.
    fn restart_agent(&mut self, number: usize) {
        self.hang_up(number);
        let host = &mut self.hosts[number];
        // Without a beacon, the marker does not cover every deletion. The manual says so.
        if host.felix.is_some() && (self.writer.is_none() || self.rng.random()) {
            host.copy = host.agent.rig.copy();
        }
        host.agent = Relay::agent(self.now, self.rng.random());
        host.felix = None;
        let Some((digest, evidence)) = host.marker else { return };
        let rig = &mut host.agent.rig;
        rig.publisher.succeed(digest, evidence);
        if !host.copy.is_empty() {
            rig.restore(host.copy.clone(), self.now.instant);
        }
        self.counts.restarts_with_an_older_copy += u64::from(rig.publisher.undated_digest() != Some(digest));
    }

    fn start_typha(&self, state: usize) -> Typha {
        Typha { rig: self.history[state].1.typha(self.now), state, fault: Fault::CutOff, fault_ends: self.now.instant }
    }

    fn restart_typha(&mut self, number: usize, state: usize) {
        self.typhas[number] = self.start_typha(state);
        self.gateways.iter_mut().for_each(|gateway| gateway.server_ended(number, ConnectionLoss::Failed));
    }

    fn advance_typhas(&mut self) {
        let latest = self.history.len() - 1;
        for number in 0..self.typhas.len() {
            let typha = &mut self.typhas[number];
            let state = match (typha.fault, self.now.instant < typha.fault_ends) {
                (Fault::Stuck, false) => {
                    self.restart_typha(number, latest);
                    continue;
                }
                (Fault::Lags(lag), true) => {
                    self.history.iter().rposition(|(at, _)| *at + lag <= self.now.instant).unwrap_or(0)
                }
                (_, true) => continue,
                (_, false) => latest,
            };
            if state > typha.state {
                typha.state = state;
                self.history[state].1.send(&mut typha.rig.publisher);
                typha.rig.flush();
            }
        }
    }

    fn move_bytes(&mut self) {
        let mut typhas = Vec::from_iter(self.typhas.iter_mut().map(|typha| &mut typha.rig));
        let mut moved = true;
        while std::mem::take(&mut moved) {
            let size = [300, 100_000][self.rng.random_range(0..2)];
            typhas.iter_mut().for_each(|rig| moved |= rig.settle_hub());
            for gateway in &mut self.gateways {
                moved |= self.counts.step(gateway, &mut typhas, size);
                self.counts.typhas_left += std::mem::take(&mut gateway.stale_replicas_left) as u64;
            }
            let mut gateways = Vec::from_iter(self.gateways.iter_mut().map(|gateway| &mut gateway.rig));
            for host in &mut self.hosts {
                let served = host.agent.rig.publisher.digest();
                moved |= self.counts.step(&mut host.agent, &mut gateways, size);
                let has_changed = served != host.agent.rig.publisher.digest();
                if let Some(felix) = host.serve(has_changed, size) {
                    moved = true;
                    host.check(felix, &self.history, self.seed);
                }
            }
        }
    }
}

impl Counts {
    /// One read of `relay`. Returns whether anything moved.
    fn step(&mut self, relay: &mut Relay, servers: &mut [&mut Rig], size: usize) -> bool {
        let refused = relay.rig.views_refused;
        relay.dial(servers);
        let moved = relay.pump(servers, size) | relay.rig.settle_hub();
        let resync = relay.rig.resync.take();
        self.views_refused += relay.rig.views_refused - refused;
        self.restores_followed += u64::from(resync.is_some_and(|resync| resync.grounds == ResyncGrounds::Restored));
        moved
    }
}

impl Host {
    /// Returns Felix's connection if bytes moved on it.
    fn serve(&mut self, has_changed: bool, size: usize) -> Option<usize> {
        let rig = &mut self.agent.rig;
        if has_changed || self.felix.is_none() {
            let digest = rig.publisher.undated_digest()?;
            let is_older = self.marker.is_some_and(|(noted, _)| noted != digest) && rig.contact.is_none();
            if self.felix.is_none() && is_older {
                return None;
            }
            self.marker = Some((digest, rig.publisher.evidence()));
        }
        self.felix.take_if(|felix| rig.clients[*felix].closed.is_some());
        let felix = *self.felix.get_or_insert_with(|| rig.join(ClientHello { connection_id: 2, ..felix() }, Raw));
        (!rig.is_paused() && rig.pump(felix, size)).then_some(felix)
    }

    fn check(&mut self, felix: usize, history: &[(Instant, Datastore)], seed: u64) {
        let model = &self.agent.rig.clients[felix].model;
        if model.at_in_sync.is_some() {
            let later = history[self.firewall..].iter().position(|(_, state)| state.is(&model.content));
            let firewall = &history[self.firewall].1;
            self.firewall +=
                later.unwrap_or_else(|| panic!("SEED={seed}: from {firewall:?} back to {:?}", model.content));
        }
    }
}
