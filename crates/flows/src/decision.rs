//! What policy says of a flow at one host.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Decision {
    pub outcome: PolicyOutcome,
    pub decider: Decider,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum PolicyOutcome {
    Allowed,
    Denied,
    Unknown,
}

/// The step of the firewall that has the last word.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Decider {
    Rule(RulePlace),
    /// No rule of the tier decides. `policy` is the last one there that selects the host.
    EndOfTier {
        tier: String,
        policy: String,
    },
    /// `rule` is counted from 1.
    Profile {
        name: String,
        rule: u32,
    },
    /// No policy and no profile decides.
    EndOfProfiles,
    /// A failsafe port, or another rule that the agent adds to let the host work.
    Failsafe,
    /// No HostEndpoint covers the interface, or no policy applies to what is forwarded.
    Unfiltered,
    /// Why the outcome is unknown, or a step of another kind.
    Other(String),
    /// Only a break-glass on the host allows it.
    BreakGlass,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RulePlace {
    pub tier: String,
    /// As `explain` spells it.
    pub policy: String,
    pub is_egress: bool,
    /// Counted from 1.
    pub rule: u32,
}

impl Decider {
    /// The words of [`Self::Other`] for the agent's own rule that drops what a closed host would forward.
    pub const CLOSED_FORWARDING: &str = "the host is closed to forwarded traffic";
}

impl Decision {
    /// Whether the kernel did otherwise than policy says, as when another firewall drops a connection.
    pub fn disagrees_with(&self, allowed: bool) -> bool {
        self.outcome == if allowed { PolicyOutcome::Denied } else { PolicyOutcome::Allowed }
    }
}

/// Such as `allowed: db, rule 2`.
impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.outcome, self.decider)
    }
}

impl fmt::Display for Decider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(place) => place.fmt(f),
            Self::EndOfTier { tier, .. } => write!(f, "end of tier {tier}"),
            Self::Profile { name, rule } => write!(f, "profile {name}, rule {rule}"),
            Self::EndOfProfiles => f.write_str("no policy or profile allows it"),
            Self::Failsafe => f.write_str("failsafe"),
            Self::Unfiltered => f.write_str("unfiltered"),
            Self::BreakGlass => f.write_str("break-glass"),
            Self::Other(text) => f.write_str(text),
        }
    }
}

/// A policy's ingress and egress rules are counted apart.
impl fmt::Display for RulePlace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}rule {}", self.policy, if self.is_egress { "egress " } else { "" }, self.rule)
    }
}
