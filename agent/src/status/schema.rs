//! The requests on the socket, and the JSON of the status. A command may be one release newer than the running agent.

use std::fmt;

use serde::{Deserialize, Serialize};
use serval_report::{BreakGlass, Exposure, NewlyDenied, Opening};

use crate::machine::clock;

/// The question follows, as JSON in base64. Any other path gets the status.
pub const EXPLAIN_PATH: &str = "/explain/";
/// An encoded `FlowQuestion` follows in base64. The answer is one page, in base64 in a JSON string.
pub const FLOWS_PATH: &str = "/flows/";
/// A [`BreakGlassRequest`] follows, as JSON in base64. Only root may ask.
pub const BREAK_GLASS_PATH: &str = "/break-glass/";
/// Of an answer.
pub const MAX_STATUS_BYTES: usize = 1024 * 1024;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AgentStatus {
    pub version: String,
    pub host: String,
    pub server: String,
    pub started: i64,
    /// In sync, and with no fault.
    pub ready: bool,
    /// Whether the store is current or, in legacy mode, the certificate valid.
    pub in_sync: bool,
    /// `in_sync` in words.
    pub state: String,
    pub keys: Option<u64>,
    /// Felix and the like. Absent in legacy mode, where they go to Typha.
    pub clients: Option<u64>,
    pub staleness_seconds: Option<f64>,
    /// Absent in legacy mode, where the agent cannot tell.
    pub enforcing: Option<bool>,
    /// The gravest first.
    pub faults: Vec<NamedFault>,
    /// Absent in legacy mode.
    pub exposure: Option<Exposure>,
    /// What strangers can reach although no policy names it.
    pub uncovered: Vec<String>,
    /// Why the firewall is not the one that the cluster's policy describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diverges: Option<String>,
    /// Absent unless some host is quarantined.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quarantine: Option<QuarantineStatus>,
    pub stored_copy: Option<CopyStatus>,
    /// Absent from an agent that keeps no flows.
    pub flows: Option<FlowStatus>,
    /// Absent in legacy mode.
    pub sweeps: Option<SweepStatus>,
    /// Why the host has not followed the cluster to a new endpoint or CA.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_following: Option<String>,
    /// Absent unless the cluster asks for flow logs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logs: Option<LogStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum BreakGlassRequest {
    Open {
        openings: Vec<Opening>,
        seconds: u32,
        by: String,
        accepts_older_policy: bool,
    },
    /// With no openings, it ends all.
    End {
        openings: Vec<Opening>,
        by: String,
    },
    /// Gives Felix a new stamp, behind all that it has been given.
    Restamp,
    Look,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct BreakGlassAnswer {
    pub standing: Vec<BreakGlass>,
    /// Those that the request has ended.
    pub ended: Vec<BreakGlass>,
    /// Why the request's change is not on disk.
    pub unstored: Option<String>,
    /// The latest that Felix has been given.
    pub stamp: String,
    /// Whether a Felix is in sync with the agent.
    pub has_felix: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NamedFault {
    pub name: String,
    pub detail: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CopyStatus {
    /// In seconds since 1970. Absent while there is none.
    pub written: Option<i64>,
    /// Why it cannot be replaced.
    pub failure: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LogStatus {
    /// `Denied` or `All`.
    pub flows: String,
    /// On disk, of the records that have not been delivered.
    pub spooled_bytes: u64,
    /// Since the logs were turned on.
    pub lost_records: u64,
    /// Why the last batch did not arrive.
    pub failure: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QuarantineStatus {
    /// Since when this host is quarantined, in seconds since 1970.
    pub since: Option<u64>,
    /// Who may still reach its SSH.
    pub ssh_from: Vec<String>,
    /// The other hosts that are quarantined.
    pub refused_hosts: usize,
    /// Whether all of that is in the kernel and on disk.
    pub in_force: bool,
}

impl fmt::Display for QuarantineStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sources = if self.ssh_from.is_empty() { "nobody".to_owned() } else { self.ssh_from.join(", ") };
        match self.since.map(|since| clock::date(since as i64)) {
            Some(since) => write!(f, "this host is quarantined, since {since}; SSH from {sources}")?,
            None if self.refused_hosts == 1 => write!(f, "this host refuses 1 quarantined host")?,
            None => write!(f, "this host refuses {} quarantined hosts", self.refused_hosts)?,
        }
        if self.in_force { Ok(()) } else { f.write_str("; that is not wholly in force") }
    }
}

impl fmt::Display for LogStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { flows, spooled_bytes, lost_records, failure } = self;
        write!(
            f,
            "{} flows; {} KiB wait, and {lost_records} records were lost",
            flows.to_lowercase(),
            spooled_bytes / 1024
        )?;
        failure.as_ref().map_or(Ok(()), |why| write!(f, "; the last batch failed: {why}"))
    }
}

impl fmt::Display for CopyStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.written.map(clock::date), &self.failure) {
            (Some(date), None) => write!(f, "written on {date}"),
            (Some(date), Some(why)) => write!(f, "the copy is old, from {date}: {why}"),
            (None, None) => write!(f, "none yet"),
            (None, Some(why)) => write!(f, "none, so a boot without the gateway leaves this host unprotected: {why}"),
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FlowStatus {
    /// Why the host's connections are not being counted. That is no fault.
    pub not_counting: Option<String>,
    /// In the history.
    pub flows: u64,
    /// The history's start, in seconds since 1970.
    pub since: Option<u64>,
    /// Why the history cannot be written.
    pub unstored: Option<String>,
    pub newly_denied: NewlyDenied,
}

impl FlowStatus {
    /// `None` unless connections that used to succeed are being denied.
    pub fn denials(&self) -> Option<String> {
        let each = Vec::from_iter(self.newly_denied.0.iter().map(|(policy, flows)| format!("{flows} by {policy}")));
        (!each.is_empty()).then(|| format!("flows that used to succeed are denied: {}", each.join(", ")))
    }
}

impl fmt::Display for FlowStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.not_counting, self.since) {
            (Some(why), _) => write!(f, "not counting: {why}")?,
            (None, since) => write!(f, "counting; {} since {}", self.flows, clock::date(since.unwrap_or(0) as i64))?,
        }
        self.unstored.as_ref().map_or(Ok(()), |why| write!(f, "; a restart would lose the latest: {why}"))
    }
}

/// What becomes of open connections that policy denies.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SweepStatus {
    /// Whether only a quarantine ends them.
    pub keeps: bool,
    /// Since the agent started.
    pub ended: u64,
    /// Those that policy may or may not deny, at the last sweep of all connections.
    pub undecided: u64,
    /// One of those, with the reason.
    pub doubt: Option<String>,
    /// Why none can be ended now.
    pub held_up: Option<String>,
    /// Why the last ones may be taken up again.
    pub unbarred: Option<String>,
}

impl fmt::Display for SweepStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let which = if self.keeps { "only connections that a quarantine denies" } else { "denied connections" };
        write!(f, "{which}; {} so far", self.ended)?;
        if let Some(why) = &self.held_up {
            write!(f, "; held up: {why}")?;
        }
        if let Some(doubt) = &self.doubt {
            write!(f, "; {} undecided, such as {doubt}", self.undecided)?;
        }
        self.unbarred.as_ref().map_or(Ok(()), |why| write!(f, "; their servers may take some up again: {why}"))
    }
}

impl AgentStatus {
    pub fn new(host: &str, server: &str) -> Self {
        let version = env!("CARGO_PKG_VERSION").to_owned();
        Self { version, host: host.to_owned(), server: server.to_owned(), started: clock::now(), ..Self::default() }
    }
}
