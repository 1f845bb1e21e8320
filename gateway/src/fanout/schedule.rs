//! Which stream is served next.

use std::collections::VecDeque;

use crate::driver::{SocketKey, slot};

/// Sends in one round. At about 10 µs each, a request on the same worker waits a millisecond at most.
const ROUND_SENDS: usize = 128;
/// Bytes in one round, which take about as long.
const ROUND_BYTES: usize = 256 * 1024;
/// Streams that one round looks at, whether or not they have anything to send.
const ROUND_VISITS: usize = 1024;

/// Three queues, so that a herd of joiners does not delay the hosts that are in sync.
#[derive(Debug, Default)]
pub struct Schedule {
    /// Streams with something of their own to say: a hello, a ping, a close.
    urgent: VecDeque<SocketKey>,
    /// Streams that are reading a snapshot or a backlog.
    bulk: VecDeque<SocketKey>,
    /// By key. One that a sweep has served meanwhile keeps its place, and gets no second one.
    is_in_bulk: Vec<bool>,
    /// A broadcast is a sweep over every key. A new batch only extends the sweep under way, so the busier the
    /// worker, the more batches each send carries.
    sweep_at: SocketKey,
    sweep_left: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SendQueue {
    Urgent,
    Bulk,
    Sweep,
}

/// What a round has used so far.
#[derive(Debug, Clone, Copy)]
pub struct Spent {
    pub visits: usize,
    pub sends: usize,
    pub bytes: usize,
}

impl Schedule {
    pub fn push(&mut self, queue: SendQueue, key: SocketKey) {
        if queue != SendQueue::Bulk {
            self.urgent.push_back(key);
        } else if !std::mem::replace(slot(&mut self.is_in_bulk, key), true) {
            self.bulk.push_back(key);
        }
    }

    /// Visits every key below `keys` once more.
    pub fn sweep(&mut self, keys: usize) {
        self.sweep_left = keys;
    }

    /// A key that is new during a sweep takes a visit, which must not be another key's.
    pub fn key_added(&mut self) {
        self.sweep_left += usize::from(self.sweep_left > 0);
    }

    pub fn is_empty(&self) -> bool {
        self.has_only(0)
    }

    /// Whether there is nothing to do but to serve so many urgent streams at most.
    pub fn has_only(&self, urgent: usize) -> bool {
        self.urgent.len() <= urgent && self.bulk.is_empty() && self.sweep_left == 0
    }

    /// The next stream of a round, or `None` at its end. Every queue gets some of every round.
    pub fn next(&mut self, spent: Spent, keys: usize) -> Option<(SendQueue, SocketKey)> {
        if spent.visits >= ROUND_VISITS || spent.sends >= ROUND_SENDS || spent.bytes >= ROUND_BYTES {
            return None;
        }
        let bulk_first = spent.visits == 0 && !self.bulk.is_empty();
        if !bulk_first && self.sweep_left > 0 && (self.urgent.is_empty() || spent.visits % 2 == 1) {
            self.sweep_left -= 1;
            self.sweep_at = if self.sweep_at + 1 < keys { self.sweep_at + 1 } else { 0 };
            return Some((SendQueue::Sweep, self.sweep_at));
        }
        let urgent = if bulk_first { None } else { self.urgent.pop_front() };
        let bulk =
            || self.bulk.pop_front().inspect(|key| self.is_in_bulk[*key] = false).map(|key| (SendQueue::Bulk, key));
        urgent.map(|key| (SendQueue::Urgent, key)).or_else(bulk)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn round(schedule: &mut Schedule, keys: usize) -> Vec<(SendQueue, SocketKey)> {
        (0..).map_while(|n| schedule.next(Spent { visits: n, sends: n, bytes: 0 }, keys)).collect()
    }

    #[test]
    fn a_sweep_reaches_every_key_though_keys_are_added_under_it() {
        let (mut schedule, mut keys, mut seen) = (Schedule::default(), 1000, BTreeSet::new());
        schedule.sweep(keys);
        round(&mut schedule, keys);
        schedule.sweep(keys);
        while !schedule.is_empty() {
            seen.extend(round(&mut schedule, keys).into_iter().map(|(_, key)| key));
            keys += 1;
            schedule.key_added();
        }
        assert!((0..1000).all(|key| seen.contains(&key)));
    }

    #[test]
    fn a_key_has_one_place_in_the_bulk_queue() {
        let mut schedule = Schedule::default();
        for _ in 0..2 {
            [7, 3, 7].into_iter().for_each(|key| schedule.push(SendQueue::Bulk, key));
            assert_eq!(round(&mut schedule, 8), [(SendQueue::Bulk, 7), (SendQueue::Bulk, 3)]);
        }
    }

    #[test]
    fn no_queue_starves_another_and_joiners_yield_to_a_broadcast() {
        let mut schedule = Schedule::default();
        (0..1000).for_each(|key| {
            [SendQueue::Urgent, SendQueue::Bulk].into_iter().for_each(|queue| schedule.push(queue, key))
        });
        schedule.sweep(1000);
        let served = round(&mut schedule, 1000);
        let count = |queue| served.iter().filter(|(served, _)| *served == queue).count();
        assert_eq!([count(SendQueue::Bulk), count(SendQueue::Urgent), count(SendQueue::Sweep)], [1, 63, 64]);
    }
}
