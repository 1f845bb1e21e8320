//! The policies with `doNotTrack`. Felix ignores those on an endpoint that covers every interface.

use anyhow::Result;
use kube::core::{NotUsed, Object};
use serde::Deserialize;
use serval_calico::{Selector, api::ACCOUNT_LABEL_PREFIX};
use serval_fleet::{endpoints::EndpointConfig, storage};
use serval_k8s::{api::Api, kinds};

type GlobalPolicy = Object<Option<TrackingSpec>, NotUsed>;

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TrackingSpec {
    do_not_track: bool,
    selector: String,
}

pub struct Untracked {
    pub name: String,
    /// `None` for one that cannot be read.
    selector: Option<Selector>,
    /// Whether it tests a label that endpoints inherit from a namespace's or a service account's profile.
    tests_profiles: bool,
}

pub async fn all(api: &Api) -> Result<Vec<Untracked>> {
    let kind = kinds::stored(storage::find(api).await?, kinds::GLOBAL_POLICIES);
    let mut policies = Vec::new();
    let note = |GlobalPolicy { metadata, spec, .. }| {
        let spec = spec.unwrap_or_default();
        policies.extend(spec.do_not_track.then(|| Untracked::new(metadata.name.unwrap_or_default(), &spec.selector)))
    };
    api.list(kind, None, "", note).await?;
    Ok(policies)
}

impl Untracked {
    pub fn new(name: String, selector: &str) -> Self {
        let tests_profiles = ["pcns.", ACCOUNT_LABEL_PREFIX].iter().any(|prefix| selector.contains(prefix));
        Self { name, selector: Selector::parse(selector).ok(), tests_profiles }
    }

    /// True also where that cannot be told, since a policy that stops applying may open the host.
    pub fn may_select(&self, endpoint: &EndpointConfig) -> bool {
        let matches = |selector: &Selector| selector.matches(|key| endpoint.labels.get(key).map(String::as_str));
        self.tests_profiles && !endpoint.profiles.is_empty() || self.selector.as_ref().is_none_or(matches)
    }
}
