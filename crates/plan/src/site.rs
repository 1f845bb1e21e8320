//! The settings that describe one install. The controller, `manifests` and `render` share them.

use crate::address::is_dns_name;

/// What `scripts/image` builds when it is given no name.
const LOCAL_IMAGE: &str = concat!("localhost/serval:", env!("CARGO_PKG_VERSION"));

#[derive(Debug, Clone, clap::Args)]
pub struct Site {
    /// The image of the controller and the gateway.
    #[arg(long, env = "SERVAL_IMAGE", default_value = LOCAL_IMAGE, value_parser = image)]
    pub image: String,

    /// Secrets for pulling that image, separated by commas. Each must exist in serval-system and in Typha's namespace.
    #[arg(long, env = "SERVAL_IMAGE_PULL_SECRETS", value_delimiter = ',', value_parser = name)]
    pub image_pull_secrets: Vec<String>,

    /// Where Typha runs, and so the gateway: calico-system under the operator, kube-system by manifest or kubespray.
    #[arg(long, env = "SERVAL_TYPHA_NAMESPACE", default_value = "calico-system", value_parser = name)]
    pub typha_namespace: String,

    /// Where the Tigera operator runs. Unused when Typha is in kube-system.
    #[arg(long, env = "SERVAL_OPERATOR_NAMESPACE", default_value = "tigera-operator", value_parser = name)]
    operator_namespace: String,

    /// The cluster's DNS domain [default: in a pod, the one in /etc/resolv.conf; else cluster.local]
    #[arg(long, env = "SERVAL_CLUSTER_DOMAIN", value_parser = name)]
    pub cluster_domain: Option<String>,
}

impl Site {
    /// `None` for the installs that have no operator.
    pub fn operator_namespace(&self) -> Option<&str> {
        Some(&*self.operator_namespace).filter(|name| self.typha_namespace != "kube-system" && !name.is_empty())
    }

    /// Makes it an install that has no operator, wherever Typha runs.
    pub fn drop_operator(&mut self) {
        self.operator_namespace.clear();
    }

    /// The full DNS name of a Service in Typha's namespace.
    pub fn service_host(&self, service: &str) -> String {
        format!("{service}.{}.svc.{}", self.typha_namespace, self.domain())
    }

    pub fn domain(&self) -> &str {
        self.cluster_domain.as_deref().unwrap_or("cluster.local")
    }

    /// Takes the domain, unless it is set, from the search path that the kubelet gives a pod.
    pub fn detect_domain(&mut self, resolv_conf: &str) {
        let mut searched =
            resolv_conf.lines().filter_map(|line| line.strip_prefix("search")).flat_map(str::split_whitespace);
        let found = searched.find_map(|domain| domain.strip_prefix("svc.")).map(|domain| domain.trim_end_matches('.'));
        self.cluster_domain = self.cluster_domain.take().or(found.and_then(|domain| name(domain).ok()));
    }
}

pub fn name(value: &str) -> Result<String, &'static str> {
    is_dns_name(value).then(|| value.to_owned()).ok_or("expected lower-case letters, digits, '-' and '.'")
}

fn image(value: &str) -> Result<String, &'static str> {
    let plausible = !value.is_empty() && value.bytes().all(|b| b.is_ascii_graphic()) && !value.contains("://");
    plausible.then(|| value.to_owned()).ok_or("expected REGISTRY/NAME:TAG or REGISTRY/NAME@DIGEST")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    #[derive(Parser)]
    struct SiteFlags {
        #[command(flatten)]
        site: super::Site,
    }

    #[test]
    fn the_domain_comes_from_the_flag_then_the_search_path() {
        let pod = "nameserver 10.96.0.10\nsearch serval-system.svc.k8s.example svc.k8s.example k8s.example\n";
        for (flags, resolv_conf, expected) in [
            (&["test"][..], pod, "k8s.example"),
            (&["test"], "search example.com", "cluster.local"),
            (&["test", "--cluster-domain=mine"], pod, "mine"),
        ] {
            let mut site = SiteFlags::parse_from(flags).site;
            site.detect_domain(resolv_conf);
            assert_eq!(site.domain(), expected);
        }
    }
}
