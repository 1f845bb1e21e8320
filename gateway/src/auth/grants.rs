//! The credentials that open tunnels and running requests rest on, so that they can be taken back.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};

use super::{
    identity::{Caller, Identity, service_account},
    remembered::RememberedCredentials,
    token::TokenDigest,
};

/// On one host's own credential. An agent has a tunnel for each of up to four syncers, and may be looking for more.
pub const MAX_OPEN_PER_HOST: usize = 32;

/// One token with the tunnel's right. Everything that it has opened shares it.
pub struct Grant {
    pub caller: Caller,
    pub(super) token: Box<str>,
    /// `None` for any credential but a host's own, which alone has a limit.
    places: Option<Arc<Semaphore>>,
    /// Whether the API server failed to answer when it was last asked about this credential.
    in_doubt: AtomicBool,
    /// A `CancellationToken` would do for these two, at about 80 bytes more for each host.
    revoked: AtomicBool,
    on_revocation: Notify,
}

impl Grant {
    pub fn is_revoked(&self) -> bool {
        self.revoked.load(SeqCst)
    }

    /// The name of the enrolled host whose own credential this is.
    pub fn host(&self) -> Option<&str> {
        service_account(&self.caller.identity.name).filter(|_| self.is_hosts_own()).map(|(_, name)| name)
    }

    pub(super) fn doubt(&self) {
        self.in_doubt.store(true, SeqCst);
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.in_doubt.load(SeqCst)
    }

    /// Whether it is the credential of one host alone.
    pub(super) fn is_hosts_own(&self) -> bool {
        self.places.is_some()
    }
}

/// One tunnel's or one request's hold on a [`Grant`].
pub struct GrantHold {
    pub grant: Arc<Grant>,
    place: Option<OwnedSemaphorePermit>,
}

impl GrantHold {
    pub(super) fn new(grant: Arc<Grant>) -> Self {
        let place = grant.places.clone().and_then(|places| places.try_acquire_owned().ok());
        Self { grant, place }
    }

    /// Whether its host had [`MAX_OPEN_PER_HOST`] others already.
    pub fn is_over_limit(&self) -> bool {
        self.grant.is_hosts_own() && self.place.is_none()
    }

    /// Ends when the grant is revoked.
    pub async fn revocation(self) {
        let notified = self.grant.on_revocation.notified();
        if !self.grant.is_revoked() {
            notified.await;
        }
    }
}

pub struct Grants {
    table: Mutex<GrantTable>,
    pub(super) revocations: watch::Sender<()>,
}

struct GrantTable {
    /// With when each was last reviewed. What nothing holds any more goes at the next [`Grants::held`].
    held: HashMap<TokenDigest, (Weak<Grant>, Instant)>,
    /// The uids of deleted accounts, until no cache can vouch for them any more.
    deleted: HashMap<String, Instant>,
    remembered: RememberedCredentials,
}

impl Grants {
    pub(super) fn new(remembered: RememberedCredentials) -> Self {
        let table = GrantTable { held: HashMap::new(), deleted: HashMap::new(), remembered };
        Self { table: Mutex::new(table), revocations: watch::Sender::default() }
    }

    pub(super) fn hold(&self, token: &str, caller: Caller, is_hosts_own: bool) -> Arc<Grant> {
        let key = caller.key;
        let mut table = self.table.lock();
        let known = table.held.get(&key).and_then(|(grant, _)| grant.upgrade());
        known.filter(|grant| !grant.is_revoked() && grant.caller == caller).unwrap_or_else(|| {
            // The account may have gone while its right was being reviewed.
            let revoked = table.deleted.contains_key(&caller.identity.uid).into();
            let places = is_hosts_own.then(|| Arc::new(Semaphore::new(MAX_OPEN_PER_HOST)));
            let grant = Arc::new(Grant {
                caller,
                token: token.into(),
                places,
                in_doubt: false.into(),
                revoked,
                on_revocation: Notify::new(),
            });
            // An identity that changed under one token must not hide the earlier grant from reviews.
            if let Some(earlier) =
                table.held.insert(key, (Arc::downgrade(&grant), Instant::now())).and_then(|(g, _)| g.upgrade())
            {
                self.close(&earlier);
            }
            grant
        })
    }

    /// Every grant that is in use, with when it was last reviewed.
    pub(super) fn held(&self) -> Vec<(Arc<Grant>, Instant)> {
        let (mut table, mut held, now) = (self.table.lock(), Vec::new(), Instant::now());
        table.deleted.retain(|_, until| now < *until);
        table.held.retain(|_, (grant, reviewed)| {
            let grant = grant.upgrade().filter(|grant| !grant.is_revoked());
            grant.map(|grant| held.push((grant, *reviewed))).is_some()
        });
        held
    }

    pub(super) fn reviewed(&self, grant: &Grant) {
        self.table.lock().held.entry(grant.caller.key).and_modify(|(_, reviewed)| *reviewed = Instant::now());
    }

    /// The API server has accepted this credential for the tunnel.
    pub(super) fn confirm(&self, grant: &Grant) {
        grant.in_doubt.store(false, SeqCst);
        let mut table = self.table.lock();
        if !grant.is_revoked() {
            table.remembered.accept(&grant.caller, Instant::now());
        }
    }

    /// If `is_watching`, every credential that has something open and is not in doubt counts as accepted now.
    pub(super) fn renew(&self, is_watching: bool) {
        let GrantTable { held, remembered, .. } = &mut *self.table.lock();
        let open = |key: &TokenDigest| held.get(key).and_then(|(grant, _)| grant.upgrade());
        remembered.renew(Instant::now(), |key| is_watching && open(key).is_some_and(|grant| !grant.is_in_doubt()));
    }

    pub(super) fn recall(&self, key: &TokenDigest) -> Option<Caller> {
        self.table.lock().remembered.recall(key, Instant::now())
    }

    pub(super) fn forget(&self, key: &TokenDigest) {
        self.table.lock().remembered.forget(key);
    }

    /// Every caller that has something open or is remembered. One may be listed twice.
    pub(super) fn known(&self) -> Vec<Caller> {
        let table = self.table.lock();
        let held = table.held.values().filter_map(|(grant, _)| Some(grant.upgrade()?.caller.clone()));
        held.chain(table.remembered.callers().cloned()).collect()
    }

    pub(super) fn revoke(&self, grant: &Grant) {
        self.close(grant);
        self.forget(&grant.caller.key);
    }

    fn close(&self, grant: &Grant) {
        if !grant.revoked.swap(true, SeqCst) {
            self.revocations.send_replace(());
            grant.on_revocation.notify_waiters();
            tracing::info!(user = grant.caller.identity.name, "a credential is revoked; closing what it has opened");
        }
    }

    pub(super) fn account_deleted(&self, uid: &str, remember: Duration) {
        let mut table = self.table.lock();
        table.deleted.insert(uid.to_owned(), Instant::now() + remember);
        table.remembered.forget_account(uid);
        let held = table.held.values().filter_map(|(grant, _)| grant.upgrade());
        held.filter(|grant| grant.caller.identity.uid == uid).for_each(|grant| self.close(&grant));
    }

    pub(super) fn is_deleted(&self, identity: &Identity) -> bool {
        self.table.lock().deleted.contains_key(&identity.uid)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::token::digest, *};

    #[test]
    fn only_leases_count_against_a_host_and_a_shared_credential_has_no_limit() {
        let grants = Grants::new(RememberedCredentials::new(Duration::ZERO, 0));
        let identity = Arc::new(Identity::new("host", "1", Vec::new()));
        let caller = |token| Caller { identity: identity.clone(), key: digest(token), is_static: false };
        let lease = |token, is_hosts_own| GrantHold::new(grants.hold(token, caller(token), is_hosts_own));
        let mut own = Vec::from_iter((0..MAX_OPEN_PER_HOST).map(|_| lease("own", true)));
        assert!(!own.iter().any(GrantHold::is_over_limit));
        assert!(lease("own", true).is_over_limit());

        let _under_review = grants.held();
        own.pop();
        assert!(!lease("own", true).is_over_limit());

        let shared = Vec::from_iter((0..=MAX_OPEN_PER_HOST).map(|_| lease("shared", false)));
        assert!(!shared.iter().any(GrantHold::is_over_limit));
    }
}
