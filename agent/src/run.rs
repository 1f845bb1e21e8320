//! `serval-agent run`.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::{Context, Result, anyhow};
use serval_protocol::{
    feed::Publisher,
    keys::KeyFormat,
    message::{ClientHello, SyncerType},
};
use serval_relay::{Local, Report};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tracing::{info, warn};

use crate::{
    felix, felix_env,
    gateway::{self, Gateway},
    keys,
    metrics::Metrics,
    settings::Run,
    state::State,
};

/// Felix is on loopback and rarely behind. If it is, it gets its backlog merged.
const LOG_BYTES: usize = 1024 * 1024;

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

    let (local, hubs) = local(state, metrics.clone());
    let hostname = settings.hostname.unwrap_or_else(serval_relay::hostname);
    for (hub, syncer) in hubs.into_iter().zip(SyncerType::ALL) {
        let (gateway, hello) = (gateway.clone(), ClientHello::relay(&hostname, "serval-agent", syncer));
        services.spawn(async move { serval_relay::follow(hub, &*gateway, hello, gateway::BACKOFF).await });
    }
    local.open(SyncerType::Felix);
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

fn local(state: State, metrics: Arc<Metrics>) -> (Local, Vec<serval_relay::Hub<serval_relay::LocalAudience>>) {
    let served_before = state.key_format();
    let recorded = Mutex::new(served_before);
    let record = move |format: KeyFormat| {
        if recorded.lock().unwrap_or_else(PoisonError::into_inner).replace(format) != Some(format) {
            info!(format = format.name(), "policy keys are in a new format; a Felix that holds the other restarts");
            state.set_key_format(format).unwrap_or_else(|error| warn!("{error:#}"));
        }
    };
    let publisher = |syncer| Publisher::new(served_before.filter(|_| syncer == SyncerType::Felix));
    Local::new(publisher, LOG_BYTES, move |syncer, report| {
        metrics.record(syncer, report);
        if let (SyncerType::Felix, Report::Changed(publisher, _)) = (syncer, report) {
            publisher.last_format().into_iter().for_each(&record);
        }
    })
}
