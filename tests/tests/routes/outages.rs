//! The API server goes away, and the gateway's own credential changes.

use std::fs;

use serval_tests::{
    host::{Host, felix},
    http::{self, UPGRADE},
    process::eventually,
    receiver::Receiver,
    site::{HOST_ACCOUNT, HOSTS, Site},
};

use crate::FLOWS;

#[needs::test(cluster)]
fn an_outage_of_the_api_server_is_a_503_that_is_not_cached_and_closes_no_tunnel() {
    let mut site = Site::start();
    let (_receiver, setup) = Receiver::behind(site.gateway().set("REVIEW_CACHE_TTL", "1h").set("PONG_TIMEOUT", "1h"));
    let (gateway, unseen) = (setup.start(), site.cluster.token(HOSTS, HOST_ACCOUNT).unwrap());
    let link = gateway.typha().serve(&[]);
    let mut host = Host::through_tunnel(gateway.connect(), &site.host_token, felix());
    host.converge(&[]);

    site.cluster.stop_api_server();
    for (route, token, headers) in [
        ("GET /version", &site.host_token, ""),
        ("GET /version", &unseen, ""),
        ("GET /typha", &unseen, UPGRADE),
        (FLOWS, &unseen, ""),
        (FLOWS, &site.host_token, ""),
    ] {
        let response = gateway.request(route, token, headers, b"");
        assert_eq!(response.expect(503, "API server").header("retry-after"), Some("2"));
        assert!(!response.body.contains("127.0.0.1"), "{}", response.body);
    }
    link.send(&[("/a", "1")]);
    host.converge(&[("/a", "1")]);

    site.cluster.start_api_server().unwrap();
    gateway.request("GET /version", &unseen, "", b"").expect(200, "gitVersion");
}

#[needs::test(cluster)]
fn the_gateway_follows_its_own_token_and_ca() {
    let mut site = Site::start();
    let gateway = site.gateway().set("REVIEW_CACHE_TTL", "1h").start();
    let token = site.host_token.clone();
    let version = || gateway.request("GET /version", &token, "", b"");
    version().expect(200, "gitVersion");

    // The caller's token is fine, so this must not look like a 401.
    fs::write(site.gateway_token_file(), "expired\n").unwrap();
    eventually("the bad token is in use", || version().status != 200);
    version().expect(503, "API server");
    gateway.process.wait_for_output("refused the gateway's own credential").unwrap();
    fs::write(site.gateway_token_file(), site.cluster.token("calico-system", "serval").unwrap()).unwrap();
    eventually("the new token is in use", || version().status == 200);

    // Without its files, the API server makes itself a new CA.
    site.cluster.stop_api_server();
    ["apiserver.crt", "apiserver.key"].iter().for_each(|file| fs::remove_file(site.cluster.dir().join(file)).unwrap());
    site.cluster.start_api_server().unwrap();
    version().expect(503, "API server");
    fs::copy(site.cluster.ca(), site.gateway_ca_file()).unwrap();
    eventually("the new CA is in use", || version().status == 200);
}

#[needs::test(cluster)]
fn in_an_outage_a_known_host_gets_its_tunnel_back_unless_it_was_revoked() {
    let mut site = Site::start();
    let [known, deleted] = ["known", "deleted"].map(|name| site.enroll(name));
    for user in ["kept", "removed", "unbound"] {
        site.grant(user, &format!("--user={user}"), &["get"], ("operator.tigera.io", &["nonclusterhosts/tunnel"]));
    }
    // No cached verdict can stand in for the API server.
    let (_receiver, setup) = Receiver::behind(site.gateway().set("REVIEW_CACHE_TTL", "1ms").set("PING_INTERVAL", "1s"));
    setup.file("tokens.csv", "kept,kept,1\nremoved,removed,2\nunbound,unbound,3\n");
    let (brief, gateway) = (setup.replica().set("OUTAGE_GRACE", "1ms").start(), setup.start());
    gateway.wait_for_metric("account_watch_up", 1);
    let _link = gateway.typha().serve(&[("/a", "1")]);
    let tunnel = |token: &str| gateway.request("GET /typha", token, UPGRADE, b"");
    for token in [&known, &deleted, "kept", "removed", "unbound"] {
        tunnel(token).expect(101, "");
    }
    let brief_tunnel = || {
        let mut stream = http::connect(brief.https, gateway.setup.pki.bundle().unwrap(), None);
        http::exchange(&mut stream, http::head("GET /typha", &known, UPGRADE).as_bytes())
    };
    brief_tunnel().expect(101, "");

    // These two are revoked while they have nothing open.
    gateway.wait_for_metric("connections", 0);
    site.cluster.kubectl(&["delete", "clusterrolebinding", "unbound"]).unwrap();
    eventually("the right is gone", || tunnel("unbound").status == 403);
    let witness_token = site.enroll("witness");
    let mut witness = Host::through_tunnel(gateway.connect(), &witness_token, felix());
    site.cluster.kubectl(&["delete", "serviceaccount", "-n", HOSTS, "deleted", "witness"]).unwrap();
    assert!(witness.end().contains("revoked"));

    site.cluster.stop_api_server();
    let mut host = Host::through_tunnel(gateway.connect(), &known, felix());
    host.converge(&[("/a", "1")]);
    tunnel("kept").expect(101, "");
    assert_eq!(gateway.metric("outage_admissions_total"), 2);
    for route in ["GET /version", "GET /hosts", FLOWS] {
        gateway.request(route, &known, "", b"").expect(503, "API server");
    }
    tunnel(&deleted).expect(503, "API server");
    tunnel("unbound").expect(503, "API server");
    gateway.setup.file("tokens.csv", "kept,kept,1\n");
    eventually("the token file is read again", || tunnel("removed").status == 503);
    eventually("the time is up", || brief_tunnel().status == 503);

    // A host that was let in on trust is reviewed once the API server is back, and not only after 30 minutes.
    let reviewed = || gateway.metric(r#"reviews_total{kind="token",result="yes""#);
    let reviewed_before = reviewed();
    site.cluster.start_api_server().unwrap();
    host.read_until(|_| reviewed() > reviewed_before);
}
