//! What is answered. Its text comes from policies and hosts, so a caller must escape it for a terminal.

use std::{fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

/// Why a question has no answer. Each is the asker's to mend.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unanswerable(pub(crate) String);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Allowed,
    Denied,
    Unknown,
}

impl Verdict {
    /// 1 and 2 are those of a command that has no answer.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Allowed => 0,
            Self::Denied => 3,
            Self::Unknown => 4,
        }
    }

    /// For a packet that must pass both.
    pub(crate) fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Denied, _) | (_, Self::Denied) => Self::Denied,
            (Self::Allowed, Self::Allowed) => Self::Allowed,
            _ => Self::Unknown,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    /// False also if the verdict is unknown.
    pub allowed: bool,
    pub verdict: Verdict,
    /// Such as `TCP port 22`.
    pub traffic: String,
    pub staged: bool,
    pub from: Party,
    pub to: Party,
    /// The address from which a pod's traffic arrives, if it is masqueraded.
    pub masqueraded_as: Option<IpAddr>,
    /// At the sender. `None` if a host has answered for its other side alone.
    pub egress: Option<SideExplanation>,
    pub ingress: Option<SideExplanation>,
    /// What the verdict assumes, and what it leaves out.
    pub notes: Vec<String>,
    /// Why a real firewall may not follow the policy just now.
    #[serde(default)]
    pub warnings: Vec<String>,
}

/// One end of the connection.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Party {
    pub host: Option<String>,
    /// As `namespace/name`.
    pub pod: Option<String>,
    /// `None` for a host whose HostEndpoint lists none.
    pub address: Option<IpAddr>,
}

/// The way through one party's firewall.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SideExplanation {
    pub verdict: Verdict,
    /// The HostEndpoint that filters the connection.
    pub endpoint: Option<String>,
    pub steps: Vec<FirewallStep>,
}

impl SideExplanation {
    /// Calico does not filter here.
    pub(crate) fn unfiltered(detail: &str) -> Self {
        let step = FirewallStep { cause: StepCause::NoEndpoint, ..FirewallStep::new(Some("allow"), detail) };
        Self { verdict: Verdict::Allowed, endpoint: None, steps: vec![step] }
    }

    pub(crate) fn unknown(detail: impl ToString) -> Self {
        Self { verdict: Verdict::Unknown, endpoint: None, steps: vec![FirewallStep::new(Some("unknown"), detail)] }
    }

    /// Adds something that could change any verdict, or with `can_only_drop` any but a denial.
    pub(crate) fn doubt(&mut self, detail: impl ToString, can_only_drop: bool) {
        if !(can_only_drop && self.verdict == Verdict::Denied) {
            self.steps.extend(Self::unknown(detail).steps);
            self.verdict = Verdict::Unknown;
        }
    }
}

/// The kinds of policy, in the order in which a packet meets them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
pub enum PolicyStage {
    #[serde(rename = "doNotTrack")]
    #[strum(to_string = "doNotTrack")]
    Untracked,
    #[serde(rename = "preDNAT")]
    #[strum(to_string = "preDNAT")]
    PreDnat,
    #[default]
    #[serde(rename = "normal")]
    #[strum(to_string = "normal")]
    Normal,
}

/// What a step is about.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StepCause {
    Rule,
    /// A policy or a profile of which no rule matches.
    NoMatch,
    EndOfTier,
    EndOfProfiles,
    Failsafe,
    ConnectionTracking,
    NoEndpoint,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FirewallStep {
    pub cause: StepCause,
    pub stage: PolicyStage,
    /// Whether it is about the answer to the first packet.
    pub reply: bool,
    pub tier: Option<String>,
    pub policy: Option<String>,
    /// Such as `GlobalNetworkPolicy`, without `Staged`.
    #[serde(rename = "policyKind")]
    pub policy_kind: Option<String>,
    pub profile: Option<String>,
    /// The rule's place in its list, counted from 1.
    pub rule: Option<usize>,
    /// `allow`, `deny`, `pass`, `log` or `unknown`. `None` where the packet merely goes on.
    pub action: Option<String>,
    pub detail: String,
}

impl FirewallStep {
    pub(crate) fn new(action: Option<&str>, detail: impl ToString) -> Self {
        Self { action: action.map(str::to_owned), detail: detail.to_string(), ..Self::default() }
    }
}

impl fmt::Display for FirewallStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = [
            self.reply.then(|| "the reply".to_owned()),
            (self.stage != PolicyStage::Normal).then(|| self.stage.to_string()),
            self.tier.as_ref().map(|name| format!("tier {name}")),
            self.policy.as_ref().map(|name| format!("policy {name}")),
            self.profile.as_ref().map(|name| format!("profile {name}")),
            self.rule.map(|number| format!("rule {number}")),
        ];
        let place = Vec::from_iter(place.into_iter().flatten()).join(", ");
        let colon = if place.is_empty() { "" } else { ": " };
        write!(f, "{:8}{place}{colon}{}", self.action.as_deref().unwrap_or("-"), self.detail)
    }
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.host.as_ref().or(self.pod.as_ref()), self.address) {
            (Some(name), Some(address)) => write!(f, "{name} ({address})"),
            (Some(name), None) => f.write_str(name),
            (None, address) => address.iter().try_for_each(|address| write!(f, "{address}")),
        }
    }
}

impl Explanation {
    /// The lines for a person.
    pub fn lines(&self) -> Vec<String> {
        let Self { verdict, traffic, from, to, .. } = self;
        let staged = if self.staged { ", with the staged policies enforced" } else { "" };
        let mut lines = vec![format!("{traffic} from {from} to {to} is {verdict}{staged}.")];
        for (title, party, side) in [("Egress from", from, &self.egress), ("Ingress to", to, &self.ingress)] {
            let Some(side) = side else { continue };
            let endpoint = side.endpoint.as_ref().map(|name| format!(", through the HostEndpoint {name}"));
            lines.extend([String::new(), format!("{title} {party}{}: {}", endpoint.unwrap_or_default(), side.verdict)]);
            lines.extend(side.steps.iter().map(|step| format!("  {step}")));
        }
        lines.push(String::new());
        lines.extend(self.warnings.iter().map(|warning| format!("Warning: {warning}.")));
        lines.extend(self.notes.iter().map(|note| format!("Note: {note}.")));
        lines
    }
}
