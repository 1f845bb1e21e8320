//! Fetches the sets and maps that a table's rules look up, each at most once.

use std::{collections::HashMap, io, rc::Rc};

use super::message::{open, request};
use crate::{
    netlink::{Attributes, Netlink},
    retry::changed,
};

/// For one set, of which an element takes some 20 to 100 bytes. A larger set counts as unknown.
const MAX_SET_BYTES: usize = 4 * 1024 * 1024;
/// For all of a table's lookups together, each of which copies the set's elements. Further sets count as unknown.
const MAX_LOOKED_UP_ELEMENTS: usize = 250_000;

const GET_SET: u16 = 0xa0a;
pub const GET_ELEMENTS: u16 = 0xa0d;
const SET_FLAGS: u16 = 3;
const SET_KEY_LENGTH: u16 = 5;
const ANONYMOUS: u32 = 0x01;
const INTERVALS: u32 = 0x04;
/// Elements that time out, and elements that packets add. Neither starts a new generation.
const DYNAMIC: u32 = 0x10 | 0x20;
const CONCATENATED_INTERVALS: u32 = 0x80;
const ELEMENTS: u16 = 3;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_DATA: u16 = 2;
const ELEMENT_FLAGS: u16 = 3;
const ELEMENT_LAST_KEY: u16 = 10;
const INTERVAL_END: u32 = 1;
const VALUE: u16 = 1;

pub struct Set {
    pub key_length: usize,
    /// Whether it may come to hold other keys while the rules stay as they are.
    pub is_dynamic: bool,
    pub elements: Vec<Element>,
}

pub struct Element {
    /// The first and the last key. Both are empty in the element that catches all other keys.
    pub first: Vec<u8>,
    pub last: Vec<u8>,
    /// In a map, the attributes of a value or of a verdict.
    pub data: Vec<u8>,
}

pub struct Sets<'a> {
    netlink: &'a mut Netlink,
    family: u8,
    table: &'a [u8],
    fetched: HashMap<Vec<u8>, Option<Rc<Set>>>,
    /// Whether a set was fetched whose name another rule's set can have in the next generation.
    pub need_same_generation: bool,
    looked_up_elements: usize,
}

impl<'a> Sets<'a> {
    pub fn new(netlink: &'a mut Netlink, family: u8, table: &'a [u8]) -> Self {
        Self { netlink, family, table, fetched: HashMap::new(), need_same_generation: false, looked_up_elements: 0 }
    }

    /// `None` if it is too large.
    pub fn get(&mut self, name: &[u8]) -> io::Result<Option<Rc<Set>>> {
        if self.looked_up_elements > MAX_LOOKED_UP_ELEMENTS {
            return Ok(None);
        }
        if !self.fetched.contains_key(name) {
            let set = match self.fetch(name) {
                Err(error) if error.kind() == io::ErrorKind::FileTooLarge => None,
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(changed()),
                set => Some(Rc::new(set?)),
            };
            self.fetched.insert(name.to_vec(), set);
        }
        let set = self.fetched.get(name).cloned().flatten();
        self.looked_up_elements += set.as_ref().map_or(0, |set| set.elements.len());
        Ok(set)
    }

    fn fetch(&mut self, name: &[u8]) -> io::Result<Set> {
        let request = request(self.family, &[self.table, name]);
        let description = self.netlink.get(GET_SET, &request)?;
        let (_, description) = open(&description)?;
        let flags = description.number(SET_FLAGS).unwrap_or(0);
        self.need_same_generation |= flags & ANONYMOUS != 0;

        let mut elements = Vec::new();
        let mut ends = Vec::new();
        for message in self.netlink.dump(GET_ELEMENTS, &request, MAX_SET_BYTES)? {
            for (_, element) in open(&message)?.1.nested(ELEMENTS).iter() {
                let element = Attributes(element);
                let key = |kind| element.nested(kind).get(VALUE).map(<[u8]>::to_vec);
                let first = key(ELEMENT_KEY).unwrap_or_default();
                if element.number(ELEMENT_FLAGS).unwrap_or(0) & INTERVAL_END != 0 {
                    ends.push(first);
                } else {
                    let last = key(ELEMENT_LAST_KEY).unwrap_or_else(|| first.clone());
                    elements.push(Element { first, last, data: element.nested(ELEMENT_DATA).0.to_vec() });
                }
            }
        }
        if flags & (INTERVALS | CONCATENATED_INTERVALS) == INTERVALS {
            close_intervals(&mut elements, ends);
        }
        let key_length = description.number(SET_KEY_LENGTH).unwrap_or(0) as usize;
        Ok(Set { key_length, is_dynamic: flags & DYNAMIC != 0, elements })
    }
}

/// The kernel lists an interval's start, and apart from it the first key after the interval, if there is such a key.
fn close_intervals(elements: &mut [Element], mut ends: Vec<Vec<u8>>) {
    ends.sort();
    for element in elements.iter_mut().filter(|element| !element.first.is_empty() && element.first == element.last) {
        let end = ends.get(ends.partition_point(|end| *end <= element.first));
        // One less than all zeros is the highest key.
        element.last = end.cloned().unwrap_or_else(|| vec![0; element.first.len()]);
        for byte in element.last.iter_mut().rev() {
            *byte = byte.wrapping_sub(1);
            if *byte != u8::MAX {
                break;
            }
        }
    }
}
