//! The gateway's HTTPS routes: identity, the API proxy and logs, against a real API server.

mod fairness;
mod flows;
mod identity;
mod limits;
mod logs;
mod memory;
mod outages;
mod proofs;
mod proxy;
mod refusals;
mod revocation;
mod scopes;

const FLOWS: &str = "POST /ingestion/api/v1/flows/logs/bulk";
