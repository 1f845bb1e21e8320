//! `serval-agent break-glass`. The running agent keeps the list, and the command watches the kernel itself.

use std::{env, fs, time::Duration};

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde_json::json;
use serval_cli::printable;
use serval_report::{BreakGlass, BreakGlassEnd, Fault, Opening};
use tokio::time::{error::Elapsed, sleep, timeout};

use super::{felix_rules, output::Output};
use crate::{
    enforcement::{KernelRules, finding},
    files::StateDir,
    machine::firewall,
    settings::BreakGlassSettings,
    status::{BreakGlassAnswer, BreakGlassRequest, client},
    store::break_glass::{BreakGlassList, ClockReading},
};

const POLL_EVERY: Duration = Duration::from_millis(50);
const NOTHING_OPENED: &str = "nothing was opened";

pub async fn run(settings: &BreakGlassSettings, out: &mut Output) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "only root can use a break-glass");
    let state = StateDir::at(&settings.on.host)?;
    let openings = openings(settings);
    let standing = match (settings.end, openings.is_empty()) {
        (true, _) => end(&state, openings, settings.timeout, out).await?,
        (false, false) => open(&state, openings, settings, out).await?,
        (false, true) => ask(&state, &BreakGlassRequest::Look).await?.standing,
    };
    out.record("standing", json!(standing));
    for record in &standing {
        out.say(&printable(&format!("Open: {}.", finding::break_glass(record))));
    }
    if standing.is_empty() {
        out.say("No break-glass stands.");
    }
    Ok(())
}

/// One for each port and each source.
fn openings(BreakGlassSettings { port, protocol, all, from, .. }: &BreakGlassSettings) -> Vec<Opening> {
    let ports = port.iter().map(|port| Some((*protocol, *port))).chain(all.then_some(None));
    let sources = if from.is_empty() { vec![None] } else { from.iter().copied().map(Some).collect() };
    let mut openings = Vec::new();
    for opening in ports.flat_map(|port| sources.iter().map(move |&from| Opening { port, from, targets: Vec::new() })) {
        // With one more than can stand, the agent refuses them.
        if !openings.contains(&opening) && openings.len() <= BreakGlass::MAX_STANDING {
            openings.push(opening);
        }
    }
    openings
}

/// Returns all that stand.
async fn open(
    state: &StateDir,
    mut openings: Vec<Opening>,
    settings: &BreakGlassSettings,
    out: &mut Output,
) -> Result<Vec<BreakGlass>> {
    let reading = firewall::read().await?;
    openings.iter_mut().for_each(|opening| opening.follow(&reading.translations));
    let request = BreakGlassRequest::Open {
        openings: openings.clone(),
        seconds: settings.duration.as_secs().try_into()?,
        by: user(),
        accepts_older_policy: settings.accept_older_policy,
    };
    let answer = ask(state, &request).await.context(NOTHING_OPENED)?;
    if let Err(error) = reach_kernel(state, settings.timeout).await {
        // It would otherwise open by itself whenever Felix comes back.
        let withdrawn = ask(state, &BreakGlassRequest::End { openings, by: user() }).await;
        return Err(error).context(if withdrawn.is_ok() { NOTHING_OPENED } else { "it may still open: run --end" });
    }
    if let Some(why) = answer.unstored {
        out.say(&printable(&format!("It lasts only until the next boot: {why}.")));
    }
    Ok(answer.standing)
}

/// Returns those that still stand.
async fn end(
    state: &StateDir,
    openings: Vec<Opening>,
    patience: Duration,
    out: &mut Output,
) -> Result<Vec<BreakGlass>> {
    let request = BreakGlassRequest::End { openings: openings.clone(), by: user() };
    let answer = match client::break_glass(state, &request).await {
        Ok(answer) => answer.map_err(|refusal| anyhow!(printable(&refusal)))?,
        Err(error) if error.is::<Elapsed>() => return Err(error).context("restart serval-agent, and run this again"),
        Err(_) => end_in_file(state, &openings),
    };
    if !answer.has_felix || reach_kernel(state, patience).await.is_err() {
        felix_rules::remove_openings().await?;
    }
    out.record("ended", json!(answer.ended));
    for record in &answer.ended {
        out.say(&format!("Ended: {}.", record.opening));
    }
    if let Some(why) = answer.unstored {
        out.say(&printable(&format!(
            "If the disk is read-only, a boot before its time is up may open it again: {why}."
        )));
    }
    Ok(answer.standing)
}

/// For an agent that is not running, and would take the openings up again.
fn end_in_file(state: &StateDir, openings: &[Opening]) -> BreakGlassAnswer {
    let mut list = BreakGlassList::load(state).unwrap_or_default();
    list.advance(ClockReading::now(), false);
    let ended = list.end(openings, &BreakGlassEnd::By(user()));
    let unstored = if ended.is_empty() { None } else { list.store(state).err().map(|error| format!("{error:#}")) };
    let standing = list.records().into_iter().filter(BreakGlass::is_standing).collect();
    BreakGlassAnswer { standing, ended, unstored, ..BreakGlassAnswer::default() }
}

async fn ask(state: &StateDir, request: &BreakGlassRequest) -> Result<BreakGlassAnswer> {
    let answer = client::break_glass(state, request).await;
    let answer =
        answer.map_err(|error| anyhow!("{error:#}. Run `systemctl restart serval-agent`, and then this again"))?;
    answer.map_err(|refusal| anyhow!(printable(&refusal)))
}

/// Waits until the kernel has all that the agent has given Felix.
async fn reach_kernel(state: &StateDir, patience: Duration) -> Result<()> {
    let two_stamps = async {
        // Felix may write a stamp before some of what came with it, but not before the stamp that came earlier.
        for _ in 0..2 {
            let mut stamp = ask(state, &BreakGlassRequest::Restamp).await?.stamp;
            while !KernelRules::new(firewall::read().await?, state).has_stamp(&stamp) {
                sleep(POLL_EVERY).await;
                stamp = ask(state, &BreakGlassRequest::Look).await?.stamp;
            }
        }
        Ok(())
    };
    match timeout(patience, two_stamps).await {
        Ok(outcome) => outcome,
        Err(_) => Err(hindrance(state).await.context(format!("Felix has not written it within {patience:?}"))),
    }
}

/// The host's gravest fault that a break-glass is not the cause of, and what to do about it.
async fn hindrance(state: &StateDir) -> Error {
    let status = client::status(state).await.unwrap_or_default();
    let is_harmless = |name: &str| [Fault::BreakGlass, Fault::NoHostEndpoint].iter().any(|it| it.name() == name);
    match status.faults.iter().find(|fault| !is_harmless(&fault.name)) {
        Some(fault) => anyhow!(printable(&format!("{}. {}", fault.detail, finding::remedy(&fault.name, &status.host)))),
        None => anyhow!("see `journalctl -u serval-felix`"),
    }
}

/// Who is behind this process, by sudo's word or else by the kernel's.
fn user() -> String {
    let logged_in = || {
        let id = fs::read_to_string("/proc/self/loginuid").ok()?.trim().parse().ok().filter(|id| *id != u32::MAX)?;
        Some(serval_netfilter::user_name(id))
    };
    let name = env::var("SUDO_USER").ok().filter(|name| !name.is_empty()).or_else(logged_in);
    BreakGlass::user(name.as_deref().unwrap_or("root"))
}
