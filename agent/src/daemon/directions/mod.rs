//! Follows the cluster to a new endpoint or a new CA. The kubeconfig changes only to what has just been seen to work.

mod endpoint;

use std::{
    convert::Infallible,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use serval_backoff::Backoff;
use serval_cli::printable;
use serval_enrollment::{Directions, Trust};
use serval_net::tunnel::TunnelRefused;
use serval_relay::UplinkCommand;
use tokio::time::sleep;
use tracing::{info, warn};

use self::endpoint::{TrustedCas, TrustedEndpoint};
use super::running_agent::RunningAgent;
use crate::config::StoredDirections;

/// For news in the stream, which costs no request.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// For an edit of the kubeconfig.
const READ_EVERY: Duration = Duration::from_secs(30);
/// Where no controller announces the directions. A host then also asks with each new tunnel.
const ASK_EVERY: Duration = Duration::from_secs(300);
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(30));
/// A host that has its tunnel, and has failed for this long, tries a tenth as often.
const PATIENT_AFTER: Duration = Duration::from_secs(600);
/// Without a tunnel, before anything but the kubeconfig's own way is tried.
const FALL_BACK_AFTER: Duration = Duration::from_secs(10);
/// For the tunnel's own copy of the kubeconfig to be read again.
const RELOAD: Duration = Duration::from_millis(1100);
const MAX_CAUSE_CHARS: usize = 300;

#[derive(PartialEq)]
struct DirectionsNews {
    /// The hash of the directions, and the time over which to spread requests.
    announced: Option<(String, Duration)>,
    /// The number of the tunnel that is in sync.
    tunnel: Option<u64>,
}

pub struct DirectionsFollower {
    agent: Arc<RunningAgent>,
    /// A kubeconfig that `join` did not write is somebody else's to change.
    may_write: bool,
    /// What was new when it last asked, and when that was.
    asked: Option<(DirectionsNews, Instant)>,
    cut_off_since: Option<Instant>,
    /// Whether the host's public CAs alone have accepted the certificate that the cluster is changing to.
    public_works: bool,
}

impl DirectionsFollower {
    pub fn new(agent: Arc<RunningAgent>, may_write: bool) -> Self {
        let follower = Self { agent, may_write, asked: None, cut_off_since: None, public_works: false };
        follower.tell(None);
        follower
    }

    fn kubeconfig(&self) -> &Path {
        &self.agent.host.kubeconfig
    }

    pub async fn run(mut self) -> Infallible {
        let (mut backoff, mut last_fine) = (BACKOFF, Instant::now());
        loop {
            let seen = self.news();
            let has_tunnel = seen.tunnel.is_some();
            self.cut_off_since = (!has_tunnel).then(|| self.cut_off_since.unwrap_or_else(Instant::now));
            let outcome = if self.may_write { self.follow().await } else { Ok(()) };
            let stuck =
                outcome.err().map(|error| printable(&format!("{error:#}")).chars().take(MAX_CAUSE_CHARS).collect());
            let pause = match (has_tunnel, &stuck) {
                (true, None) => {
                    backoff.reset();
                    last_fine = Instant::now();
                    READ_EVERY
                }
                (true, Some(_)) if last_fine.elapsed() > PATIENT_AFTER => backoff.pause(None) * 10,
                _ => backoff.pause(None),
            };
            self.tell(stuck);
            let until = Instant::now() + pause;
            while Instant::now() < until && self.news() == seen {
                sleep(LOOK_EVERY).await;
            }
        }
    }

    fn news(&self) -> DirectionsNews {
        let announced = self.agent.policy.streamed().and_then(|view| view.announced_directions());
        let tunnel = self.agent.policy.tunnel();
        DirectionsNews { announced, tunnel: tunnel.is_in_sync.then_some(tunnel.count) }
    }

    fn tell(&self, stuck: Option<String>) {
        let current = TrustedEndpoint::load(self.kubeconfig()).ok();
        let mut report = self.agent.base_report.lock();
        if let Some(cause) = stuck.as_ref().filter(|_| report.stuck != stuck) {
            warn!("this host keeps its endpoint and its CAs: {cause}");
        }
        report.trusts = current.as_ref().filter(|_| !self.agent.gateway.is_fronted()).map(|current| {
            let public = self.public_works.then(|| Trust::PUBLIC.to_owned());
            current.trust.pinned.fingerprints().into_iter().chain(public).collect()
        });
        report.endpoint = current.map(|it| it.server);
        report.stuck = stuck;
    }

    async fn follow(&mut self) -> Result<()> {
        // The tunnel reports a kubeconfig that cannot be read.
        let Ok(mut current) = TrustedEndpoint::load(self.kubeconfig()) else { return Ok(()) };
        let mut notes = StoredDirections::load(self.kubeconfig());
        let refreshed = self.refresh(&current, &mut notes).await.context("cannot get the cluster's directions");
        let Some(directions) = notes.directions.clone() else { return refreshed };
        let server = directions.server_for(&current.server).to_owned();
        let is_fronted = self.agent.gateway.is_fronted();
        let trust = if is_fronted { current.trust.clone() } else { current.trust.under(&directions) };
        self.hold_open(&current, [Some(server.as_str()), notes.fallback(&server), notes.fallback(&current.server)]);
        // Only the tunnel's own handshake tells whether something in front ends TLS.
        if self.cut_off_since.is_some_and(|since| since.elapsed() < FALL_BACK_AFTER) {
            return refreshed;
        }

        // Either half of a change is of use alone, and either may be the one that cannot work.
        let (mut outcome, mut failed) = (Ok(()), Vec::new());
        for (moves, learns) in [(false, true), (true, true), (true, false)] {
            let next = current
                .with(if moves { &server } else { &current.server }, if learns { &trust } else { &current.trust });
            if next == current || failed.contains(&next) {
                continue;
            }
            match next.try_out(self.kubeconfig()).await {
                Ok(()) => self.keep(&mut current, next, &mut notes).await?,
                Err(error) => {
                    let what = if next.trust == current.trust { "" } else { " with the cluster's CAs" };
                    outcome = Err(error.context(format!("{} does not work{what}", next.server)));
                    failed.push(next);
                }
            }
        }
        self.fall_back(&mut current, &mut notes).await?;
        self.public_works &= directions.tries_public();
        if directions.tries_public() && !is_fronted && !self.public_works {
            let tried = current.with(&current.server, &TrustedCas::PUBLIC).try_out(self.kubeconfig()).await;
            tried.context("the gateway does not work with this host's public CAs alone")?;
            self.public_works = true;
        }
        if current == current.with(&server, &trust) { refreshed } else { outcome }
    }

    /// Asks for the directions if they may have changed.
    async fn refresh(&mut self, current: &TrustedEndpoint, notes: &mut StoredDirections) -> Result<()> {
        let news = self.news();
        let (hash, spread) = news.announced.clone().unzip();
        let is_known = hash.is_some() && hash == notes.directions.as_ref().map(Directions::hash);
        let has_asked = self.asked.as_ref().is_some_and(|(about, when)| *about == news && when.elapsed() < ASK_EVERY);
        if news.tunnel.is_none() || is_known || has_asked {
            return Ok(());
        }
        sleep(spread.unwrap_or_default().mul_f64(rand::random())).await;
        match endpoint::fetch_directions(&current.api(self.kubeconfig())?).await? {
            Some(directions) => {
                notes.directions = Some(directions);
                notes.save(self.kubeconfig())?;
            }
            None if hash.is_some() => bail!("hosts may not read them: apply the output of `servalctl manifests`"),
            None => {}
        }
        self.asked = Some((news, Instant::now()));
        Ok(())
    }

    fn hold_open(&self, current: &TrustedEndpoint, servers: [Option<&str>; 3]) {
        let others = servers.into_iter().flatten().filter(|server| *server != current.server);
        let mut hops = Vec::from_iter(others.filter_map(|server| current.first_hop_to(server).ok()));
        hops.dedup();
        self.agent.other_hops.send_if_modified(|old| std::mem::replace(old, hops) != *old);
    }

    /// It asks only for a tunnel, since that can be had while the API server is down.
    async fn fall_back(&mut self, current: &mut TrustedEndpoint, notes: &mut StoredDirections) -> Result<()> {
        let Some(last) = notes.fallback(&current.server).filter(|_| self.cut_off_since.is_some()) else {
            return Ok(());
        };
        let last = current.with(last, &current.trust);
        // A gateway that asks for patience has been reached.
        if let Err(error) = current.api(self.kubeconfig())?.open_tunnel().await
            && error.downcast_ref::<TunnelRefused>().is_none_or(|refused| refused.retry_after.is_none())
            && last.api(self.kubeconfig())?.open_tunnel().await.is_ok()
        {
            let cause = anyhow!("{} has stopped working: {error:#}", current.server);
            return self.keep(current, last, notes).await.and(Err(cause));
        }
        Ok(())
    }

    async fn keep(
        &mut self,
        current: &mut TrustedEndpoint,
        next: TrustedEndpoint,
        notes: &mut StoredDirections,
    ) -> Result<()> {
        let moves = next.server != current.server;
        if moves {
            notes.leave(&current.server);
            notes.save(self.kubeconfig())?;
        }
        next.save(self.kubeconfig(), current)?;
        info!(endpoint = next.server, cas = ?next.trust.pinned.fingerprints(), "wrote a new kubeconfig");
        *current = next;
        // The old endpoint is dropped once no host reports it, so no tunnel may still depend on it by then.
        if moves {
            self.cut_off_since = None;
            self.hold_open(current, [notes.fallback(&current.server), None, None]);
            sleep(RELOAD).await;
            self.agent.tell_gateway(&UplinkCommand::Reconnect);
        }
        Ok(())
    }
}
