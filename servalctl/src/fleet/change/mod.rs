//! Changing the endpoint or the CA under a running fleet. No step that would strand a host is taken unless forced.

mod ca;
mod endpoint;
mod gate;
mod readiness;

pub use self::{
    ca::Ca,
    endpoint::Endpoint,
    readiness::{Laggards, Need, describe},
};
