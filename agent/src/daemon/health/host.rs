//! Gathers the host's faults and its report.

use std::{sync::Arc, time::Instant};

use parking_lot::{Mutex, MutexGuard};
use serval_explain::{Cluster, Defaults};
use serval_listing::{Exposure, FirewallState, HostReport};
use serval_protocol::{
    health::{Fault, Faults},
    message::SyncerType,
};
use serval_relay::Local;
use tokio::sync::watch;

use super::{
    exposure::{ExposureHistory, InboundPaths},
    report,
};
use crate::{
    daemon::{
        felix::sessions::{FelixPresence, FelixSessions},
        metrics::AgentMetrics,
        policy::state::{HostPolicy, OwnRules},
        sync_state::SyncState,
    },
    enforcement::{
        coverage,
        finding::{self, Finding},
        host_network,
        kernel::{KernelRules, KernelState},
    },
    files::StateDir,
    machine::{firewall, network},
    store::view::StoreView,
};

/// With one of these, the firewall is not what the policy says.
pub const DIVERGING: [Fault; 3] = [Fault::RulesMissing, Fault::SecondBackend, Fault::RulesOutdated];

pub struct HostHealth {
    pub state: StateDir,
    pub policy: Arc<HostPolicy>,
    pub sessions: Arc<FelixSessions>,
    pub settings_problem: watch::Receiver<Option<String>>,
    /// The endpoint and the CAs that the host has.
    pub position: watch::Receiver<HostReport>,
    pub sync: Arc<SyncState>,
    pub local: Arc<Local>,
    pub metrics: Arc<AgentMetrics>,
    pub memory: HealthMemory,
}

/// What one look leaves for the next.
pub struct HealthMemory {
    kernel: Mutex<KernelState>,
    history: Mutex<ExposureHistory>,
    /// With the rules that they were worked out from.
    defaults: Mutex<(Arc<OwnRules>, Vec<Defaults>)>,
    /// Those of the last look, with nothing left out.
    last: Mutex<(Faults, HostReport)>,
}

impl HealthMemory {
    pub fn new(state: &StateDir) -> Self {
        let history = Mutex::new(ExposureHistory::load(state));
        Self { kernel: Mutex::default(), history, defaults: Mutex::default(), last: Mutex::default() }
    }
}

impl HostHealth {
    /// What is wrong now, the gravest first. It is passed on to the gateway and the metrics.
    pub fn look(&self) -> Vec<Finding> {
        let now = Instant::now();
        let mut report = self.position.borrow().clone();
        let mut exposure = Exposure::Unchecked;
        report.failsafes = Some(self.policy.rules().failsafes.clone());
        let mut findings = match self.policy.view() {
            // Felix waits in both cases, so nothing is said of it.
            None => vec![Finding { fault: Fault::NoPolicy, detail: self.policy.why_none() }],
            Some(view) => match finding::datastore(&view) {
                Some(finding) => vec![finding],
                None => self.inspect(&view, &mut report, &mut exposure, now),
            },
        };
        if report.network.is_none() {
            // The host may have rules from earlier.
            report.diverges = findings.first().map(|finding| finding.detail.clone());
        }
        findings.extend(
            self.settings_problem.borrow().clone().map(|detail| Finding { fault: Fault::SettingsOutdated, detail }),
        );
        findings.sort_by_key(|finding| finding.fault);
        let opened = self.memory.history.lock().note(exposure, &self.state, now);
        report.firewall = Some(FirewallState { exposure, opened, unstored: self.policy.condition().failure.is_some() });

        let faults = findings.iter().map(|finding| finding.fault).collect();
        self.local.hub(SyncerType::Felix).set_report(&report::encode(report.clone()));
        self.local.hub(SyncerType::Felix).set_faults(faults);
        self.metrics.set_health(faults, exposure);
        *self.memory.last.lock() = (faults, report);
        findings
    }

    /// That of the last look, with nothing left out.
    pub fn report(&self) -> HostReport {
        self.memory.last.lock().1.clone()
    }

    /// Those of the last look.
    pub fn faults(&self) -> Faults {
        self.memory.last.lock().0
    }

    fn inspect(
        &self,
        view: &StoreView,
        report: &mut HostReport,
        exposure: &mut Exposure,
        now: Instant,
    ) -> Vec<Finding> {
        let (host, rules, kernel) = (self.policy.wanted().host, self.policy.rules(), self.kernel().clone());
        let (interfaces, coverage) = coverage::of_machine(view, &host);
        let cloned = self.policy.streamed().is_some_and(|latest| latest.is_cloned(&self.policy.host));
        let cases = [
            (self.policy.is_orphan(), Fault::NoHostEndpoint, ORPHAN),
            (cloned, Fault::SharedCredential, "another machine is connected with this host's credential"),
        ];
        let findings =
            [found(cases), coverage.findings.clone(), self.felix(now), kernel.findings(&coverage, now)].concat();

        let reading = kernel.rules().map(|rules| &rules.reading);
        let has_unfiltered_ipv6 = kernel.rules().is_some_and(KernelRules::leaves_ipv6_unfiltered);
        let is_forwarding = network::is_forwarding(&interfaces);
        let ways = InboundPaths {
            coverage: &coverage,
            defaults: &self.defaults(view, &host, &rules),
            translations: reading.map_or(&[], |reading| &reading.translations),
            is_forwarding,
            has_unfiltered_ipv6,
        };
        (*exposure, report.uncovered) = ways.exposure();
        let is_abandoned = kernel.is_abandoned() && !coverage.interfaces.is_empty();
        let is_outdated = is_abandoned || findings.iter().any(|finding| finding.fault == Fault::RulesOutdated);
        match findings.iter().find(|finding| finding.fault == Fault::RulesMissing) {
            Some(_) => (*exposure, report.uncovered) = (Exposure::Open, vec!["interface *".to_owned()]),
            None if reading.is_none() || is_outdated => *exposure = Exposure::Unchecked,
            None => {}
        }
        let is_diverging = |it: &&Finding| DIVERGING.contains(&it.fault) || it.detail == ORPHAN;
        let keeps = (!view.kept.is_empty()).then(|| "it keeps the last good version of an invalid object".to_owned());
        let unwritten = is_abandoned.then(|| "no Felix has written its latest rules".to_owned());
        report.diverges = findings.iter().find(is_diverging).map(|it| it.detail.clone()).or(unwritten).or(keeps);
        let translations = host_network::translations(reading, is_forwarding);
        let mut network = host_network::describe(&interfaces, &coverage, translations);
        network.has_unfiltered_ipv6 = has_unfiltered_ipv6;
        report.network = Some(network);
        findings
    }

    fn defaults(&self, view: &StoreView, host: &str, rules: &Arc<OwnRules>) -> Vec<Defaults> {
        let mut known = self.memory.defaults.lock();
        if !Arc::ptr_eq(&known.0, rules) {
            let cluster = Cluster::read(view.rules(host).map(|entry| (entry.key(), entry.value())));
            *known = (rules.clone(), rules.additions.iter().flat_map(|it| cluster.defaults_of(host, it)).collect());
        }
        known.1.clone()
    }

    pub(super) fn kernel(&self) -> MutexGuard<'_, KernelState> {
        self.memory.kernel.lock()
    }

    fn felix(&self, now: Instant) -> Vec<Finding> {
        let presence = self.sessions.presence(now);
        let keeps_exiting = self.sessions.keeps_exiting(now);
        // A Felix that works may have its programs in a container.
        let lacks_tools = (keeps_exiting || presence == FelixPresence::Absent) && !firewall::has_tools();
        found([
            (lacks_tools, Fault::NoFirewallTools, firewall::NO_TOOLS),
            (keeps_exiting, Fault::FelixRestarting, "Felix has exited three times in two minutes"),
            (presence == FelixPresence::Absent, Fault::FelixDown, "no Felix is connected to the agent"),
            (presence == FelixPresence::Syncing, Fault::FelixBehind, "Felix has not been sent all of the policy yet"),
            (presence == FelixPresence::Silent, Fault::FelixBehind, "Felix has stopped reading from the agent"),
        ])
    }
}

const ORPHAN: &str =
    "its last HostEndpoint is gone, so it keeps the rules that it had until it gets a new one or leaves";

fn found<const N: usize>(cases: [(bool, Fault, &str); N]) -> Vec<Finding> {
    let found = cases.into_iter().filter(|(is_so, ..)| *is_so);
    found.map(|(_, fault, detail)| Finding { fault, detail: detail.to_owned() }).collect()
}
