//! The index from which every host's scope follows.

mod catalog;
mod filing;
mod footprint;
mod group_ids;
mod groups;
mod holders;
pub(crate) mod listing;
mod membership;
mod queries;
mod regroup;
mod route;
pub(crate) mod run;
mod search;
mod sharing;
mod targets;
mod terms;
#[cfg(test)]
mod tests;
mod update;

use std::{hash::RandomState, sync::Arc};

use hashbrown::{HashMap, HashSet};
use roaring::RoaringBitmap;
use slab::Slab;
use smallvec::SmallVec;

use self::{
    catalog::{GroupId, ItemCatalog, ItemId},
    footprint::IndexFootprint,
    groups::{ChangeJournal, KeyGroup, QuerySearch, Ruleset},
    route::LastAudience,
    run::{HostId, KeyValue, SharedChanges},
    sharing::share,
    terms::Postings,
};
use crate::{FelixNeeds, limits::MAX_WORK, needs::KeyQuery, nodes::NodeUses};

/// The number of a host that stands for all of them. What it holds is the base, which no real host needs to list.
const EVERY_HOST: u32 = 0;

/// The keys of Felix's syncer, the hosts that are attached, and which host needs which key.
#[derive(Debug)]
pub struct Index<R> {
    catalog: ItemCatalog<R>,
    always: HashSet<Vec<u8>>,
    host_endpoints: RoaringBitmap,
    /// The items that have a fallback.
    doubted: RoaringBitmap,

    hosts: Slab<AttachedHost>,
    hosts_by_name: HashMap<String, u32>,
    attached: RoaringBitmap,
    /// The items that a name owns, whether or not a host of that name is attached.
    owned: HashMap<String, SmallVec<[ItemId; 4]>>,
    /// The attached host that owns an item.
    owners: HashMap<ItemId, u32>,
    /// What the pools and the global settings use the Nodes for.
    node_uses: NodeUses,

    rulesets: HashMap<ItemId, Ruleset>,
    rulesets_by_anchor: Postings,
    answers: HashMap<Arc<KeyQuery>, GroupId>,
    /// Those groups, under [`Fact::HasLabel`](terms::Fact::HasLabel) of each name that their queries test.
    answers_by_name: Postings,
    searches: Slab<QuerySearch>,
    searches_by_anchor: Postings,
    work: u64,
    max_work: u64,
    max_selector_bytes: usize,
    /// The groups of rules that have a fallback.
    doubted_rules: RoaringBitmap,
    /// The groups of rules whose queries would pass a limit.
    widened: RoaringBitmap,
    /// Whose turn it is among those to be tried again, and how many bytes of rules may be read for that.
    retry_from: GroupId,
    retry_bytes: usize,

    groups: Slab<KeyGroup>,
    /// The groups that a host may hold without a reason.
    lingering: RoaringBitmap,
    groups_made: u64,
    random: RandomState,
    /// Empty between calls.
    journal: ChangeJournal<R>,
    last_audience: LastAudience,
    /// The new groups that their members do not list yet. Empty between calls.
    unlisted: HashMap<ItemId, Vec<GroupId>>,

    footprint: IndexFootprint,
    tries: u64,
    rule_bytes_read: u64,
}

#[derive(Debug, Default)]
struct AttachedHost {
    name: String,
    /// What each of its clients says.
    clients: SmallVec<[FelixNeeds; 8]>,
    groups: RoaringBitmap,
    class: u128,
    /// Whether one of its own keys or clients is a reason to hold everything.
    needs_everything: bool,
}

impl<R: KeyValue> Index<R> {
    /// An empty index. The keys in `always` go to every host, together with whatever they refer to.
    pub fn new<'a>(always: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut index = Self {
            catalog: ItemCatalog::new(),
            always: always.into_iter().map(Vec::from).collect(),
            host_endpoints: RoaringBitmap::new(),
            doubted: RoaringBitmap::new(),
            hosts: Slab::from_iter([(EVERY_HOST as usize, AttachedHost::default())]),
            hosts_by_name: HashMap::new(),
            attached: RoaringBitmap::new(),
            owned: HashMap::new(),
            owners: HashMap::new(),
            node_uses: 0,
            rulesets: HashMap::new(),
            rulesets_by_anchor: Postings::default(),
            answers: HashMap::new(),
            answers_by_name: Postings::default(),
            searches: Slab::new(),
            searches_by_anchor: Postings::default(),
            work: 0,
            max_work: MAX_WORK,
            max_selector_bytes: usize::MAX,
            doubted_rules: RoaringBitmap::new(),
            widened: RoaringBitmap::new(),
            retry_from: 0,
            retry_bytes: 0,
            groups: Slab::new(),
            lingering: RoaringBitmap::new(),
            groups_made: 0,
            random: RandomState::new(),
            journal: ChangeJournal::default(),
            last_audience: LastAudience::default(),
            unlisted: HashMap::new(),
            footprint: IndexFootprint::default(),
            tries: 0,
            rule_bytes_read: 0,
        };
        let base = index.answer(&KeyQuery::Common);
        index.hold(base, &RoaringBitmap::from([EVERY_HOST]));
        index.finish();
        index
    }

    /// Limits [`Counts::selector_bytes`](crate::Counts::selector_bytes). Rules whose selectors find no room have the
    /// fallback [`TooMuchWork`](crate::Fallback::TooMuchWork). A selector that is in use already is measured again each
    /// time that the endpoints which it is tried on may have grown by half, so the limit can be passed by that much.
    pub fn limit_selector_bytes(&mut self, bytes: usize) {
        self.max_selector_bytes = bytes;
    }

    /// Takes a batch of live updates, one after another, and returns what the attached hosts must be sent.
    ///
    /// Each host passes through the same states as it would on the whole stream.
    #[must_use = "the hosts have not been sent these runs"]
    pub fn apply(&mut self, records: impl IntoIterator<Item = R>) -> Vec<SharedChanges<R>> {
        share(records.into_iter().flat_map(|record| self.update([record])))
    }

    /// Takes updates whose order means nothing, such as a first snapshot or the difference after a reconnect, as one
    /// change. The keys that changed go out in the order of [`Rank::position`](serval_calico::Rank::position).
    #[must_use = "the hosts have not been sent these runs"]
    pub fn apply_difference(&mut self, records: impl IntoIterator<Item = R>) -> Vec<SharedChanges<R>> {
        share(self.update(records))
    }

    /// Takes from each host what it has not needed since before the previous call, and tries some of the rules that took
    /// too much work again. Call it every few seconds.
    #[must_use = "the hosts have not been sent these runs"]
    pub fn release(&mut self) -> Vec<SharedChanges<R>> {
        // All groups age first, so that the members of a policy that goes now stay for two more calls.
        let lingering = std::mem::take(&mut self.lingering);
        let due: Vec<_> = lingering.iter().map(|id| (id, self.group_mut(id).holders.age())).collect();
        for (id, hosts) in due {
            self.take_away(id, &hosts);
            if self.group(id).holders.is_lingering() {
                self.lingering.insert(id);
            }
        }
        self.retry_widened();
        share(self.conclude())
    }

    /// Whether [`Self::release`] might still have something to do.
    pub fn is_lingering(&self) -> bool {
        !self.lingering.is_empty()
    }

    /// Starts to follow the scope of the host with this name, which is the `spec.node` of its HostEndpoints. The client
    /// holds [`Self::scope`] as it is now, and every later run applies to that. No other host's scope changes.
    ///
    /// A name that is attached already gets the same number, and must be detached as many times. Its clients share one
    /// scope, which is that of the client that needs most. So if the new client needs more than the earlier ones, this
    /// returns runs, which those must be sent and the new one must not.
    #[must_use = "the name's earlier clients have not been sent these runs"]
    pub fn attach(&mut self, name: &str, needs: FelixNeeds) -> (HostId, Vec<SharedChanges<R>>) {
        let known = self.hosts_by_name.get(name).copied();
        let host = known.unwrap_or_else(|| self.add_host(name));
        let clients = &mut self.hosts[host as usize].clients;
        let needs_more = clients.iter().all(|&other| other < needs);
        clients.push(needs);
        if needs_more {
            self.retarget_host(host);
        }
        if known.is_some() {
            return (HostId(host), share(self.conclude()));
        }
        self.finish();
        (HostId(host), Vec::new())
    }

    fn add_host(&mut self, name: &str) -> u32 {
        let host = self.hosts.insert(AttachedHost { name: name.into(), ..AttachedHost::default() }) as u32;
        self.hosts_by_name.insert(name.into(), host);
        self.attached.insert(host);
        self.owners.extend(self.owned.get(name).into_iter().flatten().map(|&item| (item, host)));
        host
    }

    /// Undoes one [`Self::attach`] with these `needs`. No scope changes now: what only this client needed lingers.
    pub fn detach(&mut self, host: HostId, needs: FelixNeeds) {
        let Some(host) = self.checked(host) else { return };
        let clients = &mut self.hosts[host as usize].clients;
        let Some(at) = clients.iter().position(|&other| other == needs) else { return };
        clients.swap_remove(at);
        if !clients.is_empty() {
            if clients.iter().all(|&other| other < needs) {
                self.retarget_host(host);
            }
            return self.finish();
        }
        let hosts = RoaringBitmap::from([host]);
        for group in self.hosts[host as usize].groups.clone() {
            self.remove_holders(group, &hosts);
        }
        let name = self.hosts.remove(host as usize).name;
        for item in self.owned.get(&name).into_iter().flatten() {
            self.owners.remove(item);
        }
        self.hosts_by_name.remove(&name);
        self.attached.remove(host);
        self.finish();
    }

    fn own_keys(&self, host: u32) -> &[ItemId] {
        self.owned.get(&self.hosts[host as usize].name).map_or(&[], |items| items)
    }
}
