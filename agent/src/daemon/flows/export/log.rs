//! A host's log: which of a reading's flows it takes, when they are ready to be sent, and what was lost.

use std::{
    fs,
    net::SocketAddr,
    path::PathBuf,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serval_calico::ADDED_TIERS;
use serval_enrollment::{FlowLogging, LoggedFlows};
use serval_flows::{Flow, FlowDirection, FlowKey, FlowPeer, FlowPorts, RuleHits};
use tracing::{info, warn};

use super::{
    spool::{LogSpool, RecordKind},
    window::LogWindow,
};
use crate::{
    config::{DNS_PORT, Failsafes},
    files,
    status::LogStatus,
};

/// Each request is a connection, and so a flow. Such flows wait for others, or for this long.
pub const OWN_FLOWS_WAIT: Duration = Duration::from_secs(3600);
/// To one route in an interval, for each window that the interval made. So a busy host keeps up with its own records,
/// and what a fleet sends after an outage has a bound.
pub const BATCHES_PER_WINDOW: u32 = 8;
/// In the spool's folder.
const NOTE: &str = "note";

/// One reading of the kernel, once it has been judged.
pub struct JudgedReading<'a> {
    pub from: u64,
    pub until: u64,
    pub flows: &'a [Flow],
    /// Those of these flows alone.
    pub hits: &'a [RuleHits],
    pub peer: &'a dyn Fn(IpNet) -> Option<FlowPeer>,
}

/// What the next agent must know before it reaches a gateway. The beacon of its stored copy may be much older.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct LogNote {
    /// A [`FlowLogging`].
    setting: String,
    lost: u64,
}

pub struct FlowLog {
    host: String,
    note: PathBuf,
    setting: FlowLogging,
    window: LogWindow,
    /// When the window is worth sending. `None` while it is empty.
    worth_sending: Option<Instant>,
    /// Those that have ended early in this interval.
    full_windows: u32,
    pub spool: LogSpool,
    /// Since the logs were turned on.
    lost: u64,
}

impl FlowLog {
    pub fn open(host: &str, folder: PathBuf, limit: u64) -> Self {
        let note = folder.join(NOTE);
        let LogNote { setting, lost } =
            serde_json::from_slice(&fs::read(&note).unwrap_or_default()).unwrap_or_default();
        Self {
            host: host.to_owned(),
            note,
            setting: FlowLogging::parse(&setting).unwrap_or_default(),
            window: LogWindow::default(),
            worth_sending: None,
            full_windows: 0,
            spool: LogSpool::open(folder, limit),
            lost,
        }
    }

    pub fn setting(&self) -> FlowLogging {
        self.setting
    }

    /// Turning the logs off drops what waits, since its receiver may be gone for good.
    pub fn follow(&mut self, setting: FlowLogging) {
        if setting.flows != self.setting.flows {
            info!(flows = %setting.flows, "the cluster has changed which flows are logged");
        }
        self.setting = setting;
        if setting.flows == LoggedFlows::Disabled {
            self.end_window();
            self.spool.clear();
            self.lost = 0;
        } else {
            self.save_note();
        }
    }

    /// On return the reading would survive a power cut. `way` is the agent's own way to the gateway.
    pub fn add(&mut self, reading: &JudgedReading, way: &Failsafes, now: Instant) {
        let takes_all = match self.setting.flows {
            LoggedFlows::Disabled => return,
            flows => flows == LoggedFlows::All,
        };
        let is_listed = |hits: &&RuleHits| hits.count > 0 && !ADDED_TIERS.contains(&hits.place.tier.as_str());
        let mut hits = reading.hits.iter().filter(is_listed).peekable();
        if hits.peek().is_some() {
            hits.for_each(|hits| self.window.add_hits(hits, reading.from, reading.until));
            self.spool.write(RecordKind::Rules, self.window.rule_records(&self.host));
            self.worth_sending = Some(now);
        }

        let is_logged = |flow: &&Flow| flow.tally.count > 0 && (takes_all || !flow.key.allowed);
        let mut flows = reading.flows.iter().filter(is_logged).peekable();
        while let Some(flow) = flows.next() {
            self.window.add_flow(flow, reading.from, reading.peer);
            let worth_sending = if is_on_way(&flow.key, way) { now + OWN_FLOWS_WAIT } else { now };
            self.worth_sending = Some(self.worth_sending.map_or(worth_sending, |earlier| earlier.min(worth_sending)));
            if self.window.is_full() || flows.peek().is_none() {
                self.spool.write(RecordKind::Flows, self.window.flow_records(&self.host));
            }
            if self.window.is_full() {
                self.end_window();
                self.full_windows += 1;
            }
        }
    }

    /// Ends the interval, so that its records can be sent. Returns how many batches a route may get in the next.
    pub fn end_interval(&mut self, now: Instant) -> u32 {
        if self.worth_sending.is_some_and(|time| time <= now) {
            self.end_window();
        }
        BATCHES_PER_WINDOW * (1 + std::mem::take(&mut self.full_windows))
    }

    fn end_window(&mut self) {
        self.spool.close_window();
        self.window = LogWindow::default();
        self.worth_sending = None;
    }

    /// Adds what the spool has dropped, and `refused` records, to the lasting count. It returns their sum.
    pub fn count_losses(&mut self, refused: u64) -> u64 {
        let dropped = self.spool.take_lost();
        if dropped > 0 {
            warn!("{dropped} log records were dropped before they could be sent");
        }
        if dropped + refused > 0 {
            self.lost = self.lost.saturating_add(dropped + refused);
            self.save_note();
        }
        dropped + refused
    }

    /// `None` while the logs are off.
    pub fn status(&self) -> Option<LogStatus> {
        let flows = Some(self.setting.flows).filter(|flows| *flows != LoggedFlows::Disabled)?.to_string();
        Some(LogStatus { flows, spooled_bytes: self.spool.bytes(), lost_records: self.lost, failure: None })
    }

    fn save_note(&self) {
        let note = serde_json::json!(LogNote { setting: self.setting.to_string(), lost: self.lost }).to_string();
        // The spool says so if its folder cannot be written.
        let _ = self.note.parent().map(files::create_folder);
        let _ = files::replace(&self.note, &note);
    }
}

/// Whether sending a batch can have caused it.
fn is_on_way(key: &FlowKey, way: &Failsafes) -> bool {
    let FlowPorts::One(port) = key.ports else { return false };
    let to = SocketAddr::new(key.to.addr(), port);
    key.direction == FlowDirection::Out && key.allowed && (port == DNS_PORT || way.servers.contains(&to))
}
