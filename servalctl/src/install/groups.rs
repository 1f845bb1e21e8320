//! What `--host-groups` adds: the two resources, the rights of groups' strings, and the controller's further rights.

use k8s_openapi::api::rbac::v1::Subject;
use kube::CustomResourceExt;
use serde_json::json;
use serval_enrollment::Claim;
use serval_fleet::group::HostGroup;
use serval_k8s::{
    kinds,
    object::{self, Object},
};
use serval_plan::names::{self, GROUPS_NAMESPACE, HOSTS_NAMESPACE, SYSTEM_NAMESPACE};

use super::{
    admission,
    rbac::{self, CALICO, READ, on, rule},
};

pub(super) const CLAIMS: &str = "serval-group-claims";
const CONTROLLER: &str = "serval-controller-groups";

/// The policy comes before the rights that it bounds. The CRDs come last, since the controller starts on them.
pub fn objects() -> Vec<Object> {
    let mut objects = Vec::from(claim_policy());
    let may_claim = vec![on(kinds::HOST_CLAIM, &["create", "get", "delete"])];
    objects.extend(rbac::grant(strings(), CLAIMS, None, may_claim));

    let controller = || rbac::account(SYSTEM_NAMESPACE, names::CONTROLLER);
    let everywhere = vec![
        on(kinds::HOST_GROUP, READ),
        on(kinds::HOST_CLAIM, &["list", "watch", "delete"]),
        rule(&[kinds::HOST_GROUP.group()], &["hostgroups/status", "hostclaims/status"], &["patch"]),
        rule(CALICO, &["hostendpoints"], &["create", "delete"]),
        on(kinds::NODE, &["list", "watch"]),
        on(kinds::TOKEN_REVIEW, &["create"]),
    ];
    let identities = vec![
        on(kinds::SERVICE_ACCOUNT, &["get", "create", "delete"]),
        on(kinds::SECRET, &["get", "list", "create", "delete"]),
        on(kinds::CONFIG_MAP, &["get"]),
    ];
    objects.extend(rbac::grant(controller(), CONTROLLER, None, everywhere));
    objects.extend(rbac::grant(controller(), CONTROLLER, Some(HOSTS_NAMESPACE), identities));
    objects.extend([claim_crd(), object::untyped(&HostGroup::crd())]);
    objects
}

fn strings() -> Subject {
    rbac::accounts_of(GROUPS_NAMESPACE)
}

/// A claim's name tells the controller its group. This is what makes that true, and what bounds the claims' number.
fn claim_policy() -> [Object; 2] {
    let own = format!(
        "request.name.matches('^[^.]+[.][{}]$') && \
         request.userInfo.username == 'system:serviceaccount:{GROUPS_NAMESPACE}:' + request.name.split('.')[0]",
        Claim::SLOTS
    );
    let extras =
        ["labels", "annotations", "finalizers", "ownerReferences"].map(|field| format!("has(object.metadata.{field})"));
    let claims = json!({
        "apiGroups": [kinds::HOST_CLAIM.group()],
        "apiVersions": ["*"],
        "operations": ["CREATE", "DELETE"],
        "resources": [kinds::HOST_CLAIM.plural],
    });
    let policy = json!({
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [claims]},
        "matchConditions": [{"name": "a-groups-string", "expression": format!("'{}' in request.userInfo.groups", strings().name)}],
        "validations": [
            {"expression": own, "message": "a group's string may use only that group's claims", "reason": "Forbidden"},
            {"expression": format!("object == null || !({})", extras.join(" || ")), "message": "a claim has no metadata but its name"},
        ],
    });
    admission::with_binding(CLAIMS, policy)
}

fn claim_crd() -> Object {
    let text = |most: usize| json!({"type": "string", "maxLength": most});
    let spec = json!({
        "type": "object",
        "required": ["host", "addresses", "publicKey"],
        "properties": {
            "host": text(253),
            "addresses": {"type": "array", "maxItems": Claim::MAX_ADDRESSES, "items": text(45)},
            "needsAll": {"type": "boolean"},
            "publicKey": text(64),
        },
    });
    let schema = json!({
        "description": "HostClaim is one machine's request to join a HostGroup. The machine deletes it within seconds.",
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": spec, "status": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
    });
    let kind = kinds::HOST_CLAIM;
    let version = json!({
        "name": "v1",
        "served": true,
        "storage": true,
        "schema": {"openAPIV3Schema": schema},
        "subresources": {"status": {}},
    });
    let names = json!({"kind": kind.name, "plural": kind.plural});
    let spec = json!({"group": kind.group(), "names": names, "scope": "Cluster", "versions": [version]});
    kinds::CRD.named(&format!("{}.{}", kind.plural, kind.group())).object(&json!({"spec": spec}))
}
