//! A host whose operator has turned on a part of Felix that reads more than the host's rules call for.

use std::{fs, path::PathBuf};

use rustix::process::Signal;
use serde_json::Value;
use serval_protocol::message::{ClientHello, FelixNeeds};
use serval_tests::{
    agent::Agent,
    gateway::{Gateway, Setup, TOKEN},
    host::{Host, felix},
    process::eventually,
    tools,
    typha::Link,
};

use crate::scopes::{CLUSTER, DENY, Pair, READY, WEB};

pub const NODE: Pair =
    ("/calico/resources/v3/projectcalico.org/nodes/n", r#"{"spec":{"bgp":{"ipv4Address":"192.0.2.50/24"}}}"#);
const OVERLAY: Pair = ("/calico/v1/ipam/v4/pool/10.1.0.0-16", r#"{"cidr":"10.1.0.0/16","ipip_mode":"always"}"#);

/// A gateway, and the files of the host `web`.
struct Site(Gateway);

impl Site {
    fn state(&self) -> PathBuf {
        self.0.setup.dir.path().join("state")
    }

    fn agent(&self) -> Agent {
        let mut command = Agent::command(&self.0.kubeconfig("host", TOKEN), &self.state());
        Agent::start(command.args(["--hostname", "web"]), &self.state())
    }

    fn restart_with(&mut self, name: &str, value: &str, content: &[Pair]) -> Link {
        self.0.setup = std::mem::take(&mut self.0.setup).set(name, value);
        self.0.restart();
        self.0.typha().serve(content)
    }

    fn write_overrides(&self, text: &str) {
        self.0.setup.file("felix.override.env", text);
    }

    fn gives_felix(&self, line: &str) -> bool {
        fs::read_to_string(self.state().join("felix.env")).unwrap().lines().any(|written| written == line)
    }

    /// What `serval-agent status` says of this fault.
    fn fault(&self, name: &str) -> Option<String> {
        let mut command = tools::serval("serval-agent");
        command.env("SERVAL_STATE_DIR", self.state()).env("SERVAL_RUNTIME_DIR", Agent::runtime_dir(&self.state()));
        let status: Value =
            serde_json::from_slice(&command.args(["status", "--json"]).output().unwrap().stdout).unwrap();
        let found = status["faults"].as_array().unwrap().iter().find(|fault| fault["name"] == name);
        found.map(|fault| fault["detail"].to_string())
    }

    #[track_caller]
    fn wait_for_fault(&self, name: &str, detail: &str) {
        eventually(detail, || self.fault(name).is_some_and(|said| said.contains(detail)));
    }
}

#[test]
fn only_a_felix_that_may_tunnel_gets_the_nodes_and_it_gets_them_first() {
    let mut site = Site(Setup::new().with_default_scope().start());
    let link = site.0.typha().serve(&[READY, WEB, NODE]);
    let hello = ClientHello { hostname: "plain".into(), ..felix() };
    let mut plain = Host::through_tunnel(site.0.connect(), TOKEN, hello);
    plain.converge(&[READY]);
    let agent = site.agent();
    let mut client = agent.felix(felix());
    client.converge(&[READY, WEB]);
    link.send(&[OVERLAY]);
    plain.converge(&[READY, NODE, OVERLAY]);
    client.converge(&[READY, WEB, OVERLAY]);

    eventually("there is a stored copy", || site.state().join("policy").exists());
    site.0.process.signal(Signal::KILL).unwrap();
    site.write_overrides("FELIX_VXLANENABLED=true\n");
    site.wait_for_fault("SettingsOutdated", "FELIX_VXLANENABLED waits until a gateway has sent the Nodes");
    assert!(site.gives_felix("FELIX_VXLANENABLED=false"));
    site.0.process.wait().unwrap();
    site.0.start_again();
    let _link = site.0.typha().serve(&[READY, WEB, NODE]);
    client.converge(&[READY, WEB, NODE]);
    eventually("Felix has the setting", || site.gives_felix("FELIX_VXLANENABLED=true"));

    site.write_overrides("");
    client.converge(&[READY, WEB]);
    assert!(site.gives_felix("FELIX_VXLANENABLED=false"));
}

#[test]
fn clients_of_one_name_share_the_scope_of_the_one_that_needs_most() {
    let gateway = Setup::new().with_default_scope().start();
    let link = gateway.typha().serve(&[READY, WEB, NODE]);
    let connect = |needs| {
        let hello = ClientHello { hostname: "web".into(), needs: Some(needs), ..felix() };
        Host::through_tunnel(gateway.connect(), TOKEN, hello)
    };
    let mut first = connect(FelixNeeds::TunnelsOff);
    first.converge(&[READY, WEB]);
    let mut second = connect(FelixNeeds::Nodes);
    second.converge(&[READY, WEB, NODE]);
    link.send(&[OVERLAY]);
    [&mut first, &mut second].into_iter().for_each(|host| host.converge(&[READY, WEB, NODE, OVERLAY]));
    drop(second);
    first.converge(&[READY, WEB, OVERLAY]);
}

#[test]
fn a_felix_with_bpf_is_never_given_a_scope() {
    let mut site = Site(Setup::new().with_default_scope().start());
    let _link = site.0.typha().serve(&CLUSTER);
    site.write_overrides("FELIX_BpfEnabled=true\n");
    let mut agent = site.agent();
    let mut client = agent.felix(felix());
    client.converge(&[READY, WEB]);
    site.wait_for_fault("ScopeTooNarrow", "that setting stays off");
    assert!(site.gives_felix("FELIX_BPFENABLED=false"));

    let _link = site.restart_with("UNSCOPED_HOSTS", "web", &CLUSTER);
    client.converge(&CLUSTER);
    eventually("Felix has the setting", || site.gives_felix("FELIX_BpfEnabled=true"));
    assert_eq!(site.fault("ScopeTooNarrow"), None);

    // The grant is gone. Neither the scope nor the next agent takes anything from Felix.
    let later = [&CLUSTER[..], &[DENY]].concat();
    let _link = site.restart_with("UNSCOPED_HOSTS", "", &later);
    site.wait_for_fault("ScopeTooNarrow", "the host keeps the rules that it had");
    agent.process.signal(Signal::TERM).and_then(|()| agent.process.wait()).unwrap();
    let agent = site.agent();
    site.wait_for_fault("ScopeTooNarrow", "the host keeps the rules that it had");
    let mut client = agent.felix(felix());
    client.converge(&CLUSTER);
    assert!(site.gives_felix("FELIX_BpfEnabled=true"));

    let _link = site.restart_with("UNSCOPED_HOSTS", "web", &later);
    client.converge(&later);
    assert_eq!(client.view.updates[CLUSTER.len()..], [DENY.0]);
}
