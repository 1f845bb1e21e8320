//! The table's chains.
//!
//! A connection's first packet is counted as *seen* before the firewalls and as *passed* after them, and the reply as
//! *answered*. Only the first stage decides where a key goes. The others look it up, so that the stages' counts compare.
//! Any other packet leaves each base chain at its first test.
//!
//! People save the whole ruleset and load it at boot, and all of it fails with one rule that nft cannot read back. So each
//! rule names its IP version, and also its protocol if it reads a connection's original port. The rules exist in one
//! copy for each of these.

use std::collections::{BTreeMap, BTreeSet};

use serval_calico::Protocol;

use super::{
    rule::{NewRule, PacketField, TokenRate},
    sets::{CountingSet, CountingStage, KeyRoom},
};
use crate::{
    counting::key::SummaryKind,
    nft::message::{IPV4, IPV6},
};

/// Its one rule counts the attempts that found no room.
pub const UNCOUNTED: &str = "uncounted";

/// After connection tracking, and before the mangle table, which holds Felix's preDNAT policies.
const BEFORE_FIREWALLS: i32 = -190;
const AFTER_DNAT: i32 = -99;
/// IPVS takes the packets that it balances out of the input hook at 98.
const BEFORE_IPVS: i32 = 97;
/// The last two places are those of connection tracking, which confirms a connection there.
const AFTER_FIREWALLS: i32 = i32::MAX - 2;
const LOOPBACK_INDEX: u32 = 1;

const ESTABLISHED: u32 = 2;
const NEW: u32 = 8;
const UNTRACKED: u32 = 64;
const ASSURED: u32 = 4;
const CONFIRMED: u32 = 8;
const SOURCE_NAT: u32 = 16;
const DESTINATION_NAT: u32 = 32;
const REPLY: u8 = 1;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;
const INIT_ACK: u8 = 2;

/// For summaries that no budget calls for, because the room for single keys is used up.
const SPARE_SUMMARIES: TokenRate = TokenRate { burst: 64, per_second: 1 };
/// A flood from forged sources is answered too, and must not fill the set at once.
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

/// What the chains must allow for, or else they would see more first packets than pass.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PacketDetours {
    /// A packet goes through a hook once for its VRF, and once for its real interface.
    pub vrfs: BTreeSet<String>,
    pub has_ipvs: bool,
}

#[derive(Debug, Default)]
pub struct NewChain {
    /// The hook and the priority of a base chain.
    pub base: Option<(i32, i32)>,
    pub rules: Vec<NewRule>,
}

/// Where a chain finds a key. `None` is any protocol that is counted without a port.
#[derive(Debug, Clone, Copy)]
enum KeySource {
    /// In a first packet that has ports and no NAT. It is the cheapest, and needs no tracking.
    Ports,
    /// In the answer to such a packet, once NAT is undone.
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

fn rule() -> NewRule {
    NewRule::default()
}

fn of_version(ipv6: bool) -> NewRule {
    rule().when(PacketField::FAMILY, &[if ipv6 { IPV6 } else { IPV4 }])
}

fn tcp() -> NewRule {
    rule().when(PacketField::PROTOCOL, &[Protocol::TCP.0])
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
            KeySource::Original(Some(protocol)) => of_version(self.ipv6).when(PacketField::PROTOCOL, &[protocol.0]),
            _ => of_version(self.ipv6),
        }
    }

    fn key(self) -> [PacketField; 4] {
        let [from, to] = match self.source {
            KeySource::Original(_) => PacketField::original_addresses(self.ipv6),
            _ => PacketField::addresses(self.ipv6),
        };
        let port = match self.source {
            KeySource::Ports => PacketField::DESTINATION_PORT,
            KeySource::Reply => return [to, from, PacketField::PROTOCOL, PacketField::SOURCE_PORT],
            KeySource::Icmp => PacketField::SOURCE_PORT,
            KeySource::Original(Some(_)) => PacketField::ORIGINAL_PORT,
            KeySource::Bare | KeySource::Original(None) => PacketField::SOURCE_PORT.kept_if(false),
        };
        [from, to, PacketField::PROTOCOL, port]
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

    /// Matches if the key has been seen in that room.
    fn seen_in(self, room: KeyRoom, key: &[PacketField]) -> NewRule {
        self.rule().when_in(&self.set(CountingSet::Held(room)), key)
    }

    /// Counts the packet at `stage`, if its key has been seen in that room.
    fn follow(self, stage: CountingStage, room: KeyRoom, key: &[PacketField]) -> NewRule {
        let held = self.seen_in(room, key);
        let held = if stage == CountingStage::Seen { held.note(&self.set(CountingSet::Held(room)), key) } else { held };
        held.count(&self.counted(stage, room), key)
    }

    fn follow_summaries(self, stage: CountingStage) -> impl Iterator<Item = NewRule> {
        self.kinds().map(move |kind| self.follow(stage, KeyRoom::Summary, &self.summary(kind)).done())
    }

    /// A new key gets a counter unless some budget is used up. A summary stays shut for as long as new keys come faster
    /// than its budget grows, so a lasting flood adds no key at all.
    fn seen(self) -> Vec<NewRule> {
        let key = &self.key();
        let shut = &self.set(CountingSet::Shut);
        let mut rules = Vec::from(
            [KeyRoom::Single, KeyRoom::Reserve].map(|room| self.follow(CountingStage::Seen, room, key).done()),
        );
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
        rules.push(self.admit(self.rule(), KeyRoom::Single));
        rules.push(rule().go_to(&self.chain("overflow")));
        rules
    }

    /// Counts the packet under a new key, if the room has space and the kernel has memory.
    fn begin(self, rule: NewRule, room: KeyRoom, key: &[PacketField]) -> NewRule {
        let counted = rule.count(&self.counted(CountingStage::Seen, room), key);
        counted.note(&self.set(CountingSet::Held(room)), key).note(&self.set(CountingSet::Born), key)
    }

    fn admit(self, rule: NewRule, room: KeyRoom) -> NewRule {
        self.begin(rule, room, &self.key()).go_to(&self.chain("born"))
    }

    fn born(self) -> Vec<NewRule> {
        let key = &self.key();
        vec![
            self.rule().note(&self.set(CountingSet::User), &[&key[..], &[PacketField::USER]].concat()),
            self.rule().when(PacketField::hop_limit(self.ipv6), &[1]).note(&self.set(CountingSet::LastHop), key),
        ]
    }

    fn overflow(self) -> Vec<NewRule> {
        let shut = &self.set(CountingSet::Shut);
        let known = self.rule().when_in(&self.set(CountingSet::Known), &self.key()[..1]);
        let own_budgets = self.kinds().filter(|kind| kind.keeps_source());
        let is_modest = own_budgets.fold(known, |rule, kind| rule.when_not_in(shut, &self.summary(kind)));
        let mut rules = vec![self.admit(is_modest, KeyRoom::Reserve)];

        let begin = |rule, kind| self.begin(rule, KeyRoom::Summary, &self.summary(kind)).done();
        for (kind, existing) in self.kinds().zip(self.follow_summaries(CountingStage::Seen)) {
            if kind != SummaryKind::Destination {
                rules.extend([existing, begin(self.rule().when_in(shut, &self.summary(kind)), kind)]);
                continue;
            }
            // A server that is busy on a few ports keeps them apart.
            rules.extend(
                self.has_ports().then(|| begin(self.rule().when_within(SPARE_SUMMARIES), SummaryKind::Service)),
            );
            rules.extend([existing, begin(self.rule().when_within(SPARE_SUMMARIES), kind)]);
        }
        rules.push(rule().go_to(UNCOUNTED));
        rules
    }

    fn passed(self) -> Vec<NewRule> {
        let key = &self.key();
        let singles = [KeyRoom::Single, KeyRoom::Reserve].into_iter().flat_map(|room| {
            let slipped = self.seen_in(room, key).note(&self.set(CountingSet::Slipped), key);
            [self.follow(CountingStage::Passed, room, key).done(), slipped.done()]
        });
        singles.chain(self.follow_summaries(CountingStage::Passed)).collect()
    }

    fn answered(self) -> Vec<NewRule> {
        let key = &self.key();
        let replied = &self.set(CountingSet::Replied);
        let answered = &self.counted(CountingStage::Answered, KeyRoom::Single);
        let again = self.rule().when_in(replied, key).count(answered, key).done();
        let remember = &remembering_chain(self.ipv6);
        let first = [
            self.follow(CountingStage::Answered, KeyRoom::Single, key).note(replied, key).go_to(remember),
            self.follow(CountingStage::Answered, KeyRoom::Reserve, key).go_to(remember),
        ];
        [again].into_iter().chain(first).chain(self.follow_summaries(CountingStage::Answered)).collect()
    }

    fn translated(self) -> Vec<NewRule> {
        let note = |room, key: [PacketField; 4]| {
            let with = |field| [&key[..], &[field]].concat();
            let [_, address] = PacketField::addresses(self.ipv6);
            let rule = self.seen_in(room, &key).note(&self.set(CountingSet::NewAddress), &with(address));
            if self.has_ports() {
                rule.note(&self.set(CountingSet::NewPort), &with(PacketField::DESTINATION_PORT)).done()
            } else {
                rule.done()
            }
        };
        let service = self.has_ports().then(|| note(KeyRoom::Summary, self.summary(SummaryKind::Service)));
        [KeyRoom::Single, KeyRoom::Reserve].map(|room| note(room, self.key())).into_iter().chain(service).collect()
    }
}

fn remembering_chain(ipv6: bool) -> String {
    format!("remember{}", if ipv6 { 6 } else { 4 })
}

/// For an answer, whose destination is the connection's source.
fn remembering(ipv6: bool) -> Vec<NewRule> {
    let known = &CountingSet::Known.name(ipv6);
    let source = &PacketField::addresses(ipv6)[1..];
    vec![
        of_version(ipv6).when_in(known, source).note(known, source).done(),
        of_version(ipv6).when_within(NEW_KNOWN_SOURCES).note(known, source),
    ]
}

#[derive(Default)]
struct ChainWriter(BTreeMap<String, NewChain>);

impl ChainWriter {
    fn add(&mut self, name: &str, rules: Vec<NewRule>) {
        self.0.insert(name.to_owned(), NewChain { base: None, rules });
    }

    fn hook(&mut self, name: &str, hook: i32, priority: i32, rules: Vec<NewRule>) {
        self.0.insert(name.to_owned(), NewChain { base: Some((hook, priority)), rules });
    }

    /// The rules that send a packet on to the chain of `job` for its version and protocol, unless it is from loopback.
    fn dispatch(
        &mut self,
        job: &str,
        rules: fn(KeyedRules) -> Vec<NewRule>,
        source: impl Fn(Option<Protocol>) -> KeySource,
        tcp_flags: u8,
    ) -> Vec<NewRule> {
        let mut dispatch = Vec::new();
        for protocol in [Some(Protocol::TCP), Some(Protocol::UDP), Some(Protocol::SCTP), Some(Protocol::ICMP), None] {
            for ipv6 in [false, true] {
                let protocol = protocol.map(|it| if ipv6 && it.is_icmp() { Protocol::ICMPV6 } else { it });
                let keyed = KeyedRules { ipv6, source: source(protocol) };
                self.add(&keyed.chain(job), rules(keyed));
                let mut rule =
                    protocol.iter().fold(of_version(ipv6), |rule, it| rule.when(PacketField::PROTOCOL, &[it.0]));
                if protocol == Some(Protocol::TCP) {
                    rule = rule.has_flags(SYN | ACK, tcp_flags);
                } else if protocol == Some(Protocol::SCTP) && tcp_flags & ACK != 0 {
                    rule = rule.when(PacketField::SCTP_CHUNK, &[INIT_ACK]);
                }
                rule = match ipv6 {
                    false => rule.when_not(PacketField::IPV4_SOURCE_NETWORK, &[127]),
                    true => rule.when_not(PacketField::addresses(true)[0], &1u128.to_be_bytes()),
                };
                dispatch.push(rule.go_to(&keyed.chain(job)));
            }
            match protocol {
                // Of untracked packets, only TCP's show which one is a connection's first.
                Some(Protocol::TCP) => dispatch.extend([tcp().done(), untracked().done()]),
                Some(Protocol::SCTP) => dispatch.push(rule().when(PacketField::PROTOCOL, &[Protocol::SCTP.0]).done()),
                _ => {}
            }
        }
        dispatch
    }
}

fn untracked() -> NewRule {
    rule().has_any(PacketField::STATE, UNTRACKED)
}

fn has_status(bits: u32) -> NewRule {
    rule().has_any(PacketField::STATUS, bits)
}

/// Each chain by its name.
pub fn chains(detours: &PacketDetours) -> BTreeMap<String, NewChain> {
    let mut writer = ChainWriter::default();
    // A connection stays new until it is answered, but it is confirmed once its first packet has passed.
    let first_only = |rules: Vec<NewRule>| [vec![has_status(CONFIRMED).done()], rules].concat();
    let in_packet = |protocol: Option<Protocol>| match protocol {
        Some(protocol) if protocol.has_ports() => KeySource::Ports,
        Some(_) => KeySource::Icmp,
        None => KeySource::Bare,
    };
    let with_ports_in = |source| {
        move |protocol: Option<Protocol>| {
            if protocol.is_some_and(Protocol::has_ports) { source } else { KeySource::Original(protocol) }
        }
    };

    let seen = writer.dispatch("seen", KeyedRules::seen, in_packet, SYN);
    writer.add("seen", first_only(seen));
    let translated = writer.dispatch("translated", KeyedRules::translated, KeySource::Original, SYN);
    writer.add("translated", first_only(translated));
    let passed = writer.dispatch("passed", KeyedRules::passed, with_ports_in(KeySource::Ports), SYN);
    writer.add(
        "passed",
        first_only([vec![has_status(SOURCE_NAT | DESTINATION_NAT).go_to("passed_nat")], passed].concat()),
    );
    let passed_nat = writer.dispatch("passed", KeyedRules::passed, KeySource::Original, SYN);
    writer.add("passed_nat", passed_nat);
    let answered = writer.dispatch("answered", KeyedRules::answered, with_ports_in(KeySource::Reply), SYN | ACK);
    writer.add("answered", answered);
    writer.add(UNCOUNTED, vec![rule().count_packets()]);
    for ipv6 in [false, true] {
        writer.add(&remembering_chain(ipv6), remembering(ipv6));
        for source in [KeySource::Ports, KeySource::Icmp, KeySource::Bare] {
            let keyed = KeyedRules { ipv6, source };
            writer.add(&keyed.chain("born"), keyed.born());
            writer.add(&keyed.chain("overflow"), keyed.overflow());
        }
    }
    hook(&mut writer, detours);
    writer.0
}

fn hook(writer: &mut ChainWriter, detours: &PacketDetours) {
    let may_be_first = || rule().has_any(PacketField::STATE, NEW | UNTRACKED);
    let not_on_vrf = |rule: NewRule, field| {
        let padded = |name: &String| [name.as_bytes(), &[0; libc::IFNAMSIZ]].concat()[..libc::IFNAMSIZ].to_vec();
        detours.vrfs.iter().fold(rule, |rule, name| rule.when_not(field, &padded(name)))
    };
    let arriving = may_be_first().when_not(PacketField::IN_INTERFACE, &LOOPBACK_INDEX.to_ne_bytes());
    let leaving = not_on_vrf(may_be_first(), PacketField::OUT_NAME);
    for (name, hook, first) in [
        ("prerouting", libc::NF_INET_PRE_ROUTING, not_on_vrf(arriving, PacketField::IN_NAME)),
        ("output", libc::NF_INET_LOCAL_OUT, leaving.clone()),
    ] {
        writer.hook(name, hook, BEFORE_FIREWALLS, vec![first.go_to("seen")]);
        let translated = has_status(DESTINATION_NAT).has_any(PacketField::STATE, NEW).go_to("translated");
        writer.hook(&format!("{name}_nat"), hook, AFTER_DNAT, vec![translated]);
    }
    for (name, hook, priority, first) in [
        ("input", libc::NF_INET_LOCAL_IN, if detours.has_ipvs { BEFORE_IPVS } else { AFTER_FIREWALLS }, may_be_first()),
        ("postrouting", libc::NF_INET_POST_ROUTING, AFTER_FIREWALLS, leaving),
    ] {
        let rules = vec![
            has_status(ASSURED).done(),
            rule().has_any(PacketField::STATE, ESTABLISHED).when(PacketField::DIRECTION, &[REPLY]).go_to("answered"),
            untracked().when(PacketField::PROTOCOL, &[Protocol::TCP.0]).has_flags(ACK, ACK).go_to("answered"),
            first.go_to("passed"),
        ];
        writer.hook(name, hook, priority, rules);
    }
}
