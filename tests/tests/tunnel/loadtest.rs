//! The load test itself, at a size that only shows that it works.

use serde_json::Value;
use serval_loadtest::{
    fleet::{FleetPlan, FleetTarget, SimulatedFleet},
    workload::Workload,
};
use serval_tests::{
    gateway::{Setup, TOKEN},
    process::{eventually, run, wait_for},
    tools,
};

#[test]
fn fanout_reports_a_converged_fleet() {
    let arguments = "fanout --hosts 40 --keys 500 --rest 100ms --updates 5 --burst 20 --threads 2 --json";
    let output = run(tools::serval("serval-loadtest").args(arguments.split(' '))).unwrap();
    let report: Value = serde_json::from_str(&output).unwrap();
    assert_eq!([&report["hosts_converged"], &report["upstream_connections"]], [40, 1]);
    assert_eq!([&report["single_latency"]["samples"], &report["burst_latency"]["samples"]], [40 * 5, 40 * 20]);
    assert!(report["cpu_ms_per_join"].as_f64().unwrap() > 0.0 && report["peak_rss_mib"].as_f64().unwrap() > 0.0);
}

#[test]
fn scale_gives_each_size_its_ratio_to_the_first() {
    let arguments = "scale --sizes 110,120 --rounds 1 --keys 100 --rest 100ms --updates 1 --json";
    let report: Value = run(tools::serval("serval-loadtest").args(arguments.split(' '))).unwrap().parse().unwrap();
    let [first, second] = [0, 1].map(|case| &report["cpu_ms_per_reconnect"][case]);
    let ratio = second["median"].as_f64().unwrap() / first["median"].as_f64().unwrap();
    assert!(second["hosts"] == 120 && (second["ratio"].as_f64().unwrap() - ratio).abs() < 1e-6, "{report:#}");
}

#[test]
fn the_scenarios_with_faults_end_with_every_host_right() {
    for (scenario, hosts) in [
        ("failover --hosts 30", 30),
        ("stall --hosts 20 --step 100ms", 20),
        ("stall --stragglers --hosts 5 --step 100ms", 15),
        ("agent --warm-up 1ms --rest 100ms", 1),
        ("pair --hosts 5 --samples 1 --rest 100ms", 10),
        ("large --hosts 5 --rate 100 --burst-time 500ms --rounds 1", 16),
    ] {
        let output = run(tools::serval("serval-loadtest").args(scenario.split(' ')).args(["--keys", "500", "--json"]));
        assert_eq!(serde_json::from_str::<Value>(&output.unwrap()).unwrap()["hosts_converged"], hosts, "{scenario}");
    }
}

/// The scenario fails unless each host ends with exactly its scope.
#[test]
fn scope_measures_each_shape() {
    for (shape, saves_bytes) in [("groups", true), ("own-policy", true), ("select-all", false)] {
        let arguments = "scope --hosts 170 --pods 600 --rounds 1 --updates 1 --rest 100ms --spacing 10ms --churn 500ms";
        let output =
            run(tools::serval("serval-loadtest").args(arguments.split(' ')).args(["--shape", shape, "--json"]));
        let report: Value = output.unwrap().parse().unwrap();
        assert_eq!(report["kb_per_join"]["ratio"].as_f64().unwrap() > 2.0, saves_bytes, "{report:#}");
    }
}

#[test]
fn the_fleet_notices_a_wrong_value_and_a_key_that_typha_never_had() {
    let (gateway, mut workload) = (Setup::new().start(), Workload::new(1, 0));
    let entry = workload.initial().remove(0);
    let [key, value] = [entry.key(), entry.value()].map(|bytes| str::from_utf8(bytes).unwrap());
    let link = gateway.typha().serve(&[(key, value)]);
    let target = FleetTarget::tunnel([gateway.https], gateway.setup.pki.bundle().unwrap(), TOKEN).unwrap();
    let fleet = SimulatedFleet::start(target, workload.catalog.clone(), FleetPlan::new(3)).unwrap();
    eventually("all hold the content", || fleet.holding(&workload.content) == 3);

    link.send(&[(key, "wrong")]);
    eventually("none does", || fleet.holding(&workload.content) == 0);
    link.send(&[("/stray", "1")]);
    assert!(wait_for("a host fails", || fleet.synced().err()).to_string().contains("Typha never had"));
}
