//! Connections at both ends of each range of an answer, and just outside of those.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fastrand::Rng;
use serval_audit::wording::{ConnectionRow, TrafficPart};
use serval_calico::Protocol;
use serval_explain::exact::{AddressSet, SingleConnection};

use super::network::{can_send, icmp, is_usable, own_address};
use crate::explaining::network::{PORTS, STRANGERS};

/// The values of one field, by their numbers.
struct FieldValues {
    /// The first and the last of each range, and their neighbours outside of it.
    edges: Vec<u128>,
    /// What the field may be while another is at an edge.
    inside: Vec<u128>,
}

impl FieldValues {
    /// `usual` stands in for ends that cannot be sent.
    fn new(ranges: &[(u128, u128)], usual: &[u128], can_be_sent: impl Fn(u128) -> bool) -> Self {
        let around = |&(first, last): &(u128, u128)| [first.saturating_sub(1), first, last, last.saturating_add(1)];
        let edges = ranges.iter().flat_map(around).chain(usual.iter().copied());
        let edges = Vec::from_iter(edges.filter(|it| can_be_sent(*it)));
        let is_inside = |value: &u128| ranges.iter().any(|(first, last)| (first..=last).contains(&value));
        Self { inside: edges.iter().copied().filter(is_inside).collect(), edges }
    }

    fn of_ports(ranges: &Option<Vec<(u16, u16)>>, usual: u16) -> Self {
        let Some(ranges) = ranges else { return Self { edges: Vec::new(), inside: vec![usual.into()] } };
        let ranges = Vec::from_iter(ranges.iter().map(|&(first, last)| (first.into(), last.into())));
        Self::new(&ranges, &[1], |port| (1..=0xffff).contains(&port))
    }
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn address(number: u128, is_ipv6: bool) -> Option<IpAddr> {
    if is_ipv6 { Some(Ipv6Addr::from(number).into()) } else { Some(Ipv4Addr::from(u32::try_from(number).ok()?).into()) }
}

/// Of ICMP, it is a ping.
pub fn probe(peer: IpAddr, is_inbound: bool, protocol: Protocol, [port, source_port]: [u16; 2]) -> SingleConnection {
    let own = own_address(peer.is_ipv6());
    let (from, to) = if is_inbound { (peer, own) } else { (own, peer) };
    let [port, source_port] = [port, source_port].map(|port| protocol.has_ports().then_some(port));
    let icmp = protocol.is_icmp().then_some((if peer.is_ipv6() { 128 } else { 8 }, 0));
    SingleConnection { from, to, protocol, port, source_port, icmp }
}

pub fn of_row(row: &ConnectionRow, is_inbound: bool, random: &mut Rng) -> Vec<SingleConnection> {
    let peers = if is_inbound { &row.from.set } else { &row.to.set };
    row.traffic.parts.iter().flat_map(|part| of_part(part, peers, is_inbound, random)).collect()
}

fn of_part(part: &TrafficPart, peers: &AddressSet, is_inbound: bool, random: &mut Rng) -> Vec<SingleConnection> {
    let is_ipv6 = part.ip_version == 6;
    let protocols = Vec::from_iter(part.protocols.iter().map(|&(first, last)| (first.into(), last.into())));
    let peers = peers.ranges().into_iter().filter(|range| range.start().is_ipv6() == is_ipv6);
    let peers = Vec::from_iter(peers.map(|range| (number(*range.start()), number(*range.end()))));
    let stranger = STRANGERS[0].addresses()[usize::from(is_ipv6)];
    let fields = [
        FieldValues::new(&protocols, &[icmp(is_ipv6).0.into()], |number| {
            u8::try_from(number).is_ok_and(|number| can_send(Protocol(number), is_ipv6))
        }),
        FieldValues::of_ports(&part.ports, PORTS[0]),
        FieldValues::of_ports(&part.source_ports, 40_000),
        FieldValues::new(&peers, &[number(stranger)], |number| address(number, is_ipv6).is_some_and(is_usable)),
    ];
    let edges = fields.iter().enumerate().flat_map(|(at, field)| field.edges.iter().map(move |edge| (at, *edge)));
    let at_edge = |(at, edge)| {
        let mut values = fields.each_ref().map(|field| random.choice(&field.inside).copied());
        values[at] = Some(edge);
        let [protocol, port, source_port, peer] = values;
        let ports = [port? as u16, source_port? as u16];
        Some(probe(address(peer?, is_ipv6)?, is_inbound, Protocol(protocol? as u8), ports))
    };
    edges.filter_map(at_edge).collect()
}
