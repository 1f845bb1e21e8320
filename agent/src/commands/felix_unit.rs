//! The commands that Felix's units run: before its start, for it, and after it.

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serval_netfilter::{FelixRules, FirewallBackend, STAMP_KEY};
use tokio::time::sleep;

use super::{felix_rules, output};
use crate::{
    cluster::calico,
    config::backend,
    machine::{felix_process, firewall, program},
};

/// The stamp on rules that a boot restored from a file, until Felix has brought them up to date.
const RESTORED: &str = "0";
const POLL_EVERY: Duration = Duration::from_millis(50);

/// `serval-agent felix`, which replaces this process with Felix.
pub async fn start(program: Option<PathBuf>) -> Result<()> {
    ensure!(
        env::var_os("FELIX_TYPHAADDR").is_some(),
        "Felix's settings are not in the environment: run `serval-agent join`, and start serval-felix.service"
    );
    ensure!(firewall::has_tools(), "{}: install both", firewall::NO_TOOLS);
    let program = program
        .or_else(felix_process::installed)
        .context("none of calico-felix, calico-node and calico is installed: see hosts.md")?;
    // Saved rules may hold one, and so may those of a Felix that no unit has cleaned up after.
    if let Err(error) = felix_rules::remove_openings().await {
        eprintln!("serval-agent: {error:#}");
    }
    let error = Command::new(&program).args(felix_process::arguments(&program).unwrap_or_default()).exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}

/// `serval-agent await-rules`.
pub async fn await_rules(limit: Duration) -> Result<()> {
    let started = Instant::now();
    let are_written = |rules: &FelixRules| rules.is_hooked && !rules.ipv6 && !rules.stamps.contains(RESTORED);
    while !firewall::read().await?.felix.iter().any(are_written) {
        ensure!(started.elapsed() < limit, "Felix has written no rules within {limit:?}");
        sleep(POLL_EVERY).await;
    }
    output::print("Felix's rules are in the kernel.");
    Ok(())
}

/// `serval-agent keep-dataplane`.
///
/// A Felix that changes between iptables and nftables removes the old rules while it writes the new, which opens the host
/// for a moment. Felix 3.30 leaves the old ones to deny for ever. So a change waits for a boot, when there are none.
/// Between the two back ends of iptables, Felix before 3.33 leaves the old rules too.
pub async fn keep_dataplane(path: &Path) -> Result<()> {
    let backends = firewall::hooked(&firewall::read().await?);
    let is_first_start = !path.exists();
    let text = backend::pins(&backends) + &calico::variable_for_felix().await.unwrap_or_default();
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?;
    if let (Some(backend), 1) = (backends.first(), backends.len()) {
        let name = backend.name();
        output::print(&format!(
            "Felix's rules are in {name}, where they stay until the next boot, whatever its settings say."
        ));
        if is_first_start {
            stamp_as_restored(*backend).await.context("cannot mark the restored rules")?;
        }
    }
    Ok(())
}

/// Rules that are there before Felix first starts were saved in an earlier boot, and may allow what policy now denies.
/// This adds a rule that does nothing to one of their chains. Felix removes it with its first write, which `await-rules`
/// can then wait for.
async fn stamp_as_restored(backend: FirewallBackend) -> Result<()> {
    let stamp = format!("{STAMP_KEY}={RESTORED}");
    if backend == FirewallBackend::Native {
        let rule = format!("add rule ip calico filter-cali-INPUT counter comment \"{stamp}\"");
        return program::run("nft", &[&rule], "").await.map(drop);
    }
    // A system with one back end may have only the plain name.
    let program = if program::find(backend.name()).is_some() { backend.name() } else { "iptables" };
    program::run(program, &["--wait", "-A", "cali-INPUT", "-m", "comment", "--comment", &stamp], "").await.map(drop)
}
