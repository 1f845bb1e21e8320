//! `servalctl exposure`: every source that can reach every port of some hosts.

mod admissions;
mod listeners;
mod query;
mod report;
mod text;

use std::collections::{BTreeMap, HashMap};

pub use listeners::FleetListeners;
pub use query::{BadExposureQuery, ExposureQuery};
pub use report::{ExposedHosts, ExposedListener, ExposureRow, ExposureSection, FleetExposure, IdleRuleReport};
use serval_explain::{
    HostFacts, Verdict,
    exact::{ConnectionSet, FleetAnalysis, FleetPeerId, IdleCause, IdleRule, TooComplex},
};
use serval_flows::{Decider, RulePlace};

use self::admissions::{AdmissionCause, AdmissionTable, HostPart};
use crate::{
    HostWarning,
    blind_spots::blind_spots,
    wording::{AddressCatalog, ConnectionRow, ConnectionWording, decider_text},
};

/// The file and line of a rule that comes from a file.
pub type RuleLocator<'l> = &'l dyn Fn(&RulePlace) -> Option<String>;

/// The hosts that have one answer, each with its parts.
type AlikeHosts = Vec<(FleetPeerId, Vec<HostPart>)>;

struct ExposureWriter<'a, 'c> {
    analysis: &'a FleetAnalysis<'c>,
    table: AdmissionTable<'a, 'c>,
    wording: ConnectionWording<'a, 'c>,
    locate: RuleLocator<'a>,
}

impl FleetExposure {
    /// The steps go from what must be known to what is merely useful, since each spends from one budget.
    pub fn of(
        analysis: &FleetAnalysis<'_>,
        query: &ExposureQuery,
        locate: RuleLocator<'_>,
    ) -> Result<Self, BadExposureQuery> {
        let (hosts, traffic) = (query.select(analysis)?, query.traffic(analysis.space())?);
        let address_sets = AddressCatalog::default();
        let wording = ConnectionWording::new(analysis, &address_sets);
        let table = AdmissionTable::new(analysis, traffic);
        let mut writer = ExposureWriter { analysis, table, wording, locate };

        let (mut groups, mut places) = (Vec::<(ExposedHosts, AlikeHosts)>::new(), HashMap::new());
        for host in hosts {
            let mut parts = writer.table.parts_of(host);
            parts.extend(query.with_routed.then(|| writer.table.routed_by(host)));
            let answer = Vec::from_iter(parts.iter().map(|part| part.admissions.clone()));
            let place = *places.entry(answer).or_insert(groups.len());
            if place == groups.len() {
                groups.push((writer.group(&parts, query.with_routed), Vec::new()));
            }
            groups[place].1.push((host, parts));
        }
        let is_listed =
            |(group, _): &(ExposedHosts, _)| group.sections.iter().chain(&group.routed).all(|it| it.complete);
        let mut exposure = Self {
            complete: groups.iter().all(is_listed) && !writer.table.is_too_complex,
            only: query.traffic_text(),
            groups: groups.into_iter().map(|(group, hosts)| writer.with_hosts(group, hosts)).collect(),
            address_sets,
            idle_rules: Vec::new(),
            policies_selecting_nothing: Vec::new(),
            warnings: Vec::new(),
        };
        if !exposure.complete {
            exposure.warn("the policy is too complex to judge in full, so ask for fewer hosts");
        }
        if exposure.only.is_none() {
            let idle = analysis.idle();
            exposure.idle_rules = idle.rules.into_iter().map(|rule| writer.idle_rule(rule)).collect();
            exposure.policies_selecting_nothing = idle.policies;
            if !idle.is_complete {
                exposure.warn("not every rule could be judged, so further ones may never decide");
            }
        }
        exposure.groups.iter_mut().flat_map(|group| &mut group.sections).for_each(|it| writer.mark_stopped(it));
        Ok(exposure)
    }

    /// Adds a warning about the whole answer.
    pub fn warn(&mut self, text: &str) {
        self.warnings.push(HostWarning::of_answer(text));
    }

    /// `entries` and `facts` are those that were analysed.
    pub fn warn_of_blind_spots<'e>(
        &mut self,
        entries: impl IntoIterator<Item = (&'e [u8], &'e [u8])>,
        facts: &BTreeMap<String, HostFacts>,
    ) {
        let spots = blind_spots(self.hosts(), entries, facts);
        self.warnings.extend(spots);
    }
}

impl ExposureWriter<'_, '_> {
    /// The answer of a host with these parts, of which the last is what it routes if that is asked for.
    fn group(&self, parts: &[HostPart], with_routed: bool) -> ExposedHosts {
        let mut sections = Vec::from_iter(parts.iter().map(|part| self.section(&part.admissions)));
        let routed = sections.pop_if(|_| with_routed);
        ExposedHosts { text: String::new(), hosts: Vec::new(), sections, routed }
    }

    fn with_hosts(&self, mut group: ExposedHosts, hosts: AlikeHosts) -> ExposedHosts {
        group.text = self.wording.peers(hosts.iter().map(|(host, _)| *host));
        for (host, parts) in hosts {
            let name = &self.analysis.peer(host).name;
            for (section, part) in group.sections.iter_mut().zip(parts) {
                section.addresses.insert(name.clone(), part.addresses);
            }
            group.hosts.push(name.clone());
        }
        group
    }

    fn section(&self, admissions: &[usize]) -> ExposureSection {
        let mut by_cause = BTreeMap::<&AdmissionCause, ConnectionSet>::new();
        for (cause, connections) in admissions.iter().flat_map(|number| self.table.get(*number)) {
            let all = by_cause.entry(cause).or_default();
            *all = all.union(connections);
        }
        let space = self.analysis.space();
        // What is in no row, and what is in no allowed one.
        let [unlisted, unallowed] = [true, false].map(|with_unknown| {
            let own = by_cause.iter().filter(|(it, _)| it.forwarded_to.is_none() && (with_unknown || !it.is_unknown));
            space.openers().difference(&ConnectionSet::union_of(own.map(|(_, connections)| connections.clone())))
        });
        let is_in = |set: &ConnectionSet, row: &ConnectionRow| {
            !set.intersection(&space.from(&row.from.set)).intersection(&space.to(&row.to.set)).is_empty()
        };
        let (mut rows, mut complete) = (Vec::<ExposureRow>::new(), true);
        for (AdmissionCause { is_unknown, deciders, forwarded_to }, connections) in by_cause {
            let row = |connections: ConnectionRow| ExposureRow {
                completes_its_sources: connections.traffic.is_wide()
                    && forwarded_to.is_none()
                    && !is_in(if *is_unknown { &unlisted } else { &unallowed }, &connections),
                verdict: if *is_unknown { Verdict::Unknown } else { Verdict::Allowed },
                connections,
                by: deciders.iter().map(|decider| self.decider(decider)).collect(),
                forwarded_to: forwarded_to.clone(),
                stopped_by_own_egress: None,
                listening: None,
            };
            match self.wording.rows(&connections) {
                Ok(worded) => rows.extend(worded.into_iter().map(row)),
                Err(TooComplex) => complete = false,
            }
        }
        rows.sort_by(|one, other| one.connections.traffic.cmp(&other.connections.traffic));
        let has_version = |is_ipv6: &bool| {
            rows.iter().flat_map(|row| &row.connections.traffic.parts).any(|it| (it.ip_version == 6) == *is_ipv6)
        };
        let versions =
            ConnectionSet::union_of([false, true].into_iter().filter(has_version).map(|it| space.version(it)));
        let denies_nothing = !rows.is_empty() && unlisted.intersection(&versions).is_empty();
        ExposureSection { addresses: BTreeMap::new(), rows, complete, denies_nothing }
    }

    fn decider(&self, decider: &Decider) -> String {
        let place = if let Decider::Rule(place) = decider { (self.locate)(place) } else { None };
        decider_text(decider) + &place.map(|place| format!(" ({place})")).unwrap_or_default()
    }

    fn idle_rule(&self, IdleRule { place, cause }: IdleRule) -> IdleRuleReport {
        let why = match cause {
            IdleCause::Shadowed(deciders) if deciders.is_empty() => {
                "no connection that it matches gets that far".to_owned()
            }
            IdleCause::Shadowed(deciders) => {
                format!("decided before it, by {}", Vec::from_iter(deciders.iter().map(decider_text)).join("; "))
            }
            IdleCause::MatchesNothing => "it matches no connection".to_owned(),
            IdleCause::UnusedDirection => "its direction is not among the policy's types".to_owned(),
        };
        IdleRuleReport { rule: self.decider(&Decider::Rule(place)), why }
    }

    fn mark_stopped(&self, section: &mut ExposureSection) {
        let own = section.addresses.values().flatten().filter_map(|own| own.address);
        let to = self.analysis.space().addresses(own);
        for row in section.rows.iter_mut().filter(|row| row.verdict == Verdict::Allowed) {
            row.stopped_by_own_egress = self.wording.stopped_senders(&row.connections, &to);
        }
    }
}
