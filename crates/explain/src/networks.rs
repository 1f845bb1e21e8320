//! Finds what has an address, or a part of a network.

use std::collections::BTreeSet;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

/// All addresses of one IP version.
pub(crate) fn everywhere(is_ipv6: bool) -> IpNet {
    if is_ipv6 { Ipv6Net::default().into() } else { Ipv4Net::default().into() }
}

/// Networks, each with a value. A network may be in it many times.
#[derive(Debug, Default)]
pub(crate) struct NetworkIndex<T> {
    /// Sorted, so that the parts of a network follow it.
    entries: Vec<(IpNet, T)>,
    /// The prefixes' lengths that occur, the longest first.
    lengths: Vec<u8>,
}

impl<T: Ord> NetworkIndex<T> {
    pub(crate) fn new(mut entries: Vec<(IpNet, T)>) -> Self {
        entries.iter_mut().for_each(|(network, _)| *network = network.trunc());
        entries.sort_unstable();
        entries.dedup();
        entries.shrink_to_fit();
        let mut lengths = BTreeSet::new();
        lengths.extend(entries.iter().map(|(network, _)| network.prefix_len()));
        Self { entries, lengths: lengths.into_iter().rev().collect() }
    }

    /// The entries of each network that has all of `network`, the narrowest first. Some of the lists are empty.
    fn wider(&self, network: IpNet) -> impl Iterator<Item = &[(IpNet, T)]> {
        let lengths = self.lengths.iter().filter(move |length| **length <= network.prefix_len());
        lengths.filter_map(move |length| IpNet::new(network.addr(), *length).ok()).map(|wider| {
            let wider = wider.trunc();
            let rest = &self.entries[self.entries.partition_point(|(listed, _)| *listed < wider)..];
            &rest[..rest.iter().take_while(|(listed, _)| *listed == wider).count()]
        })
    }

    /// The values of the networks that have all of `network`.
    pub(crate) fn holding(&self, network: IpNet) -> impl Iterator<Item = &T> {
        self.wider(network).flatten().map(|(_, value)| value)
    }

    /// Those of the narrowest such network alone.
    pub(crate) fn narrowest(&self, network: IpNet) -> impl Iterator<Item = &T> {
        self.wider(network).find(|entries| !entries.is_empty()).into_iter().flatten().map(|(_, value)| value)
    }

    pub(crate) fn entries(&self) -> &[(IpNet, T)] {
        &self.entries
    }

    pub(crate) fn networks_where(&self, is_wanted: impl Fn(&T) -> bool) -> impl Iterator<Item = IpNet> {
        self.entries.iter().filter(move |(_, value)| is_wanted(value)).map(|(network, _)| *network)
    }

    /// The values of the networks that are a part of `network`, and not all of it.
    pub(crate) fn inside(&self, network: IpNet) -> impl Iterator<Item = &T> {
        let network = network.trunc();
        let first = self.entries.partition_point(|(listed, _)| *listed <= network);
        self.entries[first..].iter().take_while(move |(listed, _)| network.contains(listed)).map(|(_, value)| value)
    }
}

#[test]
fn a_network_is_held_by_wider_ones_and_has_narrower_ones_inside() {
    let all = ["0.0.0.0/0", "10.0.0.0/8", "10.0.0.0/32", "10.0.0.9/24", "10.0.1.0/32", "11.0.0.0/8", "::/0", "::1/128"];
    let index = NetworkIndex::new(all.map(|text| (text.parse().unwrap(), text)).into());
    let holding = |text: &str| Vec::from_iter(index.holding(text.parse().unwrap()).copied());
    let inside = |text: &str| Vec::from_iter(index.inside(text.parse().unwrap()).copied());
    assert_eq!(holding("10.0.0.0/32"), ["10.0.0.0/32", "10.0.0.9/24", "10.0.0.0/8", "0.0.0.0/0"]);
    assert_eq!(holding("10.0.0.0/23"), ["10.0.0.0/8", "0.0.0.0/0"]);
    assert_eq!(holding("::2/128"), ["::/0"]);
    assert_eq!(inside("10.0.0.0/8"), ["10.0.0.9/24", "10.0.0.0/32", "10.0.1.0/32"]);
    assert_eq!((inside("10.0.0.0/32").len(), inside("0.0.0.0/0").len()), (0, 5));
}
