//! The history as a file: [`MAGIC`], a byte with the version, and one zstd frame with a checksum.

use std::{collections::HashMap, hash::Hash, io::Read, sync::Arc};

use serde::{Deserialize, Serialize};
use serval_flows::{Decision, FlowKey, FlowOwner, FlowTally, ListeningPort, MalformedFlows};

use crate::{
    FlowHistory,
    budget::MAX_ROWS,
    row::{Interruption, Row},
    timeline::Timeline,
};

const MAGIC: &[u8] = b"serval flows\n";
const VERSION: u8 = 1;
/// Of the file, and of its content. It is above a full history in which each flow has the longest texts of its own.
pub const MAX_STORED_BYTES: u64 = 64 * 1024 * 1024;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum UnreadableHistory {
    #[error("it is in version {0} of its format, which this agent does not read")]
    Version(u8),
    #[error("it is damaged: {0}")]
    Damaged(String),
}

#[derive(Serialize, Deserialize)]
struct StoredHistory {
    timeline: Timeline,
    predecessor: Option<String>,
    listening: Vec<ListeningPort>,
    owners: Vec<Arc<FlowOwner>>,
    decisions: Vec<Arc<Decision>>,
    rows: Vec<StoredRow>,
}

/// Its numbers are places in the lists of owners and decisions.
#[derive(Serialize, Deserialize)]
struct StoredRow {
    key: FlowKey,
    tally: FlowTally,
    owner: Option<u32>,
    decision: Option<u32>,
    has_lasted: bool,
    interruption: Option<Box<Interruption>>,
}

/// Gives each value a place in `list` when it first meets it.
fn numbering<T: Eq + Hash>(list: &mut Vec<Arc<T>>) -> impl FnMut(&Option<Arc<T>>) -> Option<u32> {
    let mut places = HashMap::new();
    move |value| {
        Some(*places.entry(value.clone()?).or_insert_with_key(|value| {
            list.push(value.clone());
            list.len() as u32 - 1
        }))
    }
}

fn damaged(why: impl ToString) -> UnreadableHistory {
    UnreadableHistory::Damaged(why.to_string())
}

impl FlowHistory {
    pub fn to_bytes(&self) -> std::io::Result<Vec<u8>> {
        let (mut owners, mut decisions) = (Vec::new(), Vec::new());
        let rows = {
            let (mut owner, mut decision) = (numbering(&mut owners), numbering(&mut decisions));
            Vec::from_iter(self.rows.iter().map(|(key, row)| StoredRow {
                key: *key,
                tally: row.tally,
                owner: owner(&row.owner),
                decision: decision(&row.decision),
                has_lasted: row.has_lasted,
                interruption: row.interruption.clone(),
            }))
        };
        let content = serval_flows::encode(&StoredHistory {
            timeline: self.timeline.clone(),
            predecessor: self.predecessor.clone(),
            listening: self.listening.clone(),
            owners,
            decisions,
            rows,
        });
        let mut compressor = zstd::bulk::Compressor::new(1)?;
        compressor.include_checksum(true)?;
        Ok([MAGIC, &[VERSION], &compressor.compress(&content)?].concat())
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, UnreadableHistory> {
        let frame = match bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first) {
            Some((&VERSION, frame)) => frame,
            Some((&other, _)) => return Err(UnreadableHistory::Version(other)),
            None => return Err(damaged("it does not start as a history does")),
        };
        let mut content = Vec::new();
        let decoder = zstd::Decoder::with_buffer(frame).map_err(damaged)?;
        decoder.take(MAX_STORED_BYTES).read_to_end(&mut content).map_err(damaged)?;
        let stored: StoredHistory = serval_flows::decode(&content).map_err(|error| match error {
            MalformedFlows::Format(other) => UnreadableHistory::Version(other),
            MalformedFlows::Content(why) => damaged(why),
        })?;
        if !stored.timeline.is_sound() || stored.rows.len() > MAX_ROWS {
            return Err(damaged("it is beyond the limits of a history"));
        }

        let mut history = stored.predecessor.map(Self::replacing).unwrap_or_default();
        history.timeline = stored.timeline;
        history.keep_listening(&stored.listening);
        let owners = Vec::from_iter(stored.owners.iter().map(|owner| history.text.owner(owner)));
        let decisions = Vec::from_iter(stored.decisions.iter().map(|decision| history.text.decision(decision)));
        let rows =
            stored.rows.into_iter().map(|StoredRow { key, tally, owner, decision, has_lasted, interruption }| {
                let owner = owner.and_then(|place| owners.get(place as usize).cloned());
                let decision = decision.and_then(|place| decisions.get(place as usize).cloned());
                (key, Row { tally, owner, decision, has_lasted, interruption })
            });
        history.rows = rows.collect();
        Ok(history)
    }
}
