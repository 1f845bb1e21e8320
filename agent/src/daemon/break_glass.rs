//! Carries out root's requests for a break-glass, and ends each one on time.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use serval_explain::Additions;
use serval_report::{BreakGlass, BreakGlassEnd, Translation};
use tokio::{
    sync::Notify,
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{felix_sessions::FelixPresence, health::HostHealth};
use crate::{
    enforcement::finding,
    status::{BreakGlassAnswer, BreakGlassRequest},
    store::break_glass::{BreakGlassList, ClockReading},
};

/// A timer stands still while the machine is suspended, so the clocks are read this often too.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// While one stands, and after a write that failed. A boot with a wrong clock can gain no more time than this.
const WRITE_EVERY: Duration = Duration::from_secs(30);
/// For the disk, where a request or a boot waits for it.
const WRITE_PATIENCE: Duration = Duration::from_secs(3);

pub struct BreakGlassKeeper {
    health: Arc<HostHealth>,
    list: Mutex<BreakGlassList>,
    /// The NAT rules when the openings last followed them.
    followed: Mutex<Option<Vec<Translation>>>,
    /// Held for each write, so that no older list lands on a newer one.
    writing: Mutex<()>,
    write_due: Notify,
    /// Whether the list began with one that stood before this boot.
    is_resumed: bool,
}

impl BreakGlassKeeper {
    /// Call it before there is a store. An agent that restarts then takes no opening away, not even for a moment.
    pub fn new(health: Arc<HostHealth>) -> Arc<Self> {
        let loaded = BreakGlassList::load(&health.agent.state);
        let mut list = loaded.inspect_err(|error| warn!("no break-glass stands: {error:#}")).unwrap_or_default();
        let now = ClockReading::now();
        let is_resumed = list.is_of_another_boot(now) && list.next_end().is_some();
        list.advance(now, false);
        let keeper = Self {
            health,
            list: list.into(),
            followed: Mutex::default(),
            writing: Mutex::default(),
            write_due: Notify::new(),
            is_resumed,
        };
        if !is_resumed {
            keeper.publish();
        }
        keeper.into()
    }

    pub async fn run(self: Arc<Self>) -> Infallible {
        // A disk that takes no write may have missed its end.
        if self.is_resumed && self.write_in_time().await.is_err() {
            self.list.lock().end(&[], &BreakGlassEnd::InDoubt);
        }
        tokio::select! {
            never = self.keep_time() => never,
            never = self.keep_file() => never,
        }
    }

    async fn keep_time(&self) -> Infallible {
        loop {
            self.advance();
            let next_end = self.list.lock().next_end();
            if next_end.is_some() {
                self.follow_translations();
            }
            if self.publish() {
                self.health.look();
            }
            sleep(next_end.unwrap_or(LOOK_EVERY).min(LOOK_EVERY)).await;
        }
    }

    async fn keep_file(self: &Arc<Self>) -> Infallible {
        let mut has_failed = false;
        loop {
            let is_asked = timeout(WRITE_EVERY, self.write_due.notified()).await.is_ok();
            if is_asked || has_failed || self.list.lock().next_end().is_some() {
                let written = self.write().await;
                if let (Err(error), false) = (&written, has_failed) {
                    warn!("the list of break-glasses lasts only until the next boot: {error:#}");
                }
                has_failed = written.is_err();
            }
        }
    }

    async fn write(self: &Arc<Self>) -> Result<()> {
        let keeper = self.clone();
        let write = move || {
            let _turn = keeper.writing.lock();
            let list = keeper.list.lock().clone();
            list.store(&keeper.health.agent.state)
        };
        spawn_blocking(write).await?
    }

    async fn write_in_time(self: &Arc<Self>) -> Result<()> {
        timeout(WRITE_PATIENCE, self.write())
            .await
            .with_context(|| format!("the disk takes over {WRITE_PATIENCE:?}"))?
    }

    fn advance(&self) {
        let is_heard = self.health.agent.policy.tunnel().is_in_sync;
        self.list.lock().advance(ClockReading::now(), is_heard);
    }

    /// A request brings targets from a newer reading of the kernel than the agent's, so only news replaces them.
    fn follow_translations(&self) {
        let (latest, mut followed) = (self.health.translations(), self.followed.lock());
        if let Some(latest) = latest.filter(|latest| followed.as_ref() != Some(latest)) {
            self.list.lock().follow(followed.insert(latest));
        }
    }

    /// Passes the list on to Felix, the report and the file. Returns whether it has changed.
    fn publish(&self) -> bool {
        let (agent, records) = (&self.health.agent, self.list.lock().records());
        let before = std::mem::replace(&mut agent.base_report.lock().break_glass, records.clone());
        if before == records {
            return false;
        }
        for BreakGlass { id, opening, by, seconds, end, .. } in &records {
            match (before.iter().find(|it| it.id == *id).map(BreakGlass::is_standing), end) {
                (None, None) => warn!(%opening, by, seconds, "a break-glass stands"),
                (Some(true), Some(how)) => info!(%opening, ?how, "a break-glass has ended"),
                _ => {}
            }
        }
        if agent.policy.set_openings(BreakGlass::openings(&records)) {
            agent.policy.restamp();
            agent.refresh_feed();
        }
        self.write_due.notify_one();
        true
    }

    pub async fn answer(self: &Arc<Self>, request: BreakGlassRequest) -> Result<BreakGlassAnswer> {
        let agent = &self.health.agent;
        self.advance();
        let mut answer = BreakGlassAnswer::default();
        match request {
            BreakGlassRequest::Open { openings, seconds, by, accepts_older_policy } => {
                let list = self.list.lock().with(&openings, seconds, &by)?;
                self.ensure_felix_can_take_it(accepts_older_policy)?;
                *self.list.lock() = list;
                *self.followed.lock() = self.health.translations();
            }
            BreakGlassRequest::End { openings, by } => {
                answer.ended = self.list.lock().end(&openings, &BreakGlassEnd::By(BreakGlass::user(&by)));
            }
            BreakGlassRequest::Restamp => {
                agent.policy.restamp();
                agent.refresh_feed();
            }
            BreakGlassRequest::Look => {}
        }
        if self.publish() {
            self.health.look();
            answer.unstored = self.write_in_time().await.err().map(|error| format!("{error:#}"));
        }
        answer.standing = self.list.lock().records().into_iter().filter(BreakGlass::is_standing).collect();
        answer.stamp = agent.policy.wanted().stamp;
        answer.has_felix = matches!(agent.sessions.presence(Instant::now()), FelixPresence::InSync { .. });
        Ok(answer)
    }

    fn ensure_felix_can_take_it(&self, accepts_older_policy: bool) -> Result<()> {
        let policy = &self.health.agent.policy;
        let rules = policy.rules();
        let is_quarantined = rules.additions.as_ref().is_some_and(Additions::is_isolated);
        ensure!(!is_quarantined, "this host is quarantined, which only `servalctl quarantine --lift` ends");
        let Some(view) = policy.view() else {
            let why = policy.why_none();
            ensure!(rules.has_endpoint, "the agent has no policy to add it to: {why}");
            ensure!(
                accepts_older_policy && policy.serve_older_policy(),
                "the agent gives Felix nothing, because {why}. With --accept-older-policy, Felix gets the break-glass \
                 together with the policy that the agent has, as it would after a boot"
            );
            return Ok(());
        };
        if let Some(locked) = finding::datastore(&view) {
            bail!("{}. {}", locked.detail, finding::remedy(locked.fault.name(), &policy.host));
        }
        ensure!(rules.has_endpoint, "this host has no HostEndpoint, so no Calico policy filters its traffic");
        Ok(())
    }
}
