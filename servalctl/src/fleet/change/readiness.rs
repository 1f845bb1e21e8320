//! Which hosts, and which strings that machines may yet join with, the next step of a change would strand, and
//! the wait until there are none.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, anyhow};
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use serval_cli::printable;
use serval_enrollment::{Directions, Trust};
use serval_fleet::{
    account::ObjectRole,
    endpoints::{self, EndpointConfig},
    replicas::ReplicaClient,
};
use serval_k8s::{api::Api, kinds, object::annotation};
use serval_plan::names;
use serval_report::HostReport;
use tokio::time::{Instant, sleep};

use crate::fleet::{
    host_rows::{self, HostPresence, Survey},
    stored_hosts::{self, StoredHosts},
};

/// `--json` has all of them.
const MAX_NAMED: usize = 20;
const LOOK_EVERY: Duration = Duration::from_secs(2);

/// Why each is not ready, by name.
pub type NotReady = BTreeMap<String, String>;

/// What every host must have done.
#[derive(Debug, Default, PartialEq)]
pub struct Requirement {
    /// The fingerprints of the CAs that it must trust.
    pub trusted: Vec<String>,
    /// Whether it must have seen its public CAs accept the gateway.
    pub tried_public: bool,
    /// Whether a string that pins no CA would stop working.
    pub leaves_public: bool,
    /// The endpoints that it must not be on.
    pub left: Vec<String>,
}

impl Requirement {
    /// For whatever is under way.
    pub fn of(directions: &Directions) -> Self {
        let trusted = if directions.is_changing { directions.authorities.fingerprints() } else { Vec::new() };
        let leaves_public = directions.leaves_public && !directions.goes_public;
        Self { trusted, tried_public: directions.tries_public(), leaves_public, left: directions.former.clone() }
    }

    /// A string whose CAs have no part in the change is for something in front of the gateway.
    fn lack_of_string(&self, mut printed: HostReport) -> Option<String> {
        let has_part = |pins: &Vec<String>| {
            pins.iter().any(|ca| self.trusted.contains(ca)) || pins.is_empty() && self.leaves_public
        };
        printed.trusts = printed.trusts.filter(has_part).map(|pins| [pins, vec![Trust::PUBLIC.to_owned()]].concat());
        self.lack(&printed)
    }

    /// A host behind something that ends TLS reports no CAs, and needs none of the gateway's.
    fn lack(&self, report: &HostReport) -> Option<String> {
        let Some(endpoint) = &report.endpoint else { return Some("its kubeconfig cannot be read".to_owned()) };
        if self.left.iter().any(|left| Directions::is_same(left, endpoint)) {
            return Some(format!("it leads to {endpoint}"));
        }
        let trusts = report.trusts.as_ref()?;
        if self.trusted.iter().any(|ca| !trusts.contains(ca)) {
            return Some("it does not trust both CAs".to_owned());
        }
        let has_tried = trusts.iter().any(|ca| ca == Trust::PUBLIC);
        (self.tried_public && !has_tried).then(|| "it cannot do without the pinned CAs".to_owned())
    }

    pub async fn not_ready(&self, api: &Api, survey: &Survey, endpoints: Vec<EndpointConfig>) -> Result<NotReady> {
        let mut not_ready = self.among_hosts(survey, &stored_hosts::read(api, async { Ok(endpoints) }).await?);
        let mut note = |name: String, stored: &ObjectMeta, remedy: String| {
            let printed = annotation(stored, names::LEADS_TO).and_then(|text| serde_json::from_str(text).ok());
            let lack = printed
                .map_or(Some("an older servalctl printed it".to_owned()), |printed| self.lack_of_string(printed));
            not_ready.extend(lack.map(|lack| (name, format!("{lack}; {remedy}"))));
        };
        let of_host = |envelope: ObjectMeta| {
            let expires = annotation(&envelope, names::EXPIRES).and_then(|text| text.parse::<Timestamp>().ok());
            if expires.is_some_and(|expires| expires < Timestamp::now()) {
                return;
            }
            let host = ObjectRole::Join.host_of(&envelope).unwrap_or_default();
            note(format!("the join string of {host}"), &envelope, format!("use it, or run `servalctl enroll {host}`"));
        };
        api.list_metadata(kinds::CONFIG_MAP, Some(names::HOSTS_NAMESPACE), &ObjectRole::Join.selector(), of_host)
            .await?;
        let of_group = |account: ObjectMeta| {
            if let Some(group) = account.name.as_ref().filter(|_| account.owner_references.is_some()) {
                let remedy = format!("give new machines what `servalctl group string {group}` prints now");
                note(format!("the string of the group {group}"), &account, remedy);
            }
        };
        api.list_metadata(kinds::SERVICE_ACCOUNT, Some(names::GROUPS_NAMESPACE), "", of_group).await?;
        Ok(not_ready)
    }

    fn among_hosts(&self, survey: &Survey, stored: &StoredHosts) -> NotReady {
        let mut not_ready = NotReady::new();
        for row in host_rows::merge(survey, stored) {
            let lack = match (&row.connection, row.presence) {
                (Some(connection), _) if connection.syncer != "felix" => None,
                (Some(connection), _) => match &connection.report {
                    None => Some("no agent has reported on it".to_owned()),
                    Some(report) => self.lack(report).map(|lack| match &report.stuck {
                        Some(cause) => format!("{lack}: {cause}"),
                        None => lack,
                    }),
                },
                // It has no kubeconfig yet. Its join string is judged by itself.
                (None, HostPresence::NeverJoined) => None,
                (None, _) => Some("it is not connected".to_owned()),
            };
            not_ready.extend(lack.map(|lack| (row.host, lack)));
        }
        not_ready.extend(survey.failures.first().map(|failure| ("a replica".to_owned(), failure.message.clone())));
        not_ready
    }
}

/// What stands before a step that hosts must be ready for.
#[derive(Debug, clap::Args)]
pub struct ReadinessGate {
    /// How long to wait for hosts that are not ready.
    #[arg(long, env = "SERVAL_READY_TIMEOUT", value_name = "DURATION", default_value = "1m")]
    #[arg(value_parser = serval_cli::duration)]
    timeout: Duration,

    /// Go on although some hosts or join strings are not ready. They may have to be enrolled again.
    #[arg(long, env = "SERVAL_FORCE")]
    pub force: bool,
}

impl ReadinessGate {
    /// Waits until `obstacle` finds none.
    pub async fn pass(&self, obstacle: impl AsyncFn() -> Result<Option<String>>) -> Result<()> {
        let deadline = Instant::now() + self.timeout;
        while let Some(found) = obstacle().await? {
            if Instant::now() + LOOK_EVERY > deadline {
                return Err(anyhow!(found).context("nothing was changed"));
            }
            sleep(LOOK_EVERY).await;
        }
        Ok(())
    }

    pub async fn await_hosts(&self, api: &Api, namespace: &str, need: &Requirement) -> Result<NotReady> {
        let not_ready = async || {
            let survey = ReplicaClient::viewer(api, namespace).survey("/hosts").await?;
            need.not_ready(api, &survey, endpoints::all_cached(api).await?).await
        };
        if self.force {
            let left = not_ready().await.inspect_err(|error| eprintln!("Warning: {error:#}.")).unwrap_or_default();
            describe(&left).iter().for_each(|line| eprintln!("Warning: left behind: {}.", printable(line)));
            return Ok(left);
        }
        let obstacle = async || {
            let lines = Vec::from_iter(describe(&not_ready().await?).iter().map(|line| printable(line)));
            let advice = "bring them up to date, revoke them, or give --force";
            Ok((!lines.is_empty()).then(|| format!("these are not ready ({}): {advice}", lines.join(" | "))))
        };
        self.pass(obstacle).await.map(|()| NotReady::new())
    }
}

/// One line for each, up to a limit.
pub fn describe(not_ready: &NotReady) -> Vec<String> {
    let lines = not_ready.iter().take(MAX_NAMED).map(|(name, why)| format!("{name}: {why}"));
    let more = not_ready.len().checked_sub(MAX_NAMED).filter(|more| *more > 0);
    lines.chain(more.map(|more| format!("and {more} more, which `servalctl status --json` lists"))).collect()
}

#[test]
fn a_string_holds_a_change_up_only_if_the_change_would_break_it() {
    for (pins, leaves_public, is_ready) in
        [("old", false, false), ("old new", false, true), ("front", false, true), ("", false, true), ("", true, false)]
    {
        let need = Requirement { trusted: vec!["old".into(), "new".into()], leaves_public, ..Requirement::default() };
        let trusts = Some(pins.split_whitespace().map(str::to_owned).collect());
        let printed = HostReport { endpoint: Some("https://a".into()), trusts, ..HostReport::default() };
        assert_eq!(need.lack_of_string(printed).is_none(), is_ready, "{pins:?} {leaves_public}");
    }
}
