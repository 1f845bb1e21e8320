//! A scoper and its run logs, with no sessions.

use std::{sync::Arc, time::Instant};

use super::{HeldScope, RoutedChange, RunLog, ScopeQuery, Scoper, large::LARGE_RUN_BYTES, router::NARROW_RUN_HOSTS};
use crate::{
    feed::{CatchupAnswer, FeedCeilings, Position, Publisher},
    message::{Compression, Update},
};

struct Replica {
    publisher: Publisher,
    scoper: Scoper<usize>,
    log: RunLog,
    now: Instant,
}

impl Replica {
    /// Each client has the number of its host, and every other one is said to be in a second log.
    fn with(hosts: usize, ceilings: FeedCeilings) -> Self {
        let mut publisher = Publisher::default().listing_changes();
        publisher.complete_resync(crate::now()).unwrap();
        let (scoper, log) = (Scoper::new(ceilings), RunLog::with_ceiling(1 << 20));
        let mut replica = Self { publisher, scoper, log, now: Instant::now() };
        replica.change("/first", "1");
        for client in 0..hosts {
            let (name, needs) = (format!("host-{client}"), Default::default());
            let attached = replica.scoper.attach(client, client % 2, &name, needs, Compression::Snappy, replica.now);
            replica.log.subscribe(client, attached.unwrap().1);
        }
        replica
    }

    /// Also returns whether all clients need a turn, and which were woken.
    fn change(&mut self, key: &str, value: &str) -> (RoutedChange, bool, Vec<usize>) {
        self.publisher.apply(&[Update { key: key.as_bytes(), value: value.as_bytes(), ..Update::default() }]).unwrap();
        let routed = self.scoper.apply(self.publisher.flush(self.now).unwrap().take_changes().unwrap()).unwrap();
        let mut woken = Vec::new();
        (routed.clone(), self.log.apply(routed, |client| woken.push(client)), woken)
    }

    /// Also returns whether the job was quick.
    fn answer(&mut self, host: &str, holding: HeldScope) -> (CatchupAnswer, bool) {
        let ask = ScopeQuery { holding, compression: Compression::Snappy, stages: true };
        let job = self.scoper.request(host, ask, self.now).unwrap();
        let is_quick = job.is_quick();
        (self.scoper.answered(job.run()), is_quick)
    }

    /// How many updates host 0 gets for all that came after `seq`.
    fn backlog(&mut self, seq: u64) -> Option<usize> {
        match self.answer("host-0", HeldScope::Position(Position { epoch: 0, seq })).0 {
            CatchupAnswer::Ready(backlog) => Some(backlog.updates()),
            CatchupAnswer::TooFarBehind => None,
            other => panic!("{other:?}"),
        }
    }
}

const SEVENTH: &str = "/calico/v1/host/host-7/endpoint/eth0";

#[test]
fn a_narrow_run_wakes_its_own_hosts_and_concerns_only_their_logs() {
    let mut replica = Replica::with(NARROW_RUN_HOSTS + 1, FeedCeilings::default());
    let (routed, sweeps, woken) = replica.change("/for/everyone", "1");
    assert_eq!(([0, 1].map(|log| routed.concerns(log)), sweeps, woken), ([true, true], true, vec![]));
    let (routed, sweeps, woken) = replica.change(SEVENTH, "{}");
    assert_eq!(([0, 1].map(|log| routed.concerns(log)), sweeps, woken), ([false, true], false, vec![7]));
}

#[test]
fn wide_runs_are_joined_for_the_hosts_that_have_no_other_run_between_them() {
    let mut replica = Replica::with(NARROW_RUN_HOSTS + 1, FeedCeilings::default());
    for (key, value) in [("/a", "1"), (SEVENTH, "{}"), ("/b", "1"), ("/c", "1")] {
        replica.change(key, value);
    }
    let joined = |client| replica.log.scope(client).span_from(1, Compression::Snappy).map(|span| span.updates());
    assert_eq!([0, 1, 2, 3, 7, 8].map(joined), [None, None, None, Some(3), None, Some(3)]);
    let next = |client, seq| replica.log.scope(client).after(seq).unwrap().position().seq;
    assert_eq!([next(7, 0), next(7, 1), next(7, 2), next(8, 1)], [1, 2, 3, 3]);
}

#[test]
fn runs_are_kept_for_a_backlog_only_while_a_client_lacks_them() {
    let mut replica = Replica::with(1, FeedCeilings::default());
    for (key, value) in [("/a", "1"), ("/a", "2"), ("/b", "1"), ("/b", ""), ("/first", "")] {
        replica.change(key, value);
    }
    replica.scoper.tick(None, replica.now);
    (0..100).for_each(|_| _ = replica.scoper.tick(replica.log.first_due(), replica.now));
    assert_eq!([0, 2, 3].map(|seq| replica.backlog(seq)), [Some(2), Some(1), Some(2)]);

    replica.log.scope(0).caught_up();
    replica.scoper.tick(replica.log.first_due(), replica.now);
    assert_eq!((replica.scoper.history_bytes(), replica.backlog(0), replica.backlog(5)), (0, None, Some(0)));
}

#[test]
fn updates_never_fill_the_history_and_deletions_do() {
    const CEILING: usize = 20_000;
    let mut replica = Replica::with(1, FeedCeilings { merged: CEILING, ..FeedCeilings::default() });
    for value in 0..1000 {
        replica.change(["/a", "/first"][value % 2], &format!("v{value}"));
        assert!(replica.scoper.history_bytes() <= CEILING);
    }
    assert_eq!(replica.backlog(0), Some(2));
    for value in 0..1000 {
        replica.change("/b", ["1", ""][value % 2]);
        assert!(replica.scoper.history_bytes() <= CEILING);
    }
    assert_eq!([replica.backlog(0), replica.backlog(1999)], [None, Some(1)]);
}

#[test]
fn a_large_run_is_encoded_off_the_scopers_thread_and_once_for_all_its_clients() {
    // Slow hosts have left no room for answers, nor for the history.
    let mut replica = Replica::with(2, FeedCeilings { merged: 0, snapshots: 0, ..FeedCeilings::default() });
    replica.change("/large", &"v".repeat(LARGE_RUN_BYTES));
    replica.change("/later", "1");
    assert!(replica.log.scope(0).after(0).unwrap().is_unread());
    let [(first, is_first_quick), (second, is_second_quick)] = [0, 1].map(|host| {
        let holding = HeldScope::UpTo(replica.log.scope(host).large_after(0).unwrap());
        let (CatchupAnswer::Ready(run), is_quick) = replica.answer(&format!("host-{host}"), holding) else { panic!() };
        (run, is_quick)
    });
    assert!(Arc::ptr_eq(&first, &second) && !is_first_quick && is_second_quick);
    assert_eq!((first.updates(), first.position().seq), (1, 1));
}
