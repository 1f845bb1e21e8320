//! Replicas that are killed, rolled and added under a fleet. Hosts pick among those that are ready, as through a Service.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::{
    cluster::free_ports,
    figures::Figures,
    fleet::{JoinTotals, SimulatedFleet},
    gateway::GatewayProcess,
    testbed::{FleetSizeArgs, Testbed},
};

/// Changes a second, throughout.
const RATE: u32 = 2;
const LIMIT: Duration = Duration::from_secs(300);
/// How long nothing must move.
const QUIET: Duration = Duration::from_secs(30);

struct ReplicasRun {
    testbed: Testbed,
    /// Of every replica that there may be.
    health_ports: [u16; 4],
    replicas: Vec<GatewayProcess>,
    fleet: SimulatedFleet,
}

fn replica(testbed: &Testbed, health_ports: [u16; 4], number: usize) -> Result<GatewayProcess> {
    let port = health_ports[number].to_string();
    let peers = health_ports.map(|port| format!("127.0.0.1:{port}")).join(",");
    testbed.gateway(&[("SERVAL_HEALTH_PORT", &port), ("SERVAL_PEERS", &peers), ("SERVAL_DRAIN_TIMEOUT", "10s")])
}

impl ReplicasRun {
    fn start(size: &FleetSizeArgs, replicas: usize) -> Result<(Self, Figures)> {
        let testbed = Testbed::new(&size.testbed)?;
        let health_ports = free_ports()?;
        let replicas =
            (0..replicas).map(|number| replica(&testbed, health_ports, number)).collect::<Result<Vec<_>>>()?;
        let fleet = testbed.fleet(&Vec::from_iter(&replicas), testbed.agents(size.hosts.get()))?;
        let figures = testbed.figures(fleet.hosts(), &replicas[0])?;
        Ok((Self { testbed, health_ports, replicas, fleet }, figures))
    }

    fn publish_addresses(&self) -> Result<()> {
        self.fleet.target().move_to(self.replicas.iter().map(|replica| replica.https))
    }

    fn add(&mut self, number: usize) -> Result<()> {
        self.replicas.push(replica(&self.testbed, self.health_ports, number)?);
        self.publish_addresses()
    }

    /// Keeps changes flowing until `done`, and returns how long that took.
    fn until(&mut self, what: &str, mut done: impl FnMut(&Self) -> Result<bool>) -> Result<Duration> {
        eprintln!("waiting until {what}");
        let started = Instant::now();
        loop {
            self.testbed.flow(RATE, Duration::from_millis(500));
            if self.fleet.synced()? == self.fleet.hosts() as u64 && done(self)? {
                return Ok(started.elapsed());
            }
            ensure!(started.elapsed() < LIMIT, "gave up after {LIMIT:?} of waiting until {what}");
        }
    }

    fn loads(&self) -> Result<Vec<usize>> {
        self.replicas.iter().map(|replica| Ok(replica.metric("streams")? as usize)).collect()
    }

    fn report_moves(&self, figures: &mut Figures, key: &str, label: &str, before: JoinTotals) {
        let now = self.fleet.totals();
        let (resumes, snapshots) = (now.resumes - before.resumes, now.snapshots - before.snapshots);
        figures.add(&format!("{key}_resumes"), label, resumes as f64, "hosts resumed");
        figures.add(&format!("{key}_snapshots"), "  Snapshots", snapshots as f64, "");
        let each = (now.join_bytes - before.join_bytes) as f64 / (resumes + snapshots).max(1) as f64;
        figures.add(&format!("{key}_bytes_per_move"), "  Bytes for each", each.round(), "");
    }

    fn finish(mut self, mut figures: Figures) -> Result<Figures> {
        let gap = self.fleet.totals().longest_gap_seconds;
        figures.add("longest_gap_seconds", "Longest time without a tunnel", gap, "s");
        figures.converged(self.testbed.settle(&self.fleet)?, self.fleet.hosts());
        Ok(figures)
    }
}

pub fn failover(size: &FleetSizeArgs) -> Result<Figures> {
    let ((mut run, mut figures), hosts) = (ReplicasRun::start(size, 3)?, size.hosts.get());
    let all_are_back = |run: &ReplicasRun| Ok(run.loads()?.iter().sum::<usize>() == hosts);
    let before = run.fleet.totals();
    drop(run.replicas.pop());
    run.publish_addresses()?;
    run.until("the killed replica's hosts are back", all_are_back)?;
    run.report_moves(&mut figures, "kill", "After kill -9", before);

    let before = run.fleet.totals();
    for number in [2, 3, 0] {
        run.add(number)?;
        let old = run.replicas.remove(0);
        old.terminate()?;
        run.publish_addresses()?;
        run.until("a replica has drained", all_are_back)?;
    }
    run.report_moves(&mut figures, "roll", "In a rolling restart", before);
    run.finish(figures)
}

pub fn rebalance(size: &FleetSizeArgs) -> Result<Figures> {
    let ((mut run, mut figures), mean) = (ReplicasRun::start(size, 2)?, size.hosts.get() as f64 / 4.0);
    let spread = |run: &ReplicasRun| {
        anyhow::Ok(run.loads()?.iter().map(|&load| (load as f64 / mean - 1.0).abs()).fold(0.0, f64::max))
    };
    let before = run.fleet.totals();
    (2..4).try_for_each(|number| run.add(number))?;
    let took = run.until("each replica is within 20% of the mean", |run| Ok(spread(run)? <= 0.2))?;
    figures.add("seconds_to_balance", "Within 20% of the mean after", took.as_secs_f64(), "s");

    let mut last = (run.fleet.reconnects(), Instant::now());
    let quiet = run.until("nothing moves", |run| {
        let moves = run.fleet.reconnects();
        if last.0 != moves {
            last = (moves, Instant::now());
        }
        Ok(last.1.elapsed() >= QUIET)
    })?;
    let last_move = (took + quiet - QUIET).as_secs_f64();
    figures.add("seconds_to_rest", &format!("The last move before {QUIET:?} of rest"), last_move, "s");
    figures.row("Hosts on each replica", format!("{:?}", run.loads()?));
    figures.add("spread_percent", "Furthest from the mean", 100.0 * spread(&run)?, "%");
    run.report_moves(&mut figures, "moved", "Moved", before);
    run.finish(figures)
}
