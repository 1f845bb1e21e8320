//! The policy that Felix may be given: from the tunnel, or from the copy on disk, but never older than its firewall.

mod file;
mod keeper;
mod marker;
mod view;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
pub use keeper::{Condition, Keeper};
use marker::{Marker, Served};
use serval_protocol::Entry;
use serval_relay::{Hub, LocalAudience, Report, Standing};
use tokio::sync::{Notify, watch};
use tracing::{info, warn};
pub use view::{Endpoint, Pool, View};

use crate::{api, machine, state::State};

/// The stored copy's name in the state folder.
pub const FILE: &str = "policy";

/// The stored copy, and when it was written. `None` if there is none.
pub fn stored(state: &State, host: &str) -> Result<Option<(Vec<Entry>, i64)>> {
    Ok(file::read(&state.path(FILE), host)?.map(|stored| (stored.entries, stored.written)))
}

pub struct Policy {
    host: String,
    standing: watch::Sender<Standing>,
    progress: Mutex<Progress>,
    condition: Mutex<Condition>,
    tunnel_changed: Notify,
}

struct Progress {
    /// The store, and the uptime at its last change.
    latest: Option<(View, Duration)>,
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

impl Policy {
    pub fn new(state: &State, host: &str) -> Self {
        let opened = state.open_runtime().and_then(|folder| Marker::open(&folder.join(marker::FILE)));
        let (marker, floor) = match opened {
            Ok((marker, served)) => (Some(marker), served),
            Err(error) => {
                warn!("{error:#}; nothing shows what Felix holds, so it gets only what a gateway confirms");
                let unknown = serval_protocol::content::Digest(Default::default());
                (None, Some(Served { digest: unknown, evidence: Default::default(), changed: machine::uptime() }))
            }
        };
        let progress = Progress {
            latest: None,
            floor,
            marker,
            has_served: floor.is_some(),
            has_tunnel: false,
            tunnels: 0,
            is_unconfirmed: false,
            damage: None,
        };
        Self {
            host: host.to_owned(),
            standing: watch::Sender::new(if floor.is_some() { Standing::Withheld } else { Standing::Unknown }),
            progress: Mutex::new(progress),
            condition: Mutex::default(),
            tunnel_changed: Notify::new(),
        }
    }

    /// Starts `hub` from the copy on disk, if there is a sound one. The hub must pass its reports to [`Self::record`].
    pub async fn restore(self: &Arc<Self>, state: &State, hub: &mut Hub<LocalAudience>) -> Keeper {
        if let Some(served) = self.noted() {
            hub.publisher.succeed(served.digest, served.evidence);
        }
        let path = state.path(FILE);
        let restored = match file::read(&path, &self.host) {
            Ok(Some(stored)) => self.restore_from(stored, hub).await,
            other => other.map(drop),
        };
        if let Err(error) = restored {
            self.progress().damage = Some(format!("the stored copy {} is unusable: {error:#}", path.display()));
            warn!("{}", self.why_none());
        }
        Keeper::new(self.clone(), path, View::of(&hub.publisher).as_ref())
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
        hub.restore(stored.entries, Instant::now().checked_sub(age).unwrap_or_else(Instant::now)).await;
        let view = View::of(&hub.publisher).context("its policy keys are in another format than Felix last got")?;
        self.condition().written = Some(stored.written);

        let mut progress = self.progress();
        progress.latest = Some((view, changed));
        progress.is_unconfirmed = true;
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
            Report::Changed(publisher, _) => {
                progress.latest = View::of(publisher).map(|view| (view, machine::uptime()));
                progress.note();
            }
            Report::InSync { contact } => {
                progress.has_tunnel = true;
                progress.tunnels += u64::from(!had_tunnel);
                progress.is_unconfirmed &= contact.is_none();
                let contact = contact.map(|contact| machine::uptime().saturating_sub(contact.elapsed()));
                if progress.has_reached_floor(contact) {
                    self.release(&mut progress);
                }
            }
            Report::Lost(_) => progress.has_tunnel = false,
            _ => {}
        }
        if progress.has_tunnel != had_tunnel {
            self.tunnel_changed.notify_one();
        }
    }

    fn release(&self, progress: &mut Progress) {
        progress.floor = None;
        progress.note();
        self.standing.send_replace(Standing::NotOlder);
    }

    /// To be called before a Felix is sent anything.
    pub fn felix_connected(&self) {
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
        let progress = self.progress();
        progress.latest.as_ref().filter(|_| progress.floor.is_none()).map(|(view, _)| view.clone())
    }

    /// Why there is no [`Self::view`], and what that means for the host.
    pub fn why_none(&self) -> String {
        let progress = self.progress();
        let cause = match (&progress.latest, &progress.damage) {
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
        self.condition.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress {
    /// `contact` is the uptime at which the store is last known to have matched Typha's. There is one only once the
    /// publisher has taken a view, which it checks against the floor's evidence. The time matters where there is none.
    fn has_reached_floor(&self, contact: Option<Duration>) -> bool {
        let (Some(floor), Some((view, _))) = (self.floor, &self.latest) else { return false };
        view.digest == floor.digest || contact.is_some_and(|contact| contact >= floor.changed)
    }

    fn note(&self) {
        if let (Some(marker), Some((view, changed)), None, true) =
            (&self.marker, &self.latest, self.floor, self.has_served)
            && let Err(error) =
                marker.record(Served { digest: view.digest, evidence: view.evidence, changed: *changed })
        {
            warn!(%error, "cannot note what Felix was given");
        }
    }
}
