//! `servalctl explain`. A replica works the verdict out, with what the two hosts have reported of themselves.

use std::net::IpAddr;

use anyhow::Result;
use serde_json::json;
use serval_cli::{Exit, printable};
use serval_explain::{ConnectionArgs, Explanation, HostFacts, Question};
use serval_k8s::api::Api;

use super::{
    host_reports::{absence, facts, speaking_rows, trouble},
    host_rows::{HostRow, Survey},
    inspector::Inspector,
    staged::StagedPolicies,
};
use crate::{cluster::Location, output::OutputFormat};

#[derive(Debug, clap::Args)]
pub struct ExplainCommand {
    #[command(flatten)]
    connection: ConnectionArgs,

    #[command(flatten)]
    format: OutputFormat,

    #[command(flatten)]
    location: Location,
}

/// What the replicas say of some hosts.
struct HostReports {
    asked: Vec<String>,
    rows: Vec<HostRow>,
    is_complete: bool,
}

/// What a host has reported of itself, if it is connected.
pub async fn facts_of(inspector: &Inspector, host: &str) -> Result<Option<HostFacts>> {
    Ok(HostReports::of(inspector, vec![host.to_owned()]).await?.rows.iter().rfind(|row| row.host == host).map(facts))
}

impl ExplainCommand {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let (inspector, staged) = tokio::try_join!(
            Inspector::new(api, &self.location),
            StagedPolicies::read_if(self.connection.staged, api)
        )?;
        let question = Question { staged_deletions: staged.deletions, ..Question::new(self.connection.clone()) };
        let given = [&self.connection.from, &self.connection.to].map(|name| name.trim().to_ascii_lowercase());
        let mut reports = HostReports::of(&inspector, given.into()).await?;
        let mut answer = reports.answer(&inspector, &question).await?;
        // An address may turn out to be a host's.
        let hosts = Vec::from_iter([&answer.from, &answer.to].into_iter().filter_map(|party| party.host.clone()));
        if hosts.iter().any(|host| !reports.asked.contains(host)) {
            reports = HostReports::of(&inspector, [&reports.asked[..], &hosts].concat()).await?;
            answer = reports.answer(&inspector, &question).await?;
        }
        answer.warnings.extend(hosts.iter().flat_map(|host| reports.warnings(host)));
        answer.warnings.dedup();
        self.format.show(&answer, || answer.lines().iter().map(|line| printable(line) + "\n").collect())?;
        Exit::with(answer.verdict.exit_code())
    }
}

impl HostReports {
    async fn of(inspector: &Inspector, hosts: Vec<String>) -> Result<Self> {
        let survey: Survey =
            inspector.ask_all("/hosts", &Vec::from_iter(hosts.iter().map(|host| ("host", &**host)))).await?;
        let mut rows = speaking_rows(&survey);
        // The question has room for few reports. An address that many hosts claim is ambiguous with two of them.
        let addresses = Vec::from_iter(hosts.iter().filter_map(|name| name.parse::<IpAddr>().ok()));
        let lists_one = |row: &HostRow| {
            facts(row).network.is_some_and(|network| addresses.iter().any(|it| network.addresses.contains_key(it)))
        };
        rows.sort_by_cached_key(|row| !hosts.contains(&row.host) && !lists_one(row));
        let mut claims = [0; 2];
        rows.retain(|row| {
            let network = facts(row).network.unwrap_or_default();
            let may_have =
                |address: &IpAddr| network.addresses.contains_key(address) || network.may_have_unlisted(*address);
            let claim = addresses.iter().position(may_have).and_then(|at| claims.get_mut(at));
            hosts.contains(&row.host) || claim.is_some_and(|count| std::mem::replace(count, *count + 1) < 2)
        });
        Ok(Self { asked: hosts, rows, is_complete: survey.failures.is_empty() })
    }

    /// It asks the replica of one of the hosts, whose store is the one that this host follows.
    async fn answer(&self, inspector: &Inspector, question: &Question) -> Result<Explanation> {
        let hosts = self.rows.iter().map(|row| (row.host.clone(), facts(row))).collect();
        let question = json!(Question { hosts, ..question.clone() }).to_string();
        let replica = self.rows.last().and_then(|row| row.replica.as_deref());
        inspector.ask_any(replica, "/explain", &[("question", &question)]).await
    }

    fn warnings(&self, host: &str) -> Vec<String> {
        let own = Vec::from_iter(self.rows.iter().filter(|row| row.host == host));
        let absence = own.is_empty().then(|| absence(self.is_complete));
        absence.into_iter().chain(own.into_iter().filter_map(trouble)).map(|text| format!("{host} {text}")).collect()
    }
}
