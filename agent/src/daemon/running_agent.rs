//! What the tasks of an agent that serves Felix share, and the tunnels that fill its stores.

use std::{convert::Infallible, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serval_backoff::Backoff;
use serval_protocol::{
    feed::Publisher,
    message::{ClientHello, SyncerType},
};
use serval_relay::{Hub, LocalAudience, LocalServer, PendingReply, Uplink, UplinkCommand};
use serval_report::{HostQuestion, HostReply, HostReport};
use tokio::sync::{mpsc, watch};

use super::{
    felix_sessions::FelixSessions, flow_desk::FlowDesk, gateway::GatewayDialer, metrics::AgentMetrics,
    policy::HostPolicy, sweep_desk::SweepDesk,
};
use crate::{
    cluster::Hop,
    files::StateDir,
    machine::{clock, network},
    settings::HostSettings,
    status::LogStatus,
};

/// At its ceiling, 10,000 hosts make about 500 attempts a second, which one core can greet.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
/// Felix is on loopback and rarely behind. If it is, it gets its backlog merged.
const LOG_BYTES: usize = 1024 * 1024;

pub struct RunningAgent {
    pub state: StateDir,
    /// Its `listen` is the address that the agent has.
    pub host: HostSettings,
    pub gateway: GatewayDialer,
    pub policy: Arc<HostPolicy>,
    /// What serves clients.
    pub local: LocalServer,
    pub sessions: FelixSessions,
    pub metrics: Arc<AgentMetrics>,
    pub flows: Arc<FlowDesk>,
    pub sweeps: SweepDesk,
    /// Why Felix does not have the settings that it should, if the agent cannot mend that.
    pub settings_problem: Mutex<Option<String>>,
    /// An override that calls for the whole stream.
    pub whole_stream_setting: Mutex<Option<String>>,
    /// What each report starts from: the host's endpoint and CAs, its new denials, and the last Felix's version.
    pub base_report: Mutex<HostReport>,
    /// `None` unless the cluster asks for flow logs.
    pub log_status: Mutex<Option<LogStatus>>,
    /// Of the questions that Felix has been asked, the latest before which everything is in the kernel and on disk,
    /// and has ended the connections that it denies.
    pub in_force: watch::Sender<u64>,
    /// In the order of [`SyncerType::ALL`].
    uplinks: Vec<mpsc::UnboundedSender<UplinkCommand>>,
    /// What the failsafes must hold open besides the kubeconfig's endpoint: the next one, and the last.
    pub other_hops: watch::Sender<Vec<Hop>>,
}

impl RunningAgent {
    /// With a hub and an uplink for each syncer type, in the order of [`SyncerType::ALL`].
    pub fn new(
        state: StateDir,
        host: HostSettings,
        name: &str,
        gateway: GatewayDialer,
    ) -> (Arc<Self>, Vec<(Hub<LocalAudience>, Uplink)>) {
        let policy = Arc::new(HostPolicy::new(&state, name));
        let metrics = Arc::new(AgentMetrics::new());
        let served_before = state.key_format();
        let publisher = |syncer| match syncer {
            SyncerType::Felix => Publisher::new(served_before).for_host(name).listing_changes(),
            _ => Publisher::default().for_host(name),
        };
        let observers = (metrics.clone(), policy.clone());
        let (local, hubs) = LocalServer::new(publisher, LOG_BYTES, move |syncer, report| {
            let (metrics, policy) = &observers;
            metrics.record(syncer, report);
            if syncer == SyncerType::Felix {
                policy.record(report);
            }
        });
        local.hub(SyncerType::Felix).open();
        let local = local.for_host(name, policy.gate());
        let (uplinks, commands): (_, Vec<_>) = hubs.iter().map(|_| mpsc::unbounded_channel()).unzip();
        let agent = Self {
            sessions: FelixSessions::new(&state),
            state,
            host,
            gateway,
            policy,
            local,
            metrics,
            flows: FlowDesk::new(),
            sweeps: SweepDesk::default(),
            settings_problem: Mutex::default(),
            whole_stream_setting: Mutex::default(),
            base_report: Mutex::default(),
            log_status: Mutex::default(),
            in_force: watch::Sender::default(),
            uplinks,
            other_hops: watch::Sender::default(),
        };
        (Arc::new(agent), hubs.into_iter().zip(commands.into_iter().map(Uplink::new)).collect())
    }

    /// Follows the gateway into `hub`.
    pub async fn follow(self: Arc<Self>, hub: Hub<LocalAudience>, uplink: Uplink, syncer: SyncerType) -> Infallible {
        let hello = ClientHello::agent(&self.policy.host, ClientHello::AGENT_INFO, syncer);
        let hello = ClientHello { connection_id: tunnel_id(&self.state), ..hello };
        let agent = self.clone();
        let uplink = uplink.answering(move |question| agent.reply(question));
        serval_relay::follow(hub, &self.gateway, hello, BACKOFF, uplink).await
    }

    fn reply(&self, question: HostQuestion) -> PendingReply {
        match question {
            HostQuestion::InForce => {
                let number = self.local.ask_felix();
                let mut in_force = self.in_force.subscribe();
                Box::pin(async move {
                    in_force.wait_for(|reached| *reached >= number).await.expect("the follower keeps the agent alive");
                    HostReply::InForce
                })
            }
            HostQuestion::Flows(question) => {
                let flows = self.flows.clone();
                Box::pin(async move { HostReply::Flows(flows.page(&question).await) })
            }
        }
    }

    /// Has the feed act on what has changed among its inputs.
    pub fn refresh_feed(&self) {
        self.local.hub(SyncerType::Felix).edit();
    }

    /// A report and Felix's needs go only to the tunnel of Felix's data, and any other command to every tunnel.
    pub fn tell_gateway(&self, command: &UplinkCommand) {
        for (uplink, syncer) in self.uplinks.iter().zip(SyncerType::ALL) {
            if syncer == SyncerType::Felix || !matches!(command, UplinkCommand::Report(_) | UplinkCommand::Needs(_)) {
                // A follower is gone only while the process ends.
                let _ = uplink.send(command.clone());
            }
        }
    }
}

/// The upper half names this agent in this boot, and the lower half is the uptime in tenths of a second. So a listing
/// can tell a tunnel that the agent has replaced, even by restarting, from another machine with the same name.
fn tunnel_id(state: &StateDir) -> u64 {
    let agent = blake3::keyed_hash(network::boot_id().as_bytes(), state.id.as_bytes());
    let agent = u32::from_le_bytes(agent.as_bytes().as_chunks().0[0]).max(1);
    u64::from(agent) << 32 | u64::from((clock::uptime().as_millis() / 100) as u32)
}
