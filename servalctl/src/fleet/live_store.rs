//! The cluster as it is: one replica's store, and what the hosts on all replicas have reported.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use anyhow::{Result, bail};
use serval_audit::HostWarning;
use serval_calico::Key;
use serval_explain::HostFacts;
use serval_export::{Export, ExportHead, FACTS_PATH, STORE_PATH, StoreCurrency};
use serval_fleet::{parallel, replicas::ReplicaPod};
use serval_k8s::api::{Api, ApiFailure};
use serval_listing::Listing;

use super::{
    host_reports,
    host_rows::Survey,
    inspector::{Inspector, unanswered},
};
use crate::cluster::Location;

const STALE: &str = "it is stale: it has been out of touch with Typha, so its policy may be old";

pub struct LiveStore {
    /// Of each host that is connected.
    pub facts: BTreeMap<String, HostFacts>,
    store: Export,
    /// Why the answer as a whole may be out of date.
    doubts: Vec<String>,
    /// By host.
    troubles: BTreeMap<String, BTreeSet<String>>,
    have_all_answered: bool,
}

/// What all replicas say of their hosts and of themselves.
#[derive(Default)]
struct FleetReports {
    survey: Survey,
    heads: BTreeMap<String, ExportHead>,
}

impl LiveStore {
    /// It fails unless a replica that is not stale gives its whole store.
    pub async fn fetch(api: &Api, location: &Location) -> Result<Self> {
        let inspector = Inspector::new(api, location).await?;
        let reports = FleetReports::of(&inspector).await;
        let mut failures = Vec::from_iter(reports.survey.failures.iter().map(|it| it.message.clone()));
        for replica in reports.best_first() {
            match inspector.export(replica, STORE_PATH).await.and_then(unless_stale) {
                Ok(store) => return Ok(Self::new(replica, store, &reports)),
                Err(failure) => failures.push(unanswered(replica, &failure)),
            }
        }
        bail!("no replica of the gateway gave its policy, so see `servalctl status`: {}", failures.join("; "))
    }

    fn new(replica: &str, store: Export, FleetReports { survey, heads }: &FleetReports) -> Self {
        let doubt = match store.head.currency {
            StoreCurrency::Current => None,
            StoreCurrency::BeaconOverdue => Some("has a Typha that may have lost the API server"),
            StoreCurrency::Reconnecting | StoreCurrency::Stale => Some("has just lost Typha"),
        };
        let doubt = doubt.map(|doubt| format!("the replica {replica} {doubt}, so the latest changes may be missing"));
        let doubts = doubt.into_iter().chain(survey.failures.iter().map(|it| it.message.clone())).collect();

        let (mut facts, mut troubles) = (BTreeMap::new(), BTreeMap::<_, BTreeSet<_>>::new());
        for row in host_reports::speaking_rows(survey) {
            let own = host_reports::facts(&row);
            let is_stale = row.replica.as_ref().is_some_and(|name| heads[name].currency == StoreCurrency::Stale);
            let all = [
                host_reports::trouble(&row),
                is_stale.then(|| "follows a stale replica, so it may have older rules".to_owned()),
                own.diverges.as_ref().map(|cause| format!("has another firewall than policy describes: {cause}")),
            ];
            troubles.entry(row.host.clone()).or_default().extend(all.into_iter().flatten());
            facts.insert(row.host, own);
        }
        // A Node has a Typha of its own to follow.
        for (key, _) in store.entries() {
            if let Key::Node(name) = Key::parse(key) {
                troubles.entry(name.unescaped().into()).or_default();
            }
        }
        Self { facts, store, doubts, troubles, have_all_answered: survey.failures.is_empty() }
    }

    /// Typha's keys and values, in the order of the keys.
    pub fn entries(&self) -> impl Iterator<Item = (&[u8], &[u8])> + Clone {
        self.store.entries()
    }

    /// Why the answer may be out of date, and why the firewalls of `hosts` may not follow it.
    pub fn warnings<'h>(&self, hosts: impl IntoIterator<Item = &'h str>) -> Vec<HostWarning> {
        let absent = BTreeSet::from([host_reports::absence(self.have_all_answered)]);
        let mut affected = BTreeMap::<&str, Vec<String>>::new();
        for host in BTreeSet::from_iter(hosts) {
            for trouble in self.troubles.get(host).unwrap_or(&absent) {
                affected.entry(trouble).or_default().push(host.to_owned());
            }
        }
        let of_all = self.doubts.iter().map(|text| (&**text, Vec::new()));
        of_all.chain(affected).map(|(text, hosts)| HostWarning { text: text.to_owned(), hosts }).collect()
    }
}

impl FleetReports {
    async fn of(inspector: &Inspector) -> Self {
        let ask = async |replica: &ReplicaPod| {
            let export = inspector.export(&replica.name, FACTS_PATH).await?;
            let hosts = export.streams().map_err(failure)?;
            Ok((export.head, Listing { replica: replica.name.clone(), hosts }))
        };
        let mut reports = Self::default();
        for (replica, answer) in inspector.replicas.iter().zip(parallel::each(&inspector.replicas, ask).await) {
            match answer {
                Ok((head, listing)) => {
                    reports.heads.insert(replica.name.clone(), head);
                    reports.survey.answers.push((replica.name.clone(), listing));
                }
                Err(_) if replica.is_overdue => {}
                Err(cause) => reports.survey.failures.push(failure(unanswered(&replica.name, &cause))),
            }
        }
        reports
    }

    /// The replicas that answered.
    fn best_first(&self) -> impl Iterator<Item = &str> {
        let mut all = Vec::from_iter(&self.heads);
        all.sort_by_key(|(_, head)| (head.currency, Reverse(head.revision)));
        all.into_iter().map(|(name, _)| &**name)
    }
}

fn unless_stale(store: Export) -> Result<Export, ApiFailure> {
    if store.head.currency == StoreCurrency::Stale { Err(failure(STALE)) } else { Ok(store) }
}

fn failure(cause: impl ToString) -> ApiFailure {
    ApiFailure { code: None, message: cause.to_string() }
}

#[cfg(test)]
mod tests {
    use serval_listing::ListedStream;
    use serval_report::HostReport;

    use super::*;

    fn store(currency: StoreCurrency) -> Export {
        let mut body = Vec::new();
        let node = [("/calico/resources/v3/projectcalico.org/nodes/node", "{}")];
        Export::write(&mut body, ExportHead { currency, revision: 0 }, node).unwrap();
        Export::read(&body).unwrap()
    }

    /// The stream's report says who opened it.
    fn stream(host: &str, account: &str, connected_since: i64) -> ListedStream {
        ListedStream {
            hostname: host.to_owned(),
            identity: Some(format!("system:serviceaccount:serval-hosts:{account}")),
            syncer: "felix".to_owned(),
            in_sync: true,
            faults: Some(Vec::new()),
            connected_since,
            report: Some(HostReport { failsafes: Some([account.to_owned(), String::new()]), ..HostReport::default() }),
            ..ListedStream::default()
        }
    }

    #[test]
    fn the_most_current_replica_gives_the_store_and_a_host_speaks_only_for_itself() {
        let shared = serval_enrollment::SHARED_ACCOUNT;
        let mut reports = FleetReports::default();
        for (name, currency, revision, hosts) in [
            ("a", StoreCurrency::Stale, 9, vec![stream("old", "old", 1)]),
            ("b", StoreCurrency::Current, 7, vec![stream("db", "db", 1), stream("off", "web", 2)]),
            ("c", StoreCurrency::Current, 8, vec![stream("db", shared, 2), stream("db", "web", 3)]),
            ("d", StoreCurrency::BeaconOverdue, 9, vec![]),
        ] {
            reports.heads.insert(name.to_owned(), ExportHead { currency, revision });
            reports.survey.answers.push((name.to_owned(), Listing { hosts, ..Listing::default() }));
        }
        assert_eq!(Vec::from_iter(reports.best_first()), ["c", "b", "d", "a"]);
        assert!(unless_stale(store(StoreCurrency::Stale)).is_err());

        let live = LiveStore::new("d", store(StoreCurrency::BeaconOverdue), &reports);
        assert_eq!(live.facts["db"].failsafes.as_ref().unwrap()[0], "db");
        let warnings = live.warnings(["db", "old", "off", "gone", "node"]);
        assert_eq!(
            Vec::from_iter(warnings.iter().map(ToString::to_string)),
            [
                "the replica d has a Typha that may have lost the API server, so the latest changes may be missing",
                "old follows a stale replica, so it may have older rules",
                "each of 2 hosts (gone, off) is not connected, so it may have older rules, or none",
            ]
        );
    }
}
