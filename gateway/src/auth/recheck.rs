//! Reviews the credentials behind open tunnels and watches again, at a pace that no fleet can raise.

use std::{
    convert::Infallible,
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::sleep;

use super::{Auth, Denial, grants::Grant, identity::Right};
use crate::backend::Backend;

/// One credential, which is two requests, each time.
const PACE: Duration = Duration::from_secs(1);
/// For any credential but a host's own, whose account is watched.
const OTHER_CREDENTIAL: Duration = Duration::from_secs(10);

impl Auth {
    /// Revokes what leaves the token file. It asks nothing of the API server, and so never waits for it.
    pub(super) async fn follow_token_file(&self) -> Infallible {
        let Some(file) = &self.static_tokens else { return pending().await };
        let mut last = file.get();
        loop {
            sleep(PACE).await;
            // Listing the grants also drops those that nothing holds any more.
            let tokens = file.get();
            let held = self.grants.held();
            if !Arc::ptr_eq(&tokens, &last) {
                held.iter().for_each(|(grant, _)| self.revoke_if_unlisted(grant));
            }
            last = tokens;
        }
    }

    pub(super) fn revoke_if_unlisted(&self, grant: &Grant) {
        if self.is_unlisted(&grant.caller) {
            self.grants.revoke(grant);
        }
    }

    pub(super) async fn review_again(&self, api: &Backend) -> Infallible {
        let mut own_first = false;
        loop {
            sleep(PACE).await;
            // The two kinds take turns, so that many of one never keep the other waiting.
            own_first = !own_first;
            let due = self.grants.held().into_iter().filter(|(grant, reviewed)| self.is_due(grant, *reviewed));
            let next = due.min_by_key(|(grant, reviewed)| (grant.is_hosts_own() != own_first, *reviewed));
            let Some((grant, _)) = next else { continue };
            let review = async {
                self.authorize(&self.identify(&grant.token, Some(api)).await?, Right::TUNNEL, Some(api)).await
            };
            match review.await {
                Ok(()) => self.grants.confirm(&grant),
                // An outage of the API server closes no tunnel.
                Err(Denial::Unavailable(_)) => grant.doubt(),
                Err(Denial::Unauthenticated(_) | Denial::Forbidden(..)) => self.grants.revoke(&grant),
            }
            self.grants.reviewed(&grant);
        }
    }

    fn is_due(&self, grant: &Grant, reviewed: Instant) -> bool {
        let interval = if grant.is_hosts_own() { self.host_review_interval } else { OTHER_CREDENTIAL };
        grant.is_in_doubt() || reviewed.elapsed() >= interval
    }
}
