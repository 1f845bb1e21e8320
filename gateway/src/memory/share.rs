//! One part of the budget, from which memory is reserved before it is used.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::Poll,
};

use prometheus_client::metrics::{counter::Counter, gauge::Gauge};

use crate::metrics::Metrics;

#[derive(Clone)]
pub struct Share(Arc<ShareBalance>);

struct ShareBalance {
    size: u64,
    used: AtomicU64,
    reserved: Gauge,
    refusals: Counter,
}

/// Memory that goes back to its share on drop.
pub struct Reserved {
    share: Share,
    bytes: u64,
}

impl Share {
    pub(super) fn new(name: &'static str, size: u64, metrics: &Metrics) -> Self {
        let label = [("share", name)];
        metrics.memory_share_bytes.get_or_create(&label).set(size as i64);
        let reserved = metrics.memory_reserved_bytes.get_or_create(&label).clone();
        let refusals = metrics.memory_refusals.get_or_create(&label).clone();
        Self(Arc::new(ShareBalance { size, used: AtomicU64::new(0), reserved, refusals }))
    }

    /// `None`, which is counted as a refusal, if the share has no room.
    pub fn reserve(&self, bytes: u64) -> Option<Reserved> {
        self.reserve_below(self.0.size, bytes)
    }

    /// As [`Self::reserve`], for a user who holds much already. It leaves the last quarter to the others.
    pub fn reserve_more(&self, bytes: u64) -> Option<Reserved> {
        self.reserve_below(self.0.size / 4 * 3, bytes)
    }

    /// Reserves only if `work` has to wait, and only until it ends. `None` if it has to and the share has no room.
    pub async fn while_waiting<T>(&self, bytes: u64, mut work: Pin<&mut impl Future<Output = T>>) -> Option<T> {
        if let Poll::Ready(output) = poll_fn(|cx| Poll::Ready(work.as_mut().poll(cx))).await {
            return Some(output);
        }
        let _reserved = self.reserve(bytes)?;
        Some(work.await)
    }

    fn reserve_below(&self, ceiling: u64, bytes: u64) -> Option<Reserved> {
        let ShareBalance { used, reserved, refusals, .. } = &*self.0;
        if used.try_update(Relaxed, Relaxed, |used| Some(used + bytes).filter(|sum| *sum <= ceiling)).is_err() {
            refusals.inc();
            return None;
        }
        reserved.inc_by(bytes as i64);
        Some(Reserved { share: self.clone(), bytes })
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        self.share.0.used.fetch_sub(self.bytes, Relaxed);
        self.share.0.reserved.dec_by(self.bytes as i64);
    }
}
