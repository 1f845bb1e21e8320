//! The flags that all three commands have, and which hosts those choose. A Node is never one, whatever its labels.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use serval_fleet::{
    account::ObjectRole,
    endpoints::{self, EndpointConfig},
    events::HostChange,
};
use serval_k8s::{api::Api, kinds};

use super::plan::{EditReport, HostEdits};
use crate::{
    cluster::connect,
    fleet::{events, selector::LabelSelector, stored_hosts},
    output::OutputFormat,
};

#[derive(Debug, clap::Args)]
pub struct EditFlags {
    /// The hosts that have a HostEndpoint with these labels, as in `kubectl -l`.
    #[arg(long, short = 'l', env = "SERVAL_EDIT_SELECTOR", value_parser = LabelSelector::parse)]
    selector: Option<LabelSelector>,

    /// Succeed even if a host has no HostEndpoint, or the selector selects no host.
    #[arg(long, env = "SERVAL_IGNORE_NOT_FOUND")]
    ignore_not_found: bool,

    /// Say what would change, and change nothing.
    #[arg(long, env = "SERVAL_DRY_RUN")]
    dry_run: bool,

    #[command(flatten)]
    format: OutputFormat,
}

impl EditFlags {
    /// Nothing is written until `plan` has succeeded for all hosts. Each host that changes gets the Event `change`.
    pub async fn run(
        &self,
        change: Option<HostChange>,
        plan: impl AsyncFnOnce(&Api) -> Result<Vec<HostEdits>>,
    ) -> Result<()> {
        let mut report = EditReport { dry_run: self.dry_run, ..EditReport::default() };
        let outcome = async {
            let api = connect().await?;
            let plans = plan(&api).await.context("nothing was changed")?;
            let outcome = report.carry_out(&api, plans, self.format).await;
            if let Some(change) = change.filter(|_| !self.dry_run) {
                events::record(&api, change, &report.changed_hosts(), "").await;
            }
            outcome
        };
        let outcome = outcome.await;
        self.format.conclude(json!(report), outcome)
    }

    /// Each host's endpoints, in the order of their names. `edited` has the keys of the labels that the command changes.
    pub async fn find(
        &self,
        api: &Api,
        names: &[String],
        edited: &[&str],
    ) -> Result<BTreeMap<String, Vec<EndpointConfig>>> {
        ensure!(names.is_empty() == self.selector.is_some(), "give either the hosts' names or a selector with -l");
        let mut nodes = HashSet::new();
        let listed = api.list_metadata(kinds::NODE, None, "", |node| nodes.extend(node.name)).await;
        listed.context("cannot tell hosts from Nodes")?;
        let mut all = endpoints::all(api).await?;
        all.retain(|endpoint| !nodes.contains(&endpoint.node));
        all.sort_by(|one, other| one.name.cmp(&other.name));

        let Some(selector) = &self.selector else {
            let stored = stored_hosts::of(all, HashSet::new());
            let mut chosen = BTreeMap::new();
            for name in names {
                match stored.get(name) {
                    Some(entry) => _ = chosen.insert(name.clone(), entry.endpoints.clone()),
                    None if nodes.contains(name) => bail!("{name} is a Node of the cluster, and not a host"),
                    None => ensure!(self.ignore_not_found, "{name} has no HostEndpoint: `servalctl enroll` makes one"),
                }
            }
            return Ok(chosen);
        };
        let enrolled = stored_hosts::hosts_with(api, kinds::SERVICE_ACCOUNT, ObjectRole::Host).await;
        let mut stored = stored_hosts::of(all, enrolled.context("cannot tell which hosts are enrolled")?);
        stored.retain(|_, entry| entry.is_selected_by(selector));
        if stored.is_empty() {
            // An earlier run of the same command may have moved every host out of the selector.
            let may_be_done = edited.iter().any(|key| selector.tests(key));
            ensure!(self.ignore_not_found || may_be_done, "the selector selects no host");
            eprintln!("Warning: the selector selects no host.");
        }
        Ok(stored.into_iter().map(|(host, entry)| (host, entry.endpoints)).collect())
    }
}
