//! Judges a reading's flows by the policies that were in force while the kernel counted them.

use std::{
    cmp::Reverse,
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use serval_calico::PolicyName;
use serval_explain::{FlowJudge, HostFacts};
use serval_flows::{Decider, Decision, Flow, FlowKey, PolicyOutcome};
use serval_history::TextPool;
use serval_protocol::content::Digest;

use crate::{daemon::policy::OwnRules, machine::clock, store::StoreView};

/// Of the policies between two readings, the latest so many are kept.
pub const MAX_REVISIONS: usize = 4;
/// For so long after a change, the kernel may still have the rules from before.
const FELIX_LAG: Duration = Duration::from_secs(3);
/// A policy that Felix had for less time than this decided nothing that another explains as well.
const BRIEF: Duration = Duration::from_millis(250);
/// One that Felix had for longer is as likely as a later one to have decided.
const LASTING: Duration = Duration::from_millis(1500);
/// For each revision. They are all forgotten when there is no room.
const MAX_REMEMBERED: usize = 14_000;
/// Making judges may take one part in so many of a core, and this much at once.
const CPU_SHARE: u32 = 10;
const CPU_BURST: Duration = Duration::from_secs(3);

const CHANGED: &str = "policy changed while it was counted";
const LAGGING: &str = "Felix had not written the latest policy";
const OPEN_BEFORE: &str = "it was open before this policy";

/// What Felix had been given at one moment.
#[derive(Clone)]
pub struct GivenPolicy {
    pub view: Option<StoreView>,
    pub host: String,
    pub rules: Arc<OwnRules>,
    pub facts: HostFacts,
    /// How often the host's rules had changed.
    pub rule_changes: u64,
    pub at: Instant,
}

/// What tells two stores apart.
type StoreContent = Option<(Digest, usize)>;

/// A policy, for as long as no change concerns the host.
struct Revision {
    /// Its view follows the other changes.
    given: GivenPolicy,
    /// That of its first view.
    origin: StoreContent,
    /// The earliest that it can have begun, and the latest that it can have ended.
    from: Instant,
    until: Option<Instant>,
    judge: Option<Arc<FlowJudge>>,
    /// With its staged deletions.
    staged: Option<(Vec<PolicyName>, Arc<FlowJudge>)>,
    decisions: HashMap<FlowKey, Arc<Decision>>,
}

pub struct ReadingJudge {
    /// The oldest first.
    revisions: VecDeque<Revision>,
    version: Option<u64>,
    /// The start of the reading before.
    since: Instant,
    /// Until then, there were revisions that are not here.
    blind_until: Option<Instant>,
    /// When the time that judges took to make will have been earned back.
    paid_at: Instant,
    text: TextPool,
}

impl GivenPolicy {
    fn content(&self) -> StoreContent {
        self.view.as_ref().map(|view| (view.digest, view.kept.len()))
    }

    fn judge(&self, staged: Option<&[PolicyName]>) -> Option<Arc<FlowJudge>> {
        Some(FlowJudge::new(&self.view.as_ref()?.cluster(), &self.host, &self.facts, staged).into())
    }
}

impl Revision {
    fn new(given: GivenPolicy, from: Instant) -> Self {
        Self { origin: given.content(), given, from, until: None, judge: None, staged: None, decisions: HashMap::new() }
    }
}

impl ReadingJudge {
    /// What Felix had before `first` is not known.
    pub fn new(first: GivenPolicy) -> Self {
        let now = first.at;
        Self {
            revisions: [Revision::new(first, now)].into(),
            version: None,
            since: now,
            blind_until: now.checked_sub(FELIX_LAG),
            paid_at: now,
            text: TextPool::default(),
        }
    }

    fn latest(&mut self) -> &mut Revision {
        self.revisions.back_mut().expect("the latest revision is never dropped")
    }

    pub fn has_store_of(&mut self, given: &GivenPolicy) -> bool {
        self.latest().given.content() == given.content()
    }

    /// Moves on through the `noted` changes of rules to `now`. `version` rises with every change that concerns the host.
    /// It may lack the latest changes that `now` has, but must have none that `now` lacks.
    pub fn advance(&mut self, noted: impl IntoIterator<Item = GivenPolicy>, now: GivenPolicy, version: Option<u64>) {
        let mut seen = 0;
        for given in noted {
            if given.rule_changes > self.latest().given.rule_changes {
                self.push(given.at, given);
                seen += 1;
            }
        }
        let changes = version.zip(std::mem::replace(&mut self.version, version)).map(|(now, before)| now - before);
        let (at, since, latest) = (now.at, self.since, self.latest());
        let is_alike =
            latest.given.rule_changes == now.rule_changes && latest.given.view.is_some() == now.view.is_some();
        let is_same_store = latest.origin == now.content() || is_alike && changes == Some(0);
        let network = now.facts.network.clone();
        let (before, facts) = (&latest.given.facts, &now.facts);
        let has_same_additions = before.failsafes == facts.failsafes && before.openings == facts.openings;
        if is_same_store && latest.given.host == now.host && has_same_additions {
            (latest.given.view, latest.given.rule_changes) = (now.view, now.rule_changes);
        } else {
            let from = latest.from.max(since);
            self.push(from, now);
            seen += 1;
        }
        if changes.is_some_and(|changes| changes > seen) {
            self.blind_until = Some(at);
        }
        // What the agent knows of the host's network follows a change of policy by a moment, so the latest is the best.
        for revision in self.revisions.iter_mut().filter(|it| it.given.facts.network != network) {
            revision.given.facts.network.clone_from(&network);
            *revision = Revision { until: revision.until, ..Revision::new(revision.given.clone(), revision.from) };
        }
    }

    fn push(&mut self, from: Instant, given: GivenPolicy) {
        let latest = self.latest();
        latest.until = Some(given.at);
        if given.rule_changes > latest.given.rule_changes + 1 {
            self.blind_until = Some(given.at);
        }
        self.revisions.push_back(Revision::new(given, from));
        self.keep_latest(MAX_REVISIONS);
    }

    /// Each revision holds on to a store.
    pub fn keep_latest(&mut self, most: usize) {
        while self.revisions.len() > most {
            self.blind_until = self.blind_until.max(self.revisions.pop_front().and_then(|dropped| dropped.until));
        }
    }

    /// Gives a decision to each flow of the reading that began at `began`.
    pub fn judge(&mut self, flows: &mut [Flow], began: Instant, is_lagging: bool) {
        let since = std::mem::replace(&mut self.since, began);
        self.revisions.retain(|revision| revision.until.is_none_or(|until| until + FELIX_LAG > since));
        let time_in_force = |it: &Revision| it.until.unwrap_or(began).min(began).duration_since(it.from.max(since));
        let mut likely = Vec::from_iter(self.revisions.iter().map(time_in_force).enumerate());
        likely.sort_by_key(|&(at, held)| Reverse((held.min(BRIEF), at)));
        let is_blind = self.blind_until.is_some_and(|until| until + FELIX_LAG >= since);
        let doubt = if is_lagging { Some(LAGGING) } else { is_blind.then_some(CHANGED) };
        for flow in flows {
            let is_old = flow.tally.was_open || flow.tally.count == 0;
            flow.decision = self.decide(&flow.key, &likely, is_old.then_some(OPEN_BEFORE).or(doubt));
        }
        self.text.prune();
    }

    /// `likely` has the revisions, the likeliest first, each with its time in force. With a `doubt`, none may have decided.
    fn decide(
        &mut self,
        key: &FlowKey,
        likely: &[(usize, Duration)],
        mut doubt: Option<&str>,
    ) -> Option<Arc<Decision>> {
        let (mut fitting, mut contrary) = (None::<Arc<Decision>>, None);
        for &(at, held) in likely {
            if fitting.is_some() && held < LASTING {
                continue;
            }
            if self.revisions[at].given.view.is_none() {
                if at == likely[0].0 {
                    return None;
                }
                // A host that has had no policy lets everything in.
                doubt = doubt.or((key.allowed || held >= BRIEF).then_some(CHANGED));
                continue;
            }
            match (self.decision_of(at, key), &fitting) {
                (None, _) => doubt = doubt.or(Some(CHANGED)),
                (Some(decision), _) if decision.disagrees_with(key.allowed) => contrary = contrary.or(Some(decision)),
                (Some(decision), Some(later)) if decision != *later => {
                    let outcome =
                        if decision.outcome == later.outcome { later.outcome } else { PolicyOutcome::Unknown };
                    return Some(self.vague(outcome, CHANGED));
                }
                (decision, _) => fitting = decision,
            }
        }
        fitting.or_else(|| doubt.map(|doubt| self.vague(PolicyOutcome::Unknown, doubt))).or(contrary)
    }

    fn vague(&mut self, outcome: PolicyOutcome, why: &str) -> Arc<Decision> {
        self.text.decision(&Decision { outcome, decider: Decider::Other(why.to_owned()) })
    }

    /// `None` if the revision's judge cannot be afforded now.
    fn decision_of(&mut self, at: usize, key: &FlowKey) -> Option<Arc<Decision>> {
        let revision = &mut self.revisions[at];
        if let Some(known) = revision.decisions.get(key) {
            return Some(known.clone());
        }
        if revision.judge.is_none() && self.paid_at <= Instant::now() + CPU_BURST * CPU_SHARE {
            let before = clock::thread_cpu();
            revision.judge = revision.given.judge(None);
            self.paid_at = self.paid_at.max(Instant::now()) + clock::thread_cpu().saturating_sub(before) * CPU_SHARE;
        }
        let decision = self.text.decision(&revision.judge.as_ref()?.decide(key));
        if revision.decisions.len() == MAX_REMEMBERED {
            revision.decisions = HashMap::new();
        }
        revision.decisions.insert(*key, decision.clone());
        Some(decision)
    }

    pub fn view(&mut self) -> Option<StoreView> {
        self.latest().given.view.clone()
    }

    /// That of the latest policy, if a flow has needed it.
    pub fn judge_in_use(&mut self) -> Option<Arc<FlowJudge>> {
        self.latest().judge.clone()
    }

    /// That of the latest policy. With `staged`, the staged policies count, and those deletions.
    pub fn latest_judge(&mut self, staged: Option<&[PolicyName]>) -> Option<Arc<FlowJudge>> {
        let latest = self.latest();
        let Some(deletions) = staged else {
            latest.judge = latest.judge.take().or_else(|| latest.given.judge(None));
            return latest.judge.clone();
        };
        if latest.staged.as_ref().is_none_or(|(known, _)| known != deletions) {
            latest.staged = Some((deletions.to_vec(), latest.given.judge(staged)?));
        }
        latest.staged.as_ref().map(|(_, judge)| judge.clone())
    }
}

#[cfg(test)]
mod tests {
    use serval_calico::Protocol;
    use serval_flows::{FlowBreadth, FlowDirection, FlowPorts, FlowTally};

    use super::*;

    /// A host whose clock is in tenths of a second.
    struct Host {
        start: Instant,
        judge: ReadingJudge,
        now: GivenPolicy,
        noted: Vec<GivenPolicy>,
        version: u64,
    }

    /// A policy of this name allows port 80. With no name, it is denied.
    fn view(name: &str) -> Option<StoreView> {
        let port = if name.is_empty() { 81 } else { 80 };
        let rule = format!(r#"{{"action": "allow", "protocol": "tcp", "dst_ports": [{port}]}}"#);
        let policy = format!(r#"{{"selector": "all()", "types": ["ingress"], "inbound_rules": [{rule}]}}"#);
        Some(StoreView::holding(&[
            ("/calico/v1/host/db-1/endpoint/db-1", r#"{"name": "*"}"#),
            (&format!("/calico/v1/policy/GlobalNetworkPolicy//p{name}"), &policy),
        ]))
    }

    impl Host {
        /// It was last read at 100.
        fn new(name: &str) -> Self {
            let (start, facts) = (Instant::now(), HostFacts { adds_rules: true, ..HostFacts::default() });
            let now = GivenPolicy {
                view: view(name),
                host: "db-1".into(),
                rules: Arc::default(),
                facts,
                rule_changes: 0,
                at: start,
            };
            let mut host = Self { start, judge: ReadingJudge::new(now.clone()), now, noted: Vec::new(), version: 0 };
            host.read(100);
            host
        }

        fn change(&mut self, at: u64, name: &str) {
            self.now.rule_changes += 1;
            self.now.view = view(name);
            self.now.at = self.start + Duration::from_millis(100 * at);
            self.noted.push(self.now.clone());
            self.version += 1;
        }

        /// The decisions of an allowed and of a denied connection to port 80.
        fn read(&mut self, at: u64) -> [String; 2] {
            self.now.at = self.start + Duration::from_millis(100 * at);
            self.judge.advance(self.noted.drain(..), self.now.clone(), Some(self.version));
            let mut flows = [true, false].map(|allowed| {
                let key = FlowKey {
                    direction: FlowDirection::In,
                    protocol: Protocol::TCP,
                    from: "192.0.2.1/32".parse().unwrap(),
                    to: "192.0.2.7/32".parse().unwrap(),
                    ports: FlowPorts::One(80),
                    translated: None,
                    allowed,
                    breadth: FlowBreadth::Single,
                };
                Flow::new(key, FlowTally { count: 1, ..FlowTally::default() })
            });
            self.judge.judge(&mut flows, self.now.at, false);
            flows.map(|flow| flow.decision.unwrap().to_string())
        }
    }

    const BY_A: &str = "allowed: pa, rule 1";
    const BY_B: &str = "allowed: pb, rule 1";
    const DENIED: &str = "denied: end of tier default";

    #[test]
    fn each_outcome_gets_the_policy_that_explains_it_until_felix_has_had_time() {
        let mut host = Host::new("a");
        host.change(150, "");
        assert_eq!([host.read(151), host.read(200)], [[BY_A, DENIED]; 2]);
        assert_eq!(host.read(300), [DENIED; 2], "the kernel disagrees");
    }

    #[test]
    fn a_rule_is_named_only_if_no_other_is_as_likely() {
        let mut host = Host::new("a");
        host.change(150, "b");
        assert_eq!([&host.read(151)[0], &host.read(200)[0]], [BY_A, BY_B]);
        host.change(250, "a");
        assert_eq!(host.read(300)[0], format!("allowed: {CHANGED}"));
    }

    #[test]
    fn after_changes_that_were_not_kept_no_disagreement_is_claimed() {
        let unknown = format!("unknown: {CHANGED}");
        let mut host = Host::new("a");
        host.change(110, "");
        (111..120).for_each(|at| host.change(at, "a"));
        assert_eq!(host.read(200), [BY_A, &unknown]);
        assert_eq!([host.read(300), host.read(400)][1], [BY_A; 2]);
        // A pod that a rule selects came and went.
        host.version += 2;
        assert_eq!(host.read(500), [BY_A, &unknown]);
    }

    #[test]
    fn a_policy_that_was_dropped_while_no_counts_came_leaves_a_doubt() {
        let mut host = Host::new("a");
        host.change(110, "");
        host.judge.advance(host.noted.drain(..), host.now.clone(), Some(host.version));
        host.judge.keep_latest(1);
        assert_eq!(host.read(200), [&format!("unknown: {CHANGED}"), DENIED]);
    }

    #[test]
    fn a_change_that_does_not_concern_the_host_makes_no_new_judge() {
        let mut host = Host::new("a");
        let before = host.judge.latest_judge(None).unwrap();
        host.now.view = view("b");
        host.read(200);
        assert!(Arc::ptr_eq(&before, &host.judge.latest_judge(None).unwrap()));
        // The version can be a reading behind the store.
        host.now.view = view("");
        host.read(250);
        host.version = 1;
        assert_eq!(host.read(300), [BY_A, DENIED]);
    }
}
