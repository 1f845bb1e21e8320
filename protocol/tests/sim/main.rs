//! Both sessions, the store and the log together, in memory.

mod guarantees;
mod key_format;
mod random;
mod rig;
