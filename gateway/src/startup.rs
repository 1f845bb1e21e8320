//! From settings to running threads, and back at a signal.
//!
//! Everything that can be wrong with the settings is found before anything is logged or served.

use std::{
    convert::Infallible,
    future::pending,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::nice;
use serval_listing::ReplicaInfo;
use serval_protocol::{
    feed::FeedCeilings,
    limits::STALE_AFTER,
    message::{ClientHello, SyncerType},
    server::Timers,
};
use serval_relay::{Hub, Uplink};
use tokio::{
    net::TcpListener,
    signal::unix::{Signal, SignalKind, signal},
    sync::oneshot,
    task::JoinSet,
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::{
    accept::Acceptor,
    auth::Auth,
    backend::{Backend, Targets},
    balance::{self, LoadMeter},
    connection_limit::ConnectionLimit,
    denials, driver,
    export::Exports,
    fanout::{Drain, EventLoop, Fanout, Feeds, Hubs, Mailboxes},
    front::{HttpRouter, Queries, Routes, UnauthenticatedLimit},
    health::ReplicaHealth,
    health_port::HealthPort,
    listener,
    memory::Budget,
    metrics::Metrics,
    origin::TrustedBalancers,
    scoping,
    settings::{LimitSettings, ScopeSetting, Settings},
    survey::Surveys,
    tls::{HandshakePacer, ServerKeys},
    upstream::{self, TyphaUpstream, Workers},
    worker,
};

/// On a core that it shares with a busy worker, a snapshot gets a quarter of the time.
const BUILDER_NICENESS: i32 = 5;

/// A question about flows or a copy of the store can take seconds of work, and nobody's policy waits for it.
const SURVEY_NICENESS: i32 = 15;

/// Enough to list 100,000 accounts. An API server that hangs must not keep the tunnel shut for longer.
const ACCOUNTS_WAIT: Duration = Duration::from_secs(15);

/// The main thread's tasks, which end only by a panic.
type Services = JoinSet<Infallible>;
/// The outcome of each worker's thread. The outer error is a panic.
type WorkerOutcomes = JoinSet<Result<Result<()>, oneshot::error::RecvError>>;

pub fn run(settings: Settings) -> Result<()> {
    settings.logging.init();
    let runtime = tokio::runtime::Builder::new_current_thread().on_thread_start(give_way).enable_all().build()?;
    let outcome = runtime.block_on(serve(settings));
    runtime.shutdown_background();
    outcome
}

/// For threads that encode snapshots. On Linux each thread has a priority of its own.
fn give_way() {
    let _ = nice(BUILDER_NICENESS);
}

/// Builds every part, and gives each the handles that it uses.
async fn serve(Settings { serving, typha, direct, identity, ingestion, limits, .. }: Settings) -> Result<()> {
    let timers = timers(&limits)?;
    let threads = serving.threads.map_or_else(|| thread::available_parallelism().map_or(1, Into::into), usize::from);
    let metrics = Arc::new(Metrics::new());
    let budget = Budget::new(limits.memory_budget_bytes);
    let max_connections = limits.max_connections.unwrap_or(budget.connections());
    let connections = ConnectionLimit::new(max_connections, threads, metrics.connections_displaced.clone())?;
    let keys = Arc::new(ServerKeys::new(&serving, &direct, &metrics)?);
    let typha = Arc::new(TyphaUpstream::new(typha, metrics.clone())?);
    let targets = Targets::new(identity.kubeconfig.clone(), ingestion, metrics.clone())?;
    let has_cluster = targets.api_server.is_some();
    ensure!(
        has_cluster || identity.token_file.is_some() || keys.direct.is_some(),
        "nobody could connect: set SERVAL_TOKEN_FILE or KUBECONFIG, or run in a cluster",
    );
    let extras = identity.impersonate_extras.clone();
    let auth = Arc::new(Auth::new(identity, serving.ticket_secret_path.clone(), has_cluster, budget, metrics.clone())?);
    let (drivers, choice) = driver::choose(serving.io, threads)?;

    let host = serving.host.as_deref();
    let https = listener::bind(host, "SERVAL_PORT", serving.port, threads)?;
    let health_listener = listener::bind(host, "SERVAL_HEALTH_PORT", serving.health_port, 1)?.remove(0);
    let direct = direct.direct_port.map(|port| listener::bind(host, "SERVAL_DIRECT_PORT", port, threads));
    let mut direct = direct.transpose()?.unwrap_or_default();
    let signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];

    metrics.build_info.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
    metrics.io_driver_info.get_or_create(&[("driver", choice.driver), ("reason", choice.reason)]).set(1);
    metrics.connection_limit.set(connections.limit() as i64);
    metrics.memory_budget_bytes.set(budget.bytes as i64);
    info!(driver = %choice.driver, reason = %choice.reason, detail = choice.detail, "chose the I/O driver");
    info!(
        https = %https[0].local_addr()?,
        health = %health_listener.local_addr()?,
        direct = direct.first().map(|listener| listener.local_addr()).transpose()?.map(tracing::field::display),
        threads,
        scope = ?serving.scope,
        max_connections = connections.limit(),
        memory_budget_bytes = budget.bytes,
        "listening",
    );

    let draining = CancellationToken::new();
    let health = Arc::new(ReplicaHealth::new(threads, draining.clone()));
    let (mailboxes, inboxes) = Mailboxes::new(threads);
    let mut services = Services::new();
    let ceilings = budget.feed_ceilings();
    let mut scoping = None;
    if serving.scope == ScopeSetting::Host {
        let (intake, thread) = scoping::start(budget, mailboxes.clone(), health.clone(), metrics.clone(), give_way)?;
        services.spawn(thread);
        scoping = Some(intake);
    }
    let scopes = scoping.as_ref().map(|intake| intake.handle.clone().exempting(&serving.unscoped_hosts));
    let scopes_everyone = direct.is_empty() && serving.unscoped_hosts.is_empty();
    let hubs = follow_typha(&mut services, &typha, ceilings, |syncer| {
        let scoping = scoping.clone().filter(|_| syncer == SyncerType::Felix);
        let has_log_readers = scoping.is_none() || !scopes_everyone;
        Workers::new(syncer, mailboxes.clone(), scoping, has_log_readers, metrics.clone(), health.clone())
    });
    services.spawn(auth.clone().watch_credentials(targets.api_server.clone().map(Backend::new)));
    if has_cluster {
        services.spawn(await_accounts(auth.clone(), health.clone()));
    }
    services.spawn(denials::follow(metrics.clone(), hubs.clone()));
    let counted = metrics.clone();
    services.spawn(async move { counted.refusals.summarize_periodically().await });
    let load = LoadMeter {
        replica: rand::random(),
        hubs: hubs.clone(),
        connections: connections.clone(),
        health: health.clone(),
    };
    if !serving.peers.is_empty() {
        services.spawn(balance::run(serving.peers, load.clone(), mailboxes.clone(), metrics.clone()));
    }
    let replica = ReplicaInfo { io_driver: choice.driver.to_owned(), io_driver_reason: choice.reason.to_owned() };
    let port =
        HealthPort { load, replica, metrics: metrics.clone(), keys: keys.clone(), typha, targets: targets.clone() };
    services.spawn(port.serve(TcpListener::from_std(health_listener)?));

    let for_answers = budget.flows_share(&metrics);
    let go_last = || _ = nice(SURVEY_NICENESS);
    let surveys = Surveys::new(hubs.clone(), mailboxes.clone(), budget, for_answers.clone(), go_last)?;
    let exports = Exports::new(hubs.clone(), mailboxes.clone(), health.clone(), for_answers, go_last);
    let queries = Queries::new(hubs.clone(), mailboxes.clone(), scopes.clone(), surveys, exports, give_way)?;
    let routes =
        Routes::new(auth.clone(), targets, extras, (&limits, budget), queries, draining.clone(), metrics.clone());
    let routes = Arc::new(routes);
    let unauthenticated = UnauthenticatedLimit::new(limits.max_unauthenticated.get() as usize, limits.header_timeout);
    let mut workers = WorkerOutcomes::new();
    for (index, ((https, driver), inbox)) in https.into_iter().zip(drivers).zip(inboxes).enumerate() {
        let acceptor = Acceptor {
            worker: index,
            connections: connections.clone(),
            unauthenticated: unauthenticated.clone(),
            keys: keys.clone(),
            proxy_protocol_from: TrustedBalancers::new(&serving.proxy_protocol_from),
            forwarded_for_from: TrustedBalancers::new(&serving.forwarded_for_from),
            pacer: HandshakePacer::default(),
            router: Arc::new(HttpRouter::new(routes.clone())),
            header_timeout: limits.header_timeout,
            mailboxes: mailboxes.clone(),
            draining: draining.clone(),
            metrics: metrics.clone(),
        };
        let feeds = Feeds::new(hubs.clone(), scopes.clone(), metrics.clone(), ceilings);
        let fanout = Fanout::new(index, driver, feeds, timers);
        let drain = Drain::new(draining.clone(), limits.drain_timeout);
        let event_loop = EventLoop::new(fanout, inbox, drain, auth.revocations(), connections.clone(), health.clone());
        let direct = direct.pop();
        let (done, outcome) = oneshot::channel();
        thread::Builder::new()
            .name(format!("worker-{index}"))
            .spawn(|| done.send(worker::run(https, direct, acceptor, event_loop)))?;
        workers.spawn(outcome);
    }
    let outcome = supervise(services, workers, signals, &draining).await;
    metrics.refusals.summarize();
    outcome
}

/// Keeps the replica unready while it could not check the proofs of the hosts that a rollout sends it.
fn await_accounts(auth: Arc<Auth>, health: Arc<ReplicaHealth>) -> impl Future<Output = Infallible> {
    health.awaits_accounts.store(true, Relaxed);
    async move {
        let _ = timeout(ACCOUNTS_WAIT, auth.has_started()).await;
        health.awaits_accounts.store(false, Relaxed);
        pending().await
    }
}

fn timers(limits: &LimitSettings) -> Result<Timers> {
    ensure!(limits.ping_interval <= STALE_AFTER / 2, "SERVAL_PING_INTERVAL must be at most {:?}", STALE_AFTER / 2);
    ensure!(limits.ping_interval < limits.pong_timeout, "SERVAL_PONG_TIMEOUT must be over SERVAL_PING_INTERVAL");
    Ok(Timers {
        hello_timeout: limits.header_timeout,
        ping_interval: limits.ping_interval,
        pong_timeout: limits.pong_timeout,
        ..Timers::default()
    })
}

/// Starts a hub for each syncer type. Felix's connects at once, and the others when a client first asks for them.
fn follow_typha(
    services: &mut Services,
    typha: &Arc<TyphaUpstream>,
    ceilings: FeedCeilings,
    audience: impl Fn(SyncerType) -> Workers,
) -> Hubs {
    let handles = SyncerType::ALL.map(|syncer| {
        let workers = audience(syncer);
        let (hub, handle) = Hub::new(workers.publisher(), workers, ceilings);
        let hello = ClientHello::relay(&serval_relay::hostname(), "serval-gateway", syncer);
        let typha = typha.clone();
        services.spawn(
            async move { serval_relay::follow(hub, &*typha, hello, upstream::BACKOFF, Uplink::default()).await },
        );
        handle
    });
    handles[SyncerType::Felix as usize].open();
    Arc::new(handles)
}

/// Returns when every worker has drained, when anything has failed, or at a second signal.
async fn supervise(
    mut services: Services,
    mut workers: WorkerOutcomes,
    [mut terminate, mut interrupt]: [Signal; 2],
    draining: &CancellationToken,
) -> Result<()> {
    loop {
        tokio::select! {
            Some(Err(error)) = services.join_next() => return Err(anyhow!(error)).context("an internal task failed"),
            ended = workers.join_next() => match ended {
                Some(outcome) => outcome?.context("a worker crashed")?.context("a worker failed")?,
                None => return Ok(()),
            },
            _ = async { tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} } } => {
                if draining.is_cancelled() {
                    return Ok(());
                }
                info!("draining; a second signal stops at once");
                draining.cancel();
            }
        }
    }
}
