//! The credentials that are in use, so that they can be reviewed again and taken back.

use std::{
    collections::{BTreeSet, HashMap},
    ptr,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    grant::{CredentialKind, Grant},
    identity::{Caller, Identity},
    remembered::RememberedCredentials,
    token::TokenDigest,
};

/// Refused tokens that are kept although this replica never let them in. Anyone can make those up.
const MAX_REFUSED_STRANGERS: usize = 4096;
/// Refused tokens in all. The proof of a further one counts until it expires.
const MAX_REFUSED: usize = 100_000;

pub struct Grants {
    table: Mutex<GrantTable>,
    pub(super) revocations: watch::Sender<()>,
}

/// What is of no more use in any of these goes at the next [`Grants::tidy`].
struct GrantTable {
    held: HashMap<TokenDigest, HeldGrant>,
    /// For each [`CredentialKind`], those in `held` by when they are due. One that is under review is missing.
    queues: [BTreeSet<(Instant, TokenDigest)>; 2],
    /// Every token that is held or remembered, behind the uid of its account.
    by_account: BTreeSet<(Box<str>, TokenDigest)>,
    /// The uids of deleted accounts, until no cache can vouch for them any more.
    deleted: HashMap<String, Instant>,
    /// Tokens whose last review said no, and when. Their proofs do not count.
    refused: HashMap<TokenDigest, Instant>,
    remembered: RememberedCredentials,
}

struct HeldGrant {
    grant: Weak<Grant>,
    kind: CredentialKind,
    due: Instant,
}

impl GrantTable {
    fn open(&self, key: &TokenDigest) -> Option<Arc<Grant>> {
        self.held.get(key)?.grant.upgrade().filter(|grant| !grant.is_revoked())
    }

    /// `change` gets the time that was set before. A grant that another has replaced stays out of the queues.
    fn reschedule(&mut self, grant: &Grant, change: impl FnOnce(Instant) -> Option<Instant>) {
        let key = grant.caller.key;
        let Some(held) = self.held.get_mut(&key).filter(|held| ptr::eq(held.grant.as_ptr(), grant)) else { return };
        let Some(due) = change(held.due) else { return };
        let queue = &mut self.queues[held.kind as usize];
        queue.remove(&(std::mem::replace(&mut held.due, due), key));
        queue.insert((due, key));
    }
}

impl Grants {
    pub(super) fn new(remembered: RememberedCredentials) -> Self {
        let table = GrantTable {
            held: HashMap::new(),
            queues: Default::default(),
            by_account: BTreeSet::new(),
            deleted: HashMap::new(),
            refused: HashMap::new(),
            remembered,
        };
        Self { table: Mutex::new(table), revocations: watch::Sender::default() }
    }

    /// A new grant is due for a review after `wait`. One that exists keeps its time.
    pub(super) fn hold(&self, token: &str, caller: Caller, kind: CredentialKind, wait: Duration) -> Arc<Grant> {
        let key = caller.key;
        let mut table = self.table.lock();
        match table.open(&key) {
            Some(grant) if grant.caller.is_same(&caller) => return grant,
            // An identity that changed under one token must not hide the earlier grant from reviews.
            Some(earlier) => self.close(&earlier),
            None => {}
        }
        let grant = Arc::new(Grant::new(token, caller, kind));
        let (uid, due) = (&grant.caller.identity.uid, Instant::now() + wait);
        // The account may have gone while its right was being reviewed.
        if table.deleted.contains_key(uid) {
            grant.revoke();
        }
        table.by_account.insert((uid.as_str().into(), key));
        if let Some(earlier) = table.held.insert(key, HeldGrant { grant: Arc::downgrade(&grant), kind, due }) {
            table.queues[earlier.kind as usize].remove(&(earlier.due, key));
        }
        table.queues[kind as usize].insert((due, key));
        grant
    }

    /// Every grant that is in use.
    pub(super) fn held(&self) -> Vec<Arc<Grant>> {
        self.table.lock().held.values().filter_map(|held| held.grant.upgrade()).collect()
    }

    /// How many of a kind wait for a review, now or later.
    pub(super) fn scheduled(&self, kind: CredentialKind) -> usize {
        self.table.lock().queues[kind as usize].len()
    }

    /// Those that have been due the longest. Each must then be revoked, or given to [`Self::schedule`].
    pub(super) fn take_due(&self, kind: CredentialKind, limit: usize) -> Vec<Arc<Grant>> {
        let (mut table, mut taken, now) = (self.table.lock(), Vec::new(), Instant::now());
        while taken.len() < limit
            && let Some((due, key)) = table.queues[kind as usize].first().copied()
            && due <= now
        {
            table.queues[kind as usize].pop_first();
            taken.extend(table.open(&key));
        }
        taken
    }

    pub(super) fn schedule(&self, grant: &Grant, wait: Duration) {
        self.table.lock().reschedule(grant, |_| Some(Instant::now() + wait));
    }

    /// The API server could not be asked about this credential, so it is due at once.
    pub(super) fn doubt(&self, grant: &Grant) {
        grant.doubt();
        let now = Instant::now();
        self.table.lock().reschedule(grant, |due| (now < due).then_some(now));
    }

    /// The API server has accepted this credential for the tunnel, at the time that `caller` gives.
    pub(super) fn confirm(&self, grant: &Grant, caller: &Caller) {
        grant.passed(caller.reviewed);
        let mut table = self.table.lock();
        if !grant.is_revoked() {
            table.refused.remove(&caller.key);
            table.remembered.accept(&grant.caller, Instant::now());
        }
    }

    /// If `is_watching`, every credential that has something open and is not in doubt counts as accepted now.
    pub(super) fn renew(&self, is_watching: bool) {
        let GrantTable { held, remembered, .. } = &mut *self.table.lock();
        let open = |key: &TokenDigest| held.get(key).and_then(|held| held.grant.upgrade());
        remembered.renew(Instant::now(), |key| is_watching && open(key).is_some_and(|grant| !grant.is_in_doubt()));
    }

    pub(super) fn recall(&self, key: &TokenDigest) -> Option<Caller> {
        self.table.lock().remembered.recall(key, Instant::now())
    }

    /// From now on neither memory nor a proof stands for this token, until a review accepts it.
    pub(super) fn refuse(&self, key: &TokenDigest) {
        let mut table = self.table.lock();
        let is_known = table.remembered.forget(key) || table.held.contains_key(key);
        if table.refused.len() < if is_known { MAX_REFUSED } else { MAX_REFUSED_STRANGERS } {
            table.refused.insert(*key, Instant::now());
        }
    }

    pub(super) fn is_refused(&self, key: &TokenDigest) -> bool {
        self.table.lock().refused.contains_key(key)
    }

    /// Every caller that has something open or is remembered. One may be listed twice.
    pub(super) fn known(&self) -> Vec<Caller> {
        let table = self.table.lock();
        let held = table.held.values().filter_map(|held| Some(held.grant.upgrade()?.caller.clone()));
        held.chain(table.remembered.callers().cloned()).collect()
    }

    pub(super) fn revoke(&self, grant: &Grant) {
        self.close(grant);
        self.refuse(&grant.caller.key);
    }

    fn close(&self, grant: &Grant) {
        if grant.revoke() {
            self.revocations.send_replace(());
            tracing::info!(user = grant.caller.identity.name, "a credential is revoked; closing what it has opened");
        }
    }

    pub(super) fn account_deleted(&self, uid: &str, remember: Duration) {
        let mut table = self.table.lock();
        table.deleted.insert(uid.to_owned(), Instant::now() + remember);
        let [first, last] = [u8::MIN, u8::MAX].map(|byte| (Box::<str>::from(uid), [byte; size_of::<TokenDigest>()]));
        for key in Vec::from_iter(table.by_account.range(first..=last).map(|(_, key)| *key)) {
            table.remembered.forget(&key);
            if let Some(grant) = table.open(&key).filter(|grant| grant.caller.identity.uid == uid) {
                self.close(&grant);
            }
        }
    }

    pub(super) fn is_deleted(&self, identity: &Identity) -> bool {
        self.table.lock().deleted.contains_key(&identity.uid)
    }

    /// A refusal is kept for as long as a proof from before it can count, which is `proof_lifetime`.
    pub(super) fn tidy(&self, proof_lifetime: Duration) {
        let GrantTable { held, queues, by_account, deleted, refused, remembered } = &mut *self.table.lock();
        let now = Instant::now();
        for (key, unused) in held.extract_if(|_, held| held.grant.strong_count() == 0) {
            queues[unused.kind as usize].remove(&(unused.due, key));
        }
        by_account.retain(|(_, key)| held.contains_key(key) || remembered.contains(key));
        deleted.retain(|_, until| now < *until);
        refused.retain(|_, since| now.duration_since(*since) < proof_lifetime);
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{
            grant::{
                CredentialKind::{HostsOwn, Other},
                GrantHold, MAX_OPEN_PER_HOST,
            },
            token::digest,
        },
        *,
    };

    const HOUR: Duration = Duration::from_secs(3600);

    fn grants() -> Grants {
        Grants::new(RememberedCredentials::new(HOUR, 10))
    }

    /// The token's first letter is the uid of its account.
    fn hold(grants: &Grants, token: &str, kind: CredentialKind, wait: Duration) -> Arc<Grant> {
        let identity = Arc::new(Identity::new("host", &token[..1], Vec::new()));
        let caller = Caller { identity, key: digest(token), is_static: false, reviewed: Default::default() };
        grants.hold(token, caller, kind, wait)
    }

    #[test]
    fn only_leases_count_against_a_host_and_a_shared_credential_has_no_limit() {
        let grants = grants();
        let lease = |token, kind| GrantHold::new(hold(&grants, token, kind, HOUR));
        let mut own = Vec::from_iter((0..MAX_OPEN_PER_HOST).map(|_| lease("own", HostsOwn)));
        assert!(!own.iter().any(GrantHold::is_over_limit));
        assert!(lease("own", HostsOwn).is_over_limit());

        let _under_review = grants.held();
        own.pop();
        assert!(!lease("own", HostsOwn).is_over_limit());

        let shared = Vec::from_iter((0..=MAX_OPEN_PER_HOST).map(|_| lease("shared", Other)));
        assert!(!shared.iter().any(GrantHold::is_over_limit));
    }

    #[test]
    fn a_grant_is_due_once_and_another_tunnel_does_not_put_that_off() {
        let grants = grants();
        let due = |limit| Vec::from_iter(grants.take_due(HostsOwn, limit).iter().map(|grant| grant.token.to_string()));
        drop(hold(&grants, "closed", HostsOwn, Duration::ZERO));
        let first = hold(&grants, "first", HostsOwn, Duration::ZERO);
        let later = hold(&grants, "later", HostsOwn, HOUR);
        let _others = [hold(&grants, "first", HostsOwn, HOUR), hold(&grants, "shared", Other, Duration::ZERO)];
        assert_eq!(due(1), ["first"]);
        grants.doubt(&first);
        grants.doubt(&later);
        assert_eq!(due(9), ["later"], "the first is under review");
        grants.schedule(&first, Duration::ZERO);
        grants.schedule(&later, HOUR);
        assert_eq!(due(9), ["first"]);
    }

    #[test]
    fn a_deleted_account_ends_its_own_tokens_and_nothing_of_them_is_kept() {
        let grants = grants();
        let [open, closed, stays] = ["a1", "a2", "b1"].map(|token| hold(&grants, token, HostsOwn, HOUR));
        [&open, &closed, &stays].iter().for_each(|grant| grants.confirm(grant, &grant.caller));
        drop(closed);
        grants.tidy(HOUR);
        grants.account_deleted("a", Duration::ZERO);
        assert!(open.is_revoked() && !stays.is_revoked());
        assert_eq!(["a1", "a2", "b1"].map(|token| grants.recall(&digest(token)).is_some()), [false, false, true]);

        drop(open);
        grants.tidy(HOUR);
        let table = grants.table.lock();
        assert_eq!(
            [table.held.len(), table.queues[0].len(), table.by_account.len(), table.deleted.len()],
            [1, 1, 1, 0]
        );
    }

    #[test]
    fn made_up_tokens_do_not_keep_a_hosts_refusal_from_being_noted() {
        let grants = grants();
        let grant = hold(&grants, "host", HostsOwn, HOUR);
        (0..2 * MAX_REFUSED_STRANGERS).for_each(|number| grants.refuse(&digest(&number.to_string())));
        grants.refuse(&grant.caller.key);
        grants.tidy(HOUR);
        assert!(grants.is_refused(&grant.caller.key));
        assert_eq!(grants.table.lock().refused.len(), MAX_REFUSED_STRANGERS + 1);
        grants.confirm(&grant, &grant.caller);
        assert!(!grants.is_refused(&grant.caller.key));
    }
}
