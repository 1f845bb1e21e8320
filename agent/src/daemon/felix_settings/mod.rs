//! Keeps `felix.env` and the agent's own way to the gateway up to date while the agent runs.
//!
//! Felix reads its variables only when it starts. The agent has no right to restart a service, but it can make Felix
//! exit through the stream. Felix leaves its rules in place, and its service starts it again.

mod addresses;
mod rate_limit;
mod restarts;

use std::{
    convert::Infallible,
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serval_protocol::message::SyncerType;
use serval_relay::Local;
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tracing::{debug, info, warn};

use self::{
    addresses::RecentAddresses,
    restarts::{RestartDecision, RestartPacer},
};
use super::{
    felix::sessions::{FelixPresence, FelixSessions},
    policy::state::HostPolicy,
};
use crate::{
    cluster::api::{ApiClient, Hop},
    config::{
        backend,
        failsafes::{FailsafeInputs, Failsafes, MAX_SERVERS},
        felix_env::FelixEnv,
        overrides::Overrides,
        profile::HostProfile,
    },
    files::{StateDir, StateFile},
    machine::network,
    settings::HostSettings,
};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Between two lookups of the gateway's name, on average, while there is a tunnel and while there is none.
const LOOKUP_EVERY: Duration = Duration::from_secs(30);
const LOOKUP_WHEN_CUT_OFF: Duration = Duration::from_secs(10);

pub struct SettingsUpdater {
    state: StateDir,
    /// Its `listen` is the address that the agent has.
    host: HostSettings,
    profile: HostProfile,
    policy: Arc<HostPolicy>,
    sessions: Arc<FelixSessions>,
    addresses: RecentAddresses,
    local: Arc<Local>,
    /// What is wrong with a file or a variable that the agent does without.
    side_problem: Option<String>,
    restarts: RestartPacer,
    /// Why Felix does not have the settings that it should, if the agent cannot mend that.
    problem: watch::Sender<Option<String>>,
}

impl SettingsUpdater {
    pub fn new(
        state: StateDir,
        host: HostSettings,
        profile: HostProfile,
        policy: Arc<HostPolicy>,
        sessions: Arc<FelixSessions>,
        local: Arc<Local>,
        side_problem: Option<String>,
    ) -> Self {
        let known = profile.failsafes.as_ref().map_or(&[][..], |failsafes| &failsafes.servers);
        Self {
            addresses: RecentAddresses::new(known, Instant::now()),
            local,
            side_problem,
            restarts: RestartPacer::new(),
            problem: watch::Sender::new(None),
            state,
            host,
            profile,
            policy,
            sessions,
        }
    }

    pub fn problem(&self) -> watch::Receiver<Option<String>> {
        self.problem.subscribe()
    }

    /// Writes the file for the first time. It fails only if Felix would have no settings at all.
    pub fn start(&mut self) -> Result<()> {
        match self.look() {
            Err(error) if !self.state.path(StateFile::FelixEnv).exists() => Err(error),
            outcome => {
                self.report(outcome);
                Ok(())
            }
        }
    }

    /// `others` are the names to look up besides the kubeconfig's.
    pub async fn run(mut self, others: watch::Receiver<Vec<Hop>>) -> Infallible {
        let (answers, mut answered) = mpsc::channel(1);
        // A lookup can take long.
        let lookups = look_up(self.host.kubeconfig.clone(), self.policy.clone(), others, answers);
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
        if *self.problem.borrow() != problem {
            if let Some(problem) = &problem {
                warn!("Felix's settings are outdated: {problem}");
            }
            self.problem.send_replace(problem);
        }
    }

    /// Returns what the operator has to mend, if anything.
    fn look(&mut self) -> Result<Option<String>> {
        let now = Instant::now();
        let presence = self.sessions.presence(now);
        self.update_failsafes();
        let overrides = Overrides::load(&self.host.kubeconfig, &self.state);
        if self.policy.set_failsafe_inputs(FailsafeInputs::new(
            self.profile.failsafes.as_ref(),
            overrides.failsafes(),
            self.host.listen,
        )) {
            self.local.hub(SyncerType::Felix).edit();
        }
        let iptables = backend::chosen(&self.state, &overrides);
        if presence != FelixPresence::Absent {
            backend::keep(&self.state, iptables);
        }
        let settings = FelixEnv::new(&self.state, &self.host, &self.profile, &overrides, iptables)?;
        settings.write(&self.state)?;

        if !settings.are_traceable() && presence == FelixPresence::Absent {
            // The next Felix will not show its settings, so it is taken to have these.
            self.sessions.started_with(&settings.fingerprint);
        }
        match (self.sessions.fingerprint(), presence) {
            (Some(running), _) if running == settings.fingerprint => self.restarts.succeeded(),
            (Some(_), FelixPresence::InSync { since }) => {
                match self.restarts.judge(&settings.fingerprint, since, now) {
                    RestartDecision::Wait => {}
                    RestartDecision::Restart => {
                        info!("Felix's settings have changed; it restarts with its rules in place");
                        self.sessions.restart();
                    }
                    RestartDecision::DidNotHelp => {
                        let path = self.state.path(StateFile::FelixEnv);
                        return Ok(Some(format!("Felix restarted without reading {} again", path.display())));
                    }
                }
            }
            _ => {}
        }
        Ok(overrides.problem)
    }

    fn update_failsafes(&mut self) {
        let known = self.profile.failsafes.as_ref();
        let mut failsafes = known.cloned().unwrap_or_default();
        if let Some(view) = self.policy.view() {
            failsafes = failsafes.with_lists_of(&view, &self.profile.name(&self.host));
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
        let mut profile = HostProfile::load(&self.host.kubeconfig)?;
        if profile.enrolled != self.profile.enrolled || profile.mode != self.profile.mode || self.side_problem.is_some()
        {
            return Ok(());
        }
        profile.failsafes = Some(failsafes.clone());
        profile.save(&self.host.kubeconfig).context("the new failsafes last only until the agent stops")
    }
}

async fn look_up(
    kubeconfig: PathBuf,
    policy: Arc<HostPolicy>,
    mut others: watch::Receiver<Vec<Hop>>,
    answers: mpsc::Sender<Vec<SocketAddr>>,
) -> Infallible {
    loop {
        let mut hops = others.borrow_and_update().clone();
        if let Ok(api) = ApiClient::load(&kubeconfig) {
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
            if policy.has_tunnel() {
                sleep(LOOKUP_EVERY - LOOKUP_WHEN_CUT_OFF).await;
            }
        };
        tokio::select! {
            () = rest => {}
            Ok(()) = others.changed() => {}
        }
    }
}
