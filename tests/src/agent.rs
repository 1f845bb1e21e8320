//! An agent process.

use std::{
    collections::BTreeMap,
    fs,
    net::{SocketAddr, TcpStream},
    path::{Path, PathBuf},
    process::Command,
};

use serval_protocol::message::ClientHello;
use serval_tls::{Bundle, KeyPair, PeerName, Verifier};

use crate::{gateway::listening, host::Host, http, process::Process, tools};

pub struct Agent {
    pub process: Process,
    pub address: SocketAddr,
    /// What it wrote into `felix.env`.
    pub felix_env: BTreeMap<String, String>,
}

impl Agent {
    /// An agent on a free port.
    pub fn command(kubeconfig: &Path, state: &Path) -> Command {
        let mut command = tools::serval("serval-agent");
        command.env("SERVAL_LISTEN", "127.0.0.1:0").env("SERVAL_STATE_DIR", state);
        command.env("SERVAL_RUNTIME_DIR", Self::runtime_dir(state));
        command.arg("run").arg("--kubeconfig").arg(kubeconfig);
        command
    }

    pub fn runtime_dir(state: &Path) -> PathBuf {
        state.with_added_extension("run")
    }

    pub fn start(command: &mut Command, state: &Path) -> Self {
        let mut process = Process::spawn("serval-agent", command).unwrap();
        let address = listening(&mut process, "listen");
        // The shell reads the file, as it does for users.
        let mut shell = Command::new("/bin/sh");
        let variables = shell.env_clear().args(["-ac", ". \"$0\" && /usr/bin/env"]).arg(state.join("felix.env"));
        let variables = crate::process::run(variables).unwrap();
        let pairs = variables.lines().filter_map(|line| line.split_once('='));
        Self { process, address, felix_env: pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect() }
    }

    /// Connects as Felix would with the settings that the agent wrote.
    pub fn felix(&self, mut hello: ClientHello) -> Host {
        hello.hostname = self.felix_env.get("FELIX_FELIXHOSTNAME").cloned().unwrap_or(hello.hostname);
        let address: SocketAddr = self.felix_env["FELIX_TYPHAADDR"].parse().unwrap();
        let Some(name) = self.felix_env.get("FELIX_TYPHACN") else {
            return Host::on(TcpStream::connect(address).unwrap(), hello);
        };
        let read = |variable: &str| fs::read_to_string(&self.felix_env[variable]).unwrap();
        let verifier =
            Verifier::peer(Bundle::from_pem(&read("FELIX_TYPHACAFILE")).unwrap(), PeerName::common_name(name));
        let keys = KeyPair::from_pem(&read("FELIX_TYPHACERTFILE"), &read("FELIX_TYPHAKEYFILE")).unwrap();
        Host::on(http::connect_with(address, serval_tls::client_config(verifier, Some(&keys))), hello)
    }
}
