//! What servalctl exposure, diff and test find, worked out without I/O.

#![forbid(unsafe_code)]

mod refit;
mod warning;

pub use refit::refitted;
pub use warning::HostWarning;
