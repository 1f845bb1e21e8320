//! A real API server with a fleet's HostEndpoints and policies, and real Typha on it.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpStream},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use anyhow::{Result, ensure};
use http::Method;
use serde_json::{Value, json};
use serval_protocol::message::Compression;
use serval_tls::{KeyPair, Peer, Verifier};
use tempfile::TempDir;

use super::Settings;
use crate::{
    cluster::{Cluster, free_ports},
    fleet::{Catalog, Fleet, Plan, Target},
    gateway::{self, Gateway},
    machine::Cores,
    pki::Pki,
    process::Process,
    progress::{self, Progress},
};

const GROUP: &str = "/apis/crd.projectcalico.org/v1";
const WRITES_AT_ONCE: usize = 50;

pub struct Calico {
    pub cluster: Cluster,
    pub pki: Pki,
    pub cores: Cores,
    pub dir: TempDir,
    token: String,
    endpoints: usize,
    typha: PathBuf,
    client_keys: KeyPair,
}

fn object(kind: &str, metadata: Value, spec: Value) -> Value {
    json!({"apiVersion": "crd.projectcalico.org/v1", "kind": kind, "metadata": metadata, "spec": spec})
}

fn endpoint(number: usize) -> (&'static str, Value) {
    let labels =
        json!({"hostendpoint.projectcalico.org/type": "nonclusterhost", "role": format!("role-{}", number / 50)});
    let address = Ipv4Addr::from(0x0a00_0001 + number as u32);
    let spec = json!({"node": format!("host-{number}"), "interfaceName": "eth0", "expectedIPs": [address]});
    ("hostendpoints", object("HostEndpoint", json!({"name": format!("host-{number}"), "labels": labels}), spec))
}

fn policy(number: usize) -> (&'static str, Value) {
    let source = json!({"selector": format!("role == 'role-{}'", number + 1)});
    let rule = json!({"action": "Allow", "protocol": "TCP", "source": source, "destination": {"ports": [1024 + number % 60_000]}});
    let spec = json!({"tier": "default", "selector": format!("role == 'role-{number}'"), "types": ["Ingress"], "ingress": [rule]});
    ("globalnetworkpolicies", object("GlobalNetworkPolicy", json!({"name": format!("default.role-{number}")}), spec))
}

/// Hosts that Typha serves itself.
pub fn felix(hosts: usize) -> Plan {
    Plan { compression: Compression::Snappy, reconnects: true, ..Plan::new(hosts) }
}

impl Calico {
    pub fn start(settings: &Settings) -> Result<Self> {
        let (typha, endpoints) = (settings.calico_bin.join("3.32/calico-typha"), settings.endpoints.get());
        ensure!(typha.is_file(), "CALICO_BIN: there is no {}", typha.display());
        let (dir, cores) = (tempfile::tempdir()?, Cores::split(1)?);
        let (cluster, pki) = (Cluster::start(dir.path())?, Pki::new(dir.path())?);
        cluster.install_crds(&settings.crds)?;

        let objects: Vec<_> = (0..endpoints).map(endpoint).chain((0..endpoints.div_ceil(50)).map(policy)).collect();
        let (mut progress, mut done) = (Progress::new("objects", objects.len() as u64), 0);
        for some in objects.chunks(WRITES_AT_ONCE) {
            let create = |(kind, object): &(&str, Value)| {
                cluster.api.spawn(Method::POST, &format!("{GROUP}/{kind}"), object.clone())
            };
            done += cluster.api.finish(some.iter().map(create))?.len() as u64;
            progress.show(done);
        }
        let token = gateway::prepare(&pki, dir.path())?;
        pki.issue("typha-server", &[])?;
        let client_keys = pki.issue("typha-client", &[])?.keys;
        Ok(Self { cluster, pki, token, cores, dir, endpoints, typha, client_keys })
    }

    pub fn endpoint_path(&self, number: usize) -> String {
        format!("{GROUP}/hostendpoints/host-{}", number % self.endpoints)
    }

    /// A new Typha with mTLS and its default settings, but for the limit on its clients.
    pub fn start_typha(&self) -> Result<(Process, SocketAddr)> {
        let ([port], mut command) = (free_ports()?, Command::new(&self.typha));
        let files =
            [("CAFILE", "ca.crt"), ("SERVERCERTFILE", "typha-server.crt"), ("SERVERKEYFILE", "typha-server.key")];
        let settings = [
            ("DATASTORETYPE", "kubernetes"),
            ("SERVERHOST", "127.0.0.1"),
            ("SERVERPORT", &port.to_string()),
            ("CLIENTCN", "typha-client"),
            ("LOGFILEPATH", "none"),
            ("LOGSEVERITYSYS", "none"),
            ("MAXCONNECTIONSUPPERLIMIT", "1000000"),
        ];
        command.env_clear().env("KUBECONFIG", &self.cluster.kubeconfig);
        command.envs(settings.map(|(name, value)| (format!("TYPHA_{name}"), value)));
        command.envs(files.map(|(name, file)| (format!("TYPHA_{name}"), self.dir.path().join(file))));
        let (process, address) = (Process::start(&mut command, self.dir.path())?, (Ipv4Addr::LOCALHOST, port).into());
        process.wait_for(|_| TcpStream::connect(address).ok())?;
        Ok((process, address))
    }

    /// One worker on the server's core.
    pub fn start_gateway(&self, program: &Path, driver: &str, typha: SocketAddr) -> Result<Gateway> {
        let mut command = gateway::command(program, self.dir.path(), typha);
        command.env("SERVAL_IO", driver).env("SERVAL_THREADS", "1");
        self.cores.for_server(|| Gateway::start(&mut command, self.dir.path()))
    }

    /// One more client, straight from Typha, which says what the content must be.
    pub fn witness(&self, typha: SocketAddr, catalog: Arc<Catalog>) -> Result<Fleet> {
        let witness = Fleet::start(self.target(typha)?, catalog, felix(1))?;
        progress::wait("Typha's sync", 1, || witness.synced(), |_| {}).map(|()| witness)
    }

    /// As an agent connects.
    pub fn tunnel(&self, gateway: &Gateway) -> Result<Target> {
        Target::tunnel([gateway.https], self.pki.bundle()?, &self.token)
    }

    /// As Felix connects.
    pub fn target(&self, typha: SocketAddr) -> Result<Target> {
        let verifier = Verifier::peer(self.pki.bundle()?, Peer::common_name("typha-server"));
        Target::direct([typha], serval_tls::client_config(verifier, Some(&self.client_keys)))
    }
}
