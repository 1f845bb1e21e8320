//! Finds the objects that are in the API and that Typha discards, by comparing watches with what a replica has.

mod findings;
mod watched;

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use serval_explain::Progress;
use serval_fleet::discarded::DiscardedList;
use tokio::{sync::watch, time::sleep};
use tracing::{info, warn};

use self::{
    findings::{DiscardFindings, Doubt},
    watched::CalicoWatches,
};
use crate::{context::LeaderContext, retry, summaries::ReplicaSummary};

/// The least time between two looks. It also lets a write reach the replicas first.
const PACE: Duration = Duration::from_secs(1);
/// Looks after one change that leave something open. A look that no replica answers counts [`UNANSWERED`] times.
const MAX_LOOKS: u32 = 40;
const UNANSWERED: u32 = 8;
/// Another version of Typha can judge an object differently, with no write. This is the pace while there is a host.
const AT_REST: Duration = Duration::from_secs(30);
/// Replicas that are tried in one look.
const MAX_ASKED: usize = 3;

/// `discarded` is `None` until the list of an earlier leader has been read. Each value that is sent has a beacon written.
pub async fn run(context: &LeaderContext<'_>, discarded: &watch::Sender<Option<DiscardedList>>) -> Infallible {
    DiscardSearch { context, discarded, turn: 0, is_failing: false }.run().await
}

struct DiscardSearch<'a> {
    context: &'a LeaderContext<'a>,
    discarded: &'a watch::Sender<Option<DiscardedList>>,
    /// Replicas take turns, so that one whose Typha lags holds nothing up. The one that has shown something confirms it.
    turn: usize,
    /// Whether the last look failed, so that a lasting failure is logged once.
    is_failing: bool,
}

impl DiscardSearch<'_> {
    async fn run(mut self) -> Infallible {
        let inherited = self.inherit().await;
        self.publish(inherited.clone());
        let mut findings = DiscardFindings::new(inherited);
        let cache = &self.context.cache;
        let watched = CalicoWatches::new(cache);
        let mut calico = self.context.calico.subscribe();
        let (mut looks, mut has_prompted) = (0, false);
        loop {
            let started = Instant::now();
            let mut replicas = cache.replicas(&self.context.site.typha_namespace).unwrap_or_default();
            replicas.retain(|replica| replica.is_running);
            let progress = self.ask(&replicas).await;
            let group = *calico.borrow_and_update();
            let doubt = watched.weigh(group, &mut findings, progress.as_ref());
            self.publish(findings.list());
            self.turn += usize::from(doubt != Doubt::Confirming);
            if doubt == Doubt::NeedsLaterWrite && !std::mem::replace(&mut has_prompted, true) {
                self.discarded.send_modify(|_| {});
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
                () = cache.discards_changed.notified() => true,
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

    async fn inherit(&self) -> DiscardedList {
        let mut backoff = retry::backoff();
        loop {
            match DiscardedList::load(self.context.api).await {
                Ok(list) => return list,
                Err(error) => warn!("{error:#}"),
            }
            sleep(backoff.pause(None)).await;
        }
    }

    fn publish(&self, list: DiscardedList) {
        self.context.metrics.discarded(&list);
        self.discarded.send_if_modified(|old| {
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

    async fn ask(&mut self, replicas: &[ReplicaSummary]) -> Option<Progress> {
        let mut failure = None;
        for _ in 0..replicas.len().min(MAX_ASKED) {
            let replica = &replicas[self.turn % replicas.len()].name;
            match self.context.replicas.get(replica, "/revisions").await {
                Ok(progress) => {
                    self.is_failing = false;
                    return Some(progress);
                }
                Err(cause) => failure = Some(format!("cannot ask {replica}: {cause}")),
            }
            self.turn += 1;
        }
        if let Some(failure) = failure.filter(|_| !std::mem::replace(&mut self.is_failing, true)) {
            warn!("cannot find out which objects Typha discards: {}", serval_cli::printable(&failure));
        }
        None
    }
}
