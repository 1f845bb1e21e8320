//! The objects that a change adds, changes or removes.

use std::collections::HashSet;

use serde::Serialize;
use serval_calico::{Key, Selector, policy::PolicyValue, spec::is_same_value};
use serval_explain::exact::FleetAnalysis;
use serval_flows::PeerKind;
use serval_objects::{ObjectChange, Origin, Overlay, Place};

use super::state::ComparedState;

/// So many of the edited policies are checked for selecting nothing. Each check goes through all endpoints.
const MAX_CHECKED_POLICIES: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum ObjectEdit {
    Added,
    Changed,
    Removed,
}

#[derive(Debug, Serialize)]
pub struct EditedObject {
    pub edit: ObjectEdit,
    pub kind: String,
    /// `name` or `namespace/name`.
    pub name: String,
    /// `None` for what is pruned from a cluster.
    pub place: Option<Place>,
    /// Why an edit to a policy may change nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remark: Option<&'static str>,
}

impl EditedObject {
    fn of(edit: ObjectEdit, origin: &Origin) -> Self {
        let Origin { kind, name, place, .. } = origin;
        Self { edit, kind: (*kind).to_owned(), name: name.clone(), place: Some(place.clone()), remark: None }
    }
}

/// Tells whether some files have an object of other files. Calico 3.30 takes a policy's name with or without its tier.
fn has_object<'f>(files: &'f Overlay<'_>) -> impl Fn(&Origin) -> bool + 'f {
    let names = HashSet::<_>::from_iter(files.origins().iter().map(|origin| (origin.kind, origin.name.clone())));
    let keys = HashSet::<_>::from_iter(files.origins().iter().flat_map(|origin| origin.keys.clone()));
    move |origin| {
        names.contains(&(origin.kind, origin.name.clone())) || origin.keys.iter().any(|key| keys.contains(key))
    }
}

/// In the order of the files, and then what is removed. `analysis` is that of `after`.
pub(super) fn edited(
    before: &ComparedState<'_>,
    after: &ComparedState<'_>,
    analysis: Option<&FleetAnalysis<'_>>,
) -> Vec<EditedObject> {
    let Some(files) = after.files else { return Vec::new() };
    let in_base = before.files.map(has_object);
    let is_same = |key: &String| is_same_value(key.as_bytes(), before.value(key), after.value(key));
    let edit = |origin: &Origin| match (&in_base, origin.change) {
        (Some(in_base), _) if !in_base(origin) => Some(ObjectEdit::Added),
        (Some(_), _) => (!origin.keys.iter().all(is_same)).then_some(ObjectEdit::Changed),
        (None, ObjectChange::Added) => Some(ObjectEdit::Added),
        (None, ObjectChange::Changed) => Some(ObjectEdit::Changed),
        (None, ObjectChange::Same) => None,
    };
    let mut objects = Vec::new();
    for (edit, origin) in files.origins().iter().filter_map(|origin| Some((edit(origin)?, origin))) {
        let remark = remark(origin, after, analysis.filter(|_| objects.len() < MAX_CHECKED_POLICIES));
        objects.push(EditedObject { remark, ..EditedObject::of(edit, origin) });
    }
    let stays = has_object(files);
    let deleted = before.files.into_iter().flat_map(Overlay::origins).filter(|origin| !stays(origin));
    objects.extend(deleted.map(|origin| EditedObject::of(ObjectEdit::Removed, origin)));
    objects.extend(files.pruned().iter().map(|pruned| EditedObject {
        edit: ObjectEdit::Removed,
        kind: pruned.kind.clone(),
        name: pruned.name.clone(),
        place: None,
        remark: None,
    }));
    objects
}

fn remark(origin: &Origin, after: &ComparedState<'_>, analysis: Option<&FleetAnalysis<'_>>) -> Option<&'static str> {
    let key = origin.keys.first()?;
    let Key::Policy(policy) = Key::parse(key.as_bytes()) else { return None };
    if policy.is_staged() && after.staged.is_none() {
        return Some("it counts only with --staged");
    }
    let (analysis, selector) = (analysis?, Selector::parse(&PolicyValue::selector_in(after.value(key))?).ok()?);
    let selects_nothing = analysis.select(&selector).iter().all(|id| analysis.peer(*id).kind == PeerKind::NetworkSet);
    selects_nothing.then_some("it selects no host and no pod")
}
