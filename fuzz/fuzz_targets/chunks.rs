//! The framing of snappy and zstd: raw input, and a sound stream with one byte changed.

#![no_main]

use serval_fuzz::decode_whole_and_split;
use serval_protocol::{
    codec::Decoder,
    message::{self, Compression, Message, Update},
};

libfuzzer_sys::fuzz_target!(|input: (bool, u16, u8, &[u8])| {
    let (zstd, at, change, data) = input;
    let (compression, mut stream) = (if zstd { Compression::Zstd } else { Compression::Snappy }, Vec::new());
    message::server_preamble(&mut stream);
    Message::DecoderRestart(compression).encode(&mut stream);
    compression.start_stream(&mut stream);
    decode_whole_and_split(Decoder::from_server, &[&stream, data].concat(), change);

    let (mut plain, mut chunks, value) = (Vec::new(), Vec::new(), data.repeat(3));
    message::server_preamble(&mut plain);
    Message::Updates(vec![Update { key: b"key", value: &value, ..Update::default() }]).encode(&mut plain);
    compression.compress(&plain, &mut chunks);
    let at = usize::from(at) % chunks.len();
    chunks[at] ^= change;
    let mut decoder = Decoder::from_server();
    decoder.push(&[stream, chunks].concat());
    let mut next = || decoder.next(|message| matches!(message, Message::Updates(updates) if updates[0].value == value));
    assert_eq!(next(), Ok(Some(false)));
    // Damage may be refused or harmless, but never gives other content.
    let outcome = next();
    assert!(outcome == Ok(Some(true)) || change != 0 && outcome != Ok(Some(false)));
});
