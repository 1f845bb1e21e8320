//! A cluster with Calico's objects and the shipped install, for the suites that run the controller.

pub mod admission;
pub mod admission_cases;
pub mod calico;
pub mod http;
pub mod keys;
pub mod kubelet;
pub mod pod;
pub mod sandbox;
pub mod stage;
pub mod world;
