use std::time::Duration;

use super::*;
use crate::{
    feed::{Log, Publisher, ReaderPresence},
    message::Update,
};

const KIB: usize = 1024;

struct Feed {
    publisher: Publisher,
    catchups: Catchups<()>,
    log: Log,
    now: Instant,
    reader: Option<ReaderPresence>,
}

impl Feed {
    fn new(ceilings: FeedCeilings) -> Self {
        let (catchups, log) = (Catchups::new(ceilings), Log::with_ceiling(ceilings.log));
        let mut feed = Self { publisher: Publisher::default(), catchups, log, now: Instant::now(), reader: None };
        feed.publisher.begin_resync();
        feed.publisher.complete_resync(crate::now()).unwrap();
        feed.log.apply(feed.publisher.flush(feed.now).unwrap());
        feed.reader = Some(feed.log.readers.enter(Compression::None));
        feed
    }

    /// Gives `key` a value that no compression shrinks, and returns the batch as a stalled client would hold it.
    fn change(&mut self, key: &str, bytes: usize) -> Arc<Delivery> {
        let value: Vec<u8> = (0..bytes).map(|_| rand::random()).collect();
        self.publisher.apply(&[Update { key: key.as_bytes(), value: &value, ..Update::default() }]).unwrap();
        let event = self.publisher.flush(self.now).unwrap();
        self.catchups.published(&event);
        self.log.apply(event);
        self.log.after(self.log.position().unwrap().seq - 1).unwrap().clone()
    }

    fn request(&mut self, from: CatchupStart) -> CatchupPlan<()> {
        self.catchups.request(
            self.publisher.publication(),
            CatchupRequest { from, compression: Compression::None },
            (),
            self.now,
        )
    }

    /// `None` if the answer is not a delivery.
    fn fetch(&mut self, from: CatchupStart) -> Option<Arc<Delivery>> {
        match self.request(from) {
            CatchupPlan::Build(job) => {
                let (want, delivery) = job.run();
                self.catchups.built(want, &delivery, self.now);
                Some(delivery)
            }
            CatchupPlan::Answer((), CatchupAnswer::Ready(delivery)) => Some(delivery),
            _ => None,
        }
    }
}

fn small() -> FeedCeilings {
    FeedCeilings { log: 100 * KIB, pinned: 200 * KIB, merged: 100 * KIB, snapshots: 100 * KIB }
}

#[test]
fn a_request_leaves_the_reading_of_the_store_to_its_job() {
    let mut feed = Feed::new(FeedCeilings::default());
    let position = feed.change("first", 10).position();
    (0..100).for_each(|key| _ = feed.change(&key.to_string(), 10));
    let holders = |feed: &Feed| feed.publisher.store().unwrap().entries().map(Entry::holders).sum::<usize>();
    let before = holders(&feed);
    for (from, updates) in [(CatchupStart::Position(position), 100), (CatchupStart::Nothing, 101)] {
        let CatchupPlan::Build(job) = feed.request(from) else { panic!("no job") };
        assert_eq!(holders(&feed), before, "the request has picked entries out of the store");
        assert_eq!(job.run().1.updates(), updates);
    }
}

#[test]
fn a_backlog_is_that_of_its_moment_whatever_changes_before_it_is_built() {
    let mut feed = Feed::new(FeedCeilings::default());
    let keys = Vec::from_iter((0..500).map(|key| key.to_string()));
    keys.iter().for_each(|key| _ = feed.change(key, 10));
    let position = feed.log.position().unwrap();
    keys[..200].iter().for_each(|key| _ = feed.change(key, 0));
    let CatchupPlan::Build(job) = feed.request(CatchupStart::Position(position)) else { panic!("no job") };
    keys[200..].iter().for_each(|key| _ = feed.change(key, 0));
    assert_eq!(job.run().1.updates(), 200);
}

#[test]
fn the_oldest_batches_that_clients_hold_are_taken_back_at_the_ceiling() {
    let mut feed = Feed::new(small());
    let held = Vec::from_iter((0..50).map(|_| feed.change("a", 10 * KIB)));
    let (taken_back, kept) = held.split_at(held.partition_point(|batch| batch.is_abandoned()));
    let bytes: usize = kept.iter().map(|batch| batch.footprint()).sum();
    assert!((250 * KIB..=300 * KIB).contains(&bytes), "{bytes}");
    assert!(taken_back.iter().all(|batch| batch.is_abandoned()) && !kept.iter().any(|batch| batch.is_abandoned()));
    assert_eq!([feed.catchups.take_abandoned(), feed.catchups.take_abandoned()], [true, false]);
}

#[test]
fn a_batch_is_not_taken_back_for_later_ones_that_nobody_holds() {
    let mut feed = Feed::new(small());
    let held = feed.change("a", 10 * KIB);
    (0..200).for_each(|_| _ = feed.change("a", 10 * KIB));
    assert!(!held.is_abandoned() && !feed.catchups.take_abandoned());
}

#[test]
fn one_batch_of_any_size_can_be_read_to_its_end() {
    let mut feed = Feed::new(small());
    let first = feed.change("a", 500 * KIB);
    let small = feed.change("b", 10);
    assert!(!first.is_abandoned());
    let second = feed.change("a", 500 * KIB);
    assert_eq!([first, small, second].map(|batch| batch.is_abandoned()), [true, false, false]);
}

#[test]
fn a_backlog_waits_at_the_ceiling_until_another_has_been_read() {
    let mut feed = Feed::new(small());
    let [first, second] = ["a", "b"].map(|key| CatchupStart::Position(feed.change(key, 10).position()));
    feed.change("c", 100 * KIB);
    let held = feed.fetch(first).unwrap();
    assert!(matches!(feed.request(second.clone()), CatchupPlan::Answer((), CatchupAnswer::Busy)));
    drop(held);
    assert!(feed.fetch(second).is_some());
}

#[test]
fn at_the_ceiling_a_snapshot_is_replaced_only_once_nobody_reads_it() {
    let mut feed = Feed::new(small());
    let old = feed.change("a", 60 * KIB).position();
    let held = feed.fetch(CatchupStart::Nothing).unwrap();
    let new = feed.change("b", 10).position();
    feed.now += Duration::from_secs(10);
    assert_eq!(feed.fetch(CatchupStart::Nothing).unwrap().position(), old);
    drop(held);
    assert_eq!(feed.fetch(CatchupStart::Nothing).unwrap().position(), new);
}
