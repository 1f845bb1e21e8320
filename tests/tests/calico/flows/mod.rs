//! What hosts make of real connections.

mod logs;
