//! What a replica is asked.

use std::{collections::BTreeSet, time::Duration};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};
use serval_flows::{FlowQuery, FlowTopic, MalformedFlows, decode, encode};

/// In base64 it leaves room for a token in the head of a request.
const MAX_REQUEST_BYTES: usize = 16 * 1024;
/// A silent host must not hold up the next look at live flows for long.
const LIVE_PATIENCE: Duration = Duration::from_secs(3);

/// A host is asked if it passes both `hosts` and `selector`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SurveyRequest {
    /// If there are none, every host passes.
    pub hosts: BTreeSet<String>,
    /// In Calico's language. A host passes if it matches the own labels of one of its HostEndpoints.
    pub selector: Option<String>,
    pub query: FlowQuery,
    /// How long a host may take over one page. A replica allows [`Self::MAX_PATIENCE`] at most.
    pub patience: Duration,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadSurveyRequest {
    #[error("the question is over {MAX_REQUEST_BYTES} bytes: name fewer hosts or peers, or select hosts by label")]
    TooLarge,
    #[error("the question is not in base64")]
    NotBase64,
    #[error("the question cannot be read: {0}")]
    Malformed(#[from] MalformedFlows),
}

impl SurveyRequest {
    pub const MAX_PATIENCE: Duration = Duration::from_secs(10);

    /// For every host.
    pub fn new(query: FlowQuery) -> Self {
        let patience = if query.topic == FlowTopic::Live { LIVE_PATIENCE } else { Self::MAX_PATIENCE };
        Self { hosts: BTreeSet::new(), selector: None, query, patience }
    }

    /// The route, with the request as its parameter `question`.
    pub fn path(&self) -> Result<String, BadSurveyRequest> {
        Ok(format!("/flows?question={}", BASE64_URL_SAFE_NO_PAD.encode(bounded(encode(self))?)))
    }

    /// Reads that parameter.
    pub fn parse(question: &str) -> Result<Self, BadSurveyRequest> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(question).map_err(|_| BadSurveyRequest::NotBase64)?;
        let request: Self = decode(&bounded(bytes)?)?;
        Ok(Self { patience: request.patience.min(Self::MAX_PATIENCE), ..request })
    }
}

fn bounded(bytes: Vec<u8>) -> Result<Vec<u8>, BadSurveyRequest> {
    if bytes.len() > MAX_REQUEST_BYTES { Err(BadSurveyRequest::TooLarge) } else { Ok(bytes) }
}

#[test]
fn a_request_is_bounded_in_size_and_patience() {
    let request = SurveyRequest { hosts: ["db".to_owned()].into(), ..SurveyRequest::new(FlowQuery::default()) };
    let path = SurveyRequest { patience: Duration::MAX, ..request.clone() }.path().unwrap();
    assert_eq!(SurveyRequest::parse(path.split_once('=').unwrap().1).as_ref(), Ok(&request));
    let long = SurveyRequest { selector: Some("x".repeat(MAX_REQUEST_BYTES)), ..request };
    assert_eq!(long.path(), Err(BadSurveyRequest::TooLarge));
    assert_eq!(SurveyRequest::parse(&BASE64_URL_SAFE_NO_PAD.encode(encode(&long))), Err(BadSurveyRequest::TooLarge));
}
