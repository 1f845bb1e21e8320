//! Which of the connections that a receiver admits are denied by their senders' own egress.
//!
//! One set of all that every sender lets out would be too large: each sender that may go anywhere would be in it for each
//! port and destination that any other's rules name. So the senders are grouped anew for each part of what is admitted.

use std::{net::IpAddr, rc::Rc};

use serval_calico::Direction;

use super::{
    addresses::{AddressSet, VERSIONS},
    diagram::Field,
    inventory::FleetPeerId,
    memo::{Memo, grouped},
    sets::{ConnectionSet, ConnectionSpace},
    sides::SideVerdicts,
};
use crate::matching::PacketSet;

/// Some connections with any source, and the groups whose egress does not deny just these.
type Passing = (ConnectionSet, Vec<usize>);

/// The hosts and pods whose egress denies anything, in groups that deny the same.
pub(super) struct FilteredSenders {
    space: ConnectionSpace,
    /// What each group denies, and its addresses.
    groups: Vec<(ConnectionSet, Vec<IpAddr>)>,
    /// Each of those addresses in order, with its group.
    places: Vec<(IpAddr, usize)>,
    /// All connections from those.
    sent: ConnectionSet,
    groups_in: Memo<AddressSet, Rc<[usize]>>,
    passing: Memo<(AddressSet, ConnectionSet), Rc<[Passing]>>,
    sent_by: Memo<Vec<usize>, ConnectionSet>,
}

impl FilteredSenders {
    /// Where several of `owners` have an address, it counts only what each of them denies.
    pub(super) fn read(
        space: &ConnectionSpace,
        owners: &[(IpAddr, FleetPeerId)],
        side: impl Fn(FleetPeerId, Direction, IpAddr) -> SideVerdicts,
    ) -> Self {
        let denials = owners.chunk_by(|a, b| a.0 == b.0).map(|same| {
            let sides = same.iter().map(|&(address, owner)| side(owner, Direction::Egress, address));
            (sides.fold(ConnectionSet::all(), |denied, side| denied.intersection(side.denied())), same[0].0)
        });
        let groups = grouped(denials.filter(|(denied, _)| !denied.is_empty()));
        let places = groups.iter().enumerate().flat_map(|(group, (_, all))| all.iter().map(move |it| (*it, group)));
        let mut places = Vec::from_iter(places);
        places.sort_unstable();
        Self {
            space: space.clone(),
            sent: space.from(&space.addresses(places.iter().map(|(address, _)| *address))),
            groups,
            places,
            groups_in: Memo::default(),
            passing: Memo::default(),
            sent_by: Memo::default(),
        }
    }

    /// As [`stopped_by_egress`](super::FleetAnalysis::stopped_by_egress).
    pub(super) fn stopped(&self, to: &AddressSet, admitted: &ConnectionSet) -> ConnectionSet {
        let (to, mut stopped) = (self.space.to(to), Vec::new());
        for is_ipv6 in VERSIONS {
            let admitted = admitted.intersection(&to.intersection(&self.space.version(is_ipv6)).with_any_destination());
            for sources in admitted.parts_from(Field::Source) {
                let traffic = admitted.rewrite(Field::Source, |it| ConnectionSet::whole(*it == sources));
                let asked = traffic.intersection(&sources).intersection(&self.sent);
                let passing = self.passing(AddressSet::of_sources(is_ipv6, sources), traffic);
                let arriving =
                    passing.iter().map(|(set, groups)| (set.intersection(&to).with_any_destination(), groups));
                let arriving = grouped(arriving.filter(|(set, _)| !set.is_empty())).into_iter();
                let arriving =
                    arriving.map(|(set, groups)| set.intersection(&self.sent_by(groups.into_iter().flatten())));
                stopped.push(asked.difference(&ConnectionSet::union_of(arriving)));
            }
        }
        ConnectionSet::union_of(stopped)
    }

    /// What the groups that have any of `sources` do not deny of `traffic`.
    fn passing(&self, sources: AddressSet, traffic: ConnectionSet) -> Rc<[Passing]> {
        self.passing.get(&self.space, (sources.clone(), traffic.clone()), || {
            let groups = self.groups_in.get(&self.space, sources.clone(), || self.find_groups(&sources));
            grouped(groups.iter().map(|group| (traffic.difference(&self.groups[*group].0), *group))).into()
        })
    }

    fn find_groups(&self, sources: &AddressSet) -> Rc<[usize]> {
        let mut groups = Vec::new();
        for range in sources.ranges() {
            let later = &self.places[self.places.partition_point(|(address, _)| address < range.start())..];
            groups.extend(later.iter().take_while(|(address, _)| range.contains(address)).map(|(_, group)| *group));
        }
        _ = self.space.spend(groups.len() as u64 / 4);
        groups.sort_unstable();
        groups.dedup();
        groups.into()
    }

    fn sent_by<'g>(&self, groups: impl Iterator<Item = &'g usize>) -> ConnectionSet {
        let mut groups = Vec::from_iter(groups.copied());
        groups.sort_unstable();
        self.sent_by.get(&self.space, groups.clone(), || {
            self.space.from(&self.space.addresses(groups.iter().flat_map(|group| &self.groups[*group].1).copied()))
        })
    }
}
