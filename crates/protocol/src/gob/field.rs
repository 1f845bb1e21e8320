//! The names of the fields in Typha's messages. gob matches fields by name alone.

macro_rules! fields {
    ($($name:ident)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[expect(clippy::upper_case_acronyms, reason = "these are Go's spellings")]
        pub(crate) enum Field {
            $($name,)*
            Unknown,
        }

        impl Field {
            pub(crate) fn named(name: &[u8]) -> Self {
                match str::from_utf8(name) {
                    $(Ok(stringify!($name)) => Self::$name,)*
                    _ => Self::Unknown,
                }
            }

            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)*
                    Self::Unknown => "",
                }
            }
        }
    };
}

fields! {
    Message
    Hostname Info Version SyncerType SupportsDecoderRestart SupportedCompressionAlgorithms SupportsModernPolicyKeys
    ClientConnID SupportsNodeResourceUpdates ServerConnID CompressionAlgorithm
    SyncStatus Timestamp PingTimestamp PongTimestamp
    KVs Key Value Revision V3ResourceVersion TTL UpdateType
    ServalStagesResyncs ServalSkipsACK ServalExtended ServalDigest ServalAge Symbols Removed
    Checked Faults ServalRevision ServalPolicyRevision ServalScoped ServalProbe ServalPassed ServalReport
    ServalNeeds ServalProof ServalFlows
}
