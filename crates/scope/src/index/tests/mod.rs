//! Tests of the whole index. `world`, `plain` and `seeded` form a model that shares no logic with it.

mod cases;
mod costs;
mod nodes;
mod plain;
mod seeded;
mod tenants;
mod world;

use super::{
    Index, KeyValue,
    footprint::{IndexFootprint, ruleset_bytes, search_bytes},
};

impl<R: KeyValue> Index<R> {
    /// With no keys and no hosts, only the base may be left.
    fn assert_empty(&self) {
        assert!(self.catalog.is_empty() && self.rulesets_by_anchor.is_empty());
        assert!(self.host_endpoints.is_empty() && self.doubted.is_empty() && self.lingering.is_empty());
        assert_eq!([self.owned.len(), self.owners.len(), self.rulesets.len(), self.hosts_by_name.len()], [0; 4]);
        assert_eq!([self.groups.len(), self.answers.len(), self.hosts.len()], [1; 3]);
        assert!(self.widened.is_empty() && self.doubted_rules.is_empty() && self.answers_by_name.is_empty());
        assert_eq!((self.work, self.searches.len(), self.node_uses), (0, 1, 0));
    }

    /// The counts that each change keeps up are those that a walk over everything gives.
    fn assert_counted(&self) {
        let groups = || self.groups.iter().map(|(_, group)| group);
        let recount = IndexFootprint {
            matches: groups().map(|group| group.members.len() as usize).sum(),
            holdings: groups().map(|group| group.holders.all().len() as usize).sum(),
            searches: self.searches.iter().map(|(_, search)| search_bytes(search)).sum(),
            rulesets: self.rulesets.values().map(ruleset_bytes).sum(),
        };
        assert_eq!(self.footprint, recount);
        assert_eq!(self.work, self.searches.iter().map(|(_, search)| search.work).sum::<u64>());
    }
}
