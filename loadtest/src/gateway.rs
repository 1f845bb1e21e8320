//! A real gateway process on loopback.

use std::{
    env, fs,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};

use crate::{pki::Pki, process::Process, usage::Usage};

/// It is killed when dropped.
pub struct GatewayProcess {
    process: Process,
    pub https: SocketAddr,
    pub health: SocketAddr,
    pub usage: Usage,
}

/// `path`, or else the program `name` beside this one, or else the one in `PATH`.
pub fn find(name: &str, path: Option<&Path>) -> Result<PathBuf> {
    let beside = env::current_exe().ok().map(|exe| exe.with_file_name(name));
    let in_path: Vec<PathBuf> =
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).map(|dir| dir.join(name)).collect();
    let found = path.map(Path::to_owned).or_else(|| beside.into_iter().chain(in_path).find(|path| path.is_file()));
    found.with_context(|| format!("{name} is neither beside this program nor in PATH; build or install it"))
}

/// Writes the files that [`command`] names into `dir`, which is that of `pki`. Returns the hosts' token.
pub fn prepare(pki: &Pki, dir: &Path) -> Result<String> {
    let [token, secret] = [(); 2].map(|()| format!("{:032x}", rand::random::<u128>()));
    pki.issue("gateway", &["127.0.0.1"])?;
    pki.issue("typha-client", &[])?;
    fs::write(dir.join("tokens.csv"), format!("{token},loadtest,1\n"))?;
    fs::write(dir.join("ticket-secret"), secret)?;
    Ok(token)
}

/// A command for a gateway on free loopback ports, with mTLS to `typha`, and nothing from this environment.
pub fn command(program: &Path, dir: &Path, typha: SocketAddr) -> Command {
    let files = [
        ("SERVAL_SERVER_CERT_PATH", "gateway.crt"),
        ("SERVAL_SERVER_KEY_PATH", "gateway.key"),
        ("SERVAL_TYPHA_CLIENT_CERT_PATH", "typha-client.crt"),
        ("SERVAL_TYPHA_CLIENT_KEY_PATH", "typha-client.key"),
        ("SERVAL_TYPHA_CA_BUNDLE_PATH", "ca.crt"),
        ("SERVAL_TOKEN_FILE", "tokens.csv"),
        ("SERVAL_TICKET_SECRET_PATH", "ticket-secret"),
    ];
    let mut command = Command::new(program);
    command
        .env_clear()
        .envs([("SERVAL_HOST", "127.0.0.1"), ("SERVAL_PORT", "0"), ("SERVAL_HEALTH_PORT", "0")])
        .envs(files.map(|(variable, file)| (variable, dir.join(file))))
        .env("SERVAL_TYPHA_ENDPOINT", typha.to_string());
    command
}

impl GatewayProcess {
    /// Returns when the gateway is ready. Its log goes into `dir`.
    pub fn start(command: &mut Command, dir: &Path) -> Result<Self> {
        let process = Process::start(command, dir)?;
        let (https, health) = process.wait_for(|log| {
            let addresses = logged_address(log, "https").zip(logged_address(log, "health"));
            addresses.filter(|(_, health)| get(*health, "/readiness").is_ok_and(|(status, _)| status == 200))
        })?;
        Ok(Self { usage: Usage::of(process.id()), process, https, health })
    }

    /// The I/O driver that it says it runs.
    pub fn driver(&self) -> Result<String> {
        let (_, metrics) = get(self.health, "/metrics")?;
        let driver = metrics.split("serval_io_driver_info{driver=\"").nth(1).and_then(|rest| rest.split('"').next());
        Ok(driver.context("the gateway's metrics name no driver")?.to_owned())
    }

    /// The sum of the samples that start with `serval_<series>`.
    pub fn metric(&self, series: &str) -> Result<f64> {
        metric(self.health, &format!("serval_{series}"))
    }

    /// Makes it drain.
    pub fn terminate(&self) -> Result<()> {
        self.process.signal(rustix::process::Signal::TERM)
    }

    /// Adds the last thing that it complained of.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match self.process.log().lines().rfind(|line| !line.contains(" INFO ")) {
            Some(warning) => anyhow!("{error:#}; the gateway last said: {warning}"),
            None => error,
        }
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
