//! An agent that starts from the copy of the store that an earlier process left.

use std::time::Duration;

use serval_calico::KeyFormat;
use serval_protocol::{
    feed::Publisher,
    limits::STALE_AFTER,
    websocket::Transport::{Raw, WebSocket},
};

use crate::{
    resume::{cluster, connect, holding, stored},
    rig::{Content, Rig, Seen, agent, content, felix},
};

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(86_400);

/// A new process whose copy last changed `age` ago.
fn restored(content: &Content, age: Duration) -> Rig {
    let mut host = Rig::new(1 << 20);
    let changed = host.now.instant;
    host.now += age;
    assert!(host.restore(holding(content).copy(), changed));
    host.settle();
    host
}

#[test]
fn a_copy_is_served_in_sync_and_never_passes_for_fresh() {
    let pairs = content(&[("a", "1"), ("b", "2")]);
    let mut host = restored(&pairs, DAY);
    let (felix, relay) = (host.join(felix(), Raw), host.join(agent(), WebSocket));
    host.settle();
    assert_eq!(host.clients[felix].model.at_in_sync, Some(pairs.clone()));
    assert_eq!(host.publisher.digest(), holding(&pairs).publisher.digest());
    assert_eq!(host.publisher.held(host.now.instant).unwrap().age, DAY);

    let session = &host.clients[relay].session;
    assert!(!session.server_is_fresh(host.now.instant) && session.contact().is_none());
    host.pass(STALE_AFTER.as_secs() + 1);
    assert!(host.clients[relay].session.server_is_stale(host.now.instant));
}

#[test]
fn the_stale_hold_covers_a_copy_until_there_is_contact() {
    for (contact_after, in_sync_after) in [(Some(5), 6), (None, 60)] {
        let mut host = restored(&content(&[("a", "1")]), DAY);
        host.timers.stale_hold = 60 * SECOND;
        let client = host.join(felix(), Raw);
        host.settle();
        for second in 0..in_sync_after {
            assert_eq!(host.clients[client].model.at_in_sync, None, "after {second} s");
            if Some(second) == contact_after {
                host.contact = Some(host.now.instant);
            }
            host.pass(1);
        }
        assert!(host.clients[client].model.at_in_sync.is_some());
    }
}

#[test]
fn a_copy_resumes_by_difference_and_felix_gets_only_that() {
    for (changed, updates) in [(0, 0), (4, 5)] {
        let mut host = restored(&cluster(0), DAY);
        let felix = host.join(felix(), Raw);
        host.settle();
        let mut gateway = holding(&cluster(changed));
        connect(&mut gateway, &mut host);
        host.settle();
        let model = &host.clients[felix].model;
        assert_eq!((model.content == cluster(changed), gateway.snapshots_built), (true, 0));
        assert_eq!(model.seen.iter().rev().position(|seen| *seen == Seen::InSync), Some(updates));
    }
}

#[test]
fn a_replica_that_is_staler_than_the_copy_is_not_followed() {
    // The replica has not heard from Typha since the copy changed; or it has, but that is long ago too.
    for (copy_age, replica_age) in [(5 * SECOND, 10 * SECOND), (DAY, 2 * STALE_AFTER)] {
        let mut host = restored(&content(&[("a", "new")]), copy_age);
        let mut gateway = holding(&content(&[("a", "old")]));
        gateway.now += replica_age;
        let client = connect(&mut gateway, &mut host);
        assert_eq!(stored(&host.publisher), content(&[("a", "new")]));
        assert!(!gateway.clients[client].server.is_in_sync());

        connect(&mut holding(&content(&[("a", "newer")])), &mut host);
        assert_eq!(stored(&host.publisher), content(&[("a", "newer")]));
    }
}

#[test]
fn a_copy_never_replaces_a_store() {
    let mut host = holding(&content(&[("a", "new")]));
    assert!(!host.restore(holding(&content(&[("a", "old"), ("b", "old")])).copy(), host.now.instant));
    assert_eq!(stored(&host.publisher), content(&[("a", "new")]));
}

#[test]
fn a_copy_in_another_key_format_than_felix_was_last_served_is_not_taken() {
    let copy = holding(&content(&[("/calico/v1/policy/tier/default/policy/p", "1")])).copy();
    for (served, is_taken) in [(None, true), (Some(KeyFormat::Legacy), true), (Some(KeyFormat::Modern), false)] {
        let mut host = Rig::new(1 << 20);
        host.publisher = Publisher::new(served);
        assert_eq!(host.restore(copy.clone(), host.now.instant), is_taken, "{served:?}");
        assert_eq!(host.publisher.store().is_some(), is_taken);
        assert_eq!(host.publisher.last_format(), served.or(Some(KeyFormat::Legacy)));
    }
}
