//! Turns a NonClusterHost into a running gateway, and prints the install.
//!
//! [`plan`] decides what should exist and does no I/O. [`run`] watches whatever the plan reads and writes the
//! difference. [`render`] prints the same plan, and [`install`] prints everything that never changes. [`fleet`] is
//! what an administrator does to hosts.

#![forbid(unsafe_code)]

mod address;
pub mod fleet;
pub mod install;
mod kinds;
mod names;
mod pki;
mod plan;
pub mod render;
mod resource;
pub mod run;
mod scaling;
pub mod site;
pub mod yaml;
