//! `serval-agent run`: the running agent.

mod break_glass;
mod directions;
mod felix;
mod felix_sessions;
mod felix_settings;
mod flow_desk;
pub mod flows;
mod gateway;
mod health;
mod health_port;
mod metrics;
mod policy;
mod running_agent;
pub mod side_settings;
mod status_socket;
mod sweep_desk;
mod sweeps;
#[cfg(test)]
mod tests;

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use serval_cli::Exit;
use serval_protocol::message::SyncerType;
use tokio::{task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use self::{
    break_glass::BreakGlassKeeper,
    directions::DirectionsFollower,
    felix_settings::SettingsUpdater,
    flow_desk::FlowDesk,
    flows::PolicyWatch,
    gateway::GatewayDialer,
    health::{HostHealth, KernelChecker},
    policy::CopyWriter,
    running_agent::RunningAgent,
    status_socket::StatusSource,
};
use crate::{
    config::{DirectTypha, HostProfile, backend, felix_env, keys, rotation},
    files::{StateDir, StateFile},
    machine::{firewall, service},
    settings::{HostSettings, RunSettings},
    status::AgentStatus,
    store::copy,
};

type Services = JoinSet<Infallible>;

/// For the last write of the stored copy.
const STOP_DEADLINE: Duration = Duration::from_secs(30);
/// For the last reading of the kernel's counts, and the last write of their history.
const FLOWS_STOP_DEADLINE: Duration = Duration::from_secs(10);

pub async fn run(mut settings: RunSettings) -> Result<()> {
    settings.logging.init();
    let stop_signal = serval_cli::stop_signal()?;
    let kubeconfig = &settings.host.kubeconfig.clone();
    let gateway = GatewayDialer::new(kubeconfig.clone());
    let state = StateDir::at(&settings.host).context("--state-dir")?;
    // Nothing on the side may keep the stored copy from Felix, and so leave the host open at a boot.
    let has_copy = state.path(StateFile::StoredCopy).exists();
    let mut problem = side_settings::problem();
    if let Some(problem) = problem.as_ref().filter(|_| !has_copy) {
        eprintln!("serval-agent: {}", Vec::from_iter(problem.split_whitespace()).join(" "));
        return Exit::with(2);
    }
    let server = match gateway.server() {
        Ok(server) => server.to_string(),
        // Each attempt at a tunnel reports it.
        Err(_) if has_copy => "unknown".to_owned(),
        Err(error) => return Err(error),
    };
    let profile = match HostProfile::load_whole(kubeconfig) {
        Ok(profile) => profile,
        Err(error) if has_copy => {
            problem = Some(format!("{error:#}; join the host again"));
            settings.host.hostname = settings.host.hostname.or_else(|| Some(copy::read(&state).ok()??.host));
            HostProfile::default()
        }
        Err(_) => HostProfile::load(kubeconfig)?,
    };
    let status = AgentStatus::new(&profile.name(&settings.host), &server);
    if let Ok(reading) = firewall::read().await {
        backend::follow(&state, &reading);
    }
    let mut services = Services::new();
    let stop = CancellationToken::new();
    let (copy_writer, flow_desk, watch) = match profile.mode.direct_typha(&state) {
        None => {
            let (copy_writer, health) =
                serve_felix(&settings, &profile, gateway, status, problem, &mut services).await?;
            let watch = PolicyWatch::new(health.clone());
            services.spawn(watch.clone().run());
            services.spawn(watch.logs.clone().run());
            sweeps::start(health.agent.clone(), watch.clone(), settings.denied_connections);
            (Some(tokio::spawn(copy_writer.run(stop.clone()))), health.agent.flows.clone(), Some(watch))
        }
        Some(typha) => (None, keep_certificate(&settings, &profile, typha, status, &mut services)?, None),
    };
    let flows = flows::start(state, settings.host.flows, flow_desk, watch, stop.clone());
    if profile.enrolled.is_some() {
        services.spawn(rotation::follow(kubeconfig.clone(), settings.rotation_check));
    }
    // systemd starts Felix only now, when its settings are on disk.
    service::notify_ready();

    let outcome = tokio::select! {
        Some(Err(error)) = services.join_next() => Err(anyhow!(error)).context("an internal task failed"),
        () = stop_signal => Ok(()),
    };
    // The store stands still from here on, so the last copy is all that Felix can have.
    services.shutdown().await;
    stop.cancel();
    if let Some(copy_writer) = copy_writer
        && timeout(STOP_DEADLINE, copy_writer).await.is_err()
    {
        warn!("the stored copy was not written within {STOP_DEADLINE:?}, so the earlier one stays");
    }
    if timeout(FLOWS_STOP_DEADLINE, flows).await.is_err() {
        warn!("the history of flows was not written within {FLOWS_STOP_DEADLINE:?}, so the earlier one stays");
    }
    outcome
}

async fn serve_felix(
    settings: &RunSettings,
    profile: &HostProfile,
    gateway: GatewayDialer,
    status: AgentStatus,
    side_problem: Option<String>,
    services: &mut Services,
) -> Result<(CopyWriter, Arc<HostHealth>)> {
    // Before the state is touched, so that a second agent started by mistake changes nothing.
    let listener = service::bind("--listen", settings.host.listen).await?;
    let host = HostSettings { listen: listener.local_addr()?, ..settings.host.clone() };
    let state = StateDir::open(&host).context("--state-dir")?;
    felix_env::share_proxy(&state);
    let tls = (!host.plaintext).then(|| keys::load_or_create(&state, host.listen.ip())).transpose()?;

    let health_port = match settings.health_listen {
        Some(address) => match service::bind("--health-listen", address).await {
            Err(error) if !state.path(StateFile::StoredCopy).exists() => return Err(error),
            bound => Some((address, bound)),
        },
        None => None,
    };
    let (agent, mut hubs) = RunningAgent::new(state.clone(), host, &status.host, gateway);
    // Before there is a store, so that no Felix ever gets one without the agent's own way.
    let updater = SettingsUpdater::start(agent.clone(), profile.clone(), side_problem).context("--state-dir")?;
    let health = Arc::new(HostHealth::new(agent.clone()));
    let break_glass = BreakGlassKeeper::new(health.clone());
    let copy_writer = policy::restore(&agent.policy, &state, &mut hubs[SyncerType::Felix as usize].0).await;
    let follower = DirectionsFollower::new(agent.clone(), profile.enrolled.is_some());
    // Before the tunnel opens, so that the gateway never lists this host without its faults.
    health.look();
    for ((hub, uplink), syncer) in hubs.into_iter().zip(SyncerType::ALL) {
        services.spawn(agent.clone().follow(hub, uplink, syncer));
    }
    services.spawn(updater.run());
    services.spawn(follower.run());
    services.spawn(break_glass.clone().run());
    services.spawn(KernelChecker::new(health.clone()).run());
    services.spawn(status_socket::serve(&state, status.clone(), StatusSource::Tunnel(health.clone(), break_glass)));
    if let Some((address, bound)) = health_port {
        services.spawn(health_port::serve(address, bound, health.clone()));
    }
    let env_file = state.path(StateFile::FelixEnv);
    info!(listen = %agent.host.listen, gateway = %status.server, felix_env = %env_file.display(), "listening");
    services.spawn(felix::listener::run(listener, agent, tls));
    Ok((copy_writer, health))
}

fn keep_certificate(
    RunSettings { host, health_listen, .. }: &RunSettings,
    profile: &HostProfile,
    direct: DirectTypha,
    status: AgentStatus,
    services: &mut Services,
) -> Result<Arc<FlowDesk>> {
    let state = StateDir::open(host).context("--state-dir")?;
    felix_env::share_proxy(&state);
    if let Some(problem) = felix_env::write(&state, host, profile).context("--state-dir")? {
        warn!("{problem}");
    }
    // Felix gets newer policy without the agent from here on, so a copy from before would take it back.
    let _ = std::fs::remove_file(state.path(StateFile::StoredCopy));
    info!(typha = direct.typha.host, "legacy mode: Felix reaches Typha itself, and the agent renews its certificate");
    if health_listen.is_some() {
        warn!("--health-listen does nothing in legacy mode, where there is no tunnel");
    }
    services.spawn(direct.clone().renew(host.kubeconfig.clone(), status.host.clone()));
    let flows = FlowDesk::new();
    services.spawn(status_socket::serve(&state, status, StatusSource::Certificate(direct, flows.clone())));
    Ok(flows)
}
