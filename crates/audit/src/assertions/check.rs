//! Checks assertions against all connections that they cover.

use std::collections::{BTreeMap, BTreeSet};

use serval_calico::{Direction, PolicyName};
use serval_explain::{
    ClusterPolicy, HostFacts, Verdict,
    exact::{AddressSet, ConnectionSet, ConnectionSpace, FleetAnalysis, FleetPeerId, TooComplex},
};
use serval_flows::PeerKind;
use serval_objects::{FileError, FileErrors, Overlay};

use super::{
    breach::{BreachExplainer, BreakingConnection, MeantHost},
    ends::{EndBuilder, EndPart},
    format::{Assertion, Expectation, all_or_faults},
    peers::ChosenPeers,
    ports::AssertedPorts,
    report::{AssertionOutcome, AssertionReport, AssertionResult, BreachExtent},
};
use crate::{
    blind_spots::blind_spots,
    wording::{AddressCatalog, ConnectionWording},
};

/// Each takes a call of `explain`, which the budget does not count. With so many, no failure is looked for any more.
const MAX_DOUBTS: usize = 8;
const UNLISTED: &str = "it depends on an address that no HostEndpoint lists in its expectedIPs";

/// Why an assertion does not pass.
struct Breach {
    outcome: AssertionOutcome,
    reason: String,
    connection: Option<BreakingConnection>,
    /// Those that break it in the same way, where their addresses are known.
    connections: Option<ConnectionSet>,
}

/// A half of an assertion. All of its connections must have one verdict.
struct AssertedVerdict<'p> {
    verdict: Verdict,
    from: [&'p ChosenPeers; 2],
    to: [&'p ChosenPeers; 2],
    traffic: &'p ConnectionSet,
}

struct AssertionChecker<'a, 'c> {
    analysis: &'a FleetAnalysis<'c>,
    ends: EndBuilder<'a, 'c>,
    explainer: BreachExplainer<'a>,
    /// Those that some assertion names, selects, or has an address of.
    endpoints: BTreeSet<FleetPeerId>,
}

impl AssertionReport {
    /// With `staged_deletions`, the staged policies are taken to be enforced. The error names the assertions that cover
    /// nothing.
    pub fn of(
        space: &ConnectionSpace,
        assertions: &[Assertion],
        overlay: &Overlay<'_>,
        facts: &BTreeMap<String, HostFacts>,
        staged_deletions: Option<&[PolicyName]>,
    ) -> Result<Self, FileErrors> {
        let cluster = &ClusterPolicy::read(overlay.entries());
        let analysis = &FleetAnalysis::new(space, cluster, facts, staged_deletions);
        let explainer = BreachExplainer { cluster, overlay, facts, staged_deletions };
        let mut checker =
            AssertionChecker { analysis, ends: EndBuilder::new(analysis), explainer, endpoints: BTreeSet::new() };
        let breaches = all_or_faults(assertions.iter().map(|assertion| checker.check(assertion)))?;

        // Words spend from the same budget as verdicts, so they come last.
        let mut wording = None;
        let results = assertions.iter().zip(breaches).map(|(assertion, breach)| {
            let extent = breach.as_ref().and_then(|it| it.connections.as_ref()).and_then(|connections| {
                let new = || ConnectionWording::new(analysis, &AddressCatalog::default());
                BreachExtent::of(wording.get_or_insert_with(new), connections)
            });
            AssertionResult {
                name: assertion.name.clone(),
                place: assertion.place.clone(),
                outcome: breach.as_ref().map_or(AssertionOutcome::Passed, |it| it.outcome),
                reason: breach.as_ref().map(|it| it.reason.clone()),
                connection: breach.and_then(|it| it.connection),
                extent,
            }
        });
        let assertions = Vec::from_iter(results);
        let hosts = checker.endpoints.iter().map(|id| analysis.peer(*id)).filter(|it| it.kind == PeerKind::Host);
        let hosts = Vec::from_iter(hosts.map(|peer| peer.name.clone()));
        Ok(Self {
            passed: assertions.iter().all(|result| result.outcome == AssertionOutcome::Passed),
            live: false,
            staged: staged_deletions.is_some(),
            assertions,
            warnings: blind_spots(hosts.iter().map(String::as_str), overlay.entries(), facts),
            hosts,
        })
    }
}

/// A failure counts for more than a doubt, and the first of either is kept.
fn graver(known: Option<Breach>, next: Option<Breach>) -> Option<Breach> {
    match (known, next) {
        (Some(known), Some(next)) if known.outcome < next.outcome => Some(next),
        (known, next) => known.or(next),
    }
}

impl AssertionChecker<'_, '_> {
    fn check(&mut self, assertion: &Assertion) -> Result<Option<Breach>, FileError> {
        let (analysis, space) = (self.analysis, self.analysis.space());
        let fault = |message: String| FileError::new(assertion.place.clone(), message);
        let chosen = |peers| ChosenPeers::of(peers, analysis);
        let from = [&chosen(&assertion.from.wanted)?, &chosen(&assertion.from.except)?];
        let to = [&chosen(&assertion.to.wanted)?, &chosen(&assertion.to.except)?];
        // Between strangers there is no firewall, so any policy would pass.
        if [from, to].map(|end| self.take_endpoints(end)) == [false; 2] {
            return Err(fault("no host and no pod is at either end".to_owned()));
        }
        let ports = |all: &[AssertedPorts]| ConnectionSet::union_of(all.iter().map(|it| it.connections(space)));
        let traffic = ports(&assertion.ports.wanted).difference(&ports(&assertion.ports.except));
        let traffic = &traffic.intersection(&space.openers());

        let denied = AssertedVerdict { verdict: Verdict::Denied, from, to, traffic };
        if assertion.expectation == Expectation::Denied {
            return self.judge(&denied).map_err(fault);
        }
        self.compare_versions(from, to).map_err(fault)?;
        // A program takes the source port that Linux gives it, and an intruder takes any.
        let usual = &traffic.intersection(&space.usual_source_ports());
        let breach =
            self.judge(&AssertedVerdict { verdict: Verdict::Allowed, traffic: usual, ..denied }).map_err(fault)?;
        if assertion.expectation == Expectation::Allowed {
            return Ok(breach);
        }
        // The exceptions to `from` are left out of both halves.
        let spared = ChosenPeers {
            endpoints: &from[0].endpoints | &from[1].endpoints,
            addresses: from[0].addresses.union(&from[1].addresses),
            has_anyone: false,
        };
        let others =
            self.judge(&AssertedVerdict { from: [&ChosenPeers::anyone(), &spared], ..denied }).map_err(fault)?;
        Ok(graver(breach, others))
    }

    /// Notes the hosts and pods at one end, and tells whether there may be any.
    fn take_endpoints(&mut self, [wanted, except]: [&ChosenPeers; 2]) -> bool {
        let addresses = wanted.addresses.difference(&except.addresses);
        if wanted.has_anyone || addresses.is_too_complex() {
            self.endpoints.extend(&wanted.endpoints);
            return self.analysis.peers().any(|(_, peer)| peer.kind != PeerKind::NetworkSet);
        }
        let owners = self.analysis.owners_in(&addresses).into_iter().map(|(_, id)| id);
        let own = Vec::from_iter(owners.chain(wanted.endpoints.iter().copied()));
        self.endpoints.extend(&own);
        own.iter().any(|id| !except.endpoints.contains(id))
    }

    /// Two peers with no IP version in common have no connection that could be denied, and still cannot talk.
    fn compare_versions(&self, from: [&ChosenPeers; 2], to: [&ChosenPeers; 2]) -> Result<(), String> {
        let with_only = |[wanted, except]: [&ChosenPeers; 2], is_ipv6: bool| {
            let peers = wanted.endpoints.difference(&except.endpoints).map(|id| self.analysis.peer(*id));
            let mut peers = peers.filter(|peer| !peer.networks.is_empty());
            let named = peers.find(|peer| peer.networks.iter().all(|it| it.addr().is_ipv6() == is_ipv6));
            let others = wanted.addresses.difference(&AddressSet::of_version(is_ipv6));
            let listed = (!wanted.addresses.is_empty() && others.is_empty()).then_some("the list of addresses");
            named.map(|peer| &*peer.name).or(listed)
        };
        match [false, true].into_iter().find_map(|is_ipv6| with_only(from, is_ipv6).zip(with_only(to, !is_ipv6))) {
            Some((from, to)) => Err(format!("{from} and {to} have no version of IP in common")),
            None => Ok(()),
        }
    }

    /// The error says that the claim covers no connection.
    fn judge(&self, claim: &AssertedVerdict<'_>) -> Result<Option<Breach>, String> {
        let must_deny = claim.verdict == Verdict::Denied;
        let senders = self.ends.parts(claim.from[0], claim.from[1], Direction::Egress, must_deny);
        let receivers = self.ends.parts(claim.to[0], claim.to[1], Direction::Ingress, must_deny);
        let (mut is_empty, mut doubts) = (true, Vec::new());
        let pairs = senders.iter().flat_map(|from| receivers.iter().map(move |to| (from, to)));
        for (from, to) in pairs.filter(|(from, to)| from.meets(to)) {
            let sides = [from, to].map(|part| part.hosts.as_ref().map(|hosts| &hosts.side));
            let from_addresses = from.addresses.intersection(&to.reach);
            let to_addresses = to.addresses.intersection(&from.reach);
            if from_addresses.is_empty() || to_addresses.is_empty() {
                continue;
            }
            let found = self.analysis.between_sides(&from_addresses, &to_addresses, claim.traffic, sides);
            is_empty &= [&found.allowed, &found.denied, &found.unknown].iter().all(|set| set.is_empty());
            let contrary = if must_deny { &found.allowed } else { &found.denied };
            match self.breach(claim, [from, to], contrary, AssertionOutcome::Failed) {
                Some(breach) if breach.outcome == AssertionOutcome::Failed => return Ok(Some(breach)),
                _ if found.is_too_complex => {
                    let (outcome, reason) = (AssertionOutcome::Unknown, TooComplex.to_string());
                    return Ok(Some(Breach { outcome, reason, connection: None, connections: None }));
                }
                breach => {
                    let unknown = || self.breach(claim, [from, to], &found.unknown, AssertionOutcome::Unknown);
                    doubts.extend(breach.or_else(unknown));
                }
            }
            if doubts.len() == MAX_DOUBTS {
                break;
            }
        }
        if is_empty { Err("the assertion covers no connection".to_owned()) } else { Ok(doubts.into_iter().next()) }
    }

    /// `None` if there is no connection.
    fn breach(
        &self,
        claim: &AssertedVerdict<'_>,
        parts: [&EndPart; 2],
        connections: &ConnectionSet,
        outcome: AssertionOutcome,
    ) -> Option<Breach> {
        let (connection, verdict) = self.explainer.explain(&connections.witness()?, self.meant_hosts(parts));
        let contrary = if claim.verdict == Verdict::Denied { Verdict::Allowed } else { Verdict::Denied };
        // An unlisted address may be any of many, and only `explain` tells whether the verdict holds for them all.
        let is_unlisted = parts.iter().any(|part| part.is_unlisted());
        let is_certain = outcome == AssertionOutcome::Failed && (!is_unlisted || verdict == Ok(contrary));
        let (outcome, found) =
            if is_certain { (outcome, contrary) } else { (AssertionOutcome::Unknown, Verdict::Unknown) };
        let BreakingConnection { traffic, from, to, ip_version, .. } = &connection;
        let version = if is_unlisted { format!(" over IPv{ip_version}") } else { String::new() };
        let remark = match verdict {
            Ok(verdict) if verdict == found => String::new(),
            Ok(_) => format!(": {UNLISTED}"),
            Err(error) => format!(": {error}"),
        };
        let reason =
            format!("{traffic} from {from} to {to}{version} must be {}, and is {found}{remark}", claim.verdict);
        let connections = (!is_unlisted).then(|| connections.clone());
        Some(Breach { outcome, reason, connection: Some(connection), connections })
    }

    /// A host for each part that has some, and not the same for both.
    fn meant_hosts(&self, parts: [&EndPart; 2]) -> [MeantHost<'_>; 2] {
        let [senders, receivers] = parts.map(|part| part.hosts.as_ref().map_or(&[][..], |hosts| &hosts.ids));
        let sender = senders.iter().find(|id| receivers != [**id]);
        let ids = [sender, receivers.iter().find(|id| Some(*id) != sender)];
        [0, 1].map(|end| Some((self.analysis.peer(*ids[end]?), parts[end].hosts.as_ref()?.own.address)))
    }
}
