//! Reads the kernel again and again, and tells the gateway when a change has been enforced, stored and swept for.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use serval_report::Fault;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{
    host::{DIVERGING, HostHealth},
    stamps::Stamps,
};
use crate::{
    config::backend,
    daemon::{felix_sessions::FelixPresence, running_agent::RunningAgent, sweep_desk},
    enforcement::{Finding, KernelRules, KernelState, WRITE_PATIENCE},
    machine::systemd,
    netfilter,
};

/// Besides whenever the rules change, or a Felix comes or goes.
const LOOK_EVERY: Duration = Duration::from_secs(3);
/// While Felix is writing rules: with `servalctl wait` waiting for them, and without.
const WHEN_AWAITED: Duration = Duration::from_millis(40);
const WHEN_PENDING: Duration = Duration::from_millis(300);
/// For the disk, in one look.
const STORE_PATIENCE: Duration = Duration::from_secs(2);
/// With one of these, the host has not enforced a change, whatever Felix has done.
const HINDRANCES: [Fault; 6] = [
    Fault::InterfaceMissing,
    Fault::RulesMissing,
    Fault::SecondBackend,
    Fault::RulesOutdated,
    Fault::AddressUncovered,
    Fault::Unchecked,
];

/// A question that Felix has read, and the version of the rules that has all that came before it.
#[derive(Clone, Copy)]
struct AwaitedQuestion {
    question: u64,
    version: u64,
    /// The request for a sweep that was made behind it.
    sweep: u64,
}

pub struct KernelChecker {
    health: Arc<HostHealth>,
    stamps: Stamps,
    /// Whether the last reading had the stamp that was then the latest.
    is_current: bool,
    awaited: Option<AwaitedQuestion>,
    /// A ticket of the sweeps, and the version that answers it.
    ticket: Option<(u64, u64)>,
    /// The last one that has been answered.
    written: u64,
    logged: Option<Vec<Finding>>,
}

impl KernelChecker {
    pub fn new(health: Arc<HostHealth>) -> Self {
        Self {
            health,
            stamps: Stamps::new(Instant::now()),
            is_current: false,
            awaited: None,
            ticket: None,
            written: 0,
            logged: None,
        }
    }

    pub async fn run(mut self) -> Infallible {
        let health = self.health.clone();
        let (mut read, mut stored) = (health.agent.local.read_by_felix(), health.agent.policy.findings());
        // Felix may never write a stamp, so only news is a reason to look often, and only for a while.
        let (mut asked, mut stirred) = (Instant::now(), Instant::now());
        let mut rule_changes = health.agent.policy.rule_changes();
        let mut tickets = health.agent.sweeps.tickets.subscribe();
        let mut swept = health.agent.sweeps.swept.subscribe();
        loop {
            // Each ticket counts as a version of the rules, since the agent's own change with no change to the store.
            let ticket = *tickets.borrow_and_update();
            swept.mark_unchanged();
            let quarantines = health.agent.policy.rules().quarantines;
            health.quarantines.lock().follow(quarantines, || health.agent.local.ask_felix());
            let question = *read.borrow_and_update();
            if question > self.awaited.map_or(*health.agent.in_force.borrow(), |awaited| awaited.question) {
                let sweep = sweep_desk::issue(&health.agent.sweeps.requests);
                let found = timeout(STORE_PATIENCE, health.agent.policy.store_now()).await.unwrap_or_default();
                let awaited = AwaitedQuestion { question, version: found.version + ticket, sweep };
                self.awaited = found.is_stored.then_some(awaited).or(self.awaited);
            }
            let version = stored.borrow_and_update().version + ticket;
            if ticket > self.ticket.map_or(self.written, |(ticket, _)| ticket) {
                self.ticket = Some((ticket, version));
                (asked, stirred) = (Instant::now(), Instant::now());
            }
            let is_writing = self.read(version).await;
            let findings = health.look();
            self.answer_ticket(&findings);
            self.confirm(&findings);
            self.log(findings);
            let pause = match is_writing {
                true if self.awaited_version().is_some() && asked.elapsed() < WRITE_PATIENCE => WHEN_AWAITED,
                true if stirred.elapsed() < WRITE_PATIENCE => WHEN_PENDING,
                _ => LOOK_EVERY,
            };
            let quarantines_change = async {
                while health.agent.policy.rules().quarantines == quarantines && rule_changes.changed().await.is_ok() {}
            };
            tokio::select! {
                () = sleep(pause) => {}
                () = quarantines_change => {}
                _ = tickets.changed() => {}
                _ = swept.changed(), if self.awaited.is_some() => {}
                () = health.agent.sessions.changed.notified() => stirred = Instant::now(),
                _ = stored.changed() => stirred = Instant::now(),
                _ = read.changed() => (asked, stirred) = (Instant::now(), Instant::now()),
            }
        }
    }

    fn awaited_version(&self) -> Option<u64> {
        self.awaited.map(|awaited| awaited.version).max(self.ticket.map(|(_, version)| version))
    }

    /// Returns whether Felix is about to write a stamp.
    async fn read(&mut self, version: u64) -> bool {
        let RunningAgent { state, policy, sessions, .. } = &*self.health.agent;
        let reading = match netfilter::ask(state).await {
            Ok(Some(reading)) => reading,
            unread => {
                *self.health.kernel.lock() = match unread {
                    Err(error) => KernelState::Unreadable(format!("{error:#}")),
                    _ if systemd::manages(state) => {
                        KernelState::Unreadable("serval-netfilter has not started".to_owned())
                    }
                    _ => KernelState::Unread,
                };
                return false;
            }
        };
        backend::follow(state, &reading);
        let now = Instant::now();
        let rules = KernelRules::new(reading, state);
        let has_stamp = rules.has_stamp(&policy.wanted().stamp);
        self.is_current = has_stamp;
        let (mut outdated_since, mut is_abandoned) = (None, !has_stamp || self.stamps.lacks(version));
        if let FelixPresence::InSync { since } = sessions.presence(now) {
            is_abandoned = false;
            if has_stamp {
                self.stamps.seen(since);
            }
            if has_stamp && self.stamps.issue(version, self.awaited_version(), now) {
                policy.restamp();
                self.health.agent.refresh_feed();
            }
            // A host with no rules that can carry a stamp gets its time from when it has some.
            let has_rules = rules.reading.felix.iter().any(|rules| !rules.interfaces.is_empty());
            let earlier = self.health.kernel.lock().outdated_since();
            let pending = self.stamps.pending_since().map(|issued| issued.max(since));
            let lost = earlier.filter(|_| has_rules).unwrap_or(now);
            outdated_since = pending.map(|pending| pending.max(lost)).or((!has_stamp).then_some(lost));
        }
        *self.health.kernel.lock() = KernelState::Read { rules, outdated_since, is_abandoned };
        outdated_since.is_some() && policy.rules().additions.is_some()
    }

    fn answer_ticket(&mut self, findings: &[Finding]) {
        let RunningAgent { policy, sweeps, .. } = &*self.health.agent;
        let is_answered =
            |(_, version): &mut (u64, u64)| self.stamps.has_settled(*version) || policy.rules().additions.is_none();
        self.written = self.ticket.take_if(is_answered).map_or(self.written, |(ticket, _)| ticket);
        let written = match (&*self.health.kernel.lock(), findings.iter().find(|it| DIVERGING.contains(&it.fault))) {
            (KernelState::Unread, _) => Err("`serval-agent netfilter` is not running".to_owned()),
            (KernelState::Unreadable(why), _) | (_, Some(Finding { detail: why, .. })) => Err(why.clone()),
            _ => Ok(self.written),
        };
        sweeps.written.send_if_modified(|known| std::mem::replace(known, written.clone()) != written);
    }

    fn confirm(&mut self, findings: &[Finding]) {
        let RunningAgent { policy, in_force, sweeps, .. } = &*self.health.agent;
        let is_hindered = policy.is_orphan()
            || policy.refuses_scope()
            || findings.iter().any(|finding| HINDRANCES.contains(&finding.fault));
        let has_nothing_to_show =
            policy.rules().additions.is_none() || matches!(*self.health.kernel.lock(), KernelState::Unread);
        let is_done = |awaited: &AwaitedQuestion| {
            let is_swept = *sweeps.swept.borrow() >= awaited.sweep;
            has_nothing_to_show || self.is_current && self.stamps.has_settled(awaited.version) && is_swept
        };
        let Some(done) = self.awaited.filter(is_done) else { return };
        // A quarantine holds whatever has become of the host's own endpoints.
        let is_news = self.health.quarantines.lock().reached(done.question);
        if is_news {
            self.health.look();
        }
        if !is_hindered {
            self.awaited = None;
            in_force.send_replace(done.question);
        }
    }

    fn log(&mut self, findings: Vec<Finding>) {
        if self.logged.as_ref() != Some(&findings) {
            for Finding { fault, detail } in &findings {
                warn!(fault = fault.name(), detail, "the host is not enforcing its policy");
            }
            if findings.is_empty() {
                info!("the host has no fault");
            }
            self.logged = Some(findings);
        }
    }
}
