//! Asks the replicas who is connected, and acts on that: on the inventory, on clones, on break-glasses, and on hosts that are gone.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use serval_fleet::{
    group::HostGroupStatus,
    inventory::{self, InventoryPage, LastSeen},
    replicas::Survey,
};
use serval_k8s::{api::Verb, kinds};
use serval_listing::PresenceList;
use serval_plan::ReadError;
use tokio::time::sleep;
use tracing::warn;

use super::{
    break_glass::BreakGlassEvents,
    context::{AccountSummaries, FleetContext, Groups},
    expiry::{AbsenceClocks, Ephemeral, ExpiryFindings, Member},
    removal,
};
use crate::summaries::EndpointSummaries;

const INTERVAL: Duration = Duration::from_secs(10);
/// While there is no host, only the watches are looked at.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// Hosts that are removed after one survey.
const MAX_REMOVALS: usize = 200;

struct PresenceCheck<'a> {
    fleet: &'a FleetContext<'a>,
    /// The inventory as it is stored. `None` until it has been read.
    pages: Option<Vec<InventoryPage>>,
    clocks: AbsenceClocks,
    break_glass: BreakGlassEvents,
    last: Instant,
    /// What has been logged and still holds, so that a lasting failure is logged once.
    complaints: HashSet<&'static str>,
}

/// Who should be there.
#[derive(Default)]
struct ExpectedHosts {
    hosts: HashSet<String>,
    /// By group.
    members: BTreeMap<String, Vec<Member>>,
}

pub async fn run(fleet: &FleetContext<'_>) -> Infallible {
    let mut check = PresenceCheck {
        fleet,
        pages: None,
        clocks: AbsenceClocks::default(),
        break_glass: BreakGlassEvents::default(),
        last: Instant::now(),
        complaints: HashSet::new(),
    };
    loop {
        let pause = match fleet.hosts(ExpectedHosts::of) {
            Ok(expected) => check.run(expected).await,
            Err(_) => {
                check.clocks.advance(Duration::ZERO, None, &BTreeMap::new());
                IDLE_INTERVAL
            }
        };
        sleep(pause).await;
    }
}

impl ExpectedHosts {
    fn of(identities: &AccountSummaries, endpoints: &EndpointSummaries) -> Self {
        let mut expected = Self::default();
        for (host, identity) in identities.iter().filter(|(_, identity)| identity.is_a_hosts) {
            expected.hosts.insert(host.clone());
            if let Some(group) = &identity.group {
                let member = Member { host: host.clone(), uid: Some(identity.uid.clone()) };
                expected.members.entry(group.to_string()).or_default().push(member);
            }
        }
        for (name, endpoint) in endpoints.iter().filter(|(_, endpoint)| endpoint.is_labelled) {
            expected.hosts.insert(endpoint.host.clone());
            // A removal that was cut short leaves such an endpoint, and so does `revoke`.
            if let Some(group) =
                endpoint.group.as_ref().filter(|_| *name == endpoint.host && !identities.contains_key(name))
            {
                expected.members.entry(group.to_string()).or_default().push(Member { host: name.clone(), uid: None });
            }
        }
        expected
    }
}

impl PresenceCheck<'_> {
    /// Returns the time until the next.
    async fn run(&mut self, mut expected: ExpectedHosts) -> Duration {
        let has_hosts = !expected.hosts.is_empty();
        let survey = if has_hosts { self.survey().await } else { Ok(Survey::default()) };
        let survey = self.report("cannot find out who is connected", survey);
        let all = || survey.iter().flat_map(|survey| &survey.answers).flat_map(|(_, roll)| &roll.hosts);
        let connected = HashSet::from_iter(all().map(|presence| presence.host.clone()));
        let is_whole = survey.as_ref().is_some_and(|survey| !survey.answers.is_empty() && survey.failures.is_empty());
        let clones = BTreeSet::from_iter(serval_listing::cloned(all()).into_iter().map(str::to_owned));
        let cloned = &self.fleet.leader.outputs.cloned;
        for host in clones.difference(&cloned.borrow()) {
            warn!("the credential of {host} is in use on more than one machine");
        }
        cloned.send_if_modified(|old| std::mem::replace(old, clones) != *old);

        let groups = self.fleet.groups();
        let sizes =
            expected.members.iter().map(|(group, all)| (group.clone(), all.iter().flat_map(|it| &it.uid).count()));
        let sizes = BTreeMap::from_iter(sizes);
        let findings = self.find_gone(&groups, &mut expected.members, is_whole.then_some(&connected));
        let in_the_way = {
            let mut last_survey = self.fleet.last_survey.borrow_mut();
            last_survey.overdue = findings.due.iter().chain(&findings.overdue).map(|(_, it)| it.host.clone()).collect();
            last_survey.connected.clone_from(&connected);
            std::mem::take(&mut last_survey.in_the_way)
        };
        let making_way = findings.overdue.iter().filter(|(_, member)| in_the_way.contains(&member.host));
        let leaving = Vec::from_iter(making_way.chain(&findings.due).take(MAX_REMOVALS));
        let removed = removal::remove(self.fleet, &leaving).await;
        self.report("cannot remove a host that is gone", removed);

        let mut is_stored = true;
        if survey.is_some() {
            let stored = self.store_inventory(&expected.hosts, &connected).await;
            is_stored = self.report("cannot keep the inventory", stored).is_some();
        }
        if has_hosts {
            let written = self.break_glass.follow(self.fleet.leader.api, &expected.hosts, all()).await;
            self.report("cannot write the Events of a break-glass", written);
        }
        let published = self.publish(&groups.unwrap_or_default(), &sizes, &findings).await;
        let is_published = self.report("cannot write a group's status", published).is_some();
        if has_hosts || !is_stored || !is_published { INTERVAL } else { IDLE_INTERVAL }
    }

    fn report<T>(&mut self, complaint: &'static str, outcome: Result<T>) -> Option<T> {
        match &outcome {
            Ok(_) => _ = self.complaints.remove(complaint),
            Err(error) if self.complaints.insert(complaint) => {
                warn!("{complaint}: {}", serval_cli::printable(&format!("{error:#}")))
            }
            Err(_) => {}
        }
        outcome.ok()
    }

    async fn survey(&mut self) -> Result<Survey<PresenceList>> {
        let survey = self.fleet.leader.replicas.survey("/presence").await?;
        self.report("a replica does not answer", survey.failures.first().cloned().map_or(Ok(()), |it| Err(it.into())));
        Ok(survey)
    }

    fn find_gone(
        &mut self,
        groups: &Result<Groups, ReadError>,
        members: &mut BTreeMap<String, Vec<Member>>,
        connected: Option<&HashSet<String>>,
    ) -> ExpiryFindings {
        let ephemeral = groups.iter().flatten().filter_map(|(name, group)| {
            let remove_after = group.as_ref()?.spec.remove_after()?;
            Some((name.clone(), Ephemeral { remove_after, members: members.remove(name)? }))
        });
        let step = std::mem::replace(&mut self.last, Instant::now()).elapsed();
        // A process that was frozen has seen nothing meanwhile.
        let connected = connected.filter(|_| groups.is_ok() && step < 6 * INTERVAL);
        self.clocks.advance(step, connected, &ephemeral.collect())
    }

    /// Writes the pages that have changed. A host that has never been seen has no record.
    async fn store_inventory(&mut self, hosts: &HashSet<String>, connected: &HashSet<String>) -> Result<()> {
        let stored = match &mut self.pages {
            Some(pages) => pages,
            unread => unread.insert(inventory::load(self.fleet.leader.api).await?),
        };
        let now = Timestamp::now().as_second();
        let mut pages = vec![InventoryPage::new(); inventory::PAGES];
        for host in hosts {
            let page = inventory::page_of(host);
            let record = match stored[page].get(host) {
                _ if connected.contains(host) => Some(LastSeen::Connected),
                Some(LastSeen::Connected) => Some(LastSeen::GoneSince(now)),
                other => other.copied(),
            };
            pages[page].extend(record.map(|record| (host.clone(), record)));
        }
        for (number, page) in pages.into_iter().enumerate() {
            if stored[number] != page {
                inventory::store(self.fleet.leader.api, number, &page).await?;
                stored[number] = page;
            }
        }
        Ok(())
    }

    async fn publish(&self, groups: &Groups, sizes: &BTreeMap<String, usize>, findings: &ExpiryFindings) -> Result<()> {
        for (name, group) in groups {
            let status = HostGroupStatus {
                hosts: Some(sizes.get(name).map_or(0, |size| *size as u32)),
                removal_paused: findings.paused.get(name).map(|why| (*why).to_owned()),
            };
            if group.as_ref().is_some_and(|group| group.status.as_ref() != Some(&status)) {
                let key = kinds::HOST_GROUP.named(name);
                self.fleet.leader.api.write_json(Verb::MergeStatus, &key, &json!({"status": status})).await?;
            }
        }
        Ok(())
    }
}
