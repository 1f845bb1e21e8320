//! Reads a server, its CA and a credential from a kubeconfig or a pod's service account.
//!
//! The `kube` crate does this too, but would bring every Kubernetes type into the agent.

#![forbid(unsafe_code)]

mod document;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD},
};
use document::{Cluster, User};
use http::{HeaderValue, Uri};
use rustls::{ClientConfig, pki_types::ServerName};
use serval_files::Files;
use serval_tls::{Bundle, KeyPair, Verifier};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// All that it takes to reach an API server, or a gateway in front of one.
#[derive(Debug, Clone)]
pub struct Access {
    /// `https`, with any path prefix.
    pub server: Uri,
    /// The name that the server's certificate must hold.
    pub server_name: ServerName<'static>,
    pub tls: ClientConfig,
    /// `Bearer` and the token. Without it, `tls` holds a client certificate.
    pub authorization: Option<HeaderValue>,
    pub proxy_url: Option<String>,
}

impl Access {
    /// The current context of one or more kubeconfigs. The first to give a name wins, as in kubectl.
    pub fn from_kubeconfig(files: &mut Files, paths: &[PathBuf]) -> Result<Self> {
        let (cluster, user) = document::select(files, paths)?;
        Self::new(files, &cluster, &user).with_context(|| document::names(paths))
    }

    /// With no `authority`, which is PEM, the system's CAs are used.
    pub fn with_token(server: &str, authority: Option<String>, token: &str, proxy_url: Option<String>) -> Result<Self> {
        let certificate_authority_data = authority.map(|pem| BASE64_STANDARD.encode(pem));
        let cluster =
            Cluster { server: Some(server.to_owned()), certificate_authority_data, proxy_url, ..Cluster::default() };
        Self::new(&mut Files::default(), &cluster, &User { token: Some(token.to_owned()), ..User::default() })
    }

    /// A pod's own service account, at the address of `KUBERNETES_SERVICE_HOST` and `KUBERNETES_SERVICE_PORT`.
    pub fn in_cluster(files: &mut Files, host: &str, port: u16) -> Result<Self> {
        let host = if host.contains(':') && !host.starts_with('[') { format!("[{host}]") } else { host.to_owned() };
        let cluster = Cluster {
            server: Some(format!("https://{host}:{port}")),
            certificate_authority: Some(Path::new(SERVICE_ACCOUNT).join("ca.crt")),
            ..Cluster::default()
        };
        let user = User { token_file: Some(Path::new(SERVICE_ACCOUNT).join("token")), ..User::default() };
        Self::new(files, &cluster, &user)
    }

    /// Whether this process is a pod with a service account token.
    pub fn has_service_account() -> bool {
        Path::new(SERVICE_ACCOUNT).join("token").exists()
    }

    fn new(files: &mut Files, cluster: &Cluster, user: &User) -> Result<Self> {
        let server = server(given(&cluster.server).context("the cluster has no server")?)?;
        let name = given(&cluster.tls_server_name).or(server.host()).unwrap_or_default().trim_matches(['[', ']']);
        let server_name = ServerName::try_from(name.to_owned()).with_context(|| format!("{name:?} is no host name"))?;

        let ca = embedded(files, &cluster.certificate_authority_data, &cluster.certificate_authority);
        let verifier = match (ca.context("certificate-authority")?, cluster.insecure_skip_tls_verify) {
            (Some(_), Some(true)) => bail!("the cluster has both a certificate-authority and insecure-skip-tls-verify"),
            (Some(ca), _) => Verifier::host_name(Bundle::from_pem(&ca).context("certificate-authority")?),
            (None, Some(true)) => {
                tracing::warn!(%server, "insecure-skip-tls-verify is set: anyone on the path can pose as the server");
                Verifier::insecure()
            }
            (None, _) => Verifier::host_name(Bundle::system()?),
        };

        let certificate = embedded(files, &user.client_certificate_data, &user.client_certificate);
        let key = embedded(files, &user.client_key_data, &user.client_key);
        let keys = match (certificate.context("client-certificate")?, key.context("client-key")?) {
            (Some(certificate), Some(key)) => {
                Some(KeyPair::from_pem(&certificate, &key).context("client-certificate")?)
            }
            (None, None) => None,
            _ => bail!("the user needs both client-certificate and client-key, or neither"),
        };

        let authorization = match (&user.token_file, given(&user.token)) {
            (Some(path), _) => Some(files.parse(path, bearer).context("tokenFile")?),
            (None, token) => token.map(bearer).transpose()?,
        };
        if authorization.is_none() && keys.is_none() {
            ensure!(user.exec.is_none(), "the user has an exec plugin, which is not run; give it a token or tokenFile");
            bail!("the user has no token, tokenFile or client certificate");
        }
        let tls = serval_tls::client_config(verifier, keys.as_ref());
        Ok(Self { server, server_name, tls, authorization, proxy_url: given(&cluster.proxy_url).map(str::to_owned) })
    }
}

/// What a kubeconfig says of its server, as [`print`] takes it.
#[derive(Clone)]
pub struct ApiServer {
    pub url: String,
    /// PEM.
    pub authority: Option<String>,
    pub proxy_url: Option<String>,
}

impl ApiServer {
    pub fn from_kubeconfig(files: &mut Files, path: &Path) -> Result<Self> {
        let (cluster, _) = document::select(files, &[path.to_owned()])?;
        Ok(Self {
            url: server(given(&cluster.server).unwrap_or_default())?.to_string().trim_end_matches('/').to_owned(),
            authority: embedded(files, &cluster.certificate_authority_data, &cluster.certificate_authority)?,
            proxy_url: given(&cluster.proxy_url).map(str::to_owned),
        })
    }
}

/// The kubeconfig that gives what [`Access::with_token`] does, with the token in a file.
pub fn print(server: &str, authority: Option<String>, token_file: &Path, proxy_url: Option<&str>) -> String {
    // A JSON string is a YAML one too.
    let quoted = |value: &str| serde_json::Value::from(value).to_string();
    let authority = authority.map(|pem| BASE64_STANDARD.encode(pem));
    let fields =
        [("server", Some(server)), ("certificate-authority-data", authority.as_deref()), ("proxy-url", proxy_url)];
    let cluster: String =
        fields.iter().filter_map(|(name, value)| Some(format!("    {name}: {}\n", quoted((*value)?)))).collect();
    format!(
        "apiVersion: v1\nkind: Config\ncurrent-context: serval\n\
         contexts:\n- name: serval\n  context:\n    cluster: serval\n    user: host\n\
         clusters:\n- name: serval\n  cluster:\n{cluster}\
         users:\n- name: host\n  user:\n    tokenFile: {}\n",
        quoted(&token_file.to_string_lossy()),
    )
}

fn given(value: &Option<String>) -> Option<&str> {
    value.as_deref().map(str::trim).filter(|value| !value.is_empty())
}

fn server(text: &str) -> Result<Uri> {
    let url = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
    let uri: Uri = url.parse().with_context(|| format!("the server {text:?} is not a URL"))?;
    ensure!(uri.scheme_str() == Some("https"), "the server {text:?} is not https, so the token would travel in clear");
    let plain =
        uri.authority().is_some_and(|authority| authority.as_str() == authority.host() || authority.port().is_some());
    ensure!(plain && uri.query().is_none(), "the server {text:?} is not https://host[:port][/path]");
    Ok(uri)
}

/// The text of a `-data` field, or else of the file that its twin names.
fn embedded(files: &mut Files, data: &Option<String>, path: &Option<PathBuf>) -> Result<Option<String>> {
    let Some(data) = given(data) else { return path.as_deref().map(|path| files.text(path)).transpose() };
    ensure!(!data.starts_with("-----"), "the -data field holds PEM; it takes the base64 of PEM");
    let compact: String = data.split_whitespace().collect();
    let bytes =
        BASE64_STANDARD_NO_PAD.decode(compact.trim_end_matches('=')).context("the -data field is not base64")?;
    Ok(Some(serval_files::decode(&bytes)))
}

fn bearer(token: &str) -> Result<HeaderValue> {
    let token = token.trim();
    ensure!(!token.is_empty(), "the token is empty");
    ensure!(token.bytes().all(|byte| byte.is_ascii_graphic()), "the token holds a space, a line break or non-ASCII");
    let mut value = HeaderValue::try_from(format!("Bearer {token}"))?;
    value.set_sensitive(true);
    Ok(value)
}
