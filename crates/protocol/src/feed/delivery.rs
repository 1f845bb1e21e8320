//! Changes that are encoded, compressed and framed once, for every client.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use bytes::Bytes;
use serval_calico::KeyFormat;

use super::{charge::Charge, readers::FeedReaders};
use crate::{
    chunks::MIN_FOR_ZSTD,
    content::{Digest, EntryId},
    limits::TARGET_MESSAGE,
    message::{self, Compression, Message, Revisions},
    store::Change,
    websocket::{self, Transport},
};

/// A point in a feed's history. No difference leads from one epoch into another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Position {
    pub epoch: u64,
    pub seq: u64,
}

/// The store as of some position, as far as sessions need to know it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct FeedHead {
    pub(crate) position: Position,
    pub(crate) key_format: Option<KeyFormat>,
    pub(crate) has_ready_key: bool,
    /// No backlog can be merged from before this.
    pub(crate) horizon: u64,
    pub(crate) digest: Digest,
    pub(crate) revisions: Revisions,
    /// In symbols. A client whose difference needs more gets a snapshot.
    pub(crate) longest_sketch: usize,
}

/// One WebSocket frame, which ends where a gob message and a snappy chunk both end.
#[derive(Debug, Clone)]
pub(crate) struct Piece {
    frame: Bytes,
    header: u8,
}

impl Piece {
    pub(crate) fn bytes(&self, transport: Transport) -> &[u8] {
        match transport {
            Transport::WebSocket => &self.frame,
            Transport::Raw => &self.frame[self.header.into()..],
        }
    }
}

/// A batch, a snapshot, a merged backlog or a resume's difference: whatever takes a client from one position to a later one.
#[derive(Debug)]
pub struct Delivery {
    pub(crate) to: FeedHead,
    /// Whether any key in it is one that clients before Calico 3.32 cannot read.
    pub(crate) has_modern_keys: bool,
    pieces: [Vec<Piece>; Compression::ALL.len()],
    /// The deliveries whose pieces it shares, so that their memory stays counted.
    parts: Box<[Arc<Self>]>,
    updates: usize,
    raw_bytes: usize,
    encoded_bytes: usize,
    created: Instant,
    abandoned: AtomicBool,
    charge: OnceLock<Charge>,
}

impl Delivery {
    fn empty(to: FeedHead, created: Instant) -> Self {
        let (has_modern_keys, pieces, updates, raw_bytes, encoded_bytes, abandoned) = Default::default();
        Self {
            to,
            has_modern_keys,
            pieces,
            parts: Box::default(),
            updates,
            raw_bytes,
            encoded_bytes,
            created,
            abandoned,
            charge: OnceLock::new(),
        }
    }

    /// A batch for a log, in the compressions that somebody reads. If it `may_join` others and is small enough for that,
    /// it is also kept uncompressed.
    pub(super) fn batch(changes: &[Change], to: FeedHead, readers: &FeedReaders, may_join: bool, now: Instant) -> Self {
        let mut compressions = readers.compressions();
        let lacks_plain = compressions.first().is_some_and(|&first| first != Compression::None);
        if may_join && lacks_plain && message_length(changes) == changes.len() && changes[0].0.size() < TARGET_MESSAGE {
            compressions.insert(0, Compression::None);
        }
        Self::encode(changes, to, &compressions, now)
    }

    pub(super) fn encode(changes: &[Change], to: FeedHead, compressions: &[Compression], created: Instant) -> Self {
        let has_modern_keys = changes.iter().any(|(entry, _)| KeyFormat::of(entry.key()) == Some(KeyFormat::Modern));
        let mut delivery = Self { has_modern_keys, updates: changes.len(), ..Self::empty(to, created) };
        let (mut plain, mut rest) = (Vec::new(), changes);
        while !rest.is_empty() && !compressions.is_empty() {
            let message;
            (message, rest) = rest.split_at(message_length(rest));
            plain.clear();
            Message::Updates(message.iter().map(|(entry, kind)| entry.as_update(*kind)).collect()).encode(&mut plain);
            delivery.push(&plain, compressions);
        }
        delivery.pieces.iter_mut().for_each(Vec::shrink_to_fit);
        delivery
    }

    /// As many of `batches`, from the first on, as fit one message. `None` if that is fewer than two.
    pub(super) fn join<'b>(batches: impl Iterator<Item = &'b Self>, is_compressed: bool) -> Option<Self> {
        let (mut batches, mut updates, mut count) = (batches.peekable(), Vec::new(), 0);
        let mut joined = batches.peek().map(|first| Self::empty(first.to, first.created))?;
        for batch in batches {
            let [piece] = batch.pieces(Compression::None) else { break };
            let more = message::encoded_updates(piece.bytes(Transport::Raw))?;
            if updates.len() + more.len() > TARGET_MESSAGE {
                break;
            }
            updates.extend_from_slice(more);
            (joined.to, joined.updates, count) = (batch.to, joined.updates + batch.updates, count + 1);
            joined.has_modern_keys |= batch.has_modern_keys;
        }
        if count < 2 {
            return None;
        }
        let mut plain = Vec::with_capacity(updates.len() + 128);
        message::enclose_updates(&mut plain, joined.updates, &updates);
        // A worker does this between two sends, so zstd's readers get snappy's chunks too.
        let compression = if is_compressed { Compression::Snappy } else { Compression::None };
        joined.push(&plain, &[compression]);
        joined.pieces[Compression::Zstd as usize] = joined.pieces(Compression::Snappy).to_vec();
        Some(joined)
    }

    /// One of `parts` after another, with no copy of their bytes.
    pub(super) fn concatenate(
        parts: Box<[Arc<Self>]>,
        to: FeedHead,
        compression: Compression,
        created: Instant,
    ) -> Self {
        let mut whole = Self::empty(to, created);
        for part in &parts {
            whole.pieces[compression as usize].extend_from_slice(part.pieces(compression));
            whole.has_modern_keys |= part.has_modern_keys;
            whole.updates += part.updates;
            whole.raw_bytes += part.raw_bytes;
            whole.encoded_bytes += part.encoded_bytes;
        }
        Self { parts, ..whole }
    }

    /// Marks it as the answer to a resume.
    pub(super) fn end_resume(&mut self, removed: Vec<EntryId>, compression: Compression) {
        let mut plain = Vec::new();
        Message::Resumed { removed, digest: self.to.digest }.encode(&mut plain);
        self.push(&plain, &[compression]);
    }

    fn push(&mut self, plain: &[u8], compressions: &[Compression]) {
        self.raw_bytes += plain.len();
        let (mut payload, mut snappy) = (Vec::with_capacity(plain.len()), None);
        for &compression in compressions {
            let shared = snappy.take_if(|_| compression == Compression::Zstd && plain.len() < MIN_FOR_ZSTD);
            let piece = shared.unwrap_or_else(|| {
                payload.clear();
                compression.compress(plain, &mut payload);
                let mut frame = Vec::with_capacity(payload.len() + 10);
                websocket::binary(&mut frame, &payload, None);
                self.encoded_bytes += frame.len();
                Piece { header: (frame.len() - payload.len()) as u8, frame: frame.into() }
            });
            snappy = (compression == Compression::Snappy).then(|| piece.clone());
            self.pieces[compression as usize].push(piece);
        }
    }

    pub(crate) fn pieces(&self, compression: Compression) -> &[Piece] {
        &self.pieces[compression as usize]
    }

    /// Its memory is needed, so whoever is still reading it is closed.
    pub(super) fn abandon(&self) {
        self.abandoned.store(true, Relaxed);
        if let Some(charge) = self.charge.get() {
            charge.give_back();
        }
    }

    /// It is in one ledger at most, so a second charge is given back at once.
    pub(super) fn set_charge(&self, charge: Charge) {
        let _ = self.charge.set(charge);
    }

    /// About what it takes in memory, without its parts.
    pub(super) fn footprint(&self) -> usize {
        let own = if self.parts.is_empty() { self.encoded_bytes } else { 2 * self.parts.len() * size_of::<Piece>() };
        own + 2 * size_of::<Self>()
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.abandoned.load(Relaxed)
    }

    /// Where a client stands after it.
    pub fn position(&self) -> Position {
        self.to.position
    }

    /// Whether it is a batch that no client read when it was made, and that therefore has no encoding.
    pub fn is_unread(&self) -> bool {
        self.encoded_bytes == 0
    }

    pub fn updates(&self) -> usize {
        self.updates
    }

    /// Its size as gob.
    pub fn raw_bytes(&self) -> usize {
        self.raw_bytes
    }

    /// Its size in all of its encodings together.
    pub fn encoded_bytes(&self) -> usize {
        self.encoded_bytes
    }

    /// When the store held what it leads to.
    pub fn created(&self) -> Instant {
        self.created
    }
}

/// How many of `changes` go into the next message: at least one.
fn message_length(changes: &[Change]) -> usize {
    let mut size = 0;
    let fitting = changes.iter().take_while(|(entry, _)| {
        size += entry.size();
        size <= TARGET_MESSAGE
    });
    fitting.count().max(1)
}
