//! Where the API server and the log receiver are, from the settings and the files that they name.

use std::{env, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use http::{HeaderValue, Uri};
use rustls::{ClientConfig, pki_types::ServerName};
use serval_files::{Files, Live};
use serval_kubeconfig::Access;
use serval_net::Proxy;
use serval_tls::{Bundle, KeyPair, Verifier};

use crate::{
    metrics::Metrics,
    settings::IngestionSettings,
    tls::{HTTP1, HTTP2},
};

/// Where a backend is and how to reach it.
#[derive(Debug)]
pub struct Target {
    /// With any path prefix.
    pub base: Uri,
    pub tls: Option<(ServerName<'static>, Arc<ClientConfig>)>,
    pub proxy: Proxy,
    pub authorization: Option<HeaderValue>,
}

#[derive(Clone)]
pub struct Targets {
    /// `None` where there is no cluster.
    pub api_server: Option<Arc<Live<Target>>>,
    /// `None` where logs are off.
    pub log_receiver: Option<Arc<Live<Target>>>,
}

impl Targets {
    pub fn new(kubeconfig: Option<PathBuf>, ingestion: IngestionSettings, metrics: Arc<Metrics>) -> Result<Self> {
        Ok(Self {
            api_server: api_server(kubeconfig)?.map(Arc::new),
            log_receiver: log_receiver(ingestion, metrics)?.map(Arc::new),
        })
    }

    /// Reloads the certificate for the log receiver if its files have changed.
    pub fn refresh_keys(&self) {
        if let Some(target) = &self.log_receiver {
            target.get();
        }
    }
}

fn api_server(kubeconfig: Option<PathBuf>) -> Result<Option<Live<Target>>> {
    let variable = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
    let from_files = |setting: &'static str, paths: Vec<PathBuf>| {
        follow(move |files| Access::from_kubeconfig(files, &paths).context(setting)).map(Some)
    };
    if let Some(path) = kubeconfig {
        return from_files("SERVAL_KUBECONFIG", vec![path]);
    }
    if let Some(host) = variable("KUBERNETES_SERVICE_HOST").filter(|_| Access::has_service_account()) {
        let port = variable("KUBERNETES_SERVICE_PORT").map_or(Ok(443), |port| port.parse());
        let port = port.context("KUBERNETES_SERVICE_PORT")?;
        return follow(move |files| Access::in_cluster(files, &host, port).context("the pod's service account"))
            .map(Some);
    }
    let Some(list) = variable("KUBECONFIG") else { return Ok(None) };
    from_files("KUBECONFIG", env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect())
}

fn follow(load: impl Fn(&mut Files) -> Result<Access> + Send + Sync + 'static) -> Result<Live<Target>> {
    Live::new("the credential for the API server", move |files| {
        let Access { server, server_name, mut tls, authorization, proxy_url } = load(files)?;
        tls.alpn_protocols = vec![HTTP2.to_vec(), HTTP1.to_vec()];
        let proxy = proxy_url.as_deref().map(Proxy::from_url).transpose()?.unwrap_or_default();
        proxy.check_plain()?;
        Ok(Target { base: server, tls: Some((server_name, Arc::new(tls))), proxy, authorization })
    })
}

fn log_receiver(settings: IngestionSettings, metrics: Arc<Metrics>) -> Result<Option<Live<Target>>> {
    let IngestionSettings { ingestion_ca_bundle_path: bundle, ingestion_client_cert_path: cert, .. } = settings;
    let Some(base) = settings.ingestion_endpoint else { return Ok(None) };
    let pair = cert.zip(settings.ingestion_client_key_path);
    let secure = base.scheme_str() == Some("https");
    ensure!(
        secure || bundle.is_none() && pair.is_none(),
        "SERVAL_INGESTION_ENDPOINT is http, but TLS files are set for it"
    );
    let name = ServerName::try_from(base.host().unwrap_or_default().trim_matches(['[', ']']).to_owned());
    let name = name.context("SERVAL_INGESTION_ENDPOINT")?;
    let tls = move |files: &mut Files| -> Result<_> {
        let bundle = match &bundle {
            Some(path) => Bundle::load(files, "SERVAL_INGESTION_CA_BUNDLE_PATH", path)?,
            None => Bundle::system().context("SERVAL_INGESTION_CA_BUNDLE_PATH")?,
        };
        let keys = pair.as_ref().map(|(cert, key)| {
            KeyPair::load(files, ("SERVAL_INGESTION_CLIENT_CERT_PATH", cert), ("SERVAL_INGESTION_CLIENT_KEY_PATH", key))
        });
        let keys = keys.transpose()?.inspect(|keys| metrics.certificate("ingestion-client", keys));
        Ok((name.clone(), Arc::new(serval_tls::client_config(Verifier::host_name(bundle), keys.as_ref()))))
    };
    let target = Live::new("the keys for the log receiver", move |files| {
        let tls = secure.then(|| tls(files)).transpose()?;
        Ok(Target { base: base.clone(), tls, proxy: Proxy::default(), authorization: None })
    });
    target.map(Some)
}
