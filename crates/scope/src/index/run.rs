//! What the index takes in, and what it hands out for a change.

use roaring::RoaringBitmap;

/// A key with its value. An empty value means that the key is deleted. The index keeps a clone of each record and hands
/// out more, so clones should share their bytes.
pub trait KeyValue: Clone {
    fn key(&self) -> &[u8];
    fn value(&self) -> &[u8];
}

impl<K: AsRef<[u8]> + Clone, V: AsRef<[u8]> + Clone> KeyValue for (K, V) {
    fn key(&self) -> &[u8] {
        self.0.as_ref()
    }

    fn value(&self) -> &[u8] {
        self.1.as_ref()
    }
}

/// An attached host.
///
/// Its number goes to another host once it is detached. So whoever passes runs to other threads must pass the news of
/// an attachment through the same queue, or the new host could get a run that was meant for the old one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostId(pub(super) u32);

impl HostId {
    /// A small number, which is never more than the most hosts that were attached at once.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A set of hosts.
#[derive(Debug, Clone, Eq)]
pub struct HostSet(pub(super) RoaringBitmap);

impl PartialEq for HostSet {
    fn eq(&self, other: &Self) -> bool {
        // The library's own comparison takes one host at a time, and this takes 64.
        self.len() == other.len() && self.is_subset(other)
    }
}

impl HostSet {
    pub fn contains(&self, host: HostId) -> bool {
        self.0.contains(host.0)
    }

    pub fn len(&self) -> usize {
        self.0.len() as usize
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// About what it takes in memory.
    pub fn bytes(&self) -> usize {
        let parts = self.0.statistics();
        let (listed, bitmaps) = (parts.n_values_array_containers as usize, parts.n_bitset_containers as usize);
        128 + 2 * listed + 8192 * bitmaps + parts.n_bytes_run_containers as usize
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }

    /// Keeps the hosts that are `inside` the other set, or else those that are outside it.
    pub fn keep(&mut self, other: &Self, inside: bool) {
        if inside { self.0 &= &other.0 } else { self.0 -= &other.0 }
    }

    /// By rising number.
    pub fn iter(&self) -> impl Iterator<Item = HostId> {
        self.0.iter().map(HostId)
    }
}

/// Steps that some hosts all take, and that therefore need to be encoded only once.
///
/// A change yields a list of runs. Each host must get the runs that name it in the order of that list.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct SharedChanges<R> {
    /// Never empty.
    pub hosts: HostSet,
    /// Never empty.
    pub steps: Vec<ScopeChange<R>>,
}

/// One update for a host. It has the record that the host loses too, so that a digest of the scope can follow along.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ScopeChange<R> {
    /// The key is new, or has entered the scope.
    Add(R),
    Update {
        old: R,
        new: R,
    },
    /// The key is deleted, or has left the scope. The host must be sent the value of neither record.
    Remove {
        old: R,
        /// The deletion, or the value with which the key left, if the key's own change is the cause.
        cause: Option<R>,
    },
}
