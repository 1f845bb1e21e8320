//! Sends flows and the hits of rules to the gateway's log routes, if the cluster asks for that.
//!
//! Each reading is added to a *window*, which is on disk at once. At each interval the window is closed, and closed
//! windows leave the disk only once the receiver has them.

mod log;
mod meaning;
mod pace;
mod record;
mod spool;
#[cfg(test)]
mod tests;
mod window;

use std::{
    convert::Infallible,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::Mutex;
use serval_cli::printable;
use serval_enrollment::{FlowLogging, LoggedFlows};
use serval_explain::FlowJudge;
use serval_flows::KernelCounts;
use tokio::{task::spawn_blocking, time::sleep};
use tracing::{info, warn};

use self::{
    log::{FlowLog, JudgedReading},
    meaning::PeerNames,
    pace::{BatchFate, BatchPace},
    spool::{MAX_SPOOL_BYTES, RecordBatch, RecordKind},
};
use crate::{
    cluster::{ApiClient, ApiResponse},
    daemon::running_agent::RunningAgent,
    files::StateFile,
    store::StoreView,
};

/// For a new setting in the stream, which costs no request.
const LOOK_EVERY: Duration = Duration::from_secs(1);

type OpenLog = Box<dyn FnOnce() -> Mutex<FlowLog> + Send>;

pub struct LogExporter {
    agent: Arc<RunningAgent>,
    /// It waits for the disk, so only threads that may block touch it.
    log: LazyLock<Mutex<FlowLog>, OpenLog>,
    peers: Mutex<PeerNames>,
}

/// The sending of one kind of record.
#[derive(Default)]
struct RouteSender {
    pace: BatchPace,
    /// `None` until the next interval.
    due: Option<Instant>,
    /// Why the last batch did not arrive.
    failure: Option<String>,
}

impl LogExporter {
    pub fn new(agent: Arc<RunningAgent>) -> Arc<Self> {
        let host = agent.policy.host.clone();
        let folder = agent.state.path(StateFile::LogSpool);
        let open: OpenLog = Box::new(move || Mutex::new(FlowLog::open(&host, folder, MAX_SPOOL_BYTES)));
        Arc::new(Self { agent, log: LazyLock::new(open), peers: Mutex::default() })
    }

    /// Logs a reading whose flows have their decisions. `judge` and `view` are those of the latest policy.
    ///
    /// It blocks until the reading is on disk, and never waits for the network.
    pub fn record(&self, counts: &KernelCounts, judge: Option<&FlowJudge>, view: Option<&StoreView>) {
        if self.log.lock().setting().flows == LoggedFlows::Disabled {
            *self.peers.lock() = PeerNames::default();
            return;
        }
        let reading = JudgedReading {
            from: counts.from,
            until: counts.until,
            flows: &counts.flows,
            hits: &meaning::rule_hits(&counts.flows, judge),
            peer: &|end| self.peers.lock().peer(view?, end),
        };
        let way = self.agent.policy.wanted().failsafe_inputs.failsafes;
        self.with_log(0, |log| log.add(&reading, &way, Instant::now()));
    }

    pub async fn run(self: Arc<Self>) -> Infallible {
        let mut setting = self.apart(0, |log| log.setting()).await;
        let mut senders = RecordKind::ALL.map(|_| RouteSender::default());
        // Hosts that start together, or learn of a setting together, spread over a whole interval.
        let spread = |setting: FlowLogging| Instant::now() + setting.interval.mul_f64(rand::random());
        let mut interval_ends = spread(setting);
        let mut pause = Duration::ZERO;
        loop {
            if let Some(announced) = self.announced().filter(|announced| *announced != setting) {
                setting = announced;
                self.apart(0, move |log| log.follow(announced)).await;
                senders = Default::default();
                interval_ends = spread(setting);
            }
            let now = Instant::now();
            if setting.flows != LoggedFlows::Disabled && interval_ends <= now {
                interval_ends = now + setting.interval.mul_f64(rand::random_range(0.9..1.1));
                pause = setting.interval / self.apart(0, move |log| log.end_interval(now)).await;
                senders.iter_mut().for_each(|sender| sender.due = sender.due.or(Some(now)));
            }
            for (kind, sender) in RecordKind::ALL.into_iter().zip(&mut senders) {
                if sender.due.is_some_and(|due| due <= now) {
                    let has_more = self.send_oldest(kind, sender).await;
                    sender.due = has_more.then(|| Instant::now() + pause);
                }
            }
            if let Some(status) = &mut *self.agent.log_status.lock() {
                status.failure = senders.iter().find_map(|sender| sender.failure.clone());
            }
            sleep(LOOK_EVERY).await;
        }
    }

    /// A stored copy does not count, since no change of the beacon is written to it.
    fn announced(&self) -> Option<FlowLogging> {
        self.agent.policy.streamed().filter(|_| self.agent.policy.tunnel().is_in_sync)?.flow_logging()
    }

    /// Returns whether to go on before the next interval.
    async fn send_oldest(self: &Arc<Self>, kind: RecordKind, sender: &mut RouteSender) -> bool {
        let most = sender.pace.bytes;
        let Some(batch) = self.apart(0, move |log| log.spool.oldest(kind, most)).await else { return false };
        let answer = self.post(&batch).await;
        let fate = sender.pace.judge(&batch, answer.as_ref().ok().map(|answer| answer.status));
        let failure = answer.and_then(ApiResponse::ok).err().map(|error| printable(&format!("{error:#}")));
        let records = batch.records();
        match (&failure, &sender.failure) {
            (Some(why), _) if fate == BatchFate::Refused => warn!("{records} records of {kind} are lost: {why}"),
            (Some(why), None) => warn!("the records of {kind} wait on disk: {why}"),
            (None, Some(_)) => info!("the records of {kind} arrive again"),
            _ => {}
        }
        sender.failure = failure;
        match fate {
            BatchFate::Delivered => {
                self.agent.metrics.log_records_sent.inc_by(records);
                self.apart(0, move |log| log.spool.finish(&batch)).await
            }
            BatchFate::Refused => self.apart(records, move |log| log.spool.finish(&batch)).await,
            BatchFate::TooLarge => true,
            BatchFate::Failed => false,
        }
    }

    async fn post(&self, batch: &RecordBatch) -> Result<ApiResponse> {
        let path = match batch.kind {
            RecordKind::Flows => "/ingestion/api/v1/flows/logs/bulk",
            RecordKind::Rules => "/ingestion/api/v1/policy_activity/logs/bulk",
        };
        let kubeconfig = self.agent.host.kubeconfig.clone();
        spawn_blocking(move || ApiClient::load(&kubeconfig)).await??.post_once(path, batch.lines.clone()).await
    }

    /// [`Self::with_log`], away from the thread that serves policy.
    async fn apart<T: Send + 'static>(
        self: &Arc<Self>,
        refused: u64,
        work: impl FnOnce(&mut FlowLog) -> T + Send + 'static,
    ) -> T {
        let exporter = self.clone();
        match spawn_blocking(move || exporter.with_log(refused, work)).await {
            Ok(value) => value,
            // The process is ending, or a panic has been logged. Neither is a reason to stop serving Felix.
            Err(_) => std::future::pending().await,
        }
    }

    /// Afterwards the status and the metrics show the log, with `refused` more records lost.
    fn with_log<T>(&self, refused: u64, work: impl FnOnce(&mut FlowLog) -> T) -> T {
        let mut log = self.log.lock();
        let value = work(&mut log);
        self.agent.metrics.log_records_lost.inc_by(log.count_losses(refused));
        self.agent.metrics.log_spool_bytes.set(log.spool.bytes() as i64);
        let mut status = log.status();
        let mut shown = self.agent.log_status.lock();
        if let Some(status) = &mut status {
            status.failure = shown.take().and_then(|shown| shown.failure);
        }
        *shown = status;
        value
    }
}
