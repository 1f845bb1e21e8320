//! The policy that a host holds: in memory, and as the copy on disk.

pub mod copy;
pub mod view;

pub use copy::{CopyFile, RecordHeader, StoredCopy};
pub use view::StoreView;
