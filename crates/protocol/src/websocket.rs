//! RFC 6455 framing for a byte stream in binary messages.
//!
//! Headers are tungstenite's. Its `WebSocket` type is not used because it owns 128 KiB for each connection. Message
//! boundaries mean nothing in the tunnel, so payload is passed on as it arrives and never gathered.

use std::io::Cursor;

use tungstenite::protocol::frame::{
    FrameHeader,
    coding::{Control, Data, OpCode},
};

use crate::{
    WireError,
    limits::{MAX_CLIENT_FRAME, MAX_SERVER_MESSAGE},
};

const MAX_HEADER: usize = 14;
const MAX_CONTROL: usize = 125;

/// The close codes with which a sound server sends a client elsewhere.
pub(crate) const GOING_AWAY: u16 = 1001;
pub(crate) const RESTARTING: u16 = 1012;
/// The host may not have the stream that its hello asks for.
pub(crate) const FORBIDDEN: u16 = 4403;

/// What carries a Typha stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    /// The bytes as they are, the way Typha sends them.
    Raw,
    WebSocket,
}

#[derive(Debug, PartialEq, Eq)]
pub enum FrameEvent<'a> {
    Data(&'a [u8]),
    Ping(&'a [u8]),
    /// The peer's code and reason, which may be zero and empty.
    Close(u16, String),
}

#[derive(Debug)]
pub struct Deframer {
    from_client: bool,
    /// An unfinished header, or the payload so far of a control frame.
    partial: Vec<u8>,
    frame: Option<Frame>,
    in_message: bool,
}

#[derive(Debug)]
struct Frame {
    control: Option<Control>,
    remaining: usize,
    /// Rotated so that its first byte masks the next payload byte.
    mask: Option<[u8; 4]>,
}

impl Deframer {
    /// Reads a client's frames, which must be masked.
    pub fn from_client() -> Self {
        Self { from_client: true, partial: Vec::new(), frame: None, in_message: false }
    }

    /// Reads a server's frames, which must not be.
    pub fn from_server() -> Self {
        Self { from_client: false, ..Self::from_client() }
    }

    /// Takes all of `input`, unmasking it in place.
    pub fn feed<E: From<WireError>>(
        &mut self,
        mut input: &mut [u8],
        mut handle: impl FnMut(FrameEvent<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        loop {
            let Some(frame) = &mut self.frame else {
                let Some(taken) = self.header(input)? else { return Ok(()) };
                input = &mut input[taken..];
                continue;
            };
            let payload;
            (payload, input) = input.split_at_mut(frame.remaining.min(input.len()));
            frame.remaining -= payload.len();
            if let Some(mask) = &mut frame.mask {
                apply_mask(payload, *mask);
                mask.rotate_left(payload.len() % 4);
            }
            match frame.control {
                Some(_) => self.partial.extend_from_slice(payload),
                None if payload.is_empty() => {}
                None => handle(FrameEvent::Data(payload))?,
            }
            if frame.remaining > 0 {
                return Ok(());
            }
            let payload = std::mem::take(&mut self.partial);
            match self.frame.take().and_then(|frame| frame.control) {
                Some(Control::Ping) => handle(FrameEvent::Ping(&payload))?,
                Some(Control::Close) => {
                    let (code, reason) = payload.split_first_chunk().unwrap_or((&[0; 2], &[]));
                    handle(FrameEvent::Close(u16::from_be_bytes(*code), crate::text::text(reason)))?;
                }
                _ => {}
            }
        }
    }

    /// Starts a frame and returns how much of `input` its header took, or keeps an unfinished header.
    fn header(&mut self, input: &[u8]) -> Result<Option<usize>, WireError> {
        let (held, mut bytes) = (self.partial.len(), [0; MAX_HEADER]);
        let added = input.len().min(MAX_HEADER - held);
        bytes[..held].copy_from_slice(&self.partial);
        bytes[held..held + added].copy_from_slice(&input[..added]);
        let mut cursor = Cursor::new(&bytes[..held + added]);
        let parsed = FrameHeader::parse(&mut cursor).map_err(|_| WireError::Frame("its opcode is reserved"))?;
        let Some((header, length)) = parsed else {
            self.partial.extend_from_slice(&input[..added]);
            return Ok(None);
        };
        self.partial = Vec::new();
        self.frame = Some(self.check(&header, usize::try_from(length).unwrap_or(usize::MAX))?);
        Ok(Some(cursor.position() as usize - held))
    }

    fn check(&mut self, header: &FrameHeader, length: usize) -> Result<Frame, WireError> {
        let limit = if self.from_client { MAX_CLIENT_FRAME } else { MAX_SERVER_MESSAGE };
        let fault = match header.opcode {
            _ if header.rsv1 || header.rsv2 || header.rsv3 => "a reserved bit is set",
            _ if self.from_client && header.mask.is_none() => "it is not masked",
            _ if !self.from_client && header.mask.is_some() => "it is masked",
            _ if length > limit => return Err(WireError::TooLarge { what: "a WebSocket frame's size", limit }),
            OpCode::Control(_) if !header.is_final || length > MAX_CONTROL => "a control frame is split or too long",
            OpCode::Control(control) => {
                return Ok(Frame { control: Some(control), remaining: length, mask: header.mask });
            }
            OpCode::Data(Data::Binary) if self.in_message => "a message starts inside another",
            OpCode::Data(Data::Continue) if !self.in_message => "it continues no message",
            OpCode::Data(Data::Binary | Data::Continue) => {
                self.in_message = !header.is_final;
                return Ok(Frame { control: None, remaining: length, mask: header.mask });
            }
            OpCode::Data(_) => "the tunnel carries binary messages only",
        };
        Err(WireError::Frame(fault))
    }
}

fn apply_mask(payload: &mut [u8], mask: [u8; 4]) {
    let (words, rest) = payload.as_chunks_mut();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    rest.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
}

fn frame(out: &mut Vec<u8>, opcode: OpCode, payload: &[u8], mask: Option<[u8; 4]>) {
    let header = FrameHeader { opcode, mask, ..FrameHeader::default() };
    header.format(payload.len() as u64, out).expect("a Vec takes every write");
    let start = out.len();
    out.extend_from_slice(payload);
    if let Some(mask) = mask {
        apply_mask(&mut out[start..], mask);
    }
}

/// Appends a binary message. Clients give a mask.
pub fn binary(out: &mut Vec<u8>, payload: &[u8], mask: Option<[u8; 4]>) {
    frame(out, OpCode::Data(Data::Binary), payload, mask);
}

pub(crate) fn pong(out: &mut Vec<u8>, payload: &[u8], mask: Option<[u8; 4]>) {
    frame(out, OpCode::Control(Control::Pong), payload, mask);
}

/// Appends a server's close frame, with as much of the reason as fits.
pub(crate) fn close(out: &mut Vec<u8>, code: u16, reason: &str) {
    let reason = &reason[..reason.floor_char_boundary(MAX_CONTROL - 2)];
    frame(out, OpCode::Control(Control::Close), &[&code.to_be_bytes(), reason.as_bytes()].concat(), None);
}
