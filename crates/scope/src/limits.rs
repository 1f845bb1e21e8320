//! The ceilings on what a value can cost. Passing one widens a scope, and never narrows it.

/// The longest value that is parsed. Kubernetes stores objects of up to 1.5 MiB. A longer value counts as unreadable.
pub const MAX_VALUE_BYTES: usize = 4 << 20;

/// The longest selector, which has room for a set of a thousand host names. A longer one selects everything.
pub const MAX_SELECTOR_BYTES: usize = 64 << 10;

/// How deep a selector's parentheses may nest, which bounds all recursion. Typha adds a few levels to what a person
/// wrote. A deeper selector selects everything.
pub const MAX_SELECTOR_DEPTH: usize = 32;

/// The most tests in a selector. `has(a)` is one test, and so is `a in {...}`, whatever the size of the set. A selector
/// with more selects everything.
pub const MAX_SELECTOR_TESTS: usize = 512;

/// The longest name of a label in a selector. This limit is Calico's.
pub const MAX_LABEL_BYTES: usize = 512;

/// The most work that the rules of one policy or profile may add to the index. A selector's work is the number of
/// endpoints that it is tried on, times three more than its number of tests. This allows a few selectors that must be
/// tried on each of 250,000 pods. Rules that need more bring in every endpoint, network set and endpoint slice.
pub const MAX_WORK_PER_POLICY: u64 = 8_000_000;

/// The most work for all selectors in use, with the same effect. It bounds the index's memory, because a selector
/// records at most one match for every four units.
pub const MAX_WORK: u64 = 64_000_000;

/// A selector counts as tried on at least this many endpoints, so that [`MAX_WORK`] also bounds the number of selectors.
pub const MIN_ENDPOINTS_CHARGED: u64 = 64;

/// How many of the policies and profiles that took too much work are tried again at each release.
pub const RETRIES_PER_RELEASE: usize = 4;
