//! Who is calling, and whether they may.

mod accounts;
mod cache;
mod clock;
mod grant;
mod grants;
mod identity;
mod jwt;
mod outage;
mod proof;
mod proven;
mod recheck;
mod remembered;
mod review;
mod roster;
mod static_tokens;
mod timetable;
mod token;

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use cache::ReviewCache;
use clock::ClusterTime;
use grant::CredentialKind;
pub use grant::{GrantHold, MAX_OPEN_PER_HOST};
use grants::Grants;
pub use identity::{Caller, Identity, Right};
use identity::{groups_in, service_account};
use jwt::{Issuer, UnverifiedJwt};
pub use outage::AdmissionBasis;
use proof::ProofKey;
use remembered::RememberedCredentials;
use review::Reviewer;
use roster::AccountRoster;
use serval_enrollment::SHARED_ACCOUNT;
use serval_files::Live;
use static_tokens::StaticTokens;
use timetable::ReviewTimetable;
use token::{TokenDigest, digest};
pub use token::{bearer, shown_proof};
use tokio::sync::watch;

use crate::{backend::Backend, memory::Budget, metrics::Metrics, settings};

/// Credentials that are remembered for an outage of the API server. Further ones get a 503 in an outage.
const MAX_REMEMBERED: usize = 100_000;

#[derive(Debug)]
pub enum Denial {
    Unauthenticated(&'static str),
    Forbidden(Arc<Identity>, Right),
    /// The API server could not say.
    Unavailable(Arc<anyhow::Error>),
}

pub struct Auth {
    static_tokens: Option<Live<StaticTokens>>,
    issuer: Option<Live<Issuer>>,
    reviewer: Reviewer,
    /// Each with the time of its review.
    identities: ReviewCache<TokenDigest, (Arc<Identity>, ClusterTime)>,
    rights: ReviewCache<(Arc<Identity>, Right), ()>,
    review_cache_ttl: Duration,
    timetable: ReviewTimetable,
    outage_grace: Duration,
    hosts_namespace: String,
    grants: Grants,
    roster: AccountRoster,
    proofs: Arc<ProofKey>,
    /// Only the groups that all hosts have. One review of its right stands for each host that shows a proof.
    every_host: Arc<Identity>,
    metrics: Arc<Metrics>,
}

impl Auth {
    pub fn new(
        settings: settings::IdentitySettings,
        shared_secret: Option<PathBuf>,
        has_cluster: bool,
        budget: Budget,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        let static_tokens = (settings.token_file)
            .map(|path| Live::new("the token file", move |files| files.parse(&path, StaticTokens::parse)))
            .transpose()
            .context("SERVAL_TOKEN_FILE")?;
        let empty = static_tokens.as_ref().is_some_and(|tokens| tokens.get().0.is_empty());
        ensure!(has_cluster || !empty, "SERVAL_TOKEN_FILE holds no token, and there is no cluster to ask instead");

        let settings::IdentitySettings {
            tigera_issuer_cn: cn, tigera_jwt_issuer: iss, tigera_jwt_audience: aud, ..
        } = settings;
        let issuer = settings.tigera_issuer_ca_bundle_path.map(|path| {
            ensure!(has_cluster, "a Tigera JWT's service account must exist, and there is no cluster to ask");
            Live::new("the Tigera issuer", move |files| files.parse(&path, |text| Issuer::new(text, &cn, &iss, &aud)))
        });
        Ok(Self {
            static_tokens,
            issuer: issuer.transpose().context("SERVAL_TIGERA_ISSUER_CA_BUNDLE_PATH")?,
            proofs: Arc::new(ProofKey::new(shared_secret, &settings.token_audiences)?),
            every_host: Arc::new(Identity::new("", "", groups_in(&settings.hosts_namespace))),
            reviewer: Reviewer::new(settings.token_audiences, metrics.clone()),
            identities: ReviewCache::new(settings.review_cache_ttl),
            rights: ReviewCache::new(settings.review_cache_ttl),
            review_cache_ttl: settings.review_cache_ttl,
            timetable: ReviewTimetable { interval: settings.host_review_interval },
            outage_grace: settings.outage_grace,
            hosts_namespace: settings.hosts_namespace,
            grants: Grants::new(RememberedCredentials::new(
                settings.outage_grace,
                budget.credentials().min(MAX_REMEMBERED),
            )),
            roster: AccountRoster::default(),
            metrics,
        })
    }

    /// Finds out when a credential that is in use stops being good.
    pub async fn watch_credentials(self: Arc<Self>, api: Option<Backend>) -> Infallible {
        let with_cluster = async {
            let Some(api) = &api else { return std::future::pending().await };
            tokio::select! {
                never = self.review_again(CredentialKind::HostsOwn, api) => never,
                never = self.review_again(CredentialKind::Other, api) => never,
                never = self.renew_remembered() => never,
                never = self.watch_accounts(api) => never,
            }
        };
        tokio::select! {
            never = self.follow_token_file() => never,
            never = self.tidy() => never,
            never = with_cluster => never,
        }
    }

    /// It changes with each revocation, so a worker looks through its streams only then.
    pub fn revocations(&self) -> watch::Receiver<()> {
        self.grants.revocations.subscribe()
    }

    /// `api` is `None` where there is no cluster.
    pub async fn identify(&self, token: &str, api: Option<&Backend>) -> Result<Caller, Denial> {
        let key = digest(token);
        if let Some(identity) = self.listed(&key) {
            return Ok(Caller { identity, key, is_static: true, reviewed: self.reviewer.clock.now() });
        }
        let verdict = self.review_token(token, key, api).await;
        if let Err(Denial::Unauthenticated(_)) = verdict {
            self.grants.refuse(&key);
        }
        verdict.map(|(identity, reviewed)| Caller { identity, key, is_static: false, reviewed })
    }

    /// Whose a token is, according to the token file.
    fn listed(&self, key: &TokenDigest) -> Option<Arc<Identity>> {
        self.static_tokens.as_ref()?.get().0.get(key).cloned()
    }

    /// Whether the token file named this caller, and no longer does.
    fn is_unlisted(&self, caller: &Caller) -> bool {
        caller.is_static && self.listed(&caller.key).as_ref() != Some(&caller.identity)
    }

    async fn review_token(
        &self,
        token: &str,
        key: TokenDigest,
        api: Option<&Backend>,
    ) -> Result<(Arc<Identity>, ClusterTime), Denial> {
        const INVALID: Denial = Denial::Unauthenticated("the bearer token is not valid");
        let (Some(api), claims) = (api, UnverifiedJwt::of(token)) else { return Err(INVALID) };
        // A cached verdict must not outlive the token.
        if claims.is_expired() {
            return Err(Denial::Unauthenticated("the bearer token has expired"));
        }
        let review = async {
            // A token that names our issuer is judged here alone.
            let identity = match self.issuer.as_ref().map(Live::get).filter(|issuer| issuer.is_named_by(&claims)) {
                Some(issuer) => match issuer.verify(token) {
                    Some(subject) => self.reviewer.service_account(api, &subject).await?,
                    None => None,
                },
                None => self.reviewer.token(api, token).await?,
            };
            Ok(identity.map(|identity| (Arc::new(identity), self.reviewer.clock.now())))
        };
        let identity = self.identities.get(key, Box::pin(review)).await.map_err(Denial::Unavailable)?;
        identity.filter(|(identity, _)| !self.grants.is_deleted(identity)).ok_or(INVALID)
    }

    /// Returns once the first list of the hosts' accounts has come or has failed. Until then a proof cannot be checked.
    pub async fn has_started(&self) {
        self.roster.started().await;
    }

    /// For a caller with the tunnel's right, who is about to open something that may last.
    pub fn lease(&self, token: &str, caller: Caller) -> GrantHold {
        let is_hosts_own = service_account(&caller.identity.name)
            .is_some_and(|(namespace, name)| namespace == self.hosts_namespace && name != SHARED_ACCOUNT);
        let kind = if is_hosts_own { CredentialKind::HostsOwn } else { CredentialKind::Other };
        let wait = self.until_review(kind, &caller);
        let grant = self.grants.hold(token, caller, kind, wait);
        // The token file may have changed while the right was being reviewed.
        self.revoke_if_unlisted(&grant);
        GrantHold::new(grant)
    }

    /// As [`Self::lease`]. A tunnel that is opened from memory does not extend that memory.
    pub fn lease_tunnel(&self, token: &str, caller: Caller, basis: AdmissionBasis) -> GrantHold {
        let mut lease = self.lease(token, caller.clone());
        match basis {
            AdmissionBasis::Review | AdmissionBasis::Proof => self.grants.confirm(&lease.grant, &caller),
            AdmissionBasis::Memory => self.grants.doubt(&lease.grant),
        }
        if lease.grant.kind == CredentialKind::HostsOwn && self.is_provable(token, &caller) {
            // Only a review earns a proof. One from memory could be older than the host's own, or extend the grace.
            let proven = if basis == AdmissionBasis::Review { ClusterTime::default() } else { caller.reviewed };
            lease.proofs = Some((self.proofs.clone(), proven));
        }
        lease
    }

    /// With no cluster, being in the token file is the right. Only `system:masters` may ask about other hosts.
    pub async fn authorize(&self, caller: &Caller, right: Right, api: Option<&Backend>) -> Result<(), Denial> {
        let identity = &caller.identity;
        let Some(api) = api else {
            let allowed = ![Right::HOSTS, Right::POLICY, Right::FLOWS].contains(&right) || identity.is_master();
            return if allowed { Ok(()) } else { Err(Denial::Forbidden(identity.clone(), right)) };
        };
        if self.has_right(identity, right, api).await? {
            return Ok(());
        }
        if right == Right::TUNNEL {
            self.grants.refuse(&caller.key);
        }
        Err(Denial::Forbidden(identity.clone(), right))
    }

    async fn has_right(&self, identity: &Arc<Identity>, right: Right, api: &Backend) -> Result<bool, Denial> {
        let verdict = self.rights.get((identity.clone(), right), Box::pin(self.reviewer.access(api, identity, right)));
        verdict.await.map(|verdict| verdict.is_some()).map_err(Denial::Unavailable)
    }
}
