//! `GET /store` and `GET /facts`: copies of the store and of the hosts' reports, from which `servalctl` proves policy.
//!
//! A thread of low priority compresses the whole answer before any of it is sent. So a slow reader keeps no old version
//! of the store alive, and what it does hold is within a share of the budget.

use std::{
    io::{self, Write},
    sync::Arc,
    thread,
    time::Duration,
};

use bytes::Bytes;
use serval_explain::ClusterPolicy;
use serval_export::{Export, ExportHead, StoreCurrency, WRITER_BYTES};
use serval_listing::ListedStream;
use serval_protocol::{feed::FrozenStore, limits::STALE_AFTER, message::SyncerType};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
    time::timeout,
};

use crate::{
    fanout::{Hubs, Mail, Mailboxes, with_report},
    health::ReplicaHealth,
    memory::{Reserved, Share},
};

/// Exports that are being written or read. One more gets a 429.
const MAX_EXPORTS: usize = 4;
/// Each part costs a worker a turn.
const PART_BYTES: usize = 32 * 1024;
/// A reader that has not taken the whole answer by then loses the rest, and its place.
const READING_TIME: Duration = Duration::from_secs(120);
/// What a listed stream takes, beside the report that it shares with its worker.
const STREAM_BYTES: usize = 512;

#[derive(Debug, thiserror::Error)]
pub enum ExportRefusal {
    #[error("this replica is sending {MAX_EXPORTS} copies of its store or of its hosts' reports already")]
    TooMany,
    #[error("this replica has no policy from Typha yet")]
    NoStore,
    #[error("this replica has no memory left for a copy of its store or of its hosts' reports")]
    NoMemory,
    #[error("a bug in the gateway kept it from answering")]
    Bug,
}

pub struct Exports {
    hubs: Hubs,
    mailboxes: Mailboxes,
    health: Arc<ReplicaHealth>,
    memory: Share,
    places: Arc<Semaphore>,
    on_start: fn(),
}

/// Cuts an answer into parts, and reserves the memory of each.
struct ExportParts {
    memory: Share,
    parts: Vec<(Vec<u8>, Reserved)>,
}

impl Exports {
    /// `on_start` runs on each thread that writes an export.
    pub fn new(hubs: Hubs, mailboxes: Mailboxes, health: Arc<ReplicaHealth>, memory: Share, on_start: fn()) -> Self {
        Self { hubs, mailboxes, health, memory, places: Arc::new(Semaphore::new(MAX_EXPORTS)), on_start }
    }

    /// The keys that verdicts depend on.
    pub async fn store(&self) -> Result<mpsc::Receiver<Bytes>, ExportRefusal> {
        let place = self.place()?;
        let (head, store) = self.freeze().await;
        let store = store.ok_or(ExportRefusal::NoStore)?;
        self.send(place, 0, move |out| {
            let entries = store.under(b"").map(|entry| (entry.key(), entry.value()));
            Export::write(out, head, entries.filter(|(key, _)| ClusterPolicy::reads(key)))
        })
        .await
    }

    /// Each stream, with its agent's report.
    pub async fn facts(&self) -> Result<mpsc::Receiver<Bytes>, ExportRefusal> {
        let place = self.place()?;
        let (head, _) = self.freeze().await;
        let listed = self.mailboxes.ask_in_steps(Mail::ListSome).await;
        self.send(place, listed.len() * STREAM_BYTES, move |out| {
            let pair = |stream: ListedStream| {
                (Vec::new(), serde_json::to_vec(&stream).expect("the keys of its maps are text, so it is always JSON"))
            };
            Export::write(out, head, listed.into_iter().map(with_report).map(pair))
        })
        .await
    }

    fn place(&self) -> Result<OwnedSemaphorePermit, ExportRefusal> {
        self.places.clone().try_acquire_owned().map_err(|_| ExportRefusal::TooMany)
    }

    /// The currency is read first, so the store is at least that current.
    async fn freeze(&self) -> (ExportHead, Option<FrozenStore>) {
        let hub = &self.hubs[SyncerType::Felix as usize];
        let is_fresh = hub.contact().is_some_and(|at| at.elapsed() <= STALE_AFTER);
        let currency = if is_fresh { self.health.currency() } else { StoreCurrency::Stale };
        let store = hub.freeze().await;
        (ExportHead { currency, revision: store.as_ref().map_or(0, |store| store.discards().latest) }, store)
    }

    /// `write` holds `held_bytes` of its own until it returns.
    async fn send(
        &self,
        place: OwnedSemaphorePermit,
        held_bytes: usize,
        write: impl FnOnce(&mut ExportParts) -> io::Result<()> + Send + 'static,
    ) -> Result<mpsc::Receiver<Bytes>, ExportRefusal> {
        let working_memory = self.memory.reserve((WRITER_BYTES + held_bytes) as u64).ok_or(ExportRefusal::NoMemory)?;
        let mut out = ExportParts { memory: self.memory.clone(), parts: Vec::new() };
        let (reply, written) = oneshot::channel();
        let on_start = self.on_start;
        // The place goes with the work, which a reader does not stop by leaving.
        let work = move || {
            on_start();
            let outcome = write(&mut out).map(|()| (out.parts, place));
            drop(working_memory);
            let _ = reply.send(outcome);
        };
        thread::Builder::new().name("export".to_owned()).spawn(work).map_err(|_| ExportRefusal::NoMemory)?;
        let (parts, place) = written.await.map_err(|_| ExportRefusal::Bug)?.map_err(|error| match error.kind() {
            io::ErrorKind::OutOfMemory => ExportRefusal::NoMemory,
            _ => ExportRefusal::Bug,
        })?;

        let (sender, receiver) = mpsc::channel(1);
        tokio::spawn(timeout(READING_TIME, async move {
            let _place = place;
            for (part, _memory) in parts {
                sender.send(Bytes::from(part)).await.ok()?;
            }
            Some(())
        }));
        Ok(receiver)
    }
}

impl Write for ExportParts {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.parts.last().is_none_or(|(part, _)| part.len() == PART_BYTES) {
            let memory = self.memory.reserve(PART_BYTES as u64).ok_or(io::ErrorKind::OutOfMemory)?;
            self.parts.push((Vec::with_capacity(PART_BYTES), memory));
        }
        let (part, _) = self.parts.last_mut().expect("a part with room has just been added");
        part.write(&bytes[..bytes.len().min(PART_BYTES - part.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
