//! A gateway or an agent that does in memory what its `Failover` says, as `serval_relay::follow` does on sockets.

use std::time::{Duration, Instant};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serval_backoff::Backoff;
use serval_protocol::{
    Now,
    client::{ClientSession, Sink},
    failover::{ConnectionLoss, Failover, PreparedHello, ServerFreshness, UpstreamSearch},
    feed::Publisher,
    message::{ClientHello, SyncStatus, SyncerType},
    server::CloseReason,
    websocket::Transport,
};

use crate::rig::{Rig, agent};

pub struct Relay {
    pub rig: Rig,
    pub link: Option<Link>,
    /// Its way to the upstream is a black hole until then.
    pub cut_until: Instant,
    pub stale_replicas_left: usize,
    transport: Transport,
    failover: Failover,
    dial_at: Instant,
    searching: Option<Searching>,
    rng: StdRng,
}

struct Searching {
    search: UpstreamSearch,
    dial_at: Instant,
    link: Option<Link>,
}

pub struct Link {
    server: usize,
    client: usize,
    pub stalled_until: Instant,
    is_cut: bool,
    was_paused: bool,
}

impl Link {
    /// The load balancer picks any server.
    fn open(servers: &mut [&mut Rig], opening: &PreparedHello, transport: Transport, rng: &mut StdRng) -> Self {
        let server = rng.random_range(0..servers.len());
        let now = servers[server].now.instant;
        let client = servers[server].join(opening.hello(transport, now), transport);
        Self { server, client, stalled_until: now, is_cut: false, was_paused: false }
    }

    pub fn is_following(&self, server: &Rig) -> bool {
        let client = &server.clients[self.client];
        let is_in_sync = client.session.status() == SyncStatus::InSync && client.closed.is_none();
        is_in_sync && !self.is_cut && self.stalled_until <= server.now.instant
    }

    fn session<'s>(&self, servers: &'s [&mut Rig]) -> &'s ClientSession {
        &servers[self.server].clients[self.client].session
    }

    /// One read. Returns whether any bytes moved.
    fn pump(&mut self, servers: &mut [&mut Rig], size: usize, cut_until: Instant, sink: &mut impl Sink) -> bool {
        let server = &mut servers[self.server];
        let now = server.now.instant;
        if server.is_paused() {
            return false;
        }
        self.is_cut |= now < cut_until;
        server.clients[self.client].stalled = self.is_cut || now < self.stalled_until;
        let moved = server.pump_into(self.client, size, sink);
        // Guarantees 4 and 5: nothing that befalls another client or the upstream closes a connection.
        let closed = &server.clients[self.client].closed;
        let may_be_late = self.is_cut || self.was_paused || server.paused_until.is_some();
        assert!(may_be_late || matches!(closed, None | Some(CloseReason::FormatChanged)), "{closed:?}");
        moved
    }

    fn loss(&self, servers: &[&mut Rig]) -> Option<ConnectionLoss> {
        let server = &servers[self.server];
        let client = &server.clients[self.client];
        let (deadline, late) = client.session.deadline();
        client.error.as_ref().or((deadline <= server.now.instant).then_some(&late)).map(ConnectionLoss::from)
    }

    fn close(self, servers: &mut [&mut Rig]) {
        servers[self.server].clients[self.client].closed.get_or_insert(CloseReason::ByClient);
    }
}

impl Relay {
    pub fn gateway(now: Now, seed: u64) -> Self {
        let backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(3));
        Self::new(ClientHello::relay("", "", SyncerType::Felix), Transport::Raw, backoff, now, seed)
    }

    pub fn agent(now: Now, seed: u64) -> Self {
        Self::agent_of(&agent().hostname, now, seed)
    }

    pub fn agent_of(host: &str, now: Now, seed: u64) -> Self {
        let backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
        let hello = ClientHello { hostname: host.into(), ..agent() };
        let mut relay = Self::new(hello, Transport::WebSocket, backoff, now, seed);
        relay.rig.publisher = Publisher::default().for_host(host);
        relay
    }

    fn new(hello: ClientHello, transport: Transport, backoff: Backoff, now: Now, seed: u64) -> Self {
        let mut rig = Rig::new(4000);
        rig.now = now;
        Self {
            rig,
            link: None,
            cut_until: now.instant,
            stale_replicas_left: 0,
            transport,
            failover: Failover::new(hello, backoff, now.instant),
            dial_at: now.instant,
            searching: None,
            rng: StdRng::seed_from_u64(seed),
        }
    }

    /// Makes the connections whose pauses are over.
    pub fn dial(&mut self, servers: &mut [&mut Rig]) {
        let now = self.rig.now.instant;
        if self.rig.is_paused() {
            return;
        }
        if self.link.is_none() && self.dial_at <= now {
            let opening = self.failover.opening(&self.rig.publisher, now);
            self.link = Some(Link::open(servers, &opening, self.transport, &mut self.rng));
            self.failover.connected(&mut self.rig.publisher);
        }
        if let Some(Searching { search, dial_at, link: link @ None }) = &mut self.searching
            && *dial_at <= now
        {
            *link = Some(Link::open(servers, search.opening(), self.transport, &mut self.rng));
        }
    }

    /// One read on each connection. Returns whether any bytes moved.
    pub fn pump(&mut self, servers: &mut [&mut Rig], size: usize) -> bool {
        if self.rig.is_paused() {
            let searched = self.searching.iter_mut().flat_map(|searching| &mut searching.link);
            self.link.iter_mut().chain(searched).for_each(|link| link.was_paused = true);
            return false;
        }
        self.pump_upstream(servers, size) | self.pump_search(servers, size)
    }

    fn pump_upstream(&mut self, servers: &mut [&mut Rig], size: usize) -> bool {
        let Some(link) = &mut self.link else { return false };
        let now = self.rig.now.instant;
        let moved = self.rig.read(|sink| link.pump(servers, size, self.cut_until, sink));
        self.rig.flush();
        let session = link.session(servers);
        self.rig.contact = self.rig.contact.max(session.contact());
        self.failover.received(session, now);
        if let Some(loss) = link.loss(servers) {
            self.close_links(servers);
            self.lose(loss);
        } else if !self.failover.needs_search(session, &self.rig.publisher, now) {
            self.end_search(servers);
        } else if self.searching.is_none() {
            let mut search = self.failover.search(&self.rig.publisher, now);
            let dial_at = now + search.pause(None, self.rng.random());
            self.searching = Some(Searching { search, dial_at, link: None });
        }
        moved
    }

    fn pump_search(&mut self, servers: &mut [&mut Rig], size: usize) -> bool {
        let Some(searching) = &mut self.searching else { return false };
        let Some(mut link) = searching.link.take() else { return false };
        let now = self.rig.now.instant;
        let moved = link.pump(servers, size, self.cut_until, &mut searching.search);
        match (link.loss(servers), searching.search.judge(link.session(servers), now)) {
            (None, None) => searching.link = Some(link),
            (None, Some(ServerFreshness::Fresh)) => {
                let search = self.searching.take().unwrap().search;
                self.close_links(servers);
                self.link = Some(link);
                self.failover.connected(&mut self.rig.publisher);
                self.stale_replicas_left += 1;
                if self.rig.read(|sink| search.hand_over(sink)).is_err() {
                    self.close_links(servers);
                    self.lose(ConnectionLoss::OlderView);
                }
                self.rig.flush();
            }
            _ => {
                link.close(servers);
                searching.dial_at = now + searching.search.pause(None, self.rng.random());
            }
        }
        moved
    }

    /// Which of the servers it follows.
    pub fn server(&self) -> Option<usize> {
        self.link.as_ref().map(|link| link.server)
    }

    pub fn hang_up(&mut self, servers: &mut [&mut Rig]) {
        if self.link.is_some() {
            self.close_links(servers);
            self.lose(ConnectionLoss::Failed);
        }
    }

    /// The process of `server` has ended, and its connections with it.
    pub fn server_ended(&mut self, server: usize, loss: ConnectionLoss) {
        if let Some(searching) = &mut self.searching {
            searching.link.take_if(|link| link.server == server);
        }
        if self.link.take_if(|link| link.server == server).is_some() {
            self.searching = None;
            self.lose(loss);
        }
    }

    fn lose(&mut self, loss: ConnectionLoss) {
        let now = self.rig.now.instant;
        self.dial_at = now + self.failover.lost(loss, &mut self.rig.publisher, now, self.rng.random());
    }

    fn close_links(&mut self, servers: &mut [&mut Rig]) {
        self.end_search(servers);
        if let Some(link) = self.link.take() {
            link.close(servers);
        }
    }

    fn end_search(&mut self, servers: &mut [&mut Rig]) {
        if let Some(link) = self.searching.take().and_then(|searching| searching.link) {
            link.close(servers);
        }
    }
}
