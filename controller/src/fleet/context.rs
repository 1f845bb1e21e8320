//! What the surveys of the replicas and the claims share: the last survey, and hosts, Nodes, groups and claims as
//! watches show them.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use anyhow::{Context, Result};
use k8s_openapi::jiff::Timestamp;
use kube::api::PartialObjectMeta;
use serval_enrollment::Claim;
use serval_fleet::{account::ObjectRole, endpoints, group::HostGroup};
use serval_k8s::{
    kinds::{self, Kind},
    object::{self, Object, annotation, label},
};
use serval_plan::{ReadError, names};

use super::events::EventQueue;
use crate::{
    context::LeaderContext,
    summaries::EndpointSummaries,
    watch::{WatchQuery, Watches},
};

const PAGE: u32 = 200;
/// Whoever reaches the API server itself with a group's string can make a claim as large as etcd allows.
const PAGE_OF_CLAIMS: u32 = 2;

/// What is kept of a ServiceAccount in the hosts' namespace.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct AccountSummary {
    pub uid: String,
    pub is_a_hosts: bool,
    pub group: Option<Box<str>>,
    /// The fingerprint of the claim that made it.
    pub claim: Option<Box<str>>,
}

/// What is kept of a HostClaim.
#[derive(Debug, Clone, PartialEq)]
pub struct ClaimSummary {
    pub uid: String,
    pub created: Timestamp,
    /// `None` once it has an answer.
    pub claim: Option<Claim>,
}

pub type AccountSummaries = BTreeMap<String, AccountSummary>;
pub type Nodes = BTreeMap<String, Box<[IpAddr]>>;
/// `None` for one that cannot be read.
pub type Groups = BTreeMap<String, Option<Arc<HostGroup>>>;

/// What the last survey of the replicas found.
#[derive(Default)]
pub struct LastSurvey {
    pub connected: HashSet<String>,
    /// Hosts that have been gone for their group's time, and stay only because that may be an outage.
    pub overdue: HashSet<String>,
    /// Those of them whose name, address or place a new machine is waiting for.
    pub in_the_way: HashSet<String>,
}

pub struct FleetContext<'a> {
    pub leader: &'a LeaderContext<'a>,
    pub last_survey: RefCell<LastSurvey>,
    pub events: EventQueue,
    crd: Watches<PartialObjectMeta, ()>,
    identities: Watches<PartialObjectMeta, AccountSummary>,
    nodes: Watches<Object, Box<[IpAddr]>>,
    groups: Watches<Object, Option<Arc<HostGroup>>>,
    claims: Watches<Object, ClaimSummary>,
}

impl<'a> FleetContext<'a> {
    pub fn new(leader: &'a LeaderContext<'a>) -> Self {
        let identity = |PartialObjectMeta { metadata, .. }: PartialObjectMeta| AccountSummary {
            is_a_hosts: ObjectRole::Host.is_role_of(&metadata),
            group: label(&metadata, names::GROUP_LABEL).map(Box::from),
            claim: annotation(&metadata, names::CLAIM_ANNOTATION).map(Box::from),
            uid: metadata.uid.unwrap_or_default(),
        };
        let node = |node: Object| endpoints::addresses_of(&object::parse(&node).unwrap_or_default()).into();
        let claim = |mut stored: Object| ClaimSummary {
            uid: stored.metadata.uid.unwrap_or_default(),
            created: stored.metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            claim: stored.data["status"]
                .is_null()
                .then(|| serde_json::from_value(stored.data["spec"].take()).unwrap_or_default()),
        };
        let source = &leader.cache.source;
        let listeners = &[&leader.cache.claims_changed];
        Self {
            leader,
            last_survey: RefCell::default(),
            events: EventQueue::default(),
            crd: Watches::new(source, listeners, drop),
            identities: Watches::new(source, listeners, identity),
            nodes: Watches::new(source, listeners, node),
            groups: Watches::new(source, listeners, |group| object::parse(&group).ok().map(Arc::new)),
            claims: Watches::new(source, listeners, claim),
        }
    }

    pub fn writable_endpoints(&self) -> Result<Kind> {
        let calico = *self.leader.outputs.calico.borrow();
        endpoints::writable_in(calico.context("Calico's HostEndpoints cannot be read yet")?)
    }

    /// Without the CRD the controller has no right to groups either, so it does not ask for them.
    fn has_groups(&self) -> Result<bool, ReadError> {
        let key = kinds::CRD.named(&format!("{}.{}", kinds::HOST_GROUP.plural, kinds::HOST_GROUP.group()));
        self.crd.read(WatchQuery::one(&key), |found| !found.is_empty())
    }

    pub fn groups(&self) -> Result<Groups, ReadError> {
        let query = WatchQuery::all(kinds::HOST_GROUP, None, PAGE);
        if self.has_groups()? { self.groups.read(query, Groups::clone) } else { Ok(Groups::new()) }
    }

    pub fn claims(&self) -> Result<BTreeMap<String, ClaimSummary>, ReadError> {
        let query = WatchQuery::all(kinds::HOST_CLAIM, None, PAGE_OF_CLAIMS);
        if self.has_groups()? { self.claims.read(query, BTreeMap::clone) } else { Ok(BTreeMap::new()) }
    }

    pub fn nodes<V>(&self, view: impl FnOnce(&Nodes) -> V) -> Result<V, ReadError> {
        self.nodes.read(WatchQuery::all(kinds::NODE, None, PAGE), view)
    }

    pub fn hosts<V>(&self, view: impl FnOnce(&AccountSummaries, &EndpointSummaries) -> V) -> Result<V, ReadError> {
        let kind = kinds::stored(self.leader.outputs.calico.borrow().ok_or(ReadError::Pending)?, kinds::HOST_ENDPOINTS);
        let query = WatchQuery::all(kinds::SERVICE_ACCOUNT, Some(names::HOSTS_NAMESPACE), PAGE);
        self.identities.read(query, |identities| self.leader.cache.endpoints(kind, |all| view(identities, all)))?
    }
}
