//! Legacy mode's certificate, which Felix presents to Typha. The controller signs it for 24 hours.

use std::{convert::Infallible, fs, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{Method, StatusCode};
use rustls::pki_types::ServerName;
use serde_json::{Value, json};
use serval_backoff::Backoff;
use serval_cli::printable;
use serval_enrollment::{
    LegacyTypha,
    certificate::{CLIENT_NAME, HOST_LABEL, OPERATOR_LABEL, REQUEST_PREFIX, SERVER_NAME, SIGNER},
    host_as_label,
};
use serval_net::dial;
use serval_protocol::websocket::Transport;
use serval_relay::UpstreamConnection;
use serval_tls::{Bundle, KeyPair, PeerName, Verifier};
use tokio::time::sleep;
use tracing::{info, warn};

use super::keys;
use crate::{
    cluster::ApiClient,
    files::{StateDir, StateFile},
    machine::clock,
};

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
/// Each host picks a point in this range, so a fleet that joined together does not renew together.
const RENEW_WITH_SECONDS: std::ops::Range<i64> = 8 * 3600..12 * 3600;
/// A sleep does not count the time that a machine is suspended, so the clock is read this often.
const LOOK_EVERY: Duration = Duration::from_secs(60);
/// Each try leaves a request behind for an hour or more.
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_secs(1800));

pub struct IssuedCertificate {
    chain: String,
    key: String,
    typha_ca: String,
}

impl IssuedCertificate {
    pub fn save(&self, state: &StateDir) -> Result<()> {
        state.write(StateFile::TyphaCa, &self.typha_ca)?;
        state.write(StateFile::TyphaKey, &self.key)?;
        state.write(StateFile::TyphaCert, &self.chain)
    }
}

/// The pair on disk.
fn load(state: &StateDir) -> Result<KeyPair> {
    let read = |name| {
        fs::read_to_string(state.path(name)).with_context(|| format!("cannot read {}", state.path(name).display()))
    };
    KeyPair::from_pem(&read(StateFile::TyphaCert)?, &read(StateFile::TyphaKey)?)
}

pub async fn request(
    api: &ApiClient,
    host: &str,
    typha: &LegacyTypha,
    key: rcgen::KeyPair,
) -> Result<IssuedCertificate> {
    let pem = keys::named(CLIENT_NAME).serialize_request(&key)?.pem()?;
    let mut name = format!("{REQUEST_PREFIX}{host}");
    let create = async |name: &str| {
        let body = json!({
            "apiVersion": "certificates.k8s.io/v1",
            "kind": "CertificateSigningRequest",
            "metadata": {"name": name, "labels": {OPERATOR_LABEL: "calico-node", HOST_LABEL: host_as_label(host)}},
            "spec": {"request": BASE64_STANDARD.encode(&pem), "signerName": SIGNER, "usages": ["digital signature", "client auth"]},
        });
        api.send(Method::POST, REQUESTS, &body).await
    };
    let mut created = create(&name).await?;
    // A host may delete no request, and an earlier one, or another host's, can hold the name.
    if created.status == StatusCode::CONFLICT {
        name = format!("{name}:{:08x}", rand::random::<u32>());
        created = create(&name).await?;
    }
    created.ok().context("cannot ask for a certificate")?;

    let refusal = |request: &Value| {
        let mut conditions = request["status"]["conditions"].as_array()?.iter();
        let refusal = conditions.find(|condition| condition["type"] == "Denied" || condition["type"] == "Failed")?;
        Some(printable(refusal["message"].as_str().unwrap_or_default()))
    };
    let is_answered = |request: &Value| request["status"]["certificate"].is_string() || refusal(request).is_some();
    let answered = api.watch(&format!("{REQUESTS}?watch=true&fieldSelector=metadata.name%3D{name}"), is_answered).await;
    let answered = answered.with_context(|| format!("nothing signed {name}; is serval-controller running?"))?;
    if let Some(cause) = refusal(&answered) {
        bail!("the signer refused {name}: {cause}");
    }
    let chain =
        String::from_utf8(BASE64_STANDARD.decode(answered["status"]["certificate"].as_str().unwrap_or_default())?)?;
    KeyPair::from_pem(&chain, &key.serialize_pem()).context("the signer's answer is of no use")?;
    Ok(IssuedCertificate { chain, key: key.serialize_pem(), typha_ca: typha.ca.clone() })
}

/// Felix's own way to Typha, and the certificate that it needs there.
#[derive(Clone)]
pub struct DirectTypha {
    pub typha: LegacyTypha,
    pub state: StateDir,
}

impl DirectTypha {
    /// When the certificate expires.
    pub fn expiry(&self) -> Result<i64> {
        Ok(load(&self.state)?.not_after())
    }

    /// A connection like Felix's.
    pub async fn connect(&self) -> Result<UpstreamConnection> {
        let LegacyTypha { host, port, ca } = &self.typha;
        let verifier = Verifier::peer(Bundle::from_pem(ca)?, PeerName::common_name(SERVER_NAME));
        let config = Arc::new(serval_tls::client_config(verifier, Some(&load(&self.state)?)));
        let stream = dial::tls(dial::tcp(host, *port).await?, ServerName::try_from(host.clone())?, config).await?;
        Ok(UpstreamConnection { stream: Box::new(stream), transport: Transport::Raw, received: Vec::new() })
    }

    /// Felix reads the files at each connection, so it needs no restart.
    pub async fn renew(self, kubeconfig: PathBuf, host: String) -> Infallible {
        let Self { typha, state } = &self;
        let (margin, mut backoff) = (rand::random_range(RENEW_WITH_SECONDS), BACKOFF);
        loop {
            if self.expiry().is_ok_and(|expiry| expiry - clock::now() > margin) {
                backoff.reset();
                sleep(LOOK_EVERY).await;
                continue;
            }
            let renewed = async {
                // The key stays, so that one rename replaces the pair.
                let kept = fs::read_to_string(state.path(StateFile::TyphaKey)).unwrap_or_default();
                let key = rcgen::KeyPair::from_pem(&kept).or_else(|_| rcgen::KeyPair::generate())?;
                request(&ApiClient::load(&kubeconfig)?, &host, typha, key).await?.save(state)
            };
            match renewed.await {
                Ok(()) => info!("renewed the certificate for Typha"),
                Err(error) => warn!("cannot renew the certificate for Typha: {error:#}"),
            }
            // After a success too: by a clock that is far ahead, every certificate is due.
            sleep(backoff.pause(None)).await;
        }
    }
}
