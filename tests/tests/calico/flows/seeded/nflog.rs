//! What Felix's own NFLOG rules say of each packet.

use std::{net::IpAddr, os::fd::OwnedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, sockopt};

const PACKET: u16 = 4 << 8;
const CONFIGURE: u16 = PACKET | 1;
const REQUEST_WITH_ACK: u16 = 1 | 4;
/// Netlink's and netfilter's.
const HEADER_BYTES: usize = 16 + 4;
const PAYLOAD: u16 = 9;
const PREFIX: u16 = 10;
/// The agent puts so many rules before those of a preDNAT policy: for DHCP, IPv6's neighbours and SSH.
const SPARED_RULES: u32 = 11;

pub struct FelixLog(OwnedFd);

#[derive(Debug)]
pub struct LoggedPacket {
    /// Such as `API0|gnp/default.db`.
    pub prefix: String,
    pub from: IpAddr,
    pub to: IpAddr,
    /// `None` for ICMP.
    pub source_port: Option<u16>,
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn number_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_ne_bytes([bytes[at], bytes[at + 1]])
}

fn value_of(mut attributes: &[u8], kind: u16) -> &[u8] {
    while number_at(attributes, 2) != kind {
        attributes = &attributes[usize::from(number_at(attributes, 0)).next_multiple_of(4)..];
    }
    &attributes[4..number_at(attributes, 0).into()]
}

impl FelixLog {
    /// In the namespace of the calling thread, before Felix takes the groups for itself.
    pub fn open() -> Self {
        let socket =
            net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(netlink::NETFILTER));
        let socket = socket.unwrap();
        sockopt::set_socket_recv_buffer_size_force(&socket, 32 << 20).unwrap();
        // Binds the group, copies 128 bytes of each packet, and sends each by itself.
        let settings =
            [attribute(1, &[1]), attribute(2, &[0, 0, 0, 128, 2, 0]), attribute(5, &1u32.to_be_bytes())].concat();
        for group in [1, 2] {
            let length = ((HEADER_BYTES + settings.len()) as u32).to_ne_bytes();
            let [kind, flags] = [CONFIGURE, REQUEST_WITH_ACK].map(u16::to_ne_bytes);
            let request = [&length[..], &kind, &flags, &[0; 8], &[0, 0, 0, group], &settings].concat();
            net::send(&socket, &request, SendFlags::empty()).unwrap();
            let mut answer = [0; 256];
            net::recv(&socket, &mut answer, RecvFlags::empty()).unwrap();
            assert_eq!(answer[16..20], [0; 4], "the kernel refuses the group {group}");
        }
        Self(socket)
    }

    /// All since the last call, in order.
    pub fn take(&self) -> Vec<LoggedPacket> {
        let (mut packets, mut message) = (Vec::new(), [0; 4096]);
        loop {
            match net::recv(&self.0, &mut message, RecvFlags::DONTWAIT) {
                Err(rustix::io::Errno::AGAIN) => return packets,
                outcome => assert!(outcome.is_ok() && number_at(&message, 4) == PACKET, "{outcome:?}"),
            }
            let [prefix, ip] = [PREFIX, PAYLOAD].map(|kind| value_of(&message[HEADER_BYTES..], kind));
            let four = |at: usize| IpAddr::from(<[u8; 4]>::try_from(&ip[at..at + 4]).unwrap());
            let six = |at: usize| IpAddr::from(<[u8; 16]>::try_from(&ip[at..at + 16]).unwrap());
            let (protocol, from, to, rest) = match ip[0] >> 4 {
                4 => (ip[9], four(12), four(16), &ip[usize::from(ip[0] & 15) * 4..]),
                _ => (ip[6], six(8), six(24), &ip[40..]),
            };
            // Of ICMP, only echo requests are the test's.
            if [1, 58].contains(&protocol) && ![8, 128].contains(&rest[0]) {
                continue;
            }
            let source_port = [6, 17].contains(&protocol).then(|| u16::from_be_bytes([rest[0], rest[1]]));
            let prefix = str::from_utf8(prefix).unwrap().trim_end_matches('\0').to_owned();
            packets.push(LoggedPacket { prefix, from, to, source_port });
        }
    }
}

/// The step that has the last word by the prefixes of one connection, as a decision spells it. `early` names the
/// preDNAT policies.
pub fn last_word(prefixes: &[&str], early: &[String]) -> String {
    let first = |action| prefixes.iter().find(|prefix| prefix.starts_with(action));
    let Some(prefix) = first('D').or(first('A')) else { return "unfiltered".to_owned() };
    let (code, name) = prefix.split_once('|').unwrap_or((prefix, ""));
    let egress = if &code[2..3] == "E" { "egress " } else { "" };
    match (&code[..2], code[3..].parse::<u32>().map(|index| index + 1), name.trim_start_matches("gnp/")) {
        ("AP", _, "Serval.essentials") => "failsafe".to_owned(),
        ("AP", _, "Serval.forwarded") => "unfiltered".to_owned(),
        ("DP", _, "Serval.forwarded") => "the host is closed to forwarded traffic".to_owned(),
        ("AP" | "DP", Ok(rule), policy) => {
            let added = if early.iter().any(|name| name == policy) { SPARED_RULES } else { 0 };
            format!("{policy}, {egress}rule {}", rule - added)
        }
        ("DP", Err(_), tier) => format!("end of tier {tier}"),
        (_, Ok(rule), profile) => format!("profile {profile}, rule {rule}"),
        _ => "no policy or profile allows it".to_owned(),
    }
}
