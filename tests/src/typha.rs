//! A Typha without TLS that a test drives message by message, for what a real one cannot be made to do on cue.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, SystemTime},
};

use serval_protocol::{
    codec::Decoder,
    message::{self, ClientHello, Message, ServerHello, SyncStatus, Update, UpdateType},
};

use crate::process::{free_port, wait_for};

pub struct Typha {
    listener: TcpListener,
    pub address: SocketAddr,
}

/// One connection from a gateway. It is pinged until it is dropped.
pub struct Link {
    stream: Arc<Mutex<TcpStream>>,
    pub hello: ClientHello,
}

impl Typha {
    pub fn listen() -> Self {
        let listener = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { address: listener.local_addr().unwrap(), listener }
    }

    pub fn has_caller(&self) -> bool {
        self.listener.accept().is_ok()
    }

    /// Waits for a connection, and answers its hello.
    pub fn accept(&self) -> Link {
        let (mut stream, _) = wait_for("a gateway connects to Typha", || self.listener.accept().ok());
        let (mut decoder, mut buffer) = (Decoder::from_client(), [0; 4096]);
        let hello = loop {
            let count = stream.read(&mut buffer).unwrap();
            assert_ne!(count, 0, "the gateway left before its hello");
            decoder.push(&buffer[..count]);
            let hello =
                decoder.next(|message| if let Message::ClientHello(hello) = message { Some(hello) } else { None });
            if let Some(hello) = hello.unwrap() {
                break hello.expect("the first message is not a hello");
            }
        };
        let mut preamble = Vec::new();
        message::server_preamble(&mut preamble);
        let answer =
            ServerHello { syncer: hello.syncer, supports_node_resource_updates: true, ..ServerHello::default() };
        let link = Link { stream: Arc::new(Mutex::new(stream)), hello };
        link.write(&preamble);
        link.write(&encode(&Message::ServerHello(answer)));

        let stream = link.stream.clone();
        thread::spawn(move || {
            while stream
                .lock()
                .unwrap()
                .write_all(&encode(&Message::Ping { time: SystemTime::now().into(), age: None }))
                .is_ok()
            {
                thread::sleep(Duration::from_secs(2));
            }
        });
        link
    }

    /// Accepts a connection and gives it a complete view.
    pub fn serve(&self, content: &[(&str, &str)]) -> Link {
        let link = self.accept();
        link.send(content);
        link.in_sync();
        link
    }
}

fn encode(message: &Message<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    message.encode(&mut bytes);
    bytes
}

impl Link {
    /// An empty value deletes.
    pub fn send(&self, pairs: &[(&str, &str)]) {
        self.send_at("", pairs);
    }

    pub fn send_at(&self, revision: &str, pairs: &[(&str, &str)]) {
        let revision = &message::string_revision(revision);
        let updates = pairs.iter().map(|(key, value)| Update {
            key: key.as_bytes(),
            value: value.as_bytes(),
            revision,
            ..Update::default()
        });
        self.write(&encode(&Message::Updates(updates.collect())));
    }

    /// Says that this revision of the key's object is invalid.
    pub fn discard_at(&self, revision: &str, key: &str) {
        let revision = &message::string_revision(revision);
        let update = Update { key: key.as_bytes(), revision, kind: UpdateType::Updated, ..Update::default() };
        self.write(&encode(&Message::Updates([update].into_iter().collect())));
    }

    pub fn in_sync(&self) {
        self.write(&encode(&Message::SyncStatus(SyncStatus::InSync)));
    }

    pub fn write(&self, bytes: &[u8]) {
        self.stream.lock().unwrap().write_all(bytes).unwrap();
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let _ = self.stream.lock().map(|stream| stream.shutdown(Shutdown::Write));
    }
}
