//! The controller and `servalctl` against a real API server and controller manager, holding only the shipped RBAC.

mod admission;
mod aggregated;
mod beacon;
mod chart;
mod election;
mod exposure;
mod faults;
mod felix;
mod image;
mod installs;
mod lifecycle;
mod pod;
mod printing;
mod rights;
mod scaling;
mod validation;

use serval_tests::installed::{calico, http, keys, sandbox, world};
