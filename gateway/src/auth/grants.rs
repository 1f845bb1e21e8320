//! The credentials that open tunnels and running requests rest on, so that they can be taken back.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use tokio::sync::{Notify, watch};

use super::{
    identity::Identity,
    token::{Digest, digest},
};

/// One token with the tunnel's right. Everything that it has opened shares it.
pub struct Grant {
    pub identity: Arc<Identity>,
    pub(super) token: Box<str>,
    pub(super) is_static: bool,
    revoked: AtomicBool,
    on_revocation: Notify,
}

impl Grant {
    pub fn is_revoked(&self) -> bool {
        self.revoked.load(SeqCst)
    }

    pub async fn revocation(self: Arc<Self>) {
        let notified = self.on_revocation.notified();
        if !self.is_revoked() {
            notified.await;
        }
    }
}

#[derive(Default)]
pub struct Grants {
    state: Mutex<State>,
    pub(super) revocations: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    /// With when each was last reviewed. What nothing holds any more goes at the next [`Grants::held`].
    held: HashMap<Digest, (Weak<Grant>, Instant)>,
    /// The uids of deleted accounts, until no cache can vouch for them any more.
    deleted: HashMap<String, Instant>,
}

impl Grants {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn hold(&self, token: &str, identity: Arc<Identity>, is_static: bool) -> Arc<Grant> {
        let (key, mut state) = (digest(token), self.state());
        let known = state.held.get(&key).and_then(|(grant, _)| grant.upgrade());
        known.filter(|grant| !grant.is_revoked() && grant.identity == identity).unwrap_or_else(|| {
            // The account may have gone while its right was being reviewed.
            let revoked = state.deleted.contains_key(&identity.uid).into();
            let grant =
                Arc::new(Grant { identity, token: token.into(), is_static, revoked, on_revocation: Notify::new() });
            // An identity that changed under one token must not hide the earlier grant from reviews.
            if let Some(earlier) =
                state.held.insert(key, (Arc::downgrade(&grant), Instant::now())).and_then(|(g, _)| g.upgrade())
            {
                self.revoke(&earlier);
            }
            grant
        })
    }

    /// Every grant that is in use, with when it was last reviewed.
    pub(super) fn held(&self) -> Vec<(Arc<Grant>, Instant)> {
        let (mut state, mut held, now) = (self.state(), Vec::new(), Instant::now());
        state.deleted.retain(|_, until| now < *until);
        state.held.retain(|_, (grant, reviewed)| {
            let grant = grant.upgrade().filter(|grant| !grant.is_revoked());
            grant.map(|grant| held.push((grant, *reviewed))).is_some()
        });
        held
    }

    pub(super) fn reviewed(&self, grant: &Grant) {
        self.state().held.entry(digest(&grant.token)).and_modify(|(_, reviewed)| *reviewed = Instant::now());
    }

    pub(super) fn revoke(&self, grant: &Grant) {
        if !grant.revoked.swap(true, SeqCst) {
            grant.on_revocation.notify_waiters();
            self.revocations.send_replace(());
            tracing::info!(user = grant.identity.name, "a credential is revoked; closing what it has opened");
        }
    }

    pub(super) fn account_deleted(&self, uid: &str, remember: Duration) {
        let mut state = self.state();
        state.deleted.insert(uid.to_owned(), Instant::now() + remember);
        let held = state.held.values().filter_map(|(grant, _)| grant.upgrade());
        held.filter(|grant| grant.identity.uid == uid).for_each(|grant| self.revoke(&grant));
    }

    pub(super) fn is_deleted(&self, identity: &Identity) -> bool {
        self.state().deleted.contains_key(&identity.uid)
    }
}
