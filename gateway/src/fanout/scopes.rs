//! A worker's side of the scoped stream: who gets what, and the way to the thread that works scopes out.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeSet, HashSet, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use parking_lot::Mutex;
use serval_listing::{ListedScope, ListedStream};
use serval_protocol::{
    feed::scoped::{RunLog, ScopeQuery},
    message::{FelixNeeds, SyncerType},
    server::{CloseReason, WrongName},
    websocket::Transport,
};
use tokio::sync::{mpsc, oneshot};

use super::{client::Client, mail::StreamId};
use crate::{connection_limit::ConnectionPlace, driver::SocketKey};

/// Hosts that are described at a time, between which changes get their turn.
const DESCRIBED_AT_ONCE: usize = 128;

pub enum ScopeRequest {
    Ask(StreamId, Box<str>, FelixNeeds, ScopeQuery),
    /// The connections keep their places until this is read, which bounds the queue.
    Leave(Vec<(StreamId, Arc<ConnectionPlace>)>),
    Describe(Vec<String>, oneshot::Sender<Vec<Option<ListedScope>>>),
    /// It is answered once the workers have been told of every batch that came before it.
    Flush(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct ScopeHandle {
    /// A stream has one request and its leave here at most.
    requests: mpsc::UnboundedSender<ScopeRequest>,
    /// When each batch came that the workers have yet to be told of.
    pub unrouted: Arc<Mutex<VecDeque<Instant>>>,
    /// For each worker, the first run that one of its streams may lack, or zero.
    first_due: Arc<[AtomicU64]>,
    /// The hosts to which the operator has granted the whole stream.
    exempt: Arc<HashSet<String>>,
}

impl ScopeHandle {
    pub fn new(workers: usize) -> (Self, mpsc::UnboundedReceiver<ScopeRequest>) {
        let (requests, received) = mpsc::unbounded_channel();
        let first_due = (0..workers).map(|_| AtomicU64::new(0)).collect();
        (Self { requests, unrouted: Arc::default(), first_due, exempt: Arc::default() }, received)
    }

    pub fn exempting(self, hosts: &[String]) -> Self {
        Self { exempt: Arc::new(hosts.iter().cloned().collect()), ..self }
    }

    pub(super) fn exempts(&self, host: &str) -> bool {
        self.exempt.contains(host)
    }

    pub(super) fn send(&self, request: ScopeRequest) {
        // The thread is gone only while the process ends.
        let _ = self.requests.send(request);
    }

    /// The first run that any stream may lack, as the workers have last said.
    pub fn first_due(&self) -> Option<u64> {
        self.first_due.iter().map(|due| due.load(Relaxed)).filter(|&due| due != 0).min()
    }

    pub async fn flush(&self) {
        let (reply, flushed) = oneshot::channel();
        self.send(ScopeRequest::Flush(reply));
        let _ = flushed.await;
    }

    /// Fills in the scopes that the workers have left blank.
    pub async fn describe(&self, connections: &mut [ListedStream]) {
        let mut scoped = Vec::from_iter(connections.iter_mut().filter(|connection| connection.scope.is_some()));
        for page in scoped.chunks_mut(DESCRIBED_AT_ONCE) {
            let (reply, described) = oneshot::channel();
            self.send(ScopeRequest::Describe(page.iter().map(|it| it.hostname.clone()).collect(), reply));
            for (connection, scope) in page.iter_mut().zip(described.await.unwrap_or_default()) {
                connection.scope = scope;
            }
        }
    }
}

pub(super) struct Scopes {
    pub(super) handle: ScopeHandle,
    pub(super) log: RunLog,
    /// The streams that read a whole log all the same. Its batches wake these, and sweep nobody else.
    pub(super) unscoped: RefCell<BTreeSet<SocketKey>>,
    /// Whether the stream that is being served has just asked the thread for something.
    pub(super) has_asked: Cell<bool>,
    /// The thread hears of these once a tick, which spares it a wake-up for each.
    pub(super) ended: Vec<(StreamId, Arc<ConnectionPlace>)>,
}

impl Scopes {
    pub(super) fn new(handle: ScopeHandle, log_ceiling: usize) -> Self {
        let (unscoped, has_asked, ended) = Default::default();
        Self { handle, log: RunLog::with_ceiling(log_ceiling), unscoped, has_asked, ended }
    }

    pub(super) fn leave(&mut self, ticket: StreamId, client: &Client) {
        self.unscoped.get_mut().remove(&ticket.key);
        self.log.unsubscribe(ticket.key);
        if is_scoped(client) {
            self.ended.push((ticket, client.place.clone()));
        }
    }

    pub(super) fn hand_over_ended(&mut self) {
        if !self.ended.is_empty() {
            self.handle.send(ScopeRequest::Leave(std::mem::take(&mut self.ended)));
        }
    }

    pub(super) fn note_first_due(&mut self, worker: usize) {
        self.handle.first_due[worker].store(self.log.first_due().unwrap_or(0), Relaxed);
    }
}

/// Whether a client that has said hello gets only its scope, on a replica that scopes.
pub(super) fn is_scoped(client: &Client) -> bool {
    let is_felix = client.greeting.as_ref().is_some_and(|greeting| greeting.syncer == SyncerType::Felix);
    is_felix && !client.is_exempt() && client.transport == Transport::WebSocket
}

/// A scope goes by the name in the hello. This is what keeps an enrolled host to its own.
pub(super) fn refusal(client: &Client) -> Option<CloseReason> {
    let (enrolled, greeting) =
        client.lease.as_ref()?.grant.host().zip(client.greeting.as_ref().filter(|it| !it.is_exempt))?;
    if greeting.syncer != SyncerType::Felix {
        return Some(CloseReason::WrongSyncer);
    }
    let names = || WrongName { enrolled: enrolled.to_owned(), claimed: greeting.hostname.to_string() };
    (enrolled != &*greeting.hostname).then(|| CloseReason::WrongName(Box::new(names())))
}
