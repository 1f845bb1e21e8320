//! Every metric. Label values come from closed sets or from the cluster, never from a peer.

mod denials;
mod typha;

use std::{collections::BTreeMap, net::SocketAddr};

pub use denials::DenialTotals;
use denials::{DenialClaims, GaugesByPolicy};
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use serval_report::{Fault, FirewallState, HostReport};
use typha::Summaries;
pub use typha::{Sample, TyphaSummary};

use crate::refusals::{RefusalKind, Refusals, warn_if};

pub type Labels<const N: usize> = [(&'static str, &'static str); N];
type RouteAndStatus = (Labels<1>, [(&'static str, u16); 1]);
type Histograms = Family<Labels<1>, Histogram, fn() -> Histogram>;

/// From a millisecond to a minute.
fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.5, 13))
}

/// Every fault is there from the start, so that an alert sees a series rise from 0.
fn no_faults() -> Family<Labels<1>, Gauge> {
    let gauges = Family::<_, Gauge>::default();
    for fault in Fault::ALL {
        gauges.get_or_create(&[("fault", fault.name())]).set(0);
    }
    gauges
}

macro_rules! metrics {
    ($($(#[doc = $help:literal])+ $name:ident: $kind:ty $(= $new:expr)?,)*) => {
        pub struct Metrics {
            $($(#[doc = $help])+ pub $name: $kind,)*
            pub summaries: Summaries,
            /// The refusals that the log has yet to summarize.
            pub refusals: Refusals,
            pub denial_claims: DenialClaims,
            registry: Registry,
        }

        impl Metrics {
            pub fn new() -> Self {
                let mut registry = Registry::with_prefix("serval");
                $(
                    let $name: $kind = metrics!(@new $($new)?);
                    let help = concat!($($help),+).trim().trim_end_matches('.');
                    registry.register(stringify!($name), help, $name.clone());
                )*
                Self {
                    $($name,)*
                    summaries: Summaries::default(),
                    refusals: Refusals::default(),
                    denial_claims: DenialClaims::default(),
                    registry,
                }
            }
        }
    };
    (@new) => { Default::default() };
    (@new $new:expr) => { $new };
}

metrics! {
    /// The gateway's version.
    build_info: Family<Labels<1>, Gauge>,
    /// The driver that carries streams, and why.
    io_driver_info: Family<Labels<2>, Gauge>,
    /// When each of the gateway's own certificates expires.
    certificate_expiry_timestamp_seconds: Family<Labels<1>, Gauge>,
    /// Open client connections of every kind.
    connections: Gauge,
    /// The most client connections that are accepted.
    connection_limit: Gauge,
    /// Connections that were closed before a request or a stream.
    connections_rejected: Family<Labels<1>, Counter>,
    /// Connections that were closed at the limit, to make room for a user who held fewer.
    connections_displaced: Counter,
    /// The memory that the replica plans with.
    memory_budget_bytes: Gauge,
    /// The size of each part of the budget that HTTP takes.
    memory_share_bytes: Family<Labels<1>, Gauge>,
    /// How much of each such part is reserved.
    memory_reserved_bytes: Family<Labels<1>, Gauge>,
    /// Times that such a part had no room.
    memory_refusals: Family<Labels<1>, Counter>,
    /// Failures to accept, mostly for lack of descriptors.
    accept_errors: Counter,
    /// Streams past their hello, by listener, kind of client and syncer.
    streams: Family<Labels<3>, Gauge>,
    /// Felix streams, by Felix's minor version.
    hosts: Family<[(&'static str, String); 1], Gauge>,
    /// Streams whose agent reports a fault that keeps its host from enforcing policy, by fault.
    host_faults: Family<Labels<1>, Gauge> = no_faults(),
    /// Streams whose agent says how exposed its host is, by that exposure.
    host_exposure: Family<Labels<1>, Gauge>,
    /// Streams whose host was closed, and has ceased to be so within the last hour.
    hosts_opened: Gauge,
    /// Streams whose host is denying connections that used to succeed, by the policy that denies them.
    hosts_newly_denying: GaugesByPolicy,
    /// The flows that those hosts are denying.
    newly_denied_flows: GaugesByPolicy,
    /// Streams whose agent says that its host does not count connections.
    hosts_not_counting: Gauge,
    /// Streams that were opened.
    streams_opened: Counter,
    /// Streams that got their first view, by resume or by snapshot.
    joins: Family<Labels<1>, Counter>,
    /// Streams that wait for their turn at a snapshot.
    joins_waiting: Gauge,
    /// TLS handshakes, by whether they were full or resumed.
    handshakes: Family<Labels<1>, Counter>,
    /// Other replicas that answered in the last round of rebalancing.
    peers: Gauge,
    /// Streams on each worker.
    worker_streams: Family<[(&'static str, usize); 1], Gauge>,
    /// Streams that ended, by reason.
    streams_closed: Family<Labels<1>, Counter>,
    /// Streams that reached InSync.
    streams_synced: Counter,
    /// Updates handed to streams, snapshots included.
    updates_delivered: Counter,
    /// Bytes sent on streams, after encryption.
    stream_sent_bytes: Counter,
    /// The round trip of pings on streams.
    ping_seconds: Histogram = seconds(),
    /// Connections to Typha that got a hello.
    upstream_connections: Family<Labels<1>, Counter>,
    /// Connections to Typha that were lost or could not be made.
    upstream_failures: Family<Labels<1>, Counter>,
    /// Whether there is a connection to Typha that is in sync.
    upstream_in_sync: Family<Labels<1>, Gauge>,
    /// When Typha was last heard from while in sync.
    upstream_last_contact_timestamp_seconds: Family<Labels<1>, Gauge>,
    /// Updates received from Typha.
    updates_received: Family<Labels<1>, Counter>,
    /// Updates from Typha that changed nothing.
    updates_skipped: Family<Labels<1>, Counter>,
    /// Views from Typha that were refused, because they could go back in time.
    upstream_behind: Family<Labels<1>, Counter>,
    /// Views that were taken although their revisions went back, because the beacon showed a restore.
    restores_followed: Counter,
    /// Views that may be older and were taken after the wait, because no beacon could tell.
    older_views_taken: Counter,
    /// Resyncs that deleted a large share of the store.
    large_deletions: Counter,
    /// The time in the beacon that the store holds, or 0 if it has none.
    beacon_timestamp_seconds: Gauge,
    /// Whether the beacon has stood still for so long that other Typhas are being tried.
    beacon_overdue: Gauge,
    /// The size of the last snapshot, raw and compressed.
    snapshot_bytes: Family<Labels<2>, Gauge>,
    /// The first 48 bits of the store's digest. Replicas and agents that agree on it hold the same.
    store_digest: Family<Labels<1>, Gauge>,
    /// Keys in the store.
    store_keys: Family<Labels<1>, Gauge>,
    /// Changes of Typha's policy key format.
    key_format_changes: Counter,
    /// Snapshots, merged backlogs and large differences that were encoded.
    catchups_built: Family<Labels<2>, Counter>,
    /// Hosts whose scope is being followed.
    scope_hosts: Gauge,
    /// Groups of those hosts that have the same needs.
    scope_classes: Gauge,
    /// The memory of the updates that are kept so that the backlogs of slow hosts with a scope can be merged.
    scope_history_bytes: Gauge,
    /// Keys that are in every scope.
    scope_base_keys: Gauge,
    /// Selectors, port names and Services that the rules of those hosts name.
    scope_selectors: Gauge,
    /// About what the index of scopes takes in memory.
    scope_index_bytes: Gauge,
    /// The keys in a host's scope when it joins.
    scope_keys: Histogram = Histogram::new(exponential_buckets(16.0, 2.0, 16)),
    /// Keys that make some scope wider than its rules call for, by reason.
    scope_fallbacks: Family<Labels<1>, Gauge>,
    /// The time to work out whom a batch from Typha concerns, with its wait.
    scope_delay_seconds: Histogram = seconds(),
    /// HTTP requests, by route class and status.
    requests: Family<RouteAndStatus, Counter>,
    /// The time to a response's head, by route class.
    request_seconds: Histograms = Family::new_with_constructor(seconds),
    /// HTTP requests whose response has not ended, by route class.
    requests_in_flight: Family<Labels<1>, Gauge>,
    /// Requests to the API server about a caller, by kind and result.
    reviews: Family<Labels<2>, Counter>,
    /// Proofs of admission that hosts have shown, by result.
    proofs: Family<Labels<1>, Counter>,
    /// Tunnels that were opened for a remembered or proven credential while the API server could not be asked.
    outage_admissions: Counter,
    /// Whether the hosts' service accounts are being watched, which makes a revocation immediate.
    account_watch_up: Gauge,
}

impl Metrics {
    /// Everything, in OpenMetrics text.
    pub fn render(&self) -> String {
        let mut text = String::new();
        let written =
            typha::render(self, &mut text).and(prometheus_client::encoding::text::encode(&mut text, &self.registry));
        written.expect("a String takes every write");
        text
    }

    pub fn rejected(&self, reason: &'static str) {
        self.connections_rejected.get_or_create(&[("reason", reason)]).inc();
    }

    /// Counts a connection that is closed before a request or a stream, and logs `why` unless that is a repeat.
    pub fn turned_away(&self, peer: SocketAddr, reason: &'static str, why: &str) {
        self.rejected(reason);
        let is_news = self.refusals.is_news(RefusalKind::Connection { reason }, peer.ip(), why);
        warn_if!(is_news, %peer, reason, "closed a connection: {why}");
    }

    /// Adds a stream with this report to the gauges, or with a `change` of -1 takes it out.
    pub fn count_report(&self, report: &HostReport, change: i64) {
        for fault in report.faults.unwrap_or_default().iter() {
            self.host_faults.get_or_create(&[("fault", fault.name())]).inc_by(change);
        }
        if let Some(FirewallState { exposure, opened, .. }) = report.firewall {
            self.host_exposure.get_or_create(&[("exposure", exposure.name())]).inc_by(change);
            self.hosts_opened.inc_by(change * i64::from(opened));
        }
        self.hosts_not_counting.inc_by(change * i64::from(report.not_counting));
        self.denial_claims.count(&report.newly_denied, change);
    }

    /// The keys become labels as they are.
    pub fn show_denials(&self, totals: BTreeMap<String, DenialTotals>) {
        self.denial_claims.show(totals, &self.hosts_newly_denying, &self.newly_denied_flows);
    }

    pub fn certificate(&self, name: &'static str, keys: &serval_tls::KeyPair) {
        self.certificate_expiry_timestamp_seconds.get_or_create(&[("certificate", name)]).set(keys.not_after());
    }
}
