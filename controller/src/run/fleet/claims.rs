//! Answers the claims of machines that join through a group.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, stream::FuturesUnordered};
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use serde_json::json;
use serval_cli::printable;
use serval_enrollment::{Claim, Contents, Reason, Refusal, Sealer, Verdict};
use serval_fleet::{
    account::{Account, Credentials},
    endpoints::Endpoint,
    tokens,
};
use serval_k8s::{
    api::{Failure, Verb},
    calico::HostEndpoint,
    kinds,
    object::{annotation, text_map},
};
use serval_plan::{ReadError, names};
use tokio::time::sleep;
use tracing::{debug, info, warn};

use super::{
    Fleet,
    admission::{self, Holdings, Reservation, Ruling},
    expiry::SETTLING,
    known::Posted,
};

/// Claims that are being answered at once, and how many of those one group may have. kube-controller-manager's rate
/// limit sets the pace, not these.
const PARALLEL: usize = 32;
const PARALLEL_PER_GROUP: usize = 8;
/// An answer that makes no new host keeps its place for this long, which bounds the work that a thief can cause.
const REFUSAL_PAUSE: Duration = Duration::from_millis(500);
/// Before a write to a claim is tried again.
const FAILURE_PAUSE: Duration = Duration::from_secs(5);
/// A machine deletes its own claim. One that has gone away leaves it, and it is deleted at this age.
const CLAIM_LIFETIME: Duration = Duration::from_secs(120);
/// For the watches to show a new host.
const RESERVATION_LIFETIME: Duration = Duration::from_secs(300);
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// What is to be done with one claim.
enum Work {
    Grant { endpoint: Box<Endpoint>, fingerprint: String, sealer: Sealer, is_repeat: bool },
    Refuse(Refusal),
    Delete,
}

/// A claim that has had its work.
struct Done {
    name: String,
    host: Option<String>,
    was_granted: bool,
    /// Its entry in [`Desk::begun`], if the work could not be written and is to be done again.
    to_repeat: Option<(String, bool)>,
}

#[derive(Default)]
struct Desk {
    /// The names of the claims that are being worked on.
    busy: HashSet<String>,
    /// The hosts that those make.
    busy_hosts: HashSet<String>,
    /// The uids of the claims that have been taken up, until the watch no longer shows them. `true` is for a deletion.
    begun: HashSet<(String, bool)>,
    reserved: HashMap<String, Reservation>,
    reserved_at: HashMap<String, Instant>,
}

pub async fn run(fleet: &Fleet<'_>) -> Infallible {
    let mut desk = Desk::default();
    let mut running = FuturesUnordered::new();
    loop {
        let claims = fleet.known.claims().unwrap_or_default();
        desk.forget_settled(fleet);
        desk.begun.retain(|(uid, _)| claims.values().any(|posted| posted.uid == *uid));
        let mut oldest_first = Vec::from_iter(&claims);
        oldest_first.sort_by_key(|(_, posted)| posted.created);
        for (name, posted) in oldest_first {
            if let Some(work) = desk.take_up(fleet, name, posted) {
                running.push(work.run(fleet, name.clone(), posted.uid.clone()));
            }
        }
        tokio::select! {
            () = fleet.known.changed.notified() => {}
            () = sleep(LOOK_EVERY), if !claims.is_empty() => {}
            Some(done) = running.next() => desk.finish(done),
        }
    }
}

impl Desk {
    fn take_up(&mut self, fleet: &Fleet<'_>, name: &str, posted: &Posted) -> Option<Work> {
        let group = Claim::group(name);
        let of_group = self.busy.iter().filter(|other| Claim::group(other) == group).count();
        let age = Timestamp::now().duration_since(posted.created);
        let age = Duration::try_from(age).unwrap_or_default();
        let is_stale = age > CLAIM_LIFETIME;
        let has_room = self.busy.len() < PARALLEL && of_group < PARALLEL_PER_GROUP && !self.busy.contains(name);
        if !has_room || self.begun.contains(&(posted.uid.clone(), is_stale)) {
            return None;
        }
        let work = match is_stale {
            true => Work::Delete,
            // A claim waits while the cluster cannot be read.
            false => self.judge(fleet, group, posted.claim.as_ref()?, age).ok()??,
        };
        self.begun.insert((posted.uid.clone(), is_stale));
        self.busy.insert(name.to_owned());
        Some(work)
    }

    /// `None` if the claim has to wait.
    fn judge(
        &mut self,
        fleet: &Fleet<'_>,
        group: &str,
        claim: &Claim,
        age: Duration,
    ) -> Result<Option<Work>, ReadError> {
        let refuse = |refusal| Ok(Some(Work::Refuse(refusal)));
        let spec = match fleet.known.groups()?.remove(group) {
            Some(Some(found)) if found.metadata.deletion_timestamp.is_none() => found.spec.clone(),
            Some(None) => {
                return refuse(Reason::Failed.because(format!("the controller cannot read the group {group}")));
            }
            _ => return refuse(Reason::Deleted.because(format!("the group {group} was deleted"))),
        };
        let endpoint = match spec.bound(group, claim, Timestamp::now()) {
            Ok(endpoint) if self.busy_hosts.contains(&endpoint.node) => return Ok(None),
            Ok(endpoint) => endpoint,
            Err(refusal) => return refuse(refusal),
        };
        let Ok(sealer) = Sealer::to(claim) else {
            return refuse(Reason::OutOfBounds.because("the claim's public key is not valid"));
        };
        let fingerprint = admission::fingerprint(claim, &endpoint);
        let ruling = fleet.known.nodes(|nodes| {
            fleet.known.hosts(|identities, placements| {
                let attendance = &fleet.attendance.borrow();
                let holdings = Holdings { identities, placements, nodes, reserved: &self.reserved, attendance };
                holdings.judge(group, spec.max_hosts(), &endpoint, &fingerprint)
            })
        })??;
        match ruling {
            Ruling::Refused(refusal) => refuse(refusal),
            Ruling::After(host) => {
                // The claim may be the first sign that an outage has ended. The host then gets its time to return.
                fleet.attendance.borrow_mut().in_the_way.extend((age >= SETTLING).then_some(host));
                Ok(None)
            }
            Ruling::New | Ruling::Repeat => {
                let (host, addresses) = (endpoint.node.clone(), endpoint.addresses.clone());
                let reservation = Reservation { group: group.to_owned(), fingerprint: fingerprint.clone(), addresses };
                self.reserved.insert(host.clone(), reservation);
                self.reserved_at.insert(host.clone(), Instant::now());
                self.busy_hosts.insert(host);
                Ok(Some(Work::Grant {
                    endpoint: Box::new(endpoint),
                    fingerprint,
                    sealer,
                    is_repeat: ruling == Ruling::Repeat,
                }))
            }
        }
    }

    fn finish(&mut self, Done { name, host, was_granted, to_repeat }: Done) {
        self.busy.remove(&name);
        if let Some(entry) = to_repeat {
            self.begun.remove(&entry);
        }
        if let Some(host) = host {
            self.busy_hosts.remove(&host);
            if !was_granted {
                self.reserved.remove(&host);
            }
        }
    }

    fn forget_settled(&mut self, fleet: &Fleet<'_>) {
        if self.reserved_at.is_empty() {
            return;
        }
        let _ = fleet.known.hosts(|identities, placements| {
            let is_shown = |host: &String| identities.contains_key(host) && placements.contains_key(host);
            self.reserved_at.retain(|host, since| !is_shown(host) && since.elapsed() < RESERVATION_LIFETIME);
        });
        self.reserved.retain(|host, _| self.reserved_at.contains_key(host));
    }
}

impl Work {
    async fn run(self, fleet: &Fleet<'_>, name: String, uid: String) -> Done {
        let key = kinds::HOST_CLAIM.named(&name);
        let group = Claim::group(&name);
        let (host, verdict, is_new) = match self {
            Self::Delete => {
                let deleted = fleet.api.delete(&key, Some(uid.clone())).await;
                if let Err(failure) = &deleted {
                    warn!("cannot delete {key}: {failure}");
                    sleep(FAILURE_PAUSE).await;
                }
                return Done {
                    name,
                    host: None,
                    was_granted: false,
                    to_repeat: deleted.is_err().then_some((uid, true)),
                };
            }
            Self::Refuse(refusal) => (None, refusal.into(), false),
            Self::Grant { endpoint, fingerprint, sealer, is_repeat } => {
                let granted = grant(fleet, group, &endpoint, &fingerprint, sealer).await.unwrap_or_else(|error| {
                    warn!("cannot enroll {} in the group {group}: {error:#}", endpoint.node);
                    Reason::Failed.because(format!("the controller cannot enroll the host: {error:#}")).into()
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
        fleet.metrics.claimed(verdict.refusal.as_ref().map_or("granted", |refusal| refusal.reason.name()));
        // The uid keeps the answer from going to a later claim of the same name.
        let answer = json!({"metadata": {"uid": uid}, "status": verdict});
        let to_repeat = match fleet.api.write(Verb::MergeStatus, &key, &answer).await {
            // The machine has given up. It gets the same answer if it claims again.
            Ok(_) | Err(Failure { code: Some(404 | 409 | 422), .. }) => None,
            Err(failure) => {
                warn!("cannot answer {key}: {failure}");
                sleep(FAILURE_PAUSE).await;
                Some((uid, false))
            }
        };
        if !(was_granted && is_new) {
            sleep(REFUSAL_PAUSE).await;
        }
        Done { name, host, was_granted, to_repeat }
    }
}

/// Makes whichever of the host's objects are missing. If that fails, an identity that was made here is deleted again.
async fn grant(
    fleet: &Fleet<'_>,
    group: &str,
    endpoint: &Endpoint,
    fingerprint: &str,
    sealer: Sealer,
) -> Result<Verdict> {
    let (api, host) = (fleet.api, &endpoint.node);
    let kind = fleet.writable_endpoints()?;
    let metadata = ObjectMeta {
        labels: text_map([(names::GROUP_LABEL, group)]),
        annotations: text_map([(names::CLAIM_ANNOTATION, fingerprint)]),
        ..Default::default()
    };
    let (account, is_new) = match Account::create(api, host, metadata).await {
        Ok(account) => (account, true),
        Err(error) => {
            let is_ours =
                |found: &Account<'_>| annotation(&found.metadata, names::CLAIM_ANNOTATION) == Some(fingerprint);
            (Account::find(api, host).await?.filter(is_ours).ok_or(error)?, false)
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
            let stored = api.get::<HostEndpoint>(&key).await?.map(Endpoint::of);
            let stored = stored.ok_or(failure).context("cannot make its HostEndpoint")?;
            let is_ours = stored.node == *host && stored.labels.get(names::GROUP_LABEL).is_some_and(|it| it == group);
            ensure!(is_ours, "{key} has just been made for another host");
        }
        sealer.grant(&Contents { token, legacy: None }, endpoint.addresses.iter().map(ToString::to_string).collect())
    };
    let made = made.await;
    if made.is_err() && is_new && account.delete().await.is_err() {
        return made.context("its identity is left unfinished, and the same join can be run again");
    }
    made
}
