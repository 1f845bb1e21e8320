//! A datastore with revisions, a beacon and backups, and Typhas that serve its past states.

use std::{
    collections::BTreeMap,
    time::{Duration, UNIX_EPOCH},
};

use serval_beacon::Beacon;
use serval_protocol::{
    Now, Rejection,
    client::Sink,
    feed::Publisher,
    message::{SyncStatus, Update, string_revision},
};

use crate::rig::{Content, Rig};

pub const READY: &str = "/calico/v1/Ready";
pub const BEACON: &str = match str::from_utf8(Beacon::KEY) {
    Ok(key) => key,
    Err(_) => panic!(),
};

#[derive(Debug, Clone, Default)]
pub struct Datastore {
    /// Each key's value, and the revision that wrote it.
    entries: BTreeMap<String, (String, u64)>,
    /// Writes that Typha does not pass on raise it too.
    pub revision: u64,
}

impl Datastore {
    pub fn ready() -> Self {
        Self::default().with(READY, "true")
    }

    /// After one more write. An empty value deletes.
    pub fn with(&self, key: &str, value: &str) -> Self {
        let mut next = Self { revision: self.revision + 1, ..self.clone() };
        next.entries.remove(key);
        next.entries.extend((!value.is_empty()).then(|| (key.to_owned(), (value.to_owned(), next.revision))));
        next
    }

    pub fn dated(&self, beacon: Beacon) -> Self {
        self.with(BEACON, &format!(r#"{{"pcsa.projectcalico.org/name":"b","pcsa.serval/beacon":"{beacon}"}}"#))
    }

    /// Without the beacon.
    pub fn content(&self) -> Content {
        let entries = self.entries.iter().filter(|(key, _)| *key != BEACON);
        entries.map(|(key, (value, _))| (key.clone(), value.clone())).collect()
    }

    /// Whether `content` is this, whatever its beacon.
    pub fn is(&self, content: &Content) -> bool {
        let own = self.entries.iter().map(|(key, (value, _))| (key, value));
        own.filter(|(key, _)| *key != BEACON).eq(content.iter().filter(|(key, _)| *key != BEACON))
    }

    pub fn send(&self, publisher: &mut Publisher) {
        self.try_send(publisher).unwrap();
    }

    /// Gives `publisher` as one message every key, and the deletion of those that only its store has.
    pub fn try_send(&self, publisher: &mut Publisher) -> Result<(), Rejection> {
        let held = publisher.store().into_iter().flat_map(|store| store.entries());
        let held = held.map(|entry| String::from_utf8(entry.key().to_vec()).unwrap());
        let gone = held.filter(|key| !self.entries.contains_key(key)).map(|key| (key, "", Vec::new()));
        let present = self.entries.iter().map(|(key, (value, revision))| {
            let revision = if key == BEACON { format!("/{revision}") } else { revision.to_string() };
            (key.clone(), value.as_str(), string_revision(&revision))
        });
        let changes: Vec<_> = present.chain(gone).collect();
        let updates = changes.iter().map(|(key, value, revision)| Update {
            key: key.as_bytes(),
            value: value.as_bytes(),
            revision,
            ..Update::default()
        });
        publisher.apply(&updates.collect::<Vec<_>>())
    }

    /// As a whole new connection.
    pub fn offer(&self, rig: &mut Rig) -> Result<(), Rejection> {
        rig.publisher.begin_resync();
        self.send(&mut rig.publisher);
        let outcome = rig.read(|sink| sink.status(SyncStatus::InSync));
        rig.flush();
        outcome
    }

    pub fn typha(&self, now: Now) -> Rig {
        let mut rig = Rig::new(1 << 20);
        rig.now = now;
        rig.is_relay = false;
        self.offer(&mut rig).unwrap();
        rig
    }
}

pub fn clock(now: Now) -> u64 {
    now.wall.duration_since(UNIX_EPOCH).unwrap_or(Duration::ZERO).as_secs()
}
