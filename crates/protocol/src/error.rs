//! Bytes that break the wire format.

/// Always the peer's fault, and always the end of its connection.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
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
