//! The decoders against recordings of real Calico, and against damage.

use std::fmt::Write;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serval_protocol::{
    WireError,
    codec::Decoder,
    limits::{MAX_GOB_DEPTH, MAX_GOB_FIELDS, MAX_GOB_TYPES, MAX_UPDATES_PER_MESSAGE},
    message::{self, Compression, Message, SyncerType, Update},
    websocket::{self, Deframer, FrameEvent},
};

const VERSIONS: [&str; 2] = ["3.30", "3.32"];

fn recording(version: &str, name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/data/{version}-{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn decode<'a>(
    mut decoder: Decoder,
    parts: impl IntoIterator<Item = &'a [u8]>,
    mut handle: impl FnMut(Message<'_>),
) -> Result<(), WireError> {
    for part in parts {
        decoder.push(part);
        while decoder.next(&mut handle)?.is_some() {}
    }
    Ok(())
}

/// Every way to cut a stream in two, and then the stream byte by byte.
fn splits(stream: &[u8]) -> impl Iterator<Item = Vec<&[u8]>> {
    (0..=stream.len()).map(|at| vec![&stream[..at], &stream[at..]]).chain([stream.chunks(1).collect()])
}

#[test]
fn typhas_stream_decodes_as_go_decodes_it_at_every_split() {
    for version in VERSIONS {
        let (stream, expected) =
            (recording(version, "typha.bin"), String::from_utf8(recording(version, "typha.txt")).unwrap());
        assert!(expected.contains("status 2") && expected.contains("\n3 /calico/v1/policy/"));
        for parts in splits(&stream) {
            let (mut listing, mut restarts, mut pings, mut revisions) = (String::new(), 0, 0, 0);
            let decoded = decode(Decoder::from_server(), parts, |message| match message {
                Message::Updates(updates) => updates.iter().for_each(|update| {
                    let [key, value] = [update.key, update.value].map(String::from_utf8_lossy);
                    writeln!(listing, "{} {key} {value}", update.kind as u8).unwrap();
                    revisions += usize::from(update.own_revision().is_some());
                }),
                Message::SyncStatus(status) => writeln!(listing, "status {}", status as u8).unwrap(),
                Message::DecoderRestart(Compression::Snappy) => restarts += 1,
                Message::Ping { .. } => pings += 1,
                Message::ServerHello(hello) => {
                    assert!(hello.version.contains(version) && hello.supports_node_resource_updates)
                }
                other => panic!("{other:?}"),
            });
            assert_eq!((decoded, &listing, restarts), (Ok(()), &expected, 2));
            assert!(pings > 0 && revisions > 0);
        }
    }
}

#[test]
fn felixs_stream_decodes_at_every_split() {
    for version in VERSIONS {
        for parts in splits(&recording(version, "felix.bin")) {
            let mut names = Vec::new();
            let decoded = decode(Decoder::from_client(), parts, |message| {
                names.push(message.name());
                if let Message::ClientHello(hello) = message {
                    assert_eq!(
                        (&*hello.hostname, hello.syncer, hello.is_redial()),
                        ("metal-0", SyncerType::Felix, false)
                    );
                    assert_eq!((hello.supports_decoder_restart, hello.compression), (true, vec![Compression::Snappy]));
                    assert_eq!(hello.supports_modern_policy_keys, version == "3.32");
                }
            });
            assert_eq!((decoded, &names[..4]), (Ok(()), &["MsgClientHello", "MsgACK", "MsgACK", "MsgPong"][..]));
        }
    }
}

#[test]
fn masked_frames_come_out_whole_at_every_split() {
    let (payload, mut stream) = ((0..=255).cycle().take(700).collect::<Vec<u8>>(), Vec::new());
    [&payload[..3], &[], &payload[3..]]
        .iter()
        .for_each(|part| websocket::binary(&mut stream, part, Some([1, 2, 3, 4])));
    for parts in splits(&stream) {
        let (mut deframer, mut received) = (Deframer::from_client(), Vec::new());
        for part in parts {
            let fed = deframer.feed(&mut part.to_vec(), |event| match event {
                FrameEvent::Data(data) => {
                    received.extend_from_slice(data);
                    Ok(())
                }
                other => panic!("{other:?}"),
            });
            assert_eq!(fed, Ok::<(), WireError>(()));
        }
        assert_eq!(received, payload);
    }
}

#[test]
fn damage_is_an_error_and_never_a_panic() {
    let mut plain = Vec::new();
    message::server_preamble(&mut plain);
    let revision = message::string_revision("7");
    Message::Updates(vec![Update { key: b"k", value: b"v", revision: &revision, ..Update::default() }; 3])
        .encode(&mut plain);
    let mut framed = Vec::new();
    plain.chunks(20).for_each(|part| websocket::binary(&mut framed, part, Some([1, 2, 3, 4])));
    let streams = [recording("3.32", "felix.bin"), recording("3.32", "typha.bin"), plain, framed];

    let (mut rng, mut errors) = (StdRng::seed_from_u64(1), 0);
    for round in 0..20_000 {
        let mut stream = streams[round % streams.len()].clone();
        for _ in 0..rng.random_range(1..4) {
            let at = rng.random_range(0..stream.len());
            stream[at] = [rng.random(), 0, 1, 0xf8, 0xff][rng.random_range(0..5)];
        }
        let _ = Deframer::from_client().feed(&mut stream.clone(), |_| Ok::<(), WireError>(()));
        errors +=
            usize::from(decode(Decoder::from_server(), stream.chunks(rng.random_range(1..2000)), |_| {}).is_err());
    }
    assert!(errors > 10_000, "only {errors} were noticed");
}

#[track_caller]
fn limit_hit_by(stream: &[u8]) -> usize {
    match decode(Decoder::from_server(), [stream], |_| {}) {
        Err(WireError::TooLarge { limit, .. }) => limit,
        other => panic!("{other:?}"),
    }
}

/// A message that defines type `id`, from 65 to 255, as a struct whose fields are all of type 65.
fn struct_definition(id: u16, fields: u8) -> Vec<u8> {
    let [high, low] = (id * 2 - 1).to_be_bytes();
    let body =
        [&[0xfe, high, low, 3, 2, fields][..], &[1, 1, b'F', 1, 0xff, 130, 0].repeat(fields.into()), &[0, 0]].concat();
    [&[0xfe][..], &(body.len() as u16).to_be_bytes(), &body].concat()
}

#[test]
fn each_limit_holds() {
    assert_eq!(limit_hit_by(&(65..200).flat_map(|id| struct_definition(id, 1)).collect::<Vec<_>>()), MAX_GOB_TYPES);
    assert_eq!(limit_hit_by(&struct_definition(65, 100)), MAX_GOB_FIELDS);
    let nested = [struct_definition(65, 1), vec![102, 0xff, 130], vec![1; 100]].concat();
    assert_eq!(limit_hit_by(&nested), MAX_GOB_DEPTH);

    let mut stream = Vec::new();
    message::server_preamble(&mut stream);
    let mut many = stream.clone();
    Message::Updates(vec![Update::default(); MAX_UPDATES_PER_MESSAGE + 1]).encode(&mut many);
    assert_eq!(limit_hit_by(&many), MAX_UPDATES_PER_MESSAGE);

    // A snappy block that claims to hold 4 GiB.
    Message::DecoderRestart(Compression::Snappy).encode(&mut stream);
    Compression::Snappy.start_stream(&mut stream);
    stream.extend(b"\x00\x09\x00\x00crc.\xff\xff\xff\xff\x0f");
    assert_eq!(limit_hit_by(&stream), 65_536);
}

#[test]
fn a_block_that_would_expand_past_its_limit_is_refused_before_it_does() {
    let zeroes = vec![0; 1 << 20];
    let bombs =
        [(0, snap::raw::Encoder::new().compress_vec(&zeroes).unwrap()), (2, zstd::bulk::compress(&zeroes, 3).unwrap())];
    for (kind, bomb) in bombs {
        let mut stream = Vec::new();
        message::server_preamble(&mut stream);
        Message::DecoderRestart(Compression::Zstd).encode(&mut stream);
        Compression::Zstd.start_stream(&mut stream);
        stream.push(kind);
        stream.extend(&(bomb.len() as u32 + 4).to_le_bytes()[..3]);
        let refusal = decode(Decoder::from_server(), [&stream[..], b"csum", &bomb], |_| {});
        assert_eq!(refusal, Err(WireError::TooLarge { what: "a compressed block's size", limit: 65_536 }));
    }
}
