//! What a scenario reports, once for people and once as JSON.

use std::fmt;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::fleet::Latencies;

/// CPU and memory are a gateway process's, with the kernel's work on its behalf.
#[derive(Debug, Default)]
pub struct Figures {
    title: String,
    rows: Vec<(String, String)>,
    json: Map<String, Value>,
    faults: Vec<String>,
}

/// About three digits.
pub fn rounded(value: f64) -> String {
    let decimals = if value.fract() == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 5.0) };
    format!("{value:.*}", decimals as usize)
}

fn listed(values: &[f64]) -> String {
    Vec::from_iter(values.iter().copied().map(rounded)).join(", ")
}

impl Figures {
    pub fn new(title: String) -> Self {
        Self { title, ..Self::default() }
    }

    /// For the JSON alone.
    pub fn data(&mut self, key: &str, value: impl Serialize) {
        self.json.insert(key.to_owned(), serde_json::to_value(value).unwrap_or_default());
    }

    /// For people alone.
    pub fn row(&mut self, label: &str, text: String) {
        self.rows.push((label.to_owned(), text));
    }

    pub fn add(&mut self, key: &str, label: &str, value: f64, unit: &str) {
        if value.fract() == 0.0 {
            self.data(key, value as i64)
        } else {
            self.data(key, value)
        }
        self.row(label, format!("{} {unit}", rounded(value)));
    }

    /// Memory over time.
    pub fn mebibytes(&mut self, key: &str, label: &str, samples: &[f64]) {
        self.row(label, format!("{} MiB", listed(samples)));
        self.data(key, samples);
    }

    /// For people alone: the median of some rounds, a remark on it, and each round.
    pub fn rounds(&mut self, label: &str, values: &[f64], remark: &str) {
        self.row(label, format!("{:>8}  {remark:<28}({})", rounded(median(values.to_vec())), listed(values)));
    }

    pub fn latency(&mut self, key: &str, label: &str, latencies: &Latencies) {
        let [p50, p90, p99, max] = [50, 90, 99, 100].map(|percent| latencies.percentile_ms(percent));
        let samples = latencies.samples();
        self.data(key, json!({"samples": samples, "p50_ms": p50, "p90_ms": p90, "p99_ms": p99, "max_ms": max}));
        self.row(label, format!("p50 {p50:.1}, p90 {p90:.1}, p99 {p99:.1}, max {max:.1} ms"));
    }

    /// Takes a report of its own, which the JSON has under `key`.
    pub fn add_part(&mut self, key: &str, part: Self) {
        self.data(key, part.to_json());
        self.row(&format!("[{}]", part.title), String::new());
        self.rows.extend(part.rows.into_iter().map(|(label, text)| (format!("  {label}"), text)));
        self.faults.extend(part.faults.iter().map(|fault| format!("{key}: {fault}")));
    }

    /// Fails the run unless every host has the right content.
    pub fn converged(&mut self, right: usize, hosts: usize) {
        self.add("hosts_converged", "Hosts with the right content", right as f64, &format!("of {hosts}"));
        self.require(right == hosts, format!("{} of {hosts} hosts ended with the wrong content", hosts - right));
    }

    /// Only what is right or wrong fails a run. Speed never does.
    pub fn require(&mut self, holds: bool, fault: String) {
        self.faults.extend((!holds).then_some(fault));
    }

    pub fn verdict(&self) -> Result<()> {
        ensure!(self.faults.is_empty(), "{}", self.faults.join("; "));
        Ok(())
    }

    pub fn to_json(&self) -> Value {
        self.json.clone().into()
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.rows.iter().map(|(label, _)| label.chars().count()).max().unwrap_or(0);
        writeln!(f, "\n{}\n", self.title)?;
        self.rows.iter().try_for_each(|(label, text)| writeln!(f, "  {label:<width$}   {}", text.trim_end()))
    }
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[values.len() / 2] + values[(values.len() - 1) / 2]) / 2.0
}
