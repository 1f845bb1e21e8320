//! A cluster with real Typha and a gateway, and hosts with real Felix.

use std::{
    collections::BTreeMap,
    fs,
    path::PathBuf,
    process::Command,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use serval_tests::{
    agent::Agent,
    cluster::write_kubeconfig,
    gateway::{Gateway, Setup},
    network::{self, GATEWAY, Machine, felix_command},
    openssl::OpenSsl,
    process::{Process, eventually},
    site::Site,
    tools,
};

pub const PORTS: [u16; 3] = [7001, 7002, 7003];

pub struct World {
    pub typha: Option<Process>,
    pub gateway: Gateway,
    /// What new hosts get in their kubeconfig.
    pub endpoint: String,
    pub openssl: OpenSsl,
    pub site: Site,
    machines: AtomicUsize,
    _one_at_a_time: MutexGuard<'static, ()>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Way {
    Tunnel,
    Direct,
}

impl World {
    /// `version` is that of the CRDs. Typha is not started.
    pub fn new(version: &str, driver: &str) -> Self {
        Self::start(version, |setup| setup.with_default_scope().set("IO", driver))
    }

    /// As [`Self::new`], with a gateway that sends the whole stream.
    pub fn unscoped(version: &str, driver: &str) -> Self {
        Self::start(version, |setup| setup.set("SCOPE", "cluster").set("IO", driver))
    }

    /// As [`Self::new`], with any settings for the gateway.
    pub fn start(version: &str, configure: impl FnOnce(Setup) -> Setup) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let crds = tools::data(&format!("calico-{version}-crds.yaml"));
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        network::become_cluster();
        // Typha 3.30 listens on every address, whatever it is told.
        network::sh("iptables-legacy -A INPUT -i bridge0 -p tcp --dport 5474 -j DROP");
        let site = Site::start();
        site.cluster.install_crds(&crds).unwrap();

        // X.509 v1, the oddest shape in use, on every hop that Go checks.
        let openssl = OpenSsl::new(site.cluster.dir());
        openssl.ca("calico", "calico");
        ["typha-server", "typha-client"].iter().for_each(|name| openssl.leaf(name, name, "calico", &[]));
        let setup = configure(site.gateway()).set("HOST", GATEWAY.to_string());
        setup.pki.issue("gateway", &[&GATEWAY.to_string()]).unwrap();
        // Both ports are among Felix's failsafes.
        let gateway = (setup.set("PORT", "6443").set("DIRECT_PORT", "5473").set("DIRECT_CLIENT_CN", "typha-client"))
            .set("DIRECT_CA_BUNDLE_PATH", openssl.path("calico.crt"))
            .set("DIRECT_CERT_PATH", openssl.path("typha-server.crt"))
            .set("DIRECT_KEY_PATH", openssl.path("typha-server.key"))
            .set("TYPHA_PLAINTEXT", "false")
            .set("TYPHA_ENDPOINT", "127.0.0.1:5474")
            .set("TYPHA_CA_BUNDLE_PATH", openssl.path("calico.crt"))
            .set("TYPHA_CLIENT_CERT_PATH", openssl.path("typha-client.crt"))
            .set("TYPHA_CLIENT_KEY_PATH", openssl.path("typha-client.key"))
            .start();
        Self {
            typha: None,
            endpoint: gateway.url(),
            gateway,
            openssl,
            site,
            machines: AtomicUsize::new(0),
            _one_at_a_time: turn,
        }
    }

    /// Typha on loopback, without TLS.
    pub fn typha_command(&self, version: &str) -> Command {
        let mut command = tools::calico(version, "typha");
        command.env("KUBECONFIG", &self.site.cluster.kubeconfig);
        command.envs([
            ("TYPHA_DATASTORETYPE", "kubernetes"),
            ("TYPHA_SERVERHOST", "127.0.0.1"),
            ("TYPHA_SERVERPORT", "5474"),
        ]);
        command.envs([("TYPHA_LOGFILEPATH", "none"), ("TYPHA_LOGSEVERITYSYS", "none")]);
        command
    }

    /// Replaces Typha, and waits until the gateway is in sync with the new one.
    pub fn run_typha(&mut self, version: &str) {
        self.typha = None;
        self.gateway.wait_for_metric("upstream_in_sync", 0);
        let mut command = self.typha_command(version);
        let files =
            [("CAFILE", "calico.crt"), ("SERVERCERTFILE", "typha-server.crt"), ("SERVERKEYFILE", "typha-server.key")];
        command.envs(files.map(|(name, file)| (format!("TYPHA_{name}"), self.openssl.path(file))));
        self.typha = Some(Process::spawn("calico-typha", command.env("TYPHA_CLIENTCN", "typha-client")).unwrap());
        self.gateway.wait_for_metric("upstream_in_sync", 1);
    }

    pub fn allow(&self, port: u16) {
        self.site.cluster.apply(&format!(
            "{{apiVersion: crd.projectcalico.org/v1, kind: GlobalNetworkPolicy, metadata: {{name: default.allow-{port}}},
              spec: {{tier: default, selector: has(metal), types: [Ingress],
                ingress: [{{action: Allow, protocol: TCP, destination: {{ports: [{port}]}}}}]}}}}"
        )).unwrap();
    }

    pub fn disallow(&self, port: u16) {
        self.site.cluster.kubectl(&["delete", "globalnetworkpolicies", &format!("default.allow-{port}")]).unwrap();
    }

    /// A host with a HostEndpoint and no Node. Its kubeconfig is for the gateway, which is all that it can reach.
    pub fn host(&self, version: &str, way: Way) -> Host {
        let (name, machine) = (format!("metal-{}", self.machines.load(Relaxed)), self.machine());
        self.site.cluster.apply(&format!(
            "{{apiVersion: crd.projectcalico.org/v1, kind: HostEndpoint, metadata: {{name: {name}, labels: {{metal: x}}}},
              spec: {{node: {name}, interfaceName: eth0, expectedIPs: [{}]}}}}",
            machine.address,
        )).unwrap();
        self.start_felix(version, way, machine, name, &[])
    }

    pub fn machine(&self) -> Arc<Machine> {
        Arc::new(Machine::new(self.machines.fetch_add(1, Relaxed) as u8, &PORTS))
    }

    /// A machine's kubeconfig, and its agent's folder.
    pub fn files_of(&self, machine: &Machine) -> [PathBuf; 2] {
        [".kubeconfig", ""].map(|end| self.site.cluster.dir().join(format!("{}{end}", machine.address)))
    }

    /// Runs Felix on a machine, as the host `name`. The variables in `overrides` win over the agent's.
    pub fn start_felix(
        &self,
        version: &str,
        way: Way,
        machine: Arc<Machine>,
        name: String,
        overrides: &[(&str, &str)],
    ) -> Host {
        let [kubeconfig, state] = self.files_of(&machine);
        write_kubeconfig(&kubeconfig, &self.endpoint, &self.gateway.setup.pki.ca_path(), &self.site.host_token)
            .unwrap();
        let agent = (way == Way::Tunnel).then(|| {
            // The agent turns failsafes into rules of its own, and asks for the Nodes if tunnels may be on.
            let prefixes = ["FELIX_FAILSAFE", "FELIX_IPINIP", "FELIX_VXLAN"];
            let known = overrides.iter().filter(|(name, _)| prefixes.iter().any(|prefix| name.starts_with(prefix)));
            let lines = String::from_iter(known.map(|(name, value)| format!("{name}={value}\n")));
            fs::write(kubeconfig.with_file_name("felix.override.env"), lines).unwrap();
            let mut command = Agent::command(&kubeconfig, &state);
            machine.inside(|| Agent::start(command.args(["--listen", "127.0.0.1:5473", "--hostname", &name]), &state))
        });
        let path = |file: &str| self.openssl.path(file).display().to_string();
        let direct = [
            ("KUBECONFIG", kubeconfig.display().to_string()),
            ("FELIX_DATASTORETYPE", "kubernetes".to_owned()),
            ("FELIX_FELIXHOSTNAME", name),
            ("FELIX_TYPHAADDR", format!("{GATEWAY}:5473")),
            ("FELIX_TYPHACAFILE", path("calico.crt")),
            ("FELIX_TYPHACERTFILE", path("typha-client.crt")),
            ("FELIX_TYPHAKEYFILE", path("typha-client.key")),
            ("FELIX_TYPHACN", "typha-server".to_owned()),
        ];
        let settings: BTreeMap<String, String> = match &agent {
            Some(agent) => agent.felix_env.clone(),
            None => direct.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
        };
        fs::create_dir_all(&state).unwrap();
        let mut command = felix_command(version);
        command.envs(settings).envs(overrides.iter().copied());
        let felix = machine.inside(|| Process::spawn("calico-felix", &mut command).unwrap());
        Host { felix, command, starts: 1, agent, machine }
    }
}

pub struct Host {
    pub felix: Process,
    command: Command,
    pub starts: usize,
    pub agent: Option<Agent>,
    pub machine: Arc<Machine>,
}

impl Host {
    /// Starts Felix again if it has exited, as its service manager would.
    pub fn supervise(&mut self) {
        if !self.felix.is_running() {
            self.felix = self.machine.inside(|| Process::spawn("calico-felix", &mut self.command).unwrap());
            self.starts += 1;
        }
    }

    /// Waits until exactly these of [`PORTS`] are open.
    #[track_caller]
    pub fn wait_for_open(&mut self, open: &[u16]) {
        eventually(&format!("{} has exactly {open:?} open", self.machine.address), || {
            self.supervise();
            PORTS.iter().all(|port| self.machine.is_open(*port) == open.contains(port))
        });
    }
}
