//! Turns counters that rise, expire and begin again into what is new since the last reading.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
    net::{IpAddr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use strum::VariantArray;

use super::{
    host::routing::network_file,
    key::CountedKey,
    table::{CountingSet, CountingStage, CountingTable, KeyRoom, LIFETIME, SetElement},
};
use crate::bytes::{address_at, port_at, u32_at};

/// For a packet that has been seen to reach the end of the firewall, also if its thread was put aside.
const PASSAGE: Duration = Duration::from_millis(100);
/// The same, while a program holds packets in a queue to judge them.
const QUEUED_PASSAGE: Duration = Duration::from_secs(10);
/// By how many seconds two estimates of one expiry may differ.
const SLACK: u32 = 3;
/// The kernel sends this many elements in one part, and so skips none.
const ONE_PART: usize = 128;
/// A summary's packets may count in different places at two stages, if another CPU adds a key between them. So one
/// missing packet in this many is no denial.
const SUMMARY_TOLERANCE: u32 = 64;

/// What is new for one key.
#[derive(Debug, Clone, Copy)]
pub struct KeyChange {
    pub key: CountedKey,
    pub room: KeyRoom,
    pub is_allowed: bool,
    pub count: u32,
    /// Some may be of connections that an earlier reading counted.
    pub answered: u32,
    pub translated: Option<SocketAddr>,
    pub user: Option<u32>,
    /// An earlier reading made a flow of its own of the key.
    pub was_single: bool,
    /// Its packets could not have been forwarded.
    pub is_last_hop: bool,
}

/// One counter as it was last read.
#[derive(Debug, Clone, Copy, Default)]
struct CounterMark {
    packets: u64,
    /// In seconds since the ledger began.
    expiry: u32,
    /// The packets that have not been given out.
    fresh: u32,
}

impl CounterMark {
    /// Takes in a later look at the counter, and says whether it has expired and begun again. `was_born` is asked only if
    /// the look leaves that open.
    fn advance(&mut self, packets: u64, expiry: u32, was_born: impl FnOnce() -> bool) -> bool {
        let can_be_new = self.packets > 0 && expiry + SLACK >= self.expiry + LIFETIME.as_secs() as u32;
        let is_new = packets < self.packets || can_be_new && (packets == self.packets || was_born());
        let added = if is_new { packets } else { packets - self.packets };
        *self = Self { packets, expiry, fresh: self.fresh.saturating_add(added.try_into().unwrap_or(u32::MAX)) };
        is_new
    }
}

#[derive(Debug, Default)]
struct KeyAccount {
    seen: CounterMark,
    passed: CounterMark,
    answered: CounterMark,
    /// Of the fresh packets that were seen, those that have had their time to leave a queue by the next settlement.
    overdue: u32,
    /// Allowed connections that no answer has been counted for.
    unanswered: u32,
    user: Option<u32>,
    /// The readings in a row whose list of seen keys lacked this one.
    absences: u8,
    /// Its seen counter began again in this reading.
    is_reborn: bool,
    was_single: bool,
    /// None of its latest packets passed.
    is_cut: bool,
}

impl KeyAccount {
    fn observe_seen(&mut self, packets: u64, expiry: u32, was_born: impl FnOnce() -> bool) {
        self.is_reborn |= self.seen.advance(packets, expiry, was_born);
        self.absences = 0;
        // What passed or was answered before this look was seen before it too. Any more are repeats.
        self.passed.fresh = self.passed.fresh.min(self.seen.fresh);
        self.answered.fresh = self.answered.fresh.min(self.seen.fresh);
    }

    fn observe_later_stage(&mut self, stage: CountingStage, packets: u64, expiry: u32) {
        // Any doubt goes this way, since too few passed packets would make a denial.
        let was_born = || self.is_reborn || self.absences > 0 || packets <= self.seen.fresh.into();
        match stage {
            CountingStage::Answered => self.answered.advance(packets, expiry, was_born),
            _ => self.passed.advance(packets, expiry, was_born),
        };
    }

    fn is_short(&self) -> bool {
        self.seen.fresh > self.passed.fresh
    }
}

/// Where NAT sent a key, and when the note of that expires.
type Translations = HashMap<CountedKey, (SocketAddr, u32)>;

#[derive(Debug)]
pub struct CountLedger {
    pub table: CountingTable,
    accounts: BTreeMap<(KeyRoom, CountedKey), KeyAccount>,
    began: Instant,
    /// When the packets that were missing were last called denied.
    settled: Instant,
    uncounted: u64,
}

fn expiry(began: Instant, element: &SetElement) -> u32 {
    (began.elapsed() + element.expires_in).as_secs() as u32
}

fn has_queued_packets() -> bool {
    let queues = network_file("netfilter/nfnetlink_queue");
    queues.lines().any(|queue| queue.split_whitespace().nth(2).is_some_and(|waiting| waiting != "0"))
}

/// Shows `each` the keys of a set in both IP versions, each with the rest of its element. Returns their number.
fn visit(
    table: &mut CountingTable,
    set: CountingSet,
    mut each: impl FnMut(CountedKey, &[u8], SetElement),
) -> io::Result<usize> {
    let mut count = 0;
    for ipv6 in [false, true] {
        count += table.visit(set, ipv6, |element| {
            if let Some((key, rest)) = CountedKey::read(element.key, ipv6) {
                each(key, rest, element);
            }
        })?;
    }
    Ok(count)
}

impl CountLedger {
    pub fn new(table: CountingTable) -> Self {
        let now = Instant::now();
        Self { table, accounts: BTreeMap::new(), began: now, settled: now, uncounted: 0 }
    }

    /// Each stage is read after the one before it, so a later stage is never behind for having been read too early.
    pub fn read(&mut self) -> io::Result<Vec<KeyChange>> {
        self.read_seen()?;
        let mut passed_keys = self.read_later_stage(CountingStage::Passed)?;
        let mut is_queueing = false;
        if self.accounts.values().any(KeyAccount::is_short) {
            thread::sleep(PASSAGE / 2);
            is_queueing = has_queued_packets();
            thread::sleep(PASSAGE / 2);
            if passed_keys <= ONE_PART {
                passed_keys = self.read_later_stage(CountingStage::Passed)?;
            }
            if passed_keys > ONE_PART {
                self.look_up_missing()?;
            }
        }
        self.read_later_stage(CountingStage::Answered)?;
        self.read_users()?;
        let translations = self.read_translations()?;
        let slipped = self.keys(CountingSet::Slipped)?;
        let last_hops = self.keys(CountingSet::LastHop)?;

        let is_due = !is_queueing || self.settled.elapsed() >= QUEUED_PASSAGE;
        if is_due {
            self.settled = Instant::now();
        }
        let mut changes = Vec::new();
        for (&(room, key), account) in &mut self.accounts {
            let KeyAccount { seen, passed, answered, overdue, unanswered, .. } = account;
            let mut allowed = seen.fresh.min(passed.fresh);
            passed.fresh -= allowed;
            let is_noise = match room {
                KeyRoom::Single | KeyRoom::Reserve => false,
                KeyRoom::Summary => seen.fresh - allowed <= allowed.div_ceil(SUMMARY_TOLERANCE),
                // A stream may lose packets to a rate limit, or for their size.
                KeyRoom::Stream => allowed > 0,
            };
            if is_noise || slipped.contains(&key) {
                allowed = seen.fresh;
            }
            seen.fresh -= allowed;
            *overdue = overdue.saturating_sub(allowed);
            let denied = if !is_queueing {
                seen.fresh
            } else if is_due {
                *overdue
            } else {
                0
            };
            seen.fresh -= denied;
            if is_due {
                *overdue = seen.fresh;
            }
            account.is_cut = allowed == 0 && (denied > 0 || account.is_cut);
            // A stream's packets that pass are no new connections.
            let allowed = if room == KeyRoom::Stream { 0 } else { allowed };
            *unanswered = unanswered.saturating_add(allowed);
            let answers = answered.fresh.min(*unanswered);
            *unanswered -= answers;
            answered.fresh -= answers;

            for (is_allowed, count, answered, last) in
                [(true, allowed, answers, passed.expiry), (false, denied, 0, seen.expiry)]
            {
                if count > 0 || answered > 0 {
                    // A note that is older than the packets is of a NAT that they no longer reach.
                    let translated = translations.get(&key).filter(|(_, noted)| noted + 1 >= last).map(|(to, _)| *to);
                    let (user, was_single) = (account.user, account.was_single);
                    let is_last_hop = last_hops.contains(&key);
                    changes.push(KeyChange {
                        key,
                        room,
                        is_allowed,
                        count,
                        answered,
                        translated,
                        user,
                        was_single,
                        is_last_hop,
                    });
                }
            }
        }
        let now = self.began.elapsed().as_secs() as u32;
        self.accounts.retain(|_, KeyAccount { seen, passed, answered, absences, .. }| {
            *absences < 2 || seen.fresh > 0 || now <= seen.expiry.max(passed.expiry).max(answered.expiry) + SLACK
        });
        Ok(changes)
    }

    fn read_seen(&mut self) -> io::Result<()> {
        for account in self.accounts.values_mut() {
            account.absences = account.absences.saturating_add(1);
            account.is_reborn = false;
        }
        let mut looks = Vec::new();
        for &room in KeyRoom::VARIANTS {
            visit(&mut self.table, CountingSet::Counted(CountingStage::Seen, room), |key, _, element| {
                looks.push((key, element.packets, expiry(self.began, &element)));
            })?;
            for (key, packets, expiry) in looks.drain(..) {
                let account = self.accounts.entry((room, key)).or_default();
                let mut was_born = Ok(false);
                account.observe_seen(packets, expiry, || {
                    was_born = self.table.find(CountingSet::Born, key.to.is_ipv6(), &key.bytes(), |_| ());
                    matches!(was_born, Ok(true))
                });
                was_born?;
            }
        }
        Ok(())
    }

    fn read_later_stage(&mut self, stage: CountingStage) -> io::Result<usize> {
        let mut count = 0;
        for &room in KeyRoom::VARIANTS {
            count += visit(&mut self.table, CountingSet::Counted(stage, room), |key, _, element| {
                let account = self.accounts.entry((room, key)).or_default();
                account.observe_later_stage(stage, element.packets, expiry(self.began, &element));
            })?;
        }
        Ok(count)
    }

    /// Asks for each key that fewer packets have passed with than were seen. Unlike a list, that cannot skip it.
    fn look_up_missing(&mut self) -> io::Result<()> {
        for ((room, key), account) in self.accounts.iter_mut().filter(|(_, account)| account.is_short()) {
            let set = CountingSet::Counted(CountingStage::Passed, *room);
            self.table.find(set, key.to.is_ipv6(), &key.bytes(), |element| {
                account.observe_later_stage(CountingStage::Passed, element.packets, expiry(self.began, &element));
            })?;
        }
        Ok(())
    }

    fn read_users(&mut self) -> io::Result<usize> {
        visit(&mut self.table, CountingSet::User, |key, user, _| {
            for room in [KeyRoom::Single, KeyRoom::Reserve] {
                self.accounts.entry((room, key)).and_modify(|account| account.user = u32_at(user, 0));
            }
        })
    }

    /// If NAT spreads a key over several places, the latest counts.
    fn read_translations(&mut self) -> io::Result<Translations> {
        let mut addresses = HashMap::new();
        let mut ports = HashMap::new();
        // A second list has what the first one skipped.
        for _ in 0..2 {
            let count = visit(&mut self.table, CountingSet::NewAddress, |key, rest, element| {
                let note = (self.began.elapsed() + element.expires_in, address_at(rest, 0, key.to.is_ipv6()));
                addresses.entry(key).and_modify(|latest| *latest = note.max(*latest)).or_insert(note);
            })?;
            visit(&mut self.table, CountingSet::NewPort, |key, rest, element| {
                let note = (self.began.elapsed() + element.expires_in, port_at(rest, 0));
                ports.entry(key).and_modify(|latest| *latest = note.max(*latest)).or_insert(note);
            })?;
            if count <= ONE_PART {
                break;
            }
        }
        let joined = addresses.into_iter().filter_map(|(key, (expiry, address))| {
            let port = if key.protocol.has_ports() { ports.get(&key)?.1? } else { 0 };
            Some((key, (SocketAddr::new(address?, port), expiry.as_secs() as u32)))
        });
        Ok(joined.collect())
    }

    fn keys(&mut self, set: CountingSet) -> io::Result<HashSet<CountedKey>> {
        let mut keys = HashSet::new();
        visit(&mut self.table, set, |key, _, _| _ = keys.insert(key))?;
        Ok(keys)
    }

    /// The sources that the firewalls have let through.
    pub fn known_sources(&mut self) -> io::Result<HashSet<IpAddr>> {
        let mut sources = HashSet::new();
        for ipv6 in [false, true] {
            self.table.visit(CountingSet::Known, ipv6, |element| sources.extend(address_at(element.key, 0, ipv6)))?;
        }
        Ok(sources)
    }

    /// The attempts that have found no room since the last call.
    pub fn take_uncounted(&mut self) -> io::Result<u64> {
        let total = self.table.uncounted()?;
        Ok(total.saturating_sub(std::mem::replace(&mut self.uncounted, total)))
    }

    /// The kernel goes on tracking a stream whose packets are dropped.
    pub fn has_cut_stream(&self, key: CountedKey) -> bool {
        self.accounts.get(&(KeyRoom::Stream, key)).is_some_and(|account| account.is_cut)
    }

    pub fn note_single(&mut self, change: &KeyChange) {
        self.accounts.entry((change.room, change.key)).and_modify(|account| account.was_single = true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_that_has_begun_again_is_told_from_one_that_went_on() {
        let lifetime = LIFETIME.as_secs() as u32;
        let added = |packets, later, was_born: Option<bool>| {
            let mut mark = CounterMark { packets: 5, expiry: 100, fresh: 0 };
            mark.advance(packets, 100 + later, || was_born.expect("there is no doubt"));
            mark.fresh
        };
        assert_eq!(added(5, 1, None), 0);
        assert_eq!(added(8, 20, None), 3);
        assert_eq!(added(2, lifetime, None), 2);
        assert_eq!(added(5, lifetime, None), 5);
        assert_eq!(added(8, lifetime, Some(false)), 3);
        assert_eq!(added(8, lifetime, Some(true)), 8);
    }

    #[test]
    fn connections_that_come_back_during_a_reading_all_count_as_passed() {
        let (former, later) = (CounterMark { packets: 5, expiry: 100, fresh: 0 }, 100 + LIFETIME.as_secs() as u32);
        for seen in [4, 5, 6] {
            let mut account = KeyAccount { seen: former, passed: former, ..KeyAccount::default() };
            account.observe_seen(seen, later, || true);
            account.observe_later_stage(CountingStage::Passed, 7, later);
            assert_eq!(account.passed.fresh, 7);
        }
    }
}
