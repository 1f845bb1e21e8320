//! The checks of the policy stream, on a connection of the doctor's own.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serval_net::tunnel::TunnelRefused;
use serval_protocol::{
    client::{ClientError, ClientSession, MaskSource},
    feed::{Publisher, Reception},
    limits::STALE_AFTER,
    message::{ClientHello, FelixNeeds, SyncStatus, SyncerType},
    websocket::Transport,
};
use serval_relay::{UpstreamConnection, now};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{Instant, timeout_at},
};

use super::{
    check::{CheckResult, OrRemedy, fault},
    rights::{MEND_RIGHTS, SEE_GATEWAY},
};
use crate::{cluster::ApiClient, config::DirectTypha, machine::clock, store::StoreView};

/// Without an update. Pings do not count: a gateway that has no store sends those for ever.
const PATIENCE: Duration = Duration::from_secs(10);
/// For the largest snapshot on a slow line.
const DEADLINE: Duration = Duration::from_secs(300);
const READ_SIZE: usize = 64 * 1024;

pub async fn tunnel(api: &ApiClient) -> CheckResult<(UpstreamConnection, String)> {
    let opened = api.open_tunnel().await;
    let remedy = match opened.as_ref().err().and_then(|error| error.downcast_ref::<TunnelRefused>()) {
        Some(refused) if refused.status == 403 => MEND_RIGHTS,
        Some(refused) if refused.status.is_server_error() || refused.status == 429 => SEE_GATEWAY,
        _ => "Have whatever stands before the gateway pass WebSocket upgrades on /typha, or pass TLS through.",
    };
    Ok((opened.or_remedy(remedy)?, "the WebSocket upgrade works".into()))
}

pub async fn typha(typha: &DirectTypha) -> CheckResult<(UpstreamConnection, String)> {
    const RENEW: &str = "Start serval-agent, which renews it. Its log says what the signer answers.";
    let expiry = typha.expiry().or_remedy(RENEW)?;
    if expiry < clock::now() {
        return fault(format!("this host's certificate expired on {}", clock::date(expiry)), RENEW);
    }
    let remedy = "Check with `servalctl status` that Typha is up, then spec.typhaEndpoint.";
    let connection = typha.connect().await.or_remedy(remedy)?;
    Ok((connection, format!("reached, with a certificate that lasts until {}", clock::date(expiry))))
}

/// A host may read no HostEndpoint from the API, but its own are in the stream.
pub async fn sync(connection: UpstreamConnection, name: &str) -> CheckResult<(StoreView, String)> {
    let view = read_snapshot(connection, name).await;
    let remedy = match view.as_ref().err().and_then(|error| error.downcast_ref()) {
        Some(ClientError::Forbidden(_)) => {
            "Give the agent the enrolled name with --hostname, or enroll the host again."
        }
        _ => "The gateway has no current policy to give: see `servalctl status`, and that calico-typha is ready.",
    };
    let (view, updates) = view.or_remedy(remedy)?;
    Ok((view, format!("in sync after {updates} updates")))
}

/// With the number of updates that it took.
async fn read_snapshot(connection: UpstreamConnection, name: &str) -> Result<(StoreView, usize)> {
    let mut publisher = Publisher::default();
    let mut updates = 0;
    let UpstreamConnection { mut stream, transport, received: mut buffer } = connection;
    let mask = (transport == Transport::WebSocket).then_some(rand::random as MaskSource);
    // The agent's tunnel shares this one's scope, which must not grow for a look.
    let needs = Some(FelixNeeds::TunnelsOff);
    let hello = ClientHello { needs, ..ClientHello::relay(name, "serval-doctor", SyncerType::Felix) };
    let mut session = ClientSession::new(hello, mask, now());
    let (started, mut progress) = (Instant::now(), Instant::now());
    buffer.reserve(READ_SIZE);
    loop {
        let mut reception = Reception::new(&mut publisher, now());
        session.receive(&mut buffer, now(), &mut reception)?;
        let received = reception.received.updates;
        updates += received;
        if session.status() == SyncStatus::InSync {
            let age = session.contact().map(|contact| contact.elapsed()).unwrap_or_default();
            ensure!(age <= STALE_AFTER, "the gateway last heard from Typha {} s ago", age.as_secs());
            publisher.flush(now().instant);
            return Ok((StoreView::of(&publisher).context("the stream held no complete store")?, updates));
        }
        progress = if received > 0 { Instant::now() } else { progress };
        buffer.clear();
        let exchange = async {
            stream.write_all(&session.take_output()).await?;
            stream.flush().await?;
            stream.read_buf(&mut buffer).await
        };
        let read = timeout_at((progress + PATIENCE).min(started + DEADLINE), exchange).await;
        let late = |_| anyhow!("not in sync after {updates} updates in {} s", started.elapsed().as_secs());
        ensure!(read.map_err(late)?? > 0, "the server closed the connection");
    }
}
