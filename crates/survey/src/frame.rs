//! The parts of one replica's answer. Each goes behind its length, in four bytes with the lowest first.

use std::pin::Pin;

use futures_util::{Stream, TryStreamExt};
use ipnet::IpNet;
use serde::{Deserialize, Serialize, Serializer};
use serval_flows::{FleetHost, FlowPeer, encode};

/// Room for an opening with a million hosts.
const MAX_FRAME_BYTES: usize = 256 * 1024 * 1024;

#[derive(Debug, Serialize, Deserialize)]
pub enum SurveyFrame<'a> {
    /// It comes first, and once.
    Opening(SurveyOpening),
    /// It comes before the first page that has one of these ends, and may come again.
    Peers(Vec<(IpNet, FlowPeer)>),
    /// As the host encoded it.
    Page {
        host: &'a str,
        #[serde(serialize_with = "all_at_once")]
        page: &'a [u8],
    },
    /// No further page of that host comes.
    Unanswered { host: &'a str, why: &'a str },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SurveyOpening {
    /// Every host that has a HostEndpoint, and whether it is selected.
    pub fleet: Vec<(FleetHost, bool)>,
    /// The selected hosts that this replica answers for, each once.
    pub connected: Vec<ConnectedHost>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ConnectedHost {
    pub name: String,
    /// Whether the name is that of its own credential. Otherwise it is only the host's word.
    pub is_enrolled: bool,
}

fn all_at_once<S: Serializer>(bytes: &&[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

impl SurveyFrame<'_> {
    pub fn append_to(&self, out: &mut Vec<u8>) {
        let encoded = encode(self);
        out.extend(u32::try_from(encoded.len()).unwrap_or(u32::MAX).to_le_bytes());
        out.extend(encoded);
    }
}

/// Cuts an answer, whose parts end anywhere, into its encoded frames.
pub(crate) struct FrameReader<S> {
    parts: Pin<Box<S>>,
    received: Vec<u8>,
    /// How much of that has been given out.
    taken: usize,
}

impl<S: Stream<Item = Result<Vec<u8>, String>>> FrameReader<S> {
    pub(crate) fn new(parts: S) -> Self {
        Self { parts: Box::pin(parts), received: Vec::new(), taken: 0 }
    }

    /// The end of the answer is an error too, since only the caller knows whether more was due.
    pub(crate) async fn next(&mut self) -> Result<Vec<u8>, String> {
        loop {
            if let Some((length, rest)) = self.received[self.taken..].split_first_chunk() {
                let length = u32::from_le_bytes(*length) as usize;
                if length > MAX_FRAME_BYTES {
                    return Err(format!("a part of its answer is over {MAX_FRAME_BYTES} bytes"));
                }
                if let Some(frame) = rest.get(..length) {
                    self.taken += size_of::<u32>() + length;
                    return Ok(frame.to_vec());
                }
            }
            self.received.drain(..std::mem::take(&mut self.taken));
            self.received.extend(self.parts.try_next().await?.ok_or("its answer ended early")?);
        }
    }
}
