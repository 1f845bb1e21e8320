//! What is open when its credential stops being good, and the list of hosts.

use std::{
    io::Write,
    net::{SocketAddr, TcpListener},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    thread,
};

use rustls::{ServerConnection, StreamOwned};
use serde_json::{Value, json};
use serval_protocol::message::ClientHello;
use serval_tests::{
    agent::Agent,
    cluster::write_kubeconfig,
    gateway::{Setup, TOKEN},
    host::{Host, felix},
    http,
    process::{PATIENCE, wait_for},
    site::{HOSTS, Site},
};

const TUNNEL: (&str, &[&str]) = ("operator.tigera.io", &["nonclusterhosts/tunnel"]);

fn account(site: &Site, namespace: &str, name: &str) -> String {
    site.cluster.kubectl(&["create", "serviceaccount", "-n", namespace, name]).unwrap();
    site.grant(name, &format!("--serviceaccount={namespace}:{name}"), &["get"], TUNNEL);
    site.cluster.token(namespace, name).unwrap()
}

#[needs::test(cluster)]
fn deleting_an_account_closes_its_tunnel_and_its_watch_at_once_and_nobody_elses() {
    let mut site = Site::start();
    site.grant("reader", &format!("--group=system:serviceaccounts:{HOSTS}"), &["watch"], ("", &["configmaps"]));
    let tokens = ["first", "second", "third"].map(|name| account(&site, HOSTS, name));
    // Nothing but the watch can notice in time.
    let gateway =
        site.gateway().set("REVIEW_CACHE_TTL", "1h").set("HEADER_TIMEOUT", "1h").set("PONG_TIMEOUT", "1h").start();
    gateway.wait_for_metric("account_watch_up", 1);
    let link = gateway.typha().serve(&[]);
    let [mut first, mut second, mut third] =
        tokens.each_ref().map(|token| Host::through_tunnel(gateway.connect(), token, felix()));
    let mut watch = gateway.connect();
    let request = http::head("GET /api/v1/namespaces/default/configmaps?watch=true&resourceVersion=0", &tokens[0], "");
    watch.write_all(request.as_bytes()).unwrap();
    assert!(http::read_head(&mut watch).unwrap().starts_with("HTTP/1.1 200"));

    site.cluster.kubectl(&["delete", "serviceaccount", "-n", HOSTS, "first"]).unwrap();
    assert!(first.end().contains("revoked"));
    assert_eq!(http::read_chunk(&mut watch), None);
    gateway.request("GET /version", &tokens[0], "", b"").expect(401, "not valid");

    let more: Vec<_> = (1..32).map(|_| serval_tests::host::websocket(gateway.connect(), &tokens[2])).collect();
    gateway.request("GET /typha", &tokens[2], http::UPGRADE, b"").expect(429, "32 tunnels and requests");
    drop(more);

    // One that goes while the gateway is not watching.
    let own_token = std::fs::read(site.gateway_token_file()).unwrap();
    std::fs::write(site.gateway_token_file(), "wrong").unwrap();
    site.cluster.stop_api_server();
    site.cluster.start_api_server().unwrap();
    site.cluster.kubectl(&["delete", "serviceaccount", "-n", HOSTS, "second"]).unwrap();
    assert_eq!(gateway.metric("account_watch_up"), 0);
    std::fs::write(site.gateway_token_file(), own_token).unwrap();
    third.read_until(|_| gateway.metric(r#"streams_closed_total{reason="revoked""#) == 2);
    assert!(second.end().contains("revoked"));
    link.send(&[("/a", "1")]);
    third.converge(&[("/a", "1")]);
    assert_eq!(gateway.metric("reviews_total"), 6, "open tunnels of hosts' own accounts cost reviews");
}

/// A watch ends the moment that its grant is revoked, so the change that the test then sends comes just after.
#[needs::test(cluster)]
fn a_change_that_follows_a_revocation_is_not_sent() {
    let site = Site::start();
    site.grant("reader", &format!("--group=system:serviceaccounts:{HOSTS}"), &["watch"], ("", &["configmaps"]));
    let gateway = site.gateway().set("PONG_TIMEOUT", "1h").start();
    gateway.wait_for_metric("account_watch_up", 1);
    let link = gateway.typha().serve(&[]);
    let mut witness = Host::through_tunnel(gateway.connect(), &site.host_token, felix());
    for name in (0..10).map(|number| format!("host-{number}")) {
        let token = site.enroll(&name);
        let mut host = Host::through_tunnel(gateway.connect(), &token, felix());
        host.read_until(|host| host.view.in_sync);
        let mut watch = gateway.connect();
        let request = http::head("GET /api/v1/namespaces/default/configmaps?watch=true&resourceVersion=0", &token, "");
        watch.write_all(request.as_bytes()).unwrap();
        assert!(http::read_head(&mut watch).unwrap().starts_with("HTTP/1.1 200"));
        thread::scope(|scope| {
            scope.spawn(|| site.cluster.kubectl(&["delete", "serviceaccount", "-n", HOSTS, &name]).unwrap());
            assert_eq!(http::read_chunk(&mut watch), None);
            link.send(&[("/after", &name)]);
        });
        witness.converge(&[("/after", &name)]);
        assert!(host.end().contains("revoked"));
        assert_ne!(host.view.content.get("/after"), Some(&name));
    }
}

#[needs::test(cluster)]
fn any_other_credential_is_reviewed_again_while_its_tunnel_is_open() {
    let site = Site::start();
    let token = account(&site, "default", "outsider");
    let gateway = site.gateway().set("REVIEW_CACHE_TTL", "1s").start();
    let (_link, mut host) = (gateway.typha().serve(&[]), Host::through_tunnel(gateway.connect(), &token, felix()));
    site.cluster.kubectl(&["delete", "clusterrolebinding", "outsider"]).unwrap();
    assert!(host.end().contains("revoked"));
}

#[test]
fn taking_a_static_token_out_of_its_file_closes_its_tunnel() {
    let setup = Setup::new();
    setup.file("tokens.csv", &format!("{TOKEN},host,1\nother,other,2"));
    let gateway = setup.start();
    let (link, mut stays, mut goes) =
        (gateway.typha().serve(&[]), gateway.host(), Host::through_tunnel(gateway.connect(), "other", felix()));
    gateway.setup.file("tokens.csv", &format!("{TOKEN},host,1"));
    assert!(goes.end().contains("revoked"));
    link.send(&[("/a", "1")]);
    stays.converge(&[("/a", "1")]);
}

#[needs::test(cluster)]
fn the_list_of_hosts_needs_its_own_right_and_names_the_felix_behind_an_agent() {
    let site = Site::start();
    let gateway = site.gateway().set("PING_INTERVAL", "200ms").start();
    let (_link, state) = (gateway.typha().serve(&[]), gateway.setup.dir.path().join("state"));
    let agent = Agent::start(
        Agent::command(&gateway.kubeconfig("host", &site.host_token), &state).arg("--hostname=metal"),
        &state,
    );
    let _felix = agent.felix(ClientHello { version: "v3.30.7\x1b[2J".to_owned(), ..felix() });
    gateway.request("GET /hosts", &site.host_token, "", b"").expect(403, "nonclusterhosts/hosts");

    site.cluster.kubectl(&["create", "serviceaccount", "viewer"]).unwrap();
    site.grant(
        "viewer",
        "--serviceaccount=default:viewer",
        &["get"],
        ("operator.tigera.io", &["nonclusterhosts/hosts"]),
    );
    let relayed = format!("Serval-Authorization: Bearer {}\r\n", site.cluster.token("default", "viewer").unwrap());
    gateway.request("GET /version", "", &relayed, b"").expect(401, "needs one bearer token");
    let host = wait_for("the agent has named its Felix", || {
        let listing: Value =
            serde_json::from_str(&gateway.request("GET /hosts", "", &relayed, b"").expect(200, "").body).unwrap();
        Some(listing["hosts"][0].clone()).filter(|host| host["felixVersion"].is_string())
    });
    let fields = ["hostname", "identity", "felixVersion", "inSync", "lagSeconds"].map(|name| host[name].clone());
    assert_eq!(json!(fields), json!(["metal", serval_tests::site::HOST_USER, "v3.30.7\u{fffd}[2J", true, 0.0]));
    assert_eq!((gateway.metric(r#"hosts{felix="3.30""#), gateway.metric("hosts")), (1, 1));
}

/// Allows every access review until `hung` is set. From then on it reports each review, and answers none.
fn api_server_that_hangs(setup: &Setup, hung: Arc<AtomicBool>) -> (SocketAddr, mpsc::Receiver<()>) {
    let config = Arc::new(serval_tls::server_config(&setup.pki.issue("api", &["127.0.0.1"]).unwrap().keys, None));
    let (listener, (report, reviews)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let mut unanswered = Vec::new();
        for tcp in listener.incoming().flatten() {
            let mut stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), tcp);
            let Some(head) = http::read_head(&mut stream) else { continue };
            let is_review = http::read_body(&mut stream, &head).is_some() && head.contains("subjectaccessreviews");
            if is_review && !hung.load(SeqCst) {
                let body = json!({"status": {"allowed": true}}).to_string();
                let head = format!("HTTP/1.1 201 Created\r\nConnection: close\r\nContent-Length: {}", body.len());
                let _ = write!(stream, "{head}\r\n\r\n{body}").and_then(|()| stream.flush());
            } else {
                let _ = is_review.then(|| report.send(()));
                unanswered.push(stream);
            }
        }
    });
    (address, reviews)
}

#[test]
fn revocation_by_the_token_file_does_not_wait_for_a_review() {
    let tokens_from = |first| String::from_iter((first..=5).map(|n| format!("token-{n},host-{n},{n}\n")));
    let (hung, setup) = (Arc::new(AtomicBool::new(false)), Setup::new());
    let ((api, reviews), kubeconfig) =
        (api_server_that_hangs(&setup, hung.clone()), setup.dir.path().join("kubeconfig"));
    write_kubeconfig(&kubeconfig, &format!("https://{api}"), &setup.pki.ca_path(), "own").unwrap();
    setup.file("tokens.csv", &tokens_from(0));
    let gateway = setup.set("KUBECONFIG", kubeconfig).set("REVIEW_CACHE_TTL", "1ms").set("PONG_TIMEOUT", "1h").start();
    let _link = gateway.typha().serve(&[]);
    let mut hosts = [0, 1, 2, 3, 4].map(|n| Host::through_tunnel(gateway.connect(), &format!("token-{n}"), felix()));
    hung.store(true, SeqCst);

    // On a slow machine a review may time out first, so one round in which none does is the proof.
    let timed_out = || gateway.metric(r#"reviews_total{kind="access",result="error""#) as usize;
    let mut begun = 0;
    let overtook_a_review = hosts.iter_mut().enumerate().any(|(number, host)| {
        while begun <= timed_out() {
            reviews.recv_timeout(PATIENCE).unwrap();
            begun += 1;
        }
        gateway.setup.file("tokens.csv", &tokens_from(number + 1));
        assert!(host.end().contains("revoked"));
        timed_out() < begun
    });
    assert!(overtook_a_review);
}
