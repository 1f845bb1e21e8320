//! What is to become of each host's endpoints, and the writes that bring it about.

use anyhow::Result;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serval_cli::printable;
use serval_fleet::{
    endpoint_edits,
    endpoints::{self, EndpointConfig},
    parallel::PARALLEL,
};
use serval_k8s::{api::Api, kinds::Kind};

use crate::output::{FieldChange, OutputFormat, first_failure, list};

pub struct HostEdits {
    pub host: String,
    pub edits: Vec<EndpointEdit>,
    /// What the command leaves undone on this host, and why.
    pub warnings: Vec<String>,
}

pub struct EndpointEdit {
    pub stored: EndpointConfig,
    pub wanted: EndpointConfig,
}

/// What has changed, or in a dry run would.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EditReport {
    pub changed: bool,
    pub dry_run: bool,
    pub hosts: Vec<HostOutcome>,
}

#[derive(Serialize)]
pub struct HostOutcome {
    host: String,
    changed: bool,
    /// Only those that have changed.
    endpoints: Vec<EndpointOutcome>,
    warnings: Vec<String>,
    error: Option<String>,
}

#[derive(Serialize)]
struct EndpointOutcome {
    name: String,
    differences: Vec<FieldChange>,
}

impl HostEdits {
    /// Applies `change` to each of the host's endpoints.
    pub fn new(host: String, stored: Vec<EndpointConfig>, change: impl Fn(&mut EndpointConfig)) -> Self {
        let edit = |stored: EndpointConfig| {
            let mut wanted = stored.clone();
            change(&mut wanted);
            EndpointEdit { stored, wanted }
        };
        Self { host, edits: stored.into_iter().map(edit).collect(), warnings: Vec::new() }
    }

    fn writes(&self) -> impl Iterator<Item = &EndpointEdit> {
        self.edits.iter().filter(|edit| edit.stored != edit.wanted)
    }

    /// With no `kind`, it writes nothing.
    async fn carry_out(self, api: &Api, kind: Option<Kind>) -> HostOutcome {
        let mut endpoints = Vec::new();
        let mut error = None;
        for EndpointEdit { stored, wanted } in self.writes() {
            if let Some(kind) = kind
                && let Err(failure) = endpoint_edits::apply(api, kind, stored, wanted).await
            {
                error.get_or_insert(format!("{failure:#}"));
                continue;
            }
            let differences = FieldChange::between_endpoints(stored, wanted);
            endpoints.push(EndpointOutcome { name: stored.name.clone(), differences });
        }
        HostOutcome { host: self.host, changed: !endpoints.is_empty(), endpoints, warnings: self.warnings, error }
    }
}

impl EditReport {
    pub fn changed_hosts(&self) -> Vec<&str> {
        self.hosts.iter().filter(|it| it.changed).map(|it| it.host.as_str()).collect()
    }

    /// A host that cannot be changed does not keep the others from it.
    pub async fn carry_out(&mut self, api: &Api, plans: Vec<HostEdits>, format: OutputFormat) -> Result<()> {
        let writes = !self.dry_run && plans.iter().any(|plan| plan.writes().next().is_some());
        let kind = if writes { Some(endpoints::writable(api).await?) } else { None };
        let mut outcomes = stream::iter(plans).map(|plan| plan.carry_out(api, kind)).buffered(PARALLEL);
        let mut told = Ok(());
        while let Some(outcome) = outcomes.next().await {
            told = told.and(outcome.tell(format, self.dry_run));
            self.changed |= outcome.changed;
            self.hosts.push(outcome);
        }
        let failures = self.hosts.iter().filter_map(|it| Some(format!("{}: {}", it.host, it.error.as_ref()?)));
        first_failure(failures.map(|failure| anyhow::anyhow!(printable(&failure))).collect()).and(told)
    }
}

impl HostOutcome {
    fn tell(&self, format: OutputFormat, dry_run: bool) -> Result<()> {
        let host = &self.host;
        let verb = if dry_run { "would change" } else { "changed" };
        for EndpointOutcome { name, differences } in &self.endpoints {
            format.say(&format!("{host}: {verb} the HostEndpoint {name} ({}).", list(differences)))?;
        }
        if !self.changed && self.error.is_none() {
            format.say(&format!("{host}: nothing to change."))?;
        }
        for warning in &self.warnings {
            eprintln!("{}", printable(&format!("Warning: {host}: {warning}.")));
        }
        Ok(())
    }
}
