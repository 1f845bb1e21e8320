//! Whether a recorded flow is among the connections of a row. It makes no set, so flows spend no budget.

use std::{collections::HashMap, net::IpAddr, ops::RangeInclusive, rc::Rc};

use ipnet::IpNet;
use serval_explain::exact::AddressSet;
use serval_flows::{FlowDirection, FlowKey, FlowPorts};

use super::changes::ChangeDirection;
use crate::wording::TrafficPart;

/// A flow does not record its source port. Linux picks it from these.
const USUAL_SOURCE_PORTS: (u16, u16) = (32768, 60999);

/// How many of the connections that a flow may stand for are meant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FlowShare {
    None,
    Some,
    All,
}

/// Merged ranges of addresses, in order.
pub(super) type AddressRanges = Rc<[(IpAddr, IpAddr)]>;

/// Connections as one host would record them.
pub(super) struct FlowPattern {
    pub direction: ChangeDirection,
    pub traffic: Vec<TrafficPart>,
    pub from: AddressRanges,
    pub to: AddressRanges,
}

/// Many rows have the same addresses.
#[derive(Default)]
pub(super) struct KnownRanges(HashMap<AddressSet, AddressRanges>);

impl KnownRanges {
    pub fn of(&mut self, set: &AddressSet) -> AddressRanges {
        let list = || set.ranges().into_iter().map(RangeInclusive::into_inner).collect();
        self.0.entry(set.clone()).or_insert_with(list).clone()
    }
}

/// `ranges` are merged and in order.
fn share<T: Ord + Copy>(ranges: &[(T, T)], (first, last): (T, T)) -> FlowShare {
    match ranges.get(ranges.partition_point(|range| range.1 < first)) {
        Some(range) if range.0 <= first && last <= range.1 => FlowShare::All,
        Some(range) if range.0 <= last => FlowShare::Some,
        _ => FlowShare::None,
    }
}

/// `None` is any, for both.
fn share_of_any<T: Ord + Copy>(ranges: &Option<Vec<(T, T)>>, own: Option<(T, T)>) -> FlowShare {
    ranges.as_ref().map_or(FlowShare::All, |ranges| own.map_or(FlowShare::Some, |own| share(ranges, own)))
}

fn share_of_traffic(part: &TrafficPart, key: &FlowKey) -> FlowShare {
    if (part.ip_version == 6) != key.to.addr().is_ipv6() {
        return FlowShare::None;
    }
    let icmp = if let FlowPorts::Icmp { kind, code } = key.ports { Some(((kind, code), (kind, code))) } else { None };
    // A program may have chosen any other source port.
    let source_ports = share_of_any(&part.source_ports, Some(USUAL_SOURCE_PORTS)).max(FlowShare::Some);
    (share(&part.protocols, (key.protocol.0, key.protocol.0)))
        .min(share_of_any(&part.ports, key.ports.range()))
        .min(share_of_any(&part.icmp, icmp))
        .min(source_ports)
}

impl FlowPattern {
    pub fn share_of(&self, key: &FlowKey) -> FlowShare {
        let translated = key.translated.map(|to| FlowKey {
            to: to.ip().into(),
            ports: if key.protocol.has_ports() { FlowPorts::One(to.port()) } else { key.ports },
            ..*key
        });
        match (self.direction, key.direction, &translated) {
            (ChangeDirection::Inbound, FlowDirection::In, None)
            | (ChangeDirection::Routed, FlowDirection::Forward, None)
            | (ChangeDirection::Forwarded, FlowDirection::In | FlowDirection::Forward, Some(_)) => {
                self.share_as_is(key)
            }
            (ChangeDirection::Outbound, FlowDirection::Out, _) => self.share_as_is(translated.as_ref().unwrap_or(key)),
            // The host may no longer report that NAT rule. A preDNAT policy sees the packet otherwise.
            (ChangeDirection::Inbound, FlowDirection::In, Some(translated))
            | (ChangeDirection::Routed, FlowDirection::Forward, Some(translated)) => {
                self.share_as_is(translated).min(FlowShare::Some)
            }
            _ => FlowShare::None,
        }
    }

    fn share_as_is(&self, key: &FlowKey) -> FlowShare {
        let ends = |network: IpNet| (network.network(), network.broadcast());
        match self.traffic.iter().map(|part| share_of_traffic(part, key)).max() {
            None | Some(FlowShare::None) => FlowShare::None,
            Some(traffic) => traffic.min(share(&self.from, ends(key.from))).min(share(&self.to, ends(key.to))),
        }
    }
}
