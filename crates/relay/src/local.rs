//! Serves a few clients from hubs in the same process, each on a task of its own.

use std::{
    cell::Cell,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use parking_lot::{Mutex, MutexGuard};
use serval_net::Stream;
use serval_protocol::{
    feed::{CatchupAnswer, CatchupRequest, FeedCeilings, FeedEvent, Log, Publisher},
    message::SyncerType,
    server::{CloseReason, Notice, ServerSession, Source, Timers, Transmitted},
    websocket::Transport,
};
use serval_report::{HostQuestion, HostReply};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::{mpsc, oneshot, watch},
    time::sleep_until,
};

use crate::{Audience, FelixGate, Hub, HubEvent, HubHandle, now};

const WRITE_SIZE: usize = 64 * 1024;
const READ_SIZE: usize = 4096;

/// What the caller can have done to one client.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClientCommand {
    Ping,
    /// See [`ServerSession::restart_client`].
    Restart,
}

type Logs = [Log; SyncerType::ALL.len()];
type OnReport = dyn Fn(SyncerType, HubEvent<'_>) + Send + Sync;

struct SharedLogs {
    logs: Mutex<Logs>,
    changed: watch::Sender<()>,
    on_report: Box<OnReport>,
}

/// One hub's end of a [`LocalServer`].
pub struct LocalAudience {
    syncer: SyncerType,
    shared: Arc<SharedLogs>,
}

impl Audience for LocalAudience {
    type Ticket = oneshot::Sender<CatchupAnswer>;

    async fn publish(&mut self, event: FeedEvent) {
        self.shared.logs.lock()[self.syncer as usize].apply(event);
        self.shared.changed.send_replace(());
    }

    async fn answer(&mut self, ticket: Self::Ticket, answer: CatchupAnswer) {
        // The client may have left.
        let _ = ticket.send(answer);
    }

    fn report(&mut self, report: HubEvent<'_>) {
        (self.shared.on_report)(self.syncer, report);
    }

    async fn reclaim(&mut self) {
        self.shared.changed.send_replace(());
    }
}

pub struct LocalServer {
    shared: Arc<SharedLogs>,
    hubs: Vec<HubHandle<oneshot::Sender<CatchupAnswer>>>,
    /// The name of the host that the stores are for. `None` where the content comes from here, as in a stand-in for Typha.
    host: Option<Box<str>>,
    gate: watch::Receiver<FelixGate>,
    /// What a Felix reads while the gate does not admit it.
    empty: Log,
    /// The numbers of the latest question for Felix, and of the latest that a Felix has read.
    asked: watch::Sender<u64>,
    read: watch::Sender<u64>,
}

impl LocalServer {
    /// Returns a hub for each syncer type, in the order of [`SyncerType::ALL`], for the caller to run.
    pub fn new(
        mut publisher: impl FnMut(SyncerType) -> Publisher,
        log_ceiling: usize,
        on_report: impl Fn(SyncerType, HubEvent<'_>) + Send + Sync + 'static,
    ) -> (Self, Vec<Hub<LocalAudience>>) {
        let logs = Mutex::new(SyncerType::ALL.map(|_| Log::with_ceiling(log_ceiling)));
        let shared = Arc::new(SharedLogs { logs, changed: watch::Sender::new(()), on_report: Box::new(on_report) });
        let ceilings = FeedCeilings { log: log_ceiling, ..FeedCeilings::default() };
        let hub = |syncer| Hub::new(publisher(syncer), LocalAudience { syncer, shared: shared.clone() }, ceilings);
        let (running, hubs) = SyncerType::ALL.into_iter().map(hub).unzip();
        let local = Self {
            shared,
            hubs,
            host: None,
            gate: watch::channel(FelixGate::Open).1,
            empty: Log::default(),
            asked: watch::Sender::new(0),
            read: watch::Sender::new(0),
        };
        (local, running)
    }

    /// For an agent, whose hubs follow a gateway.
    pub fn for_host(self, host: &str, gate: watch::Receiver<FelixGate>) -> Self {
        Self { host: Some(host.into()), gate, ..self }
    }

    /// Returns a number that [`Self::read_by_felix`] reaches once a Felix has read all that has been published.
    pub fn ask_felix(&self) -> u64 {
        self.asked.send_modify(|asked| *asked += 1);
        *self.asked.borrow()
    }

    pub fn read_by_felix(&self) -> watch::Receiver<u64> {
        self.read.subscribe()
    }

    pub fn hub(&self, syncer: SyncerType) -> &HubHandle<oneshot::Sender<CatchupAnswer>> {
        &self.hubs[syncer as usize]
    }

    /// Speaks Typha's protocol on `stream` until the session ends, and carries out `orders` meanwhile.
    pub async fn serve(
        &self,
        stream: impl Stream,
        id: u64,
        on_notice: impl Fn(Notice<'_>),
        mut orders: mpsc::Receiver<ClientCommand>,
    ) -> io::Result<CloseReason> {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut gate = self.gate.clone();
        let timers = Timers { stale_hold: gate.borrow_and_update().stale_hold(), ..Timers::default() };
        let mut session = ServerSession::new(id, Transport::Raw, timers, now());
        let mut restart_due = false;
        let has_hosts_name = AtomicBool::new(true);
        let on_notice = |notice: Notice<'_>| {
            if let Notice::Hello(hello) = notice {
                has_hosts_name.store(self.host.as_deref().is_none_or(|host| host == hello.hostname), Relaxed);
            }
            on_notice(notice);
        };
        let view = || {
            let logs = self.shared.logs.lock();
            let is_scope = logs[SyncerType::Felix as usize].is_of_scope();
            let is_admitted = self.gate.borrow().admits(has_hosts_name.load(Relaxed), is_scope);
            LocalSource { local: self, logs, is_admitted, on_notice: &on_notice, answer: Cell::new(None) }
        };
        let mut changed = self.shared.changed.subscribe();
        let mut asked = self.asked.subscribe();
        let (mut input, mut output, mut written) = (vec![0; READ_SIZE], Vec::new(), 0);
        let (mut answer, mut flushed) = (None, true);
        loop {
            session.release_abandoned();
            if written == output.len() {
                (output, written) = (Vec::new(), 0);
                restart_due = restart_due && !session.restart_client(now());
                if let (number @ 1.., Some(SyncerType::Felix)) = (*asked.borrow_and_update(), session.syncer()) {
                    session.ask(number, HostQuestion::InForce);
                }
                let view = view();
                let _: Transmitted = session.transmit(&view, now(), &mut output, WRITE_SIZE);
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
                    Ok(count @ 1..) => _ = session.receive(&mut input[..count], now(), &view()),
                    Err(error) if !is_hang_up(&error) => return Err(error),
                    _ => session.close(CloseReason::ByClient),
                },
                Some(received) = async { Some(answer.as_mut()?.await) } => {
                    answer = None;
                    session.answer(received.unwrap_or(CatchupAnswer::Busy));
                }
                Some(order) = orders.recv() => match order {
                    ClientCommand::Ping => session.ping(),
                    ClientCommand::Restart => restart_due = true,
                },
                _ = changed.changed() => {}
                Ok(()) = asked.changed() => {}
                Ok(()) = gate.changed() => {}
                () = sleep_until(session.deadline().into()) => session.tick(now()),
            }
        }
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset)
}

struct LocalSource<'a, F> {
    local: &'a LocalServer,
    logs: MutexGuard<'a, Logs>,
    on_notice: &'a F,
    answer: Cell<Option<oneshot::Receiver<CatchupAnswer>>>,
    is_admitted: bool,
}

impl<F: Fn(Notice<'_>)> Source for LocalSource<'_, F> {
    fn log(&self, syncer: SyncerType) -> &Log {
        if self.is_admitted || syncer != SyncerType::Felix { &self.logs[syncer as usize] } else { &self.local.empty }
    }

    fn request(&self, syncer: SyncerType, want: CatchupRequest) {
        let (ticket, answer) = oneshot::channel();
        self.local.hubs[syncer as usize].request(want, ticket);
        self.answer.set(Some(answer));
    }

    fn is_relay(&self) -> bool {
        self.local.host.is_some()
    }

    fn contact(&self, syncer: SyncerType) -> Option<Instant> {
        self.local.hubs[syncer as usize].contact()
    }

    fn notice(&self, notice: Notice<'_>) {
        match notice {
            Notice::Hello(hello) => self.local.hub(hello.syncer).open(),
            Notice::Reply(number, HostReply::InForce) => self.local.read.send_modify(|read| *read = number.max(*read)),
            _ => {}
        }
        (self.on_notice)(notice);
    }
}
