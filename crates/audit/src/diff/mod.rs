//! What `servalctl diff` finds: the connections whose verdict at a host or a pod differs between two states of policy.
//!
//! [`PolicyDiff::of`] compares the states. A [`FlowWatch`] then picks the recorded flows that would be cut out of a survey.

mod changes;
mod findings;
mod flow_match;
mod flows;
mod interfaces;
mod masquerade;
mod objects;
mod orphans;
mod report;
mod sides;
mod state;
mod text;

pub use changes::{AccessChange, ChangeDirection, ChangeRow, ChangedGroup, Ruling, SideChange, Transition};
pub use flows::{CutFlow, CutFlows, FlowWatch};
pub use objects::{EditedObject, ObjectEdit};
pub use report::PolicyDiff;
pub use state::ComparedState;
