//! What one host holds, and the checks on everything that it is sent.

use std::time::Instant;

use serval_protocol::{
    Entry, Rejection,
    client::{ClientError, ClientSession, Sink},
    content::{Digest, EntryId},
    message::{HeldView, SyncStatus, Update, UpdateType},
};
use serval_relay::now;

use super::{
    catalog::fingerprint,
    fingerprints::Fingerprints,
    frames::{DecodedFrames, MIN_SHARED_BYTES, NotedUpdate, whole_frame},
    state::FleetState,
    timing,
};

#[derive(Debug)]
pub(super) struct HeldContent {
    /// What the current connection has sent.
    pub(super) content: Fingerprints,
    /// The last complete content, until the current connection is in sync.
    held: Option<Fingerprints>,
    /// That of the last complete content, if it was worked out ahead and no update has come since.
    digest: Option<Digest>,
    changed: Instant,
    /// When it was last changed or came into sync.
    pub(super) settled: Instant,
    pub(super) in_sync: bool,
    pub(super) resumed: bool,
    pub(super) timed: bool,
    pub(super) fault: Option<String>,
}

impl HeldContent {
    pub(super) fn new(held: Option<Fingerprints>) -> Self {
        // Long ago, so that no gateway waits for Typha's next ping.
        let changed = Instant::now().checked_sub(serval_protocol::limits::STALE_AFTER).unwrap_or_else(Instant::now);
        Self {
            content: Fingerprints::default(),
            held,
            digest: None,
            changed,
            settled: changed,
            in_sync: false,
            resumed: false,
            timed: true,
            fault: None,
        }
    }

    pub(super) fn work_out_digest(&mut self, shared: &FleetState) {
        let index = shared.catalog.index();
        self.digest = self.in_sync.then(|| shared.mirror.lock().of(&self.content, &index).digest());
    }

    /// Starts a connection, and returns what to resume from.
    pub(super) fn begin(&mut self, shared: &FleetState, may_resume: bool) -> Option<HeldView> {
        let index = shared.catalog.index();
        let content = std::mem::take(&mut self.content);
        if std::mem::take(&mut self.in_sync) {
            self.held = Some(content);
        }
        self.resumed = false;
        let held = self.held.as_ref().filter(|_| may_resume)?;
        let digest = self.digest.unwrap_or_else(|| shared.mirror.lock().of(held, &index).digest());
        Some(HeldView { digest: Some(digest), age: self.changed.elapsed() })
    }

    /// Takes what it can from the front of `buffer`.
    pub(super) fn receive(
        &mut self,
        shared: &FleetState,
        session: &mut ClientSession,
        buffer: &mut Vec<u8>,
    ) -> Result<(), ClientError> {
        let mut sink = CheckingSink { shared, view: self, frame: None };
        let Some(frames) = &shared.frames else {
            return session.receive(buffer, now(), &mut sink).map(|()| buffer.clear());
        };
        let mut taken = 0;
        while let Some(length) = whole_frame(&buffer[taken..]) {
            let frame = &mut buffer[taken..taken + length];
            taken += length;
            let id = (length >= MIN_SHARED_BYTES).then(|| DecodedFrames::id_of(frame));
            if let Some(updates) = id.and_then(|id| frames.get(id)) {
                sink.apply(&updates);
                continue;
            }
            sink.frame = id.map(|_| Vec::new());
            session.receive(frame, now(), &mut sink)?;
            if let Some((id, updates)) = id.zip(sink.frame.take()).filter(|(_, updates)| !updates.is_empty()) {
                frames.insert(id, updates);
            }
        }
        buffer.drain(..taken);
        Ok(())
    }
}

struct CheckingSink<'a> {
    shared: &'a FleetState,
    view: &'a mut HeldContent,
    /// The updates of a frame that other hosts may skip, unless it turns out to hold more than updates.
    frame: Option<Vec<NotedUpdate>>,
}

impl CheckingSink<'_> {
    fn note(&mut self, updates: &[Update<'_>]) -> Vec<NotedUpdate> {
        let catalog = &self.shared.catalog;
        let may_be_timed = self.view.in_sync || self.frame.is_some();
        let mut index = catalog.index();
        let mut noted = Vec::with_capacity(updates.len());
        for update in updates {
            let fingerprint = fingerprint(update.value);
            let number = match index.number(update.key) {
                Some(number) if !catalog.learns || index.knows(number, fingerprint) => number,
                _ if catalog.learns => {
                    drop(index);
                    let number = catalog.record(&Entry::new(update));
                    index = catalog.index();
                    number
                }
                _ => {
                    let key = String::from_utf8_lossy(update.key);
                    self.view.fault = Some(format!("it got the key {key}, which Typha never had"));
                    continue;
                }
            };
            let due = if may_be_timed { timing::due(update) } else { None };
            noted.push(NotedUpdate { number, fingerprint, kind: update.kind, due });
        }
        noted
    }

    fn apply(&mut self, updates: &[NotedUpdate]) {
        let (view, catalog) = (&mut *self.view, &self.shared.catalog);
        for &NotedUpdate { number, fingerprint, kind, .. } in updates {
            view.digest = None;
            let expected = match (view.content.set(number, fingerprint), fingerprint) {
                (0, 0) => None,
                (0, _) => Some(UpdateType::New),
                (_, 0) => Some(UpdateType::Deleted),
                _ => Some(UpdateType::Updated),
            };
            // Real Typha's own types are not coherent.
            if expected != Some(kind) && !catalog.learns && view.fault.is_none() {
                let key = String::from_utf8_lossy(&catalog.keys()[number]).into_owned();
                view.fault = Some(format!("it got {key} typed {kind:?}, where {expected:?} was due"));
            }
        }
        if view.in_sync {
            view.changed = Instant::now();
            view.settled = view.changed;
            self.shared.timing.lock().arrived(updates, view.timed);
        }
    }
}

impl Sink for CheckingSink<'_> {
    fn updates(&mut self, updates: &[Update<'_>]) -> Result<(), Rejection> {
        let noted = self.note(updates);
        self.apply(&noted);
        if let Some(frame) = &mut self.frame {
            frame.extend(noted);
        }
        Ok(())
    }

    fn status(&mut self, status: SyncStatus) -> Result<(), Rejection> {
        self.frame = None;
        if status == SyncStatus::InSync {
            self.view.in_sync = true;
            self.view.held = None;
            self.view.settled = Instant::now();
        }
        Ok(())
    }

    fn sketch(&mut self, symbols: usize) -> Option<Vec<u8>> {
        self.frame = None;
        let index = self.shared.catalog.index();
        Some(self.shared.mirror.lock().of(self.view.held.as_ref()?, &index).sketch(symbols))
    }

    fn resumed(&mut self, removed: &[EntryId], digest: Digest) -> Result<(), Rejection> {
        self.frame = None;
        let (view, index) = (&mut *self.view, self.shared.catalog.index());
        let mut kept = view.held.clone().ok_or(Rejection::Mismatch)?;
        view.resumed = true;
        if view.digest.take() == Some(digest) && removed.is_empty() {
            view.content = kept;
            return Ok(());
        }
        let mut mirror = self.shared.mirror.lock();
        let summary = mirror.of(&kept, &index);
        removed
            .iter()
            .filter_map(|&id| index.number(summary.find(id)?.key()))
            .for_each(|number| _ = kept.set(number, 0));
        view.content.iter().for_each(|(number, sent)| _ = kept.set(number, sent));
        view.content = kept;
        if mirror.of(&view.content, &index).digest() != digest {
            view.fault = Some("a difference did not lead to the gateway's digest".to_owned());
        }
        Ok(())
    }
}
