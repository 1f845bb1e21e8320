//! `servalctl manifests`: everything that is applied once, before any NonClusterHost.

mod rbac;
pub mod seccomp;

use kube::CustomResourceExt;
use serde_json::{Value, json};
use serval_k8s::kinds::{self, Kind};
use serval_plan::{
    names::{self, CONTROLLER},
    resource::{NonClusterHost, SeccompProfile},
    site::Site,
    workload::{self, Wiring},
};

const NAMESPACE: Kind = Kind { api_version: "v1", name: "Namespace", plural: "namespaces" };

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
}

impl Install {
    pub fn objects(&self) -> Vec<Value> {
        // Typha's namespace is never declared: deleting the install would take Calico with it.
        let namespace = |name| {
            NAMESPACE
                .named(name)
                .object(json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}))
        };
        let mut objects = vec![namespace(names::SYSTEM_NAMESPACE), namespace(names::HOSTS_NAMESPACE)];
        objects.push(json!(NonClusterHost::crd()));
        objects.extend(rbac::host());
        objects.extend(rbac::gateway(&self.site, self.impersonate_anyone));
        objects.extend(rbac::viewer());
        if !self.no_controller {
            objects.extend(rbac::controller(&self.site));
            objects.push(controller(&self.site));
        }
        for object in &mut objects {
            object["metadata"]["labels"]["app.kubernetes.io/part-of"] = json!("serval");
        }
        objects
    }
}

fn controller(site: &Site) -> Value {
    let mut wiring = Wiring::default();
    wiring.set("SERVAL_IMAGE", &site.image);
    wiring.set("SERVAL_TYPHA_NAMESPACE", &site.typha_namespace);
    let pull_secrets = Some(site.image_pull_secrets.join(",")).filter(|list| !list.is_empty());
    for (name, value) in [
        ("SERVAL_OPERATOR_NAMESPACE", site.operator_namespace()),
        ("SERVAL_IMAGE_PULL_SECRETS", pull_secrets.as_deref()),
        ("SERVAL_CLUSTER_DOMAIN", site.cluster_domain.as_deref()),
    ] {
        if let Some(value) = value {
            wiring.set(name, value);
        }
    }
    let pod = json!({
        "serviceAccountName": CONTROLLER,
        "enableServiceLinks": false,
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "tolerations": workload::control_plane_tolerations(),
        "imagePullSecrets": workload::pull_secrets(site.image_pull_secrets.iter().map(String::as_str)),
        "containers": [{
            "name": CONTROLLER,
            "image": site.image,
            "command": ["/usr/bin/serval-controller"],
            "env": wiring.env,
            "ports": [{"name": "health", "containerPort": names::HEALTH_PORT}],
            "readinessProbe": workload::probe("/readiness", names::HEALTH_PORT, 10),
            "livenessProbe": workload::probe("/liveness", names::HEALTH_PORT, 20),
            "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"memory": "256Mi"}},
            "securityContext": workload::security_context(&SeccompProfile::default()),
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }],
    });
    let body = workload::deployment(CONTROLLER, 0, workload::scrape_annotations(), pod);
    kinds::DEPLOYMENT.within(names::SYSTEM_NAMESPACE, CONTROLLER).object(body)
}
