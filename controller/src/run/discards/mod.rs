//! Finds the objects that are in the API and that Typha discards, by comparing watches with what a replica has.

mod findings;
mod written;

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use serval_explain::Progress;
use serval_fleet::{discarded::Discarded, replicas::Viewer};
use serval_k8s::{api::Api, calico::CalicoApi};
use tokio::{sync::watch, time::sleep};
use tracing::{info, warn};

use self::{
    findings::{Doubt, Findings},
    written::Watched,
};
use super::{metrics::Metrics, retry};

/// The least time between two looks. It also lets a write reach the replicas first.
const PACE: Duration = Duration::from_secs(1);
/// Looks after one change that leave something open. A look that no replica answers counts [`UNANSWERED`] times.
const MAX_LOOKS: u32 = 40;
const UNANSWERED: u32 = 8;
/// Another version of Typha can judge an object differently, with no write. This is the pace while there is a host.
const AT_REST: Duration = Duration::from_secs(30);
/// Replicas that are tried in one look.
const MAX_ASKED: usize = 3;
/// A cluster may cap a token's life at an hour.
const VIEWER_LIFETIME: Duration = Duration::from_secs(3600);

/// What the search gets from the rest of the controller, and gives to it.
pub struct Links {
    pub typha_namespace: String,
    pub apis_changed: watch::Receiver<()>,
    pub calico: watch::Receiver<Option<CalicoApi>>,
    /// Nothing is done while there is no gateway.
    pub is_wanted: watch::Receiver<bool>,
    /// `None` until the list of an earlier leader has been read. Each value that is sent has a beacon written.
    pub discarded: watch::Sender<Option<Discarded>>,
}

pub async fn run(api: Api, metrics: &Metrics, links: Links) -> Infallible {
    let mut is_wanted = links.is_wanted.clone();
    loop {
        if is_wanted.wait_for(|is_wanted| *is_wanted).await.is_err() {
            return std::future::pending().await;
        }
        let search = Search { api: &api, metrics, links: &links, viewer: None, turn: 0, is_failing: false };
        tokio::select! {
            never = search.run() => return never,
            _ = is_wanted.wait_for(|is_wanted| !is_wanted) => metrics.discarded(&Discarded::default()),
        }
    }
}

struct Search<'a> {
    api: &'a Api,
    metrics: &'a Metrics,
    links: &'a Links,
    viewer: Option<(Viewer, Instant)>,
    /// Replicas take turns, so that one whose Typha lags holds nothing up. The one that has shown something confirms it.
    turn: usize,
    /// Whether the last look failed, so that a lasting failure is logged once.
    is_failing: bool,
}

impl Search<'_> {
    async fn run(mut self) -> Infallible {
        let inherited = self.inherit().await;
        self.publish(inherited.clone());
        let mut findings = Findings::new(inherited);
        let watched = Watched::new(self.api.client.clone(), self.links.apis_changed.clone());
        let mut calico = self.links.calico.clone();
        let (mut looks, mut has_prompted) = (0, false);
        loop {
            let started = Instant::now();
            let replicas = watched.replicas(&self.links.typha_namespace);
            let progress = self.ask(&replicas).await;
            let group = *calico.borrow_and_update();
            let doubt = watched.weigh(group, &mut findings, progress.as_ref());
            self.publish(findings.list());
            self.turn += usize::from(doubt != Doubt::Confirming);
            if doubt == Doubt::NeedsLaterWrite && !std::mem::replace(&mut has_prompted, true) {
                self.links.discarded.send_modify(|_| {});
            }
            let spent = match progress {
                None if replicas.is_empty() => MAX_LOOKS,
                None => UNANSWERED,
                Some(_) if doubt == Doubt::None => MAX_LOOKS,
                Some(_) => 1,
            };
            // A look at rest that finds something to confirm gets the next one soon.
            looks = if doubt == Doubt::Confirming { 0 } else { MAX_LOOKS.min(looks + spent) };
            // In a large fleet that keeps changing, a replica spends a fifth of its time on this at most.
            let pause = PACE.max(4 * started.elapsed()).min(AT_REST);
            let has_changed = tokio::select! {
                biased;
                () = watched.changed.notified() => true,
                Ok(()) = calico.changed() => true,
                () = async {}, if looks < MAX_LOOKS => false,
                () = sleep(AT_REST), if watched.has_endpoints(group) => false,
            };
            if has_changed {
                has_prompted &= looks < MAX_LOOKS;
                looks = 0;
            }
            sleep(if progress.is_some() { pause } else { PACE }).await;
        }
    }

    async fn inherit(&self) -> Discarded {
        let mut backoff = retry::backoff();
        loop {
            match Discarded::load(self.api).await {
                Ok(list) => return list,
                Err(error) => warn!("{error:#}"),
            }
            sleep(backoff.pause(None)).await;
        }
    }

    fn publish(&self, list: Discarded) {
        self.metrics.discarded(&list);
        self.links.discarded.send_if_modified(|old| {
            let was = old.as_ref().map_or(&[][..], |old| &old.objects);
            for named in list.objects.iter().filter(|named| !was.contains(named)) {
                warn!("{} {} is invalid, so Typha discards it", named.kind, named.name);
            }
            for named in was.iter().filter(|named| list.more == 0 && !list.objects.contains(named)) {
                info!("{} {} is mended or deleted", named.kind, named.name);
            }
            let is_news = *old.get_or_insert_default() != list;
            *old = Some(list);
            is_news
        });
    }

    async fn ask(&mut self, replicas: &[String]) -> Option<Progress> {
        if replicas.is_empty() {
            return None;
        }
        let answer = self.ask_in_turn(replicas).await;
        if let Some(error) = answer.as_ref().err().filter(|_| !self.is_failing) {
            warn!("cannot find out which objects Typha discards: {}", serval_cli::printable(&format!("{error:#}")));
        }
        self.is_failing = answer.is_err();
        answer.ok()
    }

    async fn ask_in_turn(&mut self, replicas: &[String]) -> Result<Progress> {
        let (viewer, issued) = match self.viewer.take().filter(|(_, issued)| issued.elapsed() < VIEWER_LIFETIME / 2) {
            Some(kept) => kept,
            None => (Viewer::new(self.api, VIEWER_LIFETIME).await?, Instant::now()),
        };
        let mut answer = Err(anyhow!("no replica is running"));
        for _ in 0..replicas.len().min(MAX_ASKED) {
            let replica = &replicas[self.turn % replicas.len()];
            answer = match viewer.get(self.api, &self.links.typha_namespace, replica, "/revisions").await {
                Err(failure) if failure.code == Some(401) => return Err(failure.into()),
                answer => answer.map_err(|failure| anyhow!("cannot ask {replica}: {failure}")),
            };
            if answer.is_ok() {
                break;
            }
            self.turn += 1;
        }
        self.viewer = Some((viewer, issued));
        answer
    }
}
