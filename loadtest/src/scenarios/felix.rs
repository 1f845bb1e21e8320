//! What the whole stream and the scoped stream cost one real host: real Typha, the gateway, the agent and real Felix.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    path::Path,
    process::Command,
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::thread::UnshareFlags;

use super::{
    calico::{self, CalicoCluster},
    rounds::{Cell, RoundsTable},
};
use crate::{
    figures::Figures,
    gateway::{GatewayProcess, StreamScope},
    layout::{APPS, GROUP, host_address},
    process::Process,
    usage::Usage,
};

/// For Felix to finish with the last change, and to collect its garbage.
const SETTLE: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct FelixArgs {
    #[command(flatten)]
    cluster: calico::CalicoArgs,

    /// New pods a second. The oldest ends as each starts.
    #[arg(long, env = "SERVAL_LOADTEST_RATE", default_value = "20")]
    rate: NonZeroU32,

    /// How long pods come and go. At 20 a second, the host's app gets a new one every 25s.
    #[arg(long, env = "SERVAL_LOADTEST_CHURN", default_value = "50s", value_parser = serval_cli::duration)]
    churn: Duration,

    /// Each round runs both streams, and starts with another.
    #[arg(long, env = "SERVAL_LOADTEST_ROUNDS", default_value = "3")]
    rounds: NonZeroUsize,
}

fn shell(script: &str) -> Result<String> {
    let output = Command::new("sh").args(["-ec", script]).output()?;
    ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn run(settings: &FelixArgs) -> Result<Figures> {
    // Felix rewrites the firewall. All that this thread starts from here on is in the new namespace.
    #[expect(deprecated, reason = "it is unsound only for a descriptor table")]
    rustix::thread::unshare(UnshareFlags::NEWNET).context("making a network namespace, which needs root")?;
    shell("ip link set lo up; ip link add eth0 up type veth peer name peer0")?;
    shell(&format!("ip link set peer0 up; ip address add {}/32 dev eth0", host_address(0)))?;
    let calico = CalicoCluster::start(&settings.cluster)?;
    let (_typha, address) = calico.start_typha()?;
    let table = RoundsTable::measure(&StreamScope::BOTH, settings.rounds, |scope| {
        let gateway = calico.launcher.gateway(address, StreamScope::BOTH[scope], &[])?;
        turn(settings, &calico, &gateway).map_err(|error| gateway.explain(error))
    })?;
    let calico::CalicoArgs { endpoints, pods, .. } = settings.cluster;
    Ok(table.report(format!("One host of {endpoints}, {pods} pods; medians of {} rounds", settings.rounds)))
}

fn turn(settings: &FelixArgs, calico: &CalicoCluster, gateway: &GatewayProcess) -> Result<Vec<Cell>> {
    let dir = tempfile::tempdir()?;
    let (agent, _) = calico.launcher.agent(gateway, dir.path())?;
    let variables = dir.path().join("state/felix.env");
    let mut felix = Process::start(&mut felix_command(&settings.cluster.calico_bin, &variables))?;

    // Its sets hold its group, and the pods of its app. The last Felix's sets are still there, so wait for a new pod.
    let firewall_is_current = || {
        let (wanted, pods) = (calico.pods_of_first_app(), calico.pods().len());
        let size = calico.layout.hosts.min(GROUP) + wanted.len();
        let current = felix.wait_for(|_| {
            let sets = shell("ipset save").ok()?;
            let members = sets.lines().filter_map(|line| line.strip_prefix("add cali40s:")?.split(' ').nth(1));
            let members = Vec::from_iter(members);
            let has_all = wanted.iter().all(|pod| members.contains(&pod.to_string().as_str()));
            (has_all && members.len() == size).then_some(())
        });
        current.with_context(|| format!("Felix's sets do not hold its group and one in {APPS} of {pods} pods"))
    };
    agent.wait_for_output("the host has no fault")?;
    firewall_is_current()?;
    let at_start = gateway.metric("stream_sent_bytes_total")?;
    calico.churn(settings.rate.get(), settings.churn)?;
    firewall_is_current()?;
    sleep(SETTLE);
    ensure!(
        felix.is_running(),
        "Felix exited: {}",
        felix.log().lines().rfind(|line| !line.contains("[INFO]")).unwrap_or_default()
    );
    let in_churn = gateway.metric("stream_sent_bytes_total")? - at_start;
    Ok(vec![
        ("kb_to_start", "Bytes to start, kB", at_start / 1e3),
        ("kb_in_churn", "Bytes while pods come and go, kB", in_churn / 1e3),
        ("felix_anonymous_mib", "Felix's anonymous memory, MiB", Usage::of(felix.id()).anonymous_mib()?),
        ("felix_rss_mib", "Felix's RSS, with its code, MiB", Usage::of(felix.id()).rss_mib()?),
        ("agent_rss_mib", "The agent's RSS, MiB", Usage::of(agent.id()).rss_mib()?),
    ])
}

/// Felix with the settings that the agent wrote, and with a `/run` and a `/var/lib` of its own.
fn felix_command(calico_bin: &Path, settings: &Path) -> Command {
    let script = "mount -t tmpfs none /run; mount -t tmpfs none /var/lib; mkdir /run/calico; . \"$1\"; exec \"$0\"";
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-aec", script]).arg(calico_bin.join("3.32/calico-felix")).arg(settings);
    command.env_clear().envs([
        ("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"),
        ("FELIX_USAGEREPORTINGENABLED", "false"),
        ("FELIX_LOGFILEPATH", "none"),
        ("FELIX_LOGSEVERITYSYS", "none"),
        // Those programs belong to the whole machine, not to a namespace.
        ("FELIX_DebugSkipCTLBCleanup", "true"),
        ("FELIX_XDPENABLED", "false"),
        ("FELIX_IPV6SUPPORT", "false"),
        ("FELIX_IPTABLESBACKEND", "legacy"),
        ("FELIX_NFTABLESMODE", "Disabled"),
    ]);
    command
}
