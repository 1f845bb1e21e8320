//! A resume's messages, with any content, at the end that receives each.

#![no_main]

use std::time::{Duration, Instant, SystemTime};

use serval_protocol::{
    Entry, Now,
    client::ClientSession,
    content::{ContentSummary, Digest, SYMBOL_BYTES},
    feed::{Publisher, Reception},
    message::{self, ClientHello, Message, ServerHello, SyncStatus, SyncerType, Update},
};

/// Keys and values of one byte each. A value of zero deletes.
type Pairs = Vec<([u8; 1], [u8; 1])>;

fn updates(pairs: &Pairs) -> Vec<Update<'_>> {
    pairs
        .iter()
        .map(|(key, value)| Update { key, value: &value[..usize::from(value[0] != 0)], ..Update::default() })
        .collect()
}

fn holding(pairs: &Pairs, now: Now) -> Publisher {
    let mut publisher = Publisher::default();
    publisher.begin_resync();
    publisher.apply(&updates(pairs)).and_then(|()| publisher.complete_resync(now)).expect("it is small");
    publisher.flush(now.instant);
    publisher
}

libfuzzer_sys::fuzz_target!(|input: (Pairs, Pairs, Pairs, u8, Option<[u8; 32]>, &[u8])| {
    let (ours, theirs, extra, symbols, wrong_digest, noise) = input;
    let now = Now { instant: Instant::now(), wall: SystemTime::UNIX_EPOCH + Duration::from_secs(1) };
    let (gateway, mut host) = (holding(&ours, now), holding(&theirs, now));
    let [gateways, hosts]: [&ContentSummary; 2] = [&gateway, &host].map(|side| side.summary().expect("it is complete"));

    // The gateway's end: whatever comes, it finds no more entries than there were symbols.
    let mut sketch = hosts.sketch(symbols.into());
    sketch.iter_mut().zip(noise).for_each(|(byte, noise)| *byte ^= noise);
    let _ = gateways.difference_from(noise);
    let Ok(difference) = gateways.difference_from(&sketch) else { return };
    assert!(difference.added.len() + difference.removed.len() <= sketch.len() / SYMBOL_BYTES);

    // The host's end: it ends with the gateway's content or with its own, and never with a third.
    let (before, digest) = (host.digest(), wrong_digest.map_or(gateways.digest(), Digest));
    let added = difference.added.iter().map(|entry: &Entry| entry.as_update(message::UpdateType::New));
    let mut stream = Vec::new();
    message::server_preamble(&mut stream);
    for message in [
        Message::ServerHello(ServerHello { supports_node_resource_updates: true, ..ServerHello::default() }),
        Message::SketchWanted(symbols.into()),
        Message::Updates(added.chain(updates(&extra)).collect()),
        Message::Resumed { removed: difference.removed.clone(), digest },
        Message::SyncStatus(SyncStatus::InSync),
    ] {
        message.encode(&mut stream);
    }
    let hello = ClientHello { held: host.held(now.instant), ..ClientHello::agent("", "", SyncerType::Felix) };
    host.begin_resync();
    let outcome = ClientSession::new(hello, None, now).receive(&mut stream, now, &mut Reception::new(&mut host, now));
    host.flush(now.instant);
    assert_eq!(host.digest(), if outcome.is_ok() { Some(digest) } else { before });
    assert!(outcome.is_ok() || wrong_digest.is_some() || !extra.is_empty() || !noise.is_empty());
});
