//! Hosts' flows as tables, JSON and a map, for `servalctl flows` and `serval-agent flows`. The crate has no I/O or clock.
//!
//! A command flattens [`FlowArgs`] into its flags, makes a [`FlowView`], asks hosts the view's query, gives the view
//! each event, and prints what comes back. `servalctl recommend` shares [`RoleLabels`] and [`SurveyAccount`].

#![forbid(unsafe_code)]

mod account;
mod args;
mod fate;
mod fold;
mod json;
mod lines;
mod listening;
mod live;
mod map;
mod parties;
mod roles;
mod scans;
mod table;
#[cfg(test)]
mod tests;
mod unused;
mod view;
mod wording;
mod words;

pub use account::{MAX_NAMED_HOSTS, SurveyAccount, watched_seconds};
pub use args::{FlowArgs, port_range};
pub use live::FOLLOW_INTERVAL;
pub use roles::RoleLabels;
pub use table::padded;
pub use view::{FlowLookups, FlowPrintout, FlowView};
pub use words::{COLUMNS, amount, counted, name_list, paragraphs, span, timestamp, wrapped};
