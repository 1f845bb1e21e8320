//! A host's own address behind a balancer.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
};

use serval_tests::{
    gateway::{Gateway, Setup, TOKEN},
    host::{Host, felix},
    http,
    process::{PATIENCE, free_port},
    proxies::haproxy,
};

const SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

fn log_line(gateway: &Gateway, marker: &str) -> String {
    gateway.process.wait_for(|log| log.lines().find(|line| line.contains(marker)).map(str::to_owned)).unwrap()
}

#[needs::test("haproxy")]
fn haproxy_passes_a_hosts_address_on_in_either_version() {
    let gateway = Setup::new().set("PROXY_PROTOCOL_FROM", "127.0.0.2,10.0.0.0/8").start();
    let _link = gateway.typha().serve(&[("/a", "1")]);
    let options = [
        "source 127.0.0.2 send-proxy check",
        "source 127.0.0.2 send-proxy-v2 proxy-v2-options crc32c,unique-id check",
        "source 127.0.0.3 send-proxy-v2",
    ];
    let routes = options.map(|options| (SocketAddr::from(([127, 0, 0, 1], free_port())), gateway.https, options));
    let _haproxy = haproxy(&routes);
    for (front, ..) in &routes[..2] {
        let stream = http::connect(*front, gateway.setup.pki.bundle().unwrap(), None);
        let own = stream.sock.local_addr().unwrap();
        Host::through_tunnel(stream, TOKEN, felix()).converge(&[("/a", "1")]);
        assert!(log_line(&gateway, &format!("peer={own} ")).contains("/typha"));
    }
    assert_eq!(gateway.metric(r#"connections_rejected_total{reason="proxy_header""#), 0);

    let mut untrusted = http::connect(routes[2].0, gateway.setup.pki.bundle().unwrap(), None);
    assert!(untrusted.write_all(b"GET").and_then(|()| untrusted.flush()).is_err());
    assert!(log_line(&gateway, "from outside SERVAL_PROXY_PROTOCOL_FROM").contains("127.0.0.3"));
}

#[test]
fn a_bad_header_closes_its_own_connection_and_a_forwarded_address_is_logged() {
    let gateway = Setup::new().set("PROXY_PROTOCOL_FROM", "127.0.0.1").set("FORWARDED_FOR_FROM", "127.0.0.0/8").start();
    let link = gateway.typha().serve(&[("/a", "1")]);
    let mut bystander = gateway.host();
    bystander.converge(&[("/a", "1")]);
    let headers = [
        b"PROXY TCP4 192.0.2.1 nonsense 1 2\r\n".to_vec(),
        b"POST / HTTP/1.1\r\n".to_vec(),
        [&b"PROXY "[..], &[b'x'; 200]].concat(),
        [SIGNATURE, b"\x21\x11\xff\xff"].concat(),
        [SIGNATURE, b"\x21\x11\0\x02ab"].concat(),
        [SIGNATURE, b"\x91\x11\0\0"].concat(),
        vec![b'\r'; 16],
    ];
    for header in &headers {
        let mut stream = TcpStream::connect(gateway.https).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).and(stream.write_all(header)).unwrap();
        assert!(!matches!(stream.read(&mut [0]), Ok(1)));
    }
    gateway.wait_for_metric(r#"connections_rejected_total{reason="proxy_header""#, headers.len() as u64);
    link.send(&[("/a", "2")]);
    bystander.converge(&[("/a", "2")]);

    let mut dribbled = gateway.connect();
    b"PROXY TCP6 2001:db8::7 2001:db8::1 7 443\r\n".chunks(5).for_each(|part| dribbled.sock.write_all(part).unwrap());
    // That address is not a trusted proxy's, so its own header counts for nothing.
    http::exchange(&mut dribbled, http::head("GET /one", TOKEN, "X-Forwarded-For: 192.0.2.9\r\n").as_bytes());
    assert!(log_line(&gateway, "/one").contains("peer=[2001:db8::7]:7 "));
    gateway.request("GET /two", TOKEN, "X-Forwarded-For: 203.0.113.1, 192.0.2.9\r\n", b"");
    assert!(log_line(&gateway, "/two").contains("peer=192.0.2.9:0 "));
}
