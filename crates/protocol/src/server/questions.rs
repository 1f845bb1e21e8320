//! A server's questions to one client.
//!
//! A question is a ping that goes out only once nothing else is due, and an agent's reply is a pong with one more field.
//! Of each kind, one is open at most, so a client that never replies is sent no more. Neither kind waits for the other.

use std::{collections::VecDeque, sync::Arc};

use serval_report::{HostQuestion, HostReply, Reach};

use crate::message::Timestamp;

#[derive(Debug, Default)]
pub(super) struct Questions {
    in_force: InForceQuestions,
    flows: FlowQuestions,
}

/// A later one takes the place of one that has not gone out, and its reply stands for both. Before the reply comes a
/// plain pong, which shows that the client has read all that came before.
#[derive(Debug, Default)]
struct InForceQuestions {
    /// The number of the latest.
    asked: u64,
    is_unsent: bool,
    open: Option<(u64, Timestamp)>,
    received: u64,
    replied: u64,
}

/// Each has a reply of its own, so they take turns.
#[derive(Debug, Default)]
struct FlowQuestions {
    unsent: VecDeque<(u64, Arc<[u8]>)>,
    open: Option<(u64, Timestamp)>,
}

impl InForceQuestions {
    fn is_due(&self) -> bool {
        self.open.is_none() && self.is_unsent
    }
}

impl FlowQuestions {
    fn is_due(&self) -> bool {
        self.open.is_none() && !self.unsent.is_empty()
    }
}

impl Questions {
    /// Returns whether that makes one due. An [`HostQuestion::InForce`] whose number has been used changes nothing.
    pub(super) fn ask(&mut self, number: u64, question: HostQuestion) -> bool {
        let was_due = self.is_due();
        match question {
            HostQuestion::InForce if number <= self.in_force.asked => {}
            HostQuestion::InForce => {
                self.in_force.asked = number;
                self.in_force.is_unsent = true;
            }
            HostQuestion::Flows(question) => self.flows.unsent.push_back((number, question)),
        }
        self.is_due() && !was_due
    }

    pub(super) fn withdraw(&mut self, number: u64) {
        self.flows.unsent.retain(|(own, _)| *own != number);
        self.flows.open.take_if(|(own, _)| *own == number);
    }

    pub(super) fn is_due(&self) -> bool {
        self.in_force.is_due() || self.flows.is_due()
    }

    /// Whether it holds no more than a new one.
    pub(super) fn is_blank(&self) -> bool {
        self.in_force.asked == 0 && self.flows.open.is_none() && self.flows.unsent.is_empty()
    }

    /// A question that is due, which goes out with this `time`.
    pub(super) fn send(&mut self, time: Timestamp) -> Option<HostQuestion> {
        let Self { in_force, flows } = self;
        if in_force.is_due() {
            in_force.is_unsent = false;
            in_force.open = Some((in_force.asked, time));
            return Some(HostQuestion::InForce);
        }
        let (number, question) = flows.unsent.pop_front_if(|_| flows.open.is_none())?;
        flows.unsent.shrink_to_fit();
        flows.open = Some((number, time));
        Some(HostQuestion::Flows(question))
    }

    /// Takes the pong for the ping with this time.
    pub(super) fn received(&mut self, ping: Timestamp) {
        if let Some((number, _)) = self.in_force.open.filter(|(_, time)| *time == ping) {
            self.in_force.received = number;
        }
    }

    /// Takes a reply. Returns its question's number, unless no such question is open.
    pub(super) fn replied(&mut self, asked: Timestamp, reply: &HostReply) -> Option<u64> {
        let close = |open: &mut Option<(u64, Timestamp)>| Some(open.take_if(|(_, time)| *time == asked)?.0);
        match reply {
            HostReply::InForce => close(&mut self.in_force.open).inspect(|number| self.in_force.replied = *number),
            HostReply::Flows(_) => close(&mut self.flows.open),
        }
    }

    pub(super) fn reach(&self, number: u64) -> Reach {
        let InForceQuestions { received, replied, .. } = self.in_force;
        match number {
            _ if replied >= number => Reach::Felix,
            _ if received > replied => Reach::Agent,
            _ => Reach::Replica,
        }
    }
}
