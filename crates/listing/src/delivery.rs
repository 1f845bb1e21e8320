//! The JSON of `GET /progress` and `GET /delivery`, by which `servalctl wait` follows a change to the hosts.

use serde::{Deserialize, Serialize};
use serval_report::{QuarantineProgress, Reach};

/// How far one replica's store has come. `P` has the details.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ReplicaProgress<P> {
    /// Names this moment to `GET /delivery`, on this replica's process alone.
    pub moment: String,
    /// The resource version of the last label on [`INSPECTOR_ACCOUNT`](serval_enrollment::INSPECTOR_ACCOUNT), or zero.
    pub mark: u64,
    #[serde(flatten)]
    pub progress: P,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeliveryStatus {
    /// False if no moment was given, or one of another process. No receipt then gets beyond [`Reach::Replica`].
    pub knows_moment: bool,
    pub hosts: Vec<Receipt>,
}

/// One stream of Felix's data. The names are short, since there are thousands.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Receipt {
    /// As in [`Presence`](crate::Presence).
    #[serde(rename = "n")]
    pub host: String,
    /// [`TunnelId::agent`](crate::TunnelId::agent).
    #[serde(rename = "a", skip_serializing_if = "Option::is_none")]
    pub agent: Option<u32>,
    #[serde(rename = "r")]
    pub reach: Reach,
    /// The gravest fault that its agent reports, unless Felix has everything.
    #[serde(rename = "f", skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
    /// Nothing reads its kernel, so [`Reach::Felix`] says only that Felix has been given everything.
    #[serde(rename = "u", skip_serializing_if = "std::ops::Not::not")]
    pub unchecked: bool,
    /// `None` unless an agent that adds rules has reported.
    #[serde(rename = "q", skip_serializing_if = "Option::is_none")]
    pub quarantines: Option<QuarantineProgress>,
}
