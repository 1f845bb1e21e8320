//! The ceilings on what a value can cost. Passing one widens a scope, and never narrows it.

/// The most work that the rules of one policy or profile may add to the index. A selector's work is the number of
/// endpoints that it is tried on, times three more than its number of tests. This allows a few selectors that must be
/// tried on each of 250,000 pods. Rules that need more bring in every endpoint, network set and endpoint slice.
pub const MAX_WORK_PER_POLICY: u64 = 8_000_000;

/// The most work for all selectors in use, with the same effect. A selector records at most one match for every four
/// units.
pub const MAX_WORK: u64 = 64_000_000;

/// A selector counts as tried on at least this many endpoints, so that [`MAX_WORK`] also bounds the number of selectors.
pub const MIN_ENDPOINTS_CHARGED: u64 = 64;

/// How many of the policies and profiles that took too much work are tried again at each release.
pub const RETRIES_PER_RELEASE: usize = 4;

/// How many bytes of their values are read for that at each release, on average.
pub const RETRY_BYTES_PER_RELEASE: usize = 512 << 10;

/// A key with more labels and named ports than this is filed only under the names that selectors and rules in use test.
/// In return, a name that comes into use is looked up in each such key. This limit changes no scope.
pub const MAX_FILED_NAMES: usize = 64;
