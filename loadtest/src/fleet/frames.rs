//! Lets a fleet decode a large frame once, where a gateway sends the same bytes to many hosts.
//!
//! Decoding an update takes a hundred times as long as noting it, and the hosts' one core would be what is measured.
//! A frame of updates holds whole messages and depends on no earlier frame, so a host's decoder can skip it.

use std::{hash::BuildHasher, sync::Arc};

use foldhash::{HashMap, fast::FixedState};
use parking_lot::RwLock;
use serval_protocol::message::UpdateType;

/// A smaller frame is quickly decoded, and may be a ping.
pub(super) const MIN_SHARED_BYTES: usize = 512;
/// When there are this many, all are forgotten. Each takes up to 10 KiB.
const MAX_FRAMES: usize = 20_000;

/// All that a host needs of an update.
#[derive(Debug, Clone, Copy)]
pub(super) struct NotedUpdate {
    /// The key's.
    pub(super) number: usize,
    pub(super) fingerprint: u32,
    pub(super) kind: UpdateType,
    /// In microseconds since 1970, for a change that is timed.
    pub(super) due: Option<u64>,
}

#[derive(Default)]
pub(super) struct DecodedFrames(RwLock<HashMap<u64, Arc<[NotedUpdate]>>>);

impl DecodedFrames {
    pub(super) fn id_of(frame: &[u8]) -> u64 {
        FixedState::default().hash_one(frame)
    }

    pub(super) fn get(&self, id: u64) -> Option<Arc<[NotedUpdate]>> {
        self.0.read().get(&id).cloned()
    }

    pub(super) fn insert(&self, id: u64, updates: Vec<NotedUpdate>) {
        let mut frames = self.0.write();
        if frames.len() >= MAX_FRAMES {
            frames.clear();
        }
        frames.insert(id, updates.into());
    }
}

/// The length of the server's WebSocket frame that `bytes` start with, if all of it is there.
pub(super) fn whole_frame(bytes: &[u8]) -> Option<usize> {
    let (header, payload) = match *bytes {
        [_, short @ ..126, ..] => (2, short.into()),
        [_, 126, high, low, ..] => (4, u16::from_be_bytes([high, low]).into()),
        _ => (10, u64::from_be_bytes(*bytes.get(2..)?.first_chunk()?)),
    };
    usize::try_from(payload).ok()?.checked_add(header).filter(|length| *length <= bytes.len())
}

#[test]
fn a_frame_is_whole_only_with_its_last_byte() {
    for payload in [0, 125, 126, 65_535, 65_536] {
        let mut frame = Vec::new();
        serval_protocol::websocket::binary(&mut frame, &vec![1; payload], None);
        let length = frame.len();
        assert!((0..length).all(|part| whole_frame(&frame[..part]).is_none()), "{payload}");
        frame.push(0x82);
        assert_eq!([whole_frame(&frame[..length]), whole_frame(&frame)], [Some(length); 2]);
    }
}
