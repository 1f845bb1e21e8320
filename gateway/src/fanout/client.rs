//! Who is at the other end of a stream: what only logs, metrics and the list of hosts need.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use serval_protocol::{
    message::{ClientHello, FelixNeeds, SyncerType},
    websocket::Transport,
};
use serval_report::{Fault, HostReport};
use tracing::debug;

use crate::{auth::GrantHold, connection_limit::ConnectionPlace, metrics::Metrics};

pub struct Client {
    pub peer: SocketAddr,
    pub transport: Transport,
    /// `None` on the direct listener.
    pub lease: Option<GrantHold>,
    pub since: Instant,
    pub greeting: Option<Greeting>,
    /// What an agent has last said of its host.
    pub report: Option<Arc<HostReport>>,
    pub place: Arc<ConnectionPlace>,
}

/// What is kept of a hello.
#[derive(Debug)]
pub struct Greeting {
    pub hostname: Box<str>,
    pub version: Box<str>,
    pub syncer: SyncerType,
    is_agent: bool,
    reads_modern_keys: bool,
    pub answers_flows: bool,
    pub connection_id: u64,
    pub needs: FelixNeeds,
    /// Whether the operator has granted its host the whole stream.
    pub is_exempt: bool,
}

/// `3.N` for N below 100, so that hosts cannot make up labels without end.
fn minor_version(version: Option<&str>) -> String {
    let minor =
        version.and_then(|version| version.trim_start_matches('v').strip_prefix("3.")?.split('.').next()?.parse().ok());
    minor.filter(|minor: &u8| *minor < 100).map_or("unknown".to_owned(), |minor| format!("3.{minor}"))
}

impl Greeting {
    fn count_host(&self, felix_version: Option<&str>, metrics: &Metrics, change: i64) {
        if self.syncer == SyncerType::Felix {
            metrics.hosts.get_or_create(&[("felix", minor_version(felix_version))]).inc_by(change);
        }
    }
}

impl Client {
    pub fn user(&self) -> Option<&str> {
        self.lease.as_ref().map(|lease| lease.grant.caller.identity.name.as_str())
    }

    pub fn is_agent(&self) -> bool {
        self.greeting.as_ref().is_some_and(|greeting| greeting.is_agent)
    }

    pub fn is_exempt(&self) -> bool {
        self.greeting.as_ref().is_some_and(|greeting| greeting.is_exempt)
    }

    pub fn felix_version(&self) -> Option<&str> {
        if self.is_agent() {
            self.report.as_ref()?.felix_version.as_deref()
        } else {
            Some(&self.greeting.as_ref()?.version)
        }
    }

    pub fn is_revoked(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.grant.is_revoked())
    }

    pub fn listener(&self) -> &'static str {
        if self.transport == Transport::WebSocket { "tunnel" } else { "direct" }
    }

    /// Keeps what the hello says, and adds the client to the gauges. `exempts` is asked about the name under which
    /// the host was enrolled, if there is one.
    pub fn greet(&mut self, hello: &ClientHello, exempts: impl FnOnce(&str) -> bool, metrics: &Metrics) {
        let enrolled = self.lease.as_ref().and_then(|lease| lease.grant.host());
        let is_exempt = exempts(enrolled.unwrap_or(&hello.hostname));
        debug!(peer = %self.peer, host = hello.hostname, version = hello.version, "a stream opened");
        self.greeting = Some(Greeting {
            hostname: hello.hostname.as_str().into(),
            version: hello.version.as_str().into(),
            syncer: hello.syncer,
            is_agent: hello.stages_resyncs,
            reads_modern_keys: hello.supports_modern_policy_keys,
            answers_flows: hello.answers_flows,
            connection_id: hello.connection_id,
            needs: hello.felix_needs(),
            is_exempt,
        });
        self.count(metrics, 1);
    }

    /// Each gauge goes up before it goes down, so that no scrape misses the host.
    pub fn set_report(&mut self, report: &Arc<HostReport>, metrics: &Metrics) {
        let before = self.report.replace(report.clone());
        let Some(greeting) = &self.greeting else { return };
        fn counted(report: &HostReport) -> impl PartialEq {
            (report.faults, report.firewall, report.not_counting, &report.newly_denied)
        }
        if before.as_deref().map(counted) != Some(counted(report)) {
            metrics.count_report(report, 1);
            if let Some(before) = &before {
                metrics.count_report(before, -1);
            }
        }
        let version_before = before.as_ref().and_then(|before| before.felix_version.as_deref());
        if greeting.is_agent && version_before != report.felix_version.as_deref() {
            greeting.count_host(report.felix_version.as_deref(), metrics, 1);
            greeting.count_host(version_before, metrics, -1);
        }
        if before.and_then(|before| before.faults) != report.faults {
            let names = Vec::from_iter(report.faults.unwrap_or_default().iter().map(Fault::name));
            debug!(peer = %self.peer, host = &*greeting.hostname, faults = names.join(","), "a host's faults changed");
        }
    }

    /// Adds the client to the gauges, or with a `change` of -1 takes it out.
    pub fn count(&self, metrics: &Metrics, change: i64) {
        let Some(greeting) = &self.greeting else { return };
        let felix = if greeting.reads_modern_keys { "modern" } else { "legacy" };
        let client = if greeting.is_agent { "agent" } else { felix };
        let labels = [("listener", self.listener()), ("client", client), ("syncer", greeting.syncer.name())];
        metrics.streams.get_or_create(&labels).inc_by(change);
        greeting.count_host(self.felix_version(), metrics, change);
        if let Some(report) = &self.report {
            metrics.count_report(report, change);
        }
    }
}
