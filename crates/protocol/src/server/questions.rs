//! A server's questions to one client.
//!
//! A question is a ping that goes out only once nothing else is due. Its pong shows that the client has read all that
//! came before. An agent sends its reply later, as a second pong.

use serval_report::{HostQuestion, Reach};

use crate::message::Timestamp;

/// Questions have rising numbers. A later one takes the place of one that has not gone out, and its reply stands for both.
#[derive(Debug, Default)]
pub(super) struct Questions {
    /// The number of the latest.
    asked: u64,
    unsent: Option<HostQuestion>,
    /// There is one at most, so a client that never replies is sent no more.
    open: Option<(u64, Timestamp)>,
    received: u64,
    replied: u64,
}

impl Questions {
    /// Returns whether that makes one due. A number that has been used changes nothing.
    pub(super) fn ask(&mut self, number: u64, question: HostQuestion) -> bool {
        let was_due = self.is_due();
        if number > self.asked {
            self.asked = number;
            self.unsent = Some(question);
        }
        self.is_due() && !was_due
    }

    pub(super) fn is_due(&self) -> bool {
        self.open.is_none() && self.unsent.is_some()
    }

    /// The question that is due, which goes out with this `time`.
    pub(super) fn send(&mut self, time: Timestamp) -> Option<HostQuestion> {
        let question = self.unsent.take()?;
        self.open = Some((self.asked, time));
        Some(question)
    }

    /// Takes the pong for the ping with this time.
    pub(super) fn received(&mut self, ping: Timestamp) {
        if let Some((number, _)) = self.open.filter(|(_, time)| *time == ping) {
            self.received = number;
        }
    }

    /// Takes a reply. Returns its question's number, unless no such question is open.
    pub(super) fn replied(&mut self, asked: Timestamp) -> Option<u64> {
        self.replied = self.open.take_if(|(_, time)| *time == asked)?.0;
        Some(self.replied)
    }

    pub(super) fn reach(&self, number: u64) -> Reach {
        match number {
            _ if self.replied >= number => Reach::Felix,
            _ if self.received > self.replied => Reach::Agent,
            _ => Reach::Replica,
        }
    }
}
