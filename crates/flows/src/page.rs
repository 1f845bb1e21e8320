//! An answer cut into pages, each of which is one reply on the tunnel.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use postcard::ser_flavors::Size;
use serde::{Deserialize, Serialize};

use crate::{
    Decision, Flow, FlowKey, FlowOwner, FlowTally, HistoryCoverage, HostFlows, ListeningPort, MalformedFlows, RuleHits,
    decode, encode,
};

/// Room for about 1,000 flows. A replica holds one page for each host that it is asking.
pub const MAX_PAGE_BYTES: usize = 32 * 1024;
/// Above a full history of IPv6 flows.
pub const MAX_PAGES: u16 = 128;
/// The format, the flag and the lengths of the lists.
const OVERHEAD_BYTES: usize = 32;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FlowPage {
    pub content: HostFlows,
    pub is_last: bool,
}

/// Many flows have the same owner or decision, so a page has each once.
#[derive(Default, Serialize, Deserialize)]
struct PackedPage {
    is_last: bool,
    coverage: Option<HistoryCoverage>,
    owners: Vec<Arc<FlowOwner>>,
    decisions: Vec<Arc<Decision>>,
    flows: Vec<PackedFlow>,
    listening: Vec<ListeningPort>,
    rules: Vec<RuleHits>,
}

/// Its numbers are places in the page's lists.
#[derive(Serialize, Deserialize)]
struct PackedFlow {
    key: FlowKey,
    tally: FlowTally,
    owner: Option<u16>,
    decision: Option<u16>,
    staged: Option<u16>,
}

#[derive(Default)]
struct Paginator {
    full: Vec<Vec<u8>>,
    page: PackedPage,
    bytes: usize,
    owners: HashMap<Arc<FlowOwner>, u16>,
    decisions: HashMap<Arc<Decision>, u16>,
}

fn size(value: &impl Serialize) -> usize {
    postcard::serialize_with_flavor(value, Size::default()).expect("every list has a known length")
}

/// The value's place in `list`. If it is new there, `bytes` grows by its size.
fn place<T: Eq + Hash + Serialize>(
    value: &Option<Arc<T>>,
    list: &mut Vec<Arc<T>>,
    places: &mut HashMap<Arc<T>, u16>,
    bytes: &mut usize,
) -> Option<u16> {
    Some(*places.entry(value.clone()?).or_insert_with_key(|value| {
        *bytes += size(value);
        list.push(value.clone());
        (list.len() - 1) as u16
    }))
}

impl Paginator {
    fn make_room(&mut self, bytes: usize) {
        if self.bytes > 0 && self.bytes + bytes > MAX_PAGE_BYTES - OVERHEAD_BYTES {
            self.full.push(encode(&self.page));
            *self = Self { full: std::mem::take(&mut self.full), ..Self::default() };
        }
    }

    fn add_flow(&mut self, Flow { key, tally, owner, decision, staged }: &Flow) {
        self.make_room(size(&(key, tally, owner, decision, staged, [u16::MAX; 3])));
        let Self { page, bytes, owners, decisions, .. } = self;
        let flow = PackedFlow {
            key: *key,
            tally: *tally,
            owner: place(owner, &mut page.owners, owners, bytes),
            decision: place(decision, &mut page.decisions, decisions, bytes),
            staged: place(staged, &mut page.decisions, decisions, bytes),
        };
        *bytes += size(&flow);
        page.flows.push(flow);
    }

    fn add<T: Clone + Serialize>(&mut self, item: &T, list: fn(&mut PackedPage) -> &mut Vec<T>) {
        self.make_room(size(item));
        self.bytes += size(item);
        list(&mut self.page).push(item.clone());
    }
}

impl HostFlows {
    /// There is at least one.
    pub fn pages(&self) -> Vec<Vec<u8>> {
        let page = PackedPage { coverage: self.coverage.clone(), ..PackedPage::default() };
        let mut paginator = Paginator { bytes: size(&page.coverage), page, ..Paginator::default() };
        for flow in &self.flows {
            paginator.add_flow(flow);
        }
        for port in &self.listening {
            paginator.add(port, |page| &mut page.listening);
        }
        for rule in &self.rules {
            paginator.add(rule, |page| &mut page.rules);
        }
        paginator.page.is_last = true;
        paginator.full.push(encode(&paginator.page));
        paginator.full
    }

    /// Adds the next page of the same answer.
    pub fn extend(&mut self, page: Self) {
        self.coverage = self.coverage.take().or(page.coverage);
        self.flows.extend(page.flows);
        self.listening.extend(page.listening);
        self.rules.extend(page.rules);
    }
}

fn at<T>(list: &[Arc<T>], place: Option<u16>) -> Result<Option<Arc<T>>, MalformedFlows> {
    let absent = || MalformedFlows::Content("a flow refers to what its page lacks".to_owned());
    place.map(|place| list.get(usize::from(place)).cloned().ok_or_else(absent)).transpose()
}

impl FlowPage {
    pub fn read(bytes: &[u8]) -> Result<Self, MalformedFlows> {
        if bytes.len() > MAX_PAGE_BYTES {
            return Err(MalformedFlows::Content(format!("a page is over {MAX_PAGE_BYTES} bytes")));
        }
        let PackedPage { is_last, coverage, owners, decisions, flows: packed, listening, rules } = decode(bytes)?;
        let mut flows = Vec::with_capacity(packed.len());
        for PackedFlow { key, tally, owner, decision, staged } in packed {
            let owner = at(&owners, owner)?;
            flows.push(Flow {
                key,
                tally,
                owner,
                decision: at(&decisions, decision)?,
                staged: at(&decisions, staged)?,
            });
        }
        Ok(Self { content: HostFlows { coverage, flows, listening, rules }, is_last })
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use serval_calico::Protocol;

    use super::*;
    use crate::{Decider, FlowBreadth, FlowDirection, FlowPorts, PolicyOutcome};

    fn answer(flows: u16) -> HostFlows {
        let flow = |port: u16| {
            let key = FlowKey {
                direction: FlowDirection::In,
                protocol: Protocol::TCP,
                from: "2001:db8::1/128".parse().unwrap(),
                to: "2001:db8::2/128".parse().unwrap(),
                ports: FlowPorts::One(port),
                translated: None,
                allowed: true,
                breadth: FlowBreadth::Single,
            };
            let decider = Decider::Other(format!("cause {}", port % 300));
            Flow {
                decision: Some(Decision { outcome: PolicyOutcome::Unknown, decider }.into()),
                owner: Some(FlowOwner { unit: Some(format!("{}.service", port % 7)), user: None }.into()),
                ..Flow::new(key, FlowTally { count: port.into(), ..FlowTally::default() })
            }
        };
        let port = |port| ListeningPort { protocol: Protocol::UDP, address: IpAddr::from([0; 4]), port, owner: None };
        HostFlows {
            coverage: Some(HistoryCoverage { now: 7, ..HistoryCoverage::default() }),
            flows: (0..flows).map(flow).collect(),
            listening: (0..flows).map(port).collect(),
            rules: Vec::new(),
        }
    }

    #[test]
    fn the_pages_of_an_answer_add_up_to_it() {
        for answer in [0, 1, 5000].map(answer) {
            let pages = answer.pages();
            let mut whole = HostFlows::default();
            for (number, page) in pages.iter().enumerate() {
                let page = FlowPage::read(page).unwrap();
                assert_eq!(page.is_last, number == pages.len() - 1);
                whole.extend(page.content);
            }
            assert_eq!(whole, answer);
        }
    }

    #[test]
    fn a_page_that_is_cut_or_of_another_format_is_refused_and_no_change_to_it_panics() {
        let page = answer(3).pages().remove(0);
        assert!((0..page.len()).all(|end| FlowPage::read(&page[..end]).is_err()));
        assert_eq!(FlowPage::read(&[&[2], &page[1..]].concat()), Err(MalformedFlows::Format(2)));
        for at in 0..page.len() {
            for byte in [0, 1, 0x7f, 0xff] {
                let _ = FlowPage::read(&[&page[..at], &[byte], &page[at + 1..]].concat());
            }
        }
    }
}
