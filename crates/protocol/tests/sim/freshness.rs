//! The rules that order two views, one at a time. `chronology` runs them all together.

use std::time::Duration;

use serval_beacon::{BEACON_INTERVAL, Beacon};
use serval_protocol::{
    Rejection,
    freshness::{Evidence, ResyncGrounds},
    limits::{BEACON_OVERDUE, OLDER_VIEW_WAIT},
    websocket::Transport::WebSocket,
};

use crate::{
    datastore::{Datastore, clock},
    relay::Relay,
    resume::stored,
    rig::{Rig, agent},
};

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(86_400);
const ALLOW: &str = "/calico/v1/policy/GlobalNetworkPolicy//allow";
const DENY: &str = "/calico/v1/policy/GlobalNetworkPolicy//deny";
const POD: &str = "/calico/v1/host/node/workload/pod";

fn beacon(time: u64) -> Beacon {
    Beacon { time, since: 100 }
}

/// A relay that has followed these states on one connection.
fn following(first: &Datastore, later: &[&Datastore]) -> Rig {
    let mut rig = Rig::new(1 << 20);
    first.offer(&mut rig).unwrap();
    for state in later {
        state.send(&mut rig.publisher);
        rig.flush();
    }
    rig
}

#[track_caller]
fn taken(offered: &Datastore, rig: &mut Rig) -> ResyncGrounds {
    offered.offer(rig).unwrap();
    assert!(offered.is(&stored(&rig.publisher)));
    rig.resync.take().unwrap().grounds
}

#[track_caller]
fn refused_for_ever(offered: &Datastore, rig: &mut Rig) -> Rejection {
    let held = rig.publisher.digest();
    for _ in 0..10 {
        offered.offer(rig).unwrap_err();
        rig.now += DAY;
    }
    assert_eq!(rig.publisher.digest(), held);
    offered.offer(rig).unwrap_err()
}

#[track_caller]
fn waited_out(offered: &Datastore, rig: &mut Rig) {
    for _ in 0..OLDER_VIEW_WAIT.as_secs() {
        offered.offer(rig).unwrap_err();
        rig.now += SECOND;
    }
    assert_eq!(taken(offered, rig), ResyncGrounds::WaitedOut);
}

/// A policy is created, changed or deleted.
fn changes(before: &Datastore) -> [Datastore; 3] {
    [before.with(DENY, "1"), before.with(ALLOW, "2"), before.with(ALLOW, "")]
}

#[test]
fn without_a_beacon_an_older_view_is_taken_only_after_the_stated_wait() {
    let before = Datastore::ready().with(ALLOW, "1");
    for after in changes(&before) {
        assert_eq!(taken(&after.with(POD, "1").with(DENY, "3"), &mut following(&before, &[])), ResyncGrounds::NotOlder);
        let mut rig = following(&after, &[]);
        // A relay that never saw the deleted policy knows of it only through some later write.
        after.with(POD, "1").send(&mut rig.publisher);
        waited_out(&before, &mut rig);
        waited_out(&before, &mut following(&before, &[&after]));
    }
}

#[test]
fn with_a_beacon_an_older_view_is_never_taken() {
    let before = Datastore::ready().with(ALLOW, "1").dated(beacon(130));
    for after in changes(&before) {
        refused_for_ever(&before, &mut following(&before, &[&after]));
        let mut rig = following(&after.dated(beacon(160)), &[]);
        assert_eq!(refused_for_ever(&before, &mut rig), Rejection::EarlierBeacon(30));
    }
}

#[test]
fn a_later_beacon_does_not_excuse_a_watch_of_policies_that_is_stuck() {
    let before = Datastore::ready().with(ALLOW, "1").dated(beacon(130));
    let [created, changed, deleted] = changes(&before);
    let stuck = |time| before.with(POD, "1").with(POD, "2").dated(beacon(time));
    for after in [changed, deleted] {
        let rejection = refused_for_ever(&stuck(1000), &mut following(&before, &[&after]));
        assert_eq!(rejection, Rejection::Behind(ALLOW.to_owned()));
    }
    // This looks exactly like the deletion of the new policy, which has to be followed in the end.
    let mut rig = following(&before, &[&created]);
    assert_eq!(stuck(160).offer(&mut rig), Err(Rejection::MayBeBehind(DENY.to_owned())));
    assert_eq!(taken(&stuck(190), &mut rig), ResyncGrounds::NotOlder);
}

#[test]
fn a_value_that_was_changed_and_changed_back_is_not_changed_again() {
    let first = Datastore::ready().with(ALLOW, "1").dated(beacon(130));
    for between in [first.with(ALLOW, "2"), first.with(ALLOW, "")] {
        // The relay was away meanwhile, and so still has the first revision of that value.
        let mut rig = following(&first, &[]);
        taken(&between.with(ALLOW, "1"), &mut rig);
        refused_for_ever(&between, &mut rig);
    }
}

#[test]
fn an_upstream_with_equal_content_does_not_replay_what_was_undone() {
    let before = Datastore::ready().with(DENY, "1");
    let created = before.with(ALLOW, "1");
    let mut rig = following(&before, &[&created, &created.with(ALLOW, "")]);
    taken(&before, &mut rig);
    assert_eq!(created.try_send(&mut rig.publisher), Err(Rejection::MayBeBehind(ALLOW.to_owned())));

    // A Typha that started later has never seen that policy either, and what it writes next is new.
    taken(&before, &mut rig);
    let later = created.with(ALLOW, "").with(POD, "1");
    for state in [&later, &later.with(DENY, "")] {
        state.send(&mut rig.publisher);
        assert!(state.is(&stored(&rig.publisher)));
    }
}

#[test]
fn without_a_beacon_a_policy_that_was_written_again_is_not_deleted_again() {
    let first = Datastore::ready().with(DENY, "1").with(POD, "1");
    let mut rig = following(&first, &[]);
    taken(&first.with(DENY, "").with(DENY, "1"), &mut rig);
    waited_out(&first.with(DENY, ""), &mut rig);
}

#[test]
fn a_deleted_key_does_not_return_with_a_value_that_was_skipped() {
    for key in [ALLOW, POD] {
        let first = Datastore::ready().with(key, "1").with(DENY, "1").dated(beacon(130));
        let (skipped, deleted) = (first.with(key, "2"), first.with(key, "2").with(key, ""));
        let mut resynced = following(&first, &[]);
        taken(&deleted, &mut resynced);
        for mut rig in [following(&first, &[&deleted]), resynced] {
            assert_eq!(skipped.offer(&mut rig), Err(Rejection::MayBeBehind(key.to_owned())));
            // The next beacon shows that a key which is there has been created again.
            assert_eq!(taken(&deleted.with(key, "2").dated(beacon(160)), &mut rig), ResyncGrounds::NotOlder);
        }
    }
}

#[test]
fn an_upstream_that_missed_a_change_and_its_undoing_is_not_refused_for_ever() {
    for (key, between) in [(ALLOW, "2"), (ALLOW, ""), (POD, "2")] {
        let first = Datastore::ready().with(key, "1").dated(beacon(130));
        let mut rig = following(&first, &[&first.with(key, between)]);
        // It still has the first revision of that value.
        let mut missed = first.clone();
        missed.revision += 2;
        let missed = missed.with(if key == POD { "/service" } else { DENY }, "1");
        assert_eq!(missed.dated(beacon(160)).offer(&mut rig), Err(Rejection::MayBeBehind(key.to_owned())));
        assert_eq!(taken(&missed.dated(beacon(190)), &mut rig), ResyncGrounds::NotOlder);
    }
}

#[test]
fn a_pod_that_another_kind_overtook_delays_no_reconnect() {
    let before = Datastore::ready().dated(beacon(130));
    let mut skipped = before.clone();
    skipped.revision += 1;
    let mut rig = following(&before, &[&skipped.with("/service", "1")]);
    taken(&before.with(POD, "1").with("/service", "1").with("/service", "2"), &mut rig);
}

#[test]
fn a_restore_is_followed_even_if_its_beacons_came_first_through_a_typha_that_missed_the_rest() {
    let backup = Datastore::ready().with(ALLOW, "1").dated(beacon(130));
    let run = |time| Beacon { time, since: 200 };
    for lost in changes(&backup) {
        let mut rig = following(&backup, &[&lost, &lost.dated(run(210))]);
        let restored = backup.with(POD, "");
        restored.dated(run(210)).offer(&mut rig).unwrap_err();
        taken(&restored.dated(run(210)).dated(run(240)).dated(run(270)), &mut rig);
    }
}

#[test]
fn a_restore_is_followed_from_the_second_beacon_and_what_it_lost_never_returns() {
    let backup = Datastore::ready().with(ALLOW, "1").dated(beacon(130));
    let lost = (0..20).fold(backup.clone(), |state, number| state.with(ALLOW, &format!("lost {number}")));
    for bump in [0, 1000] {
        let mut rig = following(&lost, &[]);
        let mut restored = backup.clone();
        restored.revision += bump;
        let first = Beacon::first(Some(130), 150);
        let second = restored.dated(first).dated(first.next(10 * SECOND, 160));
        restored.offer(&mut rig).unwrap_err();
        restored.dated(first).offer(&mut rig).unwrap_err();
        assert_eq!(taken(&second, &mut rig), ResyncGrounds::Restored);
        assert_eq!(taken(&second.with(DENY, "1"), &mut rig), ResyncGrounds::NotOlder);
        refused_for_ever(&lost, &mut rig);
    }
}

#[test]
fn a_policy_that_a_restore_deleted_can_be_created_again_at_a_lower_revision() {
    let backup = Datastore::ready().dated(beacon(130));
    let lost = (0..20).fold(backup.clone(), |state, number| state.with(DENY, &number.to_string()));
    let restored = backup.dated(Beacon { time: 210, since: 200 });
    taken(&restored.with(DENY, "new"), &mut following(&lost, &[&restored]));
}

#[test]
fn a_beacon_never_falls_with_its_writers_clock_and_one_from_the_future_does_not_stand_for_ever() {
    let first = Beacon::first(Some(5000), 10);
    assert_eq!((first.time, first.next(BEACON_INTERVAL, 40).time), (5001, 5031));
    assert_eq!(Beacon::parse(&first.to_string()), Some(first));

    let now = clock(Rig::new(0).now);
    let ahead = Datastore::ready().dated(beacon(now + DAY.as_secs()));
    waited_out(&ahead.dated(beacon(now)), &mut following(&ahead, &[]));
}

#[test]
fn a_view_without_the_ready_key_is_never_taken_and_a_large_deletion_is_reported() {
    let full = (0..7).fold(Datastore::ready(), |state, number| state.with(&format!("/{number}"), "1"));
    let mut rig = following(&full, &[]);
    assert_eq!(refused_for_ever(&Datastore::default(), &mut rig), Rejection::NoReadyKey);
    for (deleted, is_large) in [(2, false), (3, true)] {
        let mut rig = following(&full, &[]);
        (0..deleted).fold(full.clone(), |state, number| state.with(&format!("/{number}"), "")).offer(&mut rig).unwrap();
        assert_eq!(rig.resync.take().unwrap().is_large_deletion(), is_large);
    }
}

#[test]
fn a_gateway_that_saw_a_deletion_spares_its_agents_the_wait() {
    let created = Datastore::ready().with(DENY, "1");
    let mut host = following(&created, &[]);
    let mut gateway = following(&created, &[&created.with(DENY, "")]);
    gateway.contact = Some(gateway.now.instant);
    let client = gateway.join(agent(), WebSocket);
    host.publisher.begin_resync();
    gateway.feed(client, &mut host);
    assert!(Datastore::ready().is(&stored(&host.publisher)));
}

#[test]
fn a_new_process_takes_nothing_older_than_its_predecessors_evidence() {
    let before = Datastore::ready().with(ALLOW, "1").dated(beacon(130));
    for after in changes(&before) {
        let old = following(&before, &[&after]).publisher;
        let successor = || {
            let mut rig = Rig::new(1 << 20);
            rig.publisher.succeed(old.undated_digest().unwrap(), Evidence::from_bytes(old.evidence().to_bytes()));
            rig
        };
        refused_for_ever(&before, &mut successor());
        taken(&after, &mut successor());
        taken(&after.with(DENY, "2").dated(beacon(160)), &mut successor());
    }
}

/// Runs a gateway for `time`. The beacon reaches only the Typhas that are `connected` to the API server.
fn run(gateway: &mut Relay, typhas: &mut [Rig], connected: &[usize], state: &mut Datastore, time: Duration) {
    for _ in 0..time.as_secs() {
        gateway.rig.now += SECOND;
        let now = gateway.rig.now;
        if clock(now).is_multiple_of(BEACON_INTERVAL.as_secs()) {
            *state = state.dated(beacon(clock(now)));
        }
        for (number, typha) in typhas.iter_mut().enumerate() {
            typha.now = now;
            if connected.contains(&number) {
                state.send(&mut typha.publisher);
                typha.flush();
            }
        }
        let mut servers = Vec::from_iter(typhas.iter_mut());
        gateway.dial(&mut servers);
        while servers.iter_mut().fold(false, |moved, typha| moved | typha.settle_hub())
            | gateway.pump(&mut servers, 9999)
        {}
    }
}

#[test]
fn a_gateway_keeps_its_typha_while_the_beacon_is_down_and_leaves_one_that_is_cut_off() {
    let now = Rig::new(0).now;
    let mut state = Datastore::ready().dated(beacon(130));
    let mut typhas = [state.typha(now), state.typha(now)];
    let mut gateway = Relay::gateway(now, 1);
    run(&mut gateway, &mut typhas, &[], &mut state, 3600 * SECOND);
    let dials: usize = typhas.iter().map(|typha| typha.clients.len()).sum();
    assert!(gateway.stale_replicas_left == 0 && (50..150).contains(&dials), "{dials} dials");

    run(&mut gateway, &mut typhas, &[0, 1], &mut state, BEACON_INTERVAL);
    assert_eq!(gateway.rig.publisher.overdue_beacon(gateway.rig.now.instant), None);
    let other = 1 - gateway.server().unwrap();
    state = state.with(DENY, "1");
    run(&mut gateway, &mut typhas, &[other], &mut state, BEACON_OVERDUE + 25 * SECOND);
    assert!(gateway.server() == Some(other) && state.is(&stored(&gateway.rig.publisher)));
}

#[test]
fn refusals_that_never_end_are_spaced_out() {
    let now = Rig::new(0).now;
    let mut state = Datastore::ready();
    let mut typhas = [state.typha(now)];
    let mut gateway = Relay::gateway(now, 1);
    run(&mut gateway, &mut typhas, &[], &mut state, SECOND);
    typhas = [Datastore::default().typha(gateway.rig.now)];
    gateway.server_ended(0, serval_protocol::failover::ConnectionLoss::Failed);
    run(&mut gateway, &mut typhas, &[], &mut state, 600 * SECOND);
    assert!((40..120).contains(&gateway.rig.views_refused));
}
