//! Session tickets that every worker and every replica can open.
//!
//! Each day has its own key, derived from one secret, so replicas rotate together without talking to each other.

use std::{fmt, path::PathBuf, sync::Arc, time::SystemTime};

use anyhow::Result;
use aws_lc_rs::{
    aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hmac, rand,
};
use parking_lot::Mutex;
use rustls::server::ProducesTickets;
use serval_files::Live;

use crate::shared_secret;

const DAY: u64 = 86_400;
/// Tunnels last long, and a ticket is only of use if it outlasts one. TLS allows a week.
const LIFETIME_DAYS: u64 = 6;

pub struct Tickets(Live<Secret>);

type DayKey = (u64, Arc<LessSafeKey>);

struct Secret {
    root: hmac::Key,
    /// The keys in use, by their day. There is a place for every day that a ticket may be from.
    days: Mutex<[Option<DayKey>; LIFETIME_DAYS as usize + 2]>,
}

impl Tickets {
    /// Without a file the secret is random, and tickets work on this replica alone.
    pub fn new(secret: Option<PathBuf>) -> Result<Self> {
        shared_secret::follow("the ticket secret", secret, |root| Secret { root, days: Mutex::default() }).map(Self)
    }

    fn key(&self, day: u64) -> Option<Arc<LessSafeKey>> {
        let secret = self.0.get();
        let mut days = secret.days.lock();
        let place = &mut days[(day % (LIFETIME_DAYS + 2)) as usize];
        if place.as_ref().is_none_or(|(known, _)| *known != day) {
            let bytes = hmac::sign(&secret.root, &[&b"serval session ticket"[..], &day.to_be_bytes()].concat());
            *place = Some((day, Arc::new(LessSafeKey::new(UnboundKey::new(&AES_256_GCM_SIV, bytes.as_ref()).ok()?))));
        }
        place.as_ref().map(|(_, key)| key.clone())
    }

    /// The day, a nonce, and the sealed session.
    fn seal(&self, session: &[u8], today: u64) -> Option<Vec<u8>> {
        let (mut nonce, mut sealed) = ([0; NONCE_LEN], session.to_vec());
        rand::fill(&mut nonce).ok()?;
        self.key(today)?
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut sealed)
            .ok()?;
        Some([&today.to_be_bytes()[..], &nonce, &sealed].concat())
    }

    fn open(&self, ticket: &[u8], today: u64) -> Option<Vec<u8>> {
        let (day, rest) = ticket.split_first_chunk()?;
        let (nonce, sealed) = rest.split_first_chunk()?;
        // Another replica's clock may be past midnight already.
        let day = Some(u64::from_be_bytes(*day))
            .filter(|day| (today.saturating_sub(LIFETIME_DAYS)..=today + 1).contains(day))?;
        let mut session = sealed.to_vec();
        let length =
            self.key(day)?.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut session).ok()?.len();
        session.truncate(length);
        Some(session)
    }
}

fn today() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / DAY
}

impl ProducesTickets for Tickets {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        (LIFETIME_DAYS * DAY) as u32
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        self.seal(session, today())
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        self.open(ticket, today())
    }
}

impl fmt::Debug for Tickets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Tickets")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_opens_for_a_week_under_its_own_days_key_and_its_own_secret() {
        let tickets = Tickets::new(None).unwrap();
        let ticket = tickets.seal(b"session", 100).unwrap();
        let opens: Vec<u64> =
            (90..120).filter(|&day| tickets.open(&ticket, day).as_deref() == Some(b"session")).collect();
        assert_eq!(opens, Vec::from_iter(99..=106));
        assert_eq!(Tickets::new(None).unwrap().open(&ticket, 100), None);
        for at in 0..ticket.len() {
            let mut changed = ticket.clone();
            changed[at] ^= 1;
            assert_eq!((tickets.open(&changed, 100), tickets.open(&ticket[..at], 100)), (None, None));
        }
    }
}
