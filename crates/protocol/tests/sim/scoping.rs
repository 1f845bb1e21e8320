//! What a gateway's scoping thread and a worker's mailbox do, in memory.

use std::{cell::RefCell, collections::VecDeque, time::Instant};

use serval_protocol::{
    feed::{
        CatchupAnswer, Changes, FeedCeilings,
        scoped::{HeldScope, RoutedChange, RunLog, ScopeJob, ScopeQuery, Scoper, Subscription},
    },
    limits::LINGER_INTERVAL,
};

use crate::rig::Client;

enum Mail {
    Routed(RoutedChange),
    Subscribe(usize, Subscription),
    Answer(usize, CatchupAnswer),
}

pub struct Scoping {
    pub log: RunLog,
    pub sketches_compared: usize,
    pub backlogs_merged: usize,
    scoper: Scoper<usize>,
    asks: RefCell<VecDeque<(usize, String, ScopeQuery)>>,
    jobs: VecDeque<(usize, ScopeJob)>,
    mail: VecDeque<Mail>,
    attached: Vec<usize>,
    next_tick: Instant,
}

impl Scoping {
    pub fn new(log_ceiling: usize, now: Instant) -> Self {
        Self {
            log: RunLog::with_ceiling(log_ceiling),
            sketches_compared: 0,
            backlogs_merged: 0,
            scoper: Scoper::new(FeedCeilings::default()),
            asks: RefCell::default(),
            jobs: VecDeque::new(),
            mail: VecDeque::new(),
            attached: Vec::new(),
            next_tick: now,
        }
    }

    pub fn apply(&mut self, changes: Changes) {
        self.mail.extend(self.scoper.apply(changes).map(Mail::Routed));
    }

    pub fn ask(&self, client: usize, host: &str, ask: ScopeQuery) {
        self.asks.borrow_mut().push_back((client, host.into(), ask));
    }

    /// Takes one thing from each queue, so that changes come between a request and its answer.
    pub fn step(&mut self, clients: &mut [Client], now: Instant) -> bool {
        for client in self.attached.extract_if(.., |client| clients[*client].closed.is_some()) {
            self.log.unsubscribe(client);
            self.scoper.detach(&client);
        }
        if self.next_tick <= now {
            self.next_tick = now + LINGER_INTERVAL;
            self.mail.extend(self.scoper.tick(self.log.first_due(), now).map(Mail::Routed));
        }
        let is_busy = !(self.mail.is_empty() && self.jobs.is_empty() && self.asks.get_mut().is_empty());
        match self.mail.pop_front() {
            Some(Mail::Routed(routed)) => _ = self.log.apply(routed, drop),
            Some(Mail::Subscribe(client, subscription)) if clients[client].closed.is_none() => {
                self.log.subscribe(client, subscription)
            }
            Some(Mail::Answer(client, answer)) => clients[client].server.answer(answer),
            _ => {}
        }
        if let Some((client, job)) = self.jobs.pop_front() {
            self.mail.push_back(Mail::Answer(client, self.scoper.answered(job.run())));
        }
        if let Some((client, host, ask)) = self.asks.get_mut().pop_front() {
            self.sketches_compared += usize::from(matches!(ask.holding, HeldScope::Sketch(_)));
            self.backlogs_merged += usize::from(matches!(ask.holding, HeldScope::Position(_)));
            let attached = self.scoper.attach(client, 0, &host, Default::default(), ask.compression, now);
            if let Some((widened, subscription)) = attached {
                self.mail.extend(widened.map(Mail::Routed));
                self.attached.push(client);
                self.mail.push_back(Mail::Subscribe(client, subscription));
            }
            match self.scoper.request(&host, ask, now) {
                Some(job) => self.jobs.push_back((client, job)),
                None => self.mail.push_back(Mail::Answer(client, CatchupAnswer::Busy)),
            }
        }
        is_busy
    }
}
