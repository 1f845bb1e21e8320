//! Three gateways behind real HAProxy or real nginx, and what befalls them.

use std::{fs, net::SocketAddr, process::Command};

use rustix::process::Signal;

use crate::{
    gateway::Gateway,
    process::{Process, eventually},
    tools,
};

#[derive(Debug, Clone, Copy)]
pub enum Balancer {
    /// At layer 4.
    HaProxy,
    /// It ends TLS, and makes a new connection to a gateway.
    Nginx,
}

/// Either balancer cuts a connection that is idle for 30 s, and on a reload cuts all of them within a second.
pub struct Replicas {
    balancer: Process,
    kind: Balancer,
    pub gateways: Vec<Gateway>,
}

impl Replicas {
    /// nginx presents the first gateway's keys.
    pub fn behind(kind: Balancer, address: SocketAddr, gateways: Vec<Gateway>) -> Self {
        let (dir, config) = (gateways[0].setup.dir.path(), gateways[0].setup.dir.path().join("balancer.conf"));
        let servers = |line: fn(usize, SocketAddr) -> String| {
            String::from_iter((0..).zip(&gateways).map(|(n, gateway)| line(n, gateway.https)))
        };
        let (name, arguments, text) = match kind {
            Balancer::HaProxy => {
                let servers = servers(|number, address| format!("server gateway{number} {address}\n"));
                let timeouts = ["connect", "client", "server"].map(|side| format!("timeout {side} 30s\n")).concat();
                let global = "global\nhard-stop-after 1s\nmaxconn 400\n";
                let text = format!(
                    "{global}listen gateways\nbind {address}\nbalance roundrobin\noption redispatch 1\n{timeouts}{servers}"
                );
                ("haproxy", ["-W", "-db", "-q", "-f"], text)
            }
            Balancer::Nginx => {
                let (servers, temporary) =
                    (servers(|_, address| format!("server {address} max_fails=0;")), crate::nginx::temporary_paths());
                let text = format!(
                    "daemon off; pid nginx.pid; error_log stderr; worker_shutdown_timeout 1s; events {{}}
                    http {{ access_log off; {temporary} upstream gateways {{ {servers} }} server {{
                        listen {address} ssl; ssl_certificate gateway.crt; ssl_certificate_key gateway.key;
                        location / {{
                            proxy_pass https://gateways; proxy_http_version 1.1; proxy_buffering off; proxy_read_timeout 30s;
                            proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;
                    }} }} }}"
                );
                ("nginx", ["-estderr", "-q", "-p.", "-c"], text)
            }
        };
        fs::write(&config, text).unwrap();
        let balancer =
            Process::spawn(name, Command::new(tools::program(name)).current_dir(dir).args(arguments).arg(config))
                .unwrap();
        Self { balancer, kind, gateways }
    }

    fn sum(&self, series: &str) -> u64 {
        self.gateways.iter().map(|gateway| gateway.metric(series)).sum()
    }

    pub fn wait_for_streams(&self, count: u64) {
        eventually("every host is on a replica", || self.sum("streams") == count);
    }

    pub fn busiest(&self) -> usize {
        (0..self.gateways.len()).max_by_key(|&number| self.gateways[number].metric("streams")).unwrap()
    }

    /// Each of the three returns when all `hosts` have a stream again.
    pub fn kill_the_busiest(&mut self, hosts: u64) {
        let busiest = self.busiest();
        self.gateways[busiest].restart();
        self.wait_for_streams(hosts);
    }

    pub fn roll(&mut self, hosts: u64) {
        for number in 0..self.gateways.len() {
            let gateway = &mut self.gateways[number];
            gateway.process.signal(Signal::TERM).unwrap();
            assert!(gateway.process.wait().unwrap().success());
            gateway.start_again();
            eventually("the new replica is ready", || gateway.is_ready());
            self.wait_for_streams(hosts);
        }
    }

    pub fn reload(&self, hosts: u64) {
        let closed = self.sum("streams_closed_total");
        self.balancer.signal(if matches!(self.kind, Balancer::Nginx) { Signal::HUP } else { Signal::USR2 }).unwrap();
        eventually("the reload has cut every tunnel", || self.sum("streams_closed_total") >= closed + hosts);
        self.wait_for_streams(hosts);
    }
}

impl Drop for Replicas {
    /// A kill would leave its workers behind.
    fn drop(&mut self) {
        if self.balancer.is_running() {
            self.balancer.signal(Signal::TERM).unwrap();
            self.balancer.wait().unwrap();
        }
    }
}
