//! The parts of a Deployment and its Service that several workloads share.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment},
        core::v1::{
            Capabilities, ContainerPort, EnvVar, HTTPGetAction, LocalObjectReference, PodSpec, PodTemplateSpec, Probe,
            ResourceRequirements, SeccompProfile, SecurityContext, Service, ServicePort, ServiceSpec, Toleration,
        },
    },
    apimachinery::pkg::{
        api::resource::Quantity,
        apis::meta::v1::{LabelSelector, ObjectMeta},
        util::intstr::IntOrString,
    },
};
use serval_k8s::object::text_map;

use crate::{
    names,
    resource::{self, Amounts, NonClusterHostSpec, Resources},
};

/// The time that a replica has to shed its hosts.
pub const GRACE_SECONDS: i64 = 300;
/// The label of a node that gives its operating system, and the one that our image needs.
pub const LINUX: (&str, &str) = ("kubernetes.io/os", "linux");

/// The labels of every object that belongs to `app`.
pub fn metadata(app: &str) -> ObjectMeta {
    let labels = text_map([("k8s-app", app), ("app.kubernetes.io/name", app), ("app.kubernetes.io/part-of", "serval")]);
    ObjectMeta { labels, ..Default::default() }
}

pub fn selector(app: &str) -> LabelSelector {
    LabelSelector { match_labels: text_map([("k8s-app", app)]), match_expressions: None }
}

/// The number of replicas is never in here: the autoscaler or the user owns it, and a new render must not reset it.
pub fn deployment(app: &str, max_unavailable: i32, annotations: BTreeMap<String, String>, pod: PodSpec) -> Deployment {
    // With every new replica up before an old one sheds, a host moves once in a rollout.
    let rolling_update = RollingUpdateDeployment {
        max_unavailable: Some(IntOrString::Int(max_unavailable)),
        max_surge: Some(IntOrString::String("100%".into())),
    };
    let spec = DeploymentSpec {
        selector: selector(app),
        revision_history_limit: Some(2),
        strategy: Some(DeploymentStrategy {
            type_: Some("RollingUpdate".into()),
            rolling_update: Some(rolling_update),
        }),
        template: PodTemplateSpec {
            metadata: Some(ObjectMeta { annotations: Some(annotations), ..metadata(app) }),
            spec: Some(pod),
        },
        ..Default::default()
    };
    Deployment { metadata: metadata(app), spec: Some(spec), status: None }
}

pub(super) fn service(app: &str, spec: &NonClusterHostSpec, port_name: &str, port: u16, target_port: u16) -> Service {
    let wanted = spec.service.clone().unwrap_or_default();
    let port = ServicePort { target_port: Some(IntOrString::Int(target_port.into())), ..service_port(port_name, port) };
    let spec = ServiceSpec {
        type_: Some(format!("{:?}", wanted.r#type.unwrap_or_default())),
        selector: selector(app).match_labels,
        ports: Some(vec![port]),
        external_traffic_policy: wanted.external_traffic_policy.map(|policy| format!("{policy:?}")),
        load_balancer_source_ranges: wanted.load_balancer_source_ranges,
        ..Default::default()
    };
    Service {
        metadata: ObjectMeta { annotations: wanted.annotations, ..metadata(app) },
        spec: Some(spec),
        status: None,
    }
}

pub(super) fn service_port(name: &str, port: u16) -> ServicePort {
    ServicePort { name: Some(name.into()), port: port.into(), protocol: Some("TCP".into()), ..Default::default() }
}

pub fn container_port(name: &str, port: u16) -> ContainerPort {
    ContainerPort {
        name: Some(name.into()),
        container_port: port.into(),
        protocol: Some("TCP".into()),
        ..Default::default()
    }
}

pub fn variable(name: &str, value: impl ToString) -> EnvVar {
    EnvVar { name: name.into(), value: Some(value.to_string()), value_from: None }
}

pub fn probe(path: &str, port: u16, period_seconds: i32) -> Probe {
    let request = HTTPGetAction { path: Some(path.into()), port: IntOrString::Int(port.into()), ..Default::default() };
    Probe {
        http_get: Some(request),
        period_seconds: Some(period_seconds),
        timeout_seconds: Some(5),
        ..Default::default()
    }
}

pub fn scrape_annotations() -> BTreeMap<String, String> {
    let port = names::HEALTH_PORT.to_string();
    text_map([("prometheus.io/scrape", "true"), ("prometheus.io/port", &port), ("prometheus.io/path", "/metrics")])
        .unwrap_or_default()
}

/// Requests, and no limits.
pub fn requests(cpu: &str, memory: &str) -> ResourceRequirements {
    let requests = [("cpu", cpu), ("memory", memory)].map(|(name, amount)| (name.into(), Quantity(amount.into())));
    ResourceRequirements { requests: Some(requests.into()), ..Default::default() }
}

pub(super) fn resources(wanted: &Resources) -> ResourceRequirements {
    let quantity = |amount: &IntOrString| match amount {
        IntOrString::Int(number) => Quantity(number.to_string()),
        IntOrString::String(text) => Quantity(text.clone()),
    };
    let by_name = |Amounts { cpu, memory }: &Amounts| {
        let given = [("cpu", cpu), ("memory", memory)].into_iter();
        given.filter_map(|(name, amount)| Some((name.to_owned(), quantity(amount.as_ref()?)))).collect()
    };
    ResourceRequirements {
        requests: wanted.requests.as_ref().map(by_name),
        limits: wanted.limits.as_ref().map(by_name),
        ..Default::default()
    }
}

/// Meets the `restricted` Pod Security Standard, unless the profile is Unconfined. It leaves the user to the
/// image, since OpenShift assigns one and refuses a pod that asks for another.
pub fn security_context(seccomp: resource::SeccompProfile) -> SecurityContext {
    let profile =
        SeccompProfile { type_: format!("{:?}", seccomp.r#type), localhost_profile: seccomp.localhost_profile };
    SecurityContext {
        run_as_non_root: Some(true),
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities { drop: Some(vec!["ALL".into()]), add: None }),
        seccomp_profile: Some(profile),
        ..Default::default()
    }
}

/// Tolerates the taint with this key and effect. `None` is any.
pub fn toleration(key: Option<&str>, effect: Option<&str>) -> Toleration {
    Toleration {
        key: key.map(str::to_owned),
        operator: Some("Exists".into()),
        effect: effect.map(str::to_owned),
        ..Default::default()
    }
}

pub fn control_plane_tolerations() -> Vec<Toleration> {
    vec![
        toleration(Some("node-role.kubernetes.io/control-plane"), Some("NoSchedule")),
        toleration(Some("node-role.kubernetes.io/master"), Some("NoSchedule")),
        toleration(Some("CriticalAddonsOnly"), None),
    ]
}

pub fn pull_secrets<'a>(secrets: impl IntoIterator<Item = &'a String>) -> Option<Vec<LocalObjectReference>> {
    let unique: BTreeSet<_> = secrets.into_iter().cloned().collect();
    (!unique.is_empty()).then(|| unique.into_iter().map(|name| LocalObjectReference { name }).collect())
}
