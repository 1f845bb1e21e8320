//! The port on which Felix is served.

mod datastore;
pub mod listener;
pub mod sessions;
mod tracking;
