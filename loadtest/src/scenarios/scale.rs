//! What each host adds to a gateway's cost, at several sizes, in interleaved rounds.

use std::{
    num::NonZeroUsize,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::json;

use super::rounds::Rounds;
use crate::{
    figures::{Figures, median, rounded},
    fleet::{FleetPlan, SimulatedFleet},
    gateway::GatewayProcess,
    progress,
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

const ROWS: [(&str, &str, &str); 7] = [
    ("fixed_rss_mib", "RSS with the first hosts", "MiB"),
    ("fixed_cores", "CPU at rest with the first hosts", "cores"),
    ("rss_kib_per_host", "RSS for each further host", "KiB"),
    ("cpu_us_per_host_second", "CPU at rest for each further host", "µs a second"),
    ("cpu_us_per_update", "CPU per delivered update", "µs"),
    ("cpu_ms_per_join", "CPU per first join", "ms"),
    ("cpu_ms_per_reconnect", "CPU per reconnect", "ms"),
];

type Costs = [f64; ROWS.len()];

pub fn run(settings: &ScaleArgs) -> Result<Figures> {
    ensure!(settings.sizes.iter().all(|size| size.get() > FIRST_HOSTS), "--sizes: each must be over {FIRST_HOSTS}");
    let cases: Vec<usize> = settings.sizes.iter().map(|size| size.get()).collect();
    let (mut testbed, mut costs) = (Testbed::new(&settings.testbed)?, vec![Vec::new(); cases.len()]);
    for (round, case) in settings.rounds.turns(cases.len()) {
        let (hosts, gateway) = (cases[case], testbed.gateway()?);
        eprintln!("round {} of {}: {hosts} hosts", round + 1, settings.rounds.count);
        costs[case].push(measure(&mut testbed, &gateway, hosts, settings).map_err(|e| gateway.explain(e))?);
    }

    let mut figures =
        Figures::new(format!("{} keys; medians of {} rounds", settings.testbed.keys, settings.rounds.count));
    for (row, (key, label, unit)) in ROWS.into_iter().enumerate() {
        figures.row(label, unit.to_owned());
        let mut by_case = Vec::new();
        for (hosts, rounds) in cases.iter().zip(&costs) {
            let values: Vec<f64> = rounds.iter().map(|costs| costs[row]).collect();
            // Within a round, because the machine's speed drifts from one to the next.
            let ratio = median(values.iter().zip(&costs[0]).map(|(value, first)| value / first[row]).collect());
            let (middle, each) = (median(values.clone()), Vec::from_iter(values.iter().copied().map(rounded)));
            let text = format!("{:>8}  {ratio:.2} of the first  ({})", rounded(middle), each.join(", "));
            figures.row(&format!("  {hosts} hosts"), text);
            by_case.push(json!({"hosts": hosts, "median": middle, "ratio": ratio, "rounds": values}));
        }
        figures.data(key, by_case);
    }
    Ok(figures)
}

/// In the order of [`ROWS`].
fn measure(testbed: &mut Testbed, gateway: &GatewayProcess, hosts: usize, settings: &ScaleArgs) -> Result<Costs> {
    let (further, mut usage) = (hosts - FIRST_HOSTS, gateway.usage.clone());
    // As many at once as came first, so that the memory of handshakes is part of the fixed cost at every size.
    let plan = |hosts| FleetPlan { joining: FIRST_HOSTS, reconnects: true, ..FleetPlan::new(hosts) };
    let first = testbed.fleet([gateway], plan(FIRST_HOSTS))?;
    let (fixed_cores, fixed_kib) = (usage.cores_over(settings.rounds.rest / 2)?, usage.rss_kib()? as f64);

    let (fleet, joining) = usage.cpu_during(fixed_cores, || testbed.fleet([gateway], plan(further)))?;
    let (cores, kib) = (usage.cores_over(settings.rounds.rest)?, usage.rss_kib()? as f64);

    let change = |testbed: &mut Testbed| {
        let started = Instant::now();
        testbed.change(started);
        let reached = |fleet: &SimulatedFleet| fleet.reached(testbed.workload.last_due);
        progress::wait("an update", hosts as u64, || Ok(reached(&first)? + reached(&fleet)?), |_| {})?;
        sleep(SPACING.saturating_sub(started.elapsed()));
        anyhow::Ok(())
    };
    let ((), updating) =
        usage.cpu_during(cores, || (0..settings.rounds.updates.get()).try_for_each(|_| change(testbed)))?;
    let some = further.min(RECONNECTS);
    let ((), reconnecting) = usage.cpu_during(cores, || fleet.reconnect(0..some))?;
    let right = first.holding(&testbed.workload.content) + fleet.holding(&testbed.workload.content);
    ensure!(right == hosts, "{} of {hosts} hosts ended with the wrong content", hosts - right);
    Ok([
        fixed_kib / 1024.0,
        fixed_cores,
        (kib - fixed_kib) / further as f64,
        (cores - fixed_cores) * 1e6 / further as f64,
        updating * 1e6 / hosts as f64 / f64::from(settings.rounds.updates.get()),
        joining * 1e3 / further as f64,
        reconnecting * 1e3 / some as f64,
    ])
}
