//! A firewall's tables, in the same terms for every back end.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use crate::{FirewallBackend, STAMP_KEY, bytes::until_nul};

/// How many alternatives one rule may have. A condition that would give it more counts as not understood.
pub const MAX_ALTERNATIVES: usize = 1024;
/// A stamp with more digits is not one of Serval's.
const MAX_STAMP_DIGITS: usize = 64;
/// Each of Felix's rules has a comment that starts with this.
const FELIX_COMMENT: &[u8] = b"cali:";

/// The first and the last port.
pub type Ports = (u16, u16);
pub const EVERY_PORT: Ports = (0, u16::MAX);

/// One table's chains, as the packets of one IP version see them.
#[derive(Debug)]
pub struct KernelTable {
    /// `None` for a table that Felix never writes to.
    pub backend: Option<FirewallBackend>,
    pub ipv6: bool,
    pub name: String,
    pub chains: BTreeMap<String, Chain>,
}

#[derive(Debug, Default)]
pub struct Chain {
    /// `None` unless the kernel hands packets to this chain.
    pub base: Option<Base>,
    pub rules: Vec<KernelRule>,
}

#[derive(Debug, Clone, Copy)]
pub struct Base {
    pub hook: Hook,
    pub is_nat: bool,
    /// Whether its policy is to accept.
    pub accepts: bool,
}

/// In the order of the kernel's numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

impl Hook {
    /// What iptables calls its chain.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Debug, Clone)]
pub struct KernelRule {
    /// How the incoming interface's name must start. A whole name ends with a NUL.
    pub interface: Vec<u8>,
    /// Whether it has any condition besides `interface`.
    pub is_conditional: bool,
    /// A packet that it matches is bound for one of these.
    pub destinations: Vec<Destination>,
    pub is_felixs: bool,
    pub stamps: Vec<String>,
    pub action: KernelAction,
}

#[derive(Debug, Clone, PartialEq)]
pub enum KernelAction {
    /// The packet goes on to the next rule.
    Continue,
    Accept,
    /// A drop or a reject.
    Drop,
    Return,
    Jump(String),
    Goto(String),
    /// The fields mean what they do in [`serval_report::Translation`].
    Translate {
        to_address: Option<IpAddr>,
        to_ports: Option<Ports>,
    },
}

/// What a packet is bound for. `None` is anything.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Destination {
    pub protocol: Option<u8>,
    pub address: Option<IpAddr>,
    pub ports: Option<Ports>,
}

impl Destination {
    pub fn ports(ports: Ports) -> Self {
        Self { ports: Some(ports).filter(|ports| *ports != EVERY_PORT), ..Self::default() }
    }

    /// What both cover, if anything.
    pub fn intersection(self, other: Self) -> Option<Self> {
        fn both<T: PartialEq>(a: Option<T>, b: Option<T>) -> Option<Option<T>> {
            if a.is_some() && b.is_some() && a != b { None } else { Some(a.or(b)) }
        }
        let [a, b] = [self, other].map(|destination| destination.ports.unwrap_or(EVERY_PORT));
        let ports = Some((a.0.max(b.0), a.1.min(b.1))).filter(|(first, last)| first <= last)?;
        Some(Self {
            protocol: both(self.protocol, other.protocol)?,
            address: both(self.address, other.address)?,
            ..Self::ports(ports)
        })
    }
}

impl Default for KernelRule {
    fn default() -> Self {
        Self {
            interface: Vec::new(),
            is_conditional: false,
            destinations: vec![Destination::default()],
            is_felixs: false,
            stamps: Vec::new(),
            action: KernelAction::Continue,
        }
    }
}

impl KernelRule {
    /// Adds the condition that a packet is bound for one of `alternatives`.
    pub fn require(&mut self, alternatives: &[Destination]) {
        self.is_conditional = true;
        if self.destinations.len().saturating_mul(alternatives.len()) <= MAX_ALTERNATIVES {
            let narrowed = |old: Destination| alternatives.iter().filter_map(move |new| old.intersection(*new));
            self.destinations = self.destinations.iter().copied().flat_map(narrowed).collect();
        }
    }

    /// Takes note of a comment. In nftables mode Felix joins all of a rule's comments with spaces.
    pub fn add_comment(&mut self, comment: &[u8]) {
        let comment = until_nul(comment);
        self.is_felixs |= comment.starts_with(FELIX_COMMENT);
        for word in comment.split(|byte| *byte == b' ') {
            if let Some([b'=', digits @ ..]) = word.strip_prefix(STAMP_KEY.as_bytes())
                && (1..=MAX_STAMP_DIGITS).contains(&digits.len())
                && digits.iter().all(u8::is_ascii_hexdigit)
            {
                self.stamps.push(String::from_utf8_lossy(digits).into_owned());
            }
        }
    }

    pub fn matches_all(&self) -> bool {
        !self.is_conditional && self.interface.is_empty()
    }

    /// Whether it matches every packet that comes in on the interface.
    pub fn matches_all_from(&self, interface: &str) -> bool {
        let name = interface.bytes().chain(std::iter::repeat(0));
        !self.is_conditional && name.zip(&self.interface).all(|(byte, wanted)| byte == *wanted)
    }

    /// The chain that it jumps or goes to.
    pub fn target(&self) -> Option<&str> {
        match &self.action {
            KernelAction::Jump(chain) | KernelAction::Goto(chain) => Some(chain),
            _ => None,
        }
    }
}

impl Chain {
    /// Its rules, up to the first that no packet gets past.
    pub fn live_rules(&self) -> &[KernelRule] {
        let ends = |rule: &KernelRule| {
            rule.matches_all() && !matches!(rule.action, KernelAction::Continue | KernelAction::Jump(_))
        };
        self.rules.split_inclusive(ends).next().unwrap_or_default()
    }

    /// Whether the packets at `hook` start their way through NAT rules here.
    pub fn translates_at(&self, hook: Hook) -> bool {
        self.base.is_some_and(|base| base.is_nat && base.hook == hook)
    }
}

impl KernelTable {
    pub fn base_chains(&self) -> impl Iterator<Item = &str> {
        self.chains.iter().filter(|(_, chain)| chain.base.is_some()).map(|(name, _)| name.as_str())
    }

    /// The chains in `starts`, and all that they lead to.
    pub fn reachable<'a>(&'a self, starts: impl IntoIterator<Item = &'a str>) -> BTreeMap<&'a str, &'a Chain> {
        let mut waiting: BTreeSet<_> = starts.into_iter().collect();
        let mut reached = BTreeMap::new();
        while let Some(name) = waiting.pop_first() {
            if let Some(chain) = self.chains.get(name)
                && reached.insert(name, chain).is_none()
            {
                waiting.extend(chain.live_rules().iter().filter_map(KernelRule::target));
            }
        }
        reached
    }
}
