//! Who a caller is, and what a caller may need the right to do.

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde::Deserialize;

use super::{clock::ClusterTime, token::TokenDigest};

const AUTHENTICATED: &str = "system:authenticated";

/// Kubernetes's `UserInfo`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Identity {
    #[serde(rename = "username")]
    pub name: String,
    pub uid: String,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

impl Identity {
    /// Adds the group that the API server gives to every authenticated caller.
    pub fn new(name: &str, uid: &str, mut groups: Vec<String>) -> Self {
        if !groups.iter().any(|group| group == AUTHENTICATED) {
            groups.push(AUTHENTICATED.to_owned());
        }
        Self { name: name.to_owned(), uid: uid.to_owned(), groups, extra: BTreeMap::new() }
    }

    /// Whether it is in the group that passes every check of rights.
    pub fn is_master(&self) -> bool {
        self.groups.iter().any(|group| group == "system:masters")
    }

    /// The groups that the API server derives from this name alone when it is impersonated.
    pub fn implied_groups(&self) -> Vec<String> {
        service_account(&self.name)
            .map_or_else(|| vec![AUTHENTICATED.to_owned()], |(namespace, _)| groups_in(namespace))
    }
}

/// The groups that every service account of a namespace has.
pub fn groups_in(namespace: &str) -> Vec<String> {
    vec!["system:serviceaccounts".to_owned(), format!("system:serviceaccounts:{namespace}"), AUTHENTICATED.to_owned()]
}

/// A token that has been identified.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Caller {
    pub identity: Arc<Identity>,
    pub(super) key: TokenDigest,
    /// Whether it is the token file that names the identity.
    pub(super) is_static: bool,
    /// When the identity was looked up. A cached verdict or a proof does not make that later.
    pub(super) reviewed: ClusterTime,
}

impl Caller {
    /// Whether both are one token with one identity, whenever each was reviewed.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.key == other.key && self.is_static == other.is_static && self.identity == other.identity
    }
}

/// The namespace and name in a service account's user name. Both are safe to put in a path.
pub fn service_account(user: &str) -> Option<(&str, &str)> {
    let valid = |name: &str| {
        let alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        name.starts_with(alphanumeric) && name.chars().all(|c| alphanumeric(c) || c == '-' || c == '.')
    };
    user.strip_prefix("system:serviceaccount:")?
        .split_once(':')
        .filter(|(namespace, name)| valid(namespace) && valid(name))
}

/// What an access review asks about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Right {
    pub verb: &'static str,
    pub group: &'static str,
    pub resource: &'static str,
    pub subresource: &'static str,
    pub name: &'static str,
}

impl Right {
    /// The API routes need it too.
    pub const TUNNEL: Self = Self {
        verb: "get",
        group: "operator.tigera.io",
        resource: "nonclusterhosts",
        subresource: "tunnel",
        name: "tigera-secure",
    };

    pub const HOSTS: Self = Self { subresource: "hosts", ..Self::TUNNEL };

    /// To read any host's policy.
    pub const POLICY: Self = Self { subresource: "policy", ..Self::TUNNEL };

    /// To read any host's flows.
    pub const FLOWS: Self = Self { subresource: "flows", ..Self::TUNNEL };

    /// What a group's string may do.
    pub const CLAIM: Self =
        Self { verb: "create", group: "serval.internal", resource: "hostclaims", subresource: "", name: "" };

    pub const fn to_log(resource: &'static str) -> Self {
        Self { verb: "create", group: "linseed.tigera.io", resource, subresource: "", name: "" }
    }
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { verb, group, resource, subresource, .. } = self;
        let slash = if subresource.is_empty() { "" } else { "/" };
        write!(f, "{verb} resource \"{resource}{slash}{subresource}\" in API group \"{group}\"")
    }
}
