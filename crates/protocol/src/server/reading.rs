//! What one client reads: a whole log, or the part of a run log that concerns its host.

use std::{sync::Arc, time::Instant};

use super::source::Source;
use crate::{
    feed::{Delivery, FeedHead, Log, Position, scoped::ScopeView},
    message::{Compression, SyncerType},
};

#[derive(Debug, Clone, Copy)]
pub(super) enum ClientFeed<'a> {
    Whole(&'a Log),
    Scope(ScopeView<'a>),
}

impl<'a> ClientFeed<'a> {
    #[inline]
    pub(super) fn of(source: &'a impl Source, syncer: SyncerType) -> Self {
        source.scope().map_or_else(|| Self::Whole(source.log(syncer)), Self::Scope)
    }

    /// The store, and the position of the last batch for this client. `None` until there is a complete store.
    #[inline]
    pub(super) fn head(self) -> Option<(&'a FeedHead, Position)> {
        match self {
            Self::Whole(log) => log.head.as_ref().map(|head| (head, head.position)),
            Self::Scope(scope) => scope.head(),
        }
    }

    /// The client's next batch, if that is still there.
    #[inline]
    pub(super) fn after(self, seq: u64) -> Option<&'a Arc<Delivery>> {
        match self {
            Self::Whole(log) => log.after(seq),
            Self::Scope(scope) => scope.after(seq),
        }
    }

    #[inline]
    pub(super) fn span_after(self, seq: u64, compression: Compression) -> Option<Arc<Delivery>> {
        if let Self::Whole(log) = self { log.span_after(seq, compression) } else { None }
    }

    /// The client has been sent every batch.
    #[inline]
    pub(super) fn caught_up(self) {
        if let Self::Scope(scope) = self {
            scope.caught_up();
        }
    }

    /// When the format of policy keys last changed. A Felix that redials a scope restarts in any case.
    #[inline]
    pub(super) fn format_changed(self) -> Option<Instant> {
        if let Self::Whole(log) = self { log.format_changed } else { None }
    }
}
