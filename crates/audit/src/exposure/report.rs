//! What `servalctl exposure` answers. Its JSON is these types.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Serialize, Serializer};
use serval_calico::Protocol;
use serval_explain::{Verdict, exact::OwnAddress};

use crate::{
    HostWarning,
    wording::{AddressCatalog, AddressMention, ConnectionRow, spell_addresses},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FleetExposure {
    /// False if some of the answer is unknown because the policy is too complex.
    pub complete: bool,
    /// The traffic that was asked about. `None` is all.
    pub only: Option<String>,
    /// The hosts that have one answer, in the order of their first names.
    pub groups: Vec<ExposedHosts>,
    pub address_sets: AddressCatalog,
    /// These two are of the whole cluster. They are left empty where only some traffic was asked about.
    pub idle_rules: Vec<IdleRuleReport>,
    pub policies_selecting_nothing: Vec<String>,
    pub warnings: Vec<HostWarning>,
}

#[derive(Serialize)]
pub struct ExposedHosts {
    pub text: String,
    pub hosts: Vec<String>,
    /// There is one unless a host's addresses differ.
    pub sections: Vec<ExposureSection>,
    /// What the hosts would pass on as routers, if that was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub routed: Option<ExposureSection>,
}

#[derive(Serialize)]
pub struct ExposureSection {
    /// By host. It is empty for what is routed.
    #[serde(serialize_with = "spell_addresses")]
    pub addresses: BTreeMap<String, Vec<OwnAddress>>,
    pub rows: Vec<ExposureRow>,
    /// Whether all that is in none of the rows is denied. If not, the policy is too complex to tell.
    pub complete: bool,
    /// Whether the rows have every connection of their IP versions.
    #[serde(skip)]
    pub(super) denies_nothing: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ExposureRow {
    /// Allowed or unknown.
    pub verdict: Verdict,
    /// The destination is any, unless they are routed.
    #[serde(flatten)]
    pub connections: ConnectionRow,
    /// What admits them, or why that is unknown.
    pub by: Vec<String>,
    /// Where a NAT rule sends them. The verdict is for the case that this rule applies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forwarded_to: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stopped_by_own_egress: Option<AddressMention>,
    /// `None` unless one of the hosts has said what listens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listening: Option<Vec<ExposedListener>>,
    /// Whether it has most protocols, and other rows have the rest of its sources' traffic. For an allowed row, those
    /// are allowed too. The text then spares the reader that list of exceptions.
    #[serde(skip)]
    pub(super) completes_its_sources: bool,
}

/// A port of a row on which something listens.
#[derive(Debug, Serialize)]
pub struct ExposedListener {
    #[serde(serialize_with = "spell_protocol")]
    pub protocol: Protocol,
    pub port: u16,
    /// On how many of the section's hosts.
    pub hosts: usize,
    /// Units, or else users.
    pub owners: BTreeSet<String>,
}

#[derive(Debug, Serialize)]
pub struct IdleRuleReport {
    /// Such as `policy db, rule 2`.
    pub rule: String,
    pub why: String,
}

fn spell_protocol<S: Serializer>(protocol: &Protocol, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(protocol)
}

impl FleetExposure {
    pub fn hosts(&self) -> impl Iterator<Item = &str> {
        self.groups.iter().flat_map(|group| &group.hosts).map(String::as_str)
    }
}
