//! kube's client, on connections that a [`Proxy`] makes.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::{
    client::legacy::{
        self,
        connect::{Connected, Connection},
    },
    rt::{TokioExecutor, TokioIo},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt, retry::RetryPolicy},
};
use serval_net::{Proxy, Stream};
use tower::{BoxError, ServiceBuilder, retry::RetryLayer};

pub fn client(config: &Config, proxy: Proxy) -> kube::Result<Client> {
    let way = Arc::new((proxy, config.rustls_client_config()?));
    let connector = tower::service_fn(move |server: Uri| {
        let way = way.clone();
        Box::pin(async move {
            let stream = way.0.open(&server, &way.1).await.map_err(|error| io::Error::other(format!("{error:#}")))?;
            io::Result::Ok(ProxiedConnection(TokioIo::new(stream)))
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

struct ProxiedConnection(TokioIo<Box<dyn Stream>>);

impl Connection for ProxiedConnection {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Read for ProxiedConnection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, out)
    }
}

impl Write for ProxiedConnection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
