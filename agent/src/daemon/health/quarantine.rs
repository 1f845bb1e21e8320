//! Follows each change in the cluster's list of quarantines into the kernel, unasked, so that the host's report can say
//! which list it enforces.

use serval_report::QuarantineProgress;

#[derive(Debug, Default)]
pub struct QuarantineTracker {
    /// That of the list which Felix was last seen to be given.
    edition: Option<u32>,
    /// The question that Felix was asked behind it, until all that came before that is in force.
    question: Option<u64>,
}

impl QuarantineTracker {
    /// Felix has been given `edition`. If that is news, `ask` puts a question behind it, and returns that one's number.
    pub fn follow(&mut self, edition: Option<u32>, ask: impl FnOnce() -> u64) {
        if std::mem::replace(&mut self.edition, edition) != edition {
            self.question = Some(ask());
        }
    }

    /// All that came before `question` is in force. Returns whether that is news.
    pub fn reached(&mut self, question: u64) -> bool {
        self.question.take_if(|own| *own <= question).is_some()
    }

    /// `edition` is what Felix has been given by now.
    pub fn progress(&self, edition: Option<u32>) -> QuarantineProgress {
        match edition {
            _ if edition != self.edition || self.question.is_some() => QuarantineProgress::Pending,
            Some(edition) => QuarantineProgress::InForce(edition),
            None => QuarantineProgress::Absent,
        }
    }
}

#[test]
fn a_list_is_in_force_only_after_the_question_behind_it() {
    use QuarantineProgress::{Absent, InForce, Pending};

    let mut tracker = QuarantineTracker::default();
    tracker.follow(None, || unreachable!());
    assert_eq!([None, Some(7)].map(|edition| tracker.progress(edition)), [Absent, Pending]);
    tracker.follow(Some(7), || 3);
    assert_eq!((tracker.reached(2), tracker.progress(Some(7))), (false, Pending));
    assert_eq!((tracker.reached(3), tracker.progress(Some(7))), (true, InForce(7)));
    tracker.follow(None, || 4);
    assert_eq!((tracker.reached(3), tracker.progress(None)), (false, Pending));
    assert_eq!((tracker.reached(5), tracker.progress(None)), (true, Absent));
}
