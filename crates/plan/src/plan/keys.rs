//! Serval's CA, and the keypairs that pods mount.
//!
//! Whatever builds on a new key waits until that key is stored. Otherwise a Secret that cannot be written would give a
//! new certificate, and so a new rollout, on every pass.

use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
};
use serval_k8s::{
    kinds::{self, ObjectKey},
    object::{config_text, secret_text},
};

use super::{
    inputs::ClusterView,
    outcome::{Obstacle, Plan, ProblemReason},
    typha::TyphaTls,
};
use crate::{
    names,
    pki::{CertificateSubject, Keypair},
    rotation,
};

/// Where Calico's installs keep a keypair that Typha accepts: the operator's, then kubespray's.
const CLIENT_SECRETS: [&str; 2] = ["node-certs", "typha-client"];

pub const TICKET_KEY: &str = "secret";

pub fn ca_key() -> ObjectKey {
    kinds::SECRET.within(names::SYSTEM_NAMESPACE, names::CA_SECRET)
}

/// Made once, and rewritten only by `servalctl ca`, since every host trusts it.
pub fn own_ca(cluster: &ClusterView, plan: &mut Plan) -> Result<Keypair, Obstacle> {
    let key = ca_key();
    let remedy = |cause: String| {
        ProblemReason::CertificateError.obstacle(format!("cannot use {key}: {cause}; {}", rotation::REMEDY))
    };
    let Some(secret) = cluster.find::<Secret>(&key)? else {
        let bundle = cluster.key(kinds::CONFIG_MAP, names::CA_BUNDLE);
        if cluster.find::<ConfigMap>(&bundle)?.is_some_and(|stored| config_text(&stored, names::CA_KEY).is_some()) {
            return Err(remedy(format!("it has vanished, and hosts trust it (if none does, delete {bundle} too)")));
        }
        plan.want(key.clone(), &Keypair::new_ca(cluster.now).map_err(|error| unusable(&key, &error))?.to_secret());
        return Err(Obstacle::Storing);
    };
    let ca = Keypair::from_secret(&secret, cluster.now).map_err(|error| remedy(format!("{error:#}")))?;
    if ca.is_ca() { Ok(ca) } else { Err(remedy("its certificate is not a CA's".into())) }
}

/// Keeps the Secret `name` issued by `ca` for `identity`.
pub fn issued(
    cluster: &ClusterView,
    name: &str,
    ca: &Keypair,
    identity: &CertificateSubject,
    plan: &mut Plan,
) -> Result<Keypair, Obstacle> {
    let key = cluster.key(kinds::SECRET, name);
    let stored = cluster.find::<Secret>(&key)?.and_then(|secret| Keypair::from_secret(&secret, cluster.now).ok());
    if let Some(pair) = stored.filter(|pair| ca.still_backs(pair, identity, cluster.now)) {
        plan.want(key, &pair.to_secret());
        return Ok(pair);
    }
    let cannot = |error| ProblemReason::CertificateError.obstacle(format!("the CA cannot issue {key}: {error:#}"));
    let pair = ca.issue(identity, cluster.now).map_err(cannot)?;
    plan.want(key, &pair.to_secret());
    Err(Obstacle::Storing)
}

/// 32 random bytes in hex, made once.
pub fn ticket_secret(cluster: &ClusterView, plan: &mut Plan) -> Result<String, Obstacle> {
    let key = cluster.key(kinds::SECRET, names::TICKET_SECRET);
    let stored = cluster.find::<Secret>(&key)?.and_then(|secret| secret_text(&secret, TICKET_KEY));
    let stored = stored.filter(|text| text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let secret = stored.clone().unwrap_or_else(|| hex::encode(rand::random::<[u8; 32]>()));
    let data = [(TICKET_KEY.to_owned(), ByteString(secret.into_bytes()))];
    plan.want(key, &Secret { type_: Some("Opaque".into()), data: Some(data.into()), ..Default::default() });
    stored.ok_or(Obstacle::Storing)
}

/// A keypair that somebody else keeps. `field` is the setting that names it.
pub fn supplied(cluster: &ClusterView, name: &str, field: &str) -> Result<Keypair, Obstacle> {
    let key = cluster.key(kinds::SECRET, name);
    let secret = cluster.require::<Secret>(&key, &format!("create it with tls.crt and tls.key, or unset {field}"))?;
    let pair = Keypair::from_secret(&secret, cluster.now).map_err(|error| unusable(&key, &error))?;
    if ["tls.crt", "tls.key"].iter().any(|file| secret_text(&secret, file).is_none()) {
        return Err(
            ProblemReason::CertificateError.obstacle(format!("cannot use {key}: it must hold tls.crt and tls.key"))
        );
    }
    Ok(pair)
}

fn unusable(key: &ObjectKey, error: &anyhow::Error) -> Obstacle {
    ProblemReason::CertificateError.obstacle(format!("cannot use {key}: {error:#}; replace it"))
}

/// The gateway's keypair towards Typha: its own where the operator's CA can issue one, else a copy of the nodes'.
pub fn typha_client(cluster: &ClusterView, tls: &TyphaTls, plan: &mut Plan) -> Result<Keypair, Obstacle> {
    if let Some(namespace) = cluster.site.operator_namespace()
        && let Some(secret) = cluster.find::<Secret>(&kinds::SECRET.within(namespace, names::OPERATOR_CA_SECRET))?
        && let Ok(ca) = Keypair::from_secret(&secret, cluster.now)
        && tls.bundle.vouch_for(&ca.chain)
    {
        return issued(cluster, names::TYPHA_CLIENT_SECRET, &ca, &tls.client, plan);
    }

    let mut causes = Vec::new();
    for name in CLIENT_SECRETS {
        let found = cluster.find::<Secret>(&cluster.key(kinds::SECRET, name))?;
        match found.ok_or("it does not exist".to_owned()).and_then(|secret| accepted(cluster, &secret, tls)) {
            Ok(pair) => return copy(cluster, pair, plan),
            Err(cause) => causes.push(format!("{name}: {cause}")),
        }
    }
    Err(ProblemReason::CertificateError.obstacle(format!(
        "no client keypair for Typha ({}): create the TLS Secret {}/typha-client with a certificate for {} from a CA \
         that Typha trusts",
        causes.join("; "),
        cluster.site.typha_namespace,
        describe(&tls.client),
    )))
}

fn accepted(cluster: &ClusterView, secret: &Secret, tls: &TyphaTls) -> Result<Keypair, String> {
    let pair = Keypair::from_secret(secret, cluster.now).map_err(|error| format!("{error:#}"))?;
    let (has, needs) = (pair.chain.identity(), &tls.client);
    let same_name = needs.common_name.is_some() && has.common_name == needs.common_name;
    if !same_name && !needs.uris.iter().any(|uri| has.uris.contains(uri)) {
        return Err(format!("it is for {}", describe(&has)));
    }
    if tls.bundle.vouch_for(&pair.chain) { Ok(pair) } else { Err("Typha does not trust its issuer".into()) }
}

fn copy(cluster: &ClusterView, pair: Keypair, plan: &mut Plan) -> Result<Keypair, Obstacle> {
    let (key, body) = (cluster.key(kinds::SECRET, names::TYPHA_CLIENT_SECRET), pair.to_secret());
    let stored = cluster.find::<Secret>(&key)?.and_then(|secret| Keypair::from_secret(&secret, cluster.now).ok());
    let is_stored = stored.is_some_and(|stored| stored.to_secret() == body);
    plan.want(key, &body);
    if is_stored { Ok(pair) } else { Err(Obstacle::Storing) }
}

fn describe(identity: &CertificateSubject) -> String {
    let names = identity.common_name.iter().map(|name| format!("CN {name}"));
    let names: Vec<_> = names.chain(identity.uris.iter().map(|uri| format!("URI {uri}"))).collect();
    if names.is_empty() { "no CN and no URI".into() } else { names.join(" or ") }
}

/// The DNS names of a Service in Typha's namespace, and the hosts by which it is reached from outside.
pub fn service_identity(
    cluster: &ClusterView,
    common_name: &str,
    service: &str,
    outside: &[String],
) -> CertificateSubject {
    let namespace = &cluster.site.typha_namespace;
    let mut hosts = vec![service.to_owned(), format!("{service}.{namespace}"), format!("{service}.{namespace}.svc")];
    hosts.push(cluster.site.service_host(service));
    for host in outside {
        if !hosts.contains(host) {
            hosts.push(host.clone());
        }
    }
    CertificateSubject { common_name: Some(common_name.to_owned()), hosts, uris: vec![] }
}

/// The two bundles stay apart, so that a certificate from Serval's CA never passes for the cluster's Typha.
pub fn publish_bundle(cluster: &ClusterView, own: &str, typha: Option<&str>, plan: &mut Plan) -> Result<(), Obstacle> {
    let key = cluster.key(kinds::CONFIG_MAP, names::CA_BUNDLE);
    let files = [(names::CA_KEY, own)].into_iter().chain(typha.map(|pem| (names::TYPHA_CA_KEY, pem)));
    let data = files.map(|(name, pem)| (name.to_owned(), pem.to_owned())).collect();
    let stored = cluster.find::<ConfigMap>(&key)?;
    let is_stored = stored.is_some_and(|stored| typha.is_none() || config_text(&stored, names::TYPHA_CA_KEY) == typha);
    plan.want(key, &ConfigMap { data: Some(data), ..Default::default() });
    if is_stored { Ok(()) } else { Err(Obstacle::Storing) }
}
