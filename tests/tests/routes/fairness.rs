//! One identity may use every connection, but only while nobody else needs one.

use serval_tests::{
    gateway::{Gateway, Setup, TOKEN},
    host::{Host, felix},
    http::{self, UPGRADE},
};

const LIMIT: u64 = 40;

fn gateway() -> Gateway {
    let setup = Setup::new().set("MAX_CONNECTIONS", LIMIT.to_string()).set("PONG_TIMEOUT", "1h");
    setup.file("tokens.csv", &format!("{TOKEN},shared,1\nsecond,second,2\nthird,third,3\n"));
    setup.start()
}

#[test]
fn a_shared_token_gets_every_connection_and_gives_way_to_other_identities() {
    let gateway = gateway();
    let link = gateway.typha().serve(&[]);
    let mut shared = Vec::from_iter((0..LIMIT).map(|_| gateway.host()));
    shared.iter_mut().for_each(|host| host.converge(&[]));

    let mut others = ["second", "third"].map(|token| Host::through_tunnel(gateway.connect(), token, felix()));
    gateway.wait_for_metric(r#"streams_closed_total{reason="rebalanced""#, 2);
    assert_eq!(gateway.metric("connections_displaced_total"), 2);

    // Neither the identity that gave way nor a stranger can take a place back.
    let refusal = gateway.request("GET /typha", TOKEN, UPGRADE, b"");
    assert_eq!(refusal.expect(429, "no free connection").header("retry-after"), Some("2"));
    gateway.request("GET /typha", "unknown", UPGRADE, b"").expect(401, "not valid");
    gateway.wait_for_metric("connections", LIMIT);
    link.send(&[("/a", "1")]);
    others.iter_mut().for_each(|host| host.converge(&[("/a", "1")]));
    shared.retain_mut(|host| std::iter::from_fn(|| host.step().ok().map(|()| host.view.content.len())).any(|n| n == 1));
    assert_eq!(shared.len() as u64, LIMIT - 2);

    drop(others);
    gateway.wait_for_metric("connections", LIMIT - 2);
    [gateway.host(), gateway.host()].iter_mut().for_each(|host| host.converge(&[("/a", "1")]));
}

#[test]
fn connections_that_are_no_tunnels_give_way_too() {
    let gateway = gateway();
    let _link = gateway.typha().serve(&[]);
    let idle = |_| {
        let mut stream = gateway.connect();
        http::exchange(&mut stream, http::head("GET /none", TOKEN, "").as_bytes()).expect(404, "");
        stream
    };
    let _idle = Vec::from_iter((0..LIMIT).map(idle));
    let mut host = Host::through_tunnel(gateway.connect(), "second", felix());
    host.converge(&[]);
    assert_eq!(gateway.metric("connections_displaced_total"), 1);
    gateway.wait_for_metric("connections", LIMIT);
}
