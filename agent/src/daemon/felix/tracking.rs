//! Keeps the tunnel and Felix's connection alive through the moment when the kernel starts to track connections.
//!
//! On a host with no firewall, that moment is Felix's first rules. The kernel takes the first packet that it then sees
//! of an older connection for the one that opened it. If that comes from the server's side, it is not for a failsafe
//! port, and a policy drops it and all that follow, until the client's side sends something.

use std::time::{Duration, Instant};

use serval_relay::ClientCommand;
use tokio::{sync::mpsc, time::sleep};

use crate::machine::network;

/// Shorter than the kernel's delayed acknowledgement. So Felix always has a pong that is not acknowledged yet, and its
/// kernel sends that again.
const PING_EVERY: Duration = Duration::from_millis(20);
/// For Felix to write its first rules.
const PATIENCE: Duration = Duration::from_secs(60);
/// Felix writes its tables one by one, so the rules that drop can come a little after tracking has started.
const AFTERWARDS: Duration = Duration::from_secs(2);
const PINGS_PER_HEARTBEAT: u32 = 10;

/// `heartbeat` makes each tunnel send a packet. Returns at once if connections are tracked already.
pub async fn bridge(felix: &mpsc::Sender<ClientCommand>, heartbeat: impl Fn()) {
    if network::tracks_connections() {
        // The table that counts connections may have started the tracking a moment ago, while the tunnel was idle.
        heartbeat();
        return;
    }
    let ping = async || {
        // A full queue holds a ping already.
        let _ = felix.try_send(ClientCommand::Ping);
        sleep(PING_EVERY).await;
    };
    let started = Instant::now();
    while !network::tracks_connections() && started.elapsed() < PATIENCE {
        ping().await;
    }
    let tracked = Instant::now();
    while tracked.elapsed() < AFTERWARDS {
        heartbeat();
        for _ in 0..PINGS_PER_HEARTBEAT {
            ping().await;
        }
    }
}
