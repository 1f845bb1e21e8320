//! Deletes the endpoints of revoked hosts, but only of those that can no longer be told of it.
//!
//! A Felix that sees its endpoint go drops the host's firewall, unless its agent holds the endpoint for it.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde::Serialize;
use serde_json::json;
use serval_fleet::{endpoints, parallel, replicas::ReplicaClient};
use serval_k8s::{api::Api, calico::HostEndpoint, kinds::Kind, object::annotation};
use serval_plan::{mode::GatewayFeature, names};

use crate::cluster::{self, Location};

/// On a HostEndpoint. Once its account is gone, nothing else tells a revoked host from one that is off and has the
/// shared identity.
const REVOKED_ANNOTATION: &str = "serval/revoked";

#[derive(Debug, clap::Args)]
pub struct EndpointRemoval {
    /// How long --delete-endpoint waits for the hosts' tunnels to close.
    #[arg(long, env = "SERVAL_REVOKE_TIMEOUT", value_name = "DURATION", default_value = "30s")]
    #[arg(value_parser = serval_cli::duration)]
    timeout: Duration,

    /// Delete the HostEndpoint even if the host may still get policy. Such a host can lose its firewall.
    #[arg(long, env = "SERVAL_REVOKE_FORCE", requires = "delete_endpoint")]
    force: bool,

    #[command(flatten)]
    location: Location,
}

/// What became of one host, or would.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Revocation {
    pub host: String,
    pub revoked: bool,
    pub endpoint_deleted: bool,
    /// Policy on other endpoints still admits the host by these.
    pub endpoints_left: Vec<String>,
    #[serde(skip)]
    pub failure: Option<Error>,
}

pub async fn mark_revoked(api: &Api, outcomes: &[Revocation]) -> Result<()> {
    let unmarked = Vec::from_iter(outcomes.iter().filter(|it| it.revoked && it.endpoints_left.contains(&it.host)));
    if unmarked.is_empty() {
        return Ok(());
    }
    let kind = endpoints::writable(api).await?;
    let patch = json!({"metadata": {"annotations": {REVOKED_ANNOTATION: "true"}}});
    let marks = parallel::each(unmarked, async |outcome| api.merge(&kind.named(&outcome.host), &patch).await.map(drop));
    marks.await.into_iter().try_for_each(|mark| Ok(mark?))
}

impl EndpointRemoval {
    /// Notes in each outcome what became of the endpoint that has the host's name.
    pub async fn run(&self, api: &Api, outcomes: &mut [Revocation], dry_run: bool) -> Result<()> {
        let kind = endpoints::writable(api).await?;
        // A host whose revocation failed still gets policy.
        let candidates = outcomes.iter_mut().filter(|outcome| outcome.revoked || outcome.failure.is_none());
        let checks = parallel::each(candidates, async |outcome| match self.is_due(api, kind, outcome).await {
            Ok(is_due) => is_due.then_some(outcome),
            Err(error) => {
                outcome.failure = Some(error);
                None
            }
        });
        let due = Vec::from_iter(checks.await.into_iter().flatten());
        let hosts = BTreeSet::from_iter(due.iter().map(|outcome| outcome.host.clone()));
        let cut_off = if self.force || hosts.is_empty() { Ok(hosts) } else { self.cut_off(api, hosts, dry_run).await };

        let delete = async |host: &String| match &cut_off {
            Err(doubt) => Err(kept(host, &serval_cli::printable(&format!("{doubt:#}")))),
            Ok(hosts) if !hosts.contains(host) => Err(kept(host, "it is still connected to the gateway")),
            Ok(_) if dry_run => Ok(true),
            Ok(_) => endpoints::delete(api, kind, host, |found| found.node == *host).await,
        };
        let deletions = parallel::each(due, async |outcome| match delete(&outcome.host).await {
            Ok(is_deleted) => {
                outcome.endpoint_deleted = is_deleted;
                outcome.endpoints_left.retain(|name| *name != outcome.host);
            }
            Err(error) => outcome.failure = Some(error),
        });
        deletions.await;
        Ok(())
    }

    /// Whether the host has an endpoint of its name. It fails if the host may come back with another identity.
    async fn is_due(&self, api: &Api, kind: Kind, Revocation { host, revoked, .. }: &Revocation) -> Result<bool> {
        let stored = api.get::<HostEndpoint>(&kind.named(host)).await?;
        let Some(stored) = stored.filter(|stored| stored.spec.node == *host) else { return Ok(false) };
        let had_own_identity = *revoked
            || annotation(&stored.metadata, REVOKED_ANNOTATION).is_some()
            || stored.labels().contains_key(names::GROUP_LABEL);
        ensure!(
            had_own_identity || self.force,
            kept(host, "it has no identity of its own, and may use the shared one")
        );
        Ok(true)
    }

    /// Those of `hosts` that get no more policy. A dry run has closed no tunnel, so it does not wait for that.
    async fn cut_off(&self, api: &Api, hosts: BTreeSet<String>, dry_run: bool) -> Result<BTreeSet<String>> {
        cluster::mode(api).await?.require(GatewayFeature::Disconnection)?;
        if dry_run {
            return Ok(hosts);
        }
        let departed = async {
            let replicas = ReplicaClient::viewer(api, &self.location.namespace(api).await?);
            anyhow::Ok(replicas.departed(&hosts, self.timeout).await?)
        };
        departed.await.context("cannot tell whether it is still connected")
    }
}

fn kept(host: &str, doubt: &str) -> anyhow::Error {
    anyhow!(
        "the HostEndpoint {host} stays, so that the host keeps its rules: {doubt}; \
         --force deletes it, which is safe once the host has run `serval-agent leave` or is gone for good"
    )
}
