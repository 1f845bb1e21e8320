//! Stretches of batches that many clients lack, each as one message.
//!
//! A broadcast takes time, so under a steady flow of changes every client is a few batches behind, and neighbours lack
//! the same ones. Together these compress several times better, and a host has one message to decode.

use std::{
    collections::VecDeque,
    sync::{Mutex, PoisonError},
};

use crate::message::Compression;

/// Clients that must lack a stretch before it is encoded. One alone would gain less than that costs.
const WORTHWHILE: u8 = 4;
/// Starting points that are remembered. A broadcast meets them one after another.
const REMEMBERED: usize = 8;

/// The lock is never contended: each thread has a log of its own.
#[derive(Debug)]
pub(super) struct Spans<T>(Mutex<VecDeque<Span<T>>>);

#[derive(Debug)]
struct Span<T> {
    start: u64,
    is_compressed: bool,
    askers: u8,
    joined: Option<T>,
}

impl<T> Default for Spans<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Spans<T> {
    /// What `join` made of the batches from `start` on, once enough clients have asked. It is told whether to compress.
    pub(super) fn get(&self, start: u64, compression: Compression, join: impl FnOnce(bool) -> Option<T>) -> Option<T> {
        let mut spans = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_compressed = compression != Compression::None;
        let known = spans.iter().position(|span| (span.start, span.is_compressed) == (start, is_compressed));
        let span = known.and_then(|at| spans.remove(at));
        let mut span = span.unwrap_or(Span { start, is_compressed, askers: 0, joined: None });
        span.askers = span.askers.saturating_add(1);
        if span.askers == WORTHWHILE {
            span.joined = join(is_compressed);
        }
        let joined = span.joined.clone();
        spans.truncate(REMEMBERED - 1);
        spans.push_front(span);
        joined
    }
}
