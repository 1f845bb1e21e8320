//! Reviews the credentials behind open tunnels and watches again, at a bounded pace.

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::{
    Auth, Denial,
    grant::{CredentialKind, Grant},
    identity::{Caller, Right},
};
use crate::backend::Backend;

const ROUND: Duration = Duration::from_secs(1);
/// Credentials that are under review at once. Most places for reviews stay free for new callers.
const AT_ONCE: usize = 16;
/// Between two reviews of any credential but a host's own, whose account is watched.
const OTHER_CREDENTIAL: Duration = Duration::from_secs(10);
/// Between two passes that drop what is of no more use.
const TIDYING: Duration = Duration::from_secs(60);

impl Auth {
    /// Revokes what leaves the token file. It asks nothing of the API server, and so never waits for it.
    pub(super) async fn follow_token_file(&self) -> Infallible {
        let Some(file) = &self.static_tokens else { return pending().await };
        let mut last = file.get();
        loop {
            sleep(ROUND).await;
            let tokens = file.get();
            if !Arc::ptr_eq(&tokens, &last) {
                self.grants.held().iter().for_each(|grant| self.revoke_if_unlisted(grant));
            }
            last = tokens;
        }
    }

    pub(super) fn revoke_if_unlisted(&self, grant: &Grant) {
        if self.is_unlisted(&grant.caller) {
            self.grants.revoke(grant);
        }
    }

    pub(super) async fn tidy(&self) -> Infallible {
        loop {
            sleep(TIDYING).await;
            self.grants.tidy(self.outage_grace.max(self.timetable.interval));
        }
    }

    /// Each kind has a loop of its own, so that many of one never keep the other waiting.
    pub(super) async fn review_again(&self, kind: CredentialKind, api: &Backend) -> Infallible {
        let mut rounds = interval(ROUND);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut is_answering = true;
        loop {
            rounds.tick().await;
            let is_full_pace = kind == CredentialKind::HostsOwn && is_answering;
            let pace = if is_full_pace { self.timetable.pace(self.grants.scheduled(kind)) } else { 1 };
            let due = self.grants.take_due(kind, pace);
            if !due.is_empty() {
                let reviews = Vec::from_iter(due.iter().map(|grant| self.review_grant(grant, api)));
                let answered: Vec<bool> = stream::iter(reviews).buffer_unordered(AT_ONCE).collect().await;
                is_answering = answered.contains(&true);
            }
        }
    }

    /// Returns whether the API server answered.
    async fn review_grant(&self, grant: &Grant, api: &Backend) -> bool {
        let Caller { identity, key, .. } = &grant.caller;
        if grant.kind == CredentialKind::HostsOwn {
            // Only a new verdict gives a new proof.
            self.identities.forget(key).await;
            self.rights.forget(&(identity.clone(), Right::TUNNEL)).await;
        }
        let review = async {
            let caller = self.identify(&grant.token, Some(api)).await?;
            self.authorize(&caller, Right::TUNNEL, Some(api)).await.map(|()| caller)
        };
        match review.await {
            Ok(caller) if caller.identity.name == identity.name && caller.identity.uid == identity.uid => {
                self.grants.confirm(grant, &caller);
                self.grants.schedule(grant, self.until_review(grant.kind, &caller));
            }
            // An outage of the API server closes no tunnel.
            Err(Denial::Unavailable(_)) => {
                grant.doubt();
                self.grants.schedule(grant, Duration::ZERO);
                return false;
            }
            _ => self.grants.revoke(grant),
        }
        true
    }

    /// How long from now a caller's next review is due.
    pub(super) fn until_review(&self, kind: CredentialKind, caller: &Caller) -> Duration {
        match kind {
            CredentialKind::HostsOwn => {
                let age = self.reviewer.clock.now().since(caller.reviewed);
                self.timetable.next_review(&caller.key, caller.reviewed).saturating_sub(age)
            }
            CredentialKind::Other => OTHER_CREDENTIAL,
        }
    }
}
