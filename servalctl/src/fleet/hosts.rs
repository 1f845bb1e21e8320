//! `servalctl hosts`: connections and HostEndpoints, side by side.

use anyhow::{Result, bail};
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use serval_k8s::api::Api;
use serval_plan::names;

use super::{
    Location, calico, replicas,
    roster::{self, Row},
    table,
};

const COLUMNS: [&str; 13] = [
    "HOST",
    "STATE",
    "ENFORCING",
    "IDENTITY",
    "FELIX",
    "AGENT",
    "REPLICA",
    "SINCE",
    "LAG",
    "FAULTS",
    "KEYS",
    "CLASS",
    "FALLBACKS",
];

#[derive(Debug, clap::Args)]
pub struct Hosts {
    /// Print JSON.
    #[arg(long, env = "SERVAL_JSON")]
    json: bool,

    #[command(flatten)]
    location: Location,
}

impl Hosts {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let survey = replicas::survey(api, &self.location.namespace(api).await?).await?;
        let rows = roster::merge(&survey, &calico::nodes(api).await?);
        if self.json {
            super::print(&table::json(&json!({"hosts": rows, "errors": survey.failures})))?;
        } else {
            super::print(&table::of(COLUMNS, rows.iter().map(cells)))?;
        }
        if !survey.failures.is_empty() {
            bail!("the list is incomplete: {}", survey.failures.join("; "));
        }
        Ok(())
    }
}

fn cells(row: &Row) -> [String; COLUMNS.len()] {
    let mut cells: [String; COLUMNS.len()] = Default::default();
    let (summary, details) = cells.split_at_mut(3);
    let host = match &row.connection {
        Some(connection) if connection.syncer != "felix" => format!("{} ({})", row.host, connection.syncer),
        _ => row.host.clone(),
    };
    summary.clone_from_slice(&[host, row.state.name().to_owned(), row.enforcing.name().to_owned()]);
    if let Some(connection) = &row.connection {
        let identity = connection.identity.as_deref().unwrap_or("(certificate)");
        let scope = connection.scope.as_ref();
        details.clone_from_slice(&[
            names::host_account(identity).unwrap_or(identity).to_owned(),
            connection.felix_version.clone().unwrap_or_default(),
            connection.agent_version.clone().unwrap_or_default(),
            row.replica.clone().unwrap_or_default(),
            Timestamp::from_second(connection.connected_since).map(|since| since.to_string()).unwrap_or_default(),
            format!("{:.1}s", connection.lag_seconds),
            row.faults().join(","),
            scope.map_or_else(|| "all".to_owned(), |scope| scope.keys.to_string()),
            scope.map(|scope| scope.class.clone()).unwrap_or_default(),
            scope.map(|scope| scope.fallbacks.join(",")).unwrap_or_default(),
        ]);
    }
    cells
}

#[test]
fn a_row_shows_every_fault_and_the_scope_as_text() {
    let connection = serval_listing::Connection {
        hostname: "db-1".into(),
        syncer: "felix".into(),
        faults: Some(vec!["Felix\x1b[2J".into(), "AddressMissing".into()]),
        scope: Some(serval_listing::Scope { keys: 212, class: "c0ffee".into(), fallbacks: vec!["unknown_key".into()] }),
        ..Default::default()
    };
    let listing = serval_listing::Listing { replica: "serval-0".into(), hosts: vec![connection] };
    let survey = replicas::Survey { listings: vec![listing], failures: vec![] };
    let rows = roster::merge(&survey, &[("db-1".into(), true), ("db-2".into(), true)].into());
    let printed = table::of(COLUMNS, rows.iter().map(cells));
    let lines: Vec<_> = printed.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(
        lines[1..],
        [
            concat!(
                r"db-1 Felix\u{1b}[2J no (certificate) - - serval-0 1970-01-01T00:00:00Z 0.0s ",
                r"Felix\u{1b}[2J,AddressMissing 212 c0ffee unknown_key",
            ),
            "db-2 NotConnected unknown - - - - - - - - - -",
        ]
    );
}
