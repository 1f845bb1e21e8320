//! Bytes that count towards a total for as long as something is alive.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// A delivery's part of a total, which it gives back when it is dropped or abandoned.
#[derive(Debug)]
pub(super) struct Charge {
    total: Arc<AtomicUsize>,
    bytes: AtomicUsize,
}

impl Charge {
    pub(super) fn new(total: Arc<AtomicUsize>, bytes: usize) -> Self {
        total.fetch_add(bytes, Relaxed);
        Self { total, bytes: bytes.into() }
    }

    pub(super) fn give_back(&self) {
        self.total.fetch_sub(self.bytes.swap(0, Relaxed), Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.give_back();
    }
}
