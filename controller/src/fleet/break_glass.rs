//! Writes an Event for the start and for the end of each break-glass that a host reports.
//!
//! The cluster forgets an Event within an hour, so a ConfigMap says which have been written. An Event's name follows from
//! its break-glass, so one that was written just before a crash is not written twice either.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use k8s_openapi::{
    api::core::v1::ConfigMap,
    jiff::{SignedDuration, Timestamp},
};
use serval_fleet::events::HostChange;
use serval_k8s::{
    api::{Api, Verb},
    kinds,
    object::{config_text, text_map},
};
use serval_listing::Presence;
use serval_plan::names;
use serval_report::{BreakGlass, BreakGlassEnd};
use tracing::warn;

/// Its number is the version of the format.
const DATA_KEY: &str = "written-1";
/// Of the ConfigMap's 1 MiB. With more, Events wait until hosts have stopped reporting older break-glasses.
const MAX_STORED_BYTES: usize = 768 * 1024;
/// A host gets so many Events in a row, and then one in each such time. The others wait.
const BURST: u32 = 2 * BreakGlass::MAX_LISTED as u32;
const SPACING: Duration = Duration::from_secs(120);
/// After one survey: so many Events, and none that would begin later than this.
const MAX_AT_ONCE: usize = 200;
const ROUND: Duration = Duration::from_secs(3);
/// A tunnel that is this many seconds old has brought its host's report.
const REPORT_SECONDS: i64 = 60;

/// By host and id, whether the end of a break-glass has its Event too.
type WrittenEvents = BTreeMap<String, BTreeMap<u32, bool>>;

#[derive(Default)]
pub struct BreakGlassEvents {
    written: WrittenEvents,
    /// What the ConfigMap holds. `None` until it has been read.
    stored: Option<WrittenEvents>,
    /// By host, when its Events so far will have been earned back.
    paid_at: HashMap<String, Instant>,
}

struct DueEvent<'p> {
    presence: &'p Presence,
    record: &'p BreakGlass,
    is_end: bool,
}

impl BreakGlassEvents {
    /// `hosts` are those that should be there, and `present` what the replicas list.
    pub async fn follow<'p>(
        &mut self,
        api: &Api,
        hosts: &HashSet<String>,
        present: impl Iterator<Item = &'p Presence>,
    ) -> Result<()> {
        let key = kinds::CONFIG_MAP.within(names::SYSTEM_NAMESPACE, names::BREAK_GLASS_EVENTS);
        if self.stored.is_none() {
            let stored = api.get::<ConfigMap>(&key).await?.unwrap_or_default();
            let parsed = serde_json::from_str(config_text(&stored, DATA_KEY).unwrap_or("{}"));
            self.written = parsed.inspect_err(|_| warn!("{key} is damaged, so Events may repeat")).unwrap_or_default();
            self.stored = Some(self.written.clone());
        }
        let due = self.due(hosts, present, Instant::now());
        let outcome = self.write(api, due).await;
        if self.stored.as_ref() != Some(&self.written) {
            let data = text_map([(DATA_KEY, &serde_json::to_string(&self.written)?)]);
            api.write(Verb::Apply, &key, &key.object(&ConfigMap { data, ..Default::default() })).await?;
            self.stored = Some(self.written.clone());
        }
        outcome
    }

    async fn write(&mut self, api: &Api, due: Vec<DueEvent<'_>>) -> Result<()> {
        let has_room = due.is_empty() || serde_json::to_string(&self.written)?.len() < MAX_STORED_BYTES;
        ensure!(has_room, "hosts report too many");
        let started = Instant::now();
        for event in due.iter().take_while(|_| started.elapsed() < ROUND) {
            let change = if event.is_end { HostChange::BreakGlassEnded } else { HostChange::BreakGlassStarted };
            change.write(api, &[&event.presence.host], &event.detail(), event.id()).await?;
            self.note(event, Instant::now());
        }
        Ok(())
    }

    /// Also forgets what no host will report again.
    fn due<'p>(
        &mut self,
        hosts: &HashSet<String>,
        present: impl Iterator<Item = &'p Presence>,
        now: Instant,
    ) -> Vec<DueEvent<'p>> {
        self.written.retain(|host, _| hosts.contains(host));
        self.paid_at.retain(|_, paid_at| *paid_at > now);
        // A host's own credential beats another client that gives its name, and a newer tunnel beats a dead one.
        let mut present = Vec::from_iter(present.filter(|presence| hosts.contains(&presence.host)));
        present.sort_by_key(|presence| (presence.agent.is_some(), presence.since));
        let speakers = BTreeMap::from_iter(present.into_iter().map(|presence| (&presence.host, presence)));

        let mut due = Vec::new();
        for (host, presence) in speakers {
            let records = &presence.break_glass[..presence.break_glass.len().min(BreakGlass::MAX_LISTED)];
            if records.is_empty() && presence.last_heard > presence.since + REPORT_SECONDS {
                self.written.remove(host);
            }
            // A report that is short of room leaves some out for a while.
            if let Some(written) = self.written.get_mut(host).filter(|it| it.len() > 2 * BreakGlass::MAX_LISTED) {
                written.retain(|id, _| records.iter().any(|record| record.id == *id));
            }
            let steps =
                records.iter().flat_map(|record| [false, true].map(|is_end| DueEvent { presence, record, is_end }));
            let is_due = |event: &DueEvent<'_>| {
                let latest = self.written.get(host).and_then(|written| written.get(&event.record.id)).copied();
                latest < Some(event.is_end) && !(event.is_end && event.record.is_standing())
            };
            let owed = self.paid_at.get(host).map_or(0, |at| (*at - now).as_secs().div_ceil(SPACING.as_secs()));
            due.extend(steps.filter(is_due).take(u64::from(BURST).saturating_sub(owed) as usize));
            due.truncate(MAX_AT_ONCE);
        }
        due
    }

    fn note(&mut self, DueEvent { presence, record, is_end }: &DueEvent<'_>, now: Instant) {
        self.written.entry(presence.host.clone()).or_default().insert(record.id, *is_end);
        *self.paid_at.entry(presence.host.clone()).or_insert(now) += SPACING;
    }
}

impl DueEvent<'_> {
    fn id(&self) -> u128 {
        let hash = blake3::hash(format!("{} {}", self.presence.host, self.record.id).as_bytes());
        u128::from_le_bytes(hash.as_bytes().as_chunks().0[0])
    }

    fn detail(&self) -> String {
        let BreakGlass { opening, by, began, seconds, end, .. } = self.record;
        let began = Timestamp::from_second((*began).into()).unwrap_or_default();
        let (by, duration) = (BreakGlass::user(by), SignedDuration::from_secs((*seconds).into()));
        let outcome = match end.as_ref().filter(|_| self.is_end) {
            None => String::new(),
            Some(BreakGlassEnd::Expired) => "; its time was up".to_owned(),
            Some(BreakGlassEnd::By(user)) => format!("; ended by {}", BreakGlass::user(user)),
            Some(BreakGlassEnd::Replaced) => "; opened anew".to_owned(),
            Some(BreakGlassEnd::InDoubt) => "; a boot left its time in doubt".to_owned(),
        };
        let source = if self.presence.agent.is_some() { "the host" } else { "a client with a shared identity" };
        format!("{opening}, opened by {by} at {began} for {duration:#}{outcome}; so {source} says")
    }
}

#[cfg(test)]
mod tests {
    use serval_report::Opening;

    use super::*;

    /// The tunnel of `db-1`, with the ids of its break-glasses and whether each has ended.
    fn reporting(records: impl IntoIterator<Item = (u32, bool)>) -> Presence {
        let record = |(id, has_ended): (u32, bool)| BreakGlass {
            id,
            opening: Opening::default(),
            by: "al\u{1b}ice".into(),
            began: 0,
            seconds: 1800,
            end: has_ended.then_some(BreakGlassEnd::Expired),
        };
        let break_glass = records.into_iter().map(record).collect();
        Presence { host: "db-1".into(), agent: Some(1), break_glass, ..Presence::default() }
    }

    /// The ids of the Events that one survey leads to, and whether each is of an end.
    fn survey(events: &mut BreakGlassEvents, present: &[Presence], now: Instant) -> Vec<(u32, bool)> {
        let due = events.due(&["db-1".to_owned()].into(), present.iter(), now);
        due.iter().inspect(|event| events.note(event, now)).map(|event| (event.record.id, event.is_end)).collect()
    }

    #[test]
    fn each_start_and_each_end_gets_one_event_also_after_a_restart() {
        let written = serde_json::from_str(include_str!("../../tests/data/written-1.json")).unwrap();
        let (mut events, now) = (BreakGlassEvents { written, ..BreakGlassEvents::default() }, Instant::now());
        let report = [reporting([(7, true), (8, true), (9, true), (10, false)])];
        assert_eq!(survey(&mut events, &report, now), [(8, true), (9, false), (9, true), (10, false)]);
        // The host is offline, and then its new tunnel has yet to bring a report.
        for present in [&[][..], &[reporting([])], &report] {
            assert_eq!(survey(&mut events, present, now), []);
        }
        survey(&mut events, &[Presence { last_heard: REPORT_SECONDS + 1, ..reporting([]) }], now);
        assert_eq!(events.written, WrittenEvents::new());
    }

    #[test]
    fn a_host_that_lies_causes_few_events_and_none_for_another() {
        let (mut events, start, mut count) = (BreakGlassEvents::default(), Instant::now(), 0);
        for round in 0..=360 {
            let invented = [reporting((0..64).map(|number| (64 * round + number, true)))];
            count += survey(&mut events, &invented, start + Duration::from_secs(10) * round).len();
            assert!(events.written["db-1"].len() <= 3 * BreakGlass::MAX_LISTED);
        }
        assert_eq!(count, 32 + 30, "in an hour");

        let (impostor, stranger) =
            (Presence { agent: None, since: 9, ..reporting([(1, true)]) }, reporting([(2, true)]));
        let present = [impostor, Presence { host: "unknown".into(), ..stranger }, reporting([(3, false)])];
        assert_eq!(survey(&mut BreakGlassEvents::default(), &present, start), [(3, false)]);
        let event = DueEvent { presence: &present[0], record: &present[0].break_glass[0], is_end: true };
        let detail = "everything, opened by al?ice at 1970-01-01T00:00:00Z for 30m; its time was up; so a client with";
        assert!(event.detail().starts_with(detail), "{}", event.detail());
    }
}
