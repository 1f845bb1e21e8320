//! `serval-agent doctor`: takes each step that the agent and Felix take, and stops at the first that fails.

mod enforcement;
mod network;
mod rights;
mod stream;

use anyhow::{Error, Result, anyhow};
use serde_json::json;
use serval_cli::printable;
use serval_listing::Exposure;

use crate::{
    api::Api, failsafes::Failsafes, health, output, profile::Profile, say, settings::Host, state::State, status,
    systemd,
};

/// What is wrong, and what to do about it.
struct Fault {
    cause: Error,
    remedy: String,
}

type Check<T = String> = Result<T, Fault>;

trait OrRemedy<T> {
    fn or_remedy(self, remedy: impl Into<String>) -> Check<T>;
}

impl<T> OrRemedy<T> for Result<T> {
    fn or_remedy(self, remedy: impl Into<String>) -> Check<T> {
        self.map_err(|cause| Fault { cause, remedy: remedy.into() })
    }
}

fn fault<T>(cause: impl Into<String>, remedy: impl Into<String>) -> Check<T> {
    Err(anyhow!(cause.into())).or_remedy(remedy)
}

fn line(verdict: &str, name: &str, text: &str) {
    let check = json!({"name": name, "result": verdict.to_lowercase(), "detail": printable(text)});
    if !output::append("checks", check) {
        say(&format!("{verdict:6}{name:14}{}", printable(text)));
    }
}

/// Prints a check that gives the next ones something to go on.
fn take<T>(name: &str, check: Check<(T, String)>) -> Result<T> {
    match check {
        Ok((value, finding)) => {
            line("ok", name, &finding);
            Ok(value)
        }
        Err(Fault { cause, remedy }) => {
            line("FAIL", name, format!("{cause:#}").trim_end());
            output::record("remedy", printable(&remedy));
            say(&format!("\n{}", printable(&remedy)));
            Err(anyhow!("the {name} check failed"))
        }
    }
}

fn report(name: &str, check: Check) -> Result<()> {
    take(name, check.map(|finding| ((), finding)))
}

pub async fn run(host: Host) -> Result<()> {
    let (api, profile) = take("kubeconfig", kubeconfig(&host))?;
    let state = State::at(&host)?;
    let running = status::ask(&state).await;
    // The service may have been given its name in a file that this shell has not read.
    let name = running.as_ref().ok().filter(|_| host.hostname.is_none()).map(|status| status.host.clone());
    let name = name.unwrap_or_else(|| profile.name(&host));

    report("name", network::name(&api).await)?;
    report("route", network::route(&api).await)?;
    report("proxy", network::proxy(&api).await)?;
    // Before the certificate, since a wrong clock makes a good one look bad.
    report("clock", network::clock(&api).await)?;
    report("certificate", network::certificate(&api).await)?;
    report("token", rights::token(&api, &name).await)?;
    report("rights", rights::felix_reads(&api, &name).await)?;
    let connection = match &profile.legacy {
        None => take("tunnel", stream::tunnel(&api).await)?,
        Some(typha) => take("Typha", stream::typha(typha, &state).await)?,
    };
    let view = take("sync", stream::sync(connection, &name).await)?;
    report(
        "datastore",
        health::datastore(&view).map_or(Ok("ready".into()), |finding| enforcement::fail(&finding, &name)),
    )?;
    let (_, coverage) = health::coverage(&view, &name);
    report("HostEndpoint", enforcement::interfaces(&coverage, &name))?;
    report("failsafes", failsafes(&api, &profile, &name).await)?;

    let status = take("agent", enforcement::agent(&state).await)?;
    report("Felix", enforcement::felix(&status))?;
    report("firewall", enforcement::firewall(&state, &coverage).await)?;
    match (status.exposure, &status.uncovered[..]) {
        (None, _) => {}
        (Some(Exposure::Unchecked), _) => line("note", "exposure", "unchecked: start `serval-agent netfilter`"),
        (Some(exposure), []) => line("ok", "exposure", exposure.name()),
        (Some(exposure), uncovered) => {
            line("note", "exposure", &format!("{}: {}", exposure.name(), uncovered.join(", ")))
        }
    }
    if let Some(check) = enforcement::stored_copy(&status) {
        report("stored copy", check)?;
    }
    match systemd::manages(&state) {
        true => report("units", enforcement::units().await)?,
        false => line("note", "units", "not checked, since the packaged units do not run this agent"),
    }
    Ok(())
}

fn kubeconfig(host: &Host) -> Check<((Api, Profile), String)> {
    let loaded = Api::load(&host.kubeconfig).and_then(|api| Ok((api, Profile::load(&host.kubeconfig)?)));
    let (api, profile) = loaded.or_remedy("Run this as root, give --kubeconfig, or join with `serval-agent join`.")?;
    let finding = format!("{} names {}", host.kubeconfig.display(), api.access.server);
    Ok(((api, profile), finding))
}

async fn failsafes(api: &Api, profile: &Profile, name: &str) -> Check {
    const REMEDY: &str = "A running agent mends this within a minute, except in legacy mode. Else run \
                          `serval-agent failsafes`, then restart Felix.";
    let now = Failsafes::find(api, name, profile.legacy.as_ref()).await.or_remedy("Mend the FelixConfiguration.")?;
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
        _ if profile.legacy.is_some()
            && now.servers.iter().all(|server| server.is_ipv6() && !server.ip().is_loopback()) =>
        {
            Ok(format!(
                "{} is among them, but IPv6 also needs a policy that allows neighbour discovery",
                now.servers[0]
            ))
        }
        _ => Ok(format!("no policy can close the way to {}", now.servers[0])),
    }
}
