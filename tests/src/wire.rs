//! A TCP forwarder that a test can turn into a black hole, or point elsewhere.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

pub struct Wire {
    pub address: SocketAddr,
    /// `None` while it swallows everything.
    target: Arc<Mutex<Option<SocketAddr>>>,
}

impl Wire {
    pub fn to(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let wire = Self { address: listener.local_addr().unwrap(), target: Arc::new(Mutex::new(Some(target))) };
        let target = wire.target.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(server) = target.lock().unwrap().and_then(|target| TcpStream::connect(target).ok()) else {
                    continue;
                };
                for (from, to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
                    let target = target.clone();
                    thread::spawn(move || forward(from, to, &target));
                }
            }
        });
        wire
    }

    pub fn point_at(&self, target: Option<SocketAddr>) {
        *self.target.lock().unwrap() = target;
    }
}

fn forward(mut from: TcpStream, mut to: TcpStream, target: &Mutex<Option<SocketAddr>>) {
    let (mut buffer, mut is_cut) = ([0; 16384], false);
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        is_cut |= target.lock().unwrap().is_none();
        if !is_cut && to.write_all(&buffer[..count]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Both);
}
