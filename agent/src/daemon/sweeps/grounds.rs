//! What a sweep judges by, and which connections may be denied since the last one.

use std::{fs, sync::Arc};

use serval_enrollment::DeniedConnections;
use serval_explain::{Additions, FlowJudge, HostFacts, NewDenials};
use serval_protocol::Entry;
use tracing::warn;

use crate::{
    daemon::{flows::PolicyWatch, policy::OwnRules, running_agent::RunningAgent},
    files::StateFile,
    netfilter::sweeping,
    store::StoreView,
};

/// What Felix has been given at one moment.
#[derive(Clone)]
pub struct SweepGrounds {
    view: StoreView,
    context: SweepContext,
}

/// All that bears on a sweep beside the store. After a change to it, any connection may have to end.
#[derive(Clone, PartialEq)]
struct SweepContext {
    rules: Arc<OwnRules>,
    host: String,
    facts: HostFacts,
    setting: DeniedConnections,
    /// While the firewall differs from policy, it may let denied connections in.
    is_enforcing: bool,
    /// A new `serval-agent netfilter` bars nothing.
    unit: Option<(u64, i64)>,
}

impl SweepGrounds {
    pub fn judge(&self) -> FlowJudge {
        FlowJudge::new(&self.view.cluster(), &self.context.host, &self.context.facts, None)
    }

    pub fn setting(&self) -> DeniedConnections {
        self.context.setting
    }

    pub fn has_quarantine(&self) -> bool {
        self.context.rules.additions.as_ref().is_some_and(Additions::has_quarantine)
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        let content = |view: &StoreView| (view.digest, view.kept.len());
        content(&self.view) == content(&other.view) && self.context == other.context
    }
}

/// What the next sweep has to do.
#[derive(Default)]
pub struct SweepTask {
    pub denials: NewDenials,
    /// Whether Felix has been given something for it that Felix may not have written.
    pub awaits_felix: bool,
}

pub struct GroundsWatch {
    agent: Arc<RunningAgent>,
    policy: Arc<PolicyWatch>,
    own: Option<DeniedConnections>,
    /// `None` until a gateway has first given policy. A copy that an earlier release stored may lack the setting.
    of_cluster: Option<DeniedConnections>,
    /// That of the last look.
    context: Option<SweepContext>,
}

impl GroundsWatch {
    pub fn new(agent: Arc<RunningAgent>, policy: Arc<PolicyWatch>, own: Option<DeniedConnections>) -> Self {
        let stored = fs::read_to_string(agent.state.path(StateFile::DeniedConnections)).unwrap_or_default();
        Self { agent, policy, own, of_cluster: stored.parse().ok(), context: None }
    }

    /// While the cluster says nothing, its last word holds.
    fn setting(&mut self) -> DeniedConnections {
        let RunningAgent { policy, state, .. } = &*self.agent;
        if let Some(view) = policy.tunnel().contact.and_then(|_| policy.streamed()) {
            let setting = view.denied_connections().or(self.of_cluster).unwrap_or_default();
            if self.of_cluster.replace(setting) != Some(setting)
                && let Err(error) = state.write(StateFile::DeniedConnections, &setting.to_string())
            {
                warn!("the next agent will not know the cluster's setting for denied connections at once: {error:#}");
            }
        }
        self.own.or(self.of_cluster).unwrap_or(DeniedConnections::Keep)
    }

    /// `None` while no connection is to end: without policy, and by the setting. A cluster node ends only a quarantine's.
    pub fn current(&mut self) -> Option<SweepGrounds> {
        let setting = self.setting();
        self.agent.sweeps.status.lock().keeps = setting == DeniedConnections::Keep;
        let given = self.policy.given();
        let view = given.view?;
        let setting = if view.is_node(&given.host) { DeniedConnections::Keep } else { setting };
        given.rules.additions.as_ref()?;
        let context = SweepContext {
            rules: given.rules,
            host: given.host,
            facts: given.facts,
            setting,
            is_enforcing: self.agent.sweeps.written.borrow().is_ok(),
            unit: sweeping::instance(&self.agent.state),
        };
        Some(SweepGrounds { view, context }).filter(|it| setting == DeniedConnections::End || it.has_quarantine())
    }

    /// Since the last look. What the agent knows of the host's interfaces follows a change of its endpoints by a moment.
    pub fn has_new_context(&mut self) -> bool {
        self.current().map(|grounds| grounds.context) != self.context
    }

    /// Adds to `task` what has changed since the last call. `judge` is that of the last sweep.
    pub fn look(&mut self, judge: Option<&FlowJudge>, task: &mut SweepTask) -> Option<SweepGrounds> {
        // The grounds must have all of these.
        let changes = self.agent.policy.take_unswept();
        let before = self.context.take();
        let Some(grounds) = self.current() else {
            *task = SweepTask::default();
            return None;
        };
        let now = self.context.insert(grounds.context.clone());
        let mut denials = NewDenials::Any;
        if let (Some(changes), Some(judge), Some(before)) = (changes, judge, &before)
            && before.rules == now.rules
        {
            denials = NewDenials::None;
            for (old, new) in &changes {
                let values = [old.as_ref().map_or(&[][..], Entry::value), new.value()];
                denials.add(judge.new_denials(new.key(), values, |key| grounds.view.get(key).map(Entry::value)));
                if denials == NewDenials::Any {
                    break;
                }
            }
        }
        task.awaits_felix |= denials != NewDenials::None;
        task.denials.add(if before.as_ref() == Some(now) { denials } else { NewDenials::Any });
        Some(grounds)
    }
}
