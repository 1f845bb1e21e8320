//! A process that simulates a part of a fleet, because one process has too few descriptors for all of it.
//!
//! It takes orders on a Unix socket, one line of JSON each, and answers each with its status.

use std::{
    env,
    io::{BufRead, BufReader, Write},
    net::SocketAddr,
    ops::Range,
    os::unix::net::{UnixListener, UnixStream},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serval_tls::Bundle;

use crate::{
    figures::Figures,
    fleet::{FleetPlan, FleetTarget, JoinTotals, KeyCatalog, Latencies, SimulatedFleet},
    gateway::StreamScope,
    layout::{self, PolicyLayout, PolicyShape},
    machine::make_room_for,
    process::{PATIENCE, Process},
};

#[derive(Debug, clap::Args)]
pub struct GeneratorArgs {
    /// Where `sizing` listens for it.
    socket: PathBuf,
}

/// The first thing that a generator is told.
#[derive(Serialize, Deserialize)]
pub struct FleetPart {
    pub hosts: Range<usize>,
    pub joining: usize,
    pub replicas: Vec<SocketAddr>,
    /// In PEM.
    pub ca: String,
    pub token: String,
}

#[derive(Serialize, Deserialize)]
pub enum GeneratorOrder {
    Status,
    /// For new connections.
    MoveTo(Vec<SocketAddr>),
    WorkOutDigests,
    TakeLatencies,
    /// Counts the hosts that hold exactly their scope of `truth`, which is each key with its fingerprint.
    Check {
        endpoints: usize,
        edits: usize,
        truth: Vec<(String, u32)>,
    },
}

#[derive(Default, Serialize, Deserialize)]
pub struct GeneratorStatus {
    pub synced: u64,
    pub totals: JoinTotals,
    /// Only after [`GeneratorOrder::TakeLatencies`].
    pub latencies: Option<Latencies>,
    /// Only after [`GeneratorOrder::Check`].
    pub right: usize,
}

struct JsonLines(BufReader<UnixStream>);

impl JsonLines {
    fn send(&mut self, message: &impl Serialize) -> Result<()> {
        Ok(self.0.get_mut().write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
    }

    /// `None` once the other end has gone.
    fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut line = String::new();
        Ok(if self.0.read_line(&mut line)? == 0 { None } else { Some(serde_json::from_str(&line)?) })
    }
}

/// It is killed when dropped.
pub struct GeneratorProcess {
    process: Process,
    lines: JsonLines,
}

impl GeneratorProcess {
    /// Returns while its hosts are joining.
    pub fn start(dir: &Path, part: &FleetPart) -> Result<Self> {
        let socket = dir.join(format!("generator-{}", part.hosts.start));
        let listener = UnixListener::bind(&socket)?;
        listener.set_nonblocking(true)?;
        let process = Process::start(Command::new(env::current_exe()?).arg("generator").arg(socket))?;
        let (stream, _) = process.wait_for(|_| listener.accept().ok())?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let mut lines = JsonLines(BufReader::new(stream));
        lines.send(part)?;
        Ok(Self { process, lines })
    }

    /// Fails if one of its hosts has.
    pub fn ask(&mut self, order: &GeneratorOrder) -> Result<GeneratorStatus> {
        let status = self.lines.send(order).and_then(|()| self.lines.receive()?.context("it has ended"));
        let said = || self.process.log().lines().last().unwrap_or_default().to_owned();
        let status: Result<_, String> = status.with_context(|| format!("a generator does not answer: {}", said()))?;
        status.map_err(|failure| anyhow!(failure))
    }
}

pub fn run(settings: &GeneratorArgs) -> Result<Figures> {
    let stream = UnixStream::connect(&settings.socket).with_context(|| settings.socket.display().to_string())?;
    let mut lines = JsonLines(BufReader::new(stream));
    let Some(FleetPart { hosts, joining, replicas, ca, token }) = lines.receive()? else {
        bail!("it was told nothing")
    };
    make_room_for(hosts.len())?;
    let target = FleetTarget::tunnel(replicas, Bundle::from_pem(&ca)?, &token)?;
    let plan = FleetPlan { first: hosts.start, joining, shares_decoding: true, ..layout::agents(hosts.len()) };
    let fleet = SimulatedFleet::start(target, Arc::new(KeyCatalog::learning()), plan)?;
    while let Some(order) = lines.receive()? {
        lines.send(&obey(&fleet, order).map_err(|error| format!("{error:#}")))?;
    }
    Ok(Figures::default())
}

fn obey(fleet: &SimulatedFleet, order: GeneratorOrder) -> Result<GeneratorStatus> {
    let mut status = GeneratorStatus { synced: fleet.synced()?, totals: fleet.totals(), ..GeneratorStatus::default() };
    match order {
        GeneratorOrder::Status => {}
        GeneratorOrder::MoveTo(replicas) => fleet.target().move_to(replicas)?,
        GeneratorOrder::WorkOutDigests => fleet.work_out_digests(),
        GeneratorOrder::TakeLatencies => status.latencies = Some(fleet.take_latencies()),
        GeneratorOrder::Check { endpoints, edits, truth } => {
            let layout = PolicyLayout { edits, ..PolicyLayout::new(endpoints, PolicyShape::Groups, StreamScope::Host) };
            let truth = truth.into_iter().map(|(key, value)| (key.into_bytes().into(), value)).collect();
            status.right = layout.holdings(fleet, &truth).exact;
        }
    }
    Ok(status)
}
