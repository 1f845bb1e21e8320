//! What a scenario reports, once for people and once as JSON.

use std::fmt;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::fleet::Latency;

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

    pub fn latency(&mut self, key: &str, latency: Latency) {
        let Latency { p50_ms, p90_ms, p99_ms, max_ms, .. } = latency;
        self.data(key, latency);
        self.row("  Latency p50, p90, p99, max", format!("{p50_ms:.1}, {p90_ms:.1}, {p99_ms:.1}, {max_ms:.1} ms"));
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
