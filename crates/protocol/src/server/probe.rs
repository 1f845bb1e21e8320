//! Finding out when a client has all that the server had at some moment.
//!
//! A probe is a ping that goes out only once nothing else is due. Its pong shows that the client has read all that came
//! before. An agent sends a second pong when its Felix has answered a probe of the agent's own.

use crate::message::Timestamp;

/// How far all that came before a probe has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// The client has not read it all.
    Server,
    /// An agent has read a probe, and has not said that its Felix has passed it.
    Agent,
    Felix,
}

/// Probes have rising numbers, and the answer to one stands for all earlier ones.
#[derive(Debug, Default)]
pub(super) struct Probes {
    wanted: u64,
    /// There is one at most, so a client that never answers is sent no more.
    open: Option<(u64, Timestamp)>,
    received: u64,
    passed: u64,
}

impl Probes {
    /// Returns whether that makes one due.
    pub(super) fn want(&mut self, number: u64) -> bool {
        let was_due = self.is_due();
        self.wanted = self.wanted.max(number);
        self.is_due() && !was_due
    }

    pub(super) fn is_due(&self) -> bool {
        self.open.is_none() && self.wanted > self.passed
    }

    pub(super) fn sent(&mut self, time: Timestamp) {
        self.open = Some((self.wanted, time));
    }

    /// Takes a pong. Returns the number of the probe that Felix is thereby known to have passed.
    pub(super) fn answered(&mut self, ping: Timestamp, is_felixs: bool) -> Option<u64> {
        self.received = self.open.filter(|(_, time)| *time == ping)?.0;
        self.passed = self.open.take_if(|_| is_felixs)?.0;
        Some(self.passed)
    }

    pub(super) fn reach(&self, number: u64) -> Reach {
        match number {
            _ if self.passed >= number => Reach::Felix,
            _ if self.received > self.passed => Reach::Agent,
            _ => Reach::Server,
        }
    }
}
