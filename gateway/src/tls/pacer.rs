//! Lets one step of one handshake through in each turn of a worker.

use tokio::{sync::Mutex, task::yield_now};

/// A signature takes a millisecond, so a herd that all had a turn at once would stall every stream for seconds.
/// Accepting waits here too, which leaves the rest of a herd in the kernel's queue, where it costs nothing.
#[derive(Debug, Default)]
pub struct HandshakePacer(Mutex<()>);

impl HandshakePacer {
    pub async fn wait_for_turn(&self) {
        let _turn = self.0.lock().await;
        yield_now().await;
    }
}
