//! Finds the hosts that cannot work from a scope, before replicas that send the whole stream move to scopes.

use std::{
    collections::{BTreeMap, HashSet},
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use serval_cli::printable;
use serval_k8s::kinds;
use serval_listing::{ListedStream, Listing};
use serval_plan::{HostReasons, Inputs, MOVE_IS_HELD, names, resource::NonClusterHostStatus};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::context::LeaderContext;

const INTERVAL: Duration = Duration::from_secs(30);
/// A host may be on its way to another replica, so it counts for this long after it was last seen.
const MEMORY: Duration = Duration::from_secs(100);
/// The Deployment waits for the first look. So that is tried for this long, and then the move is held back.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
/// For one look at all replicas.
const DEADLINE: Duration = Duration::from_secs(60);
/// An agent that has none of these has found a HostEndpoint under its Felix's name.
const WITHOUT_ENDPOINT: [&str; 3] = ["NoHostEndpoint", "NoPolicy", "DatastoreNotReady"];

/// Stands for hosts that have not been seen. No host can have this name.
const UNKNOWN_HOST: &str = "a host";
const SEEN_EARLIER: &str = "was named here before the controller restarted";
const UNASKED: &str = "may be on a replica that the controller cannot ask";

/// Each host with its reason, and when that was last seen.
type Sightings = BTreeMap<String, (&'static str, Instant)>;

pub async fn run(leader: &LeaderContext<'_>) {
    let mut is_moving = leader.outputs.moves_to_scopes.subscribe();
    while is_moving.wait_for(|is_moving| *is_moving).await.is_ok() {
        tokio::select! {
            never = follow(leader) => match never {},
            _ = is_moving.wait_for(|is_moving| !is_moving) => leader.cache.set_hosts_needing_more(None),
        }
    }
}

async fn follow(leader: &LeaderContext<'_>) -> Infallible {
    let started = Instant::now();
    let mut seen = Sightings::from_iter(was_held(leader).then(|| (UNKNOWN_HOST.to_owned(), (SEEN_EARLIER, started))));
    loop {
        let looked = timeout(DEADLINE, look(leader, &mut seen)).await.unwrap_or_else(|late| Err(late.into()));
        if let Err(error) = &looked {
            if started.elapsed() < PATIENCE {
                sleep(RETRY).await;
                continue;
            }
            warn!("cannot tell whether every host can work from a scope: {}", printable(&format!("{error:#}")));
        }
        leader.cache.set_hosts_needing_more(Some(in_the_way(&mut seen, looked.ok(), Instant::now())));
        sleep(INTERVAL).await;
    }
}

/// Whether an earlier leader has held the move back. The host that it saw may be between two replicas just now.
fn was_held(leader: &LeaderContext<'_>) -> bool {
    let resource = leader.cache.get(&kinds::NON_CLUSTER_HOST.named(names::RESOURCE)).ok().flatten();
    let conditions = resource.map(|resource| NonClusterHostStatus::of(&resource).conditions).unwrap_or_default();
    conditions.iter().any(|condition| condition.message.contains(MOVE_IS_HELD))
}

/// `answered` is the number of replicas, if all of them have answered. A move cannot be undone, so doubt holds it back.
fn in_the_way(seen: &mut Sightings, answered: Option<usize>, now: Instant) -> HostReasons {
    if answered > Some(0) {
        seen.retain(|_, (_, last)| now < *last + MEMORY);
    }
    let unasked = answered.is_none().then(|| (UNKNOWN_HOST.to_owned(), UNASKED));
    seen.iter().map(|(host, (reason, _))| (host.clone(), *reason)).chain(unasked).collect()
}

/// Returns the number of replicas. It asks one at a time, since their lists are long.
async fn look(leader: &LeaderContext<'_>, seen: &mut Sightings) -> Result<usize> {
    let replicas = leader.replicas.running().await?;
    let calico = *leader.outputs.calico.borrow();
    let with_endpoint = calico.and_then(|calico| {
        let kind = kinds::stored(calico, kinds::HOST_ENDPOINTS);
        leader.cache.endpoints(kind, |all| HashSet::from_iter(all.values().map(|it| it.host.clone()))).ok()
    });
    let mut outcome = Ok(replicas.iter().filter(|replica| !replica.is_overdue).count());
    if with_endpoint.is_none() && !replicas.is_empty() {
        outcome = Err(anyhow!("the HostEndpoints cannot be read"));
    }
    for replica in replicas.iter().filter(|replica| !replica.is_overdue) {
        match leader.replicas.get::<Listing>(&replica.name, "/hosts").await {
            Ok(listing) => seen.extend(listing.hosts.iter().filter_map(|stream| {
                let reason = why_no_scope(stream, with_endpoint.as_ref())?;
                Some((printable(stream.enrolled().unwrap_or(&stream.hostname)), (reason, Instant::now())))
            })),
            Err(failure) => outcome = Err(anyhow!("cannot ask {}: {failure}", replica.name)),
        }
    }
    outcome
}

fn why_no_scope(stream: &ListedStream, with_endpoint: Option<&HashSet<String>>) -> Option<&'static str> {
    let has_found_endpoint =
        stream.faults.as_ref().is_some_and(|faults| faults.iter().all(|it| !WITHOUT_ENDPOINT.contains(&it.as_str())));
    let lacks_endpoint = with_endpoint.is_some_and(|hosts| !hosts.contains(&stream.hostname));
    match stream.enrolled() {
        _ if stream.listener != "tunnel" => None,
        Some(_) if stream.syncer != "felix" => Some("runs other parts of calico-node"),
        Some(name) if name != stream.hostname => Some("gives another name than it was enrolled under"),
        _ if has_found_endpoint && lacks_endpoint => Some("has a Felix with another name than its agent"),
        _ if stream.report.as_ref().is_some_and(|report| report.needs_whole_stream) => {
            Some("has a Felix that uses BPF, WireGuard or another name")
        }
        _ => None,
    }
}

#[test]
fn only_a_tunnel_that_a_scope_would_fail_is_named() {
    let own = ListedStream {
        hostname: "db".into(),
        identity: Some("system:serviceaccount:serval-hosts:db".into()),
        listener: "tunnel".into(),
        syncer: "felix".into(),
        faults: Some(vec!["FelixDown".into()]),
        ..ListedStream::default()
    };
    let shared = ListedStream { hostname: "vm".into(), identity: Some("fleet".into()), ..own.clone() };
    let report = serde_json::from_str(r#"{"needsWholeStream":true}"#).unwrap();
    for (stream, reason) in [
        (own.clone(), None),
        (ListedStream { syncer: "bgp".into(), ..own.clone() }, Some("calico-node")),
        (ListedStream { hostname: "vm".into(), ..own.clone() }, Some("enrolled under")),
        (ListedStream { report, ..own }, Some("BPF")),
        (shared.clone(), Some("than its agent")),
        (ListedStream { faults: Some(vec!["NoHostEndpoint".into()]), ..shared.clone() }, None),
        (ListedStream { syncer: "bgp".into(), faults: None, ..shared.clone() }, None),
        (ListedStream { listener: "direct".into(), ..shared }, None),
    ] {
        let found = why_no_scope(&stream, Some(&["db".to_owned()].into()));
        assert_eq!(found.is_some(), reason.is_some(), "{stream:?}");
        assert!(found.unwrap_or_default().contains(reason.unwrap_or_default()), "{stream:?}");
    }
}

#[test]
fn only_replicas_that_all_answer_show_that_no_host_is_in_the_way() {
    let (start, hosts) = (Instant::now(), |found: HostReasons| Vec::from_iter(found.into_keys()));
    let mut seen = Sightings::from([("db".to_owned(), ("has a reason", start))]);
    assert_eq!(hosts(in_the_way(&mut seen, Some(2), start + INTERVAL)), ["db"]);
    assert_eq!(hosts(in_the_way(&mut seen, Some(0), start + MEMORY)), ["db"]);
    assert_eq!(hosts(in_the_way(&mut seen, None, start + MEMORY)), [UNKNOWN_HOST, "db"]);
    assert!(in_the_way(&mut seen, Some(2), start + MEMORY).is_empty());
    assert_eq!(hosts(in_the_way(&mut seen, None, start + MEMORY)), [UNKNOWN_HOST]);
}
