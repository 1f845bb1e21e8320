//! `serval-agent explain`. The running agent answers from its store. With none, the stored copy does.

use anyhow::{Context, Result, anyhow};
use serval_cli::{Exit, printable};
use serval_explain::{ConnectionArgs, HostFacts, Question};
use serval_netfilter::FirewallReading;

use super::output;
use crate::{
    config::{FailsafeInputs, HostProfile, Overrides, felix_env},
    enforcement::Coverage,
    files::StateDir,
    machine::{clock, firewall},
    settings::ReportSettings,
    status::{AgentStatus, client},
    store::{StoreView, StoredCopy, copy},
};

pub async fn run(connection: ConnectionArgs, on: ReportSettings) -> Result<()> {
    let state = StateDir::at(&on.host)?;
    let profile = HostProfile::load(&on.host.kubeconfig)?;
    profile.mode.ensure_agent_has_policy()?;
    let running = client::status(&state).await.ok();
    let started = felix_env::as_started(&state, &profile, on.host.clone());
    let name = running.as_ref().map_or_else(|| profile.name(&started), |status| status.host.clone());
    let question = Question::new(connection);

    let (answer, warnings) = match &running {
        Some(status) => (client::explain(&state, &question).await?, warnings(status)),
        None => {
            let stored = copy::read_for(&state, &name).context("the stored copy is unusable")?;
            let absent = "no agent runs here, and there is no stored copy; are you root?";
            let StoredCopy { written, entries, kept, .. } = stored.context(absent)?;
            let view = StoreView::of_entries(entries.into_values()).context(absent)?.keeping(kept);
            let inputs = profile.failsafe_inputs(&Overrides::load(&on.host.kubeconfig, &state), started.listen);
            let reading = firewall::read().await;
            let stored = format!("no agent runs, so this is the policy that was stored on {}", clock::date(written));
            let unread = reading.as_ref().err().map(|error| format!("this host's NAT rules are unknown: {error:#}"));
            let facts = facts(&view, &name, &inputs, reading.ok().as_ref());
            (view.explain(&name, facts, question), [stored].into_iter().chain(unread).collect())
        }
    };
    let mut answer = answer.map_err(|refusal| anyhow!(printable(&refusal)))?;
    answer.warnings.extend(warnings);
    if answer.staged {
        answer.notes.push("a host is not told of staged deletions, so those policies count as enforced".to_owned());
    }
    match on.json {
        true => output::print(serval_cli::ascii_json(&serde_json::to_value(&answer)?).trim_end()),
        false => answer.lines().iter().for_each(|line| output::print(&printable(line))),
    }
    Exit::with(answer.verdict.exit_code())
}

/// What a running agent would know of the host. With no `reading` of the kernel, the host may have any NAT rule.
pub fn facts(view: &StoreView, host: &str, inputs: &FailsafeInputs, reading: Option<&FirewallReading>) -> HostFacts {
    let network = Coverage::of_machine(view, host).network(reading, true);
    HostFacts { network: Some(network), ..inputs.facts(view, host) }
}

fn warnings(status: &AgentStatus) -> Vec<String> {
    let behind = (!status.in_sync).then(|| format!("this host may be behind the cluster: {}", status.state));
    let faults =
        status.faults.iter().map(|fault| format!("this host is not enforcing ({}): {}", fault.name, fault.detail));
    behind.into_iter().chain(faults).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nat_rules_that_were_not_read_make_the_answer_unknown() {
        let policy = r#"{"selector": "all()", "types": ["ingress"], "inbound_rules": [{"action": "allow", "protocol": "tcp", "dst_ports": [80]}]}"#;
        let view = StoreView::holding(&[
            ("/calico/v1/host/db-1/endpoint/db-1", r#"{"name": "*", "expected_ipv4_addrs": ["192.0.2.7"]}"#),
            ("/calico/v1/policy/GlobalNetworkPolicy//web", policy),
        ]);
        let exit_code = |reading: Option<FirewallReading>| {
            let facts = facts(&view, "db-1", &FailsafeInputs::default(), reading.as_ref());
            view.explain("db-1", facts, Question::tcp("198.51.100.1", "db-1", 81)).unwrap().verdict.exit_code()
        };
        let partial = FirewallReading { has_more_translations: true, ..FirewallReading::default() };
        assert_eq!([Some(FirewallReading::default()), None, Some(partial)].map(exit_code), [3, 4, 4]);
    }
}
