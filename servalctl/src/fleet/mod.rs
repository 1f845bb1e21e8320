//! `servalctl`'s commands for hosts. They run with the rights of whoever calls them.

mod assertions;
mod change;
mod diff;
mod edit;
mod enroll;
mod events;
mod explain;
mod exposure;
mod file_args;
mod flow_survey;
mod flows;
mod group;
mod host_reports;
mod host_rows;
mod hosts;
mod inspector;
mod join_target;
mod list;
mod live_store;
mod policies;
mod policy_input;
mod quarantine;
mod recommend;
mod revoke;
mod rotate;
mod router;
mod selector;
mod staged;
mod status;
mod stored_hosts;
mod stored_quarantines;
mod wait;

use anyhow::Result;

use crate::cluster::connect;

#[derive(Debug, clap::Subcommand)]
pub enum FleetCommand {
    /// Give a host an identity of its own, and print the string that it joins with.
    Enroll(Box<enroll::Enroll>),

    /// Manage groups, through which machines enroll themselves.
    #[command(subcommand)]
    Group(group::GroupCommand),

    /// Close hosts all over: on every interface, and for what they forward, they drop whatever no policy allows.
    Close(edit::CloseCommand),

    /// Open hosts, so that they pass whatever no policy selects.
    Open(edit::OpenCommand),

    /// Set or remove labels of hosts, and leave their other labels alone.
    Label(edit::LabelCommand),

    /// Cut a host off from everything but the gateway, and have every other host refuse it.
    ///
    /// It returns once the other connected hosts enforce that. The exit code is 1 if one has not confirmed in time.
    Quarantine(quarantine::QuarantineCommand),

    /// Delete hosts' identities, which closes their tunnels and fails their requests.
    Revoke(revoke::Revoke),

    /// Give hosts new credentials. Each old one works until its host has fetched the new.
    Rotate(rotate::Rotate),

    /// List the hosts that are connected to any replica, and those that should be.
    Hosts(hosts::HostsCommand),

    /// Sum up the install. The exit code is 1 if it is unavailable or degraded, or if any host is unhealthy.
    Status(status::StatusCommand),

    /// Say whether policy allows a connection, and why.
    ///
    /// The exit code is 0 if the connection is allowed, 3 if it is denied, and 4 if that cannot be known.
    Explain(explain::ExplainCommand),

    /// List every source that can reach every port of some hosts, and what admits it.
    ///
    /// It also lists the rules that can never decide, and the policies that select nothing. The exit code is 4 if the
    /// policy is too complex to judge in full.
    Exposure(Box<exposure::ExposureCommand>),

    /// Say who would gain and lose access to what if some files were applied, and which recorded flows would be cut.
    ///
    /// The exit code is 0 if no verdict changes, 3 if one does, 1 if a file is invalid, and 4 if none is known to change
    /// but some may.
    Diff(Box<diff::DiffCommand>),

    /// Check assertions on who reaches whom, which are kept in files beside the policies.
    ///
    /// The exit code is 0 if all hold, 3 if one fails, 4 if none fails and one cannot be known, and 1 if the files are not
    /// valid.
    Test(Box<assertions::TestCommand>),

    /// List the policies that apply to a host, in the order in which a packet meets them.
    Policies(policies::Policies),

    /// Show who talks to whom, as the hosts have counted it.
    ///
    /// The answer names the hosts that did not answer. The exit code is 1 if none did.
    Flows(Box<flows::FlowsCommand>),

    /// Print staged policies that allow the traffic that hosts have seen, with the evidence for each rule.
    Recommend(recommend::RecommendCommand),

    /// Wait until every connected host's Felix has all that the API server holds now.
    Wait(wait::Wait),

    /// Change the CA that hosts trust, in stages, under a running fleet.
    #[command(subcommand)]
    Ca(change::CaCommand),

    /// Manage the endpoints that spec.endpoint has had.
    #[command(subcommand)]
    Endpoint(change::EndpointCommand),
}

impl FleetCommand {
    pub fn run(self) -> Result<()> {
        serval_cli::block_on(async {
            match self {
                Self::Enroll(enroll) => enroll.run().await,
                Self::Group(group) => group.run().await,
                Self::Close(close) => close.run().await,
                Self::Open(open) => open.run().await,
                Self::Label(label) => label.run().await,
                Self::Quarantine(quarantine) => quarantine.run(&connect().await?).await,
                Self::Revoke(revoke) => revoke.run(&connect().await?).await,
                Self::Rotate(rotate) => rotate.run(&connect().await?).await,
                Self::Hosts(hosts) => hosts.run(&connect().await?).await,
                Self::Status(status) => status.run(&connect().await?).await,
                Self::Explain(explain) => explain.run(&connect().await?).await,
                Self::Exposure(exposure) => exposure.run().await,
                Self::Diff(diff) => diff.run().await,
                Self::Test(test) => test.run().await,
                Self::Policies(policies) => policies.run(&connect().await?).await,
                Self::Flows(flows) => flows.run(&connect().await?).await,
                Self::Ca(ca) => ca.run(&connect().await?).await,
                Self::Endpoint(endpoint) => endpoint.run(&connect().await?).await,
                Self::Recommend(recommend) => recommend.run(&connect().await?).await,
                Self::Wait(wait) => wait.run(&connect().await?).await,
            }
        })
    }
}
