//! Reads again what the kernel changed during a reading.

use std::io;

/// How often a firewall that changes while it is read is read again, before the reading fails.
const MAX_ATTEMPTS: usize = 20;

/// The error that makes [`retried`] try again.
pub fn changed() -> io::Error {
    io::Error::new(io::ErrorKind::Interrupted, format!("it changed during each of {MAX_ATTEMPTS} readings"))
}

pub fn retried<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..MAX_ATTEMPTS {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
    Err(changed())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_interrupted_reading_is_repeated_and_not_for_ever() {
        let attempts = |error: fn() -> io::Error| {
            let mut count = 0;
            let outcome = retried(|| -> io::Result<()> {
                count += 1;
                Err(error())
            });
            assert!(outcome.is_err());
            count
        };
        assert_eq!(attempts(changed), MAX_ATTEMPTS);
        assert_eq!(attempts(crate::bytes::malformed), 1);
    }
}
