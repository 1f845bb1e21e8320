//! How far a client has come: from its hello, through its first complete view, to InSync.

use std::time::{Duration, Instant};

use super::{reading::ClientFeed, resume::Resume};
use crate::{feed::Position, limits::REDIAL_SUSPICION};

/// How often a client that is held back from InSync looks whether the view is still stale.
const STALENESS_CHECK: Duration = Duration::from_secs(1);

/// A client only moves down this list, except that a resume can fall back to a snapshot. A `position` is where the
/// client stands once it has all that was started.
#[derive(Debug)]
pub(super) enum SyncStage {
    AwaitSnapshot {
        /// When it connected, if it is a Felix that holds keys from an earlier connection.
        redialled: Option<Instant>,
        /// The end of the [`StaleHold`] to come.
        hold_until: Option<Instant>,
    },
    /// An agent holds a view, and the difference from it is being worked out.
    Resuming {
        resume: Box<Resume>,
        hold_until: Option<Instant>,
    },
    /// The client has not been told InSync yet.
    Loading {
        position: Position,
        /// The head of the log when the client joined. InSync is due once it has that much.
        due: u64,
        hold: Option<StaleHold>,
    },
    InSync {
        position: Position,
    },
}

/// For a while after a client starts, a stale view is not called in sync.
#[derive(Debug)]
pub(super) struct StaleHold {
    until: Instant,
    /// No event says that a view has become fresh, so a timer is set whenever it is found stale.
    check_at: Option<Instant>,
}

impl SyncStage {
    /// `None` before the client's first complete view.
    #[inline]
    pub(super) fn position(&self) -> Option<Position> {
        match self {
            Self::InSync { position } | Self::Loading { position, .. } => Some(*position),
            Self::AwaitSnapshot { .. } | Self::Resuming { .. } => None,
        }
    }

    /// Whether the client holds, or may hold, policy keys in another format than those at `head`.
    #[inline]
    pub(super) fn holds_other_format(&self, reading: ClientFeed<'_>, head: Position) -> bool {
        match self {
            Self::InSync { position } | Self::Loading { position, .. } => position.epoch != head.epoch,
            Self::AwaitSnapshot { redialled, .. } => {
                redialled.zip(reading.format_changed()).is_some_and(|(at, change)| at < change + REDIAL_SUSPICION)
            }
            Self::Resuming { .. } => false,
        }
    }

    /// Whether it is a Felix that holds keys from an earlier connection, and has been sent nothing on this one.
    pub(super) fn has_redialled(&self) -> bool {
        matches!(self, Self::AwaitSnapshot { redialled: Some(_), .. })
    }

    pub(super) fn give_up_resume(&mut self) {
        if let Self::Resuming { hold_until, .. } = *self {
            *self = Self::AwaitSnapshot { redialled: None, hold_until };
        }
    }

    /// The client is getting its first complete view, which leads to `position`, while the log is at `head`.
    pub(super) fn start_loading(&mut self, position: Position, head: Position) {
        if let Self::AwaitSnapshot { hold_until, .. } | Self::Resuming { hold_until, .. } = *self {
            let hold = hold_until.map(|until| StaleHold { until, check_at: None });
            *self = Self::Loading { position, due: head.seq, hold };
        }
    }

    #[inline]
    pub(super) fn advance(&mut self, to: Position) {
        if let Self::InSync { position } | Self::Loading { position, .. } = self {
            *position = to;
        }
    }

    /// Moves from `Loading` to `InSync` if it is time, and returns whether it did.
    #[inline]
    pub(super) fn finish_loading(&mut self, head: Position, now: Instant, is_stale: impl FnOnce() -> bool) -> bool {
        let Self::Loading { position, due, hold } = self else { return false };
        if position.seq < *due {
            return false;
        }
        if let Some(hold) = hold.as_mut().filter(|hold| now < hold.until) {
            // Whatever ends the staleness must reach the client before its InSync does.
            if position.seq < head.seq {
                return false;
            }
            if is_stale() {
                hold.check_at.get_or_insert(now + STALENESS_CHECK);
                return false;
            }
        }
        *self = Self::InSync { position: *position };
        true
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        if let Self::Loading { hold: Some(hold), .. } = self { hold.check_at } else { None }
    }

    pub(super) fn tick(&mut self, now: Instant) {
        if let Self::Loading { hold: Some(hold), .. } = self {
            hold.check_at.take_if(|at| *at <= now);
        }
    }
}
