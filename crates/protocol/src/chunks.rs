//! Snappy's framing format. Its chunks are independent, so one encoding of a batch fits into every client's stream.
//!
//! The `snap` crate compresses. Its own framing wants a blocking reader and two 64 KiB buffers for each stream.
//!
//! Our zstd stream is the same format with one more kind of chunk. So no input expands past a block, and a small
//! batch, which zstd would hardly shrink further, is encoded once for both.

use std::cell::RefCell;

use zstd::zstd_safe::{CCtx, DCtx, compress_bound};

use crate::{WireError, message::Compression};

/// The chunk that starts a stream.
pub(crate) const STREAM_IDENTIFIER: &[u8] = b"\xff\x06\x00\x00sNaPpY";

const COMPRESSED: u8 = 0x00;
const UNCOMPRESSED: u8 = 0x01;
const ZSTD: u8 = 0x02;
const ZSTD_LEVEL: i32 = 3;
const MAX_BLOCK: usize = 65_536;
/// A checksum and the worst case for a block.
const MAX_CHUNK: usize = 4 + 76_490;
/// Pings and the like do not shrink.
const MIN_TO_COMPRESS: usize = 128;
/// Below this, both compressions give the same bytes.
pub(crate) const MIN_FOR_ZSTD: usize = 1024;

thread_local! {
    /// Making one asks the processor for its features, which in a virtual machine costs more than a small chunk does.
    /// It carries nothing from one chunk to the next.
    static DECOMPRESSOR: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
    static COMPRESSOR: RefCell<CCtx<'static>> = RefCell::new(CCtx::create());
}

fn checksum(block: &[u8]) -> [u8; 4] {
    crc32c::crc32c(block).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// Appends whole gob messages, in a form that depends on nothing before them.
pub(crate) fn compress(compression: Compression, plain: &[u8], out: &mut Vec<u8>) {
    if compression == Compression::None {
        return out.extend_from_slice(plain);
    }
    for block in plain.chunks(MAX_BLOCK) {
        let compressed = compress_block(compression, block).filter(|(_, body)| body.len() < block.len());
        let (kind, body) = compressed.as_ref().map_or((UNCOMPRESSED, block), |(kind, body)| (*kind, body));
        out.push(kind);
        out.extend_from_slice(&(body.len() as u32 + 4).to_le_bytes()[..3]);
        out.extend_from_slice(&checksum(block));
        out.extend_from_slice(body);
    }
}

fn compress_block(compression: Compression, block: &[u8]) -> Option<(u8, Vec<u8>)> {
    match (block.len(), compression) {
        (..MIN_TO_COMPRESS, _) => None,
        (MIN_FOR_ZSTD.., Compression::Zstd) => {
            let mut body = Vec::with_capacity(compress_bound(block.len()));
            COMPRESSOR.with_borrow_mut(|zstd| zstd.compress(&mut body, block, ZSTD_LEVEL)).ok()?;
            Some((ZSTD, body))
        }
        _ => Some((COMPRESSED, snap::raw::Encoder::new().compress_vec(block).ok()?)),
    }
}

#[derive(Debug)]
pub(crate) struct Decompressor {
    started: bool,
    takes_zstd: bool,
}

impl Decompressor {
    pub(crate) fn new(compression: Compression) -> Self {
        Self { started: false, takes_zstd: compression == Compression::Zstd }
    }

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
            ZSTD if self.takes_zstd => data(kind, body, plain)?,
            0xff if body == &STREAM_IDENTIFIER[4..] => self.started = true,
            0x80..=0xfe => {}
            _ => return Err(WireError::Snappy("a chunk is of an unknown kind")),
        }
        Ok(Some(4 + length))
    }
}

fn data(kind: u8, body: &[u8], plain: &mut Vec<u8>) -> Result<(), WireError> {
    const CORRUPT: WireError = WireError::Snappy("a block is corrupt");
    let (sum, block) = body.split_first_chunk::<4>().ok_or(WireError::Snappy("a chunk has no checksum"))?;
    let length = match kind {
        COMPRESSED => snap::raw::decompress_len(block).ok(),
        ZSTD => zstd::zstd_safe::get_frame_content_size(block).ok().flatten().and_then(|size| size.try_into().ok()),
        _ => Some(block.len()),
    };
    let (start, length) = (plain.len(), length.ok_or(CORRUPT)?);
    if length > MAX_BLOCK {
        return Err(WireError::TooLarge { what: "a compressed block's size", limit: MAX_BLOCK });
    }
    plain.resize(start + length, 0);
    let content = &mut plain[start..];
    match kind {
        COMPRESSED => _ = snap::raw::Decoder::new().decompress(block, content).map_err(|_| CORRUPT)?,
        ZSTD => _ = DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress(content, block)).map_err(|_| CORRUPT)?,
        _ => content.copy_from_slice(block),
    }
    if checksum(content) == *sum { Ok(()) } else { Err(WireError::Snappy("a checksum does not match")) }
}
