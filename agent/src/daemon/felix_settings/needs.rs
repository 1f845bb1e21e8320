//! Tells the gateway what Felix's settings call for. The scope grows before Felix gets a setting, and shrinks after Felix
//! has lost it.

use serval_protocol::message::FelixNeeds;
use serval_relay::UplinkCommand;

use crate::{
    config::{Overrides, StoreSupply, felix_env},
    daemon::running_agent::RunningAgent,
};

pub struct NeedsTracker {
    /// Of the settings in `felix.env`.
    written: FelixNeeds,
    /// Of those, and of any earlier ones that a Felix may still run with.
    running: FelixNeeds,
    /// What the hello says, and how many tunnels had come into sync before it said that.
    claimed: Option<(FelixNeeds, u64)>,
}

impl NeedsTracker {
    pub fn new() -> Self {
        Self { written: FelixNeeds::TunnelsOff, running: FelixNeeds::TunnelsOff, claimed: None }
    }

    /// Takes out the overrides that have to wait. Returns a problem if one waits for a gateway that is not there.
    pub fn restrict(&mut self, agent: &RunningAgent, overrides: &mut Overrides) -> Option<String> {
        let RunningAgent { state, policy, .. } = agent;
        let (tunnel, view) = (policy.tunnel(), policy.view());
        let covers = match self.claimed {
            _ if policy.streamed().is_some_and(|latest| latest.has_everything(&policy.host)) => FelixNeeds::Everything,
            Some((claim, tunnels)) if tunnel.count > tunnels => claim,
            _ => FelixNeeds::TunnelsOff,
        };
        let supply = StoreSupply { covers, view: view.as_ref(), host: &policy.host };
        let needs = felix_env::restrict(state, overrides, supply);
        self.written = needs.applied;
        self.running = self.running.max(needs.applied);

        // Only the operator can grant more than the Nodes.
        let claim = needs.wanted.max(self.running).min(FelixNeeds::Nodes);
        if self.claimed.is_none_or(|(claimed, _)| claimed != claim) {
            self.claimed = Some((claim, tunnel.count));
            agent.tell_gateway(&UplinkCommand::Needs(claim));
        }
        if policy.set_needs_everything(self.running == FelixNeeds::Everything) {
            agent.refresh_feed();
        }
        *agent.whole_stream_setting.lock() = needs.for_everything;
        let waiting = needs.awaits_nodes.filter(|_| !tunnel.is_in_sync && view.is_some());
        waiting.map(|variable| format!("{variable} waits until a gateway has sent the Nodes"))
    }

    /// No Felix runs with other settings than those in `felix.env`.
    pub fn felix_is_current(&mut self) {
        self.running = self.written;
    }
}
