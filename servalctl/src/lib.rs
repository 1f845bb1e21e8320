//! The commands that install and operate Serval.
//!
//! `install` prints everything that never changes, and `render` prints what the controller would write. `fleet`
//! is what an administrator does to hosts.

#![forbid(unsafe_code)]

mod cluster;
mod command;
mod fleet;
mod install;
mod output;
mod render;
mod table;
pub mod yaml;

pub use command::main;
