//! `serval-agent run`.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result, anyhow};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tracing::info;

use crate::{felix, felix_env, gateway::Gateway, keys, metrics::Metrics, relay, settings::Run, state::State};

pub fn run(settings: Run) -> Result<()> {
    settings.logging.init();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve(settings));
    runtime.shutdown_background();
    outcome
}

async fn serve(settings: Run) -> Result<()> {
    let gateway = Arc::new(Gateway::new(settings.kubeconfig.clone())?);
    // Before the state is touched, so that a second agent started by mistake changes nothing.
    let listener = bind("--listen", settings.listen).await?;
    let state = State::open(settings.state_dir.clone()).context("--state-dir")?;
    let tls = (!settings.plaintext).then(|| keys::load_or_create(&state)).transpose()?;
    felix_env::write(&state, &settings, listener.local_addr()?).context("--state-dir")?;

    let (metrics, mut services) = (Arc::new(Metrics::new()), JoinSet::new());
    if let Some(address) = settings.health_listen {
        services.spawn(metrics.clone().serve(bind("--health-listen", address).await?));
    }
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let env_file = state.path(felix_env::FILE);
    info!(listen = %listener.local_addr()?, gateway = %gateway.server(), felix_env = %env_file.display(), "listening");

    let hostname = settings.hostname.unwrap_or_else(serval_relay::hostname);
    let local = relay::start(&gateway, &hostname, state, metrics.clone(), &mut services);
    services.spawn(felix::Server { local, tls, metrics }.run(listener));

    tokio::select! {
        Some(Err(error)) = services.join_next() => Err(anyhow!(error)).context("an internal task failed"),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

async fn bind(setting: &str, address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("{setting}: cannot listen on {address}"))
}
