//! Medians, spread and ratios over the rounds.

use serde_json::{Map, json};

use super::round::RoundFigures;
use crate::figures::{Figures, median, rounded};

struct ComparedFigure {
    label: &'static str,
    unit: &'static str,
    of: fn(&RoundFigures) -> Option<f64>,
    /// Whether the chart shows it.
    headline: bool,
}

const UPDATE: ComparedFigure =
    ComparedFigure { label: "CPU per delivered update", unit: "µs", of: |o| o.cpu_us_per_update, headline: false };

const ROWS: [ComparedFigure; 13] = [
    ComparedFigure { label: "RSS per host at rest", unit: "KiB", of: |o| o.rss_kib_per_host, headline: true },
    ComparedFigure { label: "Peak RSS", unit: "MiB", of: |o| o.peak_rss_mib, headline: true },
    ComparedFigure {
        label: "Peak kernel TCP memory, both ends",
        unit: "MiB",
        of: |o| o.peak_kernel_mib,
        headline: false,
    },
    ComparedFigure { label: "CPU at rest", unit: "cores", of: |o| o.cores_at_rest, headline: true },
    UPDATE,
    ComparedFigure {
        label: "CPU for one change, whole fleet",
        unit: "ms",
        of: |o| o.cpu_ms_per_change,
        headline: true,
    },
    ComparedFigure { label: "CPU for a new pod, whole fleet", unit: "ms", of: |o| o.cpu_ms_per_pod, headline: false },
    ComparedFigure { label: "Bytes for a first join", unit: "kB", of: |o| o.kb_per_join, headline: true },
    ComparedFigure {
        label: "System calls per delivered update, pings included",
        unit: "",
        of: |o| o.syscalls_per_update,
        headline: false,
    },
    ComparedFigure { label: "p99 latency, one at a time", unit: "ms", of: |o| o.single_p99_ms, headline: false },
    ComparedFigure { label: "p99 latency at 50 updates a second", unit: "ms", of: |o| o.burst_p99_ms, headline: true },
    ComparedFigure { label: "CPU per first join", unit: "ms", of: |o| o.cpu_ms_per_join, headline: true },
    ComparedFigure { label: "CPU per reconnect", unit: "ms", of: |o| o.cpu_ms_per_reconnect, headline: true },
];

/// Typha, then the gateways with the scoped one last, then the baselines.
pub struct ComparisonTable {
    servers: Vec<(String, Vec<RoundFigures>)>,
    gateways: usize,
}

impl ComparisonTable {
    pub fn new(names: impl Iterator<Item = String>, gateways: usize) -> Self {
        Self { servers: names.map(|name| (name, Vec::new())).collect(), gateways }
    }

    pub fn add(&mut self, server: usize, outcome: RoundFigures) {
        self.servers[server].1.push(outcome);
    }

    /// The least, the median and the most.
    fn spread(&self, server: usize, row: &ComparedFigure) -> Option<[f64; 3]> {
        let values: Vec<f64> = self.servers.get(server)?.1.iter().filter_map(row.of).collect();
        Some([values.iter().copied().reduce(f64::min)?, median(values.clone()), values.into_iter().reduce(f64::max)?])
    }

    fn ratio(&self, row: &ComparedFigure, over: usize, under: usize) -> Option<f64> {
        Some(self.spread(over, row)?[1] / self.spread(under, row)?[1])
    }

    /// How many times better than Typha the gateway with scopes is.
    pub fn gains(&self) -> Vec<(&'static str, f64)> {
        ROWS.iter()
            .filter(|row| row.headline)
            .filter_map(|row| Some((row.label, self.ratio(row, 0, self.gateways)?)))
            .collect()
    }

    pub fn report(&self, title: String) -> Figures {
        let (mut figures, mut summary) = (Figures::new(title), Map::new());
        for row in &ROWS {
            figures.row(row.label, row.unit.to_owned());
            let mut by_server = Map::new();
            for (server, (name, _)) in self.servers.iter().enumerate() {
                let Some(spread @ [least, middle, most]) = self.spread(server, row) else { continue };
                let (gain, [least_text, middle_text, most_text]) =
                    (self.ratio(row, 0, server).filter(|_| server > 0), spread.map(rounded));
                let gain_text = gain.map_or(String::new(), |gain| format!("{} times better than Typha", rounded(gain)));
                figures.row(
                    &format!("  {name}"),
                    format!("{middle_text:>8}  {:<22}{gain_text}", format!("({least_text} to {most_text})")),
                );
                by_server.insert(
                    name.clone(),
                    json!({"median": middle, "min": least, "max": most, "times_better_than_typha": gain}),
                );
            }
            summary.insert(row.label.to_owned(), by_server.into());
        }
        for (server, (name, _)) in self.servers.iter().enumerate().skip(2) {
            let role = if server == self.gateways + 1 { ", the floor" } else { "" };
            let label = format!("CPU per update, {} over {name}{role}", self.servers[1].0);
            self.ratio(&UPDATE, 1, server)
                .into_iter()
                .for_each(|ratio| figures.add(&format!("cpu_per_update_over_{name}"), &label, ratio, ""));
        }
        for (phase, pace) in ["one at a time", "at 50 a second"].iter().enumerate() {
            let limited =
                self.servers.iter().filter(|(_, rounds)| rounds.iter().any(|outcome| outcome.clients_limited[phase]));
            let names: Vec<&str> = limited.map(|(name, _)| name.as_str()).collect();
            figures.row(
                &format!("The hosts were the bottleneck {pace}"),
                if names.is_empty() { "never".to_owned() } else { names.join(", ") },
            );
        }
        figures.data("figures", summary);
        figures.data("rounds", Map::from_iter(self.servers.iter().map(|(name, rounds)| (name.clone(), json!(rounds)))));
        figures
    }
}
