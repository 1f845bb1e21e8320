//! Keeps a hub's store in step with an upstream. This does the dialling and waiting that a [`Failover`] decides on.

use std::{convert::Infallible, time::Instant};

use serval_backoff::Backoff;
use serval_protocol::{
    client::ClientError,
    failover::{Failover, ServerFreshness, UpstreamSearch},
    feed::Reception,
    freshness::{Resync, ResyncGrounds},
    limits::{BEACON_OVERDUE, OLDER_VIEW_WAIT},
    message::{ClientHello, SyncStatus},
};
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use crate::{
    Audience, Hub, HubEvent, Uplink,
    link::{LinkError, Upstream, UpstreamLink},
};

/// Waits until the hub is opened, then follows `upstream` for ever.
///
/// A connection id in `hello` goes up by one for every tenth of a second from here on.
pub async fn follow<A: Audience>(
    hub: Hub<A>,
    upstream: &impl Upstream,
    hello: ClientHello,
    backoff: Backoff,
    mut uplink: Uplink,
) -> Infallible {
    uplink.during(hub.shared.opened.notified()).await;
    let syncer = hello.syncer.name();
    UpstreamFollower { hub, upstream, uplink, syncer, failover: Failover::new(hello, backoff, Instant::now()) }
        .run()
        .await
}

struct UpstreamFollower<'u, A: Audience, U> {
    hub: Hub<A>,
    upstream: &'u U,
    uplink: Uplink,
    /// The name of the syncer type, for the log.
    syncer: &'static str,
    failover: Failover,
}

impl<A: Audience, U: Upstream> UpstreamFollower<'_, A, U> {
    async fn run(mut self) -> Infallible {
        let syncer = self.syncer;
        loop {
            let Err(error) = self.connect_and_stream().await;
            let pause = self.failover.lost(error.loss(), &mut self.hub.publisher, Instant::now(), rand::random());
            let moved =
                if let LinkError::Session(ClientError::Moved(reason)) = &error { Some(reason.clone()) } else { None };
            let cause = error.into_cause();
            self.hub.audience.report(HubEvent::Lost(&cause));
            match moved {
                Some(reason) => info!(syncer, reason, retry_in = ?pause, "moving to another replica"),
                None => warn!(syncer, error = format!("{cause:#}"), retry_in = ?pause, "no upstream connection"),
            }
            let _ = self.hub.attend(timeout(pause, self.uplink.until_reconnect())).await;
        }
    }

    async fn connect_and_stream(&mut self) -> Result<Infallible, LinkError> {
        self.uplink.dialling();
        if let Some(needs) = self.uplink.needs {
            self.failover.set_needs(needs);
        }
        let opening = self.failover.opening(&self.hub.publisher, Instant::now());
        let mut link = self.hub.attend(self.uplink.during(UpstreamLink::open(self.upstream, &opening))).await?;
        let mut found_by = None;
        loop {
            let (better, search) = self.stream(link, found_by).await?;
            link = better;
            found_by = Some(search);
            match self.failover.overdue_beacon(&self.hub.publisher, Instant::now()) {
                Some(_) => info!(syncer = self.syncer, "leaving a Typha for one that has a later beacon"),
                None => info!(syncer = self.syncer, "leaving a stale replica for one that is in touch with Typha"),
            }
            self.hub.audience.report(HubEvent::LeftStale);
        }
    }

    /// Returns a better link, if this one's server goes stale and a search finds one.
    async fn stream(
        &mut self,
        mut link: UpstreamLink,
        mut found_by: Option<UpstreamSearch>,
    ) -> Result<(UpstreamLink, UpstreamSearch), LinkError> {
        self.failover.connected(&mut self.hub.publisher);
        self.uplink.connected();
        let mut greeted = false;
        let mut search = None;
        loop {
            self.take_in(&mut link, &mut greeted, found_by.take()).await?;
            self.uplink.speak(&mut link.session).map_err(LinkError::Session)?;
            let now = Instant::now();
            let is_overdue = self.failover.overdue_beacon(&self.hub.publisher, now).is_some();
            self.hub.audience.report(HubEvent::BeaconOverdue(is_overdue));
            if !self.failover.needs_search(&link.session, &self.hub.publisher, now) {
                search = None;
            } else if search.is_none() {
                match is_overdue {
                    true => warn!(
                        syncer = self.syncer,
                        "no new beacon for {BEACON_OVERDUE:?}: this Typha has lost the API server, or the controller \
                         cannot write; trying other Typhas"
                    ),
                    false => warn!(syncer = self.syncer, "the replica is out of touch with Typha; looking for another"),
                }
                search = Some(Box::pin(find_fresh(self.upstream, self.failover.search(&self.hub.publisher, now))));
            }
            let exchange = async {
                tokio::select! {
                    outcome = link.exchange(self.uplink.news()) => outcome.map(|()| None),
                    Some(better) = async { Some(search.as_mut()?.await) } => Ok(Some(better)),
                }
            };
            if let Some(better) = self.hub.attend(exchange).await? {
                return Ok(better);
            }
        }
    }

    /// Applies and publishes what the link has read, after what it gave to the search that it was `found_by`.
    async fn take_in(
        &mut self,
        link: &mut UpstreamLink,
        greeted: &mut bool,
        found_by: Option<UpstreamSearch>,
    ) -> Result<(), LinkError> {
        let hub = &mut self.hub;
        let syncer = self.syncer;
        let mut reception = Reception::new(&mut hub.publisher, crate::now());
        let handed = found_by.map_or(Ok(()), |search| search.hand_over(&mut reception));
        let handed = handed.map_err(|rejection| LinkError::Session(rejection.into()));
        let outcome = handed.and_then(|()| link.receive(&mut reception));
        let received = reception.received;
        if let Some(proof) = link.session.take_proof() {
            self.upstream.keep_proof(proof);
        }
        if let Some(resync) = received.resync {
            warn_of(resync, syncer);
        }
        hub.audience.report(HubEvent::Received(received));
        hub.flush().await;
        outcome?;
        if let Some(server) = link.session.server_hello().filter(|_| !std::mem::replace(greeted, true)) {
            info!(syncer, version = server.version, "connected upstream");
            hub.audience.report(HubEvent::Connected(server));
        }
        if link.session.status() == SyncStatus::InSync {
            // After the flush, so that nobody is told that a view is fresh before it is published.
            if let Some(contact) = link.session.contact() {
                hub.shared.note_contact(contact);
            }
            hub.audience.report(HubEvent::InSync { contact: hub.shared.contact() });
        }
        if self.failover.received(&link.session, Instant::now()) {
            info!(syncer, keys = hub.publisher.store().map_or(0, |store| store.len()), "in sync with upstream");
        }
        Ok(())
    }
}

fn warn_of(resync: Resync, syncer: &str) {
    match resync.grounds {
        ResyncGrounds::Restored => {
            warn!(syncer, "following a restore of the datastore: revisions went back, the beacon on")
        }
        ResyncGrounds::WaitedOut => {
            warn!(syncer, "took a view that may be older, because nothing newer was offered for {OLDER_VIEW_WAIT:?}");
        }
        _ => {}
    }
    if resync.is_large_deletion() {
        warn!(syncer, deleted = resync.keys_deleted, of = resync.keys_before, "a resync deleted a large share of keys");
    }
}

/// Dials until a server shows that it is fresh.
async fn find_fresh(upstream: &impl Upstream, mut search: UpstreamSearch) -> (UpstreamLink, UpstreamSearch) {
    let mut asked = None;
    loop {
        sleep(search.pause(asked.take(), rand::random())).await;
        match try_replica(upstream, &mut search).await {
            Ok((link, ServerFreshness::Fresh)) => return (link, search),
            Ok((_, ServerFreshness::Stale)) => debug!(error = "it is stale too", "found no better upstream"),
            Err(error) => {
                asked = error.loss().retry_after();
                debug!(error = format!("{:#}", error.into_cause()), "found no better upstream");
            }
        }
    }
}

async fn try_replica(
    upstream: &impl Upstream,
    search: &mut UpstreamSearch,
) -> Result<(UpstreamLink, ServerFreshness), LinkError> {
    let mut link = UpstreamLink::open(upstream, search.opening()).await?;
    loop {
        link.receive(search)?;
        if let Some(verdict) = search.judge(&link.session, Instant::now()) {
            return Ok((link, verdict));
        }
        link.exchange(std::future::pending()).await?;
    }
}
