//! The credentials that may open a tunnel while the API server cannot be asked about them.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::{identity::Caller, token::TokenDigest};

/// Credentials that were accepted for the tunnel, each with the time at which that stops counting.
pub struct RememberedCredentials {
    grace: Duration,
    capacity: usize,
    callers: HashMap<TokenDigest, (Caller, Instant)>,
}

impl RememberedCredentials {
    pub fn new(grace: Duration, capacity: usize) -> Self {
        Self { grace, capacity, callers: HashMap::new() }
    }

    /// When it is full, it keeps what it has, so a host that makes up tokens pushes no other host out.
    pub fn accept(&mut self, caller: &Caller, now: Instant) {
        if self.callers.len() < self.capacity || self.callers.contains_key(&caller.key) {
            self.callers.insert(caller.key, (caller.clone(), now + self.grace));
        }
    }

    pub fn recall(&self, key: &TokenDigest, now: Instant) -> Option<Caller> {
        self.callers.get(key).filter(|(_, until)| now < *until).map(|(caller, _)| caller.clone())
    }

    /// Starts the time again for the credentials that are known to be good, and drops those whose time is up.
    pub fn renew(&mut self, now: Instant, is_good: impl Fn(&TokenDigest) -> bool) {
        self.callers.retain(|key, (_, until)| {
            if is_good(key) {
                *until = now + self.grace;
            }
            now < *until
        });
    }

    pub fn contains(&self, key: &TokenDigest) -> bool {
        self.callers.contains_key(key)
    }

    /// Returns whether it was remembered.
    pub fn forget(&mut self, key: &TokenDigest) -> bool {
        self.callers.remove(key).is_some()
    }

    pub fn callers(&self) -> impl Iterator<Item = &Caller> {
        self.callers.values().map(|(caller, _)| caller)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE: Duration = Duration::from_secs(60);

    #[test]
    fn only_renewal_extends_the_time_and_a_full_table_keeps_what_it_has() {
        let start = Instant::now();
        let mut remembered = RememberedCredentials::new(GRACE, 2);
        let [open, closed, extra] = [1, 2, 3].map(|byte| Caller {
            identity: Default::default(),
            key: [byte; 32],
            is_static: false,
            reviewed: Default::default(),
        });
        [&open, &closed, &extra].into_iter().for_each(|caller| remembered.accept(caller, start));
        assert_eq!(remembered.recall(&extra.key, start), None);

        remembered.renew(start + GRACE / 2, |key| *key == open.key);
        assert_eq!(remembered.recall(&closed.key, start + GRACE / 2).as_ref(), Some(&closed));
        assert_eq!(remembered.recall(&closed.key, start + GRACE), None);
        assert_eq!(remembered.recall(&open.key, start + GRACE).as_ref(), Some(&open));

        remembered.renew(start + 2 * GRACE, |_| false);
        assert_eq!(remembered.callers().count(), 0);
    }
}
