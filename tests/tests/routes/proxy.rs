//! Real kubectl, and hand-written requests, through the gateway.

use std::{io::Write, path::PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use serval_tests::{
    gateway::Gateway,
    http,
    process::{Process, eventually, run},
    receiver::Receiver,
    site::{HOST_ACCOUNT, HOST_USER, HOSTS, Site},
};

struct Caller<'a> {
    site: &'a Site,
    kubeconfig: PathBuf,
}

impl<'a> Caller<'a> {
    fn host(site: &'a Site, gateway: &Gateway) -> Self {
        Self { site, kubeconfig: gateway.kubeconfig("host", &site.host_token) }
    }

    fn kubectl(&self, arguments: &str) -> Result<String, String> {
        run(self.site.cluster.kubectl_command(&self.kubeconfig).unwrap().args(arguments.split(' ')))
    }

    fn spawn(&self, arguments: &str) -> Process {
        Process::spawn(
            "kubectl",
            self.site.cluster.kubectl_command(&self.kubeconfig).unwrap().args(arguments.split(' ')),
        )
        .unwrap()
    }
}

fn host_subject() -> String {
    format!("--serviceaccount={HOSTS}:{HOST_ACCOUNT}")
}

#[needs::test(cluster)]
fn kubectl_is_the_caller_and_has_exactly_the_callers_rights() {
    let site = Site::start();
    site.grant("reader", &host_subject(), &["get", "list", "watch", "create"], ("", &["configmaps"]));
    site.grant("exec", &host_subject(), &["get", "create"], ("", &["pods", "pods/exec"]));
    let gateway = site.gateway().start();
    let through = Caller::host(&site, &gateway);
    let direct = Caller { site: &site, kubeconfig: site.cluster.dir().join("direct") };
    serval_tests::cluster::write_kubeconfig(
        &direct.kubeconfig,
        &site.cluster.url,
        &site.cluster.ca(),
        &site.host_token,
    )
    .unwrap();

    // Name, uid, groups and extras; discovery; errors: all as they are without the gateway.
    let whoami = "auth whoami -o jsonpath={.status.userInfo}";
    let user: Value = serde_json::from_str(&through.kubectl(whoami).unwrap()).unwrap();
    assert!(user["username"] == HOST_USER && user["uid"].is_string() && user["extra"].is_object(), "{user}");
    for same in [whoami, "auth can-i --list", "api-resources", "version", "explain pod.spec", "get --raw /openapi/v2"] {
        assert!(through.kubectl(same).unwrap() == direct.kubectl(same).unwrap(), "{same}");
    }
    for denied in
        ["get secrets", "delete configmap x", "create namespace x", "get serviceaccount -n calico-system serval"]
    {
        assert_eq!(through.kubectl(denied).unwrap_err(), direct.kubectl(denied).unwrap_err());
    }

    // Each event shows while the watch is still open, and leaving ends the watch at the API server.
    let watches = || {
        let metrics = site.cluster.kubectl(&["get", "--raw", "/metrics"]).unwrap();
        let ours = |line: &&str| {
            line.starts_with("apiserver_longrunning") && line.contains(r#"resource="configmaps",scope="cluster""#)
        };
        metrics.lines().filter(ours).map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()).sum::<u32>()
    };
    let (before, watch) = (watches(), through.spawn("get configmaps --all-namespaces --watch -o name"));
    for name in ["first", "second", "third"] {
        through.kubectl(&format!("create configmap {name} --from-literal=a=b")).unwrap();
        watch.wait_for_output(&format!("configmap/{name}")).unwrap();
    }
    eventually("the watch is counted", || watches() == before + 1);
    drop(watch);
    eventually("the watch has ended", || watches() == before);
    gateway.wait_for_metric("requests_in_flight", 0);

    site.cluster.kubectl(&["create", "serviceaccount", "default"]).unwrap();
    site.cluster.kubectl(&["run", "pod", "--image=none"]).unwrap();
    let refusal = through.kubectl("exec pod -- true").unwrap_err();
    assert!(refusal.contains("the gateway does not proxy upgrades"), "{refusal}");
    let refusal = through.kubectl("get configmaps --as=admin").unwrap_err();
    assert!(refusal.contains("(Forbidden): impersonation is not allowed"), "{refusal}");

    let log = gateway.process.log();
    let line = log.lines().find(|line| line.contains("/secrets")).unwrap();
    assert!(
        [HOST_USER, r#"route="api""#, "status=403", "duration_ms="].iter().all(|part| line.contains(part)),
        "{line}"
    );
    assert!(!log.contains(&site.host_token[site.host_token.len() - 20..]));
    assert!(gateway.metric(r#"requests_total{route="api",status="403""#) >= 5);
}

#[needs::test(cluster)]
fn no_header_or_path_changes_who_the_caller_is_or_where_the_request_goes() {
    let site = Site::start();
    let (gateway, token) = (site.gateway().start(), &site.host_token);
    let review = br#"{"apiVersion":"authentication.k8s.io/v1","kind":"SelfSubjectReview"}"#;
    let whoami = "POST /apis/authentication.k8s.io/v1/selfsubjectreviews";
    for headers in [
        "Connection: Impersonate-User, impersonate-uid, Authorization\r\n",
        "X-Remote-User: admin\r\nX-Remote-Group: system:masters\r\n",
    ] {
        gateway
            .request(whoami, token, &format!("Content-Type: application/json\r\n{headers}"), review)
            .expect(201, HOST_USER);
    }
    for name in ["Impersonate-User", "impersonate-group", "IMPERSONATE-EXTRA-a", "Impersonate-Uid"] {
        gateway.request("GET /version", token, &format!("{name}: admin\r\n"), b"").expect(403, "impersonation is not");
    }
    for path in ["/api/../metrics", "/api/%2e%2e/metrics", "/api%2f..%2fmetrics", "//api", "/version/..//typha"] {
        gateway.request(&format!("GET {path}"), token, "", b"").expect(400, "dot segment");
    }
    for path in ["/metrics", "/healthz", "/logs/", "/"] {
        gateway.request(&format!("GET {path}"), token, "", b"").expect(404, "NotFound");
    }
    // The host in an absolute target is never dialled.
    gateway.request(&format!("GET https://{}/version", gateway.health), token, "", b"").expect(200, "gitVersion");
    let protobuf =
        gateway.request("GET /api/v1/nodes/none", token, "Accept: application/vnd.kubernetes.protobuf\r\n", b"");
    assert_eq!(protobuf.expect(404, "k8s\0").header("content-type"), Some("application/vnd.kubernetes.protobuf"));

    // A connection earns nothing: not by a good request, and not by a failed upgrade.
    let mut stream = gateway.connect();
    let mut send =
        |token: &str, headers: &str| http::exchange(&mut stream, http::head("GET /version", token, headers).as_bytes());
    send(token, "").expect(200, "gitVersion");
    send(token, http::UPGRADE).expect(400, "does not proxy upgrades");
    send("", "").expect(401, "Unauthorized");
}

#[needs::test(cluster)]
fn more_watches_than_one_upstream_connection_carries_all_get_their_events() {
    let site = Site::start();
    site.grant("reader", &host_subject(), &["watch"], ("", &["configmaps"]));
    let gateway = site.gateway().set("THREADS", "1").set("MAX_REQUESTS_PER_IDENTITY", "250").start();
    let request =
        http::head("GET /api/v1/namespaces/default/configmaps?watch=true&resourceVersion=0", &site.host_token, "");
    let mut watches = Vec::new();
    for _ in 0..250 {
        let watch = watches.push_mut(gateway.connect());
        watch.write_all(request.as_bytes()).unwrap();
        assert!(http::read_head(watch).unwrap().starts_with("HTTP/1.1 200"));
    }
    let refusal = gateway.request("GET /version", &site.host_token, "", b"");
    assert!(refusal.expect(429, "250 requests in flight").header("retry-after").is_some());

    site.cluster.kubectl(&["create", "configmap", "news"]).unwrap();
    for mut watch in watches {
        assert!(String::from_utf8(http::read_chunk(&mut watch).unwrap()).unwrap().contains("news"));
    }
    eventually("there is room again", || gateway.request("GET /version", &site.host_token, "", b"").status == 200);
}

#[needs::test(cluster)]
fn a_host_gets_a_certificate_and_a_log_token() {
    let site = Site::start();
    let (receiver, setup) = Receiver::behind(site.gateway());
    let gateway = setup.start();
    let host = Caller::host(&site, &gateway);

    let mut params = rcgen::CertificateParams::default();
    params.distinguished_name.push(rcgen::DnType::CommonName, "typha-client-noncluster-host");
    let request = params.serialize_request(&rcgen::KeyPair::generate().unwrap()).unwrap().pem().unwrap();
    let name = "node-certs-noncluster-host:metal-1";
    let csr = json!({
        "apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest",
        "metadata": {"name": name, "labels": {"operator.tigera.io/csr": "calico-node", "nonclusterhost.tigera.io/hostname": "metal-1"}},
        "spec": {"request": BASE64_STANDARD.encode(request), "signerName": "tigera.io/operator-signer", "usages": ["client auth"]},
    });
    host.kubectl(&format!("create -f {}", gateway.setup.file("csr.json", &csr.to_string()).display())).unwrap();
    assert_eq!(site.cluster.get(&["csr", name]).unwrap()["spec"]["username"], HOST_USER);
    let path = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
    let watch =
        host.spawn(&format!("get --raw {path}?watch=true&resourceVersion=0&fieldSelector=metadata.name%3D{name}"));
    watch.wait_for_output("ADDED").unwrap();
    let issued = BASE64_STANDARD.encode(std::fs::read(gateway.setup.pki.issue("issued", &[]).unwrap().cert).unwrap());
    site.cluster.kubectl(&["certificate", "approve", name]).unwrap();
    let status = json!({"status": {"certificate": issued}}).to_string();
    site.cluster.kubectl(&["patch", "csr", name, "--subresource=status", "--type=merge", "-p", &status]).unwrap();
    watch.wait_for_output(&issued).unwrap();

    let minted = host.kubectl(&format!("create token -n {HOSTS} {HOST_ACCOUNT}")).unwrap();
    gateway.request(crate::FLOWS, minted.trim(), "", b"{}\n").expect(201, "");
    assert_eq!(receiver.take()[0].body, b"{}\n");
    assert!(host.kubectl("create token -n calico-system serval").unwrap_err().contains("forbidden"));
}
