//! A scope and a firewall, worked out from nothing by loops over the model's entries.

use std::collections::{BTreeMap, BTreeSet};

use super::world::{ALWAYS, Body, Entry, IPIP, Keys, Kind, NAMESPACE, NAT, Name, PORTS, Sel, Side, TENANT, VXLAN};
use crate::FelixNeeds;

macro_rules! rules {
    ($($name:ident),* $(,)?) => {
        /// A reason for a key to be in a scope.
        #[derive(Debug, Clone, Copy, PartialEq)]
        pub enum Rule { $($name),* }
        pub const RULES: &[Rule] = &[$(Rule::$name),*];
    };
}

rules![
    Globals,
    Tiers,
    TunnelAddresses,
    Nodes,
    AskedForNodes,
    AskedForEverything,
    PinnedTunnels,
    IpipPool,
    VxlanPool,
    VxlanV6Pool,
    NatExclusions,
    GlobalSwitch,
    HostSwitch,
    Always,
    OwnSettings,
    OwnEndpoints,
    PolicySelector,
    PolicyHint,
    NamespacedHintIsIgnored,
    NamespaceConfines,
    ProfileRules,
    ProfileLabels,
    Inheritance,
    FirstProfileWins,
    Selector,
    SelectorLessNegation,
    LoneNegation,
    NamedPort,
    NegatedNamedPort,
    Service,
    HostIsNode,
    UnknownKey,
    UnknownPolicyKey,
    UnknownPolicyField,
    UnknownProfileField,
    UnknownRuleField,
    UnknownOwnField,
    MalformedPolicySelector,
    MalformedRuleSelector,
    UnreadablePolicy,
    UnreadableProfileRules,
    UnreadableProfileLabels,
    UnreadableOwnEndpoint,
    UnreadableMember,
    UnreadableSlice,
    ProfilesOfUnreadableMember,
];

/// The key of a policy or a profile, and the place of a rule in it.
type IpSet<'a> = (&'a str, usize);

/// What Felix makes of a set of keys.
#[derive(Debug, PartialEq)]
pub struct Firewall<'a> {
    /// The values of the host's own endpoints, of the policies and profiles that apply to it, and of the Nodes in use.
    pub rules: Vec<&'a str>,
    /// For each key that is in an IP set: its value, and those sets.
    pub members: BTreeMap<&'a str, (&'a str, Vec<IpSet<'a>>)>,
}

#[derive(Clone)]
pub struct Plain<'a> {
    pub keys: &'a Keys,
    pub host: Name,
    felix: FelixNeeds,
    /// Whether an unreadable value may say anything, as it does to the index. To Felix it says nothing.
    doubts: bool,
    /// A rule to leave out, which shows that the seeds depend on it.
    pub without: Option<Rule>,
    profiles: Vec<&'a Entry>,
}

impl<'a> Plain<'a> {
    pub fn new(keys: &'a Keys, host: Name, felix: FelixNeeds) -> Self {
        let profiles = keys.values().filter(|entry| matches!(entry.kind, Kind::ProfileLabels(_)));
        Self { keys, host, felix, doubts: false, without: None, profiles: profiles.map(|entry| &**entry).collect() }
    }

    pub fn scope(&self) -> BTreeSet<&'a str> {
        if !self.doubts {
            return Self { doubts: true, ..self.clone() }.scope();
        }
        let mut scope: Vec<&Entry> = self.entries().filter(|entry| self.is_needed_itself(entry)).collect();
        let is_asked = self.felix == FelixNeeds::Everything && self.on(Rule::AskedForEverything);
        if is_asked || scope.iter().any(|entry| self.needs_everything(entry)) {
            return self.entries().map(|entry| &*entry.key).collect();
        }
        scope.extend(scope.clone().into_iter().flat_map(|entry| self.members(entry)));
        if self.on(Rule::ProfileLabels) {
            scope.extend(scope.clone().into_iter().flat_map(|entry| self.profiles_of(entry)));
        }
        if self.on(Rule::ProfilesOfUnreadableMember) && scope.iter().copied().any(is_unreadable_endpoint) {
            scope.extend(&self.profiles);
        }
        scope.into_iter().map(|entry| &*entry.key).collect()
    }

    pub fn firewall(&self) -> Firewall<'a> {
        let mut firewall = Firewall { rules: self.own().map(|own| &*own.json).collect(), members: BTreeMap::new() };
        let nodes = self.entries().filter(|entry| matches!(entry.kind, Kind::Node(_) | Kind::TunnelAddress(_)));
        firewall.rules.extend(nodes.filter(|_| self.uses_nodes()).map(|node| &*node.json));
        for entry in self.entries().filter(|entry| is_valid(entry) && self.applies(entry)) {
            firewall.rules.push(&entry.json);
            for (at, side) in sides(entry).iter().enumerate() {
                for member in self.entries().filter(|member| self.is_member(side, member)) {
                    firewall.members.entry(&member.key).or_insert((&member.json, Vec::new())).1.push((&entry.key, at));
                }
            }
        }
        firewall
    }

    /// The entries without which Felix would misread this one.
    pub fn dependencies(&self, entry: &'a Entry) -> Vec<&'a Entry> {
        let mut found = self.profiles_of(entry);
        if is_valid(entry) {
            // A host's own endpoints go last, even those that its own rules select.
            found.extend(self.members(entry).into_iter().filter(|member| member.kind != Kind::HostEndpoint(self.host)));
        }
        if entry.kind == Kind::HostEndpoint(self.host) {
            found.extend(self.entries().filter(|rules| is_valid(rules) && self.applies_to(rules, entry)));
        }
        found
    }

    fn on(&self, rule: Rule) -> bool {
        self.without != Some(rule)
    }

    fn entries(&self) -> impl Iterator<Item = &'a Entry> + use<'a> {
        self.keys.values().map(|entry| &**entry)
    }

    fn own(&self) -> impl Iterator<Item = &'a Entry> {
        self.entries().filter(|entry| entry.kind == Kind::HostEndpoint(self.host))
    }

    fn is_needed_itself(&self, entry: &Entry) -> bool {
        let rule = match (entry.kind, &entry.body) {
            _ if ALWAYS.contains(&&*entry.key) => Rule::Always,
            (Kind::Global | Kind::Pool { .. } | Kind::Switch(None, _), _) => Rule::Globals,
            (Kind::Tier, _) => Rule::Tiers,
            (Kind::TunnelAddress(host), _) if host == self.host || self.uses_nodes() => Rule::TunnelAddresses,
            (Kind::Node(host), _) if host == self.host || self.uses_nodes() => Rule::Nodes,
            (Kind::Unknown, _) => Rule::UnknownKey,
            (Kind::UnknownPolicy, _) => Rule::UnknownPolicyKey,
            (Kind::Setting(host) | Kind::Switch(Some(host), _), _) if host == self.host => Rule::OwnSettings,
            (Kind::HostEndpoint(host), _) if host == self.host => Rule::OwnEndpoints,
            (Kind::Policy, _) if self.is_kept_away(entry) => return false,
            (Kind::Policy, Body::NoJson) => Rule::UnreadablePolicy,
            (Kind::Policy, Body::Rules { unknown_field: true, .. }) => Rule::UnknownPolicyField,
            (Kind::Policy, Body::Rules { selector: Some(selector), .. }) if selector.is_malformed() => {
                Rule::MalformedPolicySelector
            }
            (Kind::Policy | Kind::ProfileRules(_), _) => return self.applies(entry),
            _ => return false,
        };
        self.on(rule)
    }

    /// Whether a policy stays in its namespace, and no endpoint of the host is there.
    fn is_kept_away(&self, policy: &Entry) -> bool {
        let is_confined = matches!(policy.body, Body::Rules { selector: Some(Sel::Within(..)), .. });
        let may_be_there = |own: &Entry| {
            own.body != Body::NoJson && self.label(own, NAMESPACE).is_none_or(|label| label == Some(TENANT))
        };
        let is_hinted =
            matches!(policy.body, Body::Rules { hint: true, .. }) && !self.on(Rule::NamespacedHintIsIgnored);
        self.on(Rule::NamespaceConfines)
            && policy.is_namespaced()
            && is_confined
            && !is_hinted
            && !self.own().any(may_be_there)
    }

    fn uses_nodes(&self) -> bool {
        let pool = |rule, has: fn(bool, bool, bool) -> bool| {
            let mut pools = self.entries().filter_map(|entry| match (entry.kind, &entry.body) {
                (Kind::Pool { is_ipv6 }, &Body::Pool { ipip, vxlan }) => Some(has(is_ipv6, ipip, vxlan)),
                (Kind::Pool { .. }, _) => Some(true),
                _ => None,
            });
            self.on(rule) && pools.any(|has| has)
        };
        let setting = |name| {
            let find = |rule, host| self.entries().find(|it| self.on(rule) && it.kind == Kind::Switch(host, name));
            let found = find(Rule::HostSwitch, Some(self.host)).or(find(Rule::GlobalSwitch, None));
            found.map(|entry| entry.body == Body::Switch(true))
        };
        let tunnels = setting(IPIP).unwrap_or(pool(Rule::IpipPool, |_, ipip, _| ipip))
            || setting(VXLAN).unwrap_or(pool(Rule::VxlanPool, |is_ipv6, _, vxlan| vxlan && !is_ipv6));
        self.felix >= FelixNeeds::Nodes && self.on(Rule::AskedForNodes)
            || tunnels && !(self.felix == FelixNeeds::TunnelsOff && self.on(Rule::PinnedTunnels))
            || pool(Rule::VxlanV6Pool, |is_ipv6, _, vxlan| vxlan && is_ipv6)
            || setting(NAT) == Some(true) && self.on(Rule::NatExclusions)
    }

    /// Whether an entry that the host needs makes it need all others.
    fn needs_everything(&self, entry: &Entry) -> bool {
        let own = entry.kind == Kind::HostEndpoint(self.host);
        let rule = match (entry.kind, &entry.body) {
            (Kind::Node(host), _) if host == self.host => Rule::HostIsNode,
            (Kind::UnknownPolicy, _) => Rule::UnknownPolicyKey,
            (Kind::Policy, Body::NoJson) => Rule::UnreadablePolicy,
            (Kind::Policy, Body::Rules { unknown_field: true, .. }) => Rule::UnknownPolicyField,
            (Kind::ProfileRules(_), Body::NoJson) => Rule::UnreadableProfileRules,
            (Kind::ProfileRules(_), Body::Rules { unknown_field: true, .. }) => Rule::UnknownProfileField,
            (_, Body::NoJson) if own => Rule::UnreadableOwnEndpoint,
            (_, Body::Endpoint { unknown_field: true, .. }) if own => Rule::UnknownOwnField,
            _ if sides(entry).iter().any(|side| side.unknown_field) => Rule::UnknownRuleField,
            _ => return false,
        };
        self.on(rule)
    }

    fn applies(&self, rules: &Entry) -> bool {
        let is_ignored = rules.is_namespaced() && self.on(Rule::NamespacedHintIsIgnored);
        matches!(rules.body, Body::Rules { hint: true, .. }) && self.on(Rule::PolicyHint) && !is_ignored
            || self.own().any(|own| self.applies_to(rules, own))
    }

    fn applies_to(&self, rules: &Entry, own: &Entry) -> bool {
        match (rules.kind, &rules.body, &own.body) {
            (Kind::ProfileRules(name), _, Body::Endpoint { profiles, .. }) => {
                self.on(Rule::ProfileRules) && profiles.contains(&name)
            }
            (Kind::Policy, Body::Rules { selector: Some(selector), .. }, Body::Endpoint { .. }) => {
                self.on(Rule::PolicySelector) && self.selects(selector, own)
            }
            _ => false,
        }
    }

    fn members(&self, rules: &Entry) -> Vec<&'a Entry> {
        self.entries().filter(|entry| sides(rules).iter().any(|side| self.is_member(side, entry))).collect()
    }

    fn is_member(&self, side: &Side, entry: &Entry) -> bool {
        let ports: &[Name] = match &entry.body {
            Body::Slice(namespace, name) => return self.on(Rule::Service) && side.service == Some((namespace, name)),
            Body::Endpoint { ports, .. } => ports,
            Body::NoJson if self.doubts && entry.kind == Kind::Slice => {
                return self.on(Rule::UnreadableSlice)
                    && side.service.is_some_and(|(namespace, _)| namespace == TENANT);
            }
            _ if self.doubts && is_unreadable_endpoint(entry) && self.on(Rule::UnreadableMember) => &PORTS,
            _ => return false,
        };
        match (&side.selector, &side.not_selector) {
            (Some(selector), not) => {
                let excludes = |not: &Sel| *not != Sel::Malformed && self.decide(not, entry) == Some(true);
                self.on(Rule::Selector)
                    && self.selects(selector, entry)
                    && !(not.as_ref().is_some_and(excludes) && self.on(Rule::SelectorLessNegation))
            }
            (None, not) => {
                let has = |port: Option<Name>| port.is_some_and(|port| ports.contains(&port));
                self.on(Rule::LoneNegation) && not.as_ref().is_some_and(|not| self.selects(not, entry))
                    || self.on(Rule::NamedPort) && has(side.port)
                    || self.on(Rule::NegatedNamedPort) && has(side.not_port)
            }
        }
    }

    fn selects(&self, selector: &Sel, entry: &Entry) -> bool {
        self.decide(selector, entry) != Some(false)
    }

    /// `None` for "perhaps".
    fn decide(&self, selector: &Sel, entry: &Entry) -> Option<bool> {
        let label = |name| self.label(entry, name);
        let join = |verdicts: [Option<bool>; 2], decisive| match verdicts {
            _ if verdicts.contains(&Some(decisive)) => Some(decisive),
            [first, second] => first.and(second),
        };
        Some(match selector {
            Sel::Malformed => self.on(Rule::MalformedRuleSelector),
            Sel::All => true,
            Sel::Has(name) => label(name)?.is_some(),
            Sel::Compare(name, "==", value) => label(name)? == Some(value),
            Sel::Compare(name, "!=", value) => label(name)? != Some(value),
            Sel::Compare(name, "contains", part) => label(name)?.is_some_and(|value| value.contains(part)),
            Sel::Compare(name, "starts with", part) => label(name)?.is_some_and(|value| value.starts_with(part)),
            Sel::Compare(name, _, part) => label(name)?.is_some_and(|value| value.ends_with(part)),
            Sel::In(name, is, values) => label(name)?.is_some_and(|value| values.contains(&value)) == *is,
            Sel::Not(inner) => !self.decide(inner, entry)?,
            Sel::And(both) => join(both.each_ref().map(|inner| self.decide(inner, entry)), false)?,
            Sel::Or(both) => join(both.each_ref().map(|inner| self.decide(inner, entry)), true)?,
            Sel::Within(inner, namespace) => {
                join([self.decide(inner, entry), label(NAMESPACE).map(|label| label == Some(namespace))], false)?
            }
        })
    }

    /// `None` for "unknown".
    fn label(&self, entry: &Entry, name: Name) -> Option<Option<Name>> {
        let Body::Endpoint { labels, .. } = &entry.body else {
            let is_known = name == NAMESPACE && entry.is_namespaced();
            return is_known.then_some(Some(TENANT));
        };
        let mut inherited = self.profiles_of(entry).into_iter().filter_map(|profile| match &profile.body {
            Body::Labels(labels) if self.on(Rule::Inheritance) => labels.get(name).map(Some),
            Body::NoJson if self.doubts && self.on(Rule::UnreadableProfileLabels) => Some(None),
            _ => None,
        });
        let inherited = if self.on(Rule::FirstProfileWins) { inherited.next() } else { inherited.next_back() };
        labels.get(name).map(Some).or(inherited).map_or(Some(None), |known| known.map(|value| Some(*value)))
    }

    fn profiles_of(&self, entry: &Entry) -> Vec<&'a Entry> {
        let Body::Endpoint { profiles, .. } = &entry.body else { return Vec::new() };
        let find = |&name| self.profiles.iter().find(|entry| entry.kind == Kind::ProfileLabels(name)).copied();
        profiles.iter().filter_map(find).collect()
    }
}

fn sides(entry: &Entry) -> &[Side] {
    match &entry.body {
        Body::Rules { sides, .. } => sides,
        _ => &[],
    }
}

/// Whether it is a policy or a profile that Felix would take.
fn is_valid(entry: &Entry) -> bool {
    let Body::Rules { selector, sides, .. } = &entry.body else { return false };
    let mut selectors = sides.iter().flat_map(|side| [&side.selector, &side.not_selector]).chain([selector]);
    !selectors.any(|selector| selector.as_ref().is_some_and(Sel::is_malformed))
}

fn is_unreadable_endpoint(entry: &Entry) -> bool {
    entry.body == Body::NoJson && matches!(entry.kind, Kind::HostEndpoint(_) | Kind::Pod | Kind::NetworkSet)
}
