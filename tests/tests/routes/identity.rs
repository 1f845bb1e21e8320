//! Who gets in, and with which rights.

use std::{fs, thread, time::SystemTime};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::{Value, json};
use serval_tests::{
    gateway::{Gateway, Setup, TOKEN},
    http::UPGRADE,
    openssl::OpenSsl,
    process::{eventually, run},
    receiver::Receiver,
    site::{HOST_ACCOUNT, HOST_USER, HOSTS, Site},
};

use crate::FLOWS;

const TUNNEL: (&str, &[&str]) = ("operator.tigera.io", &["nonclusterhosts/tunnel"]);

fn whoami(gateway: &Gateway, token: &str) -> serval_tests::http::Response {
    let review = br#"{"apiVersion":"authentication.k8s.io/v1","kind":"SelfSubjectReview"}"#;
    gateway.request(
        "POST /apis/authentication.k8s.io/v1/selfsubjectreviews",
        token,
        "Content-Type: application/json\r\n",
        review,
    )
}

fn user(gateway: &Gateway, token: &str) -> Value {
    serde_json::from_str::<Value>(&whoami(gateway, token).expect(201, "").body).unwrap()["status"]["userInfo"].take()
}

#[needs::test(cluster)]
fn each_route_needs_a_valid_token_and_its_own_right() {
    let site = Site::start();
    let (receiver, setup) = Receiver::behind(site.gateway().set("REVIEW_CACHE_TTL", "1s"));
    let gateway = setup.start();
    let routes = [
        ("GET /typha", "nonclusterhosts/tunnel"),
        ("GET /version", "nonclusterhosts/tunnel"),
        (FLOWS, "flowlogs"),
        ("POST /ingestion/api/v1/dns/logs/bulk", "dnslogs"),
        ("POST /ingestion/api/v1/policy_activity/logs/bulk", "policyactivity"),
    ];
    let ask =
        |route: &str, token: &str| gateway.request(route, token, if route == "GET /typha" { UPGRADE } else { "" }, b"");
    site.cluster.kubectl(&["create", "serviceaccount", "-n", "default", "dns-only"]).unwrap();
    let dns_only = site.cluster.token("default", "dns-only").unwrap();
    let other_audience =
        site.cluster.kubectl(&["create", "token", "-n", HOSTS, HOST_ACCOUNT, "--audience=other"]).unwrap();
    let forged = format!("{}.{}", site.host_token.rsplit_once('.').unwrap().0, dns_only.rsplit_once('.').unwrap().1);
    for (route, right) in routes {
        for token in ["", "unknown", "a.b.c", &forged, other_audience.trim(), &"x".repeat(20_000)] {
            ask(route, token).expect(401, "Unauthorized");
        }
        // With a cluster, a static token is an identity like any other.
        for token in [&dns_only, TOKEN] {
            ask(route, token).expect(403, right);
        }
    }
    assert!(receiver.take().is_empty());
    assert_eq!(routes.map(|(route, _)| ask(route, &site.host_token).status), [101, 200, 201, 201, 201]);

    site.grant("dns", "--serviceaccount=default:dns-only", &["create"], ("linseed.tigera.io", &["dnslogs"]));
    eventually("the new right holds", || {
        routes.map(|(route, _)| ask(route, &dns_only).status) == [403, 403, 403, 201, 403]
    });
    site.cluster.kubectl(&["delete", "serviceaccount", "-n", "default", "dns-only"]).unwrap();
    eventually("the token is no longer valid", || ask(routes[3].0, &dns_only).status == 401);

    let picky = site.gateway().set("TOKEN_AUDIENCES", "serval,other").start();
    assert_eq!([other_audience.trim(), &site.host_token].map(|token| whoami(&picky, token).status), [201, 401]);
}

#[needs::test(cluster)]
fn one_token_costs_one_review_of_each_kind_however_many_ask_at_once() {
    let site = Site::start();
    let gateway = site.gateway().set("REVIEW_CACHE_TTL", "1h").start();
    let open =
        || (0..5).for_each(|_| _ = gateway.request("GET /typha", &site.host_token, UPGRADE, b"").expect(101, ""));
    thread::scope(|scope| (0..40).for_each(|_| _ = scope.spawn(open)));
    let metrics = site.cluster.kubectl(&["get", "--raw", "/metrics"]).unwrap();
    for resource in ["tokenreviews", "subjectaccessreviews"] {
        let ours = |line: &&str| {
            line.starts_with("apiserver_request_total") && line.contains(&format!("resource=\"{resource}\""))
        };
        let counts: Vec<_> = metrics.lines().filter(ours).filter_map(|line| line.rsplit(' ').next()).collect();
        assert_eq!(counts, ["1"], "{resource}");
    }
}

#[needs::test(cluster)]
fn the_shipped_role_impersonates_only_hosts_and_a_wider_one_never_masters() {
    let site = Site::start();
    let setup = site.gateway().set("IMPERSONATE_EXTRAS", "example.net/none");
    setup.file("tokens.csv", "alices,alice,42,\"ops,dev\"\nroots,root,0,system:masters\n");
    site.grant("people", "--group=system:authenticated", &["get"], TUNNEL);
    site.cluster.kubectl(&["create", "serviceaccount", "outsider"]).unwrap();
    let gateway = setup.start();
    for token in ["alices", &site.cluster.token("default", "outsider").unwrap()] {
        whoami(&gateway, token).expect(403, "cannot impersonate");
    }
    assert_eq!(user(&gateway, &site.host_token)["extra"], Value::Null, "an extra that is not allowed was passed on");

    site.grant("wider", "--serviceaccount=calico-system:serval", &["impersonate"], ("", &["users", "groups"]));
    let alice = json!({"username": "alice", "uid": "42", "groups": ["ops", "dev", "system:authenticated"]});
    assert_eq!(user(&gateway, "alices"), alice);
    whoami(&gateway, "roots").expect(403, "never impersonates");
    whoami(&gateway, "admin-token").expect(403, "never impersonates");
}

/// A JWT that OpenSSL signed with `<key>.key`.
fn jwt(openssl: &OpenSsl, key: &str, algorithm: &str, claims: &Value) -> String {
    let header = json!({"alg": algorithm, "typ": "JWT"});
    let signed = [&header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    fs::write(openssl.path("signed"), &signed).unwrap();
    let digest = if algorithm == "RS512" { "sha512" } else { "sha256" };
    openssl.run(&format!("dgst -{digest} -sign {key}.key -out signature signed"));
    let signature = if algorithm == "none" { Vec::new() } else { fs::read(openssl.path("signature")).unwrap() };
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

#[needs::test(cluster, "openssl")]
fn a_tigera_jwt_is_judged_by_its_ca_alone() {
    let site = Site::start();
    let openssl = OpenSsl::new(site.cluster.dir());
    openssl.ca("signer", "tigera-operator-signer");
    openssl.ca("other", "another-ca");
    openssl.leaf("leaf", "tigera-operator-signer", "signer", &["basicConstraints=CA:FALSE"]);
    let setup = site.gateway();
    let bundle =
        setup.file("issuer.crt", &["leaf.crt", "other.crt", "signer.crt"].map(|file| openssl.read(file)).concat());
    let gateway = setup.set("TIGERA_ISSUER_CA_BUNDLE_PATH", bundle).set("REVIEW_CACHE_TTL", "1h").start();

    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let claims = json!({"iss": "tigera-operator-signer", "aud": "serval", "sub": HOST_USER, "exp": now() + 3600, "groups": ["system:masters"]});
    let with = |name: &str, value: Value| {
        let mut claims = claims.clone();
        claims.as_object_mut().unwrap().remove(name);
        claims.as_object_mut().unwrap().extend((!value.is_null()).then(|| (name.to_owned(), value)));
        jwt(&openssl, "signer", "RS256", &claims)
    };
    let good = jwt(&openssl, "signer", "RS256", &claims);
    let uid = site.cluster.get(&["serviceaccount", "-n", HOSTS, HOST_ACCOUNT]).unwrap()["metadata"]["uid"].take();
    let groups = ["system:serviceaccounts", "system:serviceaccounts:serval-hosts", "system:authenticated"];
    assert_eq!(user(&gateway, &good), json!({"username": HOST_USER, "uid": uid, "groups": groups}));

    for bad in [
        jwt(&openssl, "leaf", "RS256", &claims),
        jwt(&openssl, "other", "RS256", &claims),
        jwt(&openssl, "signer", "RS512", &claims),
        jwt(&openssl, "signer", "HS256", &claims),
        jwt(&openssl, "signer", "none", &claims),
        with("aud", Value::Null),
        with("aud", json!("linseed")),
        with("exp", Value::Null),
        with("exp", json!(now() - 1)),
        with("nbf", json!(now() + 3000)),
        with("sub", json!("admin")),
        with("sub", json!("system:serviceaccount:serval-hosts:absent")),
        with("sub", json!("system:serviceaccount:serval-hosts:../../default/serviceaccounts/x")),
    ] {
        whoami(&gateway, &bad).expect(401, "Unauthorized");
    }
    assert_eq!(gateway.metric(r#"reviews_total{kind="token""#), 0, "a token of this issuer fell through");
    whoami(&gateway, &with("iss", Value::Null)).expect(401, "Unauthorized");
    whoami(&site.gateway().start(), &good).expect(401, "Unauthorized");

    // The verdict is cached for an hour, and the token still ends on time.
    let brief = with("exp", json!(now() + 8));
    whoami(&gateway, &brief).expect(201, HOST_USER);
    eventually("the token has expired", || whoami(&gateway, &brief).body.contains("has expired"));

    let only_a_leaf = run(gateway.setup.command().env("SERVAL_TIGERA_ISSUER_CA_BUNDLE_PATH", openssl.path("leaf.crt")));
    assert!(only_a_leaf.unwrap_err().contains("CA:TRUE"));
}

#[test]
fn with_no_cluster_a_static_token_has_the_tunnel_and_the_logs_but_no_api() {
    let (_receiver, setup) = Receiver::behind(Setup::new());
    let gateway = setup.start();
    gateway.request("GET /typha", TOKEN, UPGRADE, b"").expect(101, "");
    gateway.request(FLOWS, TOKEN, "", b"{}").expect(201, "");
    gateway.request("GET /api", TOKEN, "", b"").expect(503, "no cluster configured");
    gateway.request("GET /api", "wrong", "", b"").expect(401, "Unauthorized");
}
