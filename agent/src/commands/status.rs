//! `serval-agent status`.

use anyhow::{Result, ensure};
use serval_cli::printable;
use serval_report::{Exposure, Fault};

use super::output;
use crate::{
    files::StateDir,
    machine::{clock, felix_process},
    settings::HostSettings,
    status::{AgentStatus, CopyStatus, FlowStatus, NamedFault, client},
};

pub async fn run(host: &HostSettings, as_json: bool) -> Result<()> {
    let mut status = client::status(&StateDir::at(host)?).await?;
    // In legacy mode the agent never meets Felix, and its confinement hides other processes from it.
    if status.enforcing.is_none() && felix_process::running().is_none() {
        let name = Fault::FelixDown.name().to_owned();
        status.faults.push(NamedFault { name, detail: "no Felix is running".to_owned() });
        status.enforcing = Some(false);
        status.ready = false;
    }
    match as_json {
        true => output::print(&serde_json::to_string_pretty(&status)?),
        false => print_lines(&status),
    }
    let names: Vec<_> = status.faults.iter().map(|fault| printable(&fault.name)).collect();
    ensure!(
        names.is_empty(),
        "the host is not enforcing ({}): `serval-agent doctor` says what to do",
        names.join(", ")
    );
    ensure!(status.ready, "the agent is not ready: `serval-agent doctor` says why");
    Ok(())
}

fn print_lines(status: &AgentStatus) {
    let enforcing = match status.enforcing {
        Some(true) if status.exposure == Some(Exposure::Unchecked) => {
            "unchecked: `serval-agent netfilter` is not running"
        }
        Some(true) => "yes",
        Some(false) => "no",
        None => "unknown; `serval-agent doctor` checks it",
    };
    let faults = status.faults.iter().map(|fault| ("Fault", Some(format!("{}: {}", fault.name, fault.detail))));
    let lines = [
        ("Host", Some(status.host.clone())),
        ("Server", Some(status.server.clone())),
        ("Stays", status.not_following.clone()),
        ("Agent", Some(format!("{}, since {}", status.version, clock::date(status.started)))),
        ("State", Some(status.state.clone())),
        ("Keys", status.keys.map(|keys| keys.to_string())),
        ("Staleness", status.staleness_seconds.map(|seconds| format!("{seconds:.0}s"))),
        ("Clients", status.clients.map(|clients| clients.to_string())),
        ("On disk", status.stored_copy.as_ref().map(CopyStatus::to_string)),
        ("Flows", status.flows.as_ref().map(ToString::to_string)),
        ("Denials", status.flows.as_ref().and_then(FlowStatus::denials)),
        ("Ends", status.sweeps.as_ref().map(ToString::to_string)),
        ("Logs", status.logs.as_ref().map(ToString::to_string)),
        ("Quarantine", status.quarantine.as_ref().map(ToString::to_string)),
        ("Enforcing", Some(enforcing.to_owned())),
        ("Exposure", status.exposure.map(|exposure| exposure.name().to_owned())),
        ("Uncovered", Some(status.uncovered.join(", ")).filter(|list| !list.is_empty())),
        ("Differs", status.diverges.clone().filter(|_| status.faults.is_empty())),
    ];
    for (title, value) in lines.into_iter().chain(faults) {
        if let Some(value) = value {
            output::print(&format!("{title:11}{}", printable(&value)));
        }
    }
}
