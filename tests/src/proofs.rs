//! Proofs of admission: getting one from a replica, and showing one to a replica.

use serval_tls::Verifier;

use crate::{
    gateway::Gateway,
    host::Host,
    http::{self, Tls, UPGRADE},
};

/// To any replica, whichever CA it has.
pub fn connect(gateway: &Gateway) -> Tls {
    http::connect_with(gateway.https, serval_tls::client_config(Verifier::insecure(), None))
}

/// What the host `name` is given when it opens a tunnel with its token alone.
pub fn obtain(gateway: &Gateway, name: &str, token: &str) -> Option<String> {
    let proof = Host::as_agent(connect(gateway), name, token, None).session.take_proof();
    proof.map(|proof| proof.as_str().to_owned())
}

/// Asks for a tunnel. Returns the status, and the `result` under which the replica counted the proof.
pub fn show(gateway: &Gateway, token: &str, proof: &str) -> (u16, &'static str) {
    const RESULTS: [&str; 5] = ["accepted", "invalid", "expired", "withdrawn", "unchecked"];
    let counts = || RESULTS.map(|result| gateway.metric(&format!("proofs_total{{result=\"{result}\"")));
    let before = counts();
    let request = http::head("GET /typha", token, &format!("{UPGRADE}Serval-Proof: {proof}\r\n"));
    let status = http::exchange(&mut connect(gateway), request.as_bytes()).status;
    let after = counts();
    (status, (0..RESULTS.len()).find(|&at| after[at] > before[at]).map_or("not counted", |at| RESULTS[at]))
}
