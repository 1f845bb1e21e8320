//! Answers the claims of machines that join through a group.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, stream::FuturesUnordered};
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use serde_json::json;
use serval_cli::printable;
use serval_enrollment::{Claim, ClaimAnswer, ClaimRefusal, EnvelopeContents, RefusalReason, Sealer};
use serval_fleet::{
    account::{Credentials, HostAccount},
    endpoints::EndpointConfig,
    events::HostChange,
    tokens,
};
use serval_k8s::{
    api::{ApiFailure, Verb},
    calico::HostEndpoint,
    kinds,
    object::{annotation, text_map},
};
use serval_plan::{ReadError, names};
use tokio::time::sleep;
use tracing::{debug, info, warn};

use super::{
    admission::{self, ClaimDecision, ExistingHosts, HostReservation},
    claim_states::{ClaimStates, FinishedWork},
    context::{ClaimSummary, FleetContext},
    expiry::SETTLING,
};

/// An answer that makes no new host keeps its place for this long, which bounds the work that a thief can cause.
const REFUSAL_PAUSE: Duration = Duration::from_millis(500);
/// Before a write to a claim is tried again.
const FAILURE_PAUSE: Duration = Duration::from_secs(5);
/// A machine deletes its own claim. One that has gone away leaves it, and it is deleted at this age.
const CLAIM_LIFETIME: Duration = Duration::from_secs(120);
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// What is to be done with one claim.
enum ClaimWork {
    Grant { endpoint: Box<EndpointConfig>, fingerprint: String, sealer: Sealer, is_repeat: bool },
    Refuse(ClaimRefusal),
    Delete,
}

pub async fn run(fleet: &FleetContext<'_>) -> Infallible {
    let mut states = ClaimStates::default();
    let mut running = FuturesUnordered::new();
    loop {
        let claims = fleet.claims().unwrap_or_default();
        let _ = fleet.hosts(|identities, endpoints| {
            states.release(|host| identities.contains_key(host) && endpoints.contains_key(host), Instant::now());
        });
        states.forget(|uid| claims.values().any(|stored| stored.uid == uid));
        let mut oldest_first = Vec::from_iter(&claims);
        oldest_first.sort_by_key(|(_, stored)| stored.created);
        for (name, stored) in oldest_first {
            if let Some(work) = take_up(fleet, &mut states, name, stored) {
                running.push(work.run(fleet, name.clone(), stored.uid.clone()));
            }
        }
        tokio::select! {
            () = fleet.leader.cache.claims_changed.notified() => {}
            () = sleep(LOOK_EVERY), if !claims.is_empty() => {}
            Some(finished) = running.next() => states.finish(finished),
        }
    }
}

fn take_up(fleet: &FleetContext<'_>, states: &mut ClaimStates, name: &str, stored: &ClaimSummary) -> Option<ClaimWork> {
    let group = Claim::group(name);
    let age = Duration::try_from(Timestamp::now().duration_since(stored.created)).unwrap_or_default();
    let is_stale = age > CLAIM_LIFETIME;
    let work = match is_stale {
        _ if !states.may_begin(name, &stored.uid, is_stale) => return None,
        true => ClaimWork::Delete,
        // A claim waits while the cluster cannot be read.
        false => judge(fleet, states, group, stored.claim.as_ref()?, age).ok()??,
    };
    let reservation = match &work {
        ClaimWork::Grant { endpoint, fingerprint, .. } => Some(HostReservation {
            host: endpoint.node.clone(),
            group: group.to_owned(),
            fingerprint: fingerprint.clone(),
            addresses: endpoint.addresses.clone(),
        }),
        _ => None,
    };
    states.begin(name, &stored.uid, is_stale, reservation, Instant::now());
    Some(work)
}

/// `None` if the claim has to wait.
fn judge(
    fleet: &FleetContext<'_>,
    states: &ClaimStates,
    group: &str,
    claim: &Claim,
    age: Duration,
) -> Result<Option<ClaimWork>, ReadError> {
    let refuse = |refusal| Ok(Some(ClaimWork::Refuse(refusal)));
    let spec = match fleet.groups()?.remove(group) {
        Some(Some(found)) if found.metadata.deletion_timestamp.is_none() => found.spec.clone(),
        Some(None) => {
            return refuse(RefusalReason::Failed.because(format!("the controller cannot read the group {group}")));
        }
        _ => return refuse(RefusalReason::Deleted.because(format!("the group {group} was deleted"))),
    };
    let endpoint = match spec.bound(group, claim, Timestamp::now()) {
        Ok(endpoint) if states.is_granting(&endpoint.node) => return Ok(None),
        Ok(endpoint) => endpoint,
        Err(refusal) => return refuse(refusal),
    };
    let Ok(sealer) = Sealer::to(claim) else {
        return refuse(RefusalReason::OutOfBounds.because("the claim's public key is not valid"));
    };
    let fingerprint = admission::fingerprint(claim, &endpoint);
    let decision = fleet.nodes(|nodes| {
        fleet.hosts(|identities, endpoints| {
            let last_survey = &fleet.last_survey.borrow();
            let existing = ExistingHosts { identities, endpoints, nodes, reserved: states.reservations(), last_survey };
            existing.judge(group, spec.max_hosts(), &endpoint, &fingerprint)
        })
    })??;
    match decision {
        ClaimDecision::Refused(refusal) => refuse(refusal),
        ClaimDecision::After(host) => {
            // The claim may be the first sign that an outage has ended. The host then gets its time to return.
            fleet.last_survey.borrow_mut().in_the_way.extend((age >= SETTLING).then_some(host));
            Ok(None)
        }
        ClaimDecision::New | ClaimDecision::Repeat => {
            let is_repeat = decision == ClaimDecision::Repeat;
            Ok(Some(ClaimWork::Grant { endpoint: Box::new(endpoint), fingerprint, sealer, is_repeat }))
        }
    }
}

impl ClaimWork {
    async fn run(self, fleet: &FleetContext<'_>, name: String, uid: String) -> FinishedWork {
        let key = kinds::HOST_CLAIM.named(&name);
        let group = Claim::group(&name);
        let (host, verdict, is_new) = match self {
            Self::Delete => {
                let deleted = fleet.leader.api.delete(&key, Some(uid.clone())).await;
                if let Err(failure) = &deleted {
                    warn!("cannot delete {key}: {failure}");
                    sleep(FAILURE_PAUSE).await;
                }
                return FinishedWork { uid, was_granted: false, was_written: deleted.is_ok() };
            }
            Self::Refuse(refusal) => (None, refusal.into(), false),
            Self::Grant { endpoint, fingerprint, sealer, is_repeat } => {
                let granted = grant(fleet, group, &endpoint, &fingerprint, sealer).await.unwrap_or_else(|error| {
                    warn!("cannot enroll {} in the group {group}: {error:#}", endpoint.node);
                    RefusalReason::Failed.because(format!("the controller cannot enroll the host: {error:#}")).into()
                });
                (Some(endpoint.node), granted, !is_repeat)
            }
        };
        let was_granted = verdict.refusal.is_none();
        match (&verdict.refusal, &host) {
            (Some(refusal), _) => debug!("refused a claim on the group {group}: {}", printable(&refusal.message)),
            (None, Some(host)) if is_new => info!("{host} has joined the group {group}"),
            _ => {}
        }
        fleet.leader.metrics.claimed(verdict.refusal.as_ref().map_or("granted", |refusal| refusal.reason.name()));
        // The uid keeps the answer from going to a later claim of the same name.
        let answer = json!({"metadata": {"uid": uid}, "status": verdict});
        let was_written = match fleet.leader.api.write(Verb::MergeStatus, &key, &answer).await {
            // The machine has given up. It gets the same answer if it claims again.
            Ok(_) | Err(ApiFailure { code: Some(404 | 409 | 422), .. }) => true,
            Err(failure) => {
                warn!("cannot answer {key}: {failure}");
                sleep(FAILURE_PAUSE).await;
                false
            }
        };
        if !(was_granted && is_new) {
            sleep(REFUSAL_PAUSE).await;
        }
        FinishedWork { uid, was_granted, was_written }
    }
}

/// Makes whichever of the host's objects are missing. If that fails, an identity that was made here is deleted again.
async fn grant(
    fleet: &FleetContext<'_>,
    group: &str,
    endpoint: &EndpointConfig,
    fingerprint: &str,
    sealer: Sealer,
) -> Result<ClaimAnswer> {
    let (api, host) = (fleet.leader.api, &endpoint.node);
    let kind = fleet.writable_endpoints()?;
    let metadata = ObjectMeta {
        labels: text_map([(names::GROUP_LABEL, group)]),
        annotations: text_map([(names::CLAIM_ANNOTATION, fingerprint)]),
        ..Default::default()
    };
    let (account, is_new) = match HostAccount::create(api, host, metadata).await {
        Ok(account) => (account, true),
        Err(error) => {
            let is_ours =
                |found: &HostAccount<'_>| annotation(&found.metadata, names::CLAIM_ANNOTATION) == Some(fingerprint);
            (HostAccount::find(api, host).await?.filter(is_ours).ok_or(error)?, false)
        }
    };
    let made = async {
        let stored = if is_new { Credentials::default() } else { account.credentials().await? };
        let secret = match stored.current().filter(|_| stored.rotating.is_none()) {
            Some(secret) if annotation(&secret.metadata, names::CLAIM_ANNOTATION) == Some(fingerprint) => {
                secret.clone()
            }
            None if stored.lasting.is_empty() && stored.rotating.is_none() => {
                account.add_credential(Some(fingerprint)).await?
            }
            // Otherwise a key that was kept from a join would fetch every later credential of that host.
            _ => bail!("the host has had a new credential since this claim was first made"),
        };
        let token = tokens::of_new(api, &secret).await?;
        // Last, because it is the one object that the account does not take with it.
        let key = kind.named(host);
        if let Err(failure) = api.write(Verb::Create, &key, &key.object(&endpoint.object())).await {
            let stored = api.get::<HostEndpoint>(&key).await?.map(EndpointConfig::of);
            let stored = stored.ok_or(failure).context("cannot make its HostEndpoint")?;
            ensure!(stored.is_of_member(host, group), "{key} has just been made for another host");
        }
        sealer.grant(
            &EnvelopeContents { token, legacy: None },
            endpoint.addresses.iter().map(ToString::to_string).collect(),
        )
    };
    let made = made.await;
    if made.is_ok() && is_new {
        fleet.events.add(HostChange::Enrolled, host, format!("by its claim on the group {group}"));
    }
    if made.is_err() && is_new && account.delete().await.is_err() {
        return made.context("its identity is left unfinished, and the same join can be run again");
    }
    made
}
