//! The two spellings of policies' keys.

use crate::key::ADDED_TIERS;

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
        let mut parts = key.strip_prefix(b"/calico/v1/policy/")?.split(|&byte| byte == b'/');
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
