//! Finds the NAT rules that an arriving packet can reach, and the conditions on the way to each.

use std::collections::{BTreeSet, HashSet};

use serval_report::Translation;

use crate::ruleset::{Destination, KernelAction, KernelTable};

/// The lowest in their order are kept.
const MAX_TRANSLATIONS: usize = 1024;
/// A chain is followed once for each destination that leads to it, which nested sets can multiply. After this many
/// steps, some tens of milliseconds, the search ends and says that there are more.
const MAX_STEPS: usize = 500_000;

/// The translations, and whether any were left out.
pub fn find(tables: &[&KernelTable]) -> (Vec<Translation>, bool) {
    let mut search = TranslationFinder::default();
    let is_finished = tables.iter().all(|table| search.follow(table).is_some());
    (search.found.into_iter().collect(), search.has_more || !is_finished)
}

#[derive(Default)]
struct TranslationFinder {
    found: BTreeSet<Translation>,
    has_more: bool,
    steps: usize,
}

impl TranslationFinder {
    /// `None` if it ran out of steps.
    fn follow(&mut self, table: &KernelTable) -> Option<()> {
        let starts = table.chains.iter().filter(|(_, chain)| chain.translates_arrivals());
        let mut waiting: Vec<_> = starts.map(|(name, _)| (name.as_str(), Destination::default())).collect();
        let mut seen = HashSet::new();
        while let Some((name, so_far)) = waiting.pop() {
            let Some(chain) = table.chains.get(name) else { continue };
            for rule in chain.live_rules() {
                self.steps = Some(self.steps + rule.destinations.len().max(1)).filter(|steps| *steps <= MAX_STEPS)?;
                // Nothing arrives on loopback but what the host itself sent.
                if rule.interface.starts_with(b"lo\0") {
                    continue;
                }
                for destination in rule.destinations.iter().filter_map(|own| own.intersection(so_far)) {
                    if let KernelAction::Translate { to_address, to_ports } = rule.action {
                        let Destination { protocol, address, ports } = destination;
                        self.add(Translation { ipv6: table.ipv6, protocol, address, ports, to_address, to_ports });
                    } else if let Some(target) = rule.target()
                        && seen.insert((target, destination))
                    {
                        waiting.push((target, destination));
                    }
                }
            }
        }
        Some(())
    }

    fn add(&mut self, translation: Translation) {
        self.found.insert(translation);
        if self.found.len() > MAX_TRANSLATIONS {
            self.found.pop_last();
            self.has_more = true;
        }
    }
}
