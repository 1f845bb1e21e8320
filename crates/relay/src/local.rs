//! Serves a few clients from hubs in the same process, each on a task of its own.

use std::{
    cell::Cell,
    io,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use serval_protocol::{
    feed::{Answer, Ceilings, Event, Log, Publisher, Want},
    message::SyncerType,
    server::{Close, Flow, Notice, ServerSession, Source, Timers},
    websocket::Transport,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::{mpsc, oneshot, watch},
    time::sleep_until,
};

use crate::{Audience, Hub, HubHandle, Report, now};

use serval_net::Stream;

const WRITE_SIZE: usize = 64 * 1024;
const READ_SIZE: usize = 4096;
/// A Felix that starts while the store is stale waits this long for InSync, with its old rules in place.
const STALE_HOLD: Duration = Duration::from_secs(60);

/// How the store for Felix stands to the rules that the host has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Standing {
    /// It may be older. Clients get only pings.
    Withheld,
    /// Nothing is known of those rules. A new client waits a while for InSync if the store is stale. One that
    /// redials holds what another process gave it, and gets nothing until the store has matched Typha's since then.
    #[default]
    Unknown,
    /// It is at least as new, so a client gets it at once, even if it is stale.
    NotOlder,
}

/// What the caller can have done to one client.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    Ping,
    /// See [`ServerSession::restart_client`].
    Restart,
}

type Logs = [Log; SyncerType::ALL.len()];
type OnReport = dyn Fn(SyncerType, Report<'_>) + Send + Sync;

struct Shared {
    logs: Mutex<Logs>,
    changed: watch::Sender<()>,
    on_report: Box<OnReport>,
}

impl Shared {
    fn logs(&self) -> MutexGuard<'_, Logs> {
        self.logs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One hub's end of a [`Local`].
pub struct LocalAudience {
    syncer: SyncerType,
    shared: Arc<Shared>,
}

impl Audience for LocalAudience {
    type Ticket = oneshot::Sender<Answer>;

    async fn publish(&mut self, event: Event) {
        self.shared.logs()[self.syncer as usize].apply(event);
        self.shared.changed.send_replace(());
    }

    async fn answer(&mut self, ticket: Self::Ticket, answer: Answer) {
        // The client may have left.
        let _ = ticket.send(answer);
    }

    fn report(&mut self, report: Report<'_>) {
        (self.shared.on_report)(self.syncer, report);
    }

    async fn reclaim(&mut self) {
        self.shared.changed.send_replace(());
    }
}

pub struct Local {
    shared: Arc<Shared>,
    hubs: Vec<HubHandle<oneshot::Sender<Answer>>>,
    standing: watch::Receiver<Standing>,
    /// What clients read in place of a log that is withheld.
    empty: Log,
    started: Instant,
    /// The name of the host that the stores are for.
    host: Option<Box<str>>,
}

impl Local {
    /// Returns a hub for each syncer type, in the order of [`SyncerType::ALL`], for the caller to run.
    pub fn new(
        mut publisher: impl FnMut(SyncerType) -> Publisher,
        log_ceiling: usize,
        on_report: impl Fn(SyncerType, Report<'_>) + Send + Sync + 'static,
    ) -> (Self, Vec<Hub<LocalAudience>>) {
        let logs = Mutex::new(SyncerType::ALL.map(|_| Log::with_ceiling(log_ceiling)));
        let shared = Arc::new(Shared { logs, changed: watch::Sender::new(()), on_report: Box::new(on_report) });
        let mut ceilings = Ceilings::default();
        ceilings.log = log_ceiling;
        let hub = |syncer| {
            let (hub, handle) = Hub::new(publisher(syncer), LocalAudience { syncer, shared: shared.clone() });
            (hub.with_ceilings(ceilings), handle)
        };
        let (running, hubs) = SyncerType::ALL.into_iter().map(hub).unzip();
        (
            Self {
                shared,
                hubs,
                standing: watch::channel(Standing::Unknown).1,
                empty: Log::default(),
                started: Instant::now(),
                host: None,
            },
            running,
        )
    }

    /// Serves Felix as `standing` allows. It must not return to [`Standing::Withheld`] once it has left that.
    pub fn with_standing(self, standing: watch::Receiver<Standing>) -> Self {
        Self { standing, ..self }
    }

    /// A Felix with another name gets nothing of this host's scope. It would miss its endpoints there, and open them.
    pub fn for_host(self, host: &str) -> Self {
        Self { host: Some(host.into()), ..self }
    }

    pub fn hub(&self, syncer: SyncerType) -> &HubHandle<oneshot::Sender<Answer>> {
        &self.hubs[syncer as usize]
    }

    /// Opens a syncer's upstream before any client asks for it.
    pub fn open(&self, syncer: SyncerType) {
        self.hubs[syncer as usize].open();
    }

    /// Speaks Typha's protocol on `stream` until the session ends.
    pub async fn serve(&self, stream: impl Stream, id: u64, on_notice: impl Fn(Notice<'_>)) -> io::Result<Close> {
        self.serve_with_orders(stream, id, on_notice, mpsc::channel(1).1).await
    }

    /// As [`Self::serve`], and carries out `orders` meanwhile.
    pub async fn serve_with_orders(
        &self,
        stream: impl Stream,
        id: u64,
        on_notice: impl Fn(Notice<'_>),
        mut orders: mpsc::Receiver<Order>,
    ) -> io::Result<Close> {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut standing = self.standing.clone();
        let stale_hold = if *standing.borrow_and_update() == Standing::Unknown { STALE_HOLD } else { Duration::ZERO };
        let mut session = ServerSession::new(id, Transport::Raw, Timers { stale_hold, ..Timers::default() }, now());
        let mut restart_due = false;
        let has_redialled = AtomicBool::new(false);
        let has_other_name = AtomicBool::new(false);
        let on_notice = |notice: Notice<'_>| {
            if let Notice::Hello(hello) = notice {
                has_redialled.store(hello.is_redial() && !hello.stages_resyncs, Relaxed);
                has_other_name.store(self.host.as_deref().is_some_and(|host| host != hello.hostname), Relaxed);
            }
            on_notice(notice);
        };
        let mut changed = self.shared.changed.subscribe();
        let mut probes = self.hub(SyncerType::Felix).probes();
        let (mut input, mut output, mut written) = (vec![0; READ_SIZE], Vec::new(), 0);
        let (mut answer, mut flushed) = (None, true);
        loop {
            session.release_abandoned();
            if written == output.len() {
                (output, written) = (Vec::new(), 0);
                restart_due = restart_due && !session.restart_client(now());
                if let (number @ 1.., Some(SyncerType::Felix)) = (*probes.borrow_and_update(), session.syncer()) {
                    session.probe(number);
                }
                let mut view = self.view(&on_notice);
                view.is_held_back = has_redialled.load(Relaxed) && self.may_be_older()
                    || has_other_name.load(Relaxed) && view.logs[SyncerType::Felix as usize].is_of_scope();
                let _: Flow = session.transmit(&view, now(), &mut output, WRITE_SIZE);
                answer = view.answer.take().or(answer);
            }
            if let Some(reason) = session.closed() {
                return Ok(reason.clone());
            }
            let write = async {
                match &output[written..] {
                    [] => writer.flush().await.map(|()| None),
                    unwritten => writer.write(unwritten).await.map(Some),
                }
            };
            tokio::select! {
                count = write, if written < output.len() || !flushed => match count? {
                    Some(0) => return Err(io::ErrorKind::WriteZero.into()),
                    Some(count) => (written, flushed) = (written + count, false),
                    None => flushed = true,
                },
                count = reader.read(&mut input) => match count {
                    Ok(count @ 1..) => _ = session.receive(&mut input[..count], now(), &self.view(&on_notice)),
                    Err(error) if !is_hang_up(&error) => return Err(error),
                    _ => session.close(Close::ByClient),
                },
                Some(received) = async { Some(answer.as_mut()?.await) } => {
                    answer = None;
                    session.answer(received.unwrap_or(Answer::Busy));
                }
                Some(order) = orders.recv() => match order {
                    Order::Ping => session.ping(),
                    Order::Restart => restart_due = true,
                },
                _ = changed.changed() => {}
                Ok(()) = probes.changed() => {}
                Ok(()) = standing.changed() => {}
                () = sleep_until(session.deadline().into()) => session.tick(now()),
            }
        }
    }

    /// Whether the store for Felix may be older than what an earlier process served, which left no note of that.
    fn may_be_older(&self) -> bool {
        let hub = self.hub(SyncerType::Felix);
        *self.standing.borrow() == Standing::Unknown && hub.follows() && hub.contact() < Some(self.started)
    }

    fn view<'a, F>(&'a self, on_notice: &'a F) -> View<'a, F> {
        View { local: self, logs: self.shared.logs(), on_notice, answer: Cell::new(None), is_held_back: false }
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset)
}

struct View<'a, F> {
    local: &'a Local,
    logs: MutexGuard<'a, Logs>,
    on_notice: &'a F,
    answer: Cell<Option<oneshot::Receiver<Answer>>>,
    is_held_back: bool,
}

impl<F: Fn(Notice<'_>)> Source for View<'_, F> {
    fn log(&self, syncer: SyncerType) -> &Log {
        let is_withheld = self.is_held_back || *self.local.standing.borrow() == Standing::Withheld;
        if is_withheld && syncer == SyncerType::Felix { &self.local.empty } else { &self.logs[syncer as usize] }
    }

    fn request(&self, syncer: SyncerType, want: Want) {
        let (ticket, answer) = oneshot::channel();
        self.local.hubs[syncer as usize].request(want, ticket);
        self.answer.set(Some(answer));
    }

    fn is_relay(&self) -> bool {
        self.local.hubs.iter().any(HubHandle::follows)
    }

    fn contact(&self, syncer: SyncerType) -> Option<Instant> {
        self.local.hubs[syncer as usize].contact()
    }

    fn notice(&self, notice: Notice<'_>) {
        if let Notice::Hello(hello) = notice {
            self.local.open(hello.syncer);
            self.local.hubs[hello.syncer as usize].set_felix_version(&hello.version);
        }
        if let Notice::Passed(probes) = notice {
            self.local.hub(SyncerType::Felix).note_passed(probes);
        }
        (self.on_notice)(notice);
    }
}
