//! Hosts with credentials of their own, and a gateway with the rights that the install gives it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aws_lc_rs::{
    rand::SystemRandom,
    signature::{RSA_PKCS1_SHA256, RsaKeyPair},
};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use serde_json::{Value, json};

use crate::cluster::{LocalCluster, free_ports, write_kubeconfig};

pub const ACCOUNTS: &str = "/api/v1/namespaces/serval-hosts/serviceaccounts";
const SECRETS: &str = "/api/v1/namespaces/serval-hosts/secrets";
const INSTALL: &str = include_str!("../../manifests/install.yaml");
const KINDS_OF_RIGHTS: [&str; 6] =
    ["Namespace", "ServiceAccount", "ClusterRole", "ClusterRoleBinding", "Role", "RoleBinding"];

/// Signs the tokens that kube-controller-manager would, which does only ten a second.
pub struct TokenSigner(RsaKeyPair);

impl TokenSigner {
    /// A signer, and a new cluster that trusts it. The key is RSA-2048 like kubeadm's, since the cost of a review depends
    /// on that. Its public half is kept in `dir`.
    pub fn with_cluster(dir: &Path) -> Result<(Self, LocalCluster)> {
        let (key, public) = (rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256)?, dir.join("hosts.pub"));
        fs::write(&public, key.public_key_pem())?;
        let flag = format!("--service-account-key-file={}", public.display());
        Ok((Self(RsaKeyPair::from_pkcs8(key.serialized_der())?), LocalCluster::temporary(free_ports()?, &[&flag])?))
    }

    fn sign(&self, claims: &Value) -> Result<String> {
        let parts = [&json!({"alg": "RS256"}), claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
        let (signed, mut signature) = (parts.join("."), vec![0; self.0.public_modulus_len()]);
        self.0.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature)?;
        Ok(format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature)))
    }
}

pub struct EnrolledFleet {
    /// By the host's number.
    pub tokens: Vec<String>,
    /// That of the gateway's own account.
    pub gateway_kubeconfig: PathBuf,
}

impl EnrolledFleet {
    /// Applies the install's accounts and roles, and gives each host an account and a token in a Secret.
    pub fn new(cluster: &LocalCluster, signer: &TokenSigner, hosts: usize) -> Result<Self> {
        for namespace in ["calico-system", "tigera-operator"] {
            cluster.kubectl(&["create", "namespace", namespace])?;
        }
        let is_of_rights =
            |object: &&str| KINDS_OF_RIGHTS.iter().any(|kind| object.contains(&format!("\nkind: {kind}\n")));
        cluster.apply(&Vec::from_iter(INSTALL.split("\n---\n").filter(is_of_rights)).join("\n---\n"))?;
        let tokens = enroll(cluster, signer, hosts)?;
        let gateway_kubeconfig = cluster.dir().join("gateway.kubeconfig");
        let token = cluster.kubectl(&["create", "token", "-n", "calico-system", "serval", "--duration=24h"])?;
        write_kubeconfig(&gateway_kubeconfig, &cluster.url, &cluster.ca(), &token)?;
        Ok(Self { tokens, gateway_kubeconfig })
    }
}

fn enroll(cluster: &LocalCluster, signer: &TokenSigner, hosts: usize) -> Result<Vec<String>> {
    let account = |host| {
        let account = json!({"metadata": {"name": format!("host-{host}")}, "automountServiceAccountToken": false});
        (ACCOUNTS.to_owned(), account)
    };
    let accounts = cluster.api.create_all("accounts", &Vec::from_iter((0..hosts).map(account)))?;
    let (mut tokens, mut secrets) = (Vec::new(), Vec::new());
    for account in accounts {
        let account: Value = account.parse()?;
        let field =
            |name: &str| account["metadata"][name].as_str().with_context(|| format!("an account has no {name}"));
        let (name, uid) = (field("name")?, field("uid")?);
        let secret = format!("{name}-{:016x}", rand::random::<u64>());
        let claims = json!({
            "iss": "kubernetes/serviceaccount",
            "kubernetes.io/serviceaccount/namespace": "serval-hosts",
            "kubernetes.io/serviceaccount/secret.name": secret,
            "kubernetes.io/serviceaccount/service-account.name": name,
            "kubernetes.io/serviceaccount/service-account.uid": uid,
            "sub": format!("system:serviceaccount:serval-hosts:{name}"),
        });
        let token = signer.sign(&claims)?;
        let metadata = json!({
            "name": secret,
            "annotations": {"kubernetes.io/service-account.name": name, "kubernetes.io/service-account.uid": uid},
            // The API server writes this at a token's first review of the day, which is the one that `enroll` asks for.
            "labels": {"kubernetes.io/legacy-token-last-used": field("creationTimestamp")?.split('T').next()},
        });
        let data = json!({"token": BASE64_STANDARD.encode(&token)});
        let secret = json!({"metadata": metadata, "type": "kubernetes.io/service-account-token", "data": data});
        secrets.push((SECRETS.to_owned(), secret));
        tokens.push(token);
    }
    cluster.api.create_all("credentials", &secrets).map(|_| tokens)
}
