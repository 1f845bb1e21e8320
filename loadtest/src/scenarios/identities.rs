//! What hosts with accounts of their own cost a real API server at rest, and how soon one is cut off.

use std::{
    num::NonZeroUsize,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Error, Result};
use http::Method;
use serde_json::Value;

use crate::{
    enrollment::{ACCOUNTS, EnrolledFleet, TokenSigner},
    figures::Figures,
    fleet::FleetPlan,
    machine::make_room_for,
    progress,
    testbed::{FleetSizeArgs, Testbed},
};

#[derive(Debug, clap::Args)]
pub struct IdentitiesArgs {
    /// The controller runs four for 10,000 hosts.
    #[arg(long, env = "SERVAL_LOADTEST_REPLICAS", default_value = "4")]
    replicas: NonZeroUsize,

    /// The gateway's interval for reviews of a connected host, and how long the hosts rest. Its own default is 30m.
    #[arg(long, env = "SERVAL_LOADTEST_REST", default_value = "3m", value_parser = serval_cli::duration)]
    rest: Duration,

    #[command(flatten)]
    size: FleetSizeArgs,
}

pub fn run(IdentitiesArgs { replicas, rest, size }: &IdentitiesArgs) -> Result<Figures> {
    let (mut testbed, hosts) = (Testbed::new(&size.testbed)?, size.hosts.get());
    make_room_for(hosts)?;
    let (signer, cluster) = TokenSigner::with_cluster(testbed.launcher.dir.path())?;
    let enrolled = EnrolledFleet::new(&cluster, &signer, hosts)?;
    testbed.launcher.tokens = enrolled.tokens;
    let kubeconfig = enrolled.gateway_kubeconfig.display().to_string();
    let interval = format!("{}ms", rest.as_millis());
    let replica = |_| testbed.gateway(&[("KUBECONFIG", &kubeconfig), ("SERVAL_HOST_REVIEW_INTERVAL", &interval)]);
    let gateways = (0..replicas.get()).map(replica).collect::<Result<Vec<_>>>()?;
    let fleet = testbed.fleet(&Vec::from_iter(&gateways), FleetPlan { joining: 100, ..testbed.agents(hosts) })?;
    let mut figures = testbed.figures(hosts, &gateways[0])?;

    eprintln!("{:<16} {rest:?}", "resting");
    let count = || cluster.api.requests(&["tokenreviews", "subjectaccessreviews", "serviceaccounts"]);
    let before = count()?;
    sleep(*rest);
    let each = (count()? - before) / hosts as f64;
    let label = format!("Requests from {replicas} replicas in one interval for reviews");
    figures.add("requests_per_host", &label, each, "for each host, by the API server's count");
    figures.converged(fleet.holding(&testbed.workload.content), hosts);

    let started = Instant::now();
    cluster.api.call(Method::DELETE, &format!("{ACCOUNTS}/host-0"), Value::Null)?;
    let is_refusal = |error: Error| error.to_string().starts_with("host 0: opening the tunnel: the answer was 401");
    progress::wait("the revocation", 1, || Ok(fleet.synced().is_err_and(is_refusal).into()))?;
    let took = started.elapsed().as_secs_f64();
    figures.add("revocation_seconds", "From a revocation until its host is closed and refused", took, "s");
    Ok(figures)
}
