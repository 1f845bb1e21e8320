//! How long after a change was due each host had decoded it. The change itself says when it was due.

use std::{sync::LazyLock, time::SystemTime};

use hdrhistogram::Histogram;
use memchr::memmem::Finder;
use serde::{Deserialize, Serialize};
use serval_protocol::message::Update;

use super::frames::NotedUpdate;

/// On a real resource, the label whose value is when the change was due, in [`micros`].
pub const DUE_LABEL: &str = "serval-loadtest-due";
/// A synthetic change says it after this in its resource version, which a deletion has too.
pub const DUE_PREFIX: &str = "due-";

/// Since 1970.
pub fn micros(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}

pub(super) fn due(update: &Update<'_>) -> Option<u64> {
    static LABEL: LazyLock<Finder<'static>> =
        LazyLock::new(|| Finder::new(&format!("\"{DUE_LABEL}\":\"")).into_owned());
    let labelled = || Some(&update.value[LABEL.find(update.value)? + LABEL.needle().len()..]);
    let digits = update.v3_resource_version.strip_prefix(DUE_PREFIX.as_bytes()).or_else(labelled)?;
    str::from_utf8(digits.split(|byte| !byte.is_ascii_digit()).next()?).ok()?.parse().ok()
}

/// Over every change and host. As JSON it is pairs of microseconds and a count, so that runs can be merged.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(from = "Vec<(u64, u64)>", into = "Vec<(u64, u64)>")]
pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(3_600_000_000, 3).expect("an hour in three digits is a valid range"))
    }
}

impl Latencies {
    pub fn record(&mut self, micros: u64, count: u64) {
        self.0.saturating_record_n(micros, count);
    }

    pub fn add(&mut self, other: &Self) {
        other.0.iter_recorded().for_each(|step| self.record(step.value_iterated_to(), step.count_at_value()));
    }

    pub fn samples(&self) -> u64 {
        self.0.len()
    }

    /// The 100th is the longest.
    pub fn percentile_ms(&self, percent: u8) -> f64 {
        self.0.value_at_percentile(percent.into()) as f64 / 1000.0
    }
}

impl From<Vec<(u64, u64)>> for Latencies {
    fn from(pairs: Vec<(u64, u64)>) -> Self {
        let mut latencies = Self::default();
        pairs.into_iter().for_each(|(micros, count)| latencies.record(micros, count));
        latencies
    }
}

impl From<Latencies> for Vec<(u64, u64)> {
    fn from(latencies: Latencies) -> Self {
        latencies.0.iter_recorded().map(|step| (step.value_iterated_to(), step.count_at_value())).collect()
    }
}

#[derive(Debug, Default)]
pub(super) struct Timing {
    pub(super) latencies: Latencies,
    /// When the latest change was due, and how many hosts have it.
    latest: (u64, u64),
}

impl Timing {
    /// A host that stalled on purpose is not `timed`.
    pub(super) fn arrived(&mut self, updates: &[NotedUpdate], timed: bool) {
        let now = micros(SystemTime::now());
        for due in updates.iter().filter_map(|update| update.due) {
            self.latencies.record(now.saturating_sub(due), timed.into());
            self.latest = self.latest.max((due, 0));
            self.latest.1 += u64::from(self.latest.0 == due);
        }
    }

    pub(super) fn reached(&self, due: SystemTime) -> u64 {
        if self.latest.0 == micros(due) { self.latest.1 } else { 0 }
    }
}
