//! What is known about the registers of nf_tables' virtual machine, part of the way through a rule.

use crate::{
    bytes::{address_at, address_length, port_at},
    ruleset::Destination,
};

const WORDS: usize = 16;
const WORD_BYTES: usize = 4;

/// A part of a packet that a rule can load.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum PacketField {
    Interface,
    Protocol,
    Address { ipv6: bool },
    Port,
}

impl PacketField {
    pub fn length(self) -> usize {
        match self {
            Self::Interface => 16,
            Self::Protocol => 1,
            Self::Address { ipv6 } => address_length(ipv6),
            Self::Port => 2,
        }
    }

    /// It covers at least the packets whose field lies between the values that `first` and `last` start with.
    pub fn between(self, first: &[u8], last: &[u8]) -> Destination {
        let only = first.get(..self.length()).filter(|first| last.starts_with(first)).unwrap_or_default();
        let any = Destination::default();
        match self {
            Self::Interface => any,
            Self::Protocol => Destination { protocol: only.first().copied(), ..any },
            Self::Address { ipv6 } => Destination { address: address_at(only, 0, ipv6), ..any },
            Self::Port => port_at(first, 0).zip(port_at(last, 0)).map_or(any, Destination::ports),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum RegisterWord {
    #[default]
    Unknown,
    Constant([u8; WORD_BYTES]),
    /// A field's word of this index.
    Part(PacketField, usize),
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Registers([RegisterWord; WORDS]);

/// Registers 1 to 4 have four words each. Registers 8 to 23 are the same words, one by one.
fn first_word(register: u32) -> usize {
    match register as usize {
        register @ 1..=4 => (register - 1) * 4,
        register @ 8..=23 => register - 8,
        _ => WORDS,
    }
}

impl Registers {
    fn store(&mut self, register: u32, words: impl Iterator<Item = RegisterWord>) {
        for (old, new) in self.0.iter_mut().skip(first_word(register)).zip(words) {
            *old = new;
        }
    }

    pub fn forget(&mut self, register: u32, length: usize) {
        self.store(register, std::iter::repeat_n(RegisterWord::Unknown, length.div_ceil(WORD_BYTES)));
    }

    pub fn load(&mut self, register: u32, field: PacketField) {
        self.store(register, (0..field.length().div_ceil(WORD_BYTES)).map(|index| RegisterWord::Part(field, index)));
    }

    pub fn set(&mut self, register: u32, value: &[u8]) {
        let word = |bytes: &[u8]| RegisterWord::Constant(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)));
        self.store(register, value.chunks(WORD_BYTES).map(word));
    }

    pub fn constant(&self, register: u32, length: usize) -> Option<Vec<u8>> {
        let words = self.0.iter().skip(first_word(register));
        let known = words.map_while(|word| if let RegisterWord::Constant(bytes) = word { Some(*bytes) } else { None });
        Some(known.flatten().take(length).collect::<Vec<_>>()).filter(|bytes| bytes.len() == length)
    }

    /// The field that starts at the register.
    pub fn field(&self, register: u32) -> Option<PacketField> {
        self.field_at(first_word(register))
    }

    /// The fields of a key that starts at the register, each with its offset in the key.
    pub fn fields(&self, register: u32, length: usize) -> Vec<(usize, PacketField)> {
        let at = |index| Some((index * WORD_BYTES, self.field_at(first_word(register) + index)?));
        (0..WORDS).filter_map(at).filter(|(offset, field)| offset + field.length() <= length).collect()
    }

    fn field_at(&self, first: usize) -> Option<PacketField> {
        let RegisterWord::Part(field, 0) = *self.0.get(first)? else { return None };
        let is_there = |index| self.0.get(first + index) == Some(&RegisterWord::Part(field, index));
        (0..field.length().div_ceil(WORD_BYTES)).all(is_there).then_some(field)
    }
}
