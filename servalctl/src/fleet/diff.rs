//! `servalctl diff`. It asks and prints, and `serval_audit` makes the answer.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ArgGroup;
use serval_audit::diff::{ComparedState, FlowWatch, PolicyDiff};
use serval_calico::Key;
use serval_cli::Exit;
use serval_k8s::api::Api;

use super::{
    file_args::read_files,
    flow_survey::{FlowSurveyor, HostSelection},
    policy_input::{InputArgs, OverlaidPolicy},
};
use crate::{
    output::{OutputFormat, print},
    table,
};

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("change").args(["files", "staged"]).multiple(true).required(true)))]
pub struct DiffCommand {
    /// Compare the files with these, and ask no cluster. Each set must be whole, so an object that -f lacks is removed.
    #[arg(long, env = "SERVAL_DIFF_BASE", value_name = "PATH", requires = "files")]
    base: Vec<PathBuf>,

    /// Ask no host for the flows that would be cut.
    #[arg(long, env = "SERVAL_DIFF_NO_FLOWS")]
    no_flows: bool,

    #[command(flatten)]
    input: InputArgs,

    #[command(flatten)]
    format: OutputFormat,
}

impl DiffCommand {
    pub async fn run(&self) -> Result<()> {
        let input = self.input.read(self.base.is_empty()).await?;
        let OverlaidPolicy { overlay, facts, staged_deletions } = input.laid_over()?;
        let after = ComparedState { staged: staged_deletions.as_deref(), ..ComparedState::of_files(&overlay, &facts) };
        let mut diff = match &input.live {
            Some(live) => PolicyDiff::of(&ComparedState::of_store(live.entries(), &live.facts), &after),
            None => self.against_base(&after)?,
        };
        let of_hosts = input.warnings(&overlay, diff.hosts());
        diff.warnings.extend(of_hosts);
        if let Some(api) = input.api.as_ref().filter(|_| !self.no_flows)
            && let Some(mut watch) = diff.flow_watch()
        {
            let problem = self.ask_hosts(api, &mut watch).await.err().map(|error| format!("{error:#}"));
            diff.flows = Some(watch.finish(problem));
        }
        print(&if self.format.json { table::json(&diff) } else { diff.text() })?;
        Exit::with(diff.exit_code())
    }

    fn against_base(&self, after: &ComparedState<'_>) -> Result<PolicyDiff> {
        let base = self.input.files.alone(&read_files(&self.base)?)?;
        let before = ComparedState::of_files(&base, after.facts);
        let is_endpoint = |key| matches!(Key::parse(key), Key::HostEndpoint { .. } | Key::Workload { .. });
        // Any change at all would pass for none.
        ensure!(
            before.entries.iter().chain(&after.entries).any(|(key, _)| is_endpoint(key)),
            "the files have no HostEndpoint and no Pod to judge: give those with both --base and -f"
        );
        Ok(PolicyDiff::of(&before, after))
    }

    async fn ask_hosts(&self, api: &Api, watch: &mut FlowWatch) -> Result<()> {
        let (mut surveyor, query) = (FlowSurveyor::new(api, &self.input.location).await?, watch.query());
        for hosts in watch.requests() {
            surveyor.survey(&HostSelection { hosts, selector: None }, &query, |event| watch.take(event)).await?;
        }
        Ok(())
    }
}
