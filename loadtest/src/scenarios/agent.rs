//! What a real agent costs its host.

use std::{fs, thread::sleep, time::Duration};

use anyhow::{Context, Result};
use serval_tls::{Bundle, KeyPair, PeerName, Verifier};

use crate::{
    figures::Figures,
    fleet::{FleetPlan, FleetTarget, SimulatedFleet},
    progress,
    testbed::{self, Testbed},
    usage::{MIB, Usage},
};

const CHANGES_A_SECOND: u32 = 20;

#[derive(Debug, clap::Args)]
pub struct AgentArgs {
    /// How long to wait first. Where no connections are tracked, an agent pings a new Felix often for up to 62s.
    #[arg(long, env = "SERVAL_LOADTEST_WARM_UP", default_value = "65s", value_parser = serval_cli::duration)]
    warm_up: Duration,

    /// How long it idles.
    #[arg(long, env = "SERVAL_LOADTEST_REST", default_value = "60s", value_parser = serval_cli::duration)]
    rest: Duration,

    /// How long it then takes in 20 changes a second, while what it writes to disk is counted [default: not at all]
    #[arg(long, env = "SERVAL_LOADTEST_CHURN", value_parser = serval_cli::duration)]
    churn: Option<Duration>,

    #[command(flatten)]
    testbed: testbed::TestbedArgs,
}

pub fn run(settings: &AgentArgs) -> Result<Figures> {
    let mut testbed = Testbed::new(&settings.testbed)?;
    let first = testbed.gateway(&[])?;
    let (agent, address) = testbed.launcher.agent(&first, testbed.launcher.dir.path())?;
    let state = testbed.launcher.dir.path().join("state");

    // A stand-in for Felix, with the settings that the agent wrote.
    let variables = fs::read_to_string(state.join("felix.env"))?;
    let value = |name: &str| {
        let found = variables.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        found.map(|value| value.trim_matches('"')).with_context(|| format!("felix.env has no {name}"))
    };
    let file = |name| anyhow::Ok(fs::read_to_string(value(name)?)?);
    let verifier =
        Verifier::peer(Bundle::from_pem(&file("FELIX_TYPHACAFILE")?)?, PeerName::common_name(value("FELIX_TYPHACN")?));
    let keys = KeyPair::from_pem(&file("FELIX_TYPHACERTFILE")?, &file("FELIX_TYPHAKEYFILE")?)?;
    let target = FleetTarget::direct([address], serval_tls::client_config(verifier, Some(&keys)))?;
    let plan = FleetPlan { reconnects: false, ..FleetPlan::felixes(1) };
    let felix = SimulatedFleet::start(target, testbed.workload.catalog.clone(), plan)?;
    testbed.settle(&felix)?;

    // So that its memory is that of an agent that has been through a resume.
    let port = first.https.port().to_string();
    drop(first);
    testbed.flow(100, Duration::from_secs(1));
    let second = testbed.gateway(&[("SERVAL_PORT", &port)])?;
    progress::wait("the agent's resume", 1, || Ok(second.metric("streams_synced_total")? as u64))?;
    let (mut figures, usage) = (testbed.figures(1, &second)?, Usage::of(agent.id()));
    figures.converged(testbed.settle(&felix)?, 1);

    sleep(settings.warm_up);
    eprintln!("{:<16} {:?}", "resting", settings.rest);
    let percent = 100.0 * usage.cores_over(settings.rest)?;
    figures.add("idle_cpu_percent", "The agent's CPU at rest", percent, "% of a core");
    if let Some(time) = settings.churn {
        eprintln!("{:<16} {time:?}", "changing");
        let before = usage.disk_bytes_written()?;
        testbed.flow(CHANGES_A_SECOND, time);
        figures.require(testbed.settle(&felix)? == 1, "the stand-in for Felix missed a change".to_owned());
        let written = (usage.disk_bytes_written()? - before) / MIB;
        figures.add("written_mib", "What it wrote to disk during the changes", written, "MiB");
    }
    figures.add("copy_mib", "Its stored copy", fs::metadata(state.join("policy"))?.len() as f64 / MIB, "MiB");
    figures.add("rss_mib", "Its RSS", usage.rss_mib()?, "MiB");
    figures.add("peak_rss_mib", "Its peak RSS", usage.peak_rss_mib()?, "MiB");
    Ok(figures)
}
