//! A host's verdicts, over all the interfaces and NAT rules that a connection may meet.

use std::collections::BTreeSet;

use ipnet::IpNet;
use serval_calico::{Direction, Protocol};
use serval_report::Translation;

use super::{
    addresses::{address_at, last_address, span_of},
    diagram::Field,
    inventory::OwnAddress,
    memo::grouped,
    sets::ConnectionSet,
    sides::SideVerdicts,
    walks::{Passage, Route, SetWalker},
};
use crate::{
    host::{HostSide, may_translate, target_of},
    interfaces::InterfaceFilter,
    matching::Doubt,
    networks::everywhere,
};

const UNCOVERED: &str = "it depends on the interface, and one that no HostEndpoint covers lets it pass";

/// A NAT rule at one of a host's addresses.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ForwardedPort {
    pub translation: Translation,
    pub own: OwnAddress,
    /// For the protocol and the ports that it takes, as they are dialled.
    pub verdicts: SideVerdicts,
}

/// One host, for one IP version.
pub(super) struct HostWalks<'h> {
    pub(super) walker: &'h SetWalker,
    pub(super) host: &'h HostSide,
    pub(super) is_ipv6: bool,
}

/// Whether a translation takes any connection to an address.
pub(super) fn covers(translation: &Translation, own: OwnAddress) -> bool {
    let to = own.address.map_or(everywhere(own.is_ipv6), IpNet::from);
    may_translate(translation, Protocol(translation.protocol.unwrap_or_default()), to, Some((0, u16::MAX)))
}

impl<'h> HostWalks<'h> {
    pub(super) fn side(&self, direction: Direction, own: OwnAddress) -> SideVerdicts {
        let translations = self.host.interfaces.network.iter().flat_map(|network| &network.translations);
        let translations = Vec::from_iter(translations.filter(|it| direction == Direction::Ingress && covers(it, own)));
        self.by_peer(
            direction,
            |peer| self.host.interfaces.between(own.address, peer),
            |filter| {
                let mut side = self.through(filter, Passage::direct(direction, own));
                // A translation may have conditions that were not reported, so a verdict must hold both ways.
                for translation in &translations {
                    let cause = format!("it depends on whether a NAT rule sends it to {}", target_of(translation));
                    for way in self.translated_ways(filter, own, translation) {
                        side = self.walker.combiner.agree(side, way, &self.taken_by(translation), &cause);
                    }
                }
                side
            },
        )
    }

    /// For the connections that a translation takes, as if it surely did.
    pub(super) fn translated(&self, own: OwnAddress, translation: &Translation) -> SideVerdicts {
        let cause = "it depends on whether the NAT rule leads to the host itself";
        self.by_peer(
            Direction::Ingress,
            |peer| self.host.interfaces.between(own.address, peer),
            |filter| self.agreeing(self.translated_ways(filter, own, translation), cause),
        )
    }

    /// For what it routes without a translation.
    pub(super) fn routed(&self) -> SideVerdicts {
        let half = |direction, route| {
            let passage = Passage::free(direction, self.is_ipv6, route);
            self.by_peer(direction, |peer| self.host.interfaces.toward(peer), |filter| self.through(filter, passage))
        };
        self.walker.combiner.both(half(Direction::Ingress, Route::Entering), half(Direction::Egress, Route::Leaving))
    }

    pub(super) fn taken_by(&self, translation: &Translation) -> ConnectionSet {
        let space = &self.walker.sets.space;
        let protocol = translation.protocol.map_or(ConnectionSet::all(), |number| space.protocol(Protocol(number)));
        protocol
            .intersection(&translation.ports.map_or(ConnectionSet::all(), |(first, last)| space.ports(first..=last)))
    }

    fn through(&self, filter: InterfaceFilter<'_>, passage: Passage<'_>) -> SideVerdicts {
        self.host.firewall(filter).map_or_else(|| self.walker.open(self.is_ipv6), |it| self.walker.walk(it, passage))
    }

    /// To the host itself, through it, or both.
    fn translated_ways(&self, filter: InterfaceFilter<'_>, own: OwnAddress, it: &Translation) -> Vec<SideVerdicts> {
        let interfaces = &self.host.interfaces;
        let arriving = Passage { translation: Some(it), ..Passage::direct(Direction::Ingress, own) };
        let redirected = interfaces.may_redirect(it).then(|| self.through(filter, arriving));
        let forwarded = interfaces.may_forward(it).then(|| {
            let leaving =
                Passage { translation: Some(it), ..Passage::free(Direction::Egress, self.is_ipv6, Route::Leaving) };
            let leaving = self.by_any(&interfaces.exits(self.is_ipv6), &|exit| self.through(exit, leaving));
            self.walker.combiner.both(self.through(filter, Passage { route: Route::Entering, ..arriving }), leaving)
        });
        redirected.into_iter().chain(forwarded).collect()
    }

    /// `filters` gives the interfaces by which a peer may be reached, and `each` the verdicts at one.
    fn by_peer(
        &self,
        direction: Direction,
        filters: impl Fn(IpNet) -> Vec<InterfaceFilter<'h>>,
        each: impl Fn(InterfaceFilter<'_>) -> SideVerdicts,
    ) -> SideVerdicts {
        let Self { walker, host, is_ipv6 } = *self;
        if let [only] = host.interfaces.exits(is_ipv6)[..] {
            return each(only);
        }
        let greatest = last_address(is_ipv6);
        let networks = host.interfaces.telling_networks().filter(|network| network.addr().is_ipv6() == is_ipv6);
        let edges = networks.map(span_of).flat_map(|span| [Some(*span.start()), span.end().checked_add(1)]).flatten();
        let starts = Vec::from_iter(BTreeSet::from_iter(edges.filter(|edge| *edge <= greatest).chain([0])));
        let ends = starts[1..].iter().map(|next| next - 1).chain([greatest]);
        let stretches = starts.iter().zip(ends).map(|(start, end)| {
            let filters = filters(address_at(is_ipv6, *start).into());
            (
                Vec::from_iter(filters.iter().map(|filter| filter.map(|endpoint| &endpoint.name))),
                (filters, *start..=end),
            )
        });
        let field = if direction == Direction::Ingress { Field::Source } else { Field::Destination };
        let mut side = None;
        for (_, stretches) in grouped(stretches) {
            let inside = self.by_any(&stretches[0].0, &each);
            side = Some(side.map_or(inside.clone(), |outside| {
                let peers = walker.sets.space.within(field, greatest, stretches.into_iter().map(|(_, span)| span));
                walker.combiner.choose(&peers, inside, outside)
            }));
        }
        side.expect("there is a stretch that starts at 0")
    }

    fn by_any(
        &self,
        filters: &[InterfaceFilter<'_>],
        each: &impl Fn(InterfaceFilter<'_>) -> SideVerdicts,
    ) -> SideVerdicts {
        let is_uncovered = |filter: &InterfaceFilter<'_>| filter.is_none_or(|endpoint| endpoint.is_added());
        let cause = if filters.iter().any(is_uncovered) { UNCOVERED.to_owned() } else { Doubt::Interface.to_string() };
        self.agreeing(filters.iter().map(|filter| each(*filter)), &cause)
    }

    fn agreeing(&self, ways: impl IntoIterator<Item = SideVerdicts>, cause: &str) -> SideVerdicts {
        let agree = |side, other| self.walker.combiner.agree(side, other, &ConnectionSet::all(), cause);
        ways.into_iter().reduce(agree).expect("a packet has at least one way")
    }
}
