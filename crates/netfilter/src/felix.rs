//! Judges Felix's chains: whether packets are led through them, and whether they are whole.

use std::collections::{BTreeSet, HashSet};

use crate::{
    FelixRules, FirewallBackend,
    ruleset::{Chain, Hook, KernelAction, KernelRule, KernelTable},
};

/// The first few say enough, and a flush causes hundreds.
const MAX_DEFECTS: usize = 8;
/// Further interfaces and stamps are left out, so they count as not enforced.
const MAX_INTERFACES: usize = 4096;
const MAX_STAMPS: usize = 4096;
/// Of a chain's name in a defect. Felix's names in nftables mode can have 256.
const MAX_NAME_CHARACTERS: usize = 48;
/// nf_tables allows 16 jumps in a row, and Felix needs 4 to reach an endpoint.
const MAX_DEPTH: usize = 32;

const PREFIX: &str = "cali-";
const FROM_ENDPOINT: &str = "cali-fh-";
const TO_ENDPOINT: &str = "cali-th-";
const ENDPOINTS: [&str; 4] = [FROM_ENDPOINT, TO_ENDPOINT, "cali-fhfw-", "cali-thfw-"];
/// Felix gives even a policy or profile without rules one rule, to hold its name.
const POLICIES: [&str; 4] = ["cali-pi-", "cali-po-", "cali-pri-", "cali-pro-"];
const GROUPS: [&str; 2] = ["cali-gi-", "cali-go-"];
const EVERY_INTERFACE: &str = "any-interface-at-all";

/// iptables' tables, each with the hooks by which policy is enforced in it.
const LAYERS: [(&str, &[Hook]); 4] = [
    ("filter", &[Hook::Input, Hook::Forward, Hook::Output]),
    ("mangle", &[Hook::Prerouting, Hook::Postrouting]),
    ("raw", &[Hook::Prerouting, Hook::Output]),
    ("nat", &[]),
];

/// Whether a chain of this name is Felix's.
pub fn owns(backend: FirewallBackend, chain: &str) -> bool {
    match backend {
        FirewallBackend::Native => chain.split_once('-').is_some_and(|(_, name)| name.starts_with(PREFIX)),
        FirewallBackend::Legacy | FirewallBackend::Nft => chain.starts_with(PREFIX),
    }
}

pub fn judge(tables: &[&KernelTable]) -> Vec<FelixRules> {
    let mut all = Vec::new();
    for backend in [FirewallBackend::Legacy, FirewallBackend::Nft, FirewallBackend::Native] {
        for ipv6 in [false, true] {
            let is_here = |table: &&KernelTable| table.backend == Some(backend) && table.ipv6 == ipv6;
            let tables: Vec<_> = tables.iter().copied().filter(is_here).collect();
            if tables.iter().flat_map(|table| table.chains.keys()).any(|chain| owns(backend, chain)) {
                all.push(judge_one(backend, ipv6, &tables));
            }
        }
    }
    all
}

fn judge_one(backend: FirewallBackend, ipv6: bool, tables: &[&KernelTable]) -> FelixRules {
    let mut rules = FelixRules {
        backend,
        ipv6,
        is_hooked: false,
        defects: Vec::new(),
        interfaces: BTreeSet::new(),
        stamps: BTreeSet::new(),
    };
    let absent = KernelTable { backend: Some(backend), ipv6, name: String::new(), chains: Default::default() };
    for (name, hooks) in LAYERS {
        let is_native = backend == FirewallBackend::Native;
        let table = tables.iter().copied().find(|table| is_native || table.name == name).unwrap_or(&absent);
        let layer = Layer { name, table, prefix: if is_native { format!("{name}-") } else { String::new() } };
        let reached = table.reachable(table.base_chains().filter(|chain| chain.starts_with(&layer.prefix)));

        let hook_defects: Vec<_> = hooks.iter().filter_map(|hook| layer.hook_defect(*hook)).collect();
        // Behind a missing hook every chain is cut off, which says nothing new.
        let is_entered = hook_defects.is_empty();
        rules.defects.extend(hook_defects);
        for (full_name, chain) in &table.chains {
            let Some(own_name) = layer.own_name(full_name) else { continue };
            if reached.contains_key(full_name.as_str()) {
                rules.is_hooked |= layer.is_filter();
                rules.defects.extend(layer.chain_defect(own_name, chain, hooks));
            } else if is_entered && starts_with_any(own_name, &ENDPOINTS) && !chain.rules.is_empty() {
                rules.defects.push(format!("nothing leads to {}", layer.describe(own_name)));
            }
        }
        let stamps = reached.values().flat_map(|chain| &chain.rules).flat_map(|rule| &rule.stamps);
        rules.stamps.extend(stamps.cloned());
        if layer.is_filter() {
            rules.interfaces = layer.interfaces();
        }
    }
    rules.defects.truncate(MAX_DEFECTS);
    rules.stamps = rules.stamps.into_iter().take(MAX_STAMPS).collect();
    rules
}

fn starts_with_any(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

/// One of iptables' tables. In nftables mode Felix keeps all of them in one table, and prefixes their chains' names.
struct Layer<'a> {
    name: &'static str,
    table: &'a KernelTable,
    prefix: String,
}

/// Where a chain takes every packet from one interface.
enum Way<'a> {
    Endpoint(&'a str),
    /// They are accepted or dropped without any endpoint's chain.
    Decided,
    Returned,
}

impl<'a> Layer<'a> {
    fn is_filter(&self) -> bool {
        self.name == "filter"
    }

    /// What iptables would call the chain, if it is one of Felix's.
    fn own_name<'n>(&self, full_name: &'n str) -> Option<&'n str> {
        full_name.strip_prefix(&self.prefix).filter(|name| name.starts_with(PREFIX))
    }

    fn describe(&self, name: &str) -> String {
        let shown = name.chars().map(|letter| if letter.is_ascii_graphic() { letter } else { '?' });
        format!("{} {}", self.name, shown.take(MAX_NAME_CHARACTERS).collect::<String>())
    }

    fn base_chain(&self, hook: Hook) -> Option<&'a Chain> {
        let chain = self.table.chains.get(&format!("{}{}", self.prefix, hook.name()));
        chain.filter(|chain| chain.base.is_some_and(|base| base.hook == hook))
    }

    fn hook_defect(&self, hook: Hook) -> Option<String> {
        let chain = self.base_chain(hook);
        let rules = chain.map_or(&[][..], |chain| &chain.rules);
        let target = format!("{PREFIX}{}", hook.name());
        let is_hook = |rule: &KernelRule| {
            rule.matches_all() && rule.target().and_then(|chain| self.own_name(chain)) == Some(target.as_str())
        };
        let accepts = chain.and_then(|chain| chain.base).is_some_and(|base| base.accepts);
        let place = self.describe(hook.name());
        let position = rules.iter().position(is_hook);
        if self.is_filter() && self.may_accept(rules.iter().take(position.unwrap_or(0)), accepts) {
            return Some(format!("a foreign rule in {place} may accept packets ahead of {target}"));
        }
        let is_led = chain.is_some_and(|chain| chain.live_rules().iter().any(is_hook));
        (!is_led).then(|| format!("{place} does not lead to {target}"))
    }

    /// Whether any of one chain's `rules` is foreign and may accept. `return_accepts` says what leaving that chain does.
    fn may_accept(&self, rules: impl Iterator<Item = &'a KernelRule>, return_accepts: bool) -> bool {
        let mut targets = Vec::new();
        for rule in rules.filter(|rule| !rule.is_felixs) {
            match rule.action {
                KernelAction::Accept => return true,
                KernelAction::Return | KernelAction::Goto(_) if return_accepts => return true,
                _ => targets.extend(rule.target()),
            }
        }
        let mut led_to = self.table.reachable(targets).into_values().flat_map(Chain::live_rules);
        led_to.any(|rule| !rule.is_felixs && rule.action == KernelAction::Accept)
    }

    fn chain_defect(&self, name: &str, chain: &'a Chain, hooks: &[Hook]) -> Option<String> {
        let is_entry = hooks.iter().any(|hook| name.strip_prefix(PREFIX) == Some(hook.name()));
        let Some(last) = chain.rules.last() else {
            let needs_rules = is_entry || starts_with_any(name, &ENDPOINTS) || starts_with_any(name, &POLICIES);
            return needs_rules.then(|| format!("{} is empty", self.describe(name)));
        };
        if let Some(group) = self.emptied_group(chain) {
            return Some(format!("{} is empty", self.describe(group)));
        }
        if !self.is_filter() {
            return None;
        }
        if starts_with_any(name, &[FROM_ENDPOINT, TO_ENDPOINT])
            && !(last.matches_all() && last.action == KernelAction::Drop)
        {
            return Some(format!("{} has lost its final drop", self.describe(name)));
        }
        self.may_accept(chain.live_rules().iter(), true)
            .then(|| format!("a foreign rule in {} may accept packets", self.describe(name)))
    }

    /// A group of staged policies is empty by right. Only the jump to a group that enforces is followed by a return.
    fn emptied_group(&self, chain: &'a Chain) -> Option<&'a str> {
        chain.rules.iter().zip(chain.rules.iter().skip(1)).find_map(|(jump, next)| {
            let target = jump.target().filter(|_| next.action == KernelAction::Return)?;
            let group = self.own_name(target).filter(|name| starts_with_any(name, &GROUPS))?;
            self.table.chains.get(target)?.rules.is_empty().then_some(group)
        })
    }

    /// The interface whose endpoint a chain guards against incoming packets.
    fn endpoint<'n>(&self, full_name: &'n str) -> Option<&'n str> {
        self.own_name(full_name)?.strip_prefix(FROM_ENDPOINT)
    }

    fn interfaces(&self) -> BTreeSet<String> {
        let Some(input) = self.base_chain(Hook::Input) else { return BTreeSet::new() };
        let chains = self.table.chains.iter().filter(|(_, chain)| !chain.rules.is_empty());
        // No interface has a name as long as that of the endpoint for all, so no rule for one interface matches it.
        let is_reached = |name: &&str| matches!(self.follow(input, name, &mut HashSet::new(), 0), Way::Endpoint(found) if found == *name);
        let reached = chains.filter_map(|(name, _)| self.endpoint(name)).take(MAX_INTERFACES).filter(is_reached);
        reached.map(|name| if name == EVERY_INTERFACE { "*" } else { name }.to_owned()).collect()
    }

    fn follow(&self, chain: &'a Chain, interface: &str, seen: &mut HashSet<&'a str>, depth: usize) -> Way<'a> {
        for rule in chain.rules.iter().filter(|rule| rule.matches_all_from(interface)) {
            let target = match &rule.action {
                KernelAction::Continue => continue,
                KernelAction::Return => return Way::Returned,
                KernelAction::Jump(target) | KernelAction::Goto(target) if depth < MAX_DEPTH => target,
                _ => return Way::Decided,
            };
            if let Some(endpoint) = self.endpoint(target) {
                return Way::Endpoint(endpoint);
            }
            // A chain that was seen has returned, and would again.
            let next = self.table.chains.get(target).filter(|_| seen.insert(target));
            match next.map_or(Way::Returned, |next| self.follow(next, interface, seen, depth + 1)) {
                Way::Returned if matches!(rule.action, KernelAction::Jump(_)) => {}
                way => return way,
            }
        }
        Way::Returned
    }
}
