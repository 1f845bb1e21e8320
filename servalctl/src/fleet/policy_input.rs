//! What `exposure`, `diff` and `test` judge: the cluster, files, or files laid over the cluster.

use std::collections::BTreeMap;

use anyhow::Result;
use serval_audit::{HostWarning, blind_spots_of_files, refitted};
use serval_calico::PolicyName;
use serval_explain::HostFacts;
use serval_k8s::api::Api;
use serval_objects::{ObjectFiles, Overlay};

use super::{file_args::FileArgs, live_store::LiveStore, staged::StagedPolicies};
use crate::cluster::{Location, connect};

#[derive(Debug, clap::Args)]
pub struct InputArgs {
    #[command(flatten)]
    pub files: FileArgs,

    /// Answer as if the staged policies were enforced.
    #[arg(long, env = "SERVAL_STAGED")]
    pub staged: bool,

    #[command(flatten)]
    pub location: Location,
}

pub struct PolicyInput<'a> {
    args: &'a InputArgs,
    pub files: ObjectFiles,
    /// `None` for files alone, and so is `api`.
    pub live: Option<LiveStore>,
    pub api: Option<Api>,
    /// The cluster's own. `None` unless the staged policies are taken to be enforced.
    pub staged_deletions: Option<Vec<PolicyName>>,
}

/// The keys that Typha would stream once the files were applied, and all else that a verdict would then go by.
pub struct OverlaidPolicy<'a> {
    pub overlay: Overlay<'a>,
    pub facts: BTreeMap<String, HostFacts>,
    /// `None` unless the staged policies are taken to be enforced.
    pub staged_deletions: Option<Vec<PolicyName>>,
}

impl InputArgs {
    /// The files come first, so that a fault in them shows with no cluster too.
    pub async fn read(&self, is_live: bool) -> Result<PolicyInput<'_>> {
        self.with_files(self.files.read()?, is_live).await
    }

    pub async fn with_files(&self, files: ObjectFiles, is_live: bool) -> Result<PolicyInput<'_>> {
        let staged_deletions = self.staged.then(Vec::new);
        if !is_live {
            return Ok(PolicyInput { args: self, files, live: None, api: None, staged_deletions });
        }
        let api = connect().await?;
        let (live, staged) =
            tokio::try_join!(LiveStore::fetch(&api, &self.location), StagedPolicies::read_if(self.staged, &api))?;
        let staged_deletions = self.staged.then_some(staged.deletions);
        Ok(PolicyInput { args: self, files, live: Some(live), api: Some(api), staged_deletions })
    }
}

impl PolicyInput<'_> {
    pub fn laid_over(&self) -> Result<OverlaidPolicy<'_>> {
        let (overlay, facts) = match &self.live {
            Some(live) => {
                let overlay = self.args.files.lay_over(&self.files, live.entries())?;
                let facts = refitted(&live.facts, live.entries(), overlay.entries());
                (overlay, facts)
            }
            None => (self.args.files.alone(&self.files)?, BTreeMap::new()),
        };
        let staged_deletions = self.staged_deletions.clone().map(|of_cluster| overlay.staged_deletions(of_cluster));
        Ok(OverlaidPolicy { overlay, facts, staged_deletions })
    }

    /// As [`LiveStore::warnings`], or else what files alone cannot show. `overlay` is that of [`Self::laid_over`].
    pub fn warnings<'h>(&self, overlay: &Overlay<'_>, hosts: impl IntoIterator<Item = &'h str>) -> Vec<HostWarning> {
        match &self.live {
            Some(live) => live.warnings(hosts),
            None => blind_spots_of_files(overlay.entries()),
        }
    }
}
