//! How current the agent's stores are, and why a tunnel is missing.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use serval_net::tunnel::Refused;
use serval_protocol::{client::ClientError, limits::STALE_AFTER, message::SyncerType};
use serval_relay::Report;

use super::policy::HostPolicy;
use crate::machine::clock;

pub struct SyncState {
    tunnels: [Mutex<TunnelState>; SyncerType::ALL.len()],
    policy: Arc<HostPolicy>,
}

#[derive(Default)]
struct TunnelState {
    /// The gateway's last in-sync contact with Typha, as far as it has reached this host.
    contact: Option<Instant>,
    /// Why there is no tunnel, and whether that is the gateway's refusal.
    failure: Option<(String, bool)>,
    keys: Option<u64>,
}

/// Whether the gateway has turned this host away, as against an outage.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    let status = error.downcast_ref::<Refused>().map(|refused| refused.status.as_u16());
    matches!(status, Some(401 | 403)) || matches!(error.downcast_ref(), Some(ClientError::Forbidden(_)))
}

impl SyncState {
    pub fn new(policy: Arc<HostPolicy>) -> Self {
        Self { tunnels: Default::default(), policy }
    }

    fn tunnel(&self, syncer: SyncerType) -> MutexGuard<'_, TunnelState> {
        self.tunnels[syncer as usize].lock()
    }

    pub fn record(&self, syncer: SyncerType, report: Report<'_>) {
        let mut tunnel = self.tunnel(syncer);
        match report {
            Report::Connected(_) => tunnel.failure = None,
            Report::InSync { contact } => tunnel.contact = contact,
            Report::Lost(error) => tunnel.failure = Some((format!("{error:#}"), is_refusal(error))),
            Report::Changed(publisher, _) => {
                tunnel.keys = Some(publisher.store().map_or(0, |store| store.len() as u64))
            }
            _ => {}
        }
    }

    /// `None` until there is a store for Felix.
    pub fn keys(&self) -> Option<u64> {
        self.tunnel(SyncerType::Felix).keys
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.tunnel(SyncerType::Felix).failure, Some((_, true)))
    }

    /// The time since the store was known to match Typha's.
    pub fn staleness(&self, syncer: SyncerType) -> Option<Duration> {
        let copy = self.unconfirmed_copy().filter(|_| syncer == SyncerType::Felix);
        self.tunnel(syncer).contact.map(|contact| contact.elapsed()).or(copy.map(clock::since))
    }

    /// When the copy that Felix is served from was written, while no gateway has confirmed it.
    fn unconfirmed_copy(&self) -> Option<i64> {
        self.policy.is_unconfirmed().then(|| self.policy.condition().written)?
    }

    /// Whether the store is current, and that in words. A short gap between two tunnels does not fail it.
    pub fn readiness(&self) -> (bool, String) {
        let copy = self.unconfirmed_copy();
        let TunnelState { contact, failure, .. } = &*self.tunnel(SyncerType::Felix);
        let state = match (contact.map(|contact| contact.elapsed()), failure, copy) {
            (_, Some((why, true)), _) => return (false, format!("refused: {why}")),
            (Some(age), ..) if age <= STALE_AFTER => return (true, "in sync".to_owned()),
            (Some(age), ..) => format!("stale for {}s", age.as_secs()),
            (None, _, Some(written)) => format!("stale, with the stored copy of {}", clock::date(written)),
            (None, _, None) => "not in sync yet".to_owned(),
        };
        let why = failure.as_ref().map_or("waiting for the gateway to hear from Typha", |(why, _)| why);
        (false, format!("{state}: {why}"))
    }
}
