//! The answer to a query, from a running agent's history or from a stored one.

use std::sync::Arc;

use serval_calico::{PolicyName, Protocol};
use serval_explain::FlowJudge;
use serval_flows::{Flow, FlowDirection, FlowQuery, FlowTopic, HostFlows, MAX_PAGES, PolicyOutcome};
use serval_history::{FlowHistory, HostClock, RecentReadings, TextPool, shorten};

const NO_POLICY: &str = "the agent has no policy to judge flows by";

/// Today's policy.
pub trait JudgeSource {
    /// With `staged`, the staged policies count, and those deletions. `None` if there is no policy.
    fn judge(&mut self, staged: Option<&[PolicyName]>) -> Option<Arc<FlowJudge>>;

    fn has_staged_policies(&mut self) -> bool;
}

pub struct AnswerSources<'s> {
    pub history: &'s FlowHistory,
    pub recent: &'s RecentReadings,
    pub clock: HostClock,
    /// Why the host is not counting.
    pub not_counting: Option<&'s str>,
    /// There is none in legacy mode.
    pub policy: Option<&'s mut dyn JudgeSource>,
}

impl AnswerSources<'_> {
    pub fn answer(mut self, FlowQuery { topic, filter }: &FlowQuery) -> HostFlows {
        let Self { history, recent, clock, not_counting, .. } = self;
        let coverage = history.coverage(clock, not_counting.is_none());
        let now = coverage.now;
        let recorded = || history.flows(clock).filter(|flow| filter.matches(flow, now));
        let mut answer = HostFlows { coverage: Some(coverage), ..HostFlows::default() };
        let mut outcome = Ok(());
        match topic {
            FlowTopic::History => answer.flows.extend(recorded()),
            FlowTopic::Live => answer.flows.extend(recent.flows(clock).filter(|flow| filter.matches(flow, clock.wall))),
            FlowTopic::Listening => {
                let is_in_range = |port| filter.ports.iter().any(|(first, last)| (first..=last).contains(&&port));
                let wanted = history.listening().iter().filter(|it| {
                    filter.protocol.is_none_or(|protocol| protocol == it.protocol.0)
                        && (filter.ports.is_empty() || is_in_range(it.port))
                });
                answer.listening.extend(wanted.cloned());
            }
            FlowTopic::Staged { deletions } => outcome = self.staged(deletions, recorded()).map(|it| answer.flows = it),
            FlowTopic::Rules => {
                outcome = self.judge(None).map(|judge| answer.rules = judge.rule_hits(&Vec::from_iter(recorded())));
                for hits in &mut answer.rules {
                    [&mut hits.place.tier, &mut hits.place.policy].into_iter().for_each(shorten);
                }
            }
        }
        for problem in outcome.err().as_deref().into_iter().chain(not_counting) {
            add_problem(&mut answer, problem);
        }
        answer
    }

    fn judge(&mut self, staged: Option<&[PolicyName]>) -> Result<Arc<FlowJudge>, String> {
        let policy = self.policy.as_mut().ok_or("in legacy mode the agent has no policy to judge flows by")?;
        let judge = policy.judge(staged).ok_or(NO_POLICY)?;
        judge.problem().map_or(Ok(judge.clone()), |problem| Err(format!("its policy cannot be judged: {problem}")))
    }

    /// The flows whose outcome the staged policies would change, or may.
    fn staged(&mut self, deletions: &[PolicyName], flows: impl Iterator<Item = Flow>) -> Result<Vec<Flow>, String> {
        let enforced = self.judge(None)?;
        if deletions.is_empty() && !self.policy.as_mut().is_some_and(|policy| policy.has_staged_policies()) {
            return Ok(Vec::new());
        }
        let staged = self.judge(Some(deletions))?;
        let mut text = TextPool::default();
        let changed = flows.filter(|flow| !is_refused(flow)).filter_map(|flow| {
            let [today, then] = [&enforced, &staged].map(|judge| judge.decide(&flow.key));
            (today.outcome != then.outcome || then.outcome == PolicyOutcome::Unknown).then(|| Flow {
                decision: Some(text.decision(&today)),
                staged: Some(text.decision(&then)),
                ..flow
            })
        });
        Ok(changed.collect())
    }
}

/// Whether it only ever reached a port where nothing listened, so that no connection can be cut.
fn is_refused(Flow { key, tally, .. }: &Flow) -> bool {
    let has_listeners = [Protocol::TCP, Protocol::UDP].contains(&key.protocol);
    key.direction == FlowDirection::In && key.allowed && has_listeners && tally.answered == 0 && !tally.was_open
}

fn add_problem(answer: &mut HostFlows, problem: &str) {
    let mut problem = problem.to_owned();
    shorten(&mut problem);
    let known = &mut answer.coverage.get_or_insert_default().problem;
    *known = Some(Vec::from_iter([problem].into_iter().chain(known.take())).join("; "));
}

/// An answer that is too long loses the flows that nobody answered first, and says that it was cut.
pub fn pages(mut answer: HostFlows) -> Vec<Vec<u8>> {
    let (most, mut pages) = (usize::from(MAX_PAGES), answer.pages());
    if pages.len() > most {
        add_problem(&mut answer, "the answer was too long, and lacks its end; narrow it with a filter");
        answer.flows.sort_by_key(|flow| flow.tally.answered == 0 && !flow.tally.was_open);
    }
    while pages.len() > most {
        let fitting = |count: usize| count * (most - 1) / pages.len();
        answer.flows.truncate(fitting(answer.flows.len()));
        answer.rules.truncate(fitting(answer.rules.len()));
        answer.listening.truncate(fitting(answer.listening.len()));
        pages = answer.pages();
    }
    pages
}

#[cfg(test)]
mod tests {
    use serval_flows::{FlowPage, RuleHits, RulePlace};

    use super::*;

    #[test]
    fn an_answer_that_is_too_long_is_cut_and_says_so() {
        let place = RulePlace { tier: "t".repeat(10_000), policy: String::new(), is_egress: false, rule: 1 };
        let rules = vec![RuleHits { place, action: String::new(), count: 0, is_uncertain: false }; 500];
        let pages = pages(HostFlows { rules, ..HostFlows::default() });
        assert!((120..=usize::from(MAX_PAGES)).contains(&pages.len()));
        assert!(FlowPage::read(pages.last().unwrap()).unwrap().is_last);
        assert!(FlowPage::read(&pages[0]).unwrap().content.coverage.unwrap().problem.unwrap().contains("too long"));
    }
}
