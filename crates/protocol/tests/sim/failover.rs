//! The failover rules, one at a time. `fleet` runs them all together.

use std::time::Duration;

use serval_backoff::Backoff;
use serval_protocol::{
    failover::{ConnectionLoss, Failover, ServerFreshness},
    limits::{STABLE_AFTER, STALE_AFTER},
    message::ClientHello,
    websocket::Transport::{Raw, WebSocket},
};

use crate::rig::{Rig, agent};

const SECOND: Duration = Duration::from_secs(1);
/// The random number that gives the longest pause.
const LONGEST: u32 = u32::MAX;

/// An agent's rules and store, and one gateway whose clock they share.
struct Host {
    failover: Failover,
    rig: Rig,
    gateway: Rig,
    client: usize,
}

impl Host {
    fn new(hello: ClientHello) -> Self {
        let mut gateway = Rig::holding(&[("a", "1")]);
        gateway.contact = Some(gateway.now.instant);
        let failover = Failover::new(hello, Backoff::new(SECOND, 8 * SECOND), gateway.now.instant);
        Self { failover, rig: Rig::new(1 << 20), gateway, client: 0 }
    }

    fn connect(&mut self) {
        let now = self.gateway.now.instant;
        self.client =
            self.gateway.join(self.failover.opening(&self.rig.publisher, now).hello(WebSocket, now), WebSocket);
        self.failover.connected(&mut self.rig.publisher);
        self.pass(Duration::ZERO);
    }

    fn pass(&mut self, time: Duration) {
        self.gateway.now += time;
        self.rig.now = self.gateway.now;
        self.gateway.feed(self.client, &mut self.rig);
        self.failover.received(&self.gateway.clients[self.client].session, self.gateway.now.instant);
    }

    fn lose(&mut self, loss: ConnectionLoss) -> Duration {
        self.failover.lost(loss, &mut self.rig.publisher, self.gateway.now.instant, LONGEST)
    }

    fn needs_search(&self) -> bool {
        let session = &self.gateway.clients[self.client].session;
        self.failover.needs_search(session, &self.rig.publisher, self.gateway.now.instant)
    }
}

#[test]
fn a_pause_is_from_a_quarter_to_all_of_the_step_and_never_shorter_than_asked() {
    let pause = |asked, random| Backoff::new(4 * SECOND, 8 * SECOND).pause_by(asked, random).as_secs();
    assert_eq!([pause(None, 0), pause(None, LONGEST)], [1, 4]);
    assert_eq!([pause(Some(20 * SECOND), 0), pause(Some(20 * SECOND), LONGEST)], [20, 30]);
    assert_eq!(pause(Some(SECOND), LONGEST), 4);
}

#[test]
fn pauses_grow_until_a_connection_lasts_or_is_moved_in_sync() {
    let mut host = Host::new(agent());
    let losses = [
        ConnectionLoss::Failed,
        ConnectionLoss::Moved,
        ConnectionLoss::Failed,
        ConnectionLoss::Failed,
        ConnectionLoss::RetryAfter(20 * SECOND),
    ];
    assert_eq!(losses.map(|loss| host.lose(loss).as_secs()), [1, 2, 4, 8, 30]);

    for (lasts, loss, pause) in [
        (STABLE_AFTER - SECOND, ConnectionLoss::Failed, 8),
        (STABLE_AFTER, ConnectionLoss::Failed, 1),
        (Duration::ZERO, ConnectionLoss::Failed, 2),
        (Duration::ZERO, ConnectionLoss::Moved, 1),
    ] {
        host.connect();
        host.pass(lasts);
        assert_eq!(host.lose(loss), pause * SECOND, "{loss:?} after {lasts:?}");
    }
}

#[test]
fn a_hello_has_a_growing_id_and_offers_what_is_held_only_to_a_gateway() {
    for (first_id, later_id) in [(0, 0), (100, 130)] {
        let mut host = Host::new(ClientHello { connection_id: first_id, ..agent() });
        host.connect();
        host.pass(3 * SECOND);
        let now = host.gateway.now.instant;
        let opening = host.failover.opening(&host.rig.publisher, now);
        let hello = opening.hello(WebSocket, now + 2 * SECOND);
        assert_eq!((hello.connection_id, hello.held.unwrap().age), (later_id, 5 * SECOND));
        assert_eq!(opening.hello(Raw, now).held, None);
    }
}

#[test]
fn a_search_runs_while_the_replica_is_stale_and_the_store_stands_still() {
    let mut host = Host::new(agent());
    host.connect();
    host.pass(STALE_AFTER - SECOND);
    assert!(!host.needs_search());
    host.pass(2 * SECOND);
    assert!(host.needs_search());

    host.gateway.upstream(&[("a", "2")]);
    host.pass(Duration::ZERO);
    host.pass(STABLE_AFTER - SECOND);
    assert!(!host.needs_search());
    host.pass(SECOND);
    assert!(host.needs_search());

    host.gateway.contact = Some(host.gateway.now.instant);
    host.pass(10 * SECOND);
    assert!(!host.needs_search());
}

#[test]
fn a_search_judges_a_replica_by_its_hello_and_takes_no_content() {
    let mut host = Host::new(agent());
    (0..3).for_each(|_| _ = host.lose(ConnectionLoss::Failed));
    for (age, verdict) in [(STALE_AFTER - SECOND, ServerFreshness::Fresh), (2 * SECOND, ServerFreshness::Stale)] {
        let gateway = &mut host.gateway;
        gateway.now += age;
        let now = gateway.now.instant;
        let mut search = host.failover.search(&host.rig.publisher, now);
        assert_eq!(search.pause(None, LONGEST), SECOND, "a search has a backoff of its own");

        let client = gateway.join(search.opening().hello(WebSocket, now), WebSocket);
        assert_eq!(search.judge(&gateway.clients[client].session, now), None);
        gateway.pump_into(client, 1 << 16, &mut search);
        assert_eq!(search.judge(&gateway.clients[client].session, now), Some(verdict));
        assert!(!gateway.settle_hub(), "the gateway was asked for content");
    }
}
