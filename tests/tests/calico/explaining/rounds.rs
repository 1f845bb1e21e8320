//! A cluster whose policies are replaced in each round.

use std::env;

use http::Method;
use serde_json::{Value, json};
use serval_tests::{
    gateway::Gateway,
    installed::{stage::Stage, world::text},
    network::GATEWAY,
    process::{Process, run},
};

use super::cases::Object;
use crate::{metal::Metal, site};

/// It comes before the seeded tiers, and its end passes.
pub const MARK_TIER: &str = "mark";

pub struct Rounds {
    objects: Vec<Object>,
    marks: u16,
    _gateway: Gateway,
    _typha: Process,
    pub stage: Stage,
}

pub fn number(variable: &str, default: u64) -> u64 {
    env::var(variable).map_or(default, |text| text.parse().unwrap())
}

impl Rounds {
    pub fn new(version: &str) -> Self {
        let stage = site::bare_cluster(version);
        stage.world.suspend_admission();
        let typha = site::typha(&stage, version, 5473);
        stage.declare(site::ADDRESS);
        let gateway = site::gateway(&stage, site::ADDRESS);
        stage.world.run_pods("serval", GATEWAY);
        site::create(&stage, "Tier", MARK_TIER, json!({"order": 1, "defaultAction": "Pass"}));
        for kind in ["GlobalNetworkPolicy", "StagedGlobalNetworkPolicy"] {
            site::create(
                &stage,
                kind,
                "mark.mark",
                json!({"tier": MARK_TIER, "selector": "all()", "types": ["Ingress"]}),
            );
        }
        Self { objects: Vec::new(), marks: 40_000, _gateway: gateway, _typha: typha, stage }
    }

    /// Replaces the last round's objects. One that the CRD refuses is left out.
    pub fn write(&mut self, objects: Vec<Object>) {
        let api = &self.stage.world.cluster.api;
        for (collection, body) in std::mem::replace(&mut self.objects, objects) {
            api.call(Method::DELETE, &format!("{collection}/{}", text(&body["metadata"]["name"])), Value::Null)
                .unwrap();
        }
        self.objects.retain(|(collection, body)| api.call(Method::POST, collection, body.clone()).is_ok());
    }

    /// Returns once every kernel has all that was written. Felix writes its tables side by side, so only a second mark
    /// shows that it has finished with the first.
    pub fn settle(&mut self, metals: &mut [Metal]) {
        self.mark();
        // Some of the objects are invalid. `wait` names those once the hosts have all others.
        if let Err(error) = run(&mut self.stage.servalctl(&["wait"])) {
            assert!(error.contains("Typha discards") && !error.contains("timed out"), "{error}");
        }
        for _ in 0..2 {
            let port = self.mark();
            for metal in &mut *metals {
                metal.until("the mark is in the kernel", |metal| metal.rules().contains(&port));
            }
        }
    }

    /// Writes policies that only log.
    fn mark(&mut self) -> String {
        self.marks += 1;
        let rule = json!({"action": "Log", "protocol": "SCTP", "destination": {"ports": [self.marks]}});
        for plural in ["globalnetworkpolicies", "stagedglobalnetworkpolicies"] {
            site::patch(&self.stage, plural, "mark.mark", json!({"ingress": [rule]}));
        }
        format!("--dports {} ", self.marks)
    }
}
