//! Keeps a hub's store in step with an upstream, through any number of connections.

use std::{
    convert::Infallible,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serval_protocol::{
    client::{ClientError, Sink},
    content::{Digest, EntryId},
    feed::{Publisher, Rejection},
    message::{ClientHello, Held, SyncStatus, Update},
};
use tokio::time::sleep;
use tracing::{debug, info, warn};

use crate::{
    Audience, Backoff, Hub, Report,
    hub::HostReport,
    link::{Link, Upstream},
    tunnel::Refused,
};

/// A connection that ends sooner than this does not reset the backoff.
const STABLE: Duration = Duration::from_secs(10);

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
    Follower { hub, upstream, hello, backoff, started: Instant::now(), synced: None }.run().await
}

struct Follower<'u, A: Audience, U> {
    hub: Hub<A>,
    upstream: &'u U,
    hello: ClientHello,
    backoff: Backoff,
    started: Instant,
    /// When the current connection came into sync.
    synced: Option<Instant>,
}

impl<A: Audience, U: Upstream> Follower<'_, A, U> {
    async fn run(mut self) -> Infallible {
        let syncer = self.hello.syncer.name();
        loop {
            let Err(error) = self.connect_and_stream().await;
            // An unfinished resync is of no more use.
            self.hub.publisher.begin_resync();
            self.hub.audience.report(Report::Lost(&error));
            let moved = matches!(error.downcast_ref(), Some(ClientError::Moved(_)));
            if self.synced.take().is_some_and(|since| moved || since.elapsed() >= STABLE) {
                self.backoff.reset();
            }
            let pause = self.backoff.pause(retry_after(&error));
            match error.downcast_ref() {
                Some(ClientError::Moved(reason)) => {
                    info!(syncer, reason, retry_in = ?pause, "moving to another replica")
                }
                _ => warn!(syncer, error = format!("{error:#}"), retry_in = ?pause, "no upstream connection"),
            }
            self.hub.attend(sleep(pause)).await;
        }
    }

    async fn connect_and_stream(&mut self) -> Result<Infallible> {
        let mut link = self.hub.attend(Link::open(self.upstream, self.hello(), self.held())).await?;
        loop {
            link = self.stream(link).await?;
            info!(syncer = self.hello.syncer.name(), "leaving a stale replica for one that is in touch with Typha");
            self.hub.audience.report(Report::LeftStale);
        }
    }

    fn held(&self) -> Option<(Held, Instant)> {
        let now = Instant::now();
        self.hub.publisher.held(now).map(|held| (held, now))
    }

    /// Returns a better link, if this one's server goes stale. It is kept until then: all of them may be stale, and
    /// it is the first to know when Typha is back.
    async fn stream(&mut self, mut link: Link) -> Result<Link> {
        self.hub.publisher.begin_resync();
        self.synced = None;
        let (mut greeted, mut reported, mut search) = (false, HostReport::default(), None);
        let shared = self.hub.shared.clone();
        loop {
            self.take_in(&mut link, &mut greeted).await?;
            self.speak(&mut link, &mut reported);
            // A search tells other servers what is held when it starts, so it runs only while that stands still.
            let is_changing = self.synced.is_some() && self.held().is_some_and(|(held, _)| held.age < STABLE);
            if is_changing || !link.session.server_is_stale(Instant::now()) {
                search = None;
            } else if search.is_none() {
                warn!(syncer = self.hello.syncer.name(), "the replica is out of touch with Typha; looking for another");
                search = Some(Box::pin(find_fresh(self.upstream, self.hello(), self.held(), self.backoff.clone())));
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

    /// The hello for a new connection. A connection id that is not zero grows, so the newest connection has the highest.
    fn hello(&self) -> ClientHello {
        let growth = if self.hello.connection_id == 0 { 0 } else { self.started.elapsed().as_millis() / 100 };
        ClientHello { connection_id: self.hello.connection_id.wrapping_add(growth as u64), ..self.hello.clone() }
    }

    /// Applies and publishes what the link has read.
    async fn take_in(&mut self, link: &mut Link, greeted: &mut bool) -> Result<()> {
        let (hub, syncer) = (&mut self.hub, self.hello.syncer.name());
        let seen_behind = hub.publisher.seen_behind();
        let mut sink = Counting { publisher: &mut hub.publisher, updates: 0, resumed: false };
        let outcome = link.receive(&mut sink);
        let Counting { updates, resumed, .. } = sink;
        hub.audience.report(Report::Received(updates));
        let happened = [(resumed, Report::Resumed), (hub.publisher.seen_behind() > seen_behind, Report::Behind)];
        happened.into_iter().filter(|(did, _)| *did).for_each(|(_, report)| hub.audience.report(report));
        hub.flush().await;
        outcome?;
        if let Some(server) = link.session.server_hello().filter(|_| !std::mem::replace(greeted, true)) {
            info!(syncer, version = server.version, "connected upstream");
            hub.audience.report(Report::Connected(server));
        }
        if link.session.status() == SyncStatus::InSync {
            // After the flush, so that nobody is told that a view is fresh before it is published.
            link.session.contact().into_iter().for_each(|contact| hub.shared.note_contact(contact));
            hub.audience.report(Report::InSync { contact: hub.shared.contact() });
            if self.synced.is_none() {
                info!(syncer, keys = hub.publisher.store().map_or(0, |store| store.len()), "in sync with upstream");
                self.synced = Some(Instant::now());
            }
        }
        Ok(())
    }
}

fn retry_after(error: &anyhow::Error) -> Option<Duration> {
    error.downcast_ref::<Refused>()?.retry_after
}

/// Dials until a server says in its hello that it is in touch with Typha.
async fn find_fresh(
    upstream: &impl Upstream,
    hello: ClientHello,
    held: Option<(Held, Instant)>,
    mut backoff: Backoff,
) -> Link {
    backoff.reset();
    let mut asked = None;
    loop {
        sleep(backoff.pause(asked)).await;
        let attempt = async {
            let mut link = Link::open(upstream, ClientHello { skips_ack: false, ..hello.clone() }, held).await?;
            link.greet().await?;
            ensure!(link.session.server_is_fresh(Instant::now()), "it is stale too");
            Ok(link)
        };
        match attempt.await {
            Ok(link) => return link,
            Err(error) => {
                debug!(error = format!("{error:#}"), "found no better replica");
                asked = retry_after(&error);
            }
        }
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
