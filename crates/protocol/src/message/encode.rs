//! From messages to gob.
//!
//! gob is stateful only in its type definitions. A preamble defines every type under a fixed id, so each message
//! after it stands alone and one encoding serves every client.

use std::time::Duration;

use serval_report::{Fault, HostQuestion, HostReply};
use serval_scope::FelixNeeds;

use super::{
    AdmissionProof, Message, SyncStatus, Update,
    kinds::{EXTENSION, PACKAGE},
};
use crate::gob::{
    BOOL, BYTES, Cursor, Field, INT, INTERFACE, STRING, TypeId, UINT,
    writer::{self, Definition, Fields},
};

const ENVELOPE: TypeId = 64;
const TIME: TypeId = 65;
const STRINGS: TypeId = 66;
const CLIENT_HELLO: TypeId = 67;
const ACK: TypeId = 68;
const PONG: TypeId = 69;
const SERVER_HELLO: TypeId = 70;
const DECODER_RESTART: TypeId = 71;
const SYNC_STATUS: TypeId = 72;
const PING: TypeId = 73;
const UPDATE: TypeId = 74;
const UPDATES: TypeId = 75;
const KVS: TypeId = 76;
const SKETCH_WANTED: TypeId = 77;
const SKETCH: TypeId = 78;
const RESUMED: TypeId = 79;
const REPORT: TypeId = 80;

const BOTH_TYPES: &[(TypeId, Definition)] =
    &[(ENVELOPE, Definition::Struct(&[(Field::Message, INTERFACE)])), (TIME, Definition::GobEncoder)];

const CLIENT_TYPES: &[(TypeId, Definition)] = &[
    (STRINGS, Definition::Slice(STRING)),
    (
        CLIENT_HELLO,
        Definition::Struct(&[
            (Field::Hostname, STRING),
            (Field::Info, STRING),
            (Field::Version, STRING),
            (Field::SyncerType, STRING),
            (Field::SupportsDecoderRestart, BOOL),
            (Field::SupportedCompressionAlgorithms, STRINGS),
            (Field::SupportsModernPolicyKeys, BOOL),
            (Field::ClientConnID, UINT),
            (Field::ServalStagesResyncs, BOOL),
            (Field::ServalSkipsACK, BOOL),
            (Field::ServalDigest, BYTES),
            (Field::ServalAge, UINT),
            (Field::ServalNeeds, UINT),
            (Field::ServalFlows, BOOL),
        ]),
    ),
    (ACK, Definition::Struct(&[])),
    (
        PONG,
        Definition::Struct(&[
            (Field::PingTimestamp, TIME),
            (Field::PongTimestamp, TIME),
            (Field::ServalPassed, BOOL),
            (Field::ServalFlows, BYTES),
        ]),
    ),
    (SKETCH, Definition::Struct(&[(Field::Symbols, BYTES)])),
    (
        REPORT,
        Definition::Struct(&[
            (Field::Version, STRING),
            (Field::Checked, BOOL),
            (Field::Faults, STRINGS),
            (Field::ServalReport, STRING),
        ]),
    ),
];

const GREETING_TYPES: &[(TypeId, Definition)] = &[
    (
        SERVER_HELLO,
        Definition::Struct(&[
            (Field::Version, STRING),
            (Field::SyncerType, STRING),
            (Field::SupportsNodeResourceUpdates, BOOL),
            (Field::ServerConnID, UINT),
            (Field::ServalExtended, BOOL),
            (Field::ServalAge, UINT),
            (Field::ServalProof, STRING),
        ]),
    ),
    (DECODER_RESTART, Definition::Struct(&[(Field::CompressionAlgorithm, STRING)])),
];

const STREAM_TYPES: &[(TypeId, Definition)] = &[
    (
        SYNC_STATUS,
        Definition::Struct(&[
            (Field::SyncStatus, UINT),
            (Field::ServalRevision, UINT),
            (Field::ServalPolicyRevision, UINT),
            (Field::ServalScoped, BOOL),
        ]),
    ),
    (
        PING,
        Definition::Struct(&[
            (Field::Timestamp, TIME),
            (Field::ServalAge, UINT),
            (Field::ServalProbe, BOOL),
            (Field::ServalProof, STRING),
            (Field::ServalFlows, BYTES),
        ]),
    ),
    (
        UPDATE,
        Definition::Struct(&[
            (Field::Key, STRING),
            (Field::Value, BYTES),
            (Field::Revision, INTERFACE),
            (Field::V3ResourceVersion, STRING),
            (Field::TTL, INT),
            (Field::UpdateType, UINT),
        ]),
    ),
    (UPDATES, Definition::Slice(UPDATE)),
    (KVS, Definition::Struct(&[(Field::KVs, UPDATES)])),
    (SKETCH_WANTED, Definition::Struct(&[(Field::Symbols, UINT)])),
    (RESUMED, Definition::Struct(&[(Field::Removed, BYTES), (Field::ServalDigest, BYTES)])),
];

/// Defines the types that a client sends. It goes once at the start of a stream.
pub fn client_preamble(out: &mut Vec<u8>) {
    preamble(out, &[CLIENT_TYPES]);
}

/// Defines the types that a server sends. It goes once at the start of a stream, and again after each restart.
pub fn server_preamble(out: &mut Vec<u8>) {
    preamble(out, &[GREETING_TYPES, STREAM_TYPES]);
}

/// Defines only a hello and a restart, for a stream that holds nothing else.
pub(crate) fn greeting_preamble() -> Vec<u8> {
    let mut out = Vec::new();
    preamble(&mut out, &[GREETING_TYPES]);
    out
}

fn preamble(out: &mut Vec<u8>, types: &[&[(TypeId, Definition)]]) {
    let types = BOTH_TYPES.iter().chain(types.iter().copied().flatten());
    types.for_each(|(id, definition)| writer::define(out, *id, definition));
}

/// Milliseconds, counted from 1 because gob leaves a zero out.
fn age(age: Option<Duration>) -> u64 {
    age.map_or(0, |age| u64::try_from(age.as_millis()).unwrap_or(u64::MAX).saturating_add(1))
}

fn needs(needs: Option<FelixNeeds>) -> u64 {
    match needs {
        None => 0,
        Some(FelixNeeds::TunnelsOff) => 1,
        Some(FelixNeeds::Unstated) => 2,
        Some(_) => 3,
    }
}

/// A string as [`Update::revision`] holds it.
pub fn string_revision(revision: &str) -> Vec<u8> {
    let mut out = Vec::new();
    writer::bytes(&mut out, b"string");
    writer::int(&mut out, STRING.into());
    writer::delimited(&mut out, |out| {
        out.push(0);
        writer::bytes(out, revision.as_bytes());
    });
    out
}

impl Message<'_> {
    /// Appends this message, for a stream that began with its side's preamble.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let name = self.name();
        match self {
            Self::ClientHello(hello) => envelope(out, name, CLIENT_HELLO, |fields| {
                fields
                    .bytes(&hello.hostname)
                    .bytes(&hello.info)
                    .bytes(&hello.version)
                    .bytes(hello.syncer.name())
                    .uint(hello.supports_decoder_restart)
                    .list(&hello.compression, |out, compression| writer::bytes(out, compression.name().as_bytes()))
                    .uint(hello.supports_modern_policy_keys)
                    .uint(hello.connection_id)
                    .uint(hello.stages_resyncs)
                    .uint(hello.skips_ack)
                    .bytes(
                        hello.held.as_ref().and_then(|held| held.digest.as_ref()).map_or(&[][..], |digest| &digest.0),
                    )
                    .uint(age(hello.held.map(|held| held.age)))
                    .uint(needs(hello.needs))
                    .uint(hello.answers_flows);
            }),
            Self::ServerHello(hello) => envelope(out, name, SERVER_HELLO, |fields| {
                fields
                    .bytes(&hello.version)
                    .bytes(hello.syncer.name())
                    .uint(hello.supports_node_resource_updates)
                    .uint(hello.connection_id)
                    .uint(hello.extended)
                    .uint(age(hello.age))
                    .bytes(hello.proof.as_ref().map_or("", AdmissionProof::as_str));
            }),
            Self::DecoderRestart(with) => envelope(out, name, DECODER_RESTART, |fields| _ = fields.bytes(with.name())),
            Self::Ack => envelope(out, name, ACK, |_| {}),
            Self::SyncStatus(status) => envelope(out, name, SYNC_STATUS, |fields| _ = fields.uint(*status as u64)),
            Self::InSyncAt(revisions) => envelope(out, name, SYNC_STATUS, |fields| {
                fields
                    .uint(SyncStatus::InSync as u64)
                    .uint(revisions.any)
                    .uint(revisions.policies)
                    .uint(revisions.of_scope);
            }),
            Self::Ping { time, age: since } => {
                envelope(out, name, PING, |fields| _ = fields.bytes(time.encode()).uint(age(*since)))
            }
            Self::Pong { ping, pong } => {
                envelope(out, name, PONG, |fields| _ = fields.bytes(ping.encode()).bytes(pong.encode()));
            }
            Self::Updates(updates) => envelope(out, name, KVS, |fields| _ = fields.list(updates, update)),
            Self::SketchWanted(count) => envelope(out, name, SKETCH_WANTED, |fields| _ = fields.uint(*count as u64)),
            Self::Sketch(symbols) => envelope(out, name, SKETCH, |fields| _ = fields.bytes(symbols)),
            Self::Resumed { removed, digest } => envelope(out, name, RESUMED, |fields| {
                fields.bytes(Vec::from_iter(removed.iter().flat_map(|id| id.to_le_bytes()))).bytes(digest.0);
            }),
            Self::Report(report) => envelope(out, name, REPORT, |fields| {
                let faults = Vec::from_iter(report.faults.unwrap_or_default().iter().map(Fault::name));
                fields
                    .bytes(report.felix_version.as_deref().unwrap_or_default())
                    .uint(report.faults.is_some())
                    .list(&faults, |out, name| writer::bytes(out, name.as_bytes()))
                    .bytes(report.details());
            }),
            Self::Question { time, age: since, question: HostQuestion::InForce } => {
                envelope(out, name, PING, |fields| _ = fields.bytes(time.encode()).uint(age(*since)).uint(true))
            }
            Self::Question { time, age: since, question: HostQuestion::Flows(question) } => {
                envelope(out, name, PING, |fields| {
                    fields.bytes(time.encode()).uint(age(*since)).uint(false).bytes("").bytes(question);
                })
            }
            Self::Renewal { time, age: since, proof } => envelope(out, name, PING, |fields| {
                fields.bytes(time.encode()).uint(age(*since)).uint(false).bytes(proof.as_str());
            }),
            Self::Reply { asked, reply: HostReply::InForce } => {
                envelope(out, name, PONG, |fields| _ = fields.bytes(asked.encode()).bytes(asked.encode()).uint(true));
            }
            Self::Reply { asked, reply: HostReply::Flows(page) } => envelope(out, name, PONG, |fields| {
                fields.bytes(asked.encode()).bytes(asked.encode()).uint(false).bytes(page);
            }),
        }
    }
}

/// The updates in what [`Message::encode`] wrote for one or more of them, without their count.
pub(crate) fn encoded_updates(message: &[u8]) -> Option<&[u8]> {
    let mut cursor = Cursor(message);
    // The length, the envelope's type, its field and the name. Then the type, the length, the field and the count.
    (0..3).try_for_each(|_| cursor.uint().map(drop)).and_then(|()| cursor.bytes()).ok()?;
    (0..4).try_for_each(|_| cursor.uint().map(drop)).ok()?;
    // Two structs end after them.
    cursor.0.strip_suffix(&[0, 0])
}

/// Appends a message of `count` updates that are encoded already.
pub(crate) fn enclose_updates(out: &mut Vec<u8>, count: usize, updates: &[u8]) {
    envelope(out, Message::Updates(Vec::new()).name(), KVS, |fields| {
        fields.field(true, |out| {
            writer::uint(out, count as u64);
            out.extend_from_slice(updates);
        });
    });
}

fn envelope(out: &mut Vec<u8>, name: &str, id: TypeId, body: impl FnOnce(&mut Fields<'_>)) {
    let package = if name.starts_with(EXTENSION) { &[] } else { PACKAGE };
    writer::delimited(out, |out| {
        writer::int(out, ENVELOPE.into());
        writer::structure(out, |fields| {
            fields.field(true, |out| {
                writer::uint(out, (package.len() + name.len()) as u64);
                out.extend_from_slice(package);
                out.extend_from_slice(name.as_bytes());
                writer::int(out, id.into());
                writer::delimited(out, |out| writer::structure(out, body));
            });
        });
    });
}

fn update(out: &mut Vec<u8>, update: &Update<'_>) {
    writer::structure(out, |fields| {
        fields
            .bytes(update.key)
            .bytes(update.value)
            .field(!update.revision.is_empty(), |out| out.extend_from_slice(update.revision))
            .bytes(update.v3_resource_version)
            .int(update.ttl_nanos)
            .uint(update.kind as u64);
    });
}
