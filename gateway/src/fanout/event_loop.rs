//! The task that gives turns to a worker's mail, its broadcast and its periodic jobs.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use prometheus_client::metrics::gauge::Gauge;
use serval_protocol::{Now, server::CloseReason};
use tokio::{sync::watch, time::MissedTickBehavior};

use super::{
    broadcast::Fanout,
    listing,
    mail::{Inbox, Mail},
    pace::{Drain, Shedding, TICK},
};
use crate::{connection_limit::ConnectionLimit, driver::watch_descriptor, health::ReplicaHealth};

/// After input that needed no answer, more of the kind is let gather for this long. Waking for each pong would cost
/// as much as the pings do.
const NAP: Duration = Duration::from_millis(3);

pub struct EventLoop {
    fanout: Fanout,
    inbox: Inbox,
    drain: Drain,
    shedding: Option<Shedding>,
    revocations: watch::Receiver<()>,
    connections: ConnectionLimit,
    health: Arc<ReplicaHealth>,
    streams: Gauge,
}

impl EventLoop {
    pub fn new(
        fanout: Fanout,
        inbox: Inbox,
        drain: Drain,
        revocations: watch::Receiver<()>,
        connections: ConnectionLimit,
        health: Arc<ReplicaHealth>,
    ) -> Self {
        let streams = fanout.feeds.metrics.worker_streams.get_or_create(&[("worker", fanout.worker)]).clone();
        Self { fanout, inbox, drain, shedding: None, revocations, connections, health, streams }
    }

    /// Returns when it has drained.
    pub async fn run(mut self) -> io::Result<()> {
        self.fanout.driver.start()?;
        let wake = watch_descriptor(&*self.fanout.driver)?;
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut naps = false;
        while !self.drain.has_begun() || self.fanout.table.len() > 0 || self.fanout.driver.is_busy() {
            let busy = !self.fanout.table.schedule.is_empty() || !naps && self.fanout.driver.is_busy();
            if !busy {
                self.fanout.driver.set_awaited(!naps)?;
            }
            tokio::select! {
                biased;
                _ = ticks.tick() => self.tick(serval_relay::now()),
                () = self.inbox.rung() => {}
                () = tokio::task::yield_now(), if busy => {}
                () = async { tokio::time::sleep(NAP).await }, if !busy && naps => {}
                ready = wake.readable(), if !busy && !naps => ready?.clear_ready(),
            }
            self.read_mail();
            // Before every round, and not with the ticks: a change that follows a revocation must not overtake it.
            if self.revocations.has_changed().unwrap_or(false) {
                self.revocations.mark_unchanged();
                self.fanout.end_revoked();
            }
            naps = self.fanout.turn(serval_relay::now())?;
        }
        Ok(())
    }

    /// Takes all that is waiting, so that one send carries it.
    fn read_mail(&mut self) {
        let fanout = &mut self.fanout;
        for mail in self.inbox.take() {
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
                Mail::AskInForce(number, reply) => _ = reply.send(listing::ask_in_force(&mut fanout.table, number)),
            }
        }
    }

    fn tick(&mut self, now: Now) {
        self.fanout.tick(now);
        let table = &mut self.fanout.table;
        self.health.beat(self.fanout.worker, table.len());
        self.streams.set(table.len() as i64);
        if self.connections.has_displaced() {
            table.close_some(usize::MAX, &CloseReason::Rebalanced, |stream| stream.client.place.is_displaced());
        }
        self.drain.tick(table, now.instant);
        if let Some(shedding) = &mut self.shedding {
            shedding.tick(table, now.instant);
        }
    }
}
