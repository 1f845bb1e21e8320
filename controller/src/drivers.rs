//! Which I/O driver each replica runs. A process never changes its driver, so each is asked until it has answered once.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use k8s_openapi::jiff::Timestamp;
use serval_listing::ReplicaInfo;
use serval_plan::{names, resource::IoDriver};
use tokio::{
    net::TcpStream,
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::debug;

use crate::{retry, summaries::ReplicaSummary};

const DEADLINE: Duration = Duration::from_secs(5);
/// What a replica says goes into the status.
const MAX_ANSWER_BYTES: usize = 1024;

/// One run of the gateway's container.
#[derive(PartialEq, Eq, Hash)]
struct ContainerRun {
    pod_uid: String,
    started: Option<Timestamp>,
}

struct DriverQuery {
    answer: Arc<Mutex<Option<ReplicaInfo>>>,
    _task: AbortOnDropHandle<()>,
}

pub struct ReplicaDrivers {
    queries: HashMap<ContainerRun, DriverQuery>,
    changed: Arc<Notify>,
}

impl ReplicaDrivers {
    pub fn new(changed: Arc<Notify>) -> Self {
        Self { queries: HashMap::new(), changed }
    }

    /// The tally over running pods. `None` while one is being asked for the first time.
    pub fn of(&mut self, replicas: &[ReplicaSummary]) -> Option<Vec<IoDriver>> {
        let mut before = std::mem::take(&mut self.queries);
        for replica in replicas {
            let (Some(running), Some(ip)) = (&replica.container.running, replica.ip) else { continue };
            let run =
                ContainerRun { pod_uid: replica.uid.clone(), started: running.started_at.as_ref().map(|at| at.0) };
            let query = before.remove(&run).unwrap_or_else(|| self.inquire(ip));
            self.queries.insert(run, query);
        }
        let mut tally = BTreeMap::new();
        for query in self.queries.values() {
            let info = query.answer.lock().unwrap().clone()?;
            *tally.entry((info.io_driver, info.io_driver_reason)).or_insert(0) += 1;
        }
        Some(tally.into_iter().map(|((driver, reason), replicas)| IoDriver { driver, reason, replicas }).collect())
    }

    fn inquire(&self, ip: IpAddr) -> DriverQuery {
        let answer = Arc::new(Mutex::new(None));
        let (slot, changed) = (answer.clone(), self.changed.clone());
        let task = tokio::spawn(async move {
            let mut backoff = retry::backoff();
            loop {
                let asked = timeout(DEADLINE, ask(SocketAddr::new(ip, names::HEALTH_PORT))).await;
                let asked =
                    asked.unwrap_or_else(|late| Err(late.into())).inspect_err(|e| debug!("cannot ask {ip}: {e:#}"));
                let is_final = asked.is_ok();
                let unknown = || ReplicaInfo {
                    io_driver: "unknown".into(),
                    io_driver_reason: "the replica does not answer the controller".into(),
                };
                if slot.lock().unwrap().replace(asked.unwrap_or_else(|_| unknown())).is_none() || is_final {
                    changed.notify_one();
                }
                if is_final {
                    return;
                }
                sleep(backoff.pause(None)).await;
            }
        });
        DriverQuery { answer, _task: AbortOnDropHandle::new(task) }
    }
}

async fn ask(address: SocketAddr) -> Result<ReplicaInfo> {
    let socket = TokioIo::new(TcpStream::connect(address).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let request = http::Request::get("/replica").header("host", address.to_string()).body(Empty::<Bytes>::new())?;
    let body = Limited::new(sender.send_request(request).await?.into_body(), MAX_ANSWER_BYTES);
    Ok(serde_json::from_slice(&body.collect().await.map_err(|error| anyhow!(error))?.to_bytes())?)
}
