//! Whether the host is open, partly closed or closed, and whether it used to be more closed than it is.

use std::{
    collections::BTreeSet,
    fs,
    time::{Duration, Instant},
};

use serval_calico::Protocol;
use serval_explain::EndpointExposure;
use serval_report::{Exposure, Translation};

use crate::{
    enforcement::Coverage,
    files::{StateDir, StateFile},
    machine::network::{self, LOOPBACK},
};

/// After this long, a host that is more open than before is taken to be meant so.
const OPENED_FOR: Duration = Duration::from_secs(3600);

/// The ways in that a host has.
pub struct InboundPaths<'w> {
    pub coverage: &'w Coverage,
    pub defaults: &'w [EndpointExposure],
    pub translations: &'w [Translation],
    pub is_forwarding: bool,
    pub has_unfiltered_ipv6: bool,
}

impl InboundPaths<'_> {
    /// With what a stranger reaches although no rule names it.
    pub fn exposure(&self) -> (Exposure, Vec<String>) {
        let covered = self.coverage.interfaces.iter().filter(|(interface, _)| *interface != LOOPBACK);
        let does = |name: &String, it: fn(&EndpointExposure) -> bool| {
            self.defaults.iter().find(|defaults| defaults.endpoint == *name).is_none_or(it)
        };
        let (admitting, shut): (Vec<_>, Vec<_>) = covered.clone().partition(|(_, name)| does(name, |it| it.admits));
        let interfaces = admitting.into_iter().map(|(interface, _)| interface).chain(self.coverage.uncovered.keys());
        let addresses = self.coverage.uncovered.values().flatten().filter(|address| !network::is_local(address));

        let mut open = Vec::from_iter(self.has_unfiltered_ipv6.then(|| "IPv6".to_owned()));
        open.extend(interfaces.map(|interface| format!("interface {interface}")));
        if self.is_forwarding && covered.clone().any(|(_, name)| does(name, |it| it.forwards)) {
            open.extend(BTreeSet::from_iter(self.translations.iter().map(describe)));
            open.push("forwarded traffic".to_owned());
        }
        open.extend(addresses.map(|address| format!("address {address}")));
        match (shut.is_empty(), open.is_empty()) {
            (true, _) => (Exposure::Open, open),
            (false, false) => (Exposure::PartlyClosed, open),
            (false, true) => (Exposure::Closed, open),
        }
    }
}

fn describe(translation: &Translation) -> String {
    let protocol = translation.protocol.map(|number| format!("{} ", Protocol(number))).unwrap_or_default();
    let address = translation.address.map(|address| format!(" of {address}")).unwrap_or_default();
    match translation.ports {
        Some((first, last)) if first == last => format!("forwarded {protocol}port {first}{address}"),
        Some((first, last)) => format!("forwarded {protocol}ports {first}-{last}{address}"),
        None => format!("forwarded {protocol}ports{address}"),
    }
}

/// The most closed that the host has been lately. Its name is on disk, since a boot is when hosts most often open.
pub struct ExposureHistory {
    best: Exposure,
    opened: Option<Instant>,
}

impl ExposureHistory {
    pub fn load(state: &StateDir) -> Self {
        let name = fs::read_to_string(state.path(StateFile::Exposure)).unwrap_or_default();
        Self { best: Exposure::ALL.into_iter().find(|it| it.name() == name).unwrap_or(Exposure::Open), opened: None }
    }

    /// Returns whether the host has opened.
    pub fn note(&mut self, exposure: Exposure, state: &StateDir, now: Instant) -> bool {
        let rank =
            |exposure| [Exposure::Open, Exposure::PartlyClosed, Exposure::Closed].iter().position(|it| *it == exposure);
        if exposure == Exposure::Unchecked {
            return self.opened.is_some();
        }
        self.opened =
            self.opened.or(Some(now)).filter(|since| rank(exposure) < rank(self.best) && now < *since + OPENED_FOR);
        if self.opened.is_none() && std::mem::replace(&mut self.best, exposure) != exposure {
            // A disk that cannot be written is reported for the stored copy.
            let _ = state.write(StateFile::Exposure, exposure.name());
        }
        self.opened.is_some()
    }
}
