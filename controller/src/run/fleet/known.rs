//! Hosts, Nodes, groups and claims, as watches show them. Each watch starts when it is first read.

use std::{collections::BTreeMap, fmt::Debug, net::IpAddr, sync::Arc};

use k8s_openapi::jiff::Timestamp;
use kube::{
    Client, Resource,
    api::{ApiResource, PartialObjectMeta},
    core::DynamicResourceScope,
    runtime::watcher::Config,
};
use serde::de::DeserializeOwned;
use serval_enrollment::Claim;
use serval_fleet::{
    account::Role,
    endpoints::{Endpoint, Node},
    group::HostGroup,
};
use serval_k8s::{
    calico::CalicoApi,
    kinds::{self, Kind},
    object::{self, Object, annotation, label},
};
use serval_plan::{ReadError, names};
use tokio::sync::{Notify, watch};

use crate::run::{
    watch::{Watcher, api},
    watches::{Watch, Watches},
};

/// Whole objects are large, and only a page of them is in memory at a time.
const PAGE: u32 = 200;

/// What is kept of a ServiceAccount in the hosts' namespace.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Identity {
    pub uid: String,
    pub is_a_hosts: bool,
    pub group: Option<Box<str>>,
    /// The fingerprint of the claim that made it.
    pub claim: Option<Box<str>>,
}

/// What is kept of a HostEndpoint.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Placement {
    pub host: String,
    pub addresses: Box<[IpAddr]>,
    pub is_labelled: bool,
    pub group: Option<Box<str>>,
}

/// What is kept of a HostClaim.
#[derive(Debug, Clone, PartialEq)]
pub struct Posted {
    pub uid: String,
    pub created: Timestamp,
    /// `None` once it has an answer.
    pub claim: Option<Claim>,
}

pub type Identities = BTreeMap<String, Identity>;
pub type Placements = BTreeMap<String, Placement>;
pub type Nodes = BTreeMap<String, Box<[IpAddr]>>;
/// `None` for one that cannot be read.
pub type Groups = BTreeMap<String, Option<Arc<HostGroup>>>;

pub struct Known {
    client: Client,
    apis_changed: watch::Receiver<()>,
    calico: watch::Receiver<Option<CalicoApi>>,
    /// Told whenever a read would give another answer.
    pub changed: Arc<Notify>,
    crd: Watches<(), ()>,
    identities: Watches<(), Identity>,
    placements: Watches<Kind, Placement>,
    nodes: Watches<(), Box<[IpAddr]>>,
    groups: Watches<(), Option<Arc<HostGroup>>>,
    claims: Watches<(), Posted>,
}

impl Known {
    pub fn new(client: Client, apis_changed: watch::Receiver<()>, calico: watch::Receiver<Option<CalicoApi>>) -> Self {
        Self {
            client,
            apis_changed,
            calico,
            changed: Arc::default(),
            crd: Watches::new(),
            identities: Watches::new(),
            placements: Watches::new(),
            nodes: Watches::new(),
            groups: Watches::new(),
            claims: Watches::new(),
        }
    }

    fn watch<K, T>(&self, kind: Kind, namespace: Option<&str>, config: Config, keep: fn(K) -> T) -> Watch<T>
    where
        K: Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>,
        K: Clone + DeserializeOwned + Debug + Send + 'static,
        T: Clone + PartialEq + Send + 'static,
    {
        // Whoever reaches the API server itself with a group's string can make a claim as large as etcd allows.
        let page = if kind == kinds::HOST_CLAIM { 2 } else { PAGE };
        let watcher = Watcher::new(kind.plural.to_owned(), self.changed.clone(), self.apis_changed.clone());
        Watch::start(watcher, api(self.client.clone(), kind, namespace), config.page_size(page), keep)
    }

    /// Without the CRD the controller has no right to groups either, so it does not ask for them.
    fn has_groups(&self) -> Result<bool, ReadError> {
        let start = || {
            let name = format!("metadata.name={}.{}", kinds::HOST_GROUP.plural, kinds::HOST_GROUP.group());
            self.watch(kinds::CRD, None, Config::default().fields(&name), drop::<PartialObjectMeta>)
        };
        self.crd.read((), start, |found| !found.is_empty())
    }

    pub fn calico(&self) -> Option<CalicoApi> {
        *self.calico.borrow()
    }

    pub fn groups(&self) -> Result<Groups, ReadError> {
        let keep = |group: Object| object::parse(&group).ok().map(Arc::new);
        let start = || self.watch(kinds::HOST_GROUP, None, Config::default(), keep);
        if self.has_groups()? { self.groups.read((), start, Groups::clone) } else { Ok(Groups::new()) }
    }

    pub fn claims(&self) -> Result<BTreeMap<String, Posted>, ReadError> {
        let keep = |mut posted: Object| Posted {
            uid: posted.metadata.uid.unwrap_or_default(),
            created: posted.metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            claim: posted.data["status"]
                .is_null()
                .then(|| serde_json::from_value(posted.data["spec"].take()).unwrap_or_default()),
        };
        let start = || self.watch(kinds::HOST_CLAIM, None, Config::default(), keep);
        if self.has_groups()? { self.claims.read((), start, BTreeMap::clone) } else { Ok(BTreeMap::new()) }
    }

    pub fn nodes<V>(&self, view: impl FnOnce(&Nodes) -> V) -> Result<V, ReadError> {
        let keep = |node: Object| object::parse::<Node>(&node).unwrap_or_default().addresses().into();
        self.nodes.read((), || self.watch(kinds::NODE, None, Config::default(), keep), view)
    }

    pub fn hosts<V>(&self, view: impl FnOnce(&Identities, &Placements) -> V) -> Result<V, ReadError> {
        let keep = |PartialObjectMeta { metadata, .. }: PartialObjectMeta| Identity {
            is_a_hosts: label(&metadata, names::ROLE_LABEL) == Some(Role::Host.name()),
            group: label(&metadata, names::GROUP_LABEL).map(Box::from),
            claim: annotation(&metadata, names::CLAIM_ANNOTATION).map(Box::from),
            uid: metadata.uid.unwrap_or_default(),
        };
        let start = || self.watch(kinds::SERVICE_ACCOUNT, Some(names::HOSTS_NAMESPACE), Config::default(), keep);
        let kind = self.calico().ok_or(ReadError::Pending)?.stored(kinds::HOST_ENDPOINTS);
        self.placements.keep_only(&kind);
        self.identities
            .read((), start, |identities| self.placements(kind, |placements| view(identities, placements)))?
    }

    fn placements<V>(&self, kind: Kind, view: impl FnOnce(&Placements) -> V) -> Result<V, ReadError> {
        let keep = |stored: Object| {
            let endpoint = Endpoint::of(object::parse(&stored).unwrap_or_default());
            Placement {
                is_labelled: endpoint.is_labelled(),
                group: endpoint.labels.get(names::GROUP_LABEL).map(|group| group.as_str().into()),
                host: endpoint.node,
                addresses: endpoint.addresses.into(),
            }
        };
        self.placements.read(kind, || self.watch(kind, None, Config::default(), keep), view)
    }
}
