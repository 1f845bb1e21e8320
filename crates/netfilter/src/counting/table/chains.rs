//! The chains that count.
//!
//! A connection's first packet is counted as *seen* before the firewalls and as *passed* after them, and the reply as
//! *answered*. Only the first stage decides where a key goes. The others look it up, so that the stages' counts compare.
//! A key that is there already costs each stage one lookup and one update.
//!
//! People save the whole ruleset and load it at boot, and all of it fails with one rule that nft cannot read back. So each
//! rule names its IP version, and also its protocol if it reads a connection's original port. The rules exist in one
//! copy for each of these.

use std::collections::BTreeMap;

use serval_calico::Protocol;

use super::sets::{CountingSet, CountingStage, KeyRoom};
use crate::{
    counting::key::SummaryKind,
    writing::{
        NewChain,
        rule::{ACK, ConnectionState, ConnectionStatus, NewRule, PacketField, SYN, TokenRate, of_version, rule},
    },
};

/// The chains that a base chain can lead to.
pub const SEEN: &str = "seen";
pub const PASSED: &str = "passed";
pub const ANSWERED: &str = "answered";
pub const TRANSLATED: &str = "translated";
/// Its one rule counts the attempts that found no room.
pub const UNCOUNTED: &str = "uncounted";
/// Its one rule counts the packets that show the need for another layout.
pub const UNTRACKED_SYNS: &str = "untracked_syns";

/// A value of [`PacketField::DIRECTION`].
pub const REPLY: u8 = 1;
const INIT_ACK: u8 = 2;

/// For summaries that no budget calls for, because the room for single keys is used up.
const SPARE_SUMMARIES: TokenRate = TokenRate { burst: 64, per_second: 1 };
/// A flood from forged sources may pass too, and must not fill the set at once.
const NEW_KNOWN_SOURCES: TokenRate = TokenRate { burst: 1024, per_second: 4 };

/// How many new keys may have the summary's part in common.
fn budget(kind: SummaryKind) -> TokenRate {
    let (burst, per_second) = match kind {
        SummaryKind::Pair => (2048, 64),
        SummaryKind::Service => (12_000, 256),
        SummaryKind::Sweep => (4096, 128),
        SummaryKind::Destination => (14_000, 384),
    };
    TokenRate { burst, per_second }
}

/// Each chain by its name.
pub type ChainList = BTreeMap<String, NewChain>;

/// Chains, each with the first part of its name. A packet enters the first.
type JobChains = Vec<(&'static str, Vec<NewRule>)>;

/// Where a chain finds a key. `None` is any protocol that is counted without a port.
#[derive(Debug, Clone, Copy)]
enum KeySource {
    /// In a first packet that has ports and no NAT. It is the cheapest, and needs no tracking.
    Ports,
    /// In the answer to such a packet.
    Reply,
    /// In a first packet of ICMP.
    Icmp,
    /// In a first packet of any other protocol.
    Bare,
    /// In the tracked connection.
    Original(Option<Protocol>),
}

/// The rules for one IP version and one source of keys.
#[derive(Debug, Clone, Copy)]
struct KeyedRules {
    ipv6: bool,
    source: KeySource,
}

impl KeyedRules {
    fn chain(self, job: &str) -> String {
        let source = match self.source {
            KeySource::Original(Some(protocol)) => format!("original_{protocol}"),
            KeySource::Original(None) => "original".to_owned(),
            source => format!("{source:?}"),
        };
        format!("{job}{}_{}", if self.ipv6 { 6 } else { 4 }, source.to_lowercase())
    }

    fn set(self, set: CountingSet) -> String {
        set.name(self.ipv6)
    }

    fn counted(self, stage: CountingStage, room: KeyRoom) -> String {
        self.set(CountingSet::Counted(stage, room))
    }

    fn rule(self) -> NewRule {
        match self.source {
            KeySource::Original(Some(protocol)) => of_version(self.ipv6).of_protocol(protocol),
            _ => of_version(self.ipv6),
        }
    }

    fn key(self) -> [PacketField; 4] {
        let [from, to] = match self.source {
            KeySource::Original(_) => PacketField::original_addresses(self.ipv6),
            _ => PacketField::addresses(self.ipv6),
        };
        let protocol = PacketField::protocol(self.ipv6);
        let port = match self.source {
            KeySource::Ports => PacketField::DESTINATION_PORT,
            KeySource::Reply => return [to, from, protocol, PacketField::SOURCE_PORT],
            KeySource::Icmp => PacketField::SOURCE_PORT,
            KeySource::Original(Some(_)) => PacketField::ORIGINAL_PORT,
            KeySource::Bare | KeySource::Original(None) => PacketField::SOURCE_PORT.kept_if(false),
        };
        [from, to, protocol, port]
    }

    fn summary(self, kind: SummaryKind) -> [PacketField; 4] {
        let [from, to, protocol, port] = self.key();
        [
            from.kept_if(kind.keeps_source()),
            to.kept_if(kind.keeps_destination()),
            protocol,
            port.kept_if(kind.keeps_port()),
        ]
    }

    fn has_ports(self) -> bool {
        match self.source {
            KeySource::Ports | KeySource::Reply => true,
            KeySource::Icmp | KeySource::Bare => false,
            KeySource::Original(protocol) => protocol.is_some_and(Protocol::has_ports),
        }
    }

    fn kinds(self) -> impl Iterator<Item = SummaryKind> {
        SummaryKind::in_order(self.has_ports()).iter().copied()
    }

    /// Matches if the reserve or the summaries have the key.
    fn held_in(self, room: KeyRoom, key: &[PacketField]) -> NewRule {
        self.rule().when_in(&self.set(CountingSet::Held(room)), key)
    }

    /// Goes on if the key has not reached `stage` as a single one.
    fn unless_single(self, rule: NewRule, stage: CountingStage) -> NewRule {
        rule.when_not_in(&self.counted(stage, KeyRoom::Single), &self.key())
    }

    /// The whole way of a single key that has reached `stage` before. Any other goes on to the chain of `otherwise`.
    fn again(self, stage: CountingStage, otherwise: &str) -> Vec<NewRule> {
        vec![
            self.unless_single(self.rule(), stage).go_to(&self.chain(otherwise)),
            self.rule().count(&self.counted(stage, KeyRoom::Single), &self.key()),
        ]
    }

    fn see_again(self, room: KeyRoom, key: &[PacketField]) -> NewRule {
        let held = self.held_in(room, key).note(&self.set(CountingSet::Held(room)), key);
        held.count(&self.counted(CountingStage::Seen, room), key).done()
    }

    /// Counts the packet under a new key, if the room has space and the kernel has memory.
    fn begin(self, rule: NewRule, room: KeyRoom, key: &[PacketField]) -> NewRule {
        let begun = rule.count(&self.counted(CountingStage::Seen, room), key).note(&self.set(CountingSet::Born), key);
        let begun = if room == KeyRoom::Single { begun } else { begun.note(&self.set(CountingSet::Held(room)), key) };
        if room == KeyRoom::Summary { begun.done() } else { begun.go_to(&self.chain("born")) }
    }

    fn seen(self) -> JobChains {
        let key = &self.key();
        let born = vec![
            self.rule().note(&self.set(CountingSet::User), &[&key[..], &[PacketField::USER]].concat()),
            self.rule().when(PacketField::hop_limit(self.ipv6), &[1]).note(&self.set(CountingSet::LastHop), key),
        ];
        let again = self.again(CountingStage::Seen, "new");
        vec![(SEEN, again), ("new", self.admission()), ("overflow", self.overflow()), ("born", born)]
    }

    /// A new key gets a counter unless some budget is used up. A summary stays shut for as long as new keys come faster
    /// than its budget grows, so a lasting flood adds no key at all.
    fn admission(self) -> Vec<NewRule> {
        let shut = &self.set(CountingSet::Shut);
        let mut rules = vec![self.see_again(KeyRoom::Reserve, &self.key())];
        for kind in self.kinds() {
            let summary = &self.summary(kind);
            let charged = match kind {
                // Each of a flood's sources would take a budget of its own.
                SummaryKind::Pair => self.rule().when_not_in(shut, &self.summary(SummaryKind::Service)),
                _ => self.rule(),
            };
            rules.push(charged.exceeds(&self.set(CountingSet::Budget), summary, budget(kind)).note(shut, summary));
            rules.push(self.rule().when_in(shut, summary).go_to(&self.chain("overflow")));
        }
        rules.push(self.begin(self.rule(), KeyRoom::Single, &self.key()));
        rules.push(rule().go_to(&self.chain("overflow")));
        rules
    }

    fn overflow(self) -> Vec<NewRule> {
        let shut = &self.set(CountingSet::Shut);
        let known = self.rule().when_in(&self.set(CountingSet::Known), &self.key()[..1]);
        let own_budgets = self.kinds().filter(|kind| kind.keeps_source());
        let is_modest = own_budgets.fold(known, |rule, kind| rule.when_not_in(shut, &self.summary(kind)));
        let mut rules = vec![self.begin(is_modest, KeyRoom::Reserve, &self.key())];

        let begin = |rule, kind| self.begin(rule, KeyRoom::Summary, &self.summary(kind));
        let spare = || self.rule().when_within(SPARE_SUMMARIES);
        for kind in self.kinds() {
            let existing = self.see_again(KeyRoom::Summary, &self.summary(kind));
            if kind == SummaryKind::Destination {
                // A server that is busy on a few ports keeps them apart.
                rules.extend(self.has_ports().then(|| begin(spare(), SummaryKind::Service)));
                rules.extend([existing, begin(spare(), kind)]);
            } else {
                rules.extend([existing, begin(self.rule().when_in(shut, &self.summary(kind)), kind)]);
            }
        }
        rules.push(rule().go_to(UNCOUNTED));
        rules
    }

    /// Counts the packet at a later stage, wherever it was seen. `finish` ends the rules for a key of its own, and `slip` ends
    /// those that run if such a key gets no counter.
    fn follow(
        self,
        stage: CountingStage,
        finish: impl Fn(NewRule) -> NewRule,
        slip: impl Fn(NewRule) -> Option<NewRule>,
    ) -> Vec<NewRule> {
        let key = &self.key();
        let own = |rule: NewRule, room| {
            [finish(rule.clone().count(&self.counted(stage, room), key))].into_iter().chain(slip(rule))
        };
        let mut rules = Vec::from_iter(own(self.held_in(KeyRoom::Reserve, key), KeyRoom::Reserve));
        for summary in self.kinds().map(|kind| self.summary(kind)) {
            let summarized = self.unless_single(self.held_in(KeyRoom::Summary, &summary), CountingStage::Seen);
            rules.push(summarized.count(&self.counted(stage, KeyRoom::Summary), &summary).done());
        }
        rules.push(self.unless_single(self.rule(), CountingStage::Seen).done());
        rules.extend(own(self.rule(), KeyRoom::Single));
        rules
    }

    fn passed(self) -> JobChains {
        let remember = |rule: NewRule| rule.go_to(&remembering_chain(self.ipv6));
        let slip = |rule: NewRule| Some(rule.note(&self.set(CountingSet::Slipped), &self.key()).done());
        let first = self.follow(CountingStage::Passed, remember, slip);
        vec![(PASSED, self.again(CountingStage::Passed, "first_passed")), ("first_passed", first)]
    }

    fn answered(self) -> JobChains {
        let first = self.follow(CountingStage::Answered, NewRule::done, |_| None);
        vec![(ANSWERED, self.again(CountingStage::Answered, "first_answered")), ("first_answered", first)]
    }

    fn note_translation(self, rule: NewRule, key: [PacketField; 4]) -> NewRule {
        let with = |field| [&key[..], &[field]].concat();
        let [_, address] = PacketField::addresses(self.ipv6);
        let port = self.has_ports().then(|| with(PacketField::DESTINATION_PORT));
        let noted = rule.note(&self.set(CountingSet::NewAddress), &with(address));
        port.iter().fold(noted, |rule, port| rule.note(&self.set(CountingSet::NewPort), port))
    }

    fn translated(self) -> JobChains {
        let note = |rule, key| self.note_translation(rule, key);
        let elsewhere = self.unless_single(self.rule(), CountingStage::Seen).go_to(&self.chain("overflow_translated"));
        let rooms = [(KeyRoom::Reserve, self.key()), (KeyRoom::Summary, self.summary(SummaryKind::Service))];
        let overflow = rooms.map(|(room, key)| note(self.held_in(room, &key), key));
        vec![(TRANSLATED, vec![elsewhere, note(self.rule(), self.key())]), ("overflow_translated", overflow.into())]
    }

    fn count_stream(self, stage: CountingStage) -> NewRule {
        self.rule().count(&self.counted(stage, KeyRoom::Stream), &self.key())
    }

    /// Ends the way of a stream that has found no room.
    fn skip_unseen_stream(self) -> NewRule {
        self.rule().when_not_in(&self.counted(CountingStage::Seen, KeyRoom::Stream), &self.key()).done()
    }

    fn stream_seen(self) -> JobChains {
        vec![("stream_seen", vec![self.count_stream(CountingStage::Seen)])]
    }

    fn stream_translated(self) -> JobChains {
        vec![("stream_translated", vec![self.skip_unseen_stream(), self.note_translation(self.rule(), self.key())])]
    }

    fn stream_passed(self) -> JobChains {
        vec![("stream_passed", vec![self.skip_unseen_stream(), self.count_stream(CountingStage::Passed)])]
    }
}

/// A base chain's rule that sends a TCP handshake of IPv4 with no NAT straight to its keyed chain, past the rules that find
/// that chain for any packet. `condition` adds what else must hold. `stage` is [`SEEN`], [`PASSED`] or [`ANSWERED`].
pub fn shortcut(stage: &str, condition: impl FnOnce(NewRule) -> NewRule) -> NewRule {
    use ConnectionStatus::{Confirmed, DestinationNat, Expected, SourceNat};
    let (rule, flags, source) = match stage {
        ANSWERED => {
            let reply = rule().when(PacketField::DIRECTION, &[REPLY]);
            (reply.lacks_status(&[SourceNat, DestinationNat]), SYN | ACK, KeySource::Reply)
        }
        _ => (rule().lacks_status(&[Expected, Confirmed, SourceNat, DestinationNat]), SYN, KeySource::Ports),
    };
    let rule = rule.of_version(false).when(PacketField::protocol(false), &[Protocol::TCP.0]);
    let rule = rule.has_flags(SYN | ACK, flags);
    not_from_loopback(condition(rule), false).go_to(&KeyedRules { ipv6: false, source }.chain(stage))
}

fn not_from_loopback(rule: NewRule, ipv6: bool) -> NewRule {
    match ipv6 {
        false => rule.when_not(PacketField::IPV4_SOURCE_NETWORK, &[127]),
        true => rule.when_not(PacketField::addresses(true)[0], &1u128.to_be_bytes()),
    }
}

fn remembering_chain(ipv6: bool) -> String {
    format!("remember{}", if ipv6 { 6 } else { 4 })
}

fn remembering(ipv6: bool) -> Vec<NewRule> {
    let known = &CountingSet::Known.name(ipv6);
    let source = &PacketField::addresses(ipv6)[..1];
    vec![
        of_version(ipv6).when_in(known, source).note(known, source).done(),
        of_version(ipv6).when_within(NEW_KNOWN_SOURCES).note(known, source),
    ]
}

#[derive(Default)]
struct ChainWriter(ChainList);

impl ChainWriter {
    fn add(&mut self, name: &str, rules: Vec<NewRule>) {
        self.0.insert(name.to_owned(), NewChain { base: None, rules });
    }

    /// Adds the job's chains for each version and protocol. Returns the rules that send a packet on to its own, unless it is
    /// from loopback. Of TCP they send on only the segments that have `tcp_flags` of SYN and ACK.
    fn dispatch(
        &mut self,
        job: fn(KeyedRules) -> JobChains,
        source: impl Fn(Option<Protocol>) -> KeySource,
        tcp_flags: u8,
    ) -> Vec<NewRule> {
        let mut dispatch = Vec::new();
        for protocol in [Some(Protocol::TCP), Some(Protocol::UDP), Some(Protocol::SCTP), Some(Protocol::ICMP), None] {
            for ipv6 in [false, true] {
                let protocol = protocol.map(|it| if ipv6 && it.is_icmp() { Protocol::ICMPV6 } else { it });
                let keyed = KeyedRules { ipv6, source: source(protocol) };
                let chains = job(keyed);
                let entry = keyed.chain(chains[0].0);
                for (name, rules) in chains {
                    self.add(&keyed.chain(name), rules);
                }
                let rule = protocol.into_iter().fold(of_version(ipv6), NewRule::of_protocol);
                let rule = match protocol {
                    Some(Protocol::TCP) => rule.has_flags(SYN | ACK, tcp_flags),
                    Some(Protocol::SCTP) if tcp_flags & ACK != 0 => rule.when(PacketField::SCTP_CHUNK, &[INIT_ACK]),
                    _ => rule,
                };
                dispatch.push(not_from_loopback(rule, ipv6).go_to(&entry));
            }
            if let Some(protocol @ (Protocol::TCP | Protocol::SCTP)) = protocol {
                dispatch.push(rule().of_protocol(protocol).done());
            }
            if protocol == Some(Protocol::TCP) {
                // Of untracked packets, only TCP's show which one is a connection's first.
                dispatch.push(rule().in_state(&[ConnectionState::Untracked]).done());
            }
        }
        dispatch
    }

    /// Adds the chain `name`, for a stage after NAT. `plain` is where the key is in a packet with ports that NAT leaves alone.
    fn add_later_stage(&mut self, name: &str, job: fn(KeyedRules) -> JobChains, plain: KeySource, tcp_flags: u8) {
        let with_nat = format!("{name}_nat");
        let rules = self.dispatch(job, KeySource::Original, tcp_flags);
        self.add(&with_nat, rules);
        let source = |protocol: Option<Protocol>| {
            if protocol.is_some_and(Protocol::has_ports) { plain } else { KeySource::Original(protocol) }
        };
        let mut rules = self.dispatch(job, source, tcp_flags);
        rules.insert(
            0,
            rule().has_status(&[ConnectionStatus::SourceNat, ConnectionStatus::DestinationNat]).go_to(&with_nat),
        );
        self.add(name, rules);
    }
}

/// All but the base chains. `follows_streams` takes base chains that see a connection's later packets too.
pub fn counting_chains(follows_streams: bool) -> ChainList {
    let mut writer = ChainWriter::default();
    let in_packet = |protocol: Option<Protocol>| match protocol {
        Some(protocol) if protocol.has_ports() => KeySource::Ports,
        Some(_) => KeySource::Icmp,
        None => KeySource::Bare,
    };
    let seen = writer.dispatch(KeyedRules::seen, in_packet, SYN);
    writer.add(SEEN, seen);
    let translated = writer.dispatch(KeyedRules::translated, KeySource::Original, SYN);
    writer.add(TRANSLATED, translated);
    writer.add_later_stage(PASSED, KeyedRules::passed, KeySource::Ports, SYN);
    writer.add_later_stage(ANSWERED, KeyedRules::answered, KeySource::Reply, SYN | ACK);
    for ipv6 in [false, true] {
        writer.add(&remembering_chain(ipv6), remembering(ipv6));
    }
    for name in [UNCOUNTED, UNTRACKED_SYNS] {
        writer.add(name, vec![rule().count_packets()]);
    }
    // A connection stays new until it is answered, also for its later packets.
    let stream_jobs = [KeyedRules::stream_seen, KeyedRules::stream_translated, KeyedRules::stream_passed];
    for (name, job) in [SEEN, TRANSLATED, PASSED].into_iter().zip(stream_jobs) {
        let later = rule().has_status(&[ConnectionStatus::Confirmed]);
        let later = if follows_streams {
            let (chain, rules) = (format!("stream_{name}"), writer.dispatch(job, KeySource::Original, SYN));
            writer.add(&chain, rules);
            later.go_to(&chain)
        } else {
            later.done()
        };
        writer.0.entry(name.to_owned()).or_default().rules.insert(0, later);
    }
    writer.0
}
