//! One credential that open tunnels and running requests rest on.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use serval_protocol::message::AdmissionProof;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::{
    clock::ClusterTime,
    identity::{Caller, service_account},
    proof::ProofKey,
};

/// On one host's own credential. An agent has a tunnel for each of up to four syncers, and may be looking for more.
pub const MAX_OPEN_PER_HOST: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CredentialKind {
    /// That of one enrolled host alone.
    HostsOwn,
    Other,
}

/// One token with the tunnel's right. Everything that it has opened shares it.
pub struct Grant {
    pub caller: Caller,
    pub(super) token: Box<str>,
    pub(super) kind: CredentialKind,
    /// `None` for any credential but a host's own, which alone has a limit.
    places: Option<Arc<Semaphore>>,
    /// The [`ClusterTime`] of the latest review that it passed.
    reviewed: AtomicU64,
    /// Whether the API server failed to answer when it was last asked about this credential.
    in_doubt: AtomicBool,
    /// A `CancellationToken` would do for these two, at about 80 bytes more for each host.
    revoked: AtomicBool,
    on_revocation: Notify,
}

impl Grant {
    pub(super) fn new(token: &str, caller: Caller, kind: CredentialKind) -> Self {
        Self {
            token: token.into(),
            kind,
            places: (kind == CredentialKind::HostsOwn).then(|| Arc::new(Semaphore::new(MAX_OPEN_PER_HOST))),
            reviewed: caller.reviewed.0.into(),
            in_doubt: false.into(),
            revoked: false.into(),
            on_revocation: Notify::new(),
            caller,
        }
    }

    pub fn is_revoked(&self) -> bool {
        self.revoked.load(SeqCst)
    }

    /// Returns whether that is news.
    pub(super) fn revoke(&self) -> bool {
        let is_news = !self.revoked.swap(true, SeqCst);
        self.on_revocation.notify_waiters();
        is_news
    }

    /// The name of the enrolled host whose own credential this is.
    pub fn host(&self) -> Option<&str> {
        let account = service_account(&self.caller.identity.name);
        account.filter(|_| self.kind == CredentialKind::HostsOwn).map(|(_, name)| name)
    }

    pub(super) fn passed(&self, reviewed: ClusterTime) {
        self.reviewed.fetch_max(reviewed.0, SeqCst);
        self.in_doubt.store(false, SeqCst);
    }

    pub(super) fn doubt(&self) {
        self.in_doubt.store(true, SeqCst);
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.in_doubt.load(SeqCst)
    }
}

/// One tunnel's or one request's hold on a [`Grant`].
pub struct GrantHold {
    pub grant: Arc<Grant>,
    place: Option<OwnedSemaphorePermit>,
    /// For a tunnel whose host gets proofs: their key, and the latest review of which the host has one.
    pub(super) proofs: Option<(Arc<ProofKey>, ClusterTime)>,
}

impl GrantHold {
    pub(super) fn new(grant: Arc<Grant>) -> Self {
        let place = grant.places.clone().and_then(|places| places.try_acquire_owned().ok());
        Self { grant, place, proofs: None }
    }

    /// Whether its host had [`MAX_OPEN_PER_HOST`] others already.
    pub fn is_over_limit(&self) -> bool {
        self.grant.places.is_some() && self.place.is_none()
    }

    /// A proof of the latest review, unless the host has one.
    pub fn take_proof(&mut self) -> Option<AdmissionProof> {
        let (key, proven) = self.proofs.as_mut()?;
        let reviewed = ClusterTime(self.grant.reviewed.load(SeqCst));
        if reviewed <= *proven {
            return None;
        }
        *proven = reviewed;
        key.sign(&self.grant.caller, reviewed)
    }

    /// Ends when the grant is revoked.
    pub async fn revocation(self) {
        let notified = self.grant.on_revocation.notified();
        if !self.grant.is_revoked() {
            notified.await;
        }
    }
}
