//! From settings to running threads, and back at a signal.
//!
//! Everything that can be wrong with the settings is found before anything is logged or served.

use std::{sync::Arc, thread};

use anyhow::{Context, Result, anyhow, ensure};
use serval_protocol::{
    feed::Publisher,
    limits::STALE_AFTER,
    message::{ClientHello, SyncerType},
};
use serval_relay::Hub;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot},
    task::JoinSet,
};
use tracing::info;

use crate::{
    balance, driver,
    fanout::{MAILBOX, Mail},
    front::Front,
    health::{self, Health},
    listener,
    metrics::Metrics,
    quota::{self, Quota},
    settings::Settings,
    tls::ServerKeys,
    upstream::{self, Typha, Workers},
    worker::{Shared, Worker},
};

/// On a core that it shares with a busy worker, a snapshot gets a quarter of the time.
const BUILDER_NICENESS: i32 = 5;

pub fn run(settings: Settings) -> Result<()> {
    settings.logging.init();
    // Its other threads encode snapshots, and on Linux each thread has a priority of its own.
    let give_way = || _ = rustix::process::nice(BUILDER_NICENESS);
    let runtime = tokio::runtime::Builder::new_current_thread().on_thread_start(give_way).enable_all().build()?;
    let outcome = runtime.block_on(serve(settings));
    runtime.shutdown_background();
    outcome
}

async fn serve(Settings { serving, typha, direct, identity, ingestion, limits, .. }: Settings) -> Result<()> {
    ensure!(limits.ping_interval <= STALE_AFTER / 2, "SERVAL_PING_INTERVAL must be at most {:?}", STALE_AFTER / 2);
    ensure!(limits.ping_interval < limits.pong_timeout, "SERVAL_PONG_TIMEOUT must be over SERVAL_PING_INTERVAL");
    let threads = serving.threads.map_or_else(|| thread::available_parallelism().map_or(1, Into::into), usize::from);
    let room = quota::connections_that_fit(threads)?;
    let connections = Quota::new(limits.max_connections.map_or(room, |wanted| room.min(wanted.get())));
    let (metrics, health) = (Arc::new(Metrics::new()), Arc::new(Health::new(threads)));
    let keys = ServerKeys::new(&serving, &direct, &metrics)?;
    let typha = Typha::new(typha, metrics.clone())?;
    let front = Front::new(identity, ingestion, &limits, keys.direct.is_some(), &metrics)?;
    let (drivers, choice) = driver::choose(serving.io, threads)?;

    let host = serving.host.as_deref();
    let https = listener::bind(host, "SERVAL_PORT", serving.port, threads)?;
    let health_listener = listener::bind(host, "SERVAL_HEALTH_PORT", serving.health_port, 1)?.remove(0);
    let direct = direct.direct_port.map(|port| listener::bind(host, "SERVAL_DIRECT_PORT", port, threads));
    let mut direct = direct.transpose()?.unwrap_or_default();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

    metrics.build_info.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
    metrics.io_driver_info.get_or_create(&[("driver", choice.driver), ("reason", choice.reason)]).set(1);
    metrics.connection_limit.set(connections.limit() as i64);
    info!(driver = %choice.driver, reason = %choice.reason, detail = choice.detail, "chose the I/O driver");
    info!(
        https = %https[0].local_addr()?,
        health = %health_listener.local_addr()?,
        direct = direct.first().map(|listener| listener.local_addr()).transpose()?.map(tracing::field::display),
        threads,
        max_connections = connections.limit(),
        "listening",
    );

    let (mailboxes, inboxes): (Vec<_>, Vec<_>) = (0..threads).map(|_| mpsc::channel(MAILBOX)).unzip();
    let (hubs, handles): (Vec<_>, Vec<_>) = (SyncerType::ALL.into_iter())
        .map(|syncer| Workers::new(syncer, mailboxes.clone(), metrics.clone(), health.clone()))
        .map(|workers| Hub::new(Publisher::default(), workers))
        .unzip();
    handles[SyncerType::Felix as usize].open();
    let shared =
        Arc::new(Shared { limits, metrics, health, connections, keys, typha, front, hubs: handles, mailboxes });

    let mut services = JoinSet::new();
    services.spawn(health::serve(TcpListener::from_std(health_listener)?, shared.clone()));
    let watched = shared.clone();
    services.spawn(async move { watched.front.watch_credentials(&watched.metrics).await });
    if !serving.peers.is_empty() {
        services.spawn(balance::run(shared.clone(), serving.peers));
    }
    for (hub, syncer) in hubs.into_iter().zip(SyncerType::ALL) {
        let (shared, hello) = (shared.clone(), ClientHello::relay(&serval_relay::hostname(), "serval-gateway", syncer));
        services.spawn(async move { serval_relay::follow(hub, &shared.typha, hello, upstream::BACKOFF).await });
    }

    let mut workers = JoinSet::new();
    for (index, ((https, driver), inbox)) in https.into_iter().zip(drivers).zip(inboxes).enumerate() {
        let worker = Worker { index, shared: shared.clone(), https, direct: direct.pop(), driver, inbox };
        let (done, outcome) = oneshot::channel();
        thread::Builder::new().name(format!("worker-{index}")).spawn(|| done.send(worker.run()))?;
        workers.spawn(outcome);
    }

    loop {
        tokio::select! {
            Some(Err(error)) = services.join_next() => return Err(anyhow!(error)).context("an internal task failed"),
            ended = workers.join_next() => match ended {
                Some(outcome) => outcome?.context("a worker crashed")?.context("a worker failed")?,
                None => return Ok(()),
            },
            _ = async { tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} } } => {
                if shared.health.is_draining() {
                    return Ok(());
                }
                info!("draining; a second signal stops at once");
                shared.health.set_draining();
                for mailbox in &shared.mailboxes {
                    let _ = mailbox.send(Mail::Drain).await;
                }
            }
        }
    }
}
