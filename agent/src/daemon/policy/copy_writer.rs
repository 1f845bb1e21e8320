//! Writes the stored copy: within a second of a change that matters, and by appending, so that flash storage lasts.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use serval_protocol::content::Digest;
use tokio::{task::spawn_blocking, time::timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::{
    copy_state::{ChangedKeys, CopyProgress},
    relevance::RelevanceFilter,
    state::HostPolicy,
};
use crate::{
    machine::clock,
    store::{CopyFile, RecordHeader, StoreView},
};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// For a change that cannot alter this host's firewall.
const ROUTINE: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_secs(10);

/// What tells two stored states apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct CopyContent {
    digest: Digest,
    kept: usize,
    is_orphan: bool,
}

impl CopyContent {
    fn of(view: &StoreView, is_orphan: bool) -> Self {
        Self { digest: view.digest, kept: view.kept.len(), is_orphan }
    }
}

pub struct CopyWriter {
    policy: Arc<HostPolicy>,
    path: PathBuf,
    on_disk: Option<CopyContent>,
    /// `None` until this process has written the file, and after a failure.
    journal: Option<CopyFile>,
    relevance: Option<RelevanceFilter>,
    unwritten: ChangedKeys,
    findings: CopyProgress,
    last_write: Instant,
    failed: Option<Instant>,
}

impl CopyWriter {
    /// What `policy` holds at this point came from the file.
    pub(super) fn new(policy: Arc<HostPolicy>, path: PathBuf) -> Self {
        let restored = policy.progress().latest.clone();
        Self {
            on_disk: restored.map(|(view, _)| CopyContent::of(&view, policy.is_orphan())),
            policy,
            path,
            journal: None,
            relevance: None,
            unwritten: ChangedKeys::All,
            findings: CopyProgress::default(),
            last_write: Instant::now(),
            failed: None,
        }
    }

    /// Writes once more after `stop`, so that the next agent starts from what Felix has.
    pub async fn run(mut self, stop: CancellationToken) -> Result<()> {
        let policy = self.policy.clone();
        loop {
            let is_last = stop.run_until_cancelled(timeout(LOOK_EVERY, policy.look_due.notified())).await.is_none();
            // Reading rules and writing files must not hold up Felix's updates.
            self = spawn_blocking(move || self.look(is_last)).await?;
            policy.findings.send_if_modified(|known| std::mem::replace(known, self.findings) != self.findings);
            if is_last {
                return Ok(());
            }
        }
    }

    fn look(mut self, is_last: bool) -> Self {
        self.findings.request = self.policy.progress().requests;
        let Some((view, changed, is_orphan)) = self.policy.take_changes() else { return self };
        let matters = match (&mut self.relevance, changed.keys()) {
            (Some(relevance), Some(keys)) => relevance.advance(view.clone(), keys),
            _ => {
                self.relevance = Some(RelevanceFilter::of(view.clone(), &self.policy.wanted().host));
                true
            }
        };
        self.unwritten.add(changed.keys().map(|keys| keys.map(Box::from)));
        self.findings.version += u64::from(matters);

        let content = CopyContent::of(&view, is_orphan);
        let differs = self.on_disk != Some(content) || self.failed.is_some();
        let is_orphaned = self.on_disk.is_some_and(|stored| stored.is_orphan != is_orphan);
        self.findings.is_stored = !differs || self.findings.is_stored && !matters && !is_orphaned;
        let is_due = match self.failed {
            Some(failed) => failed.elapsed() >= RETRY,
            // Nothing newer may come for a long time once the tunnel is lost.
            None => {
                !self.findings.is_stored || !self.policy.tunnel().is_in_sync || self.last_write.elapsed() >= ROUTINE
            }
        };
        // Felix would program nothing from a datastore that is not ready, so the copy from before that stays.
        if differs && (is_due || is_last) && view.datastore_ready().unwrap_or(self.on_disk.is_none()) {
            self.write(&view, content);
        }
        self
    }

    fn write(&mut self, view: &StoreView, content: CopyContent) {
        let record =
            RecordHeader { host: &self.policy.host, written: clock::now(), view, is_orphan: content.is_orphan };
        let mut bytes = 0;
        let appended = self.journal.take().zip(self.unwritten.keys()).and_then(|(mut journal, keys)| {
            bytes = journal.append(&self.path, &record, keys).ok()?;
            Some(journal)
        });
        let mut create = || CopyFile::create(&self.path, &record).inspect(|journal| bytes += journal.length);
        let outcome = match appended {
            // A disk that has no room for a second copy may still take appends.
            Some(journal) if journal.is_long() => create().or(Ok(journal)),
            Some(journal) => Ok(journal),
            None => create(),
        };
        let mut condition = self.policy.condition();
        condition.bytes_written += bytes;
        match outcome {
            Ok(journal) => {
                match self.failed.take() {
                    Some(_) => info!(bytes, "the stored copy can be written again"),
                    None => debug!(bytes, "wrote the stored copy"),
                }
                (self.journal, self.on_disk, self.unwritten) = (Some(journal), Some(content), ChangedKeys::none());
                (self.findings.is_stored, self.last_write) = (true, Instant::now());
                (condition.written, condition.failure) = (Some(record.written), None);
            }
            Err(error) => {
                if self.failed.replace(Instant::now()).is_none() {
                    warn!("the stored copy is old, so a boot without the gateway would apply old policy: {error:#}");
                }
                condition.failure = Some(format!("{error:#}"));
            }
        }
    }
}
