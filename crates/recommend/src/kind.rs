//! A kind of flow: what a rule says of it.

use std::{fmt, sync::Arc};

use ipnet::IpNet;
use serval_calico::Protocol;
use serval_flows::{FlowKey, FlowPorts};

use crate::{roles::HostRole, selectors::PodIdentity};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FlowKind {
    pub(crate) way: HostPassage,
    pub(crate) service: IpService,
    pub(crate) peer: OtherEnd,
}

/// How a connection passes a host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum HostPassage {
    In,
    Out,
    /// Forwarded to this network behind the host, which is mostly that of its containers.
    ToInner(IpNet),
    FromInner(IpNet),
}

/// A protocol with its ports, as a rule can spell them. One port is a range too, and ICMP's code is 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct IpService {
    pub(crate) protocol: Protocol,
    pub(crate) ports: FlowPorts,
}

/// The end of a connection that is neither the host nor behind it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum OtherEnd {
    Hosts(Arc<HostRole>),
    Pod(Arc<PodIdentity>),
    Network(IpNet),
}

impl HostPassage {
    /// Whether the other end began the connection.
    pub(crate) fn is_inbound(self) -> bool {
        matches!(self, Self::In | Self::ToInner(_))
    }

    pub(crate) fn inner(self) -> Option<IpNet> {
        if let Self::ToInner(inner) | Self::FromInner(inner) = self { Some(inner) } else { None }
    }

    /// The word before the other end's name.
    pub(crate) fn preposition(self) -> &'static str {
        if self.is_inbound() { "from" } else { "to" }
    }
}

impl IpService {
    /// After the host's translation, which is where rules see it. `None` if Calico would refuse a rule for it.
    pub(crate) fn of(key: &FlowKey) -> Option<Self> {
        let is_ipv6 = key.from.addr().is_ipv6();
        let mut ends = [key.to.addr()].into_iter().chain(key.translated.map(|to| to.ip()));
        let other_icmp = if is_ipv6 { Protocol::ICMP } else { Protocol::ICMPV6 };
        if ends.any(|end| end.is_ipv6() != is_ipv6) || [Protocol(0), other_icmp].contains(&key.protocol) {
            return None;
        }
        let ports = match key.ports {
            ports if key.protocol.has_ports() => {
                let translated = key.translated.map(|to| to.port()).filter(|port| *port > 0);
                let (first, last) = translated.map(|port| (port, port)).or(ports.range())?;
                (1..=last).contains(&first).then_some(FlowPorts::Range(first, last))?
            }
            FlowPorts::Icmp { kind, .. } if key.protocol.is_icmp() => {
                (kind < u8::MAX).then_some(FlowPorts::Icmp { kind, code: 0 })?
            }
            _ => FlowPorts::None,
        };
        Some(Self { protocol: key.protocol, ports })
    }

    pub(crate) fn is_ping(self) -> bool {
        let request = if self.protocol == Protocol::ICMP { 8 } else { 128 };
        self.ports == FlowPorts::Icmp { kind: request, code: 0 }
    }
}

impl fmt::Display for IpService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protocol = self.protocol;
        match self.ports {
            FlowPorts::Icmp { .. } if self.is_ping() => write!(f, "{protocol} ping"),
            FlowPorts::Icmp { kind, .. } => write!(f, "{protocol} type {kind}"),
            FlowPorts::Range(first, last) if first < last => write!(f, "{protocol} {first}-{last}"),
            FlowPorts::Range(port, _) | FlowPorts::One(port) => write!(f, "{protocol} {port}"),
            FlowPorts::None => write!(f, "{protocol}"),
        }
    }
}
