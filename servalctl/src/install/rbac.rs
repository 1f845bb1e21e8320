//! The identities and their rights. All of it is static, so the controller needs no right to grant any.

use k8s_openapi::api::rbac::v1::{PolicyRule, Role, RoleBinding, RoleRef, Subject};
use serval_calico::api::{V1_GROUP, V3_GROUP};
use serval_enrollment::{
    Directions,
    certificate::{CLIENT_NAME, SIGNER},
};
use serval_fleet::{inventory, tokens};
use serval_k8s::{
    kinds::{self, Kind},
    object::{MetadataOnly, Object},
};
use serval_plan::{
    names::{self, CONTROLLER, GATEWAY, HOST_IDENTITY, HOSTS_NAMESPACE, SYSTEM_NAMESPACE},
    resource::OWN_SECRETS,
    site::Site,
};

const RBAC: &str = "rbac.authorization.k8s.io";
pub(super) const CALICO: &[&str] = &[V1_GROUP, V3_GROUP];
pub(super) const READ: &[&str] = &["get", "list", "watch"];
/// A server-side apply that creates is checked against the object's name, so even `create` can be limited by name.
const APPLY: &[&str] = &["get", "list", "watch", "create", "patch", "delete"];
/// The extras of a service account's token that the gateway passes on.
const EXTRAS: [&str; 5] = ["credential-id", "pod-name", "pod-uid", "node-name", "node-uid"];

fn owned(words: &[impl AsRef<str>]) -> Vec<String> {
    words.iter().map(|word| word.as_ref().to_owned()).collect()
}

pub(super) fn rule(groups: &[&str], resources: &[&str], verbs: &[&str]) -> PolicyRule {
    PolicyRule {
        api_groups: Some(owned(groups)),
        resources: Some(owned(resources)),
        verbs: owned(verbs),
        ..Default::default()
    }
}

fn only(rule: PolicyRule, names: &[impl AsRef<str>]) -> PolicyRule {
    PolicyRule { resource_names: Some(owned(names)), ..rule }
}

pub(super) fn on(kind: Kind, verbs: &[&str]) -> PolicyRule {
    rule(&[kind.group()], &[kind.plural], verbs)
}

/// A service account, and for each of `grants` a role with its name: in one namespace, or in the whole cluster.
fn identity(namespace: &str, name: &str, grants: Vec<(Option<&str>, Vec<PolicyRule>)>) -> Vec<Object> {
    let mut objects = vec![kinds::SERVICE_ACCOUNT.within(namespace, name).object(&MetadataOnly::default())];
    objects.extend(grants.into_iter().flat_map(|(within, rules)| grant(account(namespace, name), name, within, rules)));
    objects
}

pub(super) fn account(namespace: &str, name: &str) -> Subject {
    let kind = kinds::SERVICE_ACCOUNT.name.into();
    Subject { api_group: None, kind, namespace: Some(namespace.into()), name: name.into() }
}

/// One binding can serve all the accounts of a namespace. The API server reads every ClusterRoleBinding for each request.
pub(super) fn accounts_of(namespace: &str) -> Subject {
    let name = format!("system:serviceaccounts:{namespace}");
    Subject { api_group: Some(RBAC.into()), kind: "Group".into(), name, namespace: None }
}

/// A role and its binding, both called `name`, in one namespace or in the whole cluster.
pub(super) fn grant(subject: Subject, name: &str, namespace: Option<&str>, rules: Vec<PolicyRule>) -> [Object; 2] {
    let (role, binding) = match namespace {
        Some(_) => (kinds::ROLE, kinds::ROLE_BINDING),
        None => (kinds::CLUSTER_ROLE, kinds::CLUSTER_ROLE_BINDING),
    };
    let key = |kind: Kind| namespace.map_or(kind.named(name), |namespace| kind.within(namespace, name));
    // The cluster's kinds have the same fields as a namespace's.
    let role_ref = RoleRef { api_group: RBAC.into(), kind: role.name.into(), name: name.into() };
    [
        key(role).object(&Role { rules: Some(rules), ..Default::default() }),
        key(binding).object(&RoleBinding { role_ref, subjects: Some(vec![subject]), ..Default::default() }),
    ]
}

/// A host writes no HostEndpoint, not even its own: its labels are its access to the rest of the fleet.
pub fn host() -> Vec<Object> {
    let everywhere = vec![
        // What Felix reads before it turns to Typha.
        only(rule(CALICO, &["clusterinformations"], &["get"]), &["default"]),
        rule(CALICO, &["felixconfigurations"], &["get", "list"]),
        rule(CALICO, &["ippools"], &["list"]),
        rule(&[""], &["nodes"], &["get"]),
        rule(&["operator.tigera.io"], &["nonclusterhosts/tunnel"], &["get"]),
        rule(&["linseed.tigera.io"], &["flowlogs", "dnslogs", "policyactivity"], &["create"]),
        rule(&["certificates.k8s.io"], &["certificatesigningrequests"], &["create", "watch"]),
        only(rule(&[names::CERTIFICATE_RIGHT.0], &[names::CERTIFICATE_RIGHT.1], &["create"]), &[CLIENT_NAME]),
    ];
    let own_tokens = only(rule(&[""], &["serviceaccounts/token"], &["create"]), &[HOST_IDENTITY]);
    // Never `list` or `watch`: an envelope's name is the right to it.
    let envelopes = on(kinds::CONFIG_MAP, &["get", "delete"]);
    let directions = only(on(kinds::CONFIG_MAP, &["get"]), &[Directions::NAME]);
    let hosts = accounts_of(HOSTS_NAMESPACE);
    let mut objects = identity(HOSTS_NAMESPACE, HOST_IDENTITY, Vec::new());
    objects.extend(grant(hosts.clone(), HOST_IDENTITY, None, everywhere));
    objects.extend(grant(hosts.clone(), Directions::NAME, Some(SYSTEM_NAMESPACE), vec![directions]));
    objects.extend(grant(hosts, "serval-envelopes", Some(HOSTS_NAMESPACE), vec![envelopes]));
    objects.extend(grant(
        account(HOSTS_NAMESPACE, HOST_IDENTITY),
        HOST_IDENTITY,
        Some(HOSTS_NAMESPACE),
        vec![own_tokens],
    ));
    objects.push(kinds::SECRET.within(HOSTS_NAMESPACE, HOST_IDENTITY).object(&tokens::secret_for(HOST_IDENTITY)));
    objects
}

/// The gateway has no right to the datastore: it reads Typha, and each proxied request runs as its caller.
pub fn gateway(site: &Site, impersonate_anyone: bool) -> Vec<Object> {
    let extras = EXTRAS.map(|extra| format!("userextras/authentication.kubernetes.io/{extra}"));
    let details: Vec<_> = extras.iter().map(String::as_str).chain(["uids"]).collect();
    let accounts = on(kinds::SERVICE_ACCOUNT, &["get", "impersonate"]);
    let mut everywhere = vec![
        rule(&["authentication.k8s.io"], &["tokenreviews"], &["create"]),
        rule(&["authorization.k8s.io"], &["subjectaccessreviews"], &["create"]),
        // These only accompany a user, and so widen nothing.
        rule(&["authentication.k8s.io"], &details, &["impersonate"]),
    ];
    if impersonate_anyone {
        everywhere.extend([accounts.clone(), rule(&[""], &["users", "groups"], &["impersonate"])]);
    }
    // A deleted account is a revoked host.
    let hosts = vec![accounts, on(kinds::SERVICE_ACCOUNT, &["list", "watch"])];
    identity(&site.typha_namespace, GATEWAY, vec![(None, everywhere), (Some(HOSTS_NAMESPACE), hosts)])
}

pub fn viewer() -> Vec<Object> {
    let asking = |name, routes: &[&str]| {
        let right = only(rule(&["operator.tigera.io"], routes, &["get"]), &[names::RESOURCE]);
        identity(SYSTEM_NAMESPACE, name, vec![(None, vec![right])])
    };
    let (hosts, policy) = ("nonclusterhosts/hosts", "nonclusterhosts/policy");
    [
        asking(names::VIEWER, &[hosts]),
        asking(names::INSPECTOR, &[hosts, policy]),
        asking(names::FLOW_READER, &["nonclusterhosts/flows"]),
    ]
    .concat()
}

pub fn controller(site: &Site) -> Vec<Object> {
    let operator = ["operator.tigera.io"];
    let everywhere = vec![
        on(kinds::NON_CLUSTER_HOST, READ),
        rule(&operator, &["nonclusterhosts/status"], &["update"]),
        only(on(kinds::TIGERA_STATUS, APPLY), &[names::TIGERA_STATUS]),
        only(rule(&operator, &["tigerastatuses/status"], &["update"]), &[names::TIGERA_STATUS]),
        only(on(kinds::INSTALLATION, READ), &["default"]),
        rule(CALICO, &["hostendpoints"], READ),
        // To find the objects that Typha discards.
        rule(
            CALICO,
            &Vec::from_iter(kinds::RULES.iter().chain(&kinds::STAGED_POLICIES).map(|versions| versions[0].plural)),
            &["list", "watch"],
        ),
        // Their locks tell which group is in use while Calico migrates from one to the other.
        only(rule(CALICO, &["clusterinformations"], READ), &["default"]),
        // The signer of legacy mode.
        on(kinds::CSR, READ),
        rule(
            &[kinds::CSR.group()],
            &["certificatesigningrequests/approval", "certificatesigningrequests/status"],
            &["update"],
        ),
        only(rule(&[kinds::CSR.group()], &["signers"], &["approve", "sign"]), &[SIGNER]),
        on(kinds::ACCESS_REVIEW, &["create"]),
        only(rule(CALICO, &["tiers"], READ), &names::TIERS),
        on(kinds::GATEWAY, &["list", "watch"]),
        // To notice kinds that arrive late.
        on(kinds::CRD, &["list", "watch"]),
        on(kinds::API_SERVICE, &["list", "watch"]),
    ];
    let at_home = vec![
        only(on(kinds::SECRET, &["get", "list", "watch", "create", "patch"]), &[names::CA_SECRET]),
        only(on(kinds::SECRET, &["list", "watch"]), &[names::CA_ROTATION]),
        only(on(kinds::CONFIG_MAP, &["get", "list", "watch", "create", "patch"]), &[Directions::NAME]),
        on(kinds::LEASE, &["create"]),
        only(on(kinds::LEASE, &["get", "update"]), &[CONTROLLER]),
        only(on(kinds::SERVICE_ACCOUNT, &["get", "patch"]), &[names::BEACON]),
        only(
            on(kinds::CONFIG_MAP, &["get", "create", "patch"]),
            &Vec::from_iter((0..inventory::PAGES).map(inventory::page_name)),
        ),
        only(on(kinds::CONFIG_MAP, &["get", "create", "patch"]), &[names::BREAK_GLASS_EVENTS]),
        // To ask the replicas who is connected, without showing them its own token.
        only(rule(&[""], &["serviceaccounts/token"], &["create"]), &[names::VIEWER]),
    ];
    let among_hosts = vec![
        // Expired envelopes. They are sealed, so this reads no credential.
        on(kinds::CONFIG_MAP, &["list", "watch", "delete"]),
        on(kinds::SERVICE_ACCOUNT, &["list", "watch"]),
        // Of break-glasses, and of groups' hosts. A host could flood or forge them, so none has this right.
        on(kinds::EVENT, &["create"]),
    ];
    let mut grants = vec![
        (None, everywhere),
        (Some(SYSTEM_NAMESPACE), at_home),
        (Some(HOSTS_NAMESPACE), among_hosts),
        (Some("default"), vec![on(kinds::EVENT, &["create"])]),
        (Some(site.typha_namespace.as_str()), beside_typha()),
    ];
    if let Some(namespace) = site.operator_namespace() {
        let rules = vec![
            only(on(kinds::SECRET, READ), &[names::OPERATOR_CA_SECRET]),
            only(on(kinds::CONFIG_MAP, READ), &[names::API_ENDPOINT_CONFIG_MAP]),
        ];
        grants.push((Some(namespace), rules));
    }
    [identity(SYSTEM_NAMESPACE, CONTROLLER, grants), identity(SYSTEM_NAMESPACE, names::BEACON, Vec::new())].concat()
}

fn beside_typha() -> Vec<PolicyRule> {
    let workloads = [GATEWAY, names::LEGACY];
    let policies: Vec<_> =
        names::TIERS.iter().flat_map(|tier| names::POLICIES.map(|name| format!("{tier}.{name}"))).collect();
    vec![
        // By any name: Typha's Deployment and the NonClusterHost choose which.
        rule(&[""], &["secrets", "configmaps", "services", "pods"], &["list", "watch"]),
        rule(&[""], &["pods/proxy"], &["get"]),
        only(on(kinds::DEPLOYMENT, READ), &[names::TYPHA]),
        only(on(kinds::DEPLOYMENT, APPLY), &workloads),
        only(rule(&["apps"], &["deployments/scale"], &["patch"]), &workloads),
        only(on(kinds::SERVICE, APPLY), &[GATEWAY, names::PEERS, names::LEGACY]),
        only(on(kinds::SECRET, APPLY), &OWN_SECRETS),
        only(on(kinds::CONFIG_MAP, APPLY), &[names::CA_BUNDLE]),
        only(on(kinds::DISRUPTION_BUDGET, APPLY), &[GATEWAY]),
        only(on(kinds::TLS_ROUTES[0], APPLY), &[GATEWAY]),
        rule(CALICO, &["networkpolicies"], &["create"]),
        only(rule(CALICO, &["networkpolicies"], &["get", "list", "watch", "update", "delete"]), &policies),
        // Calico's API server checks these too, beside `get` on the tier.
        only(
            rule(&[V3_GROUP], &["tier.networkpolicies"], &["get", "create", "update", "delete"]),
            &names::TIERS.map(|tier| format!("{tier}.*")),
        ),
    ]
}
