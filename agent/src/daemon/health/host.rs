//! Gathers the host's faults and its report.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;
use serval_explain::{ClusterPolicy, EndpointExposure};
use serval_relay::UplinkCommand;
use serval_report::{Exposure, Fault, FirewallState, HostReport, Network, QuarantineProgress, Translation};

use super::{
    exposure::{ExposureHistory, InboundPaths},
    quarantine::QuarantineTracker,
    report,
};
use crate::{
    daemon::{felix_sessions::FelixPresence, policy::OwnRules, running_agent::RunningAgent},
    enforcement::{Coverage, Finding, KernelRules, KernelState, finding},
    machine::{firewall, network},
    store::StoreView,
};

/// With one of these, the firewall is not what the policy says.
pub const DIVERGING: [Fault; 3] = [Fault::RulesMissing, Fault::SecondBackend, Fault::RulesOutdated];

pub struct HostHealth {
    pub agent: Arc<RunningAgent>,
    pub(super) kernel: Mutex<KernelState>,
    pub(super) quarantines: Mutex<QuarantineTracker>,
    history: Mutex<ExposureHistory>,
    /// With the rules that they were worked out from.
    defaults: Mutex<(Arc<OwnRules>, Vec<EndpointExposure>)>,
    /// That of the last look, with nothing left out.
    last: Mutex<HostReport>,
}

impl HostHealth {
    pub fn new(agent: Arc<RunningAgent>) -> Self {
        let history = Mutex::new(ExposureHistory::load(&agent.state));
        Self {
            agent,
            kernel: Mutex::default(),
            quarantines: Mutex::default(),
            history,
            defaults: Mutex::default(),
            last: Mutex::default(),
        }
    }

    /// What is wrong now, the gravest first. It is passed on to the gateway.
    pub fn look(&self) -> Vec<Finding> {
        let RunningAgent { state, policy, settings_problem, base_report, .. } = &*self.agent;
        let mut report = base_report.lock().clone();
        let mut exposure = Exposure::Unchecked;
        let rules = policy.rules();
        report.failsafes = Some(rules.facts.failsafes.clone().unwrap_or_default());
        report.needs = rules.facts.needs.clone();
        report.accepts_outright = rules.facts.accepts_outright;
        let mut findings = match policy.view() {
            // Felix waits in both cases, so nothing is said of it.
            None => vec![Finding { fault: Fault::NoPolicy, detail: policy.why_none() }],
            Some(view) => match finding::datastore(&view) {
                Some(finding) => vec![finding],
                None => self.inspect(&view, &mut report, &mut exposure),
            },
        };
        if report.network.is_none() {
            // The host may have rules from earlier.
            report.diverges = findings.first().map(|finding| finding.detail.clone());
        }
        let problem = settings_problem.lock().clone();
        findings.extend(problem.map(|detail| Finding { fault: Fault::SettingsOutdated, detail }));
        findings.extend(self.scope(&mut report));
        let standing = report.break_glass.iter().filter(|it| it.is_standing());
        let opened = |record| format!("a break-glass opens {}", finding::break_glass(record));
        findings.extend(standing.map(|record| Finding { fault: Fault::BreakGlass, detail: opened(record) }));
        findings.sort_by_key(|finding| finding.fault);
        let opened = self.history.lock().note(exposure, state, Instant::now());
        report.firewall = Some(FirewallState { exposure, opened, unstored: policy.condition().failure.is_some() });

        report.quarantines = self.quarantine_progress(&rules, &findings, &report);
        report.faults = Some(findings.iter().map(|finding| finding.fault).collect());
        let mut last = self.last.lock();
        if *last != report {
            self.agent.tell_gateway(&UplinkCommand::Report(report::fitted(report.clone()).into()));
            *last = report;
        }
        findings
    }

    fn quarantine_progress(&self, rules: &OwnRules, findings: &[Finding], report: &HostReport) -> QuarantineProgress {
        let filters_ipv6 = report.network.as_ref().is_none_or(|network| !network.has_unfiltered_ipv6);
        let has_gap = rules.additions.as_ref().is_some_and(|additions| additions.has_gap_in_quarantine(filters_ipv6));
        let is_doubtful = |finding: &Finding| DIVERGING.contains(&finding.fault) || finding.fault == Fault::Unchecked;
        match self.quarantines.lock().progress(rules.quarantines) {
            QuarantineProgress::InForce(_) if findings.iter().any(is_doubtful) => QuarantineProgress::Pending,
            QuarantineProgress::InForce(edition) if has_gap => QuarantineProgress::Partial(edition),
            progress => progress,
        }
    }

    /// Notes in the report whether a scope would not do, and finds a fault if the host gets one all the same.
    fn scope(&self, report: &mut HostReport) -> Option<Finding> {
        let RunningAgent { policy, whole_stream_setting, .. } = &*self.agent;
        let (latest, wanted) = (policy.streamed()?, policy.wanted());
        let variable = whole_stream_setting.lock().clone().filter(|_| !latest.is_node(&policy.host));
        report.needs_whole_stream = variable.is_some() || wanted.host != policy.host;
        let variable = variable.filter(|_| !latest.has_everything(&policy.host))?;
        let outcome = match (policy.refuses_scope(), wanted.needs_everything) {
            (true, _) => "the host keeps the rules that it had",
            (false, true) => "Felix lacks the cluster's other pods, address blocks and Services",
            (false, false) => "that setting stays off",
        };
        let detail = format!("{variable} needs the whole stream, and the gateway sends a scope, so {outcome}");
        if policy.refuses_scope() {
            report.diverges = Some(detail.clone());
        }
        Some(Finding { fault: Fault::ScopeTooNarrow, detail })
    }

    /// That of the last look, with nothing left out.
    pub fn report(&self) -> HostReport {
        self.last.lock().clone()
    }

    /// The host's NAT rules at the last reading of the kernel.
    pub fn translations(&self) -> Option<Vec<Translation>> {
        self.kernel.lock().rules().map(|rules| rules.reading.translations.clone())
    }

    fn inspect(&self, view: &StoreView, report: &mut HostReport, exposure: &mut Exposure) -> Vec<Finding> {
        let policy = &self.agent.policy;
        let now = Instant::now();
        let (host, rules, kernel) = (policy.wanted().host, policy.rules(), self.kernel.lock().clone());
        let coverage = Coverage::of_machine(view, &host);
        let cloned = policy.streamed().is_some_and(|latest| latest.is_cloned(&policy.host));
        let cases = [
            (policy.is_orphan(), Fault::NoHostEndpoint, ORPHAN),
            (cloned, Fault::SharedCredential, "another machine is connected with this host's credential"),
        ];
        let findings =
            [found(cases), coverage.findings.clone(), self.felix(now), kernel.findings(&coverage, now)].concat();

        let reading = kernel.rules().map(|rules| &rules.reading);
        let has_unfiltered_ipv6 = kernel.rules().is_some_and(KernelRules::leaves_ipv6_unfiltered);
        let is_forwarding = network::is_forwarding(&coverage.addresses);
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
        report.network = Some(Network { has_unfiltered_ipv6, ..coverage.network(reading, is_forwarding) });
        findings
    }

    fn defaults(&self, view: &StoreView, host: &str, rules: &Arc<OwnRules>) -> Vec<EndpointExposure> {
        let mut known = self.defaults.lock();
        if !Arc::ptr_eq(&known.0, rules) {
            let cluster = ClusterPolicy::read(view.rules(host).map(|entry| (entry.key(), entry.value())));
            *known = (rules.clone(), rules.additions.iter().flat_map(|it| cluster.defaults_of(host, it)).collect());
        }
        known.1.clone()
    }

    fn felix(&self, now: Instant) -> Vec<Finding> {
        let presence = self.agent.sessions.presence(now);
        let keeps_exiting = self.agent.sessions.keeps_exiting(now);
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
