//! Turns the journal of a change into runs: what to send to which hosts, in which order.

use std::rc::Rc;

use hashbrown::HashMap;
use roaring::RoaringBitmap;
use serval_calico::Rank;

use super::{
    EVERY_HOST, Index,
    catalog::{GroupId, ItemId},
    run::{KeyValue, ScopeChange},
    sharing::PlannedRun,
    terms::union,
};

/// The holders of so many groups are quicker to work out than to remember. Tests remember them all.
const FEW_GROUPS: usize = if cfg!(test) { 1 } else { 16 };

/// The parts of a change, in the order in which they are sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum ChangePhase {
    /// Keys that the host will need. None has an effect yet.
    Enter,
    /// What changed upstream.
    Change,
    /// Keys that the host no longer needs. None has an effect any more.
    Leave,
}

/// A phase, and a [`Rank::position`] within it.
type SendOrder = (ChangePhase, u8);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum KeyEdit {
    Unchanged,
    Created,
    Updated,
    Deleted,
}

/// All that decides which hosts get an item, and when. Items that agree in it are routed together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Signature<'a> {
    old_groups: &'a [GroupId],
    new_groups: &'a [GroupId],
    edit: KeyEdit,
    rank: Rank,
    owned: bool,
}

/// The holders of the groups of the last key that was routed. The pods of a Deployment all have the same groups, which can
/// be many thousands. It must be reset whenever the holders of a group change.
#[derive(Debug, Default)]
pub(super) struct LastAudience {
    groups: Vec<GroupId>,
    hosts: RoaringBitmap,
}

/// An item's records before and after the change. Where the key did not exist before, the new record stands in.
struct Versions<'a, R> {
    old: &'a R,
    new: &'a R,
    owner: Option<u32>,
}

#[derive(Debug, Clone, Copy)]
enum StepKind {
    Add,
    Update,
    RemoveOld,
    RemoveNew,
}

impl<R: KeyValue> Index<R> {
    pub(super) fn route(&mut self) -> Vec<PlannedRun<R>> {
        if self.attached.is_empty() {
            return Vec::new();
        }
        let mut last = std::mem::take(&mut self.last_audience);
        let runs = self.plan_runs(&mut last);
        self.last_audience = last;
        runs
    }

    fn plan_runs(&self, last: &mut LastAudience) -> Vec<PlannedRun<R>> {
        let mut runs = Runs { list: Vec::new(), recent: HashMap::new() };
        let sorted = self.sort_by_signature();
        let edited = sorted.iter().filter(|(signature, _)| signature.edit != KeyEdit::Unchanged);
        let is_single_edit = edited.map(|(_, items)| items.len()).sum::<usize>() == 1;
        for (signature, mut items) in sorted {
            let Signature { edit, rank, .. } = signature;
            let [mut old, mut new] = self.audiences(signature, last);
            // With no other edit to come after, the owner gets its key in the same run as the hosts around it.
            if let Some(owner) = items[0].owner.take_if(|_| is_single_edit && edit != KeyEdit::Unchanged) {
                old.extend((edit != KeyEdit::Created).then_some(owner));
                new.extend((edit != KeyEdit::Deleted).then_some(owner));
            }
            let stage = |phase, deletion| (phase, rank.position(deletion));
            // A key that changed enters or leaves as a part of the change. A profile's labels are the exception, because
            // they must be there, and up to date, for as long as any endpoint that names the profile.
            let is_outside_change = edit == KeyEdit::Unchanged || edit == KeyEdit::Updated && rank == Rank::Context;
            let (enter, leave, removal) = match is_outside_change {
                true => (ChangePhase::Enter, ChangePhase::Leave, StepKind::RemoveNew),
                false => (ChangePhase::Change, ChangePhase::Change, StepKind::RemoveOld),
            };
            // Most keys stay with the same hosts, and to compare two sets is far quicker than to subtract them.
            let has_moved = old.len() != new.len() || !old.is_subset(&new);
            if has_moved {
                runs.add(stage(enter, false), &new - &old, &items, StepKind::Add);
                runs.add(stage(leave, true), &old - &new, &items, removal);
            }
            if edit == KeyEdit::Updated {
                let updated = if is_outside_change || !has_moved { old } else { old & new };
                runs.add(stage(ChangePhase::Change, false), updated, &items, StepKind::Update);
            }
            if signature.owned {
                runs.add_for_owners(edit, rank, &items);
            }
        }
        runs.list.sort_by_key(|(stage, _)| *stage);
        runs.list.into_iter().map(|(_, run)| run).collect()
    }

    /// The items that any host might gain, lose or see changed.
    fn sort_by_signature(&self) -> Vec<(Signature<'_>, Vec<Versions<'_, R>>)> {
        let mut candidates = union(self.journal.holders.keys().map(|&id| &self.group(id).members));
        candidates.extend(self.journal.items.keys());
        let mut sorted: Vec<(Signature<'_>, Vec<_>)> = Vec::new();
        let (mut places, mut place) = (HashMap::new(), 0);
        for (signature, versions) in candidates.iter().filter_map(|id| self.describe(id)) {
            if sorted.get(place).is_none_or(|(last, _)| *last != signature) {
                place = *places.entry(signature).or_insert_with(|| {
                    sorted.push((signature, Vec::new()));
                    sorted.len() - 1
                });
            }
            sorted[place].1.push(versions);
        }
        sorted
    }

    /// `None` for a key that was created and deleted in one change.
    fn describe(&self, id: ItemId) -> Option<(Signature<'_>, Versions<'_, R>)> {
        let item = self.catalog.item(id);
        let new = item.exists().then_some(&item.record);
        let (old, old_groups, edit) = match self.journal.items.get(&id) {
            None => (&item.record, &item.groups, KeyEdit::Unchanged),
            Some(before) => {
                let edit = match (&before.record, new) {
                    (None, None) => return None,
                    (None, Some(_)) => KeyEdit::Created,
                    (Some(_), None) => KeyEdit::Deleted,
                    (Some(old), Some(new)) if old.value() == new.value() => KeyEdit::Unchanged,
                    (Some(_), Some(_)) => KeyEdit::Updated,
                };
                (before.record.as_ref().unwrap_or(&item.record), &before.groups, edit)
            }
        };
        let owner = self.owners.get(&id).copied();
        let new_groups = if new.is_some() { &item.groups[..] } else { &[] };
        let signature = Signature { old_groups, new_groups, edit, rank: item.rank, owned: owner.is_some() };
        Some((signature, Versions { old, new: &item.record, owner }))
    }

    fn old_holders(&self, id: GroupId) -> &RoaringBitmap {
        self.journal.holders.get(&id).unwrap_or_else(|| self.group(id).holders.all())
    }

    /// The hosts that hold such a key before the change, and after it.
    fn audiences(
        &self,
        Signature { old_groups, new_groups, .. }: Signature<'_>,
        last: &mut LastAudience,
    ) -> [RoaringBitmap; 2] {
        let holders = |groups: &[GroupId]| union(groups.iter().map(|&id| self.group(id).holders.all()));
        let both = match self.journal.holders.is_empty() {
            true => [old_groups, new_groups].map(|groups| {
                if groups.len() <= FEW_GROUPS {
                    return holders(groups);
                }
                if last.groups != groups {
                    *last = LastAudience { groups: groups.into(), hosts: holders(groups) };
                }
                last.hosts.clone()
            }),
            false => [union(old_groups.iter().map(|&id| self.old_holders(id))), holders(new_groups)],
        };
        both.map(|hosts| if hosts.contains(EVERY_HOST) { self.attached.clone() } else { hosts })
    }
}

struct Runs<R> {
    list: Vec<(SendOrder, PlannedRun<R>)>,
    /// The last run with a given stage and outline of its hosts, which steps for the same hosts can join.
    recent: HashMap<(SendOrder, u64, Option<u32>, Option<u32>), usize>,
}

impl<R: KeyValue> Runs<R> {
    /// Sends items to those of the hosts that do not own them.
    fn add(&mut self, stage: SendOrder, hosts: RoaringBitmap, items: &[Versions<'_, R>], action: StepKind) {
        if hosts.is_empty() {
            return;
        }
        let (hosts, mut steps) = (Rc::new(hosts), Vec::with_capacity(items.len()));
        for item in items {
            match item.owner.filter(|&owner| hosts.contains(owner)) {
                None => steps.push(item.step(action)),
                except => {
                    self.list.push((stage, PlannedRun { hosts: hosts.clone(), except, steps: vec![item.step(action)] }))
                }
            }
        }
        self.push(stage, hosts, steps);
    }

    /// A host holds its own keys for as long as they exist.
    fn add_for_owners(&mut self, edit: KeyEdit, rank: Rank, items: &[Versions<'_, R>]) {
        let action = match edit {
            KeyEdit::Unchanged => return,
            KeyEdit::Created => StepKind::Add,
            KeyEdit::Updated => StepKind::Update,
            KeyEdit::Deleted => StepKind::RemoveOld,
        };
        let rank = if rank == Rank::Member { Rank::OwnEndpoint } else { rank };
        let stage = (ChangePhase::Change, rank.position(edit == KeyEdit::Deleted));
        for item in items {
            self.push(stage, Rc::new(item.owner.into_iter().collect()), vec![item.step(action)]);
        }
    }

    fn push(&mut self, stage: SendOrder, hosts: Rc<RoaringBitmap>, mut steps: Vec<ScopeChange<R>>) {
        if hosts.is_empty() || steps.is_empty() {
            return;
        }
        let place = self.recent.entry((stage, hosts.len(), hosts.min(), hosts.max())).or_insert(self.list.len());
        match self.list.get_mut(*place) {
            // The sets are of one size.
            Some((_, run)) if run.hosts.is_subset(&hosts) => run.steps.append(&mut steps),
            _ => {
                *place = self.list.len();
                self.list.push((stage, PlannedRun { hosts, except: None, steps }));
            }
        }
    }
}

impl<R: KeyValue> Versions<'_, R> {
    fn step(&self, action: StepKind) -> ScopeChange<R> {
        match action {
            StepKind::Add => ScopeChange::Add(self.new.clone()),
            StepKind::Update => ScopeChange::Update { old: self.old.clone(), new: self.new.clone() },
            StepKind::RemoveOld => ScopeChange::Remove { old: self.old.clone(), cause: Some(self.new.clone()) },
            StepKind::RemoveNew => ScopeChange::Remove { old: self.new.clone(), cause: None },
        }
    }
}
