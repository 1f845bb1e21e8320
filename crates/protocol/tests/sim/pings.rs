//! When pings go.

use std::time::Duration;

use serval_protocol::{limits::SERVER_SILENCE, websocket::Transport::Raw};

use crate::rig::{Rig, felix};

/// Two clients that join three seconds apart, with pings at 7 s, 17 s and so on.
fn aligned() -> Rig {
    let mut rig = Rig::holding(&[("a", "0")]);
    let at = rig.now.instant + Duration::from_secs(7);
    for at in [at, at - Duration::from_secs(20)] {
        let client = rig.join(felix(), Raw);
        rig.clients[client].server.align_pings(at);
        rig.settle();
        rig.pass(3);
    }
    rig
}

/// The seconds in the next minute at which each client sends a pong, with a change at those that `changes` picks.
fn pongs(mut rig: Rig, changes: impl Fn(u64) -> bool) -> [Vec<u64>; 2] {
    let mut pongs = [vec![], vec![]];
    for second in 7..60 {
        rig.now += Duration::from_secs(1);
        if changes(second) {
            rig.upstream(&[("a", &second.to_string())]);
            rig.settle_hub();
        }
        for (client, pongs) in pongs.iter_mut().enumerate() {
            rig.pump(client, 1 << 16);
            pongs.extend((!rig.clients[client].up.is_empty()).then_some(second));
            assert!(
                rig.clients[client].session.deadline().0 + Duration::from_secs(12) >= rig.now.instant + SERVER_SILENCE
            );
        }
    }
    pongs
}

#[test]
fn aligned_sessions_are_pinged_together_whenever_they_joined() {
    assert_eq!(pongs(aligned(), |_| false), [[7, 17, 27, 37, 47, 57]; 2]);
}

#[test]
fn a_ping_that_is_nearly_due_goes_with_an_update_and_the_pace_stays() {
    assert_eq!(pongs(aligned(), |second| [14, 25, 26, 36].contains(&second)), [[7, 17, 25, 36, 47, 57]; 2]);
    assert_eq!(pongs(aligned(), |_| true), [[7, 15, 25, 35, 45, 55]; 2]);
}

#[test]
fn no_ping_goes_early_where_the_next_pong_would_then_be_late() {
    let mut rig = Rig::holding(&[("a", "0")]);
    rig.timers.pong_timeout = Duration::from_secs(11);
    let client = rig.join(felix(), Raw);
    rig.clients[client].server.align_pings(rig.now.instant);
    rig.settle();
    rig.pass(8);
    rig.upstream(&[("a", "1")]);
    rig.settle();
    rig.pass(30);
    assert_eq!(rig.clients[client].closed, None);
}
