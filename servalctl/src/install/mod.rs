//! `servalctl manifests`: everything that is applied once, before any NonClusterHost.

mod admission;
pub(crate) mod chart;
mod groups;
mod rbac;
pub mod seccomp;

use k8s_openapi::{
    api::core::v1::{Container, ContainerPort, PodSpec, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{CustomResourceExt, api::ObjectMeta};
use serde_json::Value;
use serval_k8s::{
    kinds,
    object::{self, MetadataOnly, Object, text_map},
};
use serval_plan::{
    names::{self, CONTROLLER},
    resource::{NonClusterHost, SeccompProfile},
    site::Site,
    workload,
};

#[derive(Debug, clap::Args)]
pub struct Install {
    #[command(flatten)]
    site: Site,

    /// Let the gateway act as any user, group or service account, and not only as those of serval-hosts.
    #[arg(long, env = "SERVAL_IMPERSONATE_ANYONE")]
    impersonate_anyone: bool,

    /// Leave out the controller and its rights, for use with `servalctl render`.
    #[arg(long, env = "SERVAL_NO_CONTROLLER")]
    no_controller: bool,

    /// Let machines enroll themselves through groups. The controller can then make hosts and HostEndpoints.
    #[arg(long, env = "SERVAL_HOST_GROUPS")]
    host_groups: bool,
}

impl Install {
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            !(self.host_groups && self.no_controller),
            "--host-groups needs the controller, which answers the machines"
        );
        Ok(())
    }

    pub fn objects(&self) -> Vec<Value> {
        // Typha's namespace is never declared: deleting the install would take Calico with it.
        let mut objects = vec![namespace(names::SYSTEM_NAMESPACE), namespace(names::HOSTS_NAMESPACE)];
        objects.push(object::untyped(&NonClusterHost::crd()));
        objects.extend(admission::objects());
        objects.extend(rbac::host());
        objects.extend(rbac::gateway(&self.site, self.impersonate_anyone));
        objects.extend(rbac::viewer());
        if !self.no_controller {
            objects.extend(rbac::controller(&self.site));
            objects.push(controller(&self.site));
            if self.host_groups {
                objects.push(namespace(names::GROUPS_NAMESPACE));
                objects.extend(groups::objects());
            }
        }
        for object in &mut objects {
            object.metadata.labels.get_or_insert_default().insert("app.kubernetes.io/part-of".into(), "serval".into());
        }
        objects.iter().map(object::to_json).collect()
    }
}

fn namespace(name: &str) -> Object {
    let labels = text_map([("pod-security.kubernetes.io/enforce", "restricted")]);
    kinds::NAMESPACE.named(name).object(&MetadataOnly { metadata: ObjectMeta { labels, ..Default::default() } })
}

fn controller(site: &Site) -> Object {
    let pull_secrets = Some(site.image_pull_secrets.join(",")).filter(|list| !list.is_empty());
    let settings = [
        ("SERVAL_IMAGE", Some(site.image.as_str())),
        ("SERVAL_TYPHA_NAMESPACE", Some(site.typha_namespace.as_str())),
        ("SERVAL_OPERATOR_NAMESPACE", site.operator_namespace()),
        ("SERVAL_IMAGE_PULL_SECRETS", pull_secrets.as_deref()),
        ("SERVAL_CLUSTER_DOMAIN", site.cluster_domain.as_deref()),
    ];
    let limits = [("memory".to_owned(), Quantity("256Mi".into()))];
    let container = Container {
        name: CONTROLLER.into(),
        image: Some(site.image.clone()),
        command: Some(vec!["/usr/bin/serval-controller".into()]),
        env: Some(settings.into_iter().filter_map(|(name, value)| Some(workload::variable(name, value?))).collect()),
        ports: Some(vec![ContainerPort { protocol: None, ..workload::container_port("health", names::HEALTH_PORT) }]),
        readiness_probe: Some(workload::probe("/readiness", names::HEALTH_PORT, 10)),
        liveness_probe: Some(workload::probe("/liveness", names::HEALTH_PORT, 20)),
        resources: Some(ResourceRequirements { limits: Some(limits.into()), ..workload::requests("10m", "64Mi") }),
        security_context: Some(workload::security_context(SeccompProfile::default())),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        ..Default::default()
    };
    let pod = PodSpec {
        service_account_name: Some(CONTROLLER.into()),
        enable_service_links: Some(false),
        node_selector: text_map([workload::LINUX]),
        tolerations: Some(workload::control_plane_tolerations()),
        image_pull_secrets: workload::pull_secrets(&site.image_pull_secrets),
        containers: vec![container],
        ..Default::default()
    };
    let deployment = workload::deployment(CONTROLLER, 0, workload::scrape_annotations(), pod);
    kinds::DEPLOYMENT.within(names::SYSTEM_NAMESPACE, CONTROLLER).object(&deployment)
}
