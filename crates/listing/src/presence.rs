//! The JSON of `GET /presence`, which says only who is there. The controller asks for it again and again.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use serval_enrollment::{SHARED_ACCOUNT, host_account};
use serval_report::{BreakGlass, HostReport};

use crate::ListedStream;

/// Allows for replicas' clocks, and for a ping that was on its way.
const OVERLAP_SECONDS: i64 = 5;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PresenceList {
    pub hosts: Vec<Presence>,
}

/// One stream of Felix's data. The names are short, since there are thousands.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Presence {
    /// The authenticated name of an enrolled host, and otherwise the name that the client gave.
    #[serde(rename = "n")]
    pub host: String,
    /// [`TunnelId::agent`](crate::TunnelId::agent), if an agent has opened it with its host's own credential.
    #[serde(rename = "a", skip_serializing_if = "Option::is_none")]
    pub agent: Option<u32>,
    /// In seconds since 1970.
    #[serde(rename = "s")]
    pub since: i64,
    #[serde(rename = "h")]
    pub last_heard: i64,
    /// As in the host's report. Few hosts have any.
    #[serde(rename = "g", skip_serializing_if = "Vec::is_empty")]
    pub break_glass: Vec<BreakGlass>,
}

impl ListedStream {
    /// The enrolled host whose own credential opened it.
    pub fn enrolled(&self) -> Option<&str> {
        self.identity.as_deref().and_then(host_account).filter(|name| *name != SHARED_ACCOUNT)
    }

    /// `report` is the stream's, which a listing may have left out.
    pub fn presence(&self, report: Option<&HostReport>) -> Option<Presence> {
        (self.syncer == "felix").then(|| Presence {
            host: self.enrolled().unwrap_or(&self.hostname).to_owned(),
            agent: self.enrolled().and(self.tunnel).map(|tunnel| tunnel.agent),
            since: self.connected_since,
            last_heard: self.last_heard,
            break_glass: report.iter().flat_map(|it| &it.break_glass).take(BreakGlass::MAX_LISTED).cloned().collect(),
        })
    }
}

/// The hosts whose credential is in use on more than one machine.
///
/// After a power cut, a host's dead tunnel stays listed beside its new one for up to a minute. So two tunnels count only
/// if each has shown life since the other was opened.
pub fn cloned<'p>(all: impl Iterator<Item = &'p Presence>) -> BTreeSet<&'p str> {
    let mut tunnels = HashMap::<&str, Vec<&Presence>>::new();
    for presence in all.filter(|presence| presence.agent.is_some()) {
        tunnels.entry(&presence.host).or_default().push(presence);
    }
    let outlives = |one: &Presence, other: &Presence| one.last_heard > other.since + OVERLAP_SECONDS;
    let are_twins = |one, other| outlives(one, other) && outlives(other, one) && one.agent != other.agent;
    // A replica admits few tunnels with one credential, so the pairs are few too.
    tunnels.retain(|_, all| all.iter().any(|one| all.iter().any(|other| are_twins(one, other))));
    tunnels.into_keys().collect()
}

#[test]
fn two_live_machines_are_clones_but_a_reboot_or_a_move_is_none() {
    let tunnel =
        |agent, since, last_heard| Presence { host: "a".into(), agent, since, last_heard, ..Presence::default() };
    let first = tunnel(Some(1), 0, 110);
    for (second, is_clone) in [
        (tunnel(Some(2), 100, 110), true),
        (tunnel(Some(2), 108, 150), false),
        (tunnel(Some(1), 100, 110), false),
        (tunnel(None, 100, 110), false),
        (Presence { host: "b".into(), ..tunnel(Some(2), 100, 110) }, false),
    ] {
        assert_eq!(cloned([&first, &second].into_iter()).contains("a"), is_clone, "{second:?}");
    }
}
