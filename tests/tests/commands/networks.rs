//! The networks that hosts and operators are in: proxies, a balancer that sends PROXY headers, and long names.

use std::{fs, net::SocketAddr, path::Path};

use serde_json::{Value, json};
use serval_tests::{
    installed::{
        calico,
        stage::{ENDPOINTS, Host, Stage, assert_has},
        world::text,
    },
    network::{self, GATEWAY, Machine},
    process::{eventually, run},
    proxies::{Squid, haproxy},
};

const ENDPOINT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(GATEWAY), 443);
/// The API server, as Go would not send loopback through a proxy.
const API: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(GATEWAY), 6443);

#[needs::test(install, root, "haproxy", "squid")]
fn hosts_and_operators_get_through_real_networks() {
    network::become_cluster();
    let (stage, squid) = (Stage::new(calico::CALICO_3_32, &[]), Squid::start());
    stage.world.declare(json!({"endpoint": format!("https://{GATEWAY}"), "scaling": {"maxReplicas": 1}}));
    let gateway = stage.replica((GATEWAY, 8449).into()).set("PROXY_PROTOCOL_FROM", "192.0.2.1/32").start();
    let _link = gateway.typha().serve(&[("/calico/v1/Ready", "true")]);
    stage.world.run_pods("serval", GATEWAY);
    let api = stage.world.cluster.url["https://".len()..].parse().unwrap();
    let _haproxy = haproxy(&[(ENDPOINT, gateway.https, "send-proxy-v2"), (API, api, "")]);

    servalctl_takes_what_kubectl_takes(&stage, &squid, gateway.setup.dir.path());
    a_host_joins_through_a_proxy_that_speaks_tls(&stage, &squid);
    a_long_name_is_listed_with_its_own_address(&stage);
}

fn servalctl_takes_what_kubectl_takes(stage: &Stage, squid: &Squid, dir: &Path) {
    let (cluster, path) = (&stage.world.cluster, dir.join("operator.kubeconfig"));
    let grant = [
        "create",
        "clusterrolebinding",
        "a",
        "--clusterrole=cluster-admin",
        "--serviceaccount=serval-system:serval-beacon",
    ];
    let token = cluster.kubectl(&grant).and(cluster.token("serval-system", "serval-beacon")).unwrap();
    let credential =
        json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": token}});
    let plugin = json!({"exec": {"apiVersion": credential["apiVersion"], "command": "/bin/echo", "args": [credential.to_string()], "interactiveMode": "Never"}});
    let oidc =
        json!({"id-token": token, "idp-issuer-url": "https://issuer.invalid", "client-id": "a", "refresh-token": "b"});
    let oidc = json!({"auth-provider": {"name": "oidc", "config": oidc}});
    fs::write(&path, "clusters:\n- cluster:\n    proxy-url: http://me:hunter2@proxy\n   name: [a\n").unwrap();
    let error = run(stage.servalctl(&["status"]).env("KUBECONFIG", &path)).unwrap_err();
    assert!(error.contains("malformed at line 4") && !error.contains("hunter2"), "{error}");
    let (dead, proxied) = (format!("http://{GATEWAY}:1"), Squid::url("http"));
    for (user, proxy_url, variables, is_carried) in [
        (&plugin, None, [("HTTPS_PROXY", &*proxied), ("NO_PROXY", "192.0.2.1:443")], true),
        (&oidc, None, [("HTTPS_PROXY", &dead), ("NO_PROXY", "192.0.2.0/24")], false),
        (&oidc, Some(&proxied), [("HTTPS_PROXY", "not a URL"), ("NO_PROXY", "*")], true),
    ] {
        let server = json!({"server": format!("https://{API}"), "tls-server-name": "127.0.0.1", "certificate-authority": cluster.ca(), "proxy-url": proxy_url});
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": server}],
            "users": [{"name": "a", "user": user}],
        });
        fs::write(&path, kubeconfig.to_string()).unwrap();
        let (mut kubectl, mut servalctl) = (cluster.kubectl_command(&path).unwrap(), stage.servalctl(&["status"]));
        for command in [kubectl.args(["get", "--raw", "/api"]), servalctl.env("KUBECONFIG", &path)] {
            let before = squid.carried(API);
            run(command.envs(variables)).unwrap();
            eventually("Squid has carried it", || !is_carried || squid.carried(API) > before);
        }
    }
}

fn a_host_joins_through_a_proxy_that_speaks_tls(stage: &Stage, squid: &Squid) {
    let (host, string) = (Host::new(), stage.enroll(&["db-1"]));
    let join =
        |proxy: &str| run(host.command(&["join", &string]).env("HTTPS_PROXY", proxy).env("SSL_CERT_FILE", squid.ca()));
    let refusal = join("http://user:1234#5@proxy.example:3128").unwrap_err();
    assert!(refusal.contains("must be percent-encoded") && !refusal.contains("1234"), "{refusal}");
    join(&Squid::url("https")).unwrap();
    eventually("Squid has carried it", || squid.carried(ENDPOINT) > 0);
    let report = host.command(&["doctor"]).env("SSL_CERT_FILE", squid.ca()).output().unwrap().stdout;
    let report = String::from_utf8(report).unwrap();
    assert_has(&report, "192.0.2.1 passes connections on");
    assert!(report.contains("ok    tunnel") && !report.contains("p%40ss"), "{report}");
}

fn a_long_name_is_listed_with_its_own_address(stage: &Stage) {
    // The longest name, with a dot where its Secret's name is cut.
    let longest = ["a".repeat(63), "b".repeat(63), "c".repeat(63), "d".repeat(43), "e".repeat(17)].join(".");
    let twin = longest.replace('e', "f");
    let usual = "ip-10-120-130-140.eu-central-1.compute.internal.long-department.example.com";
    let [string, ..] = [&*longest, &twin, usual].map(|name| stage.enroll(&[name, "--interface=eth0"]));
    assert_eq!(stage.world.get(&format!("{ENDPOINTS}/{usual}"))["spec"]["node"], usual);
    assert_has(&run(&mut stage.servalctl(&["enroll", &format!("{longest}e")])).unwrap_err(), "up to 253");

    let (machine, host) = (Machine::bare(0, &[]), Host::new());
    let _agent = machine.inside(|| host.run(&["join", &string]).map(|_| host.agent(&[])).unwrap());
    host.wait_until_ready();
    let row = |name: &str| stage.ctl(&["hosts", name, "--json"]).parse::<Value>().unwrap()["hosts"][0].take();
    assert_has(text(&row(&longest)["peer"]), &format!("{}:", machine.address));
    assert_eq!(row(&twin)["presence"], "NeverJoined");
    stage.ctl(&["rotate", &longest]);
    assert_has(&machine.inside(|| host.run(&["rotate"])).unwrap(), "Took up");
    stage.ctl(&["revoke", &longest, "--delete-endpoint"]);
    eventually("its tunnel is closed", || host.status()["inSync"] == false);
}
