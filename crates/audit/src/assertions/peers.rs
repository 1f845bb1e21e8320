//! The peers of an assertion: how they are written, and what they stand for.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};
use serval_calico::Selector;
use serval_explain::{
    exact::{AddressSet, FleetAnalysis, FleetPeerId},
    suggest,
};
use serval_flows::PeerKind;
use serval_objects::{FileError, Place};

use super::field::AssertionField;

const FIELDS: [&str; 5] = ["hosts", "pods", "namespace", "networkSet", "networkSets"];

#[derive(Debug)]
pub(super) struct AssertedPeer {
    place: Place,
    /// The name or the selector, for a message.
    text: String,
    form: PeerForm,
}

#[derive(Debug)]
enum PeerForm {
    Anyone,
    Networks(Vec<IpNet>),
    /// A host, or `namespace/pod`.
    Named,
    Hosts(Selector),
    Pods {
        selector: Selector,
        namespace: Option<String>,
    },
    NetworkSet,
    NetworkSets(Selector),
}

/// What some peers stand for.
#[derive(Default, Clone)]
pub(super) struct ChosenPeers {
    /// Hosts, Nodes and pods.
    pub endpoints: BTreeSet<FleetPeerId>,
    pub addresses: AddressSet,
    pub has_anyone: bool,
}

fn selector(field: &AssertionField<'_>) -> Result<(String, Selector), FileError> {
    let text = field.text()?;
    let selector = Selector::parse(&text).map_err(|error| {
        field.error(format_args!("{text:?} is not a selector such as role == 'web' or all(): {error}"))
    })?;
    Ok((text, selector))
}

/// An address, a CIDR, or two addresses with a dash between them. `None` for a text that is no such thing.
fn networks(text: &str) -> Option<Result<Vec<IpNet>, String>> {
    let address = |text: &str| text.trim().parse::<IpAddr>().ok().map(|address| address.to_canonical());
    if text.split_once('/').is_some_and(|(first, _)| address(first).is_some()) {
        return Some(match text.parse::<IpNet>() {
            Ok(network) if network == network.trunc() => Ok(vec![network]),
            Ok(network) => {
                Err(format!("{text} is either {} or {}, so write one of those", network.addr(), network.trunc()))
            }
            Err(_) => Err(format!("the length of {text} does not fit its address")),
        });
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(match (address(first)?, address(last)?) {
        (IpAddr::V4(first), IpAddr::V4(last)) if first <= last => {
            Ok(Ipv4Subnets::new(first, last, 0).map(IpNet::from).collect())
        }
        (IpAddr::V6(first), IpAddr::V6(last)) if first <= last => {
            Ok(Ipv6Subnets::new(first, last, 0).map(IpNet::from).collect())
        }
        _ => Err(format!("{text} must go up, within one version of IP")),
    })
}

impl AssertedPeer {
    pub fn read(field: &AssertionField<'_>) -> Result<Self, FileError> {
        let (text, form) = if field.value.is_object() { Self::read_map(field)? } else { Self::read_text(field)? };
        Ok(Self { place: field.place(), text, form })
    }

    fn read_text(field: &AssertionField<'_>) -> Result<(String, PeerForm), FileError> {
        let text = field.text()?.to_ascii_lowercase();
        let form = match networks(&text) {
            Some(networks) => PeerForm::Networks(networks.map_err(|message| field.error(message))?),
            None if text == "anyone" => PeerForm::Anyone,
            None if text.contains(['=', '(', ' ']) => {
                return Err(field.error(format_args!("{text:?} is no name; put a selector after hosts: or pods:")));
            }
            None => PeerForm::Named,
        };
        Ok((text, form))
    }

    fn read_map(field: &AssertionField<'_>) -> Result<(String, PeerForm), FileError> {
        field.has_only(&FIELDS)?;
        match FIELDS.map(|name| field.get(name)) {
            [Some(hosts), None, None, None, None] => selector(&hosts).map(|(text, it)| (text, PeerForm::Hosts(it))),
            [None, pods, namespace, None, None] if pods.is_some() || namespace.is_some() => {
                let (text, selector) = pods.as_ref().map_or(Ok(("all()".to_owned(), Selector::All)), selector)?;
                Ok((text, PeerForm::Pods { selector, namespace: namespace.map(|it| it.text()).transpose()? }))
            }
            [None, None, None, Some(name), None] => Ok((name.text()?, PeerForm::NetworkSet)),
            [None, None, None, None, Some(sets)] => selector(&sets).map(|(text, it)| (text, PeerForm::NetworkSets(it))),
            _ => Err(field
                .error("a peer has one of hosts, pods, networkSet and networkSets, and only pods have a namespace")),
        }
    }

    /// The error says that it stands for nothing.
    fn add_to(&self, chosen: &mut ChosenPeers, analysis: &FleetAnalysis<'_>) -> Result<(), String> {
        let text = &self.text;
        let is_set = |id: &FleetPeerId| analysis.peer(*id).kind == PeerKind::NetworkSet;
        let is_pod = |id: &FleetPeerId| analysis.peer(*id).kind == PeerKind::Pod;
        let all = |sets: bool| analysis.peers().filter(move |(id, _)| is_set(id) == sets);
        let near = |sets| suggest(text, all(sets).map(|(_, peer)| peer.name.clone()));
        let selected = |selector: &Selector, is_wanted: &dyn Fn(&FleetPeerId) -> bool, what: &str| {
            let found = Vec::from_iter(analysis.select(selector).into_iter().filter(is_wanted));
            if found.is_empty() { Err(format!("{text} selects no {what}")) } else { Ok(found) }
        };
        let of_sets = |sets: Vec<FleetPeerId>| {
            Some(analysis.addresses_of(sets)).filter(|it| !it.is_empty()).ok_or(format!("{text} has no address"))
        };
        let mut addresses = AddressSet::default();
        match &self.form {
            PeerForm::Anyone => {
                chosen.has_anyone = true;
                addresses = AddressSet::all();
            }
            PeerForm::Networks(networks) => addresses = analysis.space().networks(networks.iter().copied()),
            PeerForm::Named => {
                let named = analysis.named(text.trim_end_matches('.'));
                chosen.endpoints.insert(named.ok_or_else(|| format!("no host or pod is named {text}{}", near(false)))?);
            }
            PeerForm::Hosts(selector) => {
                chosen.endpoints.extend(selected(selector, &|id| !is_set(id) && !is_pod(id), "host")?);
            }
            PeerForm::Pods { selector, namespace } => {
                let is_inside = |id: &FleetPeerId| {
                    namespace.as_deref().is_none_or(|it| analysis.peer(*id).name.split('/').next() == Some(it))
                };
                let what = namespace.as_ref().map_or("pod".to_owned(), |name| format!("pod in the namespace {name}"));
                chosen.endpoints.extend(selected(selector, &|id| is_pod(id) && is_inside(id), &what)?);
            }
            PeerForm::NetworkSet => {
                let named = all(true).find(|(_, peer)| peer.name == *text);
                let (id, _) = named.ok_or_else(|| format!("no network set is named {text}{}", near(true)))?;
                addresses = of_sets(vec![id])?;
            }
            PeerForm::NetworkSets(selector) => addresses = of_sets(selected(selector, &is_set, "network set")?)?,
        }
        chosen.addresses = chosen.addresses.union(&addresses);
        Ok(())
    }
}

impl ChosenPeers {
    pub fn of(peers: &[AssertedPeer], analysis: &FleetAnalysis<'_>) -> Result<Self, FileError> {
        let mut chosen = Self::default();
        for peer in peers {
            peer.add_to(&mut chosen, analysis).map_err(|message| FileError::new(peer.place.clone(), message))?;
        }
        Ok(chosen)
    }

    pub fn anyone() -> Self {
        Self { endpoints: BTreeSet::new(), addresses: AddressSet::all(), has_anyone: true }
    }
}
