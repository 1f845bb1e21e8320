//! Compares the rows with `explain` before and after, on both sides of each end of each of their ranges. `SEEDS` is the
//! number of changes.

use std::{
    collections::{BTreeMap, HashSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    thread,
};

use fastrand::Rng;
use serval_audit::{
    diff::{AccessChange, ChangeDirection, ChangedGroup, ComparedState, PolicyDiff, Ruling, SideChange},
    refitted,
    wording::{ConnectionRow, TrafficPart},
};
use serval_calico::{Direction, Protocol};
use serval_explain::{
    ClusterPolicy, Explanation, HostFacts, Question, SideExplanation, Verdict,
    exact::{AddressSet, ConnectionSpace, FleetAnalysis, OwnAddress, SingleConnection},
};
use serval_flows::PeerKind;

#[path = "../../../explain/src/exact/tests/generator.rs"]
mod generator;

use generator::Seeded;

const SEEDS_IN_CI: u64 = 4;

/// The protocol, the port or the type and code, the source port, the source and the destination.
type Point = [u128; 5];
type Tally = BTreeMap<String, u64>;

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// `None` past the end of some value, and for what `explain` takes for a connection of the other IP version.
fn connection_at(is_ipv6: bool, [protocol, port, source_port, from, to]: Point) -> Option<SingleConnection> {
    let address = |number: u128| match is_ipv6 {
        true => Some(IpAddr::from(Ipv6Addr::from_bits(number))).filter(|it| it.to_canonical() == *it),
        false => Some(Ipv4Addr::from_bits(number.try_into().ok()?).into()),
    };
    let (protocol, port) = (Protocol(protocol.try_into().ok()?), u16::try_from(port).ok()?);
    (protocol != if is_ipv6 { Protocol::ICMP } else { Protocol::ICMPV6 }).then_some(SingleConnection {
        from: address(from)?,
        to: address(to)?,
        protocol,
        port: protocol.has_ports().then_some(port),
        source_port: protocol.has_ports().then_some(source_port.try_into().ok()?),
        icmp: protocol.is_icmp().then(|| port.to_be_bytes().into()),
    })
}

/// Each varies one value of a corner of the row.
fn boundaries(row: &ConnectionRow, part: &TrafficPart, random: &mut Rng) -> Vec<SingleConnection> {
    fn widened<T: Copy>(ranges: Option<&Vec<(T, T)>>, widen: impl Fn(T) -> u128) -> Option<Vec<(u128, u128)>> {
        Some(ranges?.iter().map(|(first, last)| (widen(*first), widen(*last))).collect())
    }
    let is_ipv6 = part.ip_version == 6;
    let addresses = |set: &AddressSet| {
        let ranges = set.ranges().into_iter().filter(|range| range.start().is_ipv6() == is_ipv6);
        Some(Vec::from_iter(ranges.map(|range| (number(*range.start()), number(*range.end())))))
    };
    let icmp = widened(part.icmp.as_ref(), |both| u16::from_be_bytes(both.into()).into());
    let ranges = [
        widened(Some(&part.protocols), u128::from),
        widened(part.ports.as_ref(), u128::from).or(icmp),
        widened(part.source_ports.as_ref(), u128::from),
        addresses(&row.from.set),
        addresses(&row.to.set),
    ];
    let mut any_end =
        |ranges: &Vec<(u128, u128)>| <[_; 2]>::from(ranges[random.usize(..ranges.len())])[random.usize(..2)];
    // For ICMP, that is a ping.
    let ping = if is_ipv6 { 128 << 8 } else { 8 << 8 };
    let corner = ranges.each_ref().map(|ranges| ranges.as_ref().map_or(ping, &mut any_end));
    let mut found = Vec::new();
    for (field, (first, last)) in
        (0..).zip(&ranges).flat_map(|(field, it)| it.iter().flatten().map(move |it| (field, *it)))
    {
        for value in [first.checked_sub(1), Some(first), Some(last), last.checked_add(1)].into_iter().flatten() {
            let mut point = corner;
            point[field] = value;
            found.extend(connection_at(is_ipv6, point));
        }
    }
    found
}

/// Beyond the generator's own changes, an endpoint may come or go.
fn stores(seed: u64, random: &mut Rng) -> [Seeded; 2] {
    let mut before = Seeded::new(seed);
    let mut after = before.changed();
    let endpoint = random.choice(Vec::from_iter(before.keys.keys().filter(|key| key.contains("/endpoint/")).cloned()));
    match random.u8(..8) {
        0 => _ = after.keys.remove(&endpoint.unwrap()),
        1 => {
            before.keys.remove(&endpoint.unwrap());
            before.facts = refitted(&after.facts, after.entries(), before.entries());
        }
        2 => {
            after = before.clone();
            after.keys.retain(|key, _| !key.contains("/pool/") || random.bool());
        }
        _ => {}
    }
    after.facts = refitted(&before.facts, before.entries(), after.entries());
    [before, after]
}

struct Trial<'t> {
    diff: PolicyDiff,
    /// This and the next two are before and after.
    clusters: &'t [ClusterPolicy<'t>; 2],
    fleets: &'t [FleetAnalysis<'t>; 2],
    questions: [Question; 2],
    asked: HashSet<(String, ChangeDirection, SingleConnection)>,
    tally: &'t mut Tally,
}

fn expected(was: Verdict, is: Verdict) -> &'static [Option<AccessChange>] {
    match (was, is) {
        (Verdict::Allowed, Verdict::Denied) => &[Some(AccessChange::Lost)],
        (Verdict::Denied, Verdict::Allowed) => &[Some(AccessChange::Gained)],
        (Verdict::Unknown, Verdict::Unknown) => &[None, Some(AccessChange::Unknown)],
        _ if was == is => &[None],
        _ => &[Some(AccessChange::Unknown)],
    }
}

fn names_its_rule(ruling: &Ruling, side: &SideExplanation) -> bool {
    let mut rules = side.steps.iter().filter_map(|step| step.policy.as_ref().zip(step.rule));
    let is_it = |(policy, rule)| ruling.by.replace("egress ", "") == format!("policy {policy}, rule {rule}");
    !ruling.by.starts_with("policy ") || rules.any(is_it)
}

impl Trial<'_> {
    /// `names` replace the addresses. `None` if some address has several owners.
    fn explain(&mut self, connection: &SingleConnection, names: [Option<&str>; 2]) -> Option<[Explanation; 2]> {
        let [before, after] = [0, 1].map(|at| {
            let asked = &mut self.questions[at].connection;
            *asked = serval_explain::ConnectionArgs { staged: asked.staged, ..connection.args() };
            asked.from = names[0].map_or(asked.from.clone(), str::to_owned);
            asked.to = names[1].map_or(asked.to.clone(), str::to_owned);
            self.clusters[at].explain(&self.questions[at]).ok()
        });
        Some([before?, after?])
    }

    /// The addresses that a peer has in each state that has the peer, and that `explain` can be asked about.
    fn addresses(&self, name: &str) -> Vec<OwnAddress> {
        let of_each = self.fleets.iter().filter_map(|fleet| {
            let (id, mut own) = fleet.named(name).map(|id| (id, fleet.own_addresses(id)))?;
            own.retain(|own| {
                own.address.is_some() || fleet.peer(id).networks.iter().all(|it| it.addr().is_ipv6() != own.is_ipv6)
            });
            Some(own)
        });
        of_each.reduce(|one, other| one.into_iter().filter(|own| other.contains(own)).collect()).unwrap()
    }

    fn check(&mut self, name: &str, direction: ChangeDirection, own: OwnAddress, mut connection: SingleConnection) {
        let is_inbound = direction == ChangeDirection::Inbound;
        let at = if is_inbound { &mut connection.to } else { &mut connection.from };
        *at = own.address.unwrap_or(if own.is_ipv6 {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        });
        let is_orphan = self
            .diff
            .warnings
            .iter()
            .any(|it| it.text.contains("its last") && it.hosts.iter().any(|host| host == name));
        let found = self.diff.change_of(name, direction, &connection);
        assert!(!is_orphan || found.is_none_or(|change| change == AccessChange::Unknown), "{name}");
        let opens = self.fleets[0].space().openers().contains(&connection);
        if is_orphan || !opens || !self.asked.insert((name.to_owned(), direction, connection)) {
            return;
        }
        let by_name = own.address.is_none().then_some(name);
        let Some(answers) = self.explain(&connection, if is_inbound { [None, by_name] } else { [by_name, None] })
        else {
            return;
        };
        let mut sides = Vec::new();
        for (answer, fleet) in answers.iter().zip(self.fleets) {
            let (side, other) = if is_inbound { (&answer.ingress, &answer.from) } else { (&answer.egress, &answer.to) };
            let (side, peer) = (side.clone().unwrap(), fleet.named(name).map(|id| fleet.peer(id)));
            let is_close = |it: &String| it == name || peer.is_some_and(|peer| peer.node.as_deref() == Some(it));
            let is_masqueraded =
                answer.masqueraded_as.is_some() || side.steps.iter().any(|step| step.detail.contains("masqueraded"));
            let is_for_a_service = side.steps.iter().any(|step| step.detail.contains("the Service"));
            match peer {
                _ if other.host.iter().chain(&other.pod).any(is_close) || is_inbound && is_masqueraded => return,
                None if name.contains('/') => sides.push(SideExplanation { verdict: Verdict::Denied, ..side }),
                None if is_for_a_service || side.verdict == Verdict::Unknown => return,
                _ => sides.push(side),
            }
        }
        let said = || {
            format!(
                "{name} {direction:?} {connection:?}\n{}{:#?}",
                self.diff.text(),
                answers.each_ref().map(Explanation::lines)
            )
        };
        // An unknown is left out if it is told as the change of a forwarded port.
        let is_forwarded = is_inbound && self.diff.change_of(name, ChangeDirection::Forwarded, &connection).is_some();
        let wanted = expected(sides[0].verdict, sides[1].verdict);
        let is_left_out = found.is_none() && is_forwarded && wanted.contains(&Some(AccessChange::Unknown));
        assert!(wanted.contains(&found) || is_left_out, "{found:?} for {}", said());
        let is_its = |group: &&ChangedGroup| {
            group.names.iter().any(|it| it == name) && group.addresses.get(name).is_none_or(|some| some.contains(&own))
        };
        let has_it = |it: &&SideChange| it.transition.direction == direction && it.connections.contains(&connection);
        for SideChange { transition, .. } in
            self.diff.groups.iter().filter(is_its).flat_map(|it| &it.changes).filter(has_it)
        {
            let are_named =
                names_its_rule(&transition.before, &sides[0]) && names_its_rule(&transition.after, &sides[1]);
            assert!(are_named, "{transition:?} for {}", said());
        }
        *self.tally.entry(found.map_or("Unchanged".to_owned(), |change| format!("{change:?}"))).or_default() += 1;
    }

    fn check_end_to_end(&mut self, connection: SingleConnection) {
        let Some([before, after]) = self.explain(&connection, [None; 2]) else { return };
        let found = self.diff.change_of("", ChangeDirection::EndToEnd, &connection);
        if self.fleets[0].space().openers().contains(&connection) {
            assert!(expected(before.verdict, after.verdict).contains(&found), "{connection:?}\n{}", self.diff.text());
            *self.tally.entry("EndToEnd".to_owned()).or_default() += 1;
        }
    }

    /// One member stands for its group.
    fn check_rows(&mut self, random: &mut Rng) {
        let mut probes = Vec::new();
        for group in &self.diff.groups {
            let name = random.choice(&group.names).cloned();
            for change in &group.changes {
                let rows = change.rows.iter().map(|row| &row.connections);
                for (row, part) in rows.flat_map(|row| row.traffic.parts.iter().map(move |part| (row, part))) {
                    probes.push((name.clone(), change.transition.direction, boundaries(row, part, random)));
                }
            }
        }
        for (name, direction, connections) in probes {
            match (name, direction) {
                (Some(name), ChangeDirection::Inbound | ChangeDirection::Outbound) => {
                    let addresses = self.addresses(&name);
                    for connection in connections {
                        let own = Vec::from_iter(addresses.iter().filter(|own| own.is_ipv6 == connection.to.is_ipv6()));
                        if let Some(own) = random.choice(own) {
                            self.check(&name, direction, *own, connection);
                        }
                    }
                }
                (_, ChangeDirection::EndToEnd) => connections.into_iter().for_each(|it| self.check_end_to_end(it)),
                // `explain` has no question for what is routed, or for one way alone of a forwarded port.
                _ => {}
            }
        }
    }

    /// What no row has must not change. So it asks about each pair of steps with different verdicts, at every address.
    fn check_for_omissions(&mut self) {
        let fleets = self.fleets;
        let ways = [(ChangeDirection::Inbound, Direction::Ingress), (ChangeDirection::Outbound, Direction::Egress)];
        for (old, peer) in fleets[0].peers().filter(|(_, peer)| peer.kind != PeerKind::NetworkSet) {
            let Some(new) = fleets[1].named(&peer.name) else { continue };
            for (own, (direction, way)) in
                self.addresses(&peer.name).into_iter().flat_map(|own| ways.map(|it| (own, it)))
            {
                let (before, after) = (fleets[0].side(old, way, own), fleets[1].side(new, way, own));
                let pairs =
                    before.regions().iter().flat_map(|one| after.regions().iter().map(move |other| (one, other)));
                for (one, other) in pairs.filter(|(one, other)| one.verdict != other.verdict) {
                    if let Some(connection) = one.connections.intersection(&other.connections).witness() {
                        self.check(&peer.name, direction, own, connection);
                    }
                }
            }
        }
    }
}

fn compare(seed: u64, tally: &mut Tally) {
    let random = &mut Rng::with_seed(!seed);
    let stores = stores(seed, random);
    let is_pools_alone = stores[1].keys.iter().all(|(key, value)| stores[0].keys.get(key) == Some(value));
    let staged = [None, (random.u8(..6) == 0 && !is_pools_alone).then_some(&[][..])];
    let state = |at: usize| ComparedState {
        staged: staged[at],
        ..ComparedState::of_store(stores[at].entries(), &stores[at].facts)
    };
    let diff = PolicyDiff::of(&state(0), &state(1));

    let (space, clusters) = (ConnectionSpace::default(), stores.each_ref().map(|it| ClusterPolicy::read(it.entries())));
    let fleets = [0, 1].map(|at| FleetAnalysis::new(&space, &clusters[at], &stores[at].facts, staged[at]));
    let questions = [0, 1].map(|at| {
        let mut question = Question { hosts: stores[at].facts.clone(), ..Question::tcp("", "", 0) };
        question.connection.staged = staged[at].is_some();
        question
    });
    let mut trial = Trial { diff, clusters: &clusters, fleets: &fleets, questions, asked: HashSet::new(), tally };
    trial.check_rows(random);
    trial.check_for_omissions();
}

#[test]
fn the_rows_agree_with_explain_before_and_after_at_every_boundary() {
    let seeds = std::env::var("SEEDS").map_or(SEEDS_IN_CI, |text| text.parse().unwrap());
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let share = |first: usize| {
        let mut tally = Tally::new();
        for seed in (first as u64..seeds).step_by(threads) {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| compare(seed, &mut tally)));
            assert!(outcome.is_ok(), "the seed {seed} fails");
        }
        tally
    };
    let mut tally = Tally::new();
    thread::scope(|scope| {
        let running = Vec::from_iter((0..threads).map(|first| scope.spawn(move || share(first))));
        for (what, count) in running.into_iter().flat_map(|thread| thread.join().unwrap()) {
            *tally.entry(what).or_default() += count;
        }
    });
    println!("{seeds} seeds: {tally:?}");
    assert!(["Gained", "Lost", "Unchanged", "Unknown"].iter().all(|what| tally.contains_key(*what)), "{tally:?}");
}
