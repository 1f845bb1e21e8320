//! Replays flows against the rules, to find those that nothing needs.

use std::collections::HashMap;

use serval_calico::{Direction, Protocol};
use serval_flows::{Flow, FlowBreadth, FlowDirection, FlowKey, RuleHits, RulePlace};

use super::{
    decider::rule_place,
    ways::{FlowEnds, HostFirewalls},
};
use crate::{
    PolicyStage, Verdict,
    firewall::{DIRECTIONS, Firewall, FirewallRule},
    packet::icmp_answer,
    rule,
    walk::WalkPlace,
};

/// A policy that selects several of the host's endpoints is in it once.
#[derive(Default)]
struct RuleTable<'f> {
    rows: Vec<(RuleHits, &'f Firewall, &'f FirewallRule)>,
    places: HashMap<RulePlace, usize>,
}

pub(super) fn count<'f>(firewalls: &HostFirewalls, flows: impl IntoIterator<Item = &'f Flow>) -> Vec<RuleHits> {
    let mut table = RuleTable::default();
    for direction in DIRECTIONS {
        firewalls.all().for_each(|(firewall, is_loopback)| table.list(firewall, is_loopback, direction));
    }
    for Flow { key, tally, .. } in flows {
        // A flow without a count has a connection that is still open.
        table.replay(firewalls, key, tally.count.max(1));
    }
    table.rows.into_iter().map(|(hits, ..)| hits).collect()
}

/// Whether the rule is for a type of ICMP that opens no connection.
fn is_for_icmp_messages(rule: &FirewallRule) -> bool {
    let Ok(rule) = &rule.parsed else { return false };
    rule.icmp_type[0].is_some_and(|kind| icmp_answer(rule.protocol[0] == Some(Protocol::ICMPV6), kind).is_none())
}

impl<'f> RuleTable<'f> {
    fn list(&mut self, firewall: &'f Firewall, is_loopback: bool, direction: Direction) {
        for policy in firewall.orders[0].governing(direction).filter(|policy| !policy.applying.is_added()) {
            for (number, rule) in (1..).zip(&policy.rules[direction as usize]) {
                let place = rule_place(&policy.applying, direction == Direction::Egress, number);
                let row = *self.places.entry(place.clone()).or_insert_with(|| {
                    let action = rule.action().map_or("unknown", <&str>::from).to_owned();
                    self.rows.push((RuleHits { place, action, count: 0, is_uncertain: false }, firewall, rule));
                    self.rows.len() - 1
                });
                // Not all that these rules match is counted.
                self.rows[row].0.is_uncertain |=
                    is_loopback || policy.applying.stage() == PolicyStage::Untracked || is_for_icmp_messages(rule);
            }
        }
    }

    fn row(&self, place: &WalkPlace<'_>) -> Option<usize> {
        self.places.get(&rule_place(place.policy.filter(|it| !it.is_added())?, place.is_egress, place.rule?)).copied()
    }

    /// A rule is hit if it matches on every way that the flow may take.
    ///
    /// It is uncertain if it matches on some way that ends as the kernel's did. So a scan that was denied leaves no
    /// doubt about the rules that allow some of its ports. One that was let in leaves none at all, since each port that it
    /// found open is a flow of its own.
    fn replay(&mut self, firewalls: &HostFirewalls, key: &FlowKey, count: u64) {
        let ends = firewalls.ends(key);
        let seen = if key.allowed { Verdict::Allowed } else { Verdict::Denied };
        let mut on_all: Option<Vec<usize>> = None;
        let (mut as_seen, mut otherwise) = (None::<Vec<usize>>, Vec::new());
        let mut is_lost = false;
        for (_, way) in firewalls.ways(key, &ends) {
            let verdict =
                way.as_ref().map_or(Verdict::Unknown, |all| all.last().map_or(Verdict::Allowed, |it| it.verdict));
            is_lost |= verdict == Verdict::Unknown;
            let hits = way.iter().flatten().flat_map(|trace| &trace.hits);
            let hits = Vec::from_iter(hits.filter_map(|(place, is_certain)| Some((self.row(place)?, *is_certain))));
            let rows = || hits.iter().map(|(row, _)| *row);
            on_all.get_or_insert_with(|| rows().collect()).retain(|row| hits.contains(&(*row, true)));
            if verdict == seen { as_seen.get_or_insert_default() } else { &mut otherwise }.extend(rows());
        }
        let mut on_all = on_all.unwrap_or_default();
        on_all.sort_unstable();
        on_all.dedup();
        let mut doubtful = as_seen.unwrap_or(otherwise);
        if is_lost {
            doubtful.extend(self.within_reach(key, &ends));
        }
        let is_in_vain = key.allowed && key.breadth == FlowBreadth::Scan;
        for row in doubtful.into_iter().filter(|row| !is_in_vain && !on_all.contains(row)) {
            self.rows[row].0.is_uncertain = true;
        }
        for row in on_all {
            self.rows[row].0.count = self.rows[row].0.count.saturating_add(count);
        }
    }

    /// The rules that may match a flow if it gets to them.
    fn within_reach(&self, key: &FlowKey, ends: &FlowEnds) -> Vec<usize> {
        let (sent, translated) = ends.packets(key);
        let may_match = |(hits, firewall, rule): &(RuleHits, &Firewall, &FirewallRule)| {
            let other_direction = if hits.place.is_egress { FlowDirection::In } else { FlowDirection::Out };
            let mut packets = [&sent].into_iter().chain(&translated);
            key.direction != other_direction
                && rule
                    .parsed
                    .as_ref()
                    .map_or(true, |rule| packets.any(|packet| !rule::matches(rule, packet, &firewall.services).is_no()))
        };
        (0..self.rows.len()).filter(|row| may_match(&self.rows[*row])).collect()
    }
}
