//! A kube-apiserver with Calico's CRDs, and what Typha streams of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::TcpStream,
};

use http::Method;
use serde_json::{Value, json};
use serval_tests::{
    cluster::{self, LocalCluster},
    host::{Host, felix},
    installed::{
        calico::{V1, object},
        world::list,
    },
    network,
    process::{PATIENCE, Process, wait_for},
    tools,
};

use super::case::{Case, NAMESPACE};
use crate::{api_server::CalicoApiServer, site};

/// Cases name this tier to have one that does not exist.
pub const MISSING_TIER: &str = "missing";

pub type Stream = BTreeMap<String, String>;

pub struct Lab {
    _api_server: Option<(Process, CalicoApiServer)>,
    cluster: LocalCluster,
    version: &'static str,
}

impl Lab {
    pub fn start(version: &'static str, api_server: Option<CalicoApiServer>) -> Self {
        network::become_cluster();
        let cluster = cluster::start(&api_server.as_ref().map(CalicoApiServer::cluster_flags).unwrap_or_default());
        cluster.install_crds(&tools::data(&format!("calico-{version}-crds.yaml"))).unwrap();
        // A node would note its version.
        let noted = json!({"spec": {"calicoVersion": format!("v{version}.0")}});
        let namespace = object("v1", "Namespace", None, "calico-system", json!({}));
        cluster.apply(&list(vec![namespace, object(V1, "ClusterInformation", None, "default", noted)])).unwrap();
        let api_server = api_server.map(|mut server| {
            server.register(&cluster);
            (server.start(&cluster), server)
        });
        Self { _api_server: api_server, cluster, version }
    }

    /// That of a new Typha, which therefore has all that was written.
    pub fn stream(&self) -> Stream {
        let mut command = site::typha_of(&self.cluster, self.version, 5473);
        let _typha = Process::spawn("calico-typha", &mut command).unwrap();
        let socket = wait_for("Typha listens", || TcpStream::connect("127.0.0.1:5473").ok());
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut host = Host::on(socket, felix());
        host.view.takes_any_type = true;
        host.read_until(|host| host.view.in_sync);
        host.view.content
    }

    /// Makes the Namespaces, tiers and accounts that the cases name.
    pub fn found(&self, cases: &[Case]) {
        // An example may have a placeholder for a name.
        let is_name = |name: &&str| name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
        let namespaces = BTreeSet::from_iter(cases.iter().map(Case::namespace).filter(is_name));
        let mut objects =
            Vec::from_iter(namespaces.iter().map(|name| object("v1", "Namespace", None, name, json!({}))));
        objects.extend(["default", "web"].map(|name| object("v1", "ServiceAccount", Some(NAMESPACE), name, json!({}))));
        let tiers = BTreeSet::from_iter(cases.iter().filter_map(|case| case.object["spec"]["tier"].as_str()));
        let is_new = |name: &&str| !["", "default", "kube-admin", "kube-baseline", MISSING_TIER].contains(name);
        let tiers = tiers.into_iter().filter(is_new).filter(is_name);
        objects.extend(tiers.map(|name| object(V1, "Tier", None, name, json!({"spec": {"order": 5}}))));
        self.cluster.apply(&list(objects)).unwrap();
    }

    /// The API server's answer to each.
    pub fn create(&self, cases: &[Case]) -> Vec<Result<(), String>> {
        let api = &self.cluster.api;
        let create = |case: &Case| {
            api.call(Method::POST, &(case.collection() + "?fieldValidation=Strict"), case.object.clone())?;
            let status = case.object.get("status").filter(|_| case.object["kind"] == "Pod");
            let set = |status| api.call(Method::PATCH, &(case.path() + "/status"), json!({"status": status}));
            status.map(set).transpose()
        };
        cases.iter().map(|case| create(case).map(drop).map_err(|error| error.to_string())).collect()
    }

    pub fn delete(&self, case: &Case) {
        self.cluster.api.call(Method::DELETE, &case.path(), Value::Null).unwrap();
    }

    /// What kubectl prints of every kind that Serval reads, with Calico's in this group.
    pub fn dump(&self, group: &str) -> String {
        let (name, version) = group.split_once('/').unwrap();
        let own = "tiers globalnetworkpolicies networkpolicies stagedglobalnetworkpolicies stagednetworkpolicies \
            stagedkubernetesnetworkpolicies hostendpoints globalnetworksets networksets ippools felixconfigurations";
        let kinds = String::from_iter(own.split_whitespace().map(|plural| format!("{plural}.{version}.{name},")));
        let kinds = kinds + "networkpolicies.networking.k8s.io,namespaces,serviceaccounts,pods";
        self.cluster.kubectl(&["get", &kinds, "--all-namespaces", "--show-managed-fields", "-o", "yaml"]).unwrap()
    }
}
