//! How many replicas a number of hosts needs, and when to move to that number.

use std::time::{Duration, Instant};

use crate::resource::{MAX_REPLICAS, ValidSpec};

#[derive(Debug, Clone, Copy)]
pub struct ScalingRule {
    min: i64,
    max: i64,
    hosts_per_replica: i64,
    settle: Duration,
}

impl ScalingRule {
    /// `None` when scaling is off.
    pub fn of(resource: &ValidSpec) -> Option<Self> {
        let scaling = resource.spec.scaling.clone().unwrap_or_default();
        scaling.enabled.unwrap_or(true).then(|| Self {
            min: scaling.min_replicas.unwrap_or(1).into(),
            max: scaling.max_replicas.unwrap_or(MAX_REPLICAS).into(),
            hosts_per_replica: scaling.hosts_per_replica.unwrap_or(resource.mode.default_hosts_per_replica()).into(),
            settle: Duration::from_secs(scaling.settle_seconds.unwrap_or(300).unsigned_abs().into()),
        })
    }

    /// The formula that the operator uses for Typha: one replica to round up and one to lose.
    pub fn replicas(&self, hosts: i64) -> i64 {
        let replicas = match hosts {
            ..=2 => 1,
            3..=4 => 2,
            _ => (hosts / self.hosts_per_replica + 2).max(3),
        };
        replicas.clamp(self.min, self.max)
    }
}

/// Scales up at once, and down only to a number that has been enough for the whole settling time.
#[derive(Debug, Default)]
pub struct Settling {
    /// Since when fewer replicas have been enough, and the most that were needed since.
    surplus: Option<(Instant, i64)>,
}

impl Settling {
    /// The replicas to run now, and when to ask again. While `hosts` is unknown only the bounds apply.
    pub fn decide(
        &mut self,
        rule: &ScalingRule,
        hosts: Option<i64>,
        current: i64,
        now: Instant,
    ) -> (i64, Option<Instant>) {
        let current = current.clamp(rule.min, rule.max);
        let needed = hosts.map_or(current, |hosts| rule.replicas(hosts));
        if needed >= current {
            self.surplus = None;
            return (needed, None);
        }
        // A peak that is no longer below the current number has been acted on, so the next step settles anew.
        let (since, peak) = self.surplus.filter(|(_, peak)| *peak < current).unwrap_or((now, needed));
        let peak = peak.max(needed);
        self.surplus = Some((since, peak));
        let due = since + rule.settle;
        if now >= due { (peak, None) } else { (current, Some(due)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RULE: ScalingRule =
        ScalingRule { min: 1, max: 1000, hosts_per_replica: 2000, settle: Duration::from_secs(300) };

    #[test]
    fn the_formula() {
        for (hosts, replicas) in [(0, 1), (2, 1), (3, 2), (4, 2), (5, 3), (3999, 3), (4000, 4), (10_000, 7)] {
            assert_eq!(RULE.replicas(hosts), replicas, "{hosts} hosts");
        }
        assert_eq!(ScalingRule { hosts_per_replica: 200, ..RULE }.replicas(10_000), 52);
        assert_eq!(ScalingRule { min: 2, max: 4, ..RULE }.replicas(0), 2);
        assert_eq!(ScalingRule { min: 2, max: 4, ..RULE }.replicas(10_000), 4);
    }

    /// Runs `(second, hosts, expected replicas)` steps, obeying each decision.
    fn follow(rule: ScalingRule, mut replicas: i64, steps: &[(u64, Option<i64>, i64)]) {
        let (start, mut settling) = (Instant::now(), Settling::default());
        for &(second, hosts, expected) in steps {
            replicas = settling.decide(&rule, hosts, replicas, start + Duration::from_secs(second)).0;
            assert_eq!(replicas, expected, "at {second} s");
        }
    }

    #[test]
    fn up_at_once_and_down_after_settling() {
        follow(RULE, 1, &[(0, Some(10_000), 7), (1, Some(0), 7), (300, Some(0), 7), (301, Some(0), 1)]);
    }

    #[test]
    fn down_only_to_the_peak_of_the_settling_time() {
        let steps = [(0, Some(0), 7), (9, Some(5), 7), (300, Some(0), 3), (301, Some(0), 3), (601, Some(0), 1)];
        follow(RULE, 7, &steps);
    }

    #[test]
    fn an_unknown_count_is_not_zero_and_restarts_the_settling() {
        follow(RULE, 7, &[(0, Some(0), 7), (299, None, 7), (900, None, 7), (901, Some(0), 7), (1201, Some(0), 1)]);
    }

    #[test]
    fn bounds_apply_at_once() {
        follow(ScalingRule { max: 4, ..RULE }, 7, &[(0, None, 4)]);
        follow(ScalingRule { min: 2, ..RULE }, 1, &[(0, None, 2)]);
    }
}
