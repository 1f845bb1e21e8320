//! Connections that used to succeed at a host, and are being denied now.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The number of such flows, by the name of the policy that denies them, or by one of the words below.
///
/// An agent keeps to the limits. A reader must not count on that.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NewlyDenied(pub BTreeMap<String, u32>);

impl NewlyDenied {
    /// No policy decides, and no profile allows. No policy's name has a parenthesis.
    pub const PROFILES: &str = "(profiles)";
    /// The host is closed, and no policy lets it forward them.
    pub const FORWARDING: &str = "(forwarding)";
    /// Policy allows them, and the kernel drops them.
    pub const OTHER_FIREWALL: &str = "(other firewall)";
    /// The agent cannot work out what denies them.
    pub const UNKNOWN: &str = "(unknown)";
    /// The policies for which there was no room.
    pub const OTHERS: &str = "(others)";
    pub const WORDS: [&str; 5] = [Self::PROFILES, Self::FORWARDING, Self::OTHER_FIREWALL, Self::UNKNOWN, Self::OTHERS];

    /// Besides [`Self::OTHERS`].
    pub const MAX_NAMES: usize = 4;
    pub const MAX_NAME_BYTES: usize = 128;

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Keeps the `most` names with the most flows, and adds the rest to [`Self::OTHERS`].
    pub fn abridge(&mut self, most: usize) {
        let mut others = self.0.remove(Self::OTHERS).unwrap_or(0);
        let mut named = Vec::from_iter(std::mem::take(&mut self.0));
        named.sort_by_key(|(_, flows)| std::cmp::Reverse(*flows));
        for (_, flows) in named.split_off(most.min(named.len())) {
            others = others.saturating_add(flows);
        }
        self.0.extend(named);
        self.0.extend((others > 0).then(|| (Self::OTHERS.to_owned(), others)));
    }
}

#[test]
fn abridging_keeps_the_largest_and_the_sum() {
    let of =
        |pairs: &[(&str, u32)]| NewlyDenied(pairs.iter().map(|(name, flows)| (name.to_string(), *flows)).collect());
    let mut denied = of(&[("a", 1), ("b", 7), ("c", 2), (NewlyDenied::OTHERS, 10)]);
    denied.abridge(1);
    assert_eq!(denied, of(&[("b", 7), (NewlyDenied::OTHERS, 13)]));
}
