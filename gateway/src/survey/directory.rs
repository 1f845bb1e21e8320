//! Who has which address. That grows with the cluster, so all surveys share one copy, and none is kept at rest.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serval_explain::PeerDirectory;
use serval_protocol::feed::FrozenStore;

use crate::store_policy::policy_of;

/// How long a directory serves those who follow live flows, and so ask again and again.
pub const REUSE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct SharedDirectory {
    /// With when it was made.
    latest: Mutex<Option<(Arc<PeerDirectory>, Instant)>>,
    turns: tokio::sync::Mutex<()>,
}

impl SharedDirectory {
    /// Held while a store is frozen and read, so that one directory is made at a time, and each is newer than the last.
    pub async fn turn(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.turns.lock().await
    }

    /// It takes long. Surveys that are under way use the new directory from their next page on.
    pub fn refresh(&self, store: &FrozenStore, may_reuse: bool) -> Arc<PeerDirectory> {
        let recent = self.latest.lock().clone().filter(|(_, made)| may_reuse && made.elapsed() < REUSE);
        if let Some((directory, _)) = recent {
            return directory;
        }
        let directory = Arc::new(PeerDirectory::of(&policy_of(store)));
        // The old one is freed after the lock.
        let _old = self.latest.lock().replace((directory.clone(), Instant::now()));
        directory
    }

    /// There is one for as long as a survey runs.
    pub fn latest(&self) -> Option<Arc<PeerDirectory>> {
        Some(self.latest.lock().as_ref()?.0.clone())
    }

    /// For when no survey runs.
    pub fn drop_if_old(&self) {
        self.latest.lock().take_if(|(_, made)| made.elapsed() >= REUSE);
    }
}
