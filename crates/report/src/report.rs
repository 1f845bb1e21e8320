//! What an agent says of its host. All of it is the host's own claim.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{BreakGlass, Faults, NewlyDenied, QuarantineProgress, Translation, TunnelNeeds};

/// The longest [`HostReport::details`]. A gateway ignores longer ones.
pub const MAX_REPORT_BYTES: usize = 4096;
/// The longest list in them. An empty item takes 3 bytes of JSON and 20 times that in memory, where a gateway keeps it.
const MAX_REPORT_ITEMS: usize = 64;

/// Each report replaces the one before. Its JSON lacks the first two fields, which the stream and a listing both carry
/// beside that JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HostReport {
    /// `None` until a Felix has connected.
    #[serde(skip)]
    pub felix_version: Option<String>,
    /// What keeps the host from enforcing its policy. `None` until the agent has looked.
    #[serde(skip)]
    pub faults: Option<Faults>,
    /// The inbound and outbound ports that no policy can close, in the spelling of Felix's failsafes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failsafes: Option<[String; 2]>,
    #[serde(skip_serializing_if = "TunnelNeeds::is_empty")]
    pub needs: TunnelNeeds,
    /// An override of Felix's settings lets what policy allows skip the host's own firewall.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub accepts_outright: bool,
    #[serde(skip_serializing_if = "QuarantineProgress::is_absent")]
    pub quarantines: QuarantineProgress,
    /// The endpoint that the agent has kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// The fingerprints of the CAs that the agent trusts. It is empty if it trusts the public ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trusts: Option<Vec<String>>,
    /// Why the agent has not followed the cluster's endpoint or CAs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stuck: Option<String>,
    /// `None` from an agent that adds no rules of its own, and leaves the failsafes to Felix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub firewall: Option<FirewallState>,
    /// What strangers can reach although no policy names it, such as `interface eth1`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub uncovered: Vec<String>,
    /// Why the firewall is not the one that the cluster's policy describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diverges: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    /// Whether its Felix cannot work from a scope. That earns the host nothing, but names it to the operator.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub needs_whole_stream: bool,
    /// The flows that used to succeed, and are being denied. That is no fault, since an operator may mean it.
    #[serde(skip_serializing_if = "NewlyDenied::is_empty")]
    pub newly_denied: NewlyDenied,
    /// Its last attempt to count its connections failed, or counting is turned off. It then sees no new denial.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub not_counting: bool,
    /// Those that stand, and those that have lately ended. The oldest is first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub break_glass: Vec<BreakGlass>,
}

/// The part of a report that a replica counts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FirewallState {
    pub exposure: Exposure,
    /// The host was closed, and has ceased to be so within the last hour.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub opened: bool,
    /// The stored copy cannot be written, so a boot would bring older rules.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unstored: bool,
}

/// What becomes of a stranger's connection that no rule names.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "kebab-case")]
pub enum Exposure {
    /// It is let in on every interface.
    Open,
    /// It is dropped on some interface, and let in on another or forwarded.
    PartlyClosed,
    Closed,
    /// Nothing reads the kernel's rules.
    #[default]
    #[serde(other)]
    Unchecked,
}

impl Exposure {
    pub const ALL: [Self; 4] = [Self::Open, Self::PartlyClosed, Self::Closed, Self::Unchecked];

    /// One word, for tables and metrics.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The ways into a host. An `Option<String>` is the HostEndpoint that is for an interface alone, if there is one.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    /// Each address with the HostEndpoint of its interface.
    pub addresses: BTreeMap<IpAddr, Option<String>>,
    /// The link-local IPv6 addresses of the interfaces that have those, as far as there is room.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub link_local: Vec<IpAddr>,
    /// Ranges that hold the addresses for which there was no room.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_addresses: Vec<IpNet>,
    /// Each route with the HostEndpoint of its interface. `None` if they are too many.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub routes: Option<Vec<(IpNet, Option<String>)>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub translations: Vec<Translation>,
    /// Felix has been told to leave IPv6 alone.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_unfiltered_ipv6: bool,
}

impl HostReport {
    /// Its JSON, as the stream carries it.
    pub fn details(&self) -> String {
        serde_json::to_string(self).expect("the keys of its maps are text, so it is always JSON")
    }

    /// Details that are too long or unreadable count as absent.
    pub fn from_details(json: &[u8]) -> Self {
        let json = Some(json).filter(|json| json.len() <= MAX_REPORT_BYTES);
        let report = json.and_then(|json| serde_json::from_slice::<Self>(json).ok());
        report.filter(|report| report.longest_list() <= MAX_REPORT_ITEMS).unwrap_or_default()
    }

    fn longest_list(&self) -> usize {
        let of_network = self.network.iter().flat_map(|it| {
            [
                it.addresses.len(),
                it.link_local.len(),
                it.other_addresses.len(),
                it.routes.as_ref().map_or(0, Vec::len),
                it.translations.len(),
            ]
        });
        let others = [self.uncovered.len(), self.trusts.as_ref().map_or(0, Vec::len), self.newly_denied.0.len()];
        let targets = self.break_glass.iter().map(|it| it.opening.targets.len());
        of_network
            .chain(others)
            .chain(targets)
            .chain([self.needs.addresses().count(), self.break_glass.len()])
            .max()
            .unwrap_or(0)
    }

    /// False for a report of only a version and faults, and for one whose details counted as absent.
    pub fn has_details(&self) -> bool {
        *self != Self { felix_version: self.felix_version.clone(), faults: self.faults, ..Self::default() }
    }

    /// Whether the host has said that it has `address`, or that it may have.
    pub fn may_claim(&self, address: IpAddr) -> bool {
        self.network.as_ref().is_some_and(|it| it.addresses.contains_key(&address) || it.may_have_unlisted(address))
    }
}

impl Network {
    /// Whether the address may be among those that are not listed one by one.
    pub fn may_have_unlisted(&self, address: IpAddr) -> bool {
        !self.addresses.contains_key(&address) && self.other_addresses.iter().any(|range| range.contains(&address))
    }
}

#[test]
fn details_that_would_take_much_memory_count_as_absent() {
    let listing = |count| format!(r#"{{"network":{{"translations":[{}]}}}}"#, vec!["{}"; count].join(","));
    assert!(HostReport::from_details(listing(MAX_REPORT_ITEMS).as_bytes()).has_details());
    assert!(!HostReport::from_details(listing(MAX_REPORT_ITEMS + 1).as_bytes()).has_details());
}
