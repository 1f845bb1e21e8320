//! From the events of a survey to the text of the policies.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use serval_calico::api::NON_CLUSTER_HOST_LABEL;
use serval_flows::{Flow, PeerKind, SurveyEvent};
use serval_traffic::{MAX_NAMED_HOSTS, SurveyAccount, name_list, span};

use crate::{
    ExistingPolicy,
    directory::{HostGroupOfRole, RoleDirectory},
    evidence::RuleEvidence,
    kind::{FlowKind, IpService, OtherEnd},
    policy::{PolicyContext, RolePolicies},
    roles::HostRole,
    rules::FirstUse,
    scans::FleetSweeps,
    selectors::SelectorTerm,
    tally::{Omission, RoleTally},
    text::{YamlText, day},
    triage::HostTriage,
};

/// The kinds of flow that are kept for all roles together. Each takes about 400 bytes.
const MAX_KINDS: usize = 200_000;
/// The API server gives a pod's age in whole seconds, and a host a flow's.
const AGE_MARGIN: u64 = 2;
const DAY: u64 = 86_400;

/// What is known before any host is asked.
#[derive(Debug, Default)]
pub struct RecommenderInput {
    /// The one in which the cluster takes Calico's policies.
    pub api_version: &'static str,
    /// The label that names roles, if the user has chosen one.
    pub group_by: Option<String>,
    /// The labels that the user's selector tests.
    pub selected_by: Vec<String>,
    /// The host's name and the labels of every HostEndpoint.
    pub endpoints: Vec<(String, BTreeMap<String, String>)>,
    pub policies: Vec<ExistingPolicy>,
}

#[derive(Debug)]
pub struct Recommendation {
    /// The same traffic gives the same text.
    pub yaml: String,
    /// Sentences on how far it can be trusted now. They hold hosts' text, so a caller must escape them.
    pub remarks: Vec<String>,
}

/// Its text may hold a host's.
#[derive(Debug, thiserror::Error)]
pub enum NoRecommendation {
    #[error("the hosts have over {MAX_KINDS} kinds of flow: select fewer hosts")]
    TooManyKinds,
    #[error("no policy can be recommended. {}", .0.join(" "))]
    NoPolicy(Vec<String>),
}

pub struct Recommender {
    input: RecommenderInput,
    account: SurveyAccount,
    directory: RoleDirectory,
    /// The flows of hosts whose last page has not come.
    partial: HashMap<String, Vec<Flow>>,
    /// The hosts whose flows are in a tally, with the start of their history.
    watched: BTreeMap<Arc<str>, u64>,
    tallies: BTreeMap<Arc<HostRole>, RoleTally>,
    kinds: usize,
    sweeps: FleetSweeps,
    /// Those of the pods that are peers.
    namespaces: BTreeSet<String>,
}

/// The kind of flow that was the last to appear.
struct NewestKind {
    age: u64,
    /// The latest first time of any kind, by its host's clock.
    first: u64,
    what: String,
}

impl Recommender {
    pub fn new(input: RecommenderInput) -> Self {
        Self {
            input,
            account: SurveyAccount::default(),
            directory: RoleDirectory::default(),
            partial: HashMap::new(),
            watched: BTreeMap::new(),
            tallies: BTreeMap::new(),
            kinds: 0,
            sweeps: FleetSweeps::default(),
            namespaces: BTreeSet::new(),
        }
    }

    /// Takes every event of one survey of the hosts' whole histories.
    pub fn take(&mut self, event: SurveyEvent) {
        self.account.note(&event);
        match event {
            SurveyEvent::Fleet(fleet) => {
                self.directory = RoleDirectory::new(fleet, self.input.group_by.as_deref(), &self.input.selected_by);
            }
            SurveyEvent::Peers(peers) => {
                for (address, peer) in peers {
                    let pod = peer.name.split_once('/').filter(|_| peer.kind == PeerKind::Pod);
                    self.namespaces.extend(pod.map(|(namespace, _)| namespace.to_owned()));
                    self.directory.add_peer(address, peer);
                }
            }
            SurveyEvent::Page { host, page, is_last } => {
                let mut flows = self.partial.remove(&host).unwrap_or_default();
                flows.extend(page.flows);
                match is_last {
                    true => _ = self.add_host(&host, &flows),
                    false => _ = self.partial.insert(host, flows),
                }
            }
            SurveyEvent::Unanswered { host, .. } => _ = self.partial.remove(&host),
        }
    }

    fn add_host(&mut self, name: &str, flows: &[Flow]) -> Option<()> {
        let coverage = self.account.coverage(name).filter(|_| self.kinds <= MAX_KINDS)?;
        let host = self.directory.hosts.get(name)?;
        let role = host.group.as_ref()?;
        self.watched.insert(host.name.clone(), coverage.since?);
        let group = &self.directory.groups[role];
        let tally = self.tallies.entry(role.clone()).or_default();
        self.kinds -= tally.kinds;
        HostTriage { directory: &self.directory, host, group, now: coverage.now }.sort(flows, tally, &mut self.sweeps);
        self.kinds += tally.kinds;
        Some(())
    }

    /// The namespaces of the pods whose ages [`Self::finish`] needs.
    pub fn namespaces_of_pods(&self) -> &BTreeSet<String> {
        &self.namespaces
    }

    /// `pod_ages` has, by `namespace/name`, the seconds for which each pod has existed, taken after the last event.
    pub fn finish(mut self, pod_ages: &HashMap<String, u64>) -> Result<Recommendation, NoRecommendation> {
        if self.kinds > MAX_KINDS {
            return Err(NoRecommendation::TooManyKinds);
        }
        let roles = Vec::from_iter(self.tallies.keys().cloned());
        let mut kinds = BTreeMap::from_iter(roles.iter().map(|role| (role, self.kinds_in_use(role, pod_ages))));
        let hosts = self.directory.hosts.values().map(|host| (&*host.name, &host.labels));
        let endpoints = self.input.endpoints.iter().map(|(host, labels)| (&**host, labels));
        let context = PolicyContext {
            directory: &self.directory,
            endpoints: hosts.chain(endpoints).collect(),
            existing: &self.input.policies,
            selected_by: &self.input.selected_by,
        };
        let mut cautions = self.hosts_without_group();
        let mut made = Vec::new();
        for (role, group) in &self.directory.groups {
            let kinds = kinds.remove(role).ok_or_else(|| "none of them has answered with a history".to_owned());
            match kinds.and_then(|kinds| context.policies(role, group, kinds)) {
                Ok(policies) => made.push((role, group, policies)),
                Err(why) => cautions.push(format!("No policy for {role} ({}): {why}.", names(group, |_| true))),
            }
        }
        let warnings = self.account.warnings(MAX_NAMED_HOSTS);
        if made.is_empty() {
            return Err(NoRecommendation::NoPolicy([cautions, warnings].concat()));
        }
        if !cautions.is_empty() {
            cautions.push("Do not close a host that has no policy: it would lose its traffic.".to_owned());
        }

        let newest = made.iter().filter_map(|(role, _, policies)| newest_kind(role, policies));
        let newest = newest.reduce(NewestKind::or_newer);
        let mut text = YamlText::default();
        self.preface(newest.as_ref()).iter().chain(&cautions).for_each(|sentence| text.comment(0, sentence));
        for (role, group, policies) in &made {
            let own = self.cautions_for(role, group, policies);
            for policy in &policies.policies {
                text.line(0, "---");
                if policy.is_for_forwarded {
                    text.comment(
                        0,
                        &format!("What the hosts of {role} forward. Rules see a container's address and port."),
                    );
                } else {
                    text.comment(0, &format!("{role}: {}.", names(group, |_| true)));
                    own.iter().for_each(|sentence| text.comment(0, &format!("REVIEW: {sentence}")));
                    text.omissions(&self.tallies[*role]);
                }
                text.policy(self.input.api_version, policy, &policies.placement);
            }
            cautions.extend(own);
        }
        let remarks = [vec![self.account.summary()], self.freshness(newest.as_ref()), warnings, cautions].concat();
        Ok(Recommendation { yaml: text.0, remarks })
    }

    /// The role's kinds of flow, without those that only the whole survey shows to be of no use.
    fn kinds_in_use(
        &mut self,
        role: &Arc<HostRole>,
        pod_ages: &HashMap<String, u64>,
    ) -> BTreeMap<FlowKind, RuleEvidence> {
        let mut kinds = self.tallies.get_mut(role).map(RoleTally::take_kinds).unwrap_or_default();
        let mut omitted = Vec::new();
        kinds.retain(|FlowKind { way, service, peer }, evidence| {
            let why = match peer {
                _ if way.is_inbound() && self.sweeps.explain(*service, evidence) => Omission::FoundByScan,
                // The address was another pod's then.
                OtherEnd::Pod(pod)
                    if pod_ages.get(&pod.name).is_none_or(|age| evidence.activity.last_age > age + AGE_MARGIN) =>
                {
                    Omission::GonePod
                }
                OtherEnd::Hosts(peers)
                    if !way.is_inbound() && !evidence.is_answered && self.is_deaf(peers, *service) =>
                {
                    Omission::Refused
                }
                _ => return true,
            };
            let name = match peer {
                OtherEnd::Hosts(role) => evidence.peers.listed(ToString::to_string).unwrap_or_else(|| role.to_string()),
                OtherEnd::Pod(pod) if why == Omission::GonePod => format!("a pod before {}", pod.name),
                OtherEnd::Pod(pod) => pod.name.clone(),
                OtherEnd::Network(network) => network.to_string().trim_end_matches("/32").to_owned(),
            };
            omitted.push((why, *way, name, *service));
            false
        });
        let tally = self.tallies.entry(role.clone()).or_default();
        omitted.into_iter().for_each(|(why, way, name, it)| tally.omit(why, way, name.into(), Some(it)));
        kinds
    }

    fn is_deaf(&self, role: &Arc<HostRole>, service: IpService) -> bool {
        self.tallies.get(role).is_some_and(|tally| tally.is_deaf_to(service))
    }

    fn hosts_without_group(&self) -> Vec<String> {
        let left = self.directory.hosts.values().filter(|host| host.is_asked && host.group.is_none());
        let (roleless, unmarked): (Vec<_>, Vec<_>) =
            left.partition(|host| SelectorTerm::is_host().passes(&host.labels));
        let key = self.input.group_by.as_deref().unwrap_or("role");
        let (mark, value) = NON_CLUSTER_HOST_LABEL;
        let causes = [
            (roleless, format!("a policy selects by label. Set one with `servalctl label HOST {key}=NAME`")),
            (unmarked, format!("only a HostEndpoint with the label {mark}={value} can be told from a node's")),
        ];
        let causes = causes.into_iter().filter(|(hosts, _)| !hosts.is_empty());
        let sentences = causes.map(|(hosts, why)| {
            format!("No policy for {}: {why}.", name_list(hosts.iter().map(|host| &*host.name), MAX_NAMED_HOSTS))
        });
        sentences.collect()
    }

    fn cautions_for(&self, role: &HostRole, group: &HostGroupOfRole, policies: &RolePolicies) -> Vec<String> {
        let unwatched = Some(names(group, |name| !self.watched.contains_key(name))).filter(|names| !names.is_empty());
        let unwatched = unwatched.map(|hosts| {
            format!("No history came from {hosts}. The policy for {role} applies there too, and rests on other hosts' traffic.")
        });
        let others = policies.placement.cautions.iter();
        let others = others.map(|(name, what)| format!("On the hosts of {role}, the policy {name} {what}."));
        unwatched.into_iter().chain(others).collect()
    }

    fn preface(&self, newest: Option<&NewestKind>) -> Vec<String> {
        let since = day(self.watched.values().copied().max().unwrap_or_default());
        let newest = newest.map(|newest| format!(" The newest kind of flow was first seen on {}.", day(newest.first)));
        vec![
            format!(
                "Staged policies for the flows that have been watched since {since}.{}",
                newest.unwrap_or_default()
            ),
            "Failsafe ports, such as SSH and the hosts' own DNS servers, need no rule.".to_owned(),
            "Review this file, apply it, and see what it would cut with `servalctl flows --staged`. Then enforce it:"
                .to_owned(),
            "sed 's/^kind: Staged/kind: /' FILE | kubectl apply -f - && kubectl delete -f FILE".to_owned(),
        ]
    }

    /// Whether it is too early to enforce.
    fn freshness(&self, newest: Option<&NewestKind>) -> Vec<String> {
        let (shortest, longest) = self.account.watched().unwrap_or_default();
        let novelty = newest.map(|NewestKind { age, what, .. }| {
            let is_settled = *age >= (longest / 2).clamp(DAY, 7 * DAY);
            let verdict = if is_settled { "have stopped" } else { "are still" };
            format!("New kinds of flow {verdict} appearing: the newest, {what}, was first seen {} ago.", span(*age))
        });
        let missed = [(DAY, "daily"), (7 * DAY, "weekly"), (31 * DAY, "monthly")];
        let missed = missed.into_iter().find(|(period, _)| shortest < *period).map(|(_, job)| {
            format!("A host has been watched for only {}, so a {job} job may have no rule.", span(shortest))
        });
        novelty.into_iter().chain(missed).collect()
    }
}

impl NewestKind {
    fn or_newer(self, other: Self) -> Self {
        let first = self.first.max(other.first);
        Self { first, ..if other.age < self.age { other } else { self } }
    }
}

fn newest_kind(role: &HostRole, policies: &RolePolicies) -> Option<NewestKind> {
    let kinds = policies.first_uses.iter().map(|FirstUse { way, service, time, age }| {
        let what = format!("{service} {} {role}", if way.is_inbound() { "to" } else { "from" });
        NewestKind { age: *age, first: *time, what }
    });
    kinds.reduce(NewestKind::or_newer)
}

fn names(group: &HostGroupOfRole, is_meant: impl Fn(&str) -> bool) -> String {
    name_list(group.hosts.iter().map(|host| &*host.name).filter(|name| is_meant(name)), MAX_NAMED_HOSTS)
}
