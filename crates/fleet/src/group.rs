//! The HostGroup resource. Its CRD is generated from these types, so their comments are its manual.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serval_enrollment::{Claim, ClaimRefusal, RefusalReason};
use serval_plan::names;
use wildmatch::WildMatch;

use crate::{
    account::host_name,
    endpoint_edits::ALL_INTERFACES,
    endpoints::{ALLOW_PROFILE, EndpointConfig},
};

pub const DEFAULT_MAX_HOSTS: u32 = 1000;
/// An agent that has lost its tunnel tries again within 30 s, so a shorter time could remove a healthy host.
pub const SHORTEST_REMOVAL: Duration = Duration::from_secs(60);
/// The addresses that one host may have.
pub const MAX_ADDRESSES: usize = 8;

const NAME_RULE: &str = "self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')";
pub const BAD_NAME: &str = "a group's name must be up to 63 lower-case letters, digits and '-'";

/// What a machine that joins with the group's string may claim, and what it gets.
#[derive(Debug, Clone, Default, PartialEq, CustomResource, KubeSchema, Serialize, Deserialize)]
#[kube(
    group = "serval.internal",
    version = "v1",
    kind = "HostGroup",
    status = "HostGroupStatus",
    derive = "PartialEq",
    doc = "HostGroup lets machines enroll themselves, within bounds. It holds no secret.",
    validation = Rule::new(NAME_RULE).message(BAD_NAME),
    printcolumn(name = "Hosts", type_ = "integer", json_path = ".status.hosts"),
    printcolumn(name = "Max", type_ = "integer", json_path = ".spec.maxHosts"),
    printcolumn(name = "Remove after", type_ = "string", json_path = ".spec.removeAfter"),
    printcolumn(name = "Expires", type_ = "string", json_path = ".spec.expires"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct HostGroupSpec {
    /// The ranges in which a host's addresses must lie.
    #[schemars(length(min = 1, max = 64), inner(length(max = 43)))]
    #[x_kube(validation = Rule::new("self.all(range, isCIDR(range))").message("each must be a range such as 10.0.0.0/24"))]
    pub cidrs: Vec<String>,

    /// What a host's name must match. A * stands for any characters, and a ? for one. The default is *.
    #[schemars(pattern("^[-a-z0-9.*?]{1,253}$"))]
    pub name_pattern: Option<String>,

    /// How many hosts the group may have. The default is 1000.
    #[schemars(range(min = 1, max = 100_000))]
    pub max_hosts: Option<u32>,

    /// From this time on, no machine can join. The hosts that have joined stay.
    #[schemars(extend("format" = "date-time"))]
    pub expires: Option<String>,

    /// Makes the group ephemeral: a host that has been gone for this long loses its identity and its HostEndpoint. It is
    /// a time such as 10m or 2h, and at least 1m.
    #[schemars(pattern("^([0-9]{1,6}[hms]){1,3}$"), length(max = 21))]
    #[x_kube(validation = Rule::new("duration(self) >= duration('1m')").message("it must be at least 1m"))]
    pub remove_after: Option<String>,

    /// The labels of each new host's HostEndpoint.
    pub labels: Option<BTreeMap<String, String>>,

    /// The profiles of each new host's HostEndpoint. The default is projectcalico-default-allow. With an empty list, a
    /// host drops whatever no policy allows, and unless it is a router that includes what it would forward.
    #[schemars(length(max = 16))]
    pub profiles: Option<Vec<String>>,

    /// The interface that policy applies to, or * for all of them. The default is *.
    #[schemars(pattern("^([*]|[-_.A-Za-z0-9]{1,15})$"))]
    pub interface: Option<String>,

    /// Whether each new host is a router, which goes on forwarding when it is closed. The default is false.
    pub router: Option<bool>,
}

#[derive(Debug, Clone, Default, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostGroupStatus {
    /// How many hosts the group has.
    pub hosts: Option<u32>,

    /// Why hosts that are gone are not being removed, if that is so.
    pub removal_paused: Option<String>,
}

impl HostGroupSpec {
    pub fn max_hosts(&self) -> u32 {
        self.max_hosts.unwrap_or(DEFAULT_MAX_HOSTS)
    }

    pub fn name_pattern(&self) -> &str {
        self.name_pattern.as_deref().unwrap_or("*")
    }

    pub fn profiles(&self) -> Vec<String> {
        self.profiles.clone().unwrap_or_else(|| vec![ALLOW_PROFILE.to_owned()])
    }

    pub fn interface(&self) -> &str {
        self.interface.as_deref().unwrap_or(ALL_INTERFACES)
    }

    pub fn is_router(&self) -> bool {
        self.router.unwrap_or_default()
    }

    /// `None` unless the group is ephemeral.
    pub fn remove_after(&self) -> Option<Duration> {
        Some(humantime::parse_duration(self.remove_after.as_deref()?).ok()?.max(SHORTEST_REMOVAL))
    }

    /// A time that cannot be read counts as past.
    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires.as_deref().is_some_and(|expires| expires.parse().ok().is_none_or(|end: Timestamp| end <= now))
    }

    /// The HostEndpoint that a claim would get, if it is within the bounds. Others may have its name or addresses.
    pub fn bound(&self, group: &str, claim: &Claim, now: Timestamp) -> Result<EndpointConfig, ClaimRefusal> {
        if self.has_expired(now) {
            let when = self.expires.as_deref().unwrap_or_default();
            return Err(RefusalReason::Expired.because(format!("the group {group} expired on {when}")));
        }
        let name = host_name(&claim.host).map_err(|error| RefusalReason::OutOfBounds.because(error))?;
        let pattern = self.name_pattern();
        if !WildMatch::new(pattern).matches(&name) {
            let message = format!("the name {name} does not match {pattern}, the pattern of the group {group}");
            return Err(RefusalReason::OutOfBounds.because(message));
        }
        let mut labels = self.labels.clone().unwrap_or_default();
        labels.insert(names::GROUP_LABEL.to_owned(), group.to_owned());
        let mut endpoint = EndpointConfig {
            addresses: self.addresses(group, claim).map_err(|error| RefusalReason::OutOfBounds.because(error))?,
            node: name.clone(),
            name,
            interface: Some(self.interface().to_owned()),
            labels,
            profiles: self.profiles(),
        };
        if self.is_router() {
            endpoint.set_router(true);
        }
        if endpoint.profiles.is_empty() {
            endpoint.close();
        }
        Ok(endpoint)
    }

    fn addresses(&self, group: &str, claim: &Claim) -> Result<Vec<IpAddr>, String> {
        let ranges = Vec::from_iter(self.cidrs.iter().filter_map(|range| range.parse::<IpNet>().ok()));
        let bounds = || format!("the ranges of the group {group} ({})", self.cidrs.join(", "));
        let mut granted = Vec::new();
        for text in &claim.addresses {
            // Calico reads an IPv4 address in IPv6's spelling as the IPv4 address.
            let address = text.parse::<IpAddr>().map_err(|_| format!("{text:?} is not an IP address"))?.to_canonical();
            if ranges.iter().any(|range| range.contains(&address)) {
                granted.push(address);
            } else if claim.needs_all {
                return Err(format!("the address {address} is outside {}", bounds()));
            }
        }
        granted.sort();
        granted.dedup();
        match granted.len() {
            0 => Err(format!("none of the machine's addresses ({}) is in {}", claim.addresses.join(", "), bounds())),
            1..=MAX_ADDRESSES => Ok(granted),
            count => Err(format!("{count} addresses are in {}: name up to {MAX_ADDRESSES} with --address", bounds())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bound(spec: &HostGroupSpec, host: &str, addresses: &str, needs_all: bool) -> String {
        let addresses = addresses.split(' ').map(str::to_owned).collect();
        let claim = Claim { host: host.into(), addresses, needs_all, public_key: String::new() };
        match spec.bound("web", &claim, "2027-01-01T00:00:00Z".parse().unwrap()) {
            Ok(endpoint) => format!("{} {:?}", endpoint.node, endpoint.addresses),
            Err(refusal) => refusal.message,
        }
    }

    #[test]
    fn a_host_is_covered_whole_and_closed_for_forwarding_unless_it_is_a_router() {
        let claim = Claim { host: "a".into(), addresses: vec!["10.0.0.7".into()], ..Claim::default() };
        for (profiles, router, forwarding) in [
            (None, None, None),
            (Some(vec!["own".to_owned()]), None, None),
            (Some(vec![]), None, Some("closed")),
            (Some(vec![]), Some(false), Some("closed")),
            (Some(vec![]), Some(true), Some("open")),
            (None, Some(true), Some("open")),
        ] {
            let spec =
                HostGroupSpec { cidrs: vec!["10.0.0.0/24".into()], profiles, router, ..HostGroupSpec::default() };
            let endpoint = spec.bound("web", &claim, Timestamp::UNIX_EPOCH).unwrap();
            assert_eq!((endpoint.covers_all_interfaces(), endpoint.forwarding()), (true, forwarding), "{spec:?}");
        }
    }

    #[test]
    fn a_claim_gets_only_what_is_within_the_bounds() {
        let cidrs = vec!["10.0.0.0/24".into(), "::/0".into()];
        let mut spec = HostGroupSpec { cidrs, name_pattern: Some("web-*".into()), ..HostGroupSpec::default() };
        let many = Vec::from_iter((0..9).map(|last| format!("10.0.0.{last}"))).join(" ");
        for (host, addresses, needs_all, outcome) in [
            ("WEB-1.", "172.17.0.1 10.0.0.7 10.0.0.7", false, "web-1 [10.0.0.7]"),
            ("web-1", "2001:db8::7 ::ffff:10.0.0.7", true, "web-1 [10.0.0.7, 2001:db8::7]"),
            ("web-1", "10.0.0.7 10.0.1.7", true, "the address 10.0.1.7 is outside the ranges of the group web"),
            ("web-1", "::ffff:10.0.1.7", true, "the address 10.0.1.7 is outside"),
            ("web-1", "10.0.1.7", false, "none of the machine's addresses (10.0.1.7) is in the ranges"),
            ("web-1", "10.0.0.0/24", false, "\"10.0.0.0/24\" is not an IP address"),
            ("web-1", &many, false, "9 addresses are in the ranges"),
            ("db-web-1", "10.0.0.7", true, "the name db-web-1 does not match web-*"),
            ("web-1/../x", "10.0.0.7", true, "\"web-1/../x\" is not a host name"),
        ] {
            let found = bound(&spec, host, addresses, needs_all);
            assert!(found.starts_with(outcome), "{found}");
        }
        for (expires, outcome) in
            [("2027-01-01T00:00:01Z", "web-1"), ("2027-01-01T00:00:00Z", "the group web expired"), ("x", "the group")]
        {
            spec.expires = Some(expires.into());
            assert!(bound(&spec, "web-1", "10.0.0.7", true).starts_with(outcome), "{expires}");
        }
    }
}
