//! Finds out how much of what Felix was given is in the kernel.
//!
//! The agent puts a *stamp* into one of its own rules, behind all that it has passed on, and Felix writes that as a comment.
//! Felix may write a stamp together with only some of what came before it. But it finishes that before it starts on the
//! next, so each stamp vouches for the one before. Only one is ever on its way, since Felix would merge two.

use std::time::{Duration, Instant};

/// Between two stamps that nobody waits for. Each makes Felix rewrite a rule.
const SPACING: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub struct Stamps {
    /// The version of the rules when the current stamp was issued.
    version: u64,
    issued: Instant,
    /// When the Felix that has written the current stamp came into sync. `None` while the stamp is on its way.
    written_by: Option<Instant>,
    /// The same two of the stamp before.
    previous: Option<(u64, Instant)>,
    /// All rules up to this version have been written.
    settled: Option<u64>,
}

impl Stamps {
    pub fn new(now: Instant) -> Self {
        Self { version: 0, issued: now, written_by: None, previous: None, settled: None }
    }

    /// The kernel has the current stamp, and the Felix that runs has been in sync since `felix`.
    pub fn seen(&mut self, felix: Instant) {
        // A Felix that crashes half way through can write a stamp at each start.
        if let Some((version, _)) = self.previous.take().filter(|(_, earlier)| *earlier == felix) {
            self.settled = Some(version);
        }
        self.written_by = Some(felix);
    }

    /// Whether to issue a stamp now, for the rules' `version`. Somebody may be waiting for the version `awaited`.
    pub fn issue(&mut self, version: u64, awaited: Option<u64>, now: Instant) -> bool {
        let is_wanted = awaited.is_some_and(|awaited| !self.has_settled(awaited))
            || self.lacks(version) && now >= self.issued + SPACING;
        let Some(felix) = self.written_by.take_if(|_| is_wanted) else { return false };
        (self.previous, self.version, self.issued) = (Some((self.version, felix)), version, now);
        true
    }

    /// Whether `version` came after the current stamp.
    pub fn lacks(&self, version: u64) -> bool {
        version > self.version
    }

    pub fn has_settled(&self, version: u64) -> bool {
        self.settled >= Some(version)
    }

    /// When the stamp that is on its way was issued.
    pub fn pending_since(&self) -> Option<Instant> {
        self.written_by.is_none().then_some(self.issued)
    }
}

#[test]
fn a_version_settles_with_the_second_stamp_that_one_felix_writes() {
    let start = Instant::now();
    let [felix, restarted] = [start, start + Duration::from_secs(1)];
    let mut stamps = Stamps::new(start);
    assert!(!stamps.issue(1, Some(1), start), "the first is still on its way");
    let mut round = |writer| {
        stamps.seen(writer);
        (stamps.has_settled(1), stamps.issue(1, Some(1), start))
    };
    assert_eq!([felix, felix, restarted].map(&mut round), [(false, true); 3]);
    assert_eq!(round(restarted), (true, false));
    assert!(!stamps.issue(2, None, start) && stamps.issue(2, None, start + SPACING));
}
