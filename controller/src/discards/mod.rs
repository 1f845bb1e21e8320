//! Finds the objects that are in the API and that Typha discards, by comparing watches with what a replica has.

mod findings;

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use kube::core::NotUsed;
use serde::Deserialize;
use serval_calico::api::CalicoApi;
use serval_explain::StoreRevisions;
use serval_fleet::discarded::DiscardedList;
use serval_k8s::kinds::{self, Kind};
use serval_plan::ReadError;
use tokio::time::sleep;
use tracing::{info, warn};

use self::findings::{DiscardFindings, Doubt, Objects};
use crate::{
    context::LeaderContext,
    retry,
    summaries::{EndpointSummary, ReplicaSummary, WrittenObject},
    watch::{WatchQuery, Watchable, Watches},
};

/// The least time between two looks. It also lets a write reach the replicas first.
const PACE: Duration = Duration::from_secs(1);
/// Looks after one change that leave something open. A look that no replica answers counts [`UNANSWERED`] times.
const MAX_LOOKS: u32 = 40;
const UNANSWERED: u32 = 8;
/// Another version of Typha can judge an object differently, with no write. This is the pace while there is a host.
const AT_REST: Duration = Duration::from_secs(30);
/// Replicas that are tried in one look.
const MAX_ASKED: usize = 3;
/// Objects in one page of a list. A tenant can make each as large as etcd allows.
const PAGE: u32 = 20;

/// All that is read of a spec.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StagedSpec {
    staged_action: String,
}

type RuleObject = kube::core::Object<Option<StagedSpec>, NotUsed>;

impl Watchable for RuleObject {}

pub async fn run(context: &LeaderContext<'_>) -> Infallible {
    let keep = |RuleObject { metadata, spec, .. }| {
        WrittenObject::of(&metadata, spec.is_some_and(|spec| spec.staged_action == "Delete"))
    };
    let rules = Watches::new(&context.cache.source, &[&context.cache.discards_changed], keep);
    DiscardSearch { context, rules, turn: 0, is_failing: false }.run().await
}

struct DiscardSearch<'a> {
    context: &'a LeaderContext<'a>,
    rules: Watches<RuleObject, WrittenObject>,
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
        let mut calico = self.context.outputs.calico.subscribe();
        let (mut looks, mut has_prompted) = (0, false);
        loop {
            let started = Instant::now();
            let mut replicas = cache.replicas(&self.context.site.typha_namespace).unwrap_or_default();
            replicas.retain(|replica| replica.is_running);
            let progress = self.ask(&replicas).await;
            let group = *calico.borrow_and_update();
            let doubt = self.weigh(group, &mut findings, progress.as_ref());
            self.publish(findings.list());
            self.turn += usize::from(doubt != Doubt::Confirming);
            if doubt == Doubt::NeedsLaterWrite && !std::mem::replace(&mut has_prompted, true) {
                self.context.outputs.discarded.send_modify(|_| {});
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
                () = sleep(AT_REST), if self.has_endpoints(group) => false,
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
        self.context.outputs.discarded.send_if_modified(|old| {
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

    async fn ask(&mut self, replicas: &[ReplicaSummary]) -> Option<StoreRevisions> {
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

    fn read<V>(&self, kind: Kind, view: impl FnOnce(&Objects) -> V) -> Result<V, ReadError> {
        if !kinds::HOST_ENDPOINTS.contains(&kind) {
            return self.rules.read(WatchQuery::all(kind, None, PAGE), view);
        }
        let written = |(name, endpoint): (&String, &EndpointSummary)| (name.clone(), endpoint.written.clone());
        self.context.cache.endpoints(kind, |all| view(&all.iter().map(written).collect()))
    }

    fn has_endpoints(&self, calico: Option<CalicoApi>) -> bool {
        let kind = calico.map(|calico| kinds::stored(calico, kinds::HOST_ENDPOINTS));
        kind.is_some_and(|kind| self.context.cache.endpoints(kind, |all| !all.is_empty()) == Ok(true))
    }

    /// Compares every kind that can be read with what a replica has. What is known of another kind stays as it is.
    fn weigh(
        &self,
        calico: Option<CalicoApi>,
        findings: &mut DiscardFindings,
        progress: Option<&StoreRevisions>,
    ) -> Doubt {
        let Some(calico) = calico else { return Doubt::None };
        let mut doubt = Doubt::None;
        for versions in kinds::RULES.into_iter().chain(kinds::STAGED_POLICIES).chain([kinds::HOST_ENDPOINTS]) {
            let kind = kinds::stored(calico, versions);
            let mut weigh = |objects: &Objects| findings.weigh(kind.name, objects, progress, Instant::now());
            doubt = doubt.max(match self.read(kind, &mut weigh) {
                Err(ReadError::Unserved) => weigh(&Objects::new()),
                weighed => weighed.unwrap_or(Doubt::None),
            });
        }
        // After a migration, this ends the watches of the other API group.
        self.rules.sweep();
        doubt
    }
}
