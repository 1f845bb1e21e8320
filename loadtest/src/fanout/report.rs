//! The figures of a fan-out run.

use std::fmt;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::fleet::Latency;

/// CPU and memory are the gateway process's, with the kernel's work on its behalf.
#[derive(Debug, Serialize)]
pub struct Report {
    pub hosts: usize,
    pub keys: usize,
    pub snapshot_raw_bytes: usize,
    pub driver: String,
    pub threads: usize,
    /// Whether the gateway had its cores to itself.
    pub pinned: bool,
    pub hosts_converged: usize,
    pub upstream_connections: u64,
    pub join_seconds: f64,
    pub join_retries: u64,
    pub sent_bytes_per_join: f64,
    pub cpu_ms_per_join: f64,
    pub rss_kib_before_hosts: u64,
    pub rss_kib_at_rest: u64,
    /// The difference of those two, for each host.
    pub rss_kib_per_host: f64,
    pub peak_rss_mib: f64,
    pub cpu_cores_at_rest: f64,
    /// Each change reaches every host before the next is made.
    pub single: Updates,
    pub burst_rate: u32,
    pub burst: Updates,
}

#[derive(Debug, Serialize)]
pub struct Updates {
    pub changes: u32,
    /// With the CPU at rest subtracted.
    pub cpu_us_per_delivered_update: f64,
    pub latency: Latency,
}

impl Report {
    pub fn verdict(&self) -> Result<()> {
        let (wrong, upstreams) = (self.hosts - self.hosts_converged, self.upstream_connections);
        ensure!(wrong == 0, "{wrong} of {} hosts ended with the wrong content", self.hosts);
        ensure!(upstreams == 1, "the gateway made {upstreams} connections to Typha");
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hosts, keys, driver, threads, burst_rate, .. } = self;
        let megabytes = self.snapshot_raw_bytes as f64 / 1e6;
        let cores = if self.pinned { "on cores of their own" } else { "sharing cores with the hosts" };
        writeln!(
            f,
            "\n{hosts} hosts, {keys} keys ({megabytes:.1} MB); driver {driver}; workers: {threads}, {cores}\n"
        )?;
        let mut row = |name: &str, value: fmt::Arguments<'_>| writeln!(f, "  {name:<36} {value}");
        row("Hosts with the right content", format_args!("{} of {hosts}", self.hosts_converged))?;
        row("Connections to Typha", format_args!("{}", self.upstream_connections))?;
        row("Memory per host at rest", format_args!("{:.1} KiB", self.rss_kib_per_host))?;
        row("Peak memory, joining included", format_args!("{:.0} MiB", self.peak_rss_mib))?;
        row("CPU at rest", format_args!("{:.4} cores", self.cpu_cores_at_rest))?;
        let (join, sent) = (self.cpu_ms_per_join, self.sent_bytes_per_join / 1e6);
        row("CPU per join", format_args!("{join:.2} ms, for {sent:.2} MB sent"))?;
        for (pace, updates) in
            [("one at a time".to_owned(), &self.single), (format!("{burst_rate} a second"), &self.burst)]
        {
            let Latency { p50_ms, p90_ms, p99_ms, max_ms, .. } = updates.latency;
            row(&format!("Updates, {pace}"), format_args!("{} changes", updates.changes))?;
            row("  CPU per delivered update", format_args!("{:.2} µs", updates.cpu_us_per_delivered_update))?;
            row("  Latency p50, p90, p99, max", format_args!("{p50_ms:.1}, {p90_ms:.1}, {p99_ms:.1}, {max_ms:.1} ms"))?;
        }
        Ok(())
    }
}
