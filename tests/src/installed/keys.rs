//! Certificates in the shapes that Calico's installs use, and OpenSSL's verdict on the controller's.

use std::{fs, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, SanType};
use serde_json::{Value, json};
use tempfile::TempDir;
use time::{Duration, OffsetDateTime};

use crate::{process::run, tools};

#[derive(Clone)]
pub struct Pair {
    pub cert: String,
    pub key: String,
}

fn params(common_name: &str, days: i64) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = rcgen::DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_after = OffsetDateTime::now_utc() + Duration::days(days);
    params
}

fn openssl(args: &[&str]) -> Command {
    let mut command = Command::new(tools::program("openssl"));
    command.args(args);
    command
}

impl Pair {
    /// RSA-2048 with a PKCS#1 key, as the operator makes it.
    pub fn ca(common_name: &str) -> Self {
        let key = run(&mut openssl(&["genrsa", "-traditional", "2048"])).unwrap();
        let mut params = params(common_name, 3650);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self { cert: params.self_signed(&KeyPair::from_pem(&key).unwrap()).unwrap().pem(), key }
    }

    /// Each of `names` is a URI, an address or a DNS name.
    pub fn issue(&self, common_name: &str, names: &[&str], days: i64) -> Self {
        let mut params = params(common_name, days);
        for name in names {
            params.subject_alt_names.extend(match name.contains("://") {
                true => vec![SanType::URI((*name).try_into().unwrap())],
                false => CertificateParams::new([name.to_string()]).unwrap().subject_alt_names,
            });
        }
        let key = KeyPair::generate().unwrap();
        let issuer = Issuer::from_ca_cert_pem(&self.cert, KeyPair::from_pem(&self.key).unwrap()).unwrap();
        Self { cert: params.signed_by(&key, &issuer).unwrap().pem(), key: key.serialize_pem() }
    }

    pub fn of(secret: &Value) -> Self {
        Self { cert: decode(&secret["data"]["tls.crt"]), key: decode(&secret["data"]["tls.key"]) }
    }

    pub fn data(&self) -> Value {
        json!({"tls.crt": BASE64_STANDARD.encode(&self.cert), "tls.key": BASE64_STANDARD.encode(&self.key)})
    }

    pub fn secret(&self, namespace: &str, name: &str) -> Value {
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": namespace, "name": name}, "data": self.data()})
    }

    /// Whether `openssl verify` with these options accepts the certificate under `ca`.
    pub fn verifies(&self, ca: &str, options: &[&str]) -> bool {
        let dir = TempDir::new().unwrap();
        fs::write(dir.path().join("ca"), ca).unwrap();
        fs::write(dir.path().join("leaf"), &self.cert).unwrap();
        run(openssl(&["verify", "-CAfile", "ca"]).args(options).arg("leaf").current_dir(&dir)).is_ok()
    }

    /// The subject and the alternative names, as OpenSSL prints them.
    pub fn names(&self) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, &self.cert).unwrap();
        let print = ["x509", "-noout", "-subject", "-nameopt", "RFC2253", "-ext", "subjectAltName", "-in"];
        run(openssl(&print).arg(file.path())).unwrap()
    }
}

pub fn decode(value: &Value) -> String {
    String::from_utf8(BASE64_STANDARD.decode(value.as_str().unwrap()).unwrap()).unwrap()
}
