//! The task that gives turns to a worker's mail, its broadcast and its periodic jobs.

use std::{
    io,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use serval_protocol::{Now, server::CloseReason};
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};

use super::{
    broadcast::Fanout,
    listing,
    mail::{FEW_STREAMS, Inbox, Mail, MailBell},
    pace::{Drain, Shedding, TICK},
};
use crate::{
    connection_limit::ConnectionLimit,
    driver::{CALLS_FROM_ELSEWHERE, watch_descriptor},
    health::ReplicaHealth,
};

/// After input that needed no answer, more of the kind is let gather for this long. Waking for each pong would cost
/// as much as the pings do.
const NAP: Duration = Duration::from_millis(3);

/// The time between two ticks of a worker that has no job for them but its streams' timers.
const IDLE_TICK: Duration = Duration::from_millis(500);

pub struct EventLoop {
    /// Only [`MailBell::stand_in`] competes for it, and never waits.
    state: Arc<Mutex<WorkerState>>,
    bell: Arc<MailBell>,
}

struct WorkerState {
    fanout: Fanout,
    inbox: mpsc::Receiver<Mail>,
    drain: Drain,
    shedding: Option<Shedding>,
    revocations: watch::Receiver<()>,
    connections: ConnectionLimit,
    health: Arc<ReplicaHealth>,
    streams: Gauge,
    /// When the last tick was, and how many streams there were.
    ticked: (Instant, usize),
}

impl EventLoop {
    pub fn new(
        fanout: Fanout,
        Inbox { receiver: inbox, bell }: Inbox,
        drain: Drain,
        revocations: watch::Receiver<()>,
        connections: ConnectionLimit,
        health: Arc<ReplicaHealth>,
    ) -> Self {
        let streams = fanout.feeds.metrics.worker_streams.get_or_create(&[("worker", fanout.worker)]).clone();
        let ticked = (Instant::now(), 0);
        let state =
            WorkerState { fanout, inbox, drain, shedding: None, revocations, connections, health, streams, ticked };
        let state = Arc::new(Mutex::new(state));
        let weak = Arc::downgrade(&state);
        let stand_in = move || weak.upgrade().is_some_and(|state| state.try_lock().is_some_and(|mut it| it.stand_in()));
        bell.stand_in.get_or_init(|| Box::new(stand_in));
        Self { state, bell }
    }

    /// Returns when it has drained.
    pub async fn run(self) -> io::Result<()> {
        let (wake, mut revocations) = {
            let mut state = self.state.lock();
            state.fanout.driver.start()?;
            (watch_descriptor(&*state.fanout.driver)?, state.revocations.clone())
        };
        let mut tick = pin!(sleep(Duration::ZERO));
        let (mut busy, mut naps) = (false, false);
        loop {
            let mut is_tick = false;
            tokio::select! {
                biased;
                () = &mut tick => is_tick = true,
                () = self.bell.rung() => {}
                () = tokio::task::yield_now(), if busy => {}
                () = async { sleep(NAP).await }, if !busy && naps => {}
                ready = wake.readable(), if !busy && !naps => ready?.clear_ready(),
                Ok(()) = revocations.changed() => {}
            }
            let state = &mut *self.state.lock();
            naps = state.turn(is_tick)?;
            let Fanout { table, driver, .. } = &mut state.fanout;
            if state.drain.has_begun() && table.len() == 0 && !driver.is_busy() {
                return Ok(());
            }
            busy = !table.schedule.is_empty() || !naps && driver.is_busy();
            if !busy {
                driver.set_awaited(!naps)?;
            }
            let due = state.next_tick().into();
            if due != tick.deadline() {
                tick.as_mut().reset(due);
            }
        }
    }
}

impl WorkerState {
    /// Returns what [`Fanout::turn`] does.
    fn turn(&mut self, is_tick: bool) -> io::Result<bool> {
        self.read_mail(usize::MAX);
        if is_tick {
            self.tick(serval_relay::now());
        }
        // Before every round, and not with the ticks: a change that follows a revocation must not overtake it.
        if self.revocations.has_changed().unwrap_or(false) {
            self.revocations.mark_unchanged();
            self.fanout.end_revoked();
        }
        self.fanout.turn(serval_relay::now())
    }

    fn stand_in(&mut self) -> bool {
        // Each piece of mail and each send can call the driver once.
        if !self.fanout.is_idle() || self.inbox.len() > CALLS_FROM_ELSEWHERE - FEW_STREAMS {
            return false;
        }
        self.read_mail(CALLS_FROM_ELSEWHERE - FEW_STREAMS);
        let may_send =
            self.fanout.table.schedule.has_only(FEW_STREAMS) && !self.revocations.has_changed().unwrap_or(true);
        may_send && self.fanout.send_from_elsewhere(serval_relay::now()).is_ok() && self.fanout.is_idle()
    }

    fn next_tick(&self) -> Instant {
        let (last, streams) = self.ticked;
        let is_closing = self.drain.has_begun() || self.shedding.is_some();
        if is_closing || streams != self.fanout.table.len() || self.fanout.awaits_tick() {
            return last + TICK;
        }
        self.fanout.timers_due.clamp(last + TICK, last + IDLE_TICK)
    }

    /// Takes what is waiting, so that one send carries it.
    fn read_mail(&mut self, most: usize) {
        let fanout = &mut self.fanout;
        for mail in (0..self.inbox.len().min(most)).map_while(|_| self.inbox.try_recv().ok()) {
            match mail {
                Mail::Event(syncer, event) => fanout.publish(syncer, event),
                Mail::Routed(routed) => fanout.route(routed),
                Mail::Subscribe(ticket, subscription) => fanout.subscribe(ticket, subscription),
                Mail::Answer(ticket, answer) => fanout.answer(ticket, answer),
                Mail::Reclaim => fanout.table.sweep(),
                Mail::Arrival(arrival) => {
                    if let Err(error) = fanout.adopt(*arrival, serval_relay::now()) {
                        tracing::error!(%error, "cannot take over a connection");
                    }
                }
                Mail::Shed { share, within } => {
                    self.shedding = Some(Shedding::new(&fanout.table, share, Instant::now() + within))
                }
                Mail::List(wanted, reply) => {
                    _ = reply.send(listing::list(&mut fanout.table, &fanout.feeds, &wanted, Instant::now()))
                }
                Mail::ListSome(from, reply) => {
                    _ = reply.send(listing::list_some(&mut fanout.table, &fanout.feeds, from, Instant::now()))
                }
                Mail::AskInForce(number, reply) => _ = reply.send(listing::ask_in_force(&mut fanout.table, number)),
                Mail::ListFlowTunnels(from, reply) => _ = reply.send(listing::flow_tunnels(&mut fanout.table, from)),
                Mail::AskPage(request) => fanout.ask_page(*request),
            }
        }
    }

    fn tick(&mut self, now: Now) {
        self.fanout.tick(now);
        let table = &mut self.fanout.table;
        self.health.beat(self.fanout.worker, table.len());
        self.streams.set(table.len() as i64);
        self.ticked = (now.instant, table.len());
        if self.connections.has_displaced() {
            table.close_some(usize::MAX, &CloseReason::Rebalanced, |stream| stream.client.place.is_displaced());
        }
        self.drain.tick(table, now.instant);
        self.shedding.take_if(|shedding| shedding.tick(table, now.instant));
    }
}
