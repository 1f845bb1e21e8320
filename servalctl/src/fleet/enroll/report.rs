//! What `enroll` prints. Standard output has only join strings, or JSON.

use std::io::Write;

use anyhow::{Context, Error, Result, bail};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use serval_cli::printable;
use serval_enrollment::JoinString;
use serval_fleet::events::HostChange;

use super::{endpoint::EndpointChange, identity::Credential};
use crate::{
    fleet::list::{self, GivenHost},
    output::{OutputFormat, list, print},
    table,
};

pub struct Enrolled {
    pub host: String,
    pub credential: Credential,
    /// `None` for a host that had joined, and was left alone.
    pub join: Option<JoinString>,
    pub step: EndpointChange,
}

pub struct EnrollReport {
    format: OutputFormat,
    /// How many hosts the list has. `None` for a single host.
    total: Option<usize>,
    done: Vec<Value>,
}

pub fn print_as_read(hosts: &[GivenHost], format: OutputFormat) -> Result<()> {
    format.show(&json!({"hosts": hosts}), || table::of(list::COLUMNS, hosts.iter().map(GivenHost::cells)))
}

/// Fails if any host's endpoint differs from what was given, and says how each does.
pub fn refuse_differences(hosts: &[GivenHost], steps: &[EndpointChange], format: OutputFormat) -> Result<()> {
    let differing =
        Vec::from_iter(hosts.iter().zip(steps).filter(|(_, step)| matches!(step, EndpointChange::Update { .. })));
    let describe = |(host, step): &(&GivenHost, &EndpointChange)| {
        let name = list(step.endpoint().map(|endpoint| &endpoint.name));
        printable(&format!("{}: the HostEndpoint {name} differs ({})", host.place(), list(step.differences())))
    };
    let error = match &differing[..] {
        [] => return Ok(()),
        [only] => format!("{}; --update applies that", describe(only)),
        several => {
            for one in several {
                eprintln!("{}", describe(one));
            }
            format!("the HostEndpoints of {} hosts differ; --update applies the changes above", several.len())
        }
    };
    if format.json {
        let entry = |(host, step): &(&GivenHost, &EndpointChange)| json!({"host": host.name, "changed": false, "endpoint": endpoint(step, "differs")});
        print(&table::json(&json!({"hosts": Vec::from_iter(differing.iter().map(entry)), "error": error})))?;
    }
    bail!(error)
}

/// `if_different` is the outcome for an endpoint that is not as given.
fn endpoint(step: &EndpointChange, if_different: &str) -> Value {
    let outcome = match step {
        EndpointChange::None => return Value::Null,
        EndpointChange::Create(_) => "created",
        EndpointChange::Keep(_) => "unchanged",
        EndpointChange::Update { .. } => if_different,
    };
    json!({"name": step.endpoint().map(|it| &it.name), "outcome": outcome, "differences": step.differences()})
}

impl Enrolled {
    /// What has really changed, each with the detail for its Event. A new join string is no change to the host.
    pub fn events(&self) -> impl Iterator<Item = (HostChange, &'static str)> + use<> {
        let identity = match self.credential {
            Credential::Created => Some((HostChange::Enrolled, "")),
            Credential::Replaced => Some((HostChange::Enrolled, "with a new credential")),
            Credential::Kept => None,
        };
        let is_open = match &self.step {
            EndpointChange::Update { stored, wanted } => {
                Some(wanted.has_allow_profile()).filter(|is_open| *is_open != stored.has_allow_profile())
            }
            EndpointChange::Create(new) if self.credential != Credential::Created => Some(new.has_allow_profile()),
            _ => None,
        };
        let firewall = is_open.map(|is_open| (if is_open { HostChange::Opened } else { HostChange::Closed }, ""));
        identity.into_iter().chain(firewall)
    }

    fn summary(&self) -> String {
        let endpoint = match &self.step {
            EndpointChange::None => "made no HostEndpoint, and left any that it has as it is".to_owned(),
            EndpointChange::Create(new) => {
                let interface =
                    if new.covers_all_interfaces() { "every interface".into() } else { list(&new.interface) };
                let effect = match (new.has_allow_profile(), new.is_router()) {
                    (true, _) => "allows whatever no policy selects",
                    (false, true) => "drops whatever no policy allows, except what it forwards",
                    (false, false) => "drops whatever no policy allows, forwarded traffic included",
                };
                format!("its new HostEndpoint covers {interface} and {effect}")
            }
            EndpointChange::Keep(stored) => format!("its HostEndpoint {} is as given", stored.name),
            EndpointChange::Update { stored, .. } => {
                format!("changed its HostEndpoint {} ({})", stored.name, list(self.step.differences()))
            }
        };
        let replaced = "; it has a new credential, and the old one ends when it joins";
        printable(&(endpoint + if self.credential == Credential::Replaced { replaced } else { "" }))
    }
}

impl EnrollReport {
    pub fn new(format: OutputFormat, total: Option<usize>) -> Self {
        Self { format, total, done: Vec::new() }
    }

    pub fn add(&mut self, enrolled: Enrolled) -> Result<()> {
        let Enrolled { host, credential, join, step } = &enrolled;
        let until = join.as_ref().map(|join| Timestamp::from_second(join.expires)).transpose()?;
        let (number, summary) = (self.done.len() + 1, enrolled.summary());
        match (self.total, until) {
            (Some(total), Some(until)) => eprintln!("[{number}/{total}] {host}: {summary}; join before {until}"),
            (Some(total), None) => eprintln!("[{number}/{total}] {host}: has joined already; {summary}"),
            (None, Some(until)) if !self.format.json => {
                eprintln!(
                    "Enrolled {host}: {summary}.\nOn that host, before {until}, give this to `serval-agent join`:"
                )
            }
            (None, Some(_)) => {}
            (None, None) => eprintln!("{host} has joined already, and {summary}."),
        }
        if let Some(join) = join.as_ref().filter(|_| !self.format.json) {
            let line = if self.total.is_some() { format!("{host},{join}") } else { join.to_string() };
            writeln!(std::io::stdout(), "{line}").context("cannot write the join string to standard output")?;
        }
        self.done.push(json!({
            "host": host,
            "changed": join.is_some() || step.writes(),
            "credential": credential,
            "joinString": join.as_ref().filter(|_| self.format.json).map(ToString::to_string),
            "expires": until.map(|until| until.to_string()),
            "endpoint": endpoint(step, "updated"),
        }));
        Ok(())
    }

    pub fn finish(self, failure: Option<Error>) -> Result<()> {
        let done = self.done.len();
        let outcome = self.format.conclude(json!({"hosts": self.done}), failure.map_or(Ok(()), Err));
        match outcome {
            Err(error) if done > 0 => bail!("{error:#}; {done} hosts are enrolled, and the list can be given again"),
            outcome => outcome,
        }
    }
}
