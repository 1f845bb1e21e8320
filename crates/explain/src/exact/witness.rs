//! One connection of a set.

use std::{net::IpAddr, ops::RangeInclusive};

use serval_calico::Protocol;

use super::{
    addresses::{VERSIONS, address_at, last_address, number_of, spans},
    diagram::Field,
    sets::ConnectionSet,
    traffic::{LAST_KIND, LAST_PORT, WITH_PORTS, icmp_port, kind_of},
};
use crate::{
    ConnectionArgs,
    packet::{EPHEMERAL_PORTS, icmp_answer, icmp_of},
};

/// Its addresses have the same IP version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SingleConnection {
    pub from: IpAddr,
    pub to: IpAddr,
    pub protocol: Protocol,
    /// Both are there for TCP, UDP and SCTP.
    pub port: Option<u16>,
    pub source_port: Option<u16>,
    /// The type and the code, for the ICMP of its IP version.
    pub icmp: Option<(u8, u8)>,
}

impl SingleConnection {
    /// What to ask `explain`.
    pub fn args(&self) -> ConnectionArgs {
        ConnectionArgs {
            from: self.from.to_string(),
            to: self.to.to_string(),
            port: self.port,
            protocol: self.protocol,
            source_port: self.source_port,
            icmp_type: self.icmp.map(|(kind, _)| kind),
            icmp_code: self.icmp.map_or(0, |(_, code)| code),
            ipv6: self.to.is_ipv6(),
            staged: false,
        }
    }
}

/// Addresses that a reader takes for a machine's: those for documentation first, and then unicast.
fn ordinary_addresses(is_ipv6: bool, field: Field) -> [RangeInclusive<u128>; 3] {
    let example = if field == Field::Source { 0xc633_6401 } else { 0xcb00_7101 };
    match is_ipv6 {
        false => [example..=example + 253, 0x0100_0001..=0x7eff_ffff, 0x8000_0001..=0xdfff_ffff],
        true => {
            let example = 0x2001_0db8 << 96 | example;
            [example..=example, (0x2000 << 112 | 1)..=0x4000 << 112, (0xfc00 << 112 | 1)..=0xff00 << 112]
        }
    }
}

impl ConnectionSet {
    /// False for a set that is too complex. A port that is not given counts as 0.
    pub fn contains(&self, connection: &SingleConnection) -> bool {
        let SingleConnection { from, to, protocol, port, source_port, icmp } = *connection;
        let icmp = icmp.filter(|_| !protocol.has_ports()).map(|(kind, code)| icmp_port(kind, code));
        let values = [
            (Field::Kind, kind_of(to.is_ipv6(), protocol)),
            (Field::Port, icmp.unwrap_or(port.unwrap_or(0).into())),
            (Field::SourcePort, source_port.unwrap_or(0).into()),
            (Field::Destination, number_of(to)),
            (Field::Source, number_of(from)),
        ];
        values.into_iter().fold(self.clone(), |set, (field, value)| set.follow(field, value)) == Self::all()
    }

    /// One of its connections, which is as ordinary as it can be. `None` if it is empty or too complex.
    pub fn witness(&self) -> Option<SingleConnection> {
        let mut rest = Some(self.clone()).filter(|set| !set.is_too_complex())?;
        let named = |is_ipv6| WITH_PORTS.into_iter().chain([icmp_of(is_ipv6)]).map(move |it| kind_of(is_ipv6, it));
        // `explain` takes neither the protocol 0, nor one version's ICMP over the other.
        let others = [2..=57, 59..=255, 258..=LAST_KIND];
        let kinds = VERSIONS.into_iter().flat_map(named).map(|kind| kind..=kind).chain(others);
        let kind = rest.pick(Field::Kind, LAST_KIND, kinds)?;
        let (is_ipv6, protocol) = (kind > 255, Protocol(kind as u8));

        let is_icmp = protocol == icmp_of(is_ipv6);
        let requests = (0..=u8::MAX).filter(|kind| is_icmp && icmp_answer(is_ipv6, *kind).is_some());
        let ports = requests.map(|kind| icmp_port(kind, 0)..=icmp_port(kind, u8::MAX));
        let port = rest.pick(Field::Port, LAST_PORT, ports.chain((!is_icmp).then_some(1..=LAST_PORT)))? as u16;
        let usual = (*EPHEMERAL_PORTS.start()).into()..=(*EPHEMERAL_PORTS.end()).into();
        let source_port = rest.pick(Field::SourcePort, LAST_PORT, [usual, 1..=LAST_PORT])? as u16;
        let [to, from] = [Field::Destination, Field::Source]
            .map(|field| rest.pick(field, last_address(is_ipv6), ordinary_addresses(is_ipv6, field)));
        Some(SingleConnection {
            from: address_at(is_ipv6, from?),
            to: address_at(is_ipv6, to?),
            protocol,
            port: protocol.has_ports().then_some(port),
            source_port: protocol.has_ports().then_some(source_port),
            icmp: is_icmp.then(|| port.to_be_bytes().into()),
        })
    }

    /// Chooses a value of `field` from the first of `preferred` that has one, and becomes what that leads to.
    fn pick(
        &mut self,
        field: Field,
        greatest: u128,
        preferred: impl IntoIterator<Item = RangeInclusive<u128>>,
    ) -> Option<u128> {
        let steps = self.uncounted_steps(field);
        let first_in = |wanted: RangeInclusive<u128>| {
            let mut starts = spans(&steps, greatest).map(|(_, span)| (*span.start().max(wanted.start()), span));
            starts.find(|(value, span)| span.contains(value) && wanted.contains(value)).map(|(value, _)| value)
        };
        let value = preferred.into_iter().chain([0..=greatest]).find_map(first_in)?;
        *self = self.follow(field, value);
        Some(value)
    }
}
