//! Lets joiners start on a snapshot in bounded numbers, so that a herd fills neither the link nor kernel memory.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// Joiners that one worker sends a snapshot to at once.
const PLACES: usize = 256;
/// After this a joiner goes on without its place, so slow ones cannot keep the others out.
const LEASE: Duration = Duration::from_secs(1);

pub struct JoinAdmission<T, P> {
    /// Bounded by the number of streams, each of which has one answer due at most.
    waiting: VecDeque<(T, P)>,
    admitted: Vec<(T, Instant)>,
}

impl<T, P> Default for JoinAdmission<T, P> {
    fn default() -> Self {
        Self { waiting: VecDeque::new(), admitted: Vec::new() }
    }
}

impl<T: Copy, P> JoinAdmission<T, P> {
    pub fn push(&mut self, joiner: T, payload: P) {
        self.waiting.push_back((joiner, payload));
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Those whose turn it is now.
    pub fn admit(&mut self, now: Instant, mut is_joining: impl FnMut(T) -> bool) -> Vec<(T, P)> {
        if self.waiting.is_empty() {
            return Vec::new();
        }
        self.admitted.retain(|&(joiner, until)| now < until && is_joining(joiner));
        let turn: Vec<_> = self.waiting.drain(..self.waiting.len().min(PLACES - self.admitted.len())).collect();
        self.admitted.extend(turn.iter().map(|(joiner, _)| (*joiner, now + LEASE)));
        turn
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_comes_free_when_its_joiner_is_done_or_slow() {
        let (mut admission, now) = (JoinAdmission::default(), Instant::now());
        (0..1000).for_each(|joiner| admission.push(joiner, ()));
        assert_eq!(admission.admit(now, |_| true).len(), PLACES);
        assert_eq!(admission.admit(now, |_| true), []);
        assert_eq!(admission.admit(now, |joiner| joiner != 7), [(PLACES, ())]);
        assert_eq!(admission.admit(now + LEASE, |_| true).len(), PLACES);
    }
}
