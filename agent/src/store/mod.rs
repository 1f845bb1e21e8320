//! The policy that a host holds: in memory, and as the copy on disk. Its flows and break-glasses are stored beside that.

pub mod break_glass;
pub mod copy;
pub mod history;
pub mod view;

pub use copy::{CopyFile, RecordHeader, StoredCopy};
pub use view::StoreView;
