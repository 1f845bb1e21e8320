//! Follows the expressions of one nf_tables rule, to find its conditions and what it does.
//!
//! An expression that is not understood makes the rule conditional, and narrows nothing. So the result covers at least
//! the packets that the kernel's rule matches.

use std::{collections::BTreeSet, io};

use super::{
    message::{IPV4, IPV6},
    registers::{PacketField, Registers},
    sets::{Element, Sets},
};
use crate::{
    bytes::{address_at, address_length, port_at, text},
    netlink::Attributes,
    ruleset::{Destination, EVERY_PORT, KernelAction, KernelRule, MAX_ALTERNATIVES, Ports},
    xt::Extension,
};

const RULE_EXPRESSIONS: u16 = 4;
const RULE_USER_DATA: u16 = 7;
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
const VALUE: u16 = 1;
const VERDICT: u16 = 2;
const VERDICT_REGISTER: u32 = 0;
const REGISTERS_BYTES: usize = 64;

/// One way through a rule. A map splits a rule into a branch for each of its elements.
#[derive(Clone, Default)]
struct Branch {
    rule: KernelRule,
    registers: Registers,
}

/// With `reads_sets`, the elements of sets narrow the rule. Maps of verdicts are read in any case.
pub fn parse(rule: Attributes, ipv6: bool, sets: &mut Sets, reads_sets: bool) -> io::Result<Vec<KernelRule>> {
    let mut first = Branch::default();
    first.rule.add_comment(comment(rule.nested(RULE_USER_DATA).0).unwrap_or_default());
    let mut branches = vec![first];
    for (_, expression) in rule.nested(RULE_EXPRESSIONS).iter() {
        let name = Attributes(expression).name(EXPRESSION_NAME);
        let data = Attributes(expression).nested(EXPRESSION_DATA);
        if name == b"lookup" {
            let alternatives: usize = branches.iter().map(|branch| branch.rule.destinations.len()).sum();
            let room = MAX_ALTERNATIVES / alternatives.max(1);
            for branch in std::mem::take(&mut branches) {
                branches.extend(branch.look_up(data, sets, reads_sets, room)?);
            }
        } else {
            for branch in &mut branches {
                branch.step(name, data, ipv6);
            }
        }
        branches.retain(|branch| !branch.rule.destinations.is_empty());
    }
    Ok(branches.into_iter().map(|branch| branch.rule).collect())
}

/// A rule's user data is a list of kinds, lengths and values. The kind 0 is its comment.
fn comment(mut data: &[u8]) -> Option<&[u8]> {
    loop {
        let ([kind, length], rest) = data.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked((*length).into())?;
        if *kind == 0 {
            return Some(value);
        }
        data = rest;
    }
}

impl Branch {
    fn step(&mut self, name: &[u8], data: Attributes, ipv6: bool) {
        let extension =
            || Extension { name: data.name(1), revision: data.number(2).unwrap_or(0), data: data.nested(3).0 };
        let understood = match name {
            b"counter" | b"log" => Some(()),
            b"meta" => self.meta(data, ipv6),
            b"payload" => self.payload(data, ipv6),
            b"immediate" => data.number(1).map(|register| self.assign(register, data.nested(2))),
            b"cmp" => self.compare(data),
            b"range" => self.range(data),
            b"nat" => self.nat(data, ipv6),
            b"match" => return extension().add_as_match(&mut self.rule),
            b"target" => return extension().add_as_target(&mut self.rule, ipv6),
            b"redir" => {
                self.rule.action = KernelAction::Translate { to_address: None, to_ports: self.ports(data, 1) };
                Some(())
            }
            b"reject" => {
                self.rule.action = KernelAction::Drop;
                Some(())
            }
            // A program decides, and it may accept.
            b"queue" => {
                self.rule.action = KernelAction::Accept;
                None
            }
            _ => {
                self.registers = Registers::default();
                None
            }
        };
        self.rule.is_conditional |= understood.is_none();
    }

    /// Its attributes are the register to load and the key.
    fn meta(&mut self, data: Attributes, ipv6: bool) -> Option<()> {
        let register = data.number(1)?;
        match data.number(2).map(u32::cast_signed) {
            Some(libc::NFT_META_IIFNAME) => self.registers.load(register, PacketField::Interface),
            Some(libc::NFT_META_L4PROTO) => self.registers.load(register, PacketField::Protocol),
            Some(libc::NFT_META_NFPROTO) => self.registers.set(register, &[if ipv6 { IPV6 } else { IPV4 }]),
            // No key is longer than an interface's name.
            _ => self.registers.forget(register, PacketField::Interface.length()),
        }
        Some(())
    }

    /// Its attributes are the register to load, a header, an offset and a length.
    fn payload(&mut self, data: Attributes, ipv6: bool) -> Option<()> {
        const NETWORK: u32 = 1;
        const TRANSPORT: u32 = 2;
        let register = data.number(1)?;
        match (data.number(2)?, data.number(3)?, data.number(4)?, ipv6) {
            (NETWORK, 9, 1, false) | (NETWORK, 6, 1, true) => self.registers.load(register, PacketField::Protocol),
            (NETWORK, 16, 4, false) | (NETWORK, 24, 16, true) => {
                self.registers.load(register, PacketField::Address { ipv6 })
            }
            (TRANSPORT, 2, 2, _) => self.registers.load(register, PacketField::Port),
            (_, _, length, _) => self.registers.forget(register, length as usize),
        }
        Some(())
    }

    /// `data` holds a value or a verdict.
    fn assign(&mut self, register: u32, data: Attributes) {
        if register != VERDICT_REGISTER {
            return self.registers.set(register, data.nested(VALUE).0);
        }
        let verdict = data.nested(VERDICT);
        self.rule.action = match verdict.number(1).map(u32::cast_signed) {
            Some(libc::NFT_CONTINUE | libc::NFT_BREAK) => KernelAction::Continue,
            Some(libc::NFT_JUMP) => KernelAction::Jump(text(verdict.name(2))),
            Some(libc::NFT_GOTO) => KernelAction::Goto(text(verdict.name(2))),
            Some(libc::NFT_RETURN) => KernelAction::Return,
            Some(libc::NF_DROP) => KernelAction::Drop,
            _ => KernelAction::Accept,
        };
    }

    /// Its attributes are a register, an operator and a value.
    fn compare(&mut self, data: Attributes) -> Option<()> {
        let register = data.number(1)?;
        let operator = data.number(2)?.cast_signed();
        let value = data.nested(3).get(VALUE)?;
        if let Some(constant) = self.registers.constant(register, value.len()) {
            let passes = match operator {
                libc::NFT_CMP_EQ => constant == value,
                libc::NFT_CMP_NEQ => constant != value,
                _ => return None,
            };
            if !passes {
                self.rule.require(&[]);
            }
            return Some(());
        }
        let destination = match (self.registers.field(register)?, operator) {
            (PacketField::Interface, libc::NFT_CMP_EQ) if self.rule.interface.is_empty() => {
                self.rule.interface = value.to_vec();
                return Some(());
            }
            (field, libc::NFT_CMP_EQ) => field.between(value, value),
            (PacketField::Port, libc::NFT_CMP_LT | libc::NFT_CMP_LTE) => {
                Destination::ports((0, port_at(value, 0)?.checked_sub((operator == libc::NFT_CMP_LT).into())?))
            }
            (PacketField::Port, libc::NFT_CMP_GT | libc::NFT_CMP_GTE) => {
                Destination::ports((port_at(value, 0)?.checked_add((operator == libc::NFT_CMP_GT).into())?, u16::MAX))
            }
            _ => return None,
        };
        self.rule.require(&[destination]);
        Some(())
    }

    /// Its attributes are a register, whether it is negated, and the first and last values.
    fn range(&mut self, data: Attributes) -> Option<()> {
        let field = self.registers.field(data.number(1)?).filter(|_| data.number(2) == Some(0))?;
        self.rule.require(&[field.between(data.nested(3).get(VALUE)?, data.nested(4).get(VALUE)?)]);
        Some(())
    }

    /// Its attributes are a type, a family, and the registers of the first and last address and port.
    fn nat(&mut self, data: Attributes, ipv6: bool) -> Option<()> {
        let other_family = u32::from(if ipv6 { IPV4 } else { IPV6 });
        if data.number(1)?.cast_signed() != libc::NFT_NAT_DNAT || data.number(2) == Some(other_family) {
            return None;
        }
        let address =
            |register: Option<u32>| address_at(&self.registers.constant(register?, address_length(ipv6))?, 0, ipv6);
        let last = address(data.number(4).or(data.number(3)));
        let to_address = address(data.number(3)).filter(|first| Some(*first) == last);
        self.rule.action = KernelAction::Translate { to_address, to_ports: self.ports(data, 5) };
        Some(())
    }

    /// The ports in the registers that the attribute `kind` and the next name. `None` if the port stays as it is.
    fn ports(&self, data: Attributes, kind: u16) -> Option<Ports> {
        let first = data.number(kind)?;
        let port = |register| port_at(&self.registers.constant(register, 2)?, 0);
        Some(port(first).zip(port(data.number(kind + 1).unwrap_or(first))).unwrap_or(EVERY_PORT))
    }

    /// Its attributes are a set, the register of the key, that for a map's data, and as the fifth whether it is negated.
    /// A map with more than `room` elements is not followed key by key.
    fn look_up(mut self, data: Attributes, sets: &mut Sets, reads_sets: bool, room: usize) -> io::Result<Vec<Self>> {
        self.rule.is_conditional = true;
        let key = data.number(2).unwrap_or(VERDICT_REGISTER);
        let output = data.number(3);
        let is_negated = data.number(5).unwrap_or(0) != 0;
        let may_narrow =
            self.registers.fields(key, REGISTERS_BYTES).iter().any(|(_, field)| *field != PacketField::Interface);
        let is_wanted = output == Some(VERDICT_REGISTER) || (reads_sets && (output.is_some() || may_narrow));
        let set = if is_wanted && !is_negated { sets.get(data.name(1))? } else { None };
        let Some(set) = set else { return Ok(self.with_unknown(output)) };

        let fields = self.registers.fields(key, set.key_length);
        let destination = |element: &Element| {
            fields.iter().try_fold(Destination::default(), |all, &(offset, field)| {
                let [first, last] = [&element.first, &element.last].map(|key| key.get(offset..).unwrap_or_default());
                all.intersection(field.between(first, last))
            })
        };
        let with = |mut branch: Self, register, data: &[u8], destination| {
            branch.rule.require(&[destination]);
            branch.assign(register, Attributes(data));
            branch
        };
        let is_followed = !set.is_dynamic && set.elements.len() <= room;
        Ok(match output {
            Some(register) if is_followed => {
                let branch =
                    |element: &Element| Some(with(self.clone(), register, &element.data, destination(element)?));
                set.elements.iter().filter_map(branch).collect()
            }
            Some(VERDICT_REGISTER) => {
                let verdicts: BTreeSet<_> = set.elements.iter().map(|element| &element.data).collect();
                self.rule.destinations = vec![Destination::default()];
                let branch = |verdict: &Vec<u8>| with(self.clone(), VERDICT_REGISTER, verdict, Destination::default());
                verdicts.into_iter().map(branch).collect()
            }
            None if is_followed => {
                self.rule.require(&set.elements.iter().filter_map(destination).collect::<Vec<_>>());
                vec![self]
            }
            _ => self.with_unknown(output),
        })
    }

    /// After a lookup whose data could be anything.
    fn with_unknown(mut self, output: Option<u32>) -> Vec<Self> {
        if output == Some(VERDICT_REGISTER) {
            let actions =
                [KernelAction::Accept, KernelAction::Translate { to_address: None, to_ports: Some(EVERY_PORT) }];
            return actions.map(|action| Self { rule: KernelRule { action, ..self.rule.clone() }, ..self }).into();
        }
        if let Some(register) = output {
            self.registers.forget(register, REGISTERS_BYTES);
        }
        vec![self]
    }
}
