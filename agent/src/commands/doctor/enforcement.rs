//! The checks on the host itself: that the policy which reaches it ends up in the kernel, now and after a boot.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::check::{CheckResult, OrRemedy, fault};
use crate::{
    enforcement::{Coverage, Finding, KernelRules, finding},
    files::StateDir,
    machine::{felix_process, firewall, systemd},
    status::{AgentStatus, client},
};

/// How long the agent and Felix get to come up. The doctor is often run the moment that they have been started.
const PATIENCE: Duration = Duration::from_secs(8);
const POLL_EVERY: Duration = Duration::from_millis(200);

pub fn fail<T>(finding: &Finding, host: &str) -> CheckResult<T> {
    fault(format!("{}: {}", finding.fault.name(), finding.detail), finding::remedy(finding.fault.name(), host))
}

pub fn interfaces(coverage: &Coverage, host: &str) -> CheckResult {
    if let Some(finding) = coverage.findings.first() {
        return fail(finding, host);
    }
    let covered: Vec<_> =
        coverage.interfaces.iter().map(|(interface, name)| format!("{name} on {interface}")).collect();
    Ok(covered.join(", "))
}

pub async fn agent(state: &StateDir) -> CheckResult<(AgentStatus, String)> {
    let started = Instant::now();
    let status = loop {
        let status = client::status(state).await.or_remedy("Start it: `systemctl enable --now serval-agent`.")?;
        if status.ready || started.elapsed() >= PATIENCE {
            break status;
        }
        sleep(POLL_EVERY).await;
    };
    if !status.in_sync {
        let remedy = "The way is open now. The agent tries again within 30 s; else see `journalctl -u serval-agent`.";
        return fault(status.state, remedy);
    }
    let finding = status.state.clone();
    Ok((status, finding))
}

pub fn felix(status: &AgentStatus) -> CheckResult {
    let fail = |name: &str, detail: &str| fault(format!("{name}: {detail}"), finding::remedy(name, &status.host));
    match (status.faults.first(), status.clients) {
        (Some(first), _) => fail(&first.name, &first.detail),
        (None, Some(1..)) => Ok("connected to the agent, and has been sent everything".into()),
        // In legacy mode Felix goes to Typha.
        (None, _) => match felix_process::running() {
            Some(id) => Ok(format!("running as process {id}")),
            None => fail("FelixDown", "no Felix is running"),
        },
    }
}

pub async fn firewall(state: &StateDir, coverage: &Coverage) -> CheckResult {
    let started = Instant::now();
    loop {
        let reading = firewall::read().await.or_remedy("Run this as root.")?;
        let rules = KernelRules::new(reading, state);
        if let Some(finding) = rules.second_backend() {
            return fail(&finding, "");
        }
        match rules.gap(coverage) {
            None => return Ok("Felix's rules are in the kernel".into()),
            Some(finding) if started.elapsed() >= PATIENCE => return fail(&finding, ""),
            Some(_) => sleep(POLL_EVERY).await,
        }
    }
}

pub fn stored_copy(status: &AgentStatus) -> Option<CheckResult> {
    let copy = status.stored_copy.as_ref()?;
    Some(match copy.failure {
        Some(_) => {
            fault(copy.to_string(), "Free some space, or make the state folder writable. The agent tries every 10 s.")
        }
        None => Ok(copy.to_string()),
    })
}

pub async fn units() -> CheckResult {
    let remedy = format!("Run `{}`.", systemd::commands_to_start().await);
    if !systemd::is_enabled(systemd::AGENT).await {
        return fault(format!("{} is not enabled, so the next boot leaves this host open", systemd::AGENT), remedy);
    }
    let [ours, calicos] = systemd::FELIX;
    match (systemd::is_enabled(ours).await, systemd::is_enabled(calicos).await) {
        (true, false) => Ok(format!("{} and {ours} start at boot", systemd::AGENT)),
        (false, true) => Ok(format!("{} and {calicos} start at boot", systemd::AGENT)),
        (true, true) => fault(format!("both {ours} and {calicos} are enabled, and only one can run"), remedy),
        (false, false) => fault("no unit for Felix is enabled, so the next boot leaves this host open", remedy),
    }
}
