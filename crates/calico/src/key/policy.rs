//! The two spellings of policies' keys, and the names in them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::spell::{EscapedName, POLICY_PREFIX, legacy_policy, within};

/// The first and the last tier, which an agent adds for its own host. No object of Kubernetes can have these names, and
/// the second sorts after those of other tiers that have no order.
pub const ADDED_TIERS: [&str; 2] = ["Serval", "zz_Serval"];

/// In the older format, this stands before a staged policy's name.
const STAGED_MARK: &str = "staged:";
const DEFAULT_TIER_PREFIX: &str = "default.";

/// How a Typha spells policy keys. Its hello does not say.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyFormat {
    /// `/calico/v1/policy/tier/<tier>/policy/<name>`, through Calico 3.31.
    Legacy,
    /// `/calico/v1/policy/<kind>/<namespace>/<name>`, from Calico 3.32.
    Modern,
}

impl KeyFormat {
    /// `None` for a key that is not a policy's, which both formats spell alike, and for a policy that an agent adds.
    pub fn of(key: &[u8]) -> Option<Self> {
        let mut parts = key.strip_prefix(POLICY_PREFIX.as_bytes())?.split(|&byte| byte == b'/');
        match parts.next()? {
            b"profile" => None,
            b"tier" => {
                let tier = parts.next()?;
                let is_added = ADDED_TIERS.iter().any(|added| added.as_bytes() == tier);
                (parts.next()? == b"policy" && !is_added).then_some(Self::Legacy)
            }
            _ => Some(Self::Modern),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Legacy => "legacy",
            Self::Modern => "modern",
        }
    }
}

/// The parts of a policy's key, in each [`KeyFormat`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PolicyKey<'a> {
    Legacy { tier: EscapedName<'a>, name: EscapedName<'a> },
    Modern { kind: &'a str, namespace: EscapedName<'a>, name: EscapedName<'a> },
}

impl PolicyKey<'_> {
    pub fn is_staged(self) -> bool {
        match self {
            Self::Legacy { name, .. } => split_namespace(&name.unescaped()).1.starts_with(STAGED_MARK),
            Self::Modern { kind, .. } => kind.starts_with("Staged"),
        }
    }

    /// In the newer format, only the value names the tier.
    pub fn tier(self) -> Option<String> {
        if let Self::Legacy { tier, .. } = self { Some(tier.unescaped().into()) } else { None }
    }

    /// The whole name in the older format, by which Felix sorted policies of equal order until Calico 3.32.
    pub fn legacy_name(self) -> Option<String> {
        let Self::Legacy { name, .. } = self else { return None };
        Some(name.unescaped().replacen(STAGED_MARK, "", usize::from(self.is_staged())))
    }

    pub fn name(self) -> PolicyName {
        if let Self::Modern { kind, namespace, name } = self {
            let kind = kind.trim_start_matches("Staged").into();
            return PolicyName { kind, namespace: namespace.unescaped().into(), name: name.unescaped().into() };
        }
        let whole = self.legacy_name().unwrap_or_default();
        let (namespace, name) = split_namespace(&whole);
        let (kind, name) = match name.strip_prefix("knp.default.") {
            Some(own) => ("KubernetesNetworkPolicy", own),
            None if name.starts_with("kanp.") || name.starts_with("kbanp.") => ("KubernetesAdminNetworkPolicy", name),
            None if namespace.is_empty() => ("GlobalNetworkPolicy", name),
            None => ("NetworkPolicy", name),
        };
        PolicyName { kind: kind.into(), namespace: namespace.into(), name: name.into() }
    }
}

fn split_namespace(name: &str) -> (&str, &str) {
    name.split_once('/').unwrap_or(("", name))
}

/// A staged policy has the name of the policy that it would replace.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyName {
    /// Without `Staged`.
    pub kind: String,
    /// Empty for a global policy.
    pub namespace: String,
    pub name: String,
}

impl PolicyName {
    /// In the older format, the name says which tier the policy is in.
    pub fn key(&self, format: KeyFormat, is_staged: bool) -> String {
        let Self { kind, namespace, name } = self;
        if format == KeyFormat::Modern {
            return format!("{POLICY_PREFIX}{}{kind}/{namespace}/{name}", if is_staged { "Staged" } else { "" });
        }
        let name = if kind == "KubernetesNetworkPolicy" { format!("knp.default.{name}") } else { name.clone() };
        let is_converted = name.starts_with("knp.default.") || name.starts_with("ossg.");
        let tier = name.split_once('.').filter(|_| !is_converted).map_or("default", |(tier, _)| tier);
        legacy_policy(tier, &within(namespace, &format!("{}{name}", if is_staged { STAGED_MARK } else { "" })))
    }
}

impl fmt::Display for PolicyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{}{slash}{}", self.namespace, self.name)
    }
}

/// In the older format, a policy of the default tier is the same with that tier in front of its name or without.
pub fn without_default_tier(name: &str) -> &str {
    name.strip_prefix(DEFAULT_TIER_PREFIX).unwrap_or(name)
}

/// `name` or `namespace/name` with the default tier in front if it lacks that, and otherwise without.
pub fn respelled(name: &str) -> String {
    let (namespace, own) = name.split_at(name.find('/').map_or(0, |slash| slash + 1));
    let bare = without_default_tier(own);
    format!("{namespace}{}{bare}", if bare == own { DEFAULT_TIER_PREFIX } else { "" })
}
