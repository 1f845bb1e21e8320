//! Real Squid, and real HAProxy as a plain TCP balancer. Both are for a network namespace of the test's own.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::Command,
};

use serval_loadtest::pki::Pki;
use tempfile::TempDir;

use crate::{
    network::GATEWAY,
    process::{Process, eventually, run},
    tools,
};

/// As a URL spells it, with its user.
pub const USERINFO: &str = "user:p%40ss%2Fw%23rd";
pub const PASSWORD: &str = "p@ss/w#rd";

/// It asks for [`PASSWORD`], on port 3128 and, with TLS, on 3129.
pub struct Squid {
    _process: Process,
    pki: Pki,
    dir: TempDir,
}

impl Squid {
    pub fn start() -> Self {
        let dir = TempDir::new().unwrap();
        // Squid gives up root.
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o777)).unwrap();
        let (pki, at) = (Pki::new(dir.path()).unwrap(), dir.path().display());
        let keys = pki.issue("squid", &[&GATEWAY.to_string()]).unwrap();
        let hash = run(Command::new(tools::program("openssl")).args(["passwd", "-apr1", PASSWORD])).unwrap();
        fs::write(dir.path().join("users"), format!("user:{hash}")).unwrap();
        let config = format!(
            "http_port {GATEWAY}:3128
            https_port {GATEWAY}:3129 tls-cert={} tls-key={}
            auth_param basic program /usr/lib/squid/basic_ncsa_auth {at}/users
            acl known proxy_auth REQUIRED
            http_access allow known
            logfile_rotate 0
            access_log stdio:{at}/access.log buffer-size=0KB
            cache_log {at}/cache.log
            pid_filename none
            visible_hostname squid
            dns_nameservers 127.0.0.1
            memory_cache_shared off
            pinger_enable off
            max_filedescriptors 256\n",
            keys.cert.display(),
            keys.key.display(),
        );
        fs::write(dir.path().join("squid.conf"), config).unwrap();
        let mut command = Command::new(tools::program("squid"));
        // The name keeps its shared memory apart from another test's.
        command.args(["-N", "-d1", "-n", &format!("test{}", crate::process::free_port()), "-f"]);
        let process = Process::spawn("squid", command.arg(dir.path().join("squid.conf"))).unwrap();
        process.wait_for_output("Accepting HTTPS").unwrap();
        Self { _process: process, pki, dir }
    }

    pub fn url(scheme: &str) -> String {
        format!("{scheme}://{USERINFO}@{GATEWAY}:{}", if scheme == "https" { 3129 } else { 3128 })
    }

    /// For `SSL_CERT_FILE`, which stands for the system's CAs.
    pub fn ca(&self) -> PathBuf {
        self.pki.ca_path()
    }

    /// How many tunnels to `server` it has carried and closed.
    pub fn carried(&self, server: SocketAddr) -> usize {
        let log = fs::read_to_string(self.dir.path().join("access.log")).unwrap_or_default();
        log.lines().filter(|line| line.contains("/200 ") && line.contains(&format!("CONNECT {server} user"))).count()
    }
}

/// Passes connections from each first address to the second, with these options of a `server` line.
pub fn haproxy(routes: &[(SocketAddr, SocketAddr, &str)]) -> Process {
    let file = tempfile::NamedTempFile::new().unwrap();
    let route = |(from, to, options): &(SocketAddr, SocketAddr, &str)| {
        format!("listen port{}\nbind {from}\nserver gateway {to} {options}\n", from.port())
    };
    let timeouts = ["connect", "client", "server"].map(|side| format!("timeout {side} 60s\n")).concat();
    fs::write(
        &file,
        format!("global\nmaxconn 100\ndefaults\n{timeouts}{}", String::from_iter(routes.iter().map(route))),
    )
    .unwrap();
    let mut command = Command::new(tools::program("haproxy"));
    let process = Process::spawn("haproxy", command.args(["-db", "-q", "-f"]).arg(file.path())).unwrap();
    eventually("HAProxy listens", || routes.iter().all(|(from, ..)| TcpStream::connect(from).is_ok()));
    process
}
