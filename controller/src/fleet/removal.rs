//! Removes the hosts of ephemeral groups that are gone.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result};
use serval_fleet::{endpoints, events::HostChange, parallel};
use serval_k8s::kinds;
use serval_plan::names;
use tracing::info;

use super::{context::FleetContext, expiry::Member};

/// For the tunnel of a host that came back just now to close. The next survey waits for this.
const PATIENCE: Duration = Duration::from_secs(5);

/// Each of `leaving` is a host with its group. One may have come back since the survey, and would be left open if it
/// saw its endpoint go. So the identity goes first, and the endpoint only once no replica lists the host. An endpoint
/// that stays counts as a member of its own, and is removed when the group's time has passed again.
pub async fn remove(fleet: &FleetContext<'_>, leaving: &[&(String, Member)]) -> Result<()> {
    if leaving.is_empty() {
        return Ok(());
    }
    let kind = fleet.writable_endpoints()?;
    let revocations = parallel::each(leaving, async |(group, Member { host, uid })| {
        if uid.is_some() {
            fleet.leader.api.delete(&kinds::SERVICE_ACCOUNT.within(names::HOSTS_NAMESPACE, host), uid.clone()).await?;
            fleet.events.add(
                HostChange::Revoked,
                host,
                format!("by the controller; gone from the ephemeral group {group}"),
            );
        }
        anyhow::Ok(host.clone())
    });
    let revocations = revocations.await;
    let revoked = BTreeSet::from_iter(revocations.iter().flatten().cloned());
    let gone =
        fleet.leader.replicas.departed(&revoked, PATIENCE).await.context("cannot tell whether it has come back")?;

    let deletions = leaving.iter().filter(|(_, member)| gone.contains(&member.host));
    let deletions = parallel::each(deletions, async |(group, Member { host, .. })| {
        endpoints::delete(fleet.leader.api, kind, host, |found| found.is_of_member(host, group)).await?;
        fleet.leader.metrics.removals.inc();
        info!("removed {host} from the group {group}, since it is gone");
        anyhow::Ok(())
    });
    revocations.into_iter().map(|revocation| revocation.map(drop)).chain(deletions.await).collect()
}
