//! The last good version of each object that is still in the API, and that Typha has discarded as invalid.
//!
//! A replica keeps such a version itself, but only one that it has seen. On any other, the object is simply absent. The
//! controller names those objects in the beacon, which tells that absence from a deletion.

use std::collections::BTreeMap;

use serval_beacon::Beacon;
use serval_calico::{Key, KeyFormat, Rank};
use serval_protocol::Entry;
use serval_quarantine::QUARANTINE_KEY;

use crate::store::StoreView;

#[derive(Debug, Clone, Default)]
pub struct LastGoodObjects(BTreeMap<Box<[u8]>, Entry>);

/// Whether a key can leave a scope because a policy has or, `with_rules`, because the host's own endpoint has. It then
/// has to stay with that.
fn is_companion(key: &[u8], with_rules: bool) -> bool {
    let parsed = Key::parse(key);
    let rank = parsed.rank(None);
    let hands_down = matches!(parsed, Key::ProfileLabels(_)) && key != QUARANTINE_KEY;
    rank == Rank::Member || with_rules && rank == Rank::Rules || hands_down
}

impl LastGoodObjects {
    pub fn new(entries: Vec<Entry>) -> Self {
        Self(entries.into_iter().map(|entry| (entry.key().into(), entry)).collect())
    }

    pub fn entries(&self) -> Vec<Entry> {
        self.0.values().cloned().collect()
    }

    /// Takes the changes from `before` to `after`, and returns those that Felix gets. `format` is that of `after`.
    pub fn filter(
        &mut self,
        changes: Vec<Entry>,
        before: &StoreView,
        after: &StoreView,
        format: Option<KeyFormat>,
        host: &str,
    ) -> Vec<Entry> {
        let is_deleted = |entry: &Entry| entry.value().is_empty() && after.get(entry.key()).is_none();
        let has_new_beacon = changes.iter().any(|entry| entry.key() == Beacon::KEY);
        if self.0.is_empty() && !changes.iter().any(is_deleted) {
            return changes;
        }
        let is_discarded = after.discarded();
        // Felix takes two spellings for one policy, and would lose it with the deletion of either.
        let fits = |key: &[u8]| KeyFormat::of(key).is_none_or(|own| Some(own) == format);
        let is_invalid = |key: &[u8]| is_discarded(key) && fits(key);
        // `Some` if any of the keys is of an invalid object, with whether one is of the host's own endpoint.
        let among = |keys: &mut dyn Iterator<Item = &[u8]>| {
            keys.filter(|key| is_invalid(key)).map(|key| Key::parse(key).rank(Some(host)) == Rank::OwnEndpoint).max()
        };
        let must_stay = |key: &[u8], invalid: Option<bool>| {
            is_invalid(key) || invalid.is_some_and(|with_rules| is_companion(key, with_rules) && fits(key))
        };
        let lost = among(&mut changes.iter().filter(|entry| is_deleted(entry)).map(Entry::key));
        let lost = lost.filter(|_| after.evidence.revisions.of_scope);

        let mut passed = Vec::with_capacity(changes.len());
        for change in changes {
            let stays = is_deleted(&change) && must_stay(change.key(), lost);
            match before.get(change.key()).filter(|_| stays) {
                Some(last) => _ = self.0.insert(last.key().into(), last.clone()),
                None => {
                    self.0.remove(change.key());
                    passed.push(change);
                }
            }
        }
        if has_new_beacon || passed.iter().any(|entry| KeyFormat::of(entry.key()).is_some()) {
            let held = among(&mut self.0.keys().map(|key| &**key));
            let ended = self.0.extract_if(.., |key, _| !must_stay(key, held));
            let mut ended = Vec::from_iter(ended.map(|(_, entry)| entry.deletion()));
            ended.sort_by_key(|entry| Key::parse(entry.key()).rank(None).position(true));
            passed.extend(ended);
        }
        passed
    }
}

#[cfg(test)]
mod tests {
    use serval_enrollment::discarded_label;

    use super::*;

    const POLICY: &str = "/calico/v1/policy/GlobalNetworkPolicy//db";
    const OTHER: &str = "/calico/v1/policy/GlobalNetworkPolicy//other";

    #[test]
    fn a_policy_stays_only_while_the_beacon_names_it() {
        let naming = format!(r#"{{"pcsa.{}":"true"}}"#, discarded_label("GlobalNetworkPolicy", "db"));
        let beacon = str::from_utf8(Beacon::KEY).unwrap();
        let (mut kept, mut held) =
            (LastGoodObjects::default(), StoreView::holding(&[(POLICY, "good"), (OTHER, "good")]));
        let mut step = |pairs: &[(&str, &str)]| {
            let latest = StoreView::holding(pairs);
            let passed = kept.filter(held.changes_to(&latest), &held, &latest, Some(KeyFormat::Modern), "db-1");
            held = latest.keeping(kept.entries());
            let passed = passed.iter().filter(|entry| entry.key() != Beacon::KEY);
            Vec::from_iter(passed.map(|it| format!("{}={}", it.key().escape_ascii(), it.value().escape_ascii())))
        };
        assert_eq!(step(&[(beacon, &naming)]), [format!("{OTHER}=")]);
        assert_eq!(step(&[(beacon, &naming), (POLICY, "mended")]), [format!("{POLICY}=mended")]);
        assert_eq!(step(&[(beacon, &naming)]), [""; 0]);
        assert_eq!(step(&[(beacon, "{}")]), [format!("{POLICY}=")]);
    }
}
