//! What Typha streams for an object. The callers have checked the object, and have filled in the API server's defaults.

mod endpoint;
mod json;
mod policy;
mod query;
mod rule;
mod surroundings;

pub use endpoint::{HostEndpointSpec, LabelMap, PodSpec, account_profile, namespace_profile, network_set};
pub use json::{StreamEntry, is_same_value};
pub use policy::PolicySpec;
pub use query::LabelQuery;
pub use rule::{EntitySpec, RuleProtocol, RuleSpec};
pub use surroundings::{Encapsulation, PoolSpec, empty_cluster, tier};
