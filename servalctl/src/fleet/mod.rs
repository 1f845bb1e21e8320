//! `servalctl`'s commands for hosts. They run with the rights of whoever calls them.

mod change;
mod edit;
mod enroll;
mod explain;
mod group;
mod hosts;
mod inspector;
mod join_target;
mod list;
pub(crate) mod output;
mod policies;
mod register;
mod revoke;
mod roster;
mod rotate;
mod router;
mod selector;
mod status;
pub(crate) mod table;
mod wait;

use std::io::{ErrorKind, Write};

use anyhow::{Context, Result};
use k8s_openapi::api::rbac::v1::ClusterRoleBinding;
use serval_k8s::{api::Api, kinds, object::Object, runtime};
use serval_plan::{names, site};

/// Hosts at a time. kube-controller-manager's rate limit is the bound on a long list, not this.
const PARALLEL: usize = 8;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Give a host an identity of its own, and print the string that it joins with.
    Enroll(Box<enroll::Enroll>),

    /// Manage groups, through which machines enroll themselves.
    #[command(subcommand)]
    Group(group::Group),

    /// Close hosts all over: on every interface, and for what they forward, they drop whatever no policy allows.
    Close(edit::Close),

    /// Open hosts, so that they pass whatever no policy selects.
    Open(edit::Open),

    /// Set or remove labels of hosts, and leave their other labels alone.
    Label(edit::Label),

    /// Delete hosts' identities, which closes their tunnels and fails their requests.
    Revoke(revoke::Revoke),

    /// Give hosts new credentials. Each old one works until its host has fetched the new.
    Rotate(rotate::Rotate),

    /// List the hosts that are connected to any replica, and those that should be.
    Hosts(hosts::Hosts),

    /// Sum up the install. The exit code is 1 if it is unavailable or degraded, or if any host is unhealthy.
    Status(status::Status),

    /// Say whether policy allows a connection, and why.
    ///
    /// The exit code is 0 if the connection is allowed, 3 if it is denied, and 4 if that cannot be known.
    Explain(explain::Explain),

    /// List the policies that apply to a host, in the order in which a packet meets them.
    Policies(policies::Policies),

    /// Wait until every connected host's Felix has all that the API server holds now.
    Wait(wait::Wait),

    /// Change the CA that hosts trust, in stages, under a running fleet.
    #[command(subcommand)]
    Ca(change::Ca),

    /// Manage the endpoints that spec.endpoint has had.
    #[command(subcommand)]
    Endpoint(change::Endpoint),
}

impl Command {
    pub fn run(self) -> Result<()> {
        runtime::block_on(async {
            match self {
                Self::Enroll(enroll) => enroll.run().await,
                Self::Group(group) => group.run().await,
                Self::Close(close) => close.run().await,
                Self::Open(open) => open.run().await,
                Self::Label(label) => label.run().await,
                Self::Revoke(revoke) => revoke.run(&connect().await?).await,
                Self::Rotate(rotate) => rotate.run(&connect().await?).await,
                Self::Hosts(hosts) => hosts.run(&connect().await?).await,
                Self::Status(status) => status.run(&connect().await?).await,
                Self::Explain(explain) => explain.run(&connect().await?).await,
                Self::Policies(policies) => policies.run(&connect().await?).await,
                Self::Ca(ca) => ca.run(&connect().await?).await,
                Self::Endpoint(endpoint) => endpoint.run(&connect().await?).await,
                Self::Wait(wait) => wait.run(&connect().await?).await,
            }
        })
    }
}

async fn connect() -> Result<Api> {
    Api::connect_with_retries(names::CLI).await
}

#[derive(Debug, clap::Args)]
struct Location {
    /// Where Typha runs, and so the gateway [default: where the install put the gateway's service account]
    #[arg(long, env = "SERVAL_TYPHA_NAMESPACE", value_parser = site::name)]
    typha_namespace: Option<String>,
}

impl Location {
    async fn namespace(&self, api: &Api) -> Result<String> {
        if let Some(namespace) = &self.typha_namespace {
            return Ok(namespace.clone());
        }
        let key = kinds::CLUSTER_ROLE_BINDING.named(names::GATEWAY);
        let binding = api.get(&key).await.context("cannot find the gateway's namespace; give --typha-namespace")?;
        let binding: ClusterRoleBinding =
            binding.context("Serval is not installed here: apply the output of `servalctl manifests`")?;
        let namespace = binding.subjects.into_iter().flatten().next().and_then(|account| account.namespace);
        namespace.with_context(|| format!("{key} names no service account; give --typha-namespace"))
    }
}

/// Writes to standard output. A reader that has left is no fault.
pub fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Why a HostEndpoint is not put on `*` unasked in legacy mode, where the agent cannot add the rules that spare loopback.
const LEGACY_LOOPBACK: &str = "in legacy mode, policy on '*' also filters the host's traffic to itself";

async fn is_in_legacy_mode(api: &Api) -> Result<bool> {
    let resource = api.get::<Object>(&kinds::NON_CLUSTER_HOST.named(names::RESOURCE)).await;
    let resource = resource.context("cannot tell whether hosts use the gateway")?;
    Ok(resource.is_some_and(|it| it.data["spec"]["typhaEndpoint"].as_str().is_some_and(|typha| !typha.is_empty())))
}
