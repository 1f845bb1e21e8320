//! What became of a flow's connections, or would under the staged policies.

use std::collections::BTreeSet;

use serval_calico::Protocol;
use serval_flows::{Decision, Flow, FlowBreadth, FlowDirection, PolicyOutcome};

use crate::account::SurveyAccount;

/// The first four are about staged policies, the gravest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum FlowFate {
    /// It was in use.
    WouldCut,
    Doubtful,
    WouldAllow,
    /// It was allowed, but led nowhere.
    WouldDeny,
    Denied,
    /// The firewall let it in, and nothing listened.
    Refused,
    /// The firewall let it out or through, and nothing more is known.
    Silent,
    Answered,
}

impl FlowFate {
    pub fn of(Flow { key, tally, .. }: &Flow) -> Self {
        match key.direction {
            _ if !key.allowed => Self::Denied,
            _ if tally.answered > 0 || tally.was_open || tally.count == 0 => Self::Answered,
            FlowDirection::In if key.protocol.has_ports() => Self::Refused,
            _ => Self::Silent,
        }
    }

    /// `None` if nothing would change.
    pub fn if_staged(flow: &Flow) -> Option<Self> {
        let allows = |decision: Option<&Decision>| match decision?.outcome {
            PolicyOutcome::Unknown => None,
            outcome => Some(outcome == PolicyOutcome::Allowed),
        };
        let is_probe = matches!(flow.key.breadth, FlowBreadth::Scan | FlowBreadth::Flood);
        let Some(would_allow) = allows(flow.staged.as_deref()) else {
            // The ports of a scan nearly always differ in their verdicts.
            return (!is_probe || flow.tally.answered > 0).then_some(Self::Doubtful);
        };
        if would_allow == allows(flow.decision.as_deref()).unwrap_or(flow.key.allowed) {
            return None;
        }
        Some(match Self::of(flow) {
            _ if would_allow => Self::WouldAllow,
            Self::Answered => Self::WouldCut,
            // Syslog and its like are never answered.
            Self::Silent if flow.key.protocol != Protocol::TCP && !is_probe => Self::WouldCut,
            _ => Self::WouldDeny,
        })
    }

    pub fn is_staged(self) -> bool {
        self <= Self::WouldDeny
    }

    pub fn led_nowhere(self) -> bool {
        (Self::WouldDeny..=Self::Silent).contains(&self)
    }

    pub fn words(self) -> &'static str {
        match self {
            Self::WouldCut => "would cut",
            Self::Doubtful => "cannot tell",
            Self::WouldAllow => "would allow",
            Self::WouldDeny => "would deny",
            Self::Denied => "denied",
            Self::Refused => "refused",
            Self::Silent => "no answer",
            Self::Answered => "answered",
        }
    }
}

/// The kinds of change that the staged policies would make.
#[derive(Debug, Default)]
pub(crate) struct StagedEffects(BTreeSet<FlowFate>);

impl StagedEffects {
    pub fn note(&mut self, fate: FlowFate) {
        if fate.is_staged() {
            self.0.insert(fate);
        }
    }

    pub fn conclusion(&self, has_nothing_staged: bool, is_filtered: bool, account: &SurveyAccount) -> String {
        let has = |fate| self.0.contains(&fate);
        let connection = if is_filtered { "matching connection" } else { "recorded connection" };
        let mut text = match self.0.first() {
            None if has_nothing_staged => return "No policy is staged, so there is nothing to preview.".to_owned(),
            None => format!("The staged policies would change nothing for any {connection}."),
            Some(FlowFate::WouldCut) => "The staged policies would cut connections that were in use.".to_owned(),
            Some(FlowFate::Doubtful) => format!("The staged policies would cut no {connection} that can be judged."),
            Some(_) => format!("The staged policies would cut no {connection} that was in use."),
        };
        let more = [
            (has(FlowFate::Doubtful), " Some connections cannot be judged."),
            (has(FlowFate::WouldAllow), " They would allow connections that are denied today."),
            (has(FlowFate::WouldDeny), " They would deny attempts that nothing answered."),
            (account.unasked() > 0, " What they would do on hosts that were not asked was not judged."),
            (
                !account.is_complete(),
                " Connections that are missing from this answer, for the causes below, were not judged.",
            ),
        ];
        text.extend(more.into_iter().filter_map(|(applies, sentence)| applies.then_some(sentence)));
        text
    }
}
