//! The policy that a host holds: in memory, and as the copy on disk.

pub mod copy;
pub mod view;
