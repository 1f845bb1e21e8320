//! Whether an agent's Felix may be given the agent's store. Felix deletes what it is not sent, so an older store would
//! take the firewall back in time.
//!
//! The gate judges the store against what Felix has. What may enter the store is its publisher's business, which
//! refuses any view that is older than the one which the gate waits for.

use std::time::Duration;

use serval_protocol::content::Digest;

/// A Felix that starts while the store is stale waits this long for InSync, with its old rules in place.
const STALE_HOLD: Duration = Duration::from_secs(60);

/// A gate only ever moves to [`Self::Open`]. Its times are the machine's uptime.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum FelixGate {
    /// An earlier agent gave Felix this view in this boot, and the store may be older. Felix gets only pings.
    Behind(ServedView),
    /// Nothing can show what an earlier agent gave Felix before this time. Felix gets only pings.
    Unknowable(Duration),
    /// No agent has given Felix anything in this boot. Felix gets the store, but waits a while for InSync if it is stale.
    #[default]
    Unserved,
    /// The store is at least as new as the firewall, so Felix gets it at once, even if it is stale.
    Open,
}

/// What the gate knows of a view that Felix has been given, or would be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ServedView {
    /// Without the beacon.
    pub digest: Digest,
    /// When it last changed.
    pub changed: Duration,
    /// Whether the host has a HostEndpoint in it.
    pub has_endpoint: bool,
}

/// What can open a gate.
#[derive(Debug, Clone, Copy)]
pub enum GateEvent {
    /// The store was filled from the copy on disk.
    Restored(ServedView),
    /// A tunnel is in sync.
    Synced {
        view: ServedView,
        /// When the gateway's view is last known to have matched Typha's.
        contact: Option<Duration>,
        /// Whether `view` stays behind the gateway's, as when that has lost the host's last HostEndpoint.
        is_held_back: bool,
    },
    /// From here on the firewall comes from the store, so a Felix that restarts need not wait for a fresher one.
    FelixInSync,
    /// Root would rather have this view than wait for a newer one, since a break-glass needs a Felix that reads.
    Overruled(ServedView),
}

impl FelixGate {
    pub fn after(self, event: GateEvent) -> Self {
        let opens = match (self, event) {
            (Self::Unserved, GateEvent::Restored(_) | GateEvent::FelixInSync) => true,
            (Self::Behind(served), GateEvent::Restored(view) | GateEvent::Synced { view, .. })
                if view.digest == served.digest =>
            {
                true
            }
            (Self::Behind(_) | Self::Unknowable(_), GateEvent::Synced { view, contact, is_held_back }) => {
                contact >= self.shut_until() && !is_held_back && !self.would_open_host(view)
            }
            (Self::Behind(_) | Self::Unknowable(_), GateEvent::Overruled(view)) => view.has_endpoint,
            _ => false,
        };
        if opens { Self::Open } else { self }
    }

    /// Whether the firewall has an endpoint that `view` lacks.
    pub fn would_open_host(self, view: ServedView) -> bool {
        matches!(self, Self::Behind(served) if served.has_endpoint && !view.has_endpoint)
    }

    /// The time at or after which a gateway's view must have matched Typha's. `None` unless the gate is shut.
    pub fn shut_until(self) -> Option<Duration> {
        match self {
            Self::Behind(ServedView { changed, .. }) | Self::Unknowable(changed) => Some(changed),
            Self::Unserved | Self::Open => None,
        }
    }

    pub fn is_shut(self) -> bool {
        self.shut_until().is_some()
    }

    /// Whether one Felix may read the store now. One that has another name than the host gets nothing of the host's
    /// scope, since it would miss its endpoints there and open them.
    pub(crate) fn admits(self, has_hosts_name: bool, is_scope: bool) -> bool {
        !self.is_shut() && (has_hosts_name || !is_scope)
    }

    /// For how long a Felix that connects now is not told InSync while the store is stale.
    pub(crate) fn stale_hold(self) -> Duration {
        if self == Self::Unserved { STALE_HOLD } else { Duration::ZERO }
    }
}

#[test]
fn a_gate_opens_only_for_a_store_that_is_known_to_be_no_older_and_keeps_the_host_closed() {
    use FelixGate::{Behind, Open, Unknowable, Unserved};
    use GateEvent::{FelixInSync, Overruled, Restored, Synced};

    let at = Duration::from_secs;
    let served = ServedView { digest: Digest([1; 32]), changed: at(100), has_endpoint: true };
    let other = ServedView { digest: Digest([2; 32]), ..served };
    let bare = ServedView { has_endpoint: false, ..other };
    let synced = |view, contact: Option<u64>| Synced { view, contact: contact.map(at), is_held_back: false };
    let orphaned = Synced { view: other, contact: Some(at(200)), is_held_back: true };
    for (gate, event, opens) in [
        (Unserved, Restored(other), true),
        (Unserved, FelixInSync, true),
        (Unserved, synced(other, Some(200)), false),
        (Behind(served), Restored(served), true),
        (Behind(served), Restored(other), false),
        (Behind(served), synced(served, None), true),
        (Behind(served), synced(other, None), false),
        (Behind(served), synced(other, Some(99)), false),
        (Behind(served), synced(other, Some(100)), true),
        (Behind(served), synced(bare, Some(200)), false),
        (Behind(served), orphaned, false),
        (Behind(served), FelixInSync, false),
        (Behind(served), Overruled(other), true),
        (Behind(served), Overruled(bare), false),
        (Behind(bare), synced(ServedView { has_endpoint: false, ..served }, Some(200)), true),
        (Unknowable(at(100)), Restored(served), false),
        (Unknowable(at(100)), synced(served, Some(99)), false),
        (Unknowable(at(100)), synced(served, Some(100)), true),
        (Unknowable(at(100)), orphaned, false),
        (Open, orphaned, true),
    ] {
        assert_eq!(gate.after(event), if opens { Open } else { gate }, "{gate:?} {event:?}");
    }
}
