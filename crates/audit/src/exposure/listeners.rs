//! Marks the ports on which something listens.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serval_explain::exact::OwnAddress;
use serval_flows::{ListeningPort, SurveyEvent};

use super::report::{ExposedListener, ExposureSection, FleetExposure};
use crate::HostWarning;

/// Of one host's ports that are not on loopback. A host with more counts as one that has not answered.
const MAX_LISTENERS: usize = 1024;
/// A unit's name is the host's own text.
const MAX_OWNER_CHARS: usize = 64;
/// Of the units that have one port across a section's hosts.
const MAX_OWNERS: usize = 3;

/// What a survey has found to listen.
#[derive(Debug, Default)]
pub struct FleetListeners {
    /// By host, each with its answer or why there is none.
    hosts: HashMap<String, Result<Vec<ListeningPort>, String>>,
}

impl FleetListeners {
    pub fn take(&mut self, event: SurveyEvent) {
        match event {
            SurveyEvent::Page { host, page, .. } => {
                let answer = self.hosts.entry(host).or_insert(Ok(Vec::new()));
                let Ok(all) = answer else { return };
                all.extend(page.listening.into_iter().filter(|it| !it.address.to_canonical().is_loopback()));
                let problem = page.coverage.and_then(|coverage| coverage.problem);
                let excess = (all.len() > MAX_LISTENERS).then(|| format!("it has over {MAX_LISTENERS} such ports"));
                if let Some(why) = problem.or(excess) {
                    *answer = Err(why);
                }
            }
            SurveyEvent::Unanswered { host, why } => _ = self.hosts.insert(host, Err(why)),
            SurveyEvent::Fleet(_) | SurveyEvent::Peers(_) => {}
        }
    }

    fn mark(&self, section: &mut ExposureSection) {
        let answers =
            section.addresses.iter().filter_map(|(host, own)| Some((self.hosts.get(host)?.as_ref().ok()?, own)));
        if answers.clone().next().is_none() {
            return;
        }
        // By protocol and port. Each host comes with the IP versions over which it takes connections there.
        let mut ports = BTreeMap::<_, (BTreeMap<usize, [bool; 2]>, BTreeSet<String>)>::new();
        for (host, (listeners, addresses)) in answers.enumerate() {
            for listener in listeners {
                for own in addresses.iter().filter(|own| takes(listener, own)) {
                    let (hosts, owners) = ports.entry((listener.protocol, listener.port)).or_default();
                    hosts.entry(host).or_default()[usize::from(own.is_ipv6)] = true;
                    let owner = listener.owner.as_deref().and_then(|it| it.unit.as_ref().or(it.user.as_ref()));
                    let owner = owner.filter(|_| owners.len() < MAX_OWNERS);
                    owners.extend(
                        owner.map(|it| it.trim_end_matches(".service").chars().take(MAX_OWNER_CHARS).collect()),
                    );
                }
            }
        }
        // What listens on the host gets nothing that is forwarded.
        for row in section.rows.iter_mut().filter(|row| row.forwarded_to.is_none()) {
            let parts = &row.connections.traffic.parts;
            let listening = ports.iter().filter_map(|(&(protocol, port), (hosts, owners))| {
                let is_reached =
                    [4, 6].map(|ip| parts.iter().any(|it| it.ip_version == ip && it.reaches(protocol, port)));
                let takes_it = |over: &&[bool; 2]| over[0] && is_reached[0] || over[1] && is_reached[1];
                let hosts = if is_reached == [false; 2] { 0 } else { hosts.values().filter(takes_it).count() };
                (hosts > 0).then(|| ExposedListener { protocol, port, hosts, owners: owners.clone() })
            });
            row.listening = Some(listening.collect());
        }
    }
}

/// A socket on `::` takes IPv4 too, unless it has asked not to.
fn takes(listener: &ListeningPort, own: &OwnAddress) -> bool {
    match listener.address.to_canonical() {
        any if any.is_unspecified() => any.is_ipv6() || !own.is_ipv6,
        bound => own.address.map_or(bound.is_ipv6() == own.is_ipv6, |own| own == bound),
    }
}

impl FleetExposure {
    /// `is_connected` says whether a host's silence needs a warning of its own.
    pub fn mark_listeners(&mut self, listeners: &FleetListeners, is_connected: impl Fn(&str) -> bool) {
        self.groups.iter_mut().flat_map(|group| &mut group.sections).for_each(|section| listeners.mark(section));
        let mut silent = BTreeMap::<&str, Vec<String>>::new();
        for host in self.hosts().filter(|host| is_connected(host)) {
            let why =
                listeners.hosts.get(host).map_or(Some("it was not asked"), |it| it.as_ref().err().map(|why| &**why));
            if let Some(why) = why {
                silent.entry(why).or_default().push(host.to_owned());
            }
        }
        let warning = |(why, hosts)| HostWarning { text: format!("has not said what listens: {why}"), hosts };
        self.warnings.extend(silent.into_iter().map(warning));
    }
}
