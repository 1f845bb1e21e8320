//! This agent with the gateway of an earlier release, and the reverse.

use std::process::Command;

use serval_tests::{
    agent::Agent,
    flow_hosts::{reader, request, survey},
    gateway::{ADMIN, Gateway, Setup, TOKEN},
    host::felix,
    process::eventually,
    site::Site,
    tools,
};

use crate::{
    freshness::{ALLOW, DENY, LATER, READY, serve, write},
    overrides::NODE,
    scopes::{self, CLUSTER, SCOPE_UNDER_DENY, WEB},
};

fn released_agent(ours: Command) -> Command {
    let mut released = Command::new(tools::released("serval-agent"));
    released.env_clear().args(ours.get_args());
    released.envs(ours.get_envs().filter_map(|(name, value)| Some((name, value?))));
    released
}

/// A snapshot, an update, a beacon, and a resume after the gateway's restart.
fn policy_arrives(mut gateway: Gateway, as_agent: impl Fn(Command) -> Command) {
    let link = serve(&gateway, &[READY, ALLOW]);
    let state = gateway.setup.dir.path().join("state");
    let agent = Agent::start(&mut as_agent(Agent::command(&gateway.kubeconfig("host", TOKEN), &state)), &state);
    let mut client = agent.felix(felix());
    client.converge(&[READY, ALLOW]);
    write(&link, &[DENY]);
    client.converge(&[READY, ALLOW, DENY]);
    let key = str::from_utf8(serval_beacon::Beacon::KEY).unwrap();
    let beacon = (key, r#"{"pcsa.serval/beacon":"130-100"}"#);
    link.send_at("/12", &[beacon]);
    client.converge(&[READY, ALLOW, DENY, beacon]);

    gateway.restart();
    let link = gateway.typha().accept();
    write(&link, &[READY, DENY, LATER]);
    link.send_at("/12", &[beacon]);
    link.in_sync();
    client.converge(&[READY, DENY, LATER, beacon]);
}

#[test]
#[ignore = "needs SERVAL_RELEASED_BIN, a folder with the binaries of an earlier release"]
fn a_released_agent_works_with_this_gateway() {
    policy_arrives(Setup::new().start(), released_agent);
}

#[test]
#[ignore = "needs SERVAL_RELEASED_BIN, a folder with the binaries of an earlier release"]
fn a_released_agent_converges_while_the_scope_is_switched_either_way() {
    let (mut gateway, whole) = (Setup::new().set("SCOPE", "host").start(), [&CLUSTER[..], &[scopes::DENY]].concat());
    let link = gateway.typha().serve(&CLUSTER);
    let state = gateway.setup.dir.path().join("state");
    let mut command = released_agent(Agent::command(&gateway.kubeconfig("host", TOKEN), &state));
    let agent = Agent::start(command.args(["--hostname", "web"]), &state);
    let mut client = agent.felix(felix());
    client.converge(&[READY, WEB]);
    link.send(&[scopes::DENY]);
    client.converge(&SCOPE_UNDER_DENY);
    for (scope, content) in [("cluster", &whole[..]), ("host", &SCOPE_UNDER_DENY)] {
        gateway.setup = gateway.setup.set("SCOPE", scope);
        gateway.restart();
        let _link = gateway.typha().serve(&whole);
        client.converge(content);
    }
}

#[test]
#[ignore = "needs SERVAL_RELEASED_BIN, a folder with the binaries of an earlier release"]
fn a_released_agent_gets_the_nodes_since_it_does_not_say_whether_it_tunnels() {
    let gateway = Setup::new().with_default_scope().start();
    let _link = gateway.typha().serve(&[&CLUSTER[..], &[NODE]].concat());
    let state = gateway.setup.dir.path().join("state");
    let mut command = released_agent(Agent::command(&gateway.kubeconfig("host", TOKEN), &state));
    let agent = Agent::start(command.args(["--hostname", "web"]), &state);
    agent.felix(felix()).converge(&[READY, WEB, NODE]);
}

#[test]
#[ignore = "needs SERVAL_RELEASED_BIN, a folder with the binaries of an earlier release"]
fn a_released_agent_is_named_as_too_old_for_flows() {
    let gateway = Setup::new().with_admin().start();
    let _link = gateway.typha().serve(&[READY]);
    let state = gateway.setup.dir.path().join("state");
    let mut command = released_agent(Agent::command(&gateway.kubeconfig("host", TOKEN), &state));
    let agent = Agent::start(command.args(["--hostname", "web"]), &state);
    agent.felix(felix()).converge(&[READY]);
    let answers = survey(&reader(&gateway, ADMIN), &request(&[])).unwrap();
    assert_eq!(answers["web"], Err("its agent is too old to keep flows".to_owned()));
}

#[test]
#[ignore = "needs SERVAL_RELEASED_BIN, a folder with the binaries of an earlier release, and a kube-apiserver"]
fn a_released_agent_keeps_its_tunnel_through_the_proofs_that_it_is_sent() {
    let site = Site::start();
    let token = site.enroll("web");
    let gateway = site.gateway().set("HOST_REVIEW_INTERVAL", "1s").set("PING_INTERVAL", "200ms").start();
    let (link, state) = (gateway.typha().serve(&[READY]), gateway.setup.dir.path().join("state"));
    let kubeconfig = gateway.kubeconfig("host", &token);
    let agent = Agent::start(released_agent(Agent::command(&kubeconfig, &state)).args(["--hostname", "web"]), &state);
    let mut client = agent.felix(felix());
    eventually("there have been new proofs", || gateway.metric(r#"reviews_total{kind="token""#) >= 3);
    link.send(&[WEB]);
    client.converge(&[READY, WEB]);
    assert_eq!(gateway.metric("streams_opened_total"), 1);
}

#[test]
#[ignore = "needs SERVAL_RELEASED_BIN, a folder with the binaries of an earlier release"]
fn this_agent_works_with_a_released_gateway() {
    let program = tools::released("serval-gateway");
    policy_arrives(Setup::new().after(&format!("exec '{}'", program.display())).start(), |ours| ours);
}
