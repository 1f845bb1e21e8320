//! Resuming by content, and Guarantee 7.

use std::time::Duration;

use serval_protocol::{
    Entry, Rejection, WireError,
    client::ClientError,
    content::{ContentSummary, SYMBOL_BYTES},
    feed::Publisher,
    limits::{FIRST_SKETCH_SYMBOLS, STALE_AFTER},
    message::{ClientHello, Message, Update},
    server::CloseReason,
    websocket::Transport::{Raw, WebSocket},
};

use crate::rig::{Content, Rig, agent, content, felix};

const SECOND: Duration = Duration::from_secs(1);

/// 2,000 keys that compress about five times, of which the first `changed` are gone, new or different.
pub fn cluster(changed: usize) -> Content {
    let value = |n: usize| {
        (0..5).map(|part| format!("{:016x}{:80}", (n * 5 + part + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15), "")).collect()
    };
    let pair = |n: usize| match (n < changed, n % 4) {
        (true, 0) => None,
        (true, 1) => Some((format!("/new/{n}"), value(n))),
        (true, _) => Some((format!("/key/{n}"), value(n + 5000))),
        _ => Some((format!("/key/{n}"), value(n))),
    };
    (0..2000).filter_map(pair).collect()
}

pub fn holding(content: &Content) -> Rig {
    let mut rig = Rig::new(1 << 20);
    rig.resync(content);
    rig.contact = Some(rig.now.instant);
    rig.settle();
    rig
}

pub fn stored(publisher: &Publisher) -> Content {
    let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
    publisher.store().unwrap().entries().map(|entry| (text(entry.key()), text(entry.value()))).collect()
}

/// Connects `host` to `gateway`, and returns its number there.
pub fn connect(gateway: &mut Rig, host: &mut Rig) -> usize {
    host.publisher.begin_resync();
    let client = gateway.join(ClientHello { held: host.publisher.held(host.now.instant), ..agent() }, WebSocket);
    gateway.feed(client, host);
    client
}

#[test]
fn a_resume_costs_in_proportion_to_the_change_and_never_much_more_than_a_snapshot() {
    for (changed, share_of_snapshot) in [(0, 0.0), (2, 0.02), (20, 0.08), (200, 1.1), (2000, 1.1)] {
        let (mut gateway, mut host, mut empty) = (holding(&cluster(changed)), holding(&cluster(0)), Rig::new(1));
        let resume = connect(&mut gateway, &mut host);
        assert_eq!(
            (stored(&host.publisher) == cluster(changed), gateway.snapshots_built),
            (true, usize::from(changed > 20))
        );
        assert_eq!(host.publisher.digest(), gateway.publisher.digest());
        let snapshot = connect(&mut gateway, &mut empty);
        let [resume, snapshot] = [resume, snapshot].map(|client| gateway.clients[client].bytes as f64);
        assert!(resume <= 2000.0 + share_of_snapshot * snapshot, "{changed} keys: {resume} of {snapshot} bytes");
    }
}

#[test]
fn the_digest_and_the_sketch_are_those_of_the_tunnels_protocol() {
    let entry = |key: &'static str, value: &'static str| {
        Entry::new(&Update { key: key.as_bytes(), value: value.as_bytes(), ..Update::default() })
    };
    let summary: ContentSummary = [entry("a", "1"), entry("bc", "23")].iter().collect();
    let sketch: String = summary.sketch(3).iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(
        (&*format!("{:?}", summary.digest()), &*sketch),
        (
            "c16a1cbe28081ffbc36ad6a89f3e6bbf661bd05a69677c03ed1c41730ba822c6",
            "c13f90fb4042be1d46d42ff79fdc276425ba75e4cbd3d736c13f90fb4042be1d46d42ff7"
        )
    );
    assert_ne!(summary.digest(), [entry("a", "1"), entry("b", "c23")].iter().collect::<ContentSummary>().digest());
}

#[test]
fn a_difference_that_does_not_lead_to_the_digest_is_dropped_and_a_snapshot_follows() {
    let (mut gateway, mut host) = (holding(&cluster(2)), holding(&cluster(0)));
    // It claims the gateway's own digest, as it would after a collision.
    host.publisher.begin_resync();
    let lying = gateway.join(ClientHello { held: gateway.publisher.held(gateway.now.instant), ..agent() }, WebSocket);
    gateway.feed(lying, &mut host);
    assert_eq!(gateway.clients[lying].error, Some(ClientError::Rejected(Rejection::Mismatch)));
    assert!(stored(&host.publisher) == cluster(0));

    // Not from a stale replica, though.
    let mut stale = holding(&cluster(20));
    stale.now += 2 * STALE_AFTER;
    connect(&mut stale, &mut host);
    assert!(stored(&host.publisher) == cluster(0));

    connect(&mut gateway, &mut host);
    assert_eq!((stored(&host.publisher) == cluster(2), gateway.snapshots_built), (true, 1));
    assert!(host.publisher.held(host.now.instant).unwrap().digest.is_some());
}

#[test]
fn a_sketch_that_is_unasked_cut_short_or_forged_closes_its_sender_alone() {
    let (mut gateway, host) = (holding(&cluster(2)), holding(&cluster(0)));
    let bystander = gateway.join(felix(), Raw);
    // The gateway's own sketch, with one id that is in its first symbol and in none of the others.
    let stranger: ContentSummary =
        [Entry::new(&Update { key: b"x", value: b"y", ..Update::default() })].iter().collect();
    let mut forged = gateway.publisher.summary().unwrap().sketch(FIRST_SKETCH_SYMBOLS);
    forged.iter_mut().zip(stranger.sketch(1)).for_each(|(byte, other)| *byte ^= other);

    let held = host.publisher.held(host.now.instant);
    for (held, sketch) in [(None, &forged[..]), (held, &forged[SYMBOL_BYTES..]), (held, &forged[1..]), (held, &forged)]
    {
        let client = gateway.join(ClientHello { held, compression: vec![], ..agent() }, Raw);
        gateway.clients[client].stalled = true;
        gateway.settle();
        Message::Sketch(sketch).encode(&mut gateway.clients[client].up);
        gateway.clients[client].down.clear();
        gateway.settle();
        assert!(
            matches!(gateway.clients[client].closed, Some(CloseReason::Wire(WireError::Resume(_)))),
            "{}",
            sketch.len()
        );
    }
    assert_eq!(
        (gateway.clients[bystander].model.content == cluster(2), &gateway.clients[bystander].closed),
        (true, &None)
    );
}

#[test]
fn a_replica_gives_no_difference_until_it_has_heard_from_typha_since_the_hosts_last_change() {
    // The host changed after the replica's last contact; or long before it, but the replica is stale.
    for (host_age, replica_age) in [(1, 2), (500, 31)] {
        let (mut gateway, mut host) = (holding(&content(&[("a", "old")])), holding(&content(&[("a", "new")])));
        host.now += SECOND * host_age;
        gateway.contact = Some(gateway.now.instant);
        gateway.now += SECOND * replica_age;
        let client = connect(&mut gateway, &mut host);
        for _ in 0..40 {
            gateway.now += SECOND;
            gateway.feed(client, &mut host);
        }
        let session = &gateway.clients[client].session;
        assert!(session.server_is_stale(gateway.now.instant) && session.contact().is_none());
        assert_eq!(stored(&host.publisher), content(&[("a", "new")]));

        gateway.resync(&content(&[("a", "newer")]));
        gateway.now += SECOND;
        gateway.contact = Some(gateway.now.instant);
        gateway.settle_hub();
        gateway.feed(client, &mut host);
        assert_eq!(stored(&host.publisher), content(&[("a", "newer")]));
    }
}

#[test]
fn a_ping_that_overtakes_a_backlog_does_not_make_the_host_look_fresh() {
    let mut gateway = holding(&content(&[]));
    gateway.contact = Some(gateway.now.instant);
    let (client, changed) = (gateway.join(ClientHello { compression: vec![], ..agent() }, Raw), gateway.now.instant);
    gateway.settle();
    (0..100).for_each(|n| gateway.upstream(&[("a", &format!("{n:1000}"))]));
    gateway.settle_hub();
    for _ in 0..40 {
        gateway.now += SECOND;
        gateway.contact = Some(gateway.now.instant);
        gateway.pump(client, 1000);
    }
    assert!(gateway.clients[client].session.contact().unwrap() < changed + 2 * SECOND);
    gateway.pass(11);
    assert!(gateway.clients[client].session.server_is_fresh(gateway.now.instant));
}

#[test]
fn nor_does_one_that_overtakes_a_merged_backlog() {
    let mut gateway = Rig::new(1);
    gateway.resync(&content(&[]));
    let (client, changed) = (gateway.join(ClientHello { compression: vec![], ..agent() }, Raw), gateway.now.instant);
    gateway.contact = Some(changed);
    gateway.settle();
    gateway.now += 40 * SECOND;
    (0..20).for_each(|n| gateway.upstream(&[(&n.to_string(), &"v".repeat(50_000))]));
    for _ in 0..15 {
        gateway.settle_hub();
        gateway.contact = Some(gateway.now.instant);
        gateway.pump(client, 40_000);
        assert!(gateway.clients[client].session.contact().unwrap() <= changed + SECOND);
        gateway.now += SECOND;
    }
    assert_eq!(gateway.backlogs_built, 1);
}

#[test]
fn a_client_that_pongs_but_never_sends_its_sketch_is_closed() {
    let (mut gateway, host) = (holding(&cluster(2)), holding(&cluster(0)));
    let client = gateway.join(ClientHello { held: host.publisher.held(host.now.instant), ..agent() }, Raw);
    gateway.clients[client].stalled = true;
    for _ in 0..51 {
        gateway.settle();
        Message::Pong { ping: Default::default(), pong: Default::default() }.encode(&mut gateway.clients[client].up);
        gateway.clients[client].down.clear();
        gateway.pass(1);
    }
    assert_eq!(gateway.clients[client].closed, Some(CloseReason::NoPong));
}

#[test]
fn a_new_felix_waits_for_in_sync_while_the_view_is_stale_but_not_for_ever() {
    let mut rig = holding(&content(&[("a", "1")]));
    (rig.timers.stale_hold, rig.contact) = (60 * SECOND, Some(rig.now.instant));
    rig.now += STALE_AFTER + SECOND;
    let (first, redial) = (rig.join(felix(), Raw), rig.join(ClientHello { connection_id: 2, ..felix() }, Raw));
    rig.settle();
    rig.pass(50);
    let second = rig.join(felix(), Raw);
    let in_sync = |rig: &Rig| [first, redial, second].map(|client| rig.clients[client].model.at_in_sync.is_some());
    rig.pass(9);
    assert_eq!(in_sync(&rig), [false, true, false]);
    rig.pass(2);
    assert_eq!(in_sync(&rig), [true, true, false]);

    rig.resync(&content(&[("a", "2")]));
    rig.settle_hub();
    rig.contact = Some(rig.now.instant);
    rig.pass(1);
    assert_eq!(rig.clients[second].model.at_in_sync, Some(content(&[("a", "2")])));
}
