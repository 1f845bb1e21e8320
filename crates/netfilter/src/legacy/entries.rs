//! Turns a legacy table, which is one run of `struct ipt_entry` or `struct ip6t_entry`, into chains.
//!
//! A user's chain starts after an entry that holds its name. Every chain ends with an entry that holds its policy. A
//! jump gives the offset of the entry to go on at.

use std::collections::{BTreeMap, HashMap};

use crate::{
    bytes::{address_at, address_length, array, text, u16_at, until_nul},
    ruleset::{Base, Chain, Destination, Hook, KernelAction, KernelRule},
    xt::Extension,
};

const INTERFACE_BYTES: usize = 16;
/// A match or target starts with its size, 29 bytes of name and its revision.
const EXTENSION_HEADER: usize = 32;
const NOT_INTERFACE: u8 = 0x01;
const NOT_DESTINATION: u8 = 0x10;
const NOT_PROTOCOL: u8 = 0x40;
const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const RETURN: i32 = -5;

/// What differs between the entries of the two IP versions. The numbers are offsets.
struct EntryLayout {
    ipv6: bool,
    flags: usize,
    /// The flag that makes a jump a goto.
    goto: u8,
    /// The offsets of the entry's target and of the next entry.
    offsets: usize,
    matches: usize,
}

const IPV4: EntryLayout = EntryLayout { ipv6: false, flags: 82, goto: 2, offsets: 88, matches: 112 };
const IPV6: EntryLayout = EntryLayout {
    ipv6: true,
    flags: 131,
    goto: 4,
    offsets: 140,
    matches: 164usize.next_multiple_of(align_of::<u64>()),
};

struct RuleEntry<'a> {
    offset: usize,
    /// All that comes before the target.
    conditions: &'a [u8],
    target: Extension<'a>,
}

/// `starts` has the offset of each base chain. `None` if the table is malformed.
pub fn parse(table: &[u8], starts: &[(usize, Hook)], ipv6: bool, is_nat: bool) -> Option<BTreeMap<String, Chain>> {
    let layout = if ipv6 { &IPV6 } else { &IPV4 };
    let entries = split(table, layout)?;
    let is_heading = |entry: &RuleEntry| entry.target.name == b"ERROR";
    let hook = |entry: &RuleEntry| starts.iter().find(|(offset, _)| *offset == entry.offset).map(|(_, hook)| *hook);
    let pairs = entries.iter().zip(entries.iter().skip(1));
    let names: HashMap<_, _> = pairs
        .filter(|(heading, _)| is_heading(heading))
        .map(|(heading, first)| (first.offset, text(heading.target.data)))
        .collect();

    let mut chains = BTreeMap::new();
    for run in entries.chunk_by(|before, entry| !is_heading(before) && !is_heading(entry) && hook(entry).is_none()) {
        let first = run.first()?;
        if is_heading(first) {
            continue;
        }
        let mut rules = run.iter().map(|entry| rule(entry, layout, &names)).collect::<Option<Vec<_>>>()?;
        let accepts = rules.pop()?.action == KernelAction::Accept;
        let base = hook(first).map(|hook| Base { hook, is_nat, accepts });
        let name = base.map(|base| base.hook.name().to_owned()).or_else(|| names.get(&first.offset).cloned())?;
        chains.insert(name, Chain { base, rules });
    }
    Some(chains)
}

fn split<'a>(table: &'a [u8], layout: &EntryLayout) -> Option<Vec<RuleEntry<'a>>> {
    let mut entries = Vec::new();
    let mut rest = table;
    while !rest.is_empty() {
        let (entry, after) = rest.split_at_checked(u16_at(rest, layout.offsets + 2)?.into())?;
        let (conditions, target) = entry.split_at_checked(u16_at(entry, layout.offsets)?.into())?;
        entries.push(RuleEntry { offset: table.len() - rest.len(), conditions, target: extension(target)?.0 });
        rest = after;
    }
    Some(entries)
}

/// The first match or target, and what follows it.
fn extension(bytes: &[u8]) -> Option<(Extension<'_>, &[u8])> {
    let (whole, rest) = bytes.split_at_checked(u16_at(bytes, 0)?.into())?;
    let ([_, _, name @ .., revision], data) = whole.split_first_chunk::<EXTENSION_HEADER>()?;
    Some((Extension { name: until_nul(name), revision: (*revision).into(), data }, rest))
}

fn rule(entry: &RuleEntry, layout: &EntryLayout, names: &HashMap<usize, String>) -> Option<KernelRule> {
    let (header, mut matches) = entry.conditions.split_at_checked(layout.matches)?;
    let mut rule = from_header(header, layout)?;
    while !matches.is_empty() {
        let (found, rest) = extension(matches)?;
        found.add_as_match(&mut rule);
        matches = rest;
    }
    if !entry.target.name.is_empty() {
        entry.target.add_as_target(&mut rule, layout.ipv6);
        return Some(rule);
    }
    rule.action = match i32::from_ne_bytes(array(entry.target.data, 0)?) {
        DROP => KernelAction::Drop,
        ACCEPT => KernelAction::Accept,
        RETURN => KernelAction::Return,
        offset @ 0.. => match names.get(&(offset as usize)).cloned() {
            Some(chain) if header.get(layout.flags)? & layout.goto != 0 => KernelAction::Goto(chain),
            Some(chain) => KernelAction::Jump(chain),
            // A rule without a target jumps to the next entry.
            None => KernelAction::Continue,
        },
        // It queues the packet for a program, which may accept it.
        _ => {
            rule.is_conditional = true;
            KernelAction::Accept
        }
    };
    Some(rule)
}

/// The header has the source and destination, their masks, the two interfaces, their masks, and the protocol.
fn from_header(header: &[u8], layout: &EntryLayout) -> Option<KernelRule> {
    let length = address_length(layout.ipv6);
    let address_masks = header.get(2 * length..4 * length)?;
    let interface = |index: usize| array::<INTERFACE_BYTES>(header, 4 * length + index * INTERFACE_BYTES);
    let protocol = u16_at(header, 4 * length + 4 * INTERFACE_BYTES)?;
    let [flags, negations] = array(header, layout.flags)?;
    let is_set = |mask: &[u8]| mask.iter().any(|byte| *byte != 0);

    let is_conditional = is_set(address_masks) || is_set(&interface(3)?) || flags & !layout.goto != 0 || negations != 0;
    let mut rule = KernelRule { is_conditional, ..KernelRule::default() };
    if negations & NOT_INTERFACE == 0 {
        let significant = interface(0)?.into_iter().zip(interface(2)?).take_while(|(_, mask)| *mask != 0);
        rule.interface = significant.map(|(byte, _)| byte).collect();
    }
    if protocol != 0 {
        let protocol = u8::try_from(protocol).ok().filter(|_| negations & NOT_PROTOCOL == 0);
        rule.require(&[Destination { protocol, ..Destination::default() }]);
    }
    if negations & NOT_DESTINATION == 0 && address_masks.iter().skip(length).all(|byte| *byte == 0xff) {
        rule.require(&[Destination { address: address_at(header, length, layout.ipv6), ..Destination::default() }]);
    }
    Some(rule)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(target: &str, data: &[u8]) -> Vec<u8> {
        let mut entry = vec![0; IPV4.matches + EXTENSION_HEADER];
        let size = EXTENSION_HEADER + data.len();
        for (at, number) in [(88, IPV4.matches), (90, IPV4.matches + size), (IPV4.matches, size)] {
            entry[at..at + 2].copy_from_slice(&(number as u16).to_ne_bytes());
        }
        entry[IPV4.matches + 2..][..target.len()].copy_from_slice(target.as_bytes());
        [&entry, data].concat()
    }

    #[test]
    fn no_damage_to_a_table_causes_a_panic() {
        let verdict = |verdict: i32| entry("", &verdict.to_ne_bytes());
        let heading = entry("ERROR", b"mine");
        let mine = 2 * verdict(0).len() + heading.len();
        let table = [verdict(mine as i32), verdict(ACCEPT), heading, entry("DNAT", &[1; 20]), verdict(RETURN)].concat();
        let parse = |table: &[u8]| parse(table, &[(0, Hook::Prerouting)], false, true);
        assert_eq!(parse(&table).unwrap()["PREROUTING"].rules[0].action, KernelAction::Jump("mine".into()));
        assert!(parse(&table[..table.len() - 1]).is_none());
        for at in 0..table.len() {
            parse(&table[..at]);
            for byte in [0, 1, 0x7f, 0xff] {
                let mut damaged = table.clone();
                damaged[at] = byte;
                parse(&damaged);
            }
        }
    }
}
