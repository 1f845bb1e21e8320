//! The server's side of a resume: from the digest in a hello to a difference, or else to a snapshot.

use std::{sync::Arc, time::Instant};

use crate::{
    content::{Digest, SYMBOL_BYTES},
    limits::{FIRST_SKETCH_SYMBOLS, SKETCH_GROWTH, STALE_AFTER},
    message::HeldView,
};

#[derive(Debug)]
pub(super) struct Resume {
    digest: Option<Digest>,
    /// When the client's content last changed.
    changed: Option<Instant>,
    /// The length of the last sketch that was asked for.
    asked: usize,
    /// The longest sketch to ask for, as of the first request. One that followed a growing store would never be reached.
    longest: Option<usize>,
    sketch: SketchState,
    /// Whether the digest has been sent off for comparison with that of a scope.
    is_compared: bool,
}

#[derive(Debug)]
enum SketchState {
    None,
    Awaited,
    Received(Arc<[u8]>),
}

pub(super) enum ResumeAction {
    /// The client holds what we hold.
    Same,
    /// Only the owner of the scope can tell whether the client holds it.
    CompareDigest(Digest),
    /// What we hold may be older than what the client holds.
    AwaitUpstream,
    AskForSketch(usize),
    AwaitSketch,
    Compare(Arc<[u8]>),
    /// A longer sketch would cost more than it saves.
    Snapshot,
}

impl Resume {
    pub(super) fn new(held: HeldView, now: Instant) -> Self {
        let changed = now.checked_sub(held.age);
        Self { digest: held.digest, changed, asked: 0, longest: None, sketch: SketchState::None, is_compared: false }
    }

    /// `ours` is `None` for a scope. `longest` is in symbols, and `contact` is the last in-sync contact with Typha.
    pub(super) fn step(
        &mut self,
        ours: Option<Digest>,
        longest: usize,
        contact: Option<Instant>,
        now: Instant,
    ) -> ResumeAction {
        if let (None, Some(theirs), false) = (ours, self.digest, self.is_compared) {
            return ResumeAction::CompareDigest(theirs);
        }
        let may_be_behind = |contact: Instant| contact + STALE_AFTER < now || Some(contact) < self.changed;
        match &self.sketch {
            SketchState::Awaited => ResumeAction::AwaitSketch,
            _ if ours.is_some() && self.digest == ours => ResumeAction::Same,
            _ if contact.is_none_or(may_be_behind) => ResumeAction::AwaitUpstream,
            _ if self.digest.is_none() => ResumeAction::Snapshot,
            SketchState::Received(sketch) => ResumeAction::Compare(sketch.clone()),
            SketchState::None => self.ask_for_more(longest),
        }
    }

    fn ask_for_more(&mut self, longest: usize) -> ResumeAction {
        let longest = *self.longest.get_or_insert(longest);
        if self.asked >= longest || longest < FIRST_SKETCH_SYMBOLS {
            return ResumeAction::Snapshot;
        }
        self.asked = (self.asked * SKETCH_GROWTH).clamp(FIRST_SKETCH_SYMBOLS, longest);
        self.sketch = SketchState::Awaited;
        ResumeAction::AskForSketch(self.asked)
    }

    pub(super) fn awaits_sketch(&self) -> bool {
        matches!(self.sketch, SketchState::Awaited)
    }

    /// Whether it is the sketch that was asked for.
    pub(super) fn receive(&mut self, sketch: &[u8]) -> bool {
        let expected = self.awaits_sketch() && sketch.len() == self.asked * SYMBOL_BYTES;
        if expected {
            self.sketch = SketchState::Received(sketch.into());
        }
        expected
    }

    /// The digest differs, or the sketch was too short.
    pub(super) fn needs_more(&mut self) {
        self.is_compared = true;
        self.sketch = SketchState::None;
    }
}
