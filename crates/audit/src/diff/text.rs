//! The answer for a terminal or a pull request. A line of a change starts with `-`, `+` or `?`, as in a patch.

use std::collections::{BTreeMap, BTreeSet};

use serval_flows::PolicyOutcome;
use serval_traffic::{COLUMNS, amount, counted, paragraphs, span, wrapped};

use super::{
    changes::{AccessChange, ChangeDirection, ChangeRow, ChangedGroup, Ruling, SideChange, Transition},
    flows::{CutFlow, CutFlows},
    objects::{EditedObject, ObjectEdit},
    report::PolicyDiff,
};
use crate::{
    HostWarning,
    wording::{AddressMention, address_text, noun, wrapped_table},
};

// The JSON has what is past each of these.
const MAX_OBJECTS: usize = 50;
const MAX_GROUPS: usize = 50;
/// Of one group.
const MAX_CHANGES: usize = 30;
/// Of one change.
const MAX_ROWS: usize = 12;
/// Groups, networks and names at one end of a row, and addresses in a title.
const MAX_TERMS: usize = 6;
const MAX_FLOWS: usize = 20;

const UNKNOWN: &str = "Some of the effect is unknown";
const INDENT: usize = 2;
/// The width of `? unknown` and a gap.
const MARK_WIDTH: usize = 11;

/// `text` on as many lines as it needs, with `mark` before the first.
fn marked(mark: &str, text: &str) -> String {
    let width = MARK_WIDTH.max(mark.len() + 1);
    let lines = wrapped(text, COLUMNS - width).into_iter().enumerate();
    lines.map(|(at, line)| format!("{:width$}{line}\n", if at == 0 { mark } else { "" })).collect()
}

/// The line that ends a list of `count`, if only `shown` of them were.
fn rest(indent: usize, count: usize, shown: usize, noun: &str) -> String {
    match count.saturating_sub(shown) {
        0 => String::new(),
        more => format!("{:indent$}and {} (see --json)\n", "", counted(more, &format!("more {noun}"))),
    }
}

fn terms(mention: &AddressMention) -> String {
    mention.terms(MAX_TERMS).join("; ")
}

impl PolicyDiff {
    pub fn text(&self) -> String {
        let mut blocks = vec![objects_text(&self.objects)];
        blocks.extend(self.groups.iter().take(MAX_GROUPS).map(group_text));
        blocks.push(rest(0, self.groups.len(), MAX_GROUPS, "group"));
        blocks.extend(self.flows.as_ref().map(flows_text));
        blocks.extend([HostWarning::paragraphs(&self.warnings), paragraphs(&[self.summary()])]);
        blocks.retain(|block| !block.is_empty());
        blocks.join("\n")
    }

    fn summary(&self) -> String {
        let sentence = |change, start: &str| {
            let mut peers = BTreeMap::<_, BTreeSet<_>>::new();
            let mut is_end_to_end = false;
            for group in self.groups.iter().filter(|it| it.changes.iter().any(|it| it.transition.change == change)) {
                peers.entry(group.kind).or_default().extend(&group.names);
                is_end_to_end |= group.names.is_empty();
            }
            let named = peers.into_iter().filter(|(_, names)| !names.is_empty());
            let counts = named.map(|(kind, names)| format!("on {}", counted(names.len(), noun(kind))));
            let places = Vec::from_iter(counts.chain(is_end_to_end.then(|| "by masquerading".to_owned())));
            (!places.is_empty()).then(|| format!("{start} {}.", places.join(" and ")))
        };
        let sentences = [
            (self.objects.is_empty() && self.groups.is_empty()).then(|| "No object changes.".to_owned()),
            (self.exit_code() == 0).then(|| "No verdict changes.".to_owned()),
            sentence(AccessChange::Lost, "Access is lost"),
            sentence(AccessChange::Gained, "Access is gained"),
            sentence(AccessChange::Unknown, UNKNOWN).or_else(|| self.unknown.then(|| format!("{UNKNOWN}."))),
            (self.flows.as_ref().filter(|flows| flows.cut > 0))
                .map(|flows| format!("{} would be cut.", counted(flows.cut as usize, "recorded flow"))),
        ];
        Vec::from_iter(sentences.into_iter().flatten()).join(" ")
    }
}

fn objects_text(objects: &[EditedObject]) -> String {
    let cells = |EditedObject { edit, kind, name, place, remark }: &EditedObject| {
        let edit = match edit {
            ObjectEdit::Added => "added",
            ObjectEdit::Changed => "changed",
            ObjectEdit::Removed => "removed",
        };
        let [place, remark] = [place.as_ref().map(ToString::to_string), remark.map(str::to_owned)].map(Vec::from_iter);
        [vec![edit.to_owned()], vec![format!("{kind} {name}")], place, remark]
    };
    let table = wrapped_table(0, ["EDIT", "OBJECT", "PLACE", "NOTE"], objects.iter().take(MAX_OBJECTS).map(cells));
    table + &rest(0, objects.len(), MAX_OBJECTS, "object")
}

fn group_text(group: &ChangedGroup) -> String {
    let addresses = BTreeSet::from_iter(group.addresses.values().flatten());
    let first = Vec::from_iter(addresses.iter().take(MAX_TERMS).map(|own| address_text(own))).join(", ");
    let place = match addresses.len() {
        0 => String::new(),
        count if count > MAX_TERMS || group.addresses.len() < group.names.len() => {
            ", at some of their addresses".to_owned()
        }
        _ => format!(", at {first}"),
    };
    let has_parts = group.text.contains("; ");
    let total = if has_parts { format!("{}: ", counted(group.names.len(), noun(group.kind))) } else { String::new() };
    let changes = String::from_iter(group.changes.iter().take(MAX_CHANGES).map(change_text));
    paragraphs(&[format!("On {total}{}{place}", group.text)])
        + &changes
        + &rest(INDENT, group.changes.len(), MAX_CHANGES, "change")
}

fn change_text(SideChange { transition, rows, .. }: &SideChange) -> String {
    let mark = match transition.change {
        AccessChange::Lost => "- lost",
        AccessChange::Gained => "+ gained",
        AccessChange::Unknown => "? unknown",
    };
    let way = match transition.direction {
        ChangeDirection::Inbound | ChangeDirection::Forwarded => "inbound ",
        ChangeDirection::Outbound => "outbound ",
        ChangeDirection::Routed => "routed ",
        ChangeDirection::EndToEnd => "",
    };
    let mut text = String::from_iter(rows.iter().take(MAX_ROWS).map(|row| row_text(mark, way, transition, row)));
    if rows.is_empty() {
        text += &marked(mark, &format!("{way}connections that are too complex to list"));
    }
    text += &rest(MARK_WIDTH, rows.len(), MAX_ROWS, "row");
    let Transition { before, after, .. } = transition;
    let line = |when: &str, ruling: &Ruling| {
        marked(&format!("{:MARK_WIDTH$}  {when:7}", ""), &format!("{}: {}", ruling.verdict, ruling_text(ruling)))
    };
    text + &if before == after { line("both", after) } else { line("before", before) + &line("after", after) }
}

fn row_text(
    mark: &str,
    way: &str,
    transition: &Transition,
    ChangeRow { connections, stopped_by_own_egress }: &ChangeRow,
) -> String {
    let (from, to) = (terms(&connections.from), terms(&connections.to));
    let ends = match transition.direction {
        ChangeDirection::Inbound | ChangeDirection::Forwarded => format!("from {from}"),
        ChangeDirection::Outbound => format!("to {to}"),
        ChangeDirection::Routed | ChangeDirection::EndToEnd => format!("from {from} to {to}"),
    };
    let target = transition.forwarded_to.as_ref().map(|target| format!(", forwarded to {target},")).unwrap_or_default();
    let stop = if transition.after.verdict == PolicyOutcome::Allowed { "still stop" } else { "already stop" };
    let stopped = stopped_by_own_egress.as_ref().map(|senders| match senders.set == connections.from.set {
        true => marked("", &format!("(the sender's own egress rules {stop} this)")),
        false => marked("", &format!("(own egress rules {stop} {})", terms(senders))),
    });
    marked(mark, &format!("{way}{}{target} {ends}", connections.traffic)) + &stopped.unwrap_or_default()
}

fn ruling_text(Ruling { by, place, .. }: &Ruling) -> String {
    place.as_ref().map_or_else(|| by.clone(), |place| format!("{by} ({place})"))
}

fn flows_text(flows: &CutFlows) -> String {
    let end = |name: &Option<String>, address: &String| {
        vec![name.as_ref().map_or_else(|| address.clone(), |name| format!("{name} ({address})"))]
    };
    let cells = |flow: &CutFlow| {
        let cause = format!("{}{}", if flow.certain { "" } else { "perhaps: " }, ruling_text(&flow.after));
        let [traffic, count, last, cause] =
            [flow.traffic.clone(), amount(flow.count), format!("{} ago", span(flow.seconds_since_last)), cause];
        let (from, to) = (end(&flow.from_name, &flow.from), end(&flow.to_name, &flow.to));
        [vec![flow.host.clone()], from, to, vec![traffic], vec![count], vec![last], vec![cause]]
    };
    let count = |count: u64| counted(count as usize, "recorded flow");
    let title = match (flows.cut, flows.maybe_cut) {
        _ if flows.account.is_empty() => None,
        (0, 0) if flows.unanswered.len() == flows.hosts_asked => Some("The recorded flows are not known.".to_owned()),
        (0, 0) if flows.complete => Some("No recorded flow would be cut.".to_owned()),
        (0, 0) => Some("None of the flows that are known would be cut.".to_owned()),
        (0, maybe) => Some(format!("{} may be cut.", count(maybe))),
        (cut, 0) => Some(format!("{} would be cut.", count(cut))),
        (cut, maybe) => Some(format!("{} would be cut, and {} more may be.", count(cut), amount(maybe))),
    };
    let ending = if flows.list.is_empty() { "" } else { " Agents also end the connections that are open." };
    let header = ["SEEN BY", "FROM", "TO", "TRAFFIC", "COUNT", "LAST", "CUT BY"];
    let problem = flows.problem.as_ref().map(|problem| format!("Warning: recorded flows were not checked: {problem}."));
    [
        paragraphs(&Vec::from_iter(title.map(|title| title + ending))),
        wrapped_table(INDENT, header, flows.list.iter().take(MAX_FLOWS).map(cells)),
        rest(INDENT, (flows.cut + flows.maybe_cut) as usize, MAX_FLOWS, "flow"),
        paragraphs(&flows.account),
        paragraphs(&Vec::from_iter(problem)),
    ]
    .concat()
}
