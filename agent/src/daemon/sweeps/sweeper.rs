//! When a sweep starts, and its steps.

use std::{
    fs, mem,
    os::unix::fs::{FileTypeExt, MetadataExt},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, bail};
use serval_explain::{FlowJudge, NewDenials};
use serval_flows::{ConnectionFilter, EndOutcome};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{info, warn};

use super::{
    condemned::{CondemnedConnections, ConnectionTrial},
    grounds::{GroundsWatch, SweepGrounds, SweepTask},
};
use crate::{
    daemon::{running_agent::RunningAgent, sweep_desk},
    netfilter::sweeping,
};

/// For what comes with no change to the store, such as a new address of the host.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Between two looks, however often the store changes.
const LOOK_SPACING: Duration = Duration::from_millis(25);
/// For the other objects of one `kubectl apply`, after the first.
const GATHERING: Duration = Duration::from_millis(250);
/// A connection ends only if it is denied at both ends of this time. So it outlives a policy that is deleted and made anew.
const GRACE: Duration = Duration::from_millis(750);
/// Between the starts of two sweeps for changes to peers. Each has Felix write two stamps.
const PEER_SPACING: Duration = Duration::from_secs(1);
/// Listing and judging may take one part in so many of the time.
const WORK_SHARE: u32 = 4;
/// They may take this much at once for changes to peers, and twice as much for any other.
const WORK_BURST: Duration = Duration::from_secs(2);
/// After this long, the status says what a sweep is waiting for.
const PATIENCE: Duration = Duration::from_secs(2);
/// It waits so many times that long. It then starts again, so as not to hold on to an old store.
const MAX_WAITS: usize = 5;
const RETRY_AFTER: Duration = Duration::from_secs(5);

pub struct ConnectionSweeper {
    agent: Arc<RunningAgent>,
    watch: GroundsWatch,
    task: SweepTask,
    /// That of the last sweep.
    judge: Option<FlowJudge>,
    last_start: Instant,
    /// When the time that sweeps have taken will have been earned back.
    paid_at: Instant,
}

impl ConnectionSweeper {
    pub fn new(agent: Arc<RunningAgent>, watch: GroundsWatch) -> Self {
        let now = Instant::now();
        Self { agent, watch, task: SweepTask::default(), judge: None, last_start: now, paid_at: now }
    }

    pub async fn run(mut self) -> Result<()> {
        let agent = self.agent.clone();
        let mut requests = agent.sweeps.requests.subscribe();
        // A change that came during a sweep has had its time already.
        let mut gathered_at = Instant::now();
        loop {
            let request = *requests.borrow_and_update();
            let grounds = self.watch.look(self.judge.as_ref(), &mut self.task);
            let is_awaited = request > *agent.sweeps.swept.borrow();
            let Some(grounds) = grounds.filter(|_| self.task.denials != NewDenials::None) else {
                self.hold_up(None);
                agent.sweeps.swept.send_if_modified(|swept| mem::replace(swept, request) != request);
                sleep(LOOK_SPACING).await;
                tokio::select! {
                    () = agent.policy.sweep_due.notified() => {}
                    _ = requests.changed() => {}
                    () = sleep(LOOK_EVERY) => {}
                }
                gathered_at = Instant::now() + GATHERING;
                continue;
            };
            let may_start = self.may_start(is_awaited);
            if may_start && mem::take(&mut self.task.awaits_felix) {
                sweep_desk::issue(&agent.sweeps.tickets);
            }
            if !may_start || Instant::now() < gathered_at {
                sleep(LOOK_SPACING).await;
                continue;
            }
            match self.sweep(grounds).await {
                Ok(true) if self.watch.has_new_context() => {}
                Ok(true) => _ = agent.sweeps.swept.send_replace(request),
                Ok(false) => self.task.denials = NewDenials::Any,
                Err(error) => {
                    self.hold_up(Some(format!("{error:#}")));
                    self.task.denials = NewDenials::Any;
                    sleep(RETRY_AFTER).await;
                }
            }
        }
    }

    fn may_start(&self, is_awaited: bool) -> bool {
        let (now, burst) = (Instant::now(), WORK_BURST * WORK_SHARE);
        match is_awaited || self.task.denials == NewDenials::Any {
            true => self.paid_at <= now + 2 * burst,
            false => self.paid_at <= now + burst && now >= self.last_start + PEER_SPACING,
        }
    }

    /// Returns whether it has dealt with all connections.
    async fn sweep(&mut self, grounds: SweepGrounds) -> Result<bool> {
        let (agent, task) = (self.agent.clone(), mem::take(&mut self.task));
        self.last_start = Instant::now();
        // Until then, the firewall may let further connections in.
        if !self.await_felix().await {
            return Ok(false);
        }

        let began = Instant::now();
        let earlier = self.judge.take();
        let judge = self.judge.insert(grounds.judge());
        // Any other connection then stays undecided, but a quarantine must not pass for being in force.
        if let Some(problem) = judge.problem().filter(|_| grounds.has_quarantine()) {
            bail!("no connection can be judged: {problem}");
        }
        let trial = ConnectionTrial { judge, earlier: earlier.as_ref(), setting: grounds.setting() };
        let networks =
            if let NewDenials::Within(networks) = task.denials { Some(Vec::from_iter(networks)) } else { None };
        let filter = ConnectionFilter { networks, spared_sockets: own_sockets() };
        let mut condemned = CondemnedConnections::default();
        let listing = sweeping::list(&agent.state, &filter, |connection| condemned.consider(connection, &trial));
        self.pay_for(began);
        let is_whole = listing?.is_continue();
        agent.metrics.sweeps.inc();
        if filter.networks.is_none() {
            agent.metrics.connections_undecided.set(condemned.undecided as i64);
            let mut status = agent.sweeps.status.lock();
            status.undecided = condemned.undecided;
            status.doubt = condemned.doubt.take();
        }
        if !condemned.is_empty() {
            sleep_until(self.last_start + GRACE).await;
            self.end(condemned, &grounds, earlier.as_ref())?;
        }
        self.hold_up(None);
        Ok(is_whole)
    }

    /// Returns whether the last ticket has been answered.
    async fn await_felix(&self) -> bool {
        let ticket = *self.agent.sweeps.tickets.borrow();
        let mut written = self.agent.sweeps.written.subscribe();
        let is_answered = |written: &Result<u64, String>| written.as_ref().is_ok_and(|written| *written >= ticket);
        for _ in 0..MAX_WAITS {
            if timeout(PATIENCE, written.wait_for(is_answered)).await.is_ok() {
                return true;
            }
            let why = written.borrow().clone().err();
            self.hold_up(why.or_else(|| Some("Felix has not written the latest policy".to_owned())));
        }
        false
    }

    /// Ends those that the latest policy denies too.
    fn end(
        &mut self,
        mut condemned: CondemnedConnections,
        by: &SweepGrounds,
        earlier: Option<&FlowJudge>,
    ) -> Result<()> {
        let Some(latest) = self.watch.current() else { return Ok(()) };
        if !latest.is_same_as(by) {
            let began = Instant::now();
            condemned =
                condemned.retried(&ConnectionTrial { judge: &latest.judge(), earlier, setting: latest.setting() });
            self.pay_for(began);
        }
        let mut outcome = EndOutcome::default();
        let progress = condemned.end(&self.agent.state, &mut outcome);
        self.agent.metrics.connections_ended.inc_by(outcome.ended);
        let mut status = self.agent.sweeps.status.lock();
        status.ended += outcome.ended;
        if let Some(why) = outcome.unbarred.as_ref().filter(|_| status.unbarred != outcome.unbarred) {
            warn!("some ended connections may be taken up again by their servers: {why}");
        }
        status.unbarred = outcome.unbarred;
        progress
    }

    fn pay_for(&mut self, began: Instant) {
        self.paid_at = self.paid_at.max(began) + began.elapsed() * WORK_SHARE;
    }

    fn hold_up(&self, why: Option<String>) {
        self.agent.metrics.sweep_held_up.set(why.is_some().into());
        let before = mem::replace(&mut self.agent.sweeps.status.lock().held_up, why.clone());
        match (before, why) {
            (None, Some(why)) => info!("denied connections go on for now: {why}"),
            (Some(_), None) => info!("nothing keeps denied connections from being ended"),
            _ => {}
        }
    }
}

/// The agent outlives a panic of this thread.
impl Drop for ConnectionSweeper {
    fn drop(&mut self) {
        self.hold_up(Some("the agent has stopped ending connections; its log says why".to_owned()));
    }
}

/// Their inodes. A tunnel can outlast the failsafe for its address, and then only its being tracked keeps it open.
fn own_sockets() -> Vec<u64> {
    let files = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let sockets = files.filter_map(|file| fs::metadata(file.path()).ok()).filter(|it| it.file_type().is_socket());
    sockets.map(|socket| socket.ino()).collect()
}
