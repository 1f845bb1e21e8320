//! How this host is set up: its credential, its mode, its failsafes, and Felix's keys and settings.

pub mod backend;
pub mod certificate;
pub mod failsafes;
pub mod felix_env;
mod fixed_settings;
pub mod keys;
pub mod mode;
pub mod overrides;
pub mod profile;
pub mod rotation;
pub mod stored_directions;
pub mod written_env;
