//! What is known of a view's age without its content. It is small enough to send and to store.

use crate::message::Update;
use serval_beacon::Beacon;
use serval_calico::KeyFormat;

/// The highest revisions that a view has seen, those of deleted keys included. Zero stands for none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Revisions {
    pub any: u64,
    /// Typha watches each kind separately, so another kind's revision says little about policies.
    pub policies: u64,
    /// Whether the view is one host's scope. The revisions are then those of the store that it was cut from, and a key
    /// can come and go without being written.
    pub of_scope: bool,
}

impl Revisions {
    pub(crate) fn note(&mut self, update: &Update<'_>) {
        let Some(revision) = update.own_revision() else { return };
        self.any = self.any.max(revision);
        if revision > self.policies && KeyFormat::of(update.key).is_some() {
            self.policies = revision;
        }
    }

    /// What has been seen once the view with `other` has taken the place of this one.
    pub(super) fn joined(self, other: Self) -> Self {
        Self { any: self.any.max(other.any), policies: self.policies.max(other.policies), ..other }
    }

    pub(super) fn capped(self, ceiling: u64) -> Self {
        Self { any: self.any.min(ceiling), policies: self.policies.min(ceiling), ..self }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Evidence {
    pub beacon: Option<Beacon>,
    pub revisions: Revisions,
    /// The highest revision seen before the beacon's current run, or zero. A restore may have undone those writes.
    pub before_run: u64,
    pub has_ready_key: bool,
}

impl Evidence {
    pub const BYTES: usize = 48;

    /// Six little-endian numbers: the beacon's two times or zeros, the three revisions, and a sum of 1 for a `Ready`
    /// key and 2 for a scope.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let Beacon { time, since } = self.beacon.unwrap_or(Beacon { time: 0, since: 0 });
        let Revisions { any, policies, of_scope } = self.revisions;
        let flags = u64::from(self.has_ready_key) | u64::from(of_scope) << 1;
        let numbers = [time, since, any, policies, self.before_run, flags];
        std::array::from_fn(|index| numbers[index / 8].to_le_bytes()[index % 8])
    }

    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let [time, since, any, policies, before_run, flags] =
            std::array::from_fn(|n| u64::from_le_bytes(bytes.as_chunks().0[n]));
        Self {
            beacon: (time != 0).then_some(Beacon { time, since }),
            revisions: Revisions { any, policies, of_scope: flags & 2 != 0 },
            before_run,
            has_ready_key: flags & 1 != 0,
        }
    }
}
