//! The checks of the policy stream, on a connection of the doctor's own.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use rustls::pki_types::ServerName;
use serval_enrollment::{LegacyTypha, certificate::SERVER_NAME};
use serval_net::{dial, tunnel::Refused};
use serval_protocol::{
    client::{ClientError, ClientSession, MaskSource, Sink},
    feed::{Publisher, Rejection},
    limits::STALE_AFTER,
    message::{ClientHello, SyncStatus, SyncerType, Update},
    websocket::Transport,
};
use serval_relay::{Connection, now};
use serval_tls::{Bundle, Peer, Verifier};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{Instant, timeout_at},
};

use super::{
    Check, OrRemedy, fault,
    rights::{MEND_RIGHTS, SEE_GATEWAY},
};
use crate::{
    api::{self, Api},
    certificate,
    policy::View,
    state::State,
};

/// Without an update. Pings do not count: a gateway that has no store sends those for ever.
const PATIENCE: Duration = Duration::from_secs(10);
/// For the largest snapshot on a slow line.
const DEADLINE: Duration = Duration::from_secs(300);
const READ_SIZE: usize = 64 * 1024;

pub async fn tunnel(api: &Api) -> Check<(Connection, String)> {
    let opened = api.open_tunnel().await;
    let remedy = match opened.as_ref().err().and_then(|error| error.downcast_ref::<Refused>()) {
        Some(refused) if refused.status == 403 => MEND_RIGHTS,
        Some(refused) if refused.status.is_server_error() || refused.status == 429 => SEE_GATEWAY,
        _ => "Have whatever stands before the gateway pass WebSocket upgrades on /typha, or pass TLS through.",
    };
    Ok((opened.or_remedy(remedy)?, "the WebSocket upgrade works".into()))
}

pub async fn typha(typha: &LegacyTypha, state: &State) -> Check<(Connection, String)> {
    const RENEW: &str = "Start serval-agent, which renews it. Its log says what the signer answers.";
    let keys = certificate::load(state).or_remedy(RENEW)?;
    if keys.not_after() < api::now() {
        return fault(format!("this host's certificate expired on {}", api::date(keys.not_after())), RENEW);
    }
    let opened = async {
        let verifier = Verifier::peer(Bundle::from_pem(&typha.ca)?, Peer::common_name(SERVER_NAME));
        let config = Arc::new(serval_tls::client_config(verifier, Some(&keys)));
        dial::tls(dial::tcp(&typha.host, typha.port).await?, ServerName::try_from(typha.host.clone())?, config).await
    };
    let stream = opened.await.or_remedy("Check with `servalctl status` that Typha is up, then spec.typhaEndpoint.")?;
    let connection = Connection { stream: Box::new(stream), transport: Transport::Raw, received: Vec::new() };
    Ok((connection, format!("reached, with a certificate that lasts until {}", api::date(keys.not_after()))))
}

/// A host may read no HostEndpoint from the API, but its own are in the stream.
#[derive(Default)]
struct Search {
    publisher: Publisher,
    updates: usize,
}

impl Sink for Search {
    fn updates(&mut self, updates: &[Update<'_>]) -> Result<(), Rejection> {
        self.updates += updates.len();
        self.publisher.updates(updates)
    }

    fn status(&mut self, status: SyncStatus) -> Result<(), Rejection> {
        self.publisher.status(status)
    }
}

pub async fn sync(connection: Connection, name: &str) -> Check<(View, String)> {
    let mut search = Search::default();
    search.publisher.begin_resync();
    let view = read_snapshot(connection, name, &mut search).await.and_then(|()| {
        search.publisher.flush(now().instant);
        View::of(&search.publisher).context("the stream held no complete store")
    });
    let remedy = match view.as_ref().err().and_then(|error| error.downcast_ref()) {
        Some(ClientError::Forbidden(_)) => {
            "Give the agent the enrolled name with --hostname, or enroll the host again."
        }
        _ => "The gateway has no current policy to give: see `servalctl status`, and that calico-typha is ready.",
    };
    Ok((view.or_remedy(remedy)?, format!("in sync after {} updates", search.updates)))
}

async fn read_snapshot(connection: Connection, name: &str, search: &mut Search) -> Result<()> {
    let Connection { mut stream, transport, received: mut buffer } = connection;
    let mask = (transport == Transport::WebSocket).then_some(rand::random as MaskSource);
    let mut session = ClientSession::new(ClientHello::relay(name, "serval-doctor", SyncerType::Felix), mask, now());
    let (started, mut progress) = (Instant::now(), Instant::now());
    buffer.reserve(READ_SIZE);
    loop {
        let before = search.updates;
        session.receive(&mut buffer, now(), search)?;
        if session.status() == SyncStatus::InSync {
            let age = session.contact().map(|contact| contact.elapsed()).unwrap_or_default();
            ensure!(age <= STALE_AFTER, "the gateway last heard from Typha {} s ago", age.as_secs());
            return Ok(());
        }
        progress = if search.updates > before { Instant::now() } else { progress };
        buffer.clear();
        let exchange = async {
            stream.write_all(&session.take_output()).await?;
            stream.flush().await?;
            stream.read_buf(&mut buffer).await
        };
        let read = timeout_at((progress + PATIENCE).min(started + DEADLINE), exchange).await;
        let late = |_| anyhow!("not in sync after {} updates in {} s", search.updates, started.elapsed().as_secs());
        ensure!(read.map_err(late)?? > 0, "the server closed the connection");
    }
}
