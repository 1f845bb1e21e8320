//! The install and the controller, on a real API server and controller manager with only the shipped RBAC.

mod admission;
mod beacon;
mod chart;
mod election;
mod exposure;
mod faults;
mod image;
mod installs;
mod lifecycle;
mod monitoring;
mod pod;
mod printing;
mod rights;
mod scaling;
mod signer;
mod validation;
