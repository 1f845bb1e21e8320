//! What the API says of staged policies. Typha passes no staged deletion on, so a question must bring those along.

use anyhow::{Context, Result};
use serval_calico::PolicyName;
use serval_fleet::storage;
use serval_k8s::{
    api::{Api, ApiFailure},
    kinds,
    object::Object,
};

#[derive(Debug, Default)]
pub struct StagedPolicies {
    pub deletions: Vec<PolicyName>,
    /// With the deletions, and without those that are to be ignored.
    pub count: usize,
}

impl StagedPolicies {
    /// There are none unless `is_wanted`.
    pub async fn read_if(is_wanted: bool, api: &Api) -> Result<Self> {
        let mut staged = Self::default();
        if !is_wanted {
            return Ok(staged);
        }
        let calico = storage::find(api).await?;
        for versions in kinds::STAGED_POLICIES {
            let kind = kinds::stored(calico, versions);
            let note = |policy: Object| {
                let action = &policy.data["spec"]["stagedAction"];
                staged.count += usize::from(action != "Ignore");
                staged.deletions.extend((action == "Delete").then(|| PolicyName {
                    kind: kind.name.trim_start_matches("Staged").to_owned(),
                    namespace: policy.metadata.namespace.unwrap_or_default(),
                    name: policy.metadata.name.unwrap_or_default(),
                }));
            };
            match api.list(kind, None, "", note).await {
                Err(ApiFailure { code: Some(404), .. }) => {}
                listed => listed.context("cannot tell which deletions are staged")?,
            }
        }
        Ok(staged)
    }
}
