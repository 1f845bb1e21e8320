//! Whether a change to one key can make a host's firewall deny what it allowed.

use std::collections::BTreeSet;

use ipnet::IpNet;
use serval_calico::{
    Key, Protocol,
    key::PROFILE_LABELS_PREFIX,
    rule::{Action, Criteria, PolicyRule, PortMatch},
    value,
};

use super::{FlowJudge, ways::HostFirewalls};
use crate::{
    ClusterPolicy,
    address_test::MemberFilter,
    endpoint::{LabelledEndpoint, Unreadable, endpoint_value},
    policy::selector_of,
};

/// With more, any connection may be denied.
const MAX_NETWORKS: usize = 4096;

/// The connections that some changes may have denied.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum NewDenials {
    #[default]
    None,
    /// Those with an end in one of these.
    Within(BTreeSet<IpNet>),
    Any,
}

/// What a member adds to one of a rule's sets. Only the set of a named port has protocols and ports.
type SetEntries = BTreeSet<(IpNet, Option<(Protocol, u16)>)>;

impl NewDenials {
    pub fn add(&mut self, more: Self) {
        *self = match (std::mem::take(self), more) {
            (Self::None, all) | (all, Self::None) => all,
            (Self::Within(mut networks), Self::Within(more)) if networks.len() + more.len() <= MAX_NETWORKS => {
                networks.extend(more);
                Self::Within(networks)
            }
            _ => Self::Any,
        }
    }

    fn any_if(is_so: bool) -> Self {
        if is_so { Self::Any } else { Self::None }
    }
}

impl FlowJudge {
    /// What a change of `key` may deny, between two `values` of which one may be empty. It holds as long as no change since
    /// the making of this judge has given [`NewDenials::Any`]. `store` has the current value of a key.
    pub fn new_denials<'s>(
        &self,
        key: &[u8],
        values: [&[u8]; 2],
        store: impl Fn(&[u8]) -> Option<&'s [u8]>,
    ) -> NewDenials {
        let (Ok(firewalls), Ok(name)) = (&self.firewalls, str::from_utf8(key)) else { return NewDenials::Any };
        let own = &firewalls.interfaces.endpoints;
        let mut present = values.into_iter().filter(|value| !value.is_empty());
        let is_own_profile = |name: &str| own.iter().flat_map(|endpoint| &endpoint.profiles).any(|it| it == name);
        NewDenials::any_if(match Key::parse(key) {
            _ if values[0] == values[1] => false,
            Key::HostEndpoint { host, .. } if own.iter().all(|endpoint| host.is(&endpoint.host)) => true,
            Key::HostEndpoint { .. } | Key::Workload { .. } | Key::NetworkSet(_) => {
                return match values.map(|value| member(name, value, &store)) {
                    [Ok(before), Ok(after)] => of_member(firewalls, [before.as_ref(), after.as_ref()]),
                    _ => NewDenials::Any,
                };
            }
            Key::Policy(policy) => {
                let selects_host = |value| match selector_of((name, value)) {
                    Ok(selector) => own.iter().any(|endpoint| endpoint.is_selected_by(&selector)),
                    Err(_) => true,
                };
                !policy.is_staged() && present.any(selects_host)
            }
            Key::Tier(_) | Key::UnknownPolicy => true,
            Key::ProfileRules(profile) => is_own_profile(&profile.unescaped()),
            Key::ProfileLabels(profile) => {
                is_own_profile(&profile.unescaped()) || changes_tested_label(firewalls, values)
            }
            Key::EndpointSlice(_) => present
                .filter_map(value::slice_service)
                .any(|service| rule_ends(firewalls).any(|(_, criteria)| criteria.service().as_ref() == Some(&service))),
            _ => false,
        })
    }
}

fn rule_ends(firewalls: &HostFirewalls) -> impl Iterator<Item = (&PolicyRule, &Criteria)> {
    let rules = firewalls.all().flat_map(|(firewall, _)| firewall.rules());
    rules.flat_map(|rule| [(rule, &rule.source), (rule, &rule.destination)])
}

fn changes_tested_label(firewalls: &HostFirewalls, values: [&[u8]; 2]) -> bool {
    let mut tested = Vec::new();
    for selector in rule_ends(firewalls).flat_map(|(_, criteria)| criteria.selector.iter().flatten()) {
        selector.list_labels(&mut tested);
    }
    let [before, after] = values.map(|value| value::profile_labels(value).unwrap_or_default());
    before.differences(&after).iter().any(|name| tested.contains(name))
}

/// With the labels that it inherits. `None` for an empty value.
fn member<'s>(
    key: &str,
    value: &[u8],
    store: impl Fn(&[u8]) -> Option<&'s [u8]>,
) -> Result<Option<LabelledEndpoint>, Unreadable> {
    if value.is_empty() {
        return Ok(None);
    }
    let value = endpoint_value((key, value))?;
    let keys = Vec::from_iter(value.profiles.iter().map(|name| format!("{PROFILE_LABELS_PREFIX}{name}")));
    let profiles = ClusterPolicy::read(keys.iter().filter_map(|key| Some((key.as_bytes(), store(key.as_bytes())?))));
    profiles.labelled(key, value).map(Some)
}

/// A rule that allows denies more when it matches less, and one that denies when it matches more.
fn of_member(firewalls: &HostFirewalls, versions: [Option<&LabelledEndpoint>; 2]) -> NewDenials {
    let mut networks = BTreeSet::new();
    for (rule, criteria) in rule_ends(firewalls).filter(|(rule, _)| rule.action != Action::Log) {
        let mut compare = |is_negated: bool, entries: &dyn Fn(&LabelledEndpoint) -> SetEntries| {
            let [mut before, mut after] = versions.map(|member| member.map(entries).unwrap_or_default());
            if is_negated {
                std::mem::swap(&mut before, &mut after);
            }
            let fewer = before.difference(&after).filter(|_| rule.action != Action::Deny);
            let more = after.difference(&before).filter(|_| rule.action != Action::Allow);
            networks.extend(fewer.chain(more).map(|(network, _)| *network));
        };
        let addresses = |member: &LabelledEndpoint, is_in: bool| {
            member.networks.iter().take_while(|_| is_in).map(|network| (*network, None)).collect()
        };
        if let Some((filter, is_negated)) = MemberFilter::of_selectors(criteria) {
            compare(is_negated, &|member| addresses(member, filter.selects(member)));
        }
        for (is_negated, ports) in [false, true].into_iter().zip(&criteria.ports) {
            for port in ports {
                if let PortMatch::Named(name) = port {
                    compare(is_negated, &|member| named_ports(member, criteria, name));
                }
            }
        }
    }
    match networks.len() {
        0 => NewDenials::None,
        1..=MAX_NETWORKS => NewDenials::Within(networks),
        _ => NewDenials::Any,
    }
}

fn named_ports(member: &LabelledEndpoint, criteria: &Criteria, name: &str) -> SetEntries {
    let ports = member.ports_named(name).filter(|_| MemberFilter::of_ports(criteria).selects(member));
    ports.flat_map(|port| member.networks.iter().map(move |network| (*network, Some(port)))).collect()
}
