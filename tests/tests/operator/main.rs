//! The operator's day, on a real API server and controller manager with the shipped RBAC.

mod answers;
mod changing;
mod closing;
mod doctor;
mod enrollment;
mod felix;
mod groups;
mod listing;
mod monitoring;
mod networks;
mod packages;
mod repeating;
mod revoking;
mod signer;

mod debian;
mod kubelet;
mod stage;
