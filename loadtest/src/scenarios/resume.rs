//! What a resume moves, against what a snapshot does.

use anyhow::Result;
use serval_protocol::message::Compression;

use crate::{
    figures::{Figures, rounded},
    fleet::{FleetPlan, JoinTotals},
    gateway::GatewayProcess,
    testbed::{Testbed, TestbedArgs},
};

/// Percentages of the keys.
const CHANGED: [f64; 7] = [0.0, 0.1, 1.0, 3.0, 10.0, 30.0, 100.0];

pub fn run(settings: &TestbedArgs) -> Result<Figures> {
    let mut testbed = Testbed::new(settings)?;
    let (mut figures, mut right) = (testbed.figures(1, &testbed.gateway()?)?, 0);
    for percent in CHANGED {
        let held = testbed.workload.content.clone();
        let changes = testbed.workload.change_distinct((settings.keys.get() as f64 * percent / 100.0) as usize);
        testbed.typha.change_and_wait(changes)?;
        // It has never seen the host, nor any content but the present one.
        let gateway = testbed.gateway()?;
        let (resume, is_right) = join(&testbed, &gateway, FleetPlan { held: Some(held), ..FleetPlan::new(1) })?;
        right += usize::from(is_right);
        let [snappy, zstd] = [Compression::Snappy, Compression::Zstd].map(|compression| {
            join(&testbed, &gateway, FleetPlan { compression, ..FleetPlan::new(1) })
                .map(|(totals, _)| totals.join_bytes)
        });
        let (snappy, zstd, bytes) = (snappy?, zstd?, resume.join_bytes);
        if percent == 0.0 {
            figures.row("Snapshot in snappy, in zstd", format!("{snappy}, {zstd} bytes"));
        }
        let [of_snappy, of_zstd] = [snappy, zstd].map(|snapshot| rounded(100.0 * bytes as f64 / snapshot as f64));
        let way = if resume.resumes == 1 { "a difference" } else { "a snapshot" };
        figures.row(&format!("{percent}% of keys changed"), format!("{bytes} bytes: {of_snappy}%, {of_zstd}%; {way}"));
        figures.data(
            &format!("changed_{percent}_percent"),
            serde_json::json!({"bytes": bytes, "resumed": resume.resumes == 1, "snappy_snapshot": snappy, "zstd_snapshot": zstd}),
        );
    }
    figures.converged(right, CHANGED.len());
    Ok(figures)
}

fn join(testbed: &Testbed, gateway: &GatewayProcess, plan: FleetPlan) -> Result<(JoinTotals, bool)> {
    let fleet = testbed.fleet([gateway], plan)?;
    Ok((fleet.totals(), fleet.holding(&testbed.workload.content) == 1))
}
