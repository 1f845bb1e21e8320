//! A worker's streams, as `GET /hosts` shows them.

use std::time::{Instant, SystemTime};

use serval_listing::{Connection, TunnelId};
use serval_protocol::websocket::Transport;

use super::{feeds::Feeds, stream::Stream, table::Table};

pub fn list(table: &mut Table, feeds: &Feeds, now: Instant) -> Vec<Connection> {
    table.streams().filter_map(|stream| describe(stream, feeds, now)).collect()
}

/// `None` before the hello.
fn describe(stream: &mut Stream, feeds: &Feeds, now: Instant) -> Option<Connection> {
    let lag = stream.session.lag(&feeds.view(stream.ticket, &mut stream.client), now);
    let client = &stream.client;
    let greeting = client.greeting.as_ref()?;
    let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let ago = |time| clock.saturating_sub(time).as_secs().cast_signed();
    // A Felix fills in the connection id too, with another meaning.
    let is_agents_tunnel = client.is_agent() && client.transport == Transport::WebSocket;
    Some(Connection {
        hostname: greeting.hostname.to_string(),
        identity: client.user().map(str::to_owned),
        peer: client.peer.to_string(),
        listener: client.listener().to_owned(),
        syncer: greeting.syncer.name().to_owned(),
        agent_version: client.is_agent().then(|| greeting.version.to_string()),
        felix_version: greeting.felix_version().map(str::to_owned),
        connected_since: ago(client.since.elapsed()),
        last_heard: ago(stream.session.silence(now)),
        in_sync: stream.session.is_in_sync(),
        lag_seconds: lag.as_secs_f64(),
        faults: greeting.faults.map(|faults| faults.iter().map(|fault| fault.name().to_owned()).collect()),
        tunnel: TunnelId::from_connection_id(greeting.connection_id).filter(|_| is_agents_tunnel),
        scope: feeds.scopes_of(client).map(|_| Default::default()),
    })
}
