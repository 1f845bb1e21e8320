//! Asks the replicas who is connected, and acts on that: on the inventory, on clones, and on hosts that are gone.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use serval_fleet::{
    group::Status,
    inventory::{self, Page, Record},
    replicas::{self, Survey, Viewer},
};
use serval_k8s::kinds;
use serval_listing::Roll;
use serval_plan::ReadError;
use tokio::{sync::watch, time::sleep};
use tracing::warn;

use super::{
    Fleet,
    expiry::{Clocks, Ephemeral, Findings, Member},
    known::{Groups, Identities, Placements},
    removal,
};

const INTERVAL: Duration = Duration::from_secs(10);
/// While there is no host, only the watches are looked at.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// A cluster may cap a token's life at an hour.
const VIEWER_LIFETIME: Duration = Duration::from_secs(3600);
/// Hosts that are removed after one roll call.
const MAX_REMOVALS: usize = 200;

struct RollCall<'a> {
    fleet: &'a Fleet<'a>,
    namespace: &'a str,
    viewer: Option<(Viewer, Instant)>,
    /// The inventory as it is stored. `None` until it has been read.
    pages: Option<Vec<Page>>,
    clocks: Clocks,
    last: Instant,
    /// What has been logged and still holds, so that a lasting failure is logged once.
    complaints: HashSet<&'static str>,
}

/// Who should be there.
#[derive(Default)]
struct Register {
    hosts: HashSet<String>,
    /// By group.
    members: BTreeMap<String, Vec<Member>>,
}

pub async fn run(fleet: &Fleet<'_>, namespace: &str, cloned: &watch::Sender<BTreeSet<String>>) -> Infallible {
    let (clocks, complaints) = Default::default();
    let mut call = RollCall { fleet, namespace, viewer: None, pages: None, clocks, last: Instant::now(), complaints };
    loop {
        let pause = match fleet.known.hosts(Register::of) {
            Ok(register) => call.take(register, cloned).await,
            Err(_) => {
                call.clocks.advance(Duration::ZERO, None, &BTreeMap::new());
                IDLE_INTERVAL
            }
        };
        sleep(pause).await;
    }
}

impl Register {
    fn of(identities: &Identities, placements: &Placements) -> Self {
        let mut register = Self::default();
        for (host, identity) in identities.iter().filter(|(_, identity)| identity.is_a_hosts) {
            register.hosts.insert(host.clone());
            if let Some(group) = &identity.group {
                let member = Member { host: host.clone(), uid: Some(identity.uid.clone()) };
                register.members.entry(group.to_string()).or_default().push(member);
            }
        }
        for (name, placement) in placements.iter().filter(|(_, placement)| placement.is_labelled) {
            register.hosts.insert(placement.host.clone());
            // A removal that was cut short leaves such an endpoint, and so does `revoke`.
            if let Some(group) =
                placement.group.as_ref().filter(|_| *name == placement.host && !identities.contains_key(name))
            {
                register.members.entry(group.to_string()).or_default().push(Member { host: name.clone(), uid: None });
            }
        }
        register
    }
}

impl RollCall<'_> {
    /// Returns the time until the next.
    async fn take(&mut self, mut register: Register, cloned: &watch::Sender<BTreeSet<String>>) -> Duration {
        let has_hosts = !register.hosts.is_empty();
        let survey = if has_hosts { self.survey().await } else { Ok(Survey::default()) };
        let survey = self.report("cannot find out who is connected", survey);
        let all = || survey.iter().flat_map(|survey| &survey.answers).flat_map(|(_, roll)| &roll.hosts);
        let connected = HashSet::from_iter(all().map(|presence| presence.host.clone()));
        let is_whole = survey.as_ref().is_some_and(|survey| !survey.answers.is_empty() && survey.failures.is_empty());
        let clones = BTreeSet::from_iter(serval_listing::cloned(all()).into_iter().map(str::to_owned));
        for host in clones.difference(&cloned.borrow()) {
            warn!("the credential of {host} is in use on more than one machine");
        }
        cloned.send_if_modified(|old| std::mem::replace(old, clones) != *old);

        let groups = self.fleet.known.groups();
        let sizes =
            register.members.iter().map(|(group, all)| (group.clone(), all.iter().flat_map(|it| &it.uid).count()));
        let sizes = BTreeMap::from_iter(sizes);
        let findings = self.find_gone(&groups, &mut register.members, is_whole.then_some(&connected));
        let in_the_way = {
            let mut attendance = self.fleet.attendance.borrow_mut();
            attendance.overdue = findings.due.iter().chain(&findings.overdue).map(|(_, it)| it.host.clone()).collect();
            attendance.connected.clone_from(&connected);
            std::mem::take(&mut attendance.in_the_way)
        };
        let making_way = findings.overdue.iter().filter(|(_, member)| in_the_way.contains(&member.host));
        let leaving = Vec::from_iter(making_way.chain(&findings.due).take(MAX_REMOVALS));
        let removed = removal::remove(self.fleet, self.namespace, &leaving).await;
        self.report("cannot remove a host that is gone", removed);

        let mut is_stored = true;
        if survey.is_some() {
            let stored = self.store_inventory(&register.hosts, &connected).await;
            is_stored = self.report("cannot keep the inventory", stored).is_some();
        }
        let published = self.publish(&groups.unwrap_or_default(), &sizes, &findings).await;
        let is_published = self.report("cannot write a group's status", published).is_some();
        if has_hosts || !is_stored || !is_published { INTERVAL } else { IDLE_INTERVAL }
    }

    fn report<T>(&mut self, complaint: &'static str, outcome: Result<T>) -> Option<T> {
        match &outcome {
            Ok(_) => _ = self.complaints.remove(complaint),
            Err(error) if self.complaints.insert(complaint) => warn!("{complaint}: {error:#}"),
            Err(_) => {}
        }
        outcome.ok()
    }

    async fn survey(&mut self) -> Result<Survey<Roll>> {
        let api = self.fleet.api;
        let replicas = replicas::running(api, self.namespace).await?;
        if replicas.is_empty() {
            return Ok(Survey::default());
        }
        let (viewer, issued) = match self.viewer.take().filter(|(_, issued)| issued.elapsed() < VIEWER_LIFETIME / 2) {
            Some(kept) => kept,
            None => (Viewer::new(api, VIEWER_LIFETIME).await?, Instant::now()),
        };
        let survey = viewer.ask(api, self.namespace, &replicas, "/presence").await;
        if survey.failures.iter().all(|failure| failure.code != Some(401)) {
            self.viewer = Some((viewer, issued));
        }
        self.report("a replica does not answer", survey.failures.first().cloned().map_or(Ok(()), |it| Err(it.into())));
        Ok(survey)
    }

    fn find_gone(
        &mut self,
        groups: &Result<Groups, ReadError>,
        members: &mut BTreeMap<String, Vec<Member>>,
        connected: Option<&HashSet<String>>,
    ) -> Findings {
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
            unread => unread.insert(inventory::load(self.fleet.api).await?),
        };
        let now = Timestamp::now().as_second();
        let mut pages = vec![Page::new(); inventory::PAGES];
        for host in hosts {
            let page = inventory::page_of(host);
            let record = match stored[page].get(host) {
                _ if connected.contains(host) => Some(Record::Connected),
                Some(Record::Connected) => Some(Record::GoneSince(now)),
                other => other.copied(),
            };
            pages[page].extend(record.map(|record| (host.clone(), record)));
        }
        for (number, page) in pages.into_iter().enumerate() {
            if stored[number] != page {
                inventory::store(self.fleet.api, number, &page).await?;
                stored[number] = page;
            }
        }
        Ok(())
    }

    async fn publish(&self, groups: &Groups, sizes: &BTreeMap<String, usize>, findings: &Findings) -> Result<()> {
        for (name, group) in groups {
            let status = Status {
                hosts: Some(sizes.get(name).map_or(0, |size| *size as u32)),
                removal_paused: findings.paused.get(name).map(|why| (*why).to_owned()),
            };
            if group.as_ref().is_some_and(|group| group.status.as_ref() != Some(&status)) {
                self.fleet.api.merge_status(&kinds::HOST_GROUP.named(name), &json!({"status": status})).await?;
            }
        }
        Ok(())
    }
}
