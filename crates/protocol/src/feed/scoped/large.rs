//! A run so large that encoding it would hold up the changes of other hosts.
//!
//! The logs get it with no encoding. Each of its clients asks for one when it gets there, and a builder makes that once
//! for all that read it at the same time.

use std::{
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Instant,
};

use crate::{
    feed::{Delivery, FeedHead},
    message::Compression,
    store::Change,
};

/// Encoding this much takes about 10 ms.
pub(super) const LARGE_RUN_BYTES: usize = 4 << 20;

#[derive(Debug)]
pub struct LargeRun {
    changes: Arc<[Change]>,
    to: FeedHead,
    created: Instant,
    encoded: Mutex<[Weak<Delivery>; Compression::ALL.len()]>,
}

impl LargeRun {
    pub(super) fn new(changes: Arc<[Change]>, to: FeedHead, created: Instant) -> Self {
        Self { changes, to, created, encoded: Mutex::default() }
    }

    /// `None` unless somebody is reading it.
    pub(super) fn known_encoding(&self, compression: Compression) -> Option<Arc<Delivery>> {
        alive(&self.encoded.try_lock().ok()?[compression as usize])
    }

    /// It waits while another thread encodes the run. Also returns whether the encoding is new.
    pub(super) fn encode(&self, compression: Compression) -> (Arc<Delivery>, bool) {
        let mut encoded = self.encoded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = alive(&encoded[compression as usize]) {
            return (known, false);
        }
        let delivery = Arc::new(Delivery::encode(&self.changes, self.to, &[compression], self.created));
        encoded[compression as usize] = Arc::downgrade(&delivery);
        (delivery, true)
    }
}

fn alive(encoding: &Weak<Delivery>) -> Option<Arc<Delivery>> {
    encoding.upgrade().filter(|delivery| !delivery.is_abandoned())
}
