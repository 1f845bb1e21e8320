//! Changing the endpoint or the CA under a running fleet. No step that would strand a host is taken unless forced.

mod ca;
mod endpoint;
mod readiness;

pub use self::{
    ca::CaCommand,
    endpoint::EndpointCommand,
    readiness::{NotReady, Requirement, describe},
};
