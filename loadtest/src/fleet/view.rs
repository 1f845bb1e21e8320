//! What one host holds, and the checks on everything that it is sent.

use std::time::Instant;

use serval_protocol::{
    Entry, Rejection,
    client::Sink,
    content::{Digest, EntryId},
    message::{HeldView, SyncStatus, Update, UpdateType},
};

use super::{catalog::fingerprint, state::FleetState};

/// Fingerprints by key number.
#[derive(Debug)]
pub(super) struct HeldContent {
    /// What the current connection has sent.
    pub(super) content: Vec<u32>,
    /// The last complete content, until the current connection is in sync.
    held: Option<Vec<u32>>,
    /// That of the last complete content, if it was worked out ahead and no update has come since.
    digest: Option<Digest>,
    changed: Instant,
    pub(super) in_sync: bool,
    pub(super) resumed: bool,
    pub(super) timed: bool,
    pub(super) fault: Option<String>,
}

impl HeldContent {
    pub(super) fn new(held: Option<Vec<u32>>) -> Self {
        // Long ago, so that no gateway waits for Typha's next ping.
        let changed = Instant::now().checked_sub(serval_protocol::limits::STALE_AFTER).unwrap_or_else(Instant::now);
        Self {
            content: Vec::new(),
            held,
            digest: None,
            changed,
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
        let content = std::mem::replace(&mut self.content, vec![0; index.keys()]);
        if std::mem::take(&mut self.in_sync) {
            self.held = Some(content);
        }
        self.resumed = false;
        let held = self.held.as_ref().filter(|_| may_resume)?;
        let digest = self.digest.unwrap_or_else(|| shared.mirror.lock().of(held, &index).digest());
        Some(HeldView { digest: Some(digest), age: self.changed.elapsed() })
    }

    fn set(&mut self, number: usize, fingerprint: u32) -> u32 {
        self.digest = None;
        if self.content.len() <= number {
            self.content.resize(number + 1, 0);
        }
        std::mem::replace(&mut self.content[number], fingerprint)
    }
}

pub(super) struct CheckingSink<'a> {
    pub(super) shared: &'a FleetState,
    pub(super) view: &'a mut HeldContent,
}

impl Sink for CheckingSink<'_> {
    fn updates(&mut self, updates: &[Update<'_>]) -> Result<(), Rejection> {
        let (view, catalog) = (&mut *self.view, &self.shared.catalog);
        let mut index = catalog.index();
        for update in updates {
            let (key, new) = (|| String::from_utf8_lossy(update.key), fingerprint(update.value));
            let number = match index.number(update.key) {
                Some(number) if !catalog.learns || index.knows(number, new) => number,
                _ if catalog.learns => {
                    drop(index);
                    let number = catalog.record(&Entry::new(update));
                    index = catalog.index();
                    number
                }
                _ => {
                    view.fault = Some(format!("it got the key {}, which Typha never had", key()));
                    continue;
                }
            };
            let expected = match (view.set(number, new), new) {
                (0, 0) => None,
                (0, _) => Some(UpdateType::New),
                (_, 0) => Some(UpdateType::Deleted),
                _ => Some(UpdateType::Updated),
            };
            // Real Typha's own types are not coherent.
            if expected != Some(update.kind) && !catalog.learns {
                view.fault = Some(format!("it got {} typed {:?}, where {expected:?} was due", key(), update.kind));
            }
        }
        if view.in_sync {
            view.changed = Instant::now();
            self.shared.timing.lock().arrived(updates, view.timed);
        }
        Ok(())
    }

    fn status(&mut self, status: SyncStatus) -> Result<(), Rejection> {
        if status == SyncStatus::InSync {
            (self.view.in_sync, self.view.held) = (true, None);
        }
        Ok(())
    }

    fn sketch(&mut self, symbols: usize) -> Option<Vec<u8>> {
        let index = self.shared.catalog.index();
        Some(self.shared.mirror.lock().of(self.view.held.as_ref()?, &index).sketch(symbols))
    }

    fn resumed(&mut self, removed: &[EntryId], digest: Digest) -> Result<(), Rejection> {
        let (view, index) = (&mut *self.view, self.shared.catalog.index());
        if removed.is_empty() && view.digest.take() == Some(digest) {
            view.content = view.held.clone().ok_or(Rejection::Mismatch)?;
            view.resumed = true;
            return Ok(());
        }
        view.digest = None;
        let (mut mirror, mut kept) = (self.shared.mirror.lock(), view.held.clone().ok_or(Rejection::Mismatch)?);
        let summary = mirror.of(&kept, &index);
        removed.iter().filter_map(|&id| index.number(summary.find(id)?.key())).for_each(|number| kept[number] = 0);
        view.content.iter_mut().zip(kept).for_each(|(sent, kept)| *sent = if *sent == 0 { kept } else { *sent });
        view.resumed = true;
        if mirror.of(&view.content, &index).digest() != digest {
            view.fault = Some("a difference did not lead to the gateway's digest".to_owned());
        }
        Ok(())
    }
}
