//! Either direction of a stream, by itself and after our own type definitions.

#![no_main]

use serval_fuzz::decode_whole_and_split;
use serval_protocol::{codec::Decoder, message};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let size = data.last().copied().unwrap_or(0);
    let (mut client, mut server) = (Vec::new(), Vec::new());
    message::client_preamble(&mut client);
    message::server_preamble(&mut server);
    decode_whole_and_split(Decoder::from_client, &[&client, data].concat(), size);
    decode_whole_and_split(Decoder::from_server, &[&server, data].concat(), size);
    decode_whole_and_split(Decoder::from_server, data, size);
});
