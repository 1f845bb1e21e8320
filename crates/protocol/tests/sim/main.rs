//! Both sessions, the store and the log together, in memory.

mod fleet;
mod guarantees;
mod key_format;
mod pings;
mod random;
mod resume;
mod rig;
mod sharing;
