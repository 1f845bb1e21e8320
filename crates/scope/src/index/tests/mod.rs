//! Tests of the whole index. `world`, `plain` and `seeded` form a model that shares no logic with it.

mod cases;
mod plain;
mod seeded;
mod world;

use super::{Index, KeyValue};

impl<R: KeyValue> Index<R> {
    /// With no keys and no hosts, only the base may be left.
    fn assert_empty(&self) {
        assert!(self.catalog.is_empty() && self.rulesets_by_anchor.is_empty());
        assert!(self.host_endpoints.is_empty() && self.doubted.is_empty() && self.lingering.is_empty());
        assert_eq!([self.owned.len(), self.owners.len(), self.rulesets.len(), self.hosts_by_name.len()], [0; 4]);
        assert_eq!([self.groups.len(), self.answers.len(), self.hosts.len()], [1; 3]);
        assert_eq!(self.work, 0);
    }
}
