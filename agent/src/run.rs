//! `serval-agent run`.

use std::{convert::Infallible, net::SocketAddr, sync::Arc};

use anyhow::{Context, Result, anyhow};
use serval_enrollment::LegacyTypha;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tracing::{info, warn};

use crate::{
    certificate, felix, felix_env,
    gateway::Gateway,
    keys,
    metrics::Metrics,
    profile::Profile,
    relay, rotation,
    settings::Run,
    state::State,
    status::{self, Status},
};

type Services = JoinSet<Infallible>;

pub async fn run(settings: Run) -> Result<()> {
    settings.logging.init();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let kubeconfig = &settings.host.kubeconfig;
    let (gateway, profile) = (Arc::new(Gateway::new(kubeconfig.clone())?), Profile::load(kubeconfig)?);
    let (status, mut services) = (Status::new(&profile.name(&settings.host), &gateway.server()), Services::new());
    match &profile.legacy {
        None => serve_felix(&settings, &profile, &gateway, status, &mut services).await?,
        Some(typha) => keep_certificate(&settings, &profile, typha, status, &mut services)?,
    }
    if profile.enrolled.is_some() {
        services.spawn(rotation::follow(kubeconfig.clone(), settings.rotation_check));
    }
    // systemd starts Felix only now, when its settings are on disk.
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        warn!(%error, "cannot tell systemd that the agent is ready");
    }

    tokio::select! {
        Some(Err(error)) = services.join_next() => Err(anyhow!(error)).context("an internal task failed"),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

async fn serve_felix(
    Run { host, health_listen, .. }: &Run,
    profile: &Profile,
    gateway: &Arc<Gateway>,
    status: Status,
    services: &mut Services,
) -> Result<()> {
    // Before the state is touched, so that a second agent started by mistake changes nothing.
    let listener = bind("--listen", host.listen).await?;
    let state = State::open(host.state_dir.clone()).context("--state-dir")?;
    let tls = (!host.plaintext).then(|| keys::load_or_create(&state)).transpose()?;
    felix_env::write(&state, host, profile, listener.local_addr()?).context("--state-dir")?;

    let metrics = Arc::new(Metrics::new());
    if let Some(address) = health_listen {
        services.spawn(metrics.clone().serve(bind("--health-listen", *address).await?));
    }
    let env_file = state.path(felix_env::FILE);
    info!(listen = %listener.local_addr()?, gateway = %gateway.server(), felix_env = %env_file.display(), "listening");

    let local = relay::start(gateway, &status.host, state.clone(), metrics.clone(), services);
    services.spawn(felix::Server { local, tls, metrics: metrics.clone() }.run(listener));
    services.spawn(status::serve(state, move || status.of_tunnel(&metrics)));
    Ok(())
}

fn keep_certificate(
    Run { host, health_listen, .. }: &Run,
    profile: &Profile,
    typha: &LegacyTypha,
    status: Status,
    services: &mut Services,
) -> Result<()> {
    let state = State::open(host.state_dir.clone()).context("--state-dir")?;
    felix_env::write(&state, host, profile, host.listen).context("--state-dir")?;
    info!(typha = typha.host, "legacy mode: Felix reaches Typha itself, and the agent renews its certificate");
    health_listen.inspect(|_| warn!("--health-listen does nothing in legacy mode, where there is no tunnel"));
    services.spawn(certificate::renew(host.kubeconfig.clone(), status.host.clone(), typha.clone(), state.clone()));
    services.spawn(status::serve(state.clone(), move || status.of_certificate(&state)));
    Ok(())
}

async fn bind(setting: &str, address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("{setting}: cannot listen on {address}"))
}
