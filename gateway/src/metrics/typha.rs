//! The `typha_*` series that Calico's own dashboard queries.
//!
//! They are written by hand because the library has no summaries, and adds `_total` to the name of every counter.

use std::{
    collections::VecDeque,
    fmt::{self, Write},
};

use parking_lot::Mutex;
use serval_protocol::message::SyncerType;

use super::Metrics;

/// The quantiles of a summary are over this many of its latest samples.
const WINDOW: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TyphaSummary {
    /// From a batch's arrival until it is handed to a stream.
    ClientLatency,
    /// The time that one send takes.
    WriteLatency,
    /// From a stream's start to its InSync.
    SnapshotSend,
    PingLatency,
    /// Updates in a batch.
    BatchSize,
}

const NAMES: [&str; 5] = [
    "client_latency_secs",
    "client_write_latency_secs",
    "client_snapshot_send_secs",
    "ping_latency",
    "breadcrumb_size",
];

pub type Sample = (TyphaSummary, SyncerType, f64);

#[derive(Default)]
struct Window {
    latest: VecDeque<f64>,
    count: u64,
    sum: f64,
}

#[derive(Default)]
pub struct Summaries(Mutex<[[Window; SyncerType::ALL.len()]; NAMES.len()]>);

impl Summaries {
    pub fn observe(&self, samples: impl IntoIterator<Item = Sample>) {
        let mut windows = self.0.lock();
        for (summary, syncer, value) in samples {
            let window = &mut windows[summary as usize][syncer as usize];
            if window.latest.len() == WINDOW {
                window.latest.pop_front();
            }
            window.latest.push_back(value);
            (window.count, window.sum) = (window.count + 1, window.sum + value);
        }
    }

    fn render(&self, out: &mut String) -> fmt::Result {
        for (name, windows) in NAMES.iter().zip(&*self.0.lock()) {
            writeln!(out, "# TYPE typha_{name} summary")?;
            for (syncer, window) in SyncerType::ALL.iter().zip(windows).filter(|(_, window)| window.count > 0) {
                let (syncer, mut sorted) = (syncer.name(), Vec::from(window.latest.clone()));
                sorted.sort_by(f64::total_cmp);
                for quantile in [0.5, 0.9, 0.99] {
                    let value = sorted[(sorted.len() as f64 * quantile) as usize];
                    writeln!(out, "typha_{name}{{syncer=\"{syncer}\",quantile=\"{quantile}\"}} {value}")?;
                }
                writeln!(out, "typha_{name}_sum{{syncer=\"{syncer}\"}} {}", window.sum)?;
                writeln!(out, "typha_{name}_count{{syncer=\"{syncer}\"}} {}", window.count)?;
            }
        }
        Ok(())
    }
}

pub(super) fn render(metrics: &Metrics, out: &mut String) -> fmt::Result {
    let rebalanced = metrics.streams_closed.get(&[("reason", "rebalanced")]).map_or(0, |counter| counter.get());
    for (name, value) in [("accepted", metrics.streams_opened.get()), ("dropped", rebalanced)] {
        writeln!(out, "# TYPE typha_connections_{name} unknown\ntypha_connections_{name} {value}")?;
    }
    type Syncer = (&'static str, &'static str);
    let mut by_syncer = |name: &str, kind: &str, value: &dyn Fn(Syncer) -> Option<i64>| -> fmt::Result {
        writeln!(out, "# TYPE typha_{name} {kind}")?;
        for syncer in SyncerType::ALL.map(SyncerType::name) {
            writeln!(out, "typha_{name}{{syncer=\"{syncer}\"}} {}", value(("syncer", syncer)).unwrap_or(0))?;
        }
        Ok(())
    };
    by_syncer("connections_grace_used", "unknown", &|syncer| {
        Some(metrics.catchups_built.get(&[syncer, ("kind", "backlog")])?.get() as i64)
    })?;
    by_syncer("updates_total", "unknown", &|syncer| Some(metrics.updates_received.get(&[syncer])?.get() as i64))?;
    by_syncer("updates_skipped", "unknown", &|syncer| Some(metrics.updates_skipped.get(&[syncer])?.get() as i64))?;
    by_syncer("connections_streaming", "gauge", &|syncer| {
        let kinds =
            ["tunnel", "direct"].into_iter().flat_map(|l| ["agent", "modern", "legacy"].map(|client| (l, client)));
        let gauge = |(listener, client)| {
            Some(metrics.streams.get(&[("listener", listener), ("client", client), syncer])?.get())
        };
        Some(kinds.filter_map(gauge).sum())
    })?;
    by_syncer("cache_size", "gauge", &|syncer| Some(metrics.store_keys.get(&[syncer])?.get()))?;
    for form in ["raw", "compressed"] {
        by_syncer(&format!("snapshot_{form}_bytes"), "gauge", &|syncer| {
            Some(metrics.snapshot_bytes.get(&[syncer, ("form", form)])?.get())
        })?;
    }
    metrics.summaries.render(out)
}
