//! One thread with its own listeners, connections and ring.

use std::{net, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{net::TcpListener, time::timeout};

use crate::{
    accept::{Acceptor, ListeningPort},
    fanout::EventLoop,
};

/// How long uploads and other requests get to finish once the last stream is closed.
const LAST_REQUESTS: Duration = Duration::from_secs(5);

/// Returns when it has drained, or its driver has failed.
pub fn run(
    https: net::TcpListener,
    direct: Option<net::TcpListener>,
    acceptor: Acceptor,
    event_loop: EventLoop,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let acceptor = Arc::new(acceptor);
        tokio::spawn(acceptor.clone().run(TcpListener::from_std(https)?, ListeningPort::Https));
        if let Some(direct) = direct {
            tokio::spawn(acceptor.clone().run(TcpListener::from_std(direct)?, ListeningPort::Direct));
        }
        // As a task, it takes turns with the requests. The main future would be polled ahead of them.
        tokio::spawn(event_loop.run()).await??;
        let _ = timeout(LAST_REQUESTS, acceptor.router.finish_requests()).await;
        Ok(())
    });
    runtime.shutdown_background();
    outcome
}
