//! `servalctl exposure`. It asks and prints, and `serval_audit` makes the answer.

use std::thread;

use anyhow::{Result, anyhow};
use serval_audit::{
    exposure::{ExposureQuery, FleetExposure, FleetListeners},
    wording::place_in_files,
};
use serval_calico::{Protocol, Selector};
use serval_cli::{Exit, printable};
use serval_explain::{
    ClusterPolicy, Verdict,
    exact::{ConnectionSpace, FleetAnalysis},
};
use serval_flows::{FlowFilter, FlowQuery, FlowTopic, RulePlace};
use serval_traffic::port_range;

use super::{
    flow_survey::{HostSelection, survey},
    live_store::LiveStore,
    policy_input::{InputArgs, OverlaidPolicy},
};
use crate::{
    cluster::{Location, connect},
    output::{OutputFormat, print},
    table,
};

#[derive(Debug, clap::Args)]
pub struct ExposureCommand {
    #[command(flatten)]
    selection: HostSelection,

    /// Only these ports or ranges, such as 5432 or 8000-8099.
    #[arg(long, env = "SERVAL_EXPOSURE_PORT", value_delimiter = ',', value_parser = port_range)]
    port: Vec<(u16, u16)>,

    /// Only this protocol: TCP, UDP, SCTP, ICMP, ICMPv6, UDPLite, or a number.
    #[arg(long, env = "SERVAL_EXPOSURE_PROTOCOL", value_name = "NAME")]
    protocol: Option<Protocol>,

    /// Also list what the hosts would pass on to other addresses, if they route.
    #[arg(long, env = "SERVAL_EXPOSURE_ROUTED")]
    routed: bool,

    /// Judge the files alone, and ask no cluster.
    #[arg(long, env = "SERVAL_EXPOSURE_OFFLINE", requires = "files")]
    offline: bool,

    #[command(flatten)]
    input: InputArgs,

    #[command(flatten)]
    format: OutputFormat,
}

impl ExposureCommand {
    pub async fn run(&self) -> Result<()> {
        let query = ExposureQuery {
            hosts: self.selection.hosts.clone(),
            selector: self.selection.selector.as_ref().map(|it| Selector::parse(&it.in_calicos_words())).transpose()?,
            ports: self.port.clone(),
            protocol: self.protocol,
            with_routed: self.routed,
        };
        let input = self.input.read(!self.offline).await?;
        // A large fleet takes seconds to answer, which the analysis need not wait for.
        let listening = input.live.as_ref().and_then(|live| self.asked(live)).map(|selection| {
            let location = self.input.location.clone();
            let filter = FlowFilter { ports: self.port.clone(), ..FlowFilter::default() };
            thread::spawn(move || serval_cli::block_on(listeners(&location, &selection, filter)))
        });

        let OverlaidPolicy { overlay, facts, staged_deletions } = input.laid_over()?;
        let cluster = ClusterPolicy::read(overlay.entries());
        let analysis = FleetAnalysis::new(&ConnectionSpace::default(), &cluster, &facts, staged_deletions.as_deref());
        let locate = |rule: &RulePlace| place_in_files(&overlay, rule).map(|(_, place)| place.to_string());
        let mut exposure =
            FleetExposure::of(&analysis, &query, &locate).map_err(|it| anyhow!(printable(&it.to_string())))?;

        let of_hosts = input.warnings(&overlay, exposure.hosts());
        exposure.warnings.extend(of_hosts);
        exposure.warn_of_blind_spots(overlay.entries(), &facts);
        match listening.map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))) {
            Some(Ok(listeners)) => exposure.mark_listeners(&listeners, |host| facts.contains_key(host)),
            Some(Err(error)) => exposure.warn(&format!("the ports that listen are not marked: {error:#}")),
            None => {}
        }
        print(&if self.format.json { table::json(&exposure) } else { exposure.text() })?;
        Exit::with(if exposure.complete { 0 } else { Verdict::Unknown.exit_code() })
    }

    /// The hosts to ask what listens. `None` if none of them is connected.
    fn asked(&self, live: &LiveStore) -> Option<HostSelection> {
        let HostSelection { hosts: named, selector } = &self.selection;
        let hosts = Vec::from_iter(named.iter().filter(|host| live.facts.contains_key(*host)).cloned());
        // The replicas know nothing of the labels in the files.
        let selector = selector.clone().filter(|_| self.input.files.files.is_empty());
        let is_anyone = if named.is_empty() { !live.facts.is_empty() } else { !hosts.is_empty() };
        is_anyone.then_some(HostSelection { hosts, selector })
    }
}

async fn listeners(location: &Location, selection: &HostSelection, filter: FlowFilter) -> Result<FleetListeners> {
    let query = FlowQuery { topic: FlowTopic::Listening, filter };
    let mut listeners = FleetListeners::default();
    survey(&connect().await?, location, selection, &query, |event| listeners.take(event)).await?;
    Ok(listeners)
}
