//! What each host adds to a gateway's cost, at several sizes, in interleaved rounds.

use std::{
    num::NonZeroUsize,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, ensure};
use serde_json::json;

use super::rounds::{Cell, Rounds, RoundsTable};
use crate::{
    figures::{Figures, median},
    fleet::FleetPlan,
    gateway::GatewayProcess,
    testbed::{self, Testbed},
};

/// These join first. What the gateway uses then is its fixed cost: code, a snapshot and a worker's buffers.
const FIRST_HOSTS: usize = 100;
const RECONNECTS: usize = 1000;
/// Longer than TCP delays an acknowledgement, so that a small fleet's updates cost the kernel what a large one's do.
const SPACING: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Args)]
pub struct ScaleArgs {
    /// The sizes of fleet. Ratios are to the first.
    #[arg(
        long,
        env = "SERVAL_LOADTEST_SIZES",
        value_name = "N,..",
        default_value = "1000,19000",
        value_delimiter = ','
    )]
    sizes: Vec<NonZeroUsize>,

    #[command(flatten)]
    rounds: Rounds,

    #[command(flatten)]
    testbed: testbed::TestbedArgs,
}

pub fn run(settings: &ScaleArgs) -> Result<Figures> {
    ensure!(settings.sizes.iter().all(|size| size.get() > FIRST_HOSTS), "--sizes: each must be over {FIRST_HOSTS}");
    let Rounds { count: rounds, .. } = settings.rounds;
    let mut testbed = Testbed::new(&settings.testbed)?;
    let names = Vec::from_iter(settings.sizes.iter().map(|hosts| format!("{hosts} hosts")));
    let table = RoundsTable::measure(&names, rounds, |case| {
        let gateway = testbed.gateway(&[])?;
        measure(&mut testbed, &gateway, settings.sizes[case].get(), &settings.rounds).map_err(|e| gateway.explain(e))
    })?;

    let mut figures = Figures::new(format!("{} keys; medians of {rounds} rounds", settings.testbed.keys));
    for (key, label) in table.rows() {
        figures.row(label, String::new());
        let mut by_case = Vec::new();
        for (case, hosts) in settings.sizes.iter().enumerate() {
            let values = table.values(key, case);
            // Within a round, because the machine's speed drifts from one to the next.
            let ratio = median(values.iter().zip(table.values(key, 0)).map(|(value, first)| value / first).collect());
            figures.rounds(&format!("  {hosts} hosts"), &values, &format!("{ratio:.2} of the first"));
            by_case.push(json!({"hosts": hosts, "median": median(values.clone()), "ratio": ratio, "rounds": values}));
        }
        figures.data(key, by_case);
    }
    Ok(figures)
}

fn measure(testbed: &mut Testbed, gateway: &GatewayProcess, hosts: usize, rounds: &Rounds) -> Result<Vec<Cell>> {
    let (further, usage) = (hosts - FIRST_HOSTS, &gateway.usage);
    // As many at once as came first, so that the memory of handshakes is part of the fixed cost at every size.
    let plan = |hosts| FleetPlan { joining: FIRST_HOSTS, ..FleetPlan::reconnecting(hosts) };
    let first = testbed.fleet(&[gateway], plan(FIRST_HOSTS))?;
    let (fixed_cores, fixed_kib) = (usage.cores_over(rounds.rest / 2)?, usage.rss_kib()?);

    let (fleet, joining) = usage.cpu_during(fixed_cores, || testbed.fleet(&[gateway], plan(further)))?;
    let (cores, kib) = (usage.cores_over(rounds.rest)?, usage.rss_kib()?);

    let change = |_| {
        let (started, due) = (Instant::now(), testbed.change(SystemTime::now()));
        first.wait_for_change(due, FIRST_HOSTS)?;
        fleet.wait_for_change(due, further)?;
        sleep(SPACING.saturating_sub(started.elapsed()));
        Ok(())
    };
    let ((), updating) = usage.cpu_during(cores, || (0..rounds.updates.get()).try_for_each(change))?;
    let some = further.min(RECONNECTS);
    let ((), reconnecting) = usage.cpu_during(cores, || fleet.reconnect(0..some))?;
    let right = first.holding(&testbed.workload.content) + fleet.holding(&testbed.workload.content);
    ensure!(right == hosts, "{} of {hosts} hosts ended with the wrong content", hosts - right);
    let delivered = hosts as f64 * f64::from(rounds.updates.get());
    let further = further as f64;
    Ok(vec![
        ("fixed_rss_mib", "RSS with the first hosts, MiB", fixed_kib / 1024.0),
        ("fixed_cores", "CPU at rest with the first hosts, cores", fixed_cores),
        ("rss_kib_per_host", "RSS for each further host, KiB", (kib - fixed_kib) / further),
        ("cpu_us_per_host_second", "CPU at rest for each further host, µs/s", (cores - fixed_cores) * 1e6 / further),
        ("cpu_us_per_update", "CPU per delivered update, µs", updating * 1e6 / delivered),
        ("cpu_ms_per_join", "CPU per first join, ms", joining * 1e3 / further),
        ("cpu_ms_per_reconnect", "CPU per reconnect, ms", reconnecting * 1e3 / some as f64),
    ])
}
