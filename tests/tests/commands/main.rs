//! `servalctl` manages hosts, and the agent follows, on a real API server with the shipped RBAC.

mod answers;
mod assertions;
mod changing;
mod closing;
mod comparing;
mod enrollment;
mod flows;
mod groups;
mod listing;
mod networks;
mod quarantining;
mod repeating;
mod revoking;
