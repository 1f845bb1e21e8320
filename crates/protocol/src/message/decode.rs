//! From gob values to messages.

use std::time::Duration;

use serval_report::{Fault, Faults, HostQuestion, HostReply, HostReport};
use serval_scope::FelixNeeds;

use super::{
    AdmissionProof, ClientHello, Compression, HeldView, Message, Revisions, ServerHello, SyncStatus, SyncerType,
    Timestamp, Update, UpdateType,
    kinds::{EXTENSION, PACKAGE},
};
use crate::{
    WireError,
    digest::Digest,
    gob::{Field, Reader, Stop, TypeId},
    limits::{MAX_LIST, MAX_SKETCH_SYMBOLS, MAX_UPDATES_PER_MESSAGE},
    text::text,
};

/// Reads an `Envelope`.
pub(crate) fn decode<'a>(reader: &mut Reader<'a, '_>, id: TypeId) -> Result<Message<'a>, Stop> {
    let message = one_field(reader, id, Field::Message, |reader, id| {
        reader.interface(id)?.map(|(name, id)| concrete(reader, name, id)).transpose()
    })?;
    message.ok_or(Stop::Bad(WireError::Gob("an envelope is empty")))
}

fn concrete<'a>(reader: &mut Reader<'a, '_>, name: &[u8], id: TypeId) -> Result<Message<'a>, Stop> {
    Ok(match name.strip_prefix(PACKAGE).unwrap_or_default() {
        b"MsgKVs" => Message::Updates(one_field(reader, id, Field::KVs, |reader, id| {
            reader.list(id, MAX_UPDATES_PER_MESSAGE, update)
        })?),
        b"MsgPing" => ping(reader, id)?,
        b"MsgPong" => pong(reader, id)?,
        b"MsgClientHello" => Message::ClientHello(client_hello(reader, id)?),
        b"MsgServerHello" => Message::ServerHello(server_hello(reader, id)?),
        b"MsgDecoderRestart" => {
            let name = one_field(reader, id, Field::CompressionAlgorithm, Reader::string)?;
            Message::DecoderRestart(Compression::named(name).ok_or_else(|| WireError::unknown("compression", name))?)
        }
        b"MsgACK" => reader.fields(id, |reader, _, id| reader.skip(id)).map(|()| Message::Ack)?,
        b"MsgSyncStatus" => status(reader, id)?,
        _ => extension(reader, name, id)?,
    })
}

fn extension<'a>(reader: &mut Reader<'a, '_>, name: &[u8], id: TypeId) -> Result<Message<'a>, Stop> {
    Ok(match name.strip_prefix(EXTENSION.as_bytes()).unwrap_or_default() {
        b"SketchWanted" => match one_field(reader, id, Field::Symbols, Reader::uint)?.try_into() {
            Ok(symbols @ ..=MAX_SKETCH_SYMBOLS) => Message::SketchWanted(symbols),
            _ => return Err(WireError::TooLarge { what: "a sketch's length", limit: MAX_SKETCH_SYMBOLS }.into()),
        },
        b"Sketch" => Message::Sketch(one_field(reader, id, Field::Symbols, Reader::bytes)?),
        b"Resumed" => resumed(reader, id)?,
        b"FelixVersion" => report(reader, id)?,
        _ => return Err(WireError::unknown("message", name).into()),
    })
}

/// Reads a struct of which only `wanted` matters.
fn one_field<'a, 't, T: Default>(
    reader: &mut Reader<'a, 't>,
    id: TypeId,
    wanted: Field,
    mut read: impl FnMut(&mut Reader<'a, 't>, TypeId) -> Result<T, Stop>,
) -> Result<T, Stop> {
    let mut value = T::default();
    reader.fields(
        id,
        |reader, field, id| {
            if field == wanted { read(reader, id).map(|read| value = read) } else { reader.skip(id) }
        },
    )?;
    Ok(value)
}

fn time(reader: &mut Reader<'_, '_>, id: TypeId) -> Result<Timestamp, Stop> {
    Ok(Timestamp::decode(reader.opaque(id)?)?)
}

/// Capped at a century, so that no clock arithmetic overflows.
fn age(reader: &mut Reader<'_, '_>, id: TypeId) -> Result<Option<Duration>, Stop> {
    Ok(reader.uint(id)?.checked_sub(1).map(|millis| Duration::from_millis(millis.min(100 * 365 * 86_400_000))))
}

fn digest(bytes: &[u8]) -> Result<Digest, WireError> {
    bytes.try_into().map(Digest).map_err(|_| WireError::Resume("a digest is not 32 bytes long"))
}

fn resumed(reader: &mut Reader<'_, '_>, id: TypeId) -> Result<Message<'static>, Stop> {
    let (mut removed, mut after): (&[u8], &[u8]) = Default::default();
    reader.fields(id, |reader, field, id| match field {
        Field::Removed => reader.bytes(id).map(|bytes| removed = bytes),
        Field::ServalDigest => reader.bytes(id).map(|bytes| after = bytes),
        _ => reader.skip(id),
    })?;
    let (ids, []) = removed.as_chunks() else { return Err(WireError::Resume("an id is cut short").into()) };
    if ids.len() > MAX_SKETCH_SYMBOLS {
        return Err(WireError::TooLarge { what: "a list of ids", limit: MAX_SKETCH_SYMBOLS }.into());
    }
    Ok(Message::Resumed { removed: ids.iter().copied().map(u64::from_le_bytes).collect(), digest: digest(after)? })
}

fn report(reader: &mut Reader<'_, '_>, id: TypeId) -> Result<Message<'static>, Stop> {
    let mut felix_version = None;
    let mut is_checked = false;
    let mut faults = Faults::default();
    let mut details: &[u8] = &[];
    reader.fields(id, |reader, field, id| {
        match field {
            Field::Version => felix_version = Some(text(reader.string(id)?)),
            Field::Checked => is_checked = reader.bool(id)?,
            Field::Faults => {
                faults = reader.list(id, MAX_LIST, Reader::string)?.into_iter().map(Fault::named).collect()
            }
            Field::ServalReport => details = reader.string(id)?,
            _ => reader.skip(id)?,
        }
        Ok(())
    })?;
    let faults = is_checked.then_some(faults);
    Ok(Message::Report(HostReport { felix_version, faults, ..HostReport::from_details(details) }.into()))
}

fn status(reader: &mut Reader<'_, '_>, id: TypeId) -> Result<Message<'static>, Stop> {
    let mut status = 0;
    let mut revisions = Revisions::default();
    reader.fields(id, |reader, field, id| match field {
        Field::SyncStatus => reader.uint(id).map(|number| status = number),
        Field::ServalRevision => reader.uint(id).map(|number| revisions.any = number),
        Field::ServalPolicyRevision => reader.uint(id).map(|number| revisions.policies = number),
        Field::ServalScoped => reader.bool(id).map(|is_scoped| revisions.of_scope = is_scoped),
        _ => reader.skip(id),
    })?;
    Ok(match status {
        0 => Message::SyncStatus(SyncStatus::WaitForDatastore),
        1 => Message::SyncStatus(SyncStatus::ResyncInProgress),
        2 if revisions.any == 0 && !revisions.of_scope => Message::SyncStatus(SyncStatus::InSync),
        2 => Message::InSyncAt(revisions),
        other => return Err(WireError::unknown("sync status", other.to_string().as_bytes()).into()),
    })
}

fn ping(reader: &mut Reader<'_, '_>, id: TypeId) -> Result<Message<'static>, Stop> {
    let (mut sent, mut since, mut question, mut proof) = Default::default();
    reader.fields(id, |reader, field, id| match field {
        Field::ServalProbe => reader.bool(id).map(|is_so| question = is_so.then_some(HostQuestion::InForce)),
        Field::ServalFlows => reader.bytes(id).map(|bytes| question = Some(HostQuestion::Flows(bytes.into()))),
        Field::ServalProof => reader.string(id).map(|bytes| proof = AdmissionProof::new(bytes)),
        Field::Timestamp => time(reader, id).map(|time| sent = time),
        Field::ServalAge => age(reader, id).map(|age| since = age),
        _ => reader.skip(id),
    })?;
    Ok(match (question, proof) {
        (Some(question), _) => Message::Question { time: sent, age: since, question },
        (None, Some(proof)) => Message::Renewal { time: sent, age: since, proof },
        (None, None) => Message::Ping { time: sent, age: since },
    })
}

fn pong(reader: &mut Reader<'_, '_>, id: TypeId) -> Result<Message<'static>, Stop> {
    let (mut ping, mut pong, mut reply) = Default::default();
    reader.fields(id, |reader, field, id| match field {
        Field::ServalPassed => reader.bool(id).map(|is_so| reply = is_so.then_some(HostReply::InForce)),
        Field::ServalFlows => reader.bytes(id).map(|page| reply = Some(HostReply::Flows(page.to_vec()))),
        Field::PingTimestamp => time(reader, id).map(|time| ping = time),
        Field::PongTimestamp => time(reader, id).map(|time| pong = time),
        _ => reader.skip(id),
    })?;
    Ok(reply.map_or(Message::Pong { ping, pong }, |reply| Message::Reply { asked: ping, reply }))
}

fn update<'a>(reader: &mut Reader<'a, '_>, id: TypeId) -> Result<Update<'a>, Stop> {
    let mut update = Update::default();
    reader.fields(id, |reader, field, id| {
        match field {
            Field::Key => update.key = reader.string(id)?,
            Field::Value => update.value = reader.bytes(id)?,
            Field::Revision => update.revision = reader.portable_interface(id)?,
            Field::V3ResourceVersion => update.v3_resource_version = reader.string(id)?,
            Field::TTL => update.ttl_nanos = reader.int(id)?,
            Field::UpdateType => {
                update.kind = match reader.uint(id)? {
                    1 => UpdateType::New,
                    2 => UpdateType::Updated,
                    3 => UpdateType::Deleted,
                    _ => UpdateType::Unknown,
                }
            }
            _ => reader.skip(id)?,
        }
        Ok(())
    })?;
    Ok(update)
}

fn client_hello(reader: &mut Reader<'_, '_>, id: TypeId) -> Result<ClientHello, Stop> {
    let (mut hello, mut held, mut since) = (ClientHello::default(), None, None);
    reader.fields(id, |reader, field, id| {
        match field {
            Field::Hostname => hello.hostname = text(reader.string(id)?),
            Field::Info => hello.info = text(reader.string(id)?),
            Field::Version => hello.version = text(reader.string(id)?),
            Field::SyncerType => hello.syncer = SyncerType::named(reader.string(id)?)?,
            Field::SupportsDecoderRestart => hello.supports_decoder_restart = reader.bool(id)?,
            Field::SupportedCompressionAlgorithms => {
                let names = reader.list(id, MAX_LIST, Reader::string)?;
                hello.compression = names.into_iter().filter_map(Compression::named).collect();
            }
            Field::SupportsModernPolicyKeys => hello.supports_modern_policy_keys = reader.bool(id)?,
            Field::ClientConnID => hello.connection_id = reader.uint(id)?,
            Field::ServalStagesResyncs => hello.stages_resyncs = reader.bool(id)?,
            Field::ServalSkipsACK => hello.skips_ack = reader.bool(id)?,
            Field::ServalNeeds => hello.needs = needs(reader.uint(id)?),
            Field::ServalFlows => hello.answers_flows = reader.bool(id)?,
            Field::ServalDigest => held = Some(digest(reader.bytes(id)?)?),
            Field::ServalAge => since = age(reader, id)?,
            _ => reader.skip(id)?,
        }
        Ok(())
    })?;
    hello.held = since.map(|age| HeldView { digest: held, age });
    Ok(hello)
}

/// A number that is not known here gets the most that a host may claim.
fn needs(number: u64) -> Option<FelixNeeds> {
    match number {
        0 => None,
        1 => Some(FelixNeeds::TunnelsOff),
        2 => Some(FelixNeeds::Unstated),
        _ => Some(FelixNeeds::Nodes),
    }
}

fn server_hello(reader: &mut Reader<'_, '_>, id: TypeId) -> Result<ServerHello, Stop> {
    let mut hello = ServerHello::default();
    reader.fields(id, |reader, field, id| {
        match field {
            Field::Version => hello.version = text(reader.string(id)?),
            Field::SyncerType => hello.syncer = SyncerType::named(reader.string(id)?)?,
            Field::SupportsNodeResourceUpdates => hello.supports_node_resource_updates = reader.bool(id)?,
            Field::ServerConnID => hello.connection_id = reader.uint(id)?,
            Field::ServalExtended => hello.extended = reader.bool(id)?,
            Field::ServalAge => hello.age = age(reader, id)?,
            Field::ServalProof => hello.proof = AdmissionProof::new(reader.string(id)?),
            _ => reader.skip(id)?,
        }
        Ok(())
    })?;
    Ok(hello)
}
