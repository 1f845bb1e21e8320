//! What a well-behaved host sees.

use std::io::Write;

use rustix::process::Signal;
use serval_protocol::{
    client::ClientSession,
    message::{ClientHello, SyncerType},
};
use serval_tests::{
    gateway::{Gateway, Setup, TOKEN},
    host::{Host, felix, old_felix},
    http,
    process::eventually,
};
use serval_tls::Verifier;
use tungstenite::{
    Message,
    protocol::frame::{
        Frame,
        coding::{Data, OpCode},
    },
};

crate::on_each_driver!(
    every_kind_of_client_converges_from_one_upstream_connection,
    nobody_is_ready_or_in_sync_before_typha_is,
    the_loss_of_typha_closes_nothing_and_a_cut_resync_leaves_no_trace,
    other_syncers_open_their_upstream_on_first_use,
    a_stalled_host_delays_nobody_and_gets_its_backlog_merged,
    an_old_felix_is_served_by_an_old_typha_and_refused_by_name_behind_a_new_one,
    websocket_and_tls_features_leave_the_stream_intact,
    a_hello_in_the_same_packet_as_the_upgrade_is_not_lost,
    a_client_that_knows_it_reached_a_gateway_is_refused_without_its_hello_being_read,
    sigterm_fails_readiness_and_closes_streams_at_a_pace,
);

pub fn direct(gateway: &Gateway, hello: ClientHello) -> Host {
    let keys = gateway.setup.pki.issue("typha-client", &[]).unwrap().keys;
    Host::on(http::connect(gateway.direct.unwrap(), gateway.setup.pki.bundle().unwrap(), Some(&keys)), hello)
}

fn every_kind_of_client_converges_from_one_upstream_connection(setup: Setup) {
    let (gateway, large) = (setup.with_direct().start(), "large value ".repeat(100_000));
    let link = gateway.typha().serve(&[("/a", "1"), ("/large", &large), ("/invalid", "")]);
    assert!(link.hello.supports_modern_policy_keys);
    let uncompressed = ClientHello { supports_decoder_restart: false, ..felix() };
    let mut hosts: Vec<Host> = [felix(), uncompressed]
        .into_iter()
        .flat_map(|hello| [Host::through_tunnel(gateway.connect(), TOKEN, hello.clone()), direct(&gateway, hello)])
        .collect();
    hosts.iter_mut().for_each(|host| host.converge(&[("/a", "1"), ("/large", &large)]));

    link.send(&[("/a", "2"), ("/large", ""), ("/b", "1")]);
    hosts.iter_mut().for_each(|host| host.converge(&[("/a", "2"), ("/b", "1")]));
    assert_eq!(
        [r#"streams{listener="tunnel""#, r#"streams{listener="direct""#].map(|name| gateway.metric(name)),
        [2, 2]
    );
    assert_eq!(gateway.metric("catchups_built_total"), 2, "one snapshot for each compression");
    assert!(!gateway.typha().has_caller());

    drop(hosts);
    gateway.wait_for_metric(r#"streams_closed_total{reason="client_closed""#, 4);
    gateway.wait_for_metric("connections", 0);
    assert_eq!(gateway.metric("streams"), 0);
}

fn nobody_is_ready_or_in_sync_before_typha_is(setup: Setup) {
    let gateway = setup.set("PING_INTERVAL", "100ms").start();
    let (link, mut host) = (gateway.typha().accept(), gateway.host());
    link.send(&[("/a", "1")]);
    gateway.wait_for_metric("updates_received_total", 1);
    host.read_until(|_| gateway.metric("ping_seconds_count") >= 3);
    assert!(host.session.server_hello().is_some() && host.view.updates.is_empty() && !host.view.in_sync);
    assert!(!gateway.is_ready());

    link.in_sync();
    host.converge(&[("/a", "1")]);
    eventually("the gateway is ready", || gateway.is_ready());
}

fn the_loss_of_typha_closes_nothing_and_a_cut_resync_leaves_no_trace(setup: Setup) {
    let own = "/calico/v1/host/h/endpoint/e";
    let (gateway, before) = (setup.start(), [(own, "1"), ("/gone", "1"), ("/same", "1")]);
    let (link, mut host) = (gateway.typha().serve(&before), gateway.host());
    host.converge(&before);
    drop(link);

    let cut = gateway.typha().accept();
    cut.send(&[("/stray", "1")]);
    cut.write(b"\x03garbage");
    gateway.wait_for_metric("upstream_failures_total", 2);
    assert!(gateway.is_ready() && gateway.metric("upstream_in_sync") == 0);
    gateway.host().converge(&before);

    let after = [(own, "2"), ("/new", "1"), ("/same", "1")];
    let _link = gateway.typha().serve(&after);
    host.converge(&after);
    assert_eq!(host.view.updates[before.len()..], ["/new", own, "/gone"]);
}

fn other_syncers_open_their_upstream_on_first_use(setup: Setup) {
    let gateway = setup.start();
    let _felix = gateway.typha().serve(&[("/felix", "1")]);
    for syncer in [SyncerType::Bgp, SyncerType::TunnelIpAllocation, SyncerType::NodeStatus] {
        gateway.host().converge(&[("/felix", "1")]);
        assert!(!gateway.typha().has_caller());
        let mut host = Host::through_tunnel(gateway.connect(), TOKEN, ClientHello { syncer, ..felix() });
        let link = gateway.typha().serve(&[(syncer.name(), "1")]);
        assert_eq!(link.hello.syncer, syncer);
        host.converge(&[(syncer.name(), "1")]);
        std::mem::forget(link);
    }
}

fn a_stalled_host_delays_nobody_and_gets_its_backlog_merged(setup: Setup) {
    let gateway = setup.set("THREADS", "1").set("PONG_TIMEOUT", "10m").start();
    let link = gateway.typha().serve(&[]);
    let mut stalled = Host::through_tunnel(gateway.connect(), TOKEN, ClientHello { compression: vec![], ..felix() });
    let mut reader = gateway.host();
    [&mut stalled, &mut reader].into_iter().for_each(|host| host.converge(&[]));

    // Twice what the log keeps.
    let value = |round: usize| format!("{round:08}").repeat(32 * 1024);
    for round in 0..128 {
        link.send(&[("/key", &value(round))]);
        reader.converge(&[("/key", &value(round))]);
    }
    stalled.converge(&[("/key", &value(127))]);
    assert!(stalled.view.updates.len() < 64, "{} updates", stalled.view.updates.len());
    assert_eq!(gateway.metric(r#"catchups_built_total{syncer="felix",kind="backlog""#), 1);
}

fn an_old_felix_is_served_by_an_old_typha_and_refused_by_name_behind_a_new_one(setup: Setup) {
    let gateway = setup.start();
    let legacy = [("/calico/v1/Ready", "true"), ("/calico/v1/policy/tier/default/policy/p", "{}")];
    let link = gateway.typha().serve(&legacy);
    let (mut old, mut new) = (Host::through_tunnel(gateway.connect(), TOKEN, old_felix()), gateway.host());
    [&mut old, &mut new].into_iter().for_each(|host| host.converge(&legacy));
    assert_eq!(gateway.metric(r#"streams{listener="tunnel",client="legacy""#), 1);

    drop(link);
    let _link = gateway.typha().serve(&[legacy[0], ("/calico/v1/policy/GlobalNetworkPolicy//p", "{}")]);
    new.converge(&[("/calico/v1/Ready", "false"), legacy[1]]);
    assert!(old.end().contains("upgrade Felix to Calico 3.32") && old.view.updates.len() == legacy.len());

    let mut again = Host::through_tunnel(gateway.connect(), TOKEN, old_felix());
    assert!(again.end().contains("upgrade Felix") && again.session.server_hello().is_none());
    gateway.wait_for_metric(r#"streams_closed_total{reason="old_client""#, 2);
    gateway.process.wait_for_output(r#"host="test-host""#).unwrap();
}

fn hello_bytes() -> Vec<u8> {
    let now = serval_protocol::Now { instant: std::time::Instant::now(), wall: std::time::SystemTime::now() };
    ClientSession::new(ClientHello { compression: vec![], ..felix() }, None, now).take_output()
}

fn websocket_and_tls_features_leave_the_stream_intact(setup: Setup) {
    let gateway = setup.start();
    let link = gateway.typha().serve(&[("/a", "0")]);

    // A hello in one-byte fragments, each in a TLS record of its own, with a ping among them.
    let mut socket = serval_tests::host::websocket(gateway.connect(), TOKEN);
    let hello = hello_bytes();
    for (index, byte) in hello.iter().enumerate() {
        let opcode = OpCode::Data(if index == 0 { Data::Binary } else { Data::Continue });
        socket.send(Message::Frame(Frame::message(vec![*byte], opcode, index + 1 == hello.len()))).unwrap();
        if index == 10 {
            socket.send(Message::Ping("are you there".into())).unwrap();
            assert_eq!(socket.read().unwrap(), Message::Pong("are you there".into()));
        }
    }
    assert!(socket.read().unwrap().is_binary());
    socket.close(None).unwrap();
    while !socket.read().unwrap().is_close() {}

    // As much as the sketches of one resume, in records that span many reads.
    let (mut host, mut pong) = (gateway.host(), Vec::new());
    host.converge(&[("/a", "0")]);
    serval_protocol::message::Message::Pong { ping: Default::default(), pong: Default::default() }.encode(&mut pong);
    (0..2).for_each(|_| host.tunnel().send(Message::binary(pong.repeat(56_000 / pong.len()))).unwrap());
    for round in ["1", "2", "3"] {
        let tls = host.tunnel().get_mut();
        tls.conn.refresh_traffic_keys().unwrap();
        tls.flush().unwrap();
        link.send(&[("/a", round)]);
        host.converge(&[("/a", round)]);
    }
}

fn a_hello_in_the_same_packet_as_the_upgrade_is_not_lost(setup: Setup) {
    let gateway = setup.start();
    let mut request = http::head("GET /typha", TOKEN, http::UPGRADE).into_bytes();
    serval_protocol::websocket::binary(&mut request, &hello_bytes(), Some([1, 2, 3, 4]));
    let mut stream = gateway.connect();
    let response = http::exchange(&mut stream, &request);
    assert_eq!(response.header("sec-websocket-accept"), Some("s3pPLMBiTxaQ9kYGzzhZRbK+xOo="));
    gateway.wait_for_metric("streams", 1);
}

fn a_client_that_knows_it_reached_a_gateway_is_refused_without_its_hello_being_read(setup: Setup) {
    let gateway = setup.start();
    let mut config = serval_tls::client_config(Verifier::host_name(gateway.setup.pki.bundle().unwrap()), None);
    config.alpn_protocols = vec![b"serval-tunnel".to_vec(), b"http/1.1".to_vec()];
    for (token, headers, status) in [("wrong", http::UPGRADE, 401), (TOKEN, "", 426)] {
        let mut request = http::head("GET /typha", token, headers).into_bytes();
        serval_protocol::websocket::binary(&mut request, &hello_bytes(), Some([1, 2, 3, 4]));
        let mut stream = http::connect_with(gateway.https, config.clone());
        assert_eq!(http::exchange(&mut stream, &request).status, status);
        assert_eq!(stream.conn.alpn_protocol(), Some(&b"serval-tunnel"[..]));
        assert_eq!(http::read_head(&mut stream), None);
    }
    assert_eq!(gateway.metric("streams_opened_total"), 0);
}

fn sigterm_fails_readiness_and_closes_streams_at_a_pace(setup: Setup) {
    let mut gateway = setup.set("THREADS", "1").start();
    let _link = gateway.typha().serve(&[]);
    let mut hosts: Vec<Host> = (0..150).map(|_| gateway.host()).collect();
    hosts.iter_mut().for_each(|host| host.converge(&[]));

    gateway.process.signal(Signal::TERM).unwrap();
    eventually("readiness fails", || !gateway.is_ready());
    gateway.request("GET /typha", TOKEN, http::UPGRADE, b"").expect(503, "shutting down");
    assert!(gateway.metric("streams") > 0, "every stream was closed at once");
    assert!(hosts.iter_mut().all(|host| host.end().contains("shutting down")));
    assert!(gateway.process.wait().unwrap().success());
}
