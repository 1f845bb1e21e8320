//! `serval-agent run`.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use serval_cli::Exit;
use serval_enrollment::LegacyTypha;
use serval_protocol::message::SyncerType;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::{
    certificate,
    directions::Follower,
    felix::{self, listener::Server, sessions::Sessions},
    gateway::Gateway,
    health::{Checker, Health, Memory},
    keys,
    metrics::Metrics,
    netfilter,
    policy::{self, Keeper, Policy},
    profile::Profile,
    relay, rotation,
    settings::{Host, Run},
    side_settings,
    state::State,
    status::{self, Status},
    upkeep::Upkeep,
};

type Services = JoinSet<Infallible>;

/// For the last write of the stored copy.
const STOP_DEADLINE: Duration = Duration::from_secs(30);
const BIND_PAUSE: Duration = Duration::from_secs(1);

pub async fn run(mut settings: Run) -> Result<()> {
    settings.logging.init();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let kubeconfig = &settings.host.kubeconfig.clone();
    let gateway = Arc::new(Gateway::new(kubeconfig.clone()));
    let state = State::at(&settings.host).context("--state-dir")?;
    // Nothing on the side may keep the stored copy from Felix, and so leave the host open at a boot.
    let has_copy = state.path(policy::FILE).exists();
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
    let profile = match Profile::load_whole(kubeconfig) {
        Ok(profile) => profile,
        Err(error) if has_copy => {
            problem = Some(format!("{error:#}; join the host again"));
            settings.host.hostname = settings.host.hostname.or_else(|| policy::owner(&state));
            Profile::default()
        }
        Err(_) => Profile::load(kubeconfig)?,
    };
    let status = Status::new(&profile.name(&settings.host), &server);
    if let Ok(reading) = netfilter::read_directly().await {
        felix::backend::follow(&state, &reading);
    }
    let mut services = Services::new();
    let stop = CancellationToken::new();
    let keeper = match &profile.legacy {
        None => {
            let keeper = serve_felix(&settings, &profile, &gateway, status, problem, &mut services).await?;
            Some(tokio::spawn(keeper.run(stop.clone())))
        }
        Some(typha) => keep_certificate(&settings, &profile, typha, status, &mut services).map(|()| None)?,
    };
    if profile.enrolled.is_some() {
        services.spawn(rotation::follow(kubeconfig.clone(), settings.rotation_check));
    }
    // systemd starts Felix only now, when its settings are on disk.
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        warn!(%error, "cannot tell systemd that the agent is ready");
    }

    let outcome = tokio::select! {
        Some(Err(error)) = services.join_next() => Err(anyhow!(error)).context("an internal task failed"),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    // The store stands still from here on, so the last copy is all that Felix can have.
    services.shutdown().await;
    stop.cancel();
    if let Some(keeper) = keeper
        && timeout(STOP_DEADLINE, keeper).await.is_err()
    {
        warn!("the stored copy was not written within {STOP_DEADLINE:?}, so the earlier one stays");
    }
    outcome
}

async fn serve_felix(
    settings: &Run,
    profile: &Profile,
    gateway: &Arc<Gateway>,
    status: Status,
    side_problem: Option<String>,
    services: &mut Services,
) -> Result<Keeper> {
    // Before the state is touched, so that a second agent started by mistake changes nothing.
    let listener = bind("--listen", settings.host.listen).await?;
    let host = Host { listen: listener.local_addr()?, ..settings.host.clone() };
    let name = status.host.clone();
    let server = status.server.clone();
    let state = State::open(&host).context("--state-dir")?;
    felix::env::share_proxy(&state);
    let tls = (!host.plaintext).then(|| keys::load_or_create(&state, host.listen.ip())).transpose()?;

    let policy = Arc::new(Policy::new(&state, &name));
    let metrics = Arc::new(Metrics::new(policy.clone()));
    let (local, mut hubs) = relay::local(&state, &name, policy.clone(), metrics.clone());
    let local = Arc::new(local);
    if let Some(address) = settings.health_listen {
        let first = bind("--health-listen", address).await;
        let first = if state.path(policy::FILE).exists() { first } else { Ok(first?) };
        services.spawn(serve_metrics(metrics.clone(), address, first));
    }
    let sessions = Arc::new(Sessions::new(&state));
    let mut upkeep = Upkeep::new(
        state.clone(),
        host.clone(),
        profile.clone(),
        policy.clone(),
        sessions.clone(),
        local.clone(),
        side_problem,
    );
    // Before there is a store, so that no Felix ever gets one without the agent's own way.
    upkeep.start().context("--state-dir")?;
    let keeper = policy.restore(&state, &mut hubs[SyncerType::Felix as usize]).await;
    relay::follow(hubs, gateway, &name, &state, services);

    let may_write = profile.enrolled.is_some();
    let follower = Follower::new(host.kubeconfig.clone(), may_write, gateway.clone(), policy.clone(), local.clone());
    let health = Arc::new(Health {
        state: state.clone(),
        policy: policy.clone(),
        sessions: sessions.clone(),
        settings_problem: upkeep.problem(),
        position: follower.report(),
        local: local.clone(),
        metrics: metrics.clone(),
        memory: Memory::new(&state),
    });
    // Before the tunnel opens, so that the gateway never lists this host without its faults.
    health.look();
    services.spawn(upkeep.run(follower.other_hops()));
    services.spawn(follower.run());
    services.spawn(Checker::new(health.clone()).run());
    services.spawn(status::serve(&state, Some(health.clone()), move || status.of_tunnel(&health)));
    let env_file = state.path(felix::env::FILE);
    info!(listen = %host.listen, gateway = %server, felix_env = %env_file.display(), "listening");
    services.spawn(Server { local, tls, policy, sessions, metrics }.run(listener));
    Ok(keeper)
}

fn keep_certificate(
    Run { host, health_listen, .. }: &Run,
    profile: &Profile,
    typha: &LegacyTypha,
    status: Status,
    services: &mut Services,
) -> Result<()> {
    let state = State::open(host).context("--state-dir")?;
    felix::env::share_proxy(&state);
    if let Some(problem) = felix::env::write(&state, host, profile).context("--state-dir")? {
        warn!("{problem}");
    }
    // Felix gets newer policy without the agent from here on, so a copy from before would take it back.
    let _ = std::fs::remove_file(state.path(policy::FILE));
    info!(typha = typha.host, "legacy mode: Felix reaches Typha itself, and the agent renews its certificate");
    if health_listen.is_some() {
        warn!("--health-listen does nothing in legacy mode, where there is no tunnel");
    }
    services.spawn(certificate::renew(host.kubeconfig.clone(), status.host.clone(), typha.clone(), state.clone()));
    services.spawn(status::serve(&state.clone(), None, move || status.of_certificate(&state)));
    Ok(())
}

/// At a boot, the address may come up only after Felix has written its rules.
async fn serve_metrics(metrics: Arc<Metrics>, address: SocketAddr, mut bound: Result<TcpListener>) -> Infallible {
    if let Err(error) = &bound {
        warn!("{error:#}; trying again every {BIND_PAUSE:?}");
    }
    let listener = loop {
        match bound {
            Ok(listener) => break listener,
            Err(_) => sleep(BIND_PAUSE).await,
        }
        bound = bind("--health-listen", address).await;
    };
    let mut server = serval_net::status_page::Server::default();
    loop {
        let metrics = metrics.clone();
        server.answer(felix::listener::accept(&listener).await, move |path| metrics.page(path));
    }
}

async fn bind(setting: &str, address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("{setting}: cannot listen on {address}"))
}
