//! Kubernetes objects, and single requests to the API server. The controller and `servalctl` share them.

#![forbid(unsafe_code)]

pub mod api;
pub mod calico;
mod client;
mod editable;
pub mod event;
pub mod kinds;
pub mod object;

pub use editable::Editable;
