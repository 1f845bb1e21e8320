//! The operations on sets, against plain lists of their connections.

use std::net::IpAddr;

use fastrand::Rng;
use serval_calico::Protocol;

use crate::exact::*;

/// With the least and the greatest of each version.
const ADDRESSES: [&str; 10] = [
    "0.0.0.0",
    "0.0.0.1",
    "10.0.0.3",
    "10.0.0.4",
    "255.255.255.255",
    "::",
    "::a00:3",
    "8000::",
    "8000::1",
    "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff",
];
const PORTS: [u16; 4] = [0, 79, 80, 65535];

fn tcp(from: IpAddr, to: IpAddr, port: u16) -> SingleConnection {
    SingleConnection { from, to, protocol: Protocol::TCP, port: Some(port), source_port: Some(40000), icmp: None }
}

#[test]
fn sets_with_the_same_connections_are_equal_even_after_unused_nodes_are_collected() {
    let space = ConnectionSpace::new(AnalysisBudget { nodes: 8000, ..AnalysisBudget::default() });
    let addresses = ADDRESSES.map(|text| text.parse::<IpAddr>().unwrap());
    let pairs = addresses.into_iter().flat_map(|from| addresses.map(|to| (from, to)));
    let pairs = pairs.filter(|(from, to)| from.is_ipv6() == to.is_ipv6());
    let all = Vec::from_iter(pairs.flat_map(|(from, to)| PORTS.map(|port| tcp(from, to, port))));
    let single = |it: &SingleConnection| {
        let ends = space.from(&space.addresses([it.from])).intersection(&space.to(&space.addresses([it.to])));
        space.ports(it.port.unwrap()..=it.port.unwrap()).intersection(&ends)
    };
    let singles = Vec::from_iter(all.iter().map(single));
    let of = |members: &[bool]| {
        ConnectionSet::union_of(singles.iter().zip(members).filter(|it| *it.1).map(|it| it.0.clone()))
    };
    let mut random = Rng::with_seed(1);
    for _ in 0..12 {
        let [a, b] = [2, 9].map(|rarity| Vec::from_iter(all.iter().map(|_| random.u8(..rarity) == 0)));
        let (first, second) = (of(&a), of(&b));
        let combined = |combine: fn(bool, bool) -> bool| Vec::from_iter(a.iter().zip(&b).map(|(a, b)| combine(*a, *b)));
        for (set, members) in [
            (first.union(&second), combined(|a, b| a || b)),
            (first.intersection(&second), combined(|a, b| a && b)),
            (second.complement().intersection(&first), combined(|a, b| a && !b)),
        ] {
            assert!(set == of(&members) && !set.is_too_complex());
            assert_eq!(Vec::from_iter(all.iter().map(|it| set.contains(it))), members);
            let listed = || all.iter().zip(&members).filter(|it| *it.1).map(|it| it.0);
            assert_eq!(set.sources(), space.addresses(listed().map(|it| it.from)));
            assert_eq!(set.destinations(), space.addresses(listed().map(|it| it.to)));
        }
    }
}

#[test]
fn large_sets_that_are_alike_are_placed_as_plain_unions_would() {
    let space = ConnectionSpace::default();
    let address = |number: u32| IpAddr::from(number.to_be_bytes());
    let large = [3, 5].map(|step| space.to(&space.addresses((0..1200).map(|number| address(number * step)))));
    let sets = Vec::from_iter((0..6).map(|sender: u32| {
        let own = space.to(&space.addresses([address(sender)])).intersection(&space.ports(80..=80));
        let set = large.get(sender as usize % 3).map_or(own.clone(), |large| large.symmetric_difference(&own));
        (set, space.from(&space.addresses([address(sender)])))
    }));
    let plain = ConnectionSet::union_of(sets.iter().map(|(set, place)| set.intersection(place)));
    assert!(ConnectionSet::placed(sets) == plain && !plain.is_too_complex());
}

#[test]
fn ranges_are_merged_and_a_type_of_icmp_is_no_port() {
    let space = ConnectionSpace::default();
    let networks = ["10.0.1.0/24", "10.0.0.0/24", "10.0.0.7/32", "8000::/1", "::/1"].map(|text| text.parse().unwrap());
    let addresses = space.networks(networks);
    assert_eq!(format!("{addresses:?}"), format!("[10.0.0.0..=10.0.1.255, ::..={}]", ADDRESSES[9]));

    let set = space.ports(2048..=2303).union(&space.icmp(false, 8, None)).intersection(&space.version(false));
    let blocks = Vec::from_iter(set.blocks().unwrap().into_iter().map(|block| (block.protocols, block.ports)));
    let ports = BlockPorts::Ports { to: vec![2048..=2303], from: vec![0..=65535] };
    assert_eq!(
        blocks,
        [(vec![1..=1], BlockPorts::Icmp(vec![(8, 0)..=(8, 255)])), (vec![6..=6, 17..=17, 132..=132], ports)]
    );
    let example = tcp("198.51.100.1".parse().unwrap(), "203.0.113.1".parse().unwrap(), 2048);
    assert_eq!(set.witness(), Some(SingleConnection { source_port: Some(32768), ..example }));
}

#[test]
fn a_set_that_passes_the_budget_is_never_taken_for_an_empty_one() {
    for budget in [AnalysisBudget { steps: 500, nodes: 1 << 20 }, AnalysisBudget { steps: 1 << 30, nodes: 500 }] {
        let space = ConnectionSpace::new(budget);
        let small = space.ports(80..=80);
        let large = space.addresses((0..1000).map(|number: u32| IpAddr::from((number * 3).to_be_bytes())));
        let set = space.from(&large).intersection(&small).complement();
        assert!(large.is_too_complex() && set.is_too_complex() && !set.is_empty());
        assert_eq!((set.witness(), set.blocks()), (None, Err(TooComplex)));
    }
}
