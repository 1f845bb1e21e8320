//! Writes staged policies from hosts' flows, for `servalctl recommend`. The crate has no I/O or clock.
//!
//! A [`Recommender`] takes the events of one survey. When a host's answer is whole, `triage` picks the flows that were in
//! use, and they are added to the tally of the host's role. So a role's policy rests on its own hosts' word alone. At the
//! end, `rules` makes a few rules of each tally, and `text` prints them.
//!
//! Whatever is added up is a sum, a least or a greatest value, so the order of the answers changes nothing.

#![forbid(unsafe_code)]

mod directory;
mod evidence;
mod existing;
mod few;
mod kind;
mod networks;
mod policy;
mod ports;
mod recommender;
mod roles;
mod rules;
mod scans;
mod selectors;
mod tally;
mod text;
mod triage;

pub use existing::ExistingPolicy;
pub use recommender::{NoRecommendation, Recommendation, Recommender, RecommenderInput};
