//! `servalctl close` and `open`.

use anyhow::{Context, Result};
use serval_enrollment::FORWARDING_LABEL;
use serval_fleet::{account, endpoint_edits::ALL_INTERFACES, endpoints::EndpointConfig, events::HostChange};
use serval_k8s::api::Api;

use super::{
    flags::EditFlags,
    plan::{EndpointEdit, HostEdits},
    untracked::{self, Untracked},
};
use crate::{cluster, fleet::router::RouterFlags, output::list};

#[derive(Debug, clap::Args)]
pub struct CloseCommand {
    /// The hosts' names.
    #[arg(value_name = "HOST", value_parser = account::host_name)]
    hosts: Vec<String>,

    #[command(flatten)]
    router: RouterFlags,

    /// Leave each HostEndpoint on its interface. The host's other interfaces then stay open.
    #[arg(long, env = "SERVAL_KEEP_INTERFACES")]
    keep_interfaces: bool,

    #[command(flatten)]
    editing: EditFlags,
}

#[derive(Debug, clap::Args)]
pub struct OpenCommand {
    /// The hosts' names.
    #[arg(value_name = "HOST", value_parser = account::host_name)]
    hosts: Vec<String>,

    #[command(flatten)]
    editing: EditFlags,
}

impl OpenCommand {
    pub async fn run(&self) -> Result<()> {
        let open = async |api: &Api| {
            let hosts = self.editing.find(api, &self.hosts, &[FORWARDING_LABEL]).await?;
            Ok(hosts.into_iter().map(|(host, stored)| HostEdits::new(host, stored, EndpointConfig::open)).collect())
        };
        self.editing.run(Some(HostChange::Opened), open).await
    }
}

impl CloseCommand {
    pub async fn run(&self) -> Result<()> {
        self.editing.run(Some(HostChange::Closed), async |api| self.plan(api).await).await
    }

    async fn plan(&self, api: &Api) -> Result<Vec<HostEdits>> {
        let hosts = self.editing.find(api, &self.hosts, &[FORWARDING_LABEL]).await?;
        let mut plans =
            Vec::from_iter(hosts.into_iter().map(|(host, stored)| close(host, stored, self.router.given())));
        let is_partial = |plan: &&mut HostEdits| !plan.edits.iter().any(|edit| edit.stored.covers_all_interfaces());
        let partial = Vec::from_iter(plans.iter_mut().filter(is_partial));
        if self.keep_interfaces || partial.is_empty() {
            return Ok(plans);
        }
        if let Some(objection) = cluster::mode(api).await?.objection_to_all_interfaces() {
            let warning = format!("interfaces without a HostEndpoint stay open, because {objection}");
            partial.into_iter().for_each(|plan| plan.warnings.push(warning.clone()));
        } else {
            let policies = untracked::all(api).await;
            let policies =
                policies.context("cannot look for policies with doNotTrack; --keep-interfaces needs none")?;
            partial.into_iter().for_each(|plan| cover_all_interfaces(plan, &policies));
        }
        Ok(plans)
    }
}

fn close(host: String, stored: Vec<EndpointConfig>, router: Option<bool>) -> HostEdits {
    // One endpoint with closed forwarding would cut what a router forwards.
    let is_router = router.unwrap_or_else(|| stored.iter().any(EndpointConfig::is_router));
    let mut plan = HostEdits::new(host, stored, |endpoint| {
        endpoint.set_router(is_router);
        endpoint.close();
    });
    for EndpointEdit { wanted, .. } in plan.edits.iter().filter(|edit| !edit.wanted.profiles.is_empty()) {
        let profiles = list(&wanted.profiles);
        plan.warnings
            .push(format!("the HostEndpoint {} keeps profiles that may allow traffic: {profiles}", wanted.name));
    }
    plan
}

/// Widens the endpoint that has the host's name, or else the first. The others keep their own interfaces.
fn cover_all_interfaces(plan: &mut HostEdits, policies: &[Untracked]) {
    let position = plan.edits.iter().position(|edit| edit.stored.name == plan.host).unwrap_or(0);
    let Some(EndpointEdit { wanted, .. }) = plan.edits.get_mut(position) else { return };
    match policies.iter().find(|policy| policy.may_select(wanted)) {
        None => wanted.interface = Some(ALL_INTERFACES.into()),
        Some(policy) => plan.warnings.push(format!(
            "the HostEndpoint {} keeps its interface, because Felix would ignore the doNotTrack policy {} on '*'; \
             interfaces without a HostEndpoint stay open",
            wanted.name, policy.name
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint(name: &str, interface: &str) -> EndpointConfig {
        let labels = [("role".into(), "db".into())].into();
        EndpointConfig { name: name.into(), interface: Some(interface.into()), labels, ..EndpointConfig::default() }
    }

    #[test]
    fn one_endpoint_is_widened_unless_an_untracked_policy_may_select_it() {
        let interfaces = |names: [&str; 2], profiles: &[&str], selector: &str| {
            let mut stored = vec![endpoint(names[0], "eth0"), endpoint(names[1], "eth1")];
            stored[0].profiles.extend(profiles.iter().map(ToString::to_string));
            let mut plan = close("db".into(), stored, None);
            cover_all_interfaces(&mut plan, &[Untracked::new("fast".into(), selector)]);
            list(plan.edits.iter().flat_map(|edit| &edit.wanted.interface))
        };
        assert_eq!(interfaces(["a", "db"], &[], "role == 'web'"), "eth0, *");
        assert_eq!(interfaces(["a", "b"], &[], "has(pcns.team)"), "*, eth1");
        assert_eq!(interfaces(["a", "b"], &["kns.blue"], "has(pcns.team)"), "eth0, eth1");
        for selector in ["role == 'db'", "", "role = 'db'", "serval/forwarding == 'closed'"] {
            assert_eq!(interfaces(["a", "db"], &[], selector), "eth0, eth1", "{selector}");
        }
    }

    #[test]
    fn a_host_is_a_router_on_all_its_endpoints_or_on_none() {
        let mut stored = vec![endpoint("a", "eth0"), endpoint("b", "eth1")];
        stored[1].set_router(true);
        for (router, forwarding) in [(None, "open, open"), (Some(false), "closed, closed")] {
            let plan = close("db".into(), stored.clone(), router);
            assert_eq!(list(plan.edits.iter().flat_map(|edit| edit.wanted.forwarding())), forwarding);
        }
    }
}
