//! Runs of batches that many clients lack, each as one message.
//!
//! A broadcast takes time, so under a steady flow of changes every client is a few batches behind, and neighbours lack
//! the same ones. Together these compress several times better, and a host has one message to decode.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, PoisonError},
};

use super::Delivery;
use crate::message::Compression;

/// Clients that must lack a run before it is encoded. One alone would gain less than that costs.
const WORTHWHILE: u8 = 4;
/// Starting points that are remembered. A broadcast meets them one after another.
const REMEMBERED: usize = 8;

/// The lock is never contended: each thread has a log of its own.
#[derive(Debug, Default)]
pub(super) struct Spans(Mutex<VecDeque<Span>>);

#[derive(Debug)]
struct Span {
    after: u64,
    is_compressed: bool,
    askers: u8,
    joined: Option<Arc<Delivery>>,
}

impl Spans {
    /// Some of `batches`, which are those that follow `after`, from the first on.
    pub(super) fn get<'b>(
        &self,
        after: u64,
        compression: Compression,
        batches: impl Iterator<Item = &'b Delivery>,
    ) -> Option<Arc<Delivery>> {
        let mut spans = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_compressed = compression != Compression::None;
        let known = spans.iter().position(|span| (span.after, span.is_compressed) == (after, is_compressed));
        let span = known.and_then(|at| spans.remove(at));
        let mut span = span.unwrap_or(Span { after, is_compressed, askers: 0, joined: None });
        span.askers = span.askers.saturating_add(1);
        if span.askers == WORTHWHILE {
            span.joined = Delivery::join(batches, is_compressed).map(Arc::new);
        }
        let joined = span.joined.clone();
        spans.truncate(REMEMBERED - 1);
        spans.push_front(span);
        joined
    }
}
