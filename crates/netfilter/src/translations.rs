//! Finds the NAT rules that a packet can reach from one hook, and the conditions on the way to each.

use std::collections::{BTreeSet, HashSet};

use serval_report::Translation;

use crate::ruleset::{Destination, Hook, KernelAction, KernelTable};

/// The lowest in their order are kept.
const MAX_TRANSLATIONS: usize = 1024;
/// A chain is followed once for each destination that leads to it, which nested sets can multiply. After this many
/// steps, some tens of milliseconds, the search ends and says that there are more.
const MAX_STEPS: usize = 500_000;

/// The translations, and whether any were left out.
pub fn find(tables: &[&KernelTable], hook: Hook) -> (Vec<Translation>, bool) {
    let mut found = BTreeSet::new();
    let mut has_more = false;
    let mut steps = 0;
    for table in tables {
        let starts = table.chains.iter().filter(|(_, chain)| chain.translates_at(hook));
        let mut waiting: Vec<_> = starts.map(|(name, _)| (name.as_str(), Destination::default())).collect();
        let mut seen = HashSet::new();
        while let Some((name, so_far)) = waiting.pop() {
            let Some(chain) = table.chains.get(name) else { continue };
            for rule in chain.live_rules() {
                steps += rule.destinations.len().max(1);
                if steps > MAX_STEPS {
                    return (found.into_iter().collect(), true);
                }
                // Nothing arrives on loopback but what the host itself sent.
                if rule.interface.starts_with(b"lo\0") {
                    continue;
                }
                for destination in rule.destinations.iter().filter_map(|own| own.intersection(so_far)) {
                    if let KernelAction::Translate { to_address, to_ports } = rule.action {
                        let Destination { protocol, address, ports } = destination;
                        found.insert(Translation { ipv6: table.ipv6, protocol, address, ports, to_address, to_ports });
                        if found.len() > MAX_TRANSLATIONS {
                            found.pop_last();
                            has_more = true;
                        }
                    } else if let Some(target) = rule.target()
                        && seen.insert((target, destination))
                    {
                        waiting.push((target, destination));
                    }
                }
            }
        }
    }
    (found.into_iter().collect(), has_more)
}
