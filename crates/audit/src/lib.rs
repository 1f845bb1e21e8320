//! What servalctl exposure, diff and test find, worked out without I/O.

#![forbid(unsafe_code)]

pub mod assertions;
pub mod diff;
pub mod exposure;
mod refit;
mod warning;
pub mod wording;

pub use refit::refitted;
pub use warning::HostWarning;
