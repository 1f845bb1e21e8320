//! What the agent and `serval-agent netfilter` both do as services.

use std::{convert::Infallible, io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::{net::TcpListener, sync::Semaphore, time::sleep};
use tracing::warn;

/// After a failure to accept, which would otherwise repeat at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub fn notify_ready() {
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        warn!(%error, "cannot tell systemd that the unit is ready");
    }
}

/// `setting` is the flag that gave the address.
pub async fn bind(setting: &str, address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("{setting}: cannot listen on {address}"))
}

pub async fn next_connection<S, A, F: Future<Output = io::Result<(S, A)>>>(accept: impl Fn() -> F) -> S {
    loop {
        match accept().await {
            Ok((stream, _)) => return stream,
            Err(error) => warn!(%error, "cannot accept a connection"),
        }
        sleep(ACCEPT_PAUSE).await;
    }
}

/// Serves each connection on a task of its own. Those past `most` wait in the kernel's queue.
pub async fn serve_each<S, A, F, T>(most: usize, accept: impl Fn() -> F, mut serve: impl FnMut(S) -> T) -> Infallible
where
    F: Future<Output = io::Result<(S, A)>>,
    T: Future<Output = ()> + Send + 'static,
{
    let places = Arc::new(Semaphore::new(most));
    loop {
        let place = places.clone().acquire_owned().await;
        let serving = serve(next_connection(&accept).await);
        tokio::spawn(async move {
            serving.await;
            drop(place);
        });
    }
}
