//! A new endpoint and then a new CA, under real Felix and a thousand simulated hosts, while policy keeps changing.

use std::{
    net::Ipv4Addr,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::json;
use serval_enrollment::{Directions, Trust};
use serval_loadtest::fleet::{FleetPlan, FleetTarget, KeyCatalog, SimulatedFleet};
use serval_tests::{
    installed::{
        kubelet,
        stage::Stage,
        world::{RESOURCE, text},
    },
    network,
    process::{eventually, run},
};
use serval_tls::{Bundle, Verifier};

use crate::{
    metal::{Metal, Watch},
    site::{self, ADDRESS, PORTS},
};

const HOSTS: usize = 1000;
const NEW: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

fn directions(stage: &Stage) -> Directions {
    Directions::parse(text(&stage.world.get(Directions::PATH)["data"][Directions::KEY])).unwrap()
}

/// What the simulated hosts have kept. They follow as one, by the agent's rules, each on a connection of its own.
struct Position {
    server: String,
    trust: Trust,
}

impl Position {
    fn target(&self) -> (http::Uri, rustls::pki_types::ServerName<'static>, rustls::ClientConfig) {
        let server: http::Uri = self.server.parse().unwrap();
        let verifier = Verifier::host_name(Bundle::from_pem(&self.trust.pem().unwrap()).unwrap());
        (
            server.clone(),
            server.host().unwrap().to_owned().try_into().unwrap(),
            serval_tls::client_config(verifier, None),
        )
    }

    fn follow(&mut self, directions: &Directions, fleet: &SimulatedFleet) {
        *self =
            Self { server: directions.server_for(&self.server).to_owned(), trust: directions.trust_for(&self.trust) };
        let (server, name, tls) = self.target();
        fleet.target().redirect(server, name, tls);
        fleet.set_report(serval_report::HostReport {
            faults: Some(Default::default()),
            endpoint: Some(self.server.to_string()),
            trusts: Some(self.trust.fingerprints()),
            ..Default::default()
        });
    }
}

#[needs::test(calico)]
fn a_fleet_gets_a_new_endpoint_and_a_new_ca_while_policy_flows() {
    serval_loadtest::machine::make_room_for(HOSTS).unwrap();
    let stage = site::cluster("3.32");
    network::sh(&format!("ip address add {NEW}/24 dev bridge0"));
    let _typha = site::typha(&stage, "3.32", 5473);
    stage.world.declare(json!({"endpoint": format!("https://{ADDRESS}"), "scaling": {"maxReplicas": 1}}));
    let mut gateway = stage.replica(ADDRESS).set("HOST", "0.0.0.0").set("TYPHA_ENDPOINT", "127.0.0.1:5473").start();
    let (dir, mut changes) = (gateway.setup.dir.path().to_owned(), 0u32);
    let churn = || {
        changes += 1;
        site::create(&stage, "GlobalNetworkSet", "churn", json!({"nets": [format!("{}/32", Ipv4Addr::from(changes))]}));
    };
    kubelet::during(&stage.world, &dir, churn, || {
        site::allow_only(&stage, PORTS[0]);
        let mut metal = Metal::join("3.32", &stage.enroll(&["db-1", "--interface=*", "--label=role=db"]));
        let (_agent, off) = (metal.agent(), stage.joined(&["off"]));
        metal.wait_for_open(&PORTS[..1]);
        assert!(!metal.reaches((NEW, ADDRESS.port()).into()), "the failsafes have nothing to follow");
        let watch = Watch::start(&metal.machine, PORTS[2]);
        let mut position = Position { server: format!("https://{ADDRESS}"), trust: directions(&stage).authorities };
        let ((server, name, tls), token) =
            (position.target(), stage.world.cluster.token("serval-hosts", "tigera-noncluster-host"));
        let target = FleetTarget::new(server, name, tls, None).with_tokens(&[token.unwrap()]).unwrap();
        let fleet = SimulatedFleet::start(
            target,
            Arc::new(KeyCatalog::learning()),
            FleetPlan { reconnects: true, ..FleetPlan::new(HOSTS) },
        )
        .unwrap();
        eventually("every host is in sync", || fleet.synced().unwrap() == HOSTS as u64);

        // After each step the replica is replaced, which is harsher than a rollout, and a new policy must arrive.
        let (mut turn, mut longest) = (0, Duration::ZERO);
        let mut settle = |metal: &mut Metal, is_done: &dyn Fn(&Directions, &Metal) -> bool| {
            metal.until("the step has reached the host", |metal| is_done(&directions(&stage), metal));
            position.follow(&directions(&stage), &fleet);
            let started = Instant::now();
            gateway.restart();
            turn += 1;
            site::allow_only(&stage, PORTS[turn % 2]);
            metal.wait_for_open(&[PORTS[turn % 2]]);
            longest = longest.max(started.elapsed());
            metal.until("every host is back", |_| {
                gateway.metric("streams") > HOSTS as u64 && fleet.synced().unwrap() == HOSTS as u64
            });
        };
        let has_followed = |directions: &Directions, metal: &Metal| {
            let pem = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, directions.authorities.pem().unwrap());
            [directions.endpoint.clone(), pem]
                .iter()
                .all(|it| metal.host.read("etc/kubeconfig").contains(&format!("\"{it}\"")))
        };

        stage.world.send("PATCH", RESOURCE, json!({"spec": {"endpoint": format!("https://{NEW}:8449")}}));
        settle(&mut metal, &|directions, metal| !directions.former.is_empty() && has_followed(directions, metal));
        let awake = off.agent(&[]);
        stage.ctl(&["endpoint", "drop", "192.0.2.1"]);
        drop(awake);
        settle(&mut metal, &|directions, _| directions.former.is_empty());

        stage.ctl(&["ca", "rotate"]);
        settle(&mut metal, &|directions, metal| directions.is_changing && has_followed(directions, metal));
        let refusal = run(&mut stage.servalctl(&["ca", "advance", "--timeout=10s"])).unwrap_err();
        assert!(refusal.contains("not ready (off: it is not connected)"), "{refusal}");
        stage.ctl(&["ca", "advance", "--force"]);
        stage.world.condition("CARotation", "True", "serves with the new");
        stage.world.condition("Progressing", "False", "");
        settle(&mut metal, &has_followed);
        let _back = off.agent(&[]);
        stage.ctl(&["ca", "advance"]);
        settle(&mut metal, &|directions, metal| !directions.is_changing && has_followed(directions, metal));
        off.wait_until_ready();

        watch.was_never_open();
        let gap = fleet.totals().longest_gap_seconds;
        println!(
            "policy reached the firewall within {longest:?} of a restart; simulated hosts were away for {gap:.1} s at most"
        );
        assert!(gap < 60.0 && longest.as_secs() < 60);
    });
}
