//! `serval-agent explain`. The running agent answers from its store. With none, the stored copy does.

use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serval_cli::Exit;
use serval_cli::printable;
use serval_explain::{Answer, Cluster, HostFacts, Question};

use crate::{
    api,
    failsafes::Essentials,
    felix::{self, overrides::Overrides},
    health::{self, Health, report},
    netfilter,
    policy::{self, View},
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
    let question = Question::new(connection);

    let (answer, warnings) = match &running {
        Some(status) => {
            let path = format!("{PATH}{}", BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(&question)?));
            let answer =
                status::get(&state, &path).await.context("the running agent is too old to explain: restart it")?;
            (answer, warnings(status))
        }
        None => {
            let stored = policy::stored(&state, &name).context("the stored copy is unusable")?;
            let (view, written) = stored.context("no agent runs here, and there is no stored copy; are you root?")?;
            let warning = format!("no agent runs, so this is the policy that was stored on {}", api::date(written));
            let essentials = Essentials::new(
                profile.failsafes.as_ref(),
                &Overrides::load(&on.host.kubeconfig, &state),
                started.listen,
            );
            let translations = netfilter::read_directly().await.map(|reading| reading.translations).unwrap_or_default();
            let (interfaces, coverage) = health::coverage(&view, &name);
            let facts = HostFacts {
                failsafes: Some(essentials.lists(&view, &name)),
                adds_rules: true,
                diverges: None,
                network: Some(report::network(&interfaces, &coverage, translations)),
            };
            (answer(&view, &name, facts, question), vec![warning])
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
pub async fn serve(health: &Health, question: String) -> Option<String> {
    let question = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(question).ok()?).ok()?;
    let has_other_rules = health.look().iter().any(|finding| health::DIVERGING.contains(&finding.fault));
    let (view, host) = (health.policy.view(), health.policy.wanted().host);
    let mut facts = HostFacts::from(health.report());
    // What the host keeps is in its own view.
    facts.diverges.take_if(|_| !has_other_rules);
    let work = move || answer(view.as_ref().ok_or("the agent has no policy yet")?, &host, facts, question);
    serde_json::to_string(&tokio::task::spawn_blocking(work).await.ok()?).ok()
}

fn answer(view: &View, host: &str, facts: HostFacts, question: Question) -> Result<Answer, String> {
    let question = Question { hosts: [(host.to_owned(), facts)].into(), own_host: Some(host.to_owned()), ..question };
    let cluster = Cluster::read(view.entries().map(|entry| (entry.key(), entry.value())));
    cluster.explain(&question).map_err(|refusal| refusal.to_string())
}
