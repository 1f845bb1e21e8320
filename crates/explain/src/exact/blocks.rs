//! Lists a set as ranges.

use std::{fmt, ops::RangeInclusive};

use serval_calico::Protocol;

use super::{
    addresses::{AddressSet, VERSIONS, last_address, spans},
    diagram::{Field, TooComplex},
    memo::grouped,
    sets::ConnectionSet,
    traffic::{LAST_KIND, LAST_PORT},
};
use crate::packet::icmp_of;

/// What a block counts as, so that the budget also bounds the memory of a list.
const STEPS_FOR_A_BLOCK: u64 = 256;

/// Every combination of some protocols, ports and addresses. Each list is in order, and no two of its ranges touch.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ConnectionBlock {
    pub is_ipv6: bool,
    pub protocols: Vec<RangeInclusive<u8>>,
    pub ports: BlockPorts,
    /// These two have only addresses of the block's version.
    pub from: AddressSet,
    pub to: AddressSet,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum BlockPorts {
    /// Every port, type and code.
    Any,
    /// For TCP, UDP and SCTP.
    Ports { to: Vec<RangeInclusive<u16>>, from: Vec<RangeInclusive<u16>> },
    /// Each range runs from one type and code to another.
    Icmp(Vec<RangeInclusive<(u8, u8)>>),
}

type Spans = Vec<RangeInclusive<u128>>;

fn narrowed<T>(spans: &Spans, narrow: impl Fn(u128) -> T) -> Vec<RangeInclusive<T>> {
    spans.iter().map(|span| narrow(*span.start())..=narrow(*span.end())).collect()
}

impl ConnectionSet {
    /// No two overlap, and equal sets give equal lists. Protocols that go on alike share their blocks, and so do ports.
    pub fn blocks(&self) -> Result<Vec<ConnectionBlock>, TooComplex> {
        let (kinds, mut blocks) = (self.steps(Field::Kind)?, Vec::new());
        for is_ipv6 in VERSIONS {
            let first = u128::from(is_ipv6) << 8;
            let icmp = u128::from(icmp_of(is_ipv6).0);
            let clipped =
                spans(&kinds, LAST_KIND).filter(|(_, span)| *span.end() >= first && *span.start() < first + 256);
            let own =
                clipped.map(|(set, span)| (set, span.start().saturating_sub(first)..=(span.end() - first).min(255)));
            // A type of ICMP may look like a range of ports. No protocol next to it has any.
            let apart =
                own.map(|(set, span)| ((*span.start() == icmp && *span.end() == icmp && set.tests_ports(), set), span));
            for ((_, set), protocols) in grouped(apart) {
                set.list_ports(is_ipv6, &narrowed(&protocols, |number| number as u8), &mut blocks)?;
            }
        }
        Ok(blocks)
    }

    fn tests_ports(&self) -> bool {
        self.follow(Field::Port, 0) != *self
    }

    fn parts(&self, field: Field, greatest: u128) -> Result<Vec<(Self, Spans)>, TooComplex> {
        Ok(grouped(spans(&self.steps(field)?, greatest)))
    }

    fn list_ports(
        &self,
        is_ipv6: bool,
        protocols: &[RangeInclusive<u8>],
        blocks: &mut Vec<ConnectionBlock>,
    ) -> Result<(), TooComplex> {
        let as_ports = |spans: &Spans| narrowed(spans, |port| port as u16);
        for (set, to) in self.parts(Field::Port, LAST_PORT)? {
            for (set, from) in set.parts(Field::SourcePort, LAST_PORT)? {
                let ports = match Protocol(*protocols[0].start()).has_ports() {
                    _ if [&to, &from].iter().all(|spans| spans[0] == (0..=LAST_PORT)) => BlockPorts::Any,
                    true => BlockPorts::Ports { to: as_ports(&to), from: as_ports(&from) },
                    false => BlockPorts::Icmp(narrowed(&to, |port| (port as u16).to_be_bytes().into())),
                };
                for (sources, destinations) in set.parts(Field::Destination, last_address(is_ipv6))? {
                    self.spend(STEPS_FOR_A_BLOCK + (to.len() + from.len()) as u64)?;
                    let destinations = set
                        .space()
                        .map_or(Self::all(), |it| it.within(Field::Source, last_address(is_ipv6), destinations));
                    if destinations.is_too_complex() {
                        return Err(TooComplex);
                    }
                    blocks.push(ConnectionBlock {
                        is_ipv6,
                        protocols: protocols.to_vec(),
                        ports: ports.clone(),
                        from: AddressSet::of_sources(is_ipv6, sources),
                        to: AddressSet::of_sources(is_ipv6, destinations),
                    });
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for ConnectionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.blocks().fmt(f)
    }
}
