//! What a worker's sessions read from and report to.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
    time::Instant,
};

use serval_protocol::{
    feed::{
        CatchupRequest, FeedCeilings, Log,
        scoped::{ScopeQuery, ScopeView},
    },
    message::{AdmissionProof, SyncerType},
    server::{CloseReason, Notice, Source},
};
use serval_relay::HubHandle;
use serval_report::HostReply;

use super::{
    client::Client,
    mail::StreamId,
    open_pages::OpenPages,
    scopes::{self, ScopeHandle, ScopeRequest, Scopes},
};
use crate::metrics::{Metrics, Sample, TyphaSummary};

/// One delivery in this many is timed.
const DELIVERIES_PER_SAMPLE: u32 = 97;
/// Samples that are kept from one tick to the next.
const MAX_SAMPLES: usize = 512;

/// The way to the hub of each syncer type, in the order of [`SyncerType::ALL`].
pub type Hubs = Arc<[HubHandle<StreamId>; SyncerType::ALL.len()]>;

pub struct Feeds {
    hubs: Hubs,
    pub metrics: Arc<Metrics>,
    pub logs: [Log; SyncerType::ALL.len()],
    /// `None` unless the replica scopes.
    pub(super) scopes: Option<Scopes>,
    pub(super) open_pages: RefCell<OpenPages>,
    /// Counted here and added to the shared metric once a turn.
    pub delivered: Cell<u64>,
    until_sample: Cell<u32>,
    /// Gathered here and handed over once a tick, so that a send takes no lock.
    samples: RefCell<Vec<Sample>>,
}

/// [`Feeds`] for the length of one call into one session.
pub struct StreamSource<'a> {
    feeds: &'a Feeds,
    ticket: StreamId,
    client: RefCell<&'a mut Client>,
}

impl Feeds {
    pub fn new(hubs: Hubs, scopes: Option<ScopeHandle>, metrics: Arc<Metrics>, ceilings: FeedCeilings) -> Self {
        Self {
            hubs,
            metrics,
            logs: SyncerType::ALL.map(|_| Log::with_ceiling(ceilings.log)),
            scopes: scopes.map(|handle| Scopes::new(handle, ceilings.log)),
            open_pages: RefCell::default(),
            delivered: Cell::new(0),
            until_sample: Cell::new(0),
            samples: RefCell::default(),
        }
    }

    pub fn view<'a>(&'a self, ticket: StreamId, client: &'a mut Client) -> StreamSource<'a> {
        StreamSource { feeds: self, ticket, client: RefCell::new(client) }
    }

    /// `None` unless this client gets only its scope.
    #[inline]
    pub(super) fn scopes_of(&self, client: &Client) -> Option<&Scopes> {
        self.scopes.as_ref().filter(|_| scopes::is_scoped(client))
    }

    pub fn sample(&self, sample: Sample) {
        let mut samples = self.samples.borrow_mut();
        if samples.len() < MAX_SAMPLES {
            samples.push(sample);
        }
    }

    pub fn hand_over_samples(&mut self) {
        let Self { samples, metrics, .. } = self;
        let samples = samples.get_mut();
        let pings = samples.iter().filter(|(summary, ..)| *summary == TyphaSummary::PingLatency);
        pings.for_each(|(.., seconds)| metrics.ping_seconds.observe(*seconds));
        if !samples.is_empty() {
            metrics.summaries.observe(samples.drain(..));
        }
    }
}

impl Source for StreamSource<'_> {
    fn log(&self, syncer: SyncerType) -> &Log {
        &self.feeds.logs[syncer as usize]
    }

    fn request(&self, syncer: SyncerType, want: CatchupRequest) {
        self.feeds.hubs[syncer as usize].request(want, self.ticket);
    }

    fn contact(&self, syncer: SyncerType) -> Option<Instant> {
        let contact = self.feeds.hubs[syncer as usize].contact()?;
        let scopes = self.feeds.scopes_of(&self.client.borrow());
        let waiting_since = scopes.and_then(|scopes| scopes.handle.unrouted.lock().front().copied());
        Some(waiting_since.map_or(contact, |since| since.min(contact)))
    }

    fn take_proof(&self) -> Option<AdmissionProof> {
        self.client.borrow_mut().lease.as_mut()?.take_proof()
    }

    fn refusal(&self) -> Option<CloseReason> {
        self.feeds.scopes.as_ref().and_then(|_| scopes::refusal(&self.client.borrow()))
    }

    #[inline]
    fn scope(&self) -> Option<ScopeView<'_>> {
        // A subscription says so without a look at the client, whose memory a send has no other need of.
        let scope = self.feeds.scopes.as_ref()?.log.scope(self.ticket.key);
        (scope.is_subscribed() || scopes::is_scoped(&self.client.borrow())).then_some(scope)
    }

    fn request_scope(&self, ask: ScopeQuery) {
        if let Some((scopes, greeting)) = self.feeds.scopes.as_ref().zip(self.client.borrow().greeting.as_ref()) {
            scopes.has_asked.set(true);
            scopes.handle.send(ScopeRequest::Ask(self.ticket, greeting.hostname.clone(), greeting.needs, ask));
        }
    }

    fn notice(&self, notice: Notice<'_>) {
        let Feeds { hubs, metrics, delivered, until_sample, .. } = self.feeds;
        match notice {
            Notice::Delivered { syncer, delivery, in_sync } => {
                delivered.set(delivered.get() + delivery.updates() as u64);
                if in_sync
                    && until_sample.replace(until_sample.get().checked_sub(1).unwrap_or(DELIVERIES_PER_SAMPLE)) == 0
                {
                    self.feeds.sample((
                        TyphaSummary::ClientLatency,
                        syncer,
                        delivery.created().elapsed().as_secs_f64(),
                    ));
                }
            }
            Notice::Pong(syncer, round_trip) => {
                self.feeds.sample((TyphaSummary::PingLatency, syncer, round_trip.as_secs_f64()))
            }
            Notice::Joined { resumed } => {
                metrics.joins.get_or_create(&[("by", if resumed { "resume" } else { "snapshot" })]).inc();
            }
            Notice::InSync(syncer) => {
                metrics.streams_synced.inc();
                self.feeds.sample((
                    TyphaSummary::SnapshotSend,
                    syncer,
                    self.client.borrow().since.elapsed().as_secs_f64(),
                ));
            }
            Notice::Hello(hello) => {
                let exempts = |host: &str| self.feeds.scopes.as_ref().is_some_and(|it| it.handle.exempts(host));
                self.client.borrow_mut().greet(hello, exempts, metrics);
                if self.refusal().is_none() {
                    hubs[hello.syncer as usize].open();
                }
                if let (Some(scopes), None) = (&self.feeds.scopes, self.scope()) {
                    scopes.unscoped.borrow_mut().insert(self.ticket.key);
                }
            }
            Notice::Report(report) => self.client.borrow_mut().set_report(report, metrics),
            Notice::Reply(number, HostReply::Flows(page)) => self.feeds.open_pages.borrow_mut().answer(number, page),
            _ => {}
        }
    }
}
