//! `servalctl recommend`.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, anyhow};
use kube::api::ObjectMeta;
use serde_json::json;
use serval_cli::printable;
use serval_fleet::{endpoints, storage};
use serval_flows::FlowQuery;
use serval_k8s::{
    api::{Api, ApiFailure},
    kinds,
    object::Object,
};
use serval_recommend::{ExistingPolicy, Recommender, RecommenderInput};

use super::flow_survey::{HostSelection, survey};
use crate::{
    cluster::Location,
    output::{OutputFormat, print},
    table, yaml,
};

#[derive(Debug, clap::Args)]
pub struct RecommendCommand {
    #[command(flatten)]
    selection: HostSelection,

    /// Write one policy for each value of this label [default: the label that names roles]
    #[arg(long, env = "SERVAL_FLOWS_GROUP_BY", value_name = "LABEL")]
    group_by: Option<String>,

    #[command(flatten)]
    format: OutputFormat,

    #[command(flatten)]
    location: Location,
}

impl RecommendCommand {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let mut recommender = Recommender::new(self.input(api).await?);
        survey(api, &self.location, &self.selection, &FlowQuery::default(), |event| recommender.take(event)).await?;
        let ages = pod_ages(api, recommender.namespaces_of_pods()).await;
        let ages = ages.context("cannot tell whether the pods among the peers had their addresses at the time")?;
        let made = recommender.finish(&ages).map_err(|error| anyhow!(printable(&error.to_string())))?;
        match self.format.json {
            true => {
                print(&table::json(&json!({"apiVersion": "v1", "kind": "List", "items": yaml::parse(&made.yaml)?})))?
            }
            false => print(&made.yaml)?,
        }
        eprint!("{}", serval_traffic::paragraphs(&made.remarks));
        Ok(())
    }

    async fn input(&self, api: &Api) -> Result<RecommenderInput> {
        let calico = storage::find(api).await?;
        let mut policies = Vec::new();
        for versions in [kinds::GLOBAL_POLICIES, kinds::STAGED_POLICIES[0]] {
            let note = |Object { metadata, data, .. }| {
                policies.push(ExistingPolicy::read(metadata.name.unwrap_or_default(), &data["spec"]));
            };
            match api.list(kinds::stored(calico, versions), None, "", note).await {
                Err(ApiFailure { code: Some(404), .. }) => {}
                listed => listed.context("cannot read the policies that are there")?,
            }
        }
        let endpoints = endpoints::all(api).await?;
        let keys = BTreeSet::from_iter(endpoints.iter().flat_map(|endpoint| endpoint.labels.keys()));
        let is_tested = |key: &&String| self.selection.selector.as_ref().is_some_and(|selector| selector.tests(key));
        Ok(RecommenderInput {
            api_version: calico.written,
            group_by: self.group_by.clone(),
            selected_by: keys.into_iter().filter(is_tested).cloned().collect(),
            endpoints: endpoints.into_iter().map(|endpoint| (endpoint.node, endpoint.labels)).collect(),
            policies,
        })
    }
}

/// In seconds by the API server's clock, which also gave each pod its time.
async fn pod_ages(api: &Api, namespaces: &BTreeSet<String>) -> Result<HashMap<String, u64>> {
    let mut ages = HashMap::new();
    if namespaces.is_empty() {
        return Ok(ages);
    }
    let now = api.time().await?;
    for namespace in namespaces {
        let note = |pod: ObjectMeta| {
            let age = pod.creation_timestamp.and_then(|made| now.checked_sub(made.0.as_second().try_into().ok()?));
            ages.insert(format!("{namespace}/{}", pod.name.unwrap_or_default()), age.unwrap_or_default());
        };
        api.list_metadata(kinds::POD, Some(namespace), "", note).await?;
    }
    Ok(ages)
}
