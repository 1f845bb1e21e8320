//! An *export* is a replica's answer to `GET /store` or `GET /facts`. The crate has no socket or clock.
//!
//! It is one zstd frame with a checksum, so no part of it can pass for the whole. The frame holds pairs of a key and a
//! value, each behind its length in four bytes with the lowest first. The first pair is the format's name and the
//! [`ExportHead`] in JSON.

#![forbid(unsafe_code)]

use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};
use serval_listing::ListedStream;

/// Its pairs are Typha's keys and values, in the order of the keys.
pub const STORE_PATH: &str = "/store";
/// Each of its values is a [`ListedStream`] in JSON.
pub const FACTS_PATH: &str = "/facts";
/// Of an export, with or without its compression. It has room for about 2 million pods.
pub const MAX_EXPORT_BYTES: usize = 1 << 30;
/// What the compressor holds while an export is written.
pub const WRITER_BYTES: usize = 3 << 19;

const FORMAT: &[u8] = b"serval-export-1";
/// The fastest. Typha's values are so alike that a higher one gains little.
const ZSTD_LEVEL: i32 = 1;

/// How far a replica's store can be trusted to be the cluster's, from the best to the worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StoreCurrency {
    Current,
    /// The replica has lost Typha, but too lately to be stale.
    Reconnecting,
    /// Its Typha has lost the API server, or the controller cannot write.
    BeaconOverdue,
    #[serde(other)]
    Stale,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExportHead {
    pub currency: StoreCurrency,
    /// The highest resource version that the store has seen.
    pub revision: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum BadExport {
    #[error("its answer broke off, or is damaged: {0}")]
    Damaged(#[from] io::Error),
    #[error("its answer is over {MAX_EXPORT_BYTES} bytes")]
    TooLarge,
    #[error("its answer is not in the format that this version of servalctl reads")]
    Format,
}

pub struct Export {
    pub head: ExportHead,
    /// Whole pairs, of which the first is the head.
    bytes: Vec<u8>,
}

impl Export {
    pub fn write<V: AsRef<[u8]>>(
        out: impl Write,
        head: ExportHead,
        pairs: impl IntoIterator<Item = (V, V)>,
    ) -> io::Result<()> {
        let mut encoder = zstd::Encoder::new(out, ZSTD_LEVEL)?;
        encoder.include_checksum(true)?;
        let mut field = |bytes: &[u8]| {
            encoder.write_all(&u32::try_from(bytes.len()).map_err(io::Error::other)?.to_le_bytes())?;
            encoder.write_all(bytes)
        };
        field(FORMAT)?;
        field(&serde_json::to_vec(&head)?)?;
        for (key, value) in pairs {
            field(key.as_ref())?;
            field(value.as_ref())?;
        }
        encoder.finish()?.flush()
    }

    pub fn read(body: &[u8]) -> Result<Self, BadExport> {
        let mut bytes = Vec::new();
        zstd::Decoder::with_buffer(body)?.take(MAX_EXPORT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > MAX_EXPORT_BYTES {
            return Err(BadExport::TooLarge);
        }
        let mut rest = &bytes[..];
        let Some((FORMAT, head)) = next_pair(&mut rest) else { return Err(BadExport::Format) };
        let head = serde_json::from_slice(head).map_err(|_| BadExport::Format)?;
        while !rest.is_empty() {
            next_pair(&mut rest).ok_or(BadExport::Format)?;
        }
        bytes.shrink_to_fit();
        Ok(Self { head, bytes })
    }

    pub fn entries(&self) -> impl Iterator<Item = (&[u8], &[u8])> + Clone {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || next_pair(&mut rest)).skip(1)
    }

    /// Those of an answer to [`FACTS_PATH`].
    pub fn streams(&self) -> Result<Vec<ListedStream>, BadExport> {
        self.entries().map(|(_, value)| serde_json::from_slice(value).map_err(|_| BadExport::Format)).collect()
    }
}

fn next_pair<'b>(rest: &mut &'b [u8]) -> Option<(&'b [u8], &'b [u8])> {
    let mut field = || {
        let length = rest.split_off(..size_of::<u32>())?.first_chunk()?;
        rest.split_off(..u32::from_le_bytes(*length) as usize)
    };
    Some((field()?, field()?))
}

#[test]
fn an_export_is_read_whole_or_not_at_all() {
    let head = ExportHead { currency: StoreCurrency::Current, revision: 7 };
    let pairs = Vec::from_iter((0..20).map(|number| (format!("key-{number}"), "value".repeat(number))));
    let mut body = Vec::new();
    Export::write(&mut body, head, pairs.clone()).unwrap();
    let is_whole = |export: Export| {
        export.head == head && export.entries().eq(pairs.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes())))
    };
    assert!(is_whole(Export::read(&body).unwrap()));
    for at in 0..body.len() {
        assert!(Export::read(&body[..at]).is_err(), "cut at {at}");
        let mut damaged = body.clone();
        damaged[at] ^= 1;
        assert!(Export::read(&damaged).map_or(true, is_whole), "damaged at {at}");
    }
    let plain = zstd::decode_all(&body[..]).unwrap();
    for other in [&plain[..plain.len() - 1], &plain[4..]] {
        assert!(matches!(Export::read(&zstd::encode_all(other, 1).unwrap()), Err(BadExport::Format)));
    }
}
