//! A run so large that encoding it would hold up the changes of other hosts.
//!
//! The logs get it with no encoding. Each of its clients asks for it when it gets there, as for a backlog, and a builder
//! encodes it once for all that read it at the same time.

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
pub(super) struct LargeRun {
    changes: Arc<[Change]>,
    to: FeedHead,
    created: Instant,
    encoded: Mutex<[Weak<Delivery>; Compression::ALL.len()]>,
}

impl LargeRun {
    pub(super) fn new(changes: Arc<[Change]>, to: FeedHead, created: Instant) -> Self {
        Self { changes, to, created, encoded: Mutex::default() }
    }

    /// It waits while another thread encodes the run. `None` if there is no encoding, and no room for one.
    pub(super) fn encoded(&self, compression: Compression, has_room: bool) -> Option<Arc<Delivery>> {
        let mut encoded = self.encoded.lock().unwrap_or_else(PoisonError::into_inner);
        let known = &mut encoded[compression as usize];
        known.upgrade().filter(|delivery| !delivery.is_abandoned()).or_else(|| {
            let encode = || Arc::new(Delivery::encode(&self.changes, self.to, &[compression], self.created));
            has_room.then(encode).inspect(|delivery| *known = Arc::downgrade(delivery))
        })
    }
}
