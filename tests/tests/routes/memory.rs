//! The memory budget: what is refused at it, and that it keeps a gateway alive under a real limit.

use std::{
    hash::{BuildHasher, RandomState},
    io::Write,
    net::TcpListener,
    thread,
};

use rustix::net::sockopt::{set_socket_recv_buffer_size, set_socket_send_buffer_size};
use serval_loadtest::{gateway::get, machine::make_room_for};
use serval_tests::{
    cluster::write_kubeconfig,
    gateway::{Gateway, Setup, TOKEN},
    host::{Host, felix},
    http::{self, Tls},
    memory_cap::MemoryCap,
    process::eventually,
    receiver::Receiver,
};

use crate::FLOWS;

const MIB: u64 = 1 << 20;
const REFUSED_UPLOADS: &str = r#"memory_refusals_total{share="logs""#;

/// Sends the first byte of a batch of two.
fn begin_upload(gateway: &Gateway, token: &str) -> Tls {
    let mut stream = gateway.connect();
    stream.write_all((http::head(FLOWS, token, "Content-Length: 2\r\n") + "{").as_bytes()).unwrap();
    stream
}

#[test]
fn uploads_beyond_the_budget_get_a_503_and_one_user_cannot_take_it_all() {
    let setup = Setup::new().set("MEMORY_BUDGET_BYTES", (64 * MIB).to_string()).set("BODY_TIMEOUT", "1h");
    setup.file("tokens.csv", &format!("{TOKEN},host,1\nother,other,2\n"));
    let (receiver, setup) = Receiver::behind(setup);
    let gateway = setup.start();
    let _link = gateway.typha().serve(&[("/a", "1")]);

    // The logs get 8 MiB, which is 16 uploads. One user may have 12 of them.
    let mut uploads = Vec::from_iter((0..12).map(|_| begin_upload(&gateway, TOKEN)));
    gateway.wait_for_metric(r#"memory_reserved_bytes{share="logs""#, 6 * MIB);
    let refusal = gateway.request(FLOWS, TOKEN, "", b"{}");
    assert_eq!(refusal.expect(503, "memory").header("retry-after"), Some("2"));
    assert_eq!(gateway.metric(REFUSED_UPLOADS), 1);
    gateway.request(FLOWS, "other", "", b"{}").expect(201, "");
    gateway.host().converge(&[("/a", "1")]);

    uploads.iter_mut().for_each(|upload| _ = http::exchange(upload, b"}").expect(201, ""));
    gateway.wait_for_metric(r#"memory_reserved_bytes{share="logs""#, 0);
    gateway.request(FLOWS, TOKEN, "", b"{}").expect(201, "");
    assert_eq!(receiver.take().len(), 14);
}

#[test]
fn uploads_that_wait_for_a_hung_api_server_have_a_share_of_their_own() {
    let api_server = TcpListener::bind("127.0.0.1:0").unwrap();
    let setup = Setup::new().set("MEMORY_BUDGET_BYTES", (64 * MIB).to_string());
    let kubeconfig = setup.dir.path().join("kubeconfig");
    let url = format!("https://{}", api_server.local_addr().unwrap());
    write_kubeconfig(&kubeconfig, &url, &setup.pki.ca_path(), "own").unwrap();
    let gateway = setup.set("KUBECONFIG", kubeconfig).start();

    // The token file's token waits for the review of its right, and any other for its own. Eight fill the share.
    for token in [TOKEN, "unknown"] {
        eventually("an upload is refused before its review has timed out", || {
            let _waiting = Vec::from_iter((0..8).map(|_| begin_upload(&gateway, token)));
            gateway.metric(r#"memory_reserved_bytes{share="reviews""#) == 4 * MIB
                && gateway.request(FLOWS, token, "", b"{}").expect(503, "").body.contains("no memory")
        });
        gateway.wait_for_metric(r#"memory_reserved_bytes{share="reviews""#, 0);
    }
    assert_eq!(gateway.metric(REFUSED_UPLOADS), 0);
}

#[test]
fn the_limit_on_connections_follows_the_budget_unless_it_is_set() {
    let setup = || Setup::new().set("MEMORY_BUDGET_BYTES", (32 * MIB).to_string());
    make_room_for(3000).unwrap();
    assert_eq!(setup().start().metric("connection_limit"), 2048);
    assert_eq!(setup().set("MAX_CONNECTIONS", "2100").start().metric("connection_limit"), 2100);
}

#[test]
fn a_connection_for_which_the_budget_has_no_room_is_served_and_then_closed() {
    let gateway = Setup::new().set("MEMORY_BUDGET_BYTES", (64 * MIB).to_string()).start();
    let request = |_| {
        let mut stream = gateway.connect();
        let response = http::exchange(&mut stream, http::head("GET /none", TOKEN, "").as_bytes());
        (response.expect(404, "").header("connection") != Some("close")).then_some(stream)
    };
    let kept = Vec::from_iter((0..60).filter_map(request));
    assert_eq!(kept.len(), 51, "4 MiB hold that many connections of 80 KiB");
    gateway.wait_for_metric("connections", 51);
}

/// Sends as much of a large batch as the gateway takes without waiting, up to a MiB.
fn push_upload(gateway: &Gateway) -> Tls {
    let mut stream = gateway.connect();
    set_socket_send_buffer_size(&stream.sock, 128 << 10).unwrap();
    stream.write_all(http::head(FLOWS, TOKEN, "Content-Length: 50000000\r\n").as_bytes()).unwrap();
    stream.sock.set_nonblocking(true).unwrap();
    let _ = (0..64).try_for_each(|_| stream.write_all(&[b' '; 16 << 10]).and_then(|()| stream.flush()));
    stream.sock.set_nonblocking(false).unwrap();
    stream
}

#[needs::test(memory_cgroup)]
fn under_a_limit_of_256_mib_hung_uploads_and_stalled_hosts_kill_nothing() {
    const UPLOADS: usize = 2000;
    const STALLED: usize = 40;
    make_room_for(2 * UPLOADS).unwrap();
    let cap = MemoryCap::new(256 * MIB);
    let receiver = TcpListener::bind("127.0.0.1:0").unwrap();
    set_socket_recv_buffer_size(&receiver, 4096).unwrap();
    let setup = Setup::new().set("INGESTION_ENDPOINT", format!("http://{}", receiver.local_addr().unwrap()));
    // It accepts every connection, and reads none.
    thread::spawn(move || Vec::from_iter(receiver.incoming().take(2 * UPLOADS)));
    let gateway = setup.set("PONG_TIMEOUT", "1h").set("BODY_TIMEOUT", "1h").after(&cap.entering()).start();
    let link = gateway.typha().serve(&[]);
    let mut healthy = [gateway.host(), gateway.host()];
    let mut change = |value: &str| {
        link.send(&[("/a", value)]);
        healthy.iter_mut().for_each(|host| host.converge(&[("/a", value)]));
        assert_eq!(
            [get(gateway.health, "/liveness"), get(gateway.health, "/readiness")].map(|got| got.unwrap().0),
            [200; 2]
        );
    };

    let mut uploads = Vec::new();
    while uploads.len() < UPLOADS {
        uploads.extend((0..100).map(|_| push_upload(&gateway)));
        change(&uploads.len().to_string());
    }

    // Each of these hosts stops reading in a batch of its own, of 4 MiB that snappy cannot shrink.
    let hasher = RandomState::new();
    let noise = String::from_iter((0..4 * MIB / 16).map(|number| format!("{:016x}", hasher.hash_one(number))));
    let mut stalled = Vec::new();
    for number in 0..STALLED {
        change("small");
        let stream = gateway.connect();
        set_socket_recv_buffer_size(&stream.sock, 128 << 10).unwrap();
        stalled.push_mut(Host::through_tunnel(stream, TOKEN, felix())).converge(&[("/a", "small")]);
        change(&format!("{number}{noise}"));
    }
    change("last");
    gateway.host().converge(&[("/a", "last")]);

    println!("the peak was {} MiB", cap.peak() / MIB);
    assert_eq!(gateway.metric("memory_budget_bytes"), 256 * MIB);
    assert!(
        gateway.metric(REFUSED_UPLOADS) > 0 && gateway.metric(r#"streams_closed_total{reason="too_far_behind""#) > 0
    );
    assert_eq!(gateway.metric(r#"requests_total{route="logs",status="2"#), 0, "a batch was acknowledged");
}
