//! How a line of flows is put into words.

use std::collections::BTreeSet;

use serval_calico::Protocol;
use serval_cli::printable;
use serval_flows::{Decider, FlowBreadth, FlowOwner, FlowPorts, PolicyOutcome};
use unicode_width::UnicodeWidthStr;

use crate::{
    fold::{FlowLine, FlowService, FlowSum, FlowWitness},
    parties::PartyBook,
    table::{TextTable, padded},
    words::{COLUMNS, amount, clipped, shortened, span, timestamp},
};

/// A cell with several ports ends with how many more there are.
const MAX_PORTS_COLUMNS: usize = 24;
/// The units make way where they would leave another column less than this.
const ENOUGH_COLUMNS: usize = 26;
/// Connections that are under way have no answer yet, so a share above this counts as all.
const NEARLY_ALL_PERCENT: u128 = 95;

fn ports_text(service: &FlowService) -> String {
    let ports = match (service.protocol, service.ports) {
        (_, FlowPorts::None) => String::new(),
        (_, FlowPorts::Range(0, u16::MAX)) => "*".to_owned(),
        (_, FlowPorts::Range(first, last)) if first != last => format!("{first}-{last}"),
        (_, FlowPorts::One(port) | FlowPorts::Range(port, _)) => port.to_string(),
        (Protocol::ICMP, FlowPorts::Icmp { kind: 8, .. }) | (Protocol::ICMPV6, FlowPorts::Icmp { kind: 128, .. }) => {
            "ping".to_owned()
        }
        (_, FlowPorts::Icmp { kind, code: 0 }) => format!("type {kind}"),
        (_, FlowPorts::Icmp { kind, code }) => format!("type {kind}/{code}"),
    };
    service.translated.map_or(ports.clone(), |port| format!("{ports}→{port}"))
}

/// Such as `TCP 80, 443, UDP 53 +2`. It has the first service, and as many more as `fits` takes.
pub(crate) fn services_text(services: &BTreeSet<FlowService>, fits: impl Fn(&str) -> bool) -> String {
    let (mut text, mut protocol) = (String::new(), None);
    for (place, service) in services.iter().enumerate() {
        let name = if protocol.replace(service.protocol) == Some(service.protocol) { None } else { protocol };
        let own = format!("{} {}", name.map(|name| name.to_string()).unwrap_or_default(), ports_text(service));
        let longer = format!("{text}{}{}", if place == 0 { "" } else { ", " }, own.trim());
        let more = |left: usize| if left == 0 { String::new() } else { format!(" +{left}") };
        if place > 0 && !fits(&format!("{longer}{}", more(services.len() - place - 1))) {
            return text + &more(services.len() - place);
        }
        text = longer;
    }
    text
}

/// What stands before the ports of a scan or a flood.
pub(crate) fn breadth_mark(breadth: FlowBreadth) -> &'static str {
    match breadth {
        FlowBreadth::Scan => "scan ",
        FlowBreadth::Flood => "flood ",
        FlowBreadth::Single | FlowBreadth::Merged => "",
    }
}

fn outcome_text(FlowLine { fate, sum, .. }: &FlowLine) -> String {
    let percent = (u128::from(sum.matching) * 100).checked_div(sum.count.into()).unwrap_or(100);
    let share = if percent < NEARLY_ALL_PERCENT { format!("{}% ", percent.max(1)) } else { String::new() };
    format!("{share}{}{}", fate.words(), if sum.ruling.disagrees { " !" } else { "" })
}

pub(crate) fn rule_text(parties: &PartyBook, FlowSum { ruling, has_other_rules, .. }: &FlowSum) -> String {
    // Only this tells a reader whose word a flow between two others is.
    let router = (ruling.witness == FlowWitness::Router).then(|| format!("at {}", parties.party(ruling.reporter).name));
    let Some(decision) = &ruling.decision else { return router.unwrap_or_default() };
    let egress = if ruling.witness == FlowWitness::Sender { "egress: " } else { "" };
    let step = match &decision.decider {
        Decider::Rule(place) => place.to_string(),
        // Every open host has Calico's profile, whose full name would take a third of the line.
        Decider::Profile { name, .. } => format!("{egress}profile {}", name.trim_start_matches("projectcalico-")),
        other => format!("{egress}{other}"),
    };
    let lead = match decision.outcome {
        PolicyOutcome::Unknown => "unknown: ",
        PolicyOutcome::Allowed if ruling.disagrees => "policy allows: ",
        PolicyOutcome::Denied if ruling.disagrees => "policy denies: ",
        _ => "",
    };
    let router = router.map(|router| format!(" {router}")).unwrap_or_default();
    format!("{lead}{}{router}{}", clipped(&step), if *has_other_rules { " +" } else { "" })
}

/// The unit, or else the user.
fn owner_text(FlowOwner { unit, user }: &FlowOwner) -> Option<String> {
    let unit = unit.as_ref().map(|unit| clipped(unit.trim_end_matches(".service")).into_owned());
    unit.or_else(|| user.as_ref().map(|user| format!("user {}", clipped(user))))
}

/// The sender's and the receiver's, with an arrow that says which is which.
fn owners_text(sum: &FlowSum) -> String {
    let owners = [0, 1].map(|end| {
        let owner = owner_text(sum.owners[end].as_ref()?)?;
        Some(if sum.has_other_owners[end] { owner + " +" } else { owner })
    });
    match owners {
        [None, None] => String::new(),
        [from, to] => format!("{} → {}", from.unwrap_or_default(), to.unwrap_or_default()).trim().to_owned(),
    }
}

fn cells(parties: &PartyBook, line: &FlowLine) -> [String; 8] {
    let FlowLine { ends, services, breadth, sum, .. } = line;
    let mark = breadth_mark(*breadth);
    [
        parties.cell(ends[0], &sum.members[0]),
        parties.cell(ends[1], &sum.members[1]),
        format!("{mark}{}", services_text(services, |text| mark.len() + text.width() <= MAX_PORTS_COLUMNS)),
        outcome_text(line),
        if sum.count == 0 { "open".to_owned() } else { amount(sum.count) },
        span(sum.age),
        rule_text(parties, sum),
        owners_text(sum),
    ]
}

pub(crate) fn table(parties: &PartyBook, lines: &[FlowLine], is_staged: bool, is_whole: bool) -> String {
    let [outcome, rule] = if is_staged { ["CHANGE", "STAGED RULE"] } else { ["OUTCOME", "RULE"] };
    let header = ["FROM", "TO", "PORT", outcome, "COUNT", "LAST", rule, "UNITS"];
    let table = TextTable::new(header, lines.iter().map(|line| cells(parties, line)));
    if is_whole { table.text(true) } else { table.sparing("UNITS", ENOUGH_COLUMNS).text(false) }
}

/// Lines that go on from earlier ones, so their columns cannot follow the content.
pub(crate) fn running_table(parties: &PartyBook, lines: &[FlowLine], has_header: bool, is_whole: bool) -> String {
    let mut lines = Vec::from_iter(lines);
    lines.sort_by_key(|line| line.sum.last);
    let rows = lines.into_iter().map(|line| {
        let [from, to, port, outcome, count, _, rule, _] = cells(parties, line);
        let time = timestamp(line.sum.last).to_string();
        [time["2000-01-01T".len()..].trim_end_matches('Z').to_owned(), from, to, port, outcome, count, rule]
    });
    let header = ["UTC", "FROM", "TO", "PORT", "OUTCOME", "COUNT", "RULE"].map(str::to_owned);
    let fitted = |text: &str, columns| if is_whole { printable(text) } else { shortened(&printable(text), columns) };
    let line = |[time, from, to, port, outcome, count, rule]: [String; 7]| {
        let [from, to] = [from, to].map(|name| padded(&fitted(&name, ENOUGH_COLUMNS), 18));
        let start = format!("{time:8}  {from}  {to}  {port:10}  {outcome:9}  {count:>5}  ");
        let rule = fitted(&rule, COLUMNS.saturating_sub(start.width()));
        format!("{}\n", (start + &rule).trim_end())
    };
    has_header.then_some(header).into_iter().chain(rows).map(line).collect()
}

/// What the marks mean that these lines have.
pub(crate) fn marks(lines: &[FlowLine]) -> Vec<String> {
    let marks = [
        (
            lines.iter().any(|line| line.sum.ruling.disagrees),
            "A ! means that the kernel did otherwise than policy says. Another firewall usually did it.",
        ),
        (
            lines.iter().any(|line| line.sum.has_other_rules),
            "A + after a rule means that other rules decided some of the line's connections.",
        ),
    ];
    marks.into_iter().filter(|(is_used, _)| *is_used).map(|(_, meaning)| meaning.to_owned()).collect()
}
