//! Encodes the index's runs, and says which run logs need them.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use serval_scope::{HostId, HostSet, ScopeChange, SharedChanges};
use smallvec::SmallVec;

use super::{
    chunks::Numbered,
    history::{PastRun, RunHistory},
    large::{LARGE_RUN_BYTES, LargeRun},
    log::{EncodedRun, RoutedChange},
};
use crate::{
    feed::{Delivery, FeedCeilings, FeedHead, ReaderPresence, pinned::Pinned, readers::FeedReaders},
    message::{Compression, UpdateType},
    store::Change,
};

/// A wide run is for more hosts than this, which take about 10 ms to send to.
pub(super) const NARROW_RUN_HOSTS: usize = 512;
/// A wide run is also for more than one host in this many, so a visit to every client costs little beside its sends.
const WIDE_RUN_PARTS: usize = 8;
/// The sets of hosts of recent wide runs that are remembered, so that further runs for the same hosts need no copy.
const WIDE_SETS: usize = 4;

#[derive(Debug, Default)]
pub(super) struct RunRouter {
    readers: FeedReaders,
    /// The log of each client of a host, by the host's number.
    logs: Vec<SmallVec<[u16; 4]>>,
    log_count: usize,
    wide_sets: VecDeque<Arc<HostSet>>,
    alive: Pinned,
    pub(super) history: RunHistory,
    /// Whether a run or an answer has been taken back to make room.
    pub(super) has_abandoned: bool,
}

impl RunRouter {
    pub(super) fn add_client(&mut self, host: HostId, log: u16, compression: Compression) -> ReaderPresence {
        self.logs.resize_with(self.logs.len().max(host.index() + 1), SmallVec::new);
        self.logs[host.index()].push(log);
        self.log_count = self.log_count.max(usize::from(log) + 1);
        self.readers.enter(compression)
    }

    pub(super) fn remove_client(&mut self, host: HostId, log: u16) {
        let logs = &mut self.logs[host.index()];
        if let Some(at) = logs.iter().position(|&other| other == log) {
            logs.swap_remove(at);
        }
    }

    /// Gives the runs the numbers that follow `head`, which it moves on.
    pub(super) fn route(
        &mut self,
        runs: Vec<SharedChanges<Numbered>>,
        head: &mut FeedHead,
        ceilings: FeedCeilings,
        now: Instant,
    ) -> RoutedChange {
        let logs = runs.iter().all(|run| !self.is_wide(&run.hosts)).then(|| self.logs_of(&runs));
        // Each log has the whole ceiling, so one that has a change to itself must count that for all of them.
        let weight = logs.as_ref().map_or(1, |logs| self.log_count.div_ceil(logs.len().max(1)));
        let runs = Arc::from_iter(runs.into_iter().map(|run| {
            head.position.seq += 1;
            let run = self.encode(run, *head, ceilings, now);
            EncodedRun { footprint: weight * run.footprint, ..run }
        }));
        RoutedChange { head: *head, runs, logs }
    }

    fn is_wide(&self, hosts: &HostSet) -> bool {
        hosts.len() > NARROW_RUN_HOSTS.max(self.logs.len() / WIDE_RUN_PARTS)
    }

    fn encode(
        &mut self,
        run: SharedChanges<Numbered>,
        to: FeedHead,
        ceilings: FeedCeilings,
        now: Instant,
    ) -> EncodedRun {
        let (seq, is_wide) = (to.position.seq, self.is_wide(&run.hosts));
        let (hosts, hosts_bytes) = self.keep_hosts(run.hosts, is_wide);
        let replaced: usize = run.steps.iter().map(replaced_bytes).sum();
        let changes: Arc<[Change]> = run.steps.into_iter().map(as_change).collect();
        let changes_bytes = size_of_val(&*changes) + replaced;

        let is_large = changes.iter().map(|(entry, _)| entry.size()).sum::<usize>() > LARGE_RUN_BYTES;
        let large = is_large.then(|| Arc::new(LargeRun::new(changes.clone(), to, now)));
        let delivery = Arc::new(match is_large {
            true => Delivery::encode(&[], to, &[], now),
            false => Delivery::batch(&changes, to, &self.readers, is_wide, now),
        });
        self.count(&delivery, ceilings);
        let bytes = size_of::<PastRun>() + hosts_bytes + changes_bytes;
        self.history.push(PastRun { seq, hosts: hosts.clone(), changes, bytes }, ceilings.merged);

        let listed = if is_wide { 0 } else { hosts.len() * size_of_val(&seq) };
        let footprint = delivery.footprint() + hosts_bytes + listed + if is_large { changes_bytes } else { 0 };
        EncodedRun { seq, is_wide, footprint, hosts, delivery, large }
    }

    /// Counts a run's encoding for as long as a log or a client holds it.
    pub(super) fn count(&mut self, delivery: &Arc<Delivery>, ceilings: FeedCeilings) {
        self.has_abandoned |= self.alive.enter(delivery, ceilings);
    }

    /// Also returns how much more memory that takes.
    fn keep_hosts(&mut self, hosts: HostSet, is_wide: bool) -> (Arc<HostSet>, usize) {
        if let Some(known) = self.wide_sets.iter().find(|&known| **known == hosts) {
            return (known.clone(), 0);
        }
        let (bytes, hosts) = (hosts.bytes(), Arc::new(hosts));
        if is_wide {
            self.wide_sets.truncate(WIDE_SETS - 1);
            self.wide_sets.push_front(hosts.clone());
        }
        (hosts, bytes)
    }

    fn logs_of(&self, runs: &[SharedChanges<Numbered>]) -> SmallVec<[u16; 8]> {
        let mut logs = SmallVec::new();
        for &log in runs.iter().flat_map(|run| run.hosts.iter()).flat_map(|host| &self.logs[host.index()]) {
            if !logs.contains(&log) {
                logs.push(log);
            }
        }
        logs
    }
}

fn as_change(step: ScopeChange<Numbered>) -> Change {
    match step {
        ScopeChange::Add(new) => (new.entry, UpdateType::New),
        ScopeChange::Update { new, .. } => (new.entry, UpdateType::Updated),
        // Without the revision, the host would take the key back from a replica that has yet to see the write.
        ScopeChange::Remove { cause: Some(cause), .. } => (cause.entry.dated_deletion(), UpdateType::Deleted),
        ScopeChange::Remove { old, cause: None } => (old.entry.deletion(), UpdateType::Deleted),
    }
}

/// An earlier run in the history may be all that keeps the old value alive.
fn replaced_bytes(step: &ScopeChange<Numbered>) -> usize {
    match step {
        ScopeChange::Add(_) => 0,
        ScopeChange::Update { old, .. } => old.entry.size(),
        ScopeChange::Remove { old, .. } => old.entry.size() + old.entry.key().len(),
    }
}
