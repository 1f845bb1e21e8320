//! Sends all connections through a firewall. Endpoints that its rules cannot tell apart share the result.

use std::{
    cell::RefCell,
    collections::HashSet,
    hash::{BuildHasher, Hash},
    ptr,
    rc::Rc,
};

use foldhash::fast::FixedState;
use serval_calico::{Direction, rule::PolicyRule};
use serval_flows::Decider;
use serval_report::Translation;

use super::{
    inventory::OwnAddress,
    memo::Memo,
    sets::ConnectionSet,
    sides::{RulePrint, SideCombiner, SideVerdicts, VerdictRegion},
    view::{RuleSets, SetView, ViewShape},
};
use crate::{
    PolicyStage, Verdict,
    address_test::{AddressTest, End},
    firewall::{DIRECTIONS, Firewall, FirewallRule, PolicyChains},
    judge::decider,
    matching::{Doubt, Match, PacketSet},
    packet::PacketView,
    policy::ApplyingPolicy,
    rule,
    walk::{PacketPath, WalkEnd, WalkMode, WalkStep},
};

/// A [`PacketPath`] without its packets.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Route {
    /// It is the endpoint's own, with a translation or without.
    Own,
    Entering,
    Leaving,
}

/// How connections come to a firewall.
#[derive(Clone, Copy)]
pub(super) struct Passage<'p> {
    pub(super) direction: Direction,
    pub(super) is_ipv6: bool,
    /// The endpoint's address, before any translation. `None` leaves that a part of each connection.
    pub(super) own: Option<OwnAddress>,
    pub(super) route: Route,
    pub(super) translation: Option<&'p Translation>,
}

/// What some rules make of a fixed address.
type Answers = Rc<[Match<ConnectionSet>]>;

/// What the rules of a firewall ask of its endpoint's own address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum OwnTests {
    None,
    /// Only which endpoints and network sets have it, as for a named port.
    Members,
    Any,
}

#[derive(PartialEq, Eq, Hash)]
struct WalkKey {
    firewall: *const Firewall,
    is_egress: bool,
    route: Route,
    is_ipv6: bool,
    own: Answers,
    target: Option<(ViewShape, Answers)>,
}

/// A policy, whether it is its egress, and the number of a rule there.
pub(super) type RuleId = (*const ApplyingPolicy, bool, usize);

/// Firewalls are known by their place in memory, so each must outlive this.
pub(super) struct SetWalker {
    pub(super) sets: RuleSets,
    pub(super) combiner: SideCombiner,
    /// The rules that have matched in some walk, or may have.
    pub(super) reached: RefCell<HashSet<RuleId>>,
    walked: Memo<WalkKey, SideVerdicts>,
    own_tests: Memo<*const Firewall, OwnTests>,
    /// By the firewall, whether it is its egress, the IP version, and all that has the address.
    of_members: Memo<(*const Firewall, bool, bool, Vec<u32>), Answers>,
    prints: Memo<(*const Firewall, bool, bool), Rc<RulePrint>>,
    deciders: Memo<Rc<Decider>, Rc<Decider>>,
}

impl Passage<'_> {
    pub(super) fn direct(direction: Direction, own: OwnAddress) -> Self {
        Self { own: Some(own), ..Self::free(direction, own.is_ipv6, Route::Own) }
    }

    pub(super) fn free(direction: Direction, is_ipv6: bool, route: Route) -> Self {
        Self { direction, is_ipv6, own: None, route, translation: None }
    }
}

fn own_end(direction: Direction) -> End {
    if direction == Direction::Ingress { End::Destination } else { End::Source }
}

/// The tests that a firewall puts to one end of the packets of one direction.
fn tests_at(firewall: &Firewall, direction: Direction, end: End) -> impl Iterator<Item = AddressTest<'_>> {
    let pre_dnat = firewall.spared.pre_dnat.iter().filter(move |_| direction == Direction::Ingress);
    let rules = firewall.rules_for(direction).chain(&firewall.spared.untracked[direction as usize]).chain(pre_dnat);
    let criteria = rules.map(move |rule| if end == End::Source { &rule.source } else { &rule.destination });
    let failsafes = firewall.failsafes.iter().flatten().filter(move |_| end != own_end(direction));
    let failsafes = failsafes.filter(|it| it.network.is_some()).map(|it| AddressTest::In(it.network.as_slice()));
    criteria.flat_map(move |criteria| AddressTest::all_of(criteria, end, &firewall.services)).chain(failsafes)
}

/// Those to one end of the first packets, and to the other end of their replies.
fn tests_of_walk(firewall: &Firewall, direction: Direction, end: End) -> impl Iterator<Item = AddressTest<'_>> {
    let other = if end == End::Source { End::Destination } else { End::Source };
    tests_at(firewall, direction, end).chain(tests_at(firewall, direction.opposite(), other))
}

fn hash_of(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

impl SetWalker {
    pub(super) fn new(sets: RuleSets) -> Self {
        Self {
            combiner: SideCombiner::new(&sets.space),
            sets,
            reached: RefCell::default(),
            walked: Memo::default(),
            own_tests: Memo::default(),
            of_members: Memo::default(),
            prints: Memo::default(),
            deciders: Memo::default(),
        }
    }

    pub(super) fn all(&self, is_ipv6: bool) -> &ConnectionSet {
        &self.sets.versions[usize::from(is_ipv6)]
    }

    /// Where no firewall filters.
    pub(super) fn open(&self, is_ipv6: bool) -> SideVerdicts {
        let key = WalkKey {
            firewall: ptr::null(),
            is_egress: false,
            route: Route::Own,
            is_ipv6,
            own: Answers::default(),
            target: None,
        };
        self.walked.get(&self.sets.space, key, || {
            let all = self.all(is_ipv6);
            let regions = vec![self.region(Verdict::Allowed, Decider::Unfiltered, all.clone())];
            SideVerdicts::of_walk(all, all.clone(), regions, |_| Rc::default())
        })
    }

    pub(super) fn walk(&self, firewall: &Firewall, passage: Passage<'_>) -> SideVerdicts {
        let Passage { direction, is_ipv6, route, translation, .. } = passage;
        let (space, end) = (&self.sets.space, own_end(direction));
        let tests = |end| tests_of_walk(firewall, direction, end);
        let own_tests = self.own_tests.get(space, firewall, || {
            let is_of_members = |test| matches!(test, AddressTest::Member(_) | AddressTest::NamedPort(..));
            let each = tests(end).map(|test| if is_of_members(test) { OwnTests::Members } else { OwnTests::Any });
            each.max().unwrap_or(OwnTests::None)
        });
        let own = passage.own.filter(|_| own_tests != OwnTests::None).map(|own| self.sets.fix(own));
        let target = translation.map(|it| self.sets.fix(OwnAddress { is_ipv6, address: it.to_address }));

        let mut sent = self.sets.view(is_ipv6);
        sent.fixed[end as usize] = own.as_ref();
        let translated = translation.map(|it| SetView {
            shape: ViewShape { to_ports: it.to_ports, ..sent.shape },
            fixed: [sent.fixed[0], target.as_ref()],
            ..sent
        });
        let answers = |view: &SetView<'_>, end| tests(end).map(|test| view.has_address(end, test)).collect();
        let is_egress = direction == Direction::Egress;
        let own_answers = match (passage.own.and_then(|own| own.address), own_tests) {
            _ if own.is_none() => Answers::default(),
            (Some(address), OwnTests::Members) => {
                let classes = self.sets.inventory.classes_at(address).collect();
                self.of_members.get(space, (firewall, is_egress, is_ipv6, classes), || answers(&sent, end))
            }
            _ => answers(&sent, end),
        };
        let key = WalkKey {
            firewall,
            is_egress,
            route,
            is_ipv6,
            own: own_answers,
            target: translated.as_ref().map(|view| (view.shape, answers(view, End::Destination))),
        };
        let (view, path) = match route {
            Route::Own => (&sent, translated.as_ref().map_or(PacketPath::Direct, PacketPath::Redirected)),
            Route::Entering => (&sent, PacketPath::Forwarded(translated.as_ref())),
            Route::Leaving => {
                (translated.as_ref().unwrap_or(&sent), PacketPath::Leaving { is_translated: translated.is_some() })
            }
        };
        self.walked.get(space, key, || {
            let each = firewall.orders.iter().map(|chains| self.in_order(firewall, chains, direction, view, path));
            let tie = |first, older| self.combiner.agree(first, older, &ConnectionSet::all(), &Doubt::Tie.to_string());
            space.watch_share(|| each.reduce(tie)).ok().flatten().unwrap_or_else(SideVerdicts::too_complex)
        })
    }

    /// The connections that may match a rule, if they get to it without a translation.
    pub(super) fn matching(&self, firewall: &Firewall, passage: Passage<'_>, rule: &PolicyRule) -> ConnectionSet {
        let own = passage.own.map(|own| self.sets.fix(own));
        let mut view = self.sets.view(passage.is_ipv6);
        view.fixed[own_end(passage.direction) as usize] = own.as_ref();
        rule::matches(rule, &view, &firewall.services).possibly().intersection(self.all(passage.is_ipv6))
    }

    fn in_order<'v>(
        &self,
        firewall: &Firewall,
        chains: &PolicyChains,
        direction: Direction,
        view: &SetView<'v>,
        path: PacketPath<'_, SetView<'v>>,
    ) -> SideVerdicts {
        let is_ipv6 = view.shape.is_ipv6;
        let all = self.all(is_ipv6);
        _ = self.sets.space.spend(chains.governing(direction).count() as u64);
        let WalkEnd { allowed, steps, hits } =
            firewall.walk(chains, WalkMode::Plain, direction, (view, all.clone()), path);
        let hits =
            hits.iter().filter_map(|(place, _)| Some((ptr::from_ref(place.policy?), place.is_egress, place.rule?)));
        self.reached.borrow_mut().extend(hits);

        // Otherwise a step may allow what a later one stops, or allows again.
        let is_plain = |step: &WalkStep<'_>| !step.place.is_reply && step.place.stage != PolicyStage::Untracked;
        let is_plain = matches!(path, PacketPath::Direct) && steps.iter().all(|(_, step)| is_plain(step));
        let mut unnamed = if is_plain { ConnectionSet::default() } else { allowed.clone() };
        let mut regions = Vec::new();
        for (connections, step) in steps {
            let (verdict, connections) = match step.action {
                Some("allow") => (Verdict::Allowed, if is_plain { connections } else { unnamed.take(&connections) }),
                Some("deny") => (Verdict::Denied, connections),
                Some("unknown") => (Verdict::Unknown, connections),
                _ => continue,
            };
            regions.push(self.region(verdict, decider::of_step(&step), connections));
        }
        regions.push(self.region(Verdict::Allowed, Decider::Unfiltered, unnamed));
        SideVerdicts::of_walk(all, allowed, regions, |unknown| {
            match unknown.intersection(&self.sets.openers).is_empty() {
                true => Rc::default(),
                false => self.print(firewall, direction, is_ipv6),
            }
        })
    }

    fn region(&self, verdict: Verdict, decider: Decider, connections: ConnectionSet) -> VerdictRegion {
        let decider = Rc::new(decider);
        VerdictRegion {
            verdict,
            decider: self.deciders.get(&self.sets.space, decider.clone(), || decider),
            connections,
        }
    }

    fn print(&self, firewall: &Firewall, direction: Direction, is_ipv6: bool) -> Rc<RulePrint> {
        let view = self.sets.view(is_ipv6);
        let mark = |hash| (hash, Match::known(true));
        let of_rule = |FirewallRule { parsed, whole_text, .. }: &FirewallRule| match parsed {
            Ok(rule) => (rule.action as u64, rule::matches(rule, &view, &firewall.services)),
            Err(cause) => mark(hash_of((cause, whole_text))),
        };
        self.prints.get(&self.sets.space, (firewall, direction == Direction::Egress, is_ipv6), || {
            let mut print =
                vec![mark(hash_of((&firewall.failsafes, firewall.drops_invalid, firewall.has_forward_tiers)))];
            let has_untracked = |way| !firewall.orders[0].chain(PolicyStage::Untracked, way, false).is_empty();
            let meets_replies = DIRECTIONS.into_iter().any(has_untracked);
            for way in DIRECTIONS.into_iter().filter(|way| *way == direction || meets_replies) {
                for policy in firewall.orders.iter().flat_map(|chains| chains.governing(way)) {
                    let it = &policy.applying;
                    let (stage, forwards) = (it.stage() as u8, it.value.apply_on_forward);
                    print.push(mark(hash_of((
                        stage,
                        &it.tier_name,
                        it.tier_drops(),
                        forwards,
                        it.value.unknown_field(),
                    ))));
                    print.extend(policy.rules[way as usize].iter().map(of_rule));
                }
                for (name, profile) in &firewall.profiles {
                    print.push(mark(hash_of((name, std::mem::discriminant(profile)))));
                    print.extend(profile.rules(way).iter().map(of_rule));
                }
            }
            Rc::new(print)
        })
    }
}
