//! A gateway process, with the keys and tokens around it.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs,
    net::SocketAddr,
    path::PathBuf,
    process::Command,
};

use serval_loadtest::{
    gateway::{get, logged_address, metric},
    pki::Pki,
};
use tempfile::TempDir;

use crate::{
    cluster::write_kubeconfig,
    host::Host,
    http::{self, Tls},
    process::{Process, eventually, free_port, wait_for},
    tools,
    typha::Typha,
};

/// The static token of the user `host`.
pub const TOKEN: &str = "s3cret-of-a-host";
/// The token that [`Setup::with_admin`] adds.
pub const ADMIN: &str = "s3cret-of-an-admin";

/// A gateway's settings and files, before it starts.
pub struct Setup {
    pub dir: TempDir,
    pub pki: Pki,
    pub typha: Typha,
    variables: BTreeMap<String, OsString>,
    shell_prefix: Option<String>,
}

impl Setup {
    /// Two workers on loopback, a static token, and [`Typha`] without TLS. Every host gets the whole stream, so that a
    /// test can use any key.
    pub fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let pki = Pki::new(dir.path()).unwrap();
        let server = pki.issue("gateway", &["127.0.0.1", "localhost"]).unwrap();
        let setup = Self { dir, pki, typha: Typha::listen(), variables: BTreeMap::new(), shell_prefix: None };
        let (tokens, typha) = (setup.file("tokens.csv", &format!("{TOKEN},host,1\n")), setup.typha.address.to_string());
        (setup
            .set("HOST", "127.0.0.1")
            .set("PORT", free_port().to_string())
            .set("HEALTH_PORT", "0")
            .set("THREADS", "2"))
        .set("SERVER_CERT_PATH", server.cert)
        .set("SERVER_KEY_PATH", server.key)
        .set("TOKEN_FILE", tokens)
        .set("TYPHA_ENDPOINT", typha)
        .set("TYPHA_PLAINTEXT", "true")
        .set("SCOPE", "cluster")
    }

    /// Leaves the scope to the gateway, as an install does.
    pub fn with_default_scope(mut self) -> Self {
        self.variables.remove("SERVAL_SCOPE");
        self
    }

    /// Sets `SERVAL_<name>`.
    pub fn set(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env(&format!("SERVAL_{name}"), value)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.insert(name.to_owned(), value.as_ref().to_owned());
        self
    }

    /// Another gateway with these settings and files, on a port of its own. It has its own [`Typha`] if this one does.
    pub fn replica(&self) -> Self {
        let mut replica = Self::new();
        let uses_own_typha = self.variables["SERVAL_TYPHA_ENDPOINT"] == *self.typha.address.to_string();
        let is_own = |name: &str| name == "SERVAL_PORT" || name == "SERVAL_TYPHA_ENDPOINT" && uses_own_typha;
        replica.variables.retain(|name, _| is_own(name));
        replica.variables.extend(self.variables.clone().into_iter().filter(|(name, _)| !is_own(name)));
        replica
    }

    /// For a Typha with a certificate from [`Self::pki`].
    pub fn with_typha_tls(self) -> Self {
        let (client, ca) = (self.pki.issue("typha-client", &[]).unwrap(), self.pki.ca_path());
        let keys = self.set("TYPHA_CLIENT_CERT_PATH", client.cert).set("TYPHA_CLIENT_KEY_PATH", client.key);
        keys.set("TYPHA_CA_BUNDLE_PATH", ca).set("TYPHA_PLAINTEXT", "false")
    }

    /// Adds a user who may ask about other hosts.
    pub fn with_admin(self) -> Self {
        self.file("tokens.csv", &format!("{TOKEN},host,1\n{ADMIN},admin,2,system:masters\n"));
        self
    }

    /// Turns on the direct listener, for the CN `typha-client`.
    pub fn with_direct(self) -> Self {
        let ca = self.pki.ca_path();
        self.set("DIRECT_PORT", "0").set("DIRECT_CA_BUNDLE_PATH", ca).set("DIRECT_CLIENT_CN", "typha-client")
    }

    /// Runs a shell command, such as `ulimit`, in the gateway's process first.
    pub fn after(mut self, command: &str) -> Self {
        self.shell_prefix = Some(command.to_owned());
        self
    }

    pub fn file(&self, name: &str, content: &str) -> PathBuf {
        let (path, new) = (self.dir.path().join(name), self.dir.path().join("new"));
        fs::write(&new, content).and_then(|()| fs::rename(&new, &path)).unwrap();
        path
    }

    pub fn command(&self) -> Command {
        let mut command = tools::serval("serval-gateway");
        if let Some(prefix) = &self.shell_prefix {
            let program = command.get_program().to_owned();
            command = Command::new("/bin/sh");
            command.env_clear().arg("-c").arg(format!("{prefix} && exec \"$0\"")).arg(program);
        }
        command.envs(&self.variables);
        command
    }

    /// Returns when the gateway listens.
    pub fn start(self) -> Gateway {
        let (process, [https, health], direct) = self.spawn();
        Gateway { process, https, health, direct, setup: self }
    }

    fn spawn(&self) -> (Process, [SocketAddr; 2], Option<SocketAddr>) {
        let mut process = Process::spawn("serval-gateway", &mut self.command()).unwrap();
        let addresses = ["https", "health"].map(|field| listening(&mut process, field));
        let direct = logged_address(&process.log(), "direct");
        (process, addresses, direct)
    }
}

impl Default for Setup {
    fn default() -> Self {
        Self::new()
    }
}

pub(crate) fn listening(process: &mut Process, field: &str) -> SocketAddr {
    wait_for("it listens", || {
        assert!(process.is_running(), "it did not start");
        logged_address(&process.log(), field)
    })
}

pub struct Gateway {
    pub process: Process,
    pub https: SocketAddr,
    pub health: SocketAddr,
    pub direct: Option<SocketAddr>,
    pub setup: Setup,
}

impl Gateway {
    /// Kills the gateway, and starts another on the same HTTPS port.
    pub fn restart(&mut self) {
        self.process.signal(rustix::process::Signal::KILL).unwrap();
        self.process.wait().unwrap();
        self.start_again();
    }

    pub fn start_again(&mut self) {
        // A call that the last process made and nobody answered would be taken for the new process's.
        while self.typha().has_caller() {}
        (self.process, [self.https, self.health], self.direct) = self.setup.spawn();
    }

    pub fn typha(&self) -> &Typha {
        &self.setup.typha
    }

    pub fn is_ready(&self) -> bool {
        get(self.health, "/readiness").unwrap().0 == 200
    }

    /// The sum of the samples that start with `serval_<series>`.
    pub fn metric(&self, series: &str) -> u64 {
        metric(self.health, &format!("serval_{series}")).unwrap() as u64
    }

    #[track_caller]
    pub fn wait_for_metric(&self, series: &str, value: u64) {
        eventually(&format!("{series} is {value}"), || self.metric(series) == value);
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.https)
    }

    pub fn kubeconfig(&self, name: &str, token: &str) -> PathBuf {
        let path = self.setup.dir.path().join(format!("{name}.kubeconfig"));
        write_kubeconfig(&path, &self.url(), &self.setup.pki.ca_path(), token).unwrap();
        path
    }

    pub fn connect(&self) -> Tls {
        http::connect(self.https, self.setup.pki.bundle().unwrap(), None)
    }

    /// Sends one HTTP/1.1 request. `headers` are whole lines.
    pub fn request(&self, method_and_path: &str, token: &str, headers: &str, body: &[u8]) -> http::Response {
        let length = if body.is_empty() { String::new() } else { format!("Content-Length: {}\r\n", body.len()) };
        let head = http::head(method_and_path, token, &format!("{headers}{length}"));
        http::exchange(&mut self.connect(), &[head.as_bytes(), body].concat())
    }

    /// A Felix 3.32 through the tunnel.
    pub fn host(&self) -> Host {
        Host::through_tunnel(self.connect(), TOKEN, crate::host::felix())
    }
}
