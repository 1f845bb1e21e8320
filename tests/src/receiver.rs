//! An mTLS log receiver that a test can make fail on cue.

use std::{
    io::{BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use rustls::{HandshakeKind, ServerConnection, StreamOwned, crypto::aws_lc_rs::Ticketer};
use serval_tls::{PeerName, Verifier};

use crate::{gateway::Setup, http};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Behaviour {
    /// Reads the whole batch, then answers. It keeps the batch if that is a 201.
    Answer(u16),
    /// Says 201 without reading the batch.
    AnswerEarly,
    /// Reads the batch, and closes without a word.
    HangUp,
}

#[derive(Debug, Clone)]
pub struct Batch {
    pub head: String,
    pub body: Vec<u8>,
}

#[derive(Clone)]
pub struct Receiver {
    state: Arc<Mutex<(Behaviour, Vec<Batch>)>>,
}

/// Points a gateway at an mTLS receiver. The receiver's keys are `receiver.crt` and `receiver.key`.
pub fn logging_to(setup: Setup, address: SocketAddr) -> Setup {
    let dir = setup.dir.path().to_owned();
    (setup.set("INGESTION_ENDPOINT", format!("https://{address}")).set("INGESTION_CA_BUNDLE_PATH", dir.join("ca.crt")))
        .set("INGESTION_CLIENT_CERT_PATH", dir.join("gateway.crt"))
        .set("INGESTION_CLIENT_KEY_PATH", dir.join("gateway.key"))
}

impl Receiver {
    /// Starts a receiver, and points the gateway at it.
    pub fn behind(setup: Setup) -> (Self, Setup) {
        let (listener, pki) = (TcpListener::bind("127.0.0.1:0").unwrap(), &setup.pki);
        let verifier = Verifier::peer(pki.bundle().unwrap(), PeerName::common_name("gateway"));
        let mut config =
            serval_tls::server_config(&pki.issue("receiver", &["127.0.0.1"]).unwrap().keys, Some(verifier));
        (config.ticketer, config.send_tls13_tickets) = (Ticketer::new().unwrap(), 2);
        let config = Arc::new(config);
        let receiver = Self { state: Arc::new(Mutex::new((Behaviour::Answer(201), Vec::new()))) };
        let (address, serving) = (listener.local_addr().unwrap(), receiver.clone());
        thread::spawn(move || {
            for tcp in listener.incoming().flatten() {
                let (serving, tls) = (serving.clone(), ServerConnection::new(config.clone()).unwrap());
                thread::spawn(move || serving.serve(BufReader::new(StreamOwned::new(tls, tcp))));
            }
        });
        (receiver, logging_to(setup, address))
    }

    fn serve(&self, mut stream: BufReader<StreamOwned<ServerConnection, TcpStream>>) -> Option<()> {
        loop {
            let head = http::read_head(&mut stream)?;
            // Like fluent-bit, it gives tickets and fails whoever uses one.
            stream.get_ref().conn.handshake_kind().filter(|kind| *kind != HandshakeKind::Resumed)?;
            let behaviour = self.state.lock().unwrap().0;
            let body =
                if behaviour == Behaviour::AnswerEarly { Vec::new() } else { http::read_body(&mut stream, &head)? };
            let status = match behaviour {
                Behaviour::Answer(status) => status,
                Behaviour::AnswerEarly => 201,
                Behaviour::HangUp => return None,
            };
            self.state.lock().unwrap().1.extend((behaviour == Behaviour::Answer(201)).then_some(Batch { head, body }));
            let answer = format!("HTTP/1.1 {status} Whatever\r\nContent-Length: 7\r\n\r\nbecause");
            stream.get_mut().write_all(answer.as_bytes()).and_then(|()| stream.get_mut().flush()).ok()?;
        }
    }

    pub fn behave(&self, behaviour: Behaviour) {
        self.state.lock().unwrap().0 = behaviour;
    }

    /// The batches that it has accepted since the last call.
    pub fn take(&self) -> Vec<Batch> {
        std::mem::take(&mut self.state.lock().unwrap().1)
    }
}
