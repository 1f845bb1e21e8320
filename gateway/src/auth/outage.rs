//! Lets a known host back into the tunnel while the API server cannot be asked about it.

use std::{convert::Infallible, time::Duration};

use serval_calico::{account::is_profile_of, key};
use serval_protocol::feed::FrozenStore;
use tokio::time::sleep;

use super::{
    Auth, Denial,
    identity::{Caller, Identity, Right, service_account},
    roster::AccountWatch,
    token::digest,
};
use crate::backend::Backend;

/// The longest time between two renewals, and so the most by which a grace can fall short.
const RENEWAL: Duration = Duration::from_secs(30);

/// On whose word a caller is let in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AdmissionBasis {
    Review,
    /// A replica has reviewed the credential lately, and its account and its right still stand.
    Proof,
    /// The API server could not be asked, and had accepted the credential earlier.
    Memory,
}

impl Auth {
    /// The caller that a token stood for, by this replica's memory or by a proof. `store` gives Felix's.
    pub async fn recall(
        &self,
        token: &str,
        proof: Option<&[u8]>,
        store: impl Future<Output = Option<FrozenStore>>,
    ) -> Option<Caller> {
        let key = digest(token);
        if let Some(caller) = self.grants.recall(&key) {
            return (!self.is_unlisted(&caller)).then_some(caller);
        }
        let caller = self.proofs.verify(key, proof?)?;
        // A replica that started during the outage has no list of accounts, but Typha has kept a profile of each.
        let exists = match self.roster.has(&caller.identity.uid, None) {
            Some(exists) => exists,
            None => has_profile(&store.await?, &caller.identity),
        };
        (exists && self.still_holds(token, &caller, self.outage_grace).is_ok()).then_some(caller)
    }

    /// The other arguments are those of [`Self::recall`].
    pub async fn authorize_tunnel(
        &self,
        token: &str,
        caller: &Caller,
        proof: Option<&[u8]>,
        api: Option<&Backend>,
        store: impl Future<Output = Option<FrozenStore>>,
    ) -> Result<AdmissionBasis, Denial> {
        match self.authorize(caller, Right::TUNNEL, api).await {
            Err(denial @ Denial::Unavailable(_)) => {
                let known = self.recall(token, proof, store).await.filter(|known| known.is_same(caller));
                known.map(|_| AdmissionBasis::Memory).ok_or(denial)
            }
            verdict => verdict.map(|()| AdmissionBasis::Review),
        }
    }

    /// A tunnel stays open for long between reviews. Its credential counts as good for as long as the watch on the
    /// accounts would have shown a deletion.
    pub(super) async fn renew_remembered(&self) -> Infallible {
        loop {
            sleep((self.outage_grace / 4).clamp(Duration::from_secs(1), RENEWAL)).await;
            self.grants.renew(self.roster.watch_is(AccountWatch::Up));
        }
    }
}

fn has_profile(store: &FrozenStore, account: &Identity) -> bool {
    let Some((namespace, name)) = service_account(&account.name) else { return false };
    let [_, resource] = key::account_labels(namespace, name);
    store.get(resource.as_bytes()).is_some_and(|profile| is_profile_of(profile.value(), &account.uid))
}
