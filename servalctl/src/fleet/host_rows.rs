//! The state of each host, from what the replicas and the HostEndpoints say. Nothing here does I/O.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
};

use k8s_openapi::jiff::Timestamp;
use serde::{Serialize, Serializer};
use serval_fleet::inventory::LastSeen;
use serval_listing::{ListedStream, Listing};
use serval_quarantine::QuarantineList;
use serval_report::{Exposure, QuarantineProgress};

use super::stored_hosts::{StoredHost, StoredHosts};
use crate::output::first_of;

pub type Survey = serval_fleet::replicas::Survey<Listing>;

/// A host's further faults are left out. An agent knows fewer than this.
const MAX_FAULTS: usize = 32;
/// A longer name of a fault is cut.
const MAX_FAULT_CHARS: usize = 48;
/// The agent's own name for a fault that has no other.
const UNNAMED_FAULT: &str = "Other";
/// The hosts that a problem names. `servalctl hosts` has the rest.
const MAX_HOSTS_NAMED: usize = 3;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
pub enum HostState {
    InSync,
    Syncing,
    /// Whether or not it is connected, and whatever it reports.
    Quarantined,
    /// The gravest fault that its agent reports.
    Faulty(String),
    /// Connected, but no policy applies to it.
    NoHostEndpoint,
    /// An enrolled host's credential, with another host's name.
    WrongIdentity,
    /// Another machine is connected with the same credential.
    SharedCredential,
    NotConnected,
    /// Not on any replica that answered, while another did not.
    Unknown,
}

impl HostState {
    pub fn name(&self) -> &str {
        if let Self::Faulty(fault) = self { fault } else { self.into() }
    }

    fn is_healthy(&self) -> bool {
        matches!(self, Self::InSync | Self::Syncing)
    }
}

impl Serialize for HostState {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// Whether a host's firewall follows the cluster's policy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Enforcing {
    Yes,
    No,
    /// Its agent has no fault, but nothing reads its kernel.
    Unchecked,
    /// No agent of that host has said.
    Unknown,
}

/// Whether a host is there, and if not, whether it ever was.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum HostPresence {
    Connected,
    Gone,
    NeverJoined,
    /// A replica did not answer.
    Unknown,
}

/// One connection, or one host that has none.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HostRow {
    pub host: String,
    pub state: HostState,
    pub enforcing: Enforcing,
    /// `None` unless its agent says.
    pub exposure: Option<&'static str>,
    pub uncovered: Vec<String>,
    pub presence: HostPresence,
    /// `None` also if the controller has not seen the host go.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gone_since: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub addresses: BTreeSet<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replica: Option<String>,
    #[serde(flatten)]
    pub connection: Option<ListedStream>,
}

impl HostRow {
    fn connected(replica: &str, connection: &ListedStream, entry: &StoredHost, is_cloned: bool) -> Self {
        let faults = connection.faults.as_deref().map(bounded);
        let has_endpoint = !entry.endpoints.is_empty();
        let is_another_host = connection.enrolled().is_some_and(|name| name != connection.hostname);
        let state = match faults.iter().flatten().next() {
            _ if is_another_host => HostState::WrongIdentity,
            _ if is_cloned => HostState::SharedCredential,
            Some(gravest) => HostState::Faulty(gravest.clone()),
            None if !has_endpoint => HostState::NoHostEndpoint,
            None if connection.in_sync => HostState::InSync,
            None => HostState::Syncing,
        };
        let exposure = connection.report.as_ref().and_then(|report| Some(report.firewall?.exposure));
        let enforcing = match &faults {
            None => Enforcing::Unknown,
            Some(_) if state.is_healthy() && exposure == Some(Exposure::Unchecked) => Enforcing::Unchecked,
            Some(_) if state.is_healthy() => Enforcing::Yes,
            // One host cannot vouch for another.
            Some(faults) if is_another_host && faults.is_empty() => Enforcing::Unknown,
            Some(_) => Enforcing::No,
        };
        Self {
            host: connection.hostname.clone(),
            state: if entry.is_quarantined && !is_another_host { HostState::Quarantined } else { state },
            enforcing,
            exposure: exposure.map(Exposure::name),
            uncovered: connection.report.as_ref().map(|report| report.uncovered.clone()).unwrap_or_default(),
            presence: HostPresence::Connected,
            gone_since: None,
            labels: entry.labels(),
            addresses: entry.addresses(),
            replica: Some(replica.to_owned()),
            connection: Some(ListedStream { faults, ..connection.clone() }),
        }
    }

    fn absent(host: &str, entry: &StoredHost, have_all_answered: bool) -> Self {
        let state = match have_all_answered {
            _ if entry.is_quarantined => HostState::Quarantined,
            _ if entry.endpoints.is_empty() => HostState::NoHostEndpoint,
            true => HostState::NotConnected,
            false => HostState::Unknown,
        };
        let presence = match entry.record {
            None if entry.awaits_join => HostPresence::NeverJoined,
            _ if !have_all_answered => HostPresence::Unknown,
            None if !entry.is_enrolled && !entry.is_quarantined => HostPresence::NeverJoined,
            _ => HostPresence::Gone,
        };
        let since = match entry.record {
            Some(LastSeen::GoneSince(since)) if presence == HostPresence::Gone => Timestamp::from_second(since).ok(),
            _ => None,
        };
        Self {
            host: host.to_owned(),
            state,
            enforcing: Enforcing::Unknown,
            exposure: None,
            uncovered: Vec::new(),
            presence,
            gone_since: since.map(|since| since.to_string()),
            labels: entry.labels(),
            addresses: entry.addresses(),
            replica: None,
            connection: None,
        }
    }

    /// Whether its state, its presence, its exposure, one of its faults or something else that it reports has this name, in any case.
    pub fn is_in(&self, state: &str) -> bool {
        let presence = format!("{:?}", self.presence);
        let report = self.connection.as_ref().and_then(|connection| connection.report.as_ref());
        let mut names = self
            .faults()
            .iter()
            .map(String::as_str)
            .chain([self.state.name(), &presence])
            .chain((self.exposure != Some("closed")).then_some("NotClosed"))
            .chain(self.has_opened().then_some("Opened"))
            .chain(report.filter(|report| !report.newly_denied.is_empty()).map(|_| "NewlyDenying"))
            .chain(report.filter(|report| report.not_counting).map(|_| "NotCounting"));
        names.any(|name| name.eq_ignore_ascii_case(state))
            || self.exposure.is_some_and(|name| name.replace('-', "").eq_ignore_ascii_case(state))
    }

    /// Whether it has been more closed within the last hour.
    fn has_opened(&self) -> bool {
        self.connection.as_ref().and_then(|it| it.report.as_ref()?.firewall).is_some_and(|state| state.opened)
    }

    pub fn faults(&self) -> &[String] {
        self.connection.as_ref().and_then(|connection| connection.faults.as_deref()).unwrap_or_default()
    }
}

/// A fault's name becomes a state, so it must not be empty or pass for a healthy one.
fn bounded(faults: &[String]) -> Vec<String> {
    let name = |fault: &String| match fault.as_str() {
        "" | "InSync" | "Syncing" => UNNAMED_FAULT.to_owned(),
        fault => fault.chars().take(MAX_FAULT_CHARS).collect(),
    };
    faults.iter().take(MAX_FAULTS).map(name).collect()
}

/// The rows, by host.
pub fn merge(survey: &Survey, stored: &StoredHosts) -> Vec<HostRow> {
    let present = Vec::from_iter(current_connections(survey).filter_map(|(_, connection)| connection.presence(None)));
    let (cloned, unknown) = (serval_listing::cloned(present.iter()), StoredHost::default());
    let row = |(replica, connection): (&str, &ListedStream)| {
        let is_cloned = connection.enrolled().is_some_and(|host| cloned.contains(host));
        HostRow::connected(replica, connection, stored.get(&connection.hostname).unwrap_or(&unknown), is_cloned)
    };
    let mut rows = Vec::from_iter(current_connections(survey).map(row));
    let present: HashSet<_> =
        rows.iter().filter(|row| row.state != HostState::WrongIdentity).map(|row| row.host.clone()).collect();
    // An identity that has no endpoint has nothing to be missed under, if it is connected under another name.
    let in_use =
        HashSet::<&str>::from_iter(current_connections(survey).filter_map(|(_, connection)| connection.enrolled()));
    let is_missed =
        |host: &str, entry: &StoredHost| !entry.endpoints.is_empty() || entry.is_quarantined || !in_use.contains(host);
    let absent =
        stored.iter().filter(|(host, entry)| entry.is_a_host() && !present.contains(*host) && is_missed(host, entry));
    rows.extend(absent.map(|(host, entry)| HostRow::absent(host, entry, survey.failures.is_empty())));
    rows.sort_by(|a, b| (&a.host, &a.state).cmp(&(&b.host, &b.state)));
    rows
}

/// What the tunnels that replace each other have in common.
#[derive(PartialEq, Eq, Hash)]
struct TunnelSeries<'a> {
    identity: Option<&'a str>,
    hostname: &'a str,
    syncer: &'a str,
    agent: u32,
}

impl<'a> TunnelSeries<'a> {
    /// The series of this connection, and its serial number in that.
    fn of(connection: &'a ListedStream) -> Option<(Self, u32)> {
        let ListedStream { identity, hostname, syncer, tunnel, .. } = connection;
        tunnel.map(|id| (Self { identity: identity.as_deref(), hostname, syncer, agent: id.agent }, id.serial))
    }
}

/// Each connection with its replica, except the tunnels that their agents have replaced. A replica lists such a tunnel
/// until its pings time out.
fn current_connections(survey: &Survey) -> impl Iterator<Item = (&str, &ListedStream)> {
    let all =
        survey.answers.iter().flat_map(|(replica, listing)| listing.hosts.iter().map(move |host| (&**replica, host)));
    let mut latest = HashMap::new();
    for (series, serial) in all.clone().filter_map(|(_, connection)| TunnelSeries::of(connection)) {
        let highest = latest.entry(series).or_insert(serial);
        *highest = serial.max(*highest);
    }
    all.filter(move |(_, connection)| {
        TunnelSeries::of(connection).is_none_or(|(series, serial)| latest.get(&series) == Some(&serial))
    })
}

/// One line for each unhealthy state, each fault and each flaw in the quarantines, with the hosts that have it.
pub fn problems(rows: &[HostRow], quarantines: &QuarantineList) -> Vec<String> {
    let mut affected = BTreeMap::<&str, BTreeSet<&str>>::new();
    if let Some(edition) = quarantines.edition() {
        let refused = Vec::from_iter(quarantines.0.values().flat_map(|quarantine| quarantine.refused()));
        for row in rows.iter().filter(|row| row.state != HostState::Quarantined) {
            let report = row.connection.as_ref().filter(|it| it.syncer == "felix").map(|it| it.report.as_ref());
            if report.is_some_and(|it| it.is_none_or(|it| it.quarantines != QuarantineProgress::InForce(edition))) {
                affected.entry("Yet to confirm a quarantine").or_default().insert(&row.host);
            }
            let reported = report.flatten().into_iter().flat_map(|it| &it.network).flat_map(|it| it.addresses.keys());
            if row.addresses.iter().chain(reported).any(|own| refused.iter().any(|network| network.contains(own))) {
                affected.entry("With an address that a quarantine refuses").or_default().insert(&row.host);
            }
        }
    }
    for row in rows.iter().filter(|row| !row.state.is_healthy()) {
        for name in row.faults().iter().map(String::as_str).chain([row.state.name()]) {
            affected.entry(name).or_default().insert(&row.host);
        }
    }
    let line = |(name, hosts): (&str, BTreeSet<&str>)| {
        let noun = if hosts.len() == 1 { "host" } else { "hosts" };
        format!(
            "{name}: {} {noun} ({})",
            hosts.len(),
            first_of(&Vec::from_iter(hosts.iter().copied()), MAX_HOSTS_NAMED)
        )
    };
    affected.into_iter().map(line).collect()
}

#[cfg(test)]
pub(super) mod tests;
