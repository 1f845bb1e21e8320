//! A blocking stand-in for Felix. Through the tunnel it is a plain Typha client piped through tungstenite.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    time::{Instant, SystemTime},
};

use serval_protocol::{
    Now, Rejection,
    client::{ClientSession, Sink},
    message::{ClientHello, SyncStatus, SyncerType, Update, UpdateType},
};
use tungstenite::{Message, WebSocket, client::IntoClientRequest};

use crate::{http::Tls, process::PATIENCE};

/// The hello of a stock Felix 3.32.
pub fn felix() -> ClientHello {
    ClientHello { stages_resyncs: false, connection_id: 1, ..ClientHello::relay("test-host", "", SyncerType::Felix) }
}

pub fn old_felix() -> ClientHello {
    ClientHello { supports_modern_policy_keys: false, ..felix() }
}

pub trait Duplex: Read + Write + Send {}

impl<S: Read + Write + Send> Duplex for S {}

enum Pipe {
    Raw(Box<dyn Duplex>),
    Tunnel(Box<WebSocket<Tls>>),
}

pub struct Host {
    pipe: Pipe,
    pub session: ClientSession,
    pub view: View,
}

/// It fails on an update whose type does not fit what it holds.
#[derive(Debug, Default)]
pub struct View {
    pub content: BTreeMap<String, String>,
    /// The keys that an agent adds, which are not in `content`.
    pub added: BTreeMap<String, String>,
    /// The key of every other update so far.
    pub updates: Vec<String>,
    pub in_sync: bool,
    /// Turns that check off, for a client of Typha itself.
    pub takes_any_type: bool,
}

impl Sink for View {
    fn updates(&mut self, updates: &[Update<'_>]) -> Result<(), Rejection> {
        for update in updates {
            let [key, value] = [update.key, update.value].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
            let is_added = key.contains("Serval");
            let content = if is_added { &mut self.added } else { &mut self.content };
            let held = content.remove(&key).is_some();
            if !self.takes_any_type {
                assert_eq!(
                    (update.kind != UpdateType::New, update.kind == UpdateType::Deleted),
                    (held, value.is_empty())
                );
            }
            content.extend((!value.is_empty()).then(|| (key.clone(), value)));
            self.updates.extend((!is_added).then_some(key));
        }
        Ok(())
    }

    fn status(&mut self, status: SyncStatus) -> Result<(), Rejection> {
        self.in_sync = status == SyncStatus::InSync;
        Ok(())
    }
}

fn now() -> Now {
    Now { instant: Instant::now(), wall: SystemTime::now() }
}

pub fn websocket(stream: Tls, token: &str) -> WebSocket<Tls> {
    websocket_with(stream, token, None)
}

fn websocket_with(stream: Tls, token: &str, proof: Option<&str>) -> WebSocket<Tls> {
    let mut request = "wss://gateway/typha".into_client_request().unwrap();
    if let Some(proof) = proof {
        request.headers_mut().insert("serval-proof", proof.parse().unwrap());
    }
    request.headers_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    tungstenite::client(request, stream).unwrap_or_else(|error| panic!("{error}")).0
}

impl Host {
    pub fn on(stream: impl Duplex + 'static, hello: ClientHello) -> Self {
        Self::new(Pipe::Raw(Box::new(stream)), hello)
    }

    pub fn through_tunnel(stream: Tls, token: &str, hello: ClientHello) -> Self {
        Self::new(Pipe::Tunnel(Box::new(websocket(stream, token))), hello)
    }

    /// An agent's tunnel, which has been greeted.
    pub fn as_agent(stream: Tls, name: &str, token: &str, proof: Option<&str>) -> Self {
        let pipe = Pipe::Tunnel(Box::new(websocket_with(stream, token, proof)));
        let mut host = Self::new(pipe, ClientHello::relay(name, "", SyncerType::Felix));
        host.read_until(|host| host.session.server_hello().is_some());
        host
    }

    fn new(pipe: Pipe, hello: ClientHello) -> Self {
        let mut host = Self { pipe, session: ClientSession::new(hello, None, now()), view: View::default() };
        // A refusal shows at the next read.
        let _ = host.flush();
        host
    }

    pub fn tunnel(&mut self) -> &mut WebSocket<Tls> {
        let Pipe::Tunnel(socket) = &mut self.pipe else { panic!("not a tunnel") };
        socket
    }

    /// Sends what the session has to say.
    pub fn flush(&mut self) -> Result<(), String> {
        match (self.session.take_output(), &mut self.pipe) {
            (output, _) if output.is_empty() => Ok(()),
            (output, Pipe::Raw(stream)) => {
                stream.write_all(&output).and_then(|()| stream.flush()).map_err(|e| e.to_string())
            }
            (output, Pipe::Tunnel(socket)) => socket.send(Message::binary(output)).map_err(|e| e.to_string()),
        }
    }

    /// Reads once, and answers. The error says how the connection ended.
    pub fn step(&mut self) -> Result<(), String> {
        let mut bytes = match &mut self.pipe {
            Pipe::Raw(stream) => {
                let mut bytes = vec![0; 1 << 16];
                let count = stream.read(&mut bytes).map_err(|error| error.to_string())?;
                bytes.truncate(Some(count).filter(|count| *count > 0).ok_or("closed")?);
                bytes
            }
            Pipe::Tunnel(socket) => match socket.read().map_err(|error| error.to_string())? {
                Message::Close(frame) => return Err(frame.unwrap().to_string()),
                Message::Binary(bytes) => bytes.to_vec(),
                _ => Vec::new(),
            },
        };
        self.session.receive(&mut bytes, now(), &mut self.view).unwrap();
        // What was sent before a close is still to be read.
        self.flush().or(Ok(()))
    }

    #[track_caller]
    pub fn read_until(&mut self, done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !done(self) {
            assert!(Instant::now() < deadline, "gave up with the keys {:?}", self.view.content.keys());
            self.step().unwrap();
        }
    }

    /// Reads until it is in sync and holds exactly `content`.
    #[track_caller]
    pub fn converge(&mut self, content: &[(&str, &str)]) {
        let content: BTreeMap<_, _> = content.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        self.read_until(|host| host.view.in_sync && host.view.content == content);
    }

    /// Reads until the connection ends, and says how it did.
    #[track_caller]
    pub fn end(&mut self) -> String {
        let deadline = Instant::now() + PATIENCE;
        loop {
            assert!(Instant::now() < deadline, "the connection did not end");
            if let Err(end) = self.step() {
                return end;
            }
        }
    }
}
