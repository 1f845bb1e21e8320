//! The way of connections through one endpoint's rules, in the order in which Felix writes them.
//!
//! Each test parts the packets, and each part goes its own way. For a single packet, all parts but one are empty.

use std::sync::Arc;

use serval_calico::{Direction, Protocol, rule::Action};

use crate::{
    FirewallStep, PolicyStage, SideExplanation, StepCause, Verdict,
    address_test::{AddressTest, End},
    branches::Branches,
    firewall::{Firewall, FirewallPolicy, FirewallProfile, FirewallRule, PolicyChains},
    matching::{Doubt, Match, PacketSet},
    packet::{Packet, PacketView, icmp_of},
    policy::ApplyingPolicy,
    rule,
};

/// Past this many steps, only those that decide something are shown.
const MAX_STEPS: usize = 64;

/// Where a packet goes. Each packet in here is the one that translation makes of it.
pub(crate) enum PacketPath<'r, V = Packet<'r>> {
    Direct,
    /// It is still the host's own: to the host, or from it.
    Redirected(&'r V),
    /// Through the host, as far as the interface on which it came has a say.
    Forwarded(Option<&'r V>),
    /// The rest of that way, out of the other interface.
    Leaving {
        is_translated: bool,
    },
}

impl<V> Clone for PacketPath<'_, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for PacketPath<'_, V> {}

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

/// What becomes of some packets.
pub(crate) struct WalkEnd<'f, S> {
    pub(crate) allowed: S,
    /// Each with the packets that take it. Those that are not allowed end at a step that denies them, or gives up.
    pub(crate) steps: Vec<(S, WalkStep<'f>)>,
    /// As in a [`WalkTrace`].
    pub(crate) hits: Vec<(WalkPlace<'f>, bool)>,
}

/// A walk that assumes nothing gives up on the packets that meet a doubt.
pub(crate) enum WalkMode<'w> {
    /// It describes its steps, and has those too at which a packet merely goes on.
    Describing,
    Plain,
    Assuming(&'w mut Branches),
}

struct Walk<'f, 'w, V: PacketView> {
    firewall: &'f Firewall,
    chains: &'f PolicyChains,
    mode: WalkMode<'w>,
    direction: Direction,
    view: V,
    route: PacketPath<'w, V>,
    place: WalkPlace<'f>,
    steps: Vec<(V::Set, WalkStep<'f>)>,
    hits: Vec<(WalkPlace<'f>, bool)>,
}

impl Firewall {
    /// A connection works if its first packet passes, and its reply does too. The verdict must hold however Felix breaks
    /// a tie between policies.
    pub(crate) fn explain(&self, direction: Direction, packet: &Packet<'_>, route: PacketPath<'_>) -> SideExplanation {
        let walk = |chains| self.walk(chains, WalkMode::Describing, direction, (packet, true), route).traced();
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
        let chains = branches.pick(Doubt::Tie, &self.orders);
        self.walk(chains, WalkMode::Assuming(branches), direction, (packet, true), route).traced()
    }

    /// `chains` are one of its orders.
    pub(crate) fn walk<'f, 'w, V: PacketView>(
        &'f self,
        chains: &'f PolicyChains,
        mode: WalkMode<'w>,
        direction: Direction,
        (view, packets): (&V, V::Set),
        route: PacketPath<'w, V>,
    ) -> WalkEnd<'f, V::Set> {
        let mut walk = Walk {
            firewall: self,
            chains,
            mode,
            direction,
            view: view.clone(),
            route,
            place: WalkPlace::default(),
            steps: Vec::new(),
            hits: Vec::new(),
        };
        let allowed = walk.connections(packets);
        WalkEnd { allowed, steps: walk.steps, hits: walk.hits }
    }
}

impl<'f> WalkEnd<'f, bool> {
    fn traced(self) -> WalkTrace<'f> {
        let steps = Vec::from_iter(self.steps.into_iter().map(|(_, step)| step));
        let verdict = match steps.last().and_then(|step| step.action) {
            _ if self.allowed => Verdict::Allowed,
            Some("deny") => Verdict::Denied,
            _ => Verdict::Unknown,
        };
        WalkTrace { verdict, steps, hits: self.hits }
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
            policy_kind: place.policy.map(|policy| policy.name.kind.clone()),
            profile: place.profile.map(str::to_owned),
            rule: place.rule,
            action: action.map(str::to_owned),
            detail,
        }
    }
}

/// Unless it says otherwise, each method returns the packets that are allowed. One that borrows `rest` takes out those
/// that it decides, and leaves those that go on.
impl<'f, S: PacketSet, V: PacketView<Set = S>> Walk<'f, '_, V> {
    fn connections(&mut self, mut rest: S) -> S {
        let is_leaving = matches!(self.route, PacketPath::Leaving { .. });
        let mut untracked = if is_leaving { S::whole(false) } else { self.untracked(&mut rest) };
        self.refuse_indirect(&mut untracked);
        let mut asking = self.tracked(rest).union(&untracked);
        match self.route {
            // The reply comes in by the interface that the packet leaves by.
            PacketPath::Forwarded(_) => return asking,
            PacketPath::Redirected(translated) => self.view = translated.clone(),
            PacketPath::Direct | PacketPath::Leaving { .. } => {}
        }
        let unanswered = asking.take(&self.view.unanswered());
        (self.view, self.direction, self.place.is_reply) = (self.view.replies(), self.direction.opposite(), true);
        self.replies(asking, &untracked).union(&unanswered)
    }

    /// The first packets of `untracked` were allowed by a doNotTrack policy.
    fn replies(&mut self, asking: S, untracked: &S) -> S {
        let before = self.steps.len();
        let mut allowed = asking.clone();
        let mut reply_only = self.untracked(&mut allowed);
        let first_only = allowed.take(untracked);
        if allowed == asking {
            self.steps.truncate(before);
            return allowed;
        }
        self.refuse_indirect(&mut reply_only);
        allowed.add(&reply_only.take(untracked));
        allowed.add(&self.half_tracked(reply_only, self.view.has_protocol(Protocol::TCP)));
        let strict = self.view.has_protocol(Protocol::TCP).union(&self.view.has_protocol(icmp_of(self.view.is_ipv6())));
        // The kernel takes the reply for the start of a connection.
        let first_only = self.half_tracked(first_only, strict);
        self.tracked(first_only).union(&allowed)
    }

    /// Returns those that go on, of packets that have one direction untracked. The other direction of the protocols in
    /// `strict` is invalid. Where that is not dropped, each of its packets meets the policies as a first one would.
    fn half_tracked(&mut self, mut rest: S, strict: S) -> S {
        self.enter(PolicyStage::Normal);
        let sctp = rest.take(&self.view.has_protocol(Protocol::SCTP));
        self.give_up(sctp, "one direction is tracked and the other is not, and the kernel may drop either");
        if self.firewall.drops_invalid {
            let detail = "a doNotTrack policy allows one direction alone, so the other is dropped as invalid";
            self.note(rest.take(&strict), StepCause::ConnectionTracking, Some("deny"), detail);
        }
        rest
    }

    fn refuse_indirect(&mut self, untracked: &mut S) {
        if !matches!(self.route, PacketPath::Direct) {
            self.enter(PolicyStage::Normal);
            let cause = "a doNotTrack policy keeps it, or its reply, from being tracked and translated";
            self.give_up(untracked.take_all(), cause);
        }
    }

    /// The doNotTrack policies, which failsafes and their replies skip.
    fn untracked(&mut self, rest: &mut S) -> S {
        self.enter(PolicyStage::Untracked);
        if rest.is_empty() || self.policies().is_empty() {
            return S::whole(false);
        }
        let failsafes = self.sift(rest, Match::any([self.failsafe(false), self.failsafe(true)]));
        self.early_tiers(rest, failsafes)
    }

    /// The way of the first packet of a connection.
    fn tracked(&mut self, mut rest: S) -> S {
        if rest.is_empty() {
            return rest;
        }
        self.enter(PolicyStage::Normal);
        if !self.place.is_reply {
            let cause = "this type of ICMP opens no connection, and passes only as a part of one that exists";
            self.give_up(rest.take(&self.view.messages()), cause);
        }
        let failsafes = self.sift(&mut rest, self.failsafe(false));
        self.enter(PolicyStage::PreDnat);
        let early = self.early_tiers(&mut rest, failsafes);
        if let PacketPath::Redirected(translated) | PacketPath::Forwarded(Some(translated)) = self.route {
            self.view = translated.clone();
        }
        self.enter(PolicyStage::Normal);
        if !self.is_forwarded() {
            return self.own_traffic(rest).union(&early);
        }
        let allowed = self.tiers(&mut rest).union(&early);
        if matches!(self.route, PacketPath::Leaving { is_translated: true }) && self.firewall.has_forward_tiers {
            rest = self.maybe_held(rest);
        }
        allowed.union(&rest)
    }

    /// The doNotTrack or preDNAT policies. `skipping` go on past them, and so does what the agent has them pass on.
    fn early_tiers(&mut self, rest: &mut S, mut skipping: S) -> S {
        if !rest.is_empty() && !self.policies().is_empty() {
            let Firewall { spared, services, .. } = self.firewall;
            let rules = match self.place.stage {
                PolicyStage::Untracked => &spared.untracked[self.direction as usize],
                _ => &spared.pre_dnat,
            };
            let is_spared = Match::any(rules.iter().map(|rule| rule::matches(rule, &self.view, services)));
            skipping.add(&self.sift(rest, is_spared));
        }
        let allowed = self.tiers(rest);
        rest.add(&skipping);
        allowed
    }

    /// The ordinary rules for what is not forwarded.
    fn own_traffic(&mut self, mut rest: S) -> S {
        let failsafes = self.sift(&mut rest, self.failsafe(false));
        let detail = "it is a failsafe port, which no policy can close";
        self.note(failsafes.clone(), StepCause::Failsafe, Some("allow"), detail);
        self.tiers(&mut rest).union(&self.profiles(rest)).union(&failsafes)
    }

    /// Felix may hold a translated packet that no rule has allowed out to the rules for the host's own traffic. That
    /// depends on whether another program's rule accepts it before the end of the kernel's chain.
    fn maybe_held(&mut self, packets: S) -> S {
        if packets.is_empty() || self.assume(Doubt::Held) == Some(false) {
            return packets;
        }
        let before = self.steps.len();
        let route = std::mem::replace(&mut self.route, PacketPath::Direct);
        let if_held = self.own_traffic(packets.clone());
        self.route = route;
        if !matches!(self.mode, WalkMode::Assuming(_)) {
            self.steps.truncate(before);
            self.enter(PolicyStage::Normal);
            self.give_up(packets.difference(&if_held), &V::cause_of(Doubt::Held));
        }
        if_held
    }

    fn is_forwarded(&self) -> bool {
        matches!(self.route, PacketPath::Forwarded(_) | PacketPath::Leaving { .. })
    }

    /// Which packets go to a failsafe port or, `as_reply`, come from one of the other direction.
    fn failsafe(&self, as_reply: bool) -> Match<S> {
        let is_inbound = self.direction == Direction::Ingress;
        let serving = if as_reply { End::Source } else { End::Destination };
        let remote = if is_inbound { End::Source } else { End::Destination };
        Match::any(self.firewall.failsafes[usize::from(is_inbound == as_reply)].iter().map(|failsafe| {
            let on_port = self.view.has_port(serving, failsafe.protocol, failsafe.port);
            match failsafe.network.as_slice() {
                [] => on_port,
                network => on_port.and(self.view.has_address(remote, AddressTest::In(network))),
            }
        }))
    }

    /// The policies of this stage.
    fn tiers(&mut self, rest: &mut S) -> S {
        let mut allowed = S::whole(false);
        for tier in self.policies().chunk_by(|a, b| a.applying.tier_name == b.applying.tier_name) {
            let last = &tier[tier.len() - 1].applying;
            self.place.tier = Some(last);
            let (entering, before) = (rest.clone(), self.steps.len());
            let mut passed = S::whole(false);
            for policy in tier {
                self.place.policy = Some(&policy.applying);
                if let Some(field) = policy.applying.value.unknown_field() {
                    self.give_up(rest.take_all(), &format!("its field {field} is not understood"));
                }
                allowed.add(&self.rules(&policy.rules[self.direction as usize], rest, &mut passed));
            }
            self.place.policy = None;
            if last.tier_drops() {
                let detail = match last.tier {
                    Some(_) => "no rule of the tier decides, so its end drops",
                    None => "no rule of the tier, which does not exist, decides, so its end drops",
                };
                self.note(rest.take_all(), StepCause::EndOfTier, Some("deny"), detail);
            }
            self.remark(rest, StepCause::EndOfTier, Some("pass"), "no rule of the tier decides, and its end passes");
            rest.add(&passed);
            // The agent's own tiers are in every answer, so they are shown only where they decide.
            if last.is_added() && *rest == entering {
                self.steps.truncate(before);
            }
        }
        allowed
    }

    fn profiles(&mut self, mut rest: S) -> S {
        self.enter(PolicyStage::Normal);
        let mut allowed = S::whole(false);
        for (name, profile) in &self.firewall.profiles {
            self.place.profile = Some(name);
            match profile {
                FirewallProfile::Missing => {
                    let detail = "it does not exist, so Felix drops everything";
                    self.note(rest.take_all(), StepCause::Other, Some("deny"), detail);
                }
                FirewallProfile::NotUnderstood => self.give_up(rest.take_all(), "it is not understood"),
                FirewallProfile::Rules(rules) => {
                    let rules = &rules[self.direction as usize];
                    // What a Pass does there depends on marks that earlier tiers leave behind.
                    if rules.iter().any(|rule| rule.action() == Some(Action::Pass)) {
                        self.give_up(rest.take_all(), "it has a Pass rule");
                    }
                    allowed.add(&self.rules(rules, &mut rest, &mut S::whole(false)));
                }
            }
        }
        self.place.profile = None;
        self.note(rest, StepCause::EndOfProfiles, Some("deny"), "no policy and no profile allows it");
        allowed
    }

    /// Those that a Pass rule decides are added to `passed`.
    fn rules(&mut self, rules: &[FirewallRule], rest: &mut S, passed: &mut S) -> S {
        let mut allowed = S::whole(false);
        for (number, FirewallRule { parsed, description, .. }) in (1..).zip(rules) {
            self.place.rule = Some(number);
            let rule = match parsed {
                _ if rest.is_empty() => break,
                Ok(rule) => rule,
                Err(cause) => {
                    self.give_up(rest.take_all(), cause);
                    break;
                }
            };
            let found = rule::matches(rule, &self.view, &self.firewall.services);
            let matched = match rule.action {
                // Whether a packet is logged changes nothing.
                Action::Log => {
                    if found.unsure.is_some_and(|(_, unsure)| !rest.intersection(&unsure).is_empty()) {
                        self.hits.push((self.place, false));
                    }
                    rest.intersection(&found.surely)
                }
                _ => self.sift(rest, found),
            };
            match rule.action {
                _ if matched.is_empty() => continue,
                Action::Allow => allowed.add(&matched),
                Action::Pass => passed.add(&matched),
                Action::Deny | Action::Log => {}
            }
            self.hits.push((self.place, true));
            let detail = match self.mode {
                WalkMode::Describing => format!("{description}{}", self.view.selected_by(rule)),
                WalkMode::Plain | WalkMode::Assuming(_) => String::new(),
            };
            self.note(matched, StepCause::Rule, Some(rule.action.into()), &detail);
        }
        self.place.rule = None;
        self.remark(rest, StepCause::NoMatch, None, "no rule decides");
        allowed
    }

    fn enter(&mut self, stage: PolicyStage) {
        let is_egress = self.direction == Direction::Egress;
        self.place = WalkPlace { stage, is_reply: self.place.is_reply, is_egress, ..WalkPlace::default() };
    }

    /// Takes out and returns those that pass a test.
    fn sift(&mut self, rest: &mut S, found: Match<S>) -> S {
        let mut passing = rest.take(&found.surely);
        if let Some((doubt, unsure)) = found.unsure.filter(|(_, unsure)| !rest.intersection(unsure).is_empty()) {
            match self.assume(doubt) {
                Some(true) => passing.add(&rest.take(&unsure)),
                Some(false) => {}
                None => self.give_up(rest.take(&unsure), &V::cause_of(doubt)),
            }
        }
        passing
    }

    fn assume(&mut self, doubt: Doubt) -> Option<bool> {
        if let WalkMode::Assuming(branches) = &mut self.mode { Some(branches.assume(doubt)) } else { None }
    }

    fn give_up(&mut self, packets: S, cause: &str) {
        self.note(packets, StepCause::Other, Some("unknown"), cause);
    }

    fn note(&mut self, packets: S, cause: StepCause, action: Option<&'static str>, detail: &str) {
        if !packets.is_empty() {
            self.steps.push((packets, WalkStep { cause, place: self.place, action, detail: detail.to_owned() }));
        }
    }

    /// Notes a step at which the packets merely go on.
    fn remark(&mut self, packets: &S, cause: StepCause, action: Option<&'static str>, detail: &str) {
        if matches!(self.mode, WalkMode::Describing) {
            self.note(packets.clone(), cause, action, detail);
        }
    }

    /// Those of the stage and the direction that the walk is in.
    fn policies(&self) -> &'f [Arc<FirewallPolicy>] {
        self.chains.chain(self.place.stage, self.direction, self.is_forwarded())
    }
}
