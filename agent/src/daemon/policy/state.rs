//! What the agent knows of the policy that Felix has and may have, shared by the feed, the copy's writer and the rest.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use parking_lot::{Mutex, MutexGuard};
use serval_explain::{Additions, HostFacts};
use serval_protocol::{Entry, content::Digest, freshness::Evidence};
use serval_relay::{FelixGate, GateEvent, Hub, HubEvent, LocalAudience, ServedView};
use serval_report::Opening;
use tokio::sync::{Notify, watch};
use tracing::{info, warn};

use super::{
    copy_state::{ChangedKeys, CopyCondition, CopyProgress},
    served_note::ServedNote,
    tunnel_state::TunnelState,
};
use crate::{
    config::FailsafeInputs,
    files::{RuntimeFile, StateDir},
    machine::clock,
    store::{StoreView, StoredCopy},
};

/// Past this many changes that no sweep has looked at, any key may have changed.
const MAX_UNSWEPT: usize = 16_384;

/// Each change with the entry that it replaces. `None` if any key may have changed.
type UnsweptChanges = Option<Vec<(Option<Entry>, Entry)>>;

/// What the agent adds for Felix. A change to the host's endpoints or policies makes a new one.
#[derive(Debug, Default, PartialEq)]
pub struct OwnRules {
    /// What they are made from. It lacks the host's network.
    pub facts: HostFacts,
    /// `None` for a host that has no HostEndpoint, while no host is quarantined.
    pub additions: Option<Additions>,
    pub has_endpoint: bool,
    /// The edition of the list of quarantines.
    pub quarantines: Option<u32>,
}

/// What the rest of the agent wants Felix to have.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct FeedInputs {
    /// The name under which Felix looks for its HostEndpoints.
    pub host: String,
    pub failsafe_inputs: FailsafeInputs,
    /// Of the break-glasses that stand.
    pub openings: Vec<Opening>,
    /// It shows in the kernel once Felix has written what came before it.
    pub stamp: String,
    /// Whether Felix has a setting that reads the whole stream.
    pub needs_everything: bool,
}

pub struct HostPolicy {
    pub host: String,
    /// What an earlier agent gave Felix in this boot, by its own note: the digest and the evidence of its age.
    pub(super) noted: Option<(Digest, Evidence)>,
    progress: Mutex<PolicyState>,
    wanted: Mutex<FeedInputs>,
    condition: Mutex<CopyCondition>,
    /// For the copy's writer.
    pub(super) look_due: Notify,
    /// For the sweeps of open connections.
    pub sweep_due: Notify,
    pub(super) findings: watch::Sender<CopyProgress>,
}

#[derive(Default)]
pub(super) struct PolicyState {
    /// What Felix's store is made from, and the uptime at its last change.
    pub(super) latest: Option<(StoreView, Duration)>,
    /// The gateway's view. It is ahead of that one while it has no endpoint for the host.
    streamed: Option<StoreView>,
    rules: Arc<OwnRules>,
    /// How often they have been replaced.
    rule_changes: watch::Sender<u64>,
    is_orphan: bool,
    /// Whether `latest` is the whole stream, and stays because Felix cannot do with the gateway's scope.
    pub(super) refuses_scope: bool,
    source: StoreSource,
    /// Since the copy's writer last looked.
    changed: ChangedKeys,
    unswept: UnsweptChanges,
    /// How often the copy's writer has been asked to look at once.
    pub(super) requests: u64,
    gate: watch::Sender<FelixGate>,
    served_note: Option<ServedNote>,
    /// Whether a Felix has connected in this boot. Until then the firewall has nothing to go back from.
    has_served: bool,
    tunnel: TunnelState,
    /// Why the copy on disk was not taken.
    pub(super) damage: Option<String>,
}

/// On whose word the store stands.
#[derive(Default)]
enum StoreSource {
    /// The copy from disk, which no gateway has confirmed yet. It says whether the host's last endpoint was gone.
    Disk { is_orphan: bool },
    #[default]
    Gateway,
}

fn new_stamp() -> String {
    format!("{:016x}", rand::random::<u64>())
}

impl HostPolicy {
    pub fn new(state: &StateDir, host: &str) -> Self {
        let opened = state.prepare(RuntimeFile::ServedNote).and_then(|path| ServedNote::open(&path));
        let (served_note, earlier, gate) = match opened {
            Ok((note, earlier @ Some((served, _)))) => (Some(note), earlier, FelixGate::Behind(served)),
            Ok((note, None)) => (Some(note), None, FelixGate::Unserved),
            Err(error) => {
                warn!("{error:#}; nothing shows what Felix holds, so it gets only what a gateway confirms");
                (None, None, FelixGate::Unknowable(clock::uptime()))
            }
        };
        let has_served = gate.is_shut();
        let progress =
            PolicyState { gate: watch::Sender::new(gate), served_note, has_served, ..PolicyState::default() };
        Self {
            host: host.to_owned(),
            noted: earlier.map(|(served, evidence)| (served.digest, evidence)),
            progress: Mutex::new(progress),
            condition: Mutex::default(),
            wanted: Mutex::new(FeedInputs { host: host.to_owned(), stamp: new_stamp(), ..FeedInputs::default() }),
            look_due: Notify::new(),
            sweep_due: Notify::new(),
            findings: watch::Sender::default(),
        }
    }

    pub(super) async fn restore_from(&self, stored: StoredCopy, hub: &mut Hub<LocalAudience>) -> Result<()> {
        // The clock can be far off at boot. A copy that is taken for newer than it is only makes the agent warier.
        let by_clock = clock::uptime().saturating_sub(clock::since(stored.written));
        let changed = self.progress().gate().shut_until().unwrap_or(by_clock);
        let age = clock::uptime().saturating_sub(changed);
        let keys = stored.entries.len();
        if self.noted.is_none() {
            hub.publisher.succeed(stored.digest, stored.evidence);
        }
        hub.restore(stored.entries.into_values(), Instant::now().checked_sub(age).unwrap_or_else(Instant::now)).await;
        let (view, _) =
            self.progress().latest.take().context("its policy keys are in another format than Felix last got")?;
        self.condition().written = Some(stored.written);

        let mut progress = self.progress();
        progress.latest = Some((view, changed));
        progress.source = StoreSource::Disk { is_orphan: stored.is_orphan };
        progress.tell_gate(GateEvent::Restored);
        let written = clock::date(stored.written);
        if !progress.gate().is_shut() {
            info!(keys, written, "serving the stored copy, which is stale until a gateway confirms it");
        } else {
            info!(keys, written, "the stored copy is older than what Felix has, so Felix keeps its rules");
        }
        Ok(())
    }

    /// Takes the reports of the hub for Felix.
    pub fn record(&self, report: HubEvent<'_>) {
        let mut progress = self.progress();
        let was_in_sync = progress.tunnel.is_in_sync;
        progress.tunnel.record(report);
        if let HubEvent::InSync { contact } = report {
            if contact.is_some() {
                progress.source = StoreSource::Gateway;
            }
            let contact = contact.map(|contact| clock::uptime().saturating_sub(contact.elapsed()));
            let is_held_back = progress.is_orphan || progress.refuses_scope;
            progress.tell_gate(|view| GateEvent::Synced { view, contact, is_held_back });
        }
        if progress.tunnel.is_in_sync != was_in_sync {
            self.look_due.notify_one();
        }
    }

    /// To be called before Felix can be sent anything of `basis`. With no `changes`, any key may have changed.
    pub(super) fn advance(
        &self,
        streamed: StoreView,
        basis: &StoreView,
        changes: Option<&[Entry]>,
        is_orphan: bool,
        rules: &Arc<OwnRules>,
    ) {
        let mut progress = self.progress();
        let keys = |entries: &[Entry]| Vec::from_iter(entries.iter().map(|entry| Box::from(entry.key())));
        let was_kept = progress.latest.as_ref().map(|(view, _)| keys(&view.kept));
        let is_kept = keys(&basis.kept);
        let has_moved = changes.is_none_or(|changes| !changes.is_empty()) || was_kept.as_ref() != Some(&is_kept);
        if was_kept.as_ref() != Some(&is_kept) {
            // Felix sees no change in these, but they have left the stream.
            progress.changed.add(Some(is_kept.into_iter()));
        }
        progress.changed.add(changes.map(|changes| keys(changes).into_iter()));
        progress.note_unswept(changes);
        self.sweep_due.notify_one();
        if std::mem::replace(&mut progress.is_orphan, is_orphan) != is_orphan {
            self.look_due.notify_one();
        }
        if !Arc::ptr_eq(&progress.rules, rules) {
            progress.rule_changes.send_modify(|changes| *changes += 1);
        }
        (progress.streamed, progress.rules) = (Some(streamed), rules.clone());
        if has_moved {
            progress.latest = Some((basis.clone(), clock::uptime()));
            progress.note();
        }
    }

    /// What Felix may be given now, how that differs from the last call's, and whether the host's last endpoint is gone.
    pub(super) fn take_changes(&self) -> Option<(StoreView, ChangedKeys, bool)> {
        let mut progress = self.progress();
        let view = progress.view()?;
        Some((view, std::mem::replace(&mut progress.changed, ChangedKeys::none()), progress.has_lost_endpoint()))
    }

    /// What Felix has been given since the last call.
    pub fn take_unswept(&self) -> UnsweptChanges {
        self.progress().unswept.replace(Vec::new())
    }

    /// Has the copy's writer look at once, and returns what it found.
    pub async fn store_now(&self) -> CopyProgress {
        let request = {
            let mut progress = self.progress();
            progress.requests += 1;
            progress.requests
        };
        self.look_due.notify_one();
        self.findings().wait_for(|found| found.request >= request).await.map(|found| *found).unwrap_or_default()
    }

    pub fn findings(&self) -> watch::Receiver<CopyProgress> {
        self.findings.subscribe()
    }

    pub fn wanted(&self) -> FeedInputs {
        self.wanted.lock().clone()
    }

    /// Returns whether that is a change. Felix gets this and the next four once the hub has been told to edit.
    pub fn set_failsafe_inputs(&self, failsafe_inputs: FailsafeInputs) -> bool {
        std::mem::replace(&mut self.wanted.lock().failsafe_inputs, failsafe_inputs.clone()) != failsafe_inputs
    }

    /// Returns whether that is a change.
    pub fn set_needs_everything(&self, is_so: bool) -> bool {
        std::mem::replace(&mut self.wanted.lock().needs_everything, is_so) != is_so
    }

    /// Returns whether that is a change.
    pub fn set_openings(&self, openings: Vec<Opening>) -> bool {
        std::mem::replace(&mut self.wanted.lock().openings, openings.clone()) != openings
    }

    pub fn restamp(&self) {
        self.wanted.lock().stamp = new_stamp();
    }

    /// To be called before a Felix is sent anything.
    pub fn felix_connected(&self, name: &str) {
        // Felix's own name decides which endpoints it programs, and that need not be the agent's.
        name.clone_into(&mut self.wanted.lock().host);
        let mut progress = self.progress();
        progress.has_served = true;
        progress.note();
    }

    pub fn felix_in_sync(&self) {
        self.progress().tell_gate(|_| GateEvent::FelixInSync);
    }

    /// Lets Felix have what the agent has, although the firewall may be newer. Returns whether there is a view now.
    pub fn serve_older_policy(&self) -> bool {
        warn!("for a break-glass, Felix gets policy that may be older than the firewall");
        self.progress().tell_gate(GateEvent::Overruled);
        self.view().is_some()
    }

    pub fn gate(&self) -> watch::Receiver<FelixGate> {
        self.progress().gate.subscribe()
    }

    /// What Felix may be given now.
    pub fn view(&self) -> Option<StoreView> {
        self.progress().view()
    }

    /// What the gateway has sent, for what it says to the agent itself.
    pub fn streamed(&self) -> Option<StoreView> {
        self.progress().streamed.clone()
    }

    pub fn rules(&self) -> Arc<OwnRules> {
        self.progress().rules.clone()
    }

    /// It counts the changes to the host's endpoints, policies and failsafes.
    pub fn rule_changes(&self) -> watch::Receiver<u64> {
        self.progress().rule_changes.subscribe()
    }

    /// [`Self::view`], [`Self::rules`] and [`Self::rule_changes`] at one moment.
    pub fn snapshot(&self) -> (Option<StoreView>, Arc<OwnRules>, u64) {
        let progress = self.progress();
        let changes = *progress.rule_changes.borrow();
        (progress.view(), progress.rules.clone(), changes)
    }

    /// Whether the host's last HostEndpoint is gone, so that it keeps the rules that it had.
    pub fn is_orphan(&self) -> bool {
        self.progress().has_lost_endpoint()
    }

    /// Whether the host keeps the rules that it had because the gateway sends a scope, and Felix needs more.
    pub fn refuses_scope(&self) -> bool {
        self.progress().refuses_scope
    }

    /// Why there is no [`Self::view`], and what that means for the host.
    pub fn why_none(&self) -> String {
        let progress = self.progress();
        let cause = match (&progress.latest, &progress.damage) {
            (Some(_), _) if progress.would_open() => "the host's last HostEndpoint is gone",
            (Some(_), _) => "what the agent has may be older than the firewall",
            (None, Some(damage)) => damage,
            (None, None) => "there is no stored copy",
        };
        match matches!(progress.gate(), FelixGate::Behind(_)) {
            true => format!("{cause}; the host keeps its rules until a gateway gives current policy"),
            false => format!("{cause}; the host is unprotected until a gateway answers, unless it has older rules"),
        }
    }

    pub fn tunnel(&self) -> TunnelState {
        self.progress().tunnel.clone()
    }

    /// When the copy that Felix is served from was written, while no gateway has confirmed it.
    pub fn unconfirmed_copy(&self) -> Option<i64> {
        let written = self.condition().written;
        let progress = self.progress();
        written.filter(|_| matches!(progress.source, StoreSource::Disk { .. }) && !progress.gate().is_shut())
    }

    /// The time since the store was known to match Typha's.
    pub fn staleness(&self) -> Option<Duration> {
        self.tunnel().contact.map(|contact| contact.elapsed()).or(self.unconfirmed_copy().map(clock::since))
    }

    pub fn condition(&self) -> MutexGuard<'_, CopyCondition> {
        self.condition.lock()
    }

    pub(super) fn progress(&self) -> MutexGuard<'_, PolicyState> {
        self.progress.lock()
    }
}

impl PolicyState {
    fn gate(&self) -> FelixGate {
        *self.gate.borrow()
    }

    fn view(&self) -> Option<StoreView> {
        self.latest.as_ref().filter(|_| !self.gate().is_shut()).map(|(view, _)| view.clone())
    }

    fn note_unswept(&mut self, changes: Option<&[Entry]>) {
        match (&mut self.unswept, changes, &self.latest) {
            (Some(unswept), Some(changes), Some((before, _))) if unswept.len() + changes.len() <= MAX_UNSWEPT => {
                unswept.extend(changes.iter().map(|change| (before.get(change.key()).cloned(), change.clone())));
            }
            _ => self.unswept = None,
        }
    }

    fn has_lost_endpoint(&self) -> bool {
        self.is_orphan || matches!(self.source, StoreSource::Disk { is_orphan: true })
    }

    /// Whether the firewall has an endpoint that the gateway's view lacks. The agent's own is then older, or has none.
    fn would_open(&self) -> bool {
        self.is_orphan || self.served().is_some_and(|(view, _)| self.gate().would_open_host(view))
    }

    /// The latest view, as the gate and the note take it.
    fn served(&self) -> Option<(ServedView, Evidence)> {
        let (view, changed) = self.latest.as_ref()?;
        let has_endpoint = self.rules.has_endpoint;
        Some((ServedView { digest: view.digest, changed: *changed, has_endpoint }, view.evidence))
    }

    fn tell_gate(&self, event: impl FnOnce(ServedView) -> GateEvent) {
        let Some((view, _)) = self.served() else { return };
        let after = self.gate().after(event(view));
        if self.gate.send_if_modified(|gate| std::mem::replace(gate, after) != after) {
            self.note();
        }
    }

    fn note(&self) {
        if self.has_served
            && !self.gate().is_shut()
            && let Some((note, (view, evidence))) = self.served_note.as_ref().zip(self.served())
            && let Err(error) = note.record(view, evidence)
        {
            warn!(%error, "cannot note what Felix was given");
        }
    }
}
