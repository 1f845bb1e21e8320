//! The scenarios that need real Typha, at a size that only shows that they work.

use std::fs;

use serde_json::Value;
use serval_tests::{process::run, tools};

use crate::world::World;

fn loadtest(arguments: &str) -> String {
    let variables =
        ["PATH", "KUBEBUILDER_ASSETS", "CALICO_BIN"].map(|name| (name, std::env::var_os(name).unwrap_or_default()));
    run(tools::serval("serval-loadtest").envs(variables).arg("--json").args(arguments.split(' '))).unwrap()
}

#[needs::test(calico, io_uring)]
fn compare_measures_typha_and_each_driver() {
    let crds = tools::data("calico-3.32-crds.yaml");
    let size = "--hosts 20 --endpoints 20 --rounds 1 --rest 200ms --updates 2 --spacing 100ms --burst 5 --pods 20 --churn 200ms";
    let size = format!("{size} --drivers uring,epoll --side-by-side 6");
    let report: Value = serde_json::from_str(&loadtest(&format!("compare {size} --crds {}", crds.display()))).unwrap();
    for server in ["typha", "uring", "epoll", "scoped"] {
        assert!(report["rounds"][server][0]["burst_p99_ms"].as_f64().unwrap() > 0.0, "{report:#}");
    }
    let scoped = |key: &str| report[key]["scoped"].as_f64().unwrap();
    assert!(scoped("reviews_per_join") >= 2.0 && report["reviews_per_join"]["typha"] == 0.0, "{report:#}");
    assert!(scoped("reviews_per_move") < 1.0 && scoped("resumed_share") == 1.0, "{report:#}");
    let paired = |key: &str| report[format!("side_by_side_cpu_us_{key}")].clone();
    for driver in [0, 1] {
        assert!(paired("with_pings")[driver].as_f64().unwrap() > 0.0, "{report:#}");
        assert!(paired("with_pings")[driver].as_f64() >= paired("per_update")[driver].as_f64(), "{report:#}");
    }
    let [a, b]: [f64; 2] = serde_json::from_value(paired("with_pings_ratio_by_round")).unwrap();
    assert!(a > 0.0 && b > 0.0 && paired("with_pings_ratio").as_f64().unwrap() > 0.0, "{report:#}");
}

#[needs::test(calico)]
fn a_real_host_is_measured_on_both_streams() {
    let crds = tools::data("calico-3.32-crds.yaml");
    let arguments = format!("felix --endpoints 400 --pods 200 --rounds 1 --churn 1s --crds {}", crds.display());
    let report: Value = serde_json::from_str(&loadtest(&arguments)).unwrap();
    assert!(report["kb_to_start"]["ratio"].as_f64().unwrap() > 1.0, "{report:#}");
}

#[needs::test(calico)]
fn two_machines_time_one_machines_changes_and_their_reports_merge() {
    let mut world = World::unscoped("3.32", "auto");
    world.site.cluster.apply("{apiVersion: crd.projectcalico.org/v1, kind: HostEndpoint, metadata: {name: spare}, spec: {node: spare, interfaceName: eth0}}").unwrap();
    world.run_typha("3.32");
    let remote = format!("remote --kubeconfig {}", world.gateway.kubeconfig("host", &world.site.host_token).display());
    let patch = "--patch /apis/crd.projectcalico.org/v1/hostendpoints/spare --admin-kubeconfig";
    let reports = std::thread::scope(|scope| {
        let watching = scope.spawn(|| loadtest(&format!("{remote} --hosts 7 --time 20s")));
        world.gateway.wait_for_metric("streams_synced_total", 7);
        let changing =
            loadtest(&format!("{remote} --hosts 3 --time 4s {patch} {}", world.site.cluster.kubeconfig.display()));
        [watching.join().unwrap(), changing]
    });
    let paths = ["a.json", "b.json"].map(|name| world.site.cluster.dir().join(name).display().to_string());
    paths.iter().zip(reports).for_each(|(path, report)| fs::write(path, report).unwrap());
    let merged: Value = serde_json::from_str(&loadtest(&format!("merge {}", paths.join(" ")))).unwrap();
    assert_eq!(["hosts_converged", "contents", "timed_updates"].map(|name| &merged[name]), [10, 1, 40]);
}
