//! Counts the host's connections in a table of nf_tables that only packets write to.
//!
//! `table` is the kernel's part. `ledger` turns its counters into changes, `host` says which way each went and whose it is,
//! and `summaries` gathers scans and floods. A reading changes nothing in the kernel, so no reader of the firewall
//! is woken by it.

pub mod host;
pub mod key;
mod ledger;
mod summaries;
mod table;

use std::{
    collections::{BTreeMap, HashSet},
    io, mem,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

pub use host::owners::user_name;
use host::{
    listeners::HostListeners,
    open::{OpenCensus, OpenConnections},
    owners::{OwnerNames, SocketOwner},
    routing::{self, HostRouting},
    tracked,
};
use key::CountedKey;
use ledger::{CountLedger, KeyChange};
use serval_flows::{Flow, FlowBreadth, FlowDirection, FlowKey, FlowOwner, FlowTally, KernelCounts};
use serval_report::Translation;
use summaries::{ReadingSummaries, flow_key};
pub use table::remove_counting_tables;
use table::{CountingSet, CountingTable, HookNeeds};

use crate::FirewallReading;

/// A little longer than the agent waits between two requests, each of which makes a reading.
const READ_EVERY: Duration = Duration::from_secs(11);
/// After the kernel has refused the table. Each attempt may make it look for modules.
const RETRY_AFTER: Duration = Duration::from_secs(60);
/// The flows that wait to be taken. Further ones are only counted as lost.
const MAX_WAITING: usize = 24_576;

/// Counts the connections of the network namespace in which it is used. It takes `CAP_NET_ADMIN`. Its table stays in the
/// kernel until [`remove_counting_tables`] or the next counter removes it.
#[derive(Debug)]
pub struct FlowCounter {
    ledger: Option<CountLedger>,
    /// When and why the table could last not be made.
    refusal: Option<(Instant, String)>,
    /// Whether the connections that are open now have been counted before.
    has_counted_before: bool,
    /// What has turned up so far. A need stays, so that the table is not replaced again and again.
    needs: HookNeeds,
    last_reading: Instant,
    routing: HostRouting,
    listeners: HostListeners,
    open: OpenConnections,
    names: OwnerNames,
    waiting: WaitingFlows,
}

#[derive(Debug, Default)]
struct WaitingFlows {
    from: u64,
    flows: BTreeMap<FlowKey, (FlowTally, Option<Arc<FlowOwner>>)>,
    uncounted: u64,
}

impl WaitingFlows {
    fn add(&mut self, key: FlowKey, tally: FlowTally, owner: Option<Arc<FlowOwner>>) {
        if let Some((sum, known_owner)) = self.flows.get_mut(&key) {
            sum.add(&tally);
            if known_owner.as_ref().is_none_or(|known| known.unit.is_none()) {
                *known_owner = owner.or(known_owner.take());
            }
        } else if self.flows.len() < MAX_WAITING {
            self.flows.insert(key, (tally, owner));
        } else {
            self.uncounted += tally.count;
        }
    }
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

fn destination(key: CountedKey, translated: Option<SocketAddr>) -> SocketAddr {
    translated.unwrap_or(SocketAddr::new(key.to, key.port))
}

impl FlowCounter {
    /// Connections that are open already count once each, unless `has_counted_before` says that another counter has run
    /// since the boot.
    pub fn new(has_counted_before: bool) -> Self {
        Self {
            ledger: None,
            refusal: None,
            has_counted_before,
            needs: HookNeeds::default(),
            last_reading: Instant::now(),
            routing: HostRouting::default(),
            listeners: HostListeners::default(),
            open: OpenConnections::default(),
            names: OwnerNames::default(),
            waiting: WaitingFlows::default(),
        }
    }

    /// Makes the table if it is missing or has been changed, and reads it before its keys can expire. Call it every few
    /// seconds. The error says why nothing is counted.
    pub fn keep_counting(&mut self) -> Result<(), String> {
        let has_new_need = self.ledger.as_ref().is_some_and(|ledger| ledger.table.needs != self.needs);
        self.attend(has_new_need || self.last_reading.elapsed() >= READ_EVERY)
    }

    /// All that has been counted since the last call, up to this moment.
    pub fn take(&mut self) -> Result<KernelCounts, String> {
        self.attend(true)?;
        let until = now();
        let WaitingFlows { from, flows, uncounted } =
            mem::replace(&mut self.waiting, WaitingFlows { from: until, ..WaitingFlows::default() });
        let flows = flows.into_iter().map(|(key, (tally, owner))| Flow { owner, ..Flow::new(key, tally) }).collect();
        Ok(KernelCounts { from, until, flows, listening: self.listeners.ports(&mut self.names), uncounted })
    }

    /// Has the table note the translations that the firewall can make. Without this, the counter learns of their kind with the
    /// first such connection that is allowed.
    pub fn expect_translations(&mut self, reading: &FirewallReading) {
        let is_to_itself =
            |it: &Translation| it.to_address.is_none_or(|to| to.is_loopback() || self.routing.is_own(to));
        self.needs.redirects |= reading.translations.iter().any(is_to_itself);
        self.needs.translates_own |= reading.translates_own;
    }

    /// For counts that did not reach whoever they were taken for.
    pub fn put_back(&mut self, counts: KernelCounts) {
        if self.waiting.from == counts.until {
            self.waiting.from = counts.from;
        }
        self.waiting.uncounted += counts.uncounted;
        for Flow { key, tally, owner, .. } in counts.flows {
            self.waiting.add(key, tally, owner);
        }
    }

    fn attend(&mut self, reads: bool) -> Result<(), String> {
        if let Some(mut ledger) = self.ledger.take() {
            // After any failure the ledger may have missed something, so it starts afresh with a new table.
            let is_sound = if reads { self.read(&mut ledger) } else { ledger.table.is_intact() };
            self.ledger = is_sound.unwrap_or(false).then_some(ledger);
        }
        if self.ledger.is_none() && self.refusal.as_ref().is_none_or(|(time, _)| time.elapsed() >= RETRY_AFTER) {
            self.refusal = self.begin().err().map(|error| {
                let needs = "nf_tables with the inet family, sets, counters, limits and connection tracking";
                (Instant::now(), format!("this kernel cannot count connections, which takes {needs}: {error}"))
            });
        }
        self.names.end_reading();
        self.refusal.as_ref().map_or(Ok(()), |(_, why)| Err(why.clone()))
    }

    /// The census comes first, so that no connection is both in it and in the table.
    fn begin(&mut self) -> io::Result<()> {
        self.routing.refresh()?;
        self.listeners.refresh();
        let census = self.open.census(&mut self.routing, &self.listeners);
        self.update_needs()?;
        let table = CountingTable::create(self.needs.clone()).or_else(|_| {
            // The family inet has nat chains only from Linux 5.2 on.
            CountingTable::create(HookNeeds { needs_filters: true, ..self.needs.clone() })
        })?;
        self.needs = table.needs.clone();
        self.ledger = Some(CountLedger::new(table));
        self.last_reading = Instant::now();
        self.waiting.from = now();
        self.add_open(census, true);
        self.has_counted_before = true;
        Ok(())
    }

    fn update_needs(&mut self) -> io::Result<()> {
        self.needs.vrfs = self.routing.vrfs()?;
        self.needs.has_ipvs |= routing::has_ipvs();
        self.needs.needs_filters |= self.open.has_met_stream || table::has_late_firewall()?;
        Ok(())
    }

    fn add_open(&mut self, census: OpenCensus, was_open: bool) {
        let now = now();
        for (open, sum) in census.0 {
            let breadth = if open.is_merged { FlowBreadth::Merged } else { FlowBreadth::Single };
            let (count, answered) =
                if self.has_counted_before { (0, 0) } else { (sum.count.into(), sum.answered.into()) };
            let tally = FlowTally { count, answered, first: now, last: now, was_open };
            let key = flow_key(open.key, breadth, open.direction, open.translated, true);
            self.waiting.add(key, tally, self.names.name(sum.owner));
        }
    }

    /// Returns whether the table can go on counting.
    fn read(&mut self, ledger: &mut CountLedger) -> io::Result<bool> {
        if self.last_reading.elapsed() >= CountingSet::Born.lifetime() {
            // The process was held up for so long that keys may have come and gone.
            self.waiting.from = now();
        }
        self.last_reading = Instant::now();
        let mut changes = ledger.read()?;
        let uncounted = ledger.take_uncounted()?;
        // A saved ruleset that was loaded meanwhile has brought old counts with it.
        if !ledger.table.is_intact()? {
            return Ok(false);
        }
        self.waiting.uncounted += uncounted;
        self.routing.refresh()?;
        self.listeners.refresh();
        changes.retain(|change| self.is_news(change));
        self.add_own_answers(&mut changes);
        self.add_changes(changes, ledger)?;
        if self.open.is_census_due() {
            let mut census = self.open.census(&mut self.routing, &self.listeners);
            census.0.retain(|open, _| !ledger.has_cut_stream(open.key));
            self.add_open(census, false);
        }
        self.needs.needs_filters |= ledger.table.has_met_untracked()?;
        self.update_needs()?;
        Ok(ledger.table.needs == self.needs)
    }

    fn direction(&mut self, key: CountedKey, translated: Option<SocketAddr>) -> Option<FlowDirection> {
        self.routing.direction(&key, translated.map(|to| to.ip()))
    }

    /// False for a connection of the host to itself, and for a packet that routing has dropped.
    fn is_news(&mut self, change: &KeyChange) -> bool {
        let Some(direction) = self.direction(change.key, change.translated) else { return false };
        self.needs.redirects |= change.translated.is_some() && direction == FlowDirection::In;
        self.needs.translates_own |= change.translated.is_some() && direction == FlowDirection::Out;
        let has_expired = direction == FlowDirection::Forward && change.is_last_hop;
        let to = destination(change.key, change.translated).ip();
        change.is_allowed || !has_expired && self.routing.would_deliver(direction, to)
    }

    /// The table does not see the host's own answers, since that would take a chain for all that the host sends. They follow
    /// from what listens, or else from what the kernel has tracked, as for a program that has ended since.
    fn add_own_answers(&mut self, changes: &mut [KeyChange]) {
        let mut doubtful = Vec::new();
        for change in changes.iter_mut().filter(|change| change.is_allowed) {
            if self.direction(change.key, change.translated) != Some(FlowDirection::In) {
                continue;
            }
            if self.listeners.takes_up(change.key.protocol, destination(change.key, change.translated)) {
                change.answered = change.count;
            } else {
                doubtful.push(change);
            }
        }
        let answers = tracked::answers(doubtful.iter().map(|change| change.key));
        for change in doubtful {
            change.answered = change.count.min(answers[&change.key]);
        }
    }

    fn add_changes(&mut self, mut changes: Vec<KeyChange>, ledger: &mut CountLedger) -> io::Result<()> {
        let mut summaries = ReadingSummaries::of(&changes);
        let known = if summaries.has_denied_flood() { ledger.known_sources()? } else { HashSet::new() };
        changes.retain(|change| {
            let (protocol, to) = (change.key.protocol, destination(change.key, change.translated));
            // A scan also meets the sockets of the host's own clients.
            let is_clients = self.listeners.is_client(protocol, to);
            !summaries.take_in(change, change.answered > 0 && !is_clients, &known)
        });

        let now = now();
        let tally = |count, answered| FlowTally { count, answered, first: now, last: now, was_open: false };
        let outgoing = changes.iter().filter(|change| !change.was_single && self.routing.is_own(change.key.from));
        let senders = self.open.owners(&outgoing.map(|change| change.key).collect());
        for change in changes {
            let KeyChange { key, translated, is_allowed, user, .. } = change;
            let Some(direction) = self.direction(key, translated) else { continue };
            ledger.note_single(&change);
            if direction == FlowDirection::In && is_allowed {
                self.listeners.note_connection(key.protocol, destination(key, translated));
            }
            let sender = senders.get(&key).copied().unwrap_or(SocketOwner { user, cgroup: None });
            let owner = self.owner(direction, key, translated, sender);
            let key = flow_key(key, FlowBreadth::Single, direction, translated, is_allowed);
            self.waiting.add(key, tally(change.count.into(), change.answered.into()), owner);
        }
        for (&place, &sums) in &summaries.tallies {
            let (key, _, translated) = place;
            let Some(direction) = self.direction(key, translated) else { continue };
            let owner = self.owner(direction, key, translated, SocketOwner::default());
            self.waiting.add(summaries.flow_key(place, sums, direction), tally(sums.count, sums.answered), owner);
        }
        Ok(())
    }

    fn owner(
        &mut self,
        direction: FlowDirection,
        key: CountedKey,
        translated: Option<SocketAddr>,
        sender: SocketOwner,
    ) -> Option<Arc<FlowOwner>> {
        self.names.name(match direction {
            FlowDirection::In => self.listeners.owner(key.protocol, destination(key, translated))?,
            FlowDirection::Out => sender,
            FlowDirection::Forward => return None,
        })
    }
}
