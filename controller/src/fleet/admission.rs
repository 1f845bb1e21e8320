//! Whether a claim that is within its group's bounds can have what it asks for. Nothing here does I/O.

use std::{collections::HashMap, net::IpAddr};

use serval_enrollment::{Claim, ClaimRefusal, RefusalReason};
use serval_fleet::endpoints::EndpointConfig;

use super::context::{AccountSummaries, LastSurvey, Nodes};
use crate::summaries::EndpointSummaries;

/// What a claim has been promised, until the watches show its objects.
#[derive(Default)]
pub struct HostReservation {
    pub host: String,
    pub group: String,
    pub fingerprint: String,
    pub addresses: Vec<IpAddr>,
}

/// Who has which name and address.
pub struct ExistingHosts<'a> {
    pub identities: &'a AccountSummaries,
    pub endpoints: &'a EndpointSummaries,
    pub nodes: &'a Nodes,
    /// By host.
    pub reserved: HashMap<&'a String, &'a HostReservation>,
    pub last_survey: &'a LastSurvey,
}

#[derive(Debug, PartialEq)]
pub enum ClaimDecision {
    New,
    /// The same machine has made this claim before, and some or all of its objects exist.
    Repeat,
    /// It waits until this host, which is overdue, has been removed.
    After(String),
    Refused(ClaimRefusal),
}

/// Anyone with the group's string can read a claim's key. So a repeat must ask for the same addresses too.
pub fn fingerprint(claim: &Claim, endpoint: &EndpointConfig) -> String {
    let text = format!("{} {:?}", claim.public_key, endpoint.addresses);
    blake3::hash(text.as_bytes()).to_hex()[..32].to_owned()
}

impl ExistingHosts<'_> {
    pub fn judge(&self, group: &str, max_hosts: u32, wanted: &EndpointConfig, fingerprint: &str) -> ClaimDecision {
        let name = &wanted.node;
        let stored = self.identities.get(name).map(|found| (found.group.as_deref(), found.claim.as_deref()));
        let promised = self.reserved.get(name).map(|found| (Some(&*found.group), Some(&*found.fingerprint)));
        let is_repeat = stored.or(promised) == Some((Some(group), Some(fingerprint)));
        let taken = |message: String| ClaimDecision::Refused(RefusalReason::Taken.because(message));

        let wanted_among = |addresses: &[IpAddr]| addresses.iter().copied().find(|ip| wanted.addresses.contains(ip));
        if self.nodes.contains_key(name) {
            return taken(format!("the name {name} is taken by a Node"));
        }
        if let Some(address) = self.nodes.values().find_map(|addresses| wanted_among(addresses)) {
            return taken(format!("the address {address} is taken by a Node"));
        }
        // Each host that is in the way, with the address that it has, or with none if it has the name.
        let mut holders = Vec::new();
        let has_name = stored.or(promised).is_some() || self.last_survey.connected.contains(name);
        holders.extend((has_name && !is_repeat).then_some((name, None)));
        let placed = self.endpoints.iter().map(|(endpoint, found)| (endpoint, &found.host, &found.addresses[..]));
        for (endpoint, host, addresses) in
            placed.chain(self.reserved.iter().map(|(&host, it)| (host, host, &it.addresses[..])))
        {
            if is_repeat && host == name {
                continue;
            }
            holders.extend((endpoint == name || host == name).then_some((host, None)));
            holders.extend(wanted_among(addresses).map(|address| (host, Some(address))));
        }
        // The message names no other host, since whoever has the string may be a thief.
        match holders.iter().find(|(host, _)| !self.last_survey.overdue.contains(*host)) {
            Some((_, None)) => return taken(format!("the name {name} is taken by another host")),
            Some((_, Some(address))) => return taken(format!("the address {address} is taken by another host")),
            None => {}
        }
        if let Some((host, _)) = holders.first() {
            return ClaimDecision::After(String::clone(host));
        }
        if is_repeat {
            return ClaimDecision::Repeat;
        }

        let members = self.identities.iter().filter(|(_, found)| found.group.as_deref() == Some(group));
        let promised =
            self.reserved.iter().filter(|(host, it)| it.group == group && !self.identities.contains_key(**host));
        if members.clone().count() + promised.count() < max_hosts as usize {
            return ClaimDecision::New;
        }
        match members.map(|(host, _)| host).find(|host| self.last_survey.overdue.contains(*host)) {
            Some(host) => ClaimDecision::After(host.clone()),
            None => ClaimDecision::Refused(
                RefusalReason::Full.because(format!("the group {group} is full: its limit is {max_hosts}")),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::context::AccountSummary, *};
    use crate::summaries::EndpointSummary;

    fn ip(last: u8) -> IpAddr {
        [10, 0, 0, last].into()
    }

    #[test]
    fn a_claim_gets_no_name_or_address_that_another_has() {
        let member = |claim: &str| AccountSummary {
            group: Some("web".into()),
            claim: Some(claim.into()),
            ..AccountSummary::default()
        };
        let placed = |host: &str, last| {
            EndpointSummary::of(serval_k8s::object::untyped(
                &serde_json::json!({"spec": {"node": host, "expectedIPs": [ip(last)]}}),
            ))
        };
        let identities = [
            ("web-1".into(), member("key-1")),
            ("old".into(), member("key-2")),
            ("bare".into(), AccountSummary::default()),
        ];
        let endpoints = [
            ("web-1".into(), placed("web-1", 1)),
            ("old".into(), placed("old", 2)),
            ("db-eth0".into(), placed("db", 3)),
        ];
        let reservation = HostReservation {
            host: "web-2".into(),
            group: "web".into(),
            fingerprint: "key-3".into(),
            addresses: vec![ip(4)],
        };
        let mut last_survey = LastSurvey { connected: ["shared".into()].into(), ..LastSurvey::default() };
        let (identities, endpoints, nodes) =
            (identities.into(), endpoints.into(), [("node".into(), [ip(5)].into())].into());
        let judge = |last_survey: &LastSurvey, group, max_hosts, host: &str, last, fingerprint| {
            let wanted = EndpointConfig { node: host.into(), addresses: vec![ip(last)], ..EndpointConfig::default() };
            let existing = ExistingHosts {
                identities: &identities,
                endpoints: &endpoints,
                nodes: &nodes,
                reserved: [(&reservation.host, &reservation)].into(),
                last_survey,
            };
            match existing.judge(group, max_hosts, &wanted, fingerprint) {
                ClaimDecision::Refused(refusal) => refusal.message,
                decision => format!("{decision:?}"),
            }
        };
        for name in ["web-1", "web-2", "old", "bare", "db", "db-eth0", "shared"] {
            assert_eq!(
                judge(&last_survey, "web", 9, name, 9, "x"),
                format!("the name {name} is taken by another host")
            );
        }
        for last in 1..=4 {
            let taken = format!("the address 10.0.0.{last} is taken by another host");
            assert_eq!(judge(&last_survey, "web", 9, "new", last, "x"), taken);
        }
        assert_eq!(judge(&last_survey, "web", 9, "node", 9, "x"), "the name node is taken by a Node");
        assert_eq!(judge(&last_survey, "web", 9, "new", 5, "x"), "the address 10.0.0.5 is taken by a Node");
        assert_eq!(judge(&last_survey, "web", 4, "new", 9, "x"), "New");
        assert_eq!(judge(&last_survey, "web", 3, "new", 9, "x"), "the group web is full: its limit is 3");
        assert_eq!(judge(&last_survey, "web", 1, "web-1", 1, "key-1"), "Repeat");
        assert_eq!(judge(&last_survey, "web", 1, "web-2", 4, "key-3"), "Repeat");
        assert!(judge(&last_survey, "db", 9, "web-1", 1, "key-1").contains("is taken"));

        last_survey.overdue.insert("old".into());
        for (max_hosts, name, last) in [(9, "old", 9), (9, "new", 2), (3, "new", 9)] {
            assert_eq!(judge(&last_survey, "web", max_hosts, name, last, "x"), r#"After("old")"#);
        }
        assert!(judge(&last_survey, "web", 9, "old", 1, "x").contains("10.0.0.1 is taken"));
    }
}
