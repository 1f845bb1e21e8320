//! Starts real gateways and agents on loopback, with the keys and tokens that let them and the hosts trust each other.

use std::{
    env, fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serval_tls::Verifier;
use tempfile::TempDir;

use crate::{
    cluster::write_kubeconfig,
    fleet::FleetTarget,
    gateway::{GatewayProcess, StreamScope, logged_address},
    machine::Cores,
    pki::Pki,
    process::{Process, find_program},
};

pub struct Launcher {
    pub pki: Pki,
    /// Hosts take these in turn. At first there is one, which every gateway knows.
    pub tokens: Vec<String>,
    /// One with which a gateway that has no cluster answers operators' questions.
    pub admin_token: String,
    pub cores: Cores,
    pub dir: TempDir,
    program: PathBuf,
    driver: String,
    threads: usize,
}

fn serval_program(name: &str) -> Result<PathBuf> {
    let beside = env::current_exe()?.parent().map(Path::to_owned);
    find_program(name, beside)
        .with_context(|| format!("{name} is neither beside this program nor in PATH; build or install it"))
}

impl Launcher {
    /// Moves this thread off the gateways' cores, so a run has only one. The default `program` is `serval-gateway`.
    pub fn new(program: Option<PathBuf>, driver: &str, threads: usize) -> Result<Self> {
        let program = program.map_or_else(|| serval_program("serval-gateway"), Ok)?;
        let dir = tempfile::tempdir()?;
        let pki = Pki::new(dir.path())?;
        let [token, admin_token, secret] = [(); 3].map(|()| format!("{:032x}", rand::random::<u128>()));
        pki.issue("gateway", &["127.0.0.1"])?;
        pki.issue("typha-client", &[])?;
        fs::write(
            dir.path().join("tokens.csv"),
            format!("{token},loadtest,1\n{admin_token},admin,2,system:masters\n"),
        )?;
        fs::write(dir.path().join("ticket-secret"), secret)?;
        Ok(Self {
            pki,
            tokens: vec![token],
            admin_token,
            cores: Cores::split(threads)?,
            dir,
            program,
            driver: driver.into(),
            threads,
        })
    }

    /// Gives the gateways a P-256 key, as the controller does.
    pub fn with_controllers_key(self) -> Result<Self> {
        self.pki.issue_for(&rcgen::PKCS_ECDSA_P256_SHA256, "gateway", &["127.0.0.1"]).map(|_| self)
    }

    /// A gateway on free ports, with mTLS to `typha`, and nothing from this environment. `variables` override that, and
    /// an empty one is left unset.
    pub fn gateway(&self, typha: SocketAddr, scope: StreamScope, variables: &[(&str, &str)]) -> Result<GatewayProcess> {
        self.gateway_from(&self.program, typha, scope, variables)
    }

    pub fn gateway_from(
        &self,
        build: &Path,
        typha: SocketAddr,
        scope: StreamScope,
        variables: &[(&str, &str)],
    ) -> Result<GatewayProcess> {
        let files = [
            ("SERVAL_SERVER_CERT_PATH", "gateway.crt"),
            ("SERVAL_SERVER_KEY_PATH", "gateway.key"),
            ("SERVAL_TYPHA_CLIENT_CERT_PATH", "typha-client.crt"),
            ("SERVAL_TYPHA_CLIENT_KEY_PATH", "typha-client.key"),
            ("SERVAL_TYPHA_CA_BUNDLE_PATH", "ca.crt"),
            ("SERVAL_TOKEN_FILE", "tokens.csv"),
            ("SERVAL_TICKET_SECRET_PATH", "ticket-secret"),
        ];
        let mut command = Command::new(build);
        command
            .env_clear()
            .envs([("SERVAL_HOST", "127.0.0.1"), ("SERVAL_PORT", "0"), ("SERVAL_HEALTH_PORT", "0")])
            .envs(files.map(|(variable, file)| (variable, self.dir.path().join(file))))
            .env("SERVAL_TYPHA_ENDPOINT", typha.to_string())
            .env("SERVAL_IO", &self.driver)
            .env("SERVAL_THREADS", self.threads.to_string())
            .env("SERVAL_SCOPE", scope.to_string());
        for (name, value) in variables {
            match *value {
                "" => command.env_remove(name),
                value => command.env(name, value),
            };
        }
        self.cores.for_server(|| GatewayProcess::start(&mut command))
    }

    /// The agent of `host-0`, and where it listens for Felix. Its state is in the folder `state` in `dir`.
    pub fn agent(&self, gateway: &GatewayProcess, dir: &Path) -> Result<(Process, SocketAddr)> {
        let mut command = Command::new(serval_program("serval-agent")?);
        command.env_clear().env("SERVAL_RUNTIME_DIR", dir.join("run")).env("SERVAL_STATE_DIR", dir.join("state"));
        command.args(["run", "--listen", "127.0.0.1:0", "--hostname", "host-0", "--kubeconfig"]);
        let agent = Process::start(command.arg(self.kubeconfig(gateway, dir)?))?;
        let address = agent.wait_for(|log| logged_address(log, "listen"))?;
        Ok((agent, address))
    }

    /// Writes a host's kubeconfig into `dir`, where a real agent keeps files of its own too.
    pub fn kubeconfig(&self, gateway: &GatewayProcess, dir: &Path) -> Result<PathBuf> {
        let path = dir.join("host.kubeconfig");
        write_kubeconfig(&path, &format!("https://{}", gateway.https), &self.pki.ca_path(), &self.tokens[0])?;
        Ok(path)
    }

    /// For simulated hosts that connect as an agent does.
    pub fn target(&self, gateways: &[&GatewayProcess]) -> Result<FleetTarget> {
        let tls = serval_tls::client_config(Verifier::host_name(self.pki.bundle()?), None);
        FleetTarget::direct(gateways.iter().map(|gateway| gateway.https), tls)?.with_tokens(&self.tokens)
    }
}
