//! The flags that describe a group.

use std::time::Duration;

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use serval_fleet::group::{HostGroupSpec, SHORTEST_REMOVAL};
use serval_plan::site;

use crate::{
    fleet::{list, router::RouterFlags},
    output::{self, FieldChange},
};

#[derive(Debug, clap::Args)]
pub struct Bounds {
    /// The ranges in which hosts' addresses must lie.
    #[arg(long, env = "SERVAL_CIDR", required = true, value_delimiter = ',', value_parser = range)]
    cidr: Vec<IpNet>,

    /// Labels for each host's HostEndpoint.
    #[arg(long, env = "SERVAL_LABEL", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = list::free_label)]
    label: Vec<(String, String)>,

    /// What hosts' names must match. A * stands for any characters, and a ? for one [default: *]
    #[arg(long, env = "SERVAL_NAME_PATTERN", value_name = "PATTERN", value_parser = pattern)]
    name_pattern: Option<String>,

    /// How many hosts the group may have [default: 1000]
    #[arg(long, env = "SERVAL_MAX_HOSTS", value_name = "NUMBER", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    max_hosts: Option<u32>,

    /// When the string stops working: a date, a time such as 2027-06-30T12:00:00Z, or a time from now such as 90d.
    #[arg(long, env = "SERVAL_EXPIRES", value_name = "WHEN", value_parser = when)]
    expires: Option<Expiry>,

    /// Remove the identity and the HostEndpoint of a host that has been gone for this long, which is at least 1m.
    #[arg(long, env = "SERVAL_EPHEMERAL", value_name = "DURATION", value_parser = removal)]
    ephemeral: Option<Duration>,

    /// The interface that policy applies to; '*' is all of them [default: *]
    #[arg(long, env = "SERVAL_INTERFACE", value_name = "NAME", value_parser = list::interface)]
    interface: Option<String>,

    /// The profiles of each host's HostEndpoint [default: projectcalico-default-allow]
    #[arg(long, env = "SERVAL_PROFILE", value_name = "NAME", value_delimiter = ',', value_parser = site::name)]
    profile: Vec<String>,

    /// Give hosts no profile, so that they drop whatever no policy allows, forwarded traffic included.
    #[arg(long, env = "SERVAL_DENY", conflicts_with = "profile")]
    deny: bool,

    #[command(flatten)]
    router: RouterFlags,
}

fn range(text: &str) -> Result<IpNet, String> {
    let range: IpNet = text.trim().parse().map_err(|_| "expected a range such as 10.0.0.0/24".to_owned())?;
    if range == range.trunc() { Ok(range) } else { Err(format!("that range starts at {}", range.trunc())) }
}

fn pattern(text: &str) -> Result<String, &'static str> {
    let is_valid =
        (1..=253).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.*?".contains(c));
    is_valid.then(|| text.to_ascii_lowercase()).ok_or("expected up to 253 letters, digits, '-', '.', '*' and '?'")
}

#[derive(Debug, Clone, Copy)]
struct Expiry {
    time: Timestamp,
    is_from_now: bool,
}

fn when(text: &str) -> Result<Expiry, &'static str> {
    let fixed = text.parse().ok().or(format!("{text}T00:00:00Z").parse().ok());
    let from_now = || Timestamp::now().checked_add(humantime::parse_duration(text).ok()?).ok();
    let time = fixed.or_else(from_now).and_then(|time: Timestamp| Timestamp::from_second(time.as_second()).ok());
    let time =
        time.ok_or("expected a date such as 2027-06-30, a time such as 2027-06-30T12:00:00Z, or a span such as 90d")?;
    Ok(Expiry { time, is_from_now: fixed.is_none() })
}

fn removal(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let is_sane = (SHORTEST_REMOVAL..=Duration::from_hours(24 * 365)).contains(&time);
    is_sane
        .then_some(time)
        .ok_or_else(|| "it must be from 1m, in which every healthy host can reconnect, to a year".into())
}

/// As Go writes a duration, which has no days.
fn go_duration(time: Duration) -> String {
    let seconds = time.as_secs();
    let parts = [(seconds / 3600, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')];
    parts.iter().filter(|(count, _)| *count > 0).map(|(count, unit)| format!("{count}{unit}")).collect()
}

impl Bounds {
    /// `spec` with whatever these flags give. A time from now differs at every run, so it counts against a stored one
    /// only if that `is_renewed`.
    pub fn applied_to(&self, spec: HostGroupSpec, is_renewed: bool) -> HostGroupSpec {
        let expires = self.expires.filter(|given| !given.is_from_now || is_renewed || spec.expires.is_none());
        HostGroupSpec {
            cidrs: self.cidr.iter().map(ToString::to_string).collect(),
            name_pattern: self.name_pattern.clone().or(spec.name_pattern),
            max_hosts: self.max_hosts.or(spec.max_hosts),
            expires: expires.map(|given| given.time.to_string()).or(spec.expires),
            remove_after: self.ephemeral.map(go_duration).or(spec.remove_after),
            labels: (!self.label.is_empty()).then(|| self.label.iter().cloned().collect()).or(spec.labels),
            profiles: (self.deny || !self.profile.is_empty()).then(|| self.profile.clone()).or(spec.profiles),
            interface: self.interface.clone().or(spec.interface),
            router: self.router.given().or(spec.router),
        }
    }
}

pub fn differences(stored: &HostGroupSpec, given: &HostGroupSpec) -> Vec<FieldChange> {
    let fields = |spec: &HostGroupSpec| {
        [
            ("cidrs", output::list(std::collections::BTreeSet::from_iter(&spec.cidrs))),
            ("namePattern", spec.name_pattern().to_owned()),
            ("maxHosts", spec.max_hosts().to_string()),
            ("expires", output::list(&spec.expires)),
            ("removeAfter", output::list(spec.remove_after().map(go_duration))),
            ("labels", output::list(spec.labels.iter().flatten().map(|(name, value)| format!("{name}={value}")))),
            ("profiles", output::list(spec.profiles())),
            ("interface", spec.interface().to_owned()),
            ("router", spec.is_router().to_string()),
        ]
    };
    FieldChange::between(fields(stored), fields(given))
}
