//! The keys between Felix and the agent. They never leave the host.

use std::{fs, net::IpAddr};

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use serval_files::Live;
use serval_tls::{Bundle, KeyPair, Peer, Verifier};
use tracing::warn;

use crate::state::State;

/// Not `ca.crt`, which would overwrite the gateway's CA where the folder also holds the kubeconfig.
pub const CA: &str = "felix-ca.crt";
pub const FELIX_CERT: &str = "felix.crt";
pub const FELIX_KEY: &str = "felix.key";
const AGENT_CERT: &str = "agent.crt";
const AGENT_KEY: &str = "agent.key";
/// Kubernetes's client wants the server's address in the certificate, where Typha's client takes a common name. So
/// Felix's start-up reads have a certificate of their own, which is its own CA.
pub const DATASTORE_CERT: &str = "datastore.crt";
const DATASTORE_KEY: &str = "datastore.key";

pub const FILES: [&str; 7] = [CA, FELIX_CERT, FELIX_KEY, AGENT_CERT, AGENT_KEY, DATASTORE_CERT, DATASTORE_KEY];

pub const AGENT_CN: &str = "serval-agent";
const FELIX_CN: &str = "felix";

const ADVICE: &str = "SERVAL_STATE_DIR (restart the agent to make new keys)";

/// The listener's TLS settings. Both admit only Felix's certificate.
pub struct Tls {
    pub stream: Live<ServerConfig>,
    /// `None` after an upgrade on a disk that cannot be written, where `felix.env` stays as it was too.
    pub datastore: Option<Live<ServerConfig>>,
}

/// Makes the keys if any is missing or damaged. `address` is where the agent listens.
pub fn load_or_create(state: &State, address: IpAddr) -> Result<Tls> {
    let is_new = load(state, AGENT_CERT, AGENT_KEY).is_err() || load(state, FELIX_CERT, FELIX_KEY).is_err();
    if is_new {
        create(state)?;
    }
    let heading = format!("For {address}\n");
    let fits = fs::read_to_string(state.path(DATASTORE_CERT)).is_ok_and(|text| text.starts_with(&heading));
    let created = match !is_new && fits && load(state, DATASTORE_CERT, DATASTORE_KEY).is_ok() {
        true => Ok(()),
        false => create_for_datastore(state, address, &heading),
    };
    let datastore = match created {
        Ok(()) => Some(load(state, DATASTORE_CERT, DATASTORE_KEY)?),
        Err(error) => {
            warn!("{error:#}; Felix cannot start without the gateway until the agent has restarted on a writable disk");
            None
        }
    };
    Ok(Tls { stream: load(state, AGENT_CERT, AGENT_KEY)?, datastore })
}

fn load(state: &State, certificate: &'static str, key: &'static str) -> Result<Live<ServerConfig>> {
    let state = state.clone();
    Live::new("the keys for Felix", move |files| {
        let keys = KeyPair::load(files, (ADVICE, &state.path(certificate)), (ADVICE, &state.path(key)))?;
        let verifier = Verifier::peer(Bundle::load(files, ADVICE, &state.path(CA))?, Peer::common_name(FELIX_CN));
        Ok(serval_tls::server_config(&keys, Some(verifier)))
    })
}

fn create_for_datastore(state: &State, address: IpAddr, heading: &str) -> Result<()> {
    let made = rcgen::generate_simple_self_signed([address.to_string()])?;
    let _ = fs::remove_file(state.path(DATASTORE_CERT));
    state.write(DATASTORE_KEY, &made.signing_key.serialize_pem())?;
    state.write(DATASTORE_CERT, &format!("{heading}{}", made.cert.pem()))
}

/// The CA's key is thrown away, so these two are all that it ever signs. Nothing would be there to renew them, and a
/// host's clock can be far off at boot, so they keep rcgen's dates of 1975 to 4096.
fn create(state: &State) -> Result<()> {
    let mut params = named("serval-agent-ca");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let ca = CertifiedIssuer::self_signed(params, rcgen::KeyPair::generate()?)?;
    // The CA goes first and comes back last, so a set that was cut short is made again.
    let _ = fs::remove_file(state.path(CA));
    for (name, usage, cert_file, key_file) in [
        (AGENT_CN, ExtendedKeyUsagePurpose::ServerAuth, AGENT_CERT, AGENT_KEY),
        (FELIX_CN, ExtendedKeyUsagePurpose::ClientAuth, FELIX_CERT, FELIX_KEY),
    ] {
        let (mut params, key) = (named(name), rcgen::KeyPair::generate()?);
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![usage];
        state.write(key_file, &key.serialize_pem())?;
        state.write(cert_file, &params.signed_by(&key, &ca)?.pem())?;
    }
    state.write(CA, &ca.pem())
}

pub fn named(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}
