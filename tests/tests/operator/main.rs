//! The operator's day, on a real API server and controller manager with the shipped RBAC.

mod doctor;
mod enrollment;
mod felix;
mod listing;
mod monitoring;
mod packages;
mod signer;

mod debian;
mod stage;
