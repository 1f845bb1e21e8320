//! `servalctl revoke`.

mod removal;

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde_json::json;
use serval_cli::printable;
use serval_fleet::{
    account::{self, HostAccount, ObjectRole},
    endpoints,
    events::HostChange,
    parallel,
};
use serval_k8s::{api::Api, kinds};

use self::removal::{EndpointRemoval, Revocation};
use super::{
    events,
    list::{GivenHost, ListReader},
    selector::LabelSelector,
    stored_hosts::{self, StoredHosts},
};
use crate::output::{OutputFormat, first_failure, list};

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub struct Revoke {
    /// The hosts' names.
    #[arg(group = "which", value_name = "HOST", value_parser = account::host_name)]
    hosts: Vec<String>,

    /// A list of hosts as `enroll` takes it, or - for standard input.
    #[arg(long, short, group = "which", env = "SERVAL_REVOKE_FILE")]
    file: Option<PathBuf>,

    /// The hosts whose HostEndpoint has these labels, as in `kubectl -l`.
    #[arg(long, short = 'l', group = "which", env = "SERVAL_REVOKE_SELECTOR", value_parser = LabelSelector::parse)]
    selector: Option<LabelSelector>,

    /// Also delete the HostEndpoint of the same name, so that policy on other endpoints stops matching the host. It is
    /// deleted once the host has lost its tunnel, so that the host keeps its firewall.
    #[arg(long, env = "SERVAL_DELETE_ENDPOINT")]
    delete_endpoint: bool,

    #[command(flatten)]
    removal: EndpointRemoval,

    /// Succeed even if a host is not enrolled, or the selector selects none.
    #[arg(long, env = "SERVAL_IGNORE_NOT_FOUND")]
    ignore_not_found: bool,

    /// Say what would be deleted, and delete nothing.
    #[arg(long, env = "SERVAL_REVOKE_DRY_RUN")]
    dry_run: bool,

    #[command(flatten)]
    format: OutputFormat,
}

impl Revoke {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let (hosts, stored) = self.choose(api).await?;
        // Whatever else fails, every host that can be cut off is.
        let revocations = parallel::each(hosts, async |host| {
            let left = stored.get(&host).into_iter().flat_map(|entry| &entry.endpoints).map(|it| it.name.clone());
            let mut outcome = Revocation { endpoints_left: left.collect(), host, ..Revocation::default() };
            outcome.failure = self.revoke(api, &mut outcome).await.err();
            outcome
        });
        let mut outcomes = revocations.await;
        let revoked = outcomes.iter().filter(|it| it.revoked && !self.dry_run).map(|it| it.host.as_str());
        events::record(api, HostChange::Revoked, &Vec::from_iter(revoked), "").await;
        if !self.dry_run
            && let Err(error) = removal::mark_revoked(api, &outcomes).await
        {
            eprintln!("Warning: cannot note the revocation on the HostEndpoints: {error:#}.");
        }
        let mut failures = Vec::new();
        if self.delete_endpoint {
            failures.extend(self.removal.run(api, &mut outcomes, self.dry_run).await.err());
        }
        for outcome in &mut outcomes {
            failures.extend(outcome.failure.take().or_else(|| self.not_found(outcome)));
            failures.extend(self.tell(outcome).err());
        }
        self.format.conclude(json!({"hosts": outcomes, "dryRun": self.dry_run}), first_failure(failures))
    }

    async fn choose(&self, api: &Api) -> Result<(BTreeSet<String>, StoredHosts)> {
        if let Some(selector) = &self.selector {
            let enrolled = stored_hosts::hosts_with(api, kinds::SERVICE_ACCOUNT, ObjectRole::Host).await?;
            let stored = stored_hosts::of(endpoints::all(api).await?, enrolled);
            let chosen =
                stored.iter().filter(|(_, it)| it.is_selected_by(selector) && (it.is_enrolled || self.delete_endpoint));
            let chosen = BTreeSet::from_iter(chosen.map(|(host, _)| host.clone()));
            ensure!(self.ignore_not_found || !chosen.is_empty(), "the selector selects no enrolled host");
            return Ok((chosen, stored));
        }
        let mut hosts = BTreeSet::from_iter(self.hosts.iter().cloned());
        if let Some(path) = &self.file {
            let reading = ListReader { defaults: GivenHost::default(), label_columns: &[], may_update: true };
            hosts.extend(reading.file(path).context("nothing was revoked")?.into_iter().map(|host| host.name));
        }
        let endpoints = endpoints::all(api).await;
        let endpoints =
            endpoints.inspect_err(|error| eprintln!("Warning: cannot tell which HostEndpoints stay: {error:#}."));
        Ok((hosts, stored_hosts::of(endpoints.unwrap_or_default(), Default::default())))
    }

    async fn revoke(&self, api: &Api, outcome: &mut Revocation) -> Result<()> {
        let host = &outcome.host;
        let Some(account) = HostAccount::find(api, host).await? else { return Ok(()) };
        if self.dry_run {
            outcome.revoked = true;
            return Ok(());
        }
        account.delete().await.with_context(|| format!("cannot revoke {host}"))?;
        outcome.revoked = true;
        account.cancel_joins().await
    }

    fn not_found(&self, Revocation { host, revoked, endpoint_deleted, .. }: &Revocation) -> Option<Error> {
        (!(*revoked || *endpoint_deleted || self.ignore_not_found)).then(|| match self.delete_endpoint {
            true => anyhow!("{host} has no identity and no HostEndpoint of its name"),
            false => anyhow!(account::not_enrolled(host)),
        })
    }

    fn tell(&self, Revocation { host, revoked, endpoint_deleted, endpoints_left, .. }: &Revocation) -> Result<()> {
        let [revoke, delete] = if self.dry_run { ["Would revoke", "Would delete"] } else { ["Revoked", "Deleted"] };
        if *revoked {
            self.format.say(&format!("{revoke} {host}."))?;
        }
        if *endpoint_deleted {
            self.format.say(&format!("{delete} HostEndpoint {host}."))?;
        }
        let is_only_its_own = endpoints_left == std::slice::from_ref(host);
        // Where --delete-endpoint has left that one, an error says why.
        if !(endpoints_left.is_empty() || is_only_its_own && self.delete_endpoint) {
            let how = if is_only_its_own { "--delete-endpoint" } else { "kubectl" };
            let left = printable(&list(endpoints_left));
            eprintln!(
                "Policy still admits {host} by the labels of these HostEndpoints, which {how} can delete: {left}."
            );
        }
        Ok(())
    }
}
