//! What it costs the other hosts, and `/liveness`, when many stalled hosts read again at once.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serval_protocol::limits::MAX_LOG_BYTES;

use crate::{
    figures::Figures,
    fleet::{HostOrder, SimulatedFleet},
    gateway::{self, GatewayProcess},
    pace::time_requests,
    testbed::{PROBES, Testbed},
};

const BACKLOGS: &str = r#"catchups_built_total{syncer="felix",kind="backlog""#;
/// Between one host's stall and the next, a change of this size and a pause give each a position of its own.
const STEP_BYTES: usize = 2000;
const STEP_PAUSE: Duration = Duration::from_millis(20);
/// The size of the changes that fill the stalled hosts' sockets, and then push their positions out of the log.
const FILLING_BYTES: usize = 50_000;
const MAX_CATCH_UP: Duration = Duration::from_secs(600);

/// There are `rate` changes a second, for the time `calm` before the release and then until all have caught up.
pub fn run(
    testbed: &mut Testbed,
    gateway: &GatewayProcess,
    stragglers: &SimulatedFleet,
    rate: u32,
    calm: Duration,
) -> Result<Figures> {
    let hosts = stragglers.hosts();
    let mut figures = testbed.figures(hosts, gateway)?;
    let probes = testbed.probes(gateway)?;
    let ask_liveness = || {
        let (status, why) = gateway::get(gateway.health, "/liveness")?;
        ensure!(status == 200, "the gateway is not live: {why}");
        Ok(())
    };

    eprintln!("the hosts stall");
    stall_one_by_one(testbed, stragglers);
    testbed.settle(&probes)?;
    probes.take_latencies();
    let calm_liveness = time_requests(ask_liveness, || {
        testbed.flow(rate, calm);
        Ok(())
    })?;
    let calm_latency = probes.take_latencies();

    eprintln!("they read again");
    let (backlogs, released) = (gateway.metric(BACKLOGS)?, Instant::now());
    let liveness = time_requests(ask_liveness, || {
        stragglers.order(0..hosts, HostOrder::Read);
        flow_until_caught_up(testbed, stragglers, rate)
    })?;
    figures.add("catch_up_seconds", "Until all had caught up", released.elapsed().as_secs_f64(), "s");
    figures.add("backlogs_built", "  Backlogs that were merged", gateway.metric(BACKLOGS)? - backlogs, "");
    let right = testbed.settle(&probes)? + testbed.settle(stragglers)?;
    figures.latency("calm_latency", "Updates to 10 other hosts, before the release", &calm_latency);
    figures.latency("release_latency", "The same during the release", &probes.take_latencies());
    figures.latency("calm_liveness", "/liveness before the release", &calm_liveness);
    figures.latency("release_liveness", "The same during the release", &liveness);
    figures.converged(right, hosts + PROBES);
    Ok(figures)
}

fn stall_one_by_one(testbed: &mut Testbed, fleet: &SimulatedFleet) {
    for host in 0..fleet.hosts() {
        fleet.order([host], HostOrder::Stall);
        testbed.typha.change(vec![testbed.workload.noise(STEP_BYTES)]);
        sleep(STEP_PAUSE);
    }
    // Small changes fill the sockets, so that the hosts' positions stay as far apart as their stalls were.
    for _ in 0..4 * FILLING_BYTES / STEP_BYTES {
        testbed.typha.change(vec![testbed.workload.noise(STEP_BYTES)]);
        sleep(STEP_PAUSE / 4);
    }
    // The log holds each change in three encodings, so this is half as much again as it takes.
    for _ in 0..MAX_LOG_BYTES / FILLING_BYTES / 2 {
        testbed.typha.change(vec![testbed.workload.noise(FILLING_BYTES)]);
        sleep(STEP_PAUSE / 4);
    }
}

fn flow_until_caught_up(testbed: &mut Testbed, fleet: &SimulatedFleet, rate: u32) -> Result<()> {
    let started = Instant::now();
    loop {
        testbed.flow(rate, Duration::from_secs(1));
        sleep(Duration::from_millis(200));
        if fleet.reached(testbed.workload.last_due)? == fleet.hosts() as u64 {
            return Ok(());
        }
        ensure!(started.elapsed() < MAX_CATCH_UP, "the hosts did not catch up in {MAX_CATCH_UP:?}");
    }
}
