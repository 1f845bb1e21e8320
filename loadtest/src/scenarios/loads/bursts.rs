//! The loads in which a fleet joins, and then something large changes at once.

use std::{
    ops::Range,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use serval_protocol::Entry;

use super::args::LoadsArgs;
use crate::{
    gateway::StreamScope,
    launcher::Launcher,
    layout::{self, APPS, GROUP, NODES, PolicyLayout, PolicyShape},
    scenarios::{rounds::TurnOutcome, trial::Trial},
    synthetic_cluster::SyntheticCluster,
};

/// Before and at the end of each measurement, for work that a gateway does after it has sent.
const SETTLE: Duration = Duration::from_millis(200);
/// So that a deny comes in a batch after the change that it is to wait behind.
const BEHIND: Duration = Duration::from_millis(5);
const RELABELLED_PODS: usize = 60;
const TENANT_POLICIES: usize = 10;
/// One more than the gateway reads.
const TENANT_TERMS: usize = 513;
const SELECTORS_IN_A_POLICY: usize = 1000;

pub struct Bursts<'b> {
    pub settings: &'b LoadsArgs,
    pub launcher: &'b Launcher,
}

/// Pods of the first app, which are in the first namespace, and which the first group of hosts selects.
fn relabelled_pods() -> impl Iterator<Item = usize> {
    (0..RELABELLED_PODS).map(|number| number * APPS)
}

impl Bursts<'_> {
    fn layout(&self, scope: StreamScope, hosts: usize) -> PolicyLayout {
        PolicyLayout::new(self.settings.hosts_or(hosts), PolicyShape::Groups, scope)
    }

    /// The cluster starts with `more` beside its layout. `load` comes once all hosts have joined, and its cost counts.
    fn turn(
        &self,
        layout: PolicyLayout,
        more: impl FnOnce(&mut SyntheticCluster) -> Vec<Entry>,
        load: impl FnOnce(&mut Trial) -> Result<()>,
    ) -> Result<TurnOutcome> {
        let plan = layout::agents(layout.hosts);
        let (mut cluster, mut content) = SyntheticCluster::new(layout, self.settings.pods, 0);
        content.extend(more(&mut cluster));
        let mut trial = Trial::start(self.launcher, (cluster, content), &[], plan, self.settings.trial.patience)?;
        let worked = trial.join().and_then(|()| {
            sleep(SETTLE);
            let before = trial.spent()?;
            let loaded = load(&mut trial);
            sleep(SETTLE);
            let spent = trial.spent_since(before)?;
            trial.cells.push(("cpu_ms", "CPU after the join, ms", spent.cpu_ms));
            trial.cells.push(("kb", "Bytes sent after the join, kB", spent.kb));
            loaded
        });
        Ok(trial.finish(worked))
    }

    pub fn bulk(&self, scope: StreamScope, updates_per_message: usize) -> Result<TurnOutcome> {
        let layout = PolicyLayout { admits_all_hosts: true, ..self.layout(scope, 5000) };
        let labelled = self.settings.labelled.get().min(layout.hosts);
        let label = |trial: &mut Trial| {
            let entries = Vec::from_iter((0..labelled).map(|host| trial.cluster.host(host, None)));
            let sent = Instant::now();
            trial.typha.change_in_messages_of(updates_per_message, &entries);
            time(trial, DELAY, trial.everyone(), &entries, sent)
        };
        self.turn(layout, |_| Vec::new(), label)
    }

    pub fn widen(&self, scope: StreamScope) -> Result<TurnOutcome> {
        let edit = |trial: &mut Trial| {
            trial.cluster.layout.admits_all_hosts = true;
            let edit = vec![trial.cluster.edit_policy_of_all(None)];
            change_with_deny_behind(trial, edit, trial.everyone(), [DELAY, DENY])
        };
        self.turn(self.layout(scope, 10_000), |_| Vec::new(), edit)
    }

    pub fn tenant(&self, scope: StreamScope) -> Result<TurnOutcome> {
        let write_and_relabel = |trial: &mut Trial| {
            let policy = |number| trial.cluster.tenant_policy(number, TENANT_TERMS, self.settings.peers.get());
            let policies = Vec::from_iter((0..TENANT_POLICIES).map(policy));
            let concerned = if scope == StreamScope::Host { 0..0 } else { trial.everyone() };
            let figures = [
                ("policies_delay_ms", "Until every host that is due the policies has them, ms"),
                ("deny_behind_policies_ms", "Until another host has a deny that came behind the policies, ms"),
            ];
            change_with_deny_behind(trial, policies, concerned, figures)?;
            relabel(trial)
        };
        let pods = |cluster: &mut SyntheticCluster| relabelled_pods().map(|pod| cluster.pod(pod, None)).collect();
        self.turn(self.layout(scope, 2 * GROUP), pods, write_and_relabel)
    }

    pub fn selectors(&self, scope: StreamScope, count: usize) -> Result<TurnOutcome> {
        let more = |cluster: &mut SyntheticCluster| {
            let mut entries = Vec::from_iter(relabelled_pods().map(|pod| cluster.pod(pod, None)));
            let policy = |first: usize| cluster.policy_with_selectors(first..count.min(first + SELECTORS_IN_A_POLICY));
            entries.extend((0..count).step_by(SELECTORS_IN_A_POLICY).map(policy));
            entries
        };
        self.turn(self.layout(scope, 2 * GROUP), more, |trial| {
            trial.may_widen = true;
            relabel(trial)
        })
    }

    pub fn nodes(&self, scope: StreamScope, count: usize) -> Result<TurnOutcome> {
        // The hosts' group is a full one, so that a scope has its usual size.
        let hosts = self.settings.hosts_or(20);
        let layout = PolicyLayout::new(hosts.max(GROUP), PolicyShape::Groups, scope);
        let (mut cluster, mut content) = SyntheticCluster::new(layout, self.settings.pods, 0);
        content.extend((NODES..count).flat_map(|node| cluster.node(node)));
        content.push(cluster.vxlan_pool());
        let plan = layout::agents(hosts);
        let mut trial = Trial::start(self.launcher, (cluster, content), &[], plan, self.settings.trial.patience)?;
        let joined = trial.join();
        Ok(trial.finish(joined))
    }
}

/// A figure's key and label.
type FigureName = (&'static str, &'static str);

const DELAY: FigureName = ("delay_ms", "Until every host that it concerns has the change, ms");
const DENY: FigureName = ("deny_ms", "Until another host has a deny that came behind the change, ms");

fn relabel(trial: &mut Trial) -> Result<()> {
    let pods = Vec::from_iter(relabelled_pods().map(|pod| trial.cluster.relabelled_pod(pod)));
    let concerned = trial.cluster.layout.concerned(0, &trial.fleet);
    change_with_deny_behind(trial, pods, concerned, [DELAY, DENY])
}

/// The deny is for the last host.
fn change_with_deny_behind(
    trial: &mut Trial,
    change: Vec<Entry>,
    concerned: Range<usize>,
    [of_change, of_deny]: [FigureName; 2],
) -> Result<()> {
    let other = trial.fleet.hosts() - 1..trial.fleet.hosts();
    let deny = vec![trial.cluster.deny(other.clone())];
    let changed = Instant::now();
    trial.typha.change(change.clone());
    sleep(BEHIND);
    let denied = Instant::now();
    trial.typha.change(deny.clone());
    time(trial, of_deny, other, &deny, denied)?;
    time(trial, of_change, concerned, &change, changed)?;
    // On the whole stream the deny goes to every host.
    let is_for_all = trial.cluster.layout.scope == StreamScope::Cluster;
    trial.delay_ms(if is_for_all { trial.everyone() } else { 0..0 }, &deny, denied).map(drop)
}

/// If the entries never arrive, the figure is the time after which the trial gave up.
fn time(
    trial: &mut Trial,
    (key, label): FigureName,
    hosts: Range<usize>,
    entries: &[Entry],
    sent: Instant,
) -> Result<()> {
    if hosts.is_empty() {
        return Ok(());
    }
    let delay = trial.delay_ms(hosts, entries, sent);
    trial.cells.push((key, label, *delay.as_ref().unwrap_or(&(sent.elapsed().as_secs_f64() * 1e3))));
    delay.map(drop)
}
