//! `serval-agent doctor`: takes each step that the agent and Felix take, and stops at the first that fails.

mod check;
mod enforcement;
mod network;
mod rights;
mod stream;

use anyhow::Result;
use serval_report::Exposure;

use self::check::{CheckResult, Checklist, OrRemedy, fault};
use super::output::Output;
use crate::{
    cluster::ApiClient,
    config::HostProfile,
    enforcement::{Coverage, finding},
    files::StateDir,
    machine::systemd,
    settings::HostSettings,
    status::client,
};

pub async fn run(host: HostSettings, out: &mut Output) -> Result<()> {
    let mut checks = Checklist(out);
    let (api, profile) = checks.take("kubeconfig", kubeconfig(&host))?;
    let state = StateDir::at(&host)?;
    let running = client::status(&state).await;
    // The service may have been given its name in a file that this shell has not read.
    let name = running.as_ref().ok().filter(|_| host.hostname.is_none()).map(|status| status.host.clone());
    let name = name.unwrap_or_else(|| profile.name(&host));

    checks.report("name", network::name(&api).await)?;
    checks.report("route", network::route(&api).await)?;
    checks.report("proxy", network::proxy(&api).await)?;
    // Before the certificate, since a wrong clock makes a good one look bad.
    checks.report("clock", network::clock(&api).await)?;
    checks.report("certificate", network::certificate(&api).await)?;
    checks.report("token", rights::token(&api, &name).await)?;
    checks.report("rights", rights::felix_reads(&api, &name).await)?;
    let connection = match profile.mode.direct_typha(&state) {
        None => checks.take("tunnel", stream::tunnel(&api).await)?,
        Some(typha) => checks.take("Typha", stream::typha(&typha).await)?,
    };
    let view = checks.take("sync", stream::sync(connection, &name).await)?;
    checks.report(
        "datastore",
        finding::datastore(&view).map_or(Ok("ready".into()), |finding| enforcement::fail(&finding, &name)),
    )?;
    let coverage = Coverage::of_machine(&view, &name);
    checks.report("HostEndpoint", enforcement::interfaces(&coverage, &name))?;
    checks.report("failsafes", failsafes(&api, &profile, &name).await)?;

    let status = checks.take("agent", enforcement::agent(&state).await)?;
    checks.report("Felix", enforcement::felix(&status))?;
    checks.report("firewall", enforcement::firewall(&state, &coverage).await)?;
    match (status.exposure, &status.uncovered[..]) {
        (None, _) => {}
        (Some(Exposure::Unchecked), _) => checks.line("note", "exposure", "unchecked: start `serval-agent netfilter`"),
        (Some(exposure), []) => checks.line("ok", "exposure", exposure.name()),
        (Some(exposure), uncovered) => {
            checks.line("note", "exposure", &format!("{}: {}", exposure.name(), uncovered.join(", ")))
        }
    }
    if let Some(check) = enforcement::stored_copy(&status) {
        checks.report("stored copy", check)?;
    }
    if let Some(flows) = &status.flows {
        let is_well = flows.not_counting.is_none() && flows.unstored.is_none();
        checks.line(if is_well { "ok" } else { "note" }, "flows", &flows.to_string());
        if let Some(denials) = flows.denials() {
            checks.line("note", "denials", &denials);
        }
    }
    match systemd::manages(&state) {
        true => checks.report("units", enforcement::units().await)?,
        false => checks.line("note", "units", "not checked, since the packaged units do not run this agent"),
    }
    Ok(())
}

fn kubeconfig(host: &HostSettings) -> CheckResult<((ApiClient, HostProfile), String)> {
    let loaded = ApiClient::load(&host.kubeconfig).and_then(|api| Ok((api, HostProfile::load(&host.kubeconfig)?)));
    let (api, profile) = loaded.or_remedy("Run this as root, give --kubeconfig, or join with `serval-agent join`.")?;
    let finding = format!("{} names {}", host.kubeconfig.display(), api.access.server);
    Ok(((api, profile), finding))
}

async fn failsafes(api: &ApiClient, profile: &HostProfile, name: &str) -> CheckResult {
    const REMEDY: &str = "A running agent mends this within a minute, except in legacy mode. Else run \
                          `serval-agent failsafes`, then restart Felix.";
    let now = profile.mode.find_failsafes(api, name).await.or_remedy("Mend the FelixConfiguration.")?;
    let known =
        |server| profile.failsafes.as_ref().is_some_and(|written| written.destinations().any(|known| known == server));
    if let Some(server) = now.destinations().find(|server| !known(*server) && !now.cluster_allows(**server)) {
        return fault(format!("{server} is not among the failsafes, so a policy can lock this host out"), REMEDY);
    }
    match &profile.failsafes {
        Some(written) if (&written.inbound, &written.outbound) != (&now.inbound, &now.outbound) => {
            fault("the cluster's failsafe ports have changed, and this host still has the old ones", REMEDY)
        }
        Some(written) if written.typha.first().is_some_and(|used| !now.typha.contains(used)) => {
            fault("Typha's address has changed, and Felix still has the old one", REMEDY)
        }
        _ if profile.mode.needs_neighbour_policy(&now.servers) => Ok(format!(
            "{} is among them, but IPv6 also needs a policy that allows neighbour discovery",
            now.servers[0]
        )),
        _ => Ok(format!("no policy can close the way to {}", now.servers[0])),
    }
}
