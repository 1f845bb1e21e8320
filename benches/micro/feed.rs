//! The store, and what is built from it.

use std::time::{Instant, SystemTime};

use criterion::{BatchSize, Criterion};
use serval_protocol::{
    Entry, Now,
    feed::{CatchupAnswer, CatchupPlan, CatchupRequest, CatchupStart, Catchups, Publisher},
    message::Compression,
};

use crate::{updates, workload};

fn holding(entries: &[Entry]) -> Publisher {
    let mut publisher = Publisher::default();
    let now = Now { instant: Instant::now(), wall: SystemTime::now() };
    publisher.apply(&updates(entries)).and_then(|()| publisher.complete_resync(now)).expect("it is small");
    publisher.flush(now.instant);
    publisher
}

/// Returns the size of the answer.
fn build(publisher: &Publisher, want: &CatchupRequest) -> usize {
    match Catchups::new(Default::default()).request(publisher.publication(), want.clone(), (), Instant::now()) {
        CatchupPlan::Build(job) => job.run().1.encoded_bytes(),
        CatchupPlan::Answer((), CatchupAnswer::Ready(delivery)) => delivery.encoded_bytes(),
        other => panic!("{other:?}"),
    }
}

pub fn store(criterion: &mut Criterion) {
    let ((mut workload, entries), mut group) = (workload(), criterion.benchmark_group("store"));
    group.bench_function("first sync", |bencher| bencher.iter(|| holding(&entries)));
    let mut publisher = holding(&entries);
    let mut publish = |change: Entry| (publisher.apply(&updates(&[change])), publisher.flush(Instant::now()));
    group.bench_function("one change that no client reads", |bencher| {
        bencher.iter_batched(|| workload.change(), &mut publish, BatchSize::SmallInput)
    });
}

pub fn snapshot(criterion: &mut Criterion) {
    let (publisher, mut group) = (holding(&workload().1), criterion.benchmark_group("snapshot"));
    for compression in [Compression::Snappy, Compression::Zstd] {
        let want = CatchupRequest { from: CatchupStart::Nothing, compression };
        group.bench_function(compression.name(), |bencher| bencher.iter(|| build(&publisher, &want)));
    }
}

pub fn resume(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("resume");
    for (changed, symbols) in [(10, 48), (100, 768)] {
        let (mut workload, entries) = workload();
        let mut publisher = holding(&entries);
        let sketch = publisher.summary().expect("it is complete").sketch(symbols);
        publisher.apply(&updates(&workload.change_distinct(changed))).expect("it is small");
        publisher.flush(Instant::now());
        let want = CatchupRequest { from: CatchupStart::Sketch(sketch.into()), compression: Compression::Zstd };
        group.bench_function(format!("{changed} keys changed"), |bencher| bencher.iter(|| build(&publisher, &want)));
    }
}
