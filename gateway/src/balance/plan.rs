//! How many streams a replica sheds, given what its peers carry.

use super::load::ReplicaLoad;

/// Shedding starts when some replica is this far from the mean, and stops when all are within half of it.
const TOLERANCE: f64 = 0.15;
/// A smaller difference is not worth moving anybody, however small the fleet.
const MIN_DIFFERENCE: f64 = 4.0;
/// The share of its streams that a replica sheds in one round at most.
const PACE: f64 = 0.1;
/// Rounds of shedding that may bring no improvement. The balancer is then sending hosts back, as one that hashes
/// addresses does, and only a change of replicas starts another try.
const PATIENCE: u8 = 4;

#[derive(Debug, Default)]
pub struct SheddingPlan {
    members: Vec<u32>,
    /// While shedding, the least that peers have lacked.
    best: Option<f64>,
    futile_rounds: u8,
}

impl SheddingPlan {
    /// `peers` may hold this replica too.
    pub fn round(&mut self, own: ReplicaLoad, peers: &[ReplicaLoad]) -> usize {
        let mut peers: Vec<_> = peers.iter().filter(|peer| peer.replica != own.replica && peer.room > 0).collect();
        peers.sort_by_key(|peer| peer.replica);
        peers.dedup_by_key(|peer| peer.replica);
        if peers.iter().any(|peer| !self.members.contains(&peer.replica)) {
            *self = Self { members: peers.iter().map(|peer| peer.replica).collect(), ..Self::default() };
        }

        let loads = || peers.iter().map(|peer| peer.streams as f64).chain([own.streams as f64]);
        let mean = loads().sum::<f64>() / loads().count() as f64;
        let tolerance = if self.best.is_some() { TOLERANCE / 2.0 } else { TOLERANCE };
        if loads().all(|load| (load - mean).abs() <= (mean * tolerance).max(MIN_DIFFERENCE)) {
            (self.best, self.futile_rounds) = (None, 0);
            return 0;
        }
        let lacking: f64 = peers.iter().map(|peer| (mean - peer.streams as f64).clamp(0.0, peer.room as f64)).sum();
        let count = (own.streams as f64 - mean).min(lacking).min((own.streams as f64 * PACE).ceil()) as usize;
        if count == 0 || self.has_given_up() {
            return 0;
        }
        if self.best.is_none_or(|best| lacking < best) {
            (self.best, self.futile_rounds) = (Some(lacking), 0);
        } else {
            self.futile_rounds += 1;
        }
        count
    }

    pub fn has_given_up(&self) -> bool {
        self.futile_rounds >= PATIENCE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs rounds in which `balancer` places each shed host. Returns the loads, and what each round moved.
    fn run(mut streams: Vec<usize>, room: usize, mut balancer: impl FnMut(usize) -> usize) -> (Vec<usize>, Vec<usize>) {
        let mut plans: Vec<SheddingPlan> = streams.iter().map(|_| SheddingPlan::default()).collect();
        let mut round = |_| {
            let loads: Vec<_> =
                (0..).zip(&streams).map(|(replica, &streams)| ReplicaLoad { replica, streams, room }).collect();
            let shed: Vec<usize> = plans.iter_mut().zip(&loads).map(|(plan, own)| plan.round(*own, &loads)).collect();
            for from in (0..shed.len()).flat_map(|from| std::iter::repeat_n(from, shed[from])) {
                streams[from] -= 1;
                streams[balancer(from) % shed.len()] += 1;
            }
            shed.iter().sum()
        };
        let moved = (0..200).map(&mut round).collect();
        (streams, moved)
    }

    #[test]
    fn new_replicas_fill_within_sixty_rounds_and_then_nothing_moves() {
        for start in [vec![5000, 5000, 0, 0], [vec![1000; 10], vec![0]].concat(), vec![60, 0, 0]] {
            let (mean, mut turn) = (start.iter().sum::<usize>() / start.len(), 0..);
            let (streams, moved) = run(start, 10_000, |_| turn.next().unwrap());
            assert!(streams.iter().all(|streams| streams.abs_diff(mean) <= mean / 5), "{streams:?}");
            assert!(moved[60..].iter().all(|moved| *moved == 0), "{moved:?}");
        }
    }

    #[test]
    fn nothing_is_shed_without_need_or_without_room() {
        for (start, room) in
            [(vec![1100, 1000, 900], 10_000), (vec![5000, 0], 0), (vec![5000], 10_000), (vec![7, 0], 10)]
        {
            assert_eq!(run(start, room, |_| 0).1.iter().sum::<usize>(), 0);
        }
    }

    #[test]
    fn it_gives_up_on_a_balancer_that_sends_hosts_back() {
        let (_, moved) = run(vec![5000, 0], 10_000, |from| from);
        assert_eq!(moved.iter().filter(|moved| **moved > 0).count(), usize::from(PATIENCE) + 1);
    }
}
