//! Snappy's framing format. Its chunks are independent, so one encoding of a batch fits into every client's stream.
//!
//! The `snap` crate compresses. Its own framing wants a blocking reader and two 64 KiB buffers for each stream.

use crate::WireError;

/// The chunk that starts a stream.
pub(crate) const STREAM_IDENTIFIER: &[u8] = b"\xff\x06\x00\x00sNaPpY";

const COMPRESSED: u8 = 0x00;
const UNCOMPRESSED: u8 = 0x01;
const MAX_BLOCK: usize = 65_536;
/// A checksum and the worst case for a block.
const MAX_CHUNK: usize = 4 + 76_490;
/// Pings and the like do not shrink.
const MIN_TO_COMPRESS: usize = 128;

fn checksum(block: &[u8]) -> [u8; 4] {
    crc32c::crc32c(block).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

pub(crate) fn compress(plain: &[u8], out: &mut Vec<u8>) {
    for block in plain.chunks(MAX_BLOCK) {
        let compressed = (block.len() >= MIN_TO_COMPRESS).then(|| snap::raw::Encoder::new().compress_vec(block));
        let (kind, body) = match &compressed {
            Some(Ok(compressed)) if compressed.len() < block.len() => (COMPRESSED, &compressed[..]),
            _ => (UNCOMPRESSED, block),
        };
        out.push(kind);
        out.extend_from_slice(&(body.len() as u32 + 4).to_le_bytes()[..3]);
        out.extend_from_slice(&checksum(block));
        out.extend_from_slice(body);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Decompressor {
    started: bool,
}

impl Decompressor {
    /// Appends the content of the chunk at the front of `input`, and returns the chunk's size if it is all there.
    pub(crate) fn chunk(&mut self, input: &[u8], plain: &mut Vec<u8>) -> Result<Option<usize>, WireError> {
        let Some((&[kind, a, b, c], rest)) = input.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes([a, b, c, 0]) as usize;
        if !self.started && kind != STREAM_IDENTIFIER[0] {
            return Err(WireError::Snappy("it does not start with the stream identifier"));
        }
        if length > MAX_CHUNK {
            return Err(WireError::TooLarge { what: "a snappy chunk's size", limit: MAX_CHUNK });
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        match kind {
            COMPRESSED | UNCOMPRESSED => data(kind, body, plain)?,
            0xff if body == &STREAM_IDENTIFIER[4..] => self.started = true,
            0x80..=0xfe => {}
            _ => return Err(WireError::Snappy("a chunk is of an unknown kind")),
        }
        Ok(Some(4 + length))
    }
}

fn data(kind: u8, body: &[u8], plain: &mut Vec<u8>) -> Result<(), WireError> {
    let corrupt = |_| WireError::Snappy("a block is corrupt");
    let (sum, block) = body.split_first_chunk::<4>().ok_or(WireError::Snappy("a chunk has no checksum"))?;
    let length = if kind == COMPRESSED { snap::raw::decompress_len(block).map_err(corrupt)? } else { block.len() };
    if length > MAX_BLOCK {
        return Err(WireError::TooLarge { what: "a snappy block's size", limit: MAX_BLOCK });
    }
    let start = plain.len();
    if kind == COMPRESSED {
        plain.resize(start + length, 0);
        snap::raw::Decoder::new().decompress(block, &mut plain[start..]).map_err(corrupt)?;
    } else {
        plain.extend_from_slice(block);
    }
    if checksum(&plain[start..]) == *sum { Ok(()) } else { Err(WireError::Snappy("a checksum does not match")) }
}
