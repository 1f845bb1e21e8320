//! Tries both answers to each question that cannot be answered, one combination at a time.

use crate::matching::Doubt;

/// The answers that one pass through a firewall assumes. A pass must ask the same until it gets a different answer.
#[derive(Default)]
pub(crate) struct Branches {
    taken: Vec<(Doubt, bool)>,
    asked: usize,
}

impl Branches {
    /// A question that is new gets a yes.
    pub(crate) fn assume(&mut self, doubt: Doubt) -> bool {
        if self.asked == self.taken.len() {
            self.taken.push((doubt, true));
        }
        self.asked += 1;
        self.taken[self.asked - 1].1
    }

    /// One of `options`, which must not be empty.
    pub(crate) fn pick<'o, T>(&mut self, doubt: Doubt, options: &'o [T]) -> &'o T {
        let last = options.len() - 1;
        &options[(0..last).find(|_| self.assume(doubt)).unwrap_or(last)]
    }

    /// Sets up the next pass, and returns the question at which it will part from this one. `None` after the last.
    pub(crate) fn advance(&mut self) -> Option<Doubt> {
        self.taken.truncate(self.taken.iter().rposition(|(_, answer)| *answer)? + 1);
        self.asked = 0;
        let (doubt, answer) = self.taken.last_mut()?;
        *answer = false;
        Some(*doubt)
    }
}

#[test]
fn every_combination_is_tried_once() {
    let (mut branches, mut seen) = (Branches::default(), Vec::new());
    loop {
        let first = *branches.pick(Doubt::Interface, &['a', 'b', 'c']);
        let second = first == 'b' && branches.assume(Doubt::Port);
        seen.push((first, second, branches.advance()));
        if seen.last().unwrap().2.is_none() {
            break;
        }
    }
    let (interface, port) = (Some(Doubt::Interface), Some(Doubt::Port));
    assert_eq!(seen, [('a', false, interface), ('b', true, port), ('b', false, interface), ('c', false, None)]);
}
