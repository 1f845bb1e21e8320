//! Asks hosts for their flows, through every replica of the gateway.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures_util::{TryFutureExt, TryStreamExt};
use serval_cli::printable;
use serval_fleet::{
    account,
    replicas::{ReplicaClient, ReplicaPod},
};
use serval_flows::{FlowQuery, SurveyEvent};
use serval_k8s::api::Api;
use serval_survey::{SurveyRequest, read_survey};

use super::{inspector::running_replicas, selector::LabelSelector};
use crate::cluster::Location;

/// For the start of a replica's answer, and for each further part. A replica gives up on a host well within this.
const REPLICA_PATIENCE: Duration = Duration::from_secs(30);
/// How long a list of the replicas serves. One who follows flows then misses none of a host that has moved.
const LIST_REUSE: Duration = Duration::from_secs(10);

/// The default is every host.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct HostSelection {
    /// Only these hosts. One that is not known is an error.
    #[arg(value_name = "HOST", value_parser = account::host_name)]
    pub hosts: Vec<String>,

    /// Only the hosts whose HostEndpoint has these labels, as in `kubectl -l`.
    #[arg(long, short = 'l', env = "SERVAL_SELECTOR", value_parser = LabelSelector::parse)]
    pub selector: Option<LabelSelector>,
}

/// It keeps its token and its list of replicas from one survey to the next.
pub struct FlowSurveyor {
    client: ReplicaClient,
    replicas: Vec<ReplicaPod>,
    listed: Instant,
}

impl FlowSurveyor {
    pub async fn new(api: &Api, location: &Location) -> Result<Self> {
        let client = ReplicaClient::flow_reader(api, &location.namespace(api).await?);
        client.authorization().await?;
        Ok(Self { replicas: running_replicas(&client).await?, listed: Instant::now(), client })
    }

    /// Each selected host gives all of its pages, or is named as unanswered. It fails, before any event, if no replica
    /// answers, a named host is unknown, or nobody is selected.
    pub async fn survey(
        &mut self,
        selection: &HostSelection,
        query: &FlowQuery,
        on_event: impl FnMut(SurveyEvent),
    ) -> Result<()> {
        if self.listed.elapsed() > LIST_REUSE {
            self.replicas = running_replicas(&self.client).await?;
            self.listed = Instant::now();
        }
        let request = SurveyRequest {
            hosts: selection.hosts.iter().cloned().collect(),
            selector: selection.selector.as_ref().map(LabelSelector::in_calicos_words),
            ..SurveyRequest::new(query.clone())
        };
        let path = request.path()?;
        // A pod that is overdue holds no host, and its node may never answer.
        let answers = self.replicas.iter().filter(|pod| !pod.is_overdue).map(|ReplicaPod { name, .. }| {
            let parts = self.client.stream(name, &path, REPLICA_PATIENCE).try_flatten_stream();
            (name.as_str(), parts.map_err(|failure| failure.message))
        });
        read_survey(&request, answers, on_event).await.map_err(|failure| anyhow!(printable(&failure.to_string())))
    }
}

/// For a command that asks only once.
pub async fn survey(
    api: &Api,
    location: &Location,
    selection: &HostSelection,
    query: &FlowQuery,
    on_event: impl FnMut(SurveyEvent),
) -> Result<()> {
    FlowSurveyor::new(api, location).await?.survey(selection, query, on_event).await
}
