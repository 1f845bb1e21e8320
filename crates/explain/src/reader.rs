//! Finds the policies of endpoints, and builds their firewalls. It parses each selector and each policy at most once.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::{HashMap, HashSet},
    rc::Rc,
    sync::Arc,
};

use serval_calico::{Direction, Labels, Selector, failsafe::Failsafe, rule::PolicyRule, selector::LabelTest};

use crate::{
    Additions, ClusterPolicy, PolicyStage,
    address_test::ServiceAddresses,
    endpoint::{LabelledEndpoint, Unreadable},
    firewall::{Firewall, FirewallPolicy, PolicyChains, SparedRules},
    policy::{Staging, TieBreak, selector_of},
};

/// What it costs to spell and read an agent's additions, in steps that are each about as long as one test of a label.
const STEPS_FOR_ADDITIONS: u64 = 10_000;

type Policies = Vec<Arc<FirewallPolicy>>;

pub(crate) struct PolicyReader<'c> {
    pub(crate) cluster: &'c ClusterPolicy<'c>,
    pub(crate) staging: Staging<'c>,
    selectors: OnceCell<Result<PolicySelectors, Unreadable>>,
    /// In the order of the cluster's.
    policies: Vec<OnceCell<Result<Arc<FirewallPolicy>, Unreadable>>>,
    /// By the labels that the policies' selectors test, and by the profiles.
    selecting: RefCell<HashMap<(Labels, Vec<String>), Policies>>,
    added: RefCell<HashMap<Option<Additions>, Rc<AddedRules>>>,
    services: RefCell<ServiceAddresses>,
    firewalls: RefCell<HashMap<FirewallKey, Arc<Firewall>>>,
    steps: Cell<u64>,
}

struct PolicySelectors {
    /// In the order of the cluster's policies.
    each: Vec<Selector>,
    tested_labels: HashSet<String>,
    tests: u64,
    /// The places of the selectors that require one of some values of a label, by that label and each value.
    by_value: HashMap<Box<str>, HashMap<Box<str>, Vec<usize>>>,
    /// Those of all others.
    unindexed: Vec<usize>,
}

/// A label, of whose values the selector requires one. Every pod has the same orchestrator, so that comes last.
fn required_label(selector: &Selector) -> Option<(&str, &[Box<str>])> {
    match selector {
        Selector::Label(name, LabelTest::In(values)) => Some((name, values)),
        Selector::And(terms) => {
            terms.iter().filter_map(required_label).min_by_key(|it| it.0.ends_with("/orchestrator"))
        }
        _ => None,
    }
}

impl PolicySelectors {
    fn new(each: Vec<Selector>) -> Self {
        let (mut names, mut unindexed) = (Vec::new(), Vec::new());
        let mut by_value = HashMap::<_, HashMap<_, Vec<_>>>::new();
        for (at, selector) in each.iter().enumerate() {
            selector.list_labels(&mut names);
            match required_label(selector) {
                Some((name, values)) => {
                    let places = by_value.entry(name.into()).or_default();
                    values.iter().for_each(|value| places.entry(value.clone()).or_default().push(at));
                }
                None => unindexed.push(at),
            }
        }
        let tested_labels = names.into_iter().map(str::to_owned).collect();
        Self { tests: each.iter().map(Selector::tests).sum(), tested_labels, each, by_value, unindexed }
    }

    /// The places of those that select an endpoint, in order.
    fn selecting(&self, endpoint: &LabelledEndpoint) -> Vec<usize> {
        let indexed = self.by_value.iter().filter_map(|(name, places)| places.get(endpoint.label(name)?)).flatten();
        let mut places = Vec::from_iter(indexed.chain(&self.unindexed).copied());
        places.retain(|at| endpoint.is_selected_by(&self.each[*at]));
        places.sort_unstable();
        places
    }
}

/// [`Additions`] as they are read.
#[derive(Default)]
pub(crate) struct AddedRules {
    /// For loopback, and for the interfaces that have none. They may have another host's name.
    pub(crate) endpoints: Vec<LabelledEndpoint>,
    policies: Vec<(Selector, Arc<FirewallPolicy>)>,
    spared: Arc<SparedRules>,
}

/// All that a firewall is made of. The reader keeps what the pointers lead to.
#[derive(PartialEq, Eq, Hash)]
struct FirewallKey {
    policies: Vec<*const FirewallPolicy>,
    spared: *const SparedRules,
    profiles: Vec<String>,
    failsafes: [Vec<Failsafe>; 2],
    drops_invalid: bool,
}

impl<'c> PolicyReader<'c> {
    pub(crate) fn new(cluster: &'c ClusterPolicy<'c>, staging: Staging<'c>) -> Self {
        Self {
            cluster,
            staging,
            selectors: OnceCell::new(),
            policies: cluster.policies.iter().map(|_| OnceCell::new()).collect(),
            selecting: RefCell::default(),
            added: RefCell::default(),
            services: RefCell::default(),
            firewalls: RefCell::default(),
            steps: Cell::new(0),
        }
    }

    /// The work since the last call, as far as it grows with both the policies and the endpoints.
    pub(crate) fn take_steps(&self) -> u64 {
        self.steps.take()
    }

    fn count(&self, steps: u64) {
        self.steps.set(self.steps.get() + steps);
    }

    fn selectors(&self) -> Result<&PolicySelectors, Unreadable> {
        let read = || {
            if let Some(key) = self.cluster.strange_policies.first() {
                return Err(Unreadable((*key).to_owned()));
            }
            let each = self.cluster.policies.iter().map(|(_, pair)| selector_of(*pair));
            each.collect::<Result<_, _>>().map(PolicySelectors::new)
        };
        self.selectors.get_or_init(read).as_ref().map_err(Clone::clone)
    }

    fn policy(&self, at: usize) -> Result<Arc<FirewallPolicy>, Unreadable> {
        let read = || {
            let applying = self.cluster.policy(at)?;
            let is_in_force = self.cluster.is_in_force(&applying, self.staging);
            Ok(Arc::new(FirewallPolicy::new(applying, is_in_force)))
        };
        self.policies[at].get_or_init(read).clone()
    }

    pub(crate) fn all_policies(&self) -> Result<Policies, Unreadable> {
        (0..self.policies.len()).map(|at| self.policy(at)).collect()
    }

    /// The policies that select an endpoint, staged ones too, in the order in which a packet meets them.
    pub(crate) fn policies_of(&self, endpoint: &LabelledEndpoint) -> Result<Policies, Unreadable> {
        let selectors @ PolicySelectors { tested_labels, tests, .. } = self.selectors()?;
        let labels = endpoint.labels.iter().filter(|(name, _)| tested_labels.contains(*name)).collect();
        let key = (labels, endpoint.profiles.clone());
        if let Some(known) = self.selecting.borrow().get(&key) {
            self.count(known.len() as u64);
            return Ok(known.clone());
        }
        self.count(*tests);
        let selecting = selectors.selecting(endpoint).into_iter();
        let mut policies = selecting.map(|at| self.policy(at)).collect::<Result<Vec<_>, _>>()?;
        FirewallPolicy::sort(&mut policies, TieBreak::NameNamespaceKind);
        self.selecting.borrow_mut().insert(key, policies.clone());
        Ok(policies)
    }

    /// The policies of one HostEndpoint, with those that the agent adds.
    pub(crate) fn policies_with(
        &self,
        endpoint: &LabelledEndpoint,
        added: &AddedRules,
    ) -> Result<Policies, Unreadable> {
        let mut policies = if endpoint.is_added() { Vec::new() } else { self.policies_of(endpoint)? };
        // Felix has no untracked rules for `*`.
        policies
            .retain(|policy| policy.applying.stage() != PolicyStage::Untracked || !endpoint.is_on_every_interface());
        let selecting = added.policies.iter().filter(|(selector, _)| endpoint.is_selected_by(selector));
        policies.extend(selecting.map(|(_, policy)| policy.clone()));
        FirewallPolicy::sort(&mut policies, TieBreak::NameNamespaceKind);
        Ok(policies)
    }

    /// All that a packet meets at one of a host's `endpoints`, staged policies too.
    pub(crate) fn policies_at(
        &self,
        endpoint: &LabelledEndpoint,
        endpoints: &[LabelledEndpoint],
        added: &AddedRules,
    ) -> Result<Policies, Unreadable> {
        let mut policies = self.policies_with(endpoint, added)?;
        // An interface that has no preDNAT policy of its own, not even a staged one, gets those of `*`.
        let is_pre_dnat = |policy: &Arc<FirewallPolicy>| {
            policy.applying.stage() == PolicyStage::PreDnat && policy.applying.value.governs(Direction::Ingress)
        };
        let everywhere = endpoints.iter().find(|endpoint| endpoint.is_on_every_interface() && !endpoint.is_added());
        if let Some(everywhere) = everywhere.filter(|_| !policies.iter().any(is_pre_dnat)) {
            policies.extend(self.policies_of(everywhere)?.into_iter().filter(is_pre_dnat));
            FirewallPolicy::sort(&mut policies, TieBreak::NameNamespaceKind);
        }
        Ok(policies)
    }

    /// It is empty for an agent that adds nothing.
    pub(crate) fn added(&self, additions: Option<&Additions>) -> Result<Rc<AddedRules>, Unreadable> {
        let key = additions.map(Additions::nameless);
        if let Some(known) = self.added.borrow().get(&key) {
            return Ok(known.clone());
        }
        self.count(STEPS_FOR_ADDITIONS);
        let added = Rc::new(additions.map(AddedRules::read).transpose()?.unwrap_or_default());
        self.added.borrow_mut().insert(key, added.clone());
        Ok(added)
    }

    /// It has those of `policies` that are in force. Endpoints that enforce the same get the same one.
    pub(crate) fn firewall(
        &self,
        endpoint: &LabelledEndpoint,
        mut policies: Policies,
        added: &AddedRules,
        failsafes: &[Vec<Failsafe>; 2],
    ) -> Arc<Firewall> {
        let check_is_off = self.cluster.setting(&endpoint.host, "DisableConntrackInvalidCheck");
        let drops_invalid =
            added.policies.is_empty() && check_is_off.is_none_or(|value| value.eq_ignore_ascii_case("false"));
        let key = FirewallKey {
            policies: policies.iter().map(Arc::as_ptr).collect(),
            spared: Arc::as_ptr(&added.spared),
            profiles: endpoint.profiles.clone(),
            failsafes: failsafes.clone(),
            drops_invalid,
        };
        let build = || {
            let has_forward_tiers = policies
                .iter()
                .any(|it| it.applying.stage() == PolicyStage::Normal && it.applying.value.apply_on_forward);
            policies.retain(|policy| policy.is_in_force);
            self.count(policies.len() as u64 * 8);
            let mut firewall = Firewall {
                orders: PolicyChains::in_each_order(policies),
                profiles: endpoint.profiles.iter().map(|name| (name.clone(), self.cluster.profile(name))).collect(),
                failsafes: failsafes.clone(),
                spared: added.spared.clone(),
                services: ServiceAddresses::default(),
                drops_invalid,
                has_forward_tiers,
            };
            firewall.services = self.services_of(firewall.rules());
            Arc::new(firewall)
        };
        self.firewalls.borrow_mut().entry(key).or_insert_with(build).clone()
    }

    fn services_of<'r>(&self, rules: impl Iterator<Item = &'r PolicyRule>) -> ServiceAddresses {
        let mut known = self.services.borrow_mut();
        let rules = rules.inspect(|_| self.count(1));
        let names = rules.flat_map(|rule| [rule.source.service(), rule.destination.service()]).flatten();
        let read = |name: &String| Arc::new(self.cluster.backends_of(name));
        names.map(|name| (name.clone(), known.entry(name).or_insert_with_key(read).clone())).collect()
    }
}

impl AddedRules {
    fn read(additions: &Additions) -> Result<Self, Unreadable> {
        let entries = additions.entries(None);
        let added = ClusterPolicy::read(entries.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes())));
        let policy = |(at, (_, pair)): (usize, &(_, _))| {
            Ok((selector_of(*pair)?, Arc::new(FirewallPolicy::new(added.policy(at)?, true))))
        };
        Ok(Self {
            endpoints: added.all_host_endpoints().map(|pair| added.endpoint(pair)).collect::<Result<_, _>>()?,
            policies: added.policies.iter().enumerate().map(policy).collect::<Result<_, Unreadable>>()?,
            spared: Arc::new(SparedRules::of(additions)),
        })
    }
}
