//! The port on which Felix is served.

mod datastore;
pub mod listener;
mod tracking;
