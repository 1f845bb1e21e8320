//! What a host says to its gateway: a report whenever it changes, and a reply to each question.

#![forbid(unsafe_code)]

mod break_glass;
mod denials;
mod fault;
mod quarantine;
mod question;
mod report;
mod translation;

pub use break_glass::{BreakGlass, BreakGlassEnd, Opening, PortProtocol};
pub use denials::NewlyDenied;
pub use fault::{Fault, Faults};
pub use quarantine::{QuarantineProgress, TunnelNeeds, has_unknown_resolvers};
pub use question::{HostQuestion, HostReply, Reach};
pub use report::{Exposure, FirewallState, HostReport, MAX_REPORT_BYTES, Network};
pub use translation::Translation;
