//! `serval-agent explain`. The running agent answers from its store. With none, the stored copy does.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serval_cli::Exit;
use serval_enrollment::printable;
use serval_explain::{Answer, Cluster, HostFacts, Question};
use serval_protocol::Entry;

use crate::{
    api, felix,
    health::Coverage,
    machine,
    policy::{self, Endpoint, View},
    profile::Profile,
    say,
    settings::Explain,
    state::State,
    status::{self, Status},
};

/// On the agent's socket. The question follows, as JSON in base64.
pub const PATH: &str = "/explain/";

pub async fn run(Explain { connection, on }: Explain) -> Result<()> {
    let state = State::at(&on.host)?;
    let profile = Profile::load(&on.host.kubeconfig)?;
    ensure!(profile.legacy.is_none(), "in legacy mode Felix gets its policy from Typha, so the agent has none");
    let running = status::ask(&state).await.ok();
    let started = felix::env::as_started(&state, on.host.clone());
    let name = running.as_ref().map_or_else(|| profile.name(&started), |status| status.host.clone());
    let facts = HostFacts { failsafes: felix::env::failsafes(&state), ..HostFacts::default() };
    let question =
        Question { hosts: [(name.clone(), facts)].into(), own_host: Some(name.clone()), ..Question::new(connection) };

    let (answer, warnings) = match &running {
        Some(status) => {
            let path = format!("{PATH}{}", BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(&question)?));
            let answer =
                status::get(&state, &path).await.context("the running agent is too old to explain: restart it")?;
            (answer, warnings(status))
        }
        None => {
            let stored = policy::stored(&state, &name).context("the stored copy is unusable")?;
            let (entries, written) =
                stored.context("no agent runs here, and there is no stored copy; are you root?")?;
            let warning = format!("no agent runs, so this is the policy that was stored on {}", api::date(written));
            (answer(entries.iter(), question), vec![warning])
        }
    };
    let mut answer = answer.map_err(|refusal| anyhow!(printable(&refusal)))?;
    answer.warnings.extend(warnings);
    if answer.staged {
        answer.notes.push("a host is not told of staged deletions, so those policies count as enforced".to_owned());
    }
    match on.json {
        true => say(serval_cli::ascii_json(&serde_json::to_value(&answer)?).trim_end()),
        false => answer.lines().iter().for_each(|line| say(&printable(line))),
    }
    Exit::with(answer.verdict.exit_code())
}

fn warnings(status: &Status) -> Vec<String> {
    let behind = (!status.in_sync).then(|| format!("this host may be behind the cluster: {}", status.state));
    let faults =
        status.faults.iter().map(|fault| format!("this host is not enforcing ({}): {}", fault.name, fault.detail));
    behind.into_iter().chain(faults).collect()
}

/// The running agent's reply. A large store takes a while to read, and Felix's updates must not wait for that.
pub async fn serve(view: Option<View>, question: String) -> Option<String> {
    let question = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(question).ok()?).ok()?;
    let work = move || answer(view.as_ref().ok_or("the agent has no policy yet")?.entries(), question);
    serde_json::to_string(&tokio::task::spawn_blocking(work).await.ok()?).ok()
}

fn answer<'e>(entries: impl Iterator<Item = &'e Entry>, mut question: Question) -> Result<Answer, String> {
    let entries = Vec::from_iter(entries.map(|entry| (entry.key(), entry.value())));
    for (host, facts) in &mut question.hosts {
        facts.addresses = addresses(host, &entries).map_err(|error| format!("{error:#}"))?;
    }
    Cluster::read(entries).explain(&question).map_err(|refusal| refusal.to_string())
}

/// The addresses by which others reach this machine, each with the HostEndpoint of its interface.
fn addresses(host: &str, entries: &[(&[u8], &[u8])]) -> Result<BTreeMap<IpAddr, Option<String>>> {
    let interfaces = machine::interfaces()?;
    let coverage = Coverage::of(host, &Endpoint::all_of(host, entries.iter().copied()), &interfaces);
    let all =
        interfaces.iter().flat_map(|(name, all)| all.iter().map(|ip| (*ip, coverage.interfaces.get(name).cloned())));
    Ok(all.filter(|(address, _)| !machine::is_local(address)).collect())
}
