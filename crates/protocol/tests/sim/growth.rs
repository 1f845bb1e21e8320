//! Resumes that are too far behind for any sketch, against a store that keeps growing.

use serval_protocol::{
    client::{ClientError, ClientSession},
    limits::{FIRST_SKETCH_SYMBOLS, MAX_SKETCHES, STORE_BYTES_PER_SYMBOL},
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
            host.read(|sink| gateway.pump_into(client, 1 << 16, sink));
        }
        gateway.feed(client, &mut host);
        host.flush();
        assert_eq!((&gateway.clients[client].closed, &gateway.clients[client].error), (&None, &None), "{megabytes} MB");
        assert_eq!(host.publisher.digest(), gateway.publisher.digest());
    }
}

#[test]
fn a_host_that_is_asked_for_sketches_without_end_comes_back_for_a_snapshot() {
    let mut host = holding(&ballast(1));
    host.publisher.begin_resync();
    let now = host.now;
    let mut session = ClientSession::new(ClientHello { held: host.publisher.held(now.instant), ..agent() }, None, now);
    let mut stream = Vec::new();
    message::server_preamble(&mut stream);
    let greeting = ServerHello { supports_node_resource_updates: true, extended: true, ..ServerHello::default() };
    Message::ServerHello(greeting).encode(&mut stream);
    for _ in 0..MAX_SKETCHES {
        Message::SketchWanted(FIRST_SKETCH_SYMBOLS).encode(&mut stream);
    }
    assert_eq!(host.read(|sink| session.receive(&mut stream, now, sink)), Ok(()));

    stream.clear();
    Message::SketchWanted(FIRST_SKETCH_SYMBOLS).encode(&mut stream);
    assert_eq!(host.read(|sink| session.receive(&mut stream, now, sink)), Err(ClientError::EndlessResume));
    assert_eq!(host.publisher.held(now.instant).unwrap().digest, None);
}
