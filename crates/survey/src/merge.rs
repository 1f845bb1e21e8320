//! Makes one answer of all the replicas' answers.

use std::collections::BTreeMap;

use futures_util::{Stream, StreamExt, future::join_all, stream::FuturesUnordered};
use serval_flows::{FleetHost, FlowPage, SurveyEvent, decode};

use crate::{ConnectedHost, SurveyFrame, SurveyOpening, SurveyRequest, frame::FrameReader};

/// A message may hold what a replica said, unescaped.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SurveyFailure {
    #[error("no replica of the gateway answers: {0}")]
    NoReplica(String),
    #[error("there is no such host, with a HostEndpoint or connected: {}", .0.join(", "))]
    UnknownHosts(Vec<String>),
    #[error("the selector matches no host")]
    NobodySelected,
}

/// The hosts that are connected, and have neither given their last page nor failed.
#[derive(Default)]
struct AwaitedHosts {
    by_name: BTreeMap<String, AwaitedHost>,
    /// Whether any host is on two replicas, as after a move or if it has a clone.
    has_doubles: bool,
}

struct AwaitedHost {
    /// The replicas that may still answer for it. The first to give a page becomes the only one.
    replicas: Vec<usize>,
    is_enrolled: bool,
}

/// Reads the answers to `request`, each of which comes with its replica's name. An answer's error says why it ended.
///
/// Each selected host is counted once: it gives all of its pages, or is named as unanswered. A failure comes before any
/// event.
pub async fn read_survey<S: Stream<Item = Result<Vec<u8>, String>>>(
    request: &SurveyRequest,
    answers: impl IntoIterator<Item = (&str, S)>,
    mut on_event: impl FnMut(SurveyEvent),
) -> Result<(), SurveyFailure> {
    let (names, mut readers): (Vec<_>, Vec<_>) =
        answers.into_iter().map(|(name, parts)| (name, FrameReader::new(parts))).unzip();
    let openings = join_all(readers.iter_mut().map(FrameReader::next)).await;

    let next_frame = async |replica: usize, mut reader: FrameReader<S>| (replica, reader.next().await, reader);
    let mut reading = FuturesUnordered::new();
    let mut fleet = BTreeMap::new();
    let mut awaited = AwaitedHosts::default();
    let mut failures = Vec::new();
    for (replica, (opening, reader)) in openings.into_iter().zip(readers).enumerate() {
        match opening.and_then(|frame| read_opening(&frame)) {
            Ok(opening) => {
                for (host, is_selected) in opening.fleet {
                    fleet.entry(host.name.clone()).or_insert((host, false)).1 |= is_selected;
                }
                opening.connected.into_iter().for_each(|host| awaited.add(replica, host));
                reading.push(next_frame(replica, reader));
            }
            Err(why) => failures.push(format!("cannot ask {}: {why}", names[replica])),
        }
    }
    if reading.is_empty() {
        return Err(SurveyFailure::NoReplica(failures.join("; ")));
    }
    announce(request, fleet, &awaited, &failures, &mut on_event)?;

    // A replica may wait long for a dead tunnel of a host that has answered elsewhere.
    while !(awaited.has_doubles && awaited.by_name.is_empty())
        && let Some((replica, frame, reader)) = reading.next().await
    {
        match frame.and_then(|frame| awaited.take(replica, &frame)) {
            Ok(event) => {
                event.into_iter().for_each(&mut on_event);
                reading.push(next_frame(replica, reader));
            }
            Err(why) => {
                let why = format!("the replica {} broke off: {why}", names[replica]);
                let hosts = Vec::from_iter(awaited.by_name.keys().cloned());
                hosts.iter().filter_map(|host| awaited.fail(replica, host, &why)).for_each(&mut on_event);
            }
        }
    }
    Ok(())
}

fn read_frame(frame: &[u8]) -> Result<SurveyFrame<'_>, String> {
    decode(frame).map_err(|error| format!("its answer cannot be read: {error}"))
}

fn read_opening(frame: &[u8]) -> Result<SurveyOpening, String> {
    match read_frame(frame)? {
        SurveyFrame::Opening(opening) => Ok(opening),
        _ => Err("its answer does not start with its hosts".to_owned()),
    }
}

/// Gives the fleet, and names its selected hosts that no replica answers for.
fn announce(
    request: &SurveyRequest,
    mut fleet: BTreeMap<String, (FleetHost, bool)>,
    awaited: &AwaitedHosts,
    failures: &[String],
    mut on_event: impl FnMut(SurveyEvent),
) -> Result<(), SurveyFailure> {
    // A host needs no HostEndpoint to be asked by name, so a replica that failed may have any name.
    let unreached = request.hosts.iter().filter(|_| !failures.is_empty() && request.selector.is_none());
    for name in awaited.by_name.keys().chain(unreached) {
        let bare = || (FleetHost { name: name.clone(), labels: BTreeMap::new(), addresses: Vec::new() }, true);
        fleet.entry(name.clone()).or_insert_with(bare);
    }
    let unknown = Vec::from_iter(request.hosts.iter().filter(|name| !fleet.contains_key(*name)).cloned());
    if !unknown.is_empty() {
        return Err(SurveyFailure::UnknownHosts(unknown));
    }
    let selected = || fleet.iter().filter(|(_, (_, is_selected))| *is_selected).map(|(name, _)| name);
    if request.selector.is_some() && selected().next().is_none() {
        return Err(SurveyFailure::NobodySelected);
    }
    let absent = Vec::from_iter(selected().filter(|name| !awaited.by_name.contains_key(*name)).cloned());
    on_event(SurveyEvent::Fleet(fleet.into_values().collect()));
    let why = match failures {
        [] => "it is not connected".to_owned(),
        _ => format!("it is on no replica that answered ({})", failures.join("; ")),
    };
    absent.into_iter().for_each(|host| on_event(SurveyEvent::Unanswered { host, why: why.clone() }));
    Ok(())
}

impl AwaitedHosts {
    /// A tunnel with the host's own credential rules out any that only gives its name.
    fn add(&mut self, replica: usize, ConnectedHost { name, is_enrolled }: ConnectedHost) {
        let host = self.by_name.entry(name).or_insert(AwaitedHost { replicas: Vec::new(), is_enrolled });
        self.has_doubles |= !host.replicas.is_empty();
        if is_enrolled && !host.is_enrolled {
            *host = AwaitedHost { replicas: Vec::new(), is_enrolled };
        }
        if is_enrolled == host.is_enrolled {
            host.replicas.push(replica);
        }
    }

    fn take(&mut self, replica: usize, frame: &[u8]) -> Result<Option<SurveyEvent>, String> {
        Ok(match read_frame(frame)? {
            SurveyFrame::Opening(_) => return Err("its answer starts twice".to_owned()),
            SurveyFrame::Peers(peers) => Some(SurveyEvent::Peers(peers)),
            SurveyFrame::Page { host, page } => self.take_page(replica, host, page),
            SurveyFrame::Unanswered { host, why } => self.fail(replica, host, why),
        })
    }

    fn take_page(&mut self, replica: usize, host: &str, page: &[u8]) -> Option<SurveyEvent> {
        let replicas = &mut self.by_name.get_mut(host).filter(|host| host.replicas.contains(&replica))?.replicas;
        match FlowPage::read(page) {
            Ok(FlowPage { content, is_last }) => {
                replicas.retain(|other| *other == replica);
                if is_last {
                    self.by_name.remove(host);
                }
                Some(SurveyEvent::Page { host: host.to_owned(), page: content, is_last })
            }
            Err(error) => self.fail(replica, host, &format!("its answer cannot be read: {error}")),
        }
    }

    /// There is an event unless another replica may still answer for the host.
    fn fail(&mut self, replica: usize, host: &str, why: &str) -> Option<SurveyEvent> {
        let replicas = &mut self.by_name.get_mut(host)?.replicas;
        replicas.retain(|other| *other != replica);
        if !replicas.is_empty() {
            return None;
        }
        self.by_name.remove(host);
        Some(SurveyEvent::Unanswered { host: host.to_owned(), why: why.to_owned() })
    }
}

#[cfg(test)]
mod tests;
