//! A scope and a firewall, worked out from nothing by loops over the model's entries.

use std::collections::{BTreeMap, BTreeSet};

use super::world::{ALWAYS, Body, Entry, Keys, Kind, Name, Sel, Side};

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
    Always,
    OwnSettings,
    OwnEndpoints,
    PolicySelector,
    PolicyHint,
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
    ProfilesOfUnreadableMember,
];

/// The key of a policy or a profile, and the place of a rule in it.
type IpSet<'a> = (&'a str, usize);

/// What Felix makes of a set of keys.
#[derive(Debug, PartialEq)]
pub struct Firewall<'a> {
    /// The values of the host's own endpoints, and of the policies and profiles that apply to it.
    pub rules: Vec<&'a str>,
    /// For each key that is in an IP set: its value, and those sets.
    pub members: BTreeMap<&'a str, (&'a str, Vec<IpSet<'a>>)>,
}

pub struct Plain<'a> {
    pub keys: &'a Keys,
    pub host: Name,
    /// A rule to leave out, which shows that the seeds depend on it.
    pub without: Option<Rule>,
    profiles: Vec<&'a Entry>,
}

impl<'a> Plain<'a> {
    pub fn new(keys: &'a Keys, host: Name) -> Self {
        let profiles = keys.values().filter(|entry| matches!(entry.kind, Kind::ProfileLabels(_)));
        Self { keys, host, without: None, profiles: profiles.map(|entry| &**entry).collect() }
    }

    pub fn scope(&self) -> BTreeSet<&'a str> {
        let mut scope: Vec<&Entry> = self.entries().filter(|entry| self.is_needed_itself(entry)).collect();
        if scope.iter().any(|entry| self.needs_everything(entry)) {
            return self.entries().map(|entry| &*entry.key).collect();
        }
        scope.extend(scope.clone().into_iter().flat_map(|entry| self.members(entry)));
        if self.on(Rule::ProfileLabels) {
            scope.extend(scope.clone().into_iter().flat_map(|entry| self.profiles_of(entry)));
        }
        if self.on(Rule::ProfilesOfUnreadableMember) && self.entries().any(is_unreadable_endpoint) {
            scope.extend(&self.profiles);
        }
        scope.into_iter().map(|entry| &*entry.key).collect()
    }

    pub fn firewall(&self) -> Firewall<'a> {
        let mut firewall = Firewall { rules: self.own().map(|own| &*own.json).collect(), members: BTreeMap::new() };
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
            (Kind::Global, _) => Rule::Globals,
            (Kind::Tier, _) => Rule::Tiers,
            (Kind::TunnelAddress, _) => Rule::TunnelAddresses,
            (Kind::Node(_), _) => Rule::Nodes,
            (Kind::Unknown, _) => Rule::UnknownKey,
            (Kind::UnknownPolicy, _) => Rule::UnknownPolicyKey,
            (Kind::Setting(host), _) if host == self.host => Rule::OwnSettings,
            (Kind::HostEndpoint(host), _) if host == self.host => Rule::OwnEndpoints,
            (Kind::Policy, Body::NoJson) => Rule::UnreadablePolicy,
            (Kind::Policy, Body::Rules { unknown_field: true, .. }) => Rule::UnknownPolicyField,
            (Kind::Policy, Body::Rules { selector: Some(Sel::Malformed), .. }) => Rule::MalformedPolicySelector,
            (Kind::Policy | Kind::ProfileRules(_), _) => return self.applies(entry),
            (Kind::ProfileLabels(_), Body::NoJson) => Rule::UnreadableProfileLabels,
            (_, Body::NoJson) => Rule::UnreadableMember,
            _ => return false,
        };
        self.on(rule)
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
            (Kind::ProfileLabels(_), Body::NoJson) => Rule::UnreadableProfileLabels,
            (_, Body::NoJson) if own => Rule::UnreadableOwnEndpoint,
            (_, Body::Endpoint { unknown_field: true, .. }) if own => Rule::UnknownOwnField,
            _ if sides(entry).iter().any(|side| side.unknown_field) => Rule::UnknownRuleField,
            _ => return false,
        };
        self.on(rule)
    }

    fn applies(&self, rules: &Entry) -> bool {
        matches!(rules.body, Body::Rules { hint: true, .. }) && self.on(Rule::PolicyHint)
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
        match &entry.body {
            Body::Slice(namespace, name) => self.on(Rule::Service) && side.service == Some((namespace, name)),
            Body::Endpoint { ports, .. } => match (&side.selector, &side.not_selector) {
                (Some(selector), not) => {
                    let excluded = not.as_ref().is_some_and(|not| *not != Sel::Malformed && self.selects(not, entry));
                    self.on(Rule::Selector)
                        && self.selects(selector, entry)
                        && !(excluded && self.on(Rule::SelectorLessNegation))
                }
                (None, not) => {
                    let has = |port: Option<Name>| port.is_some_and(|port| ports.contains(&port));
                    self.on(Rule::LoneNegation) && not.as_ref().is_some_and(|not| self.selects(not, entry))
                        || self.on(Rule::NamedPort) && has(side.port)
                        || self.on(Rule::NegatedNamedPort) && has(side.not_port)
                }
            },
            _ => false,
        }
    }

    fn selects(&self, selector: &Sel, entry: &Entry) -> bool {
        let label = |name| self.label(entry, name);
        match selector {
            Sel::Malformed => self.on(Rule::MalformedRuleSelector),
            Sel::All => true,
            Sel::Has(name) => label(name).is_some(),
            Sel::Compare(name, "==", value) => label(name) == Some(value),
            Sel::Compare(name, "!=", value) => label(name) != Some(value),
            Sel::Compare(name, "contains", part) => label(name).is_some_and(|value| value.contains(part)),
            Sel::Compare(name, "starts with", part) => label(name).is_some_and(|value| value.starts_with(part)),
            Sel::Compare(name, _, part) => label(name).is_some_and(|value| value.ends_with(part)),
            Sel::In(name, is, values) => label(name).is_some_and(|value| values.contains(&value)) == *is,
            Sel::Not(inner) => !self.selects(inner, entry),
            Sel::And(both) => both.iter().all(|inner| self.selects(inner, entry)),
            Sel::Or(both) => both.iter().any(|inner| self.selects(inner, entry)),
        }
    }

    fn label(&self, entry: &Entry, name: Name) -> Option<Name> {
        let Body::Endpoint { labels, .. } = &entry.body else { return None };
        let mut inherited = self.profiles_of(entry).into_iter().filter_map(|profile| match &profile.body {
            Body::Labels(labels) if self.on(Rule::Inheritance) => labels.get(name),
            _ => None,
        });
        let inherited = if self.on(Rule::FirstProfileWins) { inherited.next() } else { inherited.next_back() };
        labels.get(name).or(inherited).copied()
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
    selectors.all(|selector| *selector != Some(Sel::Malformed))
}

fn is_unreadable_endpoint(entry: &Entry) -> bool {
    entry.body == Body::NoJson && matches!(entry.kind, Kind::HostEndpoint(_) | Kind::Pod | Kind::NetworkSet)
}
