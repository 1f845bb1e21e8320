//! Felix's side of the agent: the settings that it is started with, and the port on which it is served.

pub mod backend;
pub mod datastore;
pub mod env;
pub mod host_settings;
pub mod listener;
pub mod overrides;
pub mod program;
pub mod sessions;
mod tracking;
