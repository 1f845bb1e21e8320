//! What the log says of callers who are refused over and over.

use std::{io::Write, net::TcpStream};

use rustix::process::Signal;
use serval_tests::{gateway::Setup, http::UPGRADE};

#[test]
fn repeated_refusals_are_summarized_and_every_one_is_counted() {
    const TIMES: u64 = 200;
    let mut gateway = Setup::new().start();
    for host in 0..TIMES {
        gateway.request("GET /typha", &format!("revoked-{host}"), UPGRADE, b"").expect(401, "not valid");
        TcpStream::connect(gateway.https).unwrap().write_all(b"this is not TLS").unwrap();
    }
    gateway.request("GET /typha", "", UPGRADE, b"").expect(401, "needs one bearer token");
    gateway.wait_for_metric(r#"requests_total{route="tunnel",status="401""#, TIMES + 1);
    gateway.wait_for_metric(r#"connections_rejected_total{reason="tls""#, TIMES);
    gateway.wait_for_metric("connections", 0);
    gateway.process.signal(Signal::TERM).unwrap();
    gateway.process.wait().unwrap();

    let log = gateway.process.log();
    assert!(log.lines().count() < 40, "the log has {} lines", log.lines().count());
    assert!(log.contains("needs one bearer token"), "another cause was hidden by the flood: {log}");
    for (in_full, summary) in [("token is not valid", "status=401"), ("its TLS handshake failed", "reason=\"tls\"")] {
        let logged = log.lines().filter(|line| line.contains(in_full) && line.contains("peer=127.0.0.1:")).count();
        let summarized = (log.lines().filter(|line| line.contains(summary)))
            .filter_map(|line| line.split_once(" count=")?.1.split(' ').next()?.parse::<u64>().ok());
        assert!(logged > 0 && logged as u64 + summarized.sum::<u64>() == TIMES, "{log}");
    }
}
