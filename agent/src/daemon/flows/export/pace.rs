//! How much a host sends to one log route at a time, and what it makes of the answer.

use http::StatusCode;

use super::spool::RecordBatch;

/// What nginx takes by default, in case it stands in front.
const MAX_BATCH_BYTES: usize = 1_000_000;
/// After a failure, so that a retry costs little, and a slow line still gets a batch through in time.
const CAUTIOUS_BYTES: usize = 64 * 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BatchFate {
    Delivered,
    /// No retry would mend it.
    Refused,
    /// It is sent again in smaller parts.
    TooLarge,
    /// It is sent again later.
    Failed,
}

pub struct BatchPace {
    /// The size of the next batch.
    pub bytes: usize,
    /// Below every size that was too large.
    ceiling: usize,
}

impl Default for BatchPace {
    fn default() -> Self {
        Self { bytes: MAX_BATCH_BYTES, ceiling: MAX_BATCH_BYTES }
    }
}

impl BatchPace {
    /// `status` is `None` if no answer came.
    pub fn judge(&mut self, batch: &RecordBatch, status: Option<StatusCode>) -> BatchFate {
        let fate = match status.map(|status| status.as_u16()) {
            Some(200..300) => BatchFate::Delivered,
            Some(413) if batch.records() > 1 => BatchFate::TooLarge,
            // The gateway keeps these for the batch's own faults. A missing right, for one, can be mended.
            Some(400 | 413 | 422) => BatchFate::Refused,
            _ => BatchFate::Failed,
        };
        match fate {
            BatchFate::Delivered => self.bytes *= 2,
            BatchFate::Refused => {}
            BatchFate::TooLarge => self.ceiling = batch.lines.len() / 2,
            BatchFate::Failed => self.bytes = CAUTIOUS_BYTES,
        }
        self.bytes = self.bytes.min(self.ceiling);
        fate
    }
}
