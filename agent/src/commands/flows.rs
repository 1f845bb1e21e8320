//! `serval-agent flows`. The running agent answers. With none, the stored history does.

use std::{collections::BTreeSet, fs, sync::Arc, time::SystemTime};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use serval_calico::PolicyName;
use serval_cli::printable;
use serval_explain::{FlowJudge, HostFacts, PeerDirectory};
use serval_flows::{FleetHost, FlowQuery, HostFlows, SurveyEvent};
use serval_history::RecentReadings;
use serval_traffic::{FOLLOW_INTERVAL, FlowArgs, FlowLookups, FlowPrintout, FlowView};

use super::{explain, output};
use crate::{
    config::{HostProfile, Overrides, felix_env},
    daemon::flows::answer::{AnswerSources, JudgeSource},
    files::{StateDir, StateFile},
    machine::clock,
    settings::ReportSettings,
    status::client,
    store::{StoreView, copy, history},
};

/// The stored copy of the policy. Reading that spares the running agent the naming of peers.
#[derive(Default)]
struct StoredPolicy {
    host: String,
    view: Option<StoreView>,
    peers: PeerDirectory,
    modified: Option<SystemTime>,
    /// Only judging needs them.
    facts: HostFacts,
}

impl StoredPolicy {
    /// With no sound copy, peers stay addresses.
    fn refresh(&mut self, state: &StateDir) {
        let modified = fs::metadata(state.path(StateFile::StoredCopy)).and_then(|file| file.modified()).ok();
        if std::mem::replace(&mut self.modified, modified) != modified {
            let stored = copy::read_for(state, &self.host).ok().flatten();
            self.view = stored.and_then(|it| Some(StoreView::of_entries(it.entries.into_values())?.keeping(it.kept)));
            self.peers = self.view.as_ref().map(|view| PeerDirectory::of(&view.cluster())).unwrap_or_default();
        }
    }

    fn networks_of(&self, name: &str) -> Result<Vec<IpNet>> {
        let networks = self.peers.networks_of(name);
        ensure!(!networks.is_empty(), "this host's policy has no address of {name}: give --peer an address or a CIDR");
        Ok(networks)
    }

    /// What a survey of this host alone would bring.
    fn events(&self, answer: Result<HostFlows>) -> Vec<SurveyEvent> {
        let host = self.host.clone();
        let mut fleet = self.peers.fleet();
        if fleet.iter().all(|it| it.name != host) {
            fleet.push(FleetHost { name: host.clone(), labels: Default::default(), addresses: Vec::new() });
        }
        let fleet = SurveyEvent::Fleet(fleet.into_iter().map(|it| (it.clone(), it.name == host)).collect());
        let page = match answer {
            Ok(page) => page,
            Err(error) => return vec![fleet, SurveyEvent::Unanswered { host, why: format!("{error:#}") }],
        };
        let ends = page.flows.iter().flat_map(|flow| flow.key.ends());
        let peers = BTreeSet::from_iter(ends).into_iter().filter_map(|end| Some((end, self.peers.peer(end)?)));
        vec![fleet, SurveyEvent::Peers(peers.collect()), SurveyEvent::Page { host, page, is_last: true }]
    }
}

impl JudgeSource for StoredPolicy {
    fn judge(&mut self, staged: Option<&[PolicyName]>) -> Option<Arc<FlowJudge>> {
        Some(FlowJudge::new(&self.view.as_ref()?.cluster(), &self.host, &self.facts, staged).into())
    }

    fn has_staged_policies(&mut self) -> bool {
        self.view.as_ref().is_some_and(StoreView::has_staged_policies)
    }
}

pub async fn run(args: FlowArgs, on: ReportSettings) -> Result<()> {
    let state = StateDir::at(&on.host)?;
    let profile = HostProfile::load(&on.host.kubeconfig)?;
    if args.staged {
        profile.mode.ensure_agent_has_policy()?;
    }
    let started = felix_env::as_started(&state, &profile, on.host.clone());
    let running = client::status(&state).await;
    let host = running.as_ref().map_or_else(|_| profile.name(&started), |status| status.host.clone());
    let is_running = match running {
        Err(error) if args.follow => return Err(error.context("--follow needs a running agent")),
        running => running.is_ok(),
    };
    let mut policy = StoredPolicy { host, ..StoredPolicy::default() };
    policy.refresh(&state);
    let peers = args.peer_names().map(|name| policy.networks_of(name)).collect::<Result<Vec<_>>>()?.concat();
    let mut view = FlowView::new(&args, on.json, FlowLookups { peers, ..FlowLookups::default() })?;
    if args.staged {
        eprintln!(
            "A host is not told of staged deletions, or of staged policies that no longer select it. `servalctl flows` knows both."
        );
    }
    loop {
        let answer = if is_running {
            client::flows(&state, view.query()).await
        } else {
            let inputs = profile.failsafe_inputs(&Overrides::load(&on.host.kubeconfig, &state), started.listen);
            policy.facts =
                policy.view.as_ref().map(|it| explain::facts(it, &policy.host, &inputs, None)).unwrap_or_default();
            let has_policy = profile.mode.ensure_agent_has_policy().is_ok();
            Ok(from_disk(&state, view.query(), has_policy.then_some(&mut policy as &mut dyn JudgeSource))?)
        };
        let listed = String::from_iter(policy.events(answer).into_iter().map(|event| view.take(event)));
        let FlowPrintout { output: rest, remarks, map, outcome } = view.finish();
        if let Some((path, map)) = args.map.as_ref().zip(map) {
            let cannot = || format!("cannot write the map to {}", printable(&path.to_string_lossy()));
            fs::write(path, map).with_context(cannot)?;
        }
        let is_read = output::print_while_read(&(listed + &rest));
        eprint!("{remarks}");
        if outcome.is_err() || !is_read || !args.follow {
            return outcome;
        }
        tokio::time::sleep(FOLLOW_INTERVAL).await;
        policy.refresh(&state);
    }
}

fn from_disk(state: &StateDir, query: &FlowQuery, policy: Option<&mut dyn JudgeSource>) -> Result<HostFlows> {
    let history = history::read(state).context("no agent runs here, and the stored history cannot be read")?;
    let history = history.context("no agent runs here, and there is no stored history; are you root?")?;
    let not_counting = Some("no agent runs, so this is the stored history");
    let (recent, policy) = (&RecentReadings::default(), policy.map(|policy| policy as &mut dyn JudgeSource));
    Ok(AnswerSources { history: &history, recent, clock: clock::look(), not_counting, policy }.answer(query))
}
