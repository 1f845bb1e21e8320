//! Counts a connection's bytes on the wire, both ways, from the end of its upgrade on.

use parking_lot::Mutex;

pub(super) struct Meter(Mutex<MeterState>);

enum MeterState {
    /// Everything that was received, which is a handshake, an answer, and what TLS read ahead.
    Opening(Vec<u8>),
    Counting(u64),
}

impl Meter {
    pub(super) fn new() -> Self {
        Self(Mutex::new(MeterState::Opening(Vec::new())))
    }

    pub(super) fn received(&self, wire: &[u8]) {
        match &mut *self.0.lock() {
            MeterState::Opening(all) => all.extend_from_slice(wire),
            MeterState::Counting(bytes) => *bytes += wire.len() as u64,
        }
    }

    pub(super) fn sent(&self, wire: &[u8]) {
        if let MeterState::Counting(bytes) = &mut *self.0.lock() {
            *bytes += wire.len() as u64;
        }
    }

    /// The upgrade is over. `early` is the stream's plaintext that went with the request or came behind the answer.
    pub(super) fn start(&self, early: usize) {
        let state = &mut *self.0.lock();
        if let MeterState::Opening(all) = state {
            *state = MeterState::Counting((early + unfinished_record(all).len()) as u64);
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        match *self.0.lock() {
            MeterState::Opening(_) => 0,
            MeterState::Counting(bytes) => bytes,
        }
    }
}

/// What follows the last whole TLS record. rustls holds it, and does not tell.
fn unfinished_record(mut wire: &[u8]) -> &[u8] {
    while let Some((&[_, _, _, high, low], body)) = wire.split_first_chunk()
        && let Some(rest) = body.get(u16::from_be_bytes([high, low]).into()..)
    {
        wire = rest;
    }
    wire
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_counts_whole_however_much_of_it_came_with_the_upgrade() {
        let record = |length: u16| [&[23, 3, 3][..], &length.to_be_bytes(), &vec![0; length.into()]].concat();
        let (answer, next) = (record(150), record(300));
        for split in 0..next.len() {
            let meter = Meter::new();
            meter.sent(&record(200));
            meter.received(&[&answer, &next[..split]].concat());
            meter.start(7);
            meter.received(&next[split..]);
            meter.sent(&record(20));
            assert_eq!(meter.bytes(), 7 + 305 + 25, "{split}");
        }
    }
}
