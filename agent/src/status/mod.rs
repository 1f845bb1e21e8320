//! What a running agent tells commands on its socket, and how they ask.

pub mod client;
mod schema;

pub use schema::{
    AgentStatus, BREAK_GLASS_PATH, BreakGlassAnswer, BreakGlassRequest, CopyStatus, EXPLAIN_PATH, FLOWS_PATH,
    FlowStatus, LogStatus, NamedFault, QuarantineStatus, SweepStatus,
};
