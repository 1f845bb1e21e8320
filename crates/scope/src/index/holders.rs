//! The hosts that hold a group: those that need it, and those that needed it until recently.

use hashbrown::{HashMap, hash_map::Entry};
use roaring::RoaringBitmap;

#[derive(Debug, Default)]
pub(super) struct Holders {
    all: RoaringBitmap,
    /// How many reasons a host has besides its first. Most have one, so most changes are operations on whole sets.
    more_reasons: HashMap<u32, u32>,
    /// Those whose last reason went since the last call of [`Self::age`].
    recent: RoaringBitmap,
    /// Those whose last reason went before that.
    due: RoaringBitmap,
}

impl Holders {
    pub(super) fn all(&self) -> &RoaringBitmap {
        &self.all
    }

    pub(super) fn has_reason(&self, host: u32) -> bool {
        self.all.contains(host) && !self.recent.contains(host) && !self.due.contains(host)
    }

    /// Those of `hosts` that have no reason to hold the group.
    pub(super) fn without_reason(&self, hosts: &RoaringBitmap) -> RoaringBitmap {
        (hosts - &self.all) | (hosts & &self.recent) | (hosts & &self.due)
    }

    pub(super) fn is_lingering(&self) -> bool {
        !self.recent.is_empty() || !self.due.is_empty()
    }

    /// Gives each of the hosts one more reason.
    pub(super) fn add_reason(&mut self, hosts: &RoaringBitmap) {
        // Each host that attaches comes this way, and an operation on whole sets would copy all other holders.
        if let Some(host) = hosts.min().filter(|&host| hosts.len() == 1 && !self.all.contains(host)) {
            self.all.insert(host);
            return;
        }
        for host in hosts - self.without_reason(hosts) {
            *self.more_reasons.entry(host).or_default() += 1;
        }
        self.all |= hosts;
        self.recent -= hosts;
        self.due -= hosts;
    }

    /// Takes one reason from each of the hosts. One that has none left lingers.
    pub(super) fn remove_reason(&mut self, hosts: &RoaringBitmap) {
        if self.more_reasons.is_empty() {
            self.recent |= hosts;
            return;
        }
        for host in hosts {
            match self.more_reasons.entry(host) {
                Entry::Vacant(_) => _ = self.recent.insert(host),
                Entry::Occupied(count) if *count.get() == 1 => _ = count.remove(),
                Entry::Occupied(mut count) => *count.get_mut() -= 1,
            }
        }
    }

    /// Returns the hosts that have lingered since before the previous call. The caller removes them.
    pub(super) fn age(&mut self) -> RoaringBitmap {
        std::mem::replace(&mut self.due, std::mem::take(&mut self.recent))
    }

    /// Removes the hosts, whatever reasons they have.
    pub(super) fn remove(&mut self, hosts: &RoaringBitmap) {
        self.all -= hosts;
        self.recent -= hosts;
        self.due -= hosts;
        if !self.more_reasons.is_empty() {
            for host in hosts {
                self.more_reasons.remove(&host);
            }
        }
    }
}
