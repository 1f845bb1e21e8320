//! Finds and runs this machine's programs.

use std::{
    env, fs,
    io::{Seek, Write},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tokio::{task::spawn_blocking, time::timeout};

/// Where systemd looks for a service's programs. A shell from `su` or cron may lack some of these in its `PATH`.
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Longer than the 90 s that systemd gives a unit to stop.
const PROGRAM_DEADLINE: Duration = Duration::from_secs(120);

pub fn find(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(env::split_paths(SYSTEM_PATH)).filter(|folder| folder.is_absolute());
    let runs =
        |file: &PathBuf| fs::metadata(file).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    folders.map(|folder| folder.join(name)).find(runs)
}

/// Runs a program to its end with `input`, and returns what it printed.
pub async fn run(name: &str, arguments: &[&str], input: &str) -> Result<String> {
    let mut command = Command::new(find(name).with_context(|| format!("{name} is not installed"))?);
    command.args(arguments);
    if !input.is_empty() {
        let mut file = fs::File::from(rustix::fs::memfd_create("input", rustix::fs::MemfdFlags::CLOEXEC)?);
        file.write_all(input.as_bytes()).and_then(|()| file.rewind())?;
        command.stdin(file);
    }
    let ended = timeout(PROGRAM_DEADLINE, spawn_blocking(move || command.output())).await;
    let output = ended.with_context(|| format!("{name} did not end within {PROGRAM_DEADLINE:?}"))??;
    let output = output.with_context(|| format!("cannot run {name}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{name} {}` failed: {}", arguments.join(" "), complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
