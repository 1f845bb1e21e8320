//! Plans for clusters that exist only in memory.

use std::{collections::HashMap, sync::Arc};

use clap::Parser;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Secret};
use serde_json::{Value, json};
use serval_k8s::{
    kinds::{Kind, ObjectKey},
    object::{self, Object},
};

use super::*;
use crate::pki::{CertificateSubject, Keypair};

const NAMESPACE: &str = "calico-system";

#[derive(Parser)]
struct Settings {
    #[command(flatten)]
    site: Site,
}

/// A cluster with a Typha that has no TLS, and with five hosts.
struct FakeCluster {
    objects: HashMap<ObjectKey, Arc<Object>>,
    unreadable: HashMap<Kind, ReadError>,
    needing_more: Result<HostReasons, ReadError>,
    now: OffsetDateTime,
}

impl Inputs for FakeCluster {
    fn get(&self, key: &ObjectKey) -> Result<Option<Arc<Object>>, ReadError> {
        self.unreadable.get(&key.kind).cloned().map_or(Ok(self.objects.get(key).cloned()), Err)
    }

    fn count_hosts(&self, kind: Kind) -> Result<i64, ReadError> {
        self.unreadable.get(&kind).cloned().map_or(Ok(5), Err)
    }

    fn hosts_needing_more(&self) -> Result<HostReasons, ReadError> {
        self.needing_more.clone()
    }
}

impl FakeCluster {
    fn new() -> Self {
        let mut cluster = Self {
            objects: HashMap::new(),
            unreadable: HashMap::new(),
            needing_more: Ok(HostReasons::new()),
            now: OffsetDateTime::now_utc(),
        };
        cluster.put(kinds::SERVICE, names::TYPHA, json!({"spec": {"ports": [{"name": names::TYPHA, "port": 5474}]}}));
        cluster.put_typha(json!({"containers": [{"name": names::TYPHA}]}));
        cluster
    }

    fn store(&mut self, key: ObjectKey, body: &impl serde::Serialize) {
        self.objects.insert(key.clone(), Arc::new(key.object(body)));
    }

    fn put(&mut self, kind: Kind, name: &str, body: Value) {
        self.store(kind.within(NAMESPACE, name), &body);
    }

    fn put_typha(&mut self, pod: Value) {
        self.put(kinds::DEPLOYMENT, names::TYPHA, json!({"spec": {"template": {"spec": pod}}}));
    }

    /// `spec` needs no endpoint of its own.
    fn plan(&self, spec: &Value) -> Plan {
        let mut spec = spec.clone();
        spec.as_object_mut().unwrap().entry("endpoint").or_insert(json!("https://hosts.example.com"));
        let resource = kinds::NON_CLUSTER_HOST.named(names::RESOURCE).object(&json!({"spec": spec}));
        plan(Some(&ValidSpec::new(&resource).unwrap()), self, &site(), self.now)
    }

    /// Stores each plan, until one waits for no key.
    fn settle(&mut self, spec: &Value) -> Plan {
        for _ in 0..5 {
            let plan = self.plan(spec);
            for child in &plan.children {
                match &child.object {
                    Some(object) => self.objects.insert(child.key.clone(), Arc::new(object.clone())),
                    None => self.objects.remove(&child.key),
                };
            }
            if !plan.storing {
                return plan;
            }
        }
        panic!("the keys did not settle");
    }
}

fn site() -> Site {
    Settings::parse_from(["test", "--typha-namespace", NAMESPACE]).site
}

/// The objects that the plan wants, as `Kind name`, sorted.
fn wanted(plan: &Plan) -> Vec<String> {
    let wanted = plan.children.iter().filter(|child| child.object.is_some());
    let mut names: Vec<_> = wanted.map(|child| format!("{} {}", child.key.kind.name, child.key.name)).collect();
    names.sort();
    names
}

fn child<'a>(plan: &'a Plan, kind: Kind, name: &str) -> Option<&'a Child> {
    plan.children.iter().find(|child| child.key == kind.within(NAMESPACE, name))
}

fn body<'a>(plan: &'a Plan, kind: Kind, name: &str) -> &'a Object {
    let object = child(plan, kind, name).and_then(|child| child.object.as_ref());
    object.unwrap_or_else(|| panic!("{name} is not wanted: {:?}", plan.problems))
}

fn gateway_variable(plan: &Plan, name: &str) -> Option<String> {
    let deployment: Deployment = object::parse(body(plan, kinds::DEPLOYMENT, names::GATEWAY)).unwrap();
    let container = deployment.spec?.template.spec?.containers.remove(0);
    container.env?.into_iter().find(|variable| variable.name == name)?.value
}

fn reasons(plan: &Plan) -> Vec<ProblemReason> {
    plan.problems.iter().map(|problem| problem.reason).collect()
}

#[test]
fn the_gateway_waits_for_its_keys_and_then_the_plan_is_stable() {
    let mut cluster = FakeCluster::new();
    let first = cluster.plan(&json!({}));
    assert!(first.storing && child(&first, kinds::DEPLOYMENT, names::GATEWAY).is_none());

    let settled = cluster.settle(&json!({}));
    assert_eq!(
        wanted(&settled),
        [
            "ConfigMap serval-ca-bundle",
            "ConfigMap serval-directions",
            "Deployment serval",
            "NetworkPolicy default.serval",
            "PodDisruptionBudget serval",
            "Secret serval-key-pair",
            "Secret serval-ticket-secret",
            "Service serval",
            "Service serval-peers",
        ]
    );
    assert_eq!((settled.hosts, reasons(&settled)), (Some(5), vec![]));
    let endpoint = gateway_variable(&settled, "SERVAL_TYPHA_ENDPOINT");
    assert_eq!(endpoint.as_deref(), Some("calico-typha.calico-system.svc.cluster.local:5474"));

    let objects = |plan: Plan| Vec::from_iter(plan.children.into_iter().map(|child| child.object));
    assert_eq!(objects(cluster.plan(&json!({}))), objects(settled));
}

#[test]
fn a_renewed_certificate_rolls_the_pods() {
    let mut cluster = FakeCluster::new();
    let mut deployment_after = |days| {
        cluster.now += time::Duration::days(days);
        body(&cluster.settle(&json!({})), kinds::DEPLOYMENT, names::GATEWAY).clone()
    };
    let first = deployment_after(0);
    assert_eq!(deployment_after(300), first);
    assert_ne!(deployment_after(40), first);
}

#[test]
fn an_input_that_cannot_be_read_leaves_the_deployment_as_it_is() {
    let mut cluster = FakeCluster::new();
    cluster.settle(&json!({}));
    for (error, expected) in
        [(ReadError::Pending, vec![]), (ReadError::Failed("refused".into()), vec![ProblemReason::ResourceReadError])]
    {
        cluster.unreadable.insert(kinds::DEPLOYMENT, error.clone());
        let plan = cluster.plan(&json!({}));
        assert!(child(&plan, kinds::DEPLOYMENT, names::GATEWAY).is_none());
        assert_eq!((plan.reading, reasons(&plan)), (error == ReadError::Pending, expected));
        assert!(wanted(&plan).contains(&"Service serval".to_owned()));
    }

    cluster.unreadable.clear();
    cluster.put_typha(json!({"containers": "none"}));
    let plan = cluster.plan(&json!({}));
    assert!(child(&plan, kinds::DEPLOYMENT, names::GATEWAY).is_none());
    assert!(plan.problems[0].message.starts_with("cannot read Deployment calico-system/calico-typha"));
}

#[test]
fn hosts_that_cannot_be_counted_are_not_zero() {
    let mut cluster = FakeCluster::new();
    let [v1, v3] = kinds::HOST_ENDPOINTS;
    cluster.unreadable.insert(v1, ReadError::Unserved);
    assert_eq!(cluster.plan(&json!({})).hosts, Some(5));
    cluster.unreadable.insert(v3, ReadError::Unserved);
    let plan = cluster.plan(&json!({}));
    assert_eq!((plan.hosts, reasons(&plan)), (None, vec![ProblemReason::ResourceScalingError]));
}

#[test]
fn without_a_resource_everything_goes_but_the_ca_and_the_directions() {
    for spec in [json!({}), json!({"typhaEndpoint": "192.0.2.1:5473"})] {
        let mut cluster = FakeCluster::new();
        let made = cluster.settle(&spec);
        let removal = plan(None, &cluster, &site(), cluster.now);
        assert_eq!(wanted(&removal), [""; 0]);
        let (kept, is_removed) =
            ([ca_key(), directions_key()], |key: &ObjectKey| removal.children.iter().any(|it| it.key == *key));
        assert!(made.children.iter().all(|made| kept.contains(&made.key) || is_removed(&made.key)));
        assert!(!kept.iter().any(is_removed));
    }
}

#[test]
fn typhas_tls_is_read_through_references_and_projected_volumes() {
    let mut cluster = FakeCluster::new();
    let ca = Keypair::new_ca(cluster.now).unwrap();
    let named = |name: &str| CertificateSubject { common_name: Some(name.into()), ..CertificateSubject::default() };
    let server = ca.issue(&named("our-typha"), cluster.now).unwrap();
    cluster.store(kinds::SECRET.within("tigera-operator", names::OPERATOR_CA_SECRET), &ca.to_secret());
    cluster.store(kinds::SECRET.within(NAMESPACE, "keys"), &server.to_secret());
    cluster.put(kinds::CONFIG_MAP, "trust", json!({"data": {"bundle": ca.chain_pem, "client": "our-felix"}}));
    cluster.put(kinds::CONFIG_MAP, "settings", json!({"data": {"SERVERKEYFILE": "/tls/tls.key"}}));
    let sources = json!([
        {"configMap": {"name": "trust", "items": [{"key": "bundle", "path": "ca.pem"}]}},
        {"secret": {"name": "keys"}},
    ]);
    cluster.put_typha(json!({
        "containers": [{"name": "sidecar"}, {
            "name": names::TYPHA,
            "env": [
                {"name": "typha_cafile", "value": "/tls/ca.pem"},
                {"name": "TYPHA_SERVERCERTFILE", "value": "/tls/tls.crt"},
                {"name": "TYPHA_CLIENTCN", "valueFrom": {"configMapKeyRef": {"name": "trust", "key": "client"}}},
            ],
            "envFrom": [{"prefix": "TYPHA_", "configMapRef": {"name": "settings"}}],
            "volumeMounts": [{"name": "tls", "mountPath": "/tls"}],
        }],
        "volumes": [{"name": "tls", "projected": {"sources": sources}}],
    }));

    let plan = cluster.settle(&json!({}));
    assert_eq!(gateway_variable(&plan, "SERVAL_TYPHA_SERVER_NAME").as_deref(), Some("our-typha"));
    assert_eq!(gateway_variable(&plan, "SERVAL_TYPHA_PLAINTEXT"), None);
    let secret: Secret = object::parse(body(&plan, kinds::SECRET, names::TYPHA_CLIENT_SECRET)).unwrap();
    assert!(ca.still_backs(&Keypair::from_secret(&secret, cluster.now).unwrap(), &named("our-felix"), cluster.now));
}

#[test]
fn the_legacy_typha_keeps_unknown_fields_and_none_of_the_clusters_keys() {
    let mut cluster = FakeCluster::new();
    cluster.put_typha(json!({
        "novel": 1,
        "hostNetwork": true,
        "initContainers": [
            {"name": "provisioner", "volumeMounts": [{"name": "keys", "mountPath": "/out"}]},
            {"name": "other", "novel": 2},
        ],
        "containers": [{
            "name": names::TYPHA,
            "novel": 3,
            "env": [{"name": "TYPHA_SERVERKEYFILE", "value": "/keys/tls.key"}, {"name": "A", "valueFrom": {"novel": 4}}],
            "volumeMounts": [{"name": "keys", "mountPath": "/keys"}],
        }],
        "volumes": [{"name": "keys", "emptyDir": {}}, {"name": "other", "novel": {}}],
    }));
    let plan = cluster.settle(&json!({"typhaEndpoint": "192.0.2.1:5473", "resources": {"limits": {"cpu": 2}}}));
    let pod = &body(&plan, kinds::DEPLOYMENT, names::LEGACY).data["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    assert_eq!(pod["novel"], 1);
    assert_eq!(pod["initContainers"], json!([{"name": "other", "novel": 2}]));
    assert_eq!(pod["volumes"][0], json!({"name": "other", "novel": {}}));
    assert_eq!(container["novel"], 3);
    assert_eq!(container["env"][0], json!({"name": "A", "valueFrom": {"novel": 4}}));
    assert_eq!(container["resources"], json!({"limits": {"cpu": "2"}}));
    assert!(!pod.to_string().contains("keys") && pod.get("hostNetwork").is_none(), "{pod}");
    assert!(plan.signs);
    assert!(child(&plan, kinds::DEPLOYMENT, names::GATEWAY).unwrap().object.is_none());
}

#[test]
fn the_policy_opens_the_narrowest_way_to_the_log_receiver() {
    for (url, destination) in [
        ("http://192.0.2.1:81", json!({"nets": ["192.0.2.1/32"], "ports": [81]})),
        ("https://[2001:db8::1]", json!({"nets": ["2001:db8::1/128"], "ports": [443]})),
        ("http://in.logs.svc.cluster.local", json!({"services": {"namespace": "logs", "name": "in"}})),
        ("http://in", json!({"services": {"namespace": NAMESPACE, "name": "in"}})),
        ("http://logs.example.com", json!({"ports": [80]})),
    ] {
        let plan = FakeCluster::new().plan(&json!({"logReceiver": {"url": url}}));
        let egress = body(&plan, kinds::POLICIES[0], "default.serval").data["spec"]["egress"].as_array().unwrap();
        assert_eq!(egress.last(), Some(&json!({"action": "Allow", "protocol": "TCP", "destination": destination})));
    }
}

#[test]
fn flow_logs_with_nowhere_to_go_are_a_problem_that_stops_nothing() {
    let receiver = json!({"url": "http://logs"});
    for (spec, flows, is_unmet) in [
        (json!({}), "Disabled", false),
        (json!({"flowLogs": "Disabled"}), "Disabled", false),
        (json!({"flowLogs": "Denied"}), "Denied", true),
        (json!({"flowLogs": "All", "logReceiver": receiver}), "All", false),
        (json!({"flowLogs": "All", "logReceiver": receiver, "typhaEndpoint": "typha:5473"}), "All", true),
    ] {
        let plan = FakeCluster::new().settle(&spec);
        assert_eq!(plan.logged_flows.unwrap().to_string(), flows);
        assert_eq!(reasons(&plan).contains(&ProblemReason::FlowLogsUndeliverable), is_unmet, "{spec}");
        assert!(wanted(&plan).iter().any(|child| child.starts_with("Deployment")), "{spec}");
    }
}

#[test]
fn a_policy_goes_in_calicos_tier_and_through_its_api_server() {
    let mut cluster = FakeCluster::new();
    let [stored_as, public] = kinds::POLICIES;
    cluster.store(kinds::TIERS[0].named("calico-system"), &json!({}));
    cluster.store(kinds::API_SERVICE.named("v3.projectcalico.org"), &json!({"spec": {"service": {"name": "api"}}}));
    let plan = cluster.plan(&json!({}));
    assert_eq!(child(&plan, stored_as, "calico-system.serval").unwrap().write_as, public);
    assert!(child(&plan, stored_as, "default.serval").unwrap().object.is_none());
}

#[test]
fn a_route_is_accepted_only_by_a_current_report_of_its_gateway() {
    let mut cluster = FakeCluster::new();
    let verdict = |cluster: &FakeCluster| {
        let plan = cluster.plan(&json!({"route": {"parentRefs": [{"name": "edge"}]}}));
        plan.conditions.into_iter().find(|condition| condition.r#type == "RouteAccepted").unwrap().reason
    };
    assert_eq!(verdict(&cluster), "GatewayNotFound");
    cluster.put(kinds::GATEWAY, "edge", json!({"spec": {"listeners": [{"name": "http"}]}}));
    assert_eq!(verdict(&cluster), "NoPassthroughListener");
    cluster.put(kinds::GATEWAY, "edge", json!({"spec": {"listeners": [{"tls": {"mode": "Passthrough"}}]}}));

    for (parent, generation, status, expected) in [
        ("edge", 2, "True", "Accepted"),
        ("edge", 2, "False", "Theirs"),
        ("edge", 1, "True", "Pending"),
        ("another", 2, "True", "Pending"),
    ] {
        let condition = json!({
            "type": "Accepted",
            "status": status,
            "reason": "Theirs",
            "observedGeneration": generation,
            "lastTransitionTime": "2026-01-01T00:00:00Z",
        });
        let parents = json!([{"parentRef": {"name": parent}, "conditions": [condition]}]);
        let route = json!({"metadata": {"generation": 2}, "status": {"parents": parents}});
        cluster.put(kinds::TLS_ROUTES[0], names::GATEWAY, route);
        assert_eq!(verdict(&cluster), expected, "{parent} {generation} {status}");
    }
}

#[test]
fn a_resource_with_no_scope_gets_host() {
    let scope = |spec| gateway_variable(&FakeCluster::new().settle(&spec), "SERVAL_SCOPE");
    let scopes = [json!({}), json!({"scope": "Host"}), json!({"scope": "Cluster"})].map(|spec| scope(spec).unwrap());
    assert_eq!(scopes, ["host", "host", "cluster"]);
}

#[test]
fn replicas_move_to_scopes_only_once_no_host_would_lose_and_never_back() {
    let mut cluster = FakeCluster::new();
    let scope = |plan: &Plan| gateway_variable(plan, "SERVAL_SCOPE").unwrap();
    cluster.settle(&json!({"scope": "Cluster"}));
    cluster.needing_more = Err(ReadError::Pending);
    let waiting = cluster.plan(&json!({}));
    assert!(waiting.moves_to_scopes && child(&waiting, kinds::DEPLOYMENT, names::GATEWAY).is_none());

    cluster.needing_more = Ok([("a".into(), "uses BPF"), ("b".into(), "runs BGP")].into());
    assert_eq!(scope(&cluster.plan(&json!({"scope": "Host"}))), "host");
    let held = cluster.settle(&json!({"unscopedHosts": ["a"]}));
    assert_eq!((scope(&held), reasons(&held)), ("cluster".into(), vec![ProblemReason::HostsNeedWholeStream]));
    assert!(held.problems[0].message.contains("(b runs BGP)"), "{:?}", held.problems);

    let moved = cluster.settle(&json!({"unscopedHosts": ["a", "b"]}));
    assert_eq!((scope(&moved), reasons(&moved)), ("host".into(), vec![]));
    assert_eq!(gateway_variable(&moved, "SERVAL_UNSCOPED_HOSTS").unwrap(), "a,b");
    let later = cluster.settle(&json!({}));
    assert_eq!((scope(&later), later.moves_to_scopes), ("host".into(), false));
}

#[test]
fn a_former_endpoint_stays_in_the_certificate_and_the_route() {
    let mut cluster = FakeCluster::new();
    let mut spec =
        json!({"additionalNames": ["2001:DB8::1", "extra.example"], "route": {"parentRefs": [{"name": "edge"}]}});
    cluster.settle(&spec);
    spec["endpoint"] = json!("https://new.example:8443");
    let plan = cluster.settle(&spec);
    let pair =
        Keypair::from_secret(&object::parse(body(&plan, kinds::SECRET, names::SERVING_SECRET)).unwrap(), cluster.now);
    assert_eq!(
        pair.unwrap().chain.identity().hosts[4..],
        ["new.example", "2001:db8::1", "extra.example", "hosts.example.com"]
    );
    let route = body(&plan, kinds::TLS_ROUTES[0], names::GATEWAY);
    assert_eq!(route.data["spec"]["hostnames"], json!(["new.example", "extra.example", "hosts.example.com"]));

    for number in 0..8 {
        let plan = cluster.settle(&json!({"endpoint": format!("https://name-{number}.example")}));
        assert_eq!(reasons(&plan), Vec::from_iter((number == 7).then_some(ProblemReason::ResourceValidationError)));
    }
}

#[test]
fn a_ca_that_vanishes_is_a_problem_and_is_not_made_again() {
    let mut cluster = FakeCluster::new();
    cluster.settle(&json!({}));
    cluster.objects.remove(&ca_key());
    let plan = cluster.settle(&json!({}));
    assert!(plan.problems[0].message.contains("it has vanished") && !cluster.objects.contains_key(&ca_key()));
    assert!(child(&plan, kinds::DEPLOYMENT, names::GATEWAY).is_none());
    cluster.objects.remove(&kinds::CONFIG_MAP.within(NAMESPACE, names::CA_BUNDLE));
    assert_eq!(reasons(&cluster.settle(&json!({}))), []);
}

#[test]
fn the_balancers_settings_reach_the_service_and_the_gateway() {
    let ranges = ["10.0.0.0/8", "2001:db8::/32"];
    let service = json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "loadBalancerSourceRanges": ranges});
    let plan = FakeCluster::new().settle(&json!({"service": service, "trustedProxies": {"proxyProtocol": ranges}}));
    let rendered = &body(&plan, kinds::SERVICE, names::GATEWAY).data["spec"];
    assert!(service.as_object().unwrap().iter().all(|(field, value)| rendered[field] == *value), "{rendered}");
    let variables =
        ["SERVAL_PROXY_PROTOCOL_FROM", "SERVAL_FORWARDED_FOR_FROM"].map(|name| gateway_variable(&plan, name));
    assert_eq!(variables, [Some(ranges.join(",")), None]);
}

#[test]
fn openshift_can_assign_the_user_and_its_dns_is_reached() {
    let plan = FakeCluster::new().settle(&json!({}));
    let pod = &body(&plan, kinds::DEPLOYMENT, names::GATEWAY).data["spec"]["template"]["spec"];
    assert!(pod["containers"][0]["securityContext"]["runAsNonRoot"] == true && !pod.to_string().contains("runAsUser"));
    let egress = body(&plan, kinds::POLICIES[0], "default.serval").data["spec"]["egress"].as_array().unwrap();
    let dns = json!({"namespaceSelector": "projectcalico.org/name == 'openshift-dns'", "ports": [5353]});
    let protocols = egress.iter().filter(|rule| rule["destination"] == dns).map(|rule| &rule["protocol"]);
    assert_eq!(Vec::from_iter(protocols), ["UDP", "TCP"]);
}

#[test]
fn the_plan_moves_to_calicos_v3_crds_when_they_are_unlocked() {
    let mut cluster = FakeCluster::new();
    cluster.store(kinds::API_SERVICE.named("v3.projectcalico.org"), &json!({"spec": {}}));
    for (locks, group) in [([true, false], 0), ([false, false], 0), ([false, true], 1)] {
        for (kind, is_ready) in kinds::CLUSTER_INFORMATIONS.into_iter().zip(locks) {
            cluster.store(kind.named("default"), &json!({"spec": {"datastoreReady": is_ready}}));
        }
        let plan = cluster.plan(&json!({}));
        assert_eq!(kinds::written(plan.calico.unwrap(), kinds::HOST_ENDPOINTS), kinds::HOST_ENDPOINTS[group]);
        assert_eq!(child(&plan, kinds::POLICIES[group], "default.serval").unwrap().write_as, kinds::POLICIES[group]);
    }
}
