//! What a replica makes of its Typha, and says of it.

use serde_json::Value;
use serval_loadtest::gateway::{get, metric};
use serval_tests::{
    gateway::Setup,
    process::{eventually, run},
    tools,
};

#[test]
fn a_typha_that_is_behind_is_counted_and_another_is_tried_first() {
    let gateway = Setup::new().start();
    let serve = |value: &str, revision: &str| {
        let link = gateway.typha().accept();
        link.send_at(revision, &[("/a", value)]);
        link.in_sync();
        link
    };
    let (link, mut host) = (serve("new", "20"), gateway.host());
    host.converge(&[("/a", "new")]);
    let digest = gateway.metric("store_digest");
    drop(link);

    let _behind = serve("old", "10");
    gateway.process.wait_for_output("the upstream is behind: it has an earlier revision of /a").unwrap();
    assert_eq!((gateway.metric("upstream_behind_total"), gateway.metric("store_digest")), (1, digest));
    let _link = serve("newer", "30");
    host.converge(&[("/a", "newer")]);
    assert_eq!(host.view.updates.len(), 2);
    assert_ne!(gateway.metric("store_digest"), digest);
}

#[test]
fn the_series_of_calicos_dashboard_follow_what_happens() {
    let gateway = Setup::new().set("PING_INTERVAL", "50ms").start();
    let (link, mut host) = (gateway.typha().serve(&[("/a", "1"), ("/b", "1")]), gateway.host());
    host.converge(&[("/a", "1"), ("/b", "1")]);
    link.send(&[("/a", "1"), ("/b", "2")]);
    host.read_until(|_| metric(gateway.health, "typha_ping_latency_count").unwrap() > 0.0);
    let typha = |name: &str| metric(gateway.health, &format!("typha_{name}")).unwrap();
    eventually("the change is counted", || {
        typha("client_latency_secs_count") == 1.0 && typha("updates_skipped") == 1.0
    });
    let names = ["connections_accepted", "connections_streaming", "updates_total", "cache_size", "breadcrumb_size_sum"];
    assert_eq!(names.map(typha), [1.0, 1.0, 4.0, 2.0, 1.0]);
    for name in
        ["client_write_latency_secs", "client_snapshot_send_secs", "snapshot_raw_bytes", "snapshot_compressed_bytes"]
    {
        assert!(typha(name) > 0.0, "{name}");
    }
    let page = get(gateway.health, "/metrics").unwrap().1;
    assert!(page.contains("\ntypha_connections_dropped 0\n") && page.ends_with("# EOF\n"));
}

/// These are counts of bytes, which no machine's speed changes.
#[test]
fn a_resume_on_a_fresh_replica_moves_little() {
    let report: Value =
        serde_json::from_str(&run(tools::serval("serval-loadtest").args(["resume", "--json"])).unwrap()).unwrap();
    let figure = |percent: &str, name: &str| report[format!("changed_{percent}_percent")][name].as_f64().unwrap();
    for (percent, share) in [("0", 0.0), ("0.1", 0.01), ("1", 0.05)] {
        assert!(figure(percent, "bytes") <= 2000.0 + share * figure(percent, "snappy_snapshot"), "{report:#}");
    }
    for percent in ["3", "10", "30", "100"] {
        assert!(figure(percent, "bytes") <= 1.1 * figure(percent, "zstd_snapshot"), "{report:#}");
    }
}
