//! What the API server held when the wait began, and whether a replica has all of it.
//!
//! Typha watches each kind by itself, and passes no write on that leaves its own value as it was. So there are three tests:
//!
//! - A *mark* that is written now must have arrived. That shows a live Typha, and covers ServiceAccounts.
//! - For the kinds that people write, the replica must have the newest write, and no object that is gone. A write that
//!   changed nothing that Typha passes on is not waited for. The replica must also have every object, or have been told
//!   that Typha discards it.
//! - Pods and their like are too many to list. Each of those watches must have passed the mark, or be standing still.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use kube::api::ObjectMeta;
use serde_json::{Value, json};
use serval_calico::key::respelled;
use serval_explain::{HeldVersion, KindRevisions, StoreRevisions};
use serval_fleet::{discarded::TyphaNaming, endpoints::EndpointConfig, storage};
use serval_k8s::{
    api::{Api, ApiFailure},
    calico::HostEndpoint,
    kinds::{self, Kind, ObjectKey},
    object::{self, MetadataOnly, Object},
};
use serval_listing::ReplicaProgress;
use serval_plan::names;

const MARK_LABEL: &str = "serval/mark";
const UNLISTED: [&str; 4] = ["Pod", "EndpointSlice", "Namespace", "Node"];
/// Writes whose history is read in one look at one kind, and earlier versions that are read for each.
const MAX_TRACED: usize = 64;
const MAX_VERSIONS: u32 = 16;
/// Missing objects of one kind that a look names, and how often each is read again.
const MAX_MISSING: usize = 8;
const RECHECK: Duration = Duration::from_secs(2);

pub struct WaitGoal {
    mark: u64,
    lists: Vec<KindListing>,
    pub endpoints: Vec<EndpointConfig>,
}

/// The objects of one kind.
struct KindListing {
    kind: Kind,
    version: u64,
    /// By `name` or `namespace/name`: the last write that may matter. Zero is one that needs no waiting for.
    objects: HashMap<String, LastWrite>,
    /// The same objects as they were listed, but for those that have turned out to be none of Typha's business.
    listed: BTreeMap<String, Listed>,
}

struct Listed {
    version: u64,
    naming: TyphaNaming,
    /// When it was last found to be in the API, and no staged deletion.
    checked: Option<Instant>,
}

struct LastWrite {
    version: u64,
    /// Whether `version` is known to have changed the object's content.
    is_traced: bool,
}

fn number(version: Option<&str>) -> Result<u64> {
    version.and_then(|text| text.parse().ok()).context("the API server's resource versions are not numbers")
}

impl WaitGoal {
    pub async fn now(api: &Api) -> Result<Self> {
        let calico = storage::find(api).await?;
        let kinds =
            kinds::RULES.into_iter().chain(kinds::STAGED_POLICIES).map(|versions| kinds::stored(calico, versions));
        let read = async |kind| match api.list_now::<MetadataOnly>(kind, true).await {
            Err(ApiFailure { code: Some(404), .. }) => Ok(None),
            listed => {
                let (objects, version) = listed.with_context(|| format!("cannot list {}", kind.plural))?;
                KindListing::new(kind, &version, objects.iter().map(|object| &object.metadata)).map(Some)
            }
        };
        let of_hosts = kinds::stored(calico, kinds::HOST_ENDPOINTS);
        let endpoints =
            async { api.list_now::<HostEndpoint>(of_hosts, false).await.context("cannot list hostendpoints") };
        let others = try_join_all(kinds.chain([kinds::KUBERNETES_POLICY]).map(read));
        let (mark, (endpoints, version), others) = tokio::try_join!(mark(api), endpoints, others)?;
        let own = KindListing::new(of_hosts, &version, endpoints.iter().map(|endpoint| &endpoint.metadata))?;
        let lists = others.into_iter().flatten().chain([own]).collect();
        Ok(Self { mark, lists, endpoints: endpoints.into_iter().map(EndpointConfig::of).collect() })
    }

    /// The objects of the goal that a replica knows Typha to discard. They will never arrive.
    pub fn discarded(&self, progress: &StoreRevisions) -> Vec<String> {
        let mut all = Vec::new();
        for (list, watch) in self.lists.iter().filter_map(|list| Some((list, progress.watches.get(list.name())?))) {
            let is_discarded = |(name, listed): &(&String, &Listed)| matches!(list.holding(watch, name, listed), HeldVersion::Discarded(revision) if revision >= listed.version);
            all.extend(list.listed.iter().filter(is_discarded).map(|(name, _)| list.key(name).to_string()));
        }
        all
    }

    /// What a replica lacks, if anything. `earlier` is how it stood a moment ago.
    pub async fn lack(
        &mut self,
        api: &Api,
        standing: &ReplicaProgress<StoreRevisions>,
        earlier: Option<&StoreRevisions>,
    ) -> Result<Option<String>> {
        if standing.mark < self.mark {
            return Ok(Some("Typha has not passed the latest writes on to it".to_owned()));
        }
        let (watches, empty) = (&standing.progress.watches, KindRevisions::default());
        let mut missing = Vec::new();
        for list in &mut self.lists {
            missing.extend(list.missing(api, watches.get(list.name()).unwrap_or(&empty)).await?);
        }
        match &missing[..] {
            [] => {}
            [key] => return Ok(Some(format!("{key} has not reached it, and never will if Typha finds it invalid"))),
            keys => {
                let keys = keys.join(", ");
                return Ok(Some(format!("{keys} have not reached it, and never will if Typha finds them invalid")));
            }
        }
        for list in &mut self.lists {
            if let Some(lack) = list.lack(api, watches.get(list.name()).unwrap_or(&empty)).await? {
                return Ok(Some(lack));
            }
        }
        let is_moving = |kind: &&str| {
            let watch = watches.get(*kind);
            watch.is_none_or(|watch| watch.highest < self.mark)
                && earlier.is_none_or(|it| it.watches.get(*kind) != watch)
        };
        Ok(UNLISTED.into_iter().find(is_moving).map(|kind| format!("Typha may still be passing on earlier {kind}s")))
    }
}

/// Returns the resource version of the write.
async fn mark(api: &Api) -> Result<u64> {
    let key = kinds::SERVICE_ACCOUNT.within(names::SYSTEM_NAMESPACE, names::INSPECTOR);
    let patch = json!({"metadata": {"labels": {MARK_LABEL: format!("{:016x}", rand::random::<u64>())}}});
    let marked = api.merge(&key, &patch).await.with_context(|| format!("cannot write a mark on {key}"))?;
    number(marked.metadata.resource_version.as_deref())
}

/// All of an object that Typha passes on. `None` for a staged deletion, of which it passes on nothing.
fn content(kind: Kind, object: &Object) -> Option<(&Value, BTreeMap<String, String>)> {
    let is_selectable = kind.name == "HostEndpoint" || kind.name.ends_with("NetworkSet");
    let labels = object::parse::<MetadataOnly>(object)
        .ok()
        .filter(|_| is_selectable)
        .map(|it| HostEndpoint { metadata: it.metadata, ..Default::default() }.labels());
    (object.data["spec"]["stagedAction"] != "Delete").then(|| (&object.data["spec"], labels.unwrap_or_default()))
}

impl KindListing {
    fn new<'m>(kind: Kind, version: &str, objects: impl Iterator<Item = &'m ObjectMeta>) -> Result<Self> {
        let mut list = Self { kind, version: number(Some(version))?, objects: HashMap::new(), listed: BTreeMap::new() };
        for metadata in objects {
            let name = Vec::from_iter([&metadata.namespace, &metadata.name].into_iter().filter_map(Option::as_deref))
                .join("/");
            let version = number(metadata.resource_version.as_deref())?;
            list.objects.insert(name.clone(), LastWrite { version, is_traced: false });
            list.listed.insert(name, Listed { version, naming: TyphaNaming::of(metadata), checked: None });
        }
        Ok(list)
    }

    /// The kind, as Typha's keys have it.
    fn name(&self) -> &'static str {
        if self.kind == kinds::KUBERNETES_POLICY { "KubernetesNetworkPolicy" } else { self.kind.name }
    }

    fn key(&self, name: &str) -> ObjectKey {
        name.split_once('/')
            .map_or_else(|| self.kind.named(name), |(namespace, name)| self.kind.within(namespace, name))
    }

    fn holding(&self, watch: &KindRevisions, name: &str, listed: &Listed) -> HeldVersion {
        watch.holding(name, listed.naming.alias(), |other| self.objects.contains_key(other))
    }

    /// The objects that the replica has no valid version of, and no word that the listed version is discarded. Typha's
    /// snapshot just lacks an invalid object, however old that is.
    async fn missing(&mut self, api: &Api, watch: &KindRevisions) -> Result<Vec<String>> {
        let is_missing = |(name, listed): &(&String, &Listed)| match self.holding(watch, name, listed) {
            HeldVersion::Value => false,
            HeldVersion::Discarded(revision) => revision < listed.version,
            HeldVersion::Nothing => true,
        };
        let suspects =
            Vec::from_iter(self.listed.iter().filter(is_missing).map(|(name, it)| (name.clone(), it.checked)));
        let mut missing = Vec::new();
        for (name, checked) in suspects {
            let key = self.key(&name);
            if checked.is_none_or(|checked| checked.elapsed() >= RECHECK) {
                let found = api.look_up(&key).await.with_context(|| format!("cannot read {key}"))?;
                if found.is_none_or(|object| content(self.kind, &object).is_none()) {
                    self.listed.remove(&name);
                    continue;
                }
                self.listed.entry(name).and_modify(|listed| listed.checked = Some(Instant::now()));
            }
            missing.push(key.to_string());
            if missing.len() == MAX_MISSING {
                break;
            }
        }
        Ok(missing)
    }

    /// An object that the replica still has, although it was gone when the list was made.
    fn undeleted<'w>(&self, watch: &'w KindRevisions) -> Option<&'w String> {
        let aliases = HashSet::<&str>::from_iter(self.listed.values().filter_map(|listed| listed.naming.alias()));
        let is_listed = |name: &str| {
            self.objects.contains_key(name) || aliases.contains(name) || self.objects.contains_key(&respelled(name))
        };
        watch.objects.iter().find(|(name, version)| **version <= self.version && !is_listed(name)).map(|(name, _)| name)
    }

    async fn lack(&mut self, api: &Api, watch: &KindRevisions) -> Result<Option<String>> {
        if let Some(name) = self.undeleted(watch) {
            return Ok(Some(format!("the deletion of {} has not reached it", self.key(name))));
        }
        // A watch keeps its order, so the replica has every write up to the highest that it has.
        for _ in 0..MAX_TRACED {
            let newest = self.objects.iter().max_by_key(|(_, write)| write.version);
            let Some((name, write)) = newest.filter(|(_, write)| write.version > watch.highest) else {
                return Ok(None);
            };
            let (name, key) = (name.clone(), self.key(name));
            if !write.is_traced {
                self.trace(api, name, write.version).await.with_context(|| format!("cannot read {key}"))?;
            } else if watch.objects.contains_key(&name) || api.get::<MetadataOnly>(&key).await?.is_some() {
                return Ok(Some(format!("{key} has not reached it, and never will if Typha finds it invalid")));
            } else {
                // It has come and gone.
                self.objects.remove(&name);
            }
        }
        Ok(Some(format!("many writes of {} have not reached it", self.kind.plural)))
    }

    /// Goes back from `version` to the write that gave the object its content.
    async fn trace(&mut self, api: &Api, name: String, mut version: u64) -> Result<()> {
        let key = self.key(&name);
        let walk = async {
            let latest = api.get_as_of(&key, version).await?;
            let Some(latest) = latest.as_ref().and_then(|it| content(self.kind, it)) else { return Ok(0) };
            for _ in 0..MAX_VERSIONS {
                let earlier = api
                    .get_as_of(&key, version - 1)
                    .await?
                    .filter(|it| content(self.kind, it).as_ref() == Some(&latest));
                let Some(earlier) = earlier.and_then(|it| it.metadata.resource_version?.parse().ok()) else { break };
                version = earlier;
            }
            Ok(version)
        };
        match walk.await {
            Ok(version) => _ = self.objects.insert(name, LastWrite { version, is_traced: true }),
            // A Typha that has passed the mark on is not five minutes behind, so it has these writes.
            Err(ApiFailure { code: Some(410), .. }) => {
                self.objects.entry(name).and_modify(|write| write.version = 0);
                self.objects.values_mut().filter(|write| write.version <= version).for_each(|write| write.version = 0);
            }
            Err(failure) => return Err(failure.into()),
        }
        Ok(())
    }
}

#[test]
fn an_object_that_typha_knows_by_another_name_is_not_taken_for_a_deleted_one() {
    let renamed = ObjectMeta {
        name: Some("copy".into()),
        resource_version: Some("5".into()),
        annotations: object::text_map([(serval_calico::api::METADATA_ANNOTATION, r#"{"name": "original"}"#)]),
        ..Default::default()
    };
    let list = KindListing::new(kinds::GLOBAL_POLICIES[0], "9", [&renamed].into_iter()).unwrap();
    let mut watch =
        KindRevisions { objects: [("original".into(), 5), ("later".into(), 10)].into(), ..KindRevisions::default() };
    assert_eq!(list.undeleted(&watch), None);
    watch.objects.insert("gone".into(), 6);
    assert_eq!(list.undeleted(&watch).unwrap(), "gone");
}
