//! Waits until each host's report names a list that has the change. Nothing else in the cluster can hold that up.

use std::{collections::HashSet, slice, time::Duration};

use anyhow::Result;
use serde::Serialize;
use serval_cli::printable;
use serval_k8s::api::Api;
use serval_listing::{DeliveryStatus, Receipt};
use serval_quarantine::Quarantine;
use serval_report::{QuarantineProgress, Reach};
use tokio::time::{Instant, sleep};

use crate::{
    cluster::Location,
    fleet::{inspector::Inspector, stored_quarantines::StoredQuarantines, wait::Confirmations},
    output::first_of,
};

const PAUSE: Duration = Duration::from_millis(150);
const PROGRESS_EVERY: Duration = Duration::from_secs(2);
/// For the quarantined host, once all others have confirmed. It may never do so.
const OWN_GRACE: Duration = Duration::from_secs(5);

/// What the quarantined host says of its own firewall.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum OwnIsolation {
    #[default]
    NotConnected,
    Unconfirmed,
    Confirmed,
}

pub struct QuarantineWatch<'w> {
    host: &'w str,
    /// `None` for a lift.
    wanted: Option<&'w Quarantine>,
    /// Those of the lists that have had it. Other hosts' quarantines may come and go meanwhile.
    editions: HashSet<Option<u32>>,
    /// It leaves out the quarantined hosts, whose word counts for nothing.
    pub tally: Confirmations,
    pub own: OwnIsolation,
    /// Why the last look did not cover every replica.
    pub failures: Vec<String>,
}

impl<'w> QuarantineWatch<'w> {
    pub fn new(host: &'w str, wanted: Option<&'w Quarantine>, tally: Confirmations) -> Self {
        let failures = vec!["no replica has answered".to_owned()];
        Self { host, wanted, editions: HashSet::new(), tally, own: OwnIsolation::default(), failures }
    }

    pub fn is_in_force(&self) -> bool {
        self.failures.is_empty() && self.tally.behind().is_empty()
    }

    /// Returns when nothing is left to wait for. Any failure is tried again.
    pub async fn follow(&mut self, api: &Api, location: &Location) {
        let (mut inspector, mut shown, mut done) = (None, Instant::now(), None);
        loop {
            if let Err(error) = self.look(api, location, &mut inspector).await {
                self.failures = vec![format!("{error:#}")];
            }
            if self.is_in_force() {
                let since = *done.get_or_insert_with(Instant::now);
                if self.own != OwnIsolation::Unconfirmed || since.elapsed() >= OWN_GRACE {
                    return;
                }
            } else if shown.elapsed() >= PROGRESS_EVERY {
                let waiting = format!("waiting for {}", first_of(&Vec::from_iter(self.tally.behind().into_keys()), 3));
                let confirmed = self.tally.delivered();
                eprintln!("{confirmed} hosts have confirmed; {}", printable(self.failures.first().unwrap_or(&waiting)));
                shown = Instant::now();
            }
            sleep(PAUSE).await;
        }
    }

    async fn look(&mut self, api: &Api, location: &Location, inspector: &mut Option<Inspector>) -> Result<()> {
        let inspector = match inspector {
            Some(known) => known.find_replicas().await.map(|()| known)?,
            None => inspector.insert(Inspector::new(api, location).await?),
        };
        let (stored, survey) =
            tokio::try_join!(StoredQuarantines::load(api), inspector.ask_all::<DeliveryStatus>("/delivery", &[]))?;
        self.failures = survey.failures.into_iter().map(|failure| failure.message).collect();
        match stored.list.of(self.host) == self.wanted {
            true => _ = self.editions.insert(stored.list.edition()),
            false => self.failures.push(format!("another command has changed the quarantine of {}", self.host)),
        }
        let receipts = survey.answers.into_iter().flat_map(|(_, status)| status.hosts);
        self.note(receipts.collect(), &stored.hosts().collect());
        Ok(())
    }

    fn note(&mut self, mut receipts: Vec<Receipt>, quarantined: &HashSet<&str>) {
        let own = receipts.iter().filter(|receipt| self.wanted.is_some() && receipt.host == self.host);
        self.own = match own.map(|receipt| self.lack(receipt).is_none()).max() {
            None => OwnIsolation::NotConnected,
            Some(false) => OwnIsolation::Unconfirmed,
            Some(true) => OwnIsolation::Confirmed,
        };
        // Another command may have quarantined a host that this one was waiting for.
        quarantined.iter().for_each(|host| self.tally.forget(host));
        receipts.retain(|receipt| !quarantined.contains(&*receipt.host));
        let lacks = Vec::from_iter(receipts.iter().map(|receipt| self.lack(receipt)));
        for (receipt, _) in receipts.iter_mut().zip(&lacks).filter(|(_, lack)| lack.is_none()) {
            receipt.reach = Reach::Felix;
        }
        self.tally.note(receipts.iter().map(slice::from_ref).zip(lacks.iter().copied()));
    }

    /// Why a host has not confirmed.
    fn lack(&self, receipt: &Receipt) -> Option<&'static str> {
        let (is_lift, has) = (self.wanted.is_none(), |edition| self.editions.contains(&edition));
        match receipt.quarantines {
            None if is_lift => None,
            None => Some("it has no agent that enforces a quarantine, which takes 0.3.0 or later"),
            Some(QuarantineProgress::Absent) if has(None) => None,
            Some(QuarantineProgress::InForce(edition)) if has(Some(edition)) => None,
            Some(QuarantineProgress::Partial(edition)) if has(Some(edition)) => (!is_lift).then_some(
                "an override of Felix's settings leaves its IPv6, or an interface with no HostEndpoint, open",
            ),
            Some(QuarantineProgress::Pending) => Some("it has not enforced and stored the change"),
            Some(_) => Some("the change has not reached it"),
        }
    }
}

#[test]
fn only_a_report_of_a_list_with_the_change_confirms_it() {
    use QuarantineProgress::{Absent, InForce, Partial, Pending};

    let confirms = |wanted: Option<&Quarantine>, edition| {
        let mut watch = QuarantineWatch::new("db-1", wanted, Confirmations::new([].into(), None));
        watch.editions.insert(edition);
        let reports = [None, Some(Absent), Some(Pending), Some(InForce(6)), Some(InForce(7)), Some(Partial(7))];
        reports.map(|quarantines| watch.lack(&Receipt { quarantines, ..Receipt::default() }).is_none())
    };
    assert_eq!(confirms(Some(&Quarantine::default()), Some(7)), [false, false, false, false, true, false]);
    assert_eq!(confirms(None, Some(7)), [true, false, false, false, true, true]);
    assert_eq!(confirms(None, None), [true, true, false, false, false, false]);
}

#[test]
fn a_host_that_is_quarantined_during_the_wait_holds_nothing_up() {
    let (wanted, hosts) = (Quarantine::default(), ["db-1", "db-2"].map(String::from));
    let mut watch = QuarantineWatch::new("db-1", Some(&wanted), Confirmations::new(hosts.clone().into(), None));
    let receipts = || hosts.clone().map(|host| Receipt { host, ..Receipt::default() }).into();
    watch.note(receipts(), &["db-1"].into());
    assert_eq!(Vec::from_iter(watch.tally.behind().into_keys()), ["db-2"]);
    watch.note(receipts(), &["db-1", "db-2"].into());
    assert_eq!(watch.tally.lines(), [""; 0]);
}
