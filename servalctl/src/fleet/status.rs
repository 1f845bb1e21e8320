//! `servalctl status`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serval_cli::printable;
use serval_fleet::{account::ObjectRole, discarded::DiscardedList, endpoints, replicas::ReplicaClient};
use serval_k8s::{
    api::Api,
    kinds::{self, Kind},
};
use serval_plan::{
    mode::Mode,
    names,
    resource::{NonClusterHostStatus, StatusCondition},
    rotation,
};

use super::{
    change::{self, NotReady, Requirement},
    host_rows, stored_hosts,
    stored_quarantines::StoredQuarantines,
};
use crate::{
    cluster::{self, Location},
    output::OutputFormat,
};

#[derive(Debug, clap::Args)]
pub struct StatusCommand {
    /// Print JSON.
    #[arg(long, env = "SERVAL_JSON")]
    json: bool,

    #[command(flatten)]
    location: Location,
}

/// How many there are of each name.
type Counts = BTreeMap<String, i64>;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct InstallSummary {
    mode: Option<Mode>,
    endpoint: Option<String>,
    /// They are served until they are dropped.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    former_endpoints: Vec<String>,
    /// The stage of a change of the CA.
    #[serde(skip_serializing_if = "Option::is_none")]
    ca_rotation: Option<String>,
    /// Whom the next step of either change would strand, and who could not follow the last.
    #[serde(skip_serializing_if = "NotReady::is_empty")]
    not_ready: NotReady,
    namespace: String,
    replicas: Replicas,
    drivers: Counts,
    identities: Identities,
    host_endpoints: Option<i64>,
    hosts: Counts,
    felix_versions: Counts,
    agent_versions: Counts,
    problems: Vec<String>,
}

#[derive(Serialize)]
struct Replicas {
    wanted: Option<i64>,
    ready: Option<i64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Identities {
    enrolled: i64,
    waiting_to_join: i64,
    waiting_to_rotate: i64,
}

impl StatusCommand {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let summary = InstallSummary::gather(api, self.location.namespace(api).await?).await?;
        OutputFormat { json: self.json }.show(&summary, || summary.text())?;
        ensure!(summary.problems.is_empty(), "the install needs attention");
        Ok(())
    }
}

impl InstallSummary {
    async fn gather(api: &Api, namespace: String) -> Result<Self> {
        let resource = cluster::resource(api).await?;
        let resource = resource.context("Serval is installed, but there is no NonClusterHost: apply one")?;
        let status = NonClusterHostStatus::of(&resource);
        let mut problems = install_problems(resource.metadata.generation, &status);
        let count =
            async |kind: Kind, role: ObjectRole| api.count(kind, Some(names::HOSTS_NAMESPACE), &role.selector()).await;
        let identities = Identities {
            enrolled: count(kinds::SERVICE_ACCOUNT, ObjectRole::Host).await?,
            waiting_to_join: count(kinds::CONFIG_MAP, ObjectRole::Join).await?,
            waiting_to_rotate: count(kinds::CONFIG_MAP, ObjectRole::Rotation).await?,
        };

        let (mut rows, mut need, mut not_ready) = (Vec::new(), Requirement::default(), NotReady::new());
        if status.mode.is_some_and(Mode::has_gateway) {
            let survey = ReplicaClient::viewer(api, &namespace).survey("/hosts").await?;
            let endpoints = endpoints::all_cached(api).await.inspect_err(|error| problems.push(format!("{error:#}")));
            let quarantines = stored_hosts::if_allowed(StoredQuarantines::load(api).await);
            let quarantines = quarantines.inspect_err(|error| problems.push(format!("{error:#}"))).unwrap_or_default();
            if let Ok(endpoints) = &endpoints {
                // An identity that has neither an endpoint nor a connection is no problem.
                let stored = stored_hosts::of(endpoints.clone(), Default::default());
                rows = host_rows::merge(&survey, &stored_hosts::with_quarantines(stored, &quarantines));
            }
            let directions =
                stored_hosts::if_allowed(cluster::directions(api).await.context("cannot tell what is changing"));
            match directions {
                Ok(found) => need = found.map(|(directions, _)| Requirement::of(&directions)).unwrap_or_default(),
                Err(error) => problems.push(format!("{error:#}")),
            }
            if need != Requirement::default() {
                not_ready = stored_hosts::if_allowed(async { need.not_ready(api, &survey, endpoints?).await }.await)?;
            }
            for row in &rows {
                if let Some(cause) = row.connection.as_ref().and_then(|it| it.report.as_ref()?.stuck.as_ref()) {
                    not_ready.entry(row.host.clone()).or_insert_with(|| cause.clone());
                }
            }
            match stored_hosts::if_allowed(DiscardedList::load(api).await) {
                Ok(discarded) => problems.extend(discarded.problems()),
                Err(error) => problems.push(format!("{error:#}")),
            }
            problems.extend(survey.failures.into_iter().map(|failure| failure.message));
            problems.extend(host_rows::problems(&rows, &quarantines.list));
        }
        let connections = || rows.iter().filter_map(|row| row.connection.as_ref());
        Ok(Self {
            mode: status.mode,
            // As it is written, since the spec may be invalid.
            endpoint: resource.data.pointer("/spec/endpoint").and_then(|url| url.as_str()).map(str::to_owned),
            former_endpoints: need.left,
            ca_rotation: status
                .conditions
                .iter()
                .find(|it| it.r#type == rotation::CONDITION)
                .map(|it| it.reason.clone()),
            not_ready,
            namespace,
            replicas: Replicas { wanted: status.replicas, ready: status.ready_replicas },
            drivers: status.io_drivers.into_iter().map(|entry| (entry.driver, entry.replicas.into())).collect(),
            identities,
            host_endpoints: status.hosts,
            hosts: tally(rows.iter().map(|row| row.state.name())),
            felix_versions: tally(connections().filter_map(|connection| connection.felix_version.as_deref())),
            agent_versions: tally(connections().filter_map(|connection| connection.agent_version.as_deref())),
            problems,
        })
    }

    fn text(&self) -> String {
        let Identities { enrolled, waiting_to_join, waiting_to_rotate } = self.identities;
        let facts = [
            ("Mode", or_dash(self.mode.map(|mode| format!("{mode:?}")))),
            ("Endpoint", or_dash(self.endpoint.as_ref())),
            ("Namespace", self.namespace.clone()),
            ("Replicas", format!("ready: {}, wanted: {}", or_dash(self.replicas.ready), or_dash(self.replicas.wanted))),
            ("I/O drivers", describe(&self.drivers)),
            (
                "Identities",
                format!("enrolled: {enrolled}, waitingToJoin: {waiting_to_join}, waitingToRotate: {waiting_to_rotate}"),
            ),
            ("HostEndpoints", or_dash(self.host_endpoints)),
            ("Hosts", describe(&self.hosts)),
            ("Felix versions", describe(&self.felix_versions)),
            ("Agent versions", describe(&self.agent_versions)),
        ];
        let changes = (self.former_endpoints.iter().map(|url| ("Former endpoint", url.clone())))
            .chain(self.ca_rotation.clone().map(|stage| ("CA rotation", stage)))
            .chain(change::describe(&self.not_ready).into_iter().map(|line| ("Not ready", line)));
        let lines =
            facts.into_iter().chain(changes).chain(self.problems.iter().map(|problem| ("Problem", problem.clone())));
        lines.map(|(title, value)| format!("{title:16}{}\n", printable(&value))).collect()
    }
}

fn install_problems(generation: Option<i64>, status: &NonClusterHostStatus) -> Vec<String> {
    if status.observed_generation != generation {
        return vec!["the controller has not acted on the NonClusterHost: see its pod in serval-system".into()];
    }
    let is_bad = |condition: &&StatusCondition| {
        matches!((condition.r#type.as_str(), condition.status.as_str()), ("Available", "False") | ("Degraded", "True"))
    };
    status.conditions.iter().filter(is_bad).flat_map(|condition| condition.message.lines()).map(str::to_owned).collect()
}

fn tally<'a>(names: impl Iterator<Item = &'a str>) -> Counts {
    let mut counts = Counts::new();
    for name in names {
        *counts.entry(name.to_owned()).or_default() += 1;
    }
    counts
}

fn describe(tally: &Counts) -> String {
    let counts: Vec<_> = tally.iter().map(|(name, count)| format!("{name}: {count}")).collect();
    or_dash((!counts.is_empty()).then(|| counts.join(", ")))
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}
