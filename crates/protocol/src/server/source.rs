//! What a server session needs from whoever runs it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serval_report::{HostReply, HostReport};

use super::CloseReason;
use crate::{
    feed::{
        CatchupRequest, Delivery, Log,
        scoped::{ScopeQuery, ScopeView},
    },
    message::{AdmissionProof, ClientHello, SyncerType},
};

/// What a session reads from and reports to.
pub trait Source {
    fn log(&self, syncer: SyncerType) -> &Log;
    /// The answer comes back through [`ServerSession::answer`](super::ServerSession::answer). A session has one
    /// request open at most.
    fn request(&self, syncer: SyncerType, want: CatchupRequest);
    /// False where the content comes from here, as in a stand-in for Typha. It then announces no extension.
    fn is_relay(&self) -> bool {
        true
    }

    /// The last in-sync contact with Typha, if there was any.
    fn contact(&self, syncer: SyncerType) -> Option<Instant>;

    fn notice(&self, notice: Notice<'_>);

    /// Why the client, whose hello has just been noticed, gets no stream.
    fn refusal(&self) -> Option<CloseReason> {
        None
    }

    /// A proof that is newer than any that the client has. Each is given once.
    fn take_proof(&self) -> Option<AdmissionProof> {
        None
    }

    /// What the client reads in place of the log, if it gets only its scope. That must not change after the hello.
    fn scope(&self) -> Option<ScopeView<'_>> {
        None
    }

    /// As [`Self::request`], for a client that has a [`Self::scope`].
    fn request_scope(&self, _ask: ScopeQuery) {}
}

#[derive(Debug, Clone, Copy)]
pub enum Notice<'a> {
    /// Also the cue to open that syncer's upstream.
    Hello(&'a ClientHello),
    Delivered {
        syncer: SyncerType,
        delivery: &'a Delivery,
        in_sync: bool,
    },
    /// The client is getting a difference from what it held, or else a snapshot.
    Joined {
        resumed: bool,
    },
    InSync(SyncerType),
    /// The round trip of a ping.
    Pong(SyncerType, Duration),
    /// What an agent says of its host. This replaces what it said before.
    Report(&'a Arc<HostReport>),
    /// The reply to the question with this number.
    Reply(u64, &'a HostReply),
}
