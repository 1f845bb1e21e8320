//! Guarantees 1 to 5, and the timers.

use std::time::Duration;

use serval_protocol::{
    client::ClientError,
    limits::{MAX_MERGED_BYTES, MAX_SNAPSHOTS, MAX_TOMBSTONE_BYTES, SERVER_SILENCE},
    message::{
        ClientHello, Update,
        UpdateType::{Deleted, New, Updated},
        string_revision,
    },
    server::CloseReason,
    websocket::Transport::{Raw, WebSocket},
};

use crate::rig::{Rig, Seen, content, felix};

fn seen(updates: &[(serval_protocol::message::UpdateType, &str)]) -> Vec<Seen> {
    updates.iter().map(|(kind, key)| Seen::Update(*kind, key.to_string())).collect()
}

/// A client that is in sync, with a clean record.
fn settled(rig: &mut Rig) -> usize {
    let client = rig.join(felix(), WebSocket);
    rig.settle();
    assert_eq!(rig.clients[client].model.seen.drain(..).next_back(), Some(Seen::InSync));
    client
}

#[test]
fn content_is_key_and_value_alone() {
    let mut rig = Rig::holding(&[("a", "1"), ("invalid", "")]);
    let client = settled(&mut rig);
    let revision = string_revision("9");
    let same = Update { key: b"a", value: b"1", revision: &revision, ttl_nanos: 5, ..Update::default() };
    rig.publisher.apply(&[same]).unwrap();
    rig.upstream(&[("never-there", ""), ("b", "2"), ("b", "3"), ("a", "")]);
    rig.settle();
    assert_eq!(rig.clients[client].model.seen, seen(&[(New, "b"), (Updated, "b"), (Deleted, "a")]));
    assert_eq!(rig.clients[client].model.content, content(&[("b", "3")]));
}

#[test]
fn until_there_is_a_store_a_client_gets_a_hello_and_pings_and_nothing_else() {
    let mut rig = Rig::new(1 << 20);
    rig.publisher.begin_resync();
    rig.upstream(&[("a", "1")]);
    rig.join(felix(), Raw);
    rig.settle();
    assert!(rig.clients[0].session.server_hello().is_some());
    for _ in 0..200 {
        rig.pass(1);
        assert!(rig.clients[0].session.deadline().0 >= rig.now.instant + SERVER_SILENCE - Duration::from_secs(11));
    }
    assert_eq!((&rig.clients[0].model.seen, &rig.clients[0].closed), (&vec![], &None));

    rig.publisher.complete_resync(rig.now).unwrap();
    rig.flush();
    rig.settle();
    assert_eq!(rig.clients[0].model.at_in_sync, Some(content(&[("a", "1")])));
}

#[test]
fn in_sync_follows_the_log_behind_an_old_snapshot() {
    let mut rig = Rig::holding(&[("a", "1")]);
    settled(&mut rig);
    rig.upstream(&[("a", "2"), ("b", "1")]);
    let late = rig.join(felix(), Raw);
    rig.settle();
    assert_eq!(rig.snapshots_built, 1);
    assert_eq!(rig.clients[late].model.at_in_sync, Some(content(&[("a", "2"), ("b", "1")])));
}

#[test]
fn a_resync_arrives_whole_as_a_difference_in_a_safe_order() {
    let (host, old_host) = ("/calico/v1/host/h/endpoint/a", "/calico/v1/host/h/endpoint/b");
    let (policy, old_policy) = ("/calico/v1/policy/X/n/new", "/calico/v1/policy/X/n/old");
    let mut rig = Rig::holding(&[(host, "1"), (old_host, "1"), (old_policy, "1"), ("/a", "1"), ("same", "1")]);
    let client = settled(&mut rig);

    // This one is cut short, and must leave no trace.
    rig.publisher.begin_resync();
    rig.upstream(&[("stray", "1")]);
    rig.pass(120);
    assert_eq!((&rig.clients[client].model.seen, &rig.clients[client].closed), (&vec![], &None));

    rig.resync(&content(&[(host, "2"), (policy, "1"), ("same", "1"), ("z", "1")]));
    rig.settle();
    let upserts = [(New, "z"), (New, policy), (Updated, host)];
    let deletions = [(Deleted, old_host), (Deleted, old_policy), (Deleted, "/a")];
    assert_eq!(rig.clients[client].model.seen, seen(&[upserts, deletions].concat()));
}

#[test]
fn a_client_that_falls_off_the_log_gets_its_backlog_merged_by_key() {
    let (mut rig, host) = (Rig::new(1), "/calico/v1/host/h/endpoint/a");
    rig.resync(&content(&[(host, "0"), ("back", "0"), ("gone", "0")]));
    let client = settled(&mut rig);
    for round in 1..100 {
        let value = round.to_string();
        rig.upstream(&[(host, &value), ("fleeting", "1"), ("back", "")]);
        rig.upstream(&[("fleeting", ""), ("back", &value), ("gone", ""), ("new", &value)]);
    }
    rig.settle_hub();
    rig.settle();
    let expected = [(Updated, "back"), (New, "new"), (Updated, host), (Deleted, "gone")];
    assert_eq!(rig.clients[client].model.seen, seen(&expected));
}

#[test]
fn a_client_whose_deletions_are_forgotten_is_closed_and_never_misled() {
    let mut rig = Rig::new(1);
    rig.resync(&content(&[("a", "1")]));
    let client = settled(&mut rig);
    rig.upstream(&[("a", "")]);
    let huge_key = "k".repeat(MAX_TOMBSTONE_BYTES / 4);
    (0..5).for_each(|_| ["1", ""].into_iter().for_each(|value| rig.upstream(&[(&huge_key, value)])));
    rig.settle_hub();
    rig.settle();
    assert_eq!(rig.clients[client].closed, Some(CloseReason::TooFarBehind));
}

#[test]
fn joiners_share_a_bounded_number_of_snapshots_under_churn() {
    let noise: String = (0..20_000).map(|_| format!("{:08x}", rand::random::<u32>())).collect();
    let mut rig = Rig::holding(&[("big", &noise)]);
    for round in 0..10 {
        rig.upstream(&[("round", &round.to_string())]);
        rig.now += Duration::from_secs(3);
        for _ in 0..5 {
            // Each reads a little and then holds on to its snapshot.
            let client = rig.join(felix(), Raw);
            (0..5).for_each(|_| _ = (rig.pump(client, 1000), rig.settle_hub()));
        }
    }
    assert_eq!(rig.snapshots_built, MAX_SNAPSHOTS);
    rig.settle();
    assert!(rig.clients.iter().all(|client| client.model.content["round"] == "9"));
}

#[test]
fn a_dead_client_is_noticed_within_a_minute_and_costs_the_others_nothing() {
    let mut rig = Rig::holding(&[("a", "0")]);
    let (dead, alive) = (settled(&mut rig), settled(&mut rig));
    rig.clients[dead].stalled = true;
    for second in 1..60 {
        rig.upstream(&[("a", &second.to_string())]);
        rig.pass(1);
        assert_eq!(rig.clients[alive].model.content["a"], second.to_string());
    }
    assert_eq!([&rig.clients[dead].closed, &rig.clients[alive].closed], [&Some(CloseReason::NoPong), &None]);
    let (deadline, error) = rig.clients[dead].session.deadline();
    assert!(deadline < rig.now.instant && error == ClientError::Silent);
}

#[test]
fn a_slow_reader_that_never_pongs_lives_until_it_has_its_snapshot() {
    let noise: String = (0..20_000).map(|_| format!("{:08x}", rand::random::<u32>())).collect();
    let mut rig = Rig::holding(&[("big", &noise)]);
    let client = rig.join(ClientHello { compression: vec![], ..felix() }, WebSocket);
    let started = rig.now.instant;
    while rig.clients[client].model.at_in_sync.is_none() {
        rig.pump(client, 1000);
        rig.settle_hub();
        rig.clients[client].up.clear();
        rig.now += Duration::from_secs(1);
        assert_eq!(rig.clients[client].closed, None);
    }
    assert!(rig.now.instant - started > Duration::from_secs(120));
}

#[test]
fn nothing_follows_a_decoder_restart_until_it_is_acknowledged() {
    let mut rig = Rig::holding(&[("a", "1")]);
    let client = rig.join(felix(), Raw);
    rig.pump(client, 1 << 16);
    assert!(!std::mem::take(&mut rig.clients[client].up).is_empty(), "the ACK");
    rig.clients[client].stalled = true;
    rig.pass(49);
    assert_eq!((&rig.clients[client].down, &rig.clients[client].closed), (&vec![], &None));
    rig.pass(1);
    assert_eq!(rig.clients[client].closed, Some(CloseReason::NoAck));
}

#[test]
fn a_silent_client_is_closed_after_ten_seconds() {
    let mut rig = Rig::holding(&[]);
    let client = rig.join(felix(), WebSocket);
    rig.clients[client].up.clear();
    rig.pass(9);
    assert_eq!(rig.clients[client].closed, None);
    rig.pass(1);
    assert_eq!(rig.clients[client].error, Some(ClientError::Closed(CloseReason::NoHello.to_string())));
}

#[test]
fn a_client_gives_up_on_a_server_that_pings_but_never_syncs() {
    let mut rig = Rig::new(1);
    rig.join(felix(), Raw);
    assert_eq!(rig.clients[0].session.deadline().1, ClientError::NoHello);
    rig.pass(300);
    assert_eq!(rig.clients[0].session.deadline(), (rig.now.instant, ClientError::NeverInSync));
}

/// Joins without compression, and stops in the middle of whatever it is sent first.
fn pin_snapshot(rig: &mut Rig) -> usize {
    let client = rig.join(ClientHello { compression: vec![], ..felix() }, Raw);
    (0..8).for_each(|_| _ = (rig.pump(client, 1000), rig.settle_hub()));
    rig.clients[client].stalled = true;
    client
}

#[test]
fn slow_readers_of_old_snapshots_cannot_keep_a_joiner_out() {
    let mut rig = Rig::holding(&[("a", &"v".repeat(100_000)), ("b", &"v".repeat(100_000))]);
    for round in 0..MAX_SNAPSHOTS {
        pin_snapshot(&mut rig);
        rig.upstream(&[("round", &round.to_string())]);
        rig.now += Duration::from_secs(3);
    }
    let long_key = |number: usize| format!("{number:60000}");
    for number in 0..MAX_TOMBSTONE_BYTES / 60_000 + 2 {
        ["1", ""].iter().for_each(|value| rig.upstream(&[(&long_key(number), value)]));
    }
    rig.settle_hub();
    let joiner = rig.join(ClientHello { compression: vec![], ..felix() }, Raw);
    rig.settle();
    assert_eq!((rig.clients[joiner].model.at_in_sync.is_some(), &rig.clients[joiner].closed), (true, &None));
    assert_eq!(rig.snapshots_built, MAX_SNAPSHOTS + 1);
}

#[test]
fn slow_readers_of_backlogs_keep_a_laggard_waiting_for_a_minute_at_most() {
    let (mut rig, value) = (Rig::new(1), "v".repeat(MAX_MERGED_BYTES / 16));
    rig.timers.pong_timeout = Duration::from_secs(3600);
    rig.resync(&content(&[]));
    let slow = rig.join(ClientHello { compression: vec![], ..felix() }, Raw);
    rig.settle();
    (0..17).for_each(|key| rig.upstream(&[(&key.to_string(), &value)]));
    (0..4).for_each(|_| _ = (rig.settle_hub(), rig.pump(slow, 1000)));
    rig.clients[slow].stalled = true;

    (0..17).for_each(|key| rig.upstream(&[(&key.to_string(), "")]));
    rig.settle_hub();
    let laggard = settled(&mut rig);
    ["1", "2"].iter().for_each(|value| rig.upstream(&[("a", value)]));
    rig.settle_hub();
    rig.pass(55);
    assert_eq!(rig.clients[laggard].model.content, content(&[]));
    rig.pass(10);
    assert_eq!(rig.clients[laggard].model.content, content(&[("a", "2")]));
    rig.clients[slow].stalled = false;
    rig.settle();
    assert_eq!(rig.clients[slow].closed, Some(CloseReason::TooFarBehind));
}
