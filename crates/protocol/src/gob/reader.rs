//! Reads one top-level gob value from the front of a stream.
//!
//! A value can span several length-prefixed messages, because Go ends the current message wherever an interface
//! needs a type that it has not sent yet. When the next message has not arrived, the reader stops, forgets the types
//! that it met, and is run again from the start.

use super::{
    BOOL, BYTES, COMPLEX, Cursor, FLOAT, Field, INT, INTERFACE, STRING, TypeId, Types, UINT, cursor::TRUNCATED,
    types::Shape,
};
use crate::{WireError, limits::MAX_GOB_DEPTH};

const MISMATCH: WireError = WireError::Gob("a field has the wrong type");

#[derive(Debug)]
pub(crate) enum Stop {
    /// Try again when the stream holds this many bytes.
    Need(usize),
    Bad(WireError),
}

impl From<WireError> for Stop {
    fn from(error: WireError) -> Self {
        Self::Bad(error)
    }
}

pub(crate) struct Reader<'a, 't> {
    stream: &'a [u8],
    /// Where the current message ends in `stream`.
    end: usize,
    limit: usize,
    cursor: Cursor<'a>,
    types: &'t mut Types,
}

impl<'a, 't> Reader<'a, 't> {
    /// Reads a value of at most `limit` bytes with `read`, and returns it with the bytes that it took.
    pub(crate) fn value<T>(
        stream: &'a [u8],
        types: &'t mut Types,
        limit: usize,
        read: impl FnOnce(&mut Self, TypeId) -> Result<T, Stop>,
    ) -> Result<(T, usize), Stop> {
        let known = types.0.len();
        let mut reader = Self { stream, end: 0, limit, cursor: Cursor::default(), types };
        match reader.type_sequence(false).and_then(|id| read(&mut reader, id)) {
            Ok(value) => {
                if reader.types.0.len() > known {
                    reader.types.share();
                }
                Ok((value, reader.end))
            }
            Err(stop) => {
                reader.types.truncate(known);
                Err(stop)
            }
        }
    }

    fn next_message(&mut self) -> Result<(), Stop> {
        let mut prefix = Cursor(&self.stream[self.end..]);
        let length = match prefix.uint() {
            Ok(length) => usize::try_from(length).unwrap_or(usize::MAX),
            Err(error) if error == TRUNCATED => return Err(Stop::Need(self.stream.len() + 1)),
            Err(error) => return Err(error.into()),
        };
        let end = (self.stream.len() - prefix.0.len()).saturating_add(length);
        if end > self.limit {
            return Err(WireError::TooLarge { what: "a message's size", limit: self.limit }.into());
        }
        self.cursor = Cursor(prefix.take(length).map_err(|_| Stop::Need(end))?);
        self.end = end;
        Ok(())
    }

    /// Takes in any type definitions and returns the type of the value after them.
    fn type_sequence(&mut self, in_interface: bool) -> Result<TypeId, Stop> {
        loop {
            if self.cursor.0.is_empty() {
                self.next_message()?;
            }
            let id = self.cursor.type_id()?;
            if id >= 0 {
                return Ok(id);
            }
            self.types.define(id.saturating_neg(), &mut self.cursor)?;
            match (self.cursor.0.is_empty(), in_interface) {
                (true, _) => {}
                // Inside another interface, the next message's length is part of the enclosing value.
                (false, true) => drop(self.cursor.uint()?),
                (false, false) => return Err(WireError::Gob("extra data follows a type definition").into()),
            }
        }
    }

    /// Calls `read` for each field that is present. It must read or skip the field's value.
    #[inline]
    pub(crate) fn fields(
        &mut self,
        id: TypeId,
        mut read: impl FnMut(&mut Self, Field, TypeId) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        let (position, mut next) = (self.types.position(id)?, 0);
        loop {
            let Shape::Struct(fields) = &self.types.0[position].1 else { return Err(MISMATCH.into()) };
            let Some(index) = self.cursor.field(&mut next)? else { return Ok(()) };
            let Some(&(field, id)) = fields.get(index) else {
                return Err(WireError::Gob("a field number is out of range").into());
            };
            read(self, field, id)?;
        }
    }

    pub(crate) fn list<T>(
        &mut self,
        id: TypeId,
        limit: usize,
        mut read: impl FnMut(&mut Self, TypeId) -> Result<T, Stop>,
    ) -> Result<Vec<T>, Stop> {
        let &Shape::List(element) = self.types.shape(id)? else { return Err(MISMATCH.into()) };
        let count = self.cursor.count()?;
        if count > limit {
            return Err(WireError::TooLarge { what: "a list's length", limit }.into());
        }
        let mut items = Vec::with_capacity(count);
        for _ in 0..count {
            items.push(read(self, element)?);
        }
        Ok(items)
    }

    #[inline]
    fn expect(&mut self, id: TypeId, wanted: TypeId) -> Result<&mut Cursor<'a>, Stop> {
        if id == wanted { Ok(&mut self.cursor) } else { Err(MISMATCH.into()) }
    }

    pub(crate) fn bool(&mut self, id: TypeId) -> Result<bool, Stop> {
        Ok(self.expect(id, BOOL)?.uint()? != 0)
    }

    #[inline]
    pub(crate) fn uint(&mut self, id: TypeId) -> Result<u64, Stop> {
        Ok(self.expect(id, UINT)?.uint()?)
    }

    pub(crate) fn int(&mut self, id: TypeId) -> Result<i64, Stop> {
        Ok(self.expect(id, INT)?.int()?)
    }

    #[inline]
    pub(crate) fn string(&mut self, id: TypeId) -> Result<&'a [u8], Stop> {
        Ok(self.expect(id, STRING)?.bytes()?)
    }

    #[inline]
    pub(crate) fn bytes(&mut self, id: TypeId) -> Result<&'a [u8], Stop> {
        Ok(self.expect(id, BYTES)?.bytes()?)
    }

    pub(crate) fn opaque(&mut self, id: TypeId) -> Result<&'a [u8], Stop> {
        let Shape::Opaque = self.types.shape(id)? else { return Err(MISMATCH.into()) };
        Ok(self.cursor.bytes()?)
    }

    /// Reads up to an interface's concrete value, and returns its registered name and type. `None` is nil.
    #[inline]
    pub(crate) fn interface(&mut self, id: TypeId) -> Result<Option<(&'a [u8], TypeId)>, Stop> {
        let name = self.expect(id, INTERFACE)?.bytes()?;
        if name.is_empty() {
            return Ok(None);
        }
        let concrete = self.type_sequence(true)?;
        // The value's length stops short where types are defined inside it, so it is of no use.
        self.cursor.uint()?;
        Ok(Some((name, concrete)))
    }

    /// The encoding of an interface that holds a basic type, which means the same in any stream. Otherwise empty.
    #[inline]
    pub(crate) fn portable_interface(&mut self, id: TypeId) -> Result<&'a [u8], Stop> {
        let (before, state) = (self.cursor.0, (self.end, self.types.0.len()));
        let Some((_, concrete)) = self.interface(id)? else { return Ok(&[]) };
        self.skip_concrete(concrete, 0)?;
        let portable = (BOOL..=COMPLEX).contains(&concrete) && state == (self.end, self.types.0.len());
        Ok(if portable { &before[..before.len() - self.cursor.0.len()] } else { &[] })
    }

    pub(crate) fn skip(&mut self, id: TypeId) -> Result<(), Stop> {
        self.skip_nested(id, 0)
    }

    fn skip_concrete(&mut self, id: TypeId, depth: usize) -> Result<(), Stop> {
        let is_struct = id > INTERFACE && matches!(self.types.shape(id)?, Shape::Struct(_));
        if !is_struct && self.cursor.uint()? != 0 {
            return Err(WireError::Gob("a single value has a field number").into());
        }
        self.skip_nested(id, depth)
    }

    fn skip_nested(&mut self, id: TypeId, depth: usize) -> Result<(), Stop> {
        if depth == MAX_GOB_DEPTH {
            return Err(WireError::TooLarge { what: "the nesting of a gob value", limit: MAX_GOB_DEPTH }.into());
        }
        match id {
            BOOL | INT | UINT | FLOAT => drop(self.cursor.uint()?),
            COMPLEX => drop((self.cursor.uint()?, self.cursor.uint()?)),
            BYTES | STRING => drop(self.cursor.bytes()?),
            INTERFACE => {
                if let Some((_, concrete)) = self.interface(id)? {
                    self.skip_concrete(concrete, depth + 1)?;
                }
            }
            _ => match *self.types.shape(id)? {
                Shape::Opaque => drop(self.cursor.bytes()?),
                Shape::Struct(_) => self.fields(id, |reader, _, id| reader.skip_nested(id, depth + 1))?,
                Shape::List(element) => self.skip_repeated(&[element], depth + 1)?,
                Shape::Map(key, value) => self.skip_repeated(&[key, value], depth + 1)?,
            },
        }
        Ok(())
    }

    fn skip_repeated(&mut self, ids: &[TypeId], depth: usize) -> Result<(), Stop> {
        for _ in 0..self.cursor.count()? {
            ids.iter().try_for_each(|&id| self.skip_nested(id, depth))?;
        }
        Ok(())
    }
}
