//! `servalctl enroll`. It checks every host before it makes anything, and a second run changes only what it says.

mod endpoint;
mod identity;
mod report;

use std::{cell::Cell, collections::BTreeMap, net::IpAddr, path::PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serval_fleet::{
    account::{self, HostAccount, ObjectRole},
    endpoints,
    parallel::PARALLEL,
};
use serval_k8s::{
    api::Api,
    kinds::{self, Kind},
    object::MetadataOnly,
};
use serval_plan::mode::Mode;

use self::{
    endpoint::{EndpointChange, IfBare, Neighbours},
    identity::JoinOptions,
    report::{EnrollReport, Enrolled},
};
use super::{
    events,
    join_target::{self, JoinTarget},
    list::{self, GivenHost, LabelColumn, ListReader},
    router::RouterFlags,
};
use crate::{cluster, output::OutputFormat};

#[derive(Debug, clap::Args)]
pub struct Enroll {
    /// The host's name. Enrolling it again keeps its identity and replaces its join string.
    #[arg(value_parser = account::host_name, required_unless_present = "file", conflicts_with = "file")]
    host: Option<String>,

    /// A list of hosts, or - for standard input: one name a line, or CSV with the columns host, interface, addresses,
    /// labels, deny, router and floating. The output is CSV of host and join string.
    #[arg(long, short, env = "SERVAL_FILE")]
    file: Option<PathBuf>,

    /// Columns of the list whose cells become labels. The key is the column's name in lower case, unless one is given.
    #[arg(long, env = "SERVAL_LABEL_COLUMN", value_name = "COLUMN[=KEY]", value_delimiter = ',', requires = "file")]
    #[arg(value_parser = list::label_column)]
    label_column: Vec<LabelColumn>,

    /// The interface that policy applies to; '*' is all of them. In a list, for the rows that name none [default: '*'
    /// for a new HostEndpoint]
    #[arg(long, env = "SERVAL_INTERFACE", value_name = "NAME", value_parser = list::interface)]
    interface: Option<String>,

    /// The HostEndpoint's addresses, by which policy on other endpoints matches the host.
    #[arg(long, env = "SERVAL_ADDRESS", value_name = "IP", value_delimiter = ',', value_parser = list::address)]
    #[arg(conflicts_with = "file")]
    address: Vec<IpAddr>,

    /// Further addresses, which move between hosts. Several hosts may have the same one.
    #[arg(long, env = "SERVAL_FLOATING", value_name = "IP", value_delimiter = ',', value_parser = list::address)]
    floating: Vec<IpAddr>,

    /// Take all floating addresses away.
    #[arg(long, env = "SERVAL_NO_FLOATING", conflicts_with = "floating")]
    no_floating: bool,

    /// Labels for the HostEndpoint.
    #[arg(long, env = "SERVAL_LABEL", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = list::free_label)]
    label: Vec<(String, String)>,

    /// Leave out the profile projectcalico-default-allow, so that the host drops whatever no policy allows. Unless it
    /// is a router, that includes what it forwards, such as containers' published ports.
    #[arg(long, env = "SERVAL_DENY")]
    deny: bool,

    /// Give that profile to a HostEndpoint that lacks it, and let it forward again. A new one has it unless --deny is given.
    #[arg(long, env = "SERVAL_ALLOW", conflicts_with = "deny")]
    allow: bool,

    #[command(flatten)]
    router: RouterFlags,

    /// Make no HostEndpoint, because you make the host's own. In a list, for the rows that give only a name.
    #[arg(long, env = "SERVAL_NO_ENDPOINT")]
    #[arg(conflicts_with_all = ["interface", "address", "floating", "label", "deny", "allow", "router"])]
    no_endpoint: bool,

    /// Change a HostEndpoint that differs from what is given. Without this, a difference is an error.
    #[arg(long, env = "SERVAL_UPDATE")]
    update: bool,

    #[command(flatten)]
    joining: JoinOptions,

    /// Print the hosts as they were read, and ask no cluster.
    #[arg(long, env = "SERVAL_DRY_RUN")]
    dry_run: bool,

    #[command(flatten)]
    format: OutputFormat,

    #[command(flatten)]
    target: join_target::JoinFlags,
}

impl Enroll {
    pub async fn run(&self) -> Result<()> {
        let hosts = self.hosts()?;
        if self.dry_run {
            return report::print_as_read(&hosts, self.format);
        }
        let api = &cluster::connect().await?;
        let target = &self.target.find(api).await?;
        let steps = self.plan(api, &hosts, target.mode).await.context("nothing was made")?;
        let kind = if steps.iter().any(EndpointChange::writes) { Some(endpoints::writable(api).await?) } else { None };

        // After a failure no host is begun, and those under way are finished or undone.
        let (stopped, mut failure) = (Cell::new(false), None);
        let mut report = EnrollReport::new(self.format, self.file.as_ref().map(|_| hosts.len()));
        let begun = stream::iter(hosts.iter().zip(steps)).take_while(|_| std::future::ready(!stopped.get()));
        let results = begun.map(async |(host, step)| (host, self.enroll(api, target, kind, host, step).await));
        let mut results = results.buffered(PARALLEL);
        let mut changed = BTreeMap::<_, Vec<&str>>::new();
        while let Some((host, result)) = results.next().await {
            for event in result.iter().flat_map(Enrolled::events) {
                changed.entry(event).or_default().push(&host.name);
            }
            if let Err(error) = result.and_then(|enrolled| report.add(enrolled)) {
                stopped.set(true);
                failure.get_or_insert(error.context(host.place()));
            }
        }
        for ((change, detail), hosts) in changed {
            events::record(api, change, &hosts, detail).await;
        }
        report.finish(failure)
    }

    fn hosts(&self) -> Result<Vec<GivenHost>> {
        let defaults = GivenHost {
            name: self.host.clone().unwrap_or_default(),
            interface: self.interface.clone(),
            addresses: self.address.clone(),
            labels: self.label.iter().cloned().collect(),
            deny: (self.deny || self.allow).then_some(self.deny),
            router: self.router.given(),
            floating: (self.no_floating || !self.floating.is_empty()).then(|| self.floating.clone()),
            row: None,
        };
        let reading = ListReader { defaults, label_columns: &self.label_column, may_update: self.update };
        match &self.file {
            Some(path) => reading.file(path).context("nothing was made"),
            None => Ok(vec![reading.checked(reading.defaults.clone()).map_err(|error| anyhow!(error))?]),
        }
    }

    /// Finds what would go wrong before anything is made, and what is to become of each host's endpoint.
    async fn plan(&self, api: &Api, hosts: &[GivenHost], mode: Mode) -> Result<Vec<EndpointChange>> {
        let if_bare = if self.no_endpoint { IfBare::MakeNone } else { IfBare::CoverAll };
        let neighbours = Neighbours::find(api, hosts, if_bare).await?;
        let check = async |host: &GivenHost| {
            check(api, host, neighbours.step(host, if_bare)).await.with_context(|| host.place())
        };
        let mut steps: Vec<EndpointChange> = stream::iter(hosts).map(check).buffered(PARALLEL).try_collect().await?;
        for (host, step) in hosts.iter().zip(&mut steps) {
            let (EndpointChange::Create(endpoint), Some(objection)) = (step, mode.objection_to_all_interfaces()) else {
                continue;
            };
            if host.interface.is_none() && !endpoint.addresses.is_empty() {
                endpoint.interface = None;
            } else if endpoint.covers_all_interfaces() {
                eprintln!("Warning: {}: {objection}.", host.place());
            }
        }
        if !self.update {
            report::refuse_differences(hosts, &steps, self.format)?;
        }
        for warning in neighbours.taken_addresses(hosts, &steps) {
            eprintln!("Warning: {warning}.");
        }
        Ok(steps)
    }

    async fn enroll(
        &self,
        api: &Api,
        target: &JoinTarget,
        kind: Option<Kind>,
        host: &GivenHost,
        step: EndpointChange,
    ) -> Result<Enrolled> {
        let (account, is_new) = match HostAccount::find(api, &host.name).await? {
            Some(account) => (account, false),
            None => (HostAccount::create(api, &host.name, Default::default()).await?, true),
        };
        let made = async {
            let (credential, join) = identity::invite(&account, is_new, target, &self.joining).await?;
            // Last, because it is the one object that the account does not take with it.
            if let Some(kind) = kind {
                step.take(api, kind).await?;
            }
            anyhow::Ok(Enrolled { host: host.name.clone(), credential, join, step })
        };
        let made = made.await;
        if made.is_err() && is_new && account.delete().await.is_err() {
            return made.with_context(|| format!("left unfinished; enroll or revoke {} to mend that", host.name));
        }
        made
    }
}

/// Refuses a name that is taken. Returns `step`, unless that would open a host that has lost its endpoint, and so has
/// kept its rules.
async fn check(api: &Api, host: &GivenHost, step: Result<EndpointChange>) -> Result<EndpointChange> {
    let is_node = api.get::<MetadataOnly>(&kinds::NODE.named(&host.name)).await?.is_some();
    ensure!(!is_node, "the cluster has a Node of that name, whose policy the host would take for its own");
    let Some(account) = HostAccount::find(api, &host.name).await? else { return step };
    let is_a_hosts = ObjectRole::Host.is_role_of(&account.metadata);
    ensure!(is_a_hosts, "its ServiceAccount exists and was not made by enroll: revoke it first");
    if !host.describes_endpoint() {
        return Ok(EndpointChange::None);
    }
    let would_open = matches!(step, Ok(EndpointChange::Create(_))) && host.deny.is_none();
    ensure!(
        !(would_open && account.credentials().await?.current().is_some() && !account.awaits_join().await?),
        "it has joined and has no HostEndpoint, so it may be closed, and a new one would open it: give --deny or --allow"
    );
    step
}
