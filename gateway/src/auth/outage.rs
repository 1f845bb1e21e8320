//! Lets a known host back into the tunnel while the API server cannot be asked about it.

use std::{convert::Infallible, sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::sleep;

use super::{
    Auth, Denial,
    grants::GrantHold,
    identity::{Caller, Right},
    token::digest,
};
use crate::backend::Backend;

/// The longest time between two renewals, and so the most by which a grace can fall short.
const RENEWAL: Duration = Duration::from_secs(30);

/// On whose word a caller is let in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AdmissionBasis {
    Review,
    /// The API server could not be asked, and had accepted the credential earlier.
    Memory,
}

impl Auth {
    /// The caller that a token stood for, if `denial` means only that the API server cannot say.
    pub fn recall(&self, token: &str, denial: Denial) -> Result<Caller, Denial> {
        let Denial::Unavailable(_) = denial else { return Err(denial) };
        self.grants.recall(&digest(token)).filter(|caller| !self.is_unlisted(caller)).ok_or(denial)
    }

    pub async fn authorize_tunnel(&self, caller: &Caller, api: Option<&Backend>) -> Result<AdmissionBasis, Denial> {
        match self.authorize(caller, Right::TUNNEL, api).await {
            Err(Denial::Unavailable(_)) if self.grants.recall(&caller.key).as_ref() == Some(caller) => {
                Ok(AdmissionBasis::Memory)
            }
            verdict => verdict.map(|()| AdmissionBasis::Review),
        }
    }

    /// As [`Self::lease`]. A tunnel that is opened from memory does not extend that memory.
    pub fn lease_tunnel(&self, token: &str, caller: Caller, basis: AdmissionBasis) -> GrantHold {
        let lease = self.lease(token, caller);
        match basis {
            AdmissionBasis::Review => self.grants.confirm(&lease.grant),
            AdmissionBasis::Memory => lease.grant.doubt(),
        }
        lease
    }

    /// A tunnel can stay open for hours between reviews. Its credential counts as good for as long as the watch on
    /// the accounts would have shown a deletion.
    pub(super) async fn renew_remembered(&self) -> Infallible {
        loop {
            sleep((self.outage_grace / 4).clamp(Duration::from_secs(1), RENEWAL)).await;
            self.grants.renew(self.is_watching_accounts.load(Relaxed));
        }
    }
}
