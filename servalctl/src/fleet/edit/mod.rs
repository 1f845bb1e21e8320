//! `servalctl close`, `open` and `label`, which change the HostEndpoints that hosts have.

mod choice;
mod close;
mod label;
mod plan;
mod untracked;

use anyhow::{Context, Result};
use serde_json::json;
use serval_enrollment::FORWARDING_LABEL;
use serval_fleet::{account, endpoints::EndpointConfig};
use serval_k8s::api::Api;

use self::{
    choice::HostChoice,
    plan::{EditReport, HostEdits},
};
pub use self::{close::CloseCommand, label::LabelCommand};
use crate::{cluster::connect, output::OutputFormat};

/// The flags that all three commands have.
#[derive(Debug, clap::Args)]
struct EditFlags {
    #[command(flatten)]
    choice: HostChoice,

    /// Say what would change, and change nothing.
    #[arg(long, env = "SERVAL_DRY_RUN")]
    dry_run: bool,

    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, clap::Args)]
pub struct OpenCommand {
    /// The hosts' names.
    #[arg(value_name = "HOST", value_parser = account::host_name)]
    hosts: Vec<String>,

    #[command(flatten)]
    editing: EditFlags,
}

impl OpenCommand {
    pub async fn run(&self) -> Result<()> {
        let open = async |api: &Api| {
            let hosts = self.editing.choice.find(api, &self.hosts, &[FORWARDING_LABEL]).await?;
            Ok(hosts.into_iter().map(|(host, stored)| HostEdits::new(host, stored, EndpointConfig::open)).collect())
        };
        self.editing.run(open).await
    }
}

impl EditFlags {
    /// Nothing is written until `plan` has succeeded for all hosts.
    async fn run(&self, plan: impl AsyncFnOnce(&Api) -> Result<Vec<HostEdits>>) -> Result<()> {
        let mut report = EditReport { dry_run: self.dry_run, ..EditReport::default() };
        let outcome = async {
            let api = connect().await?;
            let plans = plan(&api).await.context("nothing was changed")?;
            report.carry_out(&api, plans, self.format).await
        };
        let outcome = outcome.await;
        self.format.conclude(json!(report), outcome)
    }
}
