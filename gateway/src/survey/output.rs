//! Writes a survey's answer, no faster than its reader takes it.

use std::{collections::HashSet, sync::Arc, time::Duration};

use bytes::Bytes;
use ipnet::IpNet;
use serval_flows::Flow;
use serval_survey::SurveyFrame;
use tokio::{sync::mpsc, time::timeout};

use super::directory::SharedDirectory;

/// Frames are gathered up to this size, since each part costs a worker a turn.
const PART_BYTES: usize = 32 * 1024;
/// Peers in one frame. With their labels, those of one page could take megabytes.
const PEERS_AT_ONCE: usize = 64;
/// Named ends that are remembered, which fill a table of 65,536 places. Past it, all are named anew.
const MAX_NAMED: usize = 57_344;
/// That table, and the parts that are on their way.
pub const MAX_BYTES: usize = 65_536 * (size_of::<IpNet>() + 1) + 8 * PART_BYTES;
/// A reader that takes nothing for this long loses the rest, and its place.
const READER_PATIENCE: Duration = Duration::from_secs(60);

/// The reader has left, or has stopped reading.
pub struct ReaderGone;

pub struct SurveyOutput {
    parts: mpsc::Sender<Bytes>,
    unsent: Vec<u8>,
    directory: Arc<SharedDirectory>,
    named: HashSet<IpNet>,
}

impl SurveyOutput {
    pub fn new(directory: Arc<SharedDirectory>) -> (Self, mpsc::Receiver<Bytes>) {
        let (parts, received) = mpsc::channel(1);
        (Self { parts, unsent: Vec::new(), directory, named: HashSet::new() }, received)
    }

    /// It goes out in copies of its parts, so that a reader that stalls keeps no more of it alive.
    pub async fn open(&mut self, opening: Vec<u8>) -> Result<(), ReaderGone> {
        for part in opening.chunks(PART_BYTES) {
            self.unsent.extend_from_slice(part);
            self.flush().await?;
        }
        Ok(())
    }

    pub async fn write(&mut self, frame: SurveyFrame<'_>) -> Result<(), ReaderGone> {
        frame.append_to(&mut self.unsent);
        if self.unsent.len() < PART_BYTES { Ok(()) } else { self.flush().await }
    }

    /// Writes who has those ends of `flows` that the reader has not been told of.
    pub async fn name_peers(&mut self, flows: &[Flow]) -> Result<(), ReaderGone> {
        let mut ends = flows.iter().flat_map(|flow| flow.key.ends());
        loop {
            // No directory is held across a write, or a slow reader would keep an old one alive.
            let peers = self.directory.latest().map_or_else(Vec::new, |directory| {
                let name = |end| {
                    let peer = if self.named.contains(&end) { None } else { directory.peer(end) }?;
                    if self.named.len() == MAX_NAMED {
                        self.named.clear();
                    }
                    self.named.insert(end);
                    Some((end, peer))
                };
                ends.by_ref().filter_map(name).take(PEERS_AT_ONCE).collect()
            });
            if peers.is_empty() {
                return Ok(());
            }
            self.write(SurveyFrame::Peers(peers)).await?;
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub async fn flush(&mut self) -> Result<(), ReaderGone> {
        if !self.has_unsent() {
            return Ok(());
        }
        let sent = timeout(READER_PATIENCE, self.parts.send(std::mem::take(&mut self.unsent).into())).await;
        sent.ok().and_then(Result::ok).ok_or(ReaderGone)
    }

    pub async fn reader_leaves(&self) {
        self.parts.closed().await;
    }
}
