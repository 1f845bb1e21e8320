//! Compares the sets with `explain`, on both sides of each end of each of their ranges. `SEEDS` is the number of stores.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
    ops::RangeInclusive,
};

use fastrand::Rng;
use serval_calico::{Direction, Protocol};
use serval_flows::{Decider, FlowBreadth, FlowDirection, FlowKey, FlowPorts, PeerKind, PolicyOutcome};

use super::generator::Seeded;
use crate::{
    ClusterPolicy, Explanation, FlowJudge, Question, Verdict,
    exact::{
        addresses::{address_at, last_address, number_of},
        *,
    },
    packet::icmp_of,
};

const SEEDS_IN_CI: u64 = 8;

/// The protocol, the port or the type and code, the source port, the source and the destination.
type Point = [u128; 5];

/// The ranges of each value of a [`Point`].
fn ranges_of(block: &ConnectionBlock) -> [Vec<(u128, u128)>; 5] {
    fn widened<T: Copy>(ranges: &[RangeInclusive<T>], widen: impl Fn(T) -> u128) -> Vec<(u128, u128)> {
        ranges.iter().map(|range| (widen(*range.start()), widen(*range.end()))).collect()
    }
    let any = || vec![(0, 65535)];
    let (ports, source_ports) = match &block.ports {
        BlockPorts::Any => (any(), any()),
        BlockPorts::Ports { to, from } => (widened(to, u128::from), widened(from, u128::from)),
        BlockPorts::Icmp(kinds) => (widened(kinds, |both| u16::from_be_bytes(both.into()).into()), any()),
    };
    let [from, to] = [&block.from, &block.to].map(|addresses| widened(&addresses.ranges(), number_of));
    [widened(&block.protocols, u128::from), ports, source_ports, from, to]
}

fn connection_at(is_ipv6: bool, [protocol, port, source_port, from, to]: Point) -> SingleConnection {
    let protocol = Protocol(protocol as u8);
    SingleConnection {
        from: address_at(is_ipv6, from),
        to: address_at(is_ipv6, to),
        protocol,
        port: protocol.has_ports().then_some(port as u16),
        source_port: protocol.has_ports().then_some(source_port as u16),
        icmp: (protocol == icmp_of(is_ipv6)).then(|| (port as u16).to_be_bytes().into()),
    }
}

/// The connections just inside and just outside each end of each range, but for the ends of a range that has every value.
/// Their other values are at some ends of the same block's ranges.
fn boundaries(set: &ConnectionSet, random: &mut Rng) -> Vec<SingleConnection> {
    let mut found = Vec::new();
    for block in set.blocks().unwrap() {
        let ranges = ranges_of(&block);
        let greatest = [255, 65535, 65535, last_address(block.is_ipv6), last_address(block.is_ipv6)];
        let corner =
            ranges.each_ref().map(|ranges| <[_; 2]>::from(ranges[random.usize(..ranges.len())])[random.usize(..2)]);
        found.push(connection_at(block.is_ipv6, corner));
        assert!(set.contains(&found[found.len() - 1]), "{block:?}");
        for (field, ranges) in ranges.iter().enumerate() {
            let starts = ranges.iter().filter(|(first, _)| *first > 0).map(|(first, _)| *first);
            let ends = ranges.iter().filter(|(_, last)| *last < greatest[field]).map(|(_, last)| last + 1);
            for value in starts.chain(ends).flat_map(|cut| [cut - 1, cut]) {
                let mut point = corner;
                point[field] = value;
                found.push(connection_at(block.is_ipv6, point));
            }
        }
    }
    found
}

fn verdict_in([allowed, denied, unknown]: [&ConnectionSet; 3], connection: &SingleConnection) -> Option<Verdict> {
    let sets = [(allowed, Verdict::Allowed), (denied, Verdict::Denied), (unknown, Verdict::Unknown)];
    let mut holding = sets.into_iter().filter(|(set, _)| set.contains(connection)).map(|(_, verdict)| verdict);
    holding.next().inspect(|_| assert_eq!(holding.next(), None, "{connection:?}"))
}

fn sets_of(side: &SideVerdicts) -> [&ConnectionSet; 3] {
    [side.allowed(), side.denied(), side.unknown()]
}

/// One side of one host or pod.
#[derive(Debug)]
struct Subject {
    name: String,
    direction: Direction,
    own: OwnAddress,
}

/// One store, with what the analysis says of it.
struct Trial<'t> {
    fleet: &'t FleetAnalysis<'t>,
    question: Question,
    subject: &'t Subject,
    side: SideVerdicts,
    both_ends: EndToEnd,
    /// Of the connections to the subject.
    stopped: Option<ConnectionSet>,
}

impl<'t> Trial<'t> {
    fn new(fleet: &'t FleetAnalysis<'t>, subject: &'t Subject) -> Self {
        let side = fleet.side(fleet.named(&subject.name).unwrap(), subject.direction, subject.own);
        let regions = ConnectionSet::union_of(side.regions().iter().map(|region| region.connections.clone()));
        assert_eq!(regions, fleet.space().version(subject.own.is_ipv6));
        let to = subject.own.address.filter(|_| subject.direction == Direction::Ingress);
        let stopped = to.map(|to| {
            let stopped = |admitted: &_| fleet.stopped_by_egress(&fleet.space().addresses([to]), admitted);
            let of_all = stopped(&ConnectionSet::all());
            assert_eq!(stopped(side.allowed()), of_all.intersection(side.allowed()));
            of_all
        });
        Self {
            fleet,
            question: Question { hosts: fleet.facts.clone(), ..Question::tcp("", "", 0) },
            subject,
            side,
            both_ends: fleet.between(&AddressSet::all(), &AddressSet::all(), &ConnectionSet::all()),
            stopped,
        }
    }

    /// `None` if `explain` cannot be asked. `names` replace the addresses.
    fn explain(&mut self, connection: &SingleConnection, names: [Option<&str>; 2]) -> Option<Explanation> {
        let is_mapped = |address: IpAddr| address.to_canonical() != address;
        if connection.protocol == icmp_of(!connection.to.is_ipv6())
            || is_mapped(connection.from)
            || is_mapped(connection.to)
        {
            return None;
        }
        let asked = &mut self.question.connection;
        *asked = connection.args();
        asked.from = names[0].map_or(asked.from.clone(), str::to_owned);
        asked.to = names[1].map_or(asked.to.clone(), str::to_owned);
        Some(self.fleet.reader.explain(&self.question).unwrap())
    }

    fn check_both_ends(&self, connection: &SingleConnection, answer: &Explanation) {
        let EndToEnd { allowed, denied, unknown, .. } = &self.both_ends;
        let is_to_itself = answer.from.host.is_some() && answer.from.host == answer.to.host
            || answer.from.pod.is_some() && answer.from.pod == answer.to.pod;
        let wanted = Some(answer.verdict).filter(|_| !is_to_itself);
        assert_eq!(verdict_in([allowed, denied, unknown], connection), wanted, "{connection:?} {:#?}", answer.lines());
    }

    /// Returns the subject's verdict, and the connection as the subject gets it. `None` if its side does not cover that.
    fn check(&mut self, mut connection: SingleConnection) -> Option<(Verdict, SingleConnection)> {
        let Subject { name, direction, own } = self.subject;
        let (is_ingress, by_name) = (*direction == Direction::Ingress, own.address.is_none().then_some(&**name));
        let at = if is_ingress { &mut connection.to } else { &mut connection.from };
        *at = own.address.unwrap_or(*at);
        let answer = self.explain(&connection, if is_ingress { [None, by_name] } else { [by_name, None] })?;
        if own.address.is_some() {
            self.check_both_ends(&connection, &answer);
        }
        let (side, other) = if is_ingress { (&answer.ingress, &answer.from) } else { (&answer.egress, &answer.to) };
        let (side, fleet) = (side.as_ref().unwrap(), self.fleet);
        let node_of = |name: &str| fleet.peer(fleet.named(name).unwrap()).node.as_deref();
        let is_close = other.host.as_deref().is_some_and(|host| host == name || node_of(name) == Some(host));
        let may_be_masqueraded = side.steps.iter().any(|step| step.detail.contains("masqueraded"));
        if is_close || may_be_masqueraded {
            return None;
        }
        if let Some(stopped) = self.stopped.as_ref().filter(|_| other.pod.as_deref().and_then(node_of) != Some(name)) {
            let is_denied = answer.egress.as_ref().unwrap().verdict == Verdict::Denied;
            assert_eq!(stopped.contains(&connection), is_denied, "{connection:?} {:#?}", answer.lines());
        }
        connection.from = answer.masqueraded_as.filter(|_| is_ingress).unwrap_or(connection.from);
        let region = self.side.regions().iter().find(|region| region.connections.contains(&connection)).unwrap();
        let is_named = match &*region.decider {
            Decider::Rule(place) => side
                .steps
                .iter()
                .any(|it| it.policy.as_ref() == Some(&place.policy) && it.rule == Some(place.rule as usize)),
            _ => true,
        };
        let agrees =
            region.verdict == side.verdict && verdict_in(sets_of(&self.side), &connection) == Some(side.verdict);
        assert!(
            agrees && is_named,
            "{connection:?} is {} by {}, but {:#?}",
            region.verdict,
            region.decider,
            answer.lines()
        );
        Some((side.verdict, connection))
    }

    /// A narrower question about both ends gets a part of the same answer.
    fn check_between(&mut self, random: &mut Rng) {
        let (fleet, space) = (self.fleet, self.fleet.space());
        let mut some = || fleet.addresses_of(fleet.peers().map(|(id, _)| id).filter(|_| random.u8(..3) == 0));
        let (from, to) = (some(), some());
        let traffic = [space.ports(22..=85), space.openers()][random.usize(..2)].clone();
        let asked = space.from(&from).intersection(&space.to(&to)).intersection(&traffic);
        let EndToEnd { allowed, denied, unknown, is_too_complex } = fleet.between(&from, &to, &traffic);
        let whole = self.both_ends.clone();
        for (part, whole) in [(allowed, whole.allowed), (denied, whole.denied), (unknown, whole.unknown)] {
            assert!(part == whole.intersection(&asked) && !is_too_complex, "{from:?} {to:?}");
            assert_eq!(part.witness().map(|it| part.contains(&it)), (!part.is_empty()).then_some(true));
            for connection in random.choose_multiple(boundaries(&part, &mut random.clone()), 8) {
                if let Some(answer) = self.explain(&connection, [None; 2]) {
                    self.check_both_ends(&connection, &answer);
                }
            }
        }
    }

    /// `explain` has no question for what a host routes, so this asks the judge of flows. Either may be the less certain.
    fn check_routed(&self, random: &mut Rng) {
        let (Subject { name, own, .. }, fleet) = (self.subject, self.fleet);
        let Some(facts) = fleet.facts.get(name) else { return };
        let routed = fleet.routed(fleet.named(name).unwrap(), own.is_ipv6);
        let judge = FlowJudge::new(fleet.reader.cluster, name, facts, fleet.reader.staging);
        for (set, wrong) in [(routed.allowed(), PolicyOutcome::Denied), (routed.denied(), PolicyOutcome::Allowed)] {
            let set = set.intersection(&fleet.space().usual_source_ports());
            for it in boundaries(&set, random).into_iter().filter(|it| set.contains(it)) {
                let Some(port) = it.port.filter(|_| facts.addresses().all(|(own, _)| *own != it.to)) else { continue };
                let key = FlowKey {
                    direction: FlowDirection::Forward,
                    protocol: it.protocol,
                    from: it.from.into(),
                    to: it.to.into(),
                    ports: FlowPorts::One(port),
                    translated: None,
                    allowed: true,
                    breadth: FlowBreadth::Single,
                };
                assert_ne!(judge.decide(&key).outcome, wrong, "{it:?}");
            }
        }
    }
}

/// Mostly the ingress of a host, at an address that `explain` can be asked about.
fn subject(fleet: &FleetAnalysis<'_>, random: &mut Rng) -> Subject {
    let kinds = [PeerKind::Host, PeerKind::Host, PeerKind::Host, PeerKind::Host, PeerKind::Node, PeerKind::Pod];
    let kind = kinds[random.usize(..kinds.len())];
    let (id, peer) = random.choice(Vec::from_iter(fleet.peers().filter(|(_, peer)| peer.kind == kind))).unwrap();
    let mut own = fleet.own_addresses(id);
    own.retain(|own| own.address.is_some() || peer.networks.iter().all(|it| it.addr().is_ipv6() != own.is_ipv6));
    let direction = if random.u8(..3) == 0 { Direction::Egress } else { Direction::Ingress };
    Subject { name: peer.name.clone(), direction, own: random.choice(own).unwrap() }
}

/// How many connections had each verdict, and how many of a change's.
type Tally = BTreeMap<String, u64>;

fn compare(seed: u64, tally: &mut Tally) {
    let before = Seeded::new(seed);
    let (after, random) = (before.changed(), &mut Rng::with_seed(!seed));
    let clusters = [&before, &after].map(|store| ClusterPolicy::read(store.entries()));
    let (space, staging) = (ConnectionSpace::default(), (random.u8(..4) == 0).then_some(&[][..]));
    let fleets = clusters.each_ref().map(|cluster| FleetAnalysis::new(&space, cluster, &before.facts, staging));
    let subject = subject(&fleets[0], random);
    let [mut old, mut new] = fleets.each_ref().map(|fleet| Trial::new(fleet, &subject));
    let mut count = |what: String| *tally.entry(what).or_default() += 1;

    let mut asked = HashSet::new();
    for region in old.side.clone().regions() {
        let connections = boundaries(&region.connections, random).into_iter().filter(|it| asked.insert(*it));
        connections.filter_map(|it| old.check(it)).for_each(|(verdict, _)| count(verdict.to_string()));
    }
    let gained = new.side.allowed().intersection(old.side.denied());
    let lost = new.side.denied().intersection(old.side.allowed());
    let doubtful = new.side.may_differ_from(&old.side);
    for connection in [&gained, &lost, &doubtful].into_iter().flat_map(|set| boundaries(set, random)) {
        let Some(((was, connection), (is, _))) = old.check(connection).zip(new.check(connection)) else { continue };
        assert_eq!(gained.contains(&connection), (was, is) == (Verdict::Denied, Verdict::Allowed));
        assert_eq!(lost.contains(&connection), (was, is) == (Verdict::Allowed, Verdict::Denied));
        assert!(was == is || [&gained, &lost, &doubtful].iter().any(|set| set.contains(&connection)), "{connection:?}");
        count(if was == is { "unchanged" } else { "changed" }.to_owned());
    }
    old.check_between(random);
    old.check_routed(random);

    let again = FleetAnalysis::new(&space, &clusters[0], &before.facts, staging);
    let same = again.side(again.named(&subject.name).unwrap(), subject.direction, subject.own);
    assert!(same == old.side && same.may_differ_from(&old.side).is_empty());
}

#[test]
fn the_sets_and_their_differences_agree_with_explain_at_every_boundary() {
    let seeds = std::env::var("SEEDS").map_or(SEEDS_IN_CI, |text| text.parse().unwrap());
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let share = |first: usize| {
        let mut tally = Tally::new();
        for seed in (first as u64..seeds).step_by(threads) {
            let is_fine = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| compare(seed, &mut tally))).is_ok();
            assert!(is_fine, "the seed {seed} fails, with {:#?}", Seeded::new(seed).keys);
        }
        tally
    };
    let mut tally = Tally::new();
    std::thread::scope(|scope| {
        let running = Vec::from_iter((0..threads).map(|first| scope.spawn(move || share(first))));
        for (what, count) in running.into_iter().flat_map(|thread| thread.join().unwrap()) {
            *tally.entry(what).or_default() += count;
        }
    });
    println!("{seeds} seeds: {tally:?}");
    assert_eq!(Vec::from_iter(tally.keys()), ["allowed", "changed", "denied", "unchanged", "unknown"]);
}
