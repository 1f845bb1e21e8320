//! What servalctl exposure, diff and test find, worked out without I/O.

#![forbid(unsafe_code)]

pub mod assertions;
mod blind_spots;
pub mod diff;
pub mod exposure;
mod protocols;
mod refit;
mod warning;
pub mod wording;

pub use blind_spots::blind_spots_of_files;
pub use refit::refitted;
pub use warning::HostWarning;
