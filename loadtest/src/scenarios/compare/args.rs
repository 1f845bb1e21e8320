//! The flags of `compare`.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    path::PathBuf,
    time::Duration,
};

use crate::scenarios::{calico, rounds::Rounds};

#[derive(Debug, clap::Args)]
// At the default spacing, six changes fit between two pings.
#[command(mut_arg("updates", |updates| updates.default_value("6")))]
pub struct CompareArgs {
    /// Hosts, each with a connection of its own. The gateway's also have a ServiceAccount and a token each.
    #[arg(long, env = "SERVAL_LOADTEST_HOSTS", default_value = "10000")]
    pub(super) hosts: NonZeroUsize,

    #[command(flatten)]
    pub(super) cluster: calico::CalicoArgs,

    #[command(flatten)]
    pub(super) rounds: Rounds,

    /// The time between two changes that one host gets. It is the same for every server, because TCP acknowledges differently after a pause.
    #[arg(long, env = "SERVAL_LOADTEST_SPACING", default_value = "1500ms", value_parser = serval_cli::duration)]
    pub(super) spacing: Duration,

    /// Changes in the burst, at 50 a second.
    #[arg(long, env = "SERVAL_LOADTEST_BURST", default_value = "300")]
    pub(super) burst: NonZeroU32,

    /// Changes in each round that go to both drivers side by side.
    #[arg(long, env = "SERVAL_LOADTEST_SIDE_BY_SIDE", value_name = "CHANGES", default_value = "40")]
    pub(super) side_by_side: NonZeroU32,

    /// How long 20 pods a second start, and as many end.
    #[arg(long, env = "SERVAL_LOADTEST_CHURN", default_value = "5s", value_parser = serval_cli::duration)]
    pub(super) churn: Duration,

    /// Bare broadcasters, built from benches/baselines. The first is the floor.
    #[arg(long, env = "SERVAL_LOADTEST_BASELINES", value_name = "FILE,..", value_delimiter = ',')]
    pub(super) baselines: Vec<PathBuf>,

    /// Also measure the whole stream on these drivers, and with both, the two side by side. Scopes run on the first.
    #[arg(long, env = "SERVAL_LOADTEST_DRIVERS", value_delimiter = ',', value_parser = ["uring", "epoll"])]
    pub(super) drivers: Vec<String>,

    /// Where to write a chart of the ratios.
    #[arg(long, env = "SERVAL_LOADTEST_SVG", value_name = "FILE")]
    pub(super) svg: Option<PathBuf>,
}
