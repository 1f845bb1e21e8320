//! The policy that Felix may be given: from the tunnel, or from the copy on disk, but never older than its firewall.

mod concerns;
mod feed;
mod file;
mod keeper;
mod kept;
mod marker;
mod view;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use feed::Feed;
pub use feed::Wanted;
use keeper::{Changed, Content};
pub use keeper::{Condition, Findings, Keeper};
use marker::{Marker, Served};
use serval_explain::Additions;
use serval_protocol::Entry;
use serval_relay::{Hub, LocalAudience, Report, Standing};
use tokio::sync::{Notify, watch};
use tracing::{info, warn};
pub use view::{Endpoint, Pool, View};

use crate::{api, failsafes::Essentials, machine, state::State};

/// The stored copy's name in the state folder.
pub const FILE: &str = "policy";

/// The stored copy, and when it was written. `None` if there is none.
pub fn stored(state: &State, host: &str) -> Result<Option<(View, i64)>> {
    let Some(stored) = file::read(&state.path(FILE))?.map(|stored| stored.of_host(host)).transpose()? else {
        return Ok(None);
    };
    Ok(View::of_entries(stored.entries.into_values()).map(|view| (view.keeping(stored.kept), stored.written)))
}

/// The name that a sound stored copy was written under.
pub fn owner(state: &State) -> Option<String> {
    Some(file::read(&state.path(FILE)).ok()??.host)
}

/// What the agent adds for Felix. A change to the host's endpoints or policies makes a new one.
#[derive(Debug, Default, PartialEq)]
pub struct Rules {
    /// Inbound and outbound, in Felix's spelling.
    pub failsafes: [String; 2],
    /// `None` for a host that has no HostEndpoint.
    pub additions: Option<Additions>,
}

pub struct Policy {
    pub host: String,
    standing: watch::Sender<Standing>,
    progress: Mutex<Progress>,
    wanted: Mutex<Wanted>,
    condition: Mutex<Condition>,
    /// For the keeper.
    look_due: Notify,
    findings: watch::Sender<Findings>,
}

#[derive(Default)]
struct Progress {
    /// What Felix's store is made from, and the uptime at its last change.
    latest: Option<(View, Duration)>,
    /// The gateway's view. It is ahead of that one while it has no endpoint for the host.
    streamed: Option<View>,
    rules: Arc<Rules>,
    is_orphan: bool,
    /// The stored copy says that the host's last endpoint is gone, and no gateway has said otherwise yet.
    was_orphan: bool,
    /// Since the keeper last looked.
    changed: Changed,
    /// How often the keeper has been asked to look at once.
    requests: u64,
    /// What Felix may hold from an earlier agent. The store is withheld until it is known to be no older.
    floor: Option<Served>,
    marker: Option<Marker>,
    /// Whether a Felix has connected in this boot. Until then the firewall has nothing to go back from.
    has_served: bool,
    has_tunnel: bool,
    /// How many have come into sync.
    tunnels: u64,
    /// The store is the copy from disk, and no gateway has confirmed it yet.
    is_unconfirmed: bool,
    /// Why the copy on disk was not taken.
    damage: Option<String>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn new_stamp() -> String {
    format!("{:016x}", rand::random::<u64>())
}

impl Policy {
    pub fn new(state: &State, host: &str) -> Self {
        let opened = state.open_runtime().and_then(|folder| Marker::open(&folder.join(marker::FILE)));
        let (marker, floor) = match opened {
            Ok((marker, served)) => (Some(marker), served),
            Err(error) => {
                warn!("{error:#}; nothing shows what Felix holds, so it gets only what a gateway confirms");
                let unknown = serval_protocol::content::Digest(Default::default());
                (
                    None,
                    Some(Served {
                        digest: unknown,
                        evidence: Default::default(),
                        changed: machine::uptime(),
                        has_endpoint: false,
                    }),
                )
            }
        };
        let progress = Progress { floor, marker, has_served: floor.is_some(), ..Progress::default() };
        Self {
            host: host.to_owned(),
            standing: watch::Sender::new(if floor.is_some() { Standing::Withheld } else { Standing::Unknown }),
            progress: Mutex::new(progress),
            condition: Mutex::default(),
            wanted: Mutex::new(Wanted { host: host.to_owned(), stamp: new_stamp(), ..Wanted::default() }),
            look_due: Notify::new(),
            findings: watch::Sender::default(),
        }
    }

    /// Starts `hub` from the copy on disk, if there is a sound one. The hub must pass its reports to [`Self::record`].
    pub async fn restore(self: &Arc<Self>, state: &State, hub: &mut Hub<LocalAudience>) -> Keeper {
        if let Some(served) = self.noted() {
            hub.publisher.succeed(served.digest, served.evidence);
        }
        let path = state.path(FILE);
        let mut stored = file::read(&path).and_then(|found| found.map(|stored| stored.of_host(&self.host)).transpose());
        let kept = stored.iter_mut().flatten().flat_map(|stored| std::mem::take(&mut stored.kept)).collect();
        hub.set_editor(Feed::new(self.clone(), state.clone(), kept));
        let restored = match stored {
            Ok(Some(stored)) => self.restore_from(stored, hub).await,
            other => other.map(drop),
        };
        if let Err(error) = restored {
            self.progress().damage = Some(format!("the stored copy {} is unusable: {error:#}", path.display()));
            warn!("{}", self.why_none());
        }
        let progress = self.progress();
        Keeper::new(
            self.clone(),
            path,
            progress.latest.as_ref().map(|(view, _)| Content::of(view, progress.was_orphan)),
        )
    }

    /// What an earlier agent gave Felix in this boot, by its own note.
    fn noted(&self) -> Option<Served> {
        let progress = self.progress();
        progress.floor.filter(|_| progress.marker.is_some())
    }

    async fn restore_from(&self, stored: file::Stored, hub: &mut Hub<LocalAudience>) -> Result<()> {
        // The clock can be far off at boot. A copy that is taken for newer than it is only makes the agent warier.
        let by_clock = Duration::from_secs(api::now().saturating_sub(stored.written).max(0) as u64);
        let floor = self.progress().floor;
        let changed = floor.map_or(machine::uptime().saturating_sub(by_clock), |floor| floor.changed);
        let age = machine::uptime().saturating_sub(changed);
        let keys = stored.entries.len();
        if let (None, Some((digest, evidence))) = (self.noted(), stored.dating) {
            hub.publisher.succeed(digest, evidence);
        }
        hub.restore(stored.entries.into_values(), Instant::now().checked_sub(age).unwrap_or_else(Instant::now)).await;
        let (view, _) =
            self.progress().latest.take().context("its policy keys are in another format than Felix last got")?;
        self.condition().written = Some(stored.written);

        let mut progress = self.progress();
        progress.latest = Some((view, changed));
        (progress.is_unconfirmed, progress.was_orphan) = (true, stored.is_orphan);
        let written = api::date(stored.written);
        if floor.is_none() || progress.has_reached_floor(None) {
            self.release(&mut progress);
            info!(keys, written, "serving the stored copy, which is stale until a gateway confirms it");
        } else {
            info!(keys, written, "the stored copy is older than what Felix has, so Felix keeps its rules");
        }
        Ok(())
    }

    /// Takes the reports of the hub for Felix.
    pub fn record(&self, report: Report<'_>) {
        let mut progress = self.progress();
        let had_tunnel = progress.has_tunnel;
        match report {
            Report::InSync { contact } => {
                progress.has_tunnel = true;
                progress.tunnels += u64::from(!had_tunnel);
                progress.is_unconfirmed &= contact.is_none();
                progress.was_orphan &= contact.is_none();
                let contact = contact.map(|contact| machine::uptime().saturating_sub(contact.elapsed()));
                if progress.has_reached_floor(contact) {
                    self.release(&mut progress);
                }
            }
            Report::Lost(_) => progress.has_tunnel = false,
            _ => {}
        }
        if progress.has_tunnel != had_tunnel {
            self.look_due.notify_one();
        }
    }

    /// To be called before Felix can be sent anything of `basis`. With no `changes`, any key may have changed.
    fn advance(&self, streamed: View, basis: &View, changes: Option<&[Entry]>, is_orphan: bool, rules: &Arc<Rules>) {
        let mut progress = self.progress();
        let keys = |entries: &[Entry]| Vec::from_iter(entries.iter().map(|entry| Box::from(entry.key())));
        let was_kept = progress.latest.as_ref().map(|(view, _)| keys(&view.kept));
        let is_kept = keys(&basis.kept);
        let has_moved = changes.is_none_or(|changes| !changes.is_empty()) || was_kept.as_ref() != Some(&is_kept);
        if was_kept.as_ref() != Some(&is_kept) {
            // Felix sees no change in these, but they have left the stream.
            progress.changed.add(Some(is_kept.into_iter()));
        }
        progress.changed.add(changes.map(|changes| keys(changes).into_iter()));
        if std::mem::replace(&mut progress.is_orphan, is_orphan) != is_orphan {
            self.look_due.notify_one();
        }
        (progress.streamed, progress.rules) = (Some(streamed), rules.clone());
        if has_moved {
            progress.latest = Some((basis.clone(), machine::uptime()));
            progress.note();
        }
    }

    /// What Felix may be given now, how that differs from the last call's, and whether the host's last endpoint is gone.
    fn take_changes(&self) -> Option<(View, Changed, bool)> {
        let mut progress = self.progress();
        let view = progress.view()?;
        Some((
            view,
            std::mem::replace(&mut progress.changed, Changed::none()),
            progress.is_orphan || progress.was_orphan,
        ))
    }

    /// Has the keeper look at once, and returns what it found.
    pub async fn store_now(&self) -> Findings {
        let request = {
            let mut progress = self.progress();
            progress.requests += 1;
            progress.requests
        };
        self.look_due.notify_one();
        self.findings().wait_for(|found| found.request >= request).await.map(|found| *found).unwrap_or_default()
    }

    pub fn findings(&self) -> watch::Receiver<Findings> {
        self.findings.subscribe()
    }

    pub fn wanted(&self) -> Wanted {
        lock(&self.wanted).clone()
    }

    /// Returns whether that is a change. Felix gets this and the next two once the hub has been told to edit.
    pub fn set_essentials(&self, essentials: Essentials) -> bool {
        std::mem::replace(&mut lock(&self.wanted).essentials, essentials.clone()) != essentials
    }

    pub fn restamp(&self) {
        lock(&self.wanted).stamp = new_stamp();
    }

    fn release(&self, progress: &mut Progress) {
        progress.floor = None;
        progress.note();
        self.standing.send_replace(Standing::NotOlder);
    }

    /// To be called before a Felix is sent anything.
    pub fn felix_connected(&self, name: &str) {
        // Felix's own name decides which endpoints it programs, and that need not be the agent's.
        name.clone_into(&mut lock(&self.wanted).host);
        let mut progress = self.progress();
        progress.has_served = true;
        progress.note();
    }

    /// From here on the firewall comes from this store, so a Felix that restarts need not wait for a fresher one.
    pub fn felix_in_sync(&self) {
        self.standing.send_replace(Standing::NotOlder);
    }

    pub fn standing(&self) -> watch::Receiver<Standing> {
        self.standing.subscribe()
    }

    /// What Felix may be given now.
    pub fn view(&self) -> Option<View> {
        self.progress().view()
    }

    /// What the gateway has sent, for what it says to the agent itself.
    pub fn streamed(&self) -> Option<View> {
        self.progress().streamed.clone()
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.progress().rules.clone()
    }

    /// Whether the host's last HostEndpoint is gone, so that it keeps the rules that it had.
    pub fn is_orphan(&self) -> bool {
        let progress = self.progress();
        progress.is_orphan || progress.was_orphan
    }

    /// Why there is no [`Self::view`], and what that means for the host.
    pub fn why_none(&self) -> String {
        let progress = self.progress();
        let cause = match (&progress.latest, &progress.damage) {
            (Some(_), _) if progress.would_open() => "the host's last HostEndpoint is gone",
            (Some(_), _) => "what the agent has may be older than the firewall",
            (None, Some(damage)) => damage,
            (None, None) => "there is no stored copy",
        };
        match progress.floor.is_some() && progress.marker.is_some() {
            true => format!("{cause}; the host keeps its rules until a gateway gives current policy"),
            false => format!("{cause}; the host is unprotected until a gateway answers, unless it has older rules"),
        }
    }

    pub fn has_tunnel(&self) -> bool {
        self.progress().has_tunnel
    }

    /// The number of the tunnel that is in sync, if there is one.
    pub fn tunnel(&self) -> Option<u64> {
        let progress = self.progress();
        progress.has_tunnel.then_some(progress.tunnels)
    }

    /// Whether Felix is given the copy from disk, which no gateway has confirmed yet.
    pub fn is_unconfirmed(&self) -> bool {
        let progress = self.progress();
        progress.is_unconfirmed && progress.floor.is_none()
    }

    pub fn condition(&self) -> MutexGuard<'_, Condition> {
        lock(&self.condition)
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        lock(&self.progress)
    }
}

impl Progress {
    fn view(&self) -> Option<View> {
        self.latest.as_ref().filter(|_| self.floor.is_none()).map(|(view, _)| view.clone())
    }

    /// Whether the firewall has an endpoint that the gateway's view lacks. The agent's own is then older, or has none.
    fn would_open(&self) -> bool {
        self.is_orphan || self.rules.additions.is_none() && self.floor.is_some_and(|floor| floor.has_endpoint)
    }

    /// `contact` is the uptime at which the store is last known to have matched Typha's. There is one only once the
    /// publisher has taken a view, which it checks against the floor's evidence. The time matters where there is none.
    fn has_reached_floor(&self, contact: Option<Duration>) -> bool {
        let (Some(floor), Some((view, _))) = (self.floor, &self.latest) else { return false };
        view.digest == floor.digest || contact.is_some_and(|contact| contact >= floor.changed) && !self.would_open()
    }

    fn note(&self) {
        if let (Some(marker), Some((view, changed)), None, true) =
            (&self.marker, &self.latest, self.floor, self.has_served)
            && let Err(error) = marker.record(Served {
                digest: view.digest,
                evidence: view.evidence,
                changed: *changed,
                has_endpoint: self.rules.additions.is_some(),
            })
        {
            warn!(%error, "cannot note what Felix was given");
        }
    }
}
