//! The hosts' accounts that exist, as far as the watch on them has shown.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::sync::watch;

/// By uid. Each has the name of its newest credential's Secret, if it has had several.
pub type AccountsByUid = HashMap<Box<str>, Option<Box<str>>>;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum AccountWatch {
    /// The first list is under way.
    #[default]
    Starting,
    /// The deletion of an account would show at once.
    Up,
    Down,
}

#[derive(Default)]
pub struct AccountRoster {
    /// `None` until a list has succeeded.
    accounts: Mutex<Option<AccountsByUid>>,
    pub watch: watch::Sender<AccountWatch>,
}

impl AccountRoster {
    pub fn watch_is(&self, state: AccountWatch) -> bool {
        *self.watch.borrow() == state
    }

    /// Returns once the watch is up, or has failed.
    pub async fn started(&self) {
        let _ = self.watch.subscribe().wait_for(|state| *state != AccountWatch::Starting).await;
    }

    /// Takes a whole list, and returns the uids that it held before.
    pub fn replace(&self, accounts: AccountsByUid) -> Vec<Box<str>> {
        let before = self.accounts.lock().replace(accounts);
        before.unwrap_or_default().into_keys().collect()
    }

    pub fn insert(&self, uid: Box<str>, newest_secret: Option<Box<str>>) {
        self.accounts.lock().get_or_insert_default().insert(uid, newest_secret);
    }

    pub fn remove(&self, uid: &str) {
        self.accounts.lock().get_or_insert_default().remove(uid);
    }

    /// Whether the account exists, and has no newer credential than the one in `secret`. `None` before the first list.
    pub fn has(&self, uid: &str, secret: Option<&str>) -> Option<bool> {
        let is_current = |newest: &Option<Box<str>>| newest.as_deref().zip(secret).is_none_or(|(new, own)| new == own);
        Some(self.accounts.lock().as_ref()?.get(uid).is_some_and(is_current))
    }
}
