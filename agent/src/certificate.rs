//! Legacy mode's certificate, which Felix presents to Typha. The controller signs it for 24 hours.

use std::{convert::Infallible, fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{Method, StatusCode};
use serde_json::{Value, json};
use serval_backoff::Backoff;
use serval_cli::printable;
use serval_enrollment::{
    LegacyTypha,
    certificate::{CLIENT_NAME, HOST_LABEL, OPERATOR_LABEL, REQUEST_PREFIX, SIGNER},
    host_as_label,
};
use serval_tls::KeyPair;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::{
    api::{self, Api},
    keys,
    state::State,
};

pub const CA: &str = "typha-ca.crt";
pub const CERT: &str = "typha-client.crt";
pub const KEY: &str = "typha-client.key";

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
/// Each host picks a point in this range, so a fleet that joined together does not renew together.
const RENEW_WITH_SECONDS: std::ops::Range<i64> = 8 * 3600..12 * 3600;
/// A sleep does not count the time that a machine is suspended, so the clock is read this often.
const LOOK_EVERY: Duration = Duration::from_secs(60);
/// Each try leaves a request behind for an hour or more.
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_secs(1800));

pub struct Issued {
    chain: String,
    key: String,
}

impl Issued {
    pub fn save(&self, state: &State, typha: &LegacyTypha) -> Result<()> {
        state.write(CA, &typha.ca)?;
        state.write(KEY, &self.key)?;
        state.write(CERT, &self.chain)
    }
}

/// The pair on disk.
pub fn load(state: &State) -> Result<KeyPair> {
    let read = |name| {
        fs::read_to_string(state.path(name)).with_context(|| format!("cannot read {}", state.path(name).display()))
    };
    KeyPair::from_pem(&read(CERT)?, &read(KEY)?)
}

pub async fn request(api: &Api, host: &str, key: rcgen::KeyPair) -> Result<Issued> {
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
    Ok(Issued { chain, key: key.serialize_pem() })
}

/// Felix reads the files at each connection, so it needs no restart.
pub async fn renew(kubeconfig: PathBuf, host: String, typha: LegacyTypha, state: State) -> Infallible {
    let (margin, mut backoff) = (rand::random_range(RENEW_WITH_SECONDS), BACKOFF);
    loop {
        let is_due = || !load(&state).is_ok_and(|pair| pair.not_after() - api::now() > margin);
        if !is_due() {
            backoff.reset();
            sleep(LOOK_EVERY).await;
            continue;
        }
        let renewed = async {
            // The key stays, so that one rename replaces the pair.
            let kept = fs::read_to_string(state.path(KEY)).ok().and_then(|pem| rcgen::KeyPair::from_pem(&pem).ok());
            let key = kept.map_or_else(rcgen::KeyPair::generate, Ok)?;
            request(&Api::load(&kubeconfig)?, &host, key).await?.save(&state, &typha)
        };
        match renewed.await {
            Ok(()) => info!("renewed the certificate for Typha"),
            Err(error) => warn!("cannot renew the certificate for Typha: {error:#}"),
        }
        // After a success too: by a clock that is far ahead, every certificate is due.
        sleep(backoff.pause(None)).await;
    }
}
