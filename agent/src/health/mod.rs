//! Whether the host is enforcing the cluster's policy, and if not, why.

mod checker;
mod endpoints;
pub mod exposure;
mod finding;
mod kernel;
pub mod report;
mod stamps;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

pub use checker::Checker;
pub use endpoints::Coverage;
use exposure::{History, Ways};
pub use finding::{Finding, remedy};
pub use kernel::Expected;
use kernel::Kernel;
use serval_explain::{Cluster, Defaults};
use serval_listing::{Exposure, FirewallState, HostReport, Translation};
use serval_protocol::{health::Fault, message::SyncerType};
use serval_relay::Local;
use tokio::sync::watch;

use crate::{
    felix::{
        self,
        sessions::{Presence, Sessions},
    },
    firewall, machine,
    metrics::Metrics,
    policy::{Policy, Rules, View},
    state::State,
};

/// With one of these, the firewall is not what the policy says.
pub const DIVERGING: [Fault; 3] = [Fault::RulesMissing, Fault::SecondBackend, Fault::RulesOutdated];

pub struct Health {
    pub state: State,
    pub policy: Arc<Policy>,
    pub sessions: Arc<Sessions>,
    pub settings_problem: watch::Receiver<Option<String>>,
    /// The endpoint and the CAs that the host has.
    pub position: watch::Receiver<HostReport>,
    pub local: Arc<Local>,
    pub metrics: Arc<Metrics>,
    pub memory: Memory,
}

/// What one look leaves for the next.
pub struct Memory {
    kernel: Mutex<Kernel>,
    history: Mutex<History>,
    /// With the rules that they were worked out from.
    defaults: Mutex<(Arc<Rules>, Vec<Defaults>)>,
    /// The last one, whole.
    report: Mutex<HostReport>,
}

impl Memory {
    pub fn new(state: &State) -> Self {
        let history = Mutex::new(History::load(state));
        Self { kernel: Mutex::default(), history, defaults: Mutex::default(), report: Mutex::default() }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Health {
    /// What is wrong now, the gravest first. It is passed on to the gateway and the metrics.
    pub fn look(&self) -> Vec<Finding> {
        let now = Instant::now();
        let mut report = self.position.borrow().clone();
        let mut exposure = Exposure::Unchecked;
        report.failsafes = Some(self.policy.rules().failsafes.clone());
        let mut findings = match self.policy.view() {
            // Felix waits in both cases, so nothing is said of it.
            None => vec![Finding { fault: Fault::NoPolicy, detail: self.policy.why_none() }],
            Some(view) => match datastore(&view) {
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
        let opened = lock(&self.memory.history).note(exposure, &self.state, now);
        report.firewall = Some(FirewallState { exposure, opened, unstored: self.policy.condition().failure.is_some() });

        let faults = findings.iter().map(|finding| finding.fault).collect();
        self.local.hub(SyncerType::Felix).set_report(&report::encode(report.clone()));
        self.local.hub(SyncerType::Felix).set_faults(faults);
        self.metrics.set_health(faults, exposure);
        *lock(&self.memory.report) = report;
        findings
    }

    /// That of the last look, with nothing left out.
    pub fn report(&self) -> HostReport {
        lock(&self.memory.report).clone()
    }

    fn inspect(&self, view: &View, report: &mut HostReport, exposure: &mut Exposure, now: Instant) -> Vec<Finding> {
        let (host, rules, kernel) = (self.policy.wanted().host, self.policy.rules(), self.kernel().clone());
        let (interfaces, coverage) = coverage(view, &host);
        let filters_ipv6 = felix::env::filters_ipv6(&self.state);
        let cloned = self.policy.streamed().is_some_and(|latest| latest.is_cloned(&self.policy.host));
        let cases = [
            (self.policy.is_orphan(), Fault::NoHostEndpoint, ORPHAN),
            (cloned, Fault::SharedCredential, "another machine is connected with this host's credential"),
        ];
        let findings =
            [found(cases), coverage.findings.clone(), self.felix(now), kernel.findings(&coverage, filters_ipv6, now)]
                .concat();

        let mut translations = kernel.reading().map(|reading| reading.translations.clone()).unwrap_or_default();
        let expected = kernel.reading().map(|reading| Expected { reading, filters_ipv6 });
        let has_unfiltered_ipv6 =
            !filters_ipv6 && machine::has_ipv6() && expected.as_ref().is_some_and(|it| !it.has_ipv6());
        let is_forwarding = machine::is_forwarding(&interfaces);
        let ways = Ways {
            coverage: &coverage,
            defaults: &self.defaults(view, &host, &rules),
            translations: &translations,
            is_forwarding,
            has_unfiltered_ipv6,
        };
        (*exposure, report.uncovered) = ways.exposure();
        let is_abandoned = kernel.is_abandoned() && !coverage.interfaces.is_empty();
        let is_outdated = is_abandoned || findings.iter().any(|finding| finding.fault == Fault::RulesOutdated);
        match findings.iter().find(|finding| finding.fault == Fault::RulesMissing) {
            Some(_) => (*exposure, report.uncovered) = (Exposure::Open, vec!["interface *".to_owned()]),
            None if expected.is_none() || is_outdated => *exposure = Exposure::Unchecked,
            None => {}
        }
        if kernel.reading().map_or(is_forwarding, |reading| reading.has_more_translations) {
            let any = |ipv6| Translation { ipv6, to_ports: Some((0, u16::MAX)), ..Translation::default() };
            translations.extend([false, true].map(any));
        }
        let is_diverging = |it: &&Finding| DIVERGING.contains(&it.fault) || it.detail == ORPHAN;
        let keeps = (!view.kept.is_empty()).then(|| "it keeps the last good version of an invalid object".to_owned());
        let unwritten = is_abandoned.then(|| "no Felix has written its latest rules".to_owned());
        report.diverges = findings.iter().find(is_diverging).map(|it| it.detail.clone()).or(unwritten).or(keeps);
        let mut network = report::network(&interfaces, &coverage, translations);
        network.has_unfiltered_ipv6 = has_unfiltered_ipv6;
        report.network = Some(network);
        findings
    }

    fn defaults(&self, view: &View, host: &str, rules: &Arc<Rules>) -> Vec<Defaults> {
        let mut known = lock(&self.memory.defaults);
        if !Arc::ptr_eq(&known.0, rules) {
            let cluster = Cluster::read(view.rules(host).map(|entry| (entry.key(), entry.value())));
            *known = (rules.clone(), rules.additions.iter().flat_map(|it| cluster.defaults_of(host, it)).collect());
        }
        known.1.clone()
    }

    fn kernel(&self) -> MutexGuard<'_, Kernel> {
        lock(&self.memory.kernel)
    }

    fn felix(&self, now: Instant) -> Vec<Finding> {
        let presence = self.sessions.presence(now);
        let keeps_exiting = self.sessions.keeps_exiting(now);
        // A Felix that works may have its programs in a container.
        let lacks_tools = (keeps_exiting || presence == Presence::Absent) && !firewall::has_tools();
        found([
            (lacks_tools, Fault::NoFirewallTools, firewall::NO_TOOLS),
            (keeps_exiting, Fault::FelixRestarting, "Felix has exited three times in two minutes"),
            (presence == Presence::Absent, Fault::FelixDown, "no Felix is connected to the agent"),
            (presence == Presence::Syncing, Fault::FelixBehind, "Felix has not been sent all of the policy yet"),
            (presence == Presence::Silent, Fault::FelixBehind, "Felix has stopped reading from the agent"),
        ])
    }
}

const ORPHAN: &str =
    "its last HostEndpoint is gone, so it keeps the rules that it had until it gets a new one or leaves";

fn found<const N: usize>(cases: [(bool, Fault, &str); N]) -> Vec<Finding> {
    let found = cases.into_iter().filter(|(is_so, ..)| *is_so);
    found.map(|(_, fault, detail)| Finding { fault, detail: detail.to_owned() }).collect()
}

pub fn datastore(view: &View) -> Option<Finding> {
    let detail = match view.datastore_ready() {
        Some(true) => return None,
        Some(false) => "Calico's datastore is locked, and Felix keeps its rules until it is ready",
        None => "Calico's datastore has no ClusterInformation, and Felix waits for one",
    };
    Some(Finding { fault: Fault::DatastoreNotReady, detail: detail.to_owned() })
}

/// This machine's interfaces, and which of them have a HostEndpoint.
pub fn coverage(view: &View, host: &str) -> (machine::Interfaces, Coverage) {
    match machine::interfaces().and_then(|interfaces| Ok((interfaces, serval_netfilter::links()?))) {
        Ok((interfaces, links)) => {
            let coverage = Coverage::of(host, &view.endpoints(host), &interfaces, &links);
            (interfaces, coverage)
        }
        Err(error) => {
            let findings = vec![Finding { fault: Fault::InterfaceMissing, detail: format!("{error:#}") }];
            (Default::default(), Coverage { findings, ..Coverage::default() })
        }
    }
}
