//! Answers the reads that Felix makes from the Kubernetes API when it starts.
//!
//! The answers are made from the store that Felix is about to be streamed. So they need no gateway, and they agree with
//! the stream: Felix exits when the two differ in its settings or in the pools' encapsulation.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use http::{HeaderValue, Method, Request, Response, StatusCode, header::CONTENT_TYPE};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use serval_calico::{
    api::{CONFIG_ANNOTATION_PREFIX, V1_GROUP, V3_GROUP},
    value::IpPool,
};
use serval_net::Stream;
use tokio::time::timeout;

use crate::{
    config::{FINGERPRINT_LENGTH, SETTINGS_PREFIX},
    daemon::running_agent::RunningAgent,
    store::StoreView,
};

/// A connection serves one request, within this time.
const LIFETIME: Duration = Duration::from_secs(10);
const MAX_HEAD: usize = 16 * 1024;

pub async fn serve(stream: impl Stream + 'static, agent: &RunningAgent) {
    let service = service_fn(|request: Request<Incoming>| {
        let (fingerprint, path) = split_fingerprint(request.uri().path());
        if let Some(fingerprint) = fingerprint {
            agent.sessions.started_with(fingerprint);
        }
        let found = answer(path, agent.policy.view().as_ref()).filter(|_| request.method() == Method::GET);
        std::future::ready(Ok::<_, Infallible>(respond(found)))
    });
    let mut builder = http1::Builder::new();
    builder.keep_alive(false).max_buf_size(MAX_HEAD);
    // Felix logs a read that fails, and tries again.
    let _ = timeout(LIFETIME, builder.serve_connection(TokioIo::new(stream), service)).await;
}

fn split_fingerprint(path: &str) -> (Option<&str>, &str) {
    let parts = path.strip_prefix(SETTINGS_PREFIX).and_then(|rest| rest.split_at_checked(FINGERPRINT_LENGTH));
    parts.map_or((None, path), |(fingerprint, rest)| (Some(fingerprint), rest))
}

fn respond(found: Option<Value>) -> Response<String> {
    let status = if found.is_some() { StatusCode::OK } else { StatusCode::NOT_FOUND };
    let body = found.unwrap_or_else(|| {
        let message = "serval-agent answers only the reads that Felix makes when it starts";
        json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": "NotFound", "code": 404, "message": message})
    });
    let mut response = Response::new(body.to_string());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// Felix exits after an error, and waits quietly for a datastore that is not ready. So with no view, that is the answer.
fn answer(path: &str, view: Option<&StoreView>) -> Option<Value> {
    match path.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["version"] => Some(json!({"gitVersion": concat!("serval-agent-", env!("CARGO_PKG_VERSION"))})),
        ["api"] => Some(json!({"kind": "APIVersions", "versions": ["v1"]})),
        ["apis"] => Some(json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": []})),
        ["apis", group @ (V1_GROUP | V3_GROUP), version, ref resource @ ..] => {
            calico_object(&format!("{group}/{version}"), resource, view)
        }
        _ => None,
    }
}

fn calico_object(api_version: &str, resource: &[&str], view: Option<&StoreView>) -> Option<Value> {
    let object = |kind: &str, name: &str, settings: BTreeMap<String, String>, spec: Value| {
        // Calico takes these annotations as settings, spelt as the stream spells them.
        let annotations: BTreeMap<_, _> =
            settings.into_iter().map(|(name, value)| (format!("{CONFIG_ANNOTATION_PREFIX}{name}"), value)).collect();
        let metadata = json!({"name": name, "resourceVersion": "1", "annotations": annotations});
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
    };
    match *resource {
        ["clusterinformations", name @ "default"] => {
            let is_ready = view.and_then(StoreView::datastore_ready).unwrap_or(false);
            Some(object("ClusterInformation", name, BTreeMap::new(), json!({"datastoreReady": is_ready})))
        }
        ["felixconfigurations", name @ "default"] => {
            Some(object("FelixConfiguration", name, view?.cluster_settings(), json!({})))
        }
        ["felixconfigurations", name] => {
            Some(object("FelixConfiguration", name, view?.host_settings(name.strip_prefix("node.")?), json!({})))
        }
        ["ippools"] => {
            let pools = view?.pools().enumerate();
            let pools =
                pools.map(|(index, pool)| object("IPPool", &format!("pool-{index}"), BTreeMap::new(), spec(&pool)));
            let items: Vec<_> = pools.collect();
            Some(
                json!({"apiVersion": api_version, "kind": "IPPoolList", "metadata": {"resourceVersion": "1"}, "items": items}),
            )
        }
        _ => None,
    }
}

fn spec(pool: &IpPool) -> Value {
    let mode = |streamed: &str| match streamed {
        "" => "Never",
        "cross-subnet" => "CrossSubnet",
        _ => "Always",
    };
    json!({"cidr": pool.cidr, "ipipMode": mode(&pool.ipip_mode), "vxlanMode": mode(&pool.vxlan_mode)})
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALICO: &str = "/apis/crd.projectcalico.org/v1";

    #[test]
    fn the_datastore_is_ready_only_with_a_view_that_says_so() {
        let is_ready = |view: Option<StoreView>| {
            let found = answer(&format!("{CALICO}/clusterinformations/default"), view.as_ref());
            found.unwrap()["spec"]["datastoreReady"].as_bool().unwrap()
        };
        let with = |value| Some(StoreView::holding(&[("/calico/v1/Ready", value)]));
        assert_eq!(
            [None, Some(StoreView::holding(&[])), with("false"), with("true")].map(is_ready),
            [false, false, false, true]
        );
    }

    #[test]
    fn a_host_gets_its_own_settings_and_no_others() {
        let view =
            StoreView::holding(&[("/calico/v1/host/db-1/config/A", "1"), ("/calico/v1/host/db-10/config/B", "2")]);
        let read = |name: &str| answer(&format!("{CALICO}/felixconfigurations/{name}"), Some(&view));
        assert_eq!(read("node.db-1").unwrap()["metadata"]["annotations"], json!({"config.projectcalico.org/A": "1"}));
        assert_eq!(read("db-1"), None);
    }

    #[test]
    fn a_path_that_only_looks_like_a_fingerprint_is_left_whole() {
        assert_eq!(split_fingerprint("/settings/0123456789abcdef/version"), (Some("0123456789abcdef"), "/version"));
        for path in ["/version", "/settings/short", "/settings/0123456789abcdeé"] {
            assert_eq!(split_fingerprint(path), (None, path));
        }
    }
}
