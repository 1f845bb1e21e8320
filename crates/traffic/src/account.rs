//! Which hosts answered, and how whole their histories are.

use std::{cmp::Reverse, collections::BTreeMap};

use serde_json::{Value, json};
use serval_flows::{HistoryCoverage, SurveyEvent};

use crate::words::{amount, counted, name_list, span, spans, timestamp};

/// The hosts, or runs of hosts, that one sentence names.
pub const MAX_NAMED_HOSTS: usize = 20;
/// The causes, or the hosts with their figures, that get a sentence of their own under one heading.
const MAX_SENTENCES: usize = 5;
/// What is kept of one host's claims.
const MAX_CAUSE_CHARS: usize = 400;
const MAX_GAPS: usize = 256;

const NO_ANSWER: &str = "No answer from";
const MAY_LACK: &str = "Flows may be missing on";

/// What every answer says beside its content. Its sentences hold hosts' text, so a caller must escape them, as
/// [`wrapped`](crate::wrapped) does.
#[derive(Debug, Default)]
pub struct SurveyAccount {
    asked: BTreeMap<String, AskedHost>,
    unasked: usize,
    /// The question is only about this many seconds before now.
    pub(crate) window: Option<u64>,
}

#[derive(Debug, Default)]
struct AskedHost {
    coverage: Option<HistoryCoverage>,
    failure: Option<String>,
}

impl AskedHost {
    fn answer(&self) -> Result<&HistoryCoverage, &str> {
        match (&self.failure, &self.coverage) {
            (Some(why), _) => Err(why),
            (None, coverage) => coverage.as_ref().ok_or("no answer came"),
        }
    }
}

fn cause(text: &str) -> String {
    text.trim_end_matches('.').chars().take(MAX_CAUSE_CHARS).collect()
}

fn gap_seconds(coverage: &HistoryCoverage) -> u64 {
    coverage.gaps.iter().fold(0, |sum, (start, end)| end.saturating_sub(*start).saturating_add(sum))
}

fn problem(coverage: &HistoryCoverage) -> Option<&str> {
    coverage.problem.as_deref().or(coverage.since.is_none().then_some("nothing has been counted yet"))
}

/// For how many seconds a host has counted, without its gaps. `None` if it never has.
pub fn watched_seconds(coverage: &HistoryCoverage) -> Option<u64> {
    Some(coverage.now.saturating_sub(coverage.since?).saturating_sub(gap_seconds(coverage)))
}

impl SurveyAccount {
    /// Takes every event of one survey.
    pub fn note(&mut self, event: &SurveyEvent) {
        match event {
            SurveyEvent::Fleet(hosts) => {
                let asked = hosts.iter().filter(|(_, is_asked)| *is_asked);
                self.asked = asked.map(|(host, _)| (host.name.clone(), AskedHost::default())).collect();
                self.unasked = hosts.len() - self.asked.len();
            }
            SurveyEvent::Page { host, page, .. } => {
                let Some(coverage) = &page.coverage else { return };
                self.asked.entry(host.clone()).or_default().coverage = Some(HistoryCoverage {
                    gaps: coverage.gaps[coverage.gaps.len().saturating_sub(MAX_GAPS)..].to_vec(),
                    problem: coverage.problem.as_deref().map(cause),
                    ..*coverage
                });
            }
            SurveyEvent::Unanswered { host, why } => {
                self.asked.entry(host.clone()).or_default().failure = Some(cause(why));
            }
            SurveyEvent::Peers(_) => {}
        }
    }

    /// Known from the host's first page on.
    pub fn coverage(&self, host: &str) -> Option<&HistoryCoverage> {
        self.asked.get(host)?.coverage.as_ref()
    }

    /// The hosts that gave a whole answer, by name.
    pub fn answered(&self) -> impl Iterator<Item = (&str, &HistoryCoverage)> {
        self.asked.iter().filter_map(|(name, host)| Some((&**name, host.answer().ok()?)))
    }

    /// The other hosts that were asked, by name, each with the cause.
    pub fn unanswered(&self) -> impl Iterator<Item = (&str, &str)> {
        self.asked.iter().filter_map(|(name, host)| Some((&**name, host.answer().err()?)))
    }

    /// How many of the fleet's hosts were not selected.
    pub fn unasked(&self) -> usize {
        self.unasked
    }

    /// The shortest and the longest time for which a host has counted, in seconds.
    pub fn watched(&self) -> Option<(u64, u64)> {
        let each = || self.answered().filter_map(|(_, coverage)| watched_seconds(coverage));
        each().min().zip(each().max())
    }

    /// Whether every host answered, and none has a problem, or a gap or a loss in the time that was asked about.
    pub fn is_complete(&self) -> bool {
        self.unanswered().chain(self.shortfalls()).next().is_none()
    }

    /// The answers that may lack flows of the time that was asked about, each with one cause.
    fn shortfalls(&self) -> impl Iterator<Item = (&str, &str)> {
        self.answered().filter_map(|(host, coverage)| {
            let matters = |time: u64| self.window.is_none_or(|window| coverage.now.saturating_sub(time) <= window);
            let gap = coverage.gaps.iter().any(|(_, end)| matters(*end)).then_some("counting was interrupted");
            let loss = coverage.lost > 0 && coverage.last_loss.is_none_or(matters);
            Some((host, problem(coverage).or(gap).or(loss.then_some("there was no room for some connections"))?))
        })
    }

    /// As [`Self::warnings`], but with no figures, so they stay the same for as long as their causes last.
    pub(crate) fn lasting_warnings(&self, most: usize) -> Vec<String> {
        [by_cause(NO_ANSWER, self.unanswered(), most), by_cause(MAY_LACK, self.shortfalls(), most)].concat()
    }

    /// One sentence on how many hosts answered, and for how long they have counted.
    pub fn summary(&self) -> String {
        let answered = self.answered().count();
        let who = match self.answered().next() {
            Some((name, _)) if self.asked.len() == 1 => name.to_owned(),
            _ if answered == self.asked.len() => counted(answered, "host"),
            _ => format!("{} of {}", amount(answered as u64), counted(self.asked.len(), "host")),
        };
        let have = if answered == 1 { "has" } else { "have" };
        let watched = self.watched().map(|watched| format!(", and {have} counted for {}", spans(watched)));
        format!("{who} answered{}.", watched.unwrap_or_default())
    }

    /// Sentences on the hosts that did not answer, do not count, or have gaps or losses. Each names up to `most` hosts,
    /// usually [`MAX_NAMED_HOSTS`].
    pub fn warnings(&self, most: usize) -> Vec<String> {
        let problems = self.answered().filter_map(|(host, coverage)| Some((host, problem(coverage)?)));
        let gaps = self.answered().filter_map(|(host, coverage)| {
            let (seconds, end) = (gap_seconds(coverage), timestamp(coverage.gaps.last()?.1));
            let gaps = counted(coverage.gaps.len(), "gap");
            Some((seconds, host, format!("{} in {gaps}, until {end}", span(seconds))))
        });
        let losses = self.answered().filter(|(_, coverage)| coverage.lost > 0).map(|(host, coverage)| {
            let last = coverage.last_loss.map(|at| format!(", last at {}", timestamp(at))).unwrap_or_default();
            (coverage.lost, host, format!("no room for {} of its connections{last}", amount(coverage.lost)))
        });
        [
            by_cause(NO_ANSWER, self.unanswered(), most),
            by_cause(MAY_LACK, problems, most),
            by_size("Gap in the history of", gaps, most),
            by_size("Overflow on", losses, most),
        ]
        .concat()
    }

    /// The fields that a JSON answer has beside its list.
    pub(crate) fn json(&self) -> Value {
        let time = |seconds: u64| timestamp(seconds).to_string();
        let hosts = self.answered().map(|(host, coverage)| {
            let gaps = coverage.gaps.iter().map(|(from, until)| json!({"from": time(*from), "until": time(*until)}));
            json!({
                "host": host,
                "now": time(coverage.now),
                "since": coverage.since.map(time),
                "gaps": Vec::from_iter(gaps),
                "lost": coverage.lost,
                "lastLoss": coverage.last_loss.map(time),
                "problem": coverage.problem,
            })
        });
        let unanswered = self.unanswered().map(|(host, why)| json!({"host": host, "why": why}));
        json!({"hosts": Vec::from_iter(hosts), "unanswered": Vec::from_iter(unanswered), "unasked": self.unasked, "complete": self.is_complete()})
    }
}

/// A sentence for each of the commonest causes, and one for the rest.
fn by_cause<'a>(heading: &str, hosts: impl Iterator<Item = (&'a str, &'a str)>, most: usize) -> Vec<String> {
    let mut causes = BTreeMap::<_, Vec<_>>::new();
    for (host, cause) in hosts {
        causes.entry(cause).or_default().push(host);
    }
    let mut causes = Vec::from_iter(causes);
    causes.sort_by_key(|(_, hosts)| Reverse(hosts.len()));
    let rest = causes.split_off(causes.len().min(sentences(most)));
    let rest = Vec::from_iter(rest.into_iter().flat_map(|(_, hosts)| hosts));
    causes.extend((!rest.is_empty()).then_some(("--json gives each cause", rest)));
    causes.into_iter().map(|(cause, hosts)| format!("{heading} {}: {cause}.", name_list(hosts, most))).collect()
}

/// A sentence for each of the worst hosts, and one for the rest.
fn by_size<'a>(heading: &str, hosts: impl Iterator<Item = (u64, &'a str, String)>, most: usize) -> Vec<String> {
    let mut hosts = Vec::from_iter(hosts);
    hosts.sort_by_key(|(size, ..)| Reverse(*size));
    let rest = hosts.split_off(hosts.len().min(sentences(most)));
    let names = name_list(rest.iter().map(|(_, host, _)| *host), most);
    let worst = hosts.iter().map(|(_, host, detail)| format!("{heading} {host}: {detail}."));
    worst.chain((!rest.is_empty()).then(|| format!("{heading} {names}: no more than that on each."))).collect()
}

fn sentences(most_named: usize) -> usize {
    if most_named > MAX_NAMED_HOSTS { most_named } else { MAX_SENTENCES }
}
