//! What the targets share.

use serval_protocol::{WireError, codec::Decoder};

/// Every message of `stream`, encoded again, when it arrives in pieces of `size`.
fn decode(mut decoder: Decoder, stream: &[u8], size: usize) -> (Vec<u8>, Option<WireError>) {
    let mut messages = Vec::new();
    for piece in stream.chunks(size) {
        decoder.push(piece);
        loop {
            match decoder.next(|message| message.encode(&mut messages)) {
                Ok(Some(())) => {}
                Ok(None) => break,
                Err(error) => return (messages, Some(error)),
            }
        }
    }
    (messages, None)
}

/// How a stream is split must change nothing.
pub fn decode_whole_and_split(decoder: fn() -> Decoder, stream: &[u8], size: u8) {
    assert_eq!(decode(decoder(), stream, usize::MAX), decode(decoder(), stream, usize::from(size) + 1));
}
