//! Lists of address ranges. Each list is in order, with IPv4 first, and none of its ranges touch.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;
use serde::{Serialize, Serializer};

/// The first and the last address, which are of one IP version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct AddressSpan(pub IpAddr, pub IpAddr);

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// `None` past either end of the address's version.
fn moved(address: IpAddr, by: i8) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(address) => Ipv4Addr::from_bits(address.to_bits().checked_add_signed(by.into())?).into(),
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits().checked_add_signed(by.into())?).into(),
    })
}

impl AddressSpan {
    /// All of IPv4, and all of IPv6.
    pub const VERSIONS: [Self; 2] = [
        Self(IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V4(Ipv4Addr::BROADCAST)),
        Self(IpAddr::V6(Ipv6Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::from_bits(u128::MAX))),
    ];

    /// It is one short for all of IPv6.
    pub fn size(self) -> u128 {
        (number(self.1) - number(self.0)).saturating_add(1)
    }

    /// What lies between this and a later one of the same version.
    pub fn gap_to(self, later: Self) -> Option<Self> {
        Some(Self(moved(self.1, 1)?, moved(later.0, -1)?)).filter(|_| self.0.is_ipv6() == later.0.is_ipv6())
    }

    /// Whether one of `spans` has all of it.
    pub fn is_within(self, spans: &[Self]) -> bool {
        spans.get(spans.partition_point(|span| span.1 < self.1)).is_some_and(|span| span.0 <= self.0)
    }
}

impl From<IpNet> for AddressSpan {
    fn from(network: IpNet) -> Self {
        Self(network.network(), network.broadcast())
    }
}

/// An address, a CIDR, or the first and the last address with a hyphen between them.
impl fmt::Display for AddressSpan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host_bits = (number(self.0) ^ number(self.1)).checked_ilog2().map_or(0, |highest| highest as u8 + 1);
        match IpNet::new(self.0, IpNet::from(self.0).max_prefix_len() - host_bits) {
            _ if host_bits == 0 => self.0.fmt(f),
            Ok(network) if Self::from(network) == *self => network.fmt(f),
            _ => write!(f, "{}-{}", self.0, self.1),
        }
    }
}

impl Serialize for AddressSpan {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Makes a list out of any ranges.
pub(crate) fn merged(spans: impl IntoIterator<Item = AddressSpan>) -> Vec<AddressSpan> {
    let mut spans = Vec::from_iter(spans);
    spans.sort_unstable();
    spans.dedup_by(|later, earlier| {
        let touches = later.0 <= earlier.1 || moved(earlier.1, 1) == Some(later.0);
        if touches {
            earlier.1 = earlier.1.max(later.1);
        }
        touches
    });
    spans
}

pub(crate) fn without(spans: &[AddressSpan], holes: &[AddressSpan]) -> Vec<AddressSpan> {
    let mut left = Vec::new();
    for &AddressSpan(first, last) in spans {
        let mut next = Some(first);
        for hole in holes[holes.partition_point(|hole| hole.1 < first)..].iter().take_while(|hole| hole.0 <= last) {
            left.extend(next.zip(moved(hole.0, -1)).map(|(from, to)| AddressSpan(from, to)).filter(|it| it.0 <= it.1));
            next = moved(hole.1, 1);
        }
        left.extend(next.filter(|next| *next <= last).map(|next| AddressSpan(next, last)));
    }
    left
}

#[test]
fn ranges_are_merged_cut_and_spelled_up_to_the_ends_of_each_version() {
    let list = |texts: &str| merged(texts.split(' ').map(|text| text.parse::<IpNet>().unwrap().into()));
    let spelled = |spans: Vec<AddressSpan>| Vec::from_iter(spans.iter().map(ToString::to_string)).join(" ");
    let ends = list("::/128 255.255.255.255/32 0.0.0.0/32 10.0.0.0/9 10.128.0.0/9 10.1.0.0/16 8000::/1");
    assert_eq!(spelled(ends.clone()), "0.0.0.0 10.0.0.0/8 255.255.255.255 :: 8000::/1");
    let rest = "0.0.0.1-9.255.255.255 11.0.0.0-255.255.255.254 ::1-7fff:ffff:ffff:ffff:ffff:ffff:ffff:ffff";
    assert_eq!(spelled(without(&AddressSpan::VERSIONS, &ends)), rest);
    assert_eq!(spelled(merged([without(&AddressSpan::VERSIONS, &ends), ends].concat())), "0.0.0.0/0 ::/0");
}
