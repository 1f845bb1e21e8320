//! Bad clients cost only their own connection, and bad settings stop the start with one line.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

use serval_protocol::{
    message::{self, Message, Timestamp},
    websocket,
};
use serval_tests::{
    gateway::{Setup, TOKEN},
    host::{self, Host, felix},
    http::{self, UPGRADE},
    process::{eventually, run},
};

crate::on_each_driver!(
    each_bad_frame_closes_its_own_connection_with_a_reason_and_a_count,
    a_silent_client_and_a_missed_pong_are_closed,
    the_direct_listener_gives_nothing_to_a_stranger,
);

fn masked(payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    websocket::binary(&mut frame, payload, Some([9, 8, 7, 6]));
    frame
}

fn gob(messages: &[Message<'_>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    message::client_preamble(&mut bytes);
    messages.iter().for_each(|message| message.encode(&mut bytes));
    bytes
}

fn each_bad_frame_closes_its_own_connection_with_a_reason_and_a_count(setup: Setup) {
    let gateway = setup.set("THREADS", "1").set("PING_INTERVAL", "15s").start();
    let (link, mut bystander) = (gateway.typha().serve(&[]), gateway.host());
    bystander.converge(&[]);

    let hello = Message::ClientHello(serval_protocol::message::ClientHello { compression: vec![], ..felix() });
    let mut unknown_syncer = gob(std::slice::from_ref(&hello));
    let at = unknown_syncer.windows(5).position(|window| window == b"felix").unwrap();
    unknown_syncer[at] = b'h';
    let mut pong = Vec::new();
    Message::Pong { ping: Timestamp::default(), pong: Timestamp::default() }.encode(&mut pong);
    let pongs = [masked(&gob(std::slice::from_ref(&hello))), masked(&pong).repeat(4000)].concat();

    let cases: [(&[u8], &str, &str); 12] = [
        (b"\x82\x01x", "bad_frame", "it is not masked"),
        (b"\xc2\x80mask", "bad_frame", "a reserved bit is set"),
        (b"\x83\x80mask", "bad_frame", "its opcode is reserved"),
        (b"\x81\x80mask", "bad_frame", "binary messages only"),
        (b"\x80\x80mask", "bad_frame", "it continues no message"),
        (b"\x82\xff\x7f\xff\xff\xff\xff\xff\xff\xffmask", "too_large", "frame's size is over the limit of 65536"),
        (&masked(b"\xfc\x7f\xff\xff\xff"), "too_large", "message's size is over the limit of 65536"),
        (&masked(b"\x05\x02garbage"), "bad_gob", "malformed gob"),
        (&masked(&gob(&[hello.clone(), hello])), "bad_message", "unexpected MsgClientHello"),
        (&masked(&unknown_syncer), "bad_message", "unknown syncer type"),
        (&b"\x89\x80mask".repeat(500), "flood", "more than a Typha client ever needs"),
        (&pongs, "flood", "more than a Typha client ever needs"),
    ];
    for (round, (bytes, reason, text)) in cases.into_iter().enumerate() {
        let series = format!("streams_closed_total{{reason=\"{reason}\"");
        let (count, logged) = (gateway.metric(&series), gateway.process.log().matches(text).count());
        let mut socket = host::websocket(gateway.connect(), TOKEN);
        // A flood is cut off before it is all written.
        let _ = socket.get_mut().write_all(bytes);
        while socket.read().is_ok_and(|message| !message.is_close()) {}
        gateway.wait_for_metric(&series, count + 1);
        eventually(text, || gateway.process.log().matches(text).count() == logged + 1);

        link.send(&[("/round", &round.to_string())]);
        bystander.converge(&[("/round", &round.to_string())]);
    }

    let mut socket = host::websocket(gateway.connect(), TOKEN);
    socket.get_mut().sock.write_all(b"\x17\x03\x03\x00\x20 a record that no key decrypts..").unwrap();
    gateway.wait_for_metric(r#"streams_closed_total{reason="tls""#, 1);
    gateway.wait_for_metric("connections", 1);
}

fn a_silent_client_and_a_missed_pong_are_closed(setup: Setup) {
    let gateway = setup.set("HEADER_TIMEOUT", "3s").set("PING_INTERVAL", "200ms").set("PONG_TIMEOUT", "3s").start();
    let _link = gateway.typha().serve(&[]);
    let _no_handshake = TcpStream::connect(gateway.https).unwrap();
    let _no_hello = host::websocket(gateway.connect(), TOKEN);
    let (mut no_pong, mut healthy) = (gateway.host(), gateway.host());
    no_pong.converge(&[]);

    let closed = |reason: &str| gateway.metric(&format!("streams_closed_total{{reason=\"{reason}\""));
    healthy.read_until(|_| gateway.metric("connections") == 1 && gateway.metric("streams_closed_total") == 2);
    assert_eq!([closed("no_hello"), closed("no_pong")], [1, 1]);
    assert_eq!(gateway.metric(r#"connections_rejected_total{reason="tls_timeout""#), 1);
    gateway.process.wait_for_output("neither answered a ping").unwrap();
}

fn the_direct_listener_gives_nothing_to_a_stranger(setup: Setup) {
    let gateway = setup.with_direct().start();
    let _link = gateway.typha().serve(&[("/secret", "1")]);
    let (pki, other) = (&gateway.setup.pki, Setup::new());
    let wrong_name = pki.issue("someone-else", &[]).unwrap().keys;
    let wrong_ca = other.pki.issue("typha-client", &[]).unwrap().keys;
    for keys in [None, Some(&wrong_name), Some(&wrong_ca)] {
        let mut host = Host::on(http::connect(gateway.direct.unwrap(), pki.bundle().unwrap(), keys), felix());
        host.end();
        assert!(host.session.server_hello().is_none());
    }
    gateway.wait_for_metric(r#"connections_rejected_total{reason="tls""#, 3);
    gateway
        .process
        .wait_for_output(r#"names someone else; expected CN "typha-client", got subject "CN=someone-else""#)
        .unwrap();
    gateway.process.wait_for_output("no CA in the bundle signed it").unwrap();
}

#[test]
fn a_missing_or_wrong_token_is_a_401_before_any_upgrade() {
    let gateway = Setup::new().start();
    let _link = gateway.typha().serve(&[("/secret", "1")]);
    let (basic, twice) = (format!("Authorization: Basic {TOKEN}\r\n"), format!("Authorization: Bearer {TOKEN}\r\n"));
    for (token, more) in [("", ""), ("wrong", ""), (" ", ""), (&TOKEN[1..], ""), ("", &basic), ("wrong", &twice)] {
        let mut stream = gateway.connect();
        let mut request = http::head("GET /typha", token, &format!("{UPGRADE}{more}")).into_bytes();
        request.extend(masked(&gob(&[Message::ClientHello(felix())])));
        let response = http::exchange(&mut stream, &request);
        assert_eq!(response.expect(401, "Unauthorized").header("www-authenticate"), Some("Bearer"));
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    assert_eq!(gateway.metric("streams_closed_total") + gateway.metric("streams"), 0);

    gateway.request("GET /typha", TOKEN, "", b"").expect(426, "WebSocket upgrade");
    gateway.request("POST /typha", TOKEN, UPGRADE, b"").expect(405, "only GET");
    let odd = UPGRADE.replace("Connection: Upgrade", "connection: keep-alive\r\nCONNECTION: TE,\tupgrade");
    gateway.request("GET /typha?x=1", TOKEN, &odd.replace("websocket", "WebSocket"), b"").expect(101, "");
    assert!(!gateway.process.log().contains(&TOKEN[1..]));
}

#[test]
fn the_token_file_is_followed_and_a_bad_edit_changes_nothing() {
    let gateway = Setup::new().start();
    let status = |token: &str| gateway.request("GET /typha", token, UPGRADE, b"").status;
    gateway.setup.file("tokens.csv", "\u{feff}# rotated\r\nnew-token, host, 1\r\n");
    eventually("the new token works", || status("new-token") == 101);
    assert_eq!(status(TOKEN), 401);

    gateway.setup.file("tokens.csv", "half a line");
    eventually("the fault is logged", || status("new-token") == 101 && gateway.process.log().contains("line 1"));
}

#[test]
fn a_wrong_setting_stops_the_start_with_one_line_that_names_it() {
    let setup = Setup::new();
    let path = |name: &str| setup.dir.path().join(name).display().to_string();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().port().to_string();
    let other_key = setup.pki.issue("other", &[]).unwrap().key.display().to_string();
    let certificate = std::fs::read_to_string(path("gateway.crt")).unwrap();
    setup.file("cut.crt", &format!("{certificate}{}", &certificate[..200]));
    setup.file("empty", "");
    std::fs::write(path("latin1-name"), b"one,ren\xe9,1\ntwo,ren\xe8,2\n").unwrap();
    std::fs::write(path("latin1-token"), b"one,host,1\ncaf\xe9,other,2\n").unwrap();
    for (name, value, cause) in [
        ("SERVAL_PORT", "tcp://10.0.0.1:443", "invalid value"),
        ("SERVAL_PORT", &taken, "in use"),
        ("SERVAL_HOST", "not an address", "not an address"),
        ("SERVAL_IO", "kqueue", "possible values"),
        ("SERVAL_THREADS", "0", "1..=1024"),
        ("SERVAL_THREAD", "1", "did you mean SERVAL_THREADS"),
        ("SERVAL_MEMORY_BUDGET_BYTES", "256", "33554432.."),
        ("SERVAL_LOG_LEVEL", "loud", "possible values"),
        ("SERVAL_PONG_TIMEOUT", "1s", "must be over"),
        ("SERVAL_SERVER_KEY_PATH", "", "required"),
        ("SERVAL_SERVER_KEY_PATH", &path("absent"), "No such file"),
        ("SERVAL_SERVER_KEY_PATH", &path("gateway.crt"), "no private key"),
        ("SERVAL_SERVER_KEY_PATH", &other_key, "does not belong"),
        ("SERVAL_SERVER_CERT_PATH", &path("tokens.csv"), "not PEM"),
        ("SERVAL_SERVER_CERT_PATH", &path("cut.crt"), "cut short"),
        ("SERVAL_TOKEN_FILE", &path("ca.crt"), "line 1"),
        ("SERVAL_TOKEN_FILE", &path("empty"), "holds no token"),
        ("SERVAL_TOKEN_FILE", &path("latin1-name"), "line 1: the user name holds bytes that are not UTF-8"),
        ("SERVAL_TOKEN_FILE", &path("latin1-token"), "line 2: the token holds bytes that are not UTF-8"),
        ("SERVAL_TOKEN_FILE", "", "nobody could connect"),
        ("SERVAL_TYPHA_ENDPOINT", "https://typha:5473", "host:port"),
        ("SERVAL_TYPHA_PLAINTEXT", "false", "SERVAL_TYPHA_CA_BUNDLE_PATH is not set"),
        ("SERVAL_TYPHA_CA_BUNDLE_PATH", &path("ca.crt"), "both set"),
        ("SERVAL_INGESTION_ENDPOINT", "fluent-bit:9880", "http[s]://"),
        ("SERVAL_DIRECT_CA_BUNDLE_PATH", "", "required"),
        ("SERVAL_DIRECT_CLIENT_CN", "", "needs"),
        ("SERVAL_TIGERA_ISSUER_CA_BUNDLE_PATH", &path("ca.crt"), "no cluster"),
        ("KUBECONFIG", &path("empty"), "no context"),
    ] {
        let mut command = setup.command();
        if name.starts_with("SERVAL_DIRECT") {
            command.env("SERVAL_DIRECT_PORT", "0").env("SERVAL_DIRECT_CA_BUNDLE_PATH", path("ca.crt"));
        }
        let error = run(command.env(name, value)).unwrap_err();
        assert!(error.lines().count() == 1 && error.contains(name) && error.contains(cause), "{name}={value}: {error}");
    }
}
