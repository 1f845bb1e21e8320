//! Whether a connection that is open now must end. It must only if it is denied however it may have begun.

use serval_calico::Protocol;
use serval_flows::{ConnectionStart, Decider, Decision, FirstPacket, LiveConnection, PolicyOutcome, is_client_port};

use super::FlowJudge;

const EITHER_END: &str = "nothing shows which end opened it, and one of them may";
/// A rule for one service is taken not to cover a port this far from the service's own.
const UNRELATED_PORT: u16 = 0x1000;
/// A host can be set to choose its clients' ports from here up, and NAT does so too.
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

#[derive(Debug, Clone, PartialEq)]
pub enum ConnectionFate {
    Allowed,
    /// With the reason.
    Undecided(String),
    Denied {
        decider: Decider,
        /// Whether a later packet of its server certainly belongs to it, and to no connection that policy allows.
        bars: bool,
    },
}

impl ConnectionFate {
    fn of(Decision { outcome, decider }: Decision, bars: bool) -> Self {
        match outcome {
            PolicyOutcome::Allowed => Self::Allowed,
            PolicyOutcome::Unknown => Self::Undecided(decider.to_string()),
            PolicyOutcome::Denied => Self::Denied { decider, bars },
        }
    }
}

impl FlowJudge {
    /// `earlier` has the policy before the latest changes, which may show that a port is a service's.
    pub fn fate(&self, connection: &LiveConnection, earlier: Option<&Self>) -> ConnectionFate {
        let first = match connection.start {
            ConnectionStart::ByReceiver => connection.first.reversed(),
            _ => connection.first,
        };
        let decision = self.decide_packet(&first);
        if let ConnectionStart::Related(master) = &connection.start
            && decision.outcome != PolicyOutcome::Allowed
        {
            let of_master = self.decide_packet(master);
            let is_decisive = decision.outcome == PolicyOutcome::Denied || of_master.outcome == PolicyOutcome::Allowed;
            return ConnectionFate::of(if is_decisive { of_master } else { decision }, true);
        }
        if connection.start == ConnectionStart::Unknown {
            return match (decision.outcome, self.decide_packet(&first.reversed()).outcome) {
                (one, other) if one == other => ConnectionFate::of(decision, true),
                _ => ConnectionFate::Undecided(EITHER_END.to_owned()),
            };
        }
        let has_clear_start = first.protocol == Protocol::TCP || first.protocol.is_icmp() || first.translated.is_some();
        if has_clear_start || decision.outcome != PolicyOutcome::Denied {
            return ConnectionFate::of(decision, true);
        }
        self.fate_without_handshake(&first, decision, earlier)
    }

    /// The kernel takes whoever spoke first for the client, also in the middle of a conversation. `decision` denies that end.
    fn fate_without_handshake(
        &self,
        first: &FirstPacket,
        decision: Decision,
        earlier: Option<&Self>,
    ) -> ConnectionFate {
        let (from, to, reversed) = (first.from.port(), first.to.port(), first.reversed());
        if !first.protocol.has_ports() || self.decide_packet(&reversed).outcome == PolicyOutcome::Denied {
            return ConnectionFate::of(decision, false);
        }
        // Whatever the ports suggest, a bar would then lock out a client that a rule names the port for.
        if self.serves(&reversed) {
            return ConnectionFate::Undecided(EITHER_END.to_owned());
        }
        let is_to_service = is_client_port(from) && !is_client_port(to) || earlier.is_some_and(|it| it.serves(first));
        let is_from_service = !is_client_port(from) && is_client_port(to)
            || from < FIRST_UNPRIVILEGED_PORT && to >= FIRST_UNPRIVILEGED_PORT;
        match (is_to_service && from != to, is_from_service) {
            (true, _) => ConnectionFate::of(decision, true),
            (false, true) => ConnectionFate::Undecided(EITHER_END.to_owned()),
            // The other end may open it again, as it could after a boot.
            (false, false) => ConnectionFate::of(decision, from != to && !is_client_port(to)),
        }
    }

    /// Whether policy allows the packet for the sake of its port.
    fn serves(&self, first: &FirstPacket) -> bool {
        let allows = |packet| self.decide_packet(packet).outcome == PolicyOutcome::Allowed;
        let mut elsewhere = *first;
        elsewhere.to.set_port(first.to.port() ^ UNRELATED_PORT);
        allows(first) && !allows(&elsewhere)
    }

    fn decide_packet(&self, first: &FirstPacket) -> Decision {
        self.decide_with(&first.flow(), |ends| {
            ends.source_ports = first.from.port()..=first.from.port();
            ends.detour = first.detour;
        })
    }
}
