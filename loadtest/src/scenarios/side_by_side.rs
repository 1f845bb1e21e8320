//! Two gateways that share one core and one Typha. The machine's drift then falls on both alike, so this shows
//! differences of a percent, which runs in sequence cannot.

use std::{
    num::NonZeroU32,
    panic::resume_unwind,
    thread::{self, sleep},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Error, Result};

use crate::{
    figures::{Figures, median, rounded},
    fleet::SimulatedFleet,
    gateway::GatewayProcess,
    progress::{self, ProgressLine},
};

/// Hosts of each gateway that reconnect in one sample.
const RECONNECTS: usize = 500;

pub struct SideBySide {
    pub fleets: [SimulatedFleet; 2],
    pub gateways: [GatewayProcess; 2],
}

/// A list for each pair of processes.
#[derive(Debug, Default)]
pub struct Samples(Vec<Vec<Sample>>);

/// Microseconds for one unit of work.
#[derive(Debug, Clone, Copy)]
struct Sample {
    /// Each gateway's, its pings included.
    cpu: [f64; 2],
    elapsed: f64,
}

impl SideBySide {
    /// The fleets join together. The kernel finds a later socket sooner, which would favour one gateway by 2%.
    pub fn join(
        gateways: [GatewayProcess; 2],
        start: impl Fn(&GatewayProcess) -> Result<SimulatedFleet>,
    ) -> Result<Self> {
        let fleets = [start(&gateways[0])?, start(&gateways[1])?];
        let joined = ProgressLine::new("hosts in sync", fleets.iter().map(|fleet| fleet.hosts() as u64).sum())
            .follow(|| fleets.iter().map(SimulatedFleet::synced).sum());
        let both = Self { fleets, gateways };
        joined.map_err(|error| both.explain(error)).map(|()| both)
    }

    pub fn explain(&self, error: Error) -> Error {
        self.gateways.iter().fold(error, |error, gateway| gateway.explain(error))
    }

    pub fn swap(&mut self) {
        self.fleets.reverse();
        self.gateways.reverse();
    }

    /// Measured over `time`, once as long again has passed since the last of the joining.
    pub fn cores_at_rest(&mut self, time: Duration) -> Result<[f64; 2]> {
        sleep(time);
        let Sample { cpu, elapsed } = self.sample(1, |_| {
            sleep(time);
            Ok(())
        })?;
        Ok(cpu.map(|cpu| cpu / elapsed))
    }

    /// `change` makes one change, and says when it was due. The next waits for `spacing`, and for every host.
    pub fn updates(
        &mut self,
        count: NonZeroU32,
        spacing: Duration,
        mut change: impl FnMut(usize) -> Result<SystemTime>,
    ) -> Result<Samples> {
        let hosts = self.fleets[0].hosts();
        self.samples(count, hosts, |fleets, number| {
            let (started, due) = (Instant::now(), change(number)?);
            let reached = || fleets.iter().map(|fleet| fleet.reached(due)).sum();
            progress::wait("an update", 2 * hosts as u64, reached)?;
            sleep(spacing.saturating_sub(started.elapsed()));
            Ok(())
        })
    }

    pub fn reconnects(&mut self, count: NonZeroU32) -> Result<Samples> {
        let hosts = self.fleets[0].hosts();
        let some = hosts.min(RECONNECTS);
        self.samples(count, some, |fleets, number| {
            let first = number % (hosts / some) * some;
            let reconnect = |side: usize| fleets[(side + number) % 2].reconnect(first..first + some);
            thread::scope(|scope| {
                let other = scope.spawn(|| reconnect(1));
                reconnect(0).and(other.join().unwrap_or_else(|panic| resume_unwind(panic)))
            })
        })
    }

    fn samples(
        &mut self,
        count: NonZeroU32,
        units: usize,
        mut work: impl FnMut(&[SimulatedFleet; 2], usize) -> Result<()>,
    ) -> Result<Samples> {
        let sample = |number| self.sample(units, |fleets| work(fleets, number));
        (0..count.get() as usize).map(sample).collect::<Result<_>>().map(|run| Samples(vec![run]))
    }

    /// `work` gives both gateways `units` to do at the same time.
    fn sample(&mut self, units: usize, work: impl FnOnce(&[SimulatedFleet; 2]) -> Result<()>) -> Result<Sample> {
        let (before, started) = (self.cpu()?, Instant::now());
        work(&self.fleets)?;
        let (after, each) = (self.cpu()?, |time: Duration| time.as_secs_f64() * 1e6 / units as f64);
        Ok(Sample { cpu: [0, 1].map(|side| each(after[side] - before[side])), elapsed: each(started.elapsed()) })
    }

    fn cpu(&self) -> Result<[Duration; 2]> {
        Ok([self.gateways[0].usage.cpu()?, self.gateways[1].usage.cpu()?])
    }
}

impl Samples {
    pub fn extend(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    /// Without what each gateway would have used at rest.
    pub fn less(&self, cores_at_rest: [f64; 2]) -> Self {
        let less = |&Sample { cpu, elapsed }| Sample {
            cpu: [0, 1].map(|side| cpu[side] - cores_at_rest[side] * elapsed),
            elapsed,
        };
        Self(self.0.iter().map(|run| run.iter().map(less).collect()).collect())
    }

    pub fn report(&self, figures: &mut Figures, key: &str, label: &str, [first, second]: [&str; 2]) {
        let all = self.0.concat();
        let medians = [0, 1].map(|side| median(all.iter().map(|sample| sample.cpu[side]).collect()));
        figures.row(label, format!("{first} {} µs, {second} {} µs", rounded(medians[0]), rounded(medians[1])));
        figures.data(key, medians);

        let ratios = |run: &[Sample]| run.iter().map(|sample| sample.cpu[1] / sample.cpu[0]).collect::<Vec<_>>();
        // Samples of the same two processes are alike, so an interval over several runs would be too narrow.
        let spread = if let [run] = &self.0[..] {
            let interval = interval_of_median(ratios(run));
            figures.data(&format!("{key}_ratio_interval"), interval);
            interval.map_or(String::new(), |[low, high]| format!("{low:.3} to {high:.3} at 95%; "))
        } else {
            let rounds: Vec<_> = self.0.iter().map(|run| median(ratios(run))).collect();
            figures.data(&format!("{key}_ratio_by_round"), &rounds);
            format!("by round {rounds:.3?}; ")
        };
        let (ratio, count) = (median(ratios(&all)), all.len());
        let dearer = ratios(&all).into_iter().filter(|ratio| *ratio > 1.0).count();
        figures.row(&format!("  {second} over {first}"), format!("{ratio:.3} ({spread}over 1 in {dearer} of {count})"));
        figures.data(&format!("{key}_ratio"), ratio);
    }
}

/// Where the true median lies 19 times in 20, whatever the distribution. `None` for too few values.
fn interval_of_median(mut values: Vec<f64>) -> Option<[f64; 2]> {
    values.sort_by(f64::total_cmp);
    let count = values.len() as f64;
    let outside = (((count + 1.0 - 1.96 * count.sqrt()) / 2.0) as usize).checked_sub(1)?;
    Some([values[outside], values[values.len() - 1 - outside]])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_has_the_ranks_of_the_binomial_table() {
        let ranks = |count: u32| interval_of_median((1..=count).rev().map(f64::from).collect());
        assert_eq!([1, 5].map(ranks), [None; 2]);
        assert_eq!([6, 10, 41, 100].map(ranks), [[1.0, 6.0], [2.0, 9.0], [14.0, 28.0], [40.0, 61.0]].map(Some));
    }
}
