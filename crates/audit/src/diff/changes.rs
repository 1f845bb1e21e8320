//! Changes of access, as `servalctl diff` reports them. Its JSON is these types.

use std::collections::BTreeMap;

use serde::Serialize;
use serval_explain::exact::{AddressSet, ConnectionSet, OwnAddress, TooComplex};
use serval_flows::{PeerKind, PolicyOutcome};
use serval_objects::Place;

use crate::wording::{AddressMention, ConnectionRow, spell_addresses};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum AccessChange {
    Lost,
    Gained,
    /// The verdict may change, and it is unknown before or after.
    Unknown,
}

/// Which connections of a host or a pod are meant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum ChangeDirection {
    Inbound,
    /// Inbound ones that a NAT rule sends elsewhere, by the port that is dialled.
    Forwarded,
    Outbound,
    /// Those that a host would pass on as a router.
    Routed,
    /// Those from pods whose masquerading changes, by the verdict of both ends.
    EndToEnd,
}

/// A verdict, and the step of the firewall that gives it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Ruling {
    pub verdict: PolicyOutcome,
    /// Such as `policy db, rule 2`, or why the verdict is unknown.
    pub by: String,
    /// `None` if the files do not have that rule.
    pub place: Option<Place>,
}

/// What some connections have in common whose verdict changes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Transition {
    pub change: AccessChange,
    pub direction: ChangeDirection,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forwarded_to: Option<String>,
    pub before: Ruling,
    pub after: Ruling,
}

/// Hosts, Nodes or pods, with changes that each of them has. One of them can be in several groups.
#[derive(Serialize)]
pub struct ChangedGroup {
    pub kind: PeerKind,
    pub text: String,
    /// It is empty for changes from end to end, whose rows name both ends.
    pub names: Vec<String>,
    /// By name, for those that have the changes only at some of their addresses.
    #[serde(serialize_with = "spell_addresses")]
    pub addresses: BTreeMap<String, Vec<OwnAddress>>,
    pub changes: Vec<SideChange>,
    /// All addresses at which the changes hold, as far as they are known.
    #[serde(skip)]
    pub(super) own: AddressSet,
}

#[derive(Serialize)]
pub struct SideChange {
    #[serde(flatten)]
    pub transition: Transition,
    /// The own end is any address. There are none if the policy is too complex to tell which connections are meant.
    pub rows: Vec<ChangeRow>,
    #[serde(skip)]
    pub connections: ConnectionSet,
    /// The hosts that may have recorded such a connection, if it may be lost.
    #[serde(skip)]
    pub(super) witnesses: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ChangeRow {
    #[serde(flatten)]
    pub connections: ConnectionRow,
    /// The senders whose own rules deny these connections, while the receiver allows them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stopped_by_own_egress: Option<AddressMention>,
}

impl Ruling {
    pub(super) fn new(verdict: PolicyOutcome, by: impl ToString) -> Self {
        Self { verdict, by: by.to_string(), place: None }
    }
}

impl Transition {
    pub(super) fn new(direction: ChangeDirection, before: Ruling, after: Ruling) -> Self {
        let change = match (before.verdict, after.verdict) {
            (PolicyOutcome::Allowed, PolicyOutcome::Denied) => AccessChange::Lost,
            (PolicyOutcome::Denied, PolicyOutcome::Allowed) => AccessChange::Gained,
            _ => AccessChange::Unknown,
        };
        Self { change, direction, forwarded_to: None, before, after }
    }

    pub(super) fn too_complex(direction: ChangeDirection) -> Self {
        let ruling = Ruling::new(PolicyOutcome::Unknown, TooComplex);
        Self::new(direction, ruling.clone(), ruling)
    }

    /// Whether a connection that works may cease to.
    pub(super) fn may_cut(&self) -> bool {
        self.before.verdict != PolicyOutcome::Denied && self.after.verdict != PolicyOutcome::Allowed
    }
}
