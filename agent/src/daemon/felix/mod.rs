//! The port on which Felix is served.

mod datastore;
mod listener;
mod tracking;

pub use listener::FelixListener;
