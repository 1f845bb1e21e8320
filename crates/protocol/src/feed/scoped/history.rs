//! The runs that a slow client may still lack, as entries, so that its backlog can be merged by key.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use imbl::Vector;
use serval_scope::{HostId, HostSet};

use crate::{message::UpdateType, store::Change};

/// Every run outlasts so many trims, by which time each thread has said whether one of its clients lacks it.
const TRIMS_OUTLASTED: usize = 4;

#[derive(Debug, Clone)]
pub(super) struct PastRun {
    pub(super) seq: u64,
    pub(super) hosts: Arc<HostSet>,
    pub(super) changes: Arc<[Change]>,
    /// What it keeps alive beyond the store. A replaced value counts towards the run that replaced it.
    pub(super) bytes: usize,
}

#[derive(Debug, Default)]
pub(super) struct RunHistory {
    runs: Vector<PastRun>,
    bytes: usize,
    /// The newest run that is forgotten.
    horizon: u64,
    /// The newest run at each of the last trims, from the earliest on.
    trimmed_at: [u64; TRIMS_OUTLASTED],
}

/// One host's runs after `seq`, not yet picked out. It shares the history's memory and costs nothing to take.
#[derive(Debug)]
pub(super) struct ScopeBacklog {
    runs: Vector<PastRun>,
    host: HostId,
    seq: u64,
}

impl RunHistory {
    pub(super) fn push(&mut self, run: PastRun, ceiling: usize) {
        self.bytes += run.bytes;
        self.runs.push_back(run);
        if self.bytes > ceiling {
            self.drop_superseded();
            // The room that this leaves keeps the walk over all runs rare.
            self.forget_while(|_, bytes| bytes > ceiling / 4 * 3);
        }
    }

    /// Forgets what is older than the first run that any client lacks.
    pub(super) fn trim(&mut self, first_due: Option<u64>) {
        let old = std::mem::replace(&mut self.trimmed_at[0], self.runs.back().map_or(0, |newest| newest.seq));
        self.trimmed_at.rotate_left(1);
        self.forget_while(|run, _| run.seq <= old && first_due.is_none_or(|due| run.seq < due));
    }

    fn forget_while(&mut self, must_go: impl Fn(&PastRun, usize) -> bool) {
        while let Some(oldest) = self.runs.front().filter(|oldest| must_go(oldest, self.bytes)) {
            self.bytes -= oldest.bytes;
            self.horizon = oldest.seq;
            self.runs.pop_front();
        }
    }

    /// An update says nothing that a later change of its key does not say, if that goes to all of the same hosts.
    fn drop_superseded(&mut self) {
        let runs = std::mem::take(&mut self.runs);
        let mut next_change: HashMap<&[u8], &Arc<HostSet>> = HashMap::new();
        for run in runs.iter().rev() {
            let (mut kept, mut bytes) = (Vec::new(), run.bytes);
            let mut compared: Option<(&Arc<HostSet>, bool)> = None;
            for change @ (entry, kind) in run.changes.iter().rev() {
                let later = (*kind != UpdateType::New).then(|| next_change.insert(entry.key(), &run.hosts)).flatten();
                let later = later.filter(|_| *kind == UpdateType::Updated);
                // The keys of one run mostly have their next change in one run too.
                compared.take_if(|(hosts, _)| later.is_some_and(|later| !Arc::ptr_eq(later, hosts)));
                if later.is_some_and(|later| compared.get_or_insert_with(|| (later, run.hosts.is_subset(later))).1) {
                    bytes = bytes.saturating_sub(entry.size());
                } else {
                    kept.push(change);
                }
            }
            self.bytes -= run.bytes;
            if !kept.is_empty() {
                let is_whole = kept.len() == run.changes.len();
                let changes = if is_whole { run.changes.clone() } else { kept.into_iter().rev().cloned().collect() };
                self.bytes += bytes;
                self.runs.push_front(PastRun { changes, bytes, ..run.clone() });
            }
        }
    }

    /// What a client of `host` lacks after `seq`, or `None` if that is too long ago to tell.
    pub(super) fn backlog_since(&self, host: HostId, seq: u64) -> Option<ScopeBacklog> {
        (seq >= self.horizon).then(|| ScopeBacklog { runs: self.runs.clone(), host, seq })
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }
}

impl ScopeBacklog {
    /// This reads the whole history, so it belongs on a thread that nobody else waits for.
    pub(super) fn into_changes(self) -> Vec<Change> {
        let runs = self.runs.iter().filter(|run| run.seq > self.seq && run.hosts.contains(self.host));
        let mut by_key = BTreeMap::new();
        for change @ (entry, kind) in runs.flat_map(|run| run.changes.iter()) {
            // The first change of a key says whether the client has it.
            by_key.entry(entry.key()).or_insert((*kind != UpdateType::New, change)).1 = change;
        }
        let merged = by_key.into_values().filter_map(|(is_held, (entry, last))| match (is_held, last) {
            (false, UpdateType::Deleted) => None,
            (true, UpdateType::Deleted) => Some((entry.clone(), UpdateType::Deleted)),
            (false, _) => Some((entry.clone(), UpdateType::New)),
            (true, _) => Some((entry.clone(), UpdateType::Updated)),
        });
        merged.collect()
    }
}
