//! An install whose tokens are capped at an hour, its gateway, and hosts as folders.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    calico,
    keys::Pair,
    world::{Controller, World, items, text},
};
use crate::{
    agent::Agent,
    gateway::{Gateway, Setup},
    process::{eventually, free_port, run},
    tools,
};

pub const ENDPOINTS: &str = "/apis/crd.projectcalico.org/v1/hostendpoints";

pub struct Stage {
    pub controller: Controller,
    pub world: World,
}

impl Stage {
    /// `flags` go to the API server.
    pub fn new(crds: calico::Crds, flags: &[&str]) -> Self {
        Self::installed(crds, flags, &[])
    }

    pub fn with_groups(crds: calico::Crds, flags: &[&str]) -> Self {
        Self::installed(crds, flags, &["--host-groups"])
    }

    fn installed(crds: calico::Crds, flags: &[&str], options: &[&str]) -> Self {
        let flags = [flags, &["--service-account-max-token-expiration=1h"]].concat();
        let install = run(tools::serval("servalctl").arg("manifests").args(options)).unwrap();
        let world = World::installed_by("calico-system", &[crds], &flags, |cluster| cluster.apply(&install).unwrap());
        world.apply(calico::operator_install(&world.ca));
        Self { controller: world.controller(), world }
    }

    /// With a gateway on loopback, whose Typha the test drives.
    pub fn with_gateway() -> (Self, Gateway) {
        let stage = Self::new(calico::CALICO_3_32, &[]);
        let address = (Ipv4Addr::LOCALHOST, free_port()).into();
        stage.declare(address);
        let gateway = stage.replica(address).start();
        (stage, gateway)
    }

    pub fn declare(&self, endpoint: SocketAddr) {
        self.world.declare(json!({"endpoint": format!("https://{endpoint}")}));
        self.world.child("deployments", "serval");
    }

    /// A gateway with the rendered certificate and account, and the default scope.
    pub fn replica(&self, address: SocketAddr) -> Setup {
        let (setup, pair) =
            (Setup::new().with_default_scope(), Pair::of(&self.world.child("secrets", "serval-key-pair")));
        let (cert, key) = (setup.file("tls.crt", &pair.cert), setup.file("tls.key", &pair.key));
        (setup.set("HOST", address.ip().to_string()).set("PORT", address.port().to_string()))
            .set("SERVER_CERT_PATH", cert)
            .set("SERVER_KEY_PATH", key)
            .env("KUBECONFIG", self.world.kubeconfig("calico-system", "serval"))
    }

    pub fn servalctl(&self, args: &[&str]) -> Command {
        let mut command = tools::serval("servalctl");
        command.args(args).env("KUBECONFIG", &self.world.cluster.kubeconfig);
        command
    }

    #[track_caller]
    pub fn ctl(&self, args: &[&str]) -> String {
        run(&mut self.servalctl(args)).unwrap()
    }

    /// The join string.
    #[track_caller]
    pub fn enroll(&self, args: &[&str]) -> String {
        self.ctl(&[&["enroll"], args].concat()).lines().last().unwrap().to_owned()
    }

    /// The group's string.
    #[track_caller]
    pub fn group(&self, args: &[&str]) -> String {
        self.ctl(&[&["group"], args].concat()).lines().last().unwrap().to_owned()
    }

    /// Has the cluster refuse a HostEndpoint of this name, which only the write itself can find out.
    pub fn veto_endpoint(&self, name: &str) {
        let admission = "admissionregistration.k8s.io/v1";
        let rule =
            json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["hostendpoints"]});
        let validation = json!({"expression": format!("object.metadata.name != '{name}'")});
        let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]});
        let binding = json!({"policyName": "veto", "validationActions": ["Deny"]});
        self.world.apply(vec![
            calico::object(admission, "ValidatingAdmissionPolicy", None, "veto", json!({"spec": policy})),
            calico::object(admission, "ValidatingAdmissionPolicyBinding", None, "veto", json!({"spec": binding})),
        ]);
        let probe = calico::host_endpoint(calico::V1, name, true);
        eventually("the veto holds", || {
            self.world.try_send("POST", &format!("{ENDPOINTS}?dryRun=All"), &probe).0 == 422
        });
    }

    #[track_caller]
    pub fn joined(&self, args: &[&str]) -> Host {
        let host = Host::new();
        host.run(&["join", &self.enroll(args)]).unwrap();
        host
    }

    /// The names of what `enroll` made for a host, by kind.
    pub fn objects_of(&self, host: &str) -> Vec<String> {
        let get =
            ["get", "-n", "serval-hosts", "sa,secrets,configmaps", "-o", "name", "-l", &format!("serval/host={host}")];
        self.world.cluster.kubectl(&get).unwrap().lines().map(str::to_owned).collect()
    }

    /// The names of the hosts that have an identity, if the same have an endpoint.
    pub fn members(&self, group: &str) -> Option<BTreeSet<String>> {
        let names = |path: &str| {
            let found = self.world.get(&format!("{path}?labelSelector=serval/group%3D{group}"));
            BTreeSet::from_iter(items(&found["items"]).iter().map(|item| text(&item["metadata"]["name"]).to_owned()))
        };
        Some(names("/api/v1/namespaces/serval-hosts/serviceaccounts")).filter(|accounts| *accounts == names(ENDPOINTS))
    }

    /// Whether the API server itself takes a token.
    pub fn accepts(&self, token: &str) -> bool {
        let path = self.world.cluster.dir().join("probe.kubeconfig");
        crate::cluster::write_kubeconfig(&path, &self.world.cluster.url, &self.world.cluster.ca(), token).unwrap();
        run(self.world.cluster.kubectl_command(&path).unwrap().args(["auth", "whoami"])).is_ok()
    }
}

pub struct Host(TempDir);

impl Default for Host {
    fn default() -> Self {
        Self::new()
    }
}

impl Host {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Another machine from this one's image.
    pub fn clone_disk(&self) -> Self {
        let copy = Self::new();
        run(Command::new("cp").arg("-r").arg(self.path("etc")).arg(copy.0.path())).unwrap();
        copy
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = tools::serval("serval-agent");
        command
            .args(args)
            .env("SERVAL_KUBECONFIG", self.path("etc/kubeconfig"))
            .env("SERVAL_STATE_DIR", self.path("state"))
            .env("SERVAL_RUNTIME_DIR", self.path("run"));
        command
    }

    pub fn run(&self, args: &[&str]) -> Result<String, String> {
        run(&mut self.command(args))
    }

    /// On a free port.
    pub fn agent(&self, args: &[&str]) -> Agent {
        Agent::start(self.command(&["run", "--listen=127.0.0.1:0"]).args(args), &self.path("state"))
    }

    /// Null while no agent runs.
    pub fn status(&self) -> Value {
        serde_json::from_slice(&self.command(&["status", "--json"]).output().unwrap().stdout).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        eventually("the agent is in sync", || self.status()["inSync"] == true);
    }

    /// `felix.env`, as a shell reads it.
    pub fn felix_env(&self) -> BTreeMap<String, String> {
        let mut shell = Command::new("/bin/sh");
        let printed =
            run(shell.env_clear().args(["-ac", ". \"$0\" && /usr/bin/env"]).arg(self.path("state/felix.env")));
        printed.unwrap().lines().filter_map(|line| line.split_once('=')).map(|(k, v)| (k.into(), v.into())).collect()
    }

    /// Every file and folder, with its content.
    pub fn snapshot(&self) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
        fn walk(dir: &Path) -> Vec<PathBuf> {
            let entries = fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
            entries.flat_map(|path| [walk(&path), vec![path]].concat()).collect()
        }
        walk(self.0.path()).into_iter().map(|path| (path.clone(), fs::read(path).ok())).collect()
    }
}

/// The JSON that a command prints, whether or not it succeeds, and what it says on standard error.
pub fn report(stage: &Stage, args: &str) -> (Value, String) {
    let output = stage.servalctl(&Vec::from_iter(args.split(' '))).arg("--json").output().unwrap();
    let complaint = String::from_utf8(output.stderr).unwrap();
    let printed: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{args}: {complaint}"));
    assert_eq!(printed["error"].is_null(), output.status.success(), "{args}: {printed}");
    (printed, complaint)
}

#[track_caller]
pub fn assert_has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "{wanted:?} is not in:\n{text}");
}
