//! The versions of Calico, as far as they differ in what they make of an object.

use crate::{KeyFormat, key};

/// The setting in which a cluster's nodes note their version.
const VERSION_SETTING: &str = "CalicoVersion";

/// Each stands for the later ones too, up to the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
pub enum CalicoVersion {
    #[strum(to_string = "3.30", serialize = "3.31")]
    V3_30,
    #[strum(to_string = "3.32")]
    V3_32,
    #[strum(to_string = "3.33")]
    V3_33,
}

impl CalicoVersion {
    pub const NEWEST: Self = Self::V3_33;

    /// The version behind a store, whose values `value` looks up. `format` is that of its policies, if it has any.
    pub fn of_store<'a>(format: Option<KeyFormat>, value: impl Fn(&str) -> Option<&'a [u8]>) -> Self {
        let has_tiers = |version: Self| version.tiers().iter().all(|(name, ..)| value(&key::tier(name)).is_some());
        if format.map_or(has_tiers(Self::V3_30) && !has_tiers(Self::V3_32), |format| format == KeyFormat::Legacy) {
            return Self::V3_30;
        }
        let noted = value(&key::setting(None, VERSION_SETTING)).and_then(|text| str::from_utf8(text).ok());
        let minor = noted.and_then(|text| text.strip_prefix("v3.")?.split(['.', '-']).next()?.parse::<u32>().ok());
        if minor >= Some(33) { Self::V3_33 } else { Self::V3_32 }
    }

    pub fn key_format(self) -> KeyFormat {
        if self == Self::V3_30 { KeyFormat::Legacy } else { KeyFormat::Modern }
    }

    /// The tiers that Calico makes by itself: each name, its order, and whether its end passes.
    pub fn tiers(self) -> [(&'static str, f64, bool); 3] {
        let [first, last] = match self {
            Self::V3_30 => ["adminnetworkpolicy", "baselineadminnetworkpolicy"],
            Self::V3_32 | Self::V3_33 => ["kube-admin", "kube-baseline"],
        };
        [(first, 1e3, true), ("default", 1e6, false), (last, 1e7, true)]
    }

    /// The key and the value by which [`Self::of_store`] knows it.
    pub fn setting(self) -> (String, String) {
        (key::setting(None, VERSION_SETTING), format!("v{self}.0"))
    }
}
