//! Reads a survey of flows, or a copy of the store, as `servalctl` does, but straight from a gateway on loopback.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Result, bail};
use futures_util::{Stream, TryFutureExt, TryStreamExt};
use serval_flows::SurveyEvent;
use serval_net::dial;
use serval_survey::{SurveyRequest, read_survey};
use serval_tls::{Bundle, Verifier};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};
use tokio_util::io::ReaderStream;

/// The reader stands for an operator's own machine, so it gets only the time that the hosts leave.
pub(crate) const READER_NICENESS: i32 = 19;
const READ_SIZE: usize = 64 * 1024;

pub struct FlowReader {
    pub replica: SocketAddr,
    pub ca: Bundle,
    pub token: String,
}

impl FlowReader {
    /// Nothing is read while `on_event` runs.
    pub fn survey(&self, request: &SurveyRequest, on_event: impl FnMut(SurveyEvent)) -> Result<()> {
        let path = request.path()?;
        let name = self.replica.to_string();
        let answer = self.get(self.replica, &path).try_flatten_stream().map_err(|error| format!("{error:#}"));
        let answers = [(name.as_str(), answer)];
        serval_cli::block_on(read_survey(request, answers, on_event).err_into())
    }

    pub fn body(&self, path: &str) -> Result<Vec<u8>> {
        serval_cli::block_on(self.get(self.replica, path).try_flatten_stream().try_concat())
    }

    /// In HTTP/1.0 a body is all that follows the head.
    async fn get(&self, address: SocketAddr, path: &str) -> Result<impl Stream<Item = Result<Vec<u8>>> + use<>> {
        let tls = Arc::new(serval_tls::client_config(Verifier::host_name(self.ca.clone()), None));
        let mut stream = BufReader::new(dial::tls(TcpStream::connect(address).await?, address.ip().into(), tls).await?);
        stream
            .write_all(format!("GET {path} HTTP/1.0\r\nAuthorization: Bearer {}\r\n\r\n", self.token).as_bytes())
            .await?;
        stream.flush().await?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await? > 0 {}
        if head.split(' ').nth(1) != Some("200") {
            let mut body = String::new();
            stream.read_to_string(&mut body).await?;
            bail!("{}: {body}", head.lines().next().unwrap_or_default());
        }
        Ok(ReaderStream::with_capacity(stream, READ_SIZE).map_ok(Vec::from).err_into())
    }
}
