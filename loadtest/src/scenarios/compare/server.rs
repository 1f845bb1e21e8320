//! The servers that are compared, and how to start each.

use std::{
    io::Write,
    net::SocketAddr,
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    process::Command,
    time::SystemTime,
};

use anyhow::Result;
use serval_protocol::message::{self, Message, ServerHello, SyncStatus, Update};

use crate::{
    cluster::free_ports,
    enrollment::EnrolledFleet,
    fleet::{DUE_LABEL, micros},
    gateway::{GatewayProcess, StreamScope, logged_address},
    launcher::Launcher,
    process::Process,
    progress,
};

pub enum ComparedServer<'a> {
    Typha,
    Gateway(GatewayKind<'a>),
    Bare(&'a Path),
}

#[derive(Clone, Copy)]
pub struct GatewayKind<'a> {
    pub driver: &'a str,
    pub scope: StreamScope,
}

impl ComparedServer<'_> {
    pub fn name(&self) -> String {
        match self {
            Self::Typha => "typha".to_owned(),
            Self::Gateway(GatewayKind { scope: StreamScope::Host, .. }) => "scoped".to_owned(),
            Self::Gateway(GatewayKind { driver, .. }) => (*driver).to_owned(),
            Self::Bare(program) => program.file_name().unwrap_or_default().display().to_string(),
        }
    }
}

impl GatewayKind<'_> {
    /// A replica with the settings that the controller renders. It returns once the replica watches the hosts' accounts.
    pub fn start(self, launcher: &Launcher, typha: SocketAddr, enrolled: &EnrolledFleet) -> Result<GatewayProcess> {
        let [port] = free_ports()?;
        let variables = [
            ("SERVAL_IO", self.driver),
            ("SERVAL_TOKEN_FILE", ""),
            ("SERVAL_KUBECONFIG", &enrolled.gateway_kubeconfig.display().to_string()),
            ("SERVAL_HEALTH_PORT", &port.to_string()),
            ("SERVAL_PEERS", &format!("127.0.0.1:{port}")),
        ];
        let gateway = launcher.gateway(typha, self.scope, &variables)?;
        let watching = progress::wait("the watch on accounts", 1, || Ok(gateway.metric("account_watch_up")? as u64));
        watching.map_err(|error| gateway.explain(error)).map(|()| gateway)
    }
}

/// A bare baseline broadcasts what it is fed. It has no store, so it has only some of the figures.
pub struct BareBroadcaster {
    pub process: Process,
    pub address: SocketAddr,
    feed: UnixStream,
}

impl BareBroadcaster {
    pub fn start(launcher: &Launcher, program: &Path) -> Result<Self> {
        let (dir, socket) = (launcher.dir.path(), tempfile::tempdir()?);
        let listener = UnixListener::bind(socket.path().join("feed"))?;
        let mut command = Command::new(program);
        command.args([dir.join("typha-server.crt"), dir.join("typha-server.key"), socket.path().join("feed")]);
        let process = launcher.cores.for_server(|| Process::start(&mut command))?;
        let address = process.wait_for(|log| logged_address(log, "address"))?;
        let bare = Self { process, address, feed: listener.accept()?.0 };

        // It sends this to each host first.
        let mut bytes = Vec::new();
        message::server_preamble(&mut bytes);
        let hello = ServerHello { supports_node_resource_updates: true, ..ServerHello::default() };
        Message::ServerHello(hello).encode(&mut bytes);
        Message::SyncStatus(SyncStatus::InSync).encode(&mut bytes);
        bare.send(&bytes).map(|()| bare)
    }

    /// An update of the size that a HostEndpoint's is on the wire.
    pub fn broadcast(&self, due: SystemTime) -> Result<()> {
        let value = format!("{:220}\"{DUE_LABEL}\":\"{}\"", "", micros(due));
        let update =
            Update { key: b"/calico/v1/host/host-1/endpoint/host-1", value: value.as_bytes(), ..Update::default() };
        let mut bytes = Vec::new();
        Message::Updates(vec![update]).encode(&mut bytes);
        self.send(&bytes)
    }

    fn send(&self, bytes: &[u8]) -> Result<()> {
        Ok((&self.feed).write_all(&[&(bytes.len() as u32).to_le_bytes(), bytes].concat())?)
    }
}
