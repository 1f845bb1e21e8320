//! Which policies apply to a host, and which hosts a policy applies to.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serval_calico::{Direction, PolicyName};

use crate::{
    ClusterPolicy, HostFacts, PolicyStage, Unanswerable,
    peer::suggest,
    policy::{ApplyingPolicy, selector_of},
    reader::PolicyReader,
};

/// What applies to one HostEndpoint.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EndpointPolicies {
    pub endpoint: String,
    /// Empty where the endpoint's addresses say which interface is meant.
    pub interface: String,
    /// In the order in which a packet meets them.
    pub policies: Vec<AppliedPolicy>,
    /// They decide what no tier does.
    pub profiles: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AppliedPolicy {
    #[serde(flatten)]
    pub name: PolicyName,
    pub staged: bool,
    pub stage: PolicyStage,
    pub tier: String,
    /// Whether the end of the tier drops what no rule has decided.
    pub tier_drops: bool,
    pub order: Option<f64>,
    /// The number of rules. `None` if the policy leaves that direction alone.
    pub ingress_rules: Option<usize>,
    pub egress_rules: Option<usize>,
}

/// The hosts that one policy applies to.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PolicyHosts {
    #[serde(flatten)]
    pub name: PolicyName,
    pub staged: bool,
    pub hosts: BTreeSet<String>,
}

impl AppliedPolicy {
    fn of(policy: &ApplyingPolicy) -> Self {
        let rules = |direction| policy.value.governs(direction).then(|| policy.value.rules(direction).len());
        Self {
            name: policy.name.clone(),
            staged: policy.is_staged,
            stage: policy.stage(),
            tier: policy.tier_name.clone(),
            tier_drops: policy.tier_drops(),
            order: policy.value.order,
            ingress_rules: rules(Direction::Ingress),
            egress_rules: rules(Direction::Egress),
        }
    }
}

impl ClusterPolicy<'_> {
    pub fn policies_of_host(
        &self,
        host: &str,
        facts: Option<&HostFacts>,
    ) -> Result<Vec<EndpointPolicies>, Unanswerable> {
        let reader = PolicyReader::new(self, None);
        let added = reader.added(self.additions(host, facts).as_ref())?;
        let endpoints = [self.endpoints_of(host)?, added.endpoints.clone()].concat();
        if endpoints.is_empty() {
            let hint = suggest(host, self.host_endpoints.keys().map(ToString::to_string));
            return Err(Unanswerable(format!(
                "no HostEndpoint has the node {host:?}, so no policy applies to it{hint}"
            )));
        }
        let mut all = Vec::new();
        for endpoint in endpoints {
            let policies = reader.policies_with(&endpoint, &added)?;
            let policies = policies.iter().map(|policy| AppliedPolicy::of(&policy.applying)).collect();
            let (interface, profiles) = (endpoint.interface, endpoint.profiles);
            all.push(EndpointPolicies { endpoint: endpoint.name, interface, policies, profiles });
        }
        Ok(all)
    }

    /// `given` is `NAME` or `NAMESPACE/NAME`, with or without its tier. It stands for both the enforced policy and the
    /// staged one, unless it starts with `staged:`.
    pub fn hosts_of_policy(&self, given: &str) -> Result<Vec<PolicyHosts>, Unanswerable> {
        let name = given.trim_start_matches("staged:");
        let all = Vec::from_iter(self.policies.iter().map(|(key, pair)| (key.name(), key.is_staged(), *pair)));
        let eligible = || all.iter().filter(|(_, is_staged, _)| *is_staged || name == given);
        let mut named = Vec::from_iter(eligible().filter(|(named, ..)| named.to_string() == name));
        if named.is_empty() {
            named.extend(
                eligible().filter(|(named, ..)| named.name.split_once('.').is_some_and(|(_, own)| own == name)),
            );
        }
        let names = BTreeSet::from_iter(named.iter().map(|(named, ..)| named.to_string()));
        if names.len() != 1 {
            let (fault, near) = match names.len() {
                0 => ("is unknown to Typha", all.iter().map(|(named, ..)| named.to_string()).collect()),
                _ => ("is ambiguous", names),
            };
            return Err(Unanswerable(format!("the policy {given:?} {fault}{}", suggest(name, near))));
        }
        let endpoints = self.all_host_endpoints().map(|pair| self.endpoint(pair)).collect::<Result<Vec<_>, _>>()?;
        let hosts_of = |(name, staged, pair): &(PolicyName, bool, _)| {
            let selector = selector_of(*pair)?;
            let selected = endpoints.iter().filter(|endpoint| endpoint.is_selected_by(&selector));
            let hosts = selected.map(|endpoint| endpoint.host.clone()).collect();
            Ok(PolicyHosts { name: name.clone(), staged: *staged, hosts })
        };
        named.into_iter().map(hosts_of).collect()
    }
}
