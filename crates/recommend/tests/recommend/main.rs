//! What is recommended for traffic that is written out here. The suite `calico` does the same with real packets.

mod fleet;
mod rules;
mod scans;
mod selection;
