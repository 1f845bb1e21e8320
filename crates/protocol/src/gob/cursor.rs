//! The one checked cursor behind all gob decoding.

use super::TypeId;
use crate::WireError;

pub(crate) const TRUNCATED: WireError = WireError::Gob("a value runs past the end of its message");

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Cursor<'a>(pub(crate) &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    pub(crate) fn take(&mut self, count: usize) -> Result<&'a [u8], WireError> {
        let Some((head, rest)) = self.0.split_at_checked(count) else { return Err(TRUNCATED) };
        self.0 = rest;
        Ok(head)
    }

    #[inline]
    pub(crate) fn uint(&mut self) -> Result<u64, WireError> {
        let first = self.take(1)?[0];
        if first < 0x80 {
            return Ok(first.into());
        }
        let width = usize::from(first.wrapping_neg());
        if width > 8 {
            return Err(WireError::Gob("an integer is wider than 64 bits"));
        }
        Ok(self.take(width)?.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    #[inline]
    pub(crate) fn int(&mut self) -> Result<i64, WireError> {
        let raw = self.uint()?;
        let half = (raw >> 1) as i64;
        Ok(if raw & 1 == 0 { half } else { !half })
    }

    pub(crate) fn type_id(&mut self) -> Result<TypeId, WireError> {
        self.int()?.try_into().map_err(|_| WireError::Gob("a type id is out of range"))
    }

    /// A count of things that each take at least one byte.
    #[inline]
    pub(crate) fn count(&mut self) -> Result<usize, WireError> {
        match usize::try_from(self.uint()?) {
            Ok(count) if count <= self.0.len() => Ok(count),
            _ => Err(TRUNCATED),
        }
    }

    #[inline]
    pub(crate) fn bytes(&mut self) -> Result<&'a [u8], WireError> {
        let count = self.count()?;
        self.take(count)
    }

    /// Steps to a struct's next field and returns its index. `next` starts at zero.
    #[inline]
    pub(crate) fn field(&mut self, next: &mut usize) -> Result<Option<usize>, WireError> {
        // Like Go, take the end of the message for the end of the struct.
        let delta = if self.0.is_empty() { 0 } else { self.uint()? };
        if delta == 0 {
            return Ok(None);
        }
        *next = usize::try_from(delta).unwrap_or(usize::MAX).saturating_add(*next);
        Ok(Some(*next - 1))
    }
}
