//! The agent's metrics. They show its state, and nothing reads them back.

use prometheus_client::{
    encoding::text,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::{Metric, Registry},
};
use serval_protocol::{feed::Received, freshness::ResyncGrounds, message::SyncerType};
use serval_relay::{HubEvent, LocalServer};
use serval_report::{Exposure, Fault, HostReport};

use super::policy::{HostPolicy, is_refusal};
use crate::status::FlowStatus;

type Label = [(&'static str, &'static str); 1];

const PREFIX: &str = "serval_agent";

/// Those that events set. The others are read off the agent's state for each scrape.
pub struct AgentMetrics {
    pub clients_closed: Family<Label, Counter>,
    pub connections: Family<Label, Counter>,
    pub connections_lost: Counter,
    pub connections_ended: Counter,
    pub connections_undecided: Gauge,
    pub sweeps: Counter,
    pub sweep_held_up: Gauge,
    pub log_records_sent: Counter,
    pub log_records_lost: Counter,
    pub log_spool_bytes: Gauge,
    in_sync: Family<Label, Gauge>,
    store_keys: Family<Label, Gauge>,
    store_digest: Family<Label, Gauge>,
    failures: Family<Label, Counter>,
    events: Family<Label, Counter>,
    older_views_taken: Counter,
    large_deletions: Counter,
    beacon: Gauge,
    registry: Registry,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

impl AgentMetrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix(PREFIX);
        let to = &mut registry;
        Self {
            clients_closed: add(to, "clients_closed", "Connections from Felix and the like that ended, by reason"),
            connections: add(to, "connections", "New connections that the kernel allowed, and attempts that it denied"),
            connections_lost: add(to, "connections_lost", "Connections that the kernel or the history had no room for"),
            connections_ended: add(
                to,
                "connections_ended",
                "Open connections that were ended because policy denies them",
            ),
            connections_undecided: add(to, "connections_undecided", "Open connections that policy may or may not deny"),
            sweeps: add(to, "sweeps", "Times that the open connections were listed and judged"),
            sweep_held_up: add(to, "sweep_held_up", "Whether something keeps denied connections from being ended"),
            log_records_sent: add(to, "log_records_sent", "Log records that the receiver has accepted"),
            log_records_lost: add(to, "log_records_lost", "Log records that found no room, or were refused for good"),
            log_spool_bytes: add(to, "log_spool_bytes", "The size on disk of the log records that wait"),
            in_sync: add(to, "in_sync", "Whether there is a tunnel that is in sync"),
            store_keys: add(to, "store_keys", "Keys in the store"),
            store_digest: add(to, "store_digest", "The first 48 bits of the store's digest"),
            failures: add(to, "tunnel_failures", "Tunnels that were lost or could not be opened"),
            events: add(to, "tunnel_events", "Resumes, stale replicas left, replicas seen behind, and restores"),
            older_views_taken: add(to, "older_views_taken", "Views that may be older and were taken after the wait"),
            large_deletions: add(to, "large_deletions", "Resyncs that deleted a large share of the store"),
            beacon: add(to, "beacon_timestamp_seconds", "The time in the beacon that the store holds, or 0"),
            registry,
        }
    }

    pub fn record(&self, syncer: SyncerType, report: HubEvent<'_>) {
        let label = [("syncer", syncer.name())];
        let count = |event| _ = self.events.get_or_create(&[("event", event)]).inc();
        match report {
            HubEvent::InSync { .. } => _ = self.in_sync.get_or_create(&label).set(1),
            HubEvent::Lost(error) => {
                let reason = if is_refusal(error) { "refused" } else { "outage" };
                self.failures.get_or_create(&[("reason", reason)]).inc();
                self.in_sync.get_or_create(&label).set(0);
            }
            HubEvent::Changed(publisher, _) => {
                self.store_keys.get_or_create(&label).set(publisher.store().map_or(0, |store| store.len() as i64));
                self.store_digest.get_or_create(&label).set(publisher.digest().map_or(0, |digest| digest.short()));
                if syncer == SyncerType::Felix {
                    self.beacon.set(publisher.evidence().beacon.map_or(0, |beacon| beacon.time as i64));
                }
            }
            HubEvent::LeftStale => count("left_stale"),
            HubEvent::Received(Received { is_resumed, is_behind, resync, .. }) => {
                let grounds = resync.map(|resync| resync.grounds);
                let events = [
                    ("resumed", is_resumed),
                    ("behind", is_behind),
                    ("restored", grounds == Some(ResyncGrounds::Restored)),
                ];
                events.into_iter().filter(|(_, is_so)| *is_so).for_each(|(event, _)| count(event));
                self.older_views_taken.inc_by((grounds == Some(ResyncGrounds::WaitedOut)).into());
                self.large_deletions.inc_by(resync.is_some_and(|resync| resync.is_large_deletion()).into());
            }
            _ => {}
        }
    }

    /// `report` is that of the last look at the host.
    pub fn render(
        &self,
        policy: &HostPolicy,
        local: &LocalServer,
        report: &HostReport,
        clients: u64,
        flows: &FlowStatus,
    ) -> Option<String> {
        let mut registry = Registry::with_prefix(PREFIX);
        let to = &mut registry;
        let faults = report.faults.unwrap_or_default();
        let copy = policy.condition().clone();
        let is_refused = policy.tunnel().is_refused;
        let is_unconfirmed = policy.unconfirmed_copy().is_some();
        for (name, help, is_so) in [
            (
                "refused",
                "Whether the gateway's last answer was a 401, a 403 or a refusal of the host's name",
                is_refused,
            ),
            ("enforcing", "Whether the host has no fault", faults.is_empty()),
            ("stored_copy_unconfirmed", "Whether the store is from disk, and unconfirmed", is_unconfirmed),
            ("stored_copy_failing", "Whether the last write of the stored copy failed", copy.failure.is_some()),
            ("counting", "Whether the host's connections are being counted", flows.not_counting.is_none()),
        ] {
            add::<Gauge>(to, name, help).set(is_so.into());
        }
        add::<Gauge>(to, "clients", "Connections from Felix and the like").set(clients as i64);
        add::<Gauge>(to, "history_flows", "Flows in the history").set(flows.flows as i64);
        let gauges: Family<[(&str, String); 1], Gauge> =
            add(to, "newly_denied_flows", "Flows that used to succeed and are being denied, by policy");
        for (policy, flows) in &flows.newly_denied.0 {
            gauges.get_or_create(&[("policy", policy.clone())]).set((*flows).into());
        }
        let written: Counter = add(to, "stored_copy_written_bytes", "Bytes of stored copies that were written");
        written.inc_by(copy.bytes_written);

        let gauges: Family<Label, Gauge> =
            add(to, "staleness_seconds", "The time since the store was known to match Typha");
        for syncer in SyncerType::ALL {
            let since_contact = local.hub(syncer).contact().map(|contact| contact.elapsed());
            if let Some(staleness) = if syncer == SyncerType::Felix { policy.staleness() } else { since_contact } {
                gauges.get_or_create(&[("syncer", syncer.name())]).set(staleness.as_secs() as i64);
            }
        }
        let gauges: Family<Label, Gauge> =
            add(to, "faults", "Whether this fault keeps the host from enforcing its policy");
        for fault in Fault::ALL {
            gauges.get_or_create(&[("fault", fault.name())]).set(faults.contains(*fault).into());
        }
        let gauges: Family<Label, Gauge> =
            add(to, "exposure", "Whether the host is open, partly closed, closed or unchecked");
        let exposure = report.firewall.unwrap_or_default().exposure;
        for each in Exposure::ALL {
            gauges.get_or_create(&[("exposure", each.name())]).set((each == exposure).into());
        }
        let mut page = String::new();
        text::encode_registry(&mut page, &self.registry).ok()?;
        text::encode(&mut page, &registry).ok().map(|()| page)
    }
}
