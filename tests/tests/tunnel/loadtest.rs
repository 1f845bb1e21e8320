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
        ("pair --scope host --hosts 170 --samples 1 --rest 100ms --spacing 10ms", 340),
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

fn report_of(arguments: &str) -> Value {
    run(tools::serval("serval-loadtest").arg("--json").args(arguments.split_whitespace())).unwrap().parse().unwrap()
}

/// The scenario fails if the gateway closes a tunnel, or if a host ends with anything but its scope.
#[test]
fn each_load_is_measured_on_both_streams() {
    let report = report_of(
        "loads --rounds 1 --hosts 20 --pods 10 --labelled 15 --scope-kb 100 --link-kbits 4000 --peers 20 \
         --selectors 50 --nodes 100,400 --threads 2 --updates 5",
    );
    let figure = |load: &str, key: &str, case: &str| report[load][key][case].as_f64().expect(load);
    for load in ["bulk", "bulk-messages", "widen", "tenant", "selectors-50"] {
        for stream in ["cluster", "host"] {
            assert!(["cpu_ms", "kb", "delay_ms"].iter().all(|key| figure(load, key, stream) > 0.0), "{report:#}");
        }
    }
    assert!(figure("slow", "total_kb", "cluster").min(figure("slow", "total_kb", "host")) > 100.0, "{report:#}");
    assert!(
        figure("nodes-400", "kb_per_join", "cluster") > figure("nodes-100", "kb_per_join", "cluster"),
        "{report:#}"
    );
    assert!(figure("threads", "cpu_ms", "many").min(figure("threads", "cpu_ms", "one")) > 0.0, "{report:#}");
}

#[test]
fn every_flow_of_every_host_is_read() {
    let report = report_of("flows --hosts 20 --pods 10 --flows 100 --rounds 1");
    assert_eq!([&report["flows_read"], &report["named_peers"]], [20 * 100, 20 + 10]);
    assert!(report["p99_ratio"].as_f64().unwrap() > 0.0, "{report:#}");
}

#[test]
fn a_host_that_cannot_join_in_time_fails_the_run_after_its_figures() {
    // The link's time is allowed only for the network sets, and the pods are twenty times as large.
    let arguments = "--json loads slow --rounds 1 --scope-kb 1 --link-kbits 100 --pods 5000 --patience 1ms";
    let output = tools::serval("serval-loadtest").args(arguments.split(' ')).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!([&report["slow"]["hosts_wrong"]["cluster"], &report["slow"]["hosts_wrong"]["host"]], [1.0; 2]);
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("was not in sync within"));
}

#[test]
fn a_fleet_in_several_processes_survives_the_loss_of_a_replica() {
    let report = report_of("sizing --hosts 200 --endpoints 400 --pods 10 --generators 2 --replicas 3 --rest 200ms");
    assert_eq!(["hosts_converged", "other_reconnects", "generators"].map(|key| &report[key]), [200, 0, 2]);
    assert_eq!([&report["latency"]["samples"], &report["latency_for_all"]["samples"]], [10 * 160, 200]);
    assert!(report["hosts_moved"].as_u64().unwrap() > 0, "{report:#}");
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

/// The scenario fails unless each command names the hosts, and cuts the flows, that it must.
#[test]
fn exposure_and_diff_are_measured_in_processes_of_their_own() {
    let report = report_of("audit --hosts 12 --pods 20 --policies 12 --rounds 1 --rate 10");
    assert_eq!([&report["narrow"]["flows_cut"], &report["wide"]["flows_cut"]], [1, 12]);
    let figure = |key: &str| report["exposure"][key].as_f64().unwrap();
    assert!(figure("peak_mib") > 0.0 && figure("p99_ratio") > 0.0, "{report:#}");
}
