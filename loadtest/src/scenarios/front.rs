//! The front door under load, against a real API server: reviews, watches, uploads, and requests during a broadcast.

use std::{
    io::{BufRead, BufReader, Read, Write, copy, sink},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread::{self, sleep},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use http::Method;
use rustls::{ClientConnection, StreamOwned};
use serde_json::Value;
use serval_tls::Verifier;

use crate::{
    cluster::{ApiClient, LocalCluster},
    figures::{Figures, median},
    fleet::SimulatedFleet,
    gateway::GatewayProcess,
    machine::make_room_for,
    pace::time_requests,
    progress::ProgressLine,
    testbed::{FleetSizeArgs, Testbed},
};

static BLOCK: [u8; 50_000] = [b'\n'; 50_000];
const PHASE: Duration = Duration::from_secs(4);

#[derive(Debug, clap::Args)]
pub struct FrontArgs {
    /// Idle watches, each on a connection of its own.
    #[arg(long, env = "SERVAL_LOADTEST_WATCHES", default_value_t = 2000)]
    watches: u64,

    /// Uploads of 50 MB that are under way at once, to a receiver that is slower than their senders.
    #[arg(long, env = "SERVAL_LOADTEST_UPLOADS", default_value_t = 20)]
    uploads: u32,

    #[command(flatten)]
    size: FleetSizeArgs,
}

type Tls = BufReader<StreamOwned<ClientConnection, TcpStream>>;

pub fn run(settings: &FrontArgs) -> Result<Figures> {
    let (mut testbed, hosts) = (Testbed::new(&settings.size.testbed)?, settings.size.hosts.get());
    let cluster = LocalCluster::for_hosts()?;
    cluster.kubectl(&["create", "serviceaccount", "host"])?;
    testbed.launcher.tokens = vec![cluster.token("default", "host")?];
    let kubeconfig = cluster.kubeconfig.display().to_string();
    let receiver = format!("http://{}", start_receiver()?);
    let gateway = testbed.gateway(&[("KUBECONFIG", &kubeconfig), ("SERVAL_INGESTION_ENDPOINT", &receiver)])?;
    let fleet = testbed.fleet(&[&gateway], testbed.agents(hosts))?;
    let mut figures = testbed.figures(hosts, &gateway)?;
    let reviews = cluster.api.requests(&["tokenreviews", "subjectaccessreviews"])?;
    figures.add("reviews", "Reviews to open every tunnel", reviews, "by the API server's count");
    requests_during_broadcasts(&mut testbed, &gateway, &fleet, &mut figures)?;

    make_room_for(hosts + settings.watches as usize + 2 * settings.uploads as usize)?;
    let before = gateway.usage.rss_kib()?;
    let mut progress = ProgressLine::new("watches", settings.watches);
    let mut watches = Vec::new();
    for number in 1..=settings.watches {
        let path = "GET /api/v1/namespaces/default/configmaps?watch=true&resourceVersion=0";
        expect(watches.push_mut(request(&testbed, gateway.https, path, 0)?), "200")?;
        progress.show(number);
    }
    let with_watches = gateway.usage.rss_kib()?;
    let per_watch = (with_watches - before).max(0.0) / settings.watches.max(1) as f64;
    figures.add("kib_per_watch", "Memory per idle watch", per_watch, "KiB");

    let upload = |_| {
        let mut stream =
            request(&testbed, gateway.https, "POST /ingestion/api/v1/flows/logs/bulk", 1000 * BLOCK.len())?;
        Ok(thread::spawn(move || {
            (0..1000).try_for_each(|_| stream.get_mut().write_all(&BLOCK))?;
            expect(&mut stream, "201")
        }))
    };
    let (uploads, mut peak) = ((0..settings.uploads).map(upload).collect::<Result<Vec<_>>>()?, with_watches);
    fleet.take_latencies();
    while uploads.iter().any(|upload| !upload.is_finished()) {
        testbed.flow(2, Duration::from_millis(500));
        peak = peak.max(gateway.usage.rss_kib()?);
    }
    uploads.into_iter().try_for_each(|upload| upload.join().ok().context("an upload crashed")?)?;
    let per_upload = (peak - with_watches) / f64::from(settings.uploads.max(1));
    figures.add("kib_per_upload", "Memory per upload under way", per_upload, "KiB");
    figures.latency("latency", "Policy updates meanwhile, 2 a second", &fleet.take_latencies());
    figures.converged(testbed.settle(&fleet)?, hosts);
    Ok(figures)
}

fn requests_during_broadcasts(
    testbed: &mut Testbed,
    gateway: &GatewayProcess,
    fleet: &SimulatedFleet,
    figures: &mut Figures,
) -> Result<()> {
    let api = ApiClient::connect(&testbed.launcher.kubeconfig(gateway, testbed.launcher.dir.path())?)?;
    let ask_version = || api.call(Method::GET, "/version", Value::Null).map(drop);
    let mut p99s = [Vec::new(), Vec::new()];
    for round in 0..6 {
        let latencies = time_requests(ask_version, || {
            // Fast enough that one broadcast follows another without a gap.
            if round % 2 == 1 {
                testbed.flow(20, PHASE)
            } else {
                sleep(PHASE)
            }
            Ok(())
        })?;
        p99s[round % 2].push(latencies.percentile_ms(99));
        testbed.settle(fleet)?;
    }
    let [idle, busy] = p99s.map(median);
    figures.add("version_p99_ms_idle", "p99 of GET /version, idle", idle, "ms");
    figures.add("version_p99_ms_broadcasting", "  During broadcasts", busy, "ms");
    Ok(())
}

fn request(testbed: &Testbed, gateway: SocketAddr, method_and_path: &str, length: usize) -> Result<Tls> {
    let config = Arc::new(serval_tls::client_config(Verifier::host_name(testbed.launcher.pki.bundle()?), None));
    let tcp = TcpStream::connect(gateway)?;
    tcp.set_nodelay(true).and(tcp.set_read_timeout(Some(Duration::from_secs(120))))?;
    let mut stream = StreamOwned::new(ClientConnection::new(config, gateway.ip().into())?, tcp);
    let token = &testbed.launcher.tokens[0];
    stream.write_all(format!("{method_and_path} HTTP/1.1\r\nHost: gateway\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}\r\n\r\n").as_bytes())?;
    Ok(BufReader::with_capacity(512, stream))
}

fn expect(stream: &mut Tls, status: &str) -> Result<()> {
    let mut line = String::new();
    stream.read_line(&mut line)?;
    ensure!(line.split(' ').nth(1) == Some(status), "the gateway answered {line:?}");
    Ok(())
}

/// It takes 5 MB a second of each upload.
fn start_receiver() -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let receive = |stream: TcpStream| {
        let mut stream = BufReader::new(stream);
        stream.by_ref().lines().map_while(Result::ok).find(String::is_empty);
        for _ in 0..1000 {
            ensure!(copy(&mut stream.by_ref().take(BLOCK.len() as u64), &mut sink())? == BLOCK.len() as u64);
            sleep(Duration::from_millis(10));
        }
        Ok(stream.get_mut().write_all(b"HTTP/1.1 201 Created\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")?)
    };
    let address = listener.local_addr()?;
    thread::spawn(move || listener.incoming().flatten().for_each(|stream| _ = thread::spawn(move || receive(stream))));
    Ok(address)
}
