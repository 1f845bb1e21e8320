//! Which flows hosts send to the log routes, and how often. The controller writes this, and agents follow it.

use std::{fmt, time::Duration};

/// The interval grows by a step for each thousand hosts, so that about 33 hosts send in a second.
const HOSTS_PER_STEP: u64 = 1000;
const STEP_SECONDS: u64 = 30;
const LONGEST_SECONDS: u64 = 900;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum LoggedFlows {
    Disabled,
    Denied,
    All,
}

/// As a label's value it reads `Denied-30`, or `Denied` for the interval of a small fleet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FlowLogging {
    pub flows: LoggedFlows,
    /// From one batch of a host to its next.
    pub interval: Duration,
}

impl FlowLogging {
    /// On the beacon's ServiceAccount, which reaches every host whatever its identity, and costs it no request.
    pub const LABEL: &str = "serval/flow-logs";

    pub fn for_fleet(flows: LoggedFlows, hosts: u64) -> Self {
        let seconds = hosts.div_ceil(HOSTS_PER_STEP) * STEP_SECONDS;
        Self { flows, interval: Duration::from_secs(seconds.clamp(STEP_SECONDS, LONGEST_SECONDS)) }
    }

    pub fn parse(label: &str) -> Option<Self> {
        let Some((flows, seconds)) = label.split_once('-') else {
            return Some(Self::for_fleet(label.parse().ok()?, 0));
        };
        let interval = Duration::from_secs(seconds.parse::<u64>().ok()?.clamp(1, LONGEST_SECONDS));
        Some(Self { flows: flows.parse().ok()?, interval })
    }
}

impl Default for FlowLogging {
    fn default() -> Self {
        Self::for_fleet(LoggedFlows::Disabled, 0)
    }
}

impl fmt::Display for FlowLogging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.flows, self.interval.as_secs())
    }
}

#[test]
fn a_larger_fleet_sends_less_often_and_a_label_cannot_make_it_send_without_pause() {
    let labels =
        [0, 1000, 1001, 10_000, 100_000].map(|hosts| FlowLogging::for_fleet(LoggedFlows::All, hosts).to_string());
    assert_eq!(labels, ["All-30", "All-30", "All-60", "All-300", "All-900"]);
    let read = |label| FlowLogging::parse(label).map(|logging| logging.to_string());
    assert_eq!(
        ["Denied-300", "Denied", "All-0", "All-9999"].map(|it| read(it).unwrap()),
        ["Denied-300", "Denied-30", "All-1", "All-900"]
    );
    assert_eq!(["", "Some-30", "All-", "All--1"].map(read), [None, None, None, None]);
}
