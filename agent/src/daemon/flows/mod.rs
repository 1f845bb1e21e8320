//! Fetches the kernel's counts of connections, judges them, keeps their history, and answers questions about it.
//!
//! All of that happens on a thread of its own, so none of it can delay policy or end the agent.

pub mod answer;
mod export;
mod judging;
mod recorder;
mod revisions;
mod signal;
mod storage;

use std::{sync::Arc, thread};

use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use self::recorder::FlowRecorder;
pub use self::revisions::PolicyWatch;
use super::flow_desk::FlowDesk;
use crate::files::StateDir;

/// In legacy mode there is no `policy`. The result ends once the history has been stored after `stop`.
pub fn start(
    state: StateDir,
    is_on: bool,
    desk: Arc<FlowDesk>,
    policy: Option<Arc<PolicyWatch>>,
    stop: CancellationToken,
) -> impl Future {
    let (running, ended) = oneshot::channel::<()>();
    let queries = desk.take_queries();
    let record = move || {
        let _running = running;
        let Some(queries) = queries else { return };
        let recorder = FlowRecorder::new(state, is_on, desk, policy);
        if let Err(error) = serval_cli::block_on(recorder.run(queries, stop)) {
            warn!("no flows are kept: {error:#}");
        }
    };
    if let Err(error) = thread::Builder::new().name("flows".to_owned()).spawn(record) {
        warn!(%error, "no flows are kept, since their thread cannot start");
    }
    ended
}
