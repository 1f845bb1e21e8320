//! Writes gob values and type definitions.

use super::{Field, TypeId};

pub(crate) fn uint(out: &mut Vec<u8>, value: u64) {
    if value < 0x80 {
        return out.push(value as u8);
    }
    let skipped = value.leading_zeros() as usize / 8;
    out.push((8 - skipped as u8).wrapping_neg());
    out.extend_from_slice(&value.to_be_bytes()[skipped..]);
}

pub(crate) fn int(out: &mut Vec<u8>, value: i64) {
    uint(out, if value < 0 { (!value as u64) << 1 | 1 } else { (value as u64) << 1 });
}

pub(crate) fn bytes(out: &mut Vec<u8>, value: &[u8]) {
    uint(out, value.len() as u64);
    out.extend_from_slice(value);
}

/// Writes what `body` writes, with its length in front.
pub(crate) fn delimited(out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    body(out);
    let end = out.len();
    uint(out, (end - start) as u64);
    let width = out.len() - end;
    out[start..].rotate_right(width);
}

/// Writes a struct. `body` gives every field, in the order of the definition; zero values are left out.
pub(crate) fn structure(out: &mut Vec<u8>, body: impl FnOnce(&mut Fields<'_>)) {
    body(&mut Fields { out, delta: 0 });
    out.push(0);
}

pub(crate) struct Fields<'o> {
    out: &'o mut Vec<u8>,
    delta: u64,
}

impl Fields<'_> {
    pub(crate) fn field(&mut self, present: bool, value: impl FnOnce(&mut Vec<u8>)) -> &mut Self {
        self.delta += 1;
        if present {
            uint(self.out, std::mem::take(&mut self.delta));
            value(self.out);
        }
        self
    }

    pub(crate) fn uint(&mut self, value: impl Into<u64>) -> &mut Self {
        let value = value.into();
        self.field(value != 0, |out| uint(out, value))
    }

    pub(crate) fn int(&mut self, value: impl Into<i64>) -> &mut Self {
        let value = value.into();
        self.field(value != 0, |out| int(out, value))
    }

    pub(crate) fn bytes(&mut self, value: impl AsRef<[u8]>) -> &mut Self {
        let value = value.as_ref();
        self.field(!value.is_empty(), |out| bytes(out, value))
    }

    pub(crate) fn list<T>(&mut self, items: &[T], mut item: impl FnMut(&mut Vec<u8>, &T)) -> &mut Self {
        self.field(!items.is_empty(), |out| {
            uint(out, items.len() as u64);
            items.iter().for_each(|value| item(out, value));
        })
    }
}

pub(crate) enum Definition {
    Slice(TypeId),
    Struct(&'static [(Field, TypeId)]),
    GobEncoder,
}

/// Writes one type definition as a message of its own. Go never looks at a type's name, so there is none.
pub(crate) fn define(out: &mut Vec<u8>, id: TypeId, definition: &Definition) {
    let kind = match definition {
        Definition::Slice(_) => 1,
        Definition::Struct(_) => 2,
        Definition::GobEncoder => 4,
    };
    let named = |out: &mut Vec<u8>, name: &str, id: TypeId| structure(out, |fields| _ = fields.bytes(name).int(id));
    delimited(out, |out| {
        int(out, (-id).into());
        uint(out, kind + 1);
        structure(out, |fields| {
            fields.field(true, |out| named(out, "", id));
            match definition {
                Definition::Slice(element) => _ = fields.int(*element),
                Definition::Struct(list) => _ = fields.list(list, |out, (field, id)| named(out, field.name(), *id)),
                Definition::GobEncoder => {}
            }
        });
        out.push(0);
    });
}
