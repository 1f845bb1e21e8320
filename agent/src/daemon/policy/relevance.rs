//! Tells a change that can alter this host's firewall from the rest of a cluster's churn.

use serval_beacon::Beacon;
use serval_calico::{Key, Rank, key};
use serval_protocol::Entry;
use serval_scope::{FelixNeeds, HostId, Index};

use crate::store::StoreView;

/// It holds the rules and the host's own keys. Pods and their like are tried one at a time, since there can be many.
pub struct RelevanceFilter {
    host: String,
    id: HostId,
    index: Index<Entry>,
    view: StoreView,
}

fn is_member(key: &[u8], host: &str) -> bool {
    let key = Key::parse(key);
    key.rank(Some(host)) == Rank::Member || key.is_unneeded()
}

impl RelevanceFilter {
    pub fn of(view: StoreView, host: &str) -> Self {
        let mut index = Index::new([]);
        let _ = index.apply_difference(view.entries().filter(|entry| !is_member(entry.key(), host)).cloned());
        Self { host: host.to_owned(), id: index.attach(host, FelixNeeds::Nodes).0, index, view }
    }

    /// Moves on to `view`, which differs in the `changed` keys. Returns whether the host's rules or their addresses may.
    pub fn advance<'k>(&mut self, view: StoreView, changed: impl Iterator<Item = &'k [u8]>) -> bool {
        let before = std::mem::replace(&mut self.view, view.clone());
        let mut matters = before.kept.len() != view.kept.len();
        for key in changed {
            let versions = [before.get(key), view.get(key)];
            if is_member(key, &self.host) {
                matters = matters || versions.into_iter().flatten().any(|entry| self.selects(entry));
            } else if let Some(latest) = versions[1].cloned().or(versions[0].map(Entry::deletion)) {
                // The pods that inherit a profile's labels are not here to say whether those matter.
                let hands_down = matches!(Key::parse(key), Key::ProfileLabels(_)) && !is_bookkeeping(key);
                matters |= !self.index.apply([latest]).is_empty() || hands_down;
            }
        }
        let _ = self.index.release();
        matters
    }

    fn selects(&mut self, member: &Entry) -> bool {
        let _ = self.index.apply([member.clone()]);
        let is_selected = self.index.get(self.id, member.key()).is_some();
        let _ = self.index.apply([member.deletion()]);
        is_selected
    }
}

/// Serval's own labels, which change twice a minute and with every `servalctl wait`.
fn is_bookkeeping(key: &[u8]) -> bool {
    let [_, inspector] = key::account_labels("serval-system", serval_enrollment::INSPECTOR_ACCOUNT);
    Beacon::KEYS.contains(&key) || key == inspector.as_bytes()
}

#[test]
fn only_the_hosts_rules_and_what_they_select_concern_it() {
    const POD: &str = "/calico/v1/host/node/workload/k8s/team%2fpod/endpoint/eth0";
    let policy = r#"{"selector": "has(db)", "inbound_rules": [{"action": "deny", "src_selector": "has(banned)"}]}"#;
    let mut pairs = std::collections::BTreeMap::from([
        ("/calico/v1/host/db-1/endpoint/db-1", r#"{"labels": {"db": ""}}"#),
        ("/calico/v1/policy/GlobalNetworkPolicy//db", policy),
    ]);
    let view = |pairs: &std::collections::BTreeMap<_, _>| StoreView::holding(&Vec::from_iter(pairs.clone()));
    let mut relevance = RelevanceFilter::of(view(&pairs), "db-1");
    for (key, value, matters) in [
        (POD, r#"{"labels": {"a": ""}}"#, false),
        (POD, r#"{"labels": {"banned": ""}}"#, true),
        (POD, "", true),
        ("/calico/v1/netset/office", r#"{"labels": {"banned": ""}}"#, true),
        ("/calico/v1/policy/GlobalNetworkPolicy//web", r#"{"selector": "has(web)"}"#, false),
        ("/calico/v1/policy/GlobalNetworkPolicy//db", r#"{"selector": "has(web)"}"#, true),
        ("/calico/resources/v3/projectcalico.org/profiles/kns.team", "{}", true),
        (str::from_utf8(Beacon::KEYS[1]).unwrap(), "{}", false),
        ("/calico/v1/config/LogSeverityScreen", "Debug", true),
    ] {
        pairs.insert(key, value);
        assert_eq!(relevance.advance(view(&pairs), [key.as_bytes()].into_iter()), matters, "{key} {value}");
    }
}
