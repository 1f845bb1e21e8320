//! What a relay says first on a new connection.

use std::time::Instant;

use crate::{
    message::{ClientHello, HeldView},
    websocket::Transport,
};

/// A hello that was drawn up before the dial, which takes time and decides the transport.
#[derive(Debug, Clone)]
pub struct PreparedHello {
    pub(super) hello: ClientHello,
    pub(super) drawn_up: Instant,
}

impl PreparedHello {
    /// The hello to send at `now`. Only a tunnel leads to a server that can resume from what is held.
    pub fn hello(&self, transport: Transport, now: Instant) -> ClientHello {
        let held = self.hello.held.filter(|_| transport == Transport::WebSocket);
        let waited = now.saturating_duration_since(self.drawn_up);
        ClientHello { held: held.map(|held| HeldView { age: held.age + waited, ..held }), ..self.hello.clone() }
    }
}
