//! The bytes that carry this crate's types between programs.

use serde::{Deserialize, Serialize};
use serval_calico::Protocol;

/// The first byte of all that is encoded.
pub const FORMAT: u8 = 1;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum MalformedFlows {
    #[error("it is in version {0} of the format, and this program reads version {FORMAT}")]
    Format(u8),
    #[error("it is malformed: {0}")]
    Content(String),
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, vec![FORMAT]).expect("every list has a known length, and a vector has room")
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, MalformedFlows> {
    match bytes.split_first() {
        Some((&FORMAT, rest)) => postcard::from_bytes(rest).map_err(|error| MalformedFlows::Content(error.to_string())),
        Some((&other, _)) => Err(MalformedFlows::Format(other)),
        None => Err(MalformedFlows::Content("it is empty".to_owned())),
    }
}

/// A protocol as its number alone.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Protocol")]
pub(crate) struct ProtocolNumber(u8);
