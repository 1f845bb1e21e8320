//! Whether the host is enforcing the cluster's policy, and if not, why.

mod endpoints;
mod finding;

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

pub use endpoints::Coverage;
pub use finding::{Finding, remedy};
use serval_listing::HostReport;
use serval_protocol::{health::Fault, message::SyncerType};
use serval_relay::Local;
use tokio::{sync::watch, time::timeout};
use tracing::{info, warn};

use crate::{
    felix::{
        self,
        sessions::{Presence, Sessions},
    },
    firewall, machine,
    metrics::Metrics,
    policy::{Policy, View},
    state::State,
};

/// Besides whenever a Felix comes or goes.
const LOOK_EVERY: Duration = Duration::from_secs(3);

pub struct Health {
    pub host: String,
    pub state: State,
    pub policy: Arc<Policy>,
    pub sessions: Arc<Sessions>,
    pub settings_problem: watch::Receiver<Option<String>>,
    /// The endpoint and the CAs that the host has.
    pub position: watch::Receiver<HostReport>,
    pub local: Arc<Local>,
    pub metrics: Arc<Metrics>,
}

impl Health {
    pub async fn run(self: Arc<Self>) -> Infallible {
        let mut logged = None;
        loop {
            let findings = self.look();
            if logged.as_ref() != Some(&findings) {
                for Finding { fault, detail } in &findings {
                    warn!(fault = fault.name(), detail, "the host is not enforcing its policy");
                }
                if findings.is_empty() {
                    info!("the host is enforcing its policy");
                }
                logged = Some(findings);
            }
            let _ = timeout(LOOK_EVERY, self.sessions.changed.notified()).await;
        }
    }

    /// What is wrong now, the gravest first. It is passed on to the gateway and the metrics.
    pub fn look(&self) -> Vec<Finding> {
        let mut findings = match self.policy.view() {
            // Felix waits in both cases, so nothing is said of it.
            None => vec![Finding { fault: Fault::NoPolicy, detail: self.policy.why_none() }],
            Some(view) => match datastore(&view) {
                Some(finding) => vec![finding],
                None => {
                    // Felix's own name decides which endpoints it programs, and that need not be the agent's.
                    let name = self.sessions.hostname().unwrap_or_else(|| self.host.clone());
                    let detail = "another machine is connected with this host's credential".to_owned();
                    let cloned =
                        view.is_cloned(&self.host).then_some(Finding { fault: Fault::SharedCredential, detail });
                    [coverage(&view, &name).findings, self.felix(Instant::now()), cloned.into_iter().collect()].concat()
                }
            },
        };
        findings.extend(
            self.settings_problem.borrow().clone().map(|detail| Finding { fault: Fault::SettingsOutdated, detail }),
        );
        findings.sort_by_key(|finding| finding.fault);
        let faults = findings.iter().map(|finding| finding.fault).collect();
        let report = HostReport { failsafes: felix::env::failsafes(&self.state), ..self.position.borrow().clone() };
        self.local.hub(SyncerType::Felix).set_report(&serde_json::to_string(&report).unwrap_or_default());
        self.local.hub(SyncerType::Felix).set_faults(faults);
        self.metrics.set_faults(faults);
        findings
    }

    fn felix(&self, now: Instant) -> Vec<Finding> {
        let presence = self.sessions.presence(now);
        let keeps_exiting = self.sessions.keeps_exiting(now);
        // A Felix that works may have its programs in a container.
        let lacks_tools = (keeps_exiting || presence == Presence::Absent) && !firewall::has_tools();
        let cases = [
            (lacks_tools, Fault::NoFirewallTools, firewall::NO_TOOLS),
            (keeps_exiting, Fault::FelixRestarting, "Felix has exited three times in two minutes"),
            (presence == Presence::Absent, Fault::FelixDown, "no Felix is connected to the agent"),
            (presence == Presence::Syncing, Fault::FelixBehind, "Felix has not been sent all of the policy yet"),
            (presence == Presence::Silent, Fault::FelixBehind, "Felix has stopped reading from the agent"),
        ];
        let found = cases.into_iter().filter(|(is_so, ..)| *is_so);
        found.map(|(_, fault, detail)| Finding { fault, detail: detail.to_owned() }).collect()
    }
}

pub fn datastore(view: &View) -> Option<Finding> {
    let detail = match view.datastore_ready() {
        Some(true) => return None,
        Some(false) => "Calico's datastore is locked, and Felix keeps its rules until it is ready",
        None => "Calico's datastore has no ClusterInformation, and Felix waits for one",
    };
    Some(Finding { fault: Fault::DatastoreNotReady, detail: detail.to_owned() })
}

/// Which of this machine's interfaces have a HostEndpoint.
pub fn coverage(view: &View, host: &str) -> Coverage {
    match machine::interfaces() {
        Ok(interfaces) => Coverage::of(host, &view.endpoints(host), &interfaces),
        Err(error) => {
            let findings = vec![Finding { fault: Fault::InterfaceMissing, detail: format!("{error:#}") }];
            Coverage { findings, ..Coverage::default() }
        }
    }
}
