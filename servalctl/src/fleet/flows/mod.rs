//! `servalctl flows`. It asks and prints, and `serval_traffic` makes the answer.

mod peers;

use std::fs;

use anyhow::{Context, Result};
use serval_k8s::api::Api;
use serval_traffic::{FOLLOW_INTERVAL, FlowArgs, FlowLookups, FlowPrintout, FlowView};

use super::{
    flow_survey::{FlowSurveyor, HostSelection},
    staged::StagedPolicies,
};
use crate::{
    cluster::Location,
    output::{OutputFormat, print_while_read},
};

#[derive(Debug, clap::Args)]
pub struct FlowsCommand {
    #[command(flatten)]
    selection: HostSelection,

    #[command(flatten)]
    args: FlowArgs,

    #[command(flatten)]
    format: OutputFormat,

    #[command(flatten)]
    location: Location,
}

impl FlowsCommand {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let (mut surveyor, peers, staged) = tokio::try_join!(
            FlowSurveyor::new(api, &self.location),
            peers::networks(api, self.args.peer_names()),
            StagedPolicies::read_if(self.args.staged, api)
        )?;
        let lookups = FlowLookups { peers, has_nothing_staged: staged.count == 0, staged_deletions: staged.deletions };
        let mut view = FlowView::new(&self.args, self.format.json, lookups)?;
        let query = view.query().clone();
        let (mut is_first, mut last_failure) = (true, None);
        loop {
            let mut is_read = Ok(true);
            let take = |event| {
                if matches!(is_read, Ok(true)) {
                    is_read = print_while_read(&view.take(event));
                }
            };
            match surveyor.survey(&self.selection, &query, take).await {
                Ok(()) => last_failure = None,
                Err(error) if is_first => return Err(error),
                // One who follows flows sits a rollout of the gateway out.
                Err(error) => {
                    let failure = format!("{error:#}");
                    if last_failure.replace(failure.clone()).is_none_or(|last| last != failure) {
                        eprintln!("Cannot ask, and will try again: {failure}");
                    }
                }
            }
            if !is_read? || last_failure.is_none() && !self.print(view.finish())? || !self.args.follow {
                return Ok(());
            }
            is_first = false;
            tokio::time::sleep(FOLLOW_INTERVAL).await;
        }
    }

    /// Returns whether the reader is still there.
    fn print(&self, FlowPrintout { output, remarks, map, outcome }: FlowPrintout) -> Result<bool> {
        if let Some((path, map)) = self.args.map.as_ref().zip(map) {
            fs::write(path, map).with_context(|| format!("cannot write the map to {}", path.display()))?;
        }
        let is_read = print_while_read(&output)?;
        eprint!("{remarks}");
        outcome.map(|()| is_read)
    }
}
