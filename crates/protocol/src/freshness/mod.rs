//! Evidence, carried in the content, of how new a view is. `docs/internals/ordering.md` gives the rules that order two views.

mod deletions;
mod evidence;
mod history;
mod relevance;
mod signs;

pub use evidence::Evidence;
pub(crate) use history::ViewHistory;
pub use history::{Resync, ResyncGrounds};
