//! A real API server with a fleet's HostEndpoints, pods and policies, and real Typha on it.

use std::{
    cell::Cell,
    net::{Ipv4Addr, SocketAddr, TcpStream},
    num::NonZeroUsize,
    ops::Range,
    path::PathBuf,
    process::Command,
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use http::Method;
use serde_json::{Value, json};
use serval_tls::{KeyPair, PeerName, Verifier};

use crate::{
    cluster::{Creation, LocalCluster, free_ports},
    enrollment::TokenSigner,
    fleet::{FleetPlan, FleetTarget, KeyCatalog, SimulatedFleet},
    gateway::StreamScope,
    launcher::Launcher,
    layout::{self, APPS, GROUP, LayoutPolicy, NAMESPACES, NODES, PolicyLayout, PolicyShape},
    pace::{interval, paced, steps_in},
    process::Process,
};

const CALICO: &str = "/apis/crd.projectcalico.org/v1";

#[derive(Debug, clap::Args)]
pub struct CalicoArgs {
    /// HostEndpoints in the cluster, in groups of 160. There is a policy for every 50.
    #[arg(long, env = "SERVAL_LOADTEST_ENDPOINTS", default_value = "10000")]
    pub endpoints: NonZeroUsize,

    /// Pods in the cluster. Each group of hosts selects one in 500.
    #[arg(long, env = "SERVAL_LOADTEST_PODS", default_value = "2000")]
    pub pods: NonZeroUsize,

    /// The folder that holds 3.32/calico-typha and 3.32/calico-felix.
    #[arg(long, env = "CALICO_BIN", value_name = "DIR")]
    pub calico_bin: PathBuf,

    /// Calico 3.32's manifests/crds.yaml.
    #[arg(long, env = "SERVAL_LOADTEST_CRDS", value_name = "FILE")]
    crds: PathBuf,
}

pub struct CalicoCluster {
    pub cluster: LocalCluster,
    pub signer: TokenSigner,
    pub layout: PolicyLayout,
    pub launcher: Launcher,
    pods: usize,
    oldest_pod: Cell<usize>,
    typha: PathBuf,
    client_keys: KeyPair,
}

fn calico_object(kind: &str, plural: &str, metadata: Value, spec: Value) -> Creation {
    let object = json!({"apiVersion": "crd.projectcalico.org/v1", "kind": kind, "metadata": metadata, "spec": spec});
    (format!("{CALICO}/{plural}"), object)
}

fn endpoint(number: usize) -> Creation {
    let labels =
        json!({"hostendpoint.projectcalico.org/type": "nonclusterhost", "role": format!("role-{}", number / GROUP)});
    let name = format!("host-{number}");
    let spec = json!({"node": name, "interfaceName": "eth0", "expectedIPs": [layout::host_address(number)]});
    calico_object("HostEndpoint", "hostendpoints", json!({"name": name, "labels": labels}), spec)
}

fn policy(LayoutPolicy { name, selector, source, port }: LayoutPolicy) -> Creation {
    let source = json!({"selector": source.unwrap_or_default()});
    let rule = json!({"action": "Allow", "protocol": "TCP", "source": source, "destination": {"ports": [port]}});
    let spec = json!({"tier": "default", "selector": selector, "types": ["Ingress"], "ingress": [rule]});
    calico_object("GlobalNetworkPolicy", "globalnetworkpolicies", json!({"name": name}), spec)
}

fn node(number: usize) -> Creation {
    let annotations = json!({"projectcalico.org/IPv4Address": format!("{}/16", layout::node_address(number))});
    ("/api/v1/nodes".into(), json!({"metadata": {"name": format!("node-{number}"), "annotations": annotations}}))
}

fn namespace(number: usize) -> Creation {
    let name = format!("team-{number}");
    ("/api/v1/namespaces".into(), json!({"metadata": {"name": name, "labels": {"team": name}}}))
}

fn account(namespace: usize) -> Creation {
    (format!("/api/v1/namespaces/team-{namespace}/serviceaccounts"), json!({"metadata": {"name": "default"}}))
}

/// It has its address from the start, in the annotation that Calico's CNI plugin writes.
fn pod(number: usize) -> Creation {
    let ([team, app, name], address) = (layout::pod_names(number), format!("{}/32", layout::pod_address(number)));
    let annotations = json!({"cni.projectcalico.org/podIP": address, "cni.projectcalico.org/podIPs": address});
    let container = json!({"name": "app", "image": "app", "ports": [{"name": "http", "containerPort": 8080}]});
    let pod = json!({
        "metadata": {"name": name, "labels": {"app": app}, "annotations": annotations},
        "spec": {"nodeName": format!("node-{}", number % NODES), "automountServiceAccountToken": false, "containers": [container]},
    });
    (format!("/api/v1/namespaces/{team}/pods"), pod)
}

impl CalicoCluster {
    pub fn start(settings: &CalicoArgs) -> Result<Self> {
        let (typha, endpoints) = (settings.calico_bin.join("3.32/calico-typha"), settings.endpoints.get());
        ensure!(typha.is_file(), "CALICO_BIN: there is no {}", typha.display());
        let launcher = Launcher::new(None, "auto", 1)?.with_controllers_key()?;
        let (signer, cluster) = TokenSigner::with_cluster(launcher.dir.path())?;
        cluster.install_crds(&settings.crds)?;

        let (layout, pods) =
            (PolicyLayout::new(endpoints, PolicyShape::Groups, StreamScope::Cluster), settings.pods.get());
        let mut objects = Vec::from_iter((0..NAMESPACES).map(namespace).chain((0..NAMESPACES).map(account)));
        objects.extend((0..NODES).map(node).chain((0..endpoints).map(endpoint)).chain((0..pods).map(pod)));
        objects.extend(layout.policies(endpoints.div_ceil(50)).into_iter().map(policy));
        cluster.api.create_all("objects", &objects)?;
        launcher.pki.issue("typha-server", &[])?;
        let client_keys = launcher.pki.issue("typha-client", &[])?.keys;
        Ok(Self { cluster, signer, layout, launcher, pods, oldest_pod: Cell::new(0), typha, client_keys })
    }

    pub fn endpoint_path(&self, number: usize) -> String {
        format!("{CALICO}/hostendpoints/host-{}", number % self.layout.hosts)
    }

    pub fn pods(&self) -> Range<usize> {
        self.oldest_pod.get()..self.oldest_pod.get() + self.pods
    }

    /// The addresses of the pods that the first group of hosts selects.
    pub fn pods_of_first_app(&self) -> Vec<Ipv4Addr> {
        self.pods().filter(|pod| pod % APPS == 0).map(layout::pod_address).collect()
    }

    /// Starts `rate` pods a second, and ends the oldest as each starts. Returns how many it started.
    pub fn churn(&self, rate: u32, time: Duration) -> Result<u32> {
        let (api, count) = (&self.cluster.api, steps_in(time, rate));
        let mut writes = Vec::new();
        for _ in paced(0..count, interval(rate)) {
            let ((path, new), [team, _, name]) = (pod(self.pods().end), layout::pod_names(self.pods().start));
            let oldest = format!("/api/v1/namespaces/{team}/pods/{name}?gracePeriodSeconds=0");
            writes.extend([api.spawn(Method::POST, &path, new), api.spawn(Method::DELETE, &oldest, Value::Null)]);
            self.oldest_pod.update(|oldest| oldest + 1);
        }
        api.finish(writes).map(|_| count)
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
        command.envs(files.map(|(name, file)| (format!("TYPHA_{name}"), self.launcher.dir.path().join(file))));
        let (process, address) = (Process::start(&mut command)?, (Ipv4Addr::LOCALHOST, port).into());
        process.wait_for(|_| TcpStream::connect(address).ok())?;
        Ok((process, address))
    }

    /// One more client, straight from Typha, which says what the content must be.
    pub fn witness(&self, typha: SocketAddr) -> Result<SimulatedFleet> {
        let catalog = Arc::new(KeyCatalog::learning());
        let witness = SimulatedFleet::start(self.target(typha)?, catalog, FleetPlan::felixes(1))?;
        witness.wait_until_synced().map(|()| witness)
    }

    /// As Felix connects.
    pub fn target(&self, typha: SocketAddr) -> Result<FleetTarget> {
        let verifier = Verifier::peer(self.launcher.pki.bundle()?, PeerName::common_name("typha-server"));
        FleetTarget::direct([typha], serval_tls::client_config(verifier, Some(&self.client_keys)))
    }
}
