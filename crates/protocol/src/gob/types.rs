//! The types that a stream has defined.

use std::{cell::RefCell, collections::VecDeque, sync::Arc};

use super::{Cursor, FIRST_USER_ID, Field, TypeId};
use crate::{
    WireError,
    limits::{MAX_GOB_FIELDS, MAX_GOB_TYPES},
};

/// The tables that a thread remembers. A fleet has a few kinds of client, and Go's go through three tables each.
const TABLES_SHARED: usize = 16;

thread_local! {
    static TABLES: RefCell<VecDeque<Types>> = RefCell::default();
}

const BAD_DEFINITION: WireError = WireError::Gob("a type definition has an unknown shape");

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Shape {
    /// Names are resolved once, so an idle connection keeps no strings.
    Struct(Box<[(Field, TypeId)]>),
    /// A slice or an array.
    List(TypeId),
    Map(TypeId, TypeId),
    /// A type that encodes itself, such as `time.Time`.
    Opaque,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Types(pub(super) Arc<Vec<(TypeId, Shape)>>);

impl Types {
    #[inline]
    pub(super) fn position(&self, id: TypeId) -> Result<usize, WireError> {
        match self.0.iter().position(|(known, _)| *known == id) {
            Some(position) => Ok(position),
            None => Err(WireError::Gob("a value has an undefined type")),
        }
    }

    pub(super) fn shape(&self, id: TypeId) -> Result<&Shape, WireError> {
        Ok(&self.0[self.position(id)?].1)
    }

    /// Reads a `wireType` as the definition of `id`.
    pub(super) fn define(&mut self, id: TypeId, cursor: &mut Cursor<'_>) -> Result<(), WireError> {
        if id < FIRST_USER_ID || self.position(id).is_ok() {
            return Err(WireError::Gob("a type is defined twice"));
        }
        if self.0.len() == MAX_GOB_TYPES {
            return Err(WireError::TooLarge { what: "the number of gob types", limit: MAX_GOB_TYPES });
        }
        let mut next = 0;
        let shape = match cursor.field(&mut next)? {
            Some(kind) => read_shape(kind, cursor)?,
            None => return Err(BAD_DEFINITION),
        };
        if cursor.field(&mut next)?.is_some() {
            return Err(BAD_DEFINITION);
        }
        Arc::make_mut(&mut self.0).push((id, shape));
        Ok(())
    }

    /// Forgets the types after the first `known`.
    pub(super) fn truncate(&mut self, known: usize) {
        if self.0.len() > known {
            Arc::make_mut(&mut self.0).truncate(known);
        }
    }

    /// Takes the memory of an equal table. One that all streams read stays in the processor's cache, and their own would
    /// not.
    pub(super) fn share(&mut self) {
        TABLES.with_borrow_mut(|tables| {
            if let Some(equal) = tables.iter().position(|table| table == self).and_then(|at| tables.remove(at)) {
                *self = equal;
            }
            tables.truncate(TABLES_SHARED - 1);
            tables.push_front(self.clone());
        });
    }
}

/// `kind` is the field of `wireType` that is set: array, slice, struct, map, then three self-encoding kinds.
fn read_shape(kind: usize, cursor: &mut Cursor<'_>) -> Result<Shape, WireError> {
    let (mut ids, mut fields, mut next) = ([0; 2], Box::default(), 0);
    while let Some(index) = cursor.field(&mut next)? {
        match (kind, index) {
            (_, 0) => drop(read_name_and_id(cursor)?),
            (2, 1) => fields = read_fields(cursor)?,
            (0, 2) => drop(cursor.int()?),
            (0 | 1, 1) | (3, 1 | 2) => ids[index - 1] = cursor.type_id()?,
            _ => return Err(BAD_DEFINITION),
        }
    }
    match kind {
        0 | 1 => Ok(Shape::List(ids[0])),
        2 => Ok(Shape::Struct(fields)),
        3 => Ok(Shape::Map(ids[0], ids[1])),
        4..=6 => Ok(Shape::Opaque),
        _ => Err(BAD_DEFINITION),
    }
}

fn read_fields(cursor: &mut Cursor<'_>) -> Result<Box<[(Field, TypeId)]>, WireError> {
    let count = cursor.count()?;
    if count > MAX_GOB_FIELDS {
        return Err(WireError::TooLarge { what: "the number of fields in a gob struct", limit: MAX_GOB_FIELDS });
    }
    let mut fields = Vec::with_capacity(count);
    for _ in 0..count {
        fields.push(read_name_and_id(cursor).map(|(name, id)| (Field::named(name), id))?);
    }
    Ok(fields.into())
}

/// `CommonType` and `fieldType` are both a name and an id.
fn read_name_and_id<'a>(cursor: &mut Cursor<'a>) -> Result<(&'a [u8], TypeId), WireError> {
    let (mut name, mut id, mut next) = (&[][..], 0, 0);
    while let Some(index) = cursor.field(&mut next)? {
        match index {
            0 => name = cursor.bytes()?,
            1 => id = cursor.type_id()?,
            _ => return Err(BAD_DEFINITION),
        }
    }
    Ok((name, id))
}
