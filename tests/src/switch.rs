//! A TCP forwarder that a test points at one server after another, as a Service or a load balancer might.

use std::{
    io,
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

pub struct Switch {
    pub address: SocketAddr,
    route: Arc<Mutex<Route>>,
}

#[derive(Default)]
struct Route {
    target: Option<SocketAddr>,
    clients: Vec<TcpStream>,
}

impl Switch {
    pub fn to(target: SocketAddr) -> Self {
        Self::at((Ipv4Addr::LOCALHOST, 0).into(), target)
    }

    pub fn at(address: SocketAddr, target: SocketAddr) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let switch = Self { address: listener.local_addr().unwrap(), route: Arc::default() };
        switch.point_at(target);
        let route = switch.route.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut route = route.lock().unwrap();
                if let Some(server) = route.target.and_then(|target| TcpStream::connect(target).ok()) {
                    forward(&client, &server);
                    forward(&server, &client);
                    route.clients.push(client);
                }
            }
        });
        switch
    }

    /// Connections that are open stay as they are.
    pub fn point_at(&self, target: SocketAddr) {
        self.route.lock().unwrap().target = Some(target);
    }

    /// Ends every connection, and sends new ones to `target` or turns them away.
    pub fn fail_over(&self, target: Option<SocketAddr>) {
        let mut route = self.route.lock().unwrap();
        route.target = target;
        for client in route.clients.drain(..) {
            let _ = client.shutdown(Shutdown::Both);
        }
    }
}

fn forward(from: &TcpStream, to: &TcpStream) {
    let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().unwrap());
    thread::spawn(move || {
        let _ = io::copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Both);
    });
}
