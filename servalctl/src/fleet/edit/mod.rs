//! `servalctl close`, `open` and `label`, which change the HostEndpoints that hosts have.

mod close;
mod flags;
mod label;
mod plan;
mod untracked;

pub use close::{CloseCommand, OpenCommand};
pub use label::LabelCommand;
