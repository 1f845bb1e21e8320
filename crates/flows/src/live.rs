//! The connections that a host has now, as `serval-agent netfilter` lists and ends them for the agent.

use std::net::{Ipv4Addr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serval_calico::Protocol;

use crate::{FlowBreadth, FlowDirection, FlowKey, FlowPorts, encoding::ProtocolNumber};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LiveConnection {
    pub first: FirstPacket,
    pub start: ConnectionStart,
    /// The source that a NAT rule of the host gave it.
    pub masqueraded: Option<SocketAddr>,
    /// `None` for a socket that the kernel does not track.
    pub tracked: Option<TrackingId>,
    /// False before it has been answered, and once both ends have closed it.
    pub is_open: bool,
}

/// The first packet that the kernel saw of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct FirstPacket {
    pub direction: FlowDirection,
    #[serde(with = "ProtocolNumber")]
    pub protocol: Protocol,
    /// For ICMP, the port is the identifier.
    pub from: SocketAddr,
    /// As the sender addressed it. For ICMP, the port is the type and the code.
    pub to: SocketAddr,
    /// Where a NAT rule of the host sent it instead.
    pub translated: Option<SocketAddr>,
    /// If an `ip rule` takes the way to an end out of the main table of routes, as a VPN's does: the host's address on that way.
    pub detour: Option<Ipv4Addr>,
}

/// What is known of who opened a connection.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ConnectionStart {
    /// The sender of the first packet.
    BySender,
    /// The kernel missed the handshake, and the host's sockets show that it was the other end.
    ByReceiver,
    /// The kernel missed the handshake.
    Unknown,
    /// It belongs to another connection, as FTP's data does, and passes the firewall for that one's sake.
    Related(Box<FirstPacket>),
}

/// Tells an entry of connection tracking from any other with the same addresses and ports.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TrackingId {
    pub zone: u16,
    pub id: u32,
}

/// Which connections to list.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ConnectionFilter {
    /// Only those with an end in one of these.
    pub networks: Option<Vec<IpNet>>,
    /// The inodes of sockets whose outgoing connections are left out.
    pub spared_sockets: Vec<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EndOrder {
    pub connection: LiveConnection,
    /// Whether to keep its later packets from passing as the first of another connection.
    pub bars: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct EndOutcome {
    /// Those that were open.
    pub ended: u64,
    /// Why some could not be barred.
    pub unbarred: Option<String>,
}

impl FirstPacket {
    /// Where it arrives.
    pub fn target(&self) -> SocketAddr {
        self.translated.unwrap_or(self.to)
    }

    /// What it would have been if the other end had spoken first.
    pub fn reversed(&self) -> Self {
        let direction = match self.direction {
            FlowDirection::In => FlowDirection::Out,
            FlowDirection::Out => FlowDirection::In,
            FlowDirection::Forward => FlowDirection::Forward,
        };
        Self { direction, from: self.target(), to: self.from, translated: None, ..*self }
    }

    pub fn flow(&self) -> FlowKey {
        let [kind, code] = self.to.port().to_be_bytes();
        let ports = match self.protocol {
            protocol if protocol.has_ports() => FlowPorts::One(self.to.port()),
            protocol if protocol.is_icmp() => FlowPorts::Icmp { kind, code },
            _ => FlowPorts::None,
        };
        FlowKey {
            direction: self.direction,
            protocol: self.protocol,
            from: self.from.ip().into(),
            to: self.to.ip().into(),
            ports,
            translated: self.translated,
            allowed: true,
            breadth: FlowBreadth::Single,
        }
    }
}

/// Whether it is in the range from which systems choose a client's port by default.
pub fn is_client_port(port: u16) -> bool {
    port >= 32768
}
