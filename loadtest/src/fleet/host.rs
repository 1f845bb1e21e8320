//! One host's connections.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use serval_backoff::Backoff;
use serval_net::tunnel::TunnelRefused;
use serval_protocol::{
    client::{ClientSession, MaskSource},
    message::{AdmissionProof, ClientHello},
    websocket::Transport,
};
use serval_relay::now;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::{Notify, SemaphorePermit},
    time::sleep,
};

use super::{fingerprints::Fingerprints, meter::Meter, state::FleetState, target::OwnTls, view::HeldContent};

const READ_SIZE: usize = 16 * 1024;
/// The agent's.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
/// In a row. A herd can outrun the handshakes of one core; like an agent, a host then tries again.
const ATTEMPTS: usize = 12;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HostOrder {
    /// Stop reading. The host is timed no more.
    Stall,
    Read,
    /// Read, and be timed again.
    Time,
    Reconnect,
}

pub(super) struct SimulatedHost {
    number: usize,
    view: Mutex<HeldContent>,
    order: Mutex<HostOrder>,
    ordered: Notify,
}

/// What lasts from one connection to the next.
struct AcrossConnections<'s> {
    tls: OwnTls,
    proof: Option<AdmissionProof>,
    /// Until the first InSync.
    joining: Option<SemaphorePermit<'s>>,
    /// Since when it has had no connection that is in sync. `None` while it has one.
    away_since: Option<Instant>,
}

impl SimulatedHost {
    pub(super) fn new(number: usize, held: Option<Fingerprints>) -> Self {
        Self {
            number,
            view: Mutex::new(HeldContent::new(held)),
            order: Mutex::new(HostOrder::Time),
            ordered: Notify::new(),
        }
    }

    pub(super) fn order(&self, order: HostOrder) {
        *self.order.lock() = order;
        self.ordered.notify_one();
    }

    pub(super) fn content(&self) -> Fingerprints {
        self.view.lock().content.clone()
    }

    pub(super) fn work_out_digest(&self, shared: &FleetState) {
        self.view.lock().work_out_digest(shared);
    }

    /// If it is in sync and its number and content pass `check`, since when it has been as it is.
    pub(super) fn passes(&self, check: impl FnOnce(usize, &Fingerprints) -> bool) -> Option<Instant> {
        let view = self.view.lock();
        (view.in_sync && check(self.number, &view.content)).then_some(view.settled)
    }

    pub(super) async fn run(self: Arc<Self>, shared: Arc<FleetState>) {
        let Err(error) = self.live(&shared).await;
        shared.failure.lock().get_or_insert(format!("host {}: {error:#}", self.number));
    }

    async fn live(&self, shared: &FleetState) -> Result<Infallible> {
        let joining = Some(shared.joining.acquire().await?);
        let mut life = AcrossConnections {
            tls: shared.target.tls_for_one_host(),
            proof: None,
            joining,
            away_since: Some(Instant::now()),
        };
        let (mut backoff, mut failures) = (BACKOFF, 0);
        loop {
            let Err(error) = self.follow(shared, &mut life).await;
            self.view.lock().fault.take().map_or(Ok(()), |fault| Err(anyhow!(fault)))?;
            let refusal = error.downcast_ref::<TunnelRefused>();
            if life.away_since.is_none() {
                shared.synced.fetch_sub(1, Relaxed);
                (life.away_since, failures, backoff) = (Some(Instant::now()), 0, BACKOFF);
                ensure!(shared.plan.reconnects, error);
            } else {
                failures += 1;
                shared.totals.lock().retries += 1;
                ensure!(failures < ATTEMPTS && refusal.is_none_or(|refused| refused.retry_after.is_some()), error);
            }
            sleep(backoff.pause(refusal.and_then(|refused| refused.retry_after))).await;
        }
    }

    async fn follow(&self, shared: &FleetState, life: &mut AcrossConnections<'_>) -> Result<Infallible> {
        let meter = Meter::new();
        let mask = (shared.target.transport() == Transport::WebSocket).then_some(rand::random as MaskSource);
        let held = self.view.lock().begin(shared, mask.is_some());
        let hello = ClientHello { held, ..shared.plan.hello(self.number) };
        let mut session = ClientSession::new(hello, mask, now());
        let connect =
            shared.target.connect(self.number, &mut life.tls, life.proof.as_ref(), &meter, || session.take_output());
        let (mut stream, mut buffer) = Box::pin(connect).await?;
        buffer.reserve(READ_SIZE);
        let mut has_reported = false;
        // The bytes that a slow link has taken its time for.
        let mut carried = 0;
        let mut ordered = std::pin::pin!(self.ordered.notified());
        loop {
            {
                let view = &mut *self.view.lock();
                view.receive(shared, &mut session, &mut buffer)?;
                ensure!(view.fault.is_none());
                if let Some(since) = life.away_since.take_if(|_| view.in_sync) {
                    let mut totals = shared.totals.lock();
                    *(if view.resumed { &mut totals.resumes } else { &mut totals.snapshots }) += 1;
                    totals.join_bytes += meter.bytes();
                    if life.joining.take().is_none() {
                        totals.longest_gap_seconds = totals.longest_gap_seconds.max(since.elapsed().as_secs_f64());
                    }
                    shared.synced.fetch_add(1, Relaxed);
                }
            }
            if let Some(proof) = session.take_proof() {
                life.proof = Some(proof);
            }
            while let Some((asked, question)) = session.take_question() {
                if let Some(reply) = shared.plan.reply(self.number, &question) {
                    session.reply(asked, reply);
                }
            }
            if !has_reported && life.away_since.is_none() {
                let report = shared.report.lock().clone().or_else(|| Some(shared.plan.report?(self.number).into()));
                has_reported = report.is_none_or(|report| session.report(report));
            }
            if let output @ [_, ..] = &session.take_output()[..] {
                stream.write_all(output).await?;
                stream.flush().await?;
            }
            if let Some(speed) = shared.plan.bytes_per_second {
                let bytes = meter.bytes() - std::mem::replace(&mut carried, meter.bytes());
                sleep(Duration::from_secs(bytes) / speed.get()).await;
            }
            // The scenario notices a stall, so no host needs a timer.
            tokio::select! {
                biased;
                () = &mut ordered => {
                    self.obey().await?;
                    ordered.set(self.ordered.notified());
                }
                count = stream.read_buf(&mut buffer) => ensure!(count.context("reading")? > 0, "the server closed the connection"),
            }
        }
    }

    async fn obey(&self) -> Result<()> {
        loop {
            let order = *self.order.lock();
            self.view.lock().timed = matches!(order, HostOrder::Time | HostOrder::Reconnect);
            match order {
                HostOrder::Stall => self.ordered.notified().await,
                HostOrder::Read | HostOrder::Time => return Ok(()),
                HostOrder::Reconnect => bail!("it was told to connect again"),
            }
        }
    }
}
