//! What the agent knows of Felix: whether it is connected and reading, and which settings it was started with.

use std::{
    collections::{BTreeMap, VecDeque},
    fs,
    path::PathBuf,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serval_relay::ClientCommand;
use tokio::sync::{Notify, mpsc};

use crate::files::{self, RuntimeFile, StateDir};

/// A ping goes behind all that was sent, every 10 s. So a Felix that answers has read everything before it.
const SILENCE: Duration = Duration::from_secs(15);
/// This many exits within [`EXIT_WINDOW`] are a crash loop, until a Felix stays for [`SETTLED`].
const EXITS: usize = 3;
const EXIT_WINDOW: Duration = Duration::from_secs(120);
const SETTLED: Duration = Duration::from_secs(25);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FelixPresence {
    Absent,
    /// It has not been sent the whole store yet.
    Syncing,
    /// It has stopped reading.
    Silent,
    InSync {
        since: Instant,
    },
}

pub struct FelixSessions {
    record: Mutex<SessionRecord>,
    settings_file: Option<PathBuf>,
    /// A Felix has come, come into sync, or gone.
    pub changed: Notify,
}

#[derive(Default)]
struct SessionRecord {
    /// By the connection's number. The newest one is Felix, where a dead one lingers.
    live: BTreeMap<u64, FelixSession>,
    /// The latest that nobody ordered.
    exits: VecDeque<Instant>,
    fingerprint: Option<String>,
    /// Connections for a stream, also those that are not from a Felix.
    clients: u64,
}

struct FelixSession {
    connected: Instant,
    in_sync: Option<Instant>,
    heard: Instant,
    orders: mpsc::Sender<ClientCommand>,
}

impl FelixSessions {
    pub fn new(state: &StateDir) -> Self {
        let settings_file = state.prepare(RuntimeFile::FelixSettings).ok();
        let fingerprint = settings_file.as_ref().and_then(|path| fs::read_to_string(path).ok());
        Self {
            record: Mutex::new(SessionRecord { fingerprint, ..SessionRecord::default() }),
            settings_file,
            changed: Notify::new(),
        }
    }

    /// A Felix is starting with the settings that have this fingerprint.
    pub fn started_with(&self, fingerprint: &str) {
        let is_new = self.record.lock().fingerprint.replace(fingerprint.to_owned()).as_deref() != Some(fingerprint);
        if let Some(path) = self.settings_file.as_ref().filter(|_| is_new) {
            // Without the file, the next agent leaves this Felix alone.
            let _ = files::replace(path, fingerprint);
        }
    }

    /// That of the settings of the last Felix that started, if it showed one.
    pub fn fingerprint(&self) -> Option<String> {
        self.record.lock().fingerprint.clone()
    }

    /// Each call is followed by one of [`Self::left`].
    pub fn client_came(&self) {
        self.record.lock().clients += 1;
    }

    pub fn clients(&self) -> u64 {
        self.record.lock().clients
    }

    pub fn connected(&self, id: u64, orders: mpsc::Sender<ClientCommand>, now: Instant) {
        self.record.lock().live.insert(id, FelixSession { connected: now, in_sync: None, heard: now, orders });
        self.changed.notify_one();
    }

    pub fn in_sync(&self, id: u64, now: Instant) {
        if let Some(session) = self.record.lock().live.get_mut(&id) {
            session.in_sync = Some(now);
            session.heard = now;
        }
        self.changed.notify_one();
    }

    pub fn heard(&self, id: u64, now: Instant) {
        if let Some(session) = self.record.lock().live.get_mut(&id) {
            session.heard = now;
        }
    }

    pub fn left(&self, id: u64, was_ordered: bool, now: Instant) {
        let mut record = self.record.lock();
        record.clients = record.clients.saturating_sub(1);
        if record.live.remove(&id).is_some() && !was_ordered {
            record.exits.push_front(now);
            record.exits.truncate(EXITS);
        }
        self.changed.notify_one();
    }

    pub fn presence(&self, now: Instant) -> FelixPresence {
        match self.record.lock().live.values().next_back() {
            None => FelixPresence::Absent,
            Some(FelixSession { in_sync: None, .. }) => FelixPresence::Syncing,
            Some(session) if now > session.heard + SILENCE => FelixPresence::Silent,
            Some(&FelixSession { in_sync: Some(since), .. }) => FelixPresence::InSync { since },
        }
    }

    pub fn keeps_exiting(&self, now: Instant) -> bool {
        let record = self.record.lock();
        let has_settled = record.live.values().any(|session| now >= session.connected + SETTLED);
        !has_settled && record.exits.get(EXITS - 1).is_some_and(|oldest| now < *oldest + EXIT_WINDOW)
    }

    /// Makes Felix exit with its rules in place.
    pub fn restart(&self) {
        if let Some(orders) = self.record.lock().live.values().next_back().map(|session| session.orders.clone()) {
            // The queue may be full of pings. A Felix that leaves first has restarted all the same.
            tokio::spawn(async move { orders.send(ClientCommand::Restart).await });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sessions() -> (FelixSessions, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        let sessions = FelixSessions { record: Mutex::default(), settings_file: None, changed: Notify::new() };
        (sessions, move |second| start + Duration::from_secs(second))
    }

    #[test]
    fn a_felix_is_in_sync_only_while_it_answers() {
        let (sessions, at) = sessions();
        sessions.connected(1, mpsc::channel(1).0, at(0));
        assert_eq!(sessions.presence(at(0)), FelixPresence::Syncing);
        sessions.in_sync(1, at(1));
        assert_eq!(sessions.presence(at(16)), FelixPresence::InSync { since: at(1) });
        assert_eq!(sessions.presence(at(17)), FelixPresence::Silent);
        sessions.heard(1, at(18));
        assert_eq!(sessions.presence(at(19)), FelixPresence::InSync { since: at(1) });
        sessions.left(1, false, at(20));
        assert_eq!(sessions.presence(at(20)), FelixPresence::Absent);
    }

    #[test]
    fn three_exits_that_nobody_ordered_are_a_crash_loop_until_a_felix_stays() {
        let (sessions, at) = sessions();
        let verdicts = [(1, false), (2, true), (3, false), (4, false)].map(|(id, was_ordered)| {
            sessions.connected(id, mpsc::channel(1).0, at(id));
            sessions.left(id, was_ordered, at(id));
            sessions.keeps_exiting(at(id))
        });
        assert_eq!(verdicts, [false, false, false, true]);
        sessions.connected(5, mpsc::channel(1).0, at(5));
        assert!(sessions.keeps_exiting(at(29)) && !sessions.keeps_exiting(at(30)));
    }
}
