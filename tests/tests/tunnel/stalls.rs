//! What hosts that have stopped reading can keep alive in a gateway.

use std::hash::{BuildHasher, RandomState};

use serval_protocol::limits::{MAX_LOG_BYTES, MAX_PINNED_BYTES};
use serval_tests::{
    gateway::{Setup, TOKEN},
    host::{Host, felix},
    process::eventually,
};

crate::on_each_driver!(
    hosts_that_stall_in_large_batches_are_closed_at_one_limit_for_all_workers,
    a_stalled_host_that_is_revoked_gets_nothing_of_what_waited_for_it
);

const HOSTS: usize = 10;
const VALUE_BYTES: usize = 8 << 20;

fn hosts_that_stall_in_large_batches_are_closed_at_one_limit_for_all_workers(setup: Setup) {
    let gateway = setup.set("PONG_TIMEOUT", "1h").start();
    let link = gateway.typha().serve(&[]);
    let join = |_| {
        let stream = gateway.connect();
        // Otherwise the kernel would take a whole batch for a host that has stalled.
        rustix::net::sockopt::set_socket_recv_buffer_size(&stream.sock, 128 << 10).unwrap();
        let mut host = Host::through_tunnel(stream, TOKEN, felix());
        host.converge(&[]);
        host
    };
    let mut hosts: Vec<Host> = (0..=HOSTS).map(join).collect();

    // Snappy does not shrink it.
    let hasher = RandomState::new();
    let noise: String = (0..VALUE_BYTES / 16).map(|number| format!("{:016x}", hasher.hash_one(number))).collect();
    for stalled in 1..=HOSTS {
        let value = format!("{stalled}{noise}");
        link.send(&[("a", &value)]);
        hosts[stalled..].iter_mut().for_each(|host| host.converge(&[("a", &value)]));
    }
    let may_stay = (MAX_LOG_BYTES + MAX_PINNED_BYTES) / VALUE_BYTES;
    eventually("the hosts that hold the oldest batches are closed", || {
        gateway.metric(r#"streams_closed_total{reason="too_far_behind"}"#) >= (HOSTS - may_stay) as u64
    });

    link.send(&[("a", "last")]);
    hosts[HOSTS - 1..].iter_mut().for_each(|host| host.converge(&[("a", "last")]));
}

fn a_stalled_host_that_is_revoked_gets_nothing_of_what_waited_for_it(setup: Setup) {
    setup.file("tokens.csv", &format!("{TOKEN},host,1\nother,other,2"));
    let gateway = setup.set("PONG_TIMEOUT", "1h").start();
    let link = gateway.typha().serve(&[]);
    let stream = gateway.connect();
    rustix::net::sockopt::set_socket_recv_buffer_size(&stream.sock, 128 << 10).unwrap();
    let socket = stream.sock.try_clone().unwrap();
    let mut stalled = Host::through_tunnel(stream, "other", felix());
    stalled.converge(&[]);
    let hasher = RandomState::new();
    let noise: String = (0..VALUE_BYTES / 16).map(|number| format!("{:016x}", hasher.hash_one(number))).collect();
    link.send(&[("a", &noise)]);
    let mut witness = gateway.host();
    witness.converge(&[("a", &noise)]);

    gateway.setup.file("tokens.csv", &format!("{TOKEN},host,1"));
    // After an orderly close, the gateway's kernel would go on offering what it holds.
    eventually("the connection is reset", || socket.take_error().unwrap().is_some());
    stalled.end();
    assert!(stalled.view.content.is_empty());
    gateway.wait_for_metric(r#"streams_closed_total{reason="revoked""#, 1);
}
