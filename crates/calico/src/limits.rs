//! The ceilings on what is parsed. Passing one widens a scope, and never narrows it.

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
