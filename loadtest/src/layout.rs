//! Who selects whom in the clusters on which scopes are measured, and so what each host must hold.
//!
//! Hosts come in groups. One policy of a group names the group's hosts, and another names the pods of one app.

use std::{collections::HashMap, net::Ipv4Addr, ops::Range};

use anyhow::Result;
use serde_json::json;
use serval_report::{Faults, HostReport};

use crate::{
    fleet::{ExpectedValues, Fingerprints, FleetPlan, SimulatedFleet},
    gateway::StreamScope,
    progress,
};

/// The hosts in a group.
pub const GROUP: usize = 160;
pub const APPS: usize = 500;
pub const NAMESPACES: usize = 100;
pub const NODES: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum PolicyShape {
    /// Each host needs 160 hosts and one pod in 500.
    Groups,
    /// Each host also has a policy of its own, so that no two have the same needs.
    OwnPolicy,
    /// A policy on all hosts selects every host and every pod.
    SelectAll,
}

#[derive(Debug, Clone)]
pub struct PolicyLayout {
    /// Each has one HostEndpoint.
    pub hosts: usize,
    pub shape: PolicyShape,
    /// How often the policy on all hosts has been edited. After each edit it names another app.
    pub edits: usize,
    /// Whether the policy on all hosts names all hosts instead.
    pub admits_all_hosts: bool,
    pub scope: StreamScope,
}

/// How many hosts of a fleet are right.
#[derive(Debug, Clone, Copy)]
pub struct Holdings {
    /// Those that hold all the endpoints and policies that they need, and no value but the true one.
    pub complete: usize,
    /// Those of them that hold no other endpoint or policy.
    pub exact: usize,
}

pub struct LayoutPolicy {
    pub name: String,
    pub selector: String,
    pub source: Option<String>,
    pub port: usize,
}

/// What a key is about, as its name tells.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Subject {
    HostIn(usize),
    PodOf(usize),
    PolicyOfGroup(usize),
    PolicyOfHost(usize),
    /// The first host, and the one after the last.
    PolicyOfHosts(usize, usize),
    PolicyOfAll,
    PolicyOfPods,
    NetworkSet,
}

impl Subject {
    /// `None` for what the layout says nothing of, such as settings and profiles.
    fn of(key: &[u8]) -> Option<Self> {
        let key = str::from_utf8(key).ok()?;
        let number = |word: &str| key.split_once(word)?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
        (number("/endpoint/host-").map(|host: usize| Self::HostIn(host / GROUP)))
            .or_else(|| number("%2fapp-").map(Self::PodOf))
            .or_else(|| number("default.group-").map(Self::PolicyOfGroup))
            .or_else(|| number("default.own-").map(Self::PolicyOfHost))
            .or_else(|| Some(Self::PolicyOfHosts(number("default.from-")?, number("-until-")?)))
            .or_else(|| key.contains("/netset/").then_some(Self::NetworkSet))
            .or_else(|| key.ends_with("default.everyone").then_some(Self::PolicyOfAll))
            .or_else(|| (key.contains("default.pods-") || key.contains("/tenant-")).then_some(Self::PolicyOfPods))
    }
}

pub fn host_address(host: usize) -> Ipv4Addr {
    Ipv4Addr::from(0x0a00_0001 + host as u32)
}

pub fn pod_address(pod: usize) -> Ipv4Addr {
    Ipv4Addr::from(0x0a80_0001 + pod as u32)
}

pub fn node_address(node: usize) -> Ipv4Addr {
    Ipv4Addr::from(0xac10_0001 + node as u32)
}

/// A pod's namespace, its app, and its name. All pods of an app are in one namespace.
pub fn pod_names(pod: usize) -> [String; 3] {
    let app = pod % APPS;
    [format!("team-{}", app % NAMESPACES), format!("app-{app}"), format!("app-{app}-{pod}")]
}

/// Hosts that behave as agents with default settings do.
pub fn agents(hosts: usize) -> FleetPlan {
    FleetPlan { report: Some(report), ..FleetPlan::reconnecting(hosts) }
}

/// That of a sound host with one interface.
fn report(host: usize) -> HostReport {
    let endpoint = format!("host-{host}");
    let details = json!({
        "failsafes": ["tcp:22,udp:68", "udp:53,udp:67,tcp:192.0.2.10:8449"],
        "endpoint": "https://serval.example.net:8449",
        "trusts": ["0123456789abcdef".repeat(4)],
        "firewall": {"exposure": "closed"},
        "network": {
            "addresses": {host_address(host).to_string(): endpoint, format!("fe80::1:{:x}", host as u16): endpoint},
            "routes": [["0.0.0.0/0", endpoint], ["10.0.0.0/9", endpoint], ["fe80::/64", endpoint]],
        },
    });
    let details = serde_json::from_value(details).expect("these are the details of a report");
    HostReport { felix_version: Some("v3.32.1".into()), faults: Some(Faults::default()), ..details }
}

fn pods_of(app: usize) -> String {
    format!("pcns.team == 'team-{}' && app == 'app-{}'", app % NAMESPACES, app % APPS)
}

impl PolicyLayout {
    pub fn new(hosts: usize, shape: PolicyShape, scope: StreamScope) -> Self {
        Self { hosts, shape, edits: 0, admits_all_hosts: false, scope }
    }

    /// Those that are full, and at least one.
    fn groups(&self) -> usize {
        (self.hosts / GROUP).max(1)
    }

    /// The host whose endpoint the change with this number is made to. The groups take turns.
    pub fn changed_by(&self, change: usize) -> usize {
        (change % self.groups() * GROUP + change / self.groups() % GROUP) % self.hosts
    }

    fn changes_concern_all(&self) -> bool {
        self.scope == StreamScope::Cluster || self.admits_all_hosts || self.shape == PolicyShape::SelectAll
    }

    /// Sets of hosts that a change concerns. A change to one group costs too little to tell from the pings, so each
    /// group gets one in the time in which the whole stream gets one. For a host the spacing is the same.
    pub fn audiences(&self) -> u32 {
        if self.changes_concern_all() { 1 } else { self.groups() as u32 }
    }

    /// The hosts of `fleet` that get a change to the endpoint of `host`.
    pub fn concerned(&self, host: usize, fleet: &SimulatedFleet) -> Range<usize> {
        let first = host / GROUP * GROUP;
        if self.changes_concern_all() {
            0..fleet.hosts()
        } else {
            first..self.hosts.min(fleet.hosts()).min(first + GROUP)
        }
    }

    /// What the hosts need, and then policies for pods until there are `total`.
    pub fn policies(&self, total: usize) -> Vec<LayoutPolicy> {
        let policy = |name: String, selector: String, source: String, number: usize| LayoutPolicy {
            name: format!("default.{name}"),
            selector,
            source: Some(source),
            port: 1024 + number % 60_000,
        };
        let mut policies = vec![self.policy_of_all()];
        for group in 0..self.hosts.div_ceil(GROUP) {
            let role = || format!("role == 'role-{group}'");
            policies.push(policy(format!("group-{group}-hosts"), role(), role(), group));
            policies.push(policy(format!("group-{group}-pods"), role(), pods_of(group), group));
        }
        for host in (0..self.hosts).filter(|_| self.shape == PolicyShape::OwnPolicy) {
            let (own, peer) = (format!("name == 'host-{host}'"), format!("name == 'host-{}'", host ^ 1));
            policies.push(policy(format!("own-{host}"), own, peer, host));
        }
        let for_pods = |number| policy(format!("pods-{number}"), pods_of(number), pods_of(number + 1), number);
        policies.extend((policies.len()..total).map(for_pods));
        policies
    }

    pub fn policy_of_all(&self) -> LayoutPolicy {
        let source = match self.shape {
            PolicyShape::SelectAll => Some("all()".into()),
            _ if self.admits_all_hosts => Some("has(role)".into()),
            _ => self.watched().map(pods_of),
        };
        LayoutPolicy { name: "default.everyone".into(), selector: "has(role)".into(), source, port: 22 + self.edits }
    }

    /// The app that the policy on all hosts names.
    fn watched(&self) -> Option<usize> {
        (self.edits > 0 && !self.admits_all_hosts).then(|| APPS - 1 - self.edits % APPS)
    }

    fn needs(&self, host: usize, subject: Subject) -> bool {
        match subject {
            Subject::HostIn(_) | Subject::PodOf(_) | Subject::NetworkSet if self.shape == PolicyShape::SelectAll => {
                true
            }
            Subject::HostIn(_) if self.admits_all_hosts => true,
            Subject::HostIn(group) | Subject::PolicyOfGroup(group) => group == host / GROUP,
            Subject::PodOf(app) => app == host / GROUP % APPS || Some(app) == self.watched(),
            Subject::PolicyOfHost(owner) => owner == host,
            Subject::PolicyOfHosts(first, end) => (first..end).contains(&host),
            Subject::PolicyOfAll => true,
            Subject::PolicyOfPods | Subject::NetworkSet => false,
        }
    }

    pub fn holdings(&self, fleet: &SimulatedFleet, truth: &ExpectedValues) -> Holdings {
        if self.scope == StreamScope::Cluster {
            let exact = holding_all(fleet, truth);
            return Holdings { complete: exact, exact };
        }
        let mut sizes = HashMap::<Subject, usize>::new();
        truth.keys().filter_map(|key| Subject::of(key)).for_each(|subject| *sizes.entry(subject).or_default() += 1);
        let sizes = Vec::from_iter(sizes);
        let keys = fleet.catalog().keys();
        let by_number = Vec::from_iter(keys.iter().map(|key| (Subject::of(key), truth.get(key).copied())));
        let mut exact = 0;
        let is_complete = |host, content: &Fingerprints| {
            let due: usize = sizes.iter().filter(|(it, _)| self.needs(host, *it)).map(|(_, size)| size).sum();
            let (mut needed, mut spare) = (0, 0);
            for (number, value) in content.iter() {
                let Some(&(subject, _)) = by_number.get(number).filter(|(_, truth)| *truth == Some(value)) else {
                    return false;
                };
                match subject.map(|subject| self.needs(host, subject)) {
                    Some(true) => needed += 1,
                    Some(false) => spare += 1,
                    None => {}
                }
            }
            exact += usize::from(needed == due && spare == 0);
            needed == due
        };
        let complete = fleet.count(is_complete);
        Holdings { complete, exact }
    }

    /// Fails unless every host comes to hold exactly what it should of `truth`.
    pub fn check(&self, fleet: &SimulatedFleet, truth: impl Fn() -> ExpectedValues) -> Result<()> {
        let count = || fleet.synced().map(|_| self.holdings(fleet, &truth()).exact as u64);
        progress::wait("hosts with the right content", fleet.hosts() as u64, count)
    }
}

fn holding_all(fleet: &SimulatedFleet, truth: &ExpectedValues) -> usize {
    let content = Vec::from_iter(fleet.catalog().keys().iter().map(|key| truth.get(key).copied().unwrap_or(0)));
    let is_complete = content.iter().filter(|value| **value != 0).count() == truth.len();
    if is_complete { fleet.holding(&content) } else { 0 }
}
