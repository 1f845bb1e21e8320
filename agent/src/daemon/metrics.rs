//! The agent's metrics. They show its state, and nothing reads them back.

use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::{Metric, Registry},
};
use serval_protocol::{feed::Received, freshness::Grounds, message::SyncerType};
use serval_relay::{Local, Report};
use serval_report::{Exposure, Fault, Faults};

use super::policy::{HostPolicy, is_refusal};

type Label = [(&'static str, &'static str); 1];

pub struct AgentMetrics {
    clients: Gauge,
    pub clients_closed: Family<Label, Counter>,
    in_sync: Family<Label, Gauge>,
    staleness: Family<Label, Gauge>,
    refused: Gauge,
    store_keys: Family<Label, Gauge>,
    store_digest: Family<Label, Gauge>,
    failures: Family<Label, Counter>,
    events: Family<Label, Counter>,
    older_views_taken: Counter,
    large_deletions: Counter,
    beacon: Gauge,
    enforcing: Gauge,
    faults: Family<Label, Gauge>,
    exposure: Family<Label, Gauge>,
    copy_unconfirmed: Gauge,
    copy_failing: Gauge,
    copy_bytes: Counter,
    registry: Registry,
}

impl AgentMetrics {
    pub fn new() -> Self {
        fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
            let metric = M::default();
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("serval_agent");
        let to = &mut registry;
        Self {
            clients: add(to, "clients", "Connections from Felix and the like"),
            clients_closed: add(to, "clients_closed", "Such connections that ended, by reason"),
            in_sync: add(to, "in_sync", "Whether there is a tunnel that is in sync"),
            staleness: add(to, "staleness_seconds", "The time since the store was known to match Typha"),
            refused: add(
                to,
                "refused",
                "Whether the gateway's last answer was a 401, a 403 or a refusal of the host's name",
            ),
            store_keys: add(to, "store_keys", "Keys in the store"),
            store_digest: add(to, "store_digest", "The first 48 bits of the store's digest"),
            failures: add(to, "tunnel_failures", "Tunnels that were lost or could not be opened"),
            events: add(to, "tunnel_events", "Resumes, stale replicas left, replicas seen behind, and restores"),
            older_views_taken: add(to, "older_views_taken", "Views that may be older and were taken after the wait"),
            large_deletions: add(to, "large_deletions", "Resyncs that deleted a large share of the store"),
            beacon: add(to, "beacon_timestamp_seconds", "The time in the beacon that the store holds, or 0"),
            enforcing: add(to, "enforcing", "Whether the host has no fault"),
            faults: add(to, "faults", "Whether this fault keeps the host from enforcing its policy"),
            exposure: add(to, "exposure", "Whether the host is open, partly closed, closed or unchecked"),
            copy_unconfirmed: add(to, "stored_copy_unconfirmed", "Whether the store is from disk, and unconfirmed"),
            copy_failing: add(to, "stored_copy_failing", "Whether the last write of the stored copy failed"),
            copy_bytes: add(to, "stored_copy_written_bytes", "Bytes of stored copies that were written"),
            registry,
        }
    }

    pub fn record(&self, syncer: SyncerType, report: Report<'_>) {
        let label = [("syncer", syncer.name())];
        let count = |event| _ = self.events.get_or_create(&[("event", event)]).inc();
        match report {
            Report::InSync { .. } => _ = self.in_sync.get_or_create(&label).set(1),
            Report::Lost(error) => {
                let reason = if is_refusal(error) { "refused" } else { "outage" };
                self.failures.get_or_create(&[("reason", reason)]).inc();
                self.in_sync.get_or_create(&label).set(0);
            }
            Report::Changed(publisher, _) => {
                self.store_keys.get_or_create(&label).set(publisher.store().map_or(0, |store| store.len() as i64));
                self.store_digest.get_or_create(&label).set(publisher.digest().map_or(0, |digest| digest.short()));
                if syncer == SyncerType::Felix {
                    self.beacon.set(publisher.evidence().beacon.map_or(0, |beacon| beacon.time as i64));
                }
            }
            Report::LeftStale => count("left_stale"),
            Report::Received(Received { is_resumed, is_behind, resync, .. }) => {
                let grounds = resync.map(|resync| resync.grounds);
                let events =
                    [("resumed", is_resumed), ("behind", is_behind), ("restored", grounds == Some(Grounds::Restored))];
                events.into_iter().filter(|(_, is_so)| *is_so).for_each(|(event, _)| count(event));
                self.older_views_taken.inc_by((grounds == Some(Grounds::WaitedOut)).into());
                self.large_deletions.inc_by(resync.is_some_and(|resync| resync.is_large_deletion()).into());
            }
            _ => {}
        }
    }

    pub fn set_health(&self, faults: Faults, exposure: Exposure) {
        for each in Exposure::ALL {
            self.exposure.get_or_create(&[("exposure", each.name())]).set((each == exposure).into());
        }
        self.enforcing.set(faults.is_empty().into());
        for fault in Fault::ALL {
            self.faults.get_or_create(&[("fault", fault.name())]).set(faults.contains(*fault).into());
        }
    }

    /// Sets the gauges that no event sets, and prints all.
    pub fn render(&self, policy: &HostPolicy, local: &Local, clients: u64) -> Option<String> {
        for syncer in SyncerType::ALL {
            let since_contact = local.hub(syncer).contact().map(|contact| contact.elapsed());
            if let Some(staleness) = if syncer == SyncerType::Felix { policy.staleness() } else { since_contact } {
                self.staleness.get_or_create(&[("syncer", syncer.name())]).set(staleness.as_secs() as i64);
            }
        }
        self.clients.set(clients as i64);
        self.refused.set(policy.tunnel().is_refused.into());
        self.copy_unconfirmed.set(policy.unconfirmed_copy().is_some().into());
        let copy = policy.condition().clone();
        self.copy_failing.set(copy.failure.is_some().into());
        self.copy_bytes.inner().store(copy.bytes_written, Relaxed);
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).ok().map(|()| text)
    }
}
