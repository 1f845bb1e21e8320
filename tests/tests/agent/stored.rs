//! The agent's stored copy, and its answers to Felix's start-up reads, with a stand-in for Felix.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::Signal;
use serde_json::Value;
use serval_protocol::message::SyncStatus;
use serval_tests::{
    agent::Agent,
    gateway::{Gateway, Setup, TOKEN},
    host::felix,
    network::sh,
    process::{eventually, run},
    tools,
};

const READY: (&str, &str) = ("/calico/v1/Ready", "true");
const ENDPOINT: (&str, &str) = ("/calico/v1/host/db-1/endpoint/db-1", r#"{"name": "*"}"#);
const POLICY: &str = "/calico/v1/policy/GlobalNetworkPolicy//p";
const FIRST: [(&str, &str); 3] = [READY, ENDPOINT, (POLICY, "first")];
const SECOND: [(&str, &str); 3] = [READY, ENDPOINT, (POLICY, "second")];

struct Host {
    kubeconfig: PathBuf,
    state: PathBuf,
}

impl Host {
    fn new(gateway: &Gateway) -> Self {
        Self { kubeconfig: gateway.kubeconfig("host", TOKEN), state: gateway.setup.dir.path().join("state") }
    }

    fn agent(&self, flags: &[&str]) -> Agent {
        Agent::start(Agent::command(&self.kubeconfig, &self.state).arg("--hostname=db-1").args(flags), &self.state)
    }

    /// Runs an agent until it has served `content`, and stops it as systemd would.
    fn store(&self, content: &[(&str, &str)]) -> Vec<u8> {
        let mut agent = self.agent(&[]);
        agent.felix(felix()).converge(content);
        agent.process.signal(Signal::TERM).unwrap();
        assert!(agent.process.wait().unwrap().success());
        fs::read(self.copy()).unwrap()
    }

    fn copy(&self) -> PathBuf {
        self.state.join("policy")
    }

    fn reboot(&self) {
        fs::remove_dir_all(Agent::runtime_dir(&self.state)).unwrap();
    }

    fn status(&self) -> (String, bool) {
        let mut command = tools::serval("serval-agent");
        command.env("SERVAL_STATE_DIR", &self.state).env("SERVAL_RUNTIME_DIR", Agent::runtime_dir(&self.state));
        let output = command.arg("status").output().unwrap();
        (String::from_utf8(output.stdout).unwrap(), output.status.success())
    }

    #[track_caller]
    fn says(&self, text: &str) {
        eventually(&format!("the status says {text:?}"), || self.status().0.contains(text));
    }
}

fn stop(gateway: &Gateway) {
    gateway.process.signal(Signal::KILL).unwrap();
}

#[test]
fn the_copy_is_served_without_a_gateway_and_is_stale_until_one_confirms_it() {
    let mut gateway = Setup::new().start();
    let (_link, host) = (gateway.typha().serve(&FIRST), Host::new(&gateway));
    host.store(&FIRST);
    stop(&gateway);
    // In the same boot, and then in the next one, where a power cut has left half of a newer copy.
    host.agent(&[]).felix(felix()).converge(&FIRST);
    host.reboot();
    fs::write(host.state.join("policy.unfinished"), "serval policy\n").unwrap();
    let agent = host.agent(&[]);
    let mut client = agent.felix(felix());
    client.converge(&FIRST);
    host.says("stale, with the stored copy of");
    assert!(!host.status().1);

    gateway.restart();
    let _link = gateway.typha().serve(&SECOND);
    client.converge(&SECOND);
    assert_eq!(client.view.updates[FIRST.len()..], [POLICY]);
    eventually("the host is well", || host.status().1);
    eventually("the half copy is gone", || !host.state.join("policy.unfinished").exists());
}

#[test]
fn a_copy_that_is_older_than_what_felix_holds_is_served_only_after_a_boot() {
    let mut gateway = Setup::new().start();
    let (link, host) = (gateway.typha().serve(&FIRST), Host::new(&gateway));
    let old = host.store(&FIRST);
    link.send(&SECOND[2..]);
    host.store(&SECOND);
    fs::write(host.copy(), &old).unwrap();
    stop(&gateway);

    let agent = host.agent(&[]);
    let mut client = agent.felix(felix());
    host.says("NoPolicy: what the agent has may be older than the firewall; the host keeps its rules");
    gateway.restart();
    let _link = gateway.typha().serve(&[READY, ENDPOINT, (POLICY, "third")]);
    client.read_until(|client| client.view.content.contains_key(POLICY));
    assert_eq!(client.view.content[POLICY], "third");

    drop(agent);
    stop(&gateway);
    fs::write(host.copy(), &old).unwrap();
    host.reboot();
    host.agent(&[]).felix(felix()).converge(&FIRST);
}

#[test]
fn a_bad_copy_is_never_served() {
    let mut gateway = Setup::new().start();
    let (_link, host) = (gateway.typha().serve(&FIRST), Host::new(&gateway));
    let sound = host.store(&FIRST);
    let changed = |at: usize| [&sound[..at], &[sound[at] + 1], &sound[at + 1..]].concat();
    for (bad, cause) in [
        (sound[..sound.len() - 1].to_vec(), "cut short or damaged"),
        (changed(40), "cut short or damaged"),
        (changed("serval policy\n".len()), "format version 4"),
    ] {
        stop(&gateway);
        host.reboot();
        fs::write(host.copy(), &bad).unwrap();
        let agent = host.agent(&[]);
        let mut client = agent.felix(felix());
        host.says(cause);
        host.says("the host is unprotected");

        gateway.restart();
        let _link = gateway.typha().serve(&SECOND);
        client.converge(&SECOND);
        assert_eq!(client.view.updates.len(), SECOND.len());
        host.says("On disk    written on");
    }
}

#[test]
fn the_copy_is_served_while_the_kubeconfig_is_broken() {
    let gateway = Setup::new().start();
    let (link, host) = (gateway.typha().serve(&FIRST), Host::new(&gateway));
    host.store(&FIRST);
    host.reboot();
    fs::write(&host.kubeconfig, "{").unwrap();
    let agent = host.agent(&[]);
    let mut client = agent.felix(felix());
    client.converge(&FIRST);
    host.says("--kubeconfig");
    link.send(&SECOND[2..]);
    gateway.kubeconfig("host", TOKEN);
    client.converge(&SECOND);
}

#[test]
fn nothing_on_the_side_keeps_the_copy_from_felix() {
    let gateway = Setup::new().start();
    let (_link, host) = (gateway.typha().serve(&FIRST), Host::new(&gateway));
    host.store(&FIRST);
    stop(&gateway);
    let profile = host.kubeconfig.with_added_extension("host");
    for (variable, value, file, said) in [
        ("SERVAL_HEALTH_LISTEN", "192.0.2.200:5474", None, "stale, with the stored copy"),
        ("SERVAL_HEALTH_LISTEN", "eth0", None, "SERVAL_HEALTH_LISTEN"),
        ("SERVAL_LOG_LEVL", "debug", None, "did you mean SERVAL_LOG_LEVEL"),
        ("SERVAL_LOG_LEVEL", "info", Some(host.state.join("felix.key")), "stale, with the stored copy"),
        ("SERVAL_LOG_LEVEL", "info", Some(profile), "join the host again"),
    ] {
        host.reboot();
        file.iter().for_each(|path| fs::write(path, "{\"").unwrap());
        let mut command = Agent::command(&host.kubeconfig, &host.state);
        let agent = Agent::start(command.env("SERVAL_HOSTNAME", "db-1").env(variable, value), &host.state);
        agent.felix(felix()).converge(&FIRST);
        host.says(said);
    }
}

#[test]
fn a_host_whose_last_endpoint_is_gone_keeps_what_it_had() {
    let gateway = Setup::new().start();
    let (link, host) = (gateway.typha().serve(&FIRST), Host::new(&gateway));
    let agent = host.agent(&[]);
    let mut client = agent.felix(felix());
    client.converge(&FIRST);
    link.send(&[(ENDPOINT.0, ""), (POLICY, "")]);
    host.says("its last HostEndpoint is gone");
    drop(agent);

    // Even an agent that has lost its copy gives this boot's Felix no view without the endpoint.
    let copy = fs::read(host.copy()).unwrap();
    fs::remove_file(host.copy()).unwrap();
    let agent = host.agent(&[]);
    host.says("NoPolicy: the host's last HostEndpoint is gone; the host keeps its rules");
    drop(agent);

    fs::write(host.copy(), copy).unwrap();
    host.reboot();
    let agent = host.agent(&[]);
    let mut client = agent.felix(felix());
    host.says("State      in sync");
    client.converge(&FIRST);
    link.send(&[SECOND[2], ENDPOINT]);
    client.converge(&SECOND);
    assert_eq!(client.view.updates[FIRST.len()..], [POLICY]);
}

#[test]
fn every_change_to_the_rules_is_appended_and_other_churn_is_not() {
    const POD: &str = "/calico/v1/host/node/workload/k8s/team%2fpod/endpoint/eth0";
    let deny = |port| {
        format!(r#"{{"selector": "all()", "inbound_rules": [{{"src_selector": "has(a)", "dst_ports": [{port}]}}]}}"#)
    };
    let gateway = Setup::new().start();
    let (link, host) = (gateway.typha().serve(&[READY, ENDPOINT, (POLICY, &deny(0))]), Host::new(&gateway));
    let _agent = host.agent(&[]);
    host.says("On disk    written on");
    let appends = |change: (&str, &str)| {
        let before = fs::read(host.copy()).unwrap();
        link.send(&[change]);
        eventually("the copy has grown", || fs::read(host.copy()).unwrap().len() > before.len());
        assert!(fs::read(host.copy()).unwrap().starts_with(&before));
    };
    (1..=8).for_each(|port| appends((POLICY, &deny(port))));
    appends((POD, r#"{"labels": {"a": ""}}"#));
    appends((POD, r#"{"labels": {"b": ""}}"#));

    let before = fs::read(host.copy()).unwrap();
    link.send(&[(POD, "")]);
    host.says("Keys       3");
    std::thread::sleep(std::time::Duration::from_millis(2500));
    assert_eq!(fs::read(host.copy()).unwrap(), before);
}

#[test]
fn the_endpoints_that_count_are_those_of_felixs_own_name() {
    let gateway = Setup::new().start();
    let (_link, host) = (gateway.typha().serve(&FIRST), Host::new(&gateway));
    let mut agent = host.agent(&[]);
    agent.felix_env.insert("FELIX_FELIXHOSTNAME".into(), "other".into());
    let mut client = agent.felix(felix());
    client.converge(&FIRST);
    host.says("NoHostEndpoint: no valid HostEndpoint has the node other");
}

#[test]
fn the_copy_from_before_the_datastore_was_locked_stays() {
    let gateway = Setup::new().start();
    let (link, host) = (gateway.typha().serve(&FIRST), Host::new(&gateway));
    let before = host.store(&FIRST);
    link.send(&[(READY.0, "false")]);
    assert_eq!(host.store(&[(READY.0, "false"), ENDPOINT, FIRST[2]]), before);
}

#[needs::test(root)]
fn a_full_or_read_only_disk_stops_no_policy() {
    #[expect(deprecated, reason = "it is unsound only for a descriptor table")]
    rustix::thread::unshare(rustix::thread::UnshareFlags::NEWNS).unwrap();
    let gateway = Setup::new().start();
    let (link, host) = (gateway.typha().serve(&FIRST), Host::new(&gateway));
    let disk = host.state.display();
    sh(&format!("mount --make-rprivate /; mkdir {disk}; mount -t tmpfs -o size=256k,mode=700 none {disk}"));
    let old = host.store(&FIRST);

    for (number, (fault, cause)) in [
        (format!("cat /dev/zero >{disk}/filler || true"), "No space left"),
        (format!("rm {disk}/filler; mount -o remount,ro {disk}"), "Read-only"),
    ]
    .into_iter()
    .enumerate()
    {
        sh(&fault);
        host.reboot();
        let agent = host.agent(&["--listen", &host_listen(&host.state)]);
        let mut client = agent.felix(felix());
        let value = number.to_string();
        link.send(&[(POLICY, &value)]);
        client.converge(&[READY, ENDPOINT, (POLICY, &value)]);
        host.says("On disk    the copy is old");
        let (status, is_well) = host.status();
        assert!(is_well && status.contains(cause), "{status}");
        assert_eq!(fs::read(host.copy()).unwrap(), old);
        if number == 1 {
            sh(&format!("mount -o remount,rw {disk}"));
            host.says("On disk    written on");
        }
    }
    sh(&format!("umount {disk}"));
}

/// The address in `felix.env`. An agent that gets it again has no reason to rewrite the file.
fn host_listen(state: &Path) -> String {
    let settings = fs::read_to_string(state.join("felix.env")).unwrap();
    settings.lines().find_map(|line| line.strip_prefix("FELIX_TYPHAADDR=")).unwrap().to_owned()
}

/// Reads from the agent with Kubernetes's own client, as Felix does when it starts.
fn read(agent: &Agent, path: &str) -> Result<Value, String> {
    let server = &agent.felix_env["K8S_API_ENDPOINT"];
    let prefix = &server[server.find("/settings/").unwrap()..];
    let mut kubectl = Command::new(tools::program("kubectl"));
    kubectl.env_clear().env("KUBECONFIG", &agent.felix_env["KUBECONFIG"]);
    run(kubectl.args(["get", "--raw", &format!("{prefix}{path}")])).map(|answer| answer.parse().unwrap())
}

#[needs::test("kubectl")]
fn felix_is_restarted_once_when_its_settings_change() {
    for flags in [&[][..], &["--plaintext"]] {
        let gateway = Setup::new().start();
        let (link, host) = (gateway.typha().serve(&FIRST), Host::new(&gateway));
        let agent = host.agent(flags);
        let information = "/apis/crd.projectcalico.org/v1/clusterinformations/default";
        eventually("the datastore is ready", || read(&agent, information).unwrap()["spec"]["datastoreReady"] == true);
        assert!(read(&agent, "/api/v1/nodes/db-1").unwrap_err().contains("NotFound"));
        let mut client = agent.felix(felix());
        client.converge(&FIRST);

        link.send(&[("/calico/v1/config/FailsafeInboundHostPorts", "tcp:2222")]);
        client.read_until(|client| client.view.added.values().any(|policy| policy.contains("2222")));
        assert_eq!(client.view.content[READY.0], "true");

        fs::write(host.kubeconfig.with_file_name("felix.override.env"), "FELIX_LOGPREFIX=mine").unwrap();
        let is_told_to_exit = |client: &serval_tests::host::Host| client.view.content[READY.0] == "false";
        client.read_until(is_told_to_exit);
        assert!(fs::read_to_string(host.state.join("felix.env")).unwrap().contains("FELIX_LOGPREFIX=mine"));
        drop(client);

        // This one comes back with the settings that it had.
        let mut client = agent.felix(felix());
        client.read_until(|client| client.session.status() == SyncStatus::InSync);
        host.says("SettingsOutdated: Felix restarted without reading");
    }
}
