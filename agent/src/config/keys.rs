//! The keys between Felix and the agent. They never leave the host.

use std::{fs, net::IpAddr};

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use serval_files::Live;
use serval_tls::{Bundle, KeyPair, PeerName, Verifier};
use tracing::warn;

use crate::files::{StateDir, StateFile};

pub const AGENT_CN: &str = "serval-agent";
const FELIX_CN: &str = "felix";

const ADVICE: &str = "SERVAL_STATE_DIR (restart the agent to make new keys)";

/// The listener's TLS settings. Both admit only Felix's certificate.
pub struct LoopbackTls {
    pub stream: Live<ServerConfig>,
    /// `None` after an upgrade on a disk that cannot be written, where `felix.env` stays as it was too.
    pub datastore: Option<Live<ServerConfig>>,
}

/// Makes the keys if any is missing or damaged. `address` is where the agent listens.
pub fn load_or_create(state: &StateDir, address: IpAddr) -> Result<LoopbackTls> {
    let is_new = load(state, StateFile::AgentCert, StateFile::AgentKey).is_err()
        || load(state, StateFile::FelixCert, StateFile::FelixKey).is_err();
    if is_new {
        create(state)?;
    }
    let heading = format!("For {address}\n");
    let fits = fs::read_to_string(state.path(StateFile::DatastoreCert)).is_ok_and(|text| text.starts_with(&heading));
    let created = match !is_new && fits && load(state, StateFile::DatastoreCert, StateFile::DatastoreKey).is_ok() {
        true => Ok(()),
        false => create_for_datastore(state, address, &heading),
    };
    let datastore = match created {
        Ok(()) => Some(load(state, StateFile::DatastoreCert, StateFile::DatastoreKey)?),
        Err(error) => {
            warn!("{error:#}; Felix cannot start without the gateway until the agent has restarted on a writable disk");
            None
        }
    };
    Ok(LoopbackTls { stream: load(state, StateFile::AgentCert, StateFile::AgentKey)?, datastore })
}

fn load(state: &StateDir, certificate: StateFile, key: StateFile) -> Result<Live<ServerConfig>> {
    let state = state.clone();
    Live::new("the keys for Felix", move |files| {
        let keys = KeyPair::load(files, (ADVICE, &state.path(certificate)), (ADVICE, &state.path(key)))?;
        let verifier = Verifier::peer(
            Bundle::load(files, ADVICE, &state.path(StateFile::FelixCa))?,
            PeerName::common_name(FELIX_CN),
        );
        Ok(serval_tls::server_config(&keys, Some(verifier)))
    })
}

fn create_for_datastore(state: &StateDir, address: IpAddr, heading: &str) -> Result<()> {
    let made = rcgen::generate_simple_self_signed([address.to_string()])?;
    let _ = fs::remove_file(state.path(StateFile::DatastoreCert));
    state.write(StateFile::DatastoreKey, &made.signing_key.serialize_pem())?;
    state.write(StateFile::DatastoreCert, &format!("{heading}{}", made.cert.pem()))
}

/// The CA's key is thrown away, so these two are all that it ever signs. Nothing would be there to renew them, and a
/// host's clock can be far off at boot, so they keep rcgen's dates of 1975 to 4096.
fn create(state: &StateDir) -> Result<()> {
    let mut params = named("serval-agent-ca");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let ca = CertifiedIssuer::self_signed(params, rcgen::KeyPair::generate()?)?;
    // The CA goes first and comes back last, so a set that was cut short is made again.
    let _ = fs::remove_file(state.path(StateFile::FelixCa));
    for (name, usage, cert_file, key_file) in [
        (AGENT_CN, ExtendedKeyUsagePurpose::ServerAuth, StateFile::AgentCert, StateFile::AgentKey),
        (FELIX_CN, ExtendedKeyUsagePurpose::ClientAuth, StateFile::FelixCert, StateFile::FelixKey),
    ] {
        let (mut params, key) = (named(name), rcgen::KeyPair::generate()?);
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![usage];
        state.write(key_file, &key.serialize_pem())?;
        state.write(cert_file, &params.signed_by(&key, &ca)?.pem())?;
    }
    state.write(StateFile::FelixCa, &ca.pem())
}

pub fn named(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}
