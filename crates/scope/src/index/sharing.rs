//! Joins runs for nearly the same hosts, so that a bulk change is a few long runs for most hosts.
//!
//! Each host gets the same steps in the same order as before. Among a stretch of runs, a *core* is a set of hosts that
//! all get the same ones, and it gets those as one run. For the hosts that are left, the stretch is divided and each part
//! is treated in the same way. So a host that differs from the rest in one step still shares all but a few short runs.

use std::rc::Rc;

use roaring::RoaringBitmap;

use super::run::{HostSet, KeyValue, ScopeChange, SharedChanges};

/// A stretch ends at this many bytes of keys and values. Joining more would compress no better.
const STRETCH_BYTES: usize = 256 * 1024;
/// It also ends at this many runs, each of which has a set of hosts in memory.
const STRETCH_RUNS: usize = 1024;
/// Cores that are looked for in one stretch, before it is divided.
const CORES: usize = 4;
/// With more parts a host that differs gets more short runs, and with fewer each step is encoded more often.
const PARTS: usize = 3;

/// Steps for all of `hosts` but one at most. Many such runs can share one set of hosts.
pub(super) struct PlannedRun<R> {
    pub(super) hosts: Rc<RoaringBitmap>,
    pub(super) except: Option<u32>,
    pub(super) steps: Vec<ScopeChange<R>>,
}

pub(super) fn share<R: KeyValue>(planned: impl IntoIterator<Item = PlannedRun<R>>) -> Vec<SharedChanges<R>> {
    let (mut shared, mut stretch, mut bytes) = (Vec::new(), Vec::<SharedChanges<R>>::new(), 0);
    for PlannedRun { hosts, except, mut steps } in planned {
        let mut hosts = HostSet(Rc::unwrap_or_clone(hosts));
        if let Some(host) = except {
            hosts.0.remove(host);
        }
        // A longer run fills a stretch by itself, and to measure it would read each of its records.
        let more = if steps.len() > STRETCH_RUNS { STRETCH_BYTES } else { steps.iter().map(size).sum() };
        match stretch.last_mut() {
            _ if hosts.is_empty() => continue,
            Some(last) if last.hosts == hosts => last.steps.append(&mut steps),
            _ => {
                if bytes + more > STRETCH_BYTES || stretch.len() == STRETCH_RUNS {
                    share_stretch(std::mem::take(&mut stretch), &mut shared);
                    bytes = 0;
                }
                stretch.push(SharedChanges { hosts, steps });
            }
        }
        bytes += more;
    }
    share_stretch(stretch, &mut shared);
    shared
}

fn share_stretch<R: KeyValue>(mut runs: Vec<SharedChanges<R>>, shared: &mut Vec<SharedChanges<R>>) {
    for _ in 0..CORES {
        let Some(joined) = take_core(&mut runs) else { break };
        shared.push(compact(joined));
    }
    if runs.len() <= PARTS {
        return shared.extend(runs.into_iter().map(compact));
    }
    let length = runs.len().div_ceil(PARTS);
    while !runs.is_empty() {
        share_stretch(runs.drain(..length.min(runs.len())).collect(), shared);
    }
}

/// Takes most of the hosts of the widest run out of all runs, and returns one run for them. `None` if that gains nothing.
fn take_core<R: KeyValue>(runs: &mut Vec<SharedChanges<R>>) -> Option<SharedChanges<R>> {
    let mut core = runs.iter().max_by_key(|run| run.hosts.len()).filter(|_| runs.len() > 1)?.hosts.clone();
    let mut included = Vec::new();
    for run in &*runs {
        let inside = core.0.intersection_len(&run.hosts.0) as usize;
        let is_included = 2 * inside >= core.len();
        if inside != 0 && inside != core.len() {
            core.keep(&run.hosts, is_included);
        }
        included.push(is_included);
    }
    if core.len() < 2 || included.iter().filter(|&&is_included| is_included).count() < 2 {
        return None;
    }
    let mut steps = Vec::new();
    for (run, _) in runs.iter_mut().zip(included).filter(|(_, is_included)| *is_included) {
        run.hosts.keep(&core, false);
        steps.extend_from_slice(&run.steps);
    }
    runs.retain(|run| !run.hosts.is_empty());
    Some(SharedChanges { hosts: core, steps })
}

/// Sets of hosts are kept for as long as a slow host may need their runs.
fn compact<R>(mut run: SharedChanges<R>) -> SharedChanges<R> {
    run.hosts.0.optimize();
    // A set that has shrunk keeps its memory, and a clone does not.
    SharedChanges { hosts: run.hosts.clone(), steps: run.steps }
}

fn size<R: KeyValue>(step: &ScopeChange<R>) -> usize {
    match step {
        ScopeChange::Add(new) | ScopeChange::Update { new, .. } => new.key().len() + new.value().len(),
        ScopeChange::Remove { old, .. } => old.key().len(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Pair = ([u8; 4], [u8; 256]);

    fn numbered(hosts: &[RoaringBitmap]) -> Vec<SharedChanges<Pair>> {
        let step = |number: u32| vec![ScopeChange::Add((number.to_be_bytes(), [0; 256]))];
        let planned = |(hosts, number): (&RoaringBitmap, u32)| PlannedRun {
            hosts: hosts.clone().into(),
            except: None,
            steps: step(number),
        };
        share(hosts.iter().zip(0..).map(planned))
    }

    fn runs_of(runs: &[SharedChanges<Pair>], host: u32) -> impl Iterator<Item = &SharedChanges<Pair>> {
        runs.iter().filter(move |run| run.hosts.0.contains(host))
    }

    #[test]
    fn every_host_gets_its_own_steps_in_their_order() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let common = [0..40, 0..20, 15..30, 7..8];
            let mut nearly = |_| {
                let mut hosts = RoaringBitmap::from_iter(common[rng.usize(..common.len())].clone());
                hosts ^= RoaringBitmap::from_iter((0..rng.u32(..3)).map(|_| rng.u32(..40)));
                hosts
            };
            let hosts = Vec::from_iter((0..seed * seed * 4).map(&mut nearly));
            let runs = numbered(&hosts);
            assert!(runs.iter().all(|run| !run.hosts.is_empty() && !run.steps.is_empty()));
            for host in 0..40 {
                let got = runs_of(&runs, host).flat_map(|run| &run.steps).map(|step| match step {
                    ScopeChange::Add((key, _)) => u32::from_be_bytes(*key) as usize,
                    _ => unreachable!(),
                });
                assert!(got.eq((0..hosts.len()).filter(|&at| hosts[at].contains(host))), "seed {seed}, host {host}");
            }
        }
    }

    #[test]
    fn hosts_that_each_differ_in_one_step_share_nearly_all() {
        let all = RoaringBitmap::from_iter(0..1500);
        let runs = numbered(&Vec::from_iter((0..900).map(|owner| &all - RoaringBitmap::from([owner]))));
        assert_eq!(runs_of(&runs, 1499).count(), 1);
        assert!((0..900).all(|host| runs_of(&runs, host).count() <= 14));
        assert!(runs.iter().map(|run| run.steps.len()).sum::<usize>() <= 8 * 900);
    }
}
