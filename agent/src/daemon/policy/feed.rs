//! Makes what Felix is given out of what the gateway sends: with the agent's own rules, and without what would open the host.

use std::{sync::Arc, time::Instant};

use serval_calico::KeyFormat;
use serval_explain::{Additions, HostFacts};
use serval_netfilter::STAMP_KEY;
use serval_protocol::{
    Entry,
    feed::{Changes, FeedEvent, Publication, Publisher},
    message::Update,
};
use serval_quarantine::QUARANTINE_KEY;
use serval_relay::StoreEditor;
use tracing::{info, warn};

use super::{
    last_good::LastGoodObjects,
    state::{FeedInputs, HostPolicy, OwnRules},
};
use crate::{
    files::StateDir,
    store::{StoreView, view},
};

pub struct FelixFeed {
    policy: Arc<HostPolicy>,
    state: StateDir,
    served: Publication,
    /// What `served` is made from. It stays behind the gateway's view while that has no endpoint for the host,
    /// or is a scope where Felix needs the whole stream.
    basis: Option<StoreView>,
    is_orphan: bool,
    refuses_scope: bool,
    kept: LastGoodObjects,
    wanted: FeedInputs,
    rules: Arc<OwnRules>,
    /// The keys of the agent's own, in the safe order.
    added: Vec<Entry>,
}

fn entry(key: &[u8], value: &str) -> Entry {
    Entry::new(&Update { key, value: value.as_bytes(), ..Update::default() })
}

impl FelixFeed {
    /// `kept` are the stored copy's.
    pub(super) fn new(policy: Arc<HostPolicy>, state: StateDir, kept: Vec<Entry>) -> Self {
        Self {
            served: Publication::new(state.key_format()).for_host(&policy.host),
            policy,
            state,
            basis: None,
            is_orphan: false,
            refuses_scope: false,
            kept: LastGoodObjects::new(kept),
            wanted: FeedInputs::default(),
            rules: Arc::default(),
            added: Vec::new(),
        }
    }

    /// Moves the basis on. Returns the changes that lead there, or `None` if only the whole content does.
    fn follow(&mut self, latest: StoreView, format: Option<KeyFormat>, changes: Vec<Entry>) -> Option<Vec<Entry>> {
        let Some(basis) = &self.basis else {
            self.basis = Some(latest.keeping(self.kept.entries()));
            return None;
        };
        let was_behind = self.is_orphan || self.refuses_scope;
        let name = &self.policy.host;
        self.refuses_scope = self.wanted.needs_everything && basis.has_everything(name) && !latest.has_everything(name);
        if self.refuses_scope {
            return Some(self.stay_behind(&latest));
        }
        if self.is_orphan && !latest.has_endpoint(&self.wanted.host) && basis.has_endpoint(&self.wanted.host) {
            return Some(self.stay_behind(&latest));
        }
        let mut kept = self.kept.clone();
        let changes = if was_behind { basis.changes_to(&latest) } else { changes };
        let changes = kept.filter(changes, basis, &latest, format, &self.wanted.host);
        let latest = latest.keeping(kept.entries());
        self.is_orphan = basis.has_endpoint(&self.wanted.host) && !latest.has_endpoint(&self.wanted.host);
        if self.is_orphan {
            return Some(self.stay_behind(&latest));
        }
        (self.basis, self.kept) = (Some(latest), kept);
        (!was_behind).then_some(changes)
    }

    /// A basis that stays behind still follows the list of quarantines. Returns the change, if there is one.
    fn stay_behind(&mut self, latest: &StoreView) -> Vec<Entry> {
        let Some(basis) = &mut self.basis else { return Vec::new() };
        let (held, wanted) = (basis.get(QUARANTINE_KEY), latest.get(QUARANTINE_KEY));
        let is_new = held.map(Entry::value) != wanted.map(Entry::value);
        let change = wanted.cloned().or(held.map(Entry::deletion)).filter(|_| is_new);
        if let Some(changed) = change.as_ref().and_then(|change| basis.changed(change)) {
            *basis = changed;
        }
        Vec::from_iter(change)
    }

    fn spared(&self, original: &Entry) -> Entry {
        let value = self.rules.additions.as_ref().and_then(|it| it.sparing(original.key(), original.value()));
        value.map_or_else(|| original.clone(), |value| entry(original.key(), &value))
    }

    /// Works the agent's own rules out again. Returns the keys that it no longer adds.
    fn add(&mut self, basis: &StoreView) -> Vec<Entry> {
        let FeedInputs { host, failsafe_inputs, openings, stamp, .. } = &self.wanted;
        let facts = HostFacts { openings: openings.clone(), ..failsafe_inputs.facts(basis, host) };
        let (has_endpoint, list) = (basis.has_endpoint(host), basis.quarantines());
        let quarantines = list.edition();
        let additions = (has_endpoint || quarantines.is_some())
            .then(|| Additions::new(host, &facts, basis.endpoint_values(host), &list));
        let entries = additions.iter().flat_map(|additions| additions.entries(Some((STAMP_KEY, stamp))));
        let added = Vec::from_iter(entries.map(|(key, value)| entry(key.as_bytes(), &value)));
        self.rules = Arc::new(OwnRules { facts, additions, has_endpoint, quarantines });
        let before = std::mem::replace(&mut self.added, added);
        let is_gone = |old: &&Entry| self.added.iter().all(|new| new.key() != old.key());
        before.iter().rev().filter(is_gone).map(Entry::deletion).collect()
    }

    fn record_format(&self, before: Option<KeyFormat>) {
        if let Some(format) = self.served.last_format().filter(|format| Some(*format) != before) {
            info!(format = format.name(), "policy keys are in a new format; a Felix that holds the other restarts");
            self.state.set_key_format(format).unwrap_or_else(|error| warn!("{error:#}"));
        }
    }
}

impl StoreEditor for FelixFeed {
    fn edit(&mut self, upstream: &Publisher, mut event: Option<FeedEvent>) -> Option<FeedEvent> {
        let latest = StoreView::of(upstream)?;
        let mut wanted = self.policy.wanted();
        // A stray client with another name must not take the agent's rules from the host's own Felix.
        if !self.basis.iter().chain([&latest]).any(|view| view.has_endpoint(&wanted.host)) {
            wanted.host.clone_from(&self.policy.host);
        }
        let is_renamed = wanted.host != self.wanted.host;
        self.wanted = wanted;
        let changes = event.as_mut().and_then(FeedEvent::take_changes).map(Changes::into_entries).unwrap_or_default();
        let changes = self.follow(latest.clone(), upstream.last_format(), changes).filter(|_| !is_renamed);
        let basis = self.basis.clone()?;

        let before = self.rules.clone();
        let is_rule = |entry: &Entry| view::is_rule(entry.key(), &self.wanted.host);
        let has_new_rules = changes.as_ref().is_none_or(|changes| changes.iter().any(is_rule));
        let is_reworked = has_new_rules || event.is_none();
        let dropped = if is_reworked { self.add(&basis) } else { Vec::new() };
        if !has_new_rules && *before == *self.rules {
            self.rules = before.clone();
        }
        self.policy.progress().refuses_scope = self.refuses_scope;
        self.policy.advance(latest, &basis, changes.as_deref(), self.is_orphan, &self.rules);

        if let Some(changes) = &changes {
            // The agent's rules are there before the endpoint that needs them, and stay until that has changed.
            let added = self.added.iter().filter(|_| is_reworked).cloned();
            let policies = basis.policies().filter(|_| before.additions != self.rules.additions);
            let respared = policies.filter(|it| self.spared(it).value() != it.value());
            let changes =
                Vec::from_iter(added.chain(changes.iter().chain(respared).map(|it| self.spared(it))).chain(dropped));
            self.served.apply(changes);
        } else {
            let whole = basis.entries().map(|it| self.spared(it)).chain(self.added.iter().cloned()).collect();
            self.served.replace(whole);
        }
        let format = self.served.last_format();
        let event = self.served.flush(basis.evidence.revisions, Instant::now());
        self.record_format(format);
        event
    }

    fn served(&self) -> &Publication {
        &self.served
    }
}
