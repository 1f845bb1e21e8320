//! The way of a connection through one endpoint's rules, in the order in which Felix writes them.

use std::sync::Arc;

use serval_calico::{Direction, Protocol, rule::Action};

use crate::{
    FirewallStep, PolicyStage, SideExplanation, StepCause, Verdict,
    branches::Branches,
    firewall::{Firewall, FirewallPolicy, FirewallProfile, FirewallRule, PolicyChains},
    packet::{Doubt, Match, Packet},
    policy::ApplyingPolicy,
    rule,
};

/// Past this many steps, only those that decide something are shown.
const MAX_STEPS: usize = 64;

/// Where a packet goes. Each packet in here is the one that translation makes of it.
#[derive(Clone, Copy)]
pub(crate) enum PacketPath<'r> {
    Direct,
    /// It is still the host's own: to the host, or from it.
    Redirected(&'r Packet<'r>),
    /// Through the host, as far as the interface on which it came has a say.
    Forwarded(Option<&'r Packet<'r>>),
    /// The rest of that way, out of the other interface.
    Leaving {
        is_translated: bool,
    },
}

/// Where in a firewall a walk is.
#[derive(Clone, Copy, Default)]
pub(crate) struct WalkPlace<'f> {
    pub(crate) stage: PolicyStage,
    pub(crate) is_reply: bool,
    pub(crate) is_egress: bool,
    /// The last policy of the tier.
    pub(crate) tier: Option<&'f ApplyingPolicy>,
    pub(crate) policy: Option<&'f ApplyingPolicy>,
    pub(crate) profile: Option<&'f str>,
    /// Counted from 1.
    pub(crate) rule: Option<usize>,
}

pub(crate) struct WalkStep<'f> {
    pub(crate) cause: StepCause,
    pub(crate) place: WalkPlace<'f>,
    /// As in a [`FirewallStep`].
    pub(crate) action: Option<&'static str>,
    /// A [trace](Firewall::trace) has none for a rule.
    pub(crate) detail: String,
}

pub(crate) struct WalkTrace<'f> {
    pub(crate) verdict: Verdict,
    pub(crate) steps: Vec<WalkStep<'f>>,
    /// The rules that match on the way, each with whether that is certain.
    pub(crate) hits: Vec<(WalkPlace<'f>, bool)>,
}

/// A walk stops with the verdict, and otherwise goes on with a `T`.
type Onward<T = ()> = Result<T, Verdict>;

struct Walk<'f, 'w> {
    firewall: &'f Firewall,
    chains: &'f PolicyChains,
    /// Without them, the walk stops at the first doubt, and describes its steps.
    branches: Option<&'w mut Branches>,
    direction: Direction,
    packet: Packet<'w>,
    route: PacketPath<'w>,
    place: WalkPlace<'f>,
    steps: Vec<WalkStep<'f>>,
    hits: Vec<(WalkPlace<'f>, bool)>,
}

impl Firewall {
    /// A connection works if its first packet passes, and its reply does too. The verdict must hold however Felix breaks
    /// a tie between policies.
    pub(crate) fn explain(&self, direction: Direction, packet: &Packet<'_>, route: PacketPath<'_>) -> SideExplanation {
        let walk = |chains| self.walk(chains, None, direction, packet, route);
        let WalkTrace { verdict, steps, .. } = walk(&self.orders[0]);
        let is_shown = |(at, step): &(usize, WalkStep<'_>)| {
            *at < MAX_STEPS || matches!(step.action, Some("allow" | "deny" | "unknown"))
        };
        let steps = steps.into_iter().enumerate().filter(is_shown).map(|(_, step)| step.described()).collect();
        let mut side = SideExplanation { verdict, endpoint: None, steps };
        if self.orders[1..].iter().any(|older| walk(older).verdict != verdict) {
            side.doubt(Doubt::Tie, false);
        }
        side
    }

    /// The same way, by what `branches` assumes wherever there is a doubt. It has only the steps that act.
    pub(crate) fn trace<'f>(
        &'f self,
        direction: Direction,
        packet: &Packet<'_>,
        route: PacketPath<'_>,
        branches: &mut Branches,
    ) -> WalkTrace<'f> {
        self.walk(branches.pick(Doubt::Tie, &self.orders), Some(branches), direction, packet, route)
    }

    fn walk<'f, 'w>(
        &'f self,
        chains: &'f PolicyChains,
        branches: Option<&'w mut Branches>,
        direction: Direction,
        packet: &Packet<'w>,
        route: PacketPath<'w>,
    ) -> WalkTrace<'f> {
        let mut walk = Walk {
            firewall: self,
            chains,
            branches,
            direction,
            packet: packet.clone(),
            route,
            place: WalkPlace::default(),
            steps: Vec::new(),
            hits: Vec::new(),
        };
        let verdict = walk.connection().err().unwrap_or(Verdict::Allowed);
        WalkTrace { verdict, steps: walk.steps, hits: walk.hits }
    }
}

impl WalkStep<'_> {
    fn described(self) -> FirewallStep {
        let Self { cause, place, action, detail } = self;
        FirewallStep {
            cause,
            stage: place.stage,
            reply: place.is_reply,
            tier: place.tier.map(|last| last.tier_name.clone()),
            policy: place.policy.map(ApplyingPolicy::title),
            profile: place.profile.map(str::to_owned),
            rule: place.rule,
            action: action.map(str::to_owned),
            detail,
        }
    }
}

impl<'f> Walk<'f, '_> {
    fn connection(&mut self) -> Onward {
        const UNTRACKED: &str = "a doNotTrack policy keeps it, or its reply, from being tracked and translated";
        let is_direct = matches!(self.route, PacketPath::Direct);
        let is_first_untracked = !matches!(self.route, PacketPath::Leaving { .. }) && self.untracked()?;
        match is_first_untracked {
            false => self.tracked()?,
            true if !is_direct => return self.give_up(UNTRACKED),
            true => {}
        }
        match self.route {
            // The reply comes in by the interface that the packet leaves by.
            PacketPath::Forwarded(_) => return Ok(()),
            PacketPath::Redirected(translated) => self.packet = translated.clone(),
            PacketPath::Direct | PacketPath::Leaving { .. } => {}
        }
        let Some(reply) = self.packet.reply() else { return Ok(()) };
        (self.packet, self.direction, self.place.is_reply) = (reply, self.direction.opposite(), true);
        let before_reply = self.steps.len();
        let is_reply_untracked = self.untracked()?;
        self.enter(PolicyStage::Normal);
        let protocol = self.packet.protocol;
        let has_handshake = [Protocol::TCP, Protocol::SCTP].contains(&protocol);
        match (is_first_untracked, is_reply_untracked) {
            (false, false) => self.steps.truncate(before_reply),
            _ if !is_direct => self.give_up(UNTRACKED)?,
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
    fn untracked(&mut self) -> Onward<bool> {
        self.enter(PolicyStage::Untracked);
        if self.policies().is_empty() {
            return Ok(false);
        }
        let is_failsafe = Match::any([self.failsafe(false), self.failsafe(true)]);
        Ok(!self.decide(is_failsafe)? && !self.is_spared()? && self.tiers()?)
    }

    /// Goes on if the packet is allowed as the first of a connection.
    fn tracked(&mut self) -> Onward {
        self.enter(PolicyStage::Normal);
        if let Some((kind, _)) = self.packet.icmp.filter(|_| self.packet.reply().is_none() && !self.place.is_reply)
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
        if let PacketPath::Redirected(translated) | PacketPath::Forwarded(Some(translated)) = self.route {
            self.packet = translated.clone();
        }
        self.enter(PolicyStage::Normal);
        if !self.is_forwarded() {
            return self.own_traffic();
        }
        let is_translated = matches!(self.route, PacketPath::Leaving { is_translated: true });
        if !self.tiers()? && is_translated && self.firewall.has_forward_tiers { self.maybe_held() } else { Ok(()) }
    }

    /// The ordinary rules for what is not forwarded.
    fn own_traffic(&mut self) -> Onward {
        if self.decide(self.failsafe(false))? {
            self.note(StepCause::Failsafe, Some("allow"), "it is a failsafe port, which no policy can close");
            return Ok(());
        }
        if self.tiers()? { Ok(()) } else { self.profiles() }
    }

    /// Felix may hold a translated packet that no rule has allowed out to the rules for the host's own traffic. That
    /// depends on whether another program's rule accepts it before the end of the kernel's chain.
    fn maybe_held(&mut self) -> Onward {
        if self.branches.as_mut().is_some_and(|branches| !branches.assume(Doubt::Held)) {
            return Ok(());
        }
        let before = self.steps.len();
        let route = std::mem::replace(&mut self.route, PacketPath::Direct);
        let if_held = self.own_traffic();
        self.route = route;
        if self.branches.is_some() {
            return if_held;
        }
        self.steps.truncate(before);
        self.enter(PolicyStage::Normal);
        if_held.or_else(|_| self.give_up(&Doubt::Held.for_asker()))
    }

    fn is_forwarded(&self) -> bool {
        matches!(self.route, PacketPath::Forwarded(_) | PacketPath::Leaving { .. })
    }

    /// Whether the agent has the doNotTrack or preDNAT policies pass the packet on.
    fn is_spared(&mut self) -> Onward<bool> {
        let rules = match self.place.stage {
            _ if self.policies().is_empty() => return Ok(false),
            PolicyStage::Untracked => &self.firewall.spared_untracked[self.direction as usize],
            _ => &self.firewall.spared_pre_dnat,
        };
        self.decide(Match::any(rules.iter().map(|rule| rule::matches(rule, &self.packet, &self.firewall.services))))
    }

    /// Whether the packet goes to a failsafe port or, `as_reply`, comes from one of the other direction.
    fn failsafe(&self, as_reply: bool) -> Match {
        let Packet { source, destination, .. } = &self.packet;
        let is_inbound = self.direction == Direction::Ingress;
        let serving = if as_reply { source } else { destination };
        let remote = if is_inbound { source } else { destination };
        Match::any(self.firewall.failsafes[usize::from(is_inbound == as_reply)].iter().map(|failsafe| {
            let is_near = failsafe.network.map_or(Match::Yes, |network| remote.is_in(&network));
            Match::all([(failsafe.protocol == self.packet.protocol).into(), serving.has_port(failsafe.port), is_near])
        }))
    }

    /// Returns whether a policy of this stage allows the packet.
    fn tiers(&mut self) -> Onward<bool> {
        'tiers: for tier in self.policies().chunk_by(|a, b| a.applying.tier_name == b.applying.tier_name) {
            let last = &tier[tier.len() - 1].applying;
            self.place.tier = Some(last);
            // The agent's own tiers are in every answer, so they are shown only where they decide.
            let shown = if last.is_added() { self.steps.len() } else { usize::MAX };
            for policy in tier {
                self.place.policy = Some(&policy.applying);
                if let Some(field) = policy.applying.value.unknown_field() {
                    self.give_up(&format!("its field {field} is not understood"))?;
                }
                match self.rules(&policy.rules[self.direction as usize])? {
                    Some(Action::Pass) => {
                        self.steps.truncate(shown);
                        continue 'tiers;
                    }
                    Some(_) => return Ok(true),
                    None => {}
                }
            }
            self.place.policy = None;
            if last.tier_drops() {
                let missing = if last.tier.is_none() { ", which does not exist," } else { "" };
                return self
                    .deny(StepCause::EndOfTier, &format!("no rule of the tier{missing} decides, so its end drops"));
            }
            self.remark(StepCause::EndOfTier, Some("pass"), "no rule of the tier decides, and its end passes");
            self.steps.truncate(shown);
        }
        Ok(false)
    }

    fn profiles(&mut self) -> Onward {
        self.enter(PolicyStage::Normal);
        for (name, profile) in &self.firewall.profiles {
            self.place.profile = Some(name);
            let rules = match profile {
                FirewallProfile::Missing => {
                    return self.deny(StepCause::Other, "it does not exist, so Felix drops everything");
                }
                FirewallProfile::NotUnderstood => return self.give_up("it is not understood"),
                FirewallProfile::Rules(rules) => &rules[self.direction as usize],
            };
            // What a Pass does there depends on marks that earlier tiers leave behind.
            if rules.iter().any(|rule| rule.action() == Some(Action::Pass)) {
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
    fn rules(&mut self, rules: &[FirewallRule]) -> Onward<Option<Action>> {
        for (index, FirewallRule { parsed, description }) in rules.iter().enumerate() {
            self.place.rule = Some(index + 1);
            let rule = parsed.as_ref().or_else(|cause| self.give_up(cause))?;
            let found = rule::matches(rule, &self.packet, &self.firewall.services);
            // Whether a packet is logged changes nothing.
            if rule.action == Action::Log && matches!(found, Match::Unknown(_)) {
                self.hits.push((self.place, false));
            } else if self.decide(found)? {
                self.hits.push((self.place, true));
                let described = || format!("{description}{}", rule::selected(rule, &self.packet));
                let detail = if self.branches.is_none() { described() } else { String::new() };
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
        self.remark(StepCause::NoMatch, None, "no rule decides");
        Ok(None)
    }

    fn enter(&mut self, stage: PolicyStage) {
        let is_egress = self.direction == Direction::Egress;
        self.place = WalkPlace { stage, is_reply: self.place.is_reply, is_egress, ..WalkPlace::default() };
    }

    fn decide(&mut self, found: Match) -> Onward<bool> {
        match (found, &mut self.branches) {
            (Match::Unknown(doubt), Some(branches)) => Ok(branches.assume(doubt)),
            (Match::Unknown(doubt), None) => self.give_up(&doubt.for_asker()),
            _ => Ok(found == Match::Yes),
        }
    }

    fn deny<T>(&mut self, cause: StepCause, detail: &str) -> Onward<T> {
        self.note(cause, Some("deny"), detail);
        Err(Verdict::Denied)
    }

    fn give_up<T>(&mut self, cause: &str) -> Onward<T> {
        self.note(StepCause::Other, Some("unknown"), cause);
        Err(Verdict::Unknown)
    }

    fn note(&mut self, cause: StepCause, action: Option<&'static str>, detail: &str) {
        self.steps.push(WalkStep { cause, place: self.place, action, detail: detail.to_owned() });
    }

    /// Notes a step at which the packet merely goes on.
    fn remark(&mut self, cause: StepCause, action: Option<&'static str>, detail: &str) {
        if self.branches.is_none() {
            self.note(cause, action, detail);
        }
    }

    /// Those of the stage and the direction that the walk is in.
    fn policies(&self) -> &'f [Arc<FirewallPolicy>] {
        self.chains.chain(self.place.stage, self.direction, self.is_forwarded())
    }
}
