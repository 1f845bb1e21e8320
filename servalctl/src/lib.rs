//! The commands that install and operate Serval.
//!
//! [`install`] prints everything that never changes, and [`render`] prints what the controller would write. [`fleet`]
//! is what an administrator does to hosts.

#![forbid(unsafe_code)]

mod command;
pub mod fleet;
pub mod install;
pub mod render;
pub mod yaml;

pub use command::main;
