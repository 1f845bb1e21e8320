//! The rules that no connection has matched.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use serval_flows::{HistoryCoverage, RuleHits, RulePlace};

use crate::{
    account::{SurveyAccount, watched_seconds},
    fold::MAX_ROWS,
    table::TextTable,
    words::{amount, counted, spans},
};

/// The worst that any host says of a rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum RuleNeed {
    Unused,
    /// A flow may reach it, or one of its hosts has never counted.
    Uncertain,
    Used,
}

#[derive(Debug)]
struct RuleAcrossHosts {
    action: String,
    evidence: RuleNeed,
    hosts: u64,
    /// The shortest and the longest time for which one of them has counted.
    watched: (u64, u64),
}

#[derive(Debug, Default)]
pub(crate) struct RuleUsage {
    rules: BTreeMap<RulePlace, RuleAcrossHosts>,
    is_cut: bool,
}

impl RuleUsage {
    /// Takes a page of one host's.
    pub fn add(&mut self, coverage: Option<&HistoryCoverage>, rules: Vec<RuleHits>) {
        let watched = coverage.and_then(watched_seconds);
        for hits in rules {
            let evidence = match hits.count {
                0 if hits.is_uncertain || watched.is_none() => RuleNeed::Uncertain,
                0 => RuleNeed::Unused,
                _ => RuleNeed::Used,
            };
            let first = || RuleAcrossHosts { action: hits.action.clone(), evidence, hosts: 0, watched: (u64::MAX, 0) };
            let record = self.rules.entry(hits.place).or_insert_with(first);
            let watched = watched.unwrap_or(0);
            record.evidence = record.evidence.max(evidence);
            record.hosts += 1;
            record.watched = (record.watched.0.min(watched), record.watched.1.max(watched));
            // Hosts differ while an edit is on its way.
            if hits.action < record.action {
                record.action = hits.action;
            }
            if self.rules.len() > MAX_ROWS {
                self.is_cut = self.rules.pop_last().is_some();
            }
        }
    }

    fn with(&self, evidence: RuleNeed) -> impl Iterator<Item = (&RulePlace, &RuleAcrossHosts)> {
        self.rules.iter().filter(move |(_, record)| record.evidence == evidence)
    }

    fn remark(&self) -> Option<String> {
        self.is_cut.then(|| format!("Only the first {} were kept. Ask fewer hosts.", counted(MAX_ROWS, "rule")))
    }

    pub fn text(&self, account: &SurveyAccount, is_whole: bool) -> (String, Vec<String>) {
        let cells = |(place, record): (&RulePlace, &RuleAcrossHosts)| {
            [
                place.tier.clone(),
                place.policy.clone(),
                format!("{} {}", if place.is_egress { "egress" } else { "ingress" }, place.rule),
                record.action.clone(),
                amount(record.hosts),
                spans(record.watched),
            ]
        };
        let header = ["TIER", "POLICY", "RULE", "ACTION", "HOSTS", "COUNTED FOR"];
        let table = TextTable::new(header, self.with(RuleNeed::Unused).map(cells)).text(is_whole);
        let [unused, uncertain] = [RuleNeed::Unused, RuleNeed::Uncertain].map(|it| self.with(it).count());
        let rules = counted(self.rules.len(), "rule");
        let mut sentences = vec![match unused {
            _ if self.rules.is_empty() => "No host reported a rule.".to_owned(),
            0 => format!("Of {rules}, none is known to be unused."),
            _ => format!("Of {rules}, {} matched no recorded connection.", amount(unused as u64)),
        }];
        let caveats = [
            (uncertain > 0, format!("For {}, that cannot be told. --json names them.", counted(uncertain, "rule"))),
            (
                unused > 0 && account.unasked() > 0,
                format!("The fleet has {} more, which may use these rules.", counted(account.unasked(), "host")),
            ),
            (
                unused > 0 && !account.is_complete(),
                "Connections that are missing from this answer, for the causes below, may have matched them."
                    .to_owned(),
            ),
        ];
        sentences.extend(caveats.into_iter().filter_map(|(applies, sentence)| applies.then_some(sentence)));
        sentences.extend(self.remark());
        (table, sentences)
    }

    pub fn json(&self) -> [(&'static str, Value); 3] {
        let rule = |(place, record): (&RulePlace, &RuleAcrossHosts)| {
            json!({
                "tier": place.tier,
                "policy": place.policy,
                "egress": place.is_egress,
                "rule": place.rule,
                "action": record.action,
                "hosts": record.hosts,
                "countedSeconds": {"shortest": record.watched.0, "longest": record.watched.1},
            })
        };
        [
            ("unusedRules", self.with(RuleNeed::Unused).map(rule).collect()),
            ("uncertainRules", self.with(RuleNeed::Uncertain).map(rule).collect()),
            ("notes", Value::from_iter(self.remark())),
        ]
    }
}
