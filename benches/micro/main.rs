//! The parts of the fan-out, one at a time, on the load test's 10,000 keys.

mod feed;
mod seal;
mod wire;

use serval_loadtest::workload::Workload;
use serval_protocol::{
    Entry,
    message::{Update, UpdateType},
};

const KEYS: usize = 10_000;

fn workload() -> (Workload, Vec<Entry>) {
    let mut workload = Workload::new(KEYS, 1);
    let entries = workload.initial();
    (workload, entries)
}

fn updates(entries: &[Entry]) -> Vec<Update<'_>> {
    entries.iter().map(|entry| entry.as_update(UpdateType::New)).collect()
}

criterion::criterion_group!(all, wire::gob, wire::compression, feed::store, feed::snapshot, feed::resume, seal::batch);
criterion::criterion_main!(all);
