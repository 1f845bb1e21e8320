//! A real gateway process on loopback.

use std::{
    fmt,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};

use crate::{process::Process, usage::Usage};

/// What a gateway's tunnels carry. It is displayed as the value of `SERVAL_SCOPE`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum StreamScope {
    /// All of Typha's data.
    Cluster,
    /// What each host needs.
    Host,
}

impl StreamScope {
    pub const BOTH: [Self; 2] = [Self::Cluster, Self::Host];
}

impl fmt::Display for StreamScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Host { "host" } else { "cluster" })
    }
}

/// It is killed when dropped.
pub struct GatewayProcess {
    process: Process,
    pub https: SocketAddr,
    pub health: SocketAddr,
    pub usage: Usage,
}

impl GatewayProcess {
    /// Returns when the gateway is ready.
    pub fn start(command: &mut Command) -> Result<Self> {
        let process = Process::start(command)?;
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
