//! What Felix tells an external dataplane driver, folded into the state that such a driver would program.
//!
//! The field numbers are those of Felix's protocol. A message whose content is only compared stays bytes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::Read,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use prost::Message;

use super::changes::HINTED_IN_A_NAMESPACE;

#[derive(Message)]
struct ToDataplane {
    #[prost(bytes, optional, tag = "1")]
    in_sync: Option<Vec<u8>>,
    #[prost(message, tag = "2")]
    set: Option<Members>,
    #[prost(message, tag = "3")]
    set_delta: Option<SetDelta>,
    #[prost(message, tag = "4")]
    set_removed: Option<Removed>,
    #[prost(message, tag = "5")]
    profile: Option<Item>,
    #[prost(message, tag = "6")]
    profile_removed: Option<Removed>,
    #[prost(message, tag = "7")]
    policy: Option<Item>,
    #[prost(message, tag = "8")]
    policy_removed: Option<Removed>,
    #[prost(message, tag = "9")]
    endpoint: Option<EndpointUpdate>,
    #[prost(message, tag = "10")]
    endpoint_removed: Option<Removed>,
    #[prost(message, tag = "13")]
    config: Option<Config>,
    #[prost(message, tag = "16")]
    pool: Option<Item>,
    #[prost(message, tag = "17")]
    pool_removed: Option<Removed>,
    #[prost(message, tag = "29")]
    bgp: Option<Bgp>,
    #[prost(bytes, optional, tag = "30")]
    encapsulation: Option<Vec<u8>>,
}

#[derive(Message)]
struct Members {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, repeated, tag = "2")]
    members: Vec<String>,
}

#[derive(Message)]
struct SetDelta {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, repeated, tag = "2")]
    added: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    removed: Vec<String>,
}

#[derive(Message)]
struct Item {
    #[prost(bytes, tag = "1")]
    id: Vec<u8>,
    #[prost(bytes, tag = "2")]
    content: Vec<u8>,
}

/// The part of a policy that is compared for the agent's own. Its outbound rules carry a stamp, which differs by agent.
#[derive(Message)]
struct Inbound {
    #[prost(bytes, repeated, tag = "1")]
    rules: Vec<Vec<u8>>,
}

fn without_stamp(Item { id, content }: Item) -> Item {
    let has_stamp = mentions(&id, "Serval.essentials");
    Item { id, content: if has_stamp { Inbound::decode(&*content).unwrap().encode_to_vec() } else { content } }
}

#[derive(Message)]
struct EndpointUpdate {
    #[prost(bytes, tag = "1")]
    id: Vec<u8>,
    #[prost(bytes, tag = "3")]
    content: Vec<u8>,
}

#[derive(Message)]
struct Removed {
    #[prost(bytes, tag = "1")]
    id: Vec<u8>,
}

#[derive(Message)]
struct Config {
    #[prost(btree_map = "string, string", tag = "1")]
    settings: BTreeMap<String, String>,
}

#[derive(Message)]
struct Bgp {
    #[prost(string, repeated, tag = "2")]
    external_addresses: Vec<String>,
}

/// Messages by their identifiers.
pub type Table = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct State {
    pub sets: BTreeMap<String, BTreeSet<String>>,
    pub profiles: Table,
    pub policies: Table,
    pub endpoints: Table,
    pub pools: Table,
    pub settings: BTreeMap<String, String>,
    pub encapsulation: Vec<u8>,
}

fn mentions(bytes: &[u8], name: &str) -> bool {
    String::from_utf8_lossy(bytes).contains(name)
}

impl State {
    pub fn has_policy(&self, name: &str) -> bool {
        self.policies.keys().any(|id| mentions(id, name))
    }

    /// Without the namespaced policies that no endpoint lists, and the sets that only those name. Felix has them for their
    /// hint, which a scope ignores, and they decide on no packet.
    pub fn in_effect(&self) -> Self {
        let mut state = self.clone();
        for name in HINTED_IN_A_NAMESPACE {
            if self.has_policy(name) && !self.endpoints.values().any(|endpoint| mentions(endpoint, name)) {
                state.policies.retain(|id, _| !mentions(id, name));
            }
        }
        if state.policies.len() < self.policies.len() {
            let names = |policies: &Table, set: &str| policies.values().any(|rules| mentions(rules, set));
            state.sets.retain(|set, _| names(&state.policies, set) || !names(&self.policies, set));
        }
        state
    }

    /// One line for each thing that only one of the two has.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        self.lines().symmetric_difference(&other.lines()).cloned().collect()
    }

    fn lines(&self) -> BTreeSet<String> {
        let tables = [&self.profiles, &self.policies, &self.endpoints, &self.pools].into_iter().flatten();
        let sets = self.sets.iter().flat_map(|(id, members)| members.iter().map(move |it| format!("{id} has {it}")));
        (tables.map(|(id, content)| format!("{}: {}", id.escape_ascii(), content.escape_ascii())))
            .chain(sets.chain(self.sets.keys().cloned()))
            .chain(self.settings.iter().map(|(name, value)| format!("{name}={value}")))
            .chain([format!("encapsulation {:?}", self.encapsulation)])
            .collect()
    }

    /// Returns whether the message concerns the firewall's rules or sets.
    fn fold(&mut self, message: ToDataplane) -> bool {
        let mut concerns_rules = message.set.is_some() || message.set_delta.is_some() || message.set_removed.is_some();
        self.sets.extend(message.set.map(|set| (set.id, set.members.into_iter().collect())));
        if let Some(delta) = message.set_delta {
            let members = self.sets.get_mut(&delta.id).unwrap();
            members.retain(|member| !delta.removed.contains(member));
            members.extend(delta.added);
        }
        if let Some(removed) = message.set_removed {
            self.sets.remove(str::from_utf8(&removed.id).unwrap());
        }
        let endpoint = message.endpoint.map(|EndpointUpdate { id, content }| Item { id, content });
        for (table, item, removed) in [
            (&mut self.profiles, message.profile, message.profile_removed),
            (&mut self.policies, message.policy.map(without_stamp), message.policy_removed),
            (&mut self.endpoints, endpoint, message.endpoint_removed),
            (&mut self.pools, message.pool, message.pool_removed),
        ] {
            concerns_rules |= item.is_some() || removed.is_some();
            table.extend(item.map(|item| (item.id, item.content)));
            removed.into_iter().for_each(|removed| _ = table.remove(&removed.id));
        }
        if let Some(config) = message.config {
            // These name the files of each Felix's own agent and driver.
            let is_own = |name: &str| name.starts_with("Typha") || name == "DataplaneDriver";
            self.settings = config.settings.into_iter().filter(|(name, _)| !is_own(name)).collect();
        }
        self.encapsulation = message.encapsulation.unwrap_or(std::mem::take(&mut self.encapsulation));
        concerns_rules
    }
}

pub struct Driver {
    /// What Felix must run as its driver. It copies the messages into a file.
    pub program: PathBuf,
    file: File,
    unread: Vec<u8>,
    pub state: State,
    /// The state after each message about rules or sets, since the caller last emptied it.
    pub passing: Vec<State>,
}

impl Driver {
    pub fn new(dir: &Path, name: &str) -> Self {
        let [program, messages] = ["sh", "messages"].map(|end| dir.join(format!("{name}.{end}")));
        fs::write(&program, format!("#!/bin/sh\nexec cat <&3 >>'{}'\n", messages.display())).unwrap();
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
        fs::write(&messages, "").unwrap();
        let file = File::open(messages).unwrap();
        Self { program, file, unread: Vec::new(), state: State::default(), passing: Vec::new() }
    }

    /// Folds messages up to the BGP configuration that has this address, and returns whether that has come. Felix sends
    /// it after everything else that it has worked out so far.
    pub fn read_up_to(&mut self, marker: &str) -> bool {
        self.read_until(|message| message.bgp.as_ref().is_some_and(|bgp| bgp.external_addresses == [marker]))
    }

    /// The same for InSync. Felix 3.33 sends a part of its first state earlier, which no dataplane programs.
    pub fn read_first_state(&mut self) -> bool {
        self.read_until(|message| message.in_sync.is_some())
    }

    fn read_until(&mut self, is_last: impl Fn(&ToDataplane) -> bool) -> bool {
        self.file.read_to_end(&mut self.unread).unwrap();
        while let Some((length, rest)) = self.unread.split_first_chunk()
            && let Some(frame) = rest.get(..u64::from_le_bytes(*length) as usize)
        {
            let message = ToDataplane::decode(frame).unwrap();
            self.unread.drain(..length.len() + frame.len());
            if is_last(&message) {
                return true;
            }
            if self.state.fold(message) {
                self.passing.push(self.state.in_effect());
            }
        }
        false
    }
}
