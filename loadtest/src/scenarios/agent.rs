//! What a real agent costs its host.

use std::{
    fs,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serval_protocol::message::Compression;
use serval_tls::{Bundle, KeyPair, Peer, Verifier};

use crate::{
    figures::Figures,
    fleet::{Fleet, Plan, Target},
    gateway::{self, logged_address},
    process::Process,
    progress,
    stage::{self, Stage},
    usage::Usage,
};

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// How long it idles.
    #[arg(long, env = "SERVAL_LOADTEST_REST", default_value = "60s", value_parser = serval_cli::duration)]
    rest: Duration,

    #[command(flatten)]
    stage: stage::Settings,
}

pub fn run(settings: &Settings) -> Result<Figures> {
    let mut stage = Stage::new(&settings.stage)?;
    let (first, state) = (stage.gateway()?, stage.dir.path().join("agent"));
    let mut command = Command::new(gateway::find("serval-agent", None)?);
    command.env_clear().args(["run", "--listen", "127.0.0.1:0", "--kubeconfig"]).arg(stage.kubeconfig(&first)?);
    let agent = Process::start(command.arg("--state-dir").arg(&state), stage.dir.path())?;
    let address = agent.wait_for(|log| logged_address(log, "listen"))?;

    // A stand-in for Felix, with the settings that the agent wrote.
    let variables = fs::read_to_string(state.join("felix.env"))?;
    let value = |name: &str| {
        let found = variables.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        found.map(|value| value.trim_matches('"')).with_context(|| format!("felix.env has no {name}"))
    };
    let file = |name| anyhow::Ok(fs::read_to_string(value(name)?)?);
    let verifier =
        Verifier::peer(Bundle::from_pem(&file("FELIX_TYPHACAFILE")?)?, Peer::common_name(value("FELIX_TYPHACN")?));
    let keys = KeyPair::from_pem(&file("FELIX_TYPHACERTFILE")?, &file("FELIX_TYPHAKEYFILE")?)?;
    let target = Target::direct([address], serval_tls::client_config(verifier, Some(&keys)))?;
    let felix = Fleet::start(
        target,
        stage.workload.catalog.clone(),
        Plan { compression: Compression::Snappy, ..Plan::new(1) },
    )?;
    stage.settle(&felix)?;

    // So that its memory is that of an agent that has been through a resume.
    let port = first.https.port().to_string();
    drop(first);
    stage.flow(100, Duration::from_secs(1));
    let second = stage.gateway_with(|command| _ = command.env("SERVAL_PORT", port))?;
    progress::wait("the agent's resume", 1, || Ok(second.metric("streams_synced_total")? as u64), |_| {})?;
    let (mut figures, mut usage) = (stage.figures(1, &second)?, Usage::of(agent.id()));
    figures.converged(stage.settle(&felix)?, 1);

    eprintln!("{:<16} {:?}", "resting", settings.rest);
    let (cpu, started) = (usage.cpu()?, Instant::now());
    sleep(settings.rest);
    let percent = 100.0 * (usage.cpu()? - cpu).div_duration_f64(started.elapsed());
    figures.add("idle_cpu_percent", "The agent's CPU at rest", percent, "% of a core");
    figures.add("rss_mib", "Its RSS", usage.rss_kib()? as f64 / 1024.0, "MiB");
    figures.add("peak_rss_mib", "Its peak RSS", usage.peak_rss_kib()? as f64 / 1024.0, "MiB");
    Ok(figures)
}
