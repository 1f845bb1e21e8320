//! Where the check of the kernel and the sweeps of open connections wait for each other.

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::status::SweepStatus;

/// A *ticket* asks when Felix has written all that it has been given. A *request* asks when every connection that is denied by
/// now has ended. Both are numbered from 1, and an answer holds for all lower numbers too.
pub struct SweepDesk {
    pub tickets: watch::Sender<u64>,
    /// The last ticket that has been answered. The error says why the firewall may differ from policy.
    pub written: watch::Sender<Result<u64, String>>,
    pub requests: watch::Sender<u64>,
    pub swept: watch::Sender<u64>,
    pub status: Mutex<SweepStatus>,
}

impl Default for SweepDesk {
    fn default() -> Self {
        Self {
            tickets: watch::Sender::default(),
            written: watch::Sender::new(Err("the kernel has not been checked yet".to_owned())),
            requests: watch::Sender::default(),
            swept: watch::Sender::default(),
            status: Mutex::default(),
        }
    }
}

/// Returns the number of a new ticket or request.
pub fn issue(numbers: &watch::Sender<u64>) -> u64 {
    numbers.send_modify(|number| *number += 1);
    *numbers.borrow()
}
