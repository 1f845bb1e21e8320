//! A TLS connection on tokio, for the handshake and for HTTP. It comes apart again for the driver.

use std::{
    future::poll_fn,
    io,
    mem::MaybeUninit,
    os::fd::OwnedFd,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use rustls::ServerConfig;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::TcpStream,
};

use super::{pacer::HandshakePacer, session::TlsSession};

const READ_SIZE: usize = 17 * 1024;
const WRITE_SIZE: usize = 32 * 1024;
/// About the most that the end of a handshake leaves to send.
const TICKETS: usize = 1024;
/// Past this, reading waits for writing, so a peer cannot pile up answers to its key updates.
const MAX_UNSENT: usize = 2 * WRITE_SIZE;

pub struct TlsStream {
    tcp: TcpStream,
    tls: Box<TlsSession>,
    unread: Vec<u8>,
    unsent: Vec<u8>,
    closing: bool,
    holding: bool,
}

pub struct Parts {
    pub socket: OwnedFd,
    pub tls: Box<TlsSession>,
    /// Decrypted, and not yet read.
    pub unread: Vec<u8>,
    /// Encrypted, and not yet sent.
    pub unsent: Vec<u8>,
}

impl TlsStream {
    pub async fn accept(tcp: TcpStream, config: Arc<ServerConfig>, pacer: &HandshakePacer) -> io::Result<Self> {
        let tls = Box::new(TlsSession::new(config)?);
        let mut stream = Self { tcp, tls, unread: Vec::new(), unsent: Vec::new(), closing: false, holding: false };
        while stream.tls.is_handshaking() {
            stream.tcp.readable().await?;
            // All that is left of a resumed handshake is to check a hash.
            if !stream.tls.was_resumed() {
                pacer.wait_for_turn().await;
            }
            if !poll_fn(|cx| stream.poll_receive(cx)).await? {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            // Tickets can go out with the answer to a request that has come already.
            if stream.unread.is_empty() {
                poll_fn(|cx| stream.poll_send(cx)).await?;
            }
        }
        Ok(stream)
    }

    pub fn was_resumed(&self) -> bool {
        self.tls.was_resumed()
    }

    pub fn alpn(&self) -> Option<&[u8]> {
        self.tls.alpn()
    }

    /// What is written from here on is kept for [`Self::into_parts`], and shares a send with what follows it.
    pub fn hold_output(&mut self) {
        self.holding = true;
    }

    /// Takes the socket out of tokio.
    pub fn into_parts(self) -> io::Result<Parts> {
        Ok(Parts { socket: self.tcp.into_std()?.into(), tls: self.tls, unread: self.unread, unsent: self.unsent })
    }

    /// Ends the output, and discards input without decrypting it until the peer closes too.
    pub async fn linger(mut self) -> io::Result<()> {
        self.shutdown().await?;
        let Self { mut tcp, tls, unread, unsent, .. } = self;
        drop((tls, unread, unsent));
        poll_fn(|cx| {
            let mut space = [MaybeUninit::uninit(); READ_SIZE];
            loop {
                let mut input = ReadBuf::uninit(&mut space);
                ready!(Pin::new(&mut tcp).poll_read(cx, &mut input))?;
                if input.filled().is_empty() {
                    return Poll::Ready(Ok(()));
                }
            }
        })
        .await
    }

    /// Reads once from the socket. False at its end.
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        if self.tls.peer_closed() {
            return Poll::Ready(Ok(false));
        }
        if self.unsent.len() > MAX_UNSENT {
            ready!(self.poll_send(cx))?;
        }
        let mut space = [MaybeUninit::uninit(); READ_SIZE];
        let mut input = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut self.tcp).poll_read(cx, &mut input))?;
        let opened = self.tls.open(input.filled_mut(), &mut self.unread, &mut self.unsent);
        if opened.is_err() {
            // The alert tells the peer why. If it does not fit, the close says enough.
            let _ = self.tcp.try_write(&self.unsent);
        }
        Poll::Ready(opened.map(|()| !input.filled().is_empty()))
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() && (!self.holding || self.unsent.len() > MAX_UNSENT) {
            match ready!(Pin::new(&mut self.tcp).poll_write(cx, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => drop_front(&mut self.unsent, count),
            }
        }
        Poll::Ready(Ok(()))
    }
}

/// An idle connection keeps no buffer.
fn drop_front(bytes: &mut Vec<u8>, count: usize) {
    if count == bytes.len() { *bytes = Vec::new() } else { _ = bytes.drain(..count) }
}

impl AsyncRead for TlsStream {
    /// An end without `close_notify` is an end too: HTTP's own framing tells whether a body was cut short.
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        while self.unread.is_empty() && ready!(self.poll_receive(cx))? {}
        let count = self.unread.len().min(out.remaining());
        out.put_slice(&self.unread[..count]);
        drop_front(&mut self.unread, count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TlsStream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, plain: &[u8]) -> Poll<io::Result<usize>> {
        if self.unsent.len() > TICKETS {
            ready!(self.poll_send(cx))?;
        }
        let (this, count) = (&mut *self, plain.len().min(WRITE_SIZE));
        this.tls.seal(&plain[..count], &mut this.unsent)?;
        // What the socket does not take now goes with the next write or flush.
        let _: Poll<()> = this.poll_send(cx)?;
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_send(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = &mut *self;
        if !std::mem::replace(&mut this.closing, true) {
            this.tls.close(&mut this.unsent)?;
        }
        ready!(this.poll_send(cx))?;
        Pin::new(&mut this.tcp).poll_shutdown(cx)
    }
}
