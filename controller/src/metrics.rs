//! The controller's Prometheus metrics. Every label comes from a closed set, but for a bounded number of objects' names.

use std::time::Duration;

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use serval_fleet::discarded::DiscardedList;
use serval_k8s::api::{Verb, WriteReport};

type Labels<const N: usize> = [(&'static str, &'static str); N];

pub struct Metrics {
    registry: Registry,
    pub leader: Gauge,
    pub reaches_lease: Gauge,
    degraded: Gauge,
    /// A family, so that an unknown count is absent rather than zero.
    hosts: Family<Labels<0>, Gauge>,
    discarded: Family<[(&'static str, String); 2], Gauge>,
    claims: Family<Labels<1>, Counter>,
    pub group_hosts_removed: Counter,
    reconciles: Family<Labels<1>, Counter>,
    reconcile_seconds: Histogram,
    writes: Family<Labels<3>, Counter>,
    write_seconds: Family<Labels<1>, Histogram>,
}

fn histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 4.0, 8))
}

impl Default for Metrics {
    fn default() -> Self {
        let mut metrics = Self {
            registry: Registry::with_prefix("serval_controller"),
            leader: Gauge::default(),
            reaches_lease: Gauge::default(),
            degraded: Gauge::default(),
            hosts: Family::default(),
            discarded: Family::default(),
            claims: Family::default(),
            group_hosts_removed: Counter::default(),
            reconciles: Family::default(),
            reconcile_seconds: histogram(),
            writes: Family::default(),
            write_seconds: Family::new_with_constructor(histogram),
        };
        let registry = &mut metrics.registry;
        registry.register("leader", "Whether this process holds the Lease", metrics.leader.clone());
        registry.register(
            "lease_reachable",
            "Whether the last look at the Lease worked",
            metrics.reaches_lease.clone(),
        );
        registry.register("degraded", "Whether the last pass found something to mend", metrics.degraded.clone());
        registry.register("hosts", "Labelled HostEndpoints", metrics.hosts.clone());
        registry.register("discarded_objects", "Objects in the API that Typha discards", metrics.discarded.clone());
        registry.register("group_claims", "Machines' claims on groups, by result", metrics.claims.clone());
        registry.register(
            "group_hosts_removed",
            "Hosts of ephemeral groups that were removed",
            metrics.group_hosts_removed.clone(),
        );
        registry.register("reconciles", "Passes, by result", metrics.reconciles.clone());
        registry.register("reconcile_duration_seconds", "The time of one pass", metrics.reconcile_seconds.clone());
        registry.register("writes", "Writes to the API server, by kind, verb and result", metrics.writes.clone());
        registry.register("write_duration_seconds", "The time of one write, by kind", metrics.write_seconds.clone());
        metrics
    }
}

impl Metrics {
    pub fn reconciled(&self, result: &'static str, took: Duration) {
        self.reconciles.get_or_create(&[("result", result)]).inc();
        self.reconcile_seconds.observe(took.as_secs_f64());
    }

    pub fn claimed(&self, result: &'static str) {
        self.claims.get_or_create(&[("result", result)]).inc();
    }

    pub fn observe(&self, hosts: Option<i64>, is_degraded: bool) {
        self.hosts.clear();
        if let Some(hosts) = hosts {
            self.hosts.get_or_create(&[]).set(hosts);
        }
        self.degraded.set(is_degraded.into());
    }

    /// The series with no kind and no name counts those that are not named.
    pub fn discarded(&self, list: &DiscardedList) {
        self.discarded.clear();
        let named = list.objects.iter().map(|named| (&*named.kind, &*named.name, 1));
        for (kind, name, count) in named.chain([("", "", list.more as i64)]) {
            self.discarded.get_or_create(&[("kind", kind.to_owned()), ("name", name.to_owned())]).set(count);
        }
    }

    pub fn stand_by(&self) {
        self.discarded.clear();
        self.leader.set(0);
        self.observe(None, false);
    }

    pub fn wrote(&self, WriteReport { kind, verb, result, took }: WriteReport) {
        let verb = match verb {
            Verb::Apply => "apply",
            Verb::Create | Verb::Token => "create",
            Verb::Replace | Verb::Merge => "update",
            Verb::Scale => "scale",
            Verb::Status | Verb::MergeStatus | Verb::Approval => "status",
            Verb::Delete => "delete",
        };
        self.writes.get_or_create(&[("kind", kind.name), ("verb", verb), ("result", result)]).inc();
        self.write_seconds.get_or_create(&[("kind", kind.name)]).observe(took.as_secs_f64());
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("writing to a String cannot fail");
        text
    }
}
