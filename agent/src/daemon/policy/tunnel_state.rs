//! How the tunnel that carries Felix's data is doing.

use std::time::{Duration, Instant};

use serval_net::tunnel::TunnelRefused;
use serval_protocol::{client::ClientError, limits::STALE_AFTER};
use serval_relay::HubEvent;

use crate::machine::clock;

/// A message takes this long on a link of 50 kbit/s.
const BETWEEN_MESSAGES: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub struct TunnelState {
    pub is_in_sync: bool,
    /// How many tunnels have come into sync.
    pub count: u64,
    /// The gateway's last in-sync contact with Typha, as far as it has reached this host.
    pub contact: Option<Instant>,
    /// When this tunnel last brought updates.
    updated: Option<Instant>,
    /// Why there is no tunnel.
    failure: Option<String>,
    /// Whether that is the gateway's refusal.
    pub is_refused: bool,
    /// `None` until there is a store.
    pub keys: Option<u64>,
}

/// Whether the gateway has turned this host away, as against an outage.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    let status = error.downcast_ref::<TunnelRefused>().map(|refused| refused.status.as_u16());
    matches!(status, Some(401 | 403)) || matches!(error.downcast_ref(), Some(ClientError::Forbidden(_)))
}

impl TunnelState {
    pub(super) fn record(&mut self, report: HubEvent<'_>) {
        match report {
            HubEvent::Connected(_) => {
                self.failure = None;
                self.is_refused = false;
                self.updated = None;
            }
            HubEvent::Received(received) if received.updates > 0 => self.updated = Some(Instant::now()),
            HubEvent::InSync { contact } => {
                self.count += u64::from(!self.is_in_sync);
                self.is_in_sync = true;
                self.contact = contact;
            }
            HubEvent::Lost(error) => {
                self.is_in_sync = false;
                self.failure = Some(format!("{error:#}"));
                self.is_refused = is_refusal(error);
            }
            HubEvent::Changed(publisher, _) => {
                self.keys = Some(publisher.store().map_or(0, |store| store.len() as u64))
            }
            _ => {}
        }
    }

    /// Whether the store is current, and that in words. A short gap between two tunnels does not fail it.
    pub fn readiness(&self, unconfirmed_copy: Option<i64>) -> (bool, String) {
        let state = match (self.contact.map(|contact| contact.elapsed()), unconfirmed_copy) {
            _ if self.is_refused => "refused".to_owned(),
            (Some(age), _) if age <= STALE_AFTER => return (true, "in sync".to_owned()),
            (Some(age), _) => format!("stale for {}s", age.as_secs()),
            (None, Some(written)) => format!("stale, with the stored copy of {}", clock::date(written)),
            (None, None) => "not in sync yet".to_owned(),
        };
        let why = match &self.failure {
            Some(failure) => failure,
            None if self.updated.is_some_and(|at| at.elapsed() < BETWEEN_MESSAGES) => {
                "policy is still arriving from the gateway, which takes long on a slow link"
            }
            None => "waiting for the gateway to hear from Typha",
        };
        (false, format!("{state}: {why}"))
    }
}

#[test]
fn a_host_that_is_still_reading_its_policy_does_not_blame_typha() {
    let mut tunnel = TunnelState::default();
    let mut after_read = |updates| {
        tunnel.record(HubEvent::Received(serval_protocol::feed::Received { updates, ..Default::default() }));
        tunnel.readiness(None).1
    };
    assert_eq!(after_read(0), "not in sync yet: waiting for the gateway to hear from Typha");
    assert!(after_read(200).starts_with("not in sync yet: policy is still arriving"));
}
