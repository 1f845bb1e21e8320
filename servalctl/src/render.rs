//! `servalctl render`: the controller's plan as text, for clusters that run no controller.

mod snapshot;

use std::{
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};
use serval_calico::api::V1;
use serval_enrollment::{DeniedConnections, FlowLogging, LoggedFlows};
use serval_k8s::{
    kinds::{self, Kind, ObjectKey},
    object::{self, Object, label},
};
use serval_plan::{
    Inputs, Plan, ProblemReason, ReadError, names, resource::ValidSpec, scaling::ScalingRule, site::Site,
};
use time::OffsetDateTime;

use self::snapshot::Snapshot;
use crate::{cluster::valid, yaml};

/// Room for a dump of ten thousand HostEndpoints.
const MAX_FILE_BYTES: u64 = 64 << 20;
/// The CA, what it issues, and what mounts that: three would do.
const MAX_ROUNDS: usize = 8;

#[derive(Debug, clap::Args)]
pub struct Render {
    /// Files of YAML or JSON, or - for standard input. One holds the NonClusterHost. Any other object in them, such as
    /// the last output, stands in for the cluster's.
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Read no cluster. The files must then hold Typha's Deployment and Service and what that mounts.
    #[arg(long, env = "SERVAL_OFFLINE")]
    offline: bool,

    /// Print no Secrets, and fail if one would have to be made or renewed.
    #[arg(long, env = "SERVAL_NO_SECRETS")]
    no_secrets: bool,

    #[command(flatten)]
    site: Site,
}

/// The given objects, then the cluster's.
struct Layers {
    /// The later of two counts. This run's own are added at the end.
    given: Vec<Object>,
    cluster: Option<Snapshot>,
}

impl Layers {
    fn secret(&self, key: &ObjectKey) -> Option<Secret> {
        object::parse(self.get(key).ok()??.as_ref()).ok()
    }

    /// Offline, Calico's API is taken to be the public one unless the files show the other.
    fn serves_offline(&self, kind: Kind) -> Result<(), ReadError> {
        let has_v1 = || self.given.iter().flat_map(|object| &object.types).any(|types| types.api_version == V1);
        if kind.api_version != V1 || has_v1() { Ok(()) } else { Err(ReadError::Unserved) }
    }
}

impl Inputs for Layers {
    fn get(&self, key: &ObjectKey) -> Result<Option<Arc<Object>>, ReadError> {
        match (self.given.iter().rfind(|object| key.is(object)), &self.cluster) {
            (Some(object), _) => Ok(Some(Arc::new(object.clone()))),
            (None, Some(cluster)) => cluster.get(key),
            (None, None) => self.serves_offline(key.kind).map(|()| None),
        }
    }

    fn count_hosts(&self, kind: Kind) -> Result<i64, ReadError> {
        if let Some(cluster) = &self.cluster {
            return cluster.count_hosts(kind);
        }
        let (name, value) = names::HOST_SELECTOR;
        let is_host = |object: &&Object| kind.is_kind_of(object) && label(&object.metadata, name) == Some(value);
        Ok(self.given.iter().filter(is_host).count() as i64)
    }
}

impl Render {
    pub fn objects(&self) -> Result<Vec<Value>> {
        let mut given = Vec::new();
        for path in &self.files {
            given.extend(read(path).with_context(|| format!("cannot read {}", path.display()))?);
        }
        let resource = resource(&given)?;
        serval_cli::block_on(async {
            let cluster = match self.offline {
                true => None,
                false => Some(Snapshot::connect().await.context("without --offline, Typha is read from a cluster")?),
            };
            let mut layers = Layers { given, cluster };
            let plan = self.settle(&resource, &mut layers).await?;
            if resource.logged_flows() != LoggedFlows::Disabled {
                let logging = FlowLogging::for_fleet(resource.logged_flows(), plan.hosts.unwrap_or(0).unsigned_abs());
                note_label("send flow logs", &format!("{}={logging}", FlowLogging::LABEL));
            }
            if resource.denied_connections() == DeniedConnections::Keep {
                note_label(
                    "keep denied connections",
                    &format!("{}={}", DeniedConnections::LABEL, DeniedConnections::Keep),
                );
            }
            // The plan never rewrites the CA, but output without it would have the next apply prune it.
            let ca = layers.secret(&serval_plan::ca_key()).map(|Secret { type_, data, string_data, .. }| {
                serval_plan::ca_key().object(&Secret { type_, data, string_data, ..Default::default() })
            });
            Ok(self.finish(&resource, ca, plan))
        })
    }

    /// Plans again, as if each new key had been stored, until nothing waits for one.
    async fn settle(&self, resource: &ValidSpec, layers: &mut Layers) -> Result<Plan> {
        let mut rounds = 0;
        loop {
            let mut plan = serval_plan::plan(Some(resource), &*layers, &self.site, OffsetDateTime::now_utc());
            // Whether a Gateway accepts the route is known only after this output is applied.
            plan.problems.retain(|problem| problem.reason != ProblemReason::RouteNotAccepted);
            if let Some(cluster) = layers.cluster.as_ref().filter(|_| plan.reading) {
                cluster.fetch().await;
                continue;
            }
            if let Some(problem) = plan.problems.iter().min() {
                let scope = if self.offline { " (--offline sees only the objects in the files)" } else { "" };
                bail!("{}{scope}", problem.message);
            }
            if !plan.storing {
                let has_route =
                    plan.children.iter().any(|c| c.object.is_some() && kinds::TLS_ROUTES.contains(&c.key.kind));
                let wants_route = resource.spec.route.is_some() && resource.mode.has_gateway();
                ensure!(
                    has_route == wants_route,
                    "the TLSRoute CRD is missing: install Gateway API, or unset spec.route"
                );
                return Ok(plan);
            }
            rounds += 1;
            ensure!(rounds < MAX_ROUNDS, "the keys did not settle in {MAX_ROUNDS} rounds");
            for child in plan.children.into_iter().filter(|c| [kinds::SECRET, kinds::CONFIG_MAP].contains(&c.key.kind))
            {
                let Some(object) = child.object else { continue };
                let is_new = child.key.kind == kinds::SECRET
                    && layers.secret(&child.key).and_then(|stored| stored.data)
                        != object::parse::<Secret>(&object)?.data;
                ensure!(
                    !(is_new && self.no_secrets),
                    "{} must be made or renewed: run without --no-secrets",
                    child.key
                );
                layers.given.push(object);
            }
        }
    }

    fn finish(&self, resource: &ValidSpec, ca: Option<Object>, plan: Plan) -> Vec<Value> {
        let replicas = ScalingRule::of(resource).zip(plan.hosts).map(|(rule, hosts)| rule.replicas(hosts));
        let mut objects: Vec<_> =
            ca.into_iter().chain(plan.children.into_iter().filter_map(|child| child.object)).collect();
        objects.retain(|object| !(self.no_secrets && kinds::SECRET.is_kind_of(object)));
        for object in &mut objects {
            object.metadata.labels.get_or_insert_default().insert(names::MANAGED_BY.into(), names::CLI.into());
            if let Some(replicas) = replicas.filter(|_| kinds::DEPLOYMENT.is_kind_of(object)) {
                object.data["spec"]["replicas"] = json!(replicas);
            }
        }
        objects.iter().map(object::to_json).collect()
    }
}

fn read(path: &Path) -> Result<Vec<Object>> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut text = String::new();
    source.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is larger than 64 MiB");
    let typed = |(index, document)| {
        serde_json::from_value(document).with_context(|| format!("its object number {} is malformed", index + 1))
    };
    yaml::parse(&text)?.into_iter().enumerate().map(typed).collect()
}

/// For a setting that reaches hosts as a label of the beacon's account.
fn note_label(effect: &str, label: &str) {
    eprintln!(
        "Note: with no controller, hosts {effect} only after you run: kubectl -n {} label --overwrite serviceaccount {} {label}",
        names::SYSTEM_NAMESPACE,
        names::BEACON,
    );
}

fn resource(given: &[Object]) -> Result<ValidSpec> {
    let found: Vec<_> = given.iter().filter(|object| kinds::NON_CLUSTER_HOST.is_kind_of(object)).collect();
    let [resource] = found[..] else { bail!("expected one NonClusterHost in the files, found {}", found.len()) };
    let checked = valid(resource)?;
    match resource.data.get("spec").and_then(|spec| unknown_field(spec, &json!(checked.spec))) {
        Some(path) => bail!("the NonClusterHost has the unknown field spec{path}"),
        None => Ok(checked),
    }
}

/// The first field of `given` that did not survive parsing. No API server is here to refuse a typo.
fn unknown_field(given: &Value, parsed: &Value) -> Option<String> {
    match given {
        Value::Object(fields) => fields.iter().find_map(|(name, field)| {
            let rest = parsed.get(name).map_or(Some(String::new()), |known| unknown_field(field, known))?;
            Some(format!(".{name}{rest}"))
        }),
        Value::Array(list) => list.iter().zip(parsed.as_array()?).find_map(|(item, known)| unknown_field(item, known)),
        _ => None,
    }
}
