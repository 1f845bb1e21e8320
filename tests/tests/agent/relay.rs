//! The agent between a real gateway and a stand-in for Felix.

use std::{fs, net::TcpStream, os::unix::fs::PermissionsExt, path::PathBuf};

use rustix::process::Signal;
use serval_loadtest::gateway::{get, metric};
use serval_protocol::message::{ClientHello, SyncerType};
use serval_tests::{
    agent::Agent,
    gateway::{Gateway, Setup, TOKEN},
    host::{Host, felix, old_felix},
    http,
    process::{eventually, free_port, run},
};
use serval_tls::Verifier;

const READY: (&str, &str) = ("/calico/v1/Ready", "true");
const LEGACY: (&str, &str) = ("/calico/v1/policy/tier/default/policy/p", "{}");
const MODERN: (&str, &str) = ("/calico/v1/policy/GlobalNetworkPolicy//p", "{}");

/// Its name needs quoting in `felix.env`.
fn state(gateway: &Gateway) -> PathBuf {
    gateway.setup.dir.path().join("the $tate")
}

pub fn start(gateway: &Gateway, flags: &[&str]) -> Agent {
    Agent::start(Agent::command(&gateway.kubeconfig("host", TOKEN), &state(gateway)).args(flags), &state(gateway))
}

#[test]
fn it_serves_only_the_holder_of_the_keys_that_it_made_and_keeps_them() {
    let gateway = Setup::new().start();
    let _link = gateway.typha().serve(&[READY]);
    let mut agent = start(&gateway, &["--hostname", "metal-1"]);
    agent.felix(felix()).converge(&[READY]);
    let set = ["FELIX_WIREGUARDENABLED", "FELIX_WIREGUARDENABLEDV6", "FELIX_BPFENABLED", "FELIX_FELIXHOSTNAME"];
    assert_eq!(set.map(|name| &agent.felix_env[name]), ["false", "false", "false", "metal-1"]);
    let files = fs::read_dir(state(&gateway)).unwrap().map(|file| file.unwrap().path()).filter(|path| path.is_file());
    for path in files.chain([state(&gateway)]) {
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }

    let foreign = gateway.setup.pki.issue("felix", &[]).unwrap().keys;
    let tls = |keys| http::connect_with(agent.address, serval_tls::client_config(Verifier::insecure(), keys));
    let plain = Host::on(TcpStream::connect(agent.address).unwrap(), felix());
    for mut stranger in [Host::on(tls(None), felix()), Host::on(tls(Some(&foreign)), felix())] {
        stranger.end();
        assert!(stranger.session.server_hello().is_none());
    }
    eventually("all three are refused", || agent.process.log().matches("TLS handshake failed").count() == 3);
    drop(plain);

    let key = fs::read(&agent.felix_env["FELIX_TYPHAKEYFILE"]).unwrap();
    agent.process.signal(Signal::TERM).unwrap();
    assert!(agent.process.wait().unwrap().success());
    let agent = start(&gateway, &[]);
    assert_eq!(fs::read(&agent.felix_env["FELIX_TYPHAKEYFILE"]).unwrap(), key);
    agent.felix(felix()).converge(&[READY]);
}

#[test]
fn felix_keeps_its_connection_through_a_gateway_restart_and_gets_only_the_difference() {
    let (mut gateway, before) = (Setup::new().start(), [("/changed", "1"), ("/gone", "1"), ("/same", "1")]);
    let _link = gateway.typha().serve(&before);
    let agent = start(&gateway, &["--plaintext"]);
    assert!(!agent.felix_env.contains_key("FELIX_TYPHACAFILE"));
    let mut host = agent.felix(felix());
    host.converge(&before);

    gateway.restart();
    let after = [("/changed", "2"), ("/same", "1")];
    let link = gateway.typha().serve(&after);
    host.converge(&after);
    link.send(&[("/same", "")]);
    host.converge(&after[..1]);
    assert_eq!(host.view.updates[before.len()..], ["/changed", "/gone", "/same"]);

    let mut bgp = agent.felix(ClientHello { syncer: SyncerType::Bgp, ..felix() });
    let _link = gateway.typha().serve(&[("/bgp", "1")]);
    bgp.converge(&[("/bgp", "1")]);
}

#[test]
fn a_change_of_key_format_restarts_a_new_felix_and_refuses_an_old_one() {
    let gateway = Setup::new().start();
    let (link, agent) = (gateway.typha().serve(&[READY, LEGACY]), start(&gateway, &[]));
    let (mut new, mut old) = (agent.felix(felix()), agent.felix(old_felix()));
    [&mut new, &mut old].into_iter().for_each(|host| host.converge(&[READY, LEGACY]));

    drop(link);
    let link = gateway.typha().serve(&[READY, MODERN]);
    new.converge(&[(READY.0, "false"), LEGACY]);
    old.end();
    assert_eq!(old.view.updates.len(), 2);
    agent.process.wait_for_output("upgrade Felix to Calico 3.32").unwrap();
    agent.felix(felix()).converge(&[READY, MODERN]);

    // It changes back while the agent is down. A Felix that outlived the agent still holds the new keys.
    drop((agent, link));
    let _link = gateway.typha().serve(&[READY, LEGACY]);
    gateway.wait_for_metric("key_format_changes_total", 2);
    let agent = start(&gateway, &[]);
    // Until then it would get the stored copy, which has the keys that it holds.
    agent.process.wait_for_output("policy keys are in a new format").unwrap();
    let mut survivor = agent.felix(ClientHello { connection_id: 2, ..felix() });
    survivor.view.content.insert(READY.0.to_owned(), READY.1.to_owned());
    survivor.read_until(|host| !host.view.updates.is_empty());
    assert_eq!((survivor.view.updates.len(), &*survivor.view.content[READY.0]), (1, "false"));
}

#[test]
fn a_refused_token_is_named_and_a_mended_kubeconfig_is_picked_up() {
    let (gateway, health) = (Setup::new().start(), std::net::SocketAddr::from(([127, 0, 0, 1], free_port())));
    let _link = gateway.typha().serve(&[READY]);
    let mut command = Agent::command(&gateway.kubeconfig("host", "wrong"), &state(&gateway));
    let agent = Agent::start(command.env("SERVAL_HEALTH_LISTEN", health.to_string()), &state(&gateway));
    let mut host = agent.felix(felix());
    agent.process.wait_for_output("401 Unauthorized").unwrap();
    assert!(metric(health, r#"serval_agent_tunnel_failures_total{reason="refused""#).unwrap() >= 1.0);
    assert_eq!(get(health, "/readiness").unwrap().0, 503);

    gateway.kubeconfig("host", TOKEN);
    host.converge(&[READY]);
    eventually("it is ready", || get(health, "/readiness").unwrap().0 == 200);
}

#[test]
fn a_gateway_with_another_ca_never_sees_the_token() {
    let (gateway, other) = (Setup::new().start(), Setup::new());
    let kubeconfig = other.dir.path().join("kubeconfig");
    serval_tests::cluster::write_kubeconfig(&kubeconfig, &gateway.url(), &other.pki.ca_path(), TOKEN).unwrap();
    let agent = Agent::start(&mut Agent::command(&kubeconfig, &state(&gateway)), &state(&gateway));
    agent.process.wait_for_output("no CA in the bundle signed it").unwrap();
    assert_eq!(gateway.metric("requests_total"), 0);
}

#[test]
fn a_wrong_setting_stops_the_start_with_one_line_that_names_it() {
    let gateway = Setup::new().start();
    let (kubeconfig, file) = (gateway.kubeconfig("host", TOKEN), gateway.setup.pki.ca_path().display().to_string());
    for (flag, value, cause) in [
        ("--listen", "localhost:5473", "IP:port"),
        ("--listen", "0.0.0.0:5473", "loopback"),
        ("--listen", &gateway.https.to_string(), "in use"),
        ("--state-dir", &file, "cannot create"),
    ] {
        let error = run(Agent::command(&kubeconfig, &state(&gateway)).args([flag, value])).unwrap_err();
        assert!(error.lines().count() == 1 && error.contains(flag) && error.contains(cause), "{error}");
    }
    let error = run(&mut Agent::command(&state(&gateway).join("absent"), &state(&gateway))).unwrap_err();
    assert!(error.starts_with("serval-agent: --kubeconfig: cannot read "), "{error}");
}
