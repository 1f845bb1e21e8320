//! The ports that listen.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use roaring::RoaringBitmap;
use serde_json::{Value, json};
use serval_calico::Protocol;
use serval_flows::{FlowOwner, ListeningPort};

use crate::{
    args::FlowArgs,
    fold::MAX_ROWS,
    lines::MAX_LINES,
    parties::{FlowEnd, PartyBook},
    table::TextTable,
    words::counted,
};

/// The ports of more hosts are grouped by role.
const FEW_HOSTS: usize = 10;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct ListeningKey {
    /// It comes first, so that the highest ports are the ones that find no room.
    port: u16,
    protocol: Protocol,
    end: FlowEnd,
    /// `None` in a group, for an address that is one host's.
    address: Option<IpAddr>,
    owner: Option<Arc<FlowOwner>>,
}

/// The hosts that have each port.
#[derive(Debug, Default)]
pub(crate) struct ListeningTable {
    rows: BTreeMap<ListeningKey, RoaringBitmap>,
    is_cut: bool,
}

impl ListeningTable {
    pub fn add(&mut self, parties: &PartyBook, host: u32, args: &FlowArgs, listening: ListeningPort) {
        let ListeningPort { protocol, address, port, owner } = listening;
        let is_grouped = args.group_by.is_some() || !args.all && parties.asked() > FEW_HOSTS;
        let end = if is_grouped { parties.group_of(host) } else { FlowEnd::Party(host) };
        let is_common = address.is_unspecified() || address.is_loopback();
        let address = (is_common || end == FlowEnd::Party(host)).then_some(address);
        self.rows.entry(ListeningKey { port, protocol, end, address, owner }).or_default().insert(host);
        if self.rows.len() > MAX_ROWS {
            self.is_cut = self.rows.pop_last().is_some();
        }
    }

    fn in_order(&self, parties: &PartyBook) -> Vec<(&ListeningKey, &RoaringBitmap)> {
        let mut rows = Vec::from_iter(&self.rows);
        rows.sort_by_cached_key(|(key, _)| (parties.order(key.end), key.protocol));
        rows
    }

    fn remark(&self) -> Option<String> {
        self.is_cut.then(|| "There are too many to keep the highest ports. Ask fewer hosts.".to_owned())
    }

    pub fn text(&self, parties: &PartyBook, is_whole: bool) -> (String, Vec<String>) {
        let mut rows = self.in_order(parties);
        let mut sentences = Vec::from_iter(rows.is_empty().then(|| "No listening port was reported.".to_owned()));
        if !is_whole && rows.len() > MAX_LINES {
            // The ports that most of a group has, and then the lowest.
            let mut ranked = Vec::from_iter(rows.into_iter().enumerate());
            ranked.sort_by_key(|(_, (key, hosts))| (std::cmp::Reverse(hosts.len()), key.port));
            let rest = counted(ranked.split_off(MAX_LINES).len(), "more line");
            ranked.sort_by_key(|(place, _)| *place);
            rows = ranked.into_iter().map(|(_, row)| row).collect();
            sentences.push(format!("The table leaves out {rest}. Add --port, or give --all."));
        }
        sentences.extend(self.remark());
        let cells = |(key, hosts): (&ListeningKey, &RoaringBitmap)| {
            let FlowOwner { unit, user } = key.owner.as_deref().cloned().unwrap_or_default();
            let address = key.address.map_or("its own".to_owned(), |address| address.to_string());
            let port = format!("{} {}", key.protocol, key.port);
            [parties.cell(key.end, hosts), port, address, unit.unwrap_or_default(), user.unwrap_or_default()]
        };
        let table = TextTable::new(["HOST", "PORT", "ADDRESS", "UNIT", "USER"], rows.into_iter().map(cells));
        (table.text(is_whole), sentences)
    }

    pub fn json(&self, parties: &PartyBook) -> [(&'static str, Value); 2] {
        let row = |(key, hosts): (&ListeningKey, &RoaringBitmap)| {
            let FlowOwner { unit, user } = key.owner.as_deref().cloned().unwrap_or_default();
            json!({
                "name": parties.name(key.end),
                "members": hosts.len(),
                "protocol": key.protocol.to_string(),
                "address": key.address,
                "port": key.port,
                "unit": unit,
                "user": user,
            })
        };
        [("groups", self.in_order(parties).into_iter().map(row).collect()), ("notes", Value::from_iter(self.remark()))]
    }
}
