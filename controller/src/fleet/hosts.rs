//! `servalctl hosts`: connections and HostEndpoints, side by side.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Result, bail};
use k8s_openapi::jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::{
    Location, calico,
    replicas::{self, Connection, Survey},
    table,
};
use crate::{names, run::api::Api};

#[derive(Debug, clap::Args)]
pub struct Hosts {
    /// Print JSON.
    #[arg(long, env = "SERVAL_JSON")]
    json: bool,

    #[command(flatten)]
    location: Location,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum State {
    InSync,
    Syncing,
    /// Connected, but no policy applies to it.
    NoHostEndpoint,
    /// An enrolled host's credential, with another host's name.
    WrongIdentity,
    NotConnected,
    /// Not on any replica that answered, while another did not.
    Unknown,
}

#[derive(Serialize)]
pub struct Row {
    pub host: String,
    pub state: State,
    #[serde(flatten)]
    pub connection: Option<Connection>,
}

impl Hosts {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let survey = replicas::survey(api, &self.location.namespace(api).await?).await?;
        let rows = merge(&survey, &calico::nodes(api).await?);
        if self.json {
            super::print(&table::json(&json!({"hosts": rows, "errors": survey.failures})))?;
        } else {
            let header = ["HOST", "STATE", "IDENTITY", "FELIX", "AGENT", "REPLICA", "SINCE", "LAG"];
            super::print(&table::of(header, rows.iter().map(Row::cells)))?;
        }
        if !survey.failures.is_empty() {
            bail!("the list is incomplete: {}", survey.failures.join("; "));
        }
        Ok(())
    }
}

/// `nodes` is what [`calico::nodes`] gives.
pub fn merge(survey: &Survey, nodes: &BTreeMap<String, bool>) -> Vec<Row> {
    let connected = survey.connections.iter().map(|connection| {
        let own =
            connection.identity.as_deref().and_then(names::host_account).filter(|name| *name != names::HOST_IDENTITY);
        let state = match connection.in_sync {
            _ if own.is_some_and(|name| name != connection.hostname) => State::WrongIdentity,
            _ if !nodes.contains_key(&connection.hostname) => State::NoHostEndpoint,
            true => State::InSync,
            false => State::Syncing,
        };
        Row { host: connection.hostname.clone(), state, connection: Some(connection.clone()) }
    });
    let mut rows: Vec<_> = connected.collect();
    let present: HashSet<_> =
        rows.iter().filter(|row| row.state != State::WrongIdentity).map(|row| row.host.clone()).collect();
    let state = if survey.failures.is_empty() { State::NotConnected } else { State::Unknown };
    let absent = nodes.iter().filter(|(node, labelled)| **labelled && !present.contains(*node));
    rows.extend(absent.map(|(node, _)| Row { host: node.clone(), state, connection: None }));
    rows.sort_by(|a, b| (&a.host, a.state).cmp(&(&b.host, b.state)));
    rows
}

impl Row {
    fn cells(&self) -> [String; 8] {
        let mut cells = <[String; 8]>::default();
        (cells[0], cells[1]) = (self.host.clone(), format!("{:?}", self.state));
        let Some(connection) = &self.connection else { return cells };
        if connection.syncer != "felix" {
            cells[0] += &format!(" ({})", connection.syncer);
        }
        let identity = connection.identity.as_deref().unwrap_or("(certificate)");
        cells[2..].clone_from_slice(&[
            names::host_account(identity).unwrap_or(identity).to_owned(),
            connection.felix_version.clone().unwrap_or_default(),
            connection.agent_version.clone().unwrap_or_default(),
            connection.replica.clone(),
            Timestamp::from_second(connection.connected_since).map(|since| since.to_string()).unwrap_or_default(),
            format!("{:.1}s", connection.lag_seconds),
        ]);
        cells
    }
}
