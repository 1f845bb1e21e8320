//! Hosts that move between replicas with a proof of admission.

use std::{
    thread,
    time::{Duration, Instant},
};

use serval_tests::{
    agent::Agent,
    cluster::write_kubeconfig,
    gateway::{Gateway, Setup, TOKEN},
    host::{Host, felix},
    http::{self, UPGRADE},
    process::{Process, eventually, free_port},
    proofs::{connect, obtain, show},
    site::{HOST_ACCOUNT, HOSTS, Site},
    switch::Switch,
    tools,
};

const ACCEPTED: (u16, &str) = (101, "accepted");
const TOKEN_REVIEWS: &str = r#"reviews_total{kind="token""#;

/// Its replicas share a secret, as those of an install do.
fn with_secret(site: &Site) -> Setup {
    let setup = site.gateway().set("PONG_TIMEOUT", "1h");
    let secret = setup.file("secret", &"a".repeat(32));
    setup.set("TICKET_SECRET_PATH", secret)
}

fn watching(setup: Setup) -> Gateway {
    let gateway = setup.start();
    gateway.wait_for_metric("account_watch_up", 1);
    gateway
}

fn revoke(site: &Site, name: &str) {
    site.cluster.kubectl(&["delete", "serviceaccount", "-n", HOSTS, name]).unwrap();
}

#[needs::test(cluster)]
fn hosts_move_to_a_replica_that_has_just_started_for_one_review_in_all_and_a_bad_proof_is_reviewed() {
    let site = Site::start();
    let first = watching(with_secret(&site).set("REVIEW_CACHE_TTL", "1h").set("LOG_LEVEL", "debug"));
    let hosts = ["a", "b", "c", "d", "e"].map(|name| {
        let token = site.enroll(name);
        (obtain(&first, name, &token).unwrap(), token)
    });
    let second = first.setup.replica().start();
    thread::scope(|scope| {
        for (proof, token) in &hosts {
            scope.spawn(|| assert_eq!(show(&second, token, proof).0, 101));
        }
    });
    assert_eq!(["reviews_total", TOKEN_REVIEWS, "proofs_total"].map(|name| second.metric(name)), [1, 0, 5]);

    // A move gives no later proof, and so does not put off the next review.
    let [(proof, token), (_, others_token), ..] = &hosts;
    assert_eq!(Host::as_agent(connect(&second), "a", token, Some(proof)).session.take_proof(), None);
    assert_eq!(obtain(&first, "a", token).as_ref(), Some(proof), "a cached verdict is no new review");

    // It opens only the tunnel.
    let request = http::head("GET /version", token, &format!("Serval-Proof: {proof}\r\n"));
    http::exchange(&mut connect(&second), request.as_bytes()).expect(200, "gitVersion");
    assert_eq!(second.metric(TOKEN_REVIEWS), 1);

    // With another token it counts for nothing, be that good or bad.
    assert_eq!(show(&second, others_token, proof), (101, "invalid"));
    assert_eq!(second.metric(TOKEN_REVIEWS), 2);
    assert_eq!(show(&second, "wrong", proof), (401, "invalid"));
    assert_eq!(show(&second, proof, proof), (401, "invalid"));
    assert_eq!(show(&second, "", proof).0, 401);
    for forged in ["", "\u{e9}", &proof[1..], &proof.to_uppercase(), &"A".repeat(20_000)] {
        assert_eq!(show(&second, token, forged), (101, "invalid"));
    }

    // Nor does it count at another cluster's gateway, at one that takes other tokens, or past the interval.
    let stranger = watching(site.gateway());
    assert_eq!((show(&stranger, token, proof), stranger.metric(TOKEN_REVIEWS)), ((101, "invalid"), 1));
    assert_eq!(show(&stranger, token, &obtain(&stranger, "a", token).unwrap()), ACCEPTED);
    assert_eq!(show(&watching(first.setup.replica().set("TOKEN_AUDIENCES", "other")), token, proof), (401, "invalid"));
    let brief = watching(first.setup.replica().set("HOST_REVIEW_INTERVAL", "1ms"));
    assert_eq!(show(&brief, token, proof), (101, "expired"));

    // These end within 40 s and 2 s, which no proof may put off.
    site.grant("static", "--user=host", &["get"], ("operator.tigera.io", &["nonclusterhosts/tunnel"]));
    assert_eq!([&site.host_token, TOKEN].map(|token| obtain(&first, "any", token)), [None, None]);
    for log in [&first, &second].map(|gateway| gateway.process.log()) {
        assert!(log.contains("status=101"), "{log}");
        assert!(!log.contains(&proof[20..]) && !log.contains(token.as_str()));
    }
}

#[needs::test(cluster)]
fn an_agent_whose_first_proof_has_lapsed_survives_a_killed_replica_without_a_review() {
    const INTERVAL: Duration = Duration::from_secs(12);
    let site = Site::start();
    let first = watching(with_secret(&site).set("HOST_REVIEW_INTERVAL", "1s").set("PING_INTERVAL", "200ms"));
    let replica = |interval: Duration| {
        let setup = first.setup.replica().set("HOST_REVIEW_INTERVAL", format!("{}s", interval.as_secs()));
        let gateway = watching(setup);
        (gateway.typha().serve(&[]), gateway)
    };
    let (_link, balancer) = (first.typha().serve(&[]), Switch::to(first.https));
    let [kubeconfig, state] = ["host.kubeconfig", "state"].map(|name| first.setup.dir.path().join(name));
    let url = format!("https://{}", balancer.address);
    write_kubeconfig(&kubeconfig, &url, &first.setup.pki.ca_path(), &site.enroll("metal")).unwrap();
    let _agent = Agent::start(Agent::command(&kubeconfig, &state).arg("--hostname=metal"), &state);
    first.wait_for_metric("streams", 1);
    let joined = Instant::now();

    let ((_link, second), (_other_link, mut third)) = (replica(INTERVAL), replica(1000 * INTERVAL));
    eventually("the first proof is too old for the second replica", || joined.elapsed() > INTERVAL);
    balancer.fail_over(Some(second.https));
    second.wait_for_metric("streams", 1);
    assert_eq!(second.metric(r#"proofs_total{result="accepted""#), 1);

    balancer.fail_over(Some(third.https));
    third.wait_for_metric("streams", 1);
    third.restart();
    let _link = third.typha().serve(&[]);
    third.wait_for_metric("streams", 1);
    assert_eq!([TOKEN_REVIEWS, r#"proofs_total{result="accepted""#].map(|name| third.metric(name)), [0, 1]);
}

#[needs::test(cluster)]
fn a_proof_does_not_outlast_its_account_its_secret_or_its_right() {
    let site = Site::start();
    let kubectl = |words: &str| site.cluster.kubectl(&Vec::from_iter(words.split(' '))).unwrap();
    let first = watching(with_secret(&site).set("REVIEW_CACHE_TTL", "1ms"));
    let [deleted, recreated, lingering, kept] = ["deleted", "recreated", "lingering", "kept"].map(|name| {
        let token = site.enroll(name);
        (obtain(&first, name, &token).unwrap(), token)
    });
    let shown = |gateway: &Gateway, (proof, token): &(String, String)| show(gateway, token, proof);

    // The API server reuses its verdict on a token for 10 s, so this Secret goes first and is looked at last.
    kubectl("create secret generic -n serval-hosts credential");
    let token = kubectl("create token -n serval-hosts kept --bound-object-kind=Secret --bound-object-name=credential");
    let brief = watching(first.setup.replica().set("HOST_REVIEW_INTERVAL", "4s").set("REVIEW_CACHE_TTL", "1h"));
    let lost = (obtain(&first, "kept", &token).unwrap(), token);
    let mut on_lost = Host::as_agent(connect(&brief), "kept", &lost.1, Some(&lost.0));
    kubectl("delete secret -n serval-hosts credential");

    let second = watching(first.setup.replica());
    let mut on_deleted = Host::as_agent(connect(&second), "deleted", &deleted.1, Some(&deleted.0));
    assert_eq!(second.metric(TOKEN_REVIEWS), 0);
    revoke(&site, "recreated");
    site.enroll("recreated");
    kubectl(r#"patch serviceaccount -n serval-hosts lingering -p {"metadata":{"finalizers":["example.com/hold"]}}"#);
    kubectl("delete serviceaccount -n serval-hosts lingering --wait=false");
    revoke(&site, "deleted");
    assert!(on_deleted.end().contains("revoked"));
    let fresh = first.setup.replica().start();
    for host in [&deleted, &recreated, &lingering] {
        assert_eq!(shown(&second, host), (401, "withdrawn"));
        assert_eq!(shown(&fresh, host).1, "withdrawn");
    }
    assert_eq!(shown(&fresh, &kept), ACCEPTED);

    assert!(on_lost.end().contains("revoked"));
    assert_eq!(shown(&brief, &lost), (401, "expired"));
    // Where it has not expired, one refusal of its token ends it.
    let request = http::head("GET /typha", &lost.1, UPGRADE);
    http::exchange(&mut connect(&second), request.as_bytes()).expect(401, "not valid");
    assert_eq!(shown(&second, &lost), (401, "withdrawn"));

    kubectl(&format!("delete clusterrolebinding {HOST_ACCOUNT}"));
    eventually("the hosts' right is gone", || shown(&second, &kept) == (403, "withdrawn"));
    let own = format!("--serviceaccount={HOSTS}:kept");
    site.grant("own", &own, &["get"], ("operator.tigera.io", &["nonclusterhosts/tunnel"]));
    eventually("a right of one host's own takes a review", || shown(&second, &kept) == (101, "withdrawn"));
}

#[needs::test(calico)]
fn in_an_outage_a_proof_opens_any_replica_even_a_new_one_unless_its_host_was_revoked() {
    let mut site = Site::start();
    site.cluster.install_crds(&tools::data("calico-3.32-crds.yaml")).unwrap();
    let (mut typha, port) = (tools::calico("3.32", "typha"), free_port().to_string());
    typha.env("KUBECONFIG", &site.cluster.kubeconfig).env("TYPHA_DATASTORETYPE", "kubernetes");
    typha.envs([("TYPHA_SERVERHOST", "127.0.0.1"), ("TYPHA_SERVERPORT", &port)]);
    typha.envs([("TYPHA_LOGFILEPATH", "none"), ("TYPHA_LOGSEVERITYSYS", "none")]);
    let _typha = Process::spawn("calico-typha", &mut typha).unwrap();
    let first = watching(with_secret(&site).set("TYPHA_ENDPOINT", format!("127.0.0.1:{port}")));
    let [kept, recreated, deleted] = ["kept", "recreated", "deleted"].map(|name| {
        let token = site.enroll(name);
        (obtain(&first, name, &token).unwrap(), token)
    });

    let mut witness = Host::through_tunnel(first.connect(), &site.host_token, felix());
    let has_profile = |host: &Host| host.view.content.keys().any(|key| key.contains("ksa.serval-hosts.deleted"));
    witness.read_until(|host| host.view.in_sync && has_profile(host));
    revoke(&site, "recreated");
    site.enroll("recreated");
    revoke(&site, "deleted");
    witness.read_until(|host| !has_profile(host));
    let (running, strict) =
        (watching(first.setup.replica()), watching(first.setup.replica().set("OUTAGE_GRACE", "1ms")));

    site.cluster.stop_api_server();
    let new = first.setup.replica().start();
    eventually("the new replica has Typha's data", || new.is_ready());
    for gateway in [&running, &new] {
        gateway.wait_for_metric("account_watch_up", 0);
        let statuses = [&kept, &recreated, &deleted].map(|(proof, token)| show(gateway, token, proof).0);
        assert_eq!((statuses, gateway.metric("outage_admissions_total")), ([101, 503, 503], 1));
    }
    assert_eq!(show(&strict, &kept.1, &kept.0), (503, "unchecked"));
    assert_eq!(show(&new, &deleted.1, &kept.0), (503, "invalid"));
}
