//! Frames from either side. How they are split must change nothing.

#![no_main]

use serval_protocol::{
    WireError,
    websocket::{Deframer, FrameEvent},
};

fn deframe(mut deframer: Deframer, stream: &[u8], size: usize) -> (Vec<u8>, Result<(), WireError>) {
    let mut seen = Vec::new();
    let mut note = |event: FrameEvent<'_>| {
        match event {
            FrameEvent::Data(data) => seen.extend(data),
            control => seen.extend(format!("{control:?}").bytes()),
        }
        Ok(())
    };
    let outcome = stream.to_vec().chunks_mut(size).try_for_each(|piece| deframer.feed(piece, &mut note));
    (seen, outcome)
}

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (size, stream) = input;
    for deframer in [Deframer::from_client, Deframer::from_server] {
        assert_eq!(deframe(deframer(), stream, usize::MAX), deframe(deframer(), stream, usize::from(size) + 1));
    }
});
