//! `servalctl policies`.

use anyhow::Result;
use serde_json::json;
use serval_explain::{AppliedPolicy, EndpointPolicies};
use serval_fleet::account;
use serval_k8s::api::Api;

use super::{explain, inspector::Inspector};
use crate::{cluster::Location, output::OutputFormat, table};

const COLUMNS: [&str; 9] = ["ENDPOINT", "STAGE", "TIER", "TIER-END", "ORDER", "KIND", "NAME", "INGRESS", "EGRESS"];

#[derive(Debug, clap::Args)]
pub struct Policies {
    /// The host's name.
    #[arg(value_parser = account::host_name)]
    host: String,

    #[command(flatten)]
    format: OutputFormat,

    #[command(flatten)]
    location: Location,
}

impl Policies {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let inspector = Inspector::new(api, &self.location).await?;
        let facts = explain::facts_of(&inspector, &self.host).await?.map(|facts| json!(facts).to_string());
        let parameters =
            Vec::from_iter([("host", &*self.host)].into_iter().chain(facts.as_deref().map(|it| ("facts", it))));
        let endpoints: Vec<EndpointPolicies> = inspector.ask_any(None, "/policies", &parameters).await?;
        let result = json!({"host": self.host, "endpoints": endpoints});
        self.format.show(&result, || table::of(COLUMNS, endpoints.iter().flat_map(rows)))
    }
}

fn rows(endpoint: &EndpointPolicies) -> Vec<[String; COLUMNS.len()]> {
    let rules = |count: Option<usize>| match count {
        Some(1) => "1 rule".to_owned(),
        count => count.map(|count| format!("{count} rules")).unwrap_or_default(),
    };
    let of_policy = |policy: &AppliedPolicy| {
        [
            endpoint.endpoint.clone(),
            policy.stage.to_string(),
            policy.tier.clone(),
            if policy.tier_drops { "Deny" } else { "Pass" }.to_owned(),
            policy.order.map(|order| order.to_string()).unwrap_or_default(),
            format!("{}{}", if policy.staged { "Staged" } else { "" }, policy.name.kind),
            policy.name.to_string(),
            rules(policy.ingress_rules),
            rules(policy.egress_rules),
        ]
    };
    let of_profile =
        |name: &str| [&endpoint.endpoint, "profile", "", "", "", "Profile", name, "", ""].map(str::to_owned);
    let none = endpoint.profiles.is_empty().then_some("(none, so the rest is denied)");
    let profiles = endpoint.profiles.iter().map(String::as_str).chain(none).map(of_profile);
    endpoint.policies.iter().map(of_policy).chain(profiles).collect()
}
