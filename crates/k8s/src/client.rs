//! Finds the cluster as kubectl does, and makes the client for it.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use http::Uri;
use hyper_util::{
    client::legacy::{self, connect},
    rt::{TokioExecutor, TokioIo},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt, retry::RetryPolicy},
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use serval_net::{Proxy, Stream};
use tower::{BoxError, ServiceBuilder, retry::RetryLayer};

/// What kubectl's `--kubeconfig` and `--context` say.
#[derive(Debug, Default)]
pub struct ClusterChoice {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
}

static CHOICE: OnceLock<ClusterChoice> = OnceLock::new();

/// Sets the cluster for the whole process, as `KUBECONFIG` does. Only the first call counts.
pub fn choose(choice: ClusterChoice) {
    let _ = CHOICE.set(choice);
}

pub async fn config() -> Result<Config> {
    Ok(locate().await?.0)
}

pub(crate) async fn new(retries: bool, connect_timeout: Duration) -> Result<Client> {
    // An error means that a provider is installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let (mut config, proxy) = locate().await?;
    (config.default_retry, config.connect_timeout) = (retries, Some(connect_timeout));
    let client = if proxy.address().is_some() { proxied(&config, proxy) } else { Client::try_from(config) };
    client.context("cannot set up the cluster's client")
}

async fn locate() -> Result<(Config, Proxy)> {
    let ClusterChoice { kubeconfig, context } = CHOICE.get_or_init(ClusterChoice::default);
    let mut document = match kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from).map_err(unquoted)
    {
        Ok(document) => document,
        Err(error) if kubeconfig.is_some() => return Err(error).context("--kubeconfig"),
        Err(error) => {
            let in_pod = Config::incluster().ok().filter(|_| context.is_none());
            return Ok((in_pod.ok_or_else(|| anyhow!("no cluster: set KUBECONFIG ({error})"))?, Proxy::default()));
        }
    };
    let proxy_url = take_proxy_url(&mut document, context.as_ref());
    let options = KubeConfigOptions { context: context.clone(), ..Default::default() };
    let mut config = Config::from_custom_kubeconfig(document, &options).await.context("cannot use the kubeconfig")?;
    let proxy = Proxy::choose(proxy_url.as_deref(), &config.cluster_url)?;
    config.proxy_url = None;
    Ok((config, proxy))
}

/// The parser quotes the lines around a fault, and they may hold a token or a proxy's password.
fn unquoted(error: KubeconfigError) -> anyhow::Error {
    let KubeconfigError::Parse(fault) = error else { return error.into() };
    let place = fault.location().map(|at| format!(" at line {}, column {}", at.line(), at.column()));
    anyhow!("the kubeconfig is malformed{}", place.unwrap_or_default())
}

/// kube has rules of its own for this field and for `HTTPS_PROXY`. The URL that is left in its place turns those off.
fn take_proxy_url(document: &mut Kubeconfig, context: Option<&String>) -> Option<String> {
    let name = context.or(document.current_context.as_ref())?;
    let context = document.contexts.iter().find(|named| named.name == *name)?.context.as_ref()?;
    let cluster = document.clusters.iter_mut().find(|named| named.name == context.cluster)?.cluster.as_mut()?;
    cluster.proxy_url.replace("http://unused.invalid".to_owned()).filter(|url| !url.is_empty())
}

/// kube's client, on connections that `proxy` makes.
fn proxied(config: &Config, proxy: Proxy) -> kube::Result<Client> {
    let way = Arc::new((proxy, config.rustls_client_config()?));
    let connector = tower::service_fn(move |server: Uri| {
        let way = way.clone();
        Box::pin(async move {
            let stream = way.0.open(&server, &way.1).await.map_err(|error| io::Error::other(format!("{error:#}")))?;
            io::Result::Ok(TokioIo::new(Box::new(stream) as Box<dyn ProxiedStream>))
        })
    });
    let connector = config.rustls_https_connector_with_connector(connector)?;
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.default_retry.then(|| RetryLayer::new(RetryPolicy::server_retry())))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(legacy::Client::builder(TokioExecutor::new()).build::<_, Body>(connector));
    Ok(Client::new(service, config.default_namespace.clone()))
}

/// hyper's trait for connections can be implemented only for a type of this crate.
trait ProxiedStream: Stream {}

impl ProxiedStream for Box<dyn Stream> {}

impl connect::Connection for Box<dyn ProxiedStream> {
    fn connected(&self) -> connect::Connected {
        connect::Connected::new()
    }
}
