//! Typha's messages, and our extensions of them.

mod decode;
mod encode;
mod kinds;
mod proof;
mod time;

pub(crate) use decode::decode;
pub use encode::{client_preamble, server_preamble, string_revision};
pub(crate) use encode::{enclose_updates, encoded_updates, greeting_preamble};
pub use kinds::{
    ClientHello, Compression, HeldView, Message, Revisions, ServerHello, SyncStatus, SyncerType, Update, UpdateType,
};
pub use proof::AdmissionProof;
pub use serval_scope::FelixNeeds;
pub use time::Timestamp;
