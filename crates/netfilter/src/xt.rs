//! iptables' matches and targets, which both of its back ends hand to the kernel as the same C structures.

use crate::{
    bytes::{address_at, port_at, u16_at, u32_at},
    ruleset::{Destination, EVERY_PORT, KernelAction, KernelRule, Ports},
};

/// In the flags of the TCP, UDP and SCTP matches.
const DESTINATION_PORTS: u8 = 2;
/// In the flags of a NAT range.
const MAPS_ADDRESSES: u32 = 1;
const MAPS_PORTS: u32 = 2;

/// A match or a target.
pub struct Extension<'a> {
    pub name: &'a [u8],
    pub revision: u32,
    pub data: &'a [u8],
}

impl Extension<'_> {
    pub fn add_as_match(&self, rule: &mut KernelRule) {
        if self.name == b"comment" {
            return rule.add_comment(self.data);
        }
        match self.destination_ports() {
            Some(ports) => rule.require(&ports.into_iter().map(Destination::ports).collect::<Vec<_>>()),
            None => rule.is_conditional = true,
        }
    }

    pub fn add_as_target(&self, rule: &mut KernelRule, ipv6: bool) {
        rule.action = match self.name {
            b"REJECT" => KernelAction::Drop,
            b"DNAT" | b"REDIRECT" | b"NETMAP" => self
                .translation(ipv6)
                .unwrap_or(KernelAction::Translate { to_address: None, to_ports: Some(EVERY_PORT) }),
            // A program decides, and it may accept.
            b"NFQUEUE" => {
                rule.is_conditional = true;
                KernelAction::Accept
            }
            _ => KernelAction::Continue,
        };
    }

    /// `None` unless the match passes only packets to these ports.
    fn destination_ports(&self) -> Option<Vec<Ports>> {
        let data = self.data;
        let range = |at| Some(vec![(u16_at(data, at)?, u16_at(data, at + 2)?)]);
        let has_flag = |at: usize| data.get(at).map(|flags| flags & DESTINATION_PORTS != 0);
        let has_wide_flag = |at| u32_at(data, at).map(|flags| flags & u32::from(DESTINATION_PORTS) != 0);
        match (self.name, self.revision) {
            // struct xt_tcp
            (b"tcp", 0) if !has_flag(11)? => range(4),
            // struct xt_udp
            (b"udp" | b"udplite", 0) if !has_flag(8)? => range(4),
            // struct xt_sctp_info
            (b"sctp", 0) if has_wide_flag(284)? && !has_wide_flag(288)? => range(0),
            (b"multiport", 1) => multiport(data),
            _ => None,
        }
    }

    fn translation(&self, ipv6: bool) -> Option<KernelAction> {
        // struct nf_nat_ipv4_multi_range_compat, else struct nf_nat_range or its extension.
        let [flags, first, last, ports] = if !ipv6 && self.revision == 0 { [4, 8, 12, 16] } else { [0, 4, 20, 36] };
        let flags = u32_at(self.data, flags)?;
        let address = address_at(self.data, first, ipv6)?;
        let is_one = flags & MAPS_ADDRESSES != 0 && address == address_at(self.data, last, ipv6)?;
        let ports = (port_at(self.data, ports)?, port_at(self.data, ports + 2)?);
        Some(KernelAction::Translate {
            to_address: (is_one && self.name != b"REDIRECT").then_some(address),
            to_ports: (flags & MAPS_PORTS != 0).then_some(ports),
        })
    }
}

/// `struct xt_multiport_v1`: which ports it looks at, a count, 15 ports, 15 marks of a range's start, and a negation.
fn multiport(data: &[u8]) -> Option<Vec<Ports>> {
    let (&[1, count @ ..=15], 0) = (data.get(..2)?, *data.get(47)?) else { return None };
    let mut indexes = 0..usize::from(count);
    let mut ranges = Vec::new();
    while let Some(first) = indexes.next() {
        let last = if *data.get(32 + first)? == 0 { first } else { indexes.next()? };
        ranges.push((u16_at(data, 2 + 2 * first)?, u16_at(data, 2 + 2 * last)?));
    }
    Some(ranges)
}
