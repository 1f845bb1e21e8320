//! The loop that reads the kernel's counts: regularly, before an answer, and when the host's rules change.

use std::{
    future::pending,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, anyhow};
use serval_calico::PolicyName;
use serval_explain::FlowJudge;
use serval_flows::{FlowKey, KernelCounts, PolicyOutcome};
use serval_history::{FlowHistory, RecentReadings};
use tokio::{
    sync::mpsc,
    time::{sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::{
    answer::{self, AnswerSources, JudgeSource},
    judging::ReadingJudge,
    revisions::PolicyWatch,
    signal::DenialSignal,
    storage::HistoryStorage,
};
use crate::{
    daemon::flow_desk::{FlowDesk, MAX_WAITING, STOPPED, WaitingQuery},
    files::StateDir,
    machine::clock,
    netfilter,
    status::FlowStatus,
};

const READ_EVERY: Duration = Duration::from_secs(10);
/// A reading at a change of rules parts the connections before it from those after. There may be so many in a row, and
/// then one in each such time.
const CHANGE_READINGS: u32 = 8;
const CHANGE_READING_EVERY: Duration = Duration::from_secs(30);
/// After a reading has taken this long to fail, no answer waits for another.
const HANGING: Duration = Duration::from_secs(2);

pub struct FlowRecorder {
    state: StateDir,
    is_on: bool,
    desk: Arc<FlowDesk>,
    /// There is none in legacy mode.
    policy: Option<(Arc<PolicyWatch>, ReadingJudge)>,
    history: FlowHistory,
    recent: RecentReadings,
    storage: HistoryStorage,
    signal: DenialSignal,
    /// Why the last reading failed.
    not_counting: Option<String>,
    is_hanging: bool,
    /// The wall clock at the last reading.
    last_second: u64,
}

impl JudgeSource for ReadingJudge {
    fn judge(&mut self, staged: Option<&[PolicyName]>) -> Option<Arc<FlowJudge>> {
        self.latest_judge(staged)
    }

    fn has_staged_policies(&mut self) -> bool {
        self.view().is_some_and(|view| view.has_staged_policies())
    }
}

impl FlowRecorder {
    pub fn new(state: StateDir, is_on: bool, desk: Arc<FlowDesk>, watch: Option<Arc<PolicyWatch>>) -> Self {
        let policy = watch.map(|watch| (watch.clone(), ReadingJudge::new(watch.given())));
        let (storage, history) = HistoryStorage::open(state.clone());
        Self {
            state,
            is_on,
            desk,
            policy,
            history,
            recent: RecentReadings::default(),
            storage,
            signal: DenialSignal::default(),
            not_counting: None,
            is_hanging: false,
            last_second: 0,
        }
    }

    pub async fn run(mut self, mut queries: mpsc::Receiver<WaitingQuery>, stop: CancellationToken) -> Result<()> {
        let watch = self.policy.as_ref().map(|(watch, _)| watch.clone());
        let (mut due, mut changes_paid_at) = (Instant::now(), Instant::now());
        loop {
            let mut waiting = Vec::new();
            let may_follow = changes_paid_at < Instant::now() + CHANGE_READING_EVERY * CHANGE_READINGS;
            let change =
                async { if let Some(watch) = &watch { watch.changed.notified().await } else { pending().await } };
            tokio::select! {
                () = stop.cancelled() => break,
                () = sleep_until(due.into()) => {}
                () = change, if may_follow => changes_paid_at = changes_paid_at.max(Instant::now()) + CHANGE_READING_EVERY,
                Some(query) = queries.recv() => waiting.push(query),
            }
            stop.run_until_cancelled(self.next_second()).await;
            waiting.extend(std::iter::from_fn(|| queries.try_recv().ok()).take(MAX_WAITING));
            if !self.is_hanging || Instant::now() >= due {
                let began = Instant::now();
                self.read(false).await;
                due = if self.is_hanging { Instant::now() } else { began } + READ_EVERY;
            }
            self.publish();
            waiting.into_iter().for_each(|query| self.answer(query));
            self.storage.write_if_due(&self.history, false);
            self.desk.drop_old_answers();
        }
        // At a shutdown, what the unit has not given out is lost.
        if self.not_counting.is_none() {
            self.read(true).await;
        }
        self.storage.write_if_due(&self.history, true);
        Ok(())
    }

    /// Those who follow a host know a reading by its second.
    async fn next_second(&self) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        if now.as_secs() == self.last_second {
            sleep(Duration::from_millis((1001 - now.subsec_millis()).into())).await;
        }
    }

    async fn read(&mut self, is_last: bool) {
        let began = Instant::now();
        let counts = match self.is_on {
            true => netfilter::take_counts(&self.state).await,
            false => Err(anyhow!("counting is turned off by SERVAL_FLOWS")),
        };
        let clock = clock::look();
        self.is_hanging = counts.is_err() && began.elapsed() >= HANGING;
        if let Some((watch, judge)) = &mut self.policy {
            let version = if is_last { None } else { watch.version(!judge.has_store_of(&watch.given())).await };
            let (noted, now) = watch.take();
            judge.advance(noted, now, version);
            if counts.is_err() {
                judge.keep_latest(1);
            }
        }
        let failure = counts.as_ref().err().map(|error| format!("{error:#}"));
        match (&failure, &self.not_counting) {
            (Some(why), None) => info!("no connections are counted: {why}"),
            (None, Some(_)) => info!("connections are counted"),
            _ => {}
        }
        self.not_counting = failure;
        let Ok(mut counts) = counts else { return };
        let mut latest = None;
        if let Some((watch, judge)) = &mut self.policy {
            judge.judge(&mut counts.flows, began, watch.is_lagging());
            latest = judge.judge_in_use();
            watch.logs.record(&counts, latest.as_deref(), judge.view().as_ref());
        }
        let is_denied =
            |key: &FlowKey| latest.as_ref().is_some_and(|it| it.decide(key).outcome == PolicyOutcome::Denied);
        let lost = self.history.record(&counts, clock, is_denied);
        self.measure(&counts, lost);
        self.recent.add(counts.flows, clock);
        self.storage.is_behind = true;
        self.last_second = clock.wall;
    }

    fn measure(&self, counts: &KernelCounts, lost: u64) {
        let Some((watch, _)) = &self.policy else { return };
        let metrics = &watch.health.agent.metrics;
        for (outcome, allowed) in [("allowed", true), ("denied", false)] {
            let flows = counts.flows.iter().filter(|flow| flow.key.allowed == allowed);
            let connections = flows.fold(0, |sum, flow| flow.tally.count.saturating_add(sum));
            metrics.connections.get_or_create(&[("outcome", outcome)]).inc_by(connections);
        }
        metrics.connections_lost.inc_by(lost);
    }

    fn publish(&mut self) {
        let (clock, flows) = (clock::look(), self.history.flow_count());
        let newly_denied = self.history.newly_denied(clock);
        *self.desk.status.lock() = FlowStatus {
            not_counting: self.not_counting.clone(),
            flows: flows as u64,
            since: self.history.coverage(clock, true).since,
            unstored: self.storage.failure.clone(),
            newly_denied: newly_denied.clone(),
        };
        let Some((watch, _)) = &self.policy else { return };
        let mut report = watch.health.agent.base_report.lock();
        report.not_counting = self.not_counting.is_some();
        if let Some(newly_denied) = self.signal.follow(newly_denied, Instant::now()) {
            report.newly_denied = newly_denied;
        }
    }

    fn answer(&mut self, (query, asker): WaitingQuery) {
        if !asker.is_closed() {
            let sources = AnswerSources {
                history: &self.history,
                recent: &self.recent,
                clock: clock::look(),
                not_counting: self.not_counting.as_deref(),
                policy: self.policy.as_mut().map(|(_, judge)| judge as &mut dyn JudgeSource),
            };
            let _ = asker.send(answer::pages(sources.answer(&query)));
        }
    }
}

/// The agent outlives a panic of this thread, and must not go on repeating what the thread last said.
impl Drop for FlowRecorder {
    fn drop(&mut self) {
        *self.desk.status.lock() = FlowStatus { not_counting: Some(STOPPED.to_owned()), ..FlowStatus::default() };
        if let Some((watch, _)) = &self.policy {
            let mut report = watch.health.agent.base_report.lock();
            report.not_counting = true;
            report.newly_denied.0.clear();
        }
    }
}

#[test]
fn the_status_says_so_when_the_recorder_is_gone() {
    let (dir, desk) = (tempfile::TempDir::new().unwrap(), FlowDesk::new());
    let state = StateDir::at(&crate::settings::HostSettings::within(dir.path())).unwrap();
    let mut recorder = FlowRecorder::new(state, true, desk.clone(), None);
    recorder.publish();
    assert_eq!(desk.status.lock().not_counting, None);
    drop(recorder);
    assert_eq!(desk.status.lock().not_counting.as_deref(), Some(STOPPED));
}
