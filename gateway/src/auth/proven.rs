//! Lets a host that shows a proof into the tunnel, with no review of its own.
//!
//! A proof stands only for the token's review. The account and the right are checked anew, in ways that cost the API
//! server nothing for each host.

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use tokio::time::timeout;

use super::{
    Auth, Denial,
    clock::MAX_SKEW,
    identity::{Caller, Right},
    jwt::UnverifiedJwt,
    roster::AccountWatch,
    token::digest,
};
use crate::backend::Backend;

/// For the review of the hosts' groups. If it hangs, the host's own review can still time out before the host gives up.
const GROUPS_WAIT: Duration = Duration::from_secs(3);
/// For a new replica's first list of accounts. Then the host gets a 503, since reviews would slow that list further.
const LIST_WAIT: Duration = Duration::from_secs(5);

/// Why a proof does not count. Each is a label of a metric.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ProofFault {
    /// It was not signed for this token with this replica's secret.
    Invalid,
    Expired,
    /// The credential, its account or the hosts' right may have ended since.
    Withdrawn,
    /// The replica cannot tell now whether one of those has.
    Unchecked,
}

impl Auth {
    /// `None` means that the caller needs an ordinary review.
    pub async fn accept_proof(
        &self,
        token: &str,
        proof: Option<&[u8]>,
        api: Option<&Backend>,
    ) -> Result<Option<Caller>, Denial> {
        let Some((proof, api)) = proof.zip(api) else { return Ok(None) };
        let outcome = self.check_proof(token, proof, api).await?;
        let result = match outcome {
            Ok(_) => "accepted",
            Err(ProofFault::Invalid) => "invalid",
            Err(ProofFault::Expired) => "expired",
            Err(ProofFault::Withdrawn) => "withdrawn",
            Err(ProofFault::Unchecked) => "unchecked",
        };
        self.metrics.proofs.get_or_create(&[("result", result)]).inc();
        Ok(outcome.ok())
    }

    async fn check_proof(
        &self,
        token: &str,
        proof: &[u8],
        api: &Backend,
    ) -> Result<Result<Caller, ProofFault>, Denial> {
        let Some(caller) = self.proofs.verify(digest(token), proof) else { return Ok(Err(ProofFault::Invalid)) };
        if self.roster.watch_is(AccountWatch::Down) {
            return Ok(Err(ProofFault::Unchecked));
        }
        match timeout(GROUPS_WAIT, self.has_right(&self.every_host, Right::TUNNEL, api)).await {
            Ok(Ok(true)) => {}
            Ok(Ok(false)) => return Ok(Err(ProofFault::Withdrawn)),
            _ => return Ok(Err(ProofFault::Unchecked)),
        }
        if timeout(LIST_WAIT, self.roster.started()).await.is_err() {
            return Err(Denial::Unavailable(Arc::new(anyhow!("it has yet to list the hosts' accounts"))));
        }
        if !self.roster.watch_is(AccountWatch::Up) {
            return Ok(Err(ProofFault::Unchecked));
        }
        // After the waits, so that nothing here is out of date, and the clock has heard from the API server.
        Ok(self.still_holds(token, &caller, self.timetable.proof_lifetime()).map(|()| caller))
    }

    /// Whether a proven review is within `lifetime`, and this replica knows of nothing against it.
    pub(super) fn still_holds(&self, token: &str, caller: &Caller, lifetime: Duration) -> Result<(), ProofFault> {
        let (now, claims) = (self.reviewer.clock.now(), UnverifiedJwt::of(token));
        if now.since(caller.reviewed) >= lifetime || caller.reviewed.since(now) > MAX_SKEW || claims.is_expired() {
            return Err(ProofFault::Expired);
        }
        let is_withdrawn = self.roster.has(&caller.identity.uid, claims.secret()) == Some(false)
            || self.grants.is_refused(&caller.key)
            || self.listed(&caller.key).is_some();
        if is_withdrawn { Err(ProofFault::Withdrawn) } else { Ok(()) }
    }

    /// Whether a host's own credential gets proofs. One that this replica's own files vouch for must end with them.
    pub(super) fn is_provable(&self, token: &str, caller: &Caller) -> bool {
        let has_hosts_groups = self.every_host.groups.iter().all(|group| caller.identity.groups.contains(group));
        let is_tigeras = self.issuer.as_ref().is_some_and(|issuer| issuer.get().is_named_by(&UnverifiedJwt::of(token)));
        has_hosts_groups && !is_tigeras && !caller.is_static
    }
}
