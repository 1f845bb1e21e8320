//! Each way in which a host is not enforcing is named on the host and in the cluster, and clears by itself.

use std::time::Instant;

use rustix::process::Signal;
use serde_json::{Value, json};
use serval_loadtest::gateway::{get, metric};
use serval_tests::{
    gateway::Gateway,
    installed::{
        calico::V1,
        stage::{Stage, assert_has},
    },
    network::GATEWAY,
    process::eventually,
};

use crate::{
    metal::{HEALTH, Metal, has_open},
    site::{self, PORTS},
};

struct Fleet {
    metal: Metal,
    gateway: Gateway,
    stage: Stage,
}

impl Fleet {
    fn rows(&self) -> Value {
        serde_json::from_str::<Value>(&self.stage.ctl(&["hosts", "--json"])).unwrap()["hosts"].take()
    }

    /// Waits until `servalctl hosts` has one row with these faults, and then checks that every other tool agrees.
    #[track_caller]
    fn shows(&self, faults: &[&str]) {
        let started = Instant::now();
        eventually(&format!("the faults are {faults:?}"), || {
            self.rows()[0]["faults"] == json!(faults) && self.rows()[1].is_null()
        });
        println!("{faults:?} were listed after {:?}", started.elapsed());
        let is_well = faults.is_empty();
        assert_eq!(self.rows()[0]["state"], *faults.first().unwrap_or(&"InSync"));
        let cluster = self.stage.servalctl(&["status"]).output().unwrap();
        let (status, doctor) = (self.metal.report(&["status"]), self.metal.report(&["doctor"]));
        let health = HEALTH.parse().unwrap();
        let page = self.metal.machine.inside(|| get(health, "/enforcing").unwrap());
        assert_eq!(
            [cluster.status.success(), status.1, doctor.1, page.0 == 200],
            [is_well; 4],
            "{}{}",
            status.0,
            doctor.0
        );
        for fault in faults {
            assert_has(&status.0, &format!("Fault      {fault}: "));
            assert_has(&page.1, fault);
            let series = format!("faults{{fault=\"{fault}\"");
            assert_eq!(self.metal.machine.inside(|| metric(health, &format!("serval_agent_{series}")).unwrap()), 1.0);
            self.gateway.wait_for_metric(&format!("host_{series}"), 1);
        }
        if let Some(gravest) = faults.first() {
            assert_has(&doctor.0, &format!("{gravest}: "));
            assert_has(&String::from_utf8_lossy(&cluster.stdout), gravest);
        }
    }
}

#[needs::test(calico)]
fn every_tool_names_each_fault_until_it_is_mended() {
    let (stage, _typha, gateway) = site::running("3.32");
    stage.world.run_pods("serval", GATEWAY);
    site::allow_only(&stage, PORTS[0]);
    let mut metal = Metal::join("3.32", &stage.enroll(&["db-1", "--interface=ens5", "--label=role=db", "--deny"]));
    metal.hide(&["ipset"]);
    let agent = metal.agent();
    let mut fleet = Fleet { metal, gateway, stage };
    let endpoint = |fleet: &Fleet, spec| site::patch(&fleet.stage, "hostendpoints", "db-1", spec);
    fleet.shows(&["InterfaceMissing", "NoFirewallTools", "FelixDown"]);

    // The tunnel of an agent that is stopped stays open, and is no second row beside that of the next one.
    agent.signal(Signal::STOP).unwrap();
    fleet.metal.sh("ip route add blackhole 192.0.2.1/32");
    drop(agent);
    fleet.metal.sh("ss -K -t dst 192.0.2.1; ip route del blackhole 192.0.2.1/32");
    fleet.metal.mounts.clear();
    let _agent = fleet.metal.agent();
    fleet.metal.supervise();
    fleet.shows(&["InterfaceMissing"]);
    assert!(has_open(&fleet.metal.machine, &PORTS));

    endpoint(&fleet, json!({"interfaceName": "eth0", "expectedIPs": ["192.0.2.77"]}));
    fleet.shows(&["AddressMissing"]);
    fleet.metal.sh("ip address add 192.0.2.77/24 dev eth0");
    fleet.shows(&[]);
    fleet.metal.wait_for_open(&PORTS[..1]);
    fleet.metal.sh("ip address del 192.0.2.77/24 dev eth0");
    fleet.shows(&["AddressMissing"]);
    endpoint(&fleet, json!({"expectedIPs": null}));

    fleet.metal.felix.as_ref().unwrap().signal(Signal::STOP).unwrap();
    fleet.shows(&["FelixBehind"]);
    fleet.metal.felix = None;
    fleet.shows(&["FelixDown"]);
    fleet.metal.supervise();
    fleet.shows(&[]);

    let lock = |fleet: &Fleet, ready| {
        site::patch(&fleet.stage, "clusterinformations", "default", json!({"datastoreReady": ready}))
    };
    lock(&fleet, false);
    fleet.shows(&["DatastoreNotReady"]);
    assert!(has_open(&fleet.metal.machine, &PORTS[..1]));
    lock(&fleet, true);
    fleet.metal.until("the host is well", |metal| metal.run(&["status"]).is_ok());
    fleet.shows(&[]);

    // Felix puts flushed rules back within seconds, unless it is stopped.
    eventually("the doctor misses rules that were flushed", || {
        let felix = fleet.metal.felix.as_ref().unwrap();
        felix.signal(Signal::STOP).unwrap();
        fleet.metal.sh("iptables-legacy -F INPUT; iptables-nft -F INPUT");
        let report = fleet.metal.report(&["doctor"]).0;
        felix.signal(Signal::CONT).unwrap();
        fleet.metal.wait_for_open(&PORTS[..1]);
        report.contains("FAIL  firewall") || report.contains("RulesMissing")
    });
    fleet.stage.world.delete(&format!("/apis/{V1}/hostendpoints/db-1"));
    fleet.shows(&["NoHostEndpoint"]);
}
