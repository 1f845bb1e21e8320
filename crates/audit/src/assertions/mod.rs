//! `servalctl test`: assertions on who reaches whom, checked against every connection that they cover.

mod breach;
mod check;
mod ends;
mod field;
mod format;
mod junit;
mod peers;
mod ports;
mod report;

pub use breach::{BreakingConnection, EndDecision};
pub use format::Assertion;
pub use report::{AssertionOutcome, AssertionReport, AssertionResult, BreachExtent};
