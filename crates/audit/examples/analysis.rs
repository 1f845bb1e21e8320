//! Measures `exposure` or a `diff` alone, with no gateway, on the load test's fleet: 10,000 hosts, 100,000 pods and 1,000
//! policies. The answer goes to standard output, and the figures to standard error.
//!
//! `cargo run --release -p serval-audit --example analysis -- exposure|narrow|wide >answer.txt`

#[path = "../../../loadtest/src/sample/mod.rs"]
mod sample;

use std::{collections::BTreeMap, env, fs, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use sample::{
    commands::FetchedFleet,
    fleet::{SampleEdit, SampleFleet},
};
use serval_explain::HostFacts;
use serval_flows::{FleetHost, SurveyEvent};

const FLEET: SampleFleet = SampleFleet { hosts: 10_000, pods: 100_000, policies: 1_000 };

fn main() -> Result<()> {
    let edit = match env::args().nth(1).as_deref() {
        Some("exposure") => None,
        Some("narrow") => Some(SampleEdit::Narrow),
        Some("wide") => Some(SampleEdit::Wide),
        _ => bail!("expected exposure, narrow or wide"),
    };
    let (entries, files) = (FLEET.entries()?, edit.map(|edit| FLEET.files(edit)));
    let names = Vec::from_iter((0..FLEET.hosts).map(|host| format!("host-{host}")));
    let facts = BTreeMap::from_iter(names.iter().cloned().zip((0..).map(SampleFleet::report).map(HostFacts::from)));
    let fleet = FetchedFleet {
        entries: entries.iter().map(|(key, value)| (&key[..], &value[..])).collect(),
        facts: &facts,
        ask: &|hosts, _, on_event| {
            let asked =
                Vec::from_iter(names.iter().enumerate().filter(|(_, it)| hosts.is_empty() || hosts.contains(it)));
            let bare = |name: &String| FleetHost { name: name.clone(), labels: BTreeMap::new(), addresses: Vec::new() };
            on_event(SurveyEvent::Fleet(asked.iter().map(|(_, name)| (bare(name), true)).collect()));
            for (host, name) in asked {
                on_event(SurveyEvent::Page { host: name.clone(), page: SampleFleet::history(host), is_last: true });
            }
            Ok(())
        },
    };

    let started = Instant::now();
    let answer = files.map_or_else(|| fleet.exposure(), |files| fleet.diff(&files))?;
    print!("{}", answer.text);
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("the kernel gives no peak")?;
    eprintln!("{} hosts, {} steps, {:.1?}, a peak of {}", answer.hosts, answer.steps, started.elapsed(), peak.trim());
    ensure!(answer.is_complete, "the budget did not cover the answer");
    ensure!(answer.flows_cut == edit.map_or(0, |edit| FLEET.flows_cut_by(edit)), "{} flows are cut", answer.flows_cut);
    Ok(())
}
