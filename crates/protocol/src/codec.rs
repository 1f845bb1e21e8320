//! One direction of a Typha stream: gob, compression and decoder restarts.

use crate::{
    WireError,
    buffer::Buffer,
    chunks::{self, Decompressor},
    gob::{Reader, Stop, Types},
    limits::{MAX_CLIENT_MESSAGE, MAX_SERVER_MESSAGE},
    message::{self, Compression, Message},
};

/// Turns the bytes of a stream, split anywhere, into messages. It holds no buffer between messages.
#[derive(Debug)]
pub struct Decoder {
    input: Buffer,
    inflater: Option<Box<Inflater>>,
    types: Types,
    limit: usize,
    /// gob bytes below which the next message cannot be whole.
    need: usize,
}

#[derive(Debug)]
struct Inflater {
    chunks: Decompressor,
    plain: Buffer,
}

impl Decoder {
    /// Reads what a client sends.
    pub fn from_client() -> Self {
        Self::new(MAX_CLIENT_MESSAGE)
    }

    /// Reads what a server sends.
    pub fn from_server() -> Self {
        Self::new(MAX_SERVER_MESSAGE)
    }

    fn new(limit: usize) -> Self {
        Self { input: Buffer::default(), inflater: None, types: Types::default(), limit, need: 1 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.input.tail().extend_from_slice(bytes);
    }

    /// Gives the next whole message to `handle`, or returns `None`. A decoder restart takes effect by itself.
    pub fn next<T>(&mut self, handle: impl FnOnce(Message<'_>) -> T) -> Result<Option<T>, WireError> {
        loop {
            let gob = self.inflater.as_mut().map_or(&mut self.input, |inflater| &mut inflater.plain);
            if gob.unread().len() < self.need {
                if self.inflate()? {
                    continue;
                }
                return Ok(None);
            }
            let (message, length) = match Reader::value(gob.unread(), &mut self.types, self.limit, message::decode) {
                Ok(read) => read,
                Err(Stop::Need(need)) => {
                    self.need = need;
                    continue;
                }
                Err(Stop::Bad(error)) => return Err(error),
            };
            let restart = if let Message::DecoderRestart(compression) = message { Some(compression) } else { None };
            let handled = handle(message);
            gob.consume(length);
            self.need = 1;
            if let Some(compression) = restart {
                self.restart(compression)?;
            }
            return Ok(Some(handled));
        }
    }

    /// Inflates one chunk, so that a small input never expands further than the message that is being read.
    fn inflate(&mut self) -> Result<bool, WireError> {
        let Some(inflater) = &mut self.inflater else { return Ok(false) };
        let length = inflater.chunks.chunk(self.input.unread(), inflater.plain.tail())?;
        Ok(length.map(|length| self.input.consume(length)).is_some())
    }

    fn restart(&mut self, compression: Compression) -> Result<(), WireError> {
        if self.inflater.as_ref().is_some_and(|inflater| !inflater.plain.unread().is_empty()) {
            return Err(WireError::Unexpected("data after a decoder restart"));
        }
        self.types = Types::default();
        self.inflater = (compression != Compression::None)
            .then(|| Box::new(Inflater { chunks: Decompressor::new(compression), plain: Buffer::default() }));
        Ok(())
    }
}

impl Compression {
    /// Appends what starts a stream in this compression.
    pub fn start_stream(self, out: &mut Vec<u8>) {
        if self != Self::None {
            out.extend_from_slice(chunks::STREAM_IDENTIFIER);
        }
    }

    /// Appends whole gob messages, in a form that depends on nothing before them.
    pub fn compress(self, plain: &[u8], out: &mut Vec<u8>) {
        chunks::compress(self, plain, out);
    }
}
