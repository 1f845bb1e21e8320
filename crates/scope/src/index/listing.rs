//! Says what a host's scope holds now, for snapshots, resumes and metrics.

use hashbrown::HashSet;
use roaring::RoaringBitmap;
use serval_calico::Rank;

use super::{
    EVERY_HOST, Index,
    catalog::ItemId,
    groups::GroupKind,
    run::{HostId, KeyValue},
    terms::union,
};
use crate::{Fallback, meaning::Facts, needs::KeyQuery};

/// A part of a scope. No key is in two parts, so their digests add up to that of the scope.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ScopePart {
    /// What every host gets.
    Base,
    /// What the hosts of one class get besides.
    Class,
    /// The host's own keys that are in neither of those.
    Own,
}

/// Hosts with the same needs have the same class, and then their [`ScopePart::Class`] is the same at any one moment.
///
/// It is a random fingerprint of 128 bits, and means nothing to another index.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Class(u128);

/// Eight hexadecimal digits, which are enough for a person to tell classes apart.
impl std::fmt::Display for Class {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:08x}", self.0 as u32)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// All keys, whether or not a host needs them.
    pub keys: usize,
    /// The keys that every host gets.
    pub base_keys: usize,
    pub hosts: usize,
    pub classes: usize,
    /// The selectors, port names and Services that are being followed.
    pub queries: usize,
    /// How much of [`MAX_WORK`](crate::limits::MAX_WORK) those take.
    pub work: u64,
    /// About what those take in memory, with the keys that they have found.
    pub selector_bytes: usize,
    /// About what the whole index takes, without the bytes of the records.
    pub bytes: usize,
    /// How often a key has been tried against a query, or a HostEndpoint against a policy or a profile, so far.
    pub tries: u64,
    /// The length of all values whose rules have been read so far.
    pub rule_bytes_read: u64,
}

/// The methods that take a host return `None` if it is not attached.
impl<R: KeyValue> Index<R> {
    /// The host with this name, if it is attached.
    pub fn find(&self, name: &str) -> Option<HostId> {
        self.hosts_by_name.get(name).copied().map(HostId)
    }

    /// The number of keys, whether or not a host needs them.
    pub fn keys(&self) -> usize {
        self.catalog.len()
    }

    /// A host's scope, in an order that is safe for a snapshot.
    pub fn scope(&self, host: HostId) -> Option<Vec<&R>> {
        let items = self.scope_items(host)?;
        Some(self.in_safe_order(&items, Some(host)))
    }

    /// One part of a host's scope, by the [`Rank`] that its keys have in a shared stream.
    ///
    /// One part after another is not a safe order. The parts must be merged by rank, and a host's own HostEndpoints,
    /// which can be in any part, must go last.
    pub fn part(&self, host: HostId, part: ScopePart) -> Option<Vec<&R>> {
        let own = self.checked(host)?;
        let items = match part {
            ScopePart::Base => self.members_for(EVERY_HOST),
            ScopePart::Class => self.members_for(own) - self.members_for(EVERY_HOST),
            ScopePart::Own => self.own_keys(own).iter().copied().filter(|&id| !self.shares(own, id)).collect(),
        };
        Some(self.in_safe_order(&items, None))
    }

    /// The number of keys in a host's scope. It takes a union of sets, and no walk over the keys.
    pub fn size(&self, host: HostId) -> Option<usize> {
        Some(self.scope_items(host)?.len() as usize)
    }

    pub fn class(&self, host: HostId) -> Option<Class> {
        Some(Class(self.hosts[self.checked(host)? as usize].class))
    }

    /// The record of a key, if that is in the host's scope.
    pub fn get(&self, host: HostId, key: &[u8]) -> Option<&R> {
        let host = self.checked(host)?;
        let id = self.catalog.find(key)?;
        (self.shares(host, id) || self.owners.get(&id) == Some(&host)).then(|| &self.catalog.item(id).record)
    }

    /// It looks at each host once.
    pub fn counts(&self) -> Counts {
        let classes: HashSet<u128> = self.attached.iter().map(|host| self.hosts[host as usize].class).collect();
        let unnamed = [KeyQuery::Common, KeyQuery::Nodes].iter().filter(|&it| self.answers.contains_key(it)).count();
        Counts {
            keys: self.catalog.len(),
            base_keys: self.members_for(EVERY_HOST).len() as usize,
            hosts: self.attached.len() as usize,
            classes: classes.len(),
            queries: self.searches.len() - unnamed,
            work: self.work,
            selector_bytes: self.selector_bytes(),
            bytes: self.bytes(),
            tries: self.tries,
            rule_bytes_read: self.rule_bytes_read,
        }
    }

    /// The keys that widen the scope of every host or of an attached one, each with a reason.
    pub fn fallbacks(&self) -> Vec<(&[u8], Fallback)> {
        // A profile's labels also decide which endpoints are needed, of those that are yet to come.
        let matters = |&id: &ItemId| {
            let item = self.catalog.item(id);
            !item.groups.is_empty() || matches!(item.facts, Facts::ProfileLabels(..))
        };
        let everything = self.answers.get(&KeyQuery::Everything);
        let hosts = everything.into_iter().flat_map(|&group| self.group(group).holders.all() & &self.attached);
        self.find_fallbacks(self.doubted.iter().filter(matters), hosts, &(&self.doubted_rules | &self.widened))
    }

    /// The keys that widen one host's scope, each with a reason.
    pub fn fallbacks_of(&self, host: HostId) -> Option<Vec<(&[u8], Fallback)>> {
        let own = self.checked(host)?;
        let items =
            if self.doubted.is_empty() { RoaringBitmap::new() } else { self.scope_items(host)? & &self.doubted };
        let groups = &self.hosts[own as usize].groups | &self.hosts[EVERY_HOST as usize].groups;
        Some(self.find_fallbacks(items, [own], &groups))
    }

    /// Those of these items, of the keys that these hosts own, and of the rules of these groups.
    fn find_fallbacks(
        &self,
        items: impl IntoIterator<Item = ItemId>,
        hosts: impl IntoIterator<Item = u32>,
        groups: &RoaringBitmap,
    ) -> Vec<(&[u8], Fallback)> {
        let mut found = Vec::new();
        let mut note = |id, reason: Option<Fallback>| {
            found.extend(reason.map(|reason| (self.catalog.item(id).record.key(), reason)));
        };
        for id in items {
            note(id, self.catalog.item(id).fallback);
        }
        for &id in hosts.into_iter().flat_map(|host| self.own_keys(host)) {
            note(id, self.catalog.item(id).owner_fallback);
        }
        for id in (groups & &self.doubted_rules) | (groups & &self.widened) {
            if let GroupKind::Rules { item, fallback } = self.group(id).kind {
                note(item, fallback);
                note(item, self.widened.contains(id).then_some(Fallback::TooMuchWork));
            }
        }
        found.sort_unstable();
        found.dedup();
        found
    }

    pub(super) fn checked(&self, host: HostId) -> Option<u32> {
        self.attached.contains(host.0).then_some(host.0)
    }

    /// Whether an item is in the base or in the host's class.
    fn shares(&self, host: u32, id: ItemId) -> bool {
        let mut holders = self.catalog.item(id).groups.iter().map(|&group| self.group(group).holders.all());
        holders.any(|holders| holders.contains(host) || holders.contains(EVERY_HOST))
    }

    fn members_for(&self, host: u32) -> RoaringBitmap {
        union(self.hosts[host as usize].groups.iter().map(|id| &self.group(id).members))
    }

    fn scope_items(&self, host: HostId) -> Option<RoaringBitmap> {
        let host = self.checked(host)?;
        let mut items = self.members_for(EVERY_HOST) | self.members_for(host);
        items.extend(self.own_keys(host));
        Some(items)
    }

    fn in_safe_order(&self, items: &RoaringBitmap, host: Option<HostId>) -> Vec<&R> {
        let own = host.map_or(&[][..], |host| self.own_keys(host.0));
        let mut ranks: [Vec<&R>; 4] = Default::default();
        for id in items {
            let item = self.catalog.item(id);
            let rank = if item.rank == Rank::Member && own.contains(&id) { Rank::OwnEndpoint } else { item.rank };
            ranks[rank as usize].push(&item.record);
        }
        ranks.concat()
    }
}
