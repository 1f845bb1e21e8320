//! Records the streams in `crates/protocol/tests/data`, between real Felix and real Typha with nothing of ours in between.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    process::Command,
    thread,
    time::Duration,
};

use serval_tests::{
    network::{Machine, felix_command},
    process::{Process, run, wait_for},
    tools,
};

use crate::world::World;

fn relay(mut from: TcpStream, mut to: TcpStream, mut file: File) {
    let mut buffer = [0; 65536];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        file.write_all(&buffer[..count]).unwrap();
        let _ = to.write_all(&buffer[..count]);
    }
}

fn record(version: &str) {
    let world = World::new(version, "auto");
    let path = |name: &str| {
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../crates/protocol/tests/data/{version}-{name}"))
    };
    world.allow(7001);
    let settings = [("TYPHA_SERVERPINGINTERVALSECS", "2")];
    let typha = Process::spawn("calico-typha", world.typha_command(version).envs(settings)).unwrap();
    let upstream = wait_for("Typha listens", || TcpStream::connect("127.0.0.1:5474").ok());

    let machine = Machine::new(0, &[]);
    let listener = machine.inside(|| TcpListener::bind("127.0.0.1:5473").unwrap());
    let mut command = felix_command(version);
    command.env("KUBECONFIG", world.gateway.kubeconfig("host", &world.site.host_token));
    command.envs([
        ("FELIX_DATASTORETYPE", "kubernetes"),
        ("FELIX_FELIXHOSTNAME", "metal-0"),
        ("FELIX_TYPHAADDR", "127.0.0.1:5473"),
    ]);
    let felix = machine.inside(|| Process::spawn("calico-felix", &mut command).unwrap());
    let (downstream, _) = listener.accept().unwrap();
    let relays = [
        (upstream.try_clone().unwrap(), downstream.try_clone().unwrap(), "typha.bin"),
        (downstream, upstream, "felix.bin"),
    ]
    .map(|(from, to, name)| (from, to, File::create(path(name)).unwrap()))
    .map(|(from, to, file)| thread::spawn(move || relay(from, to, file)));
    felix.wait_for_output("First time we've been in sync").unwrap();
    world.allow(7002);
    world.disallow(7001);
    thread::sleep(Duration::from_secs(3));
    drop((felix, typha));
    relays.into_iter().for_each(|relay| relay.join().unwrap());

    let mut gobpeer = Command::new(tools::gobpeer(world.site.cluster.dir()));
    let listing = run(gobpeer.arg("decode").arg(path("typha.bin")).arg("-")).unwrap();
    assert!(listing.contains("allow-7002"), "{listing}");
    fs::write(path("typha.txt"), listing).unwrap();
}

#[test]
#[ignore = "it rewrites the recordings"]
fn record_3_30() {
    record("3.30");
}

#[test]
#[ignore = "it rewrites the recordings"]
fn record_3_32() {
    record("3.32");
}

#[test]
#[ignore = "it rewrites the recordings"]
fn record_3_33() {
    record("3.33");
}
