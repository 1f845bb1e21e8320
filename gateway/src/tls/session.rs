//! TLS state that owns no buffer while idle.
//!
//! This is the only user of rustls's `unbuffered` API, which saves 4 KiB a connection and changes in 0.24.

use std::{io, sync::Arc};

use rustls::{
    HandshakeKind, ServerConfig,
    server::UnbufferedServerConnection,
    unbuffered::{ConnectionState, EncodeError, EncryptError, UnbufferedStatus},
};

/// The most that a record adds to its content: header, nonce or type, and tag.
const RECORD_OVERHEAD: usize = 29;
const RECORD_CONTENT: usize = 16 * 1024;
/// Room for most handshakes' answers, so that the buffer does not grow with each of their records.
const FLIGHT: usize = 2048;
/// rustls takes handshake messages of 64 KiB at most. This also covers their spread over tiny records.
const MAX_PARTIAL: usize = 96 * 1024;

pub struct TlsSession {
    connection: UnbufferedServerConnection,
    /// The start of a record, or of a handshake message, whose end has not arrived.
    partial: Vec<u8>,
    peer_closed: bool,
}

#[derive(Clone, Copy)]
enum TlsWrite<'a> {
    Nothing,
    Data(&'a [u8]),
    CloseNotify,
}

impl TlsSession {
    pub fn new(config: Arc<ServerConfig>) -> io::Result<Self> {
        let connection = UnbufferedServerConnection::new(config).map_err(invalid)?;
        Ok(Self { connection, partial: Vec::new(), peer_closed: false })
    }

    pub fn is_handshaking(&self) -> bool {
        self.connection.is_handshaking()
    }

    pub fn was_resumed(&self) -> bool {
        self.connection.handshake_kind() == Some(HandshakeKind::Resumed)
    }

    pub fn alpn(&self) -> Option<&[u8]> {
        self.connection.alpn_protocol()
    }

    /// Bytes that wait for the rest of their record.
    pub fn unopened(&self) -> usize {
        self.partial.len()
    }

    pub fn peer_closed(&self) -> bool {
        self.peer_closed
    }

    /// Decrypts `input` onto `plain`. What TLS itself must send in return, an alert included, goes onto `wire`.
    pub fn open(&mut self, input: &mut [u8], plain: &mut Vec<u8>, wire: &mut Vec<u8>) -> io::Result<()> {
        if self.peer_closed {
            return Ok(());
        }
        if self.partial.is_empty() {
            let used = self.drive(input, TlsWrite::Nothing, plain, wire)?;
            self.partial.extend_from_slice(&input[used..]);
            return Ok(());
        }
        if self.partial.len() + input.len() > MAX_PARTIAL {
            return Err(invalid("a TLS handshake message is too large"));
        }
        self.partial.extend_from_slice(input);
        self.drive_partial(TlsWrite::Nothing, plain, wire)
    }

    /// Encrypts `plain` onto `wire`.
    pub fn seal(&mut self, plain: &[u8], wire: &mut Vec<u8>) -> io::Result<()> {
        // `partial` holds no whole record, so nothing is decrypted here.
        self.drive_partial(TlsWrite::Data(plain), &mut Vec::new(), wire)
    }

    pub fn close(&mut self, wire: &mut Vec<u8>) -> io::Result<()> {
        self.drive_partial(TlsWrite::CloseNotify, &mut Vec::new(), wire)
    }

    fn drive_partial(&mut self, write: TlsWrite<'_>, plain: &mut Vec<u8>, wire: &mut Vec<u8>) -> io::Result<()> {
        let mut partial = std::mem::take(&mut self.partial);
        let used = self.drive(&mut partial, write, plain, wire)?;
        if used < partial.len() {
            partial.drain(..used);
            self.partial = partial;
        }
        Ok(())
    }

    /// Runs rustls until it needs more input, and returns how much of `input` it is done with.
    fn drive(
        &mut self,
        input: &mut [u8],
        write: TlsWrite<'_>,
        plain: &mut Vec<u8>,
        wire: &mut Vec<u8>,
    ) -> io::Result<usize> {
        let (mut used, mut failure) = (0, None);
        loop {
            let UnbufferedStatus { discard, state } = self.connection.process_tls_records(&mut input[used..]);
            used += discard;
            match (state, failure.take()) {
                (Ok(ConnectionState::EncodeTlsData(mut data)), earlier) => {
                    wire.reserve(if wire.is_empty() { FLIGHT } else { 0 });
                    append(wire, 0, |room| match data.encode(room) {
                        Err(EncodeError::InsufficientSize(size)) => Ok(Err(size.required_size)),
                        other => other.map(Ok).map_err(invalid),
                    })?;
                    // That was the alert, if there was a failure.
                    earlier.map_or(Ok(()), Err)?;
                }
                (_, Some(earlier)) => return Err(earlier),
                (Err(error), None) => failure = Some(invalid(error)),
                (Ok(ConnectionState::ReadTraffic(mut traffic)), None) => {
                    while let Some(record) = traffic.next_record() {
                        plain.extend_from_slice(record.map_err(invalid)?.payload);
                    }
                }
                (Ok(ConnectionState::TransmitTlsData(data)), None) => data.done(),
                (Ok(ConnectionState::PeerClosed), None) => self.peer_closed = true,
                (Ok(ConnectionState::WriteTraffic(mut traffic)), None) => {
                    match write {
                        TlsWrite::Nothing => {}
                        TlsWrite::Data(data) => {
                            let size = data.len() + data.len().div_ceil(RECORD_CONTENT) * RECORD_OVERHEAD;
                            append(wire, size, |room| sized(traffic.encrypt(data, room)))?;
                        }
                        TlsWrite::CloseNotify => append(wire, 64, |room| sized(traffic.queue_close_notify(room)))?,
                    }
                    return Ok(used);
                }
                (Ok(_), None) if matches!(write, TlsWrite::Data(_)) => return Err(io::ErrorKind::BrokenPipe.into()),
                (Ok(_), None) => return Ok(used),
            }
        }
    }
}

/// How much was written, or else how much room it takes.
type Sized = io::Result<Result<usize, usize>>;

fn sized(result: Result<usize, EncryptError>) -> Sized {
    match result {
        Err(EncryptError::InsufficientSize(size)) => Ok(Err(size.required_size)),
        other => other.map(Ok).map_err(invalid),
    }
}

/// Lets `write` append to `wire`. A guess can be short: rustls may put a key update in front.
fn append(wire: &mut Vec<u8>, mut size: usize, mut write: impl FnMut(&mut [u8]) -> Sized) -> io::Result<()> {
    let start = wire.len();
    loop {
        wire.resize(start + size, 0);
        match write(&mut wire[start..]) {
            Ok(Err(needed)) => size = needed,
            Ok(Ok(written)) => {
                wire.truncate(start + written);
                return Ok(());
            }
            Err(error) => {
                wire.truncate(start);
                return Err(error);
            }
        }
    }
}

fn invalid(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}
