//! A label on one ServiceAccount that the controller keeps rewriting. Typha passes it on as a profile's label.

#![forbid(unsafe_code)]

use std::{fmt, time::Duration};

/// The time between two beacons. Each is an update to every host and every node.
pub const BEACON_INTERVAL: Duration = Duration::from_secs(30);

/// The time between the first two beacons of a run. A restore is followed only from the second.
pub const SECOND_BEACON_AFTER: Duration = Duration::from_secs(10);

/// Both times are in seconds since 1970 by the writer's clock, except that they never fall.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Beacon {
    pub time: u64,
    /// The first beacon of this run. Within a run, the writer vouches that the datastore was not restored.
    pub since: u64,
}

impl Beacon {
    /// The key that holds the labels of the ServiceAccount `serval-beacon` in `serval-system`.
    pub const KEY: &[u8] = b"/calico/v1/policy/profile/ksa.serval-system.serval-beacon/labels";
    /// Every key that changes with it.
    pub const KEYS: [&[u8]; 2] =
        [Self::KEY, b"/calico/resources/v3/projectcalico.org/profiles/ksa.serval-system.serval-beacon"];
    pub const LABEL: &str = "serval/beacon";

    /// Reads the label's value, which [`fmt::Display`] writes.
    pub fn parse(label: &str) -> Option<Self> {
        let (time, since) = label.split_once('-')?;
        Some(Self { time: time.parse().ok()?, since: since.parse().ok()? })
    }

    /// Reads the value of [`Self::KEY`]. It is a JSON object of labels, in which nothing needs escaping.
    pub fn in_labels(labels: &[u8]) -> Option<Self> {
        let mut strings = str::from_utf8(labels).ok()?.split('"');
        strings.find(|name| name.strip_prefix("pcsa.") == Some(Self::LABEL))?;
        Self::parse(strings.nth(1)?)
    }

    /// The first beacon of a run. `latest` is the time of the latest one that the writer knows of.
    pub fn first(latest: Option<u64>, clock: u64) -> Self {
        let time = latest.map_or(clock, |latest| clock.max(latest.saturating_add(1)));
        Self { time, since: time }
    }

    /// The next beacon of this run. It keeps pace with `elapsed` even if the clock has stepped back.
    pub fn next(self, elapsed: Duration, clock: u64) -> Self {
        Self { time: clock.max(self.time.saturating_add(elapsed.as_secs().max(1))), ..self }
    }
}

impl fmt::Display for Beacon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.time, self.since)
    }
}
