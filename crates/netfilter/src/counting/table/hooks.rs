//! The base chains, which lead packets to the counting ones.
//!
//! Each chain of the type filter costs every packet about 0.5% of a transfer, even if its first rule lets the packet go. A chain
//! of the type nat runs only for a connection's first packet. So the usual layout has a single filter chain on the way to or
//! from the host, and gets more only where the host needs them.

use std::{collections::BTreeSet, convert::identity};

use serval_calico::Protocol;

use super::chains::{ANSWERED, ChainList, PASSED, REPLY, SEEN, TRANSLATED, UNTRACKED_SYNS, shortcut};
use crate::writing::{
    BaseChain, NewChain,
    rule::{ACK, ConnectionState, ConnectionStatus, NewRule, PacketField, SYN, rule},
};

/// After connection tracking, and before the mangle table, which holds Felix's preDNAT policies.
const BEFORE_FIREWALLS: i32 = -190;
/// A nat chain runs where its hook does NAT. Its priority only places it among the other nat chains.
const BEFORE_NAT: i32 = -199;
const AFTER_DNAT: i32 = -99;
/// Where the input and postrouting hooks do NAT.
pub const SOURCE_NAT_PRIORITY: i32 = 100;
/// IPVS takes the packets that it balances out of the input hook at 98.
const BEFORE_IPVS: i32 = 97;
/// The last two places are those of connection tracking, which confirms a connection there.
const AFTER_FIREWALLS: i32 = i32::MAX - 2;
const LOOPBACK_INDEX: u32 = 1;

/// What the base chains must allow for on this host.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct HookNeeds {
    /// A packet goes through a hook once for its VRF, and once for its real interface.
    pub vrfs: BTreeSet<String>,
    pub has_ipvs: bool,
    /// Nat chains will not do: the kernel lacks them, a firewall comes after them, or there is untracked TCP or a
    /// one-way stream.
    pub needs_filters: bool,
    /// The host translates some arriving connections to itself.
    pub redirects: bool,
    /// The host translates some of the connections that it opens.
    pub translates_own: bool,
}

impl HookNeeds {
    pub fn uses_nat_chains(&self) -> bool {
        !self.needs_filters && !self.has_ipvs
    }

    fn not_on_vrf(&self, rule: NewRule, field: PacketField) -> NewRule {
        let padded = |name: &String| [name.as_bytes(), &[0; libc::IFNAMSIZ]].concat()[..libc::IFNAMSIZ].to_vec();
        self.vrfs.iter().fold(rule, |rule, name| rule.when_not(field, &padded(name)))
    }

    pub fn add_base_chains(&self, chains: &mut ChainList) {
        let mut add = |name: &str, hook, is_nat, priority, rules| {
            chains.insert(name.to_owned(), NewChain { base: Some(BaseChain { hook, priority, is_nat }), rules });
        };
        let is_nat = self.uses_nat_chains();
        let new = || rule().in_state(&[ConnectionState::New]);
        let from_outside = |rule: NewRule| rule.when_not(PacketField::IN_INTERFACE, &LOOPBACK_INDEX.to_ne_bytes());
        let untracked_syn =
            from_outside(rule().in_state(&[ConnectionState::Untracked])).of_protocol(Protocol::TCP).has_flags(SYN, SYN);
        let arriving = |rule| self.not_on_vrf(from_outside(rule), PacketField::IN_NAME);
        let reply = rule().in_state(&[ConnectionState::Established]).when(PacketField::DIRECTION, &[REPLY]);
        let mut rules = vec![
            rule().has_status(&[ConnectionStatus::Assured]).done(),
            shortcut(SEEN, arriving),
            shortcut(ANSWERED, identity),
            arriving(new()).go_to(SEEN),
            reply.go_to(ANSWERED),
        ];
        if is_nat {
            rules.push(untracked_syn.go_to(UNTRACKED_SYNS));
        } else {
            let untracked_syn = self.not_on_vrf(untracked_syn, PacketField::IN_NAME);
            rules.extend([untracked_syn.clone().has_flags(ACK, 0).go_to(SEEN), untracked_syn.go_to(ANSWERED)]);
        }
        add("prerouting", libc::NF_INET_PRE_ROUTING, false, BEFORE_FIREWALLS, rules);

        // A nat chain also gets the connections that a helper relates to another.
        let first = || rule().in_state(&[ConnectionState::New, ConnectionState::Untracked]);
        let leaving = |rule| self.not_on_vrf(rule, PacketField::OUT_NAME);
        let place = |priority| if is_nat { BEFORE_NAT } else { priority };
        let mut output = vec![leaving(first()).go_to(SEEN)];

        // NAT has happened by these hooks, and the firewalls have not. Without the last two, the host's own translations are
        // noted only for the packets that pass.
        let translated = || rule().has_status(&[ConnectionStatus::DestinationNat]).in_state(&[ConnectionState::New]);
        let mut input = vec![first().go_to(PASSED)];
        let mut postrouting = vec![leaving(first()).go_to(PASSED)];
        add("forward", libc::NF_INET_FORWARD, false, BEFORE_FIREWALLS, vec![translated().go_to(TRANSLATED)]);
        if self.redirects {
            add("input_nat", libc::NF_INET_LOCAL_IN, false, BEFORE_FIREWALLS, vec![translated().go_to(TRANSLATED)]);
        } else {
            input.insert(0, translated().jump_to(TRANSLATED));
        }
        if self.translates_own {
            add("output_nat", libc::NF_INET_LOCAL_OUT, false, AFTER_DNAT, vec![translated().go_to(TRANSLATED)]);
        } else {
            // Only the host's own packets have a user.
            postrouting.insert(0, translated().when_not(PacketField::USER, &[0xff; 4]).jump_to(TRANSLATED));
        }
        // A filter chain gets every packet, and most would only be held up by a shortcut.
        if is_nat {
            output.insert(0, shortcut(SEEN, leaving));
            input.insert(0, shortcut(PASSED, identity));
            postrouting.insert(0, shortcut(PASSED, leaving));
        }
        let last_of_input = if self.has_ipvs { BEFORE_IPVS } else { AFTER_FIREWALLS };
        add("output", libc::NF_INET_LOCAL_OUT, is_nat, place(BEFORE_FIREWALLS), output);
        add("input", libc::NF_INET_LOCAL_IN, is_nat, place(last_of_input), input);
        add("postrouting", libc::NF_INET_POST_ROUTING, is_nat, place(AFTER_FIREWALLS), postrouting);
    }
}
