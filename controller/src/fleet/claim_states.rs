//! Where each claim stands with this leader, and so which may be worked on next. Nothing here does I/O.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use serval_enrollment::Claim;

use super::admission::HostReservation;

/// Claims that are being worked on at once, and how many of those one group may have. kube-controller-manager's rate
/// limit sets the pace, not these.
const PARALLEL: usize = 32;
const PARALLEL_PER_GROUP: usize = 8;
/// For the watches to show a new host.
const RESERVATION_LIFETIME: Duration = Duration::from_secs(300);

#[derive(Default)]
enum ClaimState {
    /// It is new, or its last write failed.
    #[default]
    Waiting,
    Granting {
        host: String,
    },
    Refusing,
    Deleting,
    /// The watch may still show it without its answer.
    Answered,
    /// The watch may still show it.
    Deleted,
}

impl ClaimState {
    fn is_busy(&self) -> bool {
        matches!(self, Self::Granting { .. } | Self::Refusing | Self::Deleting)
    }
}

#[derive(Default)]
struct TrackedClaim {
    name: String,
    state: ClaimState,
    /// With the time at which it lapses. It can outlast the claim, which its machine deletes.
    reservation: Option<(HostReservation, Instant)>,
}

/// By the claim's uid.
#[derive(Default)]
pub struct ClaimStates(HashMap<String, TrackedClaim>);

impl ClaimStates {
    /// Whether there is room for this claim, and it has not had its answer or, if it `is_stale`, its deletion.
    pub fn may_begin(&self, name: &str, uid: &str, is_stale: bool) -> bool {
        let busy = Vec::from_iter(self.0.values().filter(|it| it.state.is_busy()).map(|it| it.name.as_str()));
        let of_group = busy.iter().filter(|other| Claim::group(other) == Claim::group(name)).count();
        let is_due = match self.0.get(uid).map(|tracked| &tracked.state) {
            None | Some(ClaimState::Waiting) => true,
            Some(ClaimState::Answered) => is_stale,
            Some(_) => false,
        };
        is_due && busy.len() < PARALLEL && of_group < PARALLEL_PER_GROUP && !busy.contains(&name)
    }

    pub fn is_granting(&self, wanted: &str) -> bool {
        self.0.values().any(|tracked| matches!(&tracked.state, ClaimState::Granting { host } if host == wanted))
    }

    /// By host.
    pub fn reservations(&self) -> HashMap<&String, &HostReservation> {
        self.0.values().flat_map(|tracked| &tracked.reservation).map(|(it, _)| (&it.host, it)).collect()
    }

    /// A claim that `is_stale` is deleted. Any other is granted if it comes with a reservation, and else refused.
    pub fn begin(&mut self, name: &str, uid: &str, is_stale: bool, reservation: Option<HostReservation>, now: Instant) {
        let tracked = self.0.entry(uid.to_owned()).or_default();
        tracked.name = name.to_owned();
        tracked.state = match &reservation {
            _ if is_stale => ClaimState::Deleting,
            Some(reservation) => ClaimState::Granting { host: reservation.host.clone() },
            None => ClaimState::Refusing,
        };
        tracked.reservation = reservation.map(|it| (it, now + RESERVATION_LIFETIME)).or(tracked.reservation.take());
    }

    pub fn finish(&mut self, FinishedWork { uid, was_granted, was_written }: FinishedWork) {
        let Some(tracked) = self.0.get_mut(&uid) else { return };
        if matches!(tracked.state, ClaimState::Granting { .. }) && !was_granted {
            tracked.reservation = None;
        }
        tracked.state = match tracked.state {
            _ if !was_written => ClaimState::Waiting,
            ClaimState::Deleting => ClaimState::Deleted,
            _ => ClaimState::Answered,
        };
    }

    /// Ends the reservations that have lapsed, and those of hosts that the watches now show.
    pub fn release(&mut self, is_shown: impl Fn(&String) -> bool, now: Instant) {
        for tracked in self.0.values_mut() {
            tracked.reservation.take_if(|(reservation, lapses)| is_shown(&reservation.host) || now >= *lapses);
        }
    }

    /// Forgets each claim whose uid the watch no longer lists, once nothing depends on it.
    pub fn forget(&mut self, is_listed: impl Fn(&str) -> bool) {
        self.0.retain(|uid, tracked| is_listed(uid) || tracked.state.is_busy() || tracked.reservation.is_some());
    }
}

pub struct FinishedWork {
    pub uid: String,
    pub was_granted: bool,
    /// If the answer or the deletion was not written, the work is done again.
    pub was_written: bool,
}

#[test]
fn a_claim_is_answered_once_and_its_reservation_outlasts_it() {
    let (mut states, now) = (ClaimStates::default(), Instant::now());
    for (was_granted, was_written) in [(false, false), (true, false), (true, true)] {
        assert!(states.may_begin("web.0", "uid", false));
        states.begin("web.0", "uid", false, Some(HostReservation { host: "a".into(), ..Default::default() }), now);
        assert!(states.is_granting("a") && !states.may_begin("web.0", "later", false));
        states.finish(FinishedWork { uid: "uid".into(), was_granted, was_written });
        assert_eq!(states.reservations().len(), usize::from(was_granted));
    }
    assert_eq!([false, true].map(|is_stale| states.may_begin("web.0", "uid", is_stale)), [false, true]);
    for (time, left) in [(now, 1), (now + RESERVATION_LIFETIME, 0)] {
        states.release(|_| false, time);
        states.forget(|_| false);
        assert_eq!((states.reservations().len(), states.0.len()), (left, left));
    }
}
