//! What it takes to run the rendered gateway, and to connect a host that has the shipped identity.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use super::{
    http,
    keys::decode,
    world::{World, loopback, text},
};
use crate::{
    cluster::write_kubeconfig,
    process::{Process, eventually},
    tools,
};

pub const TYPHA_HOST: &str = "calico-typha.calico-system.svc.cluster.local";

pub fn gateway_binary() -> PathBuf {
    tools::serval("serval-gateway").get_program().into()
}

/// A host's kubeconfig, from the token and the CA that the manual says to use.
pub fn host_kubeconfig(world: &World, endpoint: &str) -> PathBuf {
    let path = "/api/v1/namespaces/serval-hosts/secrets/tigera-noncluster-host";
    let token =
        decode(&world.until(path, "it holds a token", |secret| secret["data"]["token"].is_string())["data"]["token"]);
    let [ca, kubeconfig] = ["serval-ca.crt", "host.kubeconfig"].map(|name| world.cluster.dir().join(name));
    fs::write(&ca, text(&world.child("configmaps", "serval-ca-bundle")["data"]["ca.crt"])).unwrap();
    write_kubeconfig(&kubeconfig, endpoint, &ca, &token).unwrap();
    kubeconfig
}

/// An agent whose tunnel is in sync, and where it serves Felix and then its metrics.
pub fn synced_agent(world: &World, kubeconfig: &Path) -> (Process, [SocketAddr; 2]) {
    let (listen, health) = (loopback(), loopback());
    let mut command = tools::serval("serval-agent");
    command.args(["run", "--plaintext", "--listen", &listen.to_string(), "--health-listen", &health.to_string()]);
    command.arg("--hostname=host");
    command.arg("--kubeconfig").arg(kubeconfig).arg("--state-dir").arg(world.cluster.dir().join("agent"));
    let agent = Process::spawn("serval-agent", &mut command).unwrap();
    eventually("the agent is in sync", || http::get(health, "/readiness").is_some_and(|(code, _)| code == 200));
    (agent, [listen, health])
}
