//! When the history is read from disk, and written.

use std::{
    fs,
    time::{Duration, Instant},
};

use serval_history::FlowHistory;
use tracing::{debug, warn};

use crate::{
    files::{StateDir, StateFile},
    store::history,
};

/// Between two writes. A larger file is written more rarely, so that flash storage lasts.
const SHORTEST_PAUSE: Duration = Duration::from_secs(600);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// About 16 MiB a day.
const BYTES_PER_SECOND: usize = 200;

pub struct HistoryStorage {
    state: StateDir,
    due: Instant,
    /// When this process began the history, if it did. No pause is longer than its age, so a crash leaves half of it.
    begun: Option<Instant>,
    /// Whether the history has a reading that the file lacks.
    pub is_behind: bool,
    /// Why the last write failed.
    pub failure: Option<String>,
}

impl HistoryStorage {
    /// A file that cannot be read is set aside, for a later agent that can, and the new history says so.
    pub fn open(state: StateDir) -> (Self, FlowHistory) {
        // A new history is written with its first reading, so that a crash leaves a gap that shows.
        let (history, pause) = match history::read(&state) {
            Ok(Some(history)) => (history, SHORTEST_PAUSE),
            Ok(None) => (FlowHistory::default(), Duration::ZERO),
            Err(error) => {
                let aside = state.path(StateFile::UnreadFlowHistory);
                let why = format!("an earlier history could not be read: {error:#}");
                warn!(kept_as = %aside.display(), "{why}");
                let _ = fs::rename(state.path(StateFile::FlowHistory), aside);
                (FlowHistory::replacing(why), Duration::ZERO)
            }
        };
        let now = Instant::now();
        (
            Self { state, due: now + pause, begun: pause.is_zero().then_some(now), is_behind: false, failure: None },
            history,
        )
    }

    pub fn write_if_due(&mut self, history: &FlowHistory, is_last: bool) {
        if !self.is_behind || !is_last && Instant::now() < self.due {
            return;
        }
        let written = history::write(&self.state, history);
        let pause = Duration::from_secs(written.as_ref().map_or(0, |bytes| bytes / BYTES_PER_SECOND) as u64);
        let age = self.begun.map_or(Duration::MAX, |begun| begun.elapsed());
        self.due = Instant::now() + pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE).min(age);
        self.is_behind = written.is_err();
        match (&written, &self.failure) {
            (Ok(bytes), _) => debug!(bytes, "wrote the history of flows"),
            (Err(error), None) => warn!("a restart would lose the latest flows: {error:#}"),
            (Err(_), Some(_)) => {}
        }
        self.failure = written.err().map(|error| format!("{error:#}"));
    }
}
