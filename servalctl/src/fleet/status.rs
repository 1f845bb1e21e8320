//! `servalctl status`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use serval_enrollment::printable;
use serval_k8s::{
    api::Api,
    kinds::{self, Kind, items, text},
};
use serval_plan::names;

use super::{Location, account::Role, calico, replicas, roster, table};

#[derive(Debug, clap::Args)]
pub struct Status {
    /// Print JSON.
    #[arg(long, env = "SERVAL_JSON")]
    json: bool,

    #[command(flatten)]
    location: Location,
}

impl Status {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let namespace = self.location.namespace(api).await?;
        let resource = api.get(&kinds::NON_CLUSTER_HOST.named(names::RESOURCE)).await?;
        let resource = resource.context("Serval is installed, but there is no NonClusterHost: apply one")?;
        let status = &resource["status"];
        let mut problems = problems(&resource);
        let count = async |kind: Kind, role: Role| {
            let mut count = 0;
            api.list(kind, Some(names::HOSTS_NAMESPACE), &role.selector(), |_| count += 1).await.map(|()| count)
        };
        let identities = json!({
            "enrolled": count(kinds::SERVICE_ACCOUNT, Role::Host).await?,
            "waitingToJoin": count(kinds::CONFIG_MAP, Role::Join).await?,
            "waitingToRotate": count(kinds::CONFIG_MAP, Role::Rotation).await?,
        });

        // In legacy mode nobody knows who is connected.
        let mut rows = Vec::new();
        if status["mode"] == "Gateway" {
            let survey = replicas::survey(api, &namespace).await?;
            match calico::nodes(api).await {
                Ok(nodes) => rows = roster::merge(&survey, &nodes),
                Err(error) => problems.push(format!("{error:#}")),
            }
            problems.extend(survey.failures);
            problems.extend(roster::problems(&rows));
        }
        let connections = || rows.iter().filter_map(|row| row.connection.as_ref());
        let drivers = items(&status["ioDrivers"]).iter().map(|entry| (text(&entry["driver"]), &entry["replicas"]));
        let summary = [
            ("mode", "Mode", status["mode"].clone()),
            ("endpoint", "Endpoint", resource["spec"]["endpoint"].clone()),
            ("namespace", "Namespace", json!(namespace)),
            ("replicas", "Replicas", json!({"wanted": status["replicas"], "ready": status["readyReplicas"]})),
            ("drivers", "I/O drivers", json!(drivers.collect::<BTreeMap<_, _>>())),
            ("identities", "Identities", identities),
            ("hostEndpoints", "HostEndpoints", status["hosts"].clone()),
            ("hosts", "Hosts", tally(rows.iter().map(|row| row.state.name().to_owned()))),
            ("felixVersions", "Felix versions", tally(connections().filter_map(|c| c.felix_version.clone()))),
            ("agentVersions", "Agent versions", tally(connections().filter_map(|c| c.agent_version.clone()))),
        ];

        if self.json {
            let mut all: Value = summary.into_iter().map(|(key, _, value)| (key, value)).collect();
            all["problems"] = json!(problems);
            super::print(&table::json(&all))?;
        } else {
            let facts = summary.iter().map(|(_, title, value)| (*title, describe(value)));
            let lines = facts.chain(problems.iter().map(|problem| ("Problem", problem.clone())));
            super::print(
                &lines.map(|(title, value)| format!("{title:16}{}\n", printable(&value))).collect::<String>(),
            )?;
        }
        ensure!(problems.is_empty(), "the install needs attention");
        Ok(())
    }
}

fn problems(resource: &Value) -> Vec<String> {
    if resource["status"]["observedGeneration"] != resource["metadata"]["generation"] {
        return vec!["the controller has not acted on the NonClusterHost: see its pod in serval-system".into()];
    }
    let is_bad = |condition: &&Value| {
        matches!((text(&condition["type"]), text(&condition["status"])), ("Available", "False") | ("Degraded", "True"))
    };
    let bad = items(&resource["status"]["conditions"]).iter().filter(is_bad);
    bad.flat_map(|condition| text(&condition["message"]).lines()).map(str::to_owned).collect()
}

fn tally(names: impl Iterator<Item = String>) -> Value {
    let mut counts = BTreeMap::<_, u64>::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    json!(counts)
}

fn describe(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        Value::Object(counts) if !counts.is_empty() => {
            counts.iter().map(|(name, count)| format!("{name}: {}", describe(count))).collect::<Vec<_>>().join(", ")
        }
        _ => "-".into(),
    }
}
