//! `servalctl group`.

mod bounds;
mod string;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use serval_cli::printable;
use serval_fleet::group::{BAD_NAME, HostGroup, HostGroupSpec};
use serval_k8s::{
    api::{Api, ApiFailure, Verb},
    kinds, object,
};
use serval_plan::{address::is_dns_name, mode::GatewayFeature, names};

use self::bounds::Bounds;
use super::join_target;
use crate::{
    cluster::connect,
    output::{OutputFormat, list, print},
    table, yaml,
};

const NOT_INSTALLED: &str = "groups are not installed: apply the output of `servalctl manifests --host-groups`";

#[derive(Debug, clap::Subcommand)]
pub enum GroupCommand {
    /// Make a group, and print the string with which any number of machines can join it.
    ///
    /// For a group that exists and is as given, it prints the same string again.
    Create(Box<CreateGroup>),

    /// Print a group's string, and make one if the group was applied from a file and has none yet.
    String(NamedGroup),

    /// Replace a group's string. The old one stops working at once, and hosts that have joined stay.
    Rotate(NamedGroup),

    /// List the groups.
    List(OutputFormat),

    /// Delete a group, so that no more machines can join. Its hosts stay, and are no longer removed when they are gone.
    Delete(DeleteGroup),
}

#[derive(Debug, clap::Args)]
pub struct CreateGroup {
    #[command(flatten)]
    bounds: Bounds,

    /// Change a group that differs from what is given. Its string and the hosts that have joined stay as they are.
    #[arg(long, env = "SERVAL_UPDATE")]
    update: bool,

    /// Print the HostGroup, which holds no secret, and ask no cluster.
    #[arg(long, env = "SERVAL_DRY_RUN")]
    dry_run: bool,

    #[command(flatten)]
    named: NamedGroup,
}

#[derive(Debug, clap::Args)]
pub struct NamedGroup {
    /// The group's name.
    #[arg(value_parser = name)]
    name: String,

    #[command(flatten)]
    format: OutputFormat,

    #[command(flatten)]
    target: join_target::JoinFlags,
}

#[derive(Debug, clap::Args)]
pub struct DeleteGroup {
    /// The group's name.
    #[arg(value_parser = name)]
    name: String,

    /// Succeed even if there is no such group.
    #[arg(long, env = "SERVAL_IGNORE_NOT_FOUND")]
    ignore_not_found: bool,

    #[command(flatten)]
    format: OutputFormat,
}

fn name(text: &str) -> Result<String, &'static str> {
    let is_valid = is_dns_name(text) && !text.contains('.') && text.len() <= 63;
    // Kubernetes makes an account of that name in every namespace.
    if text == "default" {
        Err("a group cannot be named default")
    } else {
        is_valid.then(|| text.to_owned()).ok_or(BAD_NAME)
    }
}

impl GroupCommand {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Create(create) => create.run().await,
            Self::String(named) => named.run(false).await,
            Self::Rotate(named) => named.run(true).await,
            Self::List(format) => print_all(&connect().await?, format).await,
            Self::Delete(delete) => delete.run(&connect().await?).await,
        }
    }
}

fn explain(failure: ApiFailure) -> anyhow::Error {
    if failure.code == Some(404) { anyhow::anyhow!(NOT_INSTALLED) } else { failure.into() }
}

async fn find(api: &Api, name: &str) -> Result<Option<HostGroup>> {
    let found = api.look_up(&kinds::HOST_GROUP.named(name)).await.map_err(explain)?;
    Ok(found.as_ref().map(object::parse).transpose()?)
}

impl CreateGroup {
    async fn run(&self) -> Result<()> {
        let NamedGroup { name, format, .. } = &self.named;
        let key = kinds::HOST_GROUP.named(name);
        let fresh = HostGroup::new(name, self.bounds.applied_to(HostGroupSpec::default(), true));
        if self.dry_run {
            let object = object::to_json(&fresh);
            return print(&if format.json { table::json(&object) } else { yaml::print(&[object])? });
        }
        let api = &connect().await?;
        let target = self.named.target(api).await?;
        let (group, outcome) = match find(api, name).await? {
            None => (object::parse(&api.write(Verb::Create, &key, &fresh).await?)?, "Made"),
            Some(stored) => {
                let wanted =
                    HostGroup { spec: self.bounds.applied_to(stored.spec.clone(), self.update), ..stored.clone() };
                let differences = bounds::differences(&stored.spec, &wanted.spec);
                if differences.is_empty() {
                    (stored, "Kept")
                } else if self.update {
                    (object::parse(&api.write(Verb::Replace, &key, &wanted).await?)?, "Changed")
                } else {
                    bail!("the group {name} differs ({}); --update applies that", printable(&list(differences)));
                }
            }
        };
        let (string, is_new) = string::get(api, &group, target, false).await?;
        self.named.report(&format!("{outcome} the group {name}"), &string.to_string(), is_new || outcome != "Kept")
    }
}

impl NamedGroup {
    async fn run(&self, replace: bool) -> Result<()> {
        let (api, name) = (&connect().await?, &self.name);
        let group = find(api, name).await?.with_context(|| format!("there is no group {name}"))?;
        let (string, is_new) = string::get(api, &group, self.target(api).await?, replace).await?;
        let what = if is_new { "has a new string" } else { "keeps its string" };
        self.report(&format!("The group {name} {what}"), &string.to_string(), is_new)
    }

    async fn target(&self, api: &Api) -> Result<join_target::JoinTarget> {
        let target = self.target.find(api).await?;
        target.mode.require(GatewayFeature::Groups)?;
        Ok(target)
    }

    fn report(&self, what: &str, string: &str, changed: bool) -> Result<()> {
        if self.format.json {
            return print(&table::json(&json!({"group": self.name, "changed": changed, "joinString": string})));
        }
        eprintln!("{what}.\nOn each machine, give this to `serval-agent join`:");
        print(&format!("{string}\n"))
    }
}

impl DeleteGroup {
    async fn run(&self, api: &Api) -> Result<()> {
        let name = &self.name;
        let found = find(api, name).await?;
        // First, so that the string is dead when this returns.
        string::end(api, name).await?;
        match &found {
            Some(group) => api.delete(&kinds::HOST_GROUP.named(name), group.metadata.uid.clone()).await?,
            None => ensure!(self.ignore_not_found, "there is no group {name}"),
        }
        let selector = format!("{}={name}", names::GROUP_LABEL);
        let left = api.count(kinds::SERVICE_ACCOUNT, Some(names::HOSTS_NAMESPACE), &selector).await?;
        if found.is_some() {
            self.format.say(&format!("Deleted the group {name}."))?;
        }
        if left > 0 {
            eprintln!("Its {left} hosts stay. `servalctl revoke -l {selector} --delete-endpoint` removes them.");
        }
        self.format.conclude(json!({"group": name, "changed": found.is_some(), "hostsLeft": left}), Ok(()))
    }
}

async fn print_all(api: &Api, format: OutputFormat) -> Result<()> {
    let mut groups = Vec::<HostGroup>::new();
    api.list(kinds::HOST_GROUP, None, "", |group| groups.push(group)).await.map_err(explain)?;
    let name = |group: &HostGroup| group.metadata.name.clone().unwrap_or_default();
    let state = |HostGroup { spec, status, .. }: &HostGroup| match status.as_ref().and_then(|status| status.hosts) {
        _ if spec.has_expired(Timestamp::now()) => "Expired",
        Some(hosts) if hosts >= spec.max_hosts() => "Full",
        _ => "Open",
    };
    let entry = |it: &HostGroup| json!({"group": name(it), "state": state(it), "spec": it.spec, "status": it.status});
    let cells = |group: &HostGroup| {
        let (spec, status) = (&group.spec, group.status.clone().unwrap_or_default());
        let labels = Vec::from_iter(spec.labels.iter().flatten().map(|(name, value)| format!("{name}={value}")));
        [
            name(group),
            state(group).to_owned(),
            format!("{}/{}", status.hosts.map_or("?".to_owned(), |hosts| hosts.to_string()), spec.max_hosts()),
            spec.name_pattern().to_owned(),
            spec.cidrs.join(","),
            labels.join(","),
            spec.expires.clone().unwrap_or_default(),
            spec.remove_after.clone().unwrap_or_default(),
            status.removal_paused.map(|why| format!("removal is paused: {why}")).unwrap_or_default(),
        ]
    };
    let header = ["GROUP", "STATE", "HOSTS", "NAMES", "RANGES", "LABELS", "EXPIRES", "EPHEMERAL", "NOTE"];
    let result = json!({"groups": Vec::from_iter(groups.iter().map(entry))});
    format.show(&result, || table::of(header, groups.iter().map(cells)))
}
