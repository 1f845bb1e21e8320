//! Both ends of connections together, for whole sets of senders and receivers.

use std::{net::IpAddr, rc::Rc};

use serval_calico::Direction;

use super::{
    addresses::{AddressSet, VERSIONS, last_address, number_of},
    analysis::FleetAnalysis,
    diagram::Field,
    inventory::FleetPeerId,
    masquerade::Masquerade,
    memo::{Memo, grouped},
    sets::ConnectionSet,
    sides::SideVerdicts,
};

/// What `explain` says of some connections. No two of the sets overlap.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EndToEnd {
    pub allowed: ConnectionSet,
    pub denied: ConnectionSet,
    pub unknown: ConnectionSet,
    /// Whether some are unknown because the budget did not cover them. `unknown` may then be too complex itself.
    pub is_too_complex: bool,
}

/// What one end does. The connections in neither set are unknown.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct KnownVerdicts {
    allowed: ConnectionSet,
    denied: ConnectionSet,
}

impl KnownVerdicts {
    fn map(&self, map: impl Fn(&ConnectionSet) -> ConnectionSet) -> Self {
        Self { allowed: map(&self.allowed), denied: map(&self.denied) }
    }
}

type Owners = [(IpAddr, FleetPeerId)];

/// One question about both ends.
struct Composition<'a, 'c> {
    fleet: &'a FleetAnalysis<'c>,
    /// By direction, the side that holds for all addresses at that end.
    given: [Option<&'a SideVerdicts>; 2],
    /// Whether the side of some host or pod was.
    is_too_complex: bool,
}

impl FleetAnalysis<'_> {
    /// The verdicts on `traffic` from some addresses to others, but for a host's or a pod's connections to itself.
    ///
    /// An address is judged at the host or pod that has it. Where several do, a verdict must hold for each.
    pub fn between(&self, from: &AddressSet, to: &AddressSet, traffic: &ConnectionSet) -> EndToEnd {
        self.between_sides(from, to, traffic, [None; 2])
    }

    /// The same, where the sender's egress or the receiver's ingress is given, whoever has the addresses at that end.
    pub fn between_sides(
        &self,
        from: &AddressSet,
        to: &AddressSet,
        traffic: &ConnectionSet,
        [egress, ingress]: [Option<&SideVerdicts>; 2],
    ) -> EndToEnd {
        let mut composition = Composition { fleet: self, given: [ingress, egress], is_too_complex: false };
        let found = self.space().watch_share(|| composition.between(from, to, traffic));
        let is_sound = |it: &EndToEnd| ![&it.allowed, &it.denied, &it.unknown].iter().any(|set| set.is_too_complex());
        let is_asked = !(from.is_too_complex() || to.is_too_complex());
        found.ok().filter(|found| is_asked && is_sound(found)).unwrap_or_else(|| EndToEnd {
            allowed: ConnectionSet::default(),
            denied: ConnectionSet::default(),
            unknown: traffic.intersection(&self.space().from(from)).intersection(&self.space().to(to)),
            is_too_complex: true,
        })
    }

    /// Those that a host's unlisted address may be, since no endpoint or Service has them.
    pub fn unlisted_addresses(&self, is_ipv6: bool) -> AddressSet {
        let owned = self.inventory().owners.iter().map(|(address, _)| *address);
        let owned = self.space().addresses(owned.filter(|address| address.is_ipv6() == is_ipv6));
        AddressSet::of_version(is_ipv6).difference(&owned).difference(&self.services().fronts)
    }
}

impl Composition<'_, '_> {
    fn between(&mut self, from: &AddressSet, to: &AddressSet, traffic: &ConnectionSet) -> EndToEnd {
        let (fleet, space) = (self.fleet, self.fleet.space());
        let asked = traffic.intersection(&space.from(from)).intersection(&space.to(to));
        let (senders, receivers) = (fleet.owners_in(from), fleet.owners_in(to));
        _ = space.spend((senders.len() + receivers.len()) as u64 / 16);
        // What the end with fewer peers denies need not be followed to the other.
        let (egress, ingress);
        if senders.len() < receivers.len() {
            egress = self.egress(&senders, &asked);
            let open = asked.difference(&egress.denied);
            ingress = self.ingress(&fleet.owners_in(&open.destinations()), &asked);
        } else {
            ingress = self.ingress(&receivers, &asked);
            let open = asked.difference(&ingress.denied);
            egress = self.egress(&fleet.owners_in(&open.sources()), &open);
        }
        let [to_itself, with_own_node] = self.close_pairs(from, &receivers);
        let asked = asked.difference(&to_itself);
        let known = asked.difference(&with_own_node).difference(&fleet.services().taken);
        let allowed = egress.allowed.intersection(&ingress.allowed).intersection(&known);
        let denied = egress.denied.union(&ingress.denied).intersection(&known);
        let unknown = asked.difference(&allowed).difference(&denied);
        EndToEnd { is_too_complex: self.is_too_complex && !unknown.is_empty(), allowed, denied, unknown }
    }

    /// It holds for `asked`, of whose senders `owners` are those that are no strangers.
    fn egress(&mut self, owners: &Owners, asked: &ConnectionSet) -> KnownVerdicts {
        let KnownVerdicts { allowed, denied } = self.at_owners(Direction::Egress, owners, &asked.with_any_source());
        let strangers = self.strangers(Direction::Egress, &asked.sources());
        KnownVerdicts { allowed: allowed.union(&self.fleet.space().from(&strangers)), denied }
    }

    fn ingress(&mut self, owners: &Owners, asked: &ConnectionSet) -> KnownVerdicts {
        let (fleet, space) = (self.fleet, self.fleet.space());
        let read =
            || Rc::new(Masquerade::read(space, fleet.reader.cluster, fleet.inventory(), &fleet.services().nodes));
        let masquerade = fleet.masquerade.get(space, (), read);
        let masqueraded = asked.intersection(&masquerade.connections);
        let arriving = masqueraded.with_any_source().intersection(&space.from(&masquerade.fronts)).union(asked);
        let found = self.at_owners(Direction::Ingress, owners, &arriving.with_any_destination());
        let KnownVerdicts { allowed, denied } =
            if masqueraded.is_empty() { found } else { found.map(|it| masquerade.as_sent(it)) };
        let strangers = self.strangers(Direction::Ingress, &asked.destinations());
        KnownVerdicts { allowed: allowed.union(&space.to(&strangers)), denied }
    }

    /// Those of `addresses` at which Calico surely filters nothing.
    fn strangers(&self, direction: Direction, addresses: &AddressSet) -> AddressSet {
        if self.given[direction as usize].is_some() {
            return AddressSet::default();
        }
        let fleet = self.fleet;
        addresses.difference(&fleet.taken_addresses.get(fleet.space(), (), || {
            let networks = fleet.facts.values().filter_map(|facts| facts.network.as_ref());
            let unlisted = networks.flat_map(|network| &network.other_addresses).copied();
            fleet
                .space()
                .networks(fleet.inventory().owners.iter().map(|(address, _)| (*address).into()).chain(unlisted))
        }))
    }

    /// The addresses of `owners`, in groups with the same verdicts.
    fn sides(&mut self, direction: Direction, owners: &Owners) -> Vec<(KnownVerdicts, Vec<IpAddr>)> {
        grouped(owners.chunk_by(|a, b| a.0 == b.0).map(|same| {
            let mut known = KnownVerdicts { allowed: ConnectionSet::all(), denied: ConnectionSet::all() };
            for &(address, owner) in same {
                let side = self.fleet.side(owner, direction, address.into());
                self.is_too_complex |= side.is_too_complex();
                known.allowed = known.allowed.intersection(side.allowed());
                known.denied = known.denied.intersection(side.denied());
            }
            (known, same[0].0)
        }))
    }

    /// For the connections of `within`, which has any address at this end.
    fn at_owners(&mut self, direction: Direction, owners: &Owners, within: &ConnectionSet) -> KnownVerdicts {
        if let Some(side) = self.given[direction as usize] {
            self.is_too_complex |= side.is_too_complex();
            return KnownVerdicts { allowed: side.allowed().clone(), denied: side.denied().clone() }
                .map(|set| set.intersection(within));
        }
        let space = self.fleet.space();
        // Most sides differ only in connections that are not asked about.
        let narrowed =
            self.sides(direction, owners).into_iter().map(|(it, at)| (it.map(|set| set.intersection(within)), at));
        let groups = Vec::from_iter(grouped(narrowed).into_iter().map(|(verdicts, addresses)| {
            let addresses = space.addresses(addresses.concat());
            (verdicts, if direction == Direction::Egress { space.from(&addresses) } else { space.to(&addresses) })
        }));
        let place = |of: fn(&KnownVerdicts) -> &ConnectionSet| {
            let sets = groups.iter().map(|(verdicts, own)| (of(verdicts).clone(), own.clone()));
            match direction {
                Direction::Egress => ConnectionSet::placed(sets),
                // The source is tested last, so each receiver shares whole sets of sources as it is.
                Direction::Ingress => ConnectionSet::union_of(sets.map(|(set, own)| set.intersection(&own))),
            }
        };
        KnownVerdicts { allowed: place(|it| &it.allowed), denied: place(|it| &it.denied) }
    }

    /// The connections to `receivers` that come from the receiver itself, and those between a pod and its node.
    fn close_pairs(&self, from: &AddressSet, receivers: &Owners) -> [ConnectionSet; 2] {
        let (fleet, space) = (self.fleet, self.fleet.space());
        let among =
            |addresses: &mut dyn Iterator<Item = IpAddr>| space.addresses(addresses.filter(|it| from.contains(*it)));
        let of_nodes = Memo::default();
        let neighbours = |id| match &fleet.peer(id).node {
            Some(node) => of_nodes.get(space, node.clone(), || {
                among(&mut fleet.named(node).into_iter().flat_map(|node| fleet.peer(node).addresses()))
            }),
            None => among(&mut fleet.inventory().pods_on.get(&*fleet.peer(id).name).into_iter().flatten().copied()),
        };
        let own = |id| among(&mut fleet.peer(id).addresses());
        // A floating address may be on another host than the sender.
        [
            self.pairs(receivers, own, ConnectionSet::intersection),
            self.pairs(receivers, neighbours, ConnectionSet::union),
        ]
    }

    /// The connections to each of `receivers` from its own `senders`. `join` merges those of receivers with one address.
    fn pairs(
        &self,
        receivers: &Owners,
        senders: impl Fn(FleetPeerId) -> AddressSet,
        join: fn(&ConnectionSet, &ConnectionSet) -> ConnectionSet,
    ) -> ConnectionSet {
        let space = self.fleet.space();
        space.by_version(VERSIONS.map(|is_ipv6| {
            let mut steps = vec![(0, ConnectionSet::default())];
            for same in receivers.chunk_by(|a, b| a.0 == b.0).filter(|same| same[0].0.is_ipv6() == is_ipv6) {
                let at = number_of(same[0].0);
                steps.pop_if(|(start, _)| *start == at);
                let each = same.iter().map(|(_, id)| senders(*id).as_sources(is_ipv6).clone());
                steps.push((at, each.reduce(|a, b| join(&a, &b)).unwrap_or_default()));
                steps.extend((at < last_address(is_ipv6)).then(|| (at + 1, ConnectionSet::default())));
            }
            space.build(Field::Destination, &steps)
        }))
    }
}
