//! Verdicts of the API server, shared by all workers.

use std::{
    hash::Hash,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use moka::{Expiry, future::Cache};

/// Room for a fleet in which every host has its own identity. Past it, the least used verdicts go.
const MAX_ENTRIES: u64 = 200_000;
/// How long a no is reused: short, so that a new binding takes effect at once to a person's eye.
const DENIAL_TTL: Duration = Duration::from_secs(2);

/// `None` is a no. A failure to find out is not kept.
pub struct ReviewCache<K, V>(Cache<K, Option<V>>);

struct Lifetimes(Duration);

impl<K, V> Expiry<K, Option<V>> for Lifetimes {
    fn expire_after_create(&self, _: &K, verdict: &Option<V>, _: Instant) -> Option<Duration> {
        Some(if verdict.is_some() { self.0 } else { self.0.min(DENIAL_TTL) })
    }

    /// A verdict that replaces an expired one gets its own lifetime.
    fn expire_after_update(&self, key: &K, verdict: &Option<V>, now: Instant, _: Option<Duration>) -> Option<Duration> {
        self.expire_after_create(key, verdict, now)
    }
}

impl<K: Hash + Eq + Send + Sync + 'static, V: Clone + Send + Sync + 'static> ReviewCache<K, V> {
    pub fn new(ttl: Duration) -> Self {
        Self(Cache::builder().max_capacity(MAX_ENTRIES).expire_after(Lifetimes(ttl)).build())
    }

    pub async fn forget(&self, key: &K) {
        self.0.invalidate(key).await;
    }

    pub fn forget_all(&self) {
        self.0.invalidate_all();
    }

    /// Callers with the same key share one `review`.
    pub async fn get(
        &self,
        key: K,
        review: impl Future<Output = Result<Option<V>>>,
    ) -> Result<Option<V>, Arc<anyhow::Error>> {
        self.0.try_get_with(key, review).await
    }
}
