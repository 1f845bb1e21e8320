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
    registry::{Metric, Registry},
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
    pub removals: Counter,
    reconciles: Family<Labels<1>, Counter>,
    reconcile_seconds: Histogram,
    writes: Family<Labels<3>, Counter>,
    write_seconds: Family<Labels<1>, Histogram>,
}

fn histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 4.0, 8))
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("serval_controller");
        let to = &mut registry;
        Self {
            leader: add(to, "leader", "Whether this process holds the Lease", Gauge::default()),
            reaches_lease: add(to, "lease_reachable", "Whether the last look at the Lease worked", Gauge::default()),
            degraded: add(to, "degraded", "Whether the last pass found something to mend", Gauge::default()),
            hosts: add(to, "hosts", "Labelled HostEndpoints", Family::default()),
            discarded: add(to, "discarded_objects", "Objects in the API that Typha discards", Family::default()),
            claims: add(to, "group_claims", "Machines' claims on groups, by result", Family::default()),
            removals: add(to, "group_hosts_removed", "Hosts of ephemeral groups that were removed", Counter::default()),
            reconciles: add(to, "reconciles", "Passes, by result", Family::default()),
            reconcile_seconds: add(to, "reconcile_duration_seconds", "The time of one pass", histogram()),
            writes: add(to, "writes", "Writes to the API server, by kind, verb and result", Family::default()),
            write_seconds: add(
                to,
                "write_duration_seconds",
                "The time of one write, by kind",
                Family::new_with_constructor(histogram),
            ),
            registry,
        }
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
