//! Keeps a hub's store in step with an upstream. This does the dialling and waiting that a [`Failover`] decides on.

use std::{convert::Infallible, sync::atomic::Ordering::Relaxed, time::Instant};

use serval_protocol::{
    client::{ClientError, Sink},
    content::{Digest, EntryId},
    failover::{Failover, Search, Verdict},
    feed::{Publisher, Rejection},
    message::{ClientHello, SyncStatus, Update},
};
use tokio::time::sleep;
use tracing::{debug, info, warn};

use crate::{
    Audience, Backoff, Hub, Report,
    hub::HostReport,
    link::{Link, LinkError, Upstream},
};

/// Waits until the hub is opened, then follows `upstream` for ever.
///
/// A connection id in `hello` goes up by one for every tenth of a second from here on.
pub async fn follow<A: Audience>(
    hub: Hub<A>,
    upstream: &impl Upstream,
    hello: ClientHello,
    backoff: Backoff,
) -> Infallible {
    hub.shared.follows.store(true, Relaxed);
    hub.shared.opened.notified().await;
    let syncer = hello.syncer.name();
    Follower { hub, upstream, syncer, failover: Failover::new(hello, backoff.0, Instant::now()) }.run().await
}

struct Follower<'u, A: Audience, U> {
    hub: Hub<A>,
    upstream: &'u U,
    /// The name of the syncer type, for the log.
    syncer: &'static str,
    failover: Failover,
}

impl<A: Audience, U: Upstream> Follower<'_, A, U> {
    async fn run(mut self) -> Infallible {
        let syncer = self.syncer;
        loop {
            let Err(error) = self.connect_and_stream().await;
            let pause = self.failover.lost(error.loss(), &mut self.hub.publisher, Instant::now(), rand::random());
            let moved =
                if let LinkError::Session(ClientError::Moved(reason)) = &error { Some(reason.clone()) } else { None };
            let cause = error.into_cause();
            self.hub.audience.report(Report::Lost(&cause));
            match moved {
                Some(reason) => info!(syncer, reason, retry_in = ?pause, "moving to another replica"),
                None => warn!(syncer, error = format!("{cause:#}"), retry_in = ?pause, "no upstream connection"),
            }
            self.hub.attend(sleep(pause)).await;
        }
    }

    async fn connect_and_stream(&mut self) -> Result<Infallible, LinkError> {
        let opening = self.failover.opening(&self.hub.publisher, Instant::now());
        let mut link = self.hub.attend(Link::open(self.upstream, &opening)).await?;
        loop {
            link = self.stream(link).await?;
            info!(syncer = self.syncer, "leaving a stale replica for one that is in touch with Typha");
            self.hub.audience.report(Report::LeftStale);
        }
    }

    /// Returns a better link, if this one's server goes stale and a search finds one.
    async fn stream(&mut self, mut link: Link) -> Result<Link, LinkError> {
        self.failover.connected(&mut self.hub.publisher);
        let shared = self.hub.shared.clone();
        let mut greeted = false;
        let mut reported = HostReport::default();
        let mut search = None;
        loop {
            self.take_in(&mut link, &mut greeted).await?;
            self.speak(&mut link, &mut reported);
            let now = Instant::now();
            if !self.failover.needs_search(&link.session, &self.hub.publisher, now) {
                search = None;
            } else if search.is_none() {
                warn!(syncer = self.syncer, "the replica is out of touch with Typha; looking for another");
                search = Some(Box::pin(find_fresh(self.upstream, self.failover.search(&self.hub.publisher, now))));
            }
            let exchange = async {
                tokio::select! {
                    outcome = link.exchange(shared.news.notified()) => outcome.map(|()| None),
                    Some(better) = async { Some(search.as_mut()?.await) } => Ok(Some(better)),
                }
            };
            if let Some(better) = self.hub.attend(exchange).await? {
                return Ok(better);
            }
        }
    }

    /// Tells a gateway what has changed since `reported`.
    fn speak(&self, link: &mut Link, reported: &mut HostReport) {
        let host = self.hub.shared.host();
        let is_sent = match (&host.felix_version, host.faults) {
            _ if *host == *reported => false,
            (version, Some(faults)) => link.session.report_health(version.as_deref().unwrap_or_default(), faults),
            (Some(version), None) => link.session.report_felix(version),
            (None, None) => false,
        };
        if is_sent {
            reported.clone_from(&host);
        }
        if self.hub.shared.heartbeat_due.swap(false, Relaxed) {
            link.session.heartbeat();
        }
    }

    /// Applies and publishes what the link has read.
    async fn take_in(&mut self, link: &mut Link, greeted: &mut bool) -> Result<(), LinkError> {
        let hub = &mut self.hub;
        let syncer = self.syncer;
        let seen_behind = hub.publisher.seen_behind();
        let mut sink = Counting { publisher: &mut hub.publisher, updates: 0, resumed: false };
        let outcome = link.receive(&mut sink);
        let Counting { updates, resumed, .. } = sink;
        hub.audience.report(Report::Received(updates));
        if resumed {
            hub.audience.report(Report::Resumed);
        }
        if hub.publisher.seen_behind() > seen_behind {
            hub.audience.report(Report::Behind);
        }
        hub.flush().await;
        outcome?;
        if let Some(server) = link.session.server_hello().filter(|_| !std::mem::replace(greeted, true)) {
            info!(syncer, version = server.version, "connected upstream");
            hub.audience.report(Report::Connected(server));
        }
        if link.session.status() == SyncStatus::InSync {
            // After the flush, so that nobody is told that a view is fresh before it is published.
            if let Some(contact) = link.session.contact() {
                hub.shared.note_contact(contact);
            }
            hub.audience.report(Report::InSync { contact: hub.shared.contact() });
        }
        if self.failover.received(&link.session, Instant::now()) {
            info!(syncer, keys = hub.publisher.store().map_or(0, |store| store.len()), "in sync with upstream");
        }
        Ok(())
    }
}

/// Dials until a server says in its hello that it is in touch with Typha.
async fn find_fresh(upstream: &impl Upstream, mut search: Search) -> Link {
    let mut asked = None;
    loop {
        sleep(search.pause(asked.take(), rand::random())).await;
        match try_replica(upstream, &mut search).await {
            Ok((link, Verdict::Fresh)) => return link,
            Ok((_, Verdict::Stale)) => debug!(error = "it is stale too", "found no better replica"),
            Err(error) => {
                asked = error.loss().retry_after();
                debug!(error = format!("{:#}", error.into_cause()), "found no better replica");
            }
        }
    }
}

async fn try_replica(upstream: &impl Upstream, search: &mut Search) -> Result<(Link, Verdict), LinkError> {
    let mut link = Link::open(upstream, search.opening()).await?;
    loop {
        link.receive(search)?;
        if let Some(verdict) = search.judge(&link.session, Instant::now()) {
            return Ok((link, verdict));
        }
        link.exchange(std::future::pending()).await?;
    }
}

struct Counting<'p> {
    publisher: &'p mut Publisher,
    updates: usize,
    resumed: bool,
}

impl Sink for Counting<'_> {
    fn updates(&mut self, updates: &[Update<'_>]) -> Result<(), Rejection> {
        self.updates += updates.len();
        self.publisher.updates(updates)
    }

    fn status(&mut self, status: SyncStatus) -> Result<(), Rejection> {
        self.publisher.status(status)
    }

    fn sketch(&mut self, symbols: usize) -> Option<Vec<u8>> {
        self.publisher.sketch(symbols)
    }

    fn resumed(&mut self, removed: &[EntryId], digest: Digest) -> Result<(), Rejection> {
        self.publisher.resumed(removed, digest).inspect(|()| self.resumed = true)
    }
}
