//! Sets of addresses, and the connections that come from them or go to them.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
};

use ipnet::IpNet;

use super::{
    diagram::Field,
    sets::{ConnectionSet, ConnectionSpace},
};

/// Whether each is IPv6.
pub(super) const VERSIONS: [bool; 2] = [false, true];

/// Some addresses of both IP versions. It is as cheap to compare, hash and clone as a [`ConnectionSet`].
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct AddressSet(
    /// For each version, a set that tests only the source.
    [ConnectionSet; 2],
);

pub(super) fn number_of(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

pub(super) fn address_at(is_ipv6: bool, number: u128) -> IpAddr {
    if is_ipv6 { Ipv6Addr::from_bits(number).into() } else { Ipv4Addr::from_bits(number as u32).into() }
}

pub(super) fn last_address(is_ipv6: bool) -> u128 {
    if is_ipv6 { u128::MAX } else { u32::MAX.into() }
}

pub(super) fn span_of(network: IpNet) -> RangeInclusive<u128> {
    number_of(network.network())..=number_of(network.broadcast())
}

/// The values of each step that leads to anything. `greatest` is the last value of their field.
pub(super) fn spans(
    steps: &[(u128, ConnectionSet)],
    greatest: u128,
) -> impl Iterator<Item = (ConnectionSet, RangeInclusive<u128>)> {
    let ends = steps.iter().skip(1).map(|(next, _)| next - 1).chain([greatest]);
    steps
        .iter()
        .zip(ends)
        .filter(|((_, set), _)| !set.is_empty())
        .map(|((start, set), end)| (set.clone(), *start..=end))
}

impl ConnectionSpace {
    pub fn networks(&self, networks: impl IntoIterator<Item = IpNet>) -> AddressSet {
        let networks = Vec::from_iter(networks);
        AddressSet(VERSIONS.map(|is_ipv6| self.in_networks(Field::Source, is_ipv6, networks.iter().copied())))
    }

    pub fn addresses(&self, addresses: impl IntoIterator<Item = IpAddr>) -> AddressSet {
        self.networks(addresses.into_iter().map(IpNet::from))
    }

    /// All connections from these.
    pub fn from(&self, sources: &AddressSet) -> ConnectionSet {
        self.by_version(sources.0.clone())
    }

    /// All connections to these.
    pub fn to(&self, destinations: &AddressSet) -> ConnectionSet {
        self.by_version(
            destinations.0.each_ref().map(|set| set.map_steps(Field::Source, Field::Destination, Clone::clone)),
        )
    }

    /// IPv4 with the first set, and IPv6 with the second. They must not test the protocol.
    pub(super) fn by_version(&self, [ipv4, ipv6]: [ConnectionSet; 2]) -> ConnectionSet {
        self.build(Field::Kind, &[(0, ipv4), (256, ipv6)])
    }

    /// A set that tests only one address, for those of `networks` that have this version. It has no meaning for the other.
    pub(super) fn in_networks(
        &self,
        field: Field,
        is_ipv6: bool,
        networks: impl Iterator<Item = IpNet>,
    ) -> ConnectionSet {
        let networks = networks.filter(|network| network.addr().is_ipv6() == is_ipv6);
        self.within(field, last_address(is_ipv6), networks.map(span_of))
    }
}

impl ConnectionSet {
    /// The addresses that any of its connections comes from.
    pub fn sources(&self) -> AddressSet {
        AddressSet(VERSIONS.map(|is_ipv6| Self::union_of(self.of_version(is_ipv6).parts_from(Field::Source))))
    }

    /// The addresses that any of its connections goes to.
    pub fn destinations(&self) -> AddressSet {
        AddressSet(VERSIONS.map(|is_ipv6| {
            let to = Self::union_of(self.of_version(is_ipv6).with_any_source().parts_from(Field::Destination));
            to.map_steps(Field::Destination, Field::Source, Clone::clone)
        }))
    }

    /// A constant is the same for both versions, and is left as it is.
    fn of_version(&self, is_ipv6: bool) -> Self {
        let only = |space: &ConnectionSpace| space.from(&AddressSet::of_version(is_ipv6));
        self.space().map_or_else(|| self.clone(), |space| self.intersection(&only(space)))
    }
}

impl AddressSet {
    pub fn all() -> Self {
        Self::default().complement()
    }

    pub fn of_version(is_ipv6: bool) -> Self {
        Self::of_sources(is_ipv6, ConnectionSet::all())
    }

    /// `sources` tests nothing else.
    pub(super) fn of_sources(is_ipv6: bool, sources: ConnectionSet) -> Self {
        let mut set = Self::default();
        set.0[usize::from(is_ipv6)] = sources;
        set
    }

    /// Those of one version, as a set that tests only the source.
    pub(super) fn as_sources(&self, is_ipv6: bool) -> &ConnectionSet {
        &self.0[usize::from(is_ipv6)]
    }

    pub fn union(&self, other: &Self) -> Self {
        Self([0, 1].map(|version| self.0[version].union(&other.0[version])))
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self([0, 1].map(|version| self.0[version].intersection(&other.0[version])))
    }

    pub fn difference(&self, other: &Self) -> Self {
        self.intersection(&other.complement())
    }

    pub fn complement(&self) -> Self {
        Self(self.0.each_ref().map(ConnectionSet::complement))
    }

    /// False for a set that is too complex.
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(ConnectionSet::is_empty)
    }

    /// Such a set contains nothing and has no ranges, although it is not empty.
    pub fn is_too_complex(&self) -> bool {
        self.0.iter().any(ConnectionSet::is_too_complex)
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        let found = self.as_sources(address.is_ipv6()).follow(Field::Source, number_of(address));
        found == ConnectionSet::all() && !self.is_too_complex()
    }

    /// In order, with those of IPv4 first. No two touch.
    pub fn ranges(&self) -> Vec<RangeInclusive<IpAddr>> {
        let mut ranges = Vec::new();
        for is_ipv6 in VERSIONS.into_iter().filter(|_| !self.is_too_complex()) {
            let steps = self.as_sources(is_ipv6).uncounted_steps(Field::Source);
            let spans = spans(&steps, last_address(is_ipv6)).map(|(_, span)| span.into_inner());
            ranges.extend(spans.map(|(first, last)| address_at(is_ipv6, first)..=address_at(is_ipv6, last)));
        }
        ranges
    }
}

impl fmt::Debug for AddressSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_too_complex() { f.write_str("TooComplex") } else { self.ranges().fmt(f) }
    }
}
