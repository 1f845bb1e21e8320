//! The flags of `loads`.

use std::num::{NonZeroU32, NonZeroUsize};

use crate::scenarios::trial::TrialArgs;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum LoadKind {
    /// 5,000 hosts admit each other, and many of their endpoints get a label in one message from Typha.
    Bulk,
    /// The same in messages of 100, as Typha sends them by default.
    BulkMessages,
    /// An edit brings every HostEndpoint into the scope of each of 10,000 hosts.
    Widen,
    /// One host reads a large scope over a slow link, while 25 pods that it selects start each second.
    Slow,
    /// A namespace's user writes ten huge policies and relabels 60 pods, while one of 320 hosts is due a deny.
    Tenant,
    /// Half of 320 hosts have very many selectors, each of which selects the 60 pods that are relabelled.
    Selectors,
    /// 20 hosts join a cluster with few Nodes, and one with many.
    Nodes,
    /// Changes for a few of 1,000 hosts, on a scoped gateway with many threads and on one with one.
    Threads,
}

#[derive(Debug, clap::Args)]
pub struct LoadsArgs {
    /// The loads to run. By default all of them.
    #[arg(value_name = "LOAD")]
    pub(super) loads: Vec<LoadKind>,

    /// Each round runs both cases of a load, and starts with the other.
    #[arg(long, env = "SERVAL_LOADTEST_ROUNDS", default_value = "2")]
    pub(super) rounds: NonZeroUsize,

    /// Hosts, in place of each load's own number. `slow` always has one.
    #[arg(long, env = "SERVAL_LOADTEST_HOSTS")]
    hosts: Option<NonZeroUsize>,

    /// Pods in the cluster, beside those that a load adds.
    #[arg(long, env = "SERVAL_LOADTEST_PODS", default_value_t = 2000)]
    pub(super) pods: usize,

    /// For `bulk` and `bulk-messages`: the HostEndpoints that get a label.
    #[arg(long, env = "SERVAL_LOADTEST_LABELLED", default_value = "3000")]
    pub(super) labelled: NonZeroUsize,

    /// For `slow`: the size of the scope once it is compressed, in kB.
    #[arg(long, env = "SERVAL_LOADTEST_SCOPE_KB", default_value = "5000")]
    pub(super) scope_kb: NonZeroU32,

    /// For `slow`: the speed of the link, in kbit/s.
    #[arg(long, env = "SERVAL_LOADTEST_LINK_KBITS", default_value = "512")]
    pub(super) link_kbits: NonZeroU32,

    /// For `tenant`: the peers of each policy.
    #[arg(long, env = "SERVAL_LOADTEST_PEERS", default_value = "6000")]
    pub(super) peers: NonZeroUsize,

    /// For `selectors`: each number of selectors in use.
    #[arg(long, env = "SERVAL_LOADTEST_SELECTORS", value_name = "N,..", value_delimiter = ',')]
    #[arg(default_value = "20000,100000")]
    pub(super) selectors: Vec<NonZeroUsize>,

    /// For `nodes`: each number of Nodes, of at least 100.
    #[arg(long, env = "SERVAL_LOADTEST_NODES", value_name = "N,..", value_delimiter = ',', default_value = "100,5000")]
    #[arg(value_parser = clap::value_parser!(u32).range(100..=100_000))]
    pub(super) nodes: Vec<u32>,

    /// For `threads`: the workers of the gateway that has many. They share one core.
    #[arg(long, env = "SERVAL_LOADTEST_THREADS", default_value = "8", value_parser = clap::value_parser!(u16).range(2..))]
    pub(super) threads: u16,

    /// For `threads`: the hosts that each change concerns.
    #[arg(long, env = "SERVAL_LOADTEST_CONCERNED", default_value = "4", value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub(super) concerned: u16,

    /// For `threads`: the changes that each gateway gets in a round, at 50 a second.
    #[arg(long, env = "SERVAL_LOADTEST_UPDATES", default_value = "500")]
    pub(super) updates: NonZeroU32,

    #[command(flatten)]
    pub(super) trial: TrialArgs,
}

impl LoadsArgs {
    pub(super) fn hosts_or(&self, default: usize) -> usize {
        self.hosts.map_or(default, NonZeroUsize::get)
    }
}
