//! The policies for one role: whom they select, their names, and their rules.

use std::collections::{BTreeMap, BTreeSet};

use serval_calico::namespace::NAMESPACE_LABEL;
use serval_enrollment::{FORWARDING_LABEL, FORWARDING_OPEN};
use serval_traffic::{MAX_NAMED_HOSTS, name_list};

use crate::{
    directory::{HostGroupOfRole, RoleDirectory},
    evidence::RuleEvidence,
    existing::{ExistingPolicy, PolicyPlacement},
    kind::FlowKind,
    roles::HostRole,
    rules::{FirstUse, RecommendedRule, rules_for},
    selectors::{LabelMap, SelectorTerm, all_of, separate},
    triage::NAME_PREFIX,
};

/// Calico 3.33 takes no more.
const MAX_RULES: usize = 1024;
const MAX_SELECTOR_BYTES: usize = 1024;
/// With the prefix, a hash and `-forwarded`, a name then has at most 63 characters.
const MAX_STEM_CHARS: usize = 24;
const FORWARDED_SUFFIX: &str = "-forwarded";

pub(crate) struct RecommendedPolicy {
    pub(crate) name: String,
    /// The role's tests, and then those that keep pods and nodes out.
    pub(crate) selector: [String; 2],
    pub(crate) is_for_forwarded: bool,
    pub(crate) rules: Vec<RecommendedRule>,
}

pub(crate) struct RolePolicies {
    pub(crate) placement: PolicyPlacement,
    /// For the hosts' own traffic, and for what they forward if they do.
    pub(crate) policies: Vec<RecommendedPolicy>,
    pub(crate) first_uses: Vec<FirstUse>,
}

/// What every role's policies must fit into.
pub(crate) struct PolicyContext<'c> {
    pub(crate) directory: &'c RoleDirectory,
    /// The labels of every HostEndpoint, with its host's name.
    pub(crate) endpoints: Vec<(&'c str, &'c LabelMap)>,
    pub(crate) existing: &'c [ExistingPolicy],
    pub(crate) selected_by: &'c [String],
}

impl PolicyContext<'_> {
    /// The error says why the role can have none.
    pub(crate) fn policies(
        &self,
        role: &HostRole,
        group: &HostGroupOfRole,
        kinds: BTreeMap<FlowKind, RuleEvidence>,
    ) -> Result<RolePolicies, String> {
        let names = BTreeSet::from_iter(group.hosts.iter().map(|host| &*host.name));
        let (own, others): (Vec<_>, Vec<_>) =
            self.endpoints.iter().copied().partition(|(host, _)| names.contains(host));
        let mut terms = role.terms();
        let asked_for = |term: &&SelectorTerm| self.selected_by.contains(&term.key) && !terms.contains(term);
        terms.extend(Vec::from_iter(group.common.iter().filter(asked_for).cloned()));
        let members = Vec::from_iter(own.into_iter().map(|(_, labels)| labels));
        let terms = separate(terms, &members, others.into_iter()).map_err(|twins| {
            let twins = name_list(twins, MAX_NAMED_HOSTS);
            format!("it would also select {twins}, which no label sets apart. Name those too, or label them")
        })?;

        let mut tests = BTreeMap::new();
        let (rules, first_uses) = rules_for(kinds, |peers, shared| {
            let known = tests.entry((peers.clone(), shared));
            known.or_insert_with(|| self.tests_of_peers(group, peers, shared)).clone()
        });
        let (forwarded, own): (Vec<_>, Vec<_>) = rules.into_iter().partition(|rule| rule.way.inner().is_some());
        let name = name(&terms);
        let guard = format!("{} && !has({NAMESPACE_LABEL})", SelectorTerm::is_host());
        let selector = [all_of(&terms), guard.clone()];
        let mut policies =
            vec![RecommendedPolicy { name: name.clone(), selector, is_for_forwarded: false, rules: own }];
        if !forwarded.is_empty() {
            let no_router = SelectorTerm { is_negated: true, ..SelectorTerm::equal(FORWARDING_LABEL, FORWARDING_OPEN) };
            let no_router = members.iter().any(|labels| !no_router.passes(labels)).then_some(&no_router);
            let selector = [all_of(terms.iter().chain(no_router)), guard];
            let name = name + FORWARDED_SUFFIX;
            policies.push(RecommendedPolicy { name, selector, is_for_forwarded: true, rules: forwarded });
        }
        if !policies.iter().all(RecommendedPolicy::fits) {
            return Err(format!(
                "it would need over {MAX_RULES} rules, or too long a selector. Divide the hosts with --group-by"
            ));
        }
        Ok(RolePolicies { placement: PolicyPlacement::among(self.existing.iter(), &members), policies, first_uses })
    }

    /// Where a role's hosts and all of their peers share a label, such as `zone=a`, the peers' other hosts stay out.
    fn tests_of_peers(&self, group: &HostGroupOfRole, peers: &HostRole, shared: u64) -> Vec<SelectorTerm> {
        let mut terms = peers.terms();
        let with_roles = self.directory.hosts.values().filter(|host| host.role.is_some());
        let of_role = Vec::from_iter(with_roles.filter(|host| terms.iter().all(|term| term.passes(&host.labels))));
        for (place, term) in group.common.iter().enumerate() {
            let matters = || self.selected_by.contains(&term.key) || of_role.iter().any(|it| !term.passes(&it.labels));
            if shared >> place & 1 == 1 && !terms.contains(term) && matters() {
                terms.push(term.clone());
            }
        }
        terms[1..].sort();
        terms
    }
}

impl RecommendedPolicy {
    fn fits(&self) -> bool {
        let selectors = self.rules.iter().filter_map(|rule| rule.peers.selector());
        let is_short = selectors.chain([self.selector.join(" && ")]).all(|text| text.len() <= MAX_SELECTOR_BYTES);
        is_short && self.rules.len() <= MAX_RULES
    }
}

/// Two selectors never get one name, or a run for some hosts would overwrite the policy of others.
fn name(terms: &[SelectorTerm]) -> String {
    let values = terms.iter().filter(|term| !term.is_negated).flat_map(|term| &term.values);
    let words = Vec::from_iter(values.flat_map(|value| value.split(|c: char| !c.is_ascii_alphanumeric())));
    let mut stem = words.join("-").to_ascii_lowercase();
    stem.truncate(MAX_STEM_CHARS);
    let stem = stem.trim_matches('-');
    let hash = blake3::hash(all_of(terms).as_bytes()).to_hex();
    match terms == [SelectorTerm::equal("role", stem)] && !stem.is_empty() && !stem.ends_with(&FORWARDED_SUFFIX[1..]) {
        true => format!("{NAME_PREFIX}{stem}"),
        false if stem.is_empty() => format!("{NAME_PREFIX}{}", &hash[..6]),
        false => format!("{NAME_PREFIX}{stem}-{}", &hash[..6]),
    }
}
