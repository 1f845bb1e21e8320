//! Who is at the other end of a stream: what only logs, metrics and the list of hosts need.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use serde::Serialize;
use serval_protocol::{
    message::{ClientHello, SyncerType},
    websocket::Transport,
};

use crate::{auth::Grant, metrics::Metrics, quota::Permit};

pub struct Client {
    pub peer: SocketAddr,
    pub transport: Transport,
    /// `None` on the direct listener.
    pub grant: Option<Arc<Grant>>,
    pub since: Instant,
    pub greeting: Option<Greeting>,
    pub _permit: Permit,
}

/// What is kept of a hello.
#[derive(Debug)]
pub struct Greeting {
    pub hostname: Box<str>,
    pub version: Box<str>,
    syncer: SyncerType,
    /// `agent`, or for a Felix the newest policy keys that it reads: `modern` or `legacy`.
    client: &'static str,
    /// What an agent has said of its Felix.
    felix_version: Option<Box<str>>,
}

/// One line of `GET /hosts`. Its text is the host's own word, but for `identity` and `peer`.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Host {
    hostname: Box<str>,
    identity: Option<String>,
    peer: SocketAddr,
    listener: &'static str,
    syncer: &'static str,
    agent_version: Option<Box<str>>,
    felix_version: Option<Box<str>>,
    connected_since: u64,
    in_sync: bool,
    lag_seconds: f64,
}

impl Greeting {
    pub fn new(hello: &ClientHello) -> Self {
        let client = match (hello.stages_resyncs, hello.supports_modern_policy_keys) {
            (true, _) => "agent",
            (false, true) => "modern",
            (false, false) => "legacy",
        };
        let (hostname, version) = (hello.hostname.as_str().into(), hello.version.as_str().into());
        Self { hostname, version, syncer: hello.syncer, client, felix_version: None }
    }

    fn felix_version(&self) -> Option<&str> {
        if self.client == "agent" { self.felix_version.as_deref() } else { Some(&self.version) }
    }
}

/// `3.N` for N below 100, so that hosts cannot make up labels without end.
fn minor_version(version: Option<&str>) -> String {
    let minor =
        version.and_then(|version| version.trim_start_matches('v').strip_prefix("3.")?.split('.').next()?.parse().ok());
    minor.filter(|minor: &u8| *minor < 100).map_or("unknown".to_owned(), |minor| format!("3.{minor}"))
}

impl Client {
    pub fn user(&self) -> Option<&str> {
        self.grant.as_ref().map(|grant| grant.identity.name.as_str())
    }

    /// Only an agent moves without Felix noticing.
    pub fn is_agent(&self) -> bool {
        self.greeting.as_ref().is_some_and(|greeting| greeting.client == "agent")
    }

    pub fn is_revoked(&self) -> bool {
        self.grant.as_ref().is_some_and(|grant| grant.is_revoked())
    }

    fn listener(&self) -> &'static str {
        if self.transport == Transport::WebSocket { "tunnel" } else { "direct" }
    }

    /// Adds it to the gauges, or with -1 takes it out.
    pub fn count(&self, metrics: &Metrics, change: i64) {
        let Some(greeting) = &self.greeting else { return };
        let labels = [("listener", self.listener()), ("client", greeting.client), ("syncer", greeting.syncer.name())];
        metrics.streams.get_or_create(&labels).inc_by(change);
        if greeting.syncer == SyncerType::Felix {
            metrics.hosts.get_or_create(&[("felix", minor_version(greeting.felix_version()))]).inc_by(change);
        }
    }

    pub fn set_felix_version(&mut self, version: Box<str>, metrics: &Metrics) {
        self.count(metrics, -1);
        if let Some(greeting) = &mut self.greeting {
            greeting.felix_version = Some(version);
        }
        self.count(metrics, 1);
    }

    /// `None` before the hello.
    pub fn describe(&self, in_sync: bool, lag: Duration) -> Option<Host> {
        let (greeting, now) = (self.greeting.as_ref()?, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        Some(Host {
            hostname: greeting.hostname.clone(),
            identity: self.user().map(str::to_owned),
            peer: self.peer,
            listener: self.listener(),
            syncer: greeting.syncer.name(),
            agent_version: self.is_agent().then(|| greeting.version.clone()),
            felix_version: greeting.felix_version().map(Into::into),
            connected_since: now.saturating_sub(self.since.elapsed()).as_secs(),
            in_sync,
            lag_seconds: lag.as_secs_f64(),
        })
    }
}
