//! Writes and removes Serval's own tables of nf_tables. All are in the family `inet`.

pub mod rule;

use std::{
    hash::{BuildHasher, RandomState},
    io,
    time::Duration,
};

use rule::NewRule;
use rustix::{io::Errno, net::netlink::NETFILTER};

use crate::{
    bytes::text,
    netlink::{Netlink, NewAttributes, attributes, message},
    nft::{
        self, GET_TABLE,
        message::{INET, header, open, request},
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

pub const RULE_EXPRESSIONS: u16 = 4;
pub const ELEMENTS: u16 = 3;
/// Far above a list of tables, and above the rules of one of these.
pub const MAX_DUMP_BYTES: usize = 4 * 1024 * 1024;

/// nft's numbers for its types. It prints a set by them, and cannot load one that has none.
pub mod datatype {
    use crate::bytes::address_length;

    /// Each with its length in a key of several fields.
    pub const PROTOCOL: (u32, usize) = (12, 4);
    pub const PORT: (u32, usize) = (13, 4);
    pub const USER: (u32, usize) = (24, 4);
    const BITS: u32 = 6;

    pub fn address(ipv6: bool) -> (u32, usize) {
        (if ipv6 { 8 } else { 7 }, address_length(ipv6))
    }

    /// That of a key with these fields.
    pub fn joined(fields: &[(u32, usize)]) -> (u32, usize) {
        fields.iter().fold((0, 0), |(types, bytes), (next, length)| (types << BITS | next, bytes + length))
    }
}

/// A part of a change: its kind of message, its flags and its body.
pub type TableChange = (u16, i32, NewAttributes);

#[derive(Debug, Clone, Copy)]
pub struct BaseChain {
    pub hook: i32,
    pub priority: i32,
    pub is_nat: bool,
}

#[derive(Debug, Default)]
pub struct NewChain {
    pub base: Option<BaseChain>,
    pub rules: Vec<NewRule>,
}

/// A set whose elements expire.
#[derive(Debug)]
pub struct NewSet {
    pub name: String,
    pub flags: u32,
    /// The type and the length of its elements.
    pub shape: (u32, usize),
    pub capacity: u32,
    pub lifetime: Duration,
    /// How often the kernel walks it to free what has expired.
    pub collected_every: Duration,
    /// The kind of state that each element has.
    pub state: Option<NewAttributes>,
}

/// The rest of the name is random, so that a saved copy never meets a later table when it is loaded.
pub fn new_name(prefix: &str) -> String {
    format!("{prefix}{:08x}", RandomState::new().hash_one(()) as u32)
}

pub fn about(table: &str) -> NewAttributes {
    header(INET).text(1, table)
}

/// What creates a table. Each chain comes with its name.
pub fn definition(name: &str, sets: Vec<NewSet>, chains: Vec<(String, NewChain)>) -> Vec<TableChange> {
    let mut parts = vec![(NEW_TABLE, libc::NLM_F_CREATE, about(name))];
    for (id, set) in (1..).zip(sets) {
        let body = (about(name).text(2, set.name).number(3, set.flags))
            .number(4, set.shape.0)
            .number(5, set.shape.1 as u32)
            .nested(9, attributes().number(1, set.capacity))
            .number(10, id)
            .long(11, set.lifetime.as_millis() as u64)
            .number(12, set.collected_every.as_millis() as u32);
        parts.push((
            NEW_SET,
            libc::NLM_F_CREATE,
            set.state.into_iter().fold(body, |body, state| body.nested(17, state)),
        ));
    }
    for (chain, content) in &chains {
        let mut body = about(name).text(3, chain);
        if let Some(BaseChain { hook, priority, is_nat }) = content.base {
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

/// One change that is made whole or not at all.
pub fn commit(netlink: &mut Netlink, parts: &[TableChange]) -> io::Result<()> {
    let mark = |kind| message(kind, 0, &[0, 0, 0, NFTABLES_SUBSYSTEM]);
    let mut batch = mark(BATCH_BEGIN);
    for (number, (kind, flags, body)) in (1..).zip(parts) {
        batch.extend(message(*kind, if number == parts.len() { flags | libc::NLM_F_ACK } else { *flags }, &body.0));
    }
    batch.extend(mark(BATCH_END));
    netlink.apply(&batch)
}

/// Removes each table but `kept` whose name starts with `prefix`, and says whether there was any.
pub fn remove_others(netlink: &mut Netlink, prefix: &str, kept: Option<&str>) -> io::Result<bool> {
    let mut found = false;
    for table in retried(|| netlink.dump(GET_TABLE, &request(INET, &[]), MAX_DUMP_BYTES))? {
        let name = text(open(&table)?.1.name(1));
        if name.starts_with(prefix) && Some(&*name) != kept {
            found |= unless_absent(commit(netlink, &[(DELETE_TABLE, 0, about(&name))]))?.is_some();
        }
    }
    Ok(found)
}

/// Removes every table whose name starts with `prefix` from this thread's network namespace, and says whether there was any.
pub fn remove_tables(prefix: &str) -> io::Result<bool> {
    remove_others(&mut Netlink::new(Some(NETFILTER)), prefix, None)
        .or_else(|error| if nft::is_unsupported(&error) { Ok(false) } else { Err(error) })
}

pub fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::NOENT) => Ok(None),
        outcome => outcome.map(Some),
    }
}
