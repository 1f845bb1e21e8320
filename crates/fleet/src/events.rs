//! The Kubernetes Events that say what was done to hosts, and by whom.

use futures_util::{StreamExt, TryStreamExt, stream};
use serval_k8s::{
    api::{Api, ApiFailure, Verb},
    event::{EventText, MAX_NOTE_BYTES},
    kinds,
};
use serval_plan::names::HOSTS_NAMESPACE;

use crate::parallel::PARALLEL;

/// A change to more hosts than this names many of them in each Event. One for each would double its writes.
const MAX_SINGLE_EVENTS: usize = 100;
/// The rest of a note is for the hosts' names, and holds the longest.
const MAX_DETAIL_BYTES: usize = 512;

/// What happened to a host. Its name is the Event's reason.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostChange {
    Enrolled,
    Revoked,
    Closed,
    Opened,
    Quarantined,
    QuarantineLifted,
    BreakGlassStarted,
    BreakGlassEnded,
}

impl HostChange {
    /// The Event's type and action, and the words of its note that stand before the hosts.
    fn wording(self) -> [&'static str; 3] {
        match self {
            Self::Enrolled => ["Normal", "Enroll", "Enrolled"],
            Self::Revoked => ["Normal", "Revoke", "Revoked"],
            Self::Closed => ["Normal", "Close", "Closed"],
            Self::Opened => ["Normal", "Open", "Opened"],
            Self::Quarantined => ["Warning", "Quarantine", "Quarantined"],
            Self::QuarantineLifted => ["Normal", "Quarantine", "Lifted the quarantine of"],
            Self::BreakGlassStarted => ["Warning", "BreakGlass", "A break-glass began on"],
            Self::BreakGlassEnded => ["Normal", "BreakGlass", "A break-glass ended on"],
        }
    }

    /// Leaves Events that name each of `hosts` once, with `detail` in brackets. It stops at the first failure.
    pub async fn record(self, api: &Api, hosts: &[&str], detail: &str) -> Result<(), ApiFailure> {
        let detail = &detail[..detail.floor_char_boundary(MAX_DETAIL_BYTES)];
        let batches = stream::iter(batches(hosts, MAX_NOTE_BYTES - self.note(&[], detail).len())).map(Ok);
        batches.try_for_each_concurrent(PARALLEL, |hosts| self.write(api, hosts, detail, rand::random())).await
    }

    /// Leaves one Event. While the cluster keeps it, a second one with the same `id` changes nothing.
    pub async fn write(self, api: &Api, hosts: &[&str], detail: &str, id: u128) -> Result<(), ApiFailure> {
        // An Event must be in the namespace of what it regards, or else in `default`.
        let regarding = match hosts {
            [host] => kinds::SERVICE_ACCOUNT.within(HOSTS_NAMESPACE, host),
            _ => kinds::NAMESPACE.within(HOSTS_NAMESPACE, HOSTS_NAMESPACE),
        };
        let [severity, action, _] = self.wording();
        let (reason, note) = (format!("{self:?}"), self.note(hosts, detail));
        let event = EventText { severity, reason: &reason, action, note: &note }.about(&regarding, None, api.manager);
        let key = kinds::EVENT.within(HOSTS_NAMESPACE, &format!("{}.{id:032x}", reason.to_lowercase()));
        match api.write(Verb::Create, &key, &key.object(&event)).await {
            Ok(_) | Err(ApiFailure { code: Some(409), .. }) => Ok(()),
            Err(failure) => Err(failure),
        }
    }

    fn note(self, hosts: &[&str], detail: &str) -> String {
        format!("{} {} ({detail})", self.wording()[2], hosts.join(", "))
    }
}

/// The hosts of each Event, whose note has `room` bytes for their names.
fn batches<'h>(mut hosts: &'h [&'h str], room: usize) -> Vec<&'h [&'h str]> {
    let room = if hosts.len() > MAX_SINGLE_EVENTS { room } else { 0 };
    let mut batches = Vec::new();
    while !hosts.is_empty() {
        let ends = hosts.iter().scan(0, |end, host| {
            *end += host.len() + ", ".len();
            Some(*end)
        });
        let (batch, rest) = hosts.split_at(ends.take_while(|end| *end <= room).count().max(1));
        batches.push(batch);
        hosts = rest;
    }
    batches
}

#[test]
fn a_few_hosts_get_an_event_each_and_thousands_share_them() {
    let names = Vec::from_iter((0..10_000).map(|number| format!("web-{number:05}.example.com")));
    let names = Vec::from_iter(names.iter().map(String::as_str));
    let note = |hosts| HostChange::Closed.note(hosts, "by alice");
    let room = MAX_NOTE_BYTES - note(&[]).len();
    assert_eq!(batches(&names[..MAX_SINGLE_EVENTS], room).len(), MAX_SINGLE_EVENTS);
    let shared = batches(&names, room);
    assert!(shared.len() < 250 && shared.iter().all(|hosts| note(hosts).len() <= MAX_NOTE_BYTES));
    assert_eq!(shared.concat(), names);
}
