//! The answer for a terminal.

use serval_explain::Verdict;
use serval_traffic::{COLUMNS, amount, name_list, paragraphs, wrapped};

use super::report::{ExposedListener, ExposureRow, ExposureSection, FleetExposure};
use crate::{
    HostWarning,
    wording::{address_text, wrapped_table},
};

/// Groups, networks and names in one cell.
const MAX_TERMS: usize = 8;
/// Listening ports in one cell, addresses in a section's title, and the senders that stop themselves.
const MAX_NAMED: usize = 4;
/// Of the rules that never decide, and of the policies that select nothing.
const MAX_IDLE: usize = 40;
const INDENT: usize = 2;

impl FleetExposure {
    pub fn text(&self) -> String {
        let mut blocks = Vec::new();
        for group in &self.groups {
            for section in &group.sections {
                let place =
                    if group.sections.len() > 1 { format!(", at {}", addresses(section)) } else { String::new() };
                blocks.push(self.table(&format!("To {}{place}", group.text), section));
            }
            let title = format!("Through {}, where routing is on", group.text);
            blocks.extend(group.routed.as_ref().map(|routed| self.table(&title, routed)));
        }
        blocks.extend([self.idle_text(), HostWarning::paragraphs(&self.warnings)]);
        blocks.retain(|block| !block.is_empty());
        blocks.join("\n")
    }

    fn table(&self, title: &str, section: &ExposureSection) -> String {
        let ExposureSection { addresses, rows, complete, denies_nothing } = section;
        let header = |cause| ["PORTS", "FROM", "TO", cause, "LISTENING"];
        let (allowed, mut unknown): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.verdict == Verdict::Allowed);
        // Where nothing is denied, one line can stand for all the rows of the widest doubt.
        let widest = unknown.last().copied().filter(|row| *denies_nothing && row.completes_its_sources);
        unknown.retain(|row| widest.is_none_or(|widest| (&row.by, &row.forwarded_to) != (&widest.by, &None)));
        let rest = widest.map(|row| {
            [vec!["anything else".to_owned()], vec!["any address".to_owned()], Vec::new(), row.by.clone(), Vec::new()]
        });
        let [allowed, unknown] = [allowed, unknown].map(|rows| rows.into_iter().map(|row| cells(row, addresses.len())));
        let mut tables = vec![
            wrapped_table(INDENT, header("ADMITTED BY"), allowed),
            wrapped_table(INDENT, header("UNKNOWN BECAUSE"), unknown.chain(rest)),
        ];
        tables.retain(|table| !table.is_empty());
        let text = paragraphs(&[title.to_owned()]) + &tables.join("\n");
        let only = self.only.as_ref().map(|traffic| format!(" on {traffic}")).unwrap_or_default();
        let rest = match (complete, rows.is_empty()) {
            (false, _) => format!("All else is unknown{only}, since the policy is too complex."),
            (true, true) => format!("Nothing gets in{only}."),
            (true, false) if *denies_nothing => return text,
            (true, false) => format!("Nothing else gets in{only}."),
        };
        wrapped(&rest, COLUMNS - INDENT).iter().fold(text, |text, line| format!("{text}{:INDENT$}{line}\n", ""))
    }

    fn idle_text(&self) -> String {
        let rules = self.idle_rules.iter().take(MAX_IDLE).map(|it| [vec![it.rule.clone()], vec![it.why.clone()]]);
        let mut text = wrapped_table(INDENT, ["RULE", "WHY"], rules);
        if !text.is_empty() {
            text.insert_str(0, "Rules that can never decide\n");
        }
        if let Some(more @ 1..) = self.idle_rules.len().checked_sub(MAX_IDLE) {
            text += &format!("{:INDENT$}--json has {} more.\n", "", amount(more as u64));
        }
        let policies = name_list(self.policies_selecting_nothing.iter().map(String::as_str), MAX_IDLE);
        if !policies.is_empty() {
            text += if text.is_empty() { "" } else { "\n" };
            text += &paragraphs(&[format!("Policies that select nothing: {policies}.")]);
        }
        text
    }
}

fn addresses(section: &ExposureSection) -> String {
    let mut all = Vec::from_iter(section.addresses.values().flatten());
    all.sort();
    all.dedup();
    let first = Vec::from_iter(all.iter().take(MAX_NAMED).map(|own| address_text(own))).join(", ");
    match all.len().saturating_sub(MAX_NAMED) {
        0 => first,
        more => format!("{first} and {} more", amount(more as u64)),
    }
}

/// `hosts` is 0 for what is routed.
fn cells(row: &ExposureRow, hosts: usize) -> [Vec<String>; 5] {
    let ExposureRow { connections, by, forwarded_to, stopped_by_own_egress, listening, .. } = row;
    let mut ports = vec![match (row.completes_its_sources, row.verdict) {
        (true, Verdict::Allowed) => "anything".to_owned(),
        (true, _) if connections.traffic.text != "anything" => "anything else".to_owned(),
        _ => connections.traffic.text.clone(),
    }];
    ports.extend(forwarded_to.as_ref().map(|target| format!("  forwarded to {target}")));
    let mut from = connections.from.terms(MAX_TERMS);
    from.extend(stopped_by_own_egress.as_ref().map(|senders| match senders.set == connections.from.set {
        true => "  (stopped only by their own egress rules)".to_owned(),
        false => format!("  (own egress rules stop {})", senders.terms(MAX_NAMED).join("; ")),
    }));
    let to = if hosts == 0 { connections.to.terms(MAX_TERMS) } else { Vec::new() };
    [ports, from, to, by.clone(), listening.as_deref().map(|all| listening_cell(all, hosts)).unwrap_or_default()]
}

fn listening_cell(all: &[ExposedListener], section_hosts: usize) -> Vec<String> {
    let line = |ExposedListener { protocol, port, hosts, owners }: &ExposedListener| {
        let share = (*hosts < section_hosts).then(|| format!("(on {})", amount(*hosts as u64)));
        let owners = Some(Vec::from_iter(owners.iter().cloned()).join(", ")).filter(|owners| !owners.is_empty());
        Vec::from_iter([Some(format!("{protocol} {port}")), owners, share].into_iter().flatten()).join(" ")
    };
    let mut lines = Vec::from_iter(all.iter().take(MAX_NAMED).map(line));
    lines.extend((all.len() > MAX_NAMED).then(|| format!("and {} more", amount((all.len() - MAX_NAMED) as u64))));
    lines.extend(all.is_empty().then(|| "-".to_owned()));
    lines
}
