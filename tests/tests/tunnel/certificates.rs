//! Every certificate shape in use, on both sides of mTLS: one gateway follows another's direct listener.

use std::{fs, process::Stdio};

use serval_tests::{
    gateway::{Gateway, Setup},
    openssl::OpenSsl,
    process::{Process, eventually},
    typha::Link,
};

const OPERATOR: &[&str] = &["subjectAltName=DNS:typha", "extendedKeyUsage=serverAuth,clientAuth"];

/// A gateway that stands in for Typha, with `server.crt`, for clients of `clients.crt`.
fn typha(openssl: &OpenSsl, client: (&str, &str)) -> (Gateway, Link) {
    let setup = Setup::new().set("DIRECT_PORT", "0").set("DIRECT_CA_BUNDLE_PATH", openssl.path("bundle.crt"));
    let setup =
        setup.set("DIRECT_CERT_PATH", openssl.path("server.crt")).set("DIRECT_KEY_PATH", openssl.path("server.key"));
    let gateway = setup.set(client.0, client.1).start();
    let link = gateway.typha().serve(&[("/a", "1")]);
    (gateway, link)
}

fn follower(openssl: &OpenSsl, typha: &Gateway) -> Setup {
    (Setup::new().set("TYPHA_PLAINTEXT", "").set("TYPHA_ENDPOINT", typha.direct.unwrap().to_string()))
        .set("TYPHA_CA_BUNDLE_PATH", openssl.path("bundle.crt"))
        .set("TYPHA_CLIENT_CERT_PATH", openssl.path("client.crt"))
        .set("TYPHA_CLIENT_KEY_PATH", openssl.path("client.key"))
}

fn shape(extensions: &[&str], edit: impl FnOnce(&OpenSsl)) -> (tempfile::TempDir, OpenSsl) {
    let dir = tempfile::tempdir().unwrap();
    let openssl = OpenSsl::new(dir.path());
    openssl.ca("ca", "signer");
    openssl.leaf("server", "typha-server", "ca", extensions);
    openssl.leaf("client", "typha-client", "ca", extensions);
    fs::copy(openssl.path("ca.crt"), openssl.path("bundle.crt")).unwrap();
    edit(&openssl);
    (dir, openssl)
}

fn rewrite(openssl: &OpenSsl, file: &str, content: impl FnOnce(String) -> String) {
    fs::write(openssl.path(file), content(openssl.read(file))).unwrap();
}

/// The stream flows between two gateways, and OpenSSL gets in with TLS 1.2 and 1.3.
fn works(extensions: &[&str], edit: impl FnOnce(&OpenSsl)) {
    let (_dir, openssl) = shape(extensions, |openssl| {
        ["client.crt", "client.key"]
            .iter()
            .for_each(|file| _ = fs::copy(openssl.path(file), openssl.path(&format!("plain-{file}"))));
        edit(openssl);
    });
    let (typha, _link) = typha(&openssl, ("DIRECT_CLIENT_CN", "typha-client"));
    follower(&openssl, &typha).start().host().converge(&[("/a", "1")]);
    for (count, version) in [(1, "-tls1_2"), (2, "-tls1_3")] {
        let options = "-cert plain-client.crt -key plain-client.key -CAfile ca.crt -verify_return_error";
        let mut client = openssl.command(&format!("s_client {version} {options} -connect {}", typha.direct.unwrap()));
        let closed = typha.metric("streams_closed_total");
        assert!(client.stdin(Stdio::null()).output().unwrap().status.success(), "{version}");
        eventually(&format!("connection {count} became a stream"), || typha.metric("streams_closed_total") > closed);
    }
    assert_eq!(typha.metric("connections_rejected_total"), 0);
}

#[needs::test("openssl")]
fn the_operators_shape_works() {
    works(OPERATOR, |openssl| {
        let ca = openssl.read("ca.crt");
        ["server.crt", "client.crt"].iter().for_each(|file| rewrite(openssl, file, |leaf| leaf + &ca));
        rewrite(openssl, "bundle.crt", |ca| {
            format!("# certificate name: a/b\n{}\n# and\n{ca}", openssl.read("plain-client.crt"))
        });
    });
}

#[needs::test("openssl")]
fn kubesprays_shape_with_no_san_works() {
    works(&["basicConstraints=CA:FALSE"], |_| {});
}

#[needs::test("openssl")]
fn x509_v1_leaves_work() {
    works(&[], |_| {});
}

#[needs::test("openssl")]
fn files_work_as_people_save_them() {
    works(OPERATOR, |openssl| {
        // A SEC1 key behind its parameters, a PKCS#8 key in one file with its certificate, and the CA first.
        openssl.run("ecparam -name prime256v1 -genkey -out server.key");
        openssl.leaf("server", "typha-server", "ca", OPERATOR);
        rewrite(openssl, "server.crt", |leaf| openssl.read("ca.crt").trim().to_owned() + &leaf);
        rewrite(openssl, "client.key", |_| {
            openssl.run("x509 -text -in client.crt") + &openssl.run("pkey -in client.key")
        });
        rewrite(openssl, "client.crt", |text| text.lines().map(|line| format!("    {line}  \r\n")).collect());
        let utf16: Vec<u8> =
            format!("\u{feff}{}", openssl.read("ca.crt")).encode_utf16().flat_map(u16::to_le_bytes).collect();
        fs::write(openssl.path("bundle.crt"), utf16).unwrap();
    });
}

#[needs::test("openssl")]
fn a_uri_san_names_either_side() {
    let (_dir, openssl) = shape(&["subjectAltName=URI:spiffe://cluster/calico"], |_| {});
    let (typha, _link) = typha(&openssl, ("DIRECT_CLIENT_URI_SAN", "spiffe://cluster/calico"));
    let expecting = |uri: &str| follower(&openssl, &typha).set("TYPHA_SERVER_URI_SAN", uri).start();
    expecting("spiffe://cluster/calico").host().converge(&[("/a", "1")]);
    expecting("spiffe://cluster/cali").process.wait_for_output("it names someone else").unwrap();
}

#[needs::test("openssl")]
fn a_bad_typha_is_refused_with_the_reason_and_there_is_no_fallback() {
    type Edit = fn(&OpenSsl);
    let cases: [(&[&str], Edit, &str); 6] = [
        // A host name in a SAN is not Calico's check.
        (
            OPERATOR,
            |o| o.leaf("server", "other", "ca", &["subjectAltName=DNS:typha-server,IP:127.0.0.1"]),
            "names someone else",
        ),
        (OPERATOR, |o| o.leaf("server", "typha-server", "ca", &["extendedKeyUsage=clientAuth"]), "extended key usage"),
        (&[], expire, "it has expired"),
        // Another CA under the same name.
        (&[], |o| _ = (o.ca("twin", "signer"), o.leaf("server", "typha-server", "twin", &[])), "no CA in the bundle"),
        // A leaf in the bundle may not sign.
        (OPERATOR, |o| forge(o, OPERATOR), "no CA in the bundle"),
        (&[], |o| forge(o, &[]), "no CA in the bundle"),
    ];
    fn expire(openssl: &OpenSsl) {
        openssl.run("req -new -key server.key -subj /CN=typha-server -out request");
        openssl.run("x509 -req -in request -CA ca.crt -CAkey ca.key -days 0 -out server.crt");
        // It ends within this second. Newer versions of OpenSSL refuse an earlier end.
        std::thread::sleep(std::time::Duration::from_secs(2));
    }
    fn forge(openssl: &OpenSsl, extensions: &[&str]) {
        rewrite(openssl, "bundle.crt", |ca| ca + &openssl.read("client.crt"));
        openssl.leaf("server", "typha-server", "client", extensions);
    }
    for (extensions, edit, reason) in cases {
        let (_dir, openssl) = shape(extensions, edit);
        let (typha, _link) = typha(&openssl, ("DIRECT_CLIENT_CN", "typha-client"));
        let setup = follower(&openssl, &typha);
        let process = Process::spawn("serval-gateway", &mut setup.command()).unwrap();
        ["expected CN \\\"typha-server\\\"", "issued by", "valid from", reason]
            .iter()
            .for_each(|text| process.wait_for_output(text).unwrap());
        assert_eq!(typha.metric("streams_synced_total"), 0);
    }
}

#[test]
fn a_new_serving_pair_is_picked_up_and_half_of_one_is_not() {
    let (gateway, other) = (Setup::new().start(), Setup::new());
    let _link = gateway.typha().serve(&[]);
    let (expiry, dir) = (r#"certificate_expiry_timestamp_seconds{certificate="server""#, gateway.setup.dir.path());
    assert!(gateway.metric(expiry) > 2_000_000_000);
    let replace = |file: &str| fs::rename(other.dir.path().join(file), dir.join(file)).unwrap();

    replace("gateway.crt");
    eventually("the mismatch is logged", || {
        gateway.host().converge(&[]);
        gateway.process.log().contains("does not belong")
    });
    replace("gateway.key");
    eventually("the pair is loaded", || gateway.metric(expiry) > 0 && gateway.process.log().contains("reloaded"));
    let stream = serval_tests::http::connect(gateway.https, other.pki.bundle().unwrap(), None);
    serval_tests::host::websocket(stream, serval_tests::gateway::TOKEN);
}
