//! A worker's streams, as `GET /hosts`, `GET /facts`, `GET /delivery` and `GET /flows` need them.

use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

use serval_listing::{ListedStream, Receipt, TunnelId};
use serval_protocol::{message::SyncerType, websocket::Transport};
use serval_report::{Exposure, Fault, HostQuestion, Reach};

use super::{
    client::Client,
    feeds::Feeds,
    mail::{FlowTunnel, ListedWithReport, ListingStep},
    stream::HostStream,
    table::StreamTable,
};
use crate::driver::SocketKey;

/// Keys that one step of a listing looks at, which takes a fraction of a millisecond.
const KEYS_AT_ONCE: usize = 512;

/// `wanted` are hosts' names, or addresses that they may have.
pub fn list(table: &mut StreamTable, feeds: &Feeds, wanted: &[String], now: Instant) -> Vec<ListedWithReport> {
    let addresses = Vec::from_iter(wanted.iter().filter_map(|name| name.parse().ok()));
    let claims_one =
        |client: &Client| client.report.as_ref().is_some_and(|report| addresses.iter().any(|it| report.may_claim(*it)));
    let is_wanted = |client: &Client| {
        wanted.is_empty() || wanted.iter().any(|name| Some(&**name) == host_of(client)) || claims_one(client)
    };
    table.streams().filter(|stream| is_wanted(&stream.client)).filter_map(|it| describe(it, feeds, now)).collect()
}

pub fn list_some(
    table: &mut StreamTable,
    feeds: &Feeds,
    from: SocketKey,
    now: Instant,
) -> ListingStep<ListedWithReport> {
    step(table, from, |stream| describe(stream, feeds, now))
}

/// It copies the report.
pub fn with_report((stream, report): ListedWithReport) -> ListedStream {
    ListedStream { report: report.filter(|report| report.has_details()).map(Arc::unwrap_or_clone), ..stream }
}

/// The questions go out as a broadcast does, so one that begins meanwhile shares their sends and does not wait for them.
pub fn ask_in_force(table: &mut StreamTable, number: Option<u64>) -> Vec<Receipt> {
    let (mut receipts, mut is_any_due) = (Vec::with_capacity(table.len()), false);
    for stream in table.streams().filter(|stream| stream.session.syncer() == Some(SyncerType::Felix)) {
        is_any_due |= number.is_some_and(|number| stream.session.ask(number, HostQuestion::InForce));
        receipts.extend(receipt(&stream.client, number.map_or(Reach::Replica, |it| stream.session.reach(it))));
    }
    if is_any_due {
        table.sweep();
    }
    receipts
}

pub fn flow_tunnels(table: &mut StreamTable, from: SocketKey) -> ListingStep<FlowTunnel> {
    step(table, from, |stream| flow_tunnel(stream))
}

fn step<T>(table: &mut StreamTable, from: SocketKey, item: impl Fn(&mut HostStream) -> Option<T>) -> ListingStep<T> {
    let end = table.keys().min(from + KEYS_AT_ONCE);
    let items = (from..end).filter_map(|key| item(table.get(key)?)).collect();
    (items, (end < table.keys()).then_some(end))
}

fn flow_tunnel(HostStream { session, ticket, client, .. }: &HostStream) -> Option<FlowTunnel> {
    let greeting = client.greeting.as_ref().filter(|greeting| greeting.syncer == SyncerType::Felix)?;
    let hindrance = match (client.is_agent(), greeting.answers_flows) {
        (false, _) => Some("its Felix connects with no agent, and only an agent keeps flows"),
        (true, false) => Some("its agent is too old to keep flows"),
        (true, true) => None,
    };
    Some(FlowTunnel {
        stream: *ticket,
        host: host_of(client)?.to_owned(),
        is_enrolled: client.lease.as_ref().is_some_and(|lease| lease.grant.host().is_some()),
        hindrance,
        is_in_sync: session.is_in_sync(),
        since: client.since,
    })
}

/// An enrolled host speaks only for itself, whatever name it gives.
fn host_of(client: &Client) -> Option<&str> {
    let enrolled = client.lease.as_ref().and_then(|lease| lease.grant.host());
    enrolled.or(Some(&client.greeting.as_ref()?.hostname))
}

fn tunnel_of(client: &Client) -> Option<TunnelId> {
    // A Felix fills in the connection id too, with another meaning.
    let is_agents_tunnel = client.is_agent() && client.transport == Transport::WebSocket;
    TunnelId::from_connection_id(client.greeting.as_ref()?.connection_id).filter(|_| is_agents_tunnel)
}

fn receipt(client: &Client, reach: Reach) -> Option<Receipt> {
    let report = client.report.as_ref();
    let firewall = report.and_then(|report| report.firewall);
    // A break-glass holds no change up.
    let gravest =
        report.and_then(|report| report.faults?.iter().find(|fault| *fault != Fault::BreakGlass)).map(Fault::name);
    let hindrance = gravest.or(firewall.filter(|state| state.unstored).map(|_| "StoredCopyOld"));
    Some(Receipt {
        host: host_of(client)?.to_owned(),
        agent: tunnel_of(client).map(|tunnel| tunnel.agent),
        reach,
        fault: hindrance.filter(|_| reach != Reach::Felix).map(str::to_owned),
        unchecked: firewall.is_none_or(|state| state.exposure == Exposure::Unchecked),
        quarantines: firewall.and(report).map(|report| report.quarantines),
    })
}

/// `None` before the hello.
fn describe(stream: &mut HostStream, feeds: &Feeds, now: Instant) -> Option<ListedWithReport> {
    let lag = stream.session.lag(&feeds.view(stream.ticket, &mut stream.client), now);
    let client = &stream.client;
    let greeting = client.greeting.as_ref()?;
    let faults = client.report.as_ref().and_then(|report| report.faults);
    let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let ago = |time| clock.saturating_sub(time).as_secs().cast_signed();
    let listed = ListedStream {
        hostname: greeting.hostname.to_string(),
        identity: client.user().map(str::to_owned),
        peer: client.peer.to_string(),
        listener: client.listener().to_owned(),
        syncer: greeting.syncer.name().to_owned(),
        agent_version: client.is_agent().then(|| greeting.version.to_string()),
        felix_version: client.felix_version().map(str::to_owned),
        connected_since: ago(client.since.elapsed()),
        last_heard: ago(stream.session.silence(now)),
        in_sync: stream.session.is_in_sync(),
        lag_seconds: lag.as_secs_f64(),
        faults: faults.map(|faults| faults.iter().map(|fault| fault.name().to_owned()).collect()),
        tunnel: tunnel_of(client),
        scope: feeds.scopes_of(client).map(|_| Default::default()),
        report: None,
    };
    Some((listed, client.report.clone()))
}
