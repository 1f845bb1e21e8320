//! The Events of hosts.

use crate::installed::world::{World, items, text};

pub const HOST_EVENTS: &str = "/api/v1/namespaces/serval-hosts/events";

/// Each one's message as `kubectl get events` shows it, the oldest first.
pub fn of_hosts(world: &World) -> Vec<String> {
    let mut events = items(&world.get(HOST_EVENTS)["items"]).to_vec();
    events.sort_by(|one, other| text(&one["eventTime"]).cmp(text(&other["eventTime"])));
    events.iter().map(|event| text(&event["message"]).to_owned()).collect()
}

/// What was done to one host, such as `Enrolled`, the oldest first.
pub fn of_host(world: &World, host: &str) -> Vec<String> {
    let what = |message: &String| Some(message.split_once(&format!(" {host} ("))?.0.to_owned());
    of_hosts(world).iter().filter_map(what).collect()
}
