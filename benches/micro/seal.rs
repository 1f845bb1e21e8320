//! Encrypting one batch for each of many clients, which is all that they do not share but the send.

use std::{os::unix::net::UnixStream, sync::Arc, thread};

use anyhow::Result;
use criterion::{Criterion, Throughput};
use rustls::ClientConnection;
use serval_benches::{ROUND, Tls};
use serval_loadtest::pki::Pki;
use serval_tls::Verifier;

const CLIENTS: usize = 10_000;
/// One update, as it is on the wire.
const BATCH: [u8; 450] = [7; 450];

fn sessions() -> Result<Vec<Tls>> {
    let dir = tempfile::tempdir()?;
    let pki = Pki::new(dir.path())?;
    let server = Arc::new(serval_tls::server_config(&pki.issue("server", &["server"])?.keys, None));
    let client = Arc::new(serval_tls::client_config(Verifier::host_name(pki.bundle()?), None));
    let session = |_| {
        let ((mut near, mut far), mut client) =
            (UnixStream::pair()?, ClientConnection::new(client.clone(), "server".try_into()?)?);
        thread::spawn(move || client.complete_io(&mut far));
        Tls::accept(&mut near, server.clone())
    };
    (0..CLIENTS).map(session).collect()
}

pub fn batch(criterion: &mut Criterion) {
    let (mut clients, mut arena, mut group) = (None, Vec::new(), criterion.benchmark_group("seal"));
    group.throughput(Throughput::Elements(CLIENTS as u64)).bench_function("one batch for 10,000", |bencher| {
        let clients = clients.get_or_insert_with(|| sessions().expect("a handshake in memory"));
        bencher.iter(|| {
            for round in clients.chunks_mut(ROUND) {
                arena.clear();
                round.iter_mut().try_for_each(|tls| tls.seal(&BATCH, &mut arena)).expect("it is open");
            }
        });
    });
}
