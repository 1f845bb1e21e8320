//! A client's place in a delivery that takes more than one copy to send.

use std::sync::Arc;

use crate::{feed::Delivery, message::Compression, websocket::Transport};

#[derive(Debug)]
pub(super) struct SendCursor {
    pub(super) delivery: Arc<Delivery>,
    piece: u32,
    /// The bytes of that piece that have been sent.
    offset: u32,
}

impl SendCursor {
    pub(super) fn new(delivery: Arc<Delivery>) -> Self {
        Self { delivery, piece: 0, offset: 0 }
    }

    /// Whether it stands between two pieces.
    pub(super) fn at_boundary(&self) -> bool {
        self.offset == 0
    }

    /// Appends at most `room` bytes of the current piece. Returns whether the whole delivery has now been sent.
    #[inline]
    pub(super) fn copy(
        &mut self,
        compression: Compression,
        transport: Transport,
        out: &mut Vec<u8>,
        room: usize,
    ) -> bool {
        let pieces = self.delivery.pieces(compression);
        if let Some(piece) = pieces.get(self.piece as usize) {
            let rest = &piece.bytes(transport)[self.offset as usize..];
            out.extend_from_slice(&rest[..rest.len().min(room)]);
            if rest.len() <= room {
                self.piece += 1;
                self.offset = 0;
            } else {
                self.offset += room as u32;
            }
        }
        self.piece as usize >= pieces.len()
    }
}
