//! gob and compression, on one message of a snapshot.

use criterion::{Criterion, Throughput};
use serval_protocol::{
    codec::Decoder,
    message::{self, Compression, Message},
};

use crate::{updates, workload};

const UPDATES: usize = 100;

/// A decoder that is ready for messages in `compression`.
fn decoder(compression: Compression) -> Decoder {
    let (mut decoder, mut preamble) = (Decoder::from_server(), Vec::new());
    message::server_preamble(&mut preamble);
    let mut stream = preamble.clone();
    Message::DecoderRestart(compression).encode(&mut stream);
    compression.start_stream(&mut stream);
    compression.compress(&preamble, &mut stream);
    decoder.push(&stream);
    assert_eq!(decoder.next(|_| ()), Ok(Some(())));
    decoder
}

fn decode(decoder: &mut Decoder, bytes: &[u8]) {
    decoder.push(bytes);
    assert_eq!(decoder.next(|message| matches!(message, Message::Updates(_))), Ok(Some(true)));
}

pub fn gob(criterion: &mut Criterion) {
    let (entries, mut plain) = (workload().1, Vec::new());
    let (message, mut group) = (Message::Updates(updates(&entries[..UPDATES])), criterion.benchmark_group("gob"));
    message.encode(&mut plain);
    group.throughput(Throughput::Bytes(plain.len() as u64));
    let (mut out, mut decoder) = (Vec::new(), decoder(Compression::None));
    group.bench_function("encode", |bencher| bencher.iter(|| (out.clear(), message.encode(&mut out))));
    group.bench_function("decode", |bencher| bencher.iter(|| decode(&mut decoder, &plain)));
}

pub fn compression(criterion: &mut Criterion) {
    let (entries, mut plain) = (workload().1, Vec::new());
    Message::Updates(updates(&entries[..UPDATES])).encode(&mut plain);
    for compression in [Compression::Snappy, Compression::Zstd] {
        let (mut group, mut compressed) = (criterion.benchmark_group(compression.name()), Vec::new());
        compression.compress(&plain, &mut compressed);
        group.throughput(Throughput::Bytes(plain.len() as u64));
        let (mut out, mut decoder) = (Vec::new(), decoder(compression));
        group.bench_function("compress", |bencher| {
            bencher.iter(|| (out.clear(), compression.compress(&plain, &mut out)))
        });
        group.bench_function("decompress and decode", |bencher| bencher.iter(|| decode(&mut decoder, &compressed)));
    }
}
