//! Past each limit, a prompt answer that says which.

use std::io::{Read, Write};

use serval_tests::{
    gateway::{Setup, TOKEN},
    http::{self, UPGRADE},
    receiver::Receiver,
};
use serval_tls::Verifier;

use crate::FLOWS;

#[test]
fn headers_that_are_too_large_are_a_431_and_nonsense_is_a_400() {
    let gateway = Setup::new().start();
    gateway.request("GET /typha", TOKEN, &format!("{UPGRADE}Big: {}\r\n", "x".repeat(30_000)), b"").expect(101, "");
    gateway.request("GET /typha", TOKEN, &format!("Big: {}\r\n", "x".repeat(33_000)), b"").expect(431, "");
    gateway.request("GET /typha", TOKEN, &"Many: x\r\n".repeat(101), b"").expect(431, "");
    http::exchange(&mut gateway.connect(), b"\x00nonsense\r\n\r\n").expect(400, "");
    gateway.wait_for_metric("connections_rejected_total", 3);
}

#[test]
fn a_head_or_a_body_that_stalls_is_a_408() {
    let (receiver, setup) = Receiver::behind(Setup::new().set("HEADER_TIMEOUT", "3s").set("BODY_TIMEOUT", "1s"));
    let gateway = setup.start();
    let (mut first, mut later) = (gateway.connect(), gateway.connect());
    first.write_all(b"GET /typha HT").unwrap();
    http::exchange(&mut later, http::head("GET /none", TOKEN, "").as_bytes()).expect(404, "");
    later.write_all(b"GET /typha HT").unwrap();
    let half = http::head(FLOWS, TOKEN, "Content-Length: 4\r\n") + "{}";
    http::exchange(&mut gateway.connect(), half.as_bytes()).expect(408, "paused for too long");
    [first, later].iter_mut().for_each(|stream| _ = http::response(stream).expect(408, "in time"));
    assert!(receiver.take().is_empty());
}

#[test]
fn a_body_that_is_too_large_is_a_413_whether_or_not_it_says_so_first() {
    let (receiver, setup) = Receiver::behind(Setup::new().set("MAX_LOG_BODY_BYTES", "10"));
    let gateway = setup.start();
    gateway.request(FLOWS, TOKEN, "Content-Length: 11\r\n", b"").expect(413, "limit of 10 bytes");
    let chunked = http::head(FLOWS, TOKEN, "Transfer-Encoding: chunked\r\n") + "6\r\n123456\r\n5\r\n78901\r\n0\r\n\r\n";
    http::exchange(&mut gateway.connect(), chunked.as_bytes()).expect(413, "limit of 10 bytes");
    gateway.request(FLOWS, TOKEN, "", b"1234567890").expect(201, "");
    assert_eq!(receiver.take().len(), 1);
}

#[test]
fn strangers_past_the_limit_get_a_429_and_lock_no_host_out() {
    let gateway = Setup::new().set("MAX_UNAUTHENTICATED", "3").set("HEADER_TIMEOUT", "1h").start();
    let idle = || {
        let mut stream = gateway.connect();
        stream.flush().and_then(|()| stream.write_all(b"G")).unwrap();
        stream
    };
    let strangers = [(); 3].map(|()| idle());
    gateway.request("GET /typha", "", UPGRADE, b"").expect(429, "not authenticated");
    http::response(&mut idle()).expect(429, "not authenticated");
    gateway.request("GET /typha", TOKEN, UPGRADE, b"").expect(101, "");

    drop(strangers);
    gateway.wait_for_metric("connections", 0);
    gateway.request("GET /typha", "", UPGRADE, b"").expect(401, "Unauthorized");
}

#[test]
fn http2_announces_its_limits_and_a_stranger_is_sent_away() {
    let gateway = Setup::new().set("HEADER_TIMEOUT", "3s").start();
    let mut config = serval_tls::client_config(Verifier::host_name(gateway.setup.pki.bundle().unwrap()), None);
    config.alpn_protocols = vec![b"h2".to_vec()];
    let (mut stream, mut received) = (http::connect_with(gateway.https, config), Vec::new());
    stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").unwrap();
    let _ = stream.read_to_end(&mut received);
    let settings: Vec<&[u8]> = received[9..9 + usize::from(received[2])].chunks(6).collect();
    let (hundred_streams, headers_of_32_kib) = ([0, 3, 0, 0, 0, 100], [0, 6, 0, 0, 128, 0]);
    assert!(settings.contains(&&hundred_streams[..]) && settings.contains(&&headers_of_32_kib[..]), "{settings:?}");
    gateway.wait_for_metric(r#"connections_rejected_total{reason="head_timeout""#, 1);
}
