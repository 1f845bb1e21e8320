//! A relay and its clients in memory, on a moved clock.

use std::{
    cell::RefCell,
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant, SystemTime},
};

use serval_protocol::{
    Entry, Now, Rejection,
    client::{ClientError, ClientSession, MaskSource, Sink},
    feed::{
        CatchupAnswer, CatchupJob, CatchupPlan, CatchupRequest, CatchupStart, Catchups, FeedEvent, Log, Publisher,
        Reception,
        scoped::{ScopeQuery, ScopeView},
    },
    freshness::Resync,
    message::{ClientHello, SyncStatus, SyncerType, Update, UpdateType},
    server::{CloseReason, Notice, ServerSession, Source, Timers, Transmitted},
    websocket::Transport,
};
use serval_report::{HostReply, HostReport};

use crate::scoping::Scoping;

pub type Content = BTreeMap<String, String>;

pub fn content(pairs: &[(&str, &str)]) -> Content {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

/// `SEED=n` is one seed. `SEEDS=n` is `n` of them, from `FIRST_SEED` or zero.
pub fn seeds(default: u64) -> std::ops::Range<u64> {
    let variable = |name| std::env::var(name).ok().map(|number| number.parse::<u64>().unwrap());
    let first = variable("FIRST_SEED").unwrap_or(0);
    variable("SEED").map_or(first..first + variable("SEEDS").unwrap_or(default), |seed| seed..seed + 1)
}

/// The hello of a stock Felix 3.32.
pub fn felix() -> ClientHello {
    ClientHello {
        stages_resyncs: false,
        connection_id: 7 << 32 | 1,
        ..ClientHello::relay("host", "test", SyncerType::Felix)
    }
}

pub fn old_felix() -> ClientHello {
    ClientHello { supports_modern_policy_keys: false, ..felix() }
}

pub fn agent() -> ClientHello {
    ClientHello::agent("host", "test", SyncerType::Felix)
}

#[derive(Debug, Clone, PartialEq)]
pub enum Seen {
    Update(UpdateType, String),
    InSync,
}

/// Applies updates as Felix does, and fails on one whose type does not fit what it holds.
#[derive(Default)]
pub struct Model {
    pub content: Content,
    pub seen: Vec<Seen>,
    /// Messages with updates.
    pub messages: usize,
    /// What it held when it was told InSync.
    pub at_in_sync: Option<Content>,
    /// Looks at the content after each update that follows InSync.
    pub invariant: Option<fn(&Content)>,
    /// A redial holds keys from before, which this model does not know.
    redial: bool,
}

impl Sink for Model {
    fn updates(&mut self, updates: &[Update<'_>]) -> Result<(), Rejection> {
        self.messages += 1;
        for update in updates {
            let [key, value] = [update.key, update.value].map(|bytes| String::from_utf8(bytes.to_vec()).unwrap());
            let due = match (self.content.remove(&key).is_some(), value.is_empty()) {
                (false, false) if self.redial && value == "false" => UpdateType::Updated,
                (false, false) => UpdateType::New,
                (true, false) => UpdateType::Updated,
                (true, true) => UpdateType::Deleted,
                (false, true) => panic!("{key} is deleted, but was never sent"),
            };
            assert_eq!(update.kind, due, "{key}");
            self.content.extend((!value.is_empty()).then(|| (key.clone(), value)));
            self.seen.push(Seen::Update(update.kind, key));
            if let (Some(invariant), Some(_)) = (&self.invariant, &self.at_in_sync) {
                invariant(&self.content);
            }
        }
        Ok(())
    }

    fn status(&mut self, status: SyncStatus) -> Result<(), Rejection> {
        assert_eq!((status, self.at_in_sync.replace(self.content.clone())), (SyncStatus::InSync, None));
        self.seen.push(Seen::InSync);
        Ok(())
    }
}

pub struct Client {
    pub server: ServerSession,
    pub session: ClientSession,
    pub model: Model,
    /// On the way to the client. The server sends only while it is empty.
    pub down: Vec<u8>,
    pub up: Vec<u8>,
    pub closed: Option<CloseReason>,
    pub error: Option<ClientError>,
    pub stalled: bool,
    /// Both ways.
    pub bytes: usize,
    hostname: String,
}

enum Mail {
    Event(FeedEvent),
    Answer(usize, CatchupAnswer),
}

pub struct Rig {
    pub now: Now,
    pub publisher: Publisher,
    /// The last in-sync contact with the upstream.
    pub contact: Option<Instant>,
    pub is_relay: bool,
    /// Its process is stopped until then.
    pub paused_until: Option<Instant>,
    pub timers: Timers,
    pub sketches_compared: usize,
    pub clients: Vec<Client>,
    pub snapshots_built: usize,
    pub backlogs_built: usize,
    /// What agents have said of their hosts, in order.
    pub reports: RefCell<Vec<HostReport>>,
    pub replies: RefCell<Vec<(u64, HostReply)>>,
    /// How many of the upstream's views could have gone back in time.
    pub views_refused: u64,
    /// The last view that was taken from the upstream.
    pub resync: Option<Resync>,
    /// `None` unless each client gets only its scope.
    pub scoping: Option<Scoping>,
    catchups: Catchups<usize>,
    jobs: VecDeque<CatchupJob>,
    requests: RefCell<VecDeque<(CatchupRequest, usize)>>,
    mail: VecDeque<Mail>,
    log: Log,
}

struct View<'a> {
    client: usize,
    log: &'a Log,
    requests: &'a RefCell<VecDeque<(CatchupRequest, usize)>>,
    reports: &'a RefCell<Vec<HostReport>>,
    replies: &'a RefCell<Vec<(u64, HostReply)>>,
    contact: Option<Instant>,
    is_relay: bool,
    hostname: &'a str,
    scoping: Option<&'a Scoping>,
}

impl Source for View<'_> {
    fn log(&self, _: SyncerType) -> &Log {
        self.log
    }

    fn request(&self, _: SyncerType, want: CatchupRequest) {
        let mut requests = self.requests.borrow_mut();
        assert!(requests.iter().all(|(_, client)| *client != self.client), "two requests are open");
        requests.push_back((want, self.client));
    }

    fn is_relay(&self) -> bool {
        self.is_relay
    }

    fn contact(&self, _: SyncerType) -> Option<Instant> {
        self.contact
    }

    fn scope(&self) -> Option<ScopeView<'_>> {
        self.scoping.map(|scoping| scoping.log.scope(self.client))
    }

    fn request_scope(&self, ask: ScopeQuery) {
        self.scoping.unwrap().ask(self.client, self.hostname, ask);
    }

    fn notice(&self, notice: Notice<'_>) {
        match notice {
            Notice::Report(report) => self.reports.borrow_mut().push(HostReport::clone(report)),
            Notice::Reply(number, reply) => self.replies.borrow_mut().push((number, reply.clone())),
            _ => {}
        }
    }
}

impl Rig {
    pub fn new(log_ceiling: usize) -> Self {
        Self {
            now: Now { instant: Instant::now(), wall: SystemTime::now() },
            publisher: Publisher::default(),
            contact: None,
            is_relay: true,
            paused_until: None,
            timers: Timers::default(),
            sketches_compared: 0,
            clients: Vec::new(),
            snapshots_built: 0,
            backlogs_built: 0,
            reports: RefCell::default(),
            replies: RefCell::default(),
            views_refused: 0,
            resync: None,
            scoping: None,
            catchups: Catchups::new(Default::default()),
            jobs: VecDeque::new(),
            requests: RefCell::default(),
            mail: VecDeque::new(),
            log: Log::with_ceiling(log_ceiling),
        }
    }

    pub fn is_paused(&self) -> bool {
        Some(self.now.instant) < self.paused_until
    }

    pub fn holding(pairs: &[(&str, &str)]) -> Self {
        let mut rig = Self::new(1 << 20);
        rig.resync(&content(pairs));
        rig.settle();
        rig
    }

    /// Updates from the upstream, with a type that is wrong on purpose.
    pub fn upstream(&mut self, pairs: &[(&str, &str)]) {
        let updates = pairs.iter().map(|(key, value)| Update {
            key: key.as_bytes(),
            value: value.as_bytes(),
            kind: UpdateType::Updated,
            ..Update::default()
        });
        self.publisher.apply(&updates.collect::<Vec<_>>()).unwrap();
        self.flush();
    }

    /// One read from the upstream.
    pub fn read<T>(&mut self, read: impl FnOnce(&mut Reception<'_>) -> T) -> T {
        let mut reception = Reception::new(&mut self.publisher, self.now);
        let output = read(&mut reception);
        self.views_refused += u64::from(reception.received.is_behind);
        self.resync = reception.received.resync.or(self.resync);
        output
    }

    pub fn flush(&mut self) {
        let Some(mut event) = self.publisher.flush(self.now.instant) else { return };
        if let Some((scoping, changes)) = self.scoping.as_mut().zip(event.take_changes()) {
            scoping.apply(changes);
        }
        self.mail.push_back(Mail::Event(event));
    }

    /// Starts from the copy that an earlier process left. Returns whether the copy was taken.
    pub fn restore(&mut self, copy: Vec<Entry>, changed: Instant) -> bool {
        self.publisher.restore(copy, changed).map(|event| self.mail.push_back(Mail::Event(event))).is_some()
    }

    /// The store, as a later process would find it.
    pub fn copy(&self) -> Vec<Entry> {
        self.publisher.store().into_iter().flat_map(|store| store.entries().cloned()).collect()
    }

    /// A whole new upstream connection.
    pub fn resync(&mut self, content: &Content) {
        self.publisher.begin_resync();
        content.iter().for_each(|(key, value)| self.upstream(&[(key, value)]));
        self.publisher.complete_resync(self.now).unwrap();
        self.flush();
    }

    pub fn join(&mut self, hello: ClientHello, transport: Transport) -> usize {
        let model = Model { redial: hello.is_redial(), ..Model::default() };
        let mask = (transport == Transport::WebSocket).then_some(rand::random as MaskSource);
        let hostname = hello.hostname.clone();
        let mut session = ClientSession::new(hello, mask, self.now);
        let server = ServerSession::new(self.clients.len() as u64, transport, self.timers, self.now);
        let up = session.take_output();
        self.clients.push(Client {
            server,
            session,
            model,
            down: vec![],
            up,
            closed: None,
            error: None,
            stalled: false,
            bytes: 0,
            hostname,
        });
        self.clients.len() - 1
    }

    pub fn answer_request(&mut self) -> bool {
        let Some((want, client)) = self.requests.get_mut().pop_front() else { return false };
        self.sketches_compared += usize::from(matches!(want.from, CatchupStart::Sketch(_)));
        match self.catchups.request(self.publisher.publication(), want, client, self.now.instant) {
            CatchupPlan::Answer(client, answer) => self.mail.push_back(Mail::Answer(client, answer)),
            CatchupPlan::Build(job) => self.jobs.push_back(job),
            CatchupPlan::Wait => {}
        }
        true
    }

    pub fn run_job(&mut self) -> bool {
        let Some((want, delivery)) = self.jobs.pop_front().map(CatchupJob::run) else { return false };
        *(if want.from == CatchupStart::Nothing { &mut self.snapshots_built } else { &mut self.backlogs_built }) += 1;
        let waiting = self.catchups.built(want, &delivery, self.now.instant);
        self.mail
            .extend(waiting.into_iter().map(|client| Mail::Answer(client, CatchupAnswer::Ready(delivery.clone()))));
        true
    }

    pub fn read_mail(&mut self) -> bool {
        match self.mail.pop_front() {
            Some(Mail::Event(event)) => self.log.apply(event),
            Some(Mail::Answer(client, answer)) => self.clients[client].server.answer(answer),
            None => return false,
        }
        true
    }

    /// Moves up to `size` bytes each way for one client. Returns whether any moved.
    pub fn pump(&mut self, index: usize, size: usize) -> bool {
        let mut model = std::mem::take(&mut self.clients[index].model);
        let moved = self.pump_into(index, size, &mut model);
        self.clients[index].model = model;
        moved
    }

    pub fn pump_into(&mut self, index: usize, size: usize, sink: &mut impl Sink) -> bool {
        let client = &mut self.clients[index];
        let view = View {
            client: index,
            log: &self.log,
            requests: &self.requests,
            reports: &self.reports,
            replies: &self.replies,
            contact: self.contact,
            is_relay: self.is_relay,
            hostname: &client.hostname,
            scoping: self.scoping.as_ref(),
        };
        client.up.extend(client.session.take_output());
        let mut up: Vec<u8> = client.up.drain(..size.min(client.up.len())).collect();
        if client.closed.is_none() {
            client.server.receive(&mut up, self.now, &view);
            if client.server.deadline() <= self.now.instant {
                client.server.tick(self.now);
            }
            if !client.down.is_empty() {
                client.closed = client.server.closed().cloned();
            } else if let Transmitted::Closed(close) = client.server.transmit(&view, self.now, &mut client.down, size) {
                client.closed = Some(close);
            }
        }
        if client.stalled || client.error.is_some() {
            return !up.is_empty();
        }
        let mut down: Vec<u8> = client.down.drain(..size.min(client.down.len())).collect();
        client.error = client.session.receive(&mut down, self.now, sink).err();
        client.bytes += up.len() + down.len();
        client.up.extend(client.session.take_output());
        !up.is_empty() || !down.is_empty()
    }

    /// Runs one client until nothing moves, with the store of `host` in the place of its model.
    pub fn feed(&mut self, client: usize, host: &mut Rig) {
        while host.read(|sink| self.pump_into(client, 1 << 16, sink)) | self.settle_hub() {
            host.flush();
        }
    }

    pub fn settle_hub(&mut self) -> bool {
        let scoped = self.scoping.as_mut().is_some_and(|scoping| scoping.step(&mut self.clients, self.now.instant));
        let steps = std::iter::from_fn(|| (self.answer_request() | self.run_job() | self.read_mail()).then_some(()));
        steps.count() > 0 || scoped
    }

    /// Runs everything until nothing moves, with the clock standing still.
    pub fn settle(&mut self) {
        loop {
            let moved = (0..self.clients.len()).filter(|&client| self.pump(client, 1 << 16)).count();
            if !self.settle_hub() && moved == 0 {
                return;
            }
        }
    }

    pub fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            self.settle();
        }
    }
}
