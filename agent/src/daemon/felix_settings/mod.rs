//! Keeps `felix.env` and the agent's own way to the gateway up to date while the agent runs.
//!
//! Felix reads its variables only when it starts. The agent has no right to restart a service, but it can make Felix
//! exit through the stream. Felix leaves its rules in place, and its service starts it again.

mod addresses;
mod needs;
mod restarts;

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tracing::{debug, info, warn};

use self::{
    addresses::RecentAddresses,
    needs::NeedsTracker,
    restarts::{RestartDecision, RestartPacer},
};
use super::{felix_sessions::FelixPresence, running_agent::RunningAgent};
use crate::{
    cluster::ApiClient,
    config::{Failsafes, FelixEnv, HostProfile, MAX_SERVERS, Overrides, backend},
    files::StateFile,
    machine::network,
};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Between two lookups of the gateway's name, on average, while there is a tunnel and while there is none.
const LOOKUP_EVERY: Duration = Duration::from_secs(30);
const LOOKUP_WHEN_CUT_OFF: Duration = Duration::from_secs(10);

pub struct SettingsUpdater {
    agent: Arc<RunningAgent>,
    profile: HostProfile,
    addresses: RecentAddresses,
    /// What is wrong with a file or a variable that the agent does without.
    side_problem: Option<String>,
    restarts: RestartPacer,
    needs: NeedsTracker,
}

impl SettingsUpdater {
    /// Writes the file for the first time. It fails only if Felix would have no settings at all.
    pub fn start(agent: Arc<RunningAgent>, profile: HostProfile, side_problem: Option<String>) -> Result<Self> {
        let known = profile.failsafes.as_ref().map_or(&[][..], |failsafes| &failsafes.servers);
        let addresses = RecentAddresses::new(known, Instant::now());
        let mut updater = Self {
            agent,
            profile,
            addresses,
            side_problem,
            restarts: RestartPacer::default(),
            needs: NeedsTracker::new(),
        };
        match updater.look() {
            Err(error) if !updater.agent.state.path(StateFile::FelixEnv).exists() => return Err(error),
            outcome => updater.report(outcome),
        }
        Ok(updater)
    }

    pub async fn run(mut self) -> Infallible {
        let (answers, mut answered) = mpsc::channel(1);
        // A lookup can take long.
        let lookups = look_up(self.agent.clone(), answers);
        let looks = async {
            loop {
                if let Ok(Some(servers)) = timeout(LOOK_EVERY, answered.recv()).await {
                    self.addresses.resolved(&servers, Instant::now());
                }
                let outcome = self.look();
                self.report(outcome);
            }
        };
        tokio::select! {
            never = lookups => never,
            never = looks => never,
        }
    }

    fn report(&self, outcome: Result<Option<String>>) {
        let problem = outcome.unwrap_or_else(|error| Some(format!("{error:#}"))).or(self.side_problem.clone());
        let before = std::mem::replace(&mut *self.agent.settings_problem.lock(), problem.clone());
        if let Some(problem) = problem.filter(|problem| before.as_ref() != Some(problem)) {
            warn!("Felix's settings are outdated: {problem}");
        }
    }

    /// Returns what the operator has to mend, if anything.
    fn look(&mut self) -> Result<Option<String>> {
        self.update_failsafes();
        let RunningAgent { state, host, policy, sessions, .. } = &*self.agent;
        let now = Instant::now();
        let presence = sessions.presence(now);
        let mut overrides = Overrides::load(&host.kubeconfig, state);
        let waiting = self.needs.restrict(&self.agent, &mut overrides);
        if policy.set_failsafe_inputs(self.profile.failsafe_inputs(&overrides, host.listen)) {
            self.agent.refresh_feed();
        }
        let iptables = backend::chosen(state, &overrides);
        if presence != FelixPresence::Absent {
            backend::keep(state, iptables);
        }
        let wanted = FelixEnv::new(state, host, &self.profile, &overrides, iptables)?;
        wanted.write(state)?;

        if !wanted.are_traceable() && presence == FelixPresence::Absent {
            // The next Felix will not show its settings, so it is taken to have these.
            sessions.started_with(&wanted.fingerprint);
        }
        if presence == FelixPresence::Absent || sessions.fingerprint().is_none_or(|it| it == wanted.fingerprint) {
            self.needs.felix_is_current();
        }
        match (sessions.fingerprint(), presence) {
            (Some(running), _) if running == wanted.fingerprint => self.restarts.succeeded(),
            (Some(_), FelixPresence::InSync { since }) => match self.restarts.judge(&wanted.fingerprint, since, now) {
                RestartDecision::Wait => {}
                RestartDecision::Restart => {
                    info!("Felix's settings have changed; it restarts with its rules in place");
                    sessions.restart();
                }
                RestartDecision::DidNotHelp => {
                    let path = state.path(StateFile::FelixEnv);
                    return Ok(Some(format!("Felix restarted without reading {} again", path.display())));
                }
            },
            _ => {}
        }
        Ok(overrides.problem.or(waiting))
    }

    fn update_failsafes(&mut self) {
        let known = self.profile.failsafes.as_ref();
        let mut failsafes = known.cloned().unwrap_or_default();
        if let Some(view) = self.agent.policy.view() {
            failsafes = failsafes.with_lists_of(&view, &self.profile.name(&self.agent.host));
        }
        failsafes.servers = self.addresses.all();
        // Early in a boot the host may know of no DNS server yet.
        failsafes.resolvers = Some(network::resolvers()).filter(|all| !all.is_empty()).unwrap_or(failsafes.resolvers);
        if known != Some(&failsafes) {
            info!(servers = ?failsafes.servers, "the failsafes have changed");
            if let Err(error) = self.remember(&failsafes) {
                warn!("{error:#}");
            }
            self.profile.failsafes = Some(failsafes);
        }
    }

    /// For a boot with no DNS. The file is read again, since `join` may have replaced it.
    fn remember(&self, failsafes: &Failsafes) -> Result<()> {
        let mut profile = HostProfile::load(&self.agent.host.kubeconfig)?;
        let is_same = profile.enrolled == self.profile.enrolled && profile.mode == self.profile.mode;
        if !is_same || self.side_problem.is_some() {
            return Ok(());
        }
        profile.failsafes = Some(failsafes.clone());
        profile.save(&self.agent.host.kubeconfig).context("the new failsafes last only until the agent stops")
    }
}

async fn look_up(agent: Arc<RunningAgent>, answers: mpsc::Sender<Vec<SocketAddr>>) -> Infallible {
    let mut others = agent.other_hops.subscribe();
    loop {
        let mut hops = others.borrow_and_update().clone();
        if let Ok(api) = ApiClient::load(&agent.host.kubeconfig) {
            hops.insert(0, api.first_hop());
            let mut servers = Vec::new();
            for hop in &hops {
                let found = hop.resolve().await.inspect_err(|error| debug!("{error:#}")).unwrap_or_default();
                servers.extend(found.into_iter().take(MAX_SERVERS / hops.len()));
            }
            if !servers.is_empty() {
                let _ = answers.send(servers).await;
            }
        }
        let rest = async {
            sleep(LOOKUP_WHEN_CUT_OFF.mul_f64(rand::random_range(0.7..1.3))).await;
            if agent.policy.tunnel().is_in_sync {
                sleep(LOOKUP_EVERY - LOOKUP_WHEN_CUT_OFF).await;
            }
        };
        tokio::select! {
            () = rest => {}
            Ok(()) = others.changed() => {}
        }
    }
}
