//! Seeded changes, with hosts that come and go and that hold only what the runs told them.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use serval_calico::Key;

use super::{
    plain::{Plain, RULES},
    world::{ALWAYS, Entry, HOSTS, Keys, Kind, Name, World},
};
use crate::{Counts, Fallback, FelixNeeds, HostId, Index, ScopeChange, ScopePart, SharedChanges};

/// `SERVAL_SCOPE_SEEDS=1000` makes a longer run.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SERVAL_SCOPE_SEEDS").map_or(6, |seeds| seeds.parse().expect("SERVAL_SCOPE_SEEDS is a number"))
}

const STEPS: usize = 350;

struct Fleet {
    world: World,
    index: Index<Rc<Entry>>,
    hosts: BTreeMap<Name, (HostId, Keys)>,
    /// What each client of those hosts says.
    clients: BTreeMap<Name, Vec<FelixNeeds>>,
    /// Names the seed and the step, for failures.
    at: String,
}

impl Fleet {
    /// Calls `check` after each step, and in the end sees that the index forgets everything.
    fn run(seed: u64, limit: fn(&mut Index<Rc<Entry>>), mut check: impl FnMut(&mut Self)) {
        let index = Index::new(ALWAYS.map(str::as_bytes));
        let mut fleet = Self {
            world: World::new(seed),
            index,
            hosts: BTreeMap::new(),
            clients: BTreeMap::new(),
            at: String::new(),
        };
        limit(&mut fleet.index);
        fleet.difference(100);
        for step in 0..STEPS {
            fleet.at = format!("seed {seed}, step {step}");
            match fleet.world.rng.u32(..20) {
                0..=2 => fleet.attach_or_detach(),
                3..=5 => fleet.difference(12),
                6 => fleet.batch(),
                _ => fleet.one_change(),
            }
            fleet.check_listings();
            fleet.index.assert_counted();
            check(&mut fleet);
        }
        let deletions = fleet.world.keys.clone().into_values().map(|entry| fleet.world.delete(&entry.key, entry.kind));
        let runs = fleet.index.apply(deletions);
        fleet.deliver(&runs, |_, _| {});
        fleet.settle();
        assert_eq!(fleet.index.counts().work, 0);
        for (name, (id, held)) in fleet.hosts {
            assert!(held.is_empty());
            fleet.clients[name].iter().for_each(|&felix| fleet.index.detach(id, felix));
        }
        fleet.index.assert_empty();
    }

    fn attach_or_detach(&mut self) {
        let name = self.world.pick(&HOSTS);
        let clients = self.clients.entry(name).or_default();
        if clients.is_empty() || clients.len() == 1 && self.world.one_in(4) {
            let felix = match self.world.rng.u32(..12) {
                0 => FelixNeeds::Everything,
                1 => FelixNeeds::Nodes,
                2..7 => FelixNeeds::Unstated,
                _ => FelixNeeds::TunnelsOff,
            };
            clients.push(felix);
            let (id, runs) = self.index.attach(name, felix);
            assert!(runs.iter().all(|run| run.hosts.iter().eq([id])), "{}: another host's scope changed", self.at);
            self.deliver(&runs, |_, _| {});
            let held = self.index.scope(id).unwrap().into_iter().map(|entry| (entry.key.clone(), entry.clone()));
            self.hosts.entry(name).or_insert((id, held.collect()));
        } else if clients.len() > 1 || self.world.one_in(3) {
            self.index.detach(self.hosts[name].0, clients.remove(0));
            if clients.is_empty() {
                self.hosts.remove(name);
            }
        }
    }

    /// The most that any client of each host needs.
    fn felixes(&self) -> BTreeMap<Name, FelixNeeds> {
        self.clients.iter().filter_map(|(name, clients)| Some((*name, *clients.iter().max()?))).collect()
    }

    /// After every step of the runs, a packet from or to any one peer meets the firewall of before or that of after.
    fn one_change(&mut self) {
        let before = self.world.keys.clone();
        let runs = self.index.apply([self.world.change()]);
        self.deliver_between(&runs, &before);
    }

    fn release(&mut self) {
        let runs = self.index.release();
        self.deliver_between(&runs, &self.world.keys.clone());
    }

    /// A policy, its members, and the profiles of an unreadable member each linger for two releases.
    fn settle(&mut self) {
        for _ in 0..6 {
            if self.index.is_lingering() {
                self.release();
            }
        }
        assert!(!self.index.is_lingering(), "{}", self.at);
    }

    fn deliver_between(&mut self, runs: &[SharedChanges<Rc<Entry>>], before: &Keys) {
        let (after, at, felixes) = (self.world.keys.clone(), self.at.clone(), self.felixes());
        let mut ends = BTreeMap::new();
        self.deliver(runs, |host, held| {
            let ends = ends
                .entry(host)
                .or_insert_with(|| [before, &after].map(|keys| Plain::new(keys, host, felixes[host]).firewall()));
            let now = Plain::new(held, host, felixes[host]).firewall();
            let fits: Vec<_> = ends.iter().filter(|end| end.rules == now.rules).collect();
            assert!(!fits.is_empty(), "{at}: {host} has the rules of neither state");
            for key in before.keys().chain(after.keys()).map(String::as_str) {
                let is_in_place = fits.iter().any(|end| end.members.get(key) == now.members.get(key));
                assert!(is_in_place, "{at}: on {host}, {key} is in the IP sets of neither state");
            }
        });
    }

    fn batch(&mut self) {
        let changes: Vec<_> = (0..8).map(|_| self.world.change()).collect();
        let runs = self.index.apply(changes);
        self.deliver(&runs, |_, _| {});
    }

    /// After every step of the runs, what has arrived and what is yet to go has the keys that it depends on.
    fn difference(&mut self, most: usize) {
        let before = self.world.keys.clone();
        let changes: Vec<_> = (0..self.world.rng.usize(most / 4..most)).map(|_| self.world.change()).collect();
        let runs = self.index.apply_difference(changes);
        let (after, at) = (self.world.keys.clone(), self.at.clone());
        let first = self.hosts.clone();
        let mut states = Vec::new();
        self.deliver(&runs, |host, held| states.push((host, held.clone())));

        let is_unchanged = |entry: &Entry| before.get(&entry.key) == after.get(&entry.key);
        let must_stay = |entry: &Entry| {
            let is_lasting = before.contains_key(&entry.key) && after.contains_key(&entry.key);
            is_unchanged(entry) || is_lasting && matches!(entry.kind, Kind::ProfileLabels(_))
        };
        for (host, held) in &states {
            let [old, new] = [&before, &after].map(|keys| Plain::new(keys, host, self.felixes()[host]));
            for (key, entry) in held {
                let has_arrived = first[host].1.get(key) != Some(entry);
                let will_go = self.hosts[host].1.get(key) != Some(entry);
                let dependencies = match (has_arrived, will_go) {
                    (true, false) => new.dependencies(entry),
                    (false, true) => old.dependencies(entry),
                    _ => continue,
                };
                for needed in dependencies {
                    let is_there = if has_arrived && !is_unchanged(entry) {
                        held.get(&needed.key).is_some_and(|held| **held == *needed)
                    } else {
                        held.contains_key(&needed.key) || !must_stay(needed)
                    };
                    assert!(is_there, "{at}: {host} holds {key} without {}", needed.key);
                }
            }
        }
    }

    /// Each step must fit what its host holds.
    fn deliver(&mut self, runs: &[SharedChanges<Rc<Entry>>], mut after_step: impl FnMut(Name, &Keys)) {
        for run in runs {
            assert!(!run.steps.is_empty() && !run.hosts.is_empty());
            for id in run.hosts.iter() {
                let (name, (_, held)) = self.hosts.iter_mut().find(|(_, host)| host.0 == id).unwrap();
                for step in &run.steps {
                    let (found, expected) = match step {
                        ScopeChange::Add(new) => (held.insert(new.key.clone(), new.clone()), None),
                        ScopeChange::Update { old, new } => (held.insert(new.key.clone(), new.clone()), Some(old)),
                        ScopeChange::Remove { old, .. } => (held.remove(&old.key), Some(old)),
                    };
                    assert_eq!(found.as_ref(), expected, "{}: {name} got {step:?}", self.at);
                    after_step(name, held);
                }
            }
        }
    }

    fn check_listings(&self) {
        let Self { index, at, .. } = self;
        let mut classes = BTreeMap::new();
        for (name, (id, held)) in &self.hosts {
            let scope = index.scope(*id).unwrap();
            assert!(scope.is_sorted_by_key(|entry| Key::parse(entry.key.as_bytes()).rank(Some(name))), "{at}");
            let parts = [ScopePart::Base, ScopePart::Class, ScopePart::Own].map(|part| index.part(*id, part).unwrap());
            assert_eq!(classes.entry(index.class(*id)).or_insert(parts[1].clone()), &parts[1], "{at}");
            for mut listing in [scope, parts.concat()] {
                listing.sort_by_key(|entry| &entry.key);
                assert!(listing.into_iter().eq(held.values()), "{at}: the listing is not what {name} holds");
            }
            assert_eq!(index.size(*id), Some(held.len()), "{at}");
            for (key, entry) in &self.world.keys {
                assert_eq!(index.get(*id, key.as_bytes()), held.contains_key(key).then_some(entry), "{at}");
            }
        }
        assert_eq!((index.counts().classes, index.counts().keys), (classes.len(), self.world.keys.len()), "{at}");
    }

    /// Each host holds its scope, or more, and builds the firewall that it would build from all keys.
    fn check_superset(&self) {
        for (name, (_, held)) in &self.hosts {
            let whole = Plain::new(&self.world.keys, name, self.felixes()[name]);
            assert!(whole.scope().iter().all(|key| held.contains_key(*key)), "{}: {name} lacks a key", self.at);
            assert_eq!(
                Plain::new(held, name, self.felixes()[name]).firewall(),
                whole.firewall(),
                "{}: {name}",
                self.at
            );
        }
    }
}

fn keys(held: &Keys) -> BTreeSet<&str> {
    held.keys().map(String::as_str).collect()
}

#[test]
fn each_scope_equals_a_plain_recomputation_and_differs_from_one_that_lacks_any_rule() {
    let mut unnoticed = RULES.to_vec();
    for seed in seeds() {
        Fleet::run(
            seed,
            |_| {},
            |fleet| {
                fleet.settle();
                for (name, (_, held)) in &fleet.hosts {
                    let mut plain = Plain::new(&fleet.world.keys, name, fleet.felixes()[name]);
                    assert_eq!(keys(held), plain.scope(), "{}: {name}", fleet.at);
                    unnoticed.retain(|&rule| {
                        plain.without = Some(rule);
                        keys(held) == plain.scope()
                    });
                }
            },
        );
    }
    assert_eq!(unnoticed, [], "the seeds do not depend on these rules");
}

#[test]
fn a_scope_in_which_keys_linger_gives_the_same_firewall() {
    let mut lingered = 0;
    for seed in seeds().step_by(3) {
        Fleet::run(
            1000 + seed,
            |_| {},
            |fleet| {
                if fleet.world.one_in(4) {
                    fleet.release();
                }
                lingered += usize::from(fleet.index.is_lingering());
                fleet.check_superset();
            },
        );
    }
    assert!(lingered > STEPS / 2);
}

/// Calls `check` after each step.
fn run_short_of(first_seed: u64, limit: fn(&mut Index<Rc<Entry>>), check: fn(Counts)) {
    let mut ran_out = 0;
    for seed in seeds().step_by(3) {
        Fleet::run(first_seed + seed, limit, |fleet| {
            fleet.release();
            ran_out += fleet.index.fallbacks().iter().filter(|(_, reason)| *reason == Fallback::TooMuchWork).count();
            check(fleet.index.counts());
            fleet.check_superset();
        });
    }
    assert!(ran_out > STEPS);
}

#[test]
fn a_scope_gives_the_same_firewall_when_work_runs_out() {
    run_short_of(2000, |index| index.max_work = 1500, |counts| assert!(counts.work <= 1500));
}

#[test]
fn a_scope_gives_the_same_firewall_when_memory_runs_out() {
    // The answers to which no limit applies come on top.
    let check = |counts: Counts| assert!(counts.selector_bytes <= 20_000, "{counts:?}");
    run_short_of(3000, |index| index.limit_selector_bytes(10_000), check);
}
