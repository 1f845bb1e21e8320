//! The part of Go's `encoding/gob` that Typha's messages need, and enough of the rest to skip it.

mod cursor;
mod field;
mod reader;
mod types;
pub(crate) mod writer;

pub(crate) use cursor::Cursor;
pub(crate) use field::Field;
pub(crate) use reader::{Reader, Stop};
pub(crate) use types::Types;

pub(crate) type TypeId = i32;

pub(crate) const BOOL: TypeId = 1;
pub(crate) const INT: TypeId = 2;
pub(crate) const UINT: TypeId = 3;
pub(crate) const FLOAT: TypeId = 4;
pub(crate) const BYTES: TypeId = 5;
pub(crate) const STRING: TypeId = 6;
pub(crate) const COMPLEX: TypeId = 7;
pub(crate) const INTERFACE: TypeId = 8;
pub(crate) const FIRST_USER_ID: TypeId = 64;
