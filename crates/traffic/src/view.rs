//! One run of a `flows` command, from its flags to what it prints.

use std::{collections::BTreeMap, mem};

use anyhow::{Result, anyhow, ensure};
use ipnet::IpNet;
use serde_json::{Value, json};
use serval_calico::PolicyName;
use serval_flows::{Flow, FlowFilter, FlowQuery, FlowTopic, HostFlows, SurveyEvent};

use crate::{
    account::{MAX_NAMED_HOSTS, SurveyAccount},
    args::FlowArgs,
    fate::{FlowFate, StagedEffects},
    fold::{FlowFold, FoldGrain, NamedFlow},
    json::{self, JsonList},
    lines::{self, Shortening},
    listening::ListeningTable,
    live::{LIVE_SECONDS, SeenReadings},
    map,
    parties::PartyBook,
    scans,
    unused::RuleUsage,
    wording,
    words::paragraphs,
};

/// A question names at most this many networks. With more, hosts get wider ones, and the view drops what is too much.
const MAX_ASKED_NETWORKS: usize = 32;

/// What a command looks up before it asks.
#[derive(Debug, Clone, Default)]
pub struct FlowLookups {
    /// The addresses of all of [`FlowArgs::peer_names`].
    pub peers: Vec<IpNet>,
    /// With `--staged`, the policies whose deletion is staged.
    pub staged_deletions: Vec<PolicyName>,
    /// With `--staged`, whether it is known that no policy is staged.
    pub has_nothing_staged: bool,
}

/// The end of an answer, or with `--follow` of one round. All of its text is safe for a terminal.
#[derive(Debug)]
pub struct FlowPrintout {
    /// For standard output.
    pub output: String,
    /// For standard error.
    pub remarks: String,
    /// The SVG for [`FlowArgs::map`].
    pub map: Option<String>,
    /// What the command ends with, after it has printed the rest. It is an error if no host answered.
    pub outcome: Result<()>,
}

/// Folds the events of a survey into the answer that the flags ask for.
///
/// If the survey fails, drop the view. JSON that it has begun then stays unclosed, so nothing takes it for whole.
pub struct FlowView {
    args: FlowArgs,
    is_json: bool,
    has_nothing_staged: bool,
    query: FlowQuery,
    /// Narrower than the query's.
    exact_filter: Option<FlowFilter>,
    readings: SeenReadings,
    /// With `--follow`, what has been said of the hosts, once a round has ended.
    said: Option<Vec<String>>,
    round: SurveyRound,
}

/// What one survey has brought so far.
#[derive(Default)]
struct SurveyRound {
    account: SurveyAccount,
    parties: PartyBook,
    fold: FlowFold,
    effects: StagedEffects,
    listening: ListeningTable,
    rules: RuleUsage,
    list: JsonList,
}

impl FlowView {
    pub fn new(args: &FlowArgs, is_json: bool, lookups: FlowLookups) -> Result<Self> {
        let filter = args.filter(&lookups.peers);
        let is_a_window = filter.since.zip(filter.until).is_none_or(|(since, until)| until <= since);
        ensure!(is_a_window, "--since must be longer ago than --until, as in --since 2h --until 1h");
        // No network at all would match every flow.
        ensure!(args.peer_names().next().is_none() || !filter.networks.is_empty(), "the peer has no address");
        let topic = match args {
            FlowArgs { follow: true, .. } => FlowTopic::Live,
            FlowArgs { staged: true, .. } => FlowTopic::Staged { deletions: lookups.staged_deletions },
            FlowArgs { listening: true, .. } => FlowTopic::Listening,
            FlowArgs { unused_rules: true, .. } => FlowTopic::Rules,
            _ => FlowTopic::History,
        };
        Ok(Self {
            args: args.clone(),
            is_json,
            has_nothing_staged: lookups.has_nothing_staged,
            query: FlowQuery { topic, filter: FlowFilter { networks: widened(&filter.networks), ..filter.clone() } },
            exact_filter: (filter.networks.len() > MAX_ASKED_NETWORKS).then_some(filter),
            readings: SeenReadings::default(),
            said: None,
            round: SurveyRound::default(),
        })
    }

    pub fn query(&self) -> &FlowQuery {
        &self.query
    }

    /// Returns what to print on standard output now, which is nothing unless the answer is long JSON.
    #[must_use]
    pub fn take(&mut self, event: SurveyEvent) -> String {
        self.round.account.note(&event);
        match event {
            SurveyEvent::Fleet(hosts) => {
                self.round.account.window = match self.query.topic {
                    FlowTopic::Live => Some(LIVE_SECONDS),
                    FlowTopic::Listening => Some(0),
                    _ => self.query.filter.since,
                };
                self.round.parties = PartyBook::new(&hosts, self.args.group_by.as_deref());
                let grain = if self.args.group_by.is_some() { FoldGrain::Roles } else { FoldGrain::Peers };
                self.round.fold = FlowFold::new(grain, self.args.all);
            }
            SurveyEvent::Peers(peers) => self.round.parties.add(peers),
            SurveyEvent::Page { host, page, .. } => return self.take_page(&host, page),
            SurveyEvent::Unanswered { .. } => {}
        }
        String::new()
    }

    /// Whether the JSON lists what each host said, and not the table's lines.
    fn lists_each(&self) -> bool {
        self.is_json && self.args.group_by.is_none() && !self.args.unused_rules
    }

    fn list_name(&self) -> Option<&'static str> {
        (!self.args.follow).then_some(if self.args.listening { "listening" } else { "flows" })
    }

    fn take_page(&mut self, host: &str, mut page: HostFlows) -> String {
        let (lists_each, list_name) = (self.lists_each(), self.list_name());
        let SurveyRound { account, parties, fold, effects, listening, rules, list } = &mut self.round;
        let coverage = account.coverage(host);
        let now = coverage.map_or(0, |coverage| coverage.now);
        let reporter = parties.host(host);
        let mut items = String::new();
        match self.query.topic {
            FlowTopic::Rules => rules.add(coverage, page.rules),
            FlowTopic::Listening => {
                for port in page.listening {
                    match lists_each {
                        true => json::listening_port(&mut items, host, &port),
                        false => listening.add(parties, reporter, &self.args, port),
                    }
                }
            }
            _ => {
                if self.args.follow {
                    self.readings.keep_new(host, &mut page.flows);
                }
                page.flows.retain(|flow| self.exact_filter.as_ref().is_none_or(|filter| filter.matches(flow, now)));
                let fate =
                    |flow: &Flow| if self.args.staged { FlowFate::if_staged(flow) } else { Some(FlowFate::of(flow)) };
                let mut flows = Vec::with_capacity(page.flows.len());
                let named = |flow| fate(&flow).map(|fate| NamedFlow::new(parties, reporter, flow, fate));
                flows.extend(page.flows.into_iter().filter_map(named));
                if lists_each {
                    items = json::flows(parties, &flows);
                }
                if !lists_each || self.args.map.is_some() {
                    if !self.args.all {
                        scans::mark(&mut flows);
                    }
                    for flow in &flows {
                        effects.note(flow.fate);
                        fold.add(parties, now, flow);
                    }
                }
            }
        }
        list.add(list_name, host, items)
    }

    /// Ends a survey. With `--follow`, wait for [`FOLLOW_INTERVAL`](crate::FOLLOW_INTERVAL) and give the view the next.
    pub fn finish(&mut self) -> FlowPrintout {
        let mut round = mem::take(&mut self.round);
        let most = if self.args.all { usize::MAX } else { MAX_NAMED_HOSTS };
        let has_answer = round.account.answered().next().is_some();
        let outcome = if has_answer { Ok(()) } else { Err(anyhow!("no host answered")) };
        if self.args.follow {
            let warnings = round.account.lasting_warnings(most);
            return self.finish_round(round, warnings, outcome);
        }
        let map =
            (self.args.map.is_some() && has_answer).then(|| map::draw(&round.fold, &round.parties, &round.account));
        let output = if self.is_json {
            let mut fields = round.account.json();
            for (name, value) in self.json_fields(&round) {
                fields[name] = value;
            }
            match self.lists_each() {
                true => round.list.close(self.list_name(), &fields),
                false => serval_cli::ascii_json(&fields),
            }
        } else {
            let (table, mut sentences) = if has_answer { self.text(&round) } else { Default::default() };
            sentences.extend(round.parties.remark());
            sentences.push(round.account.summary());
            sentences.extend(round.account.warnings(most));
            let gap = if table.is_empty() { "" } else { "\n" };
            format!("{table}{gap}{}", paragraphs(&sentences))
        };
        FlowPrintout { output, remarks: String::new(), map, outcome }
    }

    fn shortening(&self) -> Shortening {
        match (self.args.all, self.is_json) {
            (true, _) => Shortening::Nothing,
            (_, true) => Shortening::ScansAlone,
            _ => Shortening::ForTable,
        }
    }

    fn json_fields(&self, round: &SurveyRound) -> BTreeMap<&'static str, Value> {
        let mut fields = BTreeMap::new();
        match self.query.topic {
            FlowTopic::Rules => fields.extend(round.rules.json()),
            _ if self.lists_each() => {}
            FlowTopic::Listening => fields.extend(round.listening.json(&round.parties)),
            _ => {
                let (lines, remarks) = lines::of(&round.fold, &round.parties, self.shortening());
                let groups = lines.iter().map(|line| json::line(&round.parties, line));
                fields.extend([("groups", groups.collect()), ("notes", json!(remarks))]);
            }
        }
        fields.extend(self.args.staged.then(|| ("nothingStaged", json!(self.has_nothing_staged))));
        fields
    }

    /// The table, and the sentences below it.
    fn text(&self, round: &SurveyRound) -> (String, Vec<String>) {
        let SurveyRound { account, parties, fold, effects, listening, rules, .. } = round;
        match self.query.topic {
            FlowTopic::Rules => rules.text(account, self.args.all),
            FlowTopic::Listening => listening.text(parties, self.args.all),
            _ => {
                let (lines, remarks) = lines::of(fold, parties, self.shortening());
                let is_filtered = self.query.filter != FlowFilter::default();
                let conclusion = match (self.args.staged, &lines[..]) {
                    (true, _) => Some(effects.conclusion(self.has_nothing_staged, is_filtered, account)),
                    (_, []) if is_filtered => Some("No flow matches.".to_owned()),
                    (_, []) => Some("No flows.".to_owned()),
                    _ => None,
                };
                let sentences = conclusion.into_iter().chain(wording::marks(&lines)).chain(remarks).collect();
                (wording::table(parties, &lines, self.args.staged, self.args.all), sentences)
            }
        }
    }

    /// What is said of hosts is said once, on standard error. Only the first round can fail.
    fn finish_round(
        &mut self,
        mut round: SurveyRound,
        mut sentences: Vec<String>,
        outcome: Result<()>,
    ) -> FlowPrintout {
        let is_first = self.said.is_none();
        let missed = self.readings.end_round(&round.account);
        let (lines, remarks) = lines::of(&round.fold, &round.parties, self.shortening());
        let output = match self.is_json {
            true if self.lists_each() => round.list.close(None, &Value::Null),
            true => lines.iter().map(|line| json::one_line(&json::line(&round.parties, line))).collect(),
            false => wording::running_table(&round.parties, &lines, is_first && outcome.is_ok(), self.args.all),
        };
        let said = self.said.replace(sentences.clone()).unwrap_or_default();
        let has_mended = sentences.is_empty() && !said.is_empty();
        sentences.retain(|sentence| !said.contains(sentence));
        sentences.extend(has_mended.then(|| "Every host answers and counts again.".to_owned()));
        sentences.extend(missed.into_iter().chain(remarks));
        FlowPrintout {
            output,
            remarks: paragraphs(&sentences),
            map: None,
            outcome: if is_first { outcome } else { Ok(()) },
        }
    }
}

/// At most [`MAX_ASKED_NETWORKS`] networks that hold all of these.
fn widened(networks: &[IpNet]) -> Vec<IpNet> {
    let mut networks = networks.to_vec();
    while let Some(narrowest) =
        networks.iter().map(IpNet::prefix_len).max().filter(|_| networks.len() > MAX_ASKED_NETWORKS)
    {
        let wider =
            |network: &IpNet| network.supernet().filter(|_| network.prefix_len() == narrowest).unwrap_or(*network);
        networks = IpNet::aggregate(&networks.iter().map(wider).collect());
    }
    networks
}
