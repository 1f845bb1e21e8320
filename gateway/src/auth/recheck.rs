//! Reviews the credentials behind open tunnels and watches again, at a pace that no fleet can raise.

use std::{convert::Infallible, sync::Arc, time::Duration};

use serval_files::Live;
use tokio::time::sleep;

use super::{Auth, Denial, grants::Grant, identity::Right, token::digest};
use crate::backend::Backend;

/// One credential, which is two requests, each time.
const PACE: Duration = Duration::from_secs(1);
/// For any credential but a host's own, whose account is watched.
const OTHER_CREDENTIAL: Duration = Duration::from_secs(10);

impl Auth {
    pub(super) async fn recheck(&self, api: Option<&Backend>) -> Infallible {
        let mut last_tokens = self.static_tokens.as_ref().map(Live::get);
        let mut own_first = false;
        loop {
            sleep(PACE).await;
            // The two kinds take turns, so that many of one never keep the other waiting.
            own_first = !own_first;
            let (held, tokens) = (self.grants.held(), self.static_tokens.as_ref().map(Live::get));
            if let Some((tokens, _)) =
                tokens.as_ref().zip(last_tokens.as_ref()).filter(|(new, old)| !Arc::ptr_eq(new, old))
            {
                let is_gone = |grant: &Grant| tokens.0.get(&digest(&grant.token)) != Some(&grant.identity);
                held.iter()
                    .filter(|(grant, _)| grant.is_static && is_gone(grant))
                    .for_each(|(grant, _)| self.grants.revoke(grant));
            }
            last_tokens = tokens;

            let due = held.into_iter().map(|(grant, reviewed)| (grant.is_hosts_own(), reviewed, grant));
            let due = due.filter(|(own, reviewed, _)| {
                reviewed.elapsed() >= if *own { self.host_review_interval } else { OTHER_CREDENTIAL }
            });
            let Some((.., grant)) =
                due.min_by_key(|(own, reviewed, _)| (*own != own_first, *reviewed)).filter(|_| api.is_some())
            else {
                continue;
            };
            let review = async { self.authorize(&self.identify(&grant.token, api).await?, Right::TUNNEL, api).await };
            // An outage of the API server closes no tunnel.
            if let Err(Denial::Unauthenticated(_) | Denial::Forbidden(..)) = review.await {
                self.grants.revoke(&grant);
            }
            self.grants.reviewed(&grant);
        }
    }
}
