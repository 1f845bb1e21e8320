//! `servalctl hosts`: connections and HostEndpoints, side by side.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use serval_cli::printable;
use serval_explain::PolicyHosts;
use serval_fleet::{account, endpoints, replicas::ReplicaClient};
use serval_k8s::api::Api;
use serval_plan::names;
use serval_report::Fault;

use super::{
    host_rows::{self, HostRow},
    inspector::Inspector,
    selector::LabelSelector,
    stored_hosts::{self, StoredHost},
    stored_quarantines::StoredQuarantines,
};
use crate::{
    cluster::Location,
    output::{list, print},
    table,
};

/// Besides the names of faults.
const STATES: [&str; 16] = [
    "Connected",
    "Gone",
    "NeverJoined",
    "Unknown",
    "InSync",
    "Syncing",
    "Quarantined",
    "NotConnected",
    "WrongIdentity",
    "Open",
    "PartlyClosed",
    "Closed",
    "NotClosed",
    "Opened",
    "NewlyDenying",
    "NotCounting",
];

const COLUMNS: [&str; 18] = [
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
    "PRESENCE",
    "ADDRESSES",
    "LABELS",
    "EXPOSURE",
    "UNCOVERED",
];

#[derive(Debug, clap::Args)]
pub struct HostsCommand {
    /// Only these hosts. One that is not known is an error.
    #[arg(value_name = "HOST", value_parser = account::host_name)]
    hosts: Vec<String>,

    /// Only the hosts whose HostEndpoint has these labels, as in `kubectl -l`.
    #[arg(long, short = 'l', env = "SERVAL_SELECTOR", value_parser = LabelSelector::parse)]
    selector: Option<LabelSelector>,

    /// Only the hosts that have one of these as their state, their presence, their exposure or a fault, such as Gone or NotClosed.
    #[arg(long, env = "SERVAL_STATE", value_name = "NAME", value_delimiter = ',', value_parser = state)]
    state: Vec<&'static str>,

    /// Only the hosts that this policy applies to, enforced or staged. staged:NAME is the staged one alone.
    #[arg(long, env = "SERVAL_POLICY", value_name = "NAME")]
    policy: Option<String>,

    /// Print JSON.
    #[arg(long, env = "SERVAL_JSON")]
    json: bool,

    #[command(flatten)]
    location: Location,
}

fn state(given: &str) -> Result<&'static str, String> {
    let all = STATES.into_iter().chain(Fault::ALL.iter().map(|fault| fault.name()));
    let plain = given.replace(['-', '_', ' '], "");
    all.clone().find(|name| name.eq_ignore_ascii_case(&plain)).ok_or_else(|| format!("expected one of {}", list(all)))
}

impl HostsCommand {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let survey =
            async { Ok(ReplicaClient::viewer(api, &self.location.namespace(api).await?).survey("/hosts").await?) };
        let stored = stored_hosts::read(api, endpoints::all_cached(api));
        let quarantines = async { stored_hosts::if_allowed(StoredQuarantines::load(api).await) };
        let (survey, stored, quarantines, governed) =
            tokio::try_join!(survey, stored, quarantines, self.governed(api))?;
        let stored = stored_hosts::with_quarantines(stored, &quarantines);
        let mut rows = host_rows::merge(&survey, &stored);
        let (named, bare) = (HashSet::<&String>::from_iter(&self.hosts), StoredHost::default());
        let known = HashSet::<&String>::from_iter(rows.iter().map(|row| &row.host));
        let unknown = Vec::from_iter(self.hosts.iter().filter(|host| !known.contains(host)));
        rows.retain(|row| {
            (named.is_empty() || named.contains(&row.host))
                && governed.as_ref().is_none_or(|hosts| hosts.contains(&row.host))
                && self
                    .selector
                    .as_ref()
                    .is_none_or(|selector| stored.get(&row.host).unwrap_or(&bare).matches(selector))
                && (self.state.is_empty() || self.state.iter().any(|state| row.is_in(state)))
        });
        let failures = Vec::from_iter(survey.failures.iter().map(|failure| printable(&failure.message)));
        print(&match self.json {
            true => table::json(&json!({"hosts": rows, "errors": failures})),
            false => table::of(COLUMNS, rows.iter().map(cells)),
        })?;
        if !failures.is_empty() {
            bail!("the list is incomplete: {}", failures.join("; "));
        }
        ensure!(unknown.is_empty(), "there is no such host: {}", list(unknown));
        Ok(())
    }

    /// The hosts of `--policy`, if that is given.
    async fn governed(&self, api: &Api) -> Result<Option<HashSet<String>>> {
        let Some(name) = &self.policy else { return Ok(None) };
        let inspector = Inspector::new(api, &self.location).await?;
        let found: Vec<PolicyHosts> = inspector.ask_any(None, "/policies", &[("policy", name)]).await?;
        if found.len() > 1 {
            let name = printable(name);
            eprintln!("Note: {name} is both enforced and staged. For the staged one alone, give staged:{name}.");
        }
        Ok(Some(found.into_iter().flat_map(|policy| policy.hosts).collect()))
    }
}

fn cells(row: &HostRow) -> [String; COLUMNS.len()] {
    let stream = row.connection.as_ref();
    let scope = stream.and_then(|it| it.scope.as_ref());
    let other_syncer = stream.filter(|it| it.syncer != "felix");
    let identity = stream.map(|it| it.identity.as_deref().unwrap_or("(certificate)")).unwrap_or_default();
    let connected_since = stream.and_then(|it| Timestamp::from_second(it.connected_since).ok());
    [
        other_syncer.map_or(row.host.clone(), |it| format!("{} ({})", row.host, it.syncer)),
        row.state.name().to_owned(),
        format!("{:?}", row.enforcing).to_lowercase(),
        names::host_account(identity).unwrap_or(identity).to_owned(),
        stream.and_then(|it| it.felix_version.clone()).unwrap_or_default(),
        stream.and_then(|it| it.agent_version.clone()).unwrap_or_default(),
        row.replica.clone().unwrap_or_default(),
        connected_since.map(|since| since.to_string()).or(row.gone_since.clone()).unwrap_or_default(),
        stream.map(|it| format!("{:.1}s", it.lag_seconds)).unwrap_or_default(),
        row.faults().join(","),
        stream.map(|_| scope.map_or("all".to_owned(), |scope| scope.keys.to_string())).unwrap_or_default(),
        scope.map(|scope| scope.class.clone()).unwrap_or_default(),
        scope.map(|scope| scope.fallbacks.join(",")).unwrap_or_default(),
        format!("{:?}", row.presence),
        Vec::from_iter(row.addresses.iter().map(ToString::to_string)).join(","),
        Vec::from_iter(row.labels.iter().map(|(name, value)| format!("{name}={value}"))).join(","),
        row.exposure.unwrap_or("unknown").to_owned(),
        row.uncovered.join(", "),
    ]
}

#[test]
fn a_row_shows_every_fault_and_the_scope_as_text() {
    let connection = serval_listing::ListedStream {
        hostname: "db-1".into(),
        syncer: "felix".into(),
        faults: Some(vec!["Felix\x1b[2J".into(), "AddressMissing".into()]),
        scope: Some(serval_listing::ListedScope {
            keys: 212,
            class: "c0ffee".into(),
            fallbacks: vec!["unknown_key".into()],
        }),
        ..Default::default()
    };
    let rows = host_rows::tests::rows(vec![vec![connection]], &["db-1", "db-2"]);
    let printed = table::of(COLUMNS, rows.iter().map(cells));
    let lines: Vec<_> = printed.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(
        lines[1..],
        [
            concat!(
                r"db-1 Felix\u{1b}[2J no (certificate) - - replica-0 1970-01-01T00:00:00Z 0.0s ",
                r"Felix\u{1b}[2J,AddressMissing 212 c0ffee unknown_key Connected - - unknown -",
            ),
            "db-2 NotConnected unknown - - - - - - - - - - NeverJoined - - unknown -",
        ]
    );
}
