//! What hosts report as newly denied, and the gauges that show it.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use serval_report::NewlyDenied;

pub type GaugesByPolicy = Family<[(&'static str, String); 1], Gauge>;

/// Each distinct claim of the connected hosts, with the number of those that make it.
#[derive(Default)]
pub struct DenialClaims {
    hosts: Mutex<BTreeMap<Arc<NewlyDenied>, i64>>,
    /// The labels that have a series.
    shown: Mutex<Vec<String>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DenialTotals {
    pub hosts: i64,
    pub flows: i64,
}

impl DenialClaims {
    /// Adds a host's claim, or with a `change` of -1 takes it out.
    pub(super) fn count(&self, claim: &NewlyDenied, change: i64) {
        if claim.is_empty() {
            return;
        }
        let mut claim = claim.clone();
        claim.abridge(NewlyDenied::MAX_NAMES);
        let claim = Arc::new(claim);
        let mut hosts = self.hosts.lock();
        let count = hosts.entry(claim.clone()).or_default();
        *count += change;
        if *count == 0 {
            hosts.remove(&claim);
        }
    }

    pub fn all(&self) -> Vec<(Arc<NewlyDenied>, i64)> {
        self.hosts.lock().iter().map(|(claim, hosts)| (claim.clone(), *hosts)).collect()
    }

    /// The fixed words always have a series. A policy's goes when no host names it.
    pub(super) fn show(&self, mut all: BTreeMap<String, DenialTotals>, hosts: &GaugesByPolicy, flows: &GaugesByPolicy) {
        for word in NewlyDenied::WORDS {
            all.entry(word.to_owned()).or_default();
        }
        for (name, totals) in &all {
            let label = [("policy", name.clone())];
            hosts.get_or_create(&label).set(totals.hosts);
            flows.get_or_create(&label).set(totals.flows);
        }
        let before = std::mem::replace(&mut *self.shown.lock(), all.keys().cloned().collect());
        for label in before.into_iter().filter(|name| !all.contains_key(name)).map(|name| [("policy", name)]) {
            hosts.remove(&label);
            flows.remove(&label);
        }
    }
}
