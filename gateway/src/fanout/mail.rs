//! How other tasks and threads reach a worker's streams.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use serval_listing::{ListedStream, Receipt};
use serval_protocol::{
    feed::{
        CatchupAnswer, FeedEvent,
        scoped::{RoutedChange, Subscription},
    },
    message::SyncerType,
    websocket::Transport,
};
use serval_report::HostReport;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
    task::coop::cooperative,
};

use crate::{auth::GrantHold, connection_limit::ConnectionPlace, driver::SocketKey, tls::TlsStream};

/// The most streams that [`Mailboxes::send_small`] is for.
pub const FEW_STREAMS: usize = 16;
/// Mail that waits for a worker. When it is full, the hubs wait and so hold Typha back.
const MAILBOX: usize = 1024;

pub enum Mail {
    Event(SyncerType, FeedEvent),
    Routed(RoutedChange),
    Subscribe(StreamId, Subscription),
    Answer(StreamId, CatchupAnswer),
    /// A hub has taken back memory that stalled streams may hold.
    Reclaim,
    /// A connection for the worker's driver. It is closed if that worker has drained.
    Arrival(Box<Arrival>),
    /// The worker sends this share of its streams to other replicas.
    Shed {
        share: f64,
        within: Duration,
    },
    /// Asks for the streams of these hosts that are past their hello. With no names, it asks for all.
    List(Arc<[String]>, oneshot::Sender<Vec<ListedWithReport>>),
    /// Asks every stream of Felix's data that has not had the question with this number, and says how far each is.
    AskInForce(Option<u64>, oneshot::Sender<Vec<Receipt>>),
    /// Asks for some streams from this key on.
    ListSome(SocketKey, oneshot::Sender<ListingStep<ListedWithReport>>),
    /// Asks for some streams of Felix's data from this key on.
    ListFlowTunnels(SocketKey, oneshot::Sender<ListingStep<FlowTunnel>>),
    AskPage(Box<PageRequest>),
}

/// A part of a list of streams, and the key to go on from, if there are more.
pub type ListingStep<T> = (Vec<T>, Option<SocketKey>);

/// A stream through which a host might be asked for its flows.
pub struct FlowTunnel {
    pub stream: StreamId,
    pub host: String,
    /// Whether that name is its own credential's.
    pub is_enrolled: bool,
    /// Why it cannot answer.
    pub hindrance: Option<&'static str>,
    pub is_in_sync: bool,
    pub since: Instant,
}

/// Has a host asked for one page of its flows.
pub struct PageRequest {
    pub stream: StreamId,
    pub question: Arc<[u8]>,
    pub patience: Duration,
    /// One permit for each byte that may wait for the asker.
    pub room: Arc<Semaphore>,
    /// It is dropped if the stream ends.
    pub reply: oneshot::Sender<PageOutcome>,
}

pub enum PageOutcome {
    Page {
        page: Vec<u8>,
        took: Duration,
        room: OwnedSemaphorePermit,
    },
    /// The page came, and was dropped.
    NoRoom,
    Late,
}

/// A stream, and its agent's report. That is copied later, so that a worker's streams do not wait for it.
pub type ListedWithReport = (ListedStream, Option<Arc<HostReport>>);

/// Names a stream to a hub.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct StreamId {
    pub worker: usize,
    pub(super) key: SocketKey,
    pub(super) id: u64,
}

/// An authenticated connection that speaks Typha's protocol from here on.
pub struct Arrival {
    pub stream: TlsStream,
    /// What was decrypted beyond the HTTP request.
    pub early: Vec<u8>,
    pub transport: Transport,
    pub peer: SocketAddr,
    pub lease: Option<GrantHold>,
    pub place: Arc<ConnectionPlace>,
}

/// The way to every worker. A mailbox closes only when its worker has drained, so a failed send loses nothing.
#[derive(Clone)]
pub struct Mailboxes(Arc<[Mailbox]>);

struct Mailbox {
    sender: mpsc::Sender<Mail>,
    bell: Arc<MailBell>,
}

/// How a sender gets a worker to read its mail.
#[derive(Default)]
pub(super) struct MailBell {
    rings: Notify,
    /// Does the worker's job on the caller's thread, if it is small. Returns whether that left nothing to do.
    pub(super) stand_in: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
}

/// A worker's end of its mailbox. Mail wakes the worker only if the sender rings, so it must look before every turn.
pub struct Inbox {
    pub(super) receiver: mpsc::Receiver<Mail>,
    pub(super) bell: Arc<MailBell>,
}

impl MailBell {
    pub(super) async fn rung(&self) {
        cooperative(self.rings.notified()).await;
    }
}

impl Mailbox {
    async fn send(&self, mail: Mail, is_urgent: bool) {
        let _ = self.sender.send(mail).await;
        if is_urgent || self.sender.capacity() < MAILBOX / 2 {
            self.bell.rings.notify_one();
        }
    }
}

impl Mailboxes {
    /// Also returns each worker's own end.
    pub fn new(workers: usize) -> (Self, Vec<Inbox>) {
        let pair = |_| {
            let ((sender, receiver), bell) = (mpsc::channel(MAILBOX), Arc::<MailBell>::default());
            (Mailbox { sender, bell: bell.clone() }, Inbox { receiver, bell })
        };
        let (mailboxes, inboxes): (Vec<_>, _) = (0..workers).map(pair).unzip();
        (Self(mailboxes.into()), inboxes)
    }

    pub fn workers(&self) -> usize {
        self.0.len()
    }

    pub async fn send(&self, worker: usize, mail: Mail) {
        self.0[worker].send(mail, true).await;
    }

    /// The worker reads it when it next wakes, which is within half a second.
    pub async fn leave(&self, worker: usize, mail: Mail) {
        self.0[worker].send(mail, false).await;
    }

    /// For mail that leads to a few sends. If the worker is idle, the caller's thread makes them, since to wake a thread
    /// costs as much as five sends do.
    pub async fn send_small(&self, worker: usize, mail: Mail) {
        let mailbox = &self.0[worker];
        mailbox.send(mail, false).await;
        if !mailbox.bell.stand_in.get().is_some_and(|stand_in| stand_in()) {
            mailbox.bell.rings.notify_one();
        }
    }

    pub async fn send_to_all(&self, mail: impl Fn() -> Mail) {
        for mailbox in &*self.0 {
            mailbox.send(mail(), true).await;
        }
    }

    /// Each worker lists a few at a time, so that no update waits for the whole list.
    pub async fn ask_in_steps<T>(&self, mail: impl Fn(SocketKey, oneshot::Sender<ListingStep<T>>) -> Mail) -> Vec<T> {
        let mut all = Vec::new();
        for mailbox in &*self.0 {
            let mut next = Some(0);
            while let Some(from) = next {
                let (reply, answered) = oneshot::channel();
                mailbox.send(mail(from, reply), true).await;
                let (listed, rest) = answered.await.unwrap_or_default();
                all.extend(listed);
                next = rest;
            }
        }
        all
    }

    /// Joins what the workers reply.
    pub async fn ask_all<T>(&self, mail: impl Fn(oneshot::Sender<Vec<T>>) -> Mail) -> Vec<T> {
        let mut all = Vec::new();
        for mailbox in &*self.0 {
            let (reply, answered) = oneshot::channel();
            mailbox.send(mail(reply), true).await;
            // A worker that has drained has no streams.
            all.extend(answered.await.unwrap_or_default());
        }
        all
    }
}
