//! Why a server session ended.

use crate::{
    WireError,
    websocket::{FORBIDDEN, GOING_AWAY, RESTARTING},
};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum CloseReason {
    #[error("the client closed the connection")]
    ByClient,
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("the client sent more than a Typha client ever needs to")]
    Flood,
    #[error("the client sent no hello in time")]
    NoHello,
    #[error("the client did not acknowledge the decoder restart in time")]
    NoAck,
    #[error("the client neither answered a ping nor read its backlog in time")]
    NoPong,
    #[error("the client is too far behind to catch up")]
    TooFarBehind,
    #[error("the client cannot read Typha's policy keys: upgrade Felix to Calico 3.32 or later")]
    OldClient,
    #[error("Typha's policy key format changed, so the client must start afresh")]
    FormatChanged,
    #[error("the server is shutting down")]
    Shutdown,
    #[error("another replica has more room")]
    Rebalanced,
    #[error("the client's credential or right has been revoked")]
    Revoked,
    #[error("Felix was told to exit, so that it starts with its new settings")]
    NewSettings,
    #[error("the server failed to encode a snapshot")]
    NoSnapshot,
    #[error("{0}")]
    WrongName(Box<WrongName>),
    #[error("an enrolled host may have only Felix's stream while the scope is Host")]
    WrongSyncer,
    #[error("Felix was told to exit, because on a redial it would drop the keys that left its scope in any order")]
    Redialled,
}

/// A scope for the name in the hello would show what the host must not see, and one for the enrolled name would lack the
/// endpoints that its Felix looks for. The message is short, because a close frame holds only 123 bytes.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("enrolled as {enrolled:?}, not as {claimed:?}")]
pub struct WrongName {
    pub enrolled: String,
    pub claimed: String,
}

impl CloseReason {
    /// A metric label, from a closed set.
    pub fn label(&self) -> &'static str {
        match self {
            Self::ByClient => "client_closed",
            Self::Wire(WireError::Frame(_)) => "bad_frame",
            Self::Wire(WireError::TooLarge { .. }) => "too_large",
            Self::Wire(WireError::Gob(_) | WireError::Snappy(_)) => "bad_gob",
            Self::Wire(WireError::Resume(_)) => "bad_resume",
            Self::Wire(WireError::Unknown { .. } | WireError::Unexpected(_)) => "bad_message",
            Self::NoSnapshot => "internal",
            _ => self.into(),
        }
    }

    /// Whether this is an everyday end, not worth a warning.
    pub fn is_routine(&self) -> bool {
        matches!(self, Self::ByClient | Self::Shutdown | Self::Rebalanced) || self.is_ordered_restart()
    }

    /// Whether a Felix that ends this way was told to exit.
    pub fn is_ordered_restart(&self) -> bool {
        matches!(self, Self::FormatChanged | Self::NewSettings | Self::Redialled)
    }

    pub(super) fn websocket_code(&self) -> u16 {
        match self {
            Self::ByClient => 1000,
            Self::Shutdown => GOING_AWAY,
            Self::Wire(WireError::TooLarge { .. }) => 1009,
            Self::Wire(_) => 1002,
            Self::FormatChanged | Self::Rebalanced => RESTARTING,
            Self::NoSnapshot => 1011,
            Self::WrongName(_) | Self::WrongSyncer => FORBIDDEN,
            _ => 1008,
        }
    }
}
