//! The way of a connection through one endpoint's rules, in the order in which Felix writes them.

use serde_json::Value;
use serval_calico::{Direction, Protocol, failsafe::Failsafe, policy::ProfileRules, rule::Action, value::object};

use crate::{
    Additions, ClusterPolicy, FirewallStep, PolicyStage, SideExplanation, StepCause, Verdict,
    endpoint::LabelledEndpoint,
    packet::{Match, Packet},
    policy::{ApplyingPolicy, TieBreak},
    rule,
};

/// Past this many steps, only those that decide something are kept.
const MAX_STEPS: usize = 64;

/// What one endpoint enforces.
#[derive(Clone)]
pub(crate) struct Firewall<'f> {
    pub(crate) cluster: &'f ClusterPolicy<'f>,
    pub(crate) endpoint: &'f LabelledEndpoint,
    /// Each stage's are in order.
    pub(crate) policies: Vec<&'f ApplyingPolicy>,
    /// Inbound, then outbound. A pod has none.
    pub(crate) failsafes: [Vec<Failsafe>; 2],
    pub(crate) additions: Option<&'f Additions>,
    /// Whether a packet that belongs to no tracked connection is dropped.
    pub(crate) drops_invalid: bool,
}

/// Where an arriving packet goes. Each packet in here is the one that translation makes of it.
#[derive(Clone, Copy)]
pub(crate) enum PacketPath<'r> {
    Direct,
    /// To the host itself.
    Redirected(&'r Packet<'r>),
    /// Through the host, as far as the interface on which it came has a say.
    Forwarded(&'r Packet<'r>),
}

/// A walk stops with the verdict, and otherwise goes on with a `T`.
type Flow<T = ()> = Result<T, Verdict>;

struct Walk<'w> {
    firewall: &'w Firewall<'w>,
    direction: Direction,
    packet: Packet<'w>,
    route: PacketPath<'w>,
    /// Where the walk is.
    place: FirewallStep,
    steps: Vec<FirewallStep>,
}

impl Firewall<'_> {
    /// As [`Self::follow`], but the verdict must hold however Felix breaks a tie between policies.
    pub(crate) fn explain(&self, direction: Direction, packet: &Packet<'_>, route: PacketPath<'_>) -> SideExplanation {
        let mut side = self.follow(direction, packet, route);
        if self.policies.iter().any(|policy| policy.has_legacy_key()) {
            let mut older = self.clone();
            older.policies.sort_by(|a, b| a.compare(b, TieBreak::LegacyName));
            if older.follow(direction, packet, route).verdict != side.verdict {
                side.doubt("two policies have the same order, and Felix's version decides which comes first", false);
            }
        }
        side
    }

    /// A connection works if its first packet passes, and its reply does too.
    pub(crate) fn follow(&self, direction: Direction, packet: &Packet<'_>, route: PacketPath<'_>) -> SideExplanation {
        let place = FirewallStep::default();
        let mut walk = Walk { firewall: self, direction, packet: packet.clone(), route, place, steps: Vec::new() };
        let verdict = walk.connection().err().unwrap_or(Verdict::Allowed);
        SideExplanation { verdict, endpoint: None, steps: walk.steps }
    }
}

impl<'w> Walk<'w> {
    fn connection(&mut self) -> Flow {
        let is_first_untracked = self.untracked()?;
        if !is_first_untracked {
            self.tracked()?;
        }
        if !matches!(self.route, PacketPath::Direct) {
            return match self.firewall.policies.iter().any(|policy| policy.stage() == PolicyStage::Untracked) {
                true => self.give_up("a doNotTrack policy may keep it, or its reply, from being translated"),
                false => Ok(()),
            };
        }
        let Some(reply) = self.packet.reply() else { return Ok(()) };
        (self.packet, self.direction, self.place.reply) = (reply, self.direction.opposite(), true);
        let before_reply = self.steps.len();
        let is_reply_untracked = self.untracked()?;
        self.enter(PolicyStage::Normal);
        let protocol = self.packet.protocol;
        let has_handshake = [Protocol::TCP, Protocol::SCTP].contains(&protocol);
        match (is_first_untracked, is_reply_untracked) {
            (false, false) => self.steps.truncate(before_reply),
            (true, true) => {}
            (false, true) if !has_handshake => {}
            // The kernel takes the reply for the start of a connection.
            (true, false) if !has_handshake && !protocol.is_icmp() => self.tracked()?,
            _ if protocol == Protocol::SCTP => {
                self.give_up("one direction is tracked and the other is not, and the kernel may drop either")?
            }
            // Each packet of the tracked direction then meets the policies as a first one would.
            (false, true) if !self.firewall.drops_invalid => {}
            (true, false) if !self.firewall.drops_invalid => self.tracked()?,
            _ => {
                let detail = "a doNotTrack policy allows one direction alone, so the other is dropped as invalid";
                return self.deny(StepCause::ConnectionTracking, detail);
            }
        }
        Ok(())
    }

    /// Returns whether a doNotTrack policy allows the packet. Failsafes and their replies skip those policies.
    fn untracked(&mut self) -> Flow<bool> {
        self.enter(PolicyStage::Untracked);
        if self.policies().is_empty() {
            return Ok(false);
        }
        let is_failsafe = Match::any([self.failsafe(false), self.failsafe(true)]);
        Ok(!self.decide(is_failsafe)? && !self.is_spared()? && self.tiers()?)
    }

    /// Goes on if the packet is allowed as the first of a connection.
    fn tracked(&mut self) -> Flow {
        self.enter(PolicyStage::Normal);
        if let Some((kind, _)) = self.packet.icmp.filter(|_| self.packet.reply().is_none() && !self.place.reply)
            // The kernel lets neighbour discovery and multicast reports pass untracked.
            && !(self.packet.is_ipv6 && matches!(kind, 130..=136 | 143))
        {
            self.give_up("this type of ICMP opens no connection, and passes only as a part of one that exists")?;
        }
        let is_failsafe = self.decide(self.failsafe(false))?;
        self.enter(PolicyStage::PreDnat);
        if !is_failsafe && !self.is_spared()? && self.tiers()? {
            return Ok(());
        }
        if let PacketPath::Redirected(translated) | PacketPath::Forwarded(translated) = self.route {
            self.packet = translated.clone();
        }
        self.enter(PolicyStage::Normal);
        if !self.is_forwarded() && self.decide(self.failsafe(false))? {
            self.note(StepCause::Failsafe, Some("allow"), "it is a failsafe port, which no policy can close");
            return Ok(());
        }
        if self.tiers()? || self.is_forwarded() { Ok(()) } else { self.profiles() }
    }

    fn is_forwarded(&self) -> bool {
        matches!(self.route, PacketPath::Forwarded(_))
    }

    /// Whether the agent has the doNotTrack or preDNAT policies pass the packet on.
    fn is_spared(&mut self) -> Flow<bool> {
        let Some(additions) = self.firewall.additions.filter(|_| !self.policies().is_empty()) else { return Ok(false) };
        let rules = additions.spared(self.direction, self.place.stage == PolicyStage::Untracked);
        let rules = rules.iter().filter_map(|rule| rule::parse(rule).ok());
        self.decide(Match::any(rules.map(|rule| rule::matches(&rule, &self.packet, self.firewall.cluster))))
    }

    /// Whether the packet goes to a failsafe port or, `as_reply`, comes from one of the other direction.
    fn failsafe(&self, as_reply: bool) -> Match {
        let Packet { source, destination, .. } = &self.packet;
        let is_inbound = self.direction == Direction::Ingress;
        let serving = if as_reply { source } else { destination };
        let remote = if is_inbound { source } else { destination };
        Match::any(self.firewall.failsafes[usize::from(is_inbound == as_reply)].iter().map(|failsafe| {
            let is_near = match failsafe.network {
                Some(network) if network.addr().is_ipv6() != self.packet.is_ipv6 => Match::No,
                Some(network) => remote.is_in(&network),
                None => Match::Yes,
            };
            Match::all([(failsafe.protocol == self.packet.protocol).into(), serving.has_port(failsafe.port), is_near])
        }))
    }

    /// Returns whether a policy of this stage allows the packet.
    fn tiers(&mut self) -> Flow<bool> {
        'tiers: for tier in self.policies().chunk_by(|a, b| a.tier_name == b.tier_name) {
            self.place.tier = Some(tier[0].tier_name.clone());
            // The agent's own tiers are in every answer, so they are shown only where they decide.
            let shown = if tier[0].is_added() { self.steps.len() } else { usize::MAX };
            for policy in tier {
                let staged = if policy.is_staged { " (staged)" } else { "" };
                self.place.policy = Some(format!("{}{staged}", policy.name));
                if let Some(field) = policy.value.unknown_field() {
                    self.give_up(&format!("its field {field} is not understood"))?;
                }
                match self.rules(policy.value.rules(self.direction))? {
                    Some(Action::Pass) => {
                        self.steps.truncate(shown);
                        continue 'tiers;
                    }
                    Some(_) => return Ok(true),
                    None => {}
                }
            }
            self.place.policy = None;
            if tier[0].tier_drops() {
                let missing = if tier[0].tier.is_none() { ", which does not exist," } else { "" };
                return self
                    .deny(StepCause::EndOfTier, &format!("no rule of the tier{missing} decides, so its end drops"));
            }
            self.note(StepCause::EndOfTier, Some("pass"), "no rule of the tier decides, and its end passes");
            self.steps.truncate(shown);
        }
        Ok(false)
    }

    fn profiles(&mut self) -> Flow {
        self.enter(PolicyStage::Normal);
        for name in &self.firewall.endpoint.profiles {
            self.place.profile = Some(name.clone());
            let Some(value) = self.firewall.cluster.profile_rules.get(&**name) else {
                return self.deny(StepCause::Other, "it does not exist, so Felix drops everything");
            };
            let profile = object::<ProfileRules>(value).filter(|profile| !profile.has_unknown_field());
            let Some(profile) = profile else { return self.give_up("it is not understood") };
            let rules = profile.rules(self.direction);
            // What a Pass does there depends on marks that earlier tiers leave behind.
            if rules.iter().any(|rule| rule::parse(rule).is_ok_and(|rule| rule.action == Action::Pass)) {
                self.give_up("it has a Pass rule")?;
            }
            if self.rules(rules)?.is_some() {
                return Ok(());
            }
        }
        self.place.profile = None;
        self.deny(StepCause::EndOfProfiles, "no policy and no profile allows it")
    }

    /// Goes on with Allow or Pass, or with `None` if no rule decides.
    fn rules(&mut self, rules: &[Value]) -> Flow<Option<Action>> {
        for (index, json) in rules.iter().enumerate() {
            self.place.rule = Some(index + 1);
            let rule = rule::parse(json).or_else(|cause| self.give_up(&cause))?;
            let found = rule::matches(&rule, &self.packet, self.firewall.cluster);
            // Whether a packet is logged changes nothing.
            if found == Match::Yes || (rule.action != Action::Log && self.decide(found)?) {
                let detail = rule::describe(json) + &rule::selected(&rule, &self.packet);
                self.note(StepCause::Rule, Some(rule.action.into()), &detail);
                self.place.rule = None;
                match rule.action {
                    Action::Log => {}
                    Action::Deny => return Err(Verdict::Denied),
                    action => return Ok(Some(action)),
                }
            }
        }
        self.place.rule = None;
        self.note(StepCause::NoMatch, None, "no rule decides");
        Ok(None)
    }

    fn enter(&mut self, stage: PolicyStage) {
        self.place = FirewallStep { stage, reply: self.place.reply, ..FirewallStep::default() };
    }

    fn decide(&mut self, found: Match) -> Flow<bool> {
        if let Match::Unknown(cause) = found { self.give_up(cause) } else { Ok(found == Match::Yes) }
    }

    fn deny<T>(&mut self, cause: StepCause, detail: &str) -> Flow<T> {
        self.note(cause, Some("deny"), detail);
        Err(Verdict::Denied)
    }

    fn give_up<T>(&mut self, cause: &str) -> Flow<T> {
        self.note(StepCause::Other, Some("unknown"), cause);
        Err(Verdict::Unknown)
    }

    fn note(&mut self, cause: StepCause, action: Option<&str>, detail: &str) {
        if self.steps.len() < MAX_STEPS || matches!(action, Some("allow" | "deny" | "unknown")) {
            let (action, detail) = (action.map(str::to_owned), detail.to_owned());
            self.steps.push(FirewallStep { cause, action, detail, ..self.place.clone() });
        }
    }

    /// Those of the stage and the direction that the walk is in.
    fn policies(&self) -> Vec<&'w ApplyingPolicy> {
        let only_forwarding = self.is_forwarded() && self.place.stage == PolicyStage::Normal;
        let applies = |policy: &&ApplyingPolicy| {
            policy.stage() == self.place.stage
                && policy.value.governs(self.direction)
                && (policy.value.apply_on_forward || !only_forwarding)
        };
        self.firewall.policies.iter().copied().filter(applies).collect()
    }
}
