//! Legacy mode's signer, and the agent's requests to it.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{CertificateParams, DnType, KeyPair};
use serde_json::{Value, json};
use serval_tests::{
    installed::{
        calico::{self, V1, object},
        keys::{Pair, decode},
        stage::{Host, Stage, assert_has},
        world::{LEGACY, items, text},
    },
    process::{Process, eventually},
};

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const CLIENT: &str = "typha-client-noncluster-host";

/// Asks as `account` for the certificate of `host`, and returns the request's path.
fn ask(stage: &Stage, account: &str, host: &str, common_name: &str, names: &[&str]) -> String {
    let mut params = CertificateParams::new(names.iter().map(|name| name.to_string()).collect::<Vec<_>>()).unwrap();
    params.distinguished_name.push(DnType::CommonName, common_name);
    let pem = params.serialize_request(&KeyPair::generate().unwrap()).unwrap().pem().unwrap();
    let name = format!("node-certs-noncluster-host:{host}:{}", serval_tests::process::free_port());
    let body = json!({
        "metadata": {"labels": {"operator.tigera.io/csr": "x", "nonclusterhost.tigera.io/hostname": host}},
        "spec": {"request": BASE64_STANDARD.encode(pem), "signerName": "tigera.io/operator-signer", "usages": ["server auth"]},
    });
    let file = stage.world.cluster.dir().join("request.json");
    fs::write(&file, object("certificates.k8s.io/v1", "CertificateSigningRequest", None, &name, body).to_string())
        .unwrap();
    let asker = format!("--as=system:serviceaccount:serval-hosts:{account}");
    stage.world.cluster.kubectl(&["create", &asker, "--validate=false", "-f", file.to_str().unwrap()]).unwrap();
    format!("{REQUESTS}/{name}")
}

#[needs::test(install)]
fn a_host_gets_its_own_certificate_and_no_other() {
    let stage = Stage::new(calico::CALICO_3_32, &[]);
    let world = &stage.world;
    calico::OPERATOR.install(world);
    world.declare(json!({"typhaEndpoint": "192.0.2.1:5473"}));
    world.child("deployments", LEGACY);
    world.condition("SignerEnabled", "True", "");

    let (host, string) = (Host::new(), stage.enroll(&["db-1", "--no-endpoint"]));
    assert_has(&host.run(&["join", &string]).unwrap_err(), "no HostEndpoint has the node db-1");
    assert!(host.snapshot().is_empty());
    let mut endpoint = calico::host_endpoint(V1, "db-1", true);
    endpoint["metadata"]["name"] = json!("under-another-name");
    world.apply(vec![
        endpoint,
        calico::host_endpoint(V1, "db-2", true),
        calico::host_endpoint(V1, "tigera-noncluster-host", true),
    ]);
    host.run(&["join", &string]).unwrap();
    let felix = host.felix_env();
    assert_eq!(
        (&*felix["FELIX_TYPHAADDR"], &*felix["FELIX_TYPHACN"]),
        ("192.0.2.1:5473", "typha-server-noncluster-host")
    );

    let ca = text(&world.child("configmaps", "serval-ca-bundle")["data"]["ca.crt"]).to_owned();
    let is_valid_in = |cert: &str, hours: i64, purpose: &str| {
        let at = (time::OffsetDateTime::now_utc().unix_timestamp() + hours * 3600).to_string();
        Pair { cert: cert.into(), key: String::new() }
            .verifies(&ca, &["-x509_strict", "-purpose", purpose, "-attime", &at])
    };
    let first = host.read("state/typha-client.crt");
    assert!(is_valid_in(&first, 23, "sslclient") && !is_valid_in(&first, 25, "sslclient"));

    for (account, name, common_name, names, cause) in [
        ("db-1", "db-2", CLIENT, &[][..], "is not the host db-2"),
        ("tigera-noncluster-host", "db-2", CLIENT, &[], "is not the host db-2"),
        ("tigera-noncluster-host", "tigera-noncluster-host", CLIENT, &[], "is not the host"),
        ("db-1", "db-1", "typha-server-noncluster-host", &[], "its CN must be"),
        ("db-1", "db-1", CLIENT, &["192.0.2.1"], "IP address"),
    ] {
        let request = world
            .until(&ask(&stage, account, name, common_name, names), "it is answered", |r| r["status"] != json!({}));
        let verdict = &request["status"]["conditions"][0];
        assert!(verdict["type"] == "Denied" && request["status"]["certificate"].is_null(), "{request}");
        assert_has(text(&verdict["message"]), cause);
    }
    // Serval's CA also vouches for the gateway, so no host may get a name or a server's purpose from it.
    let greedy = ask(&stage, "db-1", "db-1", CLIENT, &["hosts.example.com"]);
    let signed = decode(
        &world.until(&greedy, "it is signed", |r| r["status"]["certificate"].is_string())["status"]["certificate"],
    );
    assert!(!is_valid_in(&signed, 0, "sslserver"));
    assert!(!Pair { cert: signed, key: String::new() }.names().contains("example"));

    // One that lapsed while the host was off is renewed, with the same key.
    let own_ca = Pair::of(&world.get("/api/v1/namespaces/serval-system/secrets/serval-ca"));
    let lapsed = own_ca.issue(CLIENT, &[], -1);
    fs::write(host.path("state/typha-client.crt"), &lapsed.cert).unwrap();
    fs::write(host.path("state/typha-client.key"), &lapsed.key).unwrap();
    assert_has(&String::from_utf8_lossy(&host.command(&["doctor"]).output().unwrap().stdout), "certificate expired on");
    let _agent = Process::spawn("serval-agent", &mut host.command(&["run"])).unwrap();
    host.wait_until_ready();
    assert!(is_valid_in(&host.read("state/typha-client.crt"), 23, "sslclient"));
    assert_eq!(host.read("state/typha-client.key"), lapsed.key);

    let enterprise = json!({"spec": {"variant": "TigeraSecureEnterprise"}});
    world.apply(vec![object("operator.tigera.io/v1", "Installation", None, "default", enterprise)]);
    world.condition("SignerEnabled", "False", "Enterprise");
    let theirs = ask(&stage, "db-1", "db-1", CLIENT, &[]);
    world.settle();
    assert_eq!(world.get(&theirs)["status"], json!({}));

    // Without the right, the review fails.
    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/tigera-noncluster-host";
    let rules = items(&world.get(role)["rules"])
        .iter()
        .filter(|rule| rule["apiGroups"][0] != "certificates.tigera.io")
        .cloned()
        .collect::<Value>();
    world.send("PATCH", role, json!({"rules": rules}));
    world.delete("/apis/operator.tigera.io/v1/installations/default");
    eventually("it is denied", || world.get(&theirs)["status"].to_string().contains("may not create"));
}
