//! Both sessions, the store and the log together, in memory.

mod chronology;
mod datastore;
mod failover;
mod fleet;
mod freshness;
mod growth;
mod guarantees;
mod health;
mod key_format;
mod pings;
mod random;
mod relay;
mod restore;
mod resume;
mod rig;
mod scopes;
mod scoping;
mod sharing;
