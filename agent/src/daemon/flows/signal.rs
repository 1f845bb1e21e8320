//! When the host's report follows its newly denied flows. A whole fleet may have such flows at once.

use std::time::{Duration, Instant};

use serval_report::NewlyDenied;

/// Between two changes of the report, unless the second names another policy.
const SPACING: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct DenialSignal {
    reported: NewlyDenied,
    changed: Option<Instant>,
}

impl DenialSignal {
    /// Returns what to report, if that changes now.
    pub fn follow(&mut self, latest: NewlyDenied, now: Instant) -> Option<NewlyDenied> {
        let has_room = self.reported.0.len() <= NewlyDenied::MAX_NAMES;
        let has_new_name = has_room && latest.0.keys().any(|name| !self.reported.0.contains_key(name));
        let is_due = has_new_name || self.changed.is_none_or(|changed| now >= changed + SPACING);
        (is_due && latest != self.reported).then(|| {
            *self = Self { reported: latest.clone(), changed: Some(now) };
            latest
        })
    }
}

#[test]
fn another_policy_is_reported_at_once_and_any_other_change_once_a_minute() {
    let (start, mut signal) = (Instant::now(), DenialSignal::default());
    let mut is_reported = |seconds, latest: &[(&str, u32)]| {
        let latest = NewlyDenied(latest.iter().map(|(name, flows)| (name.to_string(), *flows)).collect());
        signal.follow(latest, start + Duration::from_secs(seconds)).is_some()
    };
    assert!(!is_reported(0, &[]) && is_reported(10, &[("a", 1)]));
    assert!(!is_reported(20, &[("a", 2)]) && is_reported(30, &[("a", 2), ("b", 1)]));
    assert!(!is_reported(80, &[]) && is_reported(90, &[]));
}
