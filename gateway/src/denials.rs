//! Keeps the gauges of hosts that deny what used to succeed, by policy.
//!
//! What hosts report is their own claim. So a name becomes a label only if it is that of a policy in the replica's store.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use serval_calico::{Key, key};
use serval_protocol::{feed::FrozenStore, message::SyncerType};
use serval_report::NewlyDenied;
use tokio::{task::spawn_blocking, time::sleep};

use crate::{
    fanout::Hubs,
    metrics::{DenialTotals, Metrics},
};

/// Policies that have a series. Those that fewer hosts name count as [`NewlyDenied::OTHERS`].
const MAX_POLICIES: usize = 32;
const REFRESH_EVERY: Duration = Duration::from_secs(2);

/// What some hosts report, and how many do.
type CountedClaim = (Arc<NewlyDenied>, i64);

pub async fn follow(metrics: Arc<Metrics>, hubs: Hubs) -> Infallible {
    loop {
        let claims = metrics.denial_claims.all();
        if claims.is_empty() {
            metrics.show_denials(BTreeMap::new());
        } else {
            let store = hubs[SyncerType::Felix as usize].freeze().await;
            let work = move || totals(&claims, &store.map(|store| policies(&store, &claims)).unwrap_or_default());
            if let Ok(totals) = spawn_blocking(work).await {
                metrics.show_denials(totals);
            }
        }
        sleep(REFRESH_EVERY).await;
    }
}

/// The names in `claims` that an enforced policy has.
fn policies(store: &FrozenStore, claims: &[CountedClaim]) -> BTreeSet<String> {
    let claimed = BTreeSet::from_iter(claims.iter().flat_map(|(claim, _)| claim.0.keys()));
    let names = store.under(key::POLICY_PREFIX).filter_map(|entry| match Key::parse(entry.key()) {
        Key::Policy(policy) if !policy.is_staged() => Some(policy.name().to_string()),
        _ => None,
    });
    // An agent cuts a long name.
    let names = names.map(|name| String::from_iter(name.chars().take(NewlyDenied::MAX_NAME_BYTES)));
    names.filter(|name| claimed.contains(name)).collect()
}

fn totals(claims: &[CountedClaim], policies: &BTreeSet<String>) -> BTreeMap<String, DenialTotals> {
    let mut ranked =
        Vec::from_iter(add_up(claims, |name| name).into_iter().filter(|(name, _)| policies.contains(name)));
    ranked.sort_by_key(|(_, totals)| Reverse(totals.hosts));
    ranked.truncate(MAX_POLICIES);
    add_up(claims, |name| match name {
        _ if NewlyDenied::WORDS.contains(&name) || ranked.iter().any(|(shown, _)| shown == name) => name,
        _ if policies.contains(name) => NewlyDenied::OTHERS,
        _ => NewlyDenied::UNKNOWN,
    })
}

/// A host counts once for a label, however many of its names have that.
fn add_up(claims: &[CountedClaim], label_of: impl Fn(&str) -> &str) -> BTreeMap<String, DenialTotals> {
    let mut all = BTreeMap::<String, DenialTotals>::new();
    for (claim, hosts) in claims {
        let mut labels = BTreeSet::new();
        for (name, flows) in claim.0.iter().filter(|(_, flows)| **flows > 0) {
            let label = label_of(name);
            let totals = all.entry(label.to_owned()).or_default();
            totals.hosts += if labels.insert(label) { *hosts } else { 0 };
            totals.flows += hosts * i64::from(*flows);
        }
    }
    all
}

#[test]
fn the_policies_that_most_hosts_name_have_a_series_and_the_rest_are_added_up() {
    let names = Vec::from_iter((1..=MAX_POLICIES + 2).map(|number| format!("policy-{number}")));
    let claim = |(name, hosts): (&String, i64)| (Arc::new(NewlyDenied([(name.clone(), 10)].into())), hosts);
    let all = totals(&Vec::from_iter(names.iter().zip(1..).map(claim)), &names.iter().cloned().collect());
    assert_eq!(all.len(), MAX_POLICIES + 1);
    assert_eq!(all[NewlyDenied::OTHERS], DenialTotals { hosts: 1 + 2, flows: 30 });
    assert_eq!(all["policy-3"], DenialTotals { hosts: 3, flows: 30 });
}
