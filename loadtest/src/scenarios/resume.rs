//! What a resume moves, against what a snapshot does.

use anyhow::Result;
use serde_json::json;
use serval_protocol::message::Compression;

use crate::{
    figures::{Figures, rounded},
    fleet::FleetPlan,
    testbed::{Testbed, TestbedArgs},
};

/// Percentages of the keys.
const CHANGED: [f64; 7] = [0.0, 0.1, 1.0, 3.0, 10.0, 30.0, 100.0];

pub fn run(settings: &TestbedArgs) -> Result<Figures> {
    let mut testbed = Testbed::new(settings)?;
    let (mut figures, mut right) = (testbed.figures(1, &testbed.gateway(&[])?)?, 0);
    for percent in CHANGED {
        let held = testbed.workload.content.clone();
        let changes = testbed.workload.change_distinct((settings.keys.get() as f64 * percent / 100.0) as usize);
        testbed.typha.change(changes);
        // It has never seen the host, nor any content but the present one.
        let gateway = testbed.gateway(&[])?;
        let host = testbed.fleet(&[&gateway], FleetPlan { held: Some(held), ..FleetPlan::new(1) })?;
        right += host.holding(&testbed.workload.content);
        let (bytes, resumed) = (host.totals().join_bytes, host.totals().resumes == 1);
        drop(host);
        let snapshot_bytes = |compression| {
            let host = testbed.fleet(&[&gateway], FleetPlan { compression, ..FleetPlan::new(1) })?;
            anyhow::Ok(host.totals().join_bytes)
        };
        let (snappy, zstd) = (snapshot_bytes(Compression::Snappy)?, snapshot_bytes(Compression::Zstd)?);
        if percent == 0.0 {
            figures.row("Snapshot in snappy, in zstd", format!("{snappy}, {zstd} bytes"));
        }
        let [of_snappy, of_zstd] = [snappy, zstd].map(|snapshot| rounded(100.0 * bytes as f64 / snapshot as f64));
        let way = if resumed { "a difference" } else { "a snapshot" };
        figures.row(&format!("{percent}% of keys changed"), format!("{bytes} bytes: {of_snappy}%, {of_zstd}%; {way}"));
        let sizes = json!({"bytes": bytes, "resumed": resumed, "snappy_snapshot": snappy, "zstd_snapshot": zstd});
        figures.data(&format!("changed_{percent}_percent"), sizes);
    }
    figures.converged(right, CHANGED.len());
    Ok(figures)
}
