//! Which route a path belongs to.

use percent_encoding::percent_decode_str;
use serval_enrollment::Claim;
use serval_export::{FACTS_PATH, STORE_PATH};

use crate::auth::Right;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HttpRoute {
    Tunnel,
    Query(OperatorQuery),
    Api,
    /// The part of the API through which a machine joins a group.
    Claims,
    Logs(&'static LogRoute),
    /// A path that two parsers could read two ways.
    Ambiguous,
    Unknown,
}

/// What an operator can ask a replica.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OperatorQuery {
    Hosts,
    Presence,
    Explain,
    Policies,
    Progress,
    Revisions,
    Delivery,
    Flows,
    Store,
    Facts,
}

impl OperatorQuery {
    pub fn right(self) -> Right {
        match self {
            Self::Hosts | Self::Presence | Self::Revisions => Right::HOSTS,
            Self::Explain | Self::Policies | Self::Progress | Self::Delivery | Self::Store | Self::Facts => {
                Right::POLICY
            }
            Self::Flows => Right::FLOWS,
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct LogRoute {
    path: &'static str,
    pub right: Right,
    /// fluent-bit takes its tag from the path.
    pub tag_path: &'static str,
}

static LOG_ROUTES: [LogRoute; 3] = [
    LogRoute {
        path: "/ingestion/api/v1/flows/logs/bulk",
        right: Right::to_log("flowlogs"),
        tag_path: "/non_cluster_flows",
    },
    LogRoute { path: "/ingestion/api/v1/dns/logs/bulk", right: Right::to_log("dnslogs"), tag_path: "/non_cluster_dns" },
    LogRoute {
        path: "/ingestion/api/v1/policy_activity/logs/bulk",
        right: Right::to_log("policyactivity"),
        tag_path: "/non_cluster_policy_activity",
    },
];

impl HttpRoute {
    /// Nothing is normalised: what could change meaning on the way is refused.
    pub fn of(path: &str) -> Self {
        if !path.starts_with('/') || path.contains("//") || path.split('/').any(is_ambiguous) {
            return Self::Ambiguous;
        }
        let is_under =
            |root: &str| path.strip_prefix(root).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
        match path {
            "/typha" => Self::Tunnel,
            "/hosts" => Self::Query(OperatorQuery::Hosts),
            "/presence" => Self::Query(OperatorQuery::Presence),
            "/explain" => Self::Query(OperatorQuery::Explain),
            "/policies" => Self::Query(OperatorQuery::Policies),
            "/progress" => Self::Query(OperatorQuery::Progress),
            "/revisions" => Self::Query(OperatorQuery::Revisions),
            "/delivery" => Self::Query(OperatorQuery::Delivery),
            "/flows" => Self::Query(OperatorQuery::Flows),
            STORE_PATH => Self::Query(OperatorQuery::Store),
            FACTS_PATH => Self::Query(OperatorQuery::Facts),
            _ if is_under(Claim::PATH) => Self::Claims,
            _ if ["/api", "/apis", "/version", "/openapi"].into_iter().any(is_under) => Self::Api,
            _ => LOG_ROUTES.iter().find(|route| route.path == path).map_or(Self::Unknown, Self::Logs),
        }
    }

    /// A metric label, from a closed set.
    pub fn class(self) -> &'static str {
        match self {
            Self::Tunnel => "tunnel",
            Self::Query(query) => query.right().subresource,
            Self::Api | Self::Claims => "api",
            Self::Logs(_) => "logs",
            Self::Ambiguous | Self::Unknown => "other",
        }
    }
}

/// No Kubernetes name holds a slash or a percent sign, or is a dot segment.
fn is_ambiguous(segment: &str) -> bool {
    let decoded: Vec<u8> = percent_decode_str(segment).collect();
    let before_parameters = decoded.split(|&byte| byte == b';').next().unwrap_or_default();
    matches!(before_parameters, b"." | b"..")
        || decoded.iter().any(|byte| matches!(byte, b'/' | b'\\' | b'%') || byte.is_ascii_control())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_moves_a_request_between_routes() {
        for path in [
            "/api/../typha",
            "/api/%2e%2E/metrics",
            "/api/.%2e;x/logs",
            "/api/./v1",
            "/api%2Fv1",
            "/api/v1%2f..%2f..%2fdebug",
            "/api/%252e%252e/debug",
            "/api/..\\debug",
            "//api",
            "/api//v1",
            "/api/%00",
            "/ingestion/api/v1/flows/logs/bulk/../../../dns/logs/bulk",
            "*",
        ] {
            assert_eq!(HttpRoute::of(path), HttpRoute::Ambiguous, "{path}");
        }
        for path in ["/", "/apix", "/%61pi", "/API", "/typha/", "/metrics", "/ingestion/api/v1/dns/logs/bulk/tag"] {
            assert_eq!(HttpRoute::of(path), HttpRoute::Unknown, "{path}");
        }
        assert_eq!(HttpRoute::of(&format!("{}/web.0", Claim::PATH)), HttpRoute::Claims);
        assert_eq!(HttpRoute::of(&format!("{}x", Claim::PATH)), HttpRoute::Api);
        assert_eq!(HttpRoute::of(&format!("{}/../hostgroups", Claim::PATH)), HttpRoute::Ambiguous);
        for path in ["/api", "/version/", "/openapi/v3/apis/apps/v1", "/apis/a.b/v1/things/system%3Anode..x"] {
            assert_eq!(HttpRoute::of(path), HttpRoute::Api, "{path}");
        }
    }
}
