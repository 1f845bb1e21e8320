//! Every scenario. The doc comments are the help text.

mod agent;
mod audit;
mod calico;
mod compare;
mod fanout;
mod felix;
mod flows;
mod front;
mod identities;
mod large;
mod loads;
mod pair;
mod remote;
mod replicas;
mod resume;
mod rounds;
mod scale;
mod scope;
mod side_by_side;
mod sizing;
mod soak;
mod stall;
mod stragglers;
mod trial;

use anyhow::Result;

use crate::{figures::Figures, testbed};

#[derive(Debug, clap::Subcommand)]
pub enum Scenario {
    /// Hosts join, rest and get updates. Every host's content is then checked.
    Fanout(fanout::FanoutArgs),
    /// Two drivers, or two builds of the gateway, side by side.
    Pair(pair::PairArgs),
    /// What each host costs at several sizes of fleet, in interleaved rounds.
    Scale(scale::ScaleArgs),
    /// The bytes that a resume on a fresh replica moves, as more and more keys have changed.
    Resume(testbed::TestbedArgs),
    /// Of three replicas one is killed, then all are rolled, with changes flowing.
    Failover(testbed::FleetSizeArgs),
    /// Two replicas become four.
    Rebalance(testbed::FleetSizeArgs),
    /// A tenth of the hosts stop reading. With `--stragglers`, all do, and then read again at once.
    Stall(stall::StallArgs),
    /// Keys and connections come and go for a long time.
    Soak(soak::SoakArgs),
    /// A burst of updates on a large store, with a snapshot built in the middle of it.
    Large(large::LargeArgs),
    /// The memory and idle CPU of a real agent.
    Agent(agent::AgentArgs),
    /// Token reviews, watches and uploads, against a real API server.
    Front(front::FrontArgs),
    /// The API server's load from hosts with accounts of their own, and the time to revoke one.
    Identities(identities::IdentitiesArgs),
    /// Real Typha against the gateway, whose hosts have credentials of their own, in interleaved rounds.
    Compare(compare::CompareArgs),
    /// The whole stream against the scoped stream, on a synthetic cluster with pods, in interleaved rounds.
    Scope(scope::ScopeArgs),
    /// The same two streams under the loads that are hardest on scopes.
    Loads(loads::LoadsArgs),
    /// Every host is asked for its flows while policy changes, in rounds with a rest between them.
    Flows(flows::FlowsArgs),
    /// The time and memory of `servalctl exposure` and `servalctl diff`, and the latency of broadcasts meanwhile.
    Audit(audit::AuditArgs),
    /// The process that `audit` starts for each command.
    #[command(hide = true)]
    Auditor(audit::AuditorArgs),
    /// 100,000 hosts over several replicas join, rest, take changes, and lose a replica.
    Sizing(sizing::SizingArgs),
    /// One of the processes that `sizing` starts for its hosts.
    #[command(hide = true)]
    Generator(sizing::GeneratorArgs),
    /// The whole stream and the scoped stream for one real agent and real Felix, behind real Typha. It needs root.
    Felix(felix::FelixArgs),
    /// Hosts against a deployed gateway. Run it on several machines, and merge their reports.
    Remote(remote::RemoteArgs),
    /// One report from several of `remote --json`.
    Merge(remote::MergeArgs),
}

impl Scenario {
    pub fn run(&self) -> Result<Figures> {
        match self {
            Self::Fanout(settings) => fanout::run(settings),
            Self::Pair(settings) => pair::run(settings),
            Self::Scale(settings) => scale::run(settings),
            Self::Resume(settings) => resume::run(settings),
            Self::Failover(size) => replicas::failover(size),
            Self::Rebalance(size) => replicas::rebalance(size),
            Self::Stall(settings) => stall::run(settings),
            Self::Soak(settings) => soak::run(settings),
            Self::Large(settings) => large::run(settings),
            Self::Agent(settings) => agent::run(settings),
            Self::Front(settings) => front::run(settings),
            Self::Identities(settings) => identities::run(settings),
            Self::Compare(settings) => compare::run(settings),
            Self::Scope(settings) => scope::run(settings),
            Self::Loads(settings) => loads::run(settings),
            Self::Flows(settings) => flows::run(settings),
            Self::Audit(settings) => audit::run(settings),
            Self::Auditor(settings) => audit::audit(settings),
            Self::Sizing(settings) => sizing::run(settings),
            Self::Generator(settings) => sizing::generate(settings),
            Self::Felix(settings) => felix::run(settings),
            Self::Remote(settings) => remote::run(settings),
            Self::Merge(reports) => remote::merge(reports),
        }
    }
}
