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

    /// The next batch of a client that lacks one, if that is still there.
    #[inline]
    pub(super) fn after(self, seq: u64) -> Option<&'a Arc<Delivery>> {
        match self {
            Self::Whole(log) => log.after(seq),
            Self::Scope(scope) => scope.after(seq),
        }
    }

    /// The client's next batch and some that follow it as one, if enough clients lack them.
    #[inline]
    pub(super) fn span_from(self, next: &Delivery, compression: Compression) -> Option<Arc<Delivery>> {
        match self {
            Self::Whole(log) => log.span_after(next.position().seq - 1, compression),
            Self::Scope(scope) => scope.span_from(next.position().seq, compression),
        }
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
