//! The table in the kernel: making it, seeing that it is still as it was made, and reading it.

mod chains;
mod hooks;
mod sets;

use std::{io, ops::ControlFlow, time::Duration};

pub use hooks::HookNeeds;
use rustix::net::netlink::NETFILTER;
pub use sets::{CountingSet, CountingStage, KeyRoom, LIFETIME};

use crate::{
    bytes::malformed,
    netlink::{Attributes, Netlink, attributes},
    nft::{
        self, COUNTING_TABLE_PREFIX, GET_CHAIN, GET_ELEMENTS, GET_RULE, GET_TABLE,
        message::{ANY_FAMILY, INET, IPV4, IPV6, open, request},
    },
    retry::retried,
    writing::{
        self, ELEMENTS, MAX_DUMP_BYTES, NewSet, RULE_EXPRESSIONS, TableChange, about, commit, remove_others,
        unless_absent,
    },
};

const RULE_HANDLE: u16 = 3;
/// Packets write the set, and its elements expire.
const SET_FLAGS: u32 = 0x30;
/// How often the kernel walks each set to free what has expired.
const SWEEP_EVERY: Duration = Duration::from_secs(4);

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

/// Removes every table that counts connections from this thread's network namespace, and says whether there was any.
pub fn remove_counting_tables() -> io::Result<bool> {
    writing::remove_tables(COUNTING_TABLE_PREFIX)
}

fn definition(name: &str, needs: &HookNeeds) -> Vec<TableChange> {
    let set = |set: CountingSet, ipv6| NewSet {
        name: set.name(ipv6),
        flags: SET_FLAGS,
        shape: set.shape(ipv6),
        capacity: set.capacity(),
        lifetime: set.lifetime(),
        collected_every: SWEEP_EVERY,
        state: set.state(),
    };
    let sets = CountingSet::all().flat_map(|it| [set(it, false), set(it, true)]);
    let mut chains = chains::counting_chains(!needs.uses_nat_chains());
    needs.add_base_chains(&mut chains);
    writing::definition(name, sets.collect(), chains.into_iter().collect())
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
        let name = writing::new_name(COUNTING_TABLE_PREFIX);
        commit(&mut netlink, &definition(&name, &needs))?;
        remove_others(&mut netlink, COUNTING_TABLE_PREFIX, Some(&name))?;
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
            remove_others(&mut self.netlink, COUNTING_TABLE_PREFIX, Some(&self.name))?;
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
