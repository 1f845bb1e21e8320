//! Fetches the tables of nf_tables: those of iptables-nft, of Felix's nftables mode, and any other that has NAT rules.

mod expressions;
pub mod message;
mod registers;
mod sets;

use std::{
    collections::{BTreeMap, HashMap},
    io,
};

use message::{ANY_FAMILY, INET, IPV4, IPV6, open, request};
use rustix::{io::Errno, net::netlink::NETFILTER};
pub use sets::GET_ELEMENTS;
use sets::Sets;
use strum::VariantArray;

use crate::{
    FirewallBackend,
    bytes::{malformed, text},
    felix,
    netlink::{Attributes, Netlink},
    retry::changed,
    ruleset::{Base, Chain, Hook, KernelRule, KernelTable},
};

/// How the name of each counting table starts, in the family `inet`.
pub const COUNTING_TABLE_PREFIX: &str = "serval-flows-";
/// The same for a table that bars ended connections.
pub const BARRING_TABLE_PREFIX: &str = "serval-ended-";

/// One of Felix's rules takes about 700 bytes, so some 190,000 fit. With more in a table, the reading fails.
const MAX_DUMP_BYTES: usize = 128 * 1024 * 1024;

pub const GET_TABLE: u16 = 0xa01;
pub const GET_CHAIN: u16 = 0xa04;
pub const GET_RULE: u16 = 0xa07;
const GET_GENERATION: u16 = 0xa10;

const GENERATION_ID: u16 = 1;
/// The first attribute of a table, chain, rule or set is the table's name.
const TABLE: u16 = 1;
const TABLE_FLAGS: u16 = 2;
const DORMANT: u32 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const CHAIN_TYPE: u16 = 7;
const HOOK_NUMBER: u16 = 1;
const RULE_CHAIN: u16 = 2;

/// The last tables that were read.
#[derive(Debug)]
pub struct NftTables {
    netlink: Netlink,
    version: Option<Version>,
    pub tables: Vec<KernelTable>,
}

/// It differs after any change to the rules.
#[derive(Debug, PartialEq)]
struct Version {
    generation: u32,
    /// A table that a process owns ends with that process, and no new generation says so.
    tables: Vec<Vec<u8>>,
}

/// A table as the kernel sent it.
struct Dumped<'a> {
    family: u8,
    attributes: Attributes<'a>,
    chains: Vec<Attributes<'a>>,
    rules: Vec<Vec<u8>>,
}

impl Default for NftTables {
    fn default() -> Self {
        Self { netlink: Netlink::new(Some(NETFILTER)), version: None, tables: Vec::new() }
    }
}

impl NftTables {
    pub fn refresh(&mut self) -> io::Result<()> {
        let netlink = &mut self.netlink;
        let generation = match generation(netlink) {
            Err(error) if is_unsupported(&error) => {
                *self = Self::default();
                return Ok(());
            }
            generation => generation?,
        };
        let tables = netlink.dump(GET_TABLE, &request(ANY_FAMILY, &[]), MAX_DUMP_BYTES)?;
        let version = Version { generation, tables };
        if self.version.as_ref() != Some(&version) {
            self.tables = fetch(netlink, &version)?;
            self.version = Some(version);
        }
        Ok(())
    }
}

/// Whether the kernel has no nf_tables, and so no rule in it.
pub fn is_unsupported(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::PROTONOSUPPORT | Errno::OPNOTSUPP | Errno::INVAL))
}

/// It rises with each change to any table.
pub fn generation(netlink: &mut Netlink) -> io::Result<u32> {
    open(&netlink.get(GET_GENERATION, &request(ANY_FAMILY, &[]))?)?.1.number(GENERATION_ID).ok_or_else(malformed)
}

fn fetch(netlink: &mut Netlink, version: &Version) -> io::Result<Vec<KernelTable>> {
    let is_current = |netlink: &mut Netlink| Ok::<_, io::Error>(generation(netlink)? == version.generation);
    let chain_messages = netlink.dump(GET_CHAIN, &request(ANY_FAMILY, &[]), MAX_DUMP_BYTES)?;
    let mut chains: HashMap<_, Vec<_>> = HashMap::new();
    for message in &chain_messages {
        let (family, chain) = open(message)?;
        chains.entry((family, chain.name(TABLE))).or_default().push(chain);
    }
    let mut dumps = Vec::new();
    for message in &version.tables {
        let (family, attributes) = open(message)?;
        let name = attributes.name(TABLE);
        let chains = chains.remove(&(family, name)).unwrap_or_default();
        let mut dumped = Dumped { family, attributes, chains, rules: Vec::new() };
        if dumped.matters() {
            dumped.rules = netlink.dump(GET_RULE, &request(family, &[name]), MAX_DUMP_BYTES)?;
            dumps.push(dumped);
        }
    }
    // Parsing comes after this check, so that a busy firewall has less time to change.
    if !is_current(netlink)? {
        return Err(changed());
    }

    let mut tables = Vec::new();
    for dumped in dumps {
        let mut sets = Sets::new(netlink, dumped.family, dumped.attributes.name(TABLE));
        for ipv6 in [false, true] {
            if dumped.family != if ipv6 { IPV4 } else { IPV6 } {
                tables.push(dumped.parse(ipv6, &mut sets)?);
            }
        }
        if sets.need_same_generation && !is_current(netlink)? {
            return Err(changed());
        }
    }
    Ok(tables)
}

impl Dumped<'_> {
    fn backend(&self) -> Option<FirewallBackend> {
        match (self.family, self.attributes.name(TABLE)) {
            (IPV4 | IPV6, b"filter" | b"mangle" | b"nat" | b"raw") => Some(FirewallBackend::Nft),
            (IPV4 | IPV6, b"calico") => Some(FirewallBackend::Native),
            _ => None,
        }
    }

    fn matters(&self) -> bool {
        let matters = |chain: &Attributes| {
            [Hook::Prerouting, Hook::Output].into_iter().any(|hook| self.empty_chain(*chain).translates_at(hook))
                || self.backend().is_some_and(|backend| felix::owns(backend, &text(chain.name(CHAIN_NAME))))
        };
        let only_counts = self.attributes.name(TABLE).starts_with(COUNTING_TABLE_PREFIX.as_bytes());
        [INET, IPV4, IPV6].contains(&self.family) && !only_counts && self.chains.iter().any(matters)
    }

    fn empty_chain(&self, chain: Attributes) -> Chain {
        let is_awake = self.attributes.number(TABLE_FLAGS).unwrap_or(0) & DORMANT == 0;
        let hook = chain.nested(CHAIN_HOOK).number(HOOK_NUMBER).and_then(|number| Hook::VARIANTS.get(number as usize));
        let base = hook.filter(|_| is_awake).map(|&hook| Base {
            hook,
            is_nat: chain.name(CHAIN_TYPE) == b"nat",
            accepts: chain.number(CHAIN_POLICY) != Some(libc::NF_DROP as u32),
        });
        Chain { base, rules: Vec::new() }
    }

    fn parse(&self, ipv6: bool, sets: &mut Sets) -> io::Result<KernelTable> {
        let mut chains: BTreeMap<_, _> =
            self.chains.iter().map(|chain| (text(chain.name(CHAIN_NAME)), self.empty_chain(*chain))).collect();
        let mut unparsed: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for message in &self.rules {
            let (_, rule) = open(message)?;
            if rule.name(TABLE) == self.attributes.name(TABLE) {
                unparsed.entry(text(rule.name(RULE_CHAIN))).or_default().push(rule);
            }
        }
        let mut parse = |rules: Vec<Attributes>, reads_sets| -> io::Result<Vec<KernelRule>> {
            let mut parsed = Vec::new();
            for rule in rules {
                parsed.extend(expressions::parse(rule, ipv6, sets, reads_sets)?);
            }
            Ok(parsed)
        };

        // Only on the way to a translation does it matter what a set holds.
        let starts = chains.iter().filter(|(_, chain)| chain.translates_at(Hook::Prerouting));
        let mut waiting: Vec<_> = starts.map(|(name, _)| name.clone()).collect();
        while let Some(name) = waiting.pop() {
            if let Some(rules) = unparsed.remove(&name) {
                let rules = parse(rules, true)?;
                waiting.extend(rules.iter().filter_map(KernelRule::target).map(str::to_owned));
                chains.entry(name).or_default().rules = rules;
            }
        }
        for (name, rules) in unparsed {
            chains.entry(name).or_default().rules = parse(rules, false)?;
        }
        Ok(KernelTable { backend: self.backend(), ipv6, name: text(self.attributes.name(TABLE)), chains })
    }
}
