//! What the agent knows of Felix: whether it is connected and reading, and which settings it was started with.

use std::{
    collections::{BTreeMap, VecDeque},
    fs,
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use serval_relay::Order;
use tokio::sync::{Notify, mpsc};

use crate::state::State;

/// In the runtime folder, because a Felix can outlive the agent.
pub const SETTINGS_FILE: &str = "felix-settings";

/// A ping goes behind all that was sent, every 10 s. So a Felix that answers has read everything before it.
const SILENCE: Duration = Duration::from_secs(15);
/// This many exits within [`EXIT_WINDOW`] are a crash loop, until a Felix stays for [`SETTLED`].
const EXITS: usize = 3;
const EXIT_WINDOW: Duration = Duration::from_secs(120);
const SETTLED: Duration = Duration::from_secs(25);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Absent,
    /// It has not been sent the whole store yet.
    Syncing,
    /// It has stopped reading.
    Silent,
    InSync {
        since: Instant,
    },
}

pub struct Sessions {
    record: Mutex<Record>,
    settings_file: Option<PathBuf>,
    /// A Felix has come, come into sync, or gone.
    pub changed: Notify,
}

#[derive(Default)]
struct Record {
    /// By the connection's number. The newest one is Felix, where a dead one lingers.
    live: BTreeMap<u64, Session>,
    /// The latest that nobody ordered.
    exits: VecDeque<Instant>,
    fingerprint: Option<String>,
}

struct Session {
    connected: Instant,
    in_sync: Option<Instant>,
    heard: Instant,
    orders: mpsc::Sender<Order>,
}

impl Sessions {
    pub fn new(state: &State) -> Self {
        let settings_file = state.open_runtime().ok().map(|folder| folder.join(SETTINGS_FILE));
        let fingerprint = settings_file.as_ref().and_then(|path| fs::read_to_string(path).ok());
        Self { record: Mutex::new(Record { fingerprint, ..Record::default() }), settings_file, changed: Notify::new() }
    }

    /// A Felix is starting with the settings that have this fingerprint.
    pub fn started_with(&self, fingerprint: &str) {
        let is_new = self.record().fingerprint.replace(fingerprint.to_owned()).as_deref() != Some(fingerprint);
        if let Some(path) = self.settings_file.as_ref().filter(|_| is_new) {
            // Without the file, the next agent leaves this Felix alone.
            let _ = crate::state::replace(path, fingerprint);
        }
    }

    /// That of the settings of the last Felix that started, if it showed one.
    pub fn fingerprint(&self) -> Option<String> {
        self.record().fingerprint.clone()
    }

    pub fn connected(&self, id: u64, orders: mpsc::Sender<Order>, now: Instant) {
        self.record().live.insert(id, Session { connected: now, in_sync: None, heard: now, orders });
        self.changed.notify_one();
    }

    pub fn in_sync(&self, id: u64, now: Instant) {
        if let Some(session) = self.record().live.get_mut(&id) {
            session.in_sync = Some(now);
            session.heard = now;
        }
        self.changed.notify_one();
    }

    pub fn heard(&self, id: u64, now: Instant) {
        if let Some(session) = self.record().live.get_mut(&id) {
            session.heard = now;
        }
    }

    pub fn left(&self, id: u64, was_ordered: bool, now: Instant) {
        let mut record = self.record();
        if record.live.remove(&id).is_some() && !was_ordered {
            record.exits.push_front(now);
            record.exits.truncate(EXITS);
        }
        self.changed.notify_one();
    }

    pub fn presence(&self, now: Instant) -> Presence {
        match self.record().live.values().next_back() {
            None => Presence::Absent,
            Some(Session { in_sync: None, .. }) => Presence::Syncing,
            Some(session) if now > session.heard + SILENCE => Presence::Silent,
            Some(&Session { in_sync: Some(since), .. }) => Presence::InSync { since },
        }
    }

    pub fn keeps_exiting(&self, now: Instant) -> bool {
        let record = self.record();
        let has_settled = record.live.values().any(|session| now >= session.connected + SETTLED);
        !has_settled && record.exits.get(EXITS - 1).is_some_and(|oldest| now < *oldest + EXIT_WINDOW)
    }

    /// Makes Felix exit with its rules in place.
    pub fn restart(&self) {
        if let Some(orders) = self.record().live.values().next_back().map(|session| session.orders.clone()) {
            // The queue may be full of pings. A Felix that leaves first has restarted all the same.
            tokio::spawn(async move { orders.send(Order::Restart).await });
        }
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sessions() -> (Sessions, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        let sessions = Sessions { record: Mutex::default(), settings_file: None, changed: Notify::new() };
        (sessions, move |second| start + Duration::from_secs(second))
    }

    #[test]
    fn a_felix_is_in_sync_only_while_it_answers() {
        let (sessions, at) = sessions();
        sessions.connected(1, mpsc::channel(1).0, at(0));
        assert_eq!(sessions.presence(at(0)), Presence::Syncing);
        sessions.in_sync(1, at(1));
        assert_eq!(sessions.presence(at(16)), Presence::InSync { since: at(1) });
        assert_eq!(sessions.presence(at(17)), Presence::Silent);
        sessions.heard(1, at(18));
        assert_eq!(sessions.presence(at(19)), Presence::InSync { since: at(1) });
        sessions.left(1, false, at(20));
        assert_eq!(sessions.presence(at(20)), Presence::Absent);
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
