//! A real gateway process on loopback.

use std::{
    env,
    fs::{self, File},
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

use crate::{pki::Pki, usage::Usage};

const NAME: &str = "serval-gateway";
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// It is killed when dropped.
pub struct Gateway {
    child: Child,
    log: PathBuf,
    pub https: SocketAddr,
    pub health: SocketAddr,
    pub usage: Usage,
}

/// `path`, or else the gateway beside this program, or else the one in `PATH`.
pub fn find(path: Option<&Path>) -> Result<PathBuf> {
    let beside = env::current_exe().ok().map(|exe| exe.with_file_name(NAME));
    let in_path: Vec<PathBuf> =
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).map(|dir| dir.join(NAME)).collect();
    let found = path.map(Path::to_owned).or_else(|| beside.into_iter().chain(in_path).find(|path| path.is_file()));
    found.context("serval-gateway is neither beside this program nor in PATH; build it, or give --gateway")
}

/// A command for a gateway on free loopback ports, with mTLS to `typha`, and nothing from this environment.
pub fn command(program: &Path, pki: &Pki, typha: SocketAddr) -> Result<Command> {
    let (server, client) = (pki.issue("gateway", &["127.0.0.1"])?, pki.issue("typha-client", &[])?);
    let mut command = Command::new(program);
    command
        .env_clear()
        .envs([("SERVAL_HOST", "127.0.0.1"), ("SERVAL_PORT", "0"), ("SERVAL_HEALTH_PORT", "0")])
        .envs([("SERVAL_SERVER_CERT_PATH", server.cert), ("SERVAL_SERVER_KEY_PATH", server.key)])
        .envs([("SERVAL_TYPHA_CLIENT_CERT_PATH", client.cert), ("SERVAL_TYPHA_CLIENT_KEY_PATH", client.key)])
        .env("SERVAL_TYPHA_CA_BUNDLE_PATH", pki.ca_path())
        .env("SERVAL_TYPHA_ENDPOINT", typha.to_string());
    Ok(command)
}

impl Gateway {
    /// Returns when the gateway is ready. Its log goes into `dir`.
    pub fn start(command: &mut Command, dir: &Path) -> Result<Self> {
        let log = dir.join("gateway.log");
        let spawned = command.stdin(Stdio::null()).stderr(File::create(&log)?).spawn();
        let child = spawned.with_context(|| format!("cannot start {}", command.get_program().display()))?;
        let unknown = SocketAddr::from(([127, 0, 0, 1], 0));
        let mut gateway = Self { usage: Usage::of(child.id()), child, log, https: unknown, health: unknown };
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            let log = fs::read_to_string(&gateway.log)?;
            if let Some((https, health)) = logged_address(&log, "https").zip(logged_address(&log, "health")) {
                (gateway.https, gateway.health) = (https, health);
                if get(health, "/readiness").is_ok_and(|(status, _)| status == 200) {
                    return Ok(gateway);
                }
            }
            let last_line = log.lines().last().unwrap_or_default();
            if gateway.child.try_wait()?.is_some() {
                bail!("the gateway did not start: {}", fs::read_to_string(&gateway.log)?);
            }
            ensure!(Instant::now() < deadline, "the gateway is not ready after {START_TIMEOUT:?}: {last_line}");
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// The I/O driver that it says it runs.
    pub fn driver(&self) -> Result<String> {
        let (_, metrics) = get(self.health, "/metrics")?;
        let driver = metrics.split("serval_io_driver_info{driver=\"").nth(1).and_then(|rest| rest.split('"').next());
        Ok(driver.context("the gateway's metrics name no driver")?.to_owned())
    }

    /// The last thing that it complained of.
    pub fn last_warning(&self) -> Option<String> {
        let log = fs::read_to_string(&self.log).ok()?;
        log.lines().rfind(|line| !line.contains(" INFO ")).map(str::to_owned)
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The address that a gateway or an agent logged under `field` when it began to listen.
pub fn logged_address(log: &str, field: &str) -> Option<SocketAddr> {
    let line = log.split_inclusive('\n').find(|line| line.contains(" listening ") && line.ends_with('\n'))?;
    line.split_whitespace().find_map(|word| word.strip_prefix(field)?.strip_prefix('=')?.parse().ok())
}

/// The status and body of a page on a health port.
pub fn get(address: SocketAddr, path: &str) -> Result<(u16, String)> {
    let (mut stream, mut response) = (TcpStream::connect(address)?, String::new());
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    stream.read_to_string(&mut response)?;
    let (head, body) = response.split_once("\r\n\r\n").context("the answer is not HTTP")?;
    Ok((head.split(' ').nth(1).unwrap_or_default().parse()?, body.to_owned()))
}

/// The sum of the samples that start with `series`, which is a name with or without its first labels.
pub fn metric(health: SocketAddr, series: &str) -> Result<f64> {
    let (_, text) = get(health, "/metrics")?;
    let whole_name = |rest: &&str| series.contains('{') || rest.starts_with([' ', '{']);
    let samples = text.lines().filter_map(|line| line.strip_prefix(series).filter(whole_name));
    samples.map(|rest| Ok(rest.rsplit(' ').next().unwrap_or_default().parse::<f64>()?)).sum()
}
