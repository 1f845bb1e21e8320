//! The table in the kernel: making it, seeing that it is still as it was made, and reading it.

mod chains;
mod hooks;
mod rule;
mod sets;

use std::{
    hash::{BuildHasher, RandomState},
    io,
    ops::ControlFlow,
    time::Duration,
};

pub use hooks::HookNeeds;
pub use rule::ConnectionStatus;
use rustix::{io::Errno, net::netlink::NETFILTER};
pub use sets::{CountingSet, CountingStage, KeyRoom, LIFETIME};

use crate::{
    bytes::{malformed, text},
    netlink::{Attributes, Netlink, NewAttributes, attributes, message},
    nft::{
        self, COUNTING_TABLE_PREFIX, GET_CHAIN, GET_ELEMENTS, GET_RULE, GET_TABLE,
        message::{ANY_FAMILY, INET, IPV4, IPV6, header, open, request},
    },
    retry::retried,
};

const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const NFTABLES_SUBSYSTEM: u8 = 10;
const NEW_TABLE: u16 = 0xa00;
const DELETE_TABLE: u16 = 0xa02;
const NEW_CHAIN: u16 = 0xa03;
const NEW_RULE: u16 = 0xa06;
const NEW_SET: u16 = 0xa09;

const RULE_HANDLE: u16 = 3;
const RULE_EXPRESSIONS: u16 = 4;
const ELEMENTS: u16 = 3;
/// Packets write the set, and its elements expire.
const SET_FLAGS: u32 = 0x30;
/// How often the kernel walks each set to free what has expired.
const SWEEP_EVERY: Duration = Duration::from_secs(4);
/// Far above a list of tables, and above this table's rules.
const MAX_DUMP_BYTES: usize = 4 * 1024 * 1024;

#[derive(Debug)]
pub struct CountingTable {
    netlink: Netlink,
    name: String,
    pub needs: HookNeeds,
    outline: TableOutline,
    /// That of nf_tables when the table last had its outline.
    generation: Option<u32>,
}

/// It differs if anyone has flushed, added to or replaced the table, as loading a saved ruleset does.
#[derive(Debug, Default, PartialEq)]
struct TableOutline {
    /// Its handle, its flags, and how many sets and chains it has.
    attributes: Vec<u8>,
    rules: Vec<Option<u64>>,
}

#[derive(Debug, Clone, Copy)]
pub struct SetElement<'a> {
    pub key: &'a [u8],
    /// 0 if it has no counter.
    pub packets: u64,
    pub expires_in: Duration,
}

/// One change that is made whole or not at all. Each part has its kind of message, its flags and its body.
fn commit(netlink: &mut Netlink, parts: &[(u16, i32, NewAttributes)]) -> io::Result<()> {
    let mark = |kind| message(kind, 0, &[0, 0, 0, NFTABLES_SUBSYSTEM]);
    let mut batch = mark(BATCH_BEGIN);
    for (number, (kind, flags, body)) in (1..).zip(parts) {
        batch.extend(message(*kind, if number == parts.len() { flags | libc::NLM_F_ACK } else { *flags }, &body.0));
    }
    batch.extend(mark(BATCH_END));
    netlink.apply(&batch)
}

fn about(table: &str) -> NewAttributes {
    header(INET).text(1, table)
}

/// Removes each counting table but `kept`, and says whether there was any.
fn remove_others(netlink: &mut Netlink, kept: Option<&str>) -> io::Result<bool> {
    let mut found = false;
    for table in retried(|| netlink.dump(GET_TABLE, &request(INET, &[]), MAX_DUMP_BYTES))? {
        let name = text(open(&table)?.1.name(1));
        if name.starts_with(COUNTING_TABLE_PREFIX) && Some(&*name) != kept {
            found |= unless_absent(commit(netlink, &[(DELETE_TABLE, 0, about(&name))]))?.is_some();
        }
    }
    Ok(found)
}

/// Removes every table that counts connections from this thread's network namespace, and says whether there was any.
pub fn remove_counting_tables() -> io::Result<bool> {
    remove_others(&mut Netlink::new(Some(NETFILTER)), None)
        .or_else(|error| if nft::is_unsupported(&error) { Ok(false) } else { Err(error) })
}

fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::NOENT) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn definition(name: &str, needs: &HookNeeds) -> Vec<(u16, i32, NewAttributes)> {
    let mut parts = vec![(NEW_TABLE, libc::NLM_F_CREATE, about(name))];
    for (id, (set, ipv6)) in (1..).zip(CountingSet::all().flat_map(|set| [(set, false), (set, true)])) {
        let (datatype, length) = set.shape(ipv6);
        let body = (about(name).text(2, set.name(ipv6)).number(3, SET_FLAGS))
            .number(4, datatype)
            .number(5, length as u32)
            .nested(9, attributes().number(1, set.capacity()))
            .number(10, id)
            .long(11, set.lifetime().as_millis() as u64)
            .number(12, SWEEP_EVERY.as_millis() as u32);
        parts.push((
            NEW_SET,
            libc::NLM_F_CREATE,
            set.state().into_iter().fold(body, |body, state| body.nested(17, state)),
        ));
    }
    let mut chains = chains::counting_chains(!needs.uses_nat_chains());
    needs.add_base_chains(&mut chains);
    for (chain, content) in &chains {
        let mut body = about(name).text(3, chain);
        if let Some(chains::BaseChain { hook, priority, is_nat }) = content.base {
            body = body
                .nested(4, attributes().number(1, hook as u32).number(2, priority as u32))
                .text(7, if is_nat { "nat" } else { "filter" });
        }
        parts.push((NEW_CHAIN, libc::NLM_F_CREATE, body));
    }
    for (chain, content) in chains {
        for rule in content.rules {
            let body = about(name).text(2, &chain).nested(RULE_EXPRESSIONS, rule.expressions);
            parts.push((NEW_RULE, libc::NLM_F_CREATE | libc::NLM_F_APPEND, body));
        }
    }
    parts
}

/// The count of an expression that is a counter.
fn packets(expression: Attributes) -> u64 {
    expression.nested(2).long(2).filter(|_| expression.name(1) == b"counter").unwrap_or(0)
}

fn elements(message: &[u8]) -> impl Iterator<Item = SetElement<'_>> {
    open(message).into_iter().flat_map(|(_, list)| list.nested(ELEMENTS).iter()).map(|(_, element)| {
        let element = Attributes(element);
        SetElement {
            key: element.nested(1).nested(1).0,
            packets: packets(element.nested(7)),
            expires_in: Duration::from_millis(element.long(5).unwrap_or(0)),
        }
    })
}

impl CountingTable {
    /// It takes the place of any other, whatever the layout of that was.
    pub fn create(needs: HookNeeds) -> io::Result<Self> {
        let mut netlink = Netlink::new(Some(NETFILTER));
        let name = format!("{COUNTING_TABLE_PREFIX}{:08x}", RandomState::new().hash_one(()) as u32);
        commit(&mut netlink, &definition(&name, &needs))?;
        remove_others(&mut netlink, Some(&name))?;
        let mut table = Self { netlink, name, needs, outline: TableOutline::default(), generation: None };
        // If it is gone already, the next look finds that out.
        table.outline = unless_absent(retried(|| table.read_outline()))?.unwrap_or_default();
        Ok(table)
    }

    fn read_outline(&mut self) -> io::Result<TableOutline> {
        let body = about(&self.name).0;
        let rules = self.netlink.dump(GET_RULE, &body, MAX_DUMP_BYTES)?;
        let rules = rules.iter().map(|rule| open(rule).ok()?.1.long(RULE_HANDLE)).collect();
        Ok(TableOutline { attributes: open(&self.netlink.get(GET_TABLE, &body)?)?.1.0.to_vec(), rules })
    }

    /// Whether all that it holds was counted here, without a break. It also removes the copies that a saved ruleset brings.
    pub fn is_intact(&mut self) -> io::Result<bool> {
        let generation = Some(nft::generation(&mut self.netlink)?);
        if generation != self.generation {
            if unless_absent(retried(|| self.read_outline()))?.as_ref() != Some(&self.outline) {
                return Ok(false);
            }
            remove_others(&mut self.netlink, Some(&self.name))?;
            self.generation = generation;
        }
        Ok(true)
    }

    /// Shows `each` the set's elements, and returns their number. The kernel sends a large set in parts, and finds each part
    /// by its position. So it may skip or repeat an element while others come and go.
    pub fn visit(&mut self, set: CountingSet, ipv6: bool, mut each: impl FnMut(SetElement)) -> io::Result<usize> {
        let mut count = 0;
        self.netlink.visit(GET_ELEMENTS, &about(&self.name).text(2, set.name(ipv6)).0, |message| {
            count += elements(message).map(&mut each).count();
            ControlFlow::Continue(())
        })?;
        Ok(count)
    }

    /// Shows `found` the element that has this key, and says whether there is one.
    pub fn find(
        &mut self,
        set: CountingSet,
        ipv6: bool,
        key: &[u8],
        found: impl FnOnce(SetElement),
    ) -> io::Result<bool> {
        let element = attributes().nested(1, attributes().nested(1, attributes().bytes(1, key)));
        let body = about(&self.name).text(2, set.name(ipv6)).nested(ELEMENTS, element);
        let Some(answer) = unless_absent(self.netlink.get(GET_ELEMENTS, &body.0))? else { return Ok(false) };
        found(elements(&answer).next().ok_or_else(malformed)?);
        Ok(true)
    }

    /// The attempts that have found no room since the table was made.
    pub fn uncounted(&mut self) -> io::Result<u64> {
        self.packets_through(chains::UNCOUNTED)
    }

    /// Whether there have been connections that nat chains do not see.
    pub fn has_met_untracked(&mut self) -> io::Result<bool> {
        Ok(self.packets_through(chains::UNTRACKED_SYNS)? > 0)
    }

    fn packets_through(&mut self, chain: &str) -> io::Result<u64> {
        let body = about(&self.name).text(2, chain).0;
        let rules = retried(|| self.netlink.dump(GET_RULE, &body, MAX_DUMP_BYTES))?;
        let (_, rule) = open(rules.first().ok_or_else(malformed)?)?;
        Ok(packets(rule.nested(RULE_EXPRESSIONS).nested(1)))
    }
}

/// Whether another table can drop a packet after the nat chains have called it passed.
pub fn has_late_firewall() -> io::Result<bool> {
    let is_late = |(family, chain): (u8, Attributes)| {
        let hook = chain.nested(4);
        [INET, IPV4, IPV6].contains(&family)
            && !chain.name(1).starts_with(COUNTING_TABLE_PREFIX.as_bytes())
            && chain.name(7) == b"filter"
            && matches!(hook.number(1).map(u32::cast_signed), Some(libc::NF_INET_LOCAL_IN | libc::NF_INET_POST_ROUTING))
            && hook.number(2).is_some_and(|priority| priority.cast_signed() >= hooks::SOURCE_NAT_PRIORITY)
    };
    let mut found = false;
    Netlink::new(Some(NETFILTER)).visit(GET_CHAIN, &request(ANY_FAMILY, &[]), |message| {
        found |= open(message).is_ok_and(is_late);
        ControlFlow::Continue(())
    })?;
    Ok(found)
}
