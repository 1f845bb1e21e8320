//! Bytes that break the wire format.

use crate::limits::MAX_STORE_BYTES;

/// Always the peer's fault, and always the end of its connection.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    #[error("malformed gob: {0}")]
    Gob(&'static str),
    #[error("malformed snappy stream: {0}")]
    Snappy(&'static str),
    #[error("malformed WebSocket frame: {0}")]
    Frame(&'static str),
    #[error("malformed resume: {0}")]
    Resume(&'static str),
    #[error("{what} is over the limit of {limit}")]
    TooLarge { what: &'static str, limit: usize },
    #[error("unknown {what} {name:?}")]
    Unknown { what: &'static str, name: Box<str> },
    #[error("unexpected {0}")]
    Unexpected(&'static str),
}

impl WireError {
    pub(crate) fn unknown(what: &'static str, name: &[u8]) -> Self {
        Self::Unknown { what, name: crate::text::text(name).into() }
    }
}

/// Why what an upstream sent is not taken. The store stays as it was, and the connection must end.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("the upstream's keys and values are over the limit of {MAX_STORE_BYTES} bytes")]
    StoreFull,
    #[error("the upstream is behind: it has an earlier revision of {0}")]
    Behind(String),
    #[error("the difference does not lead to the upstream's digest, so a snapshot comes next")]
    Mismatch,
    #[error("the upstream may be behind: it differs in {0}, and nothing shows that it is the newer")]
    MayBeBehind(String),
    #[error("the upstream is behind: its beacon is {0} s earlier")]
    EarlierBeacon(u64),
    #[error("the upstream is in sync but lacks the datastore's Ready key, so it has lost its data")]
    NoReadyKey,
}

impl Rejection {
    /// Whether a view was refused because it could take clients back in time.
    pub fn is_of_older_view(&self) -> bool {
        !matches!(self, Self::StoreFull | Self::Mismatch)
    }
}
