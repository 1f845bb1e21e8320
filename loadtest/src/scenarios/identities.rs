//! What hosts with accounts of their own cost a real API server at rest, and how soon one is cut off.

use std::{
    num::NonZeroUsize,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use http::Method;
use serde_json::{Value, json};

use crate::{
    cluster::LocalCluster,
    figures::Figures,
    fleet::{FleetPlan, SimulatedFleet},
    machine::make_room_for,
    progress::{self, ProgressLine},
    testbed::{FleetSizeArgs, Testbed},
};

const ACCOUNTS: &str = "/api/v1/namespaces/serval-hosts/serviceaccounts";
const WRITES_AT_ONCE: usize = 50;

#[derive(Debug, clap::Args)]
pub struct IdentitiesArgs {
    /// The controller runs seven for 10,000 hosts.
    #[arg(long, env = "SERVAL_LOADTEST_REPLICAS", default_value = "7")]
    replicas: NonZeroUsize,

    /// How long the hosts rest.
    #[arg(long, env = "SERVAL_LOADTEST_REST", default_value = "60s", value_parser = serval_cli::duration)]
    rest: Duration,

    #[command(flatten)]
    size: FleetSizeArgs,
}

pub fn run(IdentitiesArgs { replicas, rest, size }: &IdentitiesArgs) -> Result<Figures> {
    let (testbed, hosts) = (Testbed::new(&size.testbed)?, size.hosts.get());
    make_room_for(hosts)?;
    let cluster = LocalCluster::start(testbed.dir.path())?;
    cluster.kubectl(&["create", "namespace", "serval-hosts"])?;
    cluster.kubectl(&[
        "create",
        "clusterrolebinding",
        "hosts",
        "--clusterrole=cluster-admin",
        "--group=system:serviceaccounts:serval-hosts",
    ])?;
    let tokens = make_accounts(&cluster, hosts)?;
    // Reviews of open tunnels would start after half an hour. Here they run at their full pace from the start.
    let replica = |_| {
        testbed.gateway_with(|command| {
            _ = command.env("KUBECONFIG", &cluster.kubeconfig).env("SERVAL_HOST_REVIEW_INTERVAL", "31s")
        })
    };
    let gateways = (0..replicas.get()).map(replica).collect::<Result<Vec<_>>>()?;
    let target = testbed.target(gateways.iter().map(|gateway| gateway.https))?.with_tokens(&tokens)?;
    let fleet = SimulatedFleet::start(
        target,
        testbed.workload.catalog.clone(),
        FleetPlan { joining: 100, ..testbed.agents(size.hosts) },
    )?;
    ProgressLine::new("hosts in sync", hosts as u64).follow(|| fleet.synced())?;
    let mut figures = testbed.figures(hosts, &gateways[0])?;

    eprintln!("{:<16} {rest:?}, after the first reviews have expired", "resting");
    sleep(Duration::from_secs(32));
    let count = || cluster.api.requests(&["tokenreviews", "subjectaccessreviews", "serviceaccounts"]);
    let before = count()?;
    sleep(*rest);
    let label = format!("Requests at rest, from {replicas} replicas");
    figures.add(
        "requests_per_second",
        &label,
        (count()? - before) / rest.as_secs_f64(),
        "a second, by the API server's count",
    );
    figures.converged(fleet.holding(&testbed.workload.content), hosts);

    let started = Instant::now();
    cluster.api.call(Method::DELETE, &format!("{ACCOUNTS}/host-0"), Value::Null)?;
    let is_refused = || {
        Ok(fleet
            .synced()
            .is_err_and(|error| error.to_string().starts_with("host 0: opening the tunnel: the answer was 401"))
            .into())
    };
    progress::wait("the revocation", 1, is_refused, |_| {})?;
    figures.add(
        "revocation_seconds",
        "From a revocation until its host is closed and refused",
        started.elapsed().as_secs_f64(),
        "s",
    );
    Ok(figures)
}

fn make_accounts(cluster: &LocalCluster, hosts: usize) -> Result<Vec<String>> {
    let (api, mut tokens, mut progress) = (&cluster.api, Vec::new(), ProgressLine::new("accounts", hosts as u64));
    for names in Vec::from_iter((0..hosts).map(|number| format!("host-{number}"))).chunks(WRITES_AT_ONCE) {
        api.finish(names.iter().map(|name| api.spawn(Method::POST, ACCOUNTS, json!({"metadata": {"name": name}}))))?;
        let mint = |name| api.spawn(Method::POST, &format!("{ACCOUNTS}/{name}/token"), json!({"spec": {}}));
        for answer in api.finish(names.iter().map(mint))? {
            tokens.push(
                serde_json::from_str::<Value>(&answer)?["status"]["token"].as_str().context("no token")?.to_owned(),
            );
        }
        progress.show(tokens.len() as u64);
    }
    Ok(tokens)
}
