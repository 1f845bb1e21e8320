//! What the API server does while something else is measured.

use std::time::Instant;

use anyhow::Result;
use http::Method;
use serde_json::Value;

use crate::cluster::LocalCluster;

#[derive(Debug, Clone, Copy, Default)]
pub struct ApiWork {
    /// In seconds, whatever caused it.
    cpu: f64,
    seconds: f64,
    /// Of tokens and of rights, by its own count.
    pub reviews: f64,
}

impl ApiWork {
    pub fn during<T>(cluster: &LocalCluster, work: impl FnOnce() -> Result<T>) -> Result<(T, Self)> {
        let count = || cluster.api.requests(&["tokenreviews", "subjectaccessreviews"]);
        let before = count()?;
        collect_garbage(cluster)?;
        let started = Instant::now();
        let (output, cpu) = cluster.api_server_usage()?.cpu_during(0.0, work)?;
        let seconds = started.elapsed().as_secs_f64();
        Ok((output, Self { cpu, seconds, reviews: count()? - before }))
    }

    pub fn cores(self) -> f64 {
        self.cpu / self.seconds
    }

    pub fn reviews_a_second(self) -> f64 {
        self.reviews / self.seconds
    }

    /// Its CPU seconds beyond what it would have used anyway, going by a time of `rest`.
    pub fn cpu_beyond(self, rest: Self) -> f64 {
        (self.cpu - rest.cores() * self.seconds).max(0.0)
    }
}

/// Go collects at least every two minutes, which would land in some measurement and outweigh it. After this, only what a
/// measurement allocates leads to a collection.
pub fn collect_garbage(cluster: &LocalCluster) -> Result<()> {
    cluster.api.call(Method::GET, "/debug/pprof/heap?gc=1", Value::Null).map(drop)
}
