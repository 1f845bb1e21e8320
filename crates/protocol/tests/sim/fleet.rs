//! Typhas, gateways, agents and Felixes together, with splits, stalls, black holes, drops and restarts.
//!
//! Each run prints its seed. `SEED=n` repeats one, and `SEEDS=n` runs the first `n`.

use std::time::{Duration, Instant};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serval_calico::KeyFormat;
use serval_protocol::{
    failover::ConnectionLoss,
    feed::Publisher,
    limits::OLDER_VIEW_WAIT,
    message::{Update, string_revision},
    server::CloseReason,
    websocket::Transport::{Raw, WebSocket},
};

use crate::{
    relay::Relay,
    rig::{Content, Rig, Seen, felix, seeds},
};

const SECOND: Duration = Duration::from_secs(1);
const READY: &str = "/calico/v1/Ready";
const VERSION: &str = "/version";
/// Keys that never change. They make the store large enough for a sketch to be worth it.
const BALLAST: usize = 60;
const LONGEST_STALL: u32 = 3;

#[derive(Debug, Default)]
struct Counts {
    resumes_by_sketch: usize,
    stale_replicas_left: usize,
    typhas_seen_behind: u64,
    felix_restarts: usize,
    bad_clients_closed: usize,
    copies_restored: usize,
}

#[test]
fn every_guarantee_holds_through_every_fault() {
    let mut counts = Counts::default();
    let seeds = seeds(12);
    for seed in seeds.clone() {
        println!("SEED={seed}");
        World::new(seed, &mut counts).run();
    }
    let happened = [
        counts.resumes_by_sketch,
        counts.stale_replicas_left,
        counts.typhas_seen_behind as usize,
        counts.felix_restarts,
        counts.bad_clients_closed,
        counts.copies_restored,
    ];
    assert!(seeds.count() < 12 || happened.iter().all(|count| *count >= 3), "the test shows little: {counts:?}");
}

struct Typha {
    rig: Rig,
    version: usize,
    /// It has lost the API server until then, and still says that it is in sync.
    behind_until: Instant,
    format: KeyFormat,
}

struct World<'c> {
    rng: StdRng,
    counts: &'c mut Counts,
    /// Every state of the cluster: each key's value and revision.
    history: Vec<Vec<(String, usize)>>,
    /// The oldest version that a Typha had, second by second.
    oldest_served: Vec<(Instant, usize)>,
    typhas_lag: bool,
    formats_change: bool,
    typhas: Vec<Typha>,
    gateways: Vec<Relay>,
    agents: Vec<Relay>,
    /// For each agent: its Felix among its clients, and the version that it last had.
    felixes: Vec<(usize, usize)>,
    now: serval_protocol::Now,
}

fn key(number: usize, format: KeyFormat) -> String {
    match (number % 3, format) {
        (0, KeyFormat::Legacy) => format!("/calico/v1/policy/tier/default/policy/p{number}"),
        (0, KeyFormat::Modern) => format!("/calico/v1/policy/GlobalNetworkPolicy//p{number}"),
        (1, _) => format!("/calico/v1/host/h{number}"),
        _ => format!("/calico/v1/config/c{number}"),
    }
}

fn version_of(content: &Content) -> usize {
    content[VERSION].parse().unwrap()
}

impl<'c> World<'c> {
    fn new(seed: u64, counts: &'c mut Counts) -> Self {
        let now = Rig::new(0).now;
        let mut rng = StdRng::seed_from_u64(seed);
        let mut world = Self {
            counts,
            history: vec![vec![("first".to_owned(), 0); 30]],
            oldest_served: Vec::new(),
            typhas_lag: seed % 3 == 1,
            formats_change: seed % 3 == 2,
            typhas: Vec::new(),
            gateways: (0..3).map(|_| Relay::gateway(now, rng.random())).collect(),
            agents: (0..4).map(|_| Relay::agent(now, rng.random())).collect(),
            felixes: Vec::new(),
            now,
            rng,
        };
        world.typhas = (0..2).map(|_| world.start_typha(KeyFormat::Legacy)).collect();
        world.felixes = world.agents.iter_mut().map(|agent| (agent.rig.join(felix(), Raw), 0)).collect();
        world
    }

    /// Every key, with an empty value where it does not exist, and its revision.
    fn state(&self, version: usize, format: KeyFormat) -> Vec<(String, String, usize)> {
        let changing =
            self.history[version].iter().enumerate().map(|(n, (value, at))| (key(n, format), value.clone(), *at));
        changing
            .chain([(VERSION.to_owned(), version.to_string(), version), (READY.to_owned(), "true".to_owned(), 0)])
            .collect()
    }

    fn give(rig: &mut Rig, state: &[(String, String, usize)]) {
        for (key, value, revision) in state {
            let revision = &string_revision(&revision.to_string());
            rig.publisher
                .apply(&[Update { key: key.as_bytes(), value: value.as_bytes(), revision, ..Update::default() }])
                .unwrap();
        }
    }

    fn start_typha(&self, format: KeyFormat) -> Typha {
        let (mut rig, version) = (Rig::new(1 << 20), self.history.len() - 1);
        (rig.now, rig.is_relay) = (self.now, false);
        rig.publisher.begin_resync();
        Self::give(
            &mut rig,
            &Vec::from_iter((0..BALLAST).map(|n| (format!("/ballast/{n}"), "ballast ".repeat(500), 0))),
        );
        Self::give(&mut rig, &self.state(version, format));
        rig.publisher.complete_resync(rig.now).unwrap();
        rig.flush();
        Typha { rig, version, behind_until: self.now.instant, format }
    }

    fn run(&mut self) {
        // There is no beacon here, so a deletion can make first a gateway and then an agent wait.
        let latest_end = 700 + 2 * OLDER_VIEW_WAIT.as_secs();
        let mut last_wait = 0;
        for second in 0..latest_end {
            if self.gateways.iter().chain(&self.agents).any(|relay| relay.link.is_none()) {
                last_wait = second;
            }
            if second >= 700.max(last_wait + 60) {
                break;
            }
            if second < 450 {
                self.disturb();
            }
            self.advance_typhas();
            self.connect();
            self.move_bytes();
            self.check();
            self.now += SECOND;
            let rigs = self.typhas.iter_mut().map(|typha| &mut typha.rig);
            rigs.chain(self.gateways.iter_mut().chain(&mut self.agents).map(|relay| &mut relay.rig))
                .for_each(|rig| rig.now = self.now);
        }
        // Guarantee 1.
        for (agent, (felix, _)) in self.agents.iter().zip(&self.felixes) {
            let model = &agent.rig.clients[*felix].model;
            assert!(model.at_in_sync.is_some() && version_of(&model.content) == self.history.len() - 1);
            self.assert_complete(&model.content);
            assert!(agent.rig.contact.unwrap() + 21 * SECOND >= self.now.instant, "a sound host looks stale");
        }
        self.counts.typhas_seen_behind += self.gateways.iter().map(|relay| relay.rig.views_refused).sum::<u64>();
    }

    fn disturb(&mut self) {
        let (rng, now) = (&mut self.rng, self.now.instant);
        if rng.random_ratio(1, 2) {
            let (mut next, version) = (self.history.last().unwrap().clone(), self.history.len());
            // The first policy stays, so that there is always a format to tell by.
            next[rng.random_range(1..30)] =
                (if rng.random_ratio(1, 3) { String::new() } else { version.to_string() }, version);
            self.history.push(next);
        }
        let (typha, gateway, agent) = (rng.random_range(0..2), rng.random_range(0..3), rng.random_range(0..4));
        let time = SECOND * rng.random_range(1..120);
        match rng.random_range(0..150) {
            0 | 1 => {
                let other = self.formats_change && rng.random();
                self.typhas[typha] = self.start_typha(if other { KeyFormat::Modern } else { KeyFormat::Legacy });
                self.gateways.iter_mut().for_each(|relay| relay.server_ended(typha, ConnectionLoss::Failed));
            }
            2..5 if self.typhas_lag => self.typhas[typha].behind_until = now + time,
            5 | 6 => {
                self.gateways[gateway].hang_up(&mut rigs(&mut self.typhas, |typha| &mut typha.rig));
                self.gateways[gateway] = Relay::gateway(self.now, rng.random());
                let loss = if rng.random() { ConnectionLoss::Moved } else { ConnectionLoss::Failed };
                self.agents.iter_mut().for_each(|relay| relay.server_ended(gateway, loss));
            }
            7 | 8 => self.gateways[gateway].cut_until = now + time,
            9 => self.agents[agent].cut_until = now + time,
            10..15 => self.gateways[gateway].hang_up(&mut rigs(&mut self.typhas, |typha| &mut typha.rig)),
            15..25 => self.agents[agent].hang_up(&mut rigs(&mut self.gateways, |relay| &mut relay.rig)),
            25..35 => {
                let relay = if rng.random() { &mut self.gateways[gateway] } else { &mut self.agents[agent] };
                if let Some(link) = relay.link.as_mut().filter(|link| link.stalled_until + SECOND < now) {
                    link.stalled_until = now + SECOND * rng.random_range(1..=LONGEST_STALL);
                }
            }
            35 => {
                self.agents[agent].hang_up(&mut rigs(&mut self.gateways, |relay| &mut relay.rig));
                let old = std::mem::replace(&mut self.agents[agent], Relay::agent(self.now, rng.random())).rig;
                let new = &mut self.agents[agent].rig;
                new.publisher = Publisher::new(old.publisher.last_format());
                if let Some(held) = old.publisher.held(now).filter(|_| rng.random()) {
                    assert!(new.restore(old.copy(), now - held.age));
                    self.counts.copies_restored += 1;
                }
                self.felixes[agent] = (self.agents[agent].rig.join(felix(), Raw), 0);
            }
            36 => {
                let rig = &mut self.gateways[gateway].rig;
                let bad = rig.join(felix(), WebSocket);
                rig.clients[bad].up = b"\x82\x01x".to_vec();
                rig.pump(bad, 100);
                // Guarantees 4 and 8: it is closed, and without a hello it has been sent nothing.
                assert!(
                    matches!(rig.clients[bad].closed, Some(CloseReason::Wire(_)))
                        && rig.clients[bad].model.seen.is_empty()
                );
                self.counts.bad_clients_closed += 1;
            }
            _ => {}
        }
    }

    fn advance_typhas(&mut self) {
        for number in 0..self.typhas.len() {
            let (typha, latest) = (&self.typhas[number], self.history.len() - 1);
            if typha.behind_until <= self.now.instant && typha.version != latest {
                let (state, typha) = (self.state(latest, typha.format), &mut self.typhas[number]);
                Self::give(&mut typha.rig, &state);
                typha.rig.flush();
                typha.version = latest;
            }
        }
        self.oldest_served.push((self.now.instant, self.typhas.iter().map(|typha| typha.version).min().unwrap()));
    }

    fn connect(&mut self) {
        let mut typhas = rigs(&mut self.typhas, |typha| &mut typha.rig);
        self.gateways.iter_mut().for_each(|relay| relay.dial(&mut typhas));
        let mut gateways = rigs(&mut self.gateways, |relay| &mut relay.rig);
        for relay in &mut self.agents {
            relay.dial(&mut gateways);
            self.counts.stale_replicas_left += std::mem::take(&mut relay.stale_replicas_left);
        }
    }

    /// In a random order and in random pieces, until nothing moves.
    fn move_bytes(&mut self) {
        let mut moved = true;
        while std::mem::take(&mut moved) {
            let mut size = || [50, 3000, 100_000][self.rng.random_range(0..3)];
            let mut typhas = rigs(&mut self.typhas, |typha| &mut typha.rig);
            typhas.iter_mut().for_each(|rig| moved |= rig.settle_hub());
            self.gateways.iter_mut().for_each(|relay| moved |= relay.pump(&mut typhas, size()));
            let mut gateways = rigs(&mut self.gateways, |relay| &mut relay.rig);
            for rig in &mut gateways {
                moved |= rig.answer_request() | rig.run_job() | rig.read_mail();
                self.counts.resumes_by_sketch += std::mem::take(&mut rig.sketches_compared);
            }
            for (relay, (felix, _)) in self.agents.iter_mut().zip(&self.felixes) {
                moved |= relay.pump(&mut gateways, size()) | relay.rig.settle_hub() | relay.rig.pump(*felix, size());
            }
        }
    }

    fn assert_complete(&self, content: &Content) {
        let format = content.keys().find_map(|key| KeyFormat::of(key.as_bytes())).unwrap();
        let state = self.state(version_of(content), format).into_iter().filter(|(_, value, _)| !value.is_empty());
        let matching =
            state.inspect(|(key, value, _)| assert!(key == READY || content.get(key) == Some(value), "{key}"));
        assert_eq!(matching.count() + BALLAST, content.len());
    }

    fn check(&mut self) {
        for number in 0..self.agents.len() {
            let (rig, (client, last_version)) = (&self.agents[number].rig, self.felixes[number]);
            let client = &rig.clients[client];
            assert_eq!((&client.closed, &client.error), (&None, &None), "Felix lost its connection");
            let Some(at_in_sync) = &client.model.at_in_sync else { continue };
            // Guarantees 2 and 5: what it has is always a whole state of the cluster. Its model checks Guarantee 3.
            let (content, version) = (&client.model.content, version_of(&client.model.content));
            [at_in_sync, content].into_iter().for_each(|content| self.assert_complete(content));
            // Guarantee 6.
            let mut formats = client.model.seen.iter().filter_map(|seen| match seen {
                Seen::Update(_, key) => KeyFormat::of(key.as_bytes()),
                Seen::InSync => None,
            });
            let first = formats.next();
            assert!(formats.all(|format| Some(format) == first), "a Felix was sent both formats");
            if content[READY] == "false" {
                self.felixes[number] = (self.agents[number].rig.join(felix(), Raw), 0);
                self.counts.felix_restarts += 1;
                continue;
            }
            // Guarantee 7. A ping can be held up once on each hop.
            let claimed = rig.contact.and_then(|contact| contact.checked_sub(SECOND * (2 * LONGEST_STALL + 1)));
            let served_then =
                self.oldest_served.iter().rfind(|(at, _)| Some(*at) <= claimed).map_or(0, |(_, version)| *version);
            assert!(version >= served_then, "version {version} passes for as fresh as {served_then}");
            assert!(version >= last_version, "rolled back to {version}");
            self.felixes[number].1 = version;
        }
    }
}

fn rigs<T>(nodes: &mut [T], rig: impl Fn(&mut T) -> &mut Rig) -> Vec<&mut Rig> {
    nodes.iter_mut().map(rig).collect()
}
