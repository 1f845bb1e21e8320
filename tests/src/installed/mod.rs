//! A cluster with Calico's objects and the shipped install, for the suites that run the controller.

pub mod calico;
pub mod http;
pub mod keys;
pub mod sandbox;
pub mod world;
