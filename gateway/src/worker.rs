//! One thread with its own listeners, connections and ring.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{net::TcpListener, time::timeout};

use crate::{
    accept::{Acceptor, Port},
    fanout::EventLoop,
};

/// How long uploads and other requests get to finish once the last stream is closed.
const LAST_REQUESTS: Duration = Duration::from_secs(5);

pub struct Worker {
    pub https: std::net::TcpListener,
    pub direct: Option<std::net::TcpListener>,
    pub acceptor: Acceptor,
    pub event_loop: EventLoop,
}

impl Worker {
    /// Returns when it has drained, or its driver has failed.
    pub fn run(self) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(async {
            let acceptor = Arc::new(self.acceptor);
            tokio::spawn(acceptor.clone().run(TcpListener::from_std(self.https)?, Port::Https));
            if let Some(direct) = self.direct {
                tokio::spawn(acceptor.clone().run(TcpListener::from_std(direct)?, Port::Direct));
            }
            // As a task, it takes turns with the requests. The main future would be polled ahead of them.
            tokio::spawn(self.event_loop.run()).await??;
            let _ = timeout(LAST_REQUESTS, acceptor.router.finish_requests()).await;
            Ok(())
        });
        runtime.shutdown_background();
        outcome
    }
}
