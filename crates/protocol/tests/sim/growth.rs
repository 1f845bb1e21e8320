//! Resumes that are too far behind for any sketch, against a store that keeps growing.

use serval_protocol::{
    client::ClientSession,
    content::SYMBOL_BYTES,
    limits::{FIRST_SKETCH_SYMBOLS, MAX_CLIENT_BYTES_PER_PING, SKETCH_GROWTH, STORE_BYTES_PER_SYMBOL},
    message::{self, ClientHello, Message, ServerHello},
    websocket::Transport::WebSocket,
};

use crate::{
    resume::holding,
    rig::{Content, agent},
};

const MISSED_KEYS: usize = 5000;

fn ballast(megabytes: usize) -> Content {
    (0..megabytes * 10).map(|number| (format!("/ballast/{number}"), "v".repeat(100_000))).collect()
}

#[test]
fn a_host_that_is_far_behind_a_growing_store_gets_a_snapshot_on_its_first_connection() {
    for megabytes in [5, 18] {
        let mut content = ballast(megabytes);
        let mut host = holding(&content);
        content.extend((0..MISSED_KEYS).map(|number| (format!("/missed/{number}"), "1".to_owned())));
        let mut gateway = holding(&Content::new());
        gateway.upstream(&Vec::from_iter(content.iter().map(|(key, value)| (&**key, &**value))));

        host.publisher.begin_resync();
        let client = gateway.join(ClientHello { held: host.publisher.held(host.now.instant), ..agent() }, WebSocket);
        for round_trip in 0..60 {
            gateway.upstream(&[(&format!("/grown/{round_trip}"), &"v".repeat(STORE_BYTES_PER_SYMBOL))]);
            gateway.settle_hub();
            gateway.pump_into(client, 1 << 16, &mut host.publisher);
        }
        gateway.feed(client, &mut host);
        host.flush();
        assert_eq!((&gateway.clients[client].closed, &gateway.clients[client].error), (&None, &None), "{megabytes} MB");
        assert_eq!(host.publisher.digest(), gateway.publisher.digest());
    }
}

/// An older gateway asks again whenever its longest sketch has grown, and would never come to a snapshot.
#[test]
fn a_host_that_is_asked_for_ever_longer_sketches_comes_back_for_a_snapshot() {
    for first_ceiling in [1200, 3072, 4400] {
        let mut host = holding(&ballast(1));
        host.publisher.begin_resync();
        let hello = ClientHello { held: host.publisher.held(host.now.instant), ..agent() };
        let (mut session, mut stream) = (ClientSession::new(hello, None, host.now), Vec::new());
        message::server_preamble(&mut stream);
        let greeting = ServerHello { supports_node_resource_updates: true, extended: true, ..ServerHello::default() };
        Message::ServerHello(greeting).encode(&mut stream);

        let (mut asked, mut sent) = (0, 0);
        while session.receive(&mut stream, host.now, &mut host.publisher).is_ok() {
            sent += asked * SYMBOL_BYTES;
            assert!(sent < MAX_CLIENT_BYTES_PER_PING, "the gateway would close it as a flood");
            asked = (asked * SKETCH_GROWTH).clamp(FIRST_SKETCH_SYMBOLS, first_ceiling.max(asked + 1));
            stream.clear();
            Message::SketchWanted(asked).encode(&mut stream);
        }
        assert!(asked > first_ceiling, "it gave up before the longest sketch");
        assert_eq!(host.publisher.held(host.now.instant).unwrap().digest, None);
    }
}
