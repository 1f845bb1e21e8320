//! `servalctl quarantine`. It changes one host's part of the list of quarantines, and waits until the hosts enforce that.

mod addresses;
mod confirming;
mod known;
mod owners;

use std::{pin::pin, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use serval_cli::printable;
use serval_explain::suggest;
use serval_fleet::{
    account::{self, ObjectRole},
    events::HostChange,
};
use serval_k8s::{
    api::{Api, ApiFailure},
    kinds,
};
use serval_listing::ListedStream;
use serval_quarantine::{MAX_QUARANTINES, NetworkRole, Quarantine};
use tokio::time::timeout;

use self::{
    addresses::{AddressChoice, AddressFlags, QuarantineTarget, spelled},
    confirming::{OwnIsolation, QuarantineWatch},
    known::KnownFleet,
    owners::{AddressOwners, host_of},
};
use super::{
    events,
    stored_hosts::{self, StoredHost},
    stored_quarantines::StoredQuarantines,
    wait::Confirmations,
};
use crate::{
    cluster::Location,
    output::{OutputFormat, first_of, list},
};

/// For the replicas to say what the hosts have reported. After that, what the cluster has stored is refused first.
const STREAMS_PATIENCE: Duration = Duration::from_millis(500);
/// Of a write, while other commands change the list.
const ATTEMPTS: usize = 32;
/// Of the addresses that are left out, and of the hosts that a failure names. The JSON has all.
const MAX_NAMED: usize = 20;

#[derive(Debug, clap::Args)]
pub struct QuarantineCommand {
    /// The host's name.
    #[arg(value_parser = account::host_name)]
    host: String,

    /// End the quarantine.
    #[arg(long, env = "SERVAL_LIFT")]
    lift: bool,

    #[command(flatten)]
    addresses: AddressFlags,

    /// How long to wait for the connected hosts before failing. The change stays.
    #[arg(long, env = "SERVAL_QUARANTINE_TIMEOUT", value_name = "DURATION", default_value = "30s")]
    #[arg(value_parser = serval_cli::duration)]
    timeout: Duration,

    /// Say what would change, and change nothing.
    #[arg(long, env = "SERVAL_DRY_RUN")]
    dry_run: bool,

    #[command(flatten)]
    format: OutputFormat,

    #[command(flatten)]
    location: Location,
}

/// What has been stored, or in a dry run would be.
struct QuarantineChange {
    /// `None` for a lift.
    choice: Option<AddressChoice>,
    is_changed: bool,
}

impl QuarantineCommand {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let mut result =
            json!({"host": self.host, "quarantined": !self.lift, "dryRun": self.dry_run, "changed": false});
        let outcome = self.carry_out(api, &mut result).await;
        self.format.conclude(result, outcome.map_err(|error| anyhow!(printable(&format!("{error:#}")))))
    }

    async fn carry_out(&self, api: &Api, result: &mut Value) -> Result<()> {
        let mut asking = pin!(known::streams(api, &self.location));
        let (fleet, early) = tokio::join!(KnownFleet::read(api, &self.host), timeout(STREAMS_PATIENCE, &mut asking));
        let fleet = fleet?;
        let mut was_changed = false;
        let streams = match early {
            Ok(streams) => streams,
            Err(_) if self.dry_run || !fleet.hosts.contains_key(&self.host) => asking.await,
            Err(_) => {
                let (first, streams) = tokio::join!(self.store(api, &fleet, None), asking);
                was_changed = first?.is_changed;
                streams
            }
        };
        let mut change = self.store(api, &fleet, streams.as_deref().ok()).await?;
        change.is_changed |= was_changed;
        if let (Some(choice), Err(error)) = (&mut change.choice, &streams) {
            choice.warnings.insert(0, format!("what the hosts have reported is not known: {error:#}"));
        }
        self.tell(&change, result)?;

        let wanted = change.choice.as_ref().map(|choice| &choice.quarantine);
        let confirmed = if self.dry_run { Ok(()) } else { self.confirm(api, &fleet, wanted, result).await };
        let is_routable = |network| !matches!(network, IpNet::V6(it) if it.addr().is_unicast_link_local());
        ensure!(
            wanted.is_none_or(|quarantine| quarantine.refused().any(is_routable)),
            "no address of {} is known, so only its own agent holds it in, and no other host refuses it: run this again \
             with --address",
            self.host
        );
        confirmed
    }

    async fn store(&self, api: &Api, fleet: &KnownFleet, streams: Option<&[ListedStream]>) -> Result<QuarantineChange> {
        for _ in 0..ATTEMPTS {
            let stored = StoredQuarantines::load(api).await?;
            self.check_name(fleet, streams.unwrap_or_default(), &stored)?;
            let choice = (!self.lift).then(|| self.choose(fleet, streams, &stored)).transpose()?;
            let wanted = choice.as_ref().map(|choice| &choice.quarantine);
            let is_changed = wanted != stored.list.of(&self.host);
            if is_changed && !self.dry_run {
                match stored.write(api, &self.host, wanted).await {
                    Err(ApiFailure { code: Some(409), .. }) => continue,
                    Err(ApiFailure { code: Some(404), .. }) if !stored.list.0.is_empty() => continue,
                    written => written.context("cannot write the list of quarantines")?,
                }
                let kind = if self.lift { HostChange::QuarantineLifted } else { HostChange::Quarantined };
                events::record(api, kind, &[&self.host], &wanted.map(summary).unwrap_or_default()).await;
            }
            return Ok(QuarantineChange { choice, is_changed });
        }
        bail!("the list of quarantines keeps changing: run this again")
    }

    fn check_name(&self, fleet: &KnownFleet, streams: &[ListedStream], stored: &StoredQuarantines) -> Result<()> {
        let host = &self.host;
        if stored.list.of(host).is_some() {
            return Ok(());
        }
        ensure!(!fleet.is_node(host), "{host} is a Node of the cluster, and not a host");
        let known = fleet.hosts.keys().map(String::as_str).chain(streams.iter().map(host_of)).chain(stored.hosts());
        let known = Vec::from_iter(known.filter(|name| !fleet.is_node(name)));
        // A stolen host may have been revoked, and its HostEndpoint deleted.
        if known.contains(&&**host) || !self.addresses.address.is_empty() {
            return Ok(());
        }
        let hint = match suggest(host, known.into_iter().map(str::to_owned)) {
            none if none.is_empty() && !self.lift => "; for one that has been removed, give --address".to_owned(),
            candidates => candidates,
        };
        bail!("there is no host {host}{hint}")
    }

    fn choose(
        &self,
        fleet: &KnownFleet,
        streams: Option<&[ListedStream]>,
        stored: &StoredQuarantines,
    ) -> Result<AddressChoice> {
        let (host, others) = (&self.host, Vec::from_iter(stored.list.of_others(&self.host)));
        ensure!(others.len() < MAX_QUARANTINES, "at most {MAX_QUARANTINES} hosts can be quarantined: lift one first");
        let (unknown, since) = (StoredHost::default(), Timestamp::now().as_second().unsigned_abs());
        let own = fleet.hosts.get(host).unwrap_or(&unknown);
        // Whoever has the shared identity can give an enrolled host's name.
        let is_own =
            |stream: &&ListedStream| host_of(stream) == host && (stream.enrolled().is_some() || !own.is_enrolled);
        let target = QuarantineTarget {
            stored: own,
            streams: streams.map(|all| all.iter().filter(is_own).collect()),
            earlier: stored.list.of(host).cloned().unwrap_or(Quarantine { since, ..Quarantine::default() }),
            taken_room: others.iter().map(|quarantine| quarantine.networks.len()).sum(),
        };
        let counts = |name: &str| name != host && stored.list.of(name).is_none();
        let owners = AddressOwners::new(&fleet.nodes, &fleet.hosts, streams.unwrap_or_default(), counts);
        let mut choice = AddressChoice::new(&self.addresses, &target, &owners)?;
        if !fleet.hosts.contains_key(host) && target.streams.as_ref().is_some_and(Vec::is_empty) {
            choice.warnings.push("the cluster has no host of that name, so only the addresses count".to_owned());
        }
        Ok(choice)
    }

    fn tell(&self, change: &QuarantineChange, result: &mut Value) -> Result<()> {
        let host = &self.host;
        result["changed"] = change.is_changed.into();
        self.format.say(&match (self.lift, change.is_changed, self.dry_run) {
            (false, true, false) => format!("Quarantined {host}."),
            (false, true, true) => format!("Would quarantine {host}."),
            (false, false, _) => format!("{host} is quarantined already."),
            (true, true, false) => format!("Lifted the quarantine of {host}."),
            (true, true, true) => format!("Would lift the quarantine of {host}."),
            (true, false, _) => format!("{host} is not quarantined."),
        })?;
        let Some(AddressChoice { quarantine, left_out, warnings }) = &change.choice else { return Ok(()) };
        let refused = || quarantine.networks.iter().filter(|(_, role)| role.is_refused());
        let of_refused =
            |(network, role): (&_, &NetworkRole)| json!({"address": spelled(*network), "source": role.to_string()});
        result["refused"] = refused().map(of_refused).collect();
        result["leftOut"] = left_out.iter().map(|(address, why)| json!({"address": address, "reason": why})).collect();
        result["sshFrom"] = quarantine.ssh().map(|(source, _)| spelled(source)).collect();
        result["warnings"] = json!(warnings);

        let each = refused().map(|(network, role)| format!("{} ({role})", spelled(*network)));
        self.format.say(&format!("Refused by the other hosts: {}.", list(each)))?;
        for (address, reason) in left_out.iter().take(MAX_NAMED) {
            self.format.say(&format!("Left out: {address}: {reason}."))?;
        }
        if let Some(more @ 1..) = left_out.len().checked_sub(MAX_NAMED) {
            self.format.say(&format!("Left out: {more} more, which --json lists."))?;
        }
        self.format.say(&format!("SSH from: {}.", list(quarantine.ssh().map(|(source, _)| spelled(source)))))?;
        warnings.iter().for_each(|warning| eprintln!("Warning: {host}: {}.", printable(warning)));
        Ok(())
    }

    async fn confirm(
        &self,
        api: &Api,
        fleet: &KnownFleet,
        wanted: Option<&Quarantine>,
        result: &mut Value,
    ) -> Result<()> {
        let (host, started) = (&self.host, std::time::Instant::now());
        let enrolled = stored_hosts::hosts_with(api, kinds::SERVICE_ACCOUNT, ObjectRole::Host).await;
        let enrolled =
            stored_hosts::if_allowed(enrolled.context("the change is stored, but the hosts cannot be listed"))?;
        let labelled = fleet.hosts.iter().filter(|(name, stored)| stored.is_a_host() && !fleet.is_node(name));
        let expected = labelled.map(|(name, _)| name.clone()).chain(enrolled);
        let tally = Confirmations::new(expected.collect(), None);
        let mut watch = QuarantineWatch::new(host, wanted, tally);
        // What is left undone shows in the watch.
        let _ = timeout(self.timeout, watch.follow(api, &self.location)).await;

        let (tally, behind) = (&watch.tally, watch.tally.behind());
        let (confirmed, seconds) = (tally.delivered(), started.elapsed().as_secs_f64());
        result["confirmed"] = confirmed.into();
        result["behind"] = json!(behind);
        result["gone"] = json!(tally.gone());
        result["unchecked"] = json!(tally.unchecked());
        let all = confirmed + behind.len();
        self.format.say(&format!("{confirmed} of {all} connected hosts have confirmed after {seconds:.1} s."))?;
        tally.lines().iter().try_for_each(|line| self.format.say(line))?;
        if !tally.gone().is_empty() {
            self.format.say("A host that is gone has yet to confirm, and follows once it connects.")?;
        }
        if !self.lift {
            result["isolation"] = json!(watch.own);
            self.format.say(&match watch.own {
                OwnIsolation::Confirmed => format!("{host} says that it has cut itself off."),
                OwnIsolation::Unconfirmed => {
                    format!("{host} is connected, and has not said that it has cut itself off.")
                }
                OwnIsolation::NotConnected => {
                    format!("{host} is not connected, and cuts itself off if its agent connects.")
                }
            })?;
        }
        let waiting = format!("still waiting for {}", first_of(&Vec::from_iter(behind.keys().copied()), MAX_NAMED));
        let causes = Vec::from_iter(watch.failures.iter().cloned().chain((!behind.is_empty()).then_some(waiting)));
        let limit = humantime::format_duration(self.timeout);
        ensure!(watch.is_in_force(), "the change is stored, but not confirmed after {limit}: {}", causes.join("; "));
        Ok(())
    }
}

/// For an Event.
fn summary(quarantine: &Quarantine) -> String {
    let ssh = list(quarantine.ssh().map(|(source, _)| spelled(source)));
    format!("SSH from: {ssh}; refused: {}", list(quarantine.refused().map(spelled)))
}
